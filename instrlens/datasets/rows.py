"""From the rows of any table to a dataset."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any

from typing_extensions import TypedDict

from instrlens import tables
from instrlens.datasets.answer_cells import ANSWERS, OTHER_ANSWERS, holds_ids, read_answer, warn_of_ids
from instrlens.datasets.pairs import ContrastPair, Dataset
from instrlens.datasets.tagging import Written, tag, with_texts
from instrlens.errors import InputError, check_options, warn
from instrlens.tables import as_text, check_characters, check_depth, note_numbers

PROMPTS = ("base", "source")
# What EAP-IG and auto-circuit call them.
_OTHER_PROMPTS = [{"base": "clean", "source": "corrupted"}, {"base": "clean", "source": "corrupt"}]
_FLATTENED = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:.*\}\s*\]\s*""", re.DOTALL)


class TableOptions(TypedDict, total=False):
    """The keywords that `read`, `from_frame`, `from_huggingface` and `from_template` all take.

    Attributes:
        columns: Our names to the table's, as in `{"source": "corrupted_hard"}`, or `{"base_word": "clean"}` for a
            template's slot.
        name: What results call the dataset. By default it is "custom", or in `read` the file's name without its
            extension.
        match_case: True tells the answer `Sigma` from `sigma`.
        token_ids: Whether the answers are token ids. By default only columns named so are, such as
            `correct_idx`; others are text, with a warning if they look like ids.

    Examples:
        >>> il.datasets.read("pairs.csv", name="capitals", match_case=True)
    """

    columns: Mapping[str, str] | None
    name: str | None
    match_case: Annotated[bool, False]
    token_ids: bool | None


def pair_columns(options: TableOptions) -> tables.Columns:
    """The two prompts and their answers. A misspelt keyword is refused first, or it might seem a missing column."""
    check_options(options, TableOptions)
    other_names = _OTHER_PROMPTS + OTHER_ANSWERS
    return tables.Columns(PROMPTS + ANSWERS, renamed=options.get("columns"), other_names=other_names)


def build(
    what: object,
    records: Iterable[tables.Record],
    options: TableOptions,
    *,
    parsed: bool = False,
    prompt: Callable[[tables.Record, str], Any] = tables.Record.get,
) -> Dataset:
    """A pair for every row, or an error that names the bad ones.

    `parsed` says that another library read the table, and may have turned text into numbers.
    `prompt(row, side)` gives a row's prompts.
    """
    name = "custom" if options.get("name") is None else options["name"]
    match_case = options.get("match_case", False)
    token_ids = options.get("token_ids")
    if not isinstance(name, str) or not name.strip():
        raise InputError(f"name must be a string that isn't blank, not {name!r}.")
    if not isinstance(match_case, bool):
        raise InputError(f"match_case must be True or False, not {match_case!r}.")
    if not isinstance(token_ids, bool | None):
        raise InputError(f"token_ids must be True, False or None, not {token_ids!r}.")
    doubts = []

    def numbers_are_meant(record: tables.Record, column: str) -> bool:
        return column in ANSWERS and (token_ids is not None or holds_ids(record, column, token_ids))

    def pair(record: tables.Record) -> ContrastPair:
        base, source, doubt = tag(*(as_prompt(side, prompt(record, side)) for side in PROMPTS))
        first, second = (read_answer(record, column, token_ids) for column in ANSWERS)
        if doubt:
            doubts.append(f"{record.where}: {doubt}")
        return ContrastPair(base, source, first, second, match_case=match_case, origin=record.where)

    pairs = tables.convert(what, note_numbers(records, numbers_are_meant) if parsed else records, pair)
    if token_ids is None:
        warn_of_ids(pairs)
    if doubts:
        warn(
            f"In {len(doubts)} of {len(pairs)} pairs the prompts differ in several places, and the span takes "
            f"in all of them. The first is {doubts[0]}. If that is meant, say so with [INSTR] tags."
        )
    return Dataset(tuple(pairs), name=name)


def as_prompt(name: str, value: Any) -> Written:
    """A table's value as text or as a list of chat messages."""
    check_depth(name, value)
    value = value.tolist() if hasattr(value, "tolist") else value  # pandas holds Parquet's lists as arrays.
    if not isinstance(value, list | tuple):
        text = as_text(name, value)
        if not text.strip():
            raise InputError(f"{name} is blank.")
        if _FLATTENED.fullmatch(text):
            raise InputError(f"{name} is a list of messages turned into text. Save it as a list, in JSON.")
        return text
    if not value or not all(
        isinstance(item, Mapping) and {"role", "content"} <= item.keys() for item in value
    ):
        raise InputError(f"{name} must be text, or messages with a role and a content, not {value!r:.60}.")
    # Parquet gives every message the fields that any has, as nulls. One order of keys lets repeats be seen.
    messages = [
        {key: item[key] for key in ("role", "content", *sorted(item, key=str)) if item[key] is not None}
        for item in value
    ]
    contents = [as_text(f"a message of {name}", item["content"]) for item in value]
    check_characters(name, sum(map(len, contents)))
    return with_texts(messages, contents)
