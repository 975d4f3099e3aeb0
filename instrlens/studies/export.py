"""Tables as CSV and figures as images."""

import os
import re
import tempfile
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import quote

import pandas as pd
import plotly.io
from plotly.graph_objects import Figure

from instrlens.errors import InputError, check_choice
from instrlens.results import write_atomic

IMAGE_FORMATS = ("pdf", "svg", "png")
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")


def write_csv(path: str | os.PathLike[str], frame: pd.DataFrame) -> None:
    """Write UTF-8 CSV in which no text is a formula."""

    def defused(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value

    text = {name: column.map(defused) for name, column in frame.items() if column.dtype.kind == "O"}
    written = frame.assign(**text).to_csv(index=False, lineterminator="\r\n")
    write_atomic(path, written.encode(errors="backslashreplace"))


def file_name(label: str) -> str:
    """A label as part of a file's name. Different labels give different names."""
    return quote(label, safe="")


def check_images(format: str) -> None:
    """Refuse a format that can't be written here. Call it before a long run."""
    check_choice("The figures' format", format, IMAGE_FORMATS)
    if find_spec("kaleido") is None:
        raise InputError("Saving figures needs kaleido. Run: pip install 'instrlens[figures]'")


def write_figures(folder: str | os.PathLike[str], figures: Mapping[str, Figure], format: str) -> list[Path]:
    """Draw all the figures in one browser, each at its own size."""
    check_images(format)
    if not figures:
        raise InputError("No cell of this study has a result, so there are no figures. See its failures.")
    names, drawn = [f"{name}.{format}" for name in figures], list(figures.values())
    columns = [len({axis.domain for axis in figure.select_xaxes()}) for figure in drawn]
    with tempfile.TemporaryDirectory() as scratch:
        try:
            plotly.io.write_images(
                drawn,
                [Path(scratch, name) for name in names],
                format=format,
                width=[max(900, 330 * count) for count in columns],
                height=[figure.layout.height or 500 for figure in drawn],
                scale=2 if format == "png" else 1,
            )
        except RuntimeError as error:
            raise InputError(
                f"kaleido could not draw the figures: {error}\nIt needs Chrome or Chromium: run plotly_get_chrome."
            ) from error
        for name in names:
            write_atomic(Path(folder, name), Path(scratch, name).read_bytes())
    return [Path(folder, name).expanduser() for name in names]
