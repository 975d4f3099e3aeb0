"""Tables as CSV and figures as images."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import pandas as pd
from plotly.graph_objects import Figure

from instrlens.errors import InputError
from instrlens.results import check_images, write_atomic, write_images
from instrlens.tables import as_path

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


def write_figures(folder: str | os.PathLike[str], figures: Mapping[str, Figure], format: str) -> list[Path]:
    """Write each figure under its name, and return the paths."""
    check_images(format)
    if not figures:
        raise InputError("No cell of this study has a result, so there are no figures. See its failures.")
    files = {as_path(folder) / f"{name}.{format}": figure for name, figure in figures.items()}
    write_images(files, format)
    return list(files)
