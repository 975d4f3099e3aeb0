"""Clean runs of some prompts, and branches that leave them at a layer. This file has the plain loop."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from instrlens.engine.edits import Edits, Place
from instrlens.engine.hooks import plain_logits
from instrlens.engine.walk import Variant
from instrlens.models import Adapter, Tokens

NeedsSource = Callable[[int, Float[Tensor, "keep vocab"]], bool]
"""From a group's index and its first prompt's logits, whether its second prompt is worth running."""


@dataclass(frozen=True)
class Group:
    """Prompts that branch together: a base and a source, or one alone. Positions are counted in the first.

    Attributes:
        keep: Logits are wanted at this many last positions.
        earliest: The first position at which a branch without a patch starts, if there is one.
        opening: The prompts may differ in length, and are lined up at their ends. After so many tokens of the
            first comes an ending that both share. With None, they are equally long.
    """

    tokens: Sequence[Tokens]
    keep: int = 1
    earliest: int | None = None
    opening: int | None = None

    @property
    def length(self) -> int:
        """Tokens in the first prompt."""
        return len(self.tokens[0])

    @property
    def longest(self) -> int:
        """Tokens in the longer prompt."""
        return max(map(len, self.tokens))

    def shift(self, side: int) -> int:
        """How much later the ending lies in one of the prompts than in the first."""
        return len(self.tokens[side]) - self.length

    @property
    def differs(self) -> Bool[Tensor, " pos"]:
        """Where the prompts' tokens differ. Two openings differ from their first difference to their ends."""
        if self.opening is None:
            return self.tokens[0] != self.tokens[-1]
        compared = self.opening + min(self.shift(1), 0) - 1
        first = first_true(self.tokens[0][:compared] != self.tokens[1][:compared])
        positions = torch.arange(self.length)
        return (positions >= first) & (positions < self.opening)

    def followed_by(self, tokens: Sequence[int]) -> Group:
        """The group with more tokens after each prompt, at which logits are wanted too."""
        longer = [torch.cat([prompt, torch.tensor(tokens, dtype=torch.long)]) for prompt in self.tokens]
        return replace(self, tokens=longer, keep=self.keep + len(tokens))

    @property
    def fork(self) -> int:
        """Before this position, every run and branch of the group is the same."""
        limit = self.length - self.keep
        return min(first_true(self.differs), limit, limit if self.earliest is None else self.earliest)


class PatchBranch(NamedTuple):
    """A branch of a group's first prompt that takes `span` of the residual from its second.

    Of an `opening`, the span holds all that differs or none of it.
    """

    group: int
    span: Bool[Tensor, " prompt"]


class Rerun(NamedTuple):
    """A branch of one prompt in which only the edits change, and only for tokens from `start` on."""

    group: int
    side: int
    start: int


class PromptContinuation(NamedTuple):
    """Tokens that follow one prompt of a group."""

    group: int
    side: int
    tokens: Sequence[int]


def first_true(mask: Bool[Tensor, " pos"]) -> int:
    """The first True position, or the length if there is none."""
    return int((~mask).cumprod(dim=0).sum())


def edit_rows(groups: Sequence[Group]) -> list[tuple[int, int]]:
    """The rows by which edits know each group's prompts. A second prompt has its own only if it has an opening."""
    return [(at, at if group.opening is None else len(groups) + at) for at, group in enumerate(groups)]


def held_layers(model: Adapter, layer: int) -> range:
    """The layers at which a patch at `layer` sets the residual.

    A patch must take a token's side channels along. So such a model is run on the patched tokens themselves, and every
    residual up to `layer` is set to that of the token's own run. All that the lower layers hand up is then that run's.
    """
    return range(0 if model.has_side_channel else layer, layer + 1)


