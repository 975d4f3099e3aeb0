"""Contrast pairs from a DataFrame or a Hugging Face dataset."""

from collections.abc import Mapping
from typing import Any

from instrlens.datasets.layouts import pair_columns
from instrlens.datasets.pairs import Dataset
from instrlens.datasets.rows import build
from instrlens.tables import frame_rows, huggingface_rows


def from_frame(
    frame: Any,
    *,
    columns: Mapping[str, str] | None = None,
    name: str = "custom",
    match_case: bool = False,
    token_ids: bool | None = None,
) -> Dataset:
    """The pairs in a pandas DataFrame.

    Floats and missing values are refused, since the text that they were parsed from is lost.

    Args:
        frame: A DataFrame with the columns that `read` takes.
        columns: Our names to the frame's, as in `{"source": "corrupted_hard"}`.
        name: What results call the dataset.
        match_case: Tell the answer `Sigma` from `sigma`.
        token_ids: Whether the answers are token ids, as in `read`.

    Returns:
        A pair for each row, in order.

    Raises:
        InputError: An option is malformed, a column is missing, or there are bad rows, which the message names.

    Examples:
        >>> frame = pd.read_csv("pairs.csv", dtype=str, keep_default_na=False)
        >>> il.datasets.from_frame(frame, name="capitals")
    """
    records = frame_rows(frame, pair_columns(columns))
    return build("The DataFrame", records, name=name, match_case=match_case, token_ids=token_ids, parsed=True)


def from_huggingface(
    dataset: Any,
    *,
    columns: Mapping[str, str] | None = None,
    name: str = "custom",
    match_case: bool = False,
    token_ids: bool | None = None,
) -> Dataset:
    """The pairs in a Hugging Face dataset.

    Args:
        dataset: One split, streamed or not, with the columns that `read` takes.
        columns: Our names to the dataset's, as in `{"source": "corrupted_hard"}`.
        name: What results call the dataset.
        match_case: Tell the answer `Sigma` from `sigma`.
        token_ids: Whether the answers are token ids, as in `read`.

    Returns:
        A pair for each row, in order.

    Raises:
        InputError: An option is malformed, a column is missing, or there are bad rows, which the message names.

    Examples:
        >>> from datasets import load_dataset
        >>> il.datasets.from_huggingface(load_dataset("json", data_files="pairs.jsonl", split="train"))
    """
    records = huggingface_rows(dataset, pair_columns(columns))
    return build("The dataset", records, name=name, match_case=match_case, token_ids=token_ids, parsed=True)
