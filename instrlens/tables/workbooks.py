"""Rows of an Excel workbook."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from instrlens.errors import InputError, warn
from instrlens.tables import limits
from instrlens.tables.columns import Columns
from instrlens.tables.names import plain
from instrlens.tables.records import Record
from instrlens.tables.sheets import Sheet, read_sheets


class _HeaderRow(NamedTuple):
    sheet: Sheet
    row: int
    names: dict[int, str]  # By column, from left to right.
    missing: list[str]  # The required columns that it lacks.

    def distance(self) -> tuple[int, int]:
        """How far a row is from being the header. Of rows that lack columns, a wide one is likelier than a title."""
        return (len(self.missing), -len(self.names)) if self.missing else (0, 0)


def rows(file: Path, data: bytes, columns: Columns) -> Iterator[Record]:
    """The rows of the one sheet that has the `columns`. `data` is the bytes of `file`."""
    header = _find_table(file, read_sheets(file, data), columns)
    return _records(f"{file}, sheet {header.sheet.title!r}", header, columns)


def _find_table(file: Path, sheets: list[Sheet], columns: Columns) -> _HeaderRow:
    """The header of the only sheet with all the columns, or else of the one that comes nearest."""
    headers = [header for sheet in sheets if (header := _best_header(sheet, columns))]
    if not headers:
        raise InputError(f"{file} has nothing in the first {limits.HEADER_WITHIN} rows of any sheet.")
    complete = [header for header in headers if not header.missing]
    if len(complete) > 1:
        names = ", ".join(_name(header.sheet) for header in complete)
        raise InputError(
            f"{file} has the table's columns in several sheets: {names}. Save the one to read in a file of its own."
        )
    if not complete:
        return min(headers, key=_HeaderRow.distance)
    for header in headers:
        if 0 < len(header.missing) <= len(columns.required) / 2:
            lacks = ", ".join(header.missing)
            warn(f"{file}: the sheet {_name(header.sheet)} was not read, since it lacks {lacks}.")
    return complete[0]


def _name(sheet: Sheet) -> str:
    return f"{sheet.title!r} (hidden)" if sheet.is_hidden else repr(sheet.title)


def _best_header(sheet: Sheet, columns: Columns) -> _HeaderRow | None:
    headers = [_header(sheet, row, columns) for row in sorted(sheet.rows) if row <= limits.HEADER_WITHIN]
    named = [header for header in headers if header.names]
    return min(named, key=_HeaderRow.distance, default=None)


def _header(sheet: Sheet, row: int, columns: Columns) -> _HeaderRow:
    """A row as a header. In a header of two rows, a name may be merged down from the row above."""
    merged = [area.min_col for area in sheet.merges if area.min_row < row <= area.max_row]
    names = {}
    for column in sorted({*merged, *(cell.column for cell in sheet.own_cells(row))}):
        cell = sheet.shown_at(row, column)
        if cell is not None and cell.value not in (None, ""):
            names[column] = str(cell.value)
    return _HeaderRow(sheet, row, names, columns.missing(names.values()))


def _records(what: str, header: _HeaderRow, columns: Columns) -> Iterator[Record]:
    sheet = header.sheet
    named = list(header.names)
    found = columns.locate(list(header.names.values()), f"{what}, row {header.row}")
    places = {name: named[at] for name, at in found.items()}
    headings = {name: header.names[column].strip() for name, column in places.items()}
    merges = [sheet.merge_at(header.row, column) for column in places.values()]
    header_top = min((area.min_row for area in merges if area), default=header.row)
    hidden = []
    for row in sorted(sheet.rows):
        where = f"{what}, row {row}"
        if row < header_top and all(places[name] in sheet.rows[row] for name in columns.required):
            warn(f"{where} lies above the header and was not read. If it is a row, move it down.")
        if row <= header.row:
            continue
        try:
            fields = _fields(header, row, places)
        except InputError as error:
            yield Record(where, None, str(error))
            continue
        if fields is None:
            continue
        if row in sheet.hidden_rows:
            hidden.append(row)
        if all(plain(text[:200]) == plain(headings[name]) for name, text in fields.items()):
            yield Record(where, None, "this repeats the header")
        else:
            yield Record(where, fields, headings=headings, is_typed=True)
    if hidden:
        warn(
            f"{what} has hidden or filtered rows, and they were read: {len(hidden)}, from row {hidden[0]}. "
            "To leave them out, delete them."
        )


def _fields(header: _HeaderRow, row: int, places: Mapping[str, int]) -> dict[str, str] | None:
    """The text in each of our columns, or None if the row adds nothing of its own to the table."""
    sheet = header.sheet
    own = sheet.own_cells(row)
    texts = {cell.column: sheet.text(row, cell.column) for cell in own if cell.column in places.values()}
    last_column = max(header.names)
    if area := sheet.merge_at(header.row, last_column):
        last_column = area.max_col
    others = [cell.value for cell in own if cell.column <= last_column and cell.column not in texts]
    if not any(value is not None and str(value).strip() for value in [*texts.values(), *others]):
        return None
    _check_merges(header, row, places)
    return {name: sheet.text(row, column) for name, column in places.items()}


def _check_merges(header: _HeaderRow, row: int, places: Mapping[str, int]) -> None:
    """Refuse a merge that leaves it open which value belongs to which column."""
    sheet = header.sheet
    for name, column in places.items():
        area = sheet.merge_at(row, column)
        if area and area.min_row <= header.row:
            raise InputError(f"{name} is merged with its header, in {area.coord}. Unmerge those cells")
        if area and sheet.text(row, column).strip():
            covered = [other for other in header.names if area.min_col <= other <= area.max_col]
            is_heading = 1 < len(covered) == len(header.names)
            if is_heading or len(set(covered) & set(places.values())) > 1:
                names = " and ".join(repr(header.names[other]) for other in covered)
                raise InputError(f"{area.coord} is merged across the columns {names}. Give each its own cell")
        if above := sheet.merge_at(header.row, column):
            for cell in sheet.own_cells(row):
                if column < cell.column <= above.max_col:
                    raise InputError(
                        f"cell {cell.coordinate} lies under the merged header of {name}, but not in its first "
                        "column. Give each column its own header"
                    )
