"""The text that a workbook's cell shows."""

from __future__ import annotations

import re
from decimal import ROUND_HALF_UP, Decimal
from typing import TYPE_CHECKING

from instrlens.errors import InputError

if TYPE_CHECKING:
    from openpyxl.cell.read_only import ReadOnlyCell

_AS_TEXT = "Format the column as Text, and type the value again"
_DIGITS_KEPT = 15  # By a spreadsheet, of any number.


def shown(cell: ReadOnlyCell, formula: str | None) -> str:
    """A cell as its author sees it. One whose look depends on the spreadsheet's language is refused."""
    from openpyxl.utils.escape import unescape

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
