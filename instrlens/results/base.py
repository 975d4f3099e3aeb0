"""The base class of results."""

from __future__ import annotations

import dataclasses
import functools
import html
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import pydantic

from instrlens.errors import InputError
from instrlens.results.display import as_text, folded, preformatted
from instrlens.results.files import write_atomic, write_json
from instrlens.results.layer_kinds import describe_kinds
from instrlens.results.page import figure_html, page_head
from instrlens.results.provenance import OMIT_IF_EMPTY, Provenance
from instrlens.results.style import short_name

if TYPE_CHECKING:
    import pandas as pd
    from plotly.graph_objects import Figure

R = TypeVar("R", bound="Result")
SHOWN_ROWS = 400  # Enough for each span at every layer of a deep model.
EXACT = {"float32", "float64"}
_validator = functools.cache(pydantic.TypeAdapter)  # Making one takes longer than using it.


class Result(ABC):
    """A frozen dataclass that saves as versioned JSON and shows itself in a notebook.

    Fields are plain values, arrays, or dataclasses of those. A change to them needs a new `format_version`.
    Older files get the defaults of the fields that they lack; any other change needs a migration in `_migrated`.
    """

    format: ClassVar[str]
    format_version: ClassVar[int] = 1
    __pydantic_config__ = pydantic.ConfigDict(arbitrary_types_allowed=True, extra="forbid")

    def summary(self) -> str:
        """The finding, in a few lines of plain text. It names a hybrid's layers, and any precision below float32."""
        return "\n".join([self._finding(), *model_notes(self)])

    @abstractmethod
    def _finding(self) -> str:
        """The part of the summary that is this kind of result's own."""

    @classmethod
    def _migrated(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """A file's fields, with any that its version lacks and that have no default."""
        return fields

    @abstractmethod
    def to_frame(self) -> pd.DataFrame:
        """The numbers as a tidy table."""

    @abstractmethod
    def plot(self) -> Figure:
        """The main figure. It is returned, not shown."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write versioned JSON atomically. `load_result` opens it.

        Args:
            path: The file, such as "onset.json". Missing folders are made, and an old file is replaced.

        Raises:
            InputError: The path can't be written.

        Examples:
            >>> result.save("onset.json")
        """
        write_json(path, to_saved(self))

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write the summary, figure and table as one page that opens offline.

        Args:
            path: The file, such as "onset.html". Missing folders are made, and an old file is replaced.

        Raises:
            InputError: The path can't be written.

        Examples:
            >>> result.save_html("onset.html")
        """
        opening = page_head(self._page_title()) + self._summary_html() + self._details_html()
        figure = figure_html(self.plot(), "figure")
        tables = self._appendix_html(is_whole=True) + self._table_html(max_rows=None)
        write_atomic(path, f"{opening}{figure}{tables}</body></html>".encode(errors="backslashreplace"))

    def _page_title(self) -> str:
        """The kind of result, its models and its data, as in "Onset: SmolLM2-135M-Instruct on key_value"."""
        kind = self.format.partition(".")[2].replace("_", " ").capitalize()
        models = " and ".join(dict.fromkeys(short_name(found.model) for found in _provenances(self)))
        names = [part._data_name() for part in _parts(self) if isinstance(part, Result)]
        data = " and ".join(dict.fromkeys(filter(None, names)))
        return kind + (f": {models}" if models else "") + (f" on {data}" if data else "")

    def _data_name(self) -> str:
        """What it was measured on, if that has a name."""
        return ""

    def _measured_frame(self) -> pd.DataFrame:
        """The rows of `to_frame` that hold a measurement."""
        return self.to_frame()

    def _summary_html(self) -> str:
        return preformatted(html.escape(self.summary()))

    def _details_html(self) -> str:
        """What a page shows after the summary, if this kind of result has more to show."""
        return ""

    def _table_html(self, max_rows: int | None) -> str:
        frame = self._measured_frame().dropna(axis=1, how="all")
        table = frame.to_html(
            index=False, border=0, max_rows=max_rows, na_rep="", float_format="{:.4g}".format
        )
        table = re.sub(r">\s+<(?=/?t)", "><", table)  # Half of pandas's markup is indentation.
        if max_rows is None:
            return f'<div style="overflow:auto;white-space:nowrap">{table}</div>'
        shown = f'<div style="overflow:auto;white-space:nowrap;max-height:40em">{table}</div>'
        if len(frame) > max_rows:
            shown += f"<small>{max_rows} of {len(frame)} rows. .to_frame() has all.</small>"
        return shown

    def _appendix_html(self, *, is_whole: bool) -> str:
        """What a page shows beside the table. A notebook's display need not be whole."""
        return ""

    def _repr_html_(self) -> str:
        table = folded("Table", self._table_html(max_rows=SHOWN_ROWS))
        return as_text(
            self._summary_html() + self._details_html() + table + self._appendix_html(is_whole=False)
        )

    def __repr__(self) -> str:
        return self.summary()


def _parts(value: Any) -> Iterator[Any]:
    """A result, and each dataclass within it."""
    if dataclasses.is_dataclass(value):
        yield value
        for field in dataclasses.fields(value):
            yield from _parts(getattr(value, field.name))
    elif isinstance(value, list):
        for item in value:
            yield from _parts(item)


def _provenances(result: Result) -> list[Provenance]:
    return [part for part in _parts(result) if isinstance(part, Provenance)]


def model_notes(result: Result) -> list[str]:
    """Lines that name a hybrid's layers, any precision below float32, and the date in the prompts."""
    models = _provenances(result)
    notes = list(map(describe_kinds, dict.fromkeys(one.layer_kinds for one in models if one.layer_kinds)))
    if precisions := sorted({one.dtype for one in models} - EXACT):
        notes.append(
            f"Precision: {'; '.join(precisions)}. That is below float32, so rounding can move these numbers."
        )
    if dates := sorted(filter(None, {one.template_date for one in models})):
        notes.append(f"The chat template's date: {', '.join(dates)}. il.set_template_date gives it again.")
    return notes


def to_saved(result: Result) -> dict[str, Any]:
    """What a result's file holds."""
    return {"format": result.format, "format_version": result.format_version, **_to_save(result)}


def _to_save(value: Any) -> Any:
    """A value with each dataclass as a dictionary. A field with `OMIT_IF_EMPTY` in its metadata may be left out."""
    if dataclasses.is_dataclass(value):
        held = {field: getattr(value, field.name) for field in dataclasses.fields(value)}
        value = {
            field.name: item for field, item in held.items() if OMIT_IF_EMPTY not in field.metadata or item
        }
    if isinstance(value, dict):
        return {key: _to_save(item) for key, item in value.items()}
    return list(map(_to_save, value)) if isinstance(value, list | tuple) else value


def from_saved(kind: type[R], saved: dict[str, Any], where: str) -> R:
    """The result of class `kind` in a file's contents. `where` names the file."""
    if "format_version" not in saved:
        raise InputError(f"{where} is damaged: it has no format_version. Save it again.")
    version = saved["format_version"]
    if version not in range(1, kind.format_version + 1):
        raise InputError(
            f"{where} has format version {version!r}; this instrlens reads {kind.format} up to version "
            f"{kind.format_version}. Upgrade instrlens."
        )
    fields = {key: value for key, value in saved.items() if key not in ("format", "format_version")}
    try:
        return _validator(kind).validate_python(kind._migrated(fields))
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise InputError(f"{where} is damaged at {place!r}: {first['msg']}. Save it again.") from error
    except (TypeError, AttributeError) as error:  # A migration met a value of the wrong kind.
        raise InputError(f"{where} is damaged: {error}. Save it again.") from error
