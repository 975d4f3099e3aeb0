"""Clean runs of some prompts, and branches that leave them at a layer. This file has the plain loop."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from instrlens.engine.edits import Edits, Place
from instrlens.engine.hooks import plain_logits
from instrlens.engine.walk import Variant
from instrlens.models import Adapter
from instrlens.prompts import check_fits

NeedsSource = Callable[[int, Float[Tensor, "keep vocab"]], bool]
"""From a group's index and its first prompt's logits, whether its second prompt is worth running."""


@dataclass(frozen=True)
class Group:
    """Prompts of one length that branch together: a base and a source, or one alone.

    Attributes:
        keep: Logits are wanted at this many last positions.
        earliest: The first position at which a branch without a patch starts, if there is one.
    """

    tokens: Int[Tensor, "side pos"]
    keep: int = 1
    earliest: int | None = None

    @property
    def length(self) -> int:
        """Tokens in each prompt."""
        return self.tokens.shape[1]

    @property
    def differs(self) -> Bool[Tensor, " pos"]:
        """Where the prompts' tokens differ."""
        return self.tokens[0] != self.tokens[-1]

    @property
    def fork(self) -> int:
        """Before this position, every run and branch of the group is the same."""
        limit = self.length - self.keep
        return min(first_true(self.differs), limit, limit if self.earliest is None else self.earliest)


class PatchBranch(NamedTuple):
    """A branch of a group's first prompt that takes `span` of the residual from its second."""

    group: int
    span: Bool[Tensor, " prompt"]


class Rerun(NamedTuple):
    """A branch of one prompt in which only the edits change, and only for tokens from `start` on."""

    group: int
    side: int
    start: int


class Sequel(NamedTuple):
    """Tokens that follow each prompt of a group."""

    group: int
    tokens: tuple[int, ...]


class Ending(NamedTuple):
    """Tokens that follow one prompt of a group."""

    group: int
    side: int
    tokens: Sequence[int]


def first_true(mask: Bool[Tensor, " pos"]) -> int:
    """The first True position, or the length if there is none."""
    return int((~mask).cumprod(dim=0).sum())


class Runs(ABC):
    """The clean runs of some groups.

    Attributes:
        logits: For each group. One whose source wasn't needed has only its first side.
    """

    model: Adapter
    groups: Sequence[Group]
    edits: Edits
    logits: list[Float[Tensor, "side keep vocab"]]
    _followed: tuple[dict[Sequel, int], Runs] | None = None

    @abstractmethod
    def branch(
        self, branches: Sequence[PatchBranch | Rerun], variants: Sequence[Variant]
    ) -> Iterator[tuple[int, Float[Tensor, "variant keep vocab"]]]:
        """Yield each branch's index and logits, in any order. `variants` are in order of layer."""

    def logits_after(self, endings: Sequence[Ending]) -> Iterator[Float[Tensor, "token vocab"]]:
        """The clean logits at each ending's tokens, in order. Nothing is kept of them."""
        for group, _, tokens in endings:
            check_fits(self.groups[group].length, self.model.n_ctx, new=len(tokens))
        return self._logits_after(endings)

    @abstractmethod
    def _logits_after(self, endings: Sequence[Ending]) -> Iterator[Float[Tensor, "token vocab"]]: ...

    def followed_by(self, sequels: Sequence[Sequel]) -> Iterator[tuple[dict[Sequel, int], Runs]]:
        """Runs that go on with some of the sequels, and each one's group there. Logits are wanted at their tokens too.

        They come in parts that fit in memory. The last part is kept, as the next call often needs the same.
        """
        if not any(sequel.tokens for sequel in sequels):
            yield {sequel: sequel.group for sequel in sequels}, self
            return
        if self._followed is not None and (known := self._followed[0].keys() & set(sequels)):
            yield {sequel: self._followed[0][sequel] for sequel in known}, self._followed[1]
            sequels = [sequel for sequel in sequels if sequel not in known]
        together = self._sequels_at_once(max((len(sequel.tokens) for sequel in sequels), default=0))
        for first in range(0, len(sequels), together):
            some = sequels[first : first + together]
            groups = []
            for at, new in some:
                group = self.groups[at]
                check_fits(group.length, self.model.n_ctx, new=len(new))
                ending = torch.tensor(new, dtype=torch.long).expand(len(group.tokens), -1)
                groups.append(Group(torch.cat([group.tokens, ending], dim=1), group.keep + len(new)))
            self._followed = None  # Its memory is free for the next.
            longer = self._continued([sequel.group for sequel in some], groups)
            self._followed = {sequel: group for group, sequel in enumerate(some)}, longer
            yield self._followed

    def _sequels_at_once(self, longest: int) -> int:
        """How many of at most so many tokens fit in memory."""
        return len(self.groups)

    @abstractmethod
    def _continued(self, parents: Sequence[int], groups: Sequence[Group]) -> Runs:
        """The runs of groups that each begin with one of these."""

    def _span(self, patch: PatchBranch) -> Bool[Tensor, " pos"]:
        """A patch's span over all of its group's tokens, a sequel's included."""
        return torch.nn.functional.pad(patch.span, (0, self.groups[patch.group].length - len(patch.span)))


