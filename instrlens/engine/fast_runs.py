"""The fast sweep: clean runs that are kept, and branches that compute only what they can change."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from instrlens.engine.cache import Cache
from instrlens.engine.edits import Edits
from instrlens.engine.layout import Segment
from instrlens.engine.logits import check_finite_logits
from instrlens.engine.prefixes import Prefix
from instrlens.engine.runs import (
    Group,
    NeedsSource,
    PatchBranch,
    PromptContinuation,
    Rerun,
    Runs,
    edit_rows,
    first_true,
)
from instrlens.engine.session import CachedSession
from instrlens.engine.trails import Trail
from instrlens.engine.walk import Variant, Walker


class _Plan(NamedTuple):
    """What is left to compute for one branch."""

    group: int
    start: int
    earlier: int  # The side whose clean run the branch equals before `start`.
    sides: Bool[Tensor, " pos"]  # Where the branch's first residual is the second side's.
    at_zero: int | None  # The side whose clean run it equals outright when it branches at layer 0.


class FastRuns(Runs):
    """Clean runs whose keys, values and residuals are kept for the branches. Edits know them by `edit_rows`.

    Attributes:
        rows: The cache's row of each group and side.
    """

    def __init__(
        self,
        walker: Walker,
        groups: Sequence[Group],
        edits: Edits,
        prefix: Prefix | None,
        needs_source: NeedsSource | None,
    ) -> None:
        self.walker = walker
        self.model = walker.model
        self.groups = groups
        self.edits = edits
        forks = [group.fork for group in groups]
        keeps = [group.keep for group in groups]
        cache = Cache(len(groups), max(group.longest for group in groups))
        self.session = CachedSession(walker, edits, cache)
        firsts = self.session.start([group.tokens[0] for group in groups], keeps, prefix, forks).split(keeps)
        self.logits = [logits[None] for logits in firsts]
        self.rows = {(at, 0): at for at in range(len(groups))}
        pairs = [at for at, group in enumerate(groups) if len(group.tokens) == 2]
        if pairs := [at for at in pairs if needs_source is None or needs_source(at, firsts[at])]:
            seconds = self.session.fork(pairs)
            keeps = [keeps[at] for at in pairs]
            seconds.cache.rewind([forks[at] for at in pairs])  # Up to there, both sides are the same.
            seconds.prompts = [edit_rows(groups)[at][1] for at in pairs]
            found = seconds.feed([groups[at].tokens[1][forks[at] :] for at in pairs], keeps)
            for at, logits in zip(pairs, check_finite_logits(found).split(keeps), strict=True):
                self.logits[at] = torch.stack([firsts[at], logits])
                self.rows[at, 1] = len(self.rows)
            self.session.cache.extend(seconds.cache)
            self.session.prompts += seconds.prompts

    def logits_after(
        self, continuations: Sequence[PromptContinuation]
    ) -> Iterator[Float[Tensor, "token vocab"]]:
        cache = self.session.cache
        longest = max((len(one.tokens) for one in continuations), default=1)
        layer_bytes = max(cache.lengths) * cache.token_bytes / self.model.n_layers
        row_bytes = layer_bytes + 4 * longest * self.model.n_vocab
        together = max(int(min(self.walker.budget / 4 / row_bytes, self.walker.tokens_at_once / longest)), 1)
        for first in range(0, len(continuations), together):
            some = continuations[first : first + together]
            rows = [self.segment_after(*one) for one in some]
            tokens = torch.tensor([token for one in some for token in one.tokens])
            final = self.walker.read(cache, rows, tokens, self.edits, keep=False)
            yield from check_finite_logits(self.walker.stack.unembed(final)).split([row.size for row in rows])

    def segment_after(self, group: int, side: int, tokens: Sequence[int]) -> Segment:
        """Where tokens lie that follow one prompt of a group. Logits are wanted at all of them."""
        cached = self.rows[group, side]
        start = self.session.cache.lengths[cached]
        return Segment(cached, self.session.prompts[cached], start, len(tokens), len(tokens))

    def branch(
        self,
        branches: Sequence[PatchBranch | Rerun],
        variants: Sequence[Variant],
        trails: dict[tuple[int, int], Trail] | None = None,
    ) -> Iterator[tuple[int, Float[Tensor, "variant keep vocab"]]]:
        """As `Runs.branch`. Each copy that is computed is added to any `trails`, by its branch and variant."""
        alike: dict[tuple[int, int], list[tuple[int, _Plan]]] = defaultdict(list)
        for index, plan in enumerate(map(self.plan, branches)):
            group = self.groups[plan.group]
            # At layer 0, a patch of the whole keyword is just the source's run. Such variants are `known`.
            known = 0 if plan.at_zero is None else sum(variant.layer == 0 for variant in variants)
            if plan.start == group.length or known == len(variants):
                side = plan.earlier if plan.start == group.length else plan.at_zero
                yield index, self.logits[plan.group][side].expand(len(variants), -1, -1)
            else:
                # Branches walk together if they have about as many tokens, since attention pads them to the longest.
                start = min(plan.start, group.length - group.keep)
                size = max(group.length - start, 4).bit_length()
                alike[size, known].append((index, plan._replace(start=start)))
        for (_, known), members in alike.items():
            copies, together = self._what_fits([plan for _, plan in members], len(variants))
            for first in range(0, len(members), together):
                indices, plans = zip(*members[first : first + together], strict=True)
                rows, donors = self._rows_and_donors(plans)
                left = []
                if trails is not None:
                    for variant in range(len(variants)):
                        left.append([Trail(row.start) for row in rows])
                        trails.update(zip(product(indices, [variant]), left[-1], strict=True))
                cache = self.session.cache
                walks = [
                    self.walker.branch(
                        cache, rows, donors, variants[at : at + copies], left[at : at + copies]
                    )
                    for at in range(known, len(variants), copies)
                ]
                finals = torch.cat(walks).split([self.groups[plan.group].keep for plan in plans], dim=1)
                for index, plan, logits in zip(indices, plans, self.unembed(finals), strict=True):
                    clean = self.logits[plan.group][plan.at_zero or 0].expand(known, -1, -1)
                    yield index, torch.cat([clean, logits]) if known else logits

    def plan(self, branch: PatchBranch | Rerun) -> _Plan:
        """What is left to compute for a branch."""
        group = self.groups[branch.group]
        if isinstance(branch, Rerun):
            sides = torch.full([group.length], bool(branch.side))
            return _Plan(branch.group, branch.start, branch.side, sides, None)
        # Before the first difference both runs are the same, so patching there changes nothing.
        span = self._span(branch)
        reached = group.differs.cumsum(dim=0) > 0
        leaves_base = first_true(reached & span)
        leaves_source = first_true(reached & ~span)
        taken = (group.differs & span).any()
        left = (group.differs & ~span).any()
        at_zero = 0 if not taken else 1 if not left else None
        if group.shift(1):  # Learned positions make the ending's first residuals differ too.
            at_zero = None
        start, earlier = max((leaves_base, 0), (leaves_source, 1))
        return _Plan(branch.group, start, earlier, span, at_zero)

    def _what_fits(self, plans: Sequence[_Plan], n_variants: int) -> tuple[int, int]:
        """How many variants of how many branches can be in one walk."""
        live = max(self.groups[plan.group].length - plan.start for plan in plans)
        copies = max(int(self.walker.budget / 4 // (4 * live * self.model.d_model)), 1)
        return copies, max(min(copies // n_variants, self.walker.tokens_at_once // live), 1)

    def _rows_and_donors(self, plans: Sequence[_Plan]) -> tuple[list[Segment], Int[Tensor, "token 2"]]:
        rows = []
        donors = []
        for plan in plans:
            group = self.groups[plan.group]
            cached = self.rows[plan.group, plan.earlier]
            start = plan.start + group.shift(plan.earlier)
            size = group.length - plan.start
            rows.append(Segment(cached, self.session.prompts[cached], start, size, group.keep))
            sides = enumerate(plan.sides[plan.start :].int().tolist(), plan.start)
            donors += [(self.rows[plan.group, side], at + group.shift(side)) for at, side in sides]
        return rows, torch.tensor(donors)

    def unembed(
        self, finals: Sequence[Float[Tensor, "variant keep d_model"]]
    ) -> Iterator[Float[Tensor, "variant keep vocab"]]:
        """Each branch's logits. A few are made at a time, so that their memory is used again."""
        branch_bytes = 4 * self.model.n_vocab * max(final[..., 0].numel() for final in finals)
        together = max(int(self.walker.budget / 16 // branch_bytes), 1)
        for first in range(0, len(finals), together):
            some = finals[first : first + together]
            joined = torch.cat(tuple(some), dim=1)
            logits = check_finite_logits(self.walker.stack.unembed(joined.flatten(0, 1)))
            yield from logits.unflatten(0, joined.shape[:2]).split([final.shape[1] for final in some], dim=1)
