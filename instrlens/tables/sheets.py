"""A workbook's sheets as their filled cells, however far apart those lie, and the text that each cell shows.

openpyxl's own sheets make an object for every cell of a merged area or of a row's width, and its read-only sheets
drop merges and hidden rows. So this file, and no other, uses the parser that lies beneath both.
"""

from __future__ import annotations

import io
import re
import warnings
import zipfile
from bisect import bisect_right
from dataclasses import dataclass, field
from decimal import ROUND_HALF_UP, Decimal
from importlib.util import find_spec
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from instrlens.errors import InputError
from instrlens.tables import limits

if TYPE_CHECKING:
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.worksheet.cell_range import CellRange

_TOP = attrgetter("min_row")
_AS_TEXT = "Format the column as Text, and type the value again"
_DIGITS_KEPT = 15  # By a spreadsheet, of any number.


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

    def text(self, row: int, column: int) -> str:
        """A cell as its author sees it. One whose look depends on the spreadsheet's language is refused."""
        from openpyxl.utils.escape import unescape

        cell = self.shown_at(row, column)
        if cell is None:
            return ""
        formula = self.formulas.get((cell.row, cell.column))
        value = cell.value
        where = f"cell {cell.coordinate}"
        if value is None:
            # A formula whose result is empty text is saved with the type "str" and no value.
            if formula and cell.data_type != "str":
                raise InputError(
                    f"{where} is the formula {formula!r:.60}, whose result was never saved. Open the workbook in "
                    "a spreadsheet and save it; or, if this is text, put ' before it"
                )
            return ""
        if cell.data_type == "e":
            raise InputError(f"{where} holds the error {value}")
        if isinstance(value, str):
            return unescape(value).replace("\r\n", "\n").replace("\r", "\n")
        if isinstance(value, bool):
            return str(value).upper()
        if formula and value == 0:
            raise InputError(
                f"{where} is the formula {formula!r:.60} with the result 0, which some programs save in place of any "
                "result. Recalculate the workbook in a spreadsheet, then paste the column as values"
            )
        if isinstance(value, int | float):
            return _number(where, value, cell.number_format)
        raise InputError(f"{where} is a date or time ({value}), so what was typed is lost. {_AS_TEXT}")


def _number(where: str, value: float, number_format: str) -> str:
    if abs(value) >= 10**_DIGITS_KEPT:
        raise InputError(f"{where} is a number of more digits than a spreadsheet keeps. {_AS_TEXT}")
    number = Decimal(f"{value:.{_DIGITS_KEPT}g}")
    if number_format.lower() in ("general", "@"):
        return f"{number:f}"
    if not re.fullmatch(r"0+(\.0{1,12})?", number_format):
        raise InputError(f"{where} is the number {value}, shown in the format {number_format!r}. {_AS_TEXT}")
    rounded = number.quantize(Decimal(number_format), ROUND_HALF_UP)
    digits = f"{abs(rounded):f}".zfill(len(number_format))
    return f"-{digits}" if rounded < 0 else digits


def read_sheets(file: Path, data: bytes) -> list[Sheet]:
    """The sheets of the .xlsx `file`, whose bytes are `data`."""
    # Damage raises whatever the zip reader, the XML parser or openpyxl meets first.
    try:
        _check_archive(file, zipfile.ZipFile(io.BytesIO(data)).infolist())
        import openpyxl

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # About styles and drawings that it drops.
            book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, keep_links=False)
            return [_read_sheet(worksheet) for worksheet in book.worksheets]
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"Can't read {file} as a workbook ({error}). Check that it was saved whole."
        ) from error


def _check_archive(file: Path, parts: list[zipfile.ZipInfo]) -> None:
    """Refuse a zip archive that can't be read as a workbook here."""
    if not any(part.filename.startswith("xl/workbook") and part.filename.endswith(".xml") for part in parts):
        raise InputError(
            f"{file} is a zip archive, or a workbook that is not .xlsx. Unpack it, or save it as .xlsx or CSV."
        )
    limits.check_bytes(f"{file}, once unpacked,", sum(part.file_size for part in parts))
    if find_spec("openpyxl") is None:
        raise InputError(
            f"{file} is a workbook, and reading it needs openpyxl. Run: pip install 'openpyxl>=3.1,<3.2'"
        )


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
