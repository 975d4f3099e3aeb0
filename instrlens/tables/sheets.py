"""A workbook's sheets as their filled cells, however far apart those lie.

openpyxl's own sheets make an object for every cell of a merged area or of a row's width, and its read-only sheets
drop merges and hidden rows. So this file, and no other, uses the parser that lies beneath both.
"""

from __future__ import annotations

import io
from bisect import bisect_right
from dataclasses import dataclass, field
from operator import attrgetter
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.worksheet.cell_range import CellRange

_TOP = attrgetter("min_row")


@dataclass
class Sheet:
    """One sheet. Rows and columns count from 1, as in a spreadsheet.

    Attributes:
        title: The name on its tab.
        is_hidden: Whether the whole sheet is hidden.
        rows: The cells that hold a value or a formula, by row and then by column.
        formulas: Each formula's text, by its row and column. Its cell holds the saved result.
        merges: The merged areas, from the top down.
        hidden_rows: The rows that are hidden or filtered out.
    """

    title: str
    is_hidden: bool
    rows: dict[int, dict[int, ReadOnlyCell]] = field(default_factory=dict)
    formulas: dict[tuple[int, int], str] = field(default_factory=dict)
    merges: list[CellRange] = field(default_factory=list)
    hidden_rows: set[int] = field(default_factory=set)
    _merges_by_column: dict[int, list[CellRange]] = field(default_factory=dict)

    def merge_at(self, row: int, column: int) -> CellRange | None:
        """The merged area that covers `row` and `column`, if there is one."""
        if column not in self._merges_by_column:
            crossing = [area for area in self.merges if area.min_col <= column <= area.max_col]
            self._merges_by_column[column] = crossing
        areas = self._merges_by_column[column]
        started = bisect_right(areas, row, key=_TOP)
        return areas[started - 1] if started and row <= areas[started - 1].max_row else None

    def shown_at(self, row: int, column: int) -> ReadOnlyCell | None:
        """The filled cell that is seen at `row` and `column`. In a merged area that is its top left one."""
        if area := self.merge_at(row, column):
            return self.rows.get(area.min_row, {}).get(area.min_col)
        return self.rows.get(row, {}).get(column)

    def own_cells(self, row: int) -> list[ReadOnlyCell]:
        """The filled cells of `row`, less any whose old value a merge has covered up."""
        return [cell for column, cell in self.rows[row].items() if self.shown_at(row, column) is cell]


def read_sheets(data: bytes) -> list[Sheet]:
    """The sheets of the .xlsx file whose bytes are `data`."""
    import openpyxl

    book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, keep_links=False)
    return [_read_sheet(worksheet) for worksheet in book.worksheets]


def _read_sheet(worksheet: Any) -> Sheet:
    from openpyxl.cell.read_only import ReadOnlyCell

    sheet = Sheet(worksheet.title, is_hidden=worksheet.sheet_state != "visible")
    # A parser gives either the formulas or their results, and a result that was never saved looks like no cell.
    for _, cells in _parser(worksheet, results=False).parse():
        for cell in cells:
            if cell["data_type"] == "f":
                formula = getattr(cell["value"], "text", cell["value"])  # An array formula is an object.
                sheet.formulas[cell["row"], cell["column"]] = str(formula)
    parser = _parser(worksheet, results=True)
    for _, cells in parser.parse():
        for cell in cells:
            if cell["value"] is not None or (cell["row"], cell["column"]) in sheet.formulas:
                sheet.rows.setdefault(cell["row"], {})[cell["column"]] = ReadOnlyCell(worksheet, **cell)
    if parser.merged_cells:
        sheet.merges = sorted(parser.merged_cells.mergeCell, key=_TOP)
    for row, attributes in parser.row_dimensions.items():
        if attributes.get("hidden") in ("1", "true"):
            sheet.hidden_rows.add(int(row))
    return sheet


def _parser(worksheet: Any, *, results: bool) -> Any:
    from openpyxl.worksheet._reader import WorkSheetParser

    book = worksheet.parent
    return WorkSheetParser(
        worksheet._get_source(),
        worksheet._shared_strings,
        data_only=results,
        epoch=book.epoch,
        date_formats=book._date_formats,
        timedelta_formats=book._timedelta_formats,
    )
