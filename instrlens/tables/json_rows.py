"""Rows of JSON and JSON Lines text."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from instrlens.errors import InputError
from instrlens.tables.columns import Columns
from instrlens.tables.records import DECODER, Record

_SPACE = re.compile(r"\s*")


def rows(file: Path, text: str, columns: Columns) -> Iterator[Record]:
    """The objects of a list or of the lines, or the rows of one object that holds the table."""
    start = _skip(text, 0)
    if text[start] == "[" and not columns.is_row(_first_item(text, start)):
        return _listed(file, text, start, columns, whole=True)
    if file.suffix.lower() not in (".jsonl", ".ndjson"):
        document, end = _value(file, text, start)
        if _skip(text, end) == len(text):
            return _document(file, text, document, columns)
    return _lines(file, text, columns)


def _first_item(text: str, start: int) -> list[Any]:
    """The list that opens at `start`, with its first item alone. A fault is reported when the list is read."""
    try:
        return [DECODER.raw_decode(text, _skip(text, start + 1))[0]]
    except (ValueError, RecursionError):
        return []


def _lines(file: Path, text: str, columns: Columns) -> Iterator[Record]:
    for number, line in enumerate(text.split("\n"), 1):
        if line := line.lstrip("\ufeff").strip():  # Files joined end to end keep their byte-order marks.
            where = f"{file}, line {number}"
            try:
                yield columns.pick(where, DECODER.decode(line))
            except (ValueError, RecursionError) as error:
                yield Record(where, None, f"expected one whole JSON object on each line ({_cause(error)})")


def _listed(file: Path, text: str, start: int, columns: Columns, *, whole: bool) -> Iterator[Record]:
    """The items of the list that opens at `start`, decoded one at a time to learn their lines."""
    at = _skip(text, start + 1)
    line = 1
    counted = 0
    item = 0
    while not text.startswith("]", at):
        line += text.count("\n", counted, at)
        counted = at
        item += 1
        value, end = _value(file, text, at)
        yield columns.pick(f"{file}, line {line}, item {item}", value)
        at = _skip(text, end)
        if text.startswith(",", at):
            at = _skip(text, at + 1)
        elif not text.startswith("]", at):
            raise _invalid(file, text, at, "expected ',' or ']'")
    if whole and (at := _skip(text, at + 1)) < len(text):
        raise _invalid(file, text, at, "more text follows the list")


def _document(file: Path, text: str, document: Any, columns: Columns) -> Iterator[Record]:
    if isinstance(document, dict) and columns.missing(document):
        lists = [key for key, value in document.items() if isinstance(value, list) and _has_objects(value)]
        if len(lists) > 1:
            raise InputError(
                f"{file} holds several lists, {lists}. Save the one to read in a file of its own."
            )
        rows = list(document.values())
        if (not lists and document.keys() >= {"columns", "data"}) or (
            rows and _has_objects(rows) and not columns.missing(rows[0])
        ):
            raise InputError(
                f"{file} is in a layout of pandas that isn't read. Save it with orient='records'."
            )
        for key in lists:
            for opening in re.finditer(r'"\s*:\s*(?=\[\s*\{)', text):
                if _value(file, text, opening.end())[0] == document[key]:
                    return _listed(file, text, opening.end(), columns, whole=False)
    elif _holds_columns(document) and not columns.is_row(document):
        return _by_column(file, document, columns)
    line = text.count("\n", 0, _skip(text, 0)) + 1
    return iter([columns.pick(f"{file}, line {line}", document)])


def _holds_columns(document: Any) -> bool:
    return isinstance(document, dict) and all(isinstance(value, list | dict) for value in document.values())


def _has_objects(values: list[Any]) -> bool:
    return bool(values) and isinstance(values[0], dict)


def _by_column(file: Path, document: dict[str, Any], columns: Columns) -> Iterator[Record]:
    """An object of columns, each a list or, as pandas writes them, an object keyed by row."""
    table = {
        name: column if isinstance(column, dict) else dict(enumerate(column, 1))
        for name, column in document.items()
    }
    if len({len(column) for column in table.values()}) > 1:
        sizes = {name: len(column) for name, column in table.items()}
        raise InputError(f"{file}: the columns differ in length, {sizes}. Give each a value for every row.")
    for row in dict.fromkeys(row for column in table.values() for row in column):
        yield columns.pick(f"{file}, row {row!r}", {name: column.get(row) for name, column in table.items()})


def _value(file: Path, text: str, at: int) -> tuple[Any, int]:
    try:
        return DECODER.raw_decode(text, at)
    except (ValueError, RecursionError) as error:
        raise _invalid(file, text, getattr(error, "pos", at), _cause(error)) from error


def _cause(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"{error.msg.removesuffix(' at')} at {error.doc[error.pos : error.pos + 20]!r}"
    return "it is nested too deeply" if isinstance(error, RecursionError) else str(error)


def _invalid(file: Path, text: str, at: int, cause: str) -> InputError:
    line = text.count("\n", 0, at) + 1
    return InputError(f"{file}, line {line}: this is not valid JSON ({cause}). Mend it.")


def _skip(text: str, at: int) -> int:
    space = _SPACE.match(text, at)
    return space.end() if space else at
