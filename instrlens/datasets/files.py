"""Contrast pairs from a file."""

from collections.abc import Mapping

from instrlens import tables
from instrlens.datasets.pairs import Dataset
from instrlens.datasets.rows import ANSWERS, PROMPTS, build


def read(
    path: tables.Location,
    *,
    columns: Mapping[str, str] | None = None,
    name: str | None = None,
    encoding: str | None = None,
    match_case: bool = False,
) -> Dataset:
    """Read a CSV, TSV, JSON, JSON Lines or Parquet file with `base`, `source`, `base_answer`, `source_answer`.

    Where a pair has no `[INSTR]` tags, its span is the words in which the prompts differ. Bad rows are an error
    that names their lines.

    Args:
        columns: Our names to the file's, as in `{"base": "clean", "source": "corrupt"}`.
        name: What results call the dataset. By default the file's name without its extension.
        encoding: By default it is found from the file, with a warning if that takes a guess.
        match_case: Tell the answer `Sigma` from `sigma`.
    """
    file = tables.as_path(path)
    records = tables.read(file, tables.Columns(PROMPTS + ANSWERS, renamed=columns), encoding=encoding)
    return build(file, records, name=file.stem if name is None else name, match_case=match_case)