class Runs(ABC):
    """The clean runs of some groups.

    Attributes:
        logits: For each group. One whose source wasn't needed has only its first side.
    """

    model: Adapter
    groups: Sequence[Group]
    edits: Edits
    logits: list[Float[Tensor, "side keep vocab"]]

    @abstractmethod
    def branch(
        self, branches: Sequence[PatchBranch | Rerun], variants: Sequence[Variant]
    ) -> Iterator[tuple[int, Float[Tensor, "variant keep vocab"]]]:
        """Yield each branch's index and logits, in any order. `variants` are in order of layer."""

    @abstractmethod
    def logits_after(
        self, continuations: Sequence[PromptContinuation]
    ) -> Iterator[Float[Tensor, "token vocab"]]:
        """The clean logits at each continuation's tokens, in order. Nothing is kept of them."""

    def _span(self, patch: PatchBranch) -> Bool[Tensor, " pos"]:
        """A patch's span over all of its group's tokens, a continuation's included."""
        return torch.nn.functional.pad(patch.span, (0, self.groups[patch.group].length - len(patch.span)))


class PlainRuns(Runs):
    """The reference and the fallback: one whole forward pass, with hooks, for each branch and variant.

    Edits know the prompts of group i as `prompts[i]`.
    """

    def __init__(
        self,
        model: Adapter,
        groups: Sequence[Group],
        edits: Edits,
        prompts: Sequence[tuple[int, int]],
        needs_source: NeedsSource | None,
    ) -> None:
        self.model = model
        self.groups = groups
        self.edits = edits
        self.prompts = prompts
        self.donors: dict[tuple[int, int, int], Tensor] = {}  # By group, side and layer.
        self.logits = []
        for at, group in enumerate(groups):
            is_donor = group.opening is not None or model.has_side_channel
            sides = [self._run(at, 0, self._recorder(at, 0) + edits if is_donor else edits)]
            if len(group.tokens) == 2 and (needs_source is None or needs_source(at, sides[0])):
                sides.append(self._run(at, 1, self._recorder(at, 1) + edits))
            self.logits.append(torch.stack(sides))

    def branch(
        self, branches: Sequence[PatchBranch | Rerun], variants: Sequence[Variant]
    ) -> Iterator[tuple[int, Float[Tensor, "variant keep vocab"]]]:
        for index, branch in enumerate(branches):
            if isinstance(branch, PatchBranch):
                found = [self._patched(branch, variant) for variant in variants]
            else:
                found = [self._run(branch.group, branch.side, edits) for _, edits in variants]
            yield index, torch.stack(found)

    def logits_after(
        self, continuations: Sequence[PromptContinuation]
    ) -> Iterator[Float[Tensor, "token vocab"]]:
        for at, side, new in continuations:
            tokens = torch.cat([self.groups[at].tokens[side], torch.tensor(new)])
            yield plain_logits(self.model, tokens, self.edits, self.prompts[at][side], len(new))

    def _recorder(self, group: int, side: int) -> Edits:
        def record(resid: Float[Tensor, "1 pos d"], place: Place) -> Float[Tensor, "1 pos d"]:
            self.donors[group, side, place.layer] = resid.clone()
            return resid

        return Edits.at("resid_pre", range(self.model.n_layers), record)

    def _patched(self, patch: PatchBranch, variant: Variant) -> Float[Tensor, "keep vocab"]:
        """A patch of an opening is the second prompt's run, with the first's residual on the rest of the ending."""
        group = self.groups[patch.group]
        span = self._span(patch)
        receiver = int(group.opening is not None and bool(span[group.opening - 1]))
        donor = 1 - receiver
        positions = (~span if receiver else span).nonzero()[:, 0]
        positions = positions[positions >= (group.opening or 0)]
        given = positions + group.shift(donor)
        taken = positions + group.shift(receiver)

        def put(resid: Float[Tensor, "1 pos d"], place: Place) -> Float[Tensor, "1 pos d"]:
            if self.model.has_side_channel:
                resid = self.donors[patch.group, receiver, place.layer]
            patched = self.donors[patch.group, donor, place.layer][:, given]
            return resid.index_copy(1, taken.to(resid.device), patched)

        tokens = group.tokens[receiver]
        if self.model.has_side_channel:
            tokens = tokens.index_copy(0, taken.to(tokens.device), group.tokens[donor][given])
        edits = Edits.at("resid_pre", held_layers(self.model, variant.layer), put) + variant.edits
        return plain_logits(self.model, tokens, edits, self.prompts[patch.group][receiver], group.keep)

    def _run(self, at: int, side: int, edits: Edits) -> Float[Tensor, "keep vocab"]:
        group = self.groups[at]
        return plain_logits(self.model, group.tokens[side], edits, self.prompts[at][side], group.keep)
