"""The one way to name tokens, for patching and for steering."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor

from instrlens.errors import InputError, check_count

INSTRUCTION = "instruction"


@dataclass(frozen=True, init=False, repr=False)
class SpanMask:
    """A frozen set of positions in a prompt of `length` tokens. Combine with `|`, `&`, `-` and `~`.

    Args:
        mask: A bool tensor with an entry for each token, which is True inside the span.

    Attributes:
        length: How many tokens the whole prompt has.

    Raises:
        InputError: `mask` is not a one-dimensional bool tensor, or spans of different lengths are combined.

    Examples:
        >>> span = il.SpanMask(torch.tensor([False, True, True, False]))
        >>> (~span).indices
        [0, 3]
    """

    length: int
    _positions: frozenset[int]
    # The prompt's token ids, if known, by which a run on shifted tokens is noticed.
    _source: tuple[int, ...] | None = field(default=None, compare=False)
    # The first character and the text of each mark, if it was found from text.
    _marks: tuple[tuple[int, str], ...] = field(default=(), compare=False)
    # The ids of its own tokens, if those are known and the prompt's are not.
    _tokens: tuple[int, ...] | None = field(default=None, compare=False)

    def __init__(self, mask: Bool[Tensor, " pos"]) -> None:
        if not isinstance(mask, Tensor) or mask.dtype != torch.bool or mask.ndim != 1:
            raise InputError(
                "SpanMask takes a one-dimensional bool tensor. "
                "For positions, use SpanMask.from_indices([3, 4], length=20)."
            )
        object.__setattr__(self, "length", len(mask))
        object.__setattr__(self, "_positions", frozenset(mask.nonzero()[:, 0].tolist()))

    @classmethod
    def from_indices(cls, indices: Iterable[int], length: int) -> SpanMask:
        """Make a span from token positions.

        Args:
            indices: The positions, from 0. Negative ones count from the end.
            length: How many tokens the whole prompt has.

        Returns:
            The span of these positions.

        Raises:
            InputError: `length` is below 1, or a position is not a whole number within it.

        Examples:
            >>> il.SpanMask.from_indices([3, -1], length=20).indices
            [3, 19]
        """
        check_count("length", length)
        mask = torch.zeros(length, dtype=torch.bool)
        positions = indices.tolist() if isinstance(indices, Tensor) else list(indices)
        for position in positions:
            check_count(f"A position in {length} tokens", position, minimum=-length)
            if position >= length:
                raise InputError(f"Position {position} is outside {length} tokens. Use 0 to {length - 1}.")
        mask[[int(position) for position in positions]] = True
        return cls(mask)

    @property
    def indices(self) -> list[int]:
        """The positions, in order."""
        return sorted(self._positions)

    @property
    def mask(self) -> Bool[Tensor, " pos"]:
        """True at the span's positions. Each call gives a new tensor."""
        mask = torch.zeros(self.length, dtype=torch.bool)
        mask[self.indices] = True
        return mask

    def pad(self, *, left: int = 0, right: int = 0) -> SpanMask:
        """Follow the same tokens into a longer prompt.

        Args:
            left: How many tokens are put before the prompt.
            right: How many tokens are put after it.

        Returns:
            The span over the longer prompt. The added tokens are outside it.

        Raises:
            InputError: A count is not a whole number of at least 0.

        Examples:
            >>> il.SpanMask.from_indices([1], length=3).pad(left=2)
            SpanMask.from_indices([3], length=5)
        """
        check_count("left", left, minimum=0)
        check_count("right", right, minimum=0)
        padded = SpanMask(torch.nn.functional.pad(self.mask, (left, right)))
        return padded._of(None if left else self._source)._holding(span_tokens(self))

    def _holding(self, tokens: tuple[int, ...] | None) -> SpanMask:
        """A copy that knows its own tokens."""
        made = copy.copy(self)
        object.__setattr__(made, "_tokens", tokens)
        return made

    def _of(self, tokens: tuple[int, ...] | None) -> SpanMask:
        """A copy that knows its prompt's tokens."""
        made = copy.copy(self)
        object.__setattr__(made, "_source", tokens)
        return made

    def _marking(self, marks: tuple[tuple[int, str], ...]) -> SpanMask:
        """A copy that knows the text that was marked. Its first and last tokens may hold more."""
        made = copy.copy(self)
        object.__setattr__(made, "_marks", marks)
        return made

    def _other(self, other: SpanMask) -> Bool[Tensor, " pos"]:
        if not isinstance(other, SpanMask):
            raise InputError(f"A SpanMask combines with another SpanMask, not with {type(other).__name__}.")
        if other.length != self.length:
            raise InputError(
                f"These spans are over {self.length} and {other.length} tokens. Take both from one prompt."
            )
        return other.mask

    def __or__(self, other: SpanMask) -> SpanMask:
        return SpanMask(self.mask | self._other(other))._of(self._source)

    def __and__(self, other: SpanMask) -> SpanMask:
        return SpanMask(self.mask & self._other(other))._of(self._source)

    def __sub__(self, other: SpanMask) -> SpanMask:
        return SpanMask(self.mask & ~self._other(other))._of(self._source)

    def __invert__(self) -> SpanMask:
        return SpanMask(~self.mask)._of(self._source)

    def __bool__(self) -> bool:
        return bool(self._positions)

    def __repr__(self) -> str:
        return f"SpanMask.from_indices({self.indices}, length={self.length})"


def prompt_tokens(span: SpanMask) -> tuple[int, ...] | None:
    """The token ids of the prompt that a span came from, if it came from one."""
    return span._source


def span_tokens(span: SpanMask) -> tuple[int, ...] | None:
    """The ids of a span's own tokens, if they are known."""
    source = span._source
    if source is None or max(span._positions, default=0) >= len(source):
        return span._tokens
    return tuple(source[at] for at in span.indices)


def marked_text(span: SpanMask, tokenizer: Any) -> str | None:
    """The text that was marked, or else that of the span's tokens. None if the span belongs to no prompt."""
    if span._marks:
        return "\n".join(text for _, text in span._marks).strip()
    if span._source is None:
        return None
    ids = [span._source[at] for at in span.indices if at < len(span._source)]
    return exact_text(tokenizer, ids).strip()


def exact_text(tokenizer: Any, ids: Sequence[int]) -> str:
    """The text of some tokens, with none of their spaces tidied away."""
    return tokenizer.decode(ids, clean_up_tokenization_spaces=False)
