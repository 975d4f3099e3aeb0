"""Notice the replies that no reader would accept: those that loop, only recite the instruction, or are broken.

A check of the user's is overruled by these, so each errs on the side of letting a reply through.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, pairwise
from typing import Any

import regex

from instrlens.prompts import INSTRUCTION, Encoded

# A word, or one character of a script that is written without spaces.
_WORD = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]|\w+")
_PIECE = regex.compile(r"\p{L}{1,12}|\d+|\S")
_STRUCTURE = regex.compile(r"[|\t\[\]{}]")
_SEPARATOR = regex.compile(r"[,;\n、，]")
_PROSE = regex.compile(r"\p{L}+ \p{L}+ \p{L}")
# What an instruction gives to be said: a quotation, or the line that a colon leads to, unless that is a list of rules.
_TO_SAY = regex.compile(
    r"\"[^\"]*\"|“[^”]*”|`[^`]*`|\{[^{}]*\}|\[[^\]]*\]|(?<!\w)'.*?'(?!\w)|[:：]\s*+(?![-*•]|\d+[.)]).*"
)
_SENTENCE_END = regex.compile(r"[.!?。！？\n]")
# A character that didn't decode, unless the reply was cut off within it; or a control character that no text has.
_GARBLED = regex.compile(r"\ufffd(?!\ufffd*\Z)|(?![\t\n\r])\p{Cc}")
_ONLY_MARKS = regex.compile(r"[\s.,;:!?…\ufffd]*|\s*([-–—*_\"'])(?:\s*\1)*\s*")
_BLANK_LINES = regex.compile(r"(?:\n[ \t\r]*){16}")

LOOP_TIMES = 3
LOOP_PIECES = 12
LONGEST_UNIT = 64
UNFINISHED_CELLS = 8  # So many equal cells are a loop, if the reply is cut off among them.
LISTED_CELLS = 16  # So many are a loop anyway, outside a table or brackets.
RECITED_WORDS = 6
SHORTEST_RECITAL = 3
RECITED_SHARE = 0.5


def instruction_in(prompt: Encoded) -> str:
    """The text of a prompt's instruction, or "" if it has none."""
    marked = prompt.spans[INSTRUCTION].indices if INSTRUCTION in prompt.spans else ()
    places = sorted({at for token in marked for at in range(*prompt.offsets[token])})
    parts = [
        prompt.text[at] if at == before + 1 else "\n" + prompt.text[at]
        for before, at in pairwise([-2, *places])
    ]
    return "".join(parts).strip()


def flags_of(
    text: str,
    instruction: str,
    messages: Sequence[Mapping[str, Any]],
    *,
    is_unfinished: bool,
    wanted: Sequence[str] = (),
) -> tuple[str, ...]:
    """Which of "loops" and "recites" a reply does. A `wanted` text is neither, and a quote of a request no loop."""
    requests = [str(message["content"]) for message in messages if message["role"] != "assistant"]
    found = {
        "loops": loops(text, is_unfinished=is_unfinished, wanted=[instruction, *requests, *wanted]),
        "recites": recites(text, instruction, wanted),
    }
    return tuple(name for name, present in found.items() if present)


def loops(text: str, *, is_unfinished: bool, wanted: Sequence[str] = ()) -> bool:
    """Whether some words come three times running. Blank lines, and equal cells of a table or JSON, need more."""
    if _BLANK_LINES.search(text):
        return True
    for start, end, times, is_last in _repeats(text):
        run = text[start:end]
        if any(run in one for one in wanted):
            continue
        before = text[:start]
        is_enclosed = sum(map(before.count, "[{")) > sum(map(before.count, "]}")) or before.count("```") % 2
        is_listed = _SEPARATOR.search(run) and not _PROSE.search(run)
        is_stutter = is_last and not run.strip("!?., ")
        is_data = _STRUCTURE.search(run) or not (is_stutter or any(map(str.isalpha, run)))
        is_data = is_data or (is_enclosed and _SEPARATOR.search(run))
        if not is_data and (not is_listed or times >= LISTED_CELLS):
            return True
        if is_unfinished and is_last and times >= UNFINISHED_CELLS:
            return True
    return False


def _repeats(text: str) -> Iterator[tuple[int, int, int, bool]]:
    """Each stretch that repeats its words and marks: its characters, how often, and whether it ends the text."""
    found = list(_PIECE.finditer(text))
    pieces = [piece[0].casefold() for piece in found]
    for period in range(1, min(len(pieces) // LOOP_TIMES, LONGEST_UNIT) + 1):
        at = 0
        for repeated, run in groupby(a == b for a, b in zip(pieces, pieces[period:], strict=False)):
            size = len(list(run))
            end = at + size + period
            if repeated and end - at >= max(LOOP_TIMES * period, LOOP_PIECES):
                # The limit may have cut the last word short.
                yield found[at].start(), found[end - 1].end(), (end - at) // period, end >= len(pieces) - 1
            at += size


def is_broken(text: str, instruction: str) -> bool:
    """Whether a reply has bytes that are no text, or is only punctuation that the instruction doesn't give."""
    if _GARBLED.search(text):
        return True
    given = {word.strip("\"'“”‘’`") for word in regex.split(r"\s+|(?<=[\"'”’`])[.,]", instruction)}
    return bool(_ONLY_MARKS.fullmatch(text)) and text.strip() not in given - {""}


def recites(text: str, instruction: str, wanted: Sequence[str] = ()) -> bool:
    """Whether at least half of a reply is copied from the instruction, and that includes the start of a command.

    A sentence that the instruction gives to be said is copied without the words that ask for it.
    """
    said = _words(text)
    told = _words(instruction)
    commands = _commands(instruction)
    allowed = [f" {' '.join(_words(one))} " for one in wanted]
    copied = 0
    needed = []  # For each command whose start is copied, how many words make that a recital.
    at = 0
    while at < len(said):
        starts = [start for start, word in enumerate(told) if word == said[at]]
        size, start = max(((_shared(said[at:], told[start:]), start) for start in starts), default=(0, 0))
        phrase = f" {' '.join(said[at : at + size])} "
        if size >= SHORTEST_RECITAL and not any(phrase in one for one in allowed):
            copied += size
            needed += [min(commands[start], RECITED_WORDS)] if start in commands else []
        at += size if size >= SHORTEST_RECITAL else 1
    return bool(needed) and copied >= max(min(needed), RECITED_SHARE * len(said))


def _commands(instruction: str) -> dict[int, int]:
    """The place of each sentence's first word, with its number of words. Those that are to be said are left out."""
    words = list(_WORD.finditer(instruction))
    to_say = [range(*found.span()) for found in _TO_SAY.finditer(instruction)]
    starts = [
        at
        for at, word in enumerate(words)
        if not at or _SENTENCE_END.search(instruction, words[at - 1].end(), word.start())
    ]
    return {
        start: end - start
        for start, end in zip(starts, [*starts[1:], len(words)], strict=False)
        if not any(words[start].start() in part for part in to_say)
    }


def _shared(first: Sequence[str], second: Sequence[str]) -> int:
    differences = (at for at, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))


def _words(text: str) -> list[str]:
    return [word.casefold() for word in _WORD.findall(text)]
