"""Rows of CSV and TSV text."""

import csv
import re
from collections.abc import Container, Iterator, Sequence
from itertools import islice, tee
from pathlib import Path
from typing import NamedTuple

from instrlens.errors import warn
from instrlens.tables import limits
from instrlens.tables.columns import Columns
from instrlens.tables.names import plain
from instrlens.tables.records import Record, select

_QUOTED_LATE = re.compile(r' +".*"\s*', re.DOTALL)


class _HeaderLine(NamedTuple):
    line: int
    cells: list[str]
    delimiter: str
    spaced: bool  # A space follows each separator, and is no part of the next value.


def with_header(file: Path, text: str, columns: Columns) -> Iterator[Record]:
    """The rows below the first line that names the columns. That line also shows the separator."""
    top = [line[:100_000] for line in islice(_lines(text), limits.HEADER_WITHIN)]
    delimiters = "\t,;|" if file.suffix.lower() == ".tsv" else ",;\t|"
    candidates = [_header(at, line, each) for at, line in enumerate(top, 1) for each in delimiters]
    header = next((found for found in candidates if not columns.missing(found.cells)), None) or min(
        candidates, key=lambda found: (len(columns.missing(found.cells)), -min(_filled(found.cells), 4))
    )
    places = columns.locate(header.cells, f"{file}, line {header.line}")
    required = {places[name] for name in columns.required}
    for at, line in enumerate(top[: header.line - 1], 1):
        if _filled(_header(at, line, header.delimiter).cells) >= len(required):
            warn(f"{file}, line {at} lies above the header and was not read. If it is a row, move it down.")
    return _rows(file, text, header, places, required)


def without_header(file: Path, text: str, names: Sequence[str]) -> Iterator[Record]:
    """The rows of tab-separated text whose columns are `names`."""
    places = {name: at for at, name in enumerate(names)}
    return _rows(file, text, _HeaderLine(0, list(names), "\t", False), places, places.values())


def _lines(text: str) -> Iterator[str]:
    return (line[0] for line in re.finditer(r".*\n|.+", text))


def _header(number: int, line: str, delimiter: str) -> _HeaderLine:
    cells = next(csv.reader([line.rstrip("\n")], delimiter=delimiter, skipinitialspace=True), [])
    spaced = 0 < line.count(delimiter + " ") >= _filled(cells) - 1
    return _HeaderLine(number, cells, delimiter, spaced)


def _filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _rows(
    file: Path, text: str, header: _HeaderLine, places: dict[str, int], required: Container[int]
) -> Iterator[Record]:
    below, again = tee(islice(_lines(text), header.line, None))
    reader = csv.reader(below, delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True)
    width = max(at for at, cell in enumerate(header.cells, 1) if cell.strip())
    # Spare separators may end a row, unless they could be a blank last value that a stray one pushed along.
    spare = width > 1 and width - 1 in required
    checked = list(places.values()) if header.line else []  # A file without a header is taken as it is.
    endings: dict[bool, str] = {}  # The first row with a spare separator, and the first without.
    while True:
        done = reader.line_num
        where = f"{file}, line {header.line + done + 1}"
        try:
            cells = _next(reader)
        except csv.Error as error:
            # The rows below can't be told apart any more, so this fault is the last.
            problem = (
                f"a value is over the limit of {limits.MAX_CHARACTERS:,} characters, or a quote is never closed"
                if "limit" in str(error)
                else f"the quotes don't pair up ({error}). Put the whole value in quotes, and double those in it"
            )
            yield Record(where, None, problem)
            return
        if cells is None:
            if len(endings) == 2 and spare:
                warn(
                    f"{endings[True]} ends with {header.delimiter!r}, unlike some other rows. It was read as a "
                    "spare separator. If it is part of the last value, put that in quotes."
                )
            return
        lines = list(islice(again, reader.line_num - done))
        if not _filled(cells):
            continue
        if len(lines) > 1 < width and all(line.count(header.delimiter) == len(cells) - 1 for line in lines):
            warn(
                f"{where}: a quote joins {len(lines)} lines into one row, though each looks like a row itself. "
                'If the quote is text, write it as """".'
            )
        if not _filled(cells[width:]):
            endings.setdefault(len(cells) > len(header.cells), where)
        if len(cells) < width or _filled(cells[width:]) or (len(cells) > len(header.cells) and not spare):
            problem = f"expected {width} fields separated by {header.delimiter!r}, not {len(cells)}"
            if len(cells) > width:
                problem += f". Put a value that holds {header.delimiter!r} in quotes"
            if width < len(cells) <= len(header.cells):
                problem += ", or give the header's last column a name"
            yield Record(where, None, problem)
        elif checked and all(_same_name(cells[at], header.cells[at]) for at in checked):
            yield Record(where, None, "this repeats the header")
        elif not header.spaced and any(_QUOTED_LATE.fullmatch(cells[at]) for at in checked):
            yield Record(where, None, "a space before a value's opening quote makes the quotes part of it")
        else:
            yield select(where, header.cells, cells, places)._replace(is_typed=True)


def _same_name(cell: str, name: str) -> bool:
    return len(cell) < 2 * len(name) + 10 and plain(cell) == plain(name)


def _next(reader: Iterator[list[str]]) -> list[str] | None:
    """The csv module's limit on a value is low, and global: raise it for this row only."""
    before = csv.field_size_limit(limits.MAX_CHARACTERS)
    try:
        return next(reader, None)
    finally:
        csv.field_size_limit(before)
