"""Where two texts differ, in whole words. The time taken is linear in their length."""

import operator
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import regex

# Scripts written without spaces. Their words can't be found without a dictionary, so a character is the unit.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}ー]"
_LETTERS = rf"[\w--{_UNSPACED}]+"
_UNIT = regex.compile(rf"\s+|(?!\p{{M}}){_LETTERS}(?:(?:['’]|(?<=\d)[.,](?=\d)){_LETTERS})*|\X", regex.V1)
_MARGIN = 200  # Characters on each side of the differences in which a word's edge is looked for.


class Place(NamedTuple):
    """A range in the base and the range in the source that stands for it."""

    base_start: int
    base_end: int
    source_start: int
    source_end: int


def differences(base: str, source: str) -> list[Place]:
    """The ranges of characters that differ, none of them blank unless a whole text is.

    Texts with equally many words are compared word by word. Otherwise what follows the first difference is
    out of step, so there is one range, up to the last difference.
    """
    if base == source:
        return []
    head = shared_start(base, source)
    tail = shared_start(base[head:][::-1], source[head:][::-1])
    head = max(head - _MARGIN, 0)
    tail = max(tail - _MARGIN, 0)
    left, right = (_UNIT.findall(text[head : len(text) - tail]) for text in (base, source))
    merged: list[Place] = []
    for place in _changed(left, right):
        place = _widen(place, left, right)
        if merged and not "".join(left[merged[-1].base_end : place.base_start]).strip():
            first = merged.pop()
            place = place._replace(base_start=first.base_start, source_start=first.source_start)
        merged.append(place)
    at_left, at_right = (list(accumulate(map(len, units), initial=head)) for units in (left, right))
    return [Place(at_left[a], at_left[b], at_right[c], at_right[d]) for a, b, c, d in merged]


def share_a_phrase(base: str, source: str) -> bool:
    """Whether both texts hold the same two words or signs in a row."""
    left, right = ([unit for unit in _UNIT.findall(text) if unit.strip()] for text in (base, source))
    return not set(pairwise(left)).isdisjoint(pairwise(right))


def shared_start(left: Sequence[object], right: Sequence[object]) -> int:
    """How many items both begin with."""
    sizes = range(1, min(len(left), len(right)) + 1)
    return bisect_left(sizes, True, key=lambda size: left[:size] != right[:size])


def _changed(left: list[str], right: list[str]) -> list[Place]:
    if len(left) == len(right):
        runs = regex.finditer(b"\x01+", bytes(map(operator.ne, left, right)))
        return [Place(*run.span(), *run.span()) for run in runs]
    head = shared_start(left, right)
    tail = shared_start(left[head:][::-1], right[head:][::-1])
    return [Place(head, len(left) - tail, head, len(right) - tail)]


def _widen(place: Place, left: list[str], right: list[str]) -> Place:
    """An insertion leaves one side nothing to mark, so both sides take in the word that it is attached to."""
    a, b, c, d = place
    added = "".join(left[a:b] + right[c:d])
    backward = b == len(left) or (added[0].isspace() and not added.isspace())
    while not ("".join(left[a:b]).strip() and "".join(right[c:d]).strip()):
        if a > 0 and (backward or b == len(left)):
            a = a - 1
            c = c - 1
        elif b < len(left):
            b = b + 1
            d = d + 1
        else:
            break
    return Place(a, b, c, d)
