"""Find a span in token ids that someone else made. They may be padded, generated, or split in any way.

1. Decode the ids, and tell whose turn each part of that text is.
2. Take the longest wording whose every passage has a copy in its own turn.
3. The span is every token that overlaps one of those copies.
"""

import warnings
from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any

from instrlens.errors import InputError
from instrlens.prompts.roles import RenderedChat
from instrlens.prompts.spans import SpanMask, exact_text
from instrlens.prompts.wordings import Copy, Passage, Wording, all_copies, in_turn, is_worded, text_of

LONGEST_CHARACTER = 4  # In byte tokens.


def locate(
    tokenizer: Any,
    ids: Sequence[int],
    wordings: Sequence[Wording],
    occurrence: int | None = None,
    template: str | None = None,
) -> SpanMask | None:
    """The span of one of the wordings, or None if none is there. Of several copies, `occurrence` chooses.

    The ids are a chat in `template`, or else in the tokenizer's own. A span that can't be told is an error.
    """
    chat = RenderedChat(tokenizer, exact_text(tokenizer, ids), template)
    held = {}
    for wording in sorted(wordings, key=_preference):
        copies = [_candidates(chat, passage, occurrence) for passage in wording]
        if all(copies):
            held[wording] = copies
    if not held:
        return None
    (wording, copies), *others = held.items()
    chosen = []
    for passage, some in zip(wording, copies, strict=True):
        is_settled = occurrence is None or (len(wording) > 1 and passage.occurrence is not None)
        chosen.append(_choose(passage, some, passage.occurrence if is_settled else occurrence))
    for other, rivals in others:
        if not is_worded(text_of(other), wording) and not all(_overlap(some, chosen) for some in rivals):
            raise InputError(
                f"there are both {text_of(wording)!r:.80} and {text_of(other)!r:.80}. Name one with instruction=."
            )
    tokens = [_tokens(chat, ids, passage.text, copy) for passage, copy in zip(wording, chosen, strict=True)]
    span = SpanMask.from_indices((at for some in tokens for at in some), len(ids))
    return span._holding(tuple(ids[at] for at in span.indices))


def _preference(wording: Wording) -> tuple[int, bool]:
    """The longest wording comes first, and of equal ones that of the system turn."""
    return -len(text_of(wording)), wording[0].turn != "system"


def _overlap(some: Sequence[Copy], others: Sequence[Copy]) -> bool:
    return any(one.start < other.end and other.start < one.end for one in some for other in others)


def _candidates(chat: RenderedChat, passage: Passage, occurrence: int | None) -> list[Copy]:
    """The copies that may be steered."""
    copies = all_copies(chat, passage)
    if passage.turn not in (None, "system"):
        found = in_turn(copies, passage.turn or "any")
    elif found := in_turn(copies, "system"):
        found = found if passage.turn else copies
    elif found := [copy for copy in copies if copy.kind == "middle paragraph"]:
        if occurrence is None:
            raise InputError(
                f"{passage.text!r:.80} could be the system's text or the user's, since the chat template parts them "
                "with only white space. Put it into the system message's first paragraph or, if you know that the "
                "system message holds it, pass occurrence=0."
            )
    elif passage.turn is None:
        found = _without_system_message(chat, copies)
    # A chat with fewer copies than the fitted one lacks the copy that was marked.
    return found if occurrence is not None or _has(found, passage.occurrence or 0) else []


def _without_system_message(chat: RenderedChat, copies: list[Copy]) -> list[Copy]:
    """The user's copies of a passage whose turn wasn't recorded, unless the chat has a system message."""
    if any(part.kind in ("system", "first paragraph") for part in chat.parts):
        return []
    found = in_turn(copies, "user")
    if found and len(chat.parts) > 1:
        warnings.warn(
            "This table doesn't record in whose turn its instruction stood, and a chat with no system message holds "
            "it, so the user's copy is steered. Say which is meant: boost.in_turn('system') or boost.in_turn('user').",
            stacklevel=1,  # One place, so that Python shows it once and not for each prompt.
        )
    return found


def _has(copies: Sequence[Copy], occurrence: int) -> bool:
    return -len(copies) <= occurrence < len(copies)


def _choose(passage: Passage, copies: list[Copy], occurrence: int | None) -> Copy:
    """The copy to steer. If any turn's would do, the system turn's is meant, however often others quote it."""
    count = len(copies)
    if not _has(copies, occurrence or 0):
        raise InputError(f"{passage.text!r:.80} occurs {count} times; use occurrence=0 to {count - 1}.")
    if passage.turn in (None, "any") and not occurrence:
        in_system = [copy for copy in copies if copy.kind in ("system", "first paragraph")]
        copies = in_system or [copy for copy in copies if copy.kind == "middle paragraph"][:1] or copies
    if occurrence is None and len(copies) > 1:
        raise InputError(
            f"{passage.text!r:.80} occurs {count} times. Pass occurrence=0 for the first, or -1 for the last."
        )
    return copies[occurrence or 0]


def _tokens(chat: RenderedChat, ids: Sequence[int], marked: str, copy: Copy) -> range:
    """The tokens that overlap a copy, with the white space at the ends of the `marked` text if the chat has it too."""

    def decode(start: int, end: int) -> str:
        return exact_text(chat.tokenizer, ids[start:end])

    before, _, after = marked.partition(marked.strip())
    start = copy.start - (len(before) if chat.text.endswith(before, 0, copy.start) else 0)
    stop = copy.end + (len(after) if chat.text.startswith(after, copy.end) else 0)
    text = chat.text[copy.start : stop]
    end = _fewest(len(ids), lambda size: decode(0, size).startswith(chat.text[:stop]))
    first = end - _fewest(end, lambda size: text in decode(end - size, end))
    # Some tokenizers drop the space that a text begins with, so that is found from the start of the chat.
    while start < copy.start and len(decode(0, first)) > start:
        first -= 1
    return range(first, end)


def _fewest(most: int, enough: Callable[[int], bool]) -> int:
    """The fewest tokens that are enough.

    A cut inside a character can garble its neighbours, which misleads a bisection. So it then steps back.
    """
    size = bisect_left(range(most), True, key=enough)
    while fewer := [less for less in range(max(size - LONGEST_CHARACTER, 0), size) if enough(less)]:
        size = fewer[0]
    return size
