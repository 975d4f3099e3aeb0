"""A table's answers: text, token ids, or lists of either."""

import numbers
import re
from collections.abc import Sequence
from typing import Any

from instrlens.datasets.pairs import ContrastPair
from instrlens.errors import InputError, warn
from instrlens.prompts import Answer, accepted, to_turns
from instrlens.tables import Record, as_text, number_items, plain, quoted_items, resembles_list

ANSWERS = ("base_answer", "source_answer")
# What EAP-IG and auto-circuit call them.
_ID_NAMES = [("correct_idx", "incorrect_idx"), ("clean_answer_idx", "corrupted_answer_idx")]
OTHER_ANSWERS = [
    dict(zip(ANSWERS, names, strict=True)) for names in [("answers", "wrong_answers"), *_ID_NAMES]
]
_ID_HEADINGS = {plain(name) for names in _ID_NAMES for name in names}
_WHOLE = re.compile(r"0|[1-9][0-9]{0,6}")  # No vocabulary has ten million tokens.
_YEARS = range(1000, 2101)


def holds_ids(record: Record, column: str, token_ids: bool | None) -> bool:
    """Whether a column's answers are token ids: by the option, or else by the table's name for the column."""
    if token_ids is not None:
        return token_ids
    heading = plain(record.heading(column)).rpartition(".")[2]
    # `answer_idx` is no such name: it often counts the options.
    return heading in _ID_HEADINGS or heading.endswith(("tokenid", "tokenids"))


def read_answer(record: Record, column: str, token_ids: bool | None) -> Answer:
    """A row's answer. Several accepted ones are a tuple."""
    value = record.get(column)
    name = record.heading(column)
    value = value.tolist() if hasattr(value, "tolist") else value  # pandas holds Parquet's lists as arrays.
    are_ids = holds_ids(record, column, token_ids)
    if isinstance(value, str):
        value = _unflatten(name, as_text(name, value).strip(), are_ids)
    read_one = _token_id if are_ids else _text
    if not isinstance(value, list | tuple):
        return read_one(name, value)
    if not value:
        raise InputError(f"{name} is an empty list. Give at least one answer.")
    return tuple(read_one(f"an item of {name}", item) for item in value)


def _unflatten(name: str, text: str, are_ids: bool) -> str | list[str]:
    if items := quoted_items(text):
        return items
    if are_ids:
        return number_items(text) or text
    if resembles_list(text):
        raise InputError(
            f"{name} is {text!r:.60}, which looks like a list turned into text. Write several answers in quotes, "
            """as in ["Peru", "Perú"], and one answer that has brackets as in ["[1, 2]"]. """
            "For token ids, pass token_ids=True."
        )
    return text


def _text(name: str, value: Any) -> str:
    text = as_text(name, value).strip()
    if not text:
        raise InputError(f"{name} is blank.")
    return text


def _token_id(name: str, value: Any) -> int:
    # pandas turns a column of whole numbers into floats if it has a gap.
    written = str(value).strip().removesuffix(".0")
    if not isinstance(value, str | numbers.Real) or not _WHOLE.fullmatch(written):
        raise InputError(
            f"{name} must be a token id, a whole number such as 5335, not {value!r:.60}. "
            "If the answers are text, pass token_ids=False."
        )
    return int(written)


def warn_of_ids(pairs: Sequence[ContrastPair]) -> None:
    """Warn once if a column that was read as text is mostly whole numbers, and some look like token ids."""
    for column in ANSWERS:
        answers = [(text, pair) for pair in pairs for text in _texts(getattr(pair, column))]
        whole = [(text, pair) for text, pair in answers if _WHOLE.fullmatch(text)]
        if len(whole) <= len(answers) / 2:
            continue
        for number, pair in whole:
            if _looks_like_id(number, pair):
                warn(
                    f"{pair.origin}: {column} is {number}, and its column looks like token ids, but was read as "
                    "text, so the digits are what is scored. For ids, pass token_ids=True. If they are text, pass "
                    "token_ids=False."
                )
                return


def _texts(answer: Answer) -> list[str]:
    """What was read as text. A tuple that was written out, as `(1, 2)`, gives its numbers."""
    texts = [one for one in accepted(answer) if isinstance(one, str)]
    return [item for text in texts for item in number_items(text) or [text]]


def _looks_like_id(number: str, pair: ContrastPair) -> bool:
    """Small numbers, years, numbers copied from a prompt and modest sums are ordinary answers."""
    if int(number) < 100 or int(number) in _YEARS:
        return False
    turns = [*to_turns(pair.base), *to_turns(pair.source)]
    in_prompts = {digits for turn in turns for digits in re.findall("[0-9]+", turn.text)}
    return number not in in_prompts and (int(number) >= 1000 or not in_prompts)
