"""An answer, and the ways to spell it in tokens."""

import reprlib
import string
from collections.abc import Sequence
from typing import Any

from instrlens.errors import InputError

Answer = str | int | Sequence[str | int]  # Text, a token id, or several of which any is right.
Spelling = tuple[int, ...]


def checked_answer(name: str, answer: Any) -> Answer:
    """An answer as plain values, with several in a tuple."""
    plain = answer.tolist() if hasattr(answer, "tolist") else answer
    several = isinstance(plain, list | tuple)
    options = [item.tolist() if hasattr(item, "tolist") else item for item in (plain if several else [plain])]
    if not options or not all(map(_is_answer, options)):
        raise InputError(
            f"{name} must be a string that isn't blank, a token id, or a list of those; not {reprlib.repr(answer):.80}."
        )
    return tuple(options) if several else plain


def _is_answer(value: object) -> bool:
    return bool(value.strip()) if isinstance(value, str) else type(value) is int and value >= 0


def accepted(answer: Answer) -> list[str | int]:
    """Each text or token id that is right."""
    return [answer] if isinstance(answer, str | int) else list(answer)


def answer_text(tokenizer: Any, answer: Answer) -> str:
    """An answer for messages and figures."""
    return " / ".join(one if isinstance(one, str) else tokenizer.decode([one]) for one in accepted(answer))


def spellings(tokenizer: Any, answer: Answer, *, match_case: bool = False) -> list[Spelling]:
    """The tokens of each way to give an answer.

    Text may come as typed, in lower case or capitalised, with or without a leading space. An id is that token
    and no other.
    """
    found: list[Spelling] = []
    for one in accepted(answer):
        if isinstance(one, int):
            if one >= len(tokenizer):
                raise InputError(
                    f"The answer {one} is not a token id of this model, which has {len(tokenizer)} tokens. "
                    "Take ids from its own tokenizer, or give the answer as text."
                )
            found.append((one,))
        else:
            found += as_typed(tokenizer, [one.strip()] if match_case else _cases(one.strip()))
    return list(dict.fromkeys(found))


def _cases(text: str) -> list[str]:
    capitalised = [text[0].upper() + text[1:], text.capitalize(), string.capwords(text)]
    return list(dict.fromkeys([text, text.lower(), *capitalised]))


def as_typed(tokenizer: Any, words: Sequence[str]) -> list[Spelling]:
    """Each word's tokens with a leading space and without one.

    A bare space is never an answer, so where ` 7` is two tokens the digit counts.
    """
    # After a newline, a SentencePiece tokenizer adds no space of its own.
    texts = [f"\n{space}{word}" for word in words for space in (" ", "")]
    found = []
    for row in tokenizer(texts, add_special_tokens=False)["input_ids"]:
        start = next((at for at, token in enumerate(row) if tokenizer.decode([token]).strip()), None)
        if start is not None:
            found.append(tuple(row[start:]))
    return found


def is_spelt(tokenizer: Any, answer: Answer, tokens: Sequence[int], *, match_case: bool = False) -> bool:
    """Whether `tokens` are the answer, however its text is split."""
    fold = str if match_case else str.casefold
    text = fold(tokenizer.decode(tokens).strip())
    return any(
        list(tokens) == [one] if isinstance(one, int) else text == fold(one.strip())
        for one in accepted(answer)
    )
