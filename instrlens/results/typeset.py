"""Tables as LaTeX, Markdown and CSV, in which text stays text."""

from __future__ import annotations

import os
import re
from numbers import Integral, Real
from typing import Protocol

import pandas as pd

from instrlens.errors import InputError, check_count
from instrlens.results.files import write_atomic

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_FIGURE = re.compile(r"-?([\d.]+(e-\d+)?|inf)")
_LATEX = str.maketrans(
    {mark: f"\\{mark}" for mark in "&%$#_{}"}
    # After the end of a row, these would be read as its options.
    | {mark: f"{{{mark}}}" for mark in "[]*"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        "'": r"\textquotesingle{}",
        '"': r"\texttt{\char34}",  # LaTeX's default text font has no straight double quote.
        "\n": r"$\hookleftarrow$",
        "␣": r"\textvisiblespace{}",
        "⇥": r"$\rightarrow$",
        "×": r"$\times$",
        "−": "$-$",
    }
)
_MARKDOWN = str.maketrans(
    {mark: f"\\{mark}" for mark in "\\`*_[]|"}
    | {"&": "&amp;", "<": "&lt;", ">": "&gt;", "$": "&#36;", "~": "&#126;", "\n": "<br>"}
)


class HasTable(Protocol):
    """A result."""

    def to_frame(self) -> pd.DataFrame: ...


def to_latex(table: HasTable | pd.DataFrame, *, digits: int = 3) -> str:
    """A table as a LaTeX `tabular`, with every special character escaped. It needs the package booktabs.

    Args:
        table: A result, or any frame, such as some columns of its `to_frame()`. An index with a name is kept.
        digits: The decimals of each floating-point number. One that would round to 0 gets an exponent.

    Returns:
        The source of the table. Characters beyond ASCII are left to your TeX engine.

    Raises:
        InputError: `table` is no table or has no columns, or `digits` is negative.

    Examples:
        >>> print(il.to_latex(result.to_frame()[["layer", "flip_rate"]], digits=2))
    """
    rows, are_numbers = _cells(table, digits)

    def cell(text: str, is_number: bool) -> str:
        if is_number and _FIGURE.fullmatch(text):
            return text.replace("-", "$-$")
        # TeX would join -- into a dash, and ,, into a quotation mark.
        return re.sub(r"(?<=[-,])(?=[-,])", "{}", text.translate(_LATEX))

    head, *body = (" & ".join(map(cell, row, are_numbers)) + r" \\" for row in rows)
    columns = "".join("r" if is_number else "l" for is_number in are_numbers)
    lines = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", head, r"\midrule", *body, r"\bottomrule"]
    return "\n".join([*lines, r"\end{tabular}"])


def to_markdown(table: HasTable | pd.DataFrame, *, digits: int = 3) -> str:
    """A table in GitHub's Markdown, with every special character escaped.

    Args:
        table: A result, or any frame, such as some columns of its `to_frame()`. An index with a name is kept.
        digits: The decimals of each floating-point number. One that would round to 0 gets an exponent.

    Returns:
        The source of the table.

    Raises:
        InputError: `table` is no table or has no columns, or `digits` is negative.

    Examples:
        >>> print(il.to_markdown(result))
    """
    rows, are_numbers = _cells(table, digits)
    head, *body = ([text.translate(_MARKDOWN) for text in row] for row in rows)
    rule = ["---:" if is_number else "---" for is_number in are_numbers]
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, rule, *body))


def save_csv(table: HasTable | pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Write a table as CSV. Text that a spreadsheet would run as a formula, such as `=1+1`, gets a leading `'`.

    Args:
        table: A result, or any frame, such as some columns of its `to_frame()`. An index with a name is kept.
        path: The file to write or replace.

    Raises:
        InputError: `table` is no table, or the file can't be written.

    Examples:
        >>> il.save_csv(result, "onset.csv")
    """
    frame = _frame(table).rename(columns=_defused)
    frame = frame.apply(lambda column: column.map(_defused) if column.dtype.kind in "OU" else column)
    write_atomic(path, frame.to_csv(index=False, lineterminator="\r\n").encode(errors="backslashreplace"))


def _defused(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value


def _frame(table: HasTable | pd.DataFrame) -> pd.DataFrame:
    """A table as a frame, with its index among its columns. Row numbers say nothing, so they are left out."""
    frame = table.to_frame() if hasattr(table, "to_frame") else table
    if not isinstance(frame, pd.DataFrame):
        raise InputError(f"Give a result or a pandas DataFrame, not {table!r:.80}.")
    if any(name is not None for name in frame.index.names) or frame.index.dtype.kind not in "iu":
        names = ["" if name is None else name for name in frame.index.names]
        frame = frame.rename_axis(names).reset_index(allow_duplicates=True)
    return frame


def _cells(table: HasTable | pd.DataFrame, digits: int) -> tuple[list[list[str]], list[bool]]:
    """The heads and then each row as plain text, and which columns hold numbers."""
    check_count("digits", digits, minimum=0)
    frame = _frame(table)
    if frame.columns.empty:
        raise InputError("Give a result or a pandas DataFrame with some columns. This one has none.")
    levels = [name if isinstance(name, tuple) else (name,) for name in frame]
    heads = [" ".join(_visible(str(level)) for level in head).strip(" ") for head in levels]
    rows = [[_text(value, digits) for value in row] for row in frame.itertuples(index=False, name=None)]
    return [heads, *rows], [dtype.kind in "iuf" for dtype in frame.dtypes]


def _text(value: object, digits: int) -> str:
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return ""
    if isinstance(value, Real) and not isinstance(value, Integral):
        number = float(value)
        return f"{number:.1e}" if number and not round(number, digits) else f"{number + 0.0:.{digits}f}"
    return _visible(str(value))


def _visible(text: str) -> str:
    text = re.sub(r"\r\n?", "\n", text).replace("\t", "⇥")
    # Byte-level tokenizers have a token for each control character. TeX stops at one, and Markdown hides it.
    text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda control: f"\\x{ord(control[0]):02x}", text)
    # Both formats would drop these spaces, and the token " the" is not "the".
    return re.sub(r"^ +| +$| {2,}", lambda spaces: "␣" * len(spaces[0]), text)
