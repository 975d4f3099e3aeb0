"""Give an untagged pair its `[INSTR]` tags."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from instrlens.datasets.differences import differences, share_a_phrase, spaced_alike
from instrlens.errors import InputError, faults_in
from instrlens.prompts import INSTRUCTION, Mark, Turn, as_tagged, to_turns

Written = str | list[dict[str, Any]]

_BY_HAND = "Mark the instruction in both with [INSTR]…[/INSTR]."
_MISTYPED = re.compile(r"\[ */? *instr *\]", re.IGNORECASE)


def is_tagged(turns: Iterable[Turn]) -> bool:
    """Whether a prompt marks an instruction."""
    return any(mark.name == INSTRUCTION for turn in turns for mark in turn.marks)


def tag(base: Written, source: Written) -> tuple[Written, Written, str]:
    """The prompts as they are if both mark an instruction, or else with tags where they differ.

    If tags were added and hold more than one difference, the third value shows them.
    """
    base, source = _mended(base, source, _trimmed_alike)
    left = _turns("base", base)
    right = _turns("source", source)
    if is_tagged(left) and is_tagged(right):
        return base, source, ""
    if is_tagged(left + right):
        side = "base" if is_tagged(left) else "source"
        raise InputError(f"only {side} has [INSTR] tags. Tag both, or neither.")
    for turn in left + right:
        if mistyped := _MISTYPED.search(turn.text):
            raise InputError(f"{mistyped[0]} is not a tag. {_BY_HAND}")
    if [(turn.role, turn.extra) for turn in left] != [(turn.role, turn.extra) for turn in right]:
        raise InputError("the prompts differ in more than their messages' text. Give both the same roles.")
    spaced = _mended(base, source, spaced_alike)
    if spaced[0] != spaced[1]:  # A difference in spacing is a slip, unless it is the only one.
        left, right = (to_turns(as_tagged(prompt)) for prompt in spaced)
    bases = []
    sources = []
    changes = []
    for one, other in zip(left, right, strict=True):
        places = differences(one.text, other.text)
        bases.append(_write(one, [place[:2] for place in places]))
        sources.append(_write(other, [place[2:] for place in places]))
        changes += [(one.text[a:b], other.text[c:d]) for a, b, c, d in places]
    if not changes:
        raise InputError("base and source are the same, so there is no instruction to patch.")
    several = len(changes) > 1 or share_a_phrase(*changes[0])
    doubt = ", ".join(f"{one[:40]!r} against {other[:40]!r}" for one, other in changes[:3]) if several else ""
    return with_texts(base, bases), with_texts(source, sources), doubt


def texts(prompt: Written) -> list[str]:
    """The text of each message."""
    return [prompt] if isinstance(prompt, str) else [message["content"] for message in prompt]


def with_texts(prompt: Written, new: list[str]) -> Written:
    """The prompt in the same form, with other text in each message."""
    if isinstance(prompt, str):
        return new[0]
    return [{**message, "content": text} for message, text in zip(prompt, new, strict=True)]


def _mended(
    base: Written, source: Written, mend: Callable[[str, str], tuple[str, str]]
) -> tuple[Written, Written]:
    """Both prompts, with `mend` applied to each pair of messages."""
    if len(texts(base)) != len(texts(source)):
        return base, source
    bases, sources = map(list, zip(*map(mend, texts(base), texts(source)), strict=True))
    return with_texts(base, bases), with_texts(source, sources)


def _trimmed_alike(*both: str) -> tuple[str, str]:
    """Space at an end of both texts is meant. What one has more of there is a slip that would misalign them."""
    before = min((text[: len(text) - len(text.lstrip())] for text in both), key=len)
    after = min((text[len(text.rstrip()) :] for text in both), key=len)
    base, source = (before + text.strip() + after if text.strip() else text for text in both)
    return base, source


def _turns(name: str, prompt: Written) -> list[Turn]:
    with faults_in(f"in {name}"):
        return to_turns(as_tagged(prompt))


def _write(turn: Turn, ranges: Iterable[tuple[int, int]]) -> str:
    """The turn's text with its own tags, and `[INSTR]` around each range."""
    marks = [*turn.marks, *(Mark(INSTRUCTION, start, end) for start, end in ranges)]
    parts = []
    done = 0
    previous = ""
    for name, start, end in sorted(marks, key=lambda mark: mark.start):
        if start < done:
            around = previous if name == INSTRUCTION else name
            raise InputError(
                f"the difference between the prompts overlaps [SPAN {around}], and spans can't be nested. "
                f"{_BY_HAND}"
            )
        if not turn.text[start:end].strip():
            raise InputError("a message is blank in one prompt only, so it has no words to mark.")
        opening, closing = ("INSTR", "INSTR") if name == INSTRUCTION else (f"SPAN {name}", "SPAN")
        parts += [turn.text[done:start], f"[{opening}]{turn.text[start:end]}[/{closing}]"]
        done = end
        previous = name
    return "".join([*parts, turn.text[done:]])
