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
# A character with the invisible ones before it, or a gap of spaces. A line break takes in the spaces before it.
_INVISIBLE = r"[\u00ad\u200b\u200e\u200f\u2060\ufeff]"
_SPACE = r"[\t\p{Zs}]"
_GAP = rf"{_SPACE}(?:{_SPACE}|{_INVISIBLE})*+"
_SIGN = regex.compile(rf"{_INVISIBLE}*(?:{_GAP}(?P<sign>\n)?|(?P<sign>.))(?:{_INVISIBLE}++\Z)?", regex.DOTALL)
_ODD_SPACING = regex.compile(rf"{_INVISIBLE}|(?! ){_SPACE}| [ \n]")
_MARGIN = 200  # Characters on each side of the differences in which a word's edge is looked for.


class Difference(NamedTuple):
    """A range in the base and the range in the source that stands for it."""

    base_start: int
    base_end: int
    source_start: int
    source_end: int


def differences(base: str, source: str) -> list[Difference]:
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
    merged: list[Difference] = []
    for place in _changed(left, right):
        place = _widen(place, left, right)
        if merged and not "".join(left[merged[-1].base_end : place.base_start]).strip():
            first = merged.pop()
            place = place._replace(base_start=first.base_start, source_start=first.source_start)
        merged.append(place)
    at_left, at_right = (list(accumulate(map(len, units), initial=head)) for units in (left, right))
    return [Difference(at_left[a], at_left[b], at_right[c], at_right[d]) for a, b, c, d in merged]


def spaced_alike(base: str, source: str) -> tuple[str, str]:
    """Both texts with the plainer spacing, where only a no-break space, a doubled one or an invisible sign differs."""
    if not _ODD_SPACING.search(base) and not _ODD_SPACING.search(source):
        return base, source
    signs = [list(_SIGN.finditer(text)) for text in (base, source)]
    seen = ["".join(sign["sign"] or " " for sign in some) for some in signs]
    left, right = ([sign[0] for sign in some] for some in signs)
    a = 0
    b = 0
    for change in [*differences(*seen), Difference(len(left), 0, len(right), 0)]:
        shared = zip(left[a : change.base_start], right[b : change.source_start], strict=True)
        plainer = [min(both, key=lambda sign: (len(sign), " " not in sign)) for both in shared]
        left[a : change.base_start] = plainer
        right[b : change.source_start] = plainer
        a = change.base_end
        b = change.source_end
    return "".join(left), "".join(right)


def share_a_phrase(base: str, source: str) -> bool:
    """Whether both texts hold the same two words or signs in a row."""
    left, right = ([unit for unit in _UNIT.findall(text) if unit.strip()] for text in (base, source))
    return not set(pairwise(left)).isdisjoint(pairwise(right))


def shared_start(left: Sequence[object], right: Sequence[object]) -> int:
    """How many items both begin with."""
    sizes = range(1, min(len(left), len(right)) + 1)
    return bisect_left(sizes, True, key=lambda size: left[:size] != right[:size])


def _changed(left: list[str], right: list[str]) -> list[Difference]:
    if len(left) == len(right):
        runs = regex.finditer(b"\x01+", bytes(map(operator.ne, left, right)))
        return [Difference(*run.span(), *run.span()) for run in runs]
    head = shared_start(left, right)
    tail = shared_start(left[head:][::-1], right[head:][::-1])
    return [Difference(head, len(left) - tail, head, len(right) - tail)]


def _widen(place: Difference, left: list[str], right: list[str]) -> Difference:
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
    return Difference(a, b, c, d)
