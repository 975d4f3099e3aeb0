"""Part a prompt's text, or a reply's tokens, into sentences and list items."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

import regex

from instrlens.prompts.continuations import decode_after
from instrlens.prompts.encoded import Encoded

Places = list[tuple[int, int]]

_BULLET = r"(?:[-*+•]|\d+[.)])[ \t]+"
_BREAK = regex.compile(
    rf"""
    # Code and quotations stay whole, and so does a sentence in wrapped lines.
      (?: ```.*?``` | (?<!\w)"[^"\n]*" | “[^”\n]*” ) (*SKIP)(*FAIL)
    | (?<=[^\n]{{60}}[\w,]) [ \t]*\r?\n[ \t]* (?=\p{{Ll}}) (*SKIP)(*FAIL)
    # So does one that goes on after a quotation, or after a short form.
    | (?<=['"”’)] | \b\p{{Lu}}\p{{Ll}}{{0,2}}\.) [ \t]+ (?=\p{{Ll}}) (*SKIP)(*FAIL)
    | (?<=\b(?:\p{{Ll}}|Mr|Mrs|Ms|Dr|St|vs)\.) [ \t]+ (?=\S) (*SKIP)(*FAIL)
    # A line ends, or a sentence does.
    | (?:\A|\s*\n)\s* (?P<bullet>{_BULLET})?
    | (?<=[\p{{Sentence_Terminal}}…]['"”’)*_]{{0,2}}) [ \t]+ (?!\s)
    | (?<=[。！？]) (?!\s)
    """,
    regex.VERBOSE | regex.DOTALL,
)
_TAG = regex.compile(r"<[^<>\s]*>")


@lru_cache(maxsize=256)
def sentences_in(text: str) -> dict[str, Places]:
    """Each sentence or list item of a text, with the characters of each copy of it."""
    breaks = [found.span() for found in _BREAK.finditer(text)]
    starts = [0, *(end for _, end in breaks)]
    ends = [*(start for start, _ in breaks), len(text.rstrip())]
    found = defaultdict(list)
    for start, end in zip(starts, ends, strict=True):
        if any(map(str.isalnum, text[start:end])):
            found[text[start:end]].append((start, end))
    return dict(found)


def tokens_before(prompt: Encoded, tokens: Sequence[int], character: int) -> int:
    """How many tokens of a prompt's reply end before one character of its text."""
    counts = range(1, len(tokens) + 1)
    return bisect_right(counts, character, key=lambda count: len(decode_after(prompt, tokens[:count])))


def sentence_starts(prompt: Encoded, tokens: Sequence[int]) -> list[int]:
    """How many tokens come before each sentence. A list's number, or a tag alone, is no sentence of its own."""
    text = decode_after(prompt, tokens)
    starts = [0]
    for gap in _BREAK.finditer(text):
        start = gap.end() - len(gap["bullet"] or "")
        before, after = (_TAG.sub("", part) for part in (text[starts[-1] : start], text[start:]))
        if any(map(str.isalpha, before)) and any(map(str.isalnum, after)):
            starts.append(start)
    return sorted({0, *(tokens_before(prompt, tokens, start) for start in starts[1:])})


def split_at(prompt: Encoded, tokens: Sequence[int], starts: Sequence[int]) -> list[str]:
    """A reply's text, parted after so many tokens."""
    text = decode_after(prompt, tokens)
    cuts = [len(decode_after(prompt, tokens[:start])) for start in starts]
    return [text[start:end] for start, end in pairwise([*cuts, len(text)])]
