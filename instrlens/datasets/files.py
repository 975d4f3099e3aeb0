"""Contrast pairs from a file."""

from collections.abc import Mapping

from instrlens import tables
from instrlens.datasets.layouts import pair_columns
from instrlens.datasets.pairs import Dataset
from instrlens.datasets.rows import build


def read(
    path: tables.Location,
    *,
    columns: Mapping[str, str] | None = None,
    name: str | None = None,
    encoding: str | None = None,
    match_case: bool = False,
    token_ids: bool | None = None,
) -> Dataset:
    """Read a file with the columns `base`, `source`, `base_answer` and `source_answer`.

    The column names of EAP-IG and auto-circuit are recognised too. An answer may be a list, of which any item is
    right. Where a pair has no `[INSTR]` tags, its span is the words in which the prompts differ.

    Args:
        path: A CSV, TSV, JSON, JSON Lines, Parquet or .xlsx file.
        columns: Our names to the file's, as in `{"source": "corrupted_hard"}`.
        name: What results call the dataset. By default the file's name without its extension.
        encoding: The file's encoding, such as "cp1252". UTF-8, and UTF-16 with its byte-order mark, need none.
        match_case: Tell the answer `Sigma` from `sigma`.
        token_ids: Whether the answers are token ids. By default only columns named so are, such as
            `correct_idx`; others are text, with a warning if they look like ids.

    Returns:
        A pair for each row, in order.

    Raises:
        InputError: An option is malformed, or the file can't be read or has bad rows, which the message names.

    Examples:
        >>> il.find_onset(model, il.datasets.read("pairs.csv", columns={"source": "corrupted_hard"}))
    """
    file = tables.as_path(path)
    records = tables.read(file, pair_columns(columns), encoding=encoding)
    name = file.stem if name is None else name
    return build(file, records, name=name, match_case=match_case, token_ids=token_ids)
