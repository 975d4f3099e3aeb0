"""Contrast pairs from a file."""

import os
from collections.abc import Mapping
from pathlib import Path

from instrlens.datasets.pairs import ContrastPair, Dataset

COLUMNS = ("base", "source", "base_answer", "source_answer")


def read(
    path: str | os.PathLike[str],
    *,
    columns: Mapping[str, str] | None = None,
    name: str | None = None,
    encoding: str | None = None,
    match_case: bool = False,
) -> Dataset:
    """Read tagged pairs from a CSV file."""
    import csv

    names = [(columns or {}).get(column, column) for column in COLUMNS]
    with open(path, encoding=encoding or "utf-8-sig", newline="") as file:
        rows = [[row[column] for column in names] for row in csv.DictReader(file)]
    pairs = tuple(ContrastPair(*row, match_case=match_case) for row in rows)
    return Dataset(pairs, name=name or Path(path).stem)
