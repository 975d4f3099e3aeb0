"""Find a text in token ids that someone else made. They may be padded, generated, or split in any way."""

import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

from instrlens.errors import InputError
from instrlens.prompts.spans import SpanMask
from instrlens.prompts.turns import system_turn, turn_marks
from instrlens.prompts.words import is_whole

LONGEST_CHARACTER = 4  # In byte tokens.


def locate(
    tokenizer: Any, ids: Sequence[int], text: str, occurrence: int | None, *, whole_words: bool = False
) -> SpanMask | None:
    """Every token that overlaps `text`, or None if it isn't there. Of several matches, `occurrence` chooses.

    In a chat, the system turn's copy is the one meant, however often other turns quote it. With `whole_words`, a match
    inside a longer word or number is none.
    """

    def decode(start: int, end: int) -> str:
        return tokenizer.decode(ids[start:end], clean_up_tokenization_spaces=False)

    whole = decode(0, len(ids))
    # A template may have trimmed the text, and the tokenizer may have normalised it.
    forms = [text.lstrip(" "), text.strip(), _normalised(tokenizer, text.strip())]
    forms = [form for form in forms if form and form in whole]
    if not forms:
        return None
    system = system_turn(tokenizer, whole)
    form = next((form for form in forms if form in whole[system.start : system.stop]), forms[0])
    matches = [match.start() for match in re.finditer(re.escape(form), whole)]
    starts = [start for start in matches if not whole_words or is_whole(whole, start, start + len(form))]
    if not starts:
        return None
    in_system = [start for start in starts if start in system]
    count = len(starts)
    marks = turn_marks(tokenizer)
    if (
        in_system and marks.system_place != "own"
    ):  # Copies after the message's first possible end may be the user's.
        in_system = [
            start for start in in_system if start < whole.find(marks.after_system, in_system[0] + len(form))
        ]
    if occurrence is None and len(in_system or starts) > 1:
        raise InputError(
            f"{text!r:.80} occurs {count} times. Pass occurrence=0 for the first, or -1 for the last."
        )
    if not -count <= (occurrence or 0) < count:
        raise InputError(f"{text!r:.80} occurs {count} times; use occurrence=0 to {count - 1}.")
    earlier = matches.index(in_system[0] if in_system and not occurrence else starts[occurrence or 0])
    end = _fewest(len(ids), lambda size: decode(0, size).count(form) > earlier)
    size = _fewest(end, lambda size: form in decode(end - size, end))
    return SpanMask.from_indices(range(end - size, end), len(ids))


def is_in_another_turn(tokenizer: Any, ids: Sequence[int], span: SpanMask) -> bool:
    """Whether `ids` are a chat that has a place for a system message, and `span` begins elsewhere."""
    marks = turn_marks(tokenizer)
    whole = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
    if marks.system_place is None or not marks.user_opening or marks.user_opening not in whole:
        return False
    through_first = tokenizer.decode(ids[: span.indices[0] + 1], clean_up_tokenization_spaces=False)
    return len(through_first) - 1 not in system_turn(tokenizer, whole)


def _normalised(tokenizer: Any, text: str) -> str:
    """The text as its tokens give it back.

    A call of the tokenizer itself would reset its padding, under a thread that is using it.
    """
    if not getattr(tokenizer, "is_fast", False):
        ids = tokenizer.encode(text, add_special_tokens=False)
    else:
        encoding = tokenizer.backend_tokenizer.encode(text, add_special_tokens=False)
        is_cut = max((end for _, end in encoding.offsets), default=0) < len(text)
        ids = [] if is_cut else list(compress(encoding.ids, encoding.attention_mask))
    return tokenizer.decode(ids, clean_up_tokenization_spaces=False).strip()


def _fewest(most: int, enough: Callable[[int], bool]) -> int:
    """The fewest tokens that are enough.

    A cut inside a character can garble its neighbours, which misleads a bisection. So it then steps back.
    """
    size = bisect_left(range(most), True, key=enough)
    while fewer := [less for less in range(max(size - LONGEST_CHARACTER, 0), size) if enough(less)]:
        size = fewer[0]
    return size
