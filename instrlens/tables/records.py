"""A row that knows where it came from, and its values as text."""

import json
import numbers
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from instrlens.errors import InputError
from instrlens.tables import limits

T = TypeVar("T")
_SHOWN = 10


class RowError(InputError):
    """A fault whose message already names its row."""


class Number(float):
    """A JSON number that remembers how it was written."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling


def without_repeats(items: list[tuple[str, Any]]) -> dict[str, Any]:
    """The `object_pairs_hook` that refuses a repeated key, of which JSON would keep the last alone."""
    found: dict[str, Any] = {}
    for key, value in items:
        if key in found:
            raise ValueError(f"the key {key!r} occurs twice")
        found[key] = value
    return found


DECODER = json.JSONDecoder(
    object_pairs_hook=without_repeats,
    parse_float=Number,
    parse_int=lambda digits: Number(digits) if digits == "-0" else int(digits),
)


class Record(NamedTuple):
    """One row. If it couldn't be parsed, `problem` says why, and asking for a field raises that."""

    where: str
    fields: Any
    problem: str = ""
    headings: Mapping[str, str] = {}
    is_typed: bool = False  # It is from a CSV file or a workbook, where space around a value may be a slip.

    def heading(self, key: str) -> str:
        """The table's own name for a field."""
        return self.headings.get(key, key)

    def get(self, *keys: str) -> Any:
        """A field, or a field within a field."""
        if self.problem:
            raise self.fault(self.problem)
        value = self.fields
        for key in keys:
            if not isinstance(value, dict) or key not in value:
                raise self.fault(f"there is no field {'.'.join(keys)!r}")
            value = value[key]
        return value

    def has(self, key: str) -> bool:
        """Whether an optional field is there and filled in."""
        value = self.get().get(key)
        return bool(value.strip()) if isinstance(value, str) else value is not None

    def text(self, *keys: str) -> str:
        """A field that must hold a string, without the space around it."""
        value = self.get(*keys)
        if not isinstance(value, str) or not value.strip():
            raise self.fault(f"{'.'.join(keys)!r} must be text, not {value!r:.60}")
        return value.replace("\r\n", "\n").strip()

    def cell(self, key: str) -> str:
        """A field that must be filled in, as it was written."""
        text = as_text(key, self.get(key))
        if not text.strip():
            raise self.fault(f"{self.heading(key)} is blank")
        return text

    def fault(self, problem: str) -> RowError:
        return RowError(f"{self.where}: {problem.removesuffix('.')}.")


def select(where: str, header: Sequence[Any], values: Sequence[Any], places: Mapping[str, int]) -> Record:
    """The values at `places`, under our names."""
    fields = {name: values[at] for name, at in places.items()}
    try:
        for name, value in fields.items():
            limits.check_depth(name, value)
    except InputError as error:
        return Record(where, None, str(error))
    return Record(where, fields, headings={name: str(header[at]).strip() for name, at in places.items()})


def as_text(name: str, value: Any) -> str:
    """A value as it was written, with its accents composed. One whose spelling is lost is refused."""
    if isinstance(value, str):
        limits.check_characters(name, len(value))
        if not value.isascii() and (half := re.search("[\ud800-\udfff]", value)):
            raise InputError(f"{name} holds {half[0]!r}, which is half of a character.")
        return unicodedata.normalize("NFC", value)
    if isinstance(value, Number):
        return value.spelling
    if isinstance(value, numbers.Integral):
        return str(value).lower()  # A bool is spelled as in JSON.
    advice = "Store the column as text; in pandas, read it with dtype=str, keep_default_na=False."
    if value is None or (isinstance(value, float) and value != value):
        raise InputError(f"{name} is missing, or was text such as NA that was read as missing. {advice}")
    if isinstance(value, numbers.Real):
        raise InputError(f"{name} is the float {value}, whose spelling is lost (1.5 or 1.50?). {advice}")
    raise InputError(f"{name} must be text, not {value!r:.60}.")


def collect(what: object, records: Iterable[Record]) -> list[Record]:
    """All the rows. Too many are refused before any work is done on them."""
    rows = list(islice(records, limits.MAX_ROWS + 1))
    limits.check_rows(what, len(rows))
    return rows


def convert(what: object, records: Iterable[Record], make: Callable[[Record], T]) -> list[T]:
    """`make` of every row. Bad rows are reported together, and none is passed over."""
    made = []
    faults = []
    for record in collect(what, records):
        try:
            made.append(make(record))
        except InputError as error:
            faults.append(str(error) if isinstance(error, RowError) else f"{record.where}: {error}")
    if len(faults) == 1:
        raise InputError(f"{faults[0]} Mend the row or remove it.")
    if faults:
        lines = [f"{len(faults):,} rows can't be used. Mend or remove them:", *faults[:_SHOWN]]
        more = [f"... and {len(faults) - _SHOWN:,} more."] if len(faults) > _SHOWN else []
        raise InputError("\n  ".join(lines + more))
    if not made:
        raise InputError(f"{what} has no rows. Give it at least one.")
    return made
