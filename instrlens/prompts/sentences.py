"""Part a reply's tokens into sentences."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise

from instrlens.prompts.continuations import decode_after
from instrlens.prompts.encoded import Encoded

# What lies between two sentences: a stop and a space, a stop of a script that has no spaces, or a line break.
_BETWEEN = re.compile(r"""[.!?]["')\]*”’]*\s+(?![a-z\s])|[。！？]\s*|\n\s*""")
_TAG = re.compile(r"<[^<>\s]*>")


def tokens_before(prompt: Encoded, tokens: Sequence[int], character: int) -> int:
    """How many tokens of a prompt's reply end before one character of its text."""
    counts = range(1, len(tokens) + 1)
    return bisect_right(counts, character, key=lambda count: len(decode_after(prompt, tokens[:count])))


def sentence_starts(prompt: Encoded, tokens: Sequence[int]) -> list[int]:
    """How many tokens come before each sentence. A list's number, or a tag alone, is no sentence of its own."""
    text = decode_after(prompt, tokens)
    starts = [0]
    for gap in _BETWEEN.finditer(text):
        before, after = (_TAG.sub("", part) for part in (text[starts[-1] : gap.end()], text[gap.end() :]))
        if any(map(str.isalpha, before)) and any(map(str.isalnum, after)):
            starts.append(gap.end())
    return sorted({0, *(tokens_before(prompt, tokens, start) for start in starts[1:])})


def split_at(prompt: Encoded, tokens: Sequence[int], starts: Sequence[int]) -> list[str]:
    """A reply's text, parted after so many tokens."""
    text = decode_after(prompt, tokens)
    cuts = [len(decode_after(prompt, tokens[:start])) for start in starts]
    return [text[start:end] for start, end in pairwise([*cuts, len(text)])]