class PlainRuns(Runs):
    """The reference and the fallback: one whole forward pass, with hooks, for each branch and variant.

    Edits know group i as `prompts[i]`.
    """

    def __init__(
        self,
        model: Adapter,
        groups: Sequence[Group],
        edits: Edits,
        prompts: Sequence[int],
        needs_source: NeedsSource | None,
    ) -> None:
        self.model = model
        self.groups = groups
        self.edits = edits
        self.prompts = prompts
        self.donors: dict[tuple[int, int], Tensor] = {}  # By group and layer.
        self.logits = []
        for at, group in enumerate(groups):
            sides = [self._run(at, 0, edits)]
            if len(group.tokens) == 2 and (needs_source is None or needs_source(at, sides[0])):
                recorder = Edits.at("resid_pre", range(model.n_layers), partial(self._record, at))
                sides.append(self._run(at, 1, recorder + edits))
            self.logits.append(torch.stack(sides))

    def branch(
        self, branches: Sequence[PatchBranch | Rerun], variants: Sequence[Variant]
    ) -> Iterator[tuple[int, Float[Tensor, "variant keep vocab"]]]:
        for index, branch in enumerate(branches):
            if isinstance(branch, PatchBranch):
                patch = partial(self._patch, branch)
                found = [
                    self._run(branch.group, 0, Edits.at("resid_pre", [layer], patch) + edits)
                    for layer, edits in variants
                ]
            else:
                found = [self._run(branch.group, branch.side, edits) for _, edits in variants]
            yield index, torch.stack(found)

    def _logits_after(self, endings: Sequence[Ending]) -> Iterator[Float[Tensor, "token vocab"]]:
        for at, side, new in endings:
            tokens = torch.cat([self.groups[at].tokens[side], torch.tensor(new)])
            yield plain_logits(self.model, tokens, self.edits, self.prompts[at], len(new))

    def _continued(self, parents: Sequence[int], groups: Sequence[Group]) -> Runs:
        return PlainRuns(self.model, groups, self.edits, [self.prompts[at] for at in parents], None)

    def _record(self, group: int, resid: Float[Tensor, "1 pos d"], place: Place) -> Float[Tensor, "1 pos d"]:
        self.donors[group, place.layer] = resid.clone()
        return resid

    def _patch(
        self, patch: PatchBranch, resid: Float[Tensor, "1 pos d"], place: Place
    ) -> Float[Tensor, "1 pos d"]:
        return torch.where(
            self._span(patch).to(resid.device)[:, None], self.donors[patch.group, place.layer], resid
        )

    def _run(self, at: int, side: int, edits: Edits) -> Float[Tensor, "keep vocab"]:
        return plain_logits(
            self.model, self.groups[at].tokens[side], edits, self.prompts[at], self.groups[at].keep
        )
