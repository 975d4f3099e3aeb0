"""Run branches to the end of their prompts, and then feed each run the tokens of its own reply."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from jaxtyping import Float
from torch import Tensor

from instrlens.engine.fast_runs import FastRuns
from instrlens.engine.runs import PatchBranch, PlainRuns, Rerun, Runs
from instrlens.engine.trails import Trail
from instrlens.engine.walk import Sequel, Variant

Fed = tuple[int, ...]
Run = tuple[int, int]  # A branch and a variant, by their indices.
Begun = Iterator[tuple[int, Float[Tensor, "variant token vocab"]]]


@dataclass
class Follower(ABC):
    """The runs of the branches at `some` indices, under the variants at `under`."""

    branches: Sequence[PatchBranch | Rerun]
    variants: Sequence[Variant]
    some: Sequence[int]
    under: range

    @abstractmethod
    def begin(self, guesses: Sequence[Fed]) -> Begun:
        """Yield each branch's index, and its logits at the prompt's last token.

        A path on which every further call is a whole pass also gives those after each token of the branch's guess.
        """

    @abstractmethod
    def top_tokens(self, feeds: Mapping[Run, Fed]) -> dict[Run, list[int]]:
        """Each run's top token after each of the tokens that it is fed. Those come right after its prompt."""


def followers(
    runs: Runs, branches: Sequence[PatchBranch | Rerun], variants: Sequence[Variant]
) -> Iterator[Follower]:
    """Followers for every branch and variant, in parts whose trails fit in memory."""
    if isinstance(runs, PlainRuns):
        yield _PlainFollower(branches, variants, range(len(branches)), range(len(variants)), runs)
        return
    assert isinstance(runs, FastRuns)
    depth = runs.model.n_layers
    room = runs.walker.budget / 4 / (runs.session.cache.token_bytes / depth)  # In tokens times layers.
    heights = [depth - variant.layer for variant in variants]
    sizes = [runs.groups[branch.group].length - runs.plan(branch).start for branch in branches]
    for some in _parts(sizes, room / sum(heights)):
        for under in _parts(heights, room / max(sum(sizes[at] for at in some), 1)):
            yield _FastFollower(branches, variants, some, under, runs)


def _parts(sizes: Sequence[int], room: float) -> Iterator[range]:
    """The indices of the sizes, in ranges that each fit the room or hold a single one."""
    first = 0
    total = 0
    for at, size in enumerate(sizes):
        if at > first and total + size > room:
            yield range(first, at)
            first = at
            total = 0
        total += size
    yield range(first, len(sizes))


@dataclass
class _PlainFollower(Follower):
    runs: PlainRuns

    def begin(self, guesses: Sequence[Fed]) -> Begun:
        for at in self.some:
            yield at, self._logits(at, self.under, guesses[at])

    def top_tokens(self, feeds: Mapping[Run, Fed]) -> dict[Run, list[int]]:
        alike = defaultdict(list)
        for (at, variant), fed in feeds.items():
            alike[at, fed].append(variant)
        found: dict[Run, list[int]] = {}
        for (at, fed), under in alike.items():
            tops = self._logits(at, under, fed)[:, 1:].argmax(dim=-1).tolist()
            found |= {(at, variant): top for variant, top in zip(under, tops, strict=True)}
        return found

    def _logits(self, at: int, under: Sequence[int], fed: Fed) -> Float[Tensor, "variant token vocab"]:
        runs = self.runs
        branch = self.branches[at]
        if fed:
            longer = runs.groups[branch.group].followed_by(fed)
            runs = PlainRuns(runs.model, [longer], runs.edits, [runs.prompts[branch.group]], None)
            branch = branch._replace(group=0)
        [(_, logits)] = runs.branch([branch], [self.variants[variant] for variant in under])
        return logits


@dataclass
class _FastFollower(Follower):
    """Only the fed tokens are computed, and only from the run's own layer upward. Below it they are a clean run's."""

    runs: FastRuns
    trails: dict[Run, Trail] = field(default_factory=dict)  # By their places in `some` and `under`.

    def begin(self, guesses: Sequence[Fed]) -> Begun:
        branches = [self.branches[at] for at in self.some]
        variants = [self.variants[at] for at in self.under]
        for index, logits in self.runs.branch(branches, variants, self.trails):
            yield self.some[index], logits

    def top_tokens(self, feeds: Mapping[Run, Fed]) -> dict[Run, list[int]]:
        runs = self.runs
        plans = {at: runs.plan(self.branches[at]) for at in self.some}
        sequels: list[Sequel] = []
        cleans: dict[tuple[int, int, Fed], int] = {}  # By group, side and tokens, the place in `sequels`.
        places: dict[Run, int] = {}
        changed = []
        for (at, variant), fed in feeds.items():
            branch = self.branches[at]
            plan = plans[at]
            is_known = plan.at_zero is not None and self.variants[variant].layer == 0
            side = plan.at_zero if is_known else branch.side if isinstance(branch, Rerun) else 0
            clean = plan.group, side or 0, fed
            if clean not in cleans:
                cleans[clean] = len(sequels)
                row = runs.segment_after(*clean)
                sequels.append(Sequel(row, fed, Variant(0, runs.edits), None, Trail(row.start)))
            places[at, variant] = cleans[clean]
            is_base = plan.earlier == 0 and plan.start == runs.groups[plan.group].length
            if not is_known and not is_base:
                changed.append((at, variant))
        for at, variant in sorted(changed, key=lambda run: run[1]):
            fed = feeds[at, variant]
            row = runs.segment_after(plans[at].group, plans[at].earlier, fed)
            trail = self.trails.get((at - self.some[0], variant - self.under[0]), Trail(row.start))
            sequels.append(Sequel(row, fed, self.variants[variant], places[at, variant], trail))
            places[at, variant] = len(sequels) - 1
        finals = runs.walker.follow(runs.session.cache, sequels)
        wanted = list(dict.fromkeys(places.values()))
        logits = runs.unembed([finals[place][None] for place in wanted])
        tokens = iter(torch.cat([one[0].argmax(dim=-1) for one in logits]).tolist())
        tops = {place: [next(tokens) for _ in sequels[place].tokens] for place in wanted}
        return {run: tops[place] for run, place in places.items()}
