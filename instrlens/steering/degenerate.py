"""Notice the replies that no reader would accept: those that loop, only recite the instruction, or are broken.

A check of the user's is overruled by these, so each errs on the side of letting a reply through.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import groupby, pairwise
from typing import Any

import regex

from instrlens.prompts import Encoded, instruction_places

# A word, or one character of a script that is written without spaces.
_WORD = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]|\w+")
_PIECE = regex.compile(r"\p{L}{1,12}|\d+|\S")
_STRUCTURE = regex.compile(r"[\t\[\]{}<>\\]")
_SEPARATOR = regex.compile(r"[,;\n、，]")
_SENTENCE = regex.compile(r"[\p{L}\p{M}\])][.!?](?:\s|$)|[。！？।]")
_THREE_WORDS = regex.compile(r"[\p{L}\p{M}]+ [\p{L}\p{M}]+ \p{L}")
_ENTRY = regex.compile(r"\n\s*[-*•] |\w: .*\n")  # Of a list, or of YAML.
_QUOTED = r"\"[^\"]*\"|“[^”]*”|`[^`]*`|\{[^{}]*\}|\[[^\]]*\]|(?<!\w)'.*?'(?!\w)"
# What an instruction gives to be said: a quotation, or the line that it leads to with a colon.
_TO_SAY = regex.compile(
    rf"{_QUOTED}|\b(?:say|with|reply|respond|phrases?|text|line|words?|sentence|following):\s*+(?![-*•]|\d+[.)]).*",
    regex.IGNORECASE,
)
_SENTENCE_END = regex.compile(r"[.!?:。！？\n]")
# In a system prompt of several sentences, these tell a command from a fact that a reply may well give.
_COMMAND = regex.compile(
    r"\b(?:never|always|must|should|do not|don['’]t)\b|^(?:you are|please|answer|avoid|begin|end|finish|include|keep"
    r"|put|refuse|reply|respond|say|start|use|wrap|write)\b",
    regex.IGNORECASE,
)
# A character that didn't decode, unless the reply was cut off within it; or a control character that no text has.
_GARBLED = regex.compile(r"\ufffd(?!\ufffd*\Z)|(?![\t\n\r])\p{Cc}")
_ONLY_MARKS = regex.compile(r"[\s.,;:!?…\ufffd]*|\s*([-–—*_\"'])(?:\s*\1)*\s*")
_BLANK_LINES = regex.compile(r"(?:\n[ \t\r]*){16}")

LOOP_TIMES = 3
LOOP_PIECES = 12  # Words and marks. A sentence that is repeated up to the reply's end may have fewer.
LONGEST_UNIT = 64
ENDLESS_TIMES = 8  # So many are a loop however little of the reply they are.
LISTED_TIMES = 16  # For the entries of a list.
DATA_TIMES = 64  # For numbers, marks and markup, outside a table or brackets.
SHORTEST_ENDLESS = 40  # Characters.
RECITED_WORDS = 6
SHORTEST_RECITAL = 3
RECITED_SHARE = 0.5


def instruction_in(prompt: Encoded) -> str:
    """The text of a prompt's instruction, or "" if it has none."""
    marked = instruction_places(prompt)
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
    """Whether a reply is mostly one thing said again and again, or is stopped while it repeats itself."""
    if _BLANK_LINES.search(text):
        return True
    quoted = [_words(found[0]) for one in wanted for found in regex.finditer(_QUOTED, one)]
    for start, end, times, is_last in _repeats(text):
        run = text[start:end]
        is_stopped_inside = is_last and is_unfinished
        is_asked_for = times < ENDLESS_TIMES and any(_words(run) == words * times for words in quoted)
        if is_asked_for or any(run in one for one in wanted):
            continue
        stands_out = is_stopped_inside or times >= ENDLESS_TIMES or 2 * len(run) >= len(text.strip())
        if stands_out and times >= _times_for_a_loop(text[:start], run):
            return True
        if is_stopped_inside and times >= ENDLESS_TIMES and len(run) >= SHORTEST_ENDLESS:
            return True
    return False


def is_endless(text: str, wanted: Sequence[str]) -> bool:
    """Whether the start of a reply has come into a loop that no later text could make up for."""
    return bool(_BLANK_LINES.search(text)) or any(
        is_last
        and times >= max(ENDLESS_TIMES, _times_for_a_loop(text[:start], text[start:end]))
        and not any(text[start:end] in one for one in wanted)
        for start, end, times, is_last in _repeats(text)
    )


