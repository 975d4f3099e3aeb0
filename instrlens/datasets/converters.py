"""Contrast pairs from a DataFrame or a Hugging Face dataset."""

from collections.abc import Mapping
from typing import Any

from instrlens import tables
from instrlens.datasets.pairs import Dataset
from instrlens.datasets.rows import ANSWERS, PROMPTS, build
from instrlens.tables.memory import frame_rows, huggingface_rows


def from_frame(
    frame: Any, *, columns: Mapping[str, str] | None = None, name: str = "custom", match_case: bool = False
) -> Dataset:
    """The pairs in a pandas DataFrame, with the columns and options of `read`.

    Floats and missing values are refused, since the text that they were parsed from is lost.
    """
    records = frame_rows(frame, tables.Columns(PROMPTS + ANSWERS, renamed=columns))
    return build("The DataFrame", records, name=name, match_case=match_case)


def from_huggingface(
    dataset: Any, *, columns: Mapping[str, str] | None = None, name: str = "custom", match_case: bool = False
) -> Dataset:
    """The pairs in one split of a Hugging Face dataset, streamed or not, with the columns and options of `read`."""
    records = huggingface_rows(dataset, tables.Columns(PROMPTS + ANSWERS, renamed=columns))
    return build("The dataset", records, name=name, match_case=match_case)
