"""Pairs of prompts that differ only in the instruction."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from html import escape
from typing import overload

from instrlens.datasets.differences import differences
from instrlens.errors import InputError
from instrlens.prompts import Answer, PromptLike, as_source, checked_answer, describe
from instrlens.results import Html, colour, preview, shortened, tinted
from instrlens.scoring import Rule

SHOWN_PAIRS = 3
COLUMNS = ("prompt, with base→source where they differ", "base answer", "source answer")


@dataclass(frozen=True)
class ContrastPair:
    """Two prompts that differ only in their marked instruction, and the right answer to each.

    An answer is text, a token id, or a list of those of which any is right. A pair without answers is judged by a
    `check=` of its replies, and its source need not have an instruction.

    Attributes:
        base: The prompt whose run is patched by default, with its instruction in `[INSTR]…[/INSTR]`.
        source: The prompt with the other instruction. By default its activations are the ones patched in.
        base_answer: The right answer to `base`.
        source_answer: The right answer to `source`.
        match_case: Tell `Sigma` from `sigma`. By default they are one label.
        origin: Where the pair was read, such as "pairs.csv, line 7". It plays no part in comparisons.

    Raises:
        InputError: An answer is blank, or is not text, a token id or a list of those.

    Examples:
        >>> ask = "The capital of [INSTR]{}[/INSTR] is".format
        >>> il.ContrastPair(ask("Peru"), ask("Cuba"), "Lima", "Havana")
    """

    base: PromptLike
    source: PromptLike
    base_answer: Answer = ()
    source_answer: Answer = ()
    _: KW_ONLY
    match_case: bool = False
    origin: str = field(default="", compare=False, repr=False)

    def __post_init__(self) -> None:
        for name in ("base_answer", "source_answer") if self.has_answers else ():
            object.__setattr__(self, name, checked_answer(name, getattr(self, name)))

    @property
    def has_answers(self) -> bool:
        """Whether it says what the right answers are."""
        return any(type(answer) is not tuple or answer for answer in (self.base_answer, self.source_answer))

    @property
    def prompts(self) -> tuple[PromptLike, PromptLike]:
        """The base and the source, as they are encoded together."""
        return self.base, as_source(self.source, self.base)

    def swapped(self) -> ContrastPair:
        """The same pair with base and source exchanged."""
        sides = (self.source, self.base, self.source_answer, self.base_answer)
        return ContrastPair(*sides, match_case=self.match_case, origin=self.origin)

    def _repr_html_(self) -> str:
        return preview("ContrastPair", COLUMNS, [_shown(self)], 1)


@dataclass(frozen=True, repr=False)
class Dataset(Sequence[ContrastPair]):
    """Pairs with a name and seed for results to record. Any other sequence of pairs is a dataset too.

    Attributes:
        pairs: The contrast pairs. An index into the dataset gives one, and a slice gives a smaller dataset.
        name: What results call the dataset.
        seed: The seed from which the pairs were drawn, if they were.
        rule: What judges their replies unless `check=` is given, if they were made from an `il.Rule`.

    Examples:
        >>> pairs = [*il.datasets.key_value(8), *il.datasets.quote_kv(8)]
        >>> il.datasets.Dataset(pairs, name="mixed")[:4]
    """

    pairs: Sequence[ContrastPair]
    _: KW_ONLY
    name: str
    seed: int | None = None
    rule: Rule | None = None

    @overload
    def __getitem__(self, index: int) -> ContrastPair: ...
    @overload
    def __getitem__(self, index: slice) -> Dataset: ...
    def __getitem__(self, index: int | slice) -> ContrastPair | Dataset:
        return replace(self, pairs=self.pairs[index]) if isinstance(index, slice) else self.pairs[index]

    def __len__(self) -> int:
        return len(self.pairs)

    def __repr__(self) -> str:
        return f"Dataset({self.name!r}, {len(self)} pairs, seed={self.seed})"

    def _repr_html_(self) -> str:
        return preview(repr(self), COLUMNS, list(map(_shown, self.pairs[:SHOWN_PAIRS])), len(self))


def _shown(pair: ContrastPair) -> tuple[str, str, str]:
    """A pair's row of a display. The text that its prompts share is given once."""
    answers = (repr(pair.base_answer), repr(pair.source_answer)) if pair.has_answers else ("", "")
    try:
        base = describe(pair.base)
        source = describe(pair.source)
    except InputError as error:
        return f"Malformed: {error}", *answers
    parts = list[str]()
    done = 0
    for place in differences(base, source):
        old = base[place.base_start : place.base_end]
        new = source[place.source_start : place.source_end]
        parts.append(escape(shortened(base[done : place.base_start])))
        parts.append(f"{tinted(shortened(old), colour(0))}→{tinted(shortened(new), colour(3))}")
        done = place.base_end
    return Html("".join(parts) + escape(shortened(base[done:]))), *answers