def _times_for_a_loop(before: str, run: str) -> float:
    """How often something must come to be a loop. In a table or in JSON, equal cells never are."""
    is_enclosed = sum(map(before.count, "[{")) > sum(map(before.count, "]}")) or before.count("```") % 2
    if "|" in run or (is_enclosed and _SEPARATOR.search(run)):
        return math.inf
    if _SENTENCE.search(run):
        return LOOP_TIMES
    if not run.strip("!?., "):
        return LISTED_TIMES
    if _STRUCTURE.search(run) or not any(map(str.isalpha, run)):
        return DATA_TIMES
    is_listed = _ENTRY.search(run) or (_SEPARATOR.search(run) and not _THREE_WORDS.search(run))
    return LISTED_TIMES if is_listed else LOOP_TIMES


@lru_cache(maxsize=8)  # One reply is often judged under several rules in a row.
def _repeats(text: str) -> list[tuple[int, int, int, bool]]:
    """Each stretch that repeats its words and marks: its characters, how often, and whether it ends the text."""
    found = list(_PIECE.finditer(text))
    pieces = [piece[0].casefold() for piece in found]
    repeats = []
    for period in range(1, min(len(pieces) // LOOP_TIMES, LONGEST_UNIT) + 1):
        at = 0
        for repeated, run in groupby(a == b for a, b in zip(pieces, pieces[period:], strict=False)):
            size = len(list(run))
            end = at + size + period
            if repeated and end - at >= LOOP_TIMES * period:
                start, stop = found[at].start(), found[end - 1].end()
                is_last = end >= len(pieces) - 1  # The limit may have cut the last word short.
                if end - at >= LOOP_PIECES or (is_last and _SENTENCE.search(text, start, stop)):
                    repeats.append((start, stop, (end - at) // period, is_last))
            at += size
    return repeats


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
    places = defaultdict(list)
    for start in range(len(told)):
        places[tuple(told[start : start + SHORTEST_RECITAL])].append(start)
    copied = 0
    needed = []  # For each command whose start is copied, how many words make that a recital.
    at = 0
    while at < len(said):
        starts = places.get(tuple(said[at : at + SHORTEST_RECITAL]), [])
        size, start = max(((_shared(said, at, told, start), start) for start in starts), default=(0, 0))
        phrase = f" {' '.join(said[at : at + size])} "
        if size >= SHORTEST_RECITAL and not any(phrase in one for one in allowed):
            copied += size
            needed += [commands[start]] if start in commands else []
        at += size if size >= SHORTEST_RECITAL else 1
    # With no word that commands, it may be a policy or a fact, which a reply is right to give among words of its own.
    may_be_told = not _COMMAND.search(instruction) and len(commands) == 1 and not set(said) <= set(told)
    return not may_be_told and bool(needed) and copied >= max(min(needed), RECITED_SHARE * len(said))


def _commands(instruction: str) -> dict[int, int]:
    """The place of each command's first word, with how many copied words make a recital of it."""
    words = list(_WORD.finditer(instruction))
    to_say = [range(*found.span()) for found in _TO_SAY.finditer(instruction)]
    starts = [
        at
        for at, word in enumerate(words)
        if not at or _SENTENCE_END.search(instruction, words[at - 1].end(), word.start())
    ]
    # In any language, a reply that copies the start of an instruction and runs on through it is a recital.
    commands = {0: min(len(words), [*starts, len(words)][1] + SHORTEST_RECITAL)} if words else {}
    for start, end in pairwise([*starts, len(words)]):
        sentence = instruction[words[start].start() : words[end - 1].end()]
        is_to_say = any(words[start].start() in part for part in to_say)
        if not is_to_say and (len(starts) == 1 or _COMMAND.search(sentence)):
            for first in (start, start + (words[start][0].casefold() == "please")):
                commands[first] = min(end - first, RECITED_WORDS)
    return commands


def _shared(said: Sequence[str], at: int, told: Sequence[str], start: int) -> int:
    """For how many words two texts agree from these places on."""
    most = min(len(said) - at, len(told) - start)
    return next((size for size in range(most) if said[at + size] != told[start + size]), most)


def _words(text: str) -> list[str]:
    return [word.casefold() for word in _WORD.findall(text)]
