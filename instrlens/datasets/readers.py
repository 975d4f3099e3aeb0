"""Contrast pairs from a file, a DataFrame or a Hugging Face dataset."""

from typing import Any

from typing_extensions import Unpack

from instrlens import tables
from instrlens.datasets.pairs import Dataset
from instrlens.datasets.rows import TableOptions, build, pair_columns
from instrlens.keywords import takes_keywords_of


@takes_keywords_of(TableOptions)
def read(path: tables.Location, *, encoding: str | None = None, **options: Unpack[TableOptions]) -> Dataset:
    """Read a file with the columns `base`, `source`, `base_answer` and `source_answer`.

    The column names of EAP-IG and auto-circuit are recognised too. An answer may be a list, of which any item is
    right. Where a pair has no `[INSTR]` tags, its span is the words in which the prompts differ.

    Args:
        path: A CSV, TSV, JSON, JSON Lines, Parquet or .xlsx file.
        encoding: The file's encoding, such as "cp1252". UTF-8, and UTF-16 with its byte-order mark, need none.
        **options: `columns`, `name`, `match_case` and `token_ids`, as in `TableOptions`.

    Returns:
        A pair for each row, in order.

    Raises:
        InputError: An option is malformed, or the file can't be read or has bad rows, which the message names.

    Examples:
        >>> il.find_onset(model, il.datasets.read("pairs.csv", columns={"source": "corrupted_hard"}))
    """
    file = tables.as_path(path)
    if options.get("name") is None:
        options["name"] = file.stem
    return build(file, tables.read(file, pair_columns(options), encoding=encoding), options)


@takes_keywords_of(TableOptions)
def from_frame(frame: Any, **options: Unpack[TableOptions]) -> Dataset:
    """The pairs in a pandas DataFrame.

    Floats and missing values are refused, since the text that they were parsed from is lost.

    Args:
        frame: A DataFrame with the columns that `read` takes.
        **options: `columns`, `name`, `match_case` and `token_ids`, as in `TableOptions`.

    Returns:
        A pair for each row, in order.

    Raises:
        InputError: An option is malformed, a column is missing, or there are bad rows, which the message names.

    Examples:
        >>> frame = pd.read_csv("pairs.csv", dtype=str, keep_default_na=False)
        >>> il.datasets.from_frame(frame, name="capitals")
    """
    return build("The DataFrame", tables.frame_rows(frame, pair_columns(options)), options, parsed=True)


@takes_keywords_of(TableOptions)
def from_huggingface(dataset: Any, **options: Unpack[TableOptions]) -> Dataset:
    """The pairs in a Hugging Face dataset.

    Args:
        dataset: One split, streamed or not, with the columns that `read` takes.
        **options: `columns`, `name`, `match_case` and `token_ids`, as in `TableOptions`.

    Returns:
        A pair for each row, in order.

    Raises:
        InputError: An option is malformed, a column is missing, or there are bad rows, which the message names.

    Examples:
        >>> from datasets import load_dataset
        >>> il.datasets.from_huggingface(load_dataset("json", data_files="pairs.jsonl", split="train"))
    """
    return build("The dataset", tables.huggingface_rows(dataset, pair_columns(options)), options, parsed=True)
