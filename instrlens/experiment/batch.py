"""A batch of examples whose clean runs are at hand, and the measuring of interventions on it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from jaxtyping import Float
from torch import Tensor

from instrlens.engine import Activations, Edits, Engine, PatchBranch, Rerun, Runs, Variant
from instrlens.experiment.examples import Prepared
from instrlens.experiment.spans import Span, mask_of
from instrlens.models import Site
from instrlens.prompts import SpanMask

T = TypeVar("T")
Logits = Float[Tensor, "run keep vocab"]


class Branch(NamedTuple):
    """One prompt of an example, to be run again under interventions.

    Attributes:
        example: The example's place in the batch.
        side: Which of its prompts: 0 is the base, or the only one, and 1 the source.
        run: The same, as the engine knows it.
    """

    example: int
    side: int
    run: PatchBranch | Rerun


@dataclass(frozen=True)
class Intervention(ABC):
    """One change to a run, on a span."""

    span: Span | SpanMask

    @property
    @abstractmethod
    def first_layer(self) -> int:
        """The lowest layer that it changes. -1 is the last."""

    @property
    def kind(self) -> Hashable:
        """Interventions of one kind have the same branches, and go through the model together."""
        return type(self), self.span

    @abstractmethod
    def branches(self, batch: CleanBatch) -> list[Branch]:
        """The prompts that it changes, in the order of the batch's usable examples."""

    def obstacle(self, example: Prepared, span: SpanMask) -> tuple[str, str] | None:
        """The reason and the particulars, if it can't be done to an example's span."""
        return None

    def edits(self, batch: CleanBatch) -> Edits:
        """What it does to their forward passes, on top of any steering."""
        return Edits()

    @staticmethod
    def first_position(span: SpanMask) -> int | None:
        """The first token that it can change, if that may lie before the first difference of a pair."""
        return None


class Metric(ABC):
    """What is measured of a run."""

    reads_answers = True  # It depends on which tokens stand for a pair's answers.
    scores_replies = False  # It has a meaning for a pair that has replies in place of answers.

    @abstractmethod
    def __call__(self, logits: Logits, example: Prepared, side: int) -> Float[Tensor, "run ..."]:
        """The value of some runs of one prompt. Their logits are at its last token, and along any continuation."""

    def of_branches(
        self, batch: CleanBatch, branches: Sequence[Branch], variants: Sequence[Variant]
    ) -> Sequence[Float[Tensor, "variant ..."]]:
        """Each branch's values. Variants are taken in parts whose logits fit in memory."""
        longest = max(batch.runs.groups[branch.run.group].keep for branch in branches)
        fitting = max(int(batch.engine.budget / 4 // batch.engine.cost(logits=longest)), 1)
        parts: list[list[Tensor]] = [[] for _ in branches]
        for first in range(0, len(variants), fitting):
            some = variants[first : first + fitting]
            for index, logits in batch.runs.branch([branch.run for branch in branches], some):
                example, side, _ = branches[index]
                parts[index].append(self(logits, batch.examples[example], side))
        return [torch.cat(found) for found in parts]

    def of_example(self, values: Float[Tensor, "prompt variant ..."]) -> Float[Tensor, "variant ..."]:
        """An example's values, from those of each prompt that was changed."""
        return values[0] if len(values) == 1 else values.mean(dim=0)


@dataclass(frozen=True)
class CleanBatch:
    """The clean runs of some examples.

    Attributes:
        usable: The places in `examples` of those that are to be measured.
        donated: A second model's runs of the same tokens. Each then stands in for its example's source.
    """

    engine: Engine
    runs: Runs
    examples: Sequence[Prepared]
    metric: Metric
    usable: Sequence[int] = ()
    donated: Runs | None = None
    _made: dict[Hashable, Any] = field(default_factory=dict, init=False)

    def run_of(self, example: int, side: int) -> tuple[int, int]:
        """A prompt's group in `runs`, and its side there. Only an aligned pair's prompts share a group."""
        first = sum(len(earlier.spans) for earlier in self.examples[:example])
        return (first, side) if self.examples[example].is_aligned else (first + side, 0)

    def clean_logits(self, example: int) -> list[Float[Tensor, "keep vocab"]]:
        """Those of each of an example's prompts. A source is not run if its base has failed screening."""
        first, _ = self.run_of(example, 0)
        groups = self.runs.logits[first : first + len(self.examples[example].spans)]
        return [logits for group in groups for logits in group]

    def clean(self, example: int) -> Float[Tensor, "prompt ..."]:
        """The metric of each of an example's prompts, with no intervention."""
        sides = list(enumerate(self.clean_logits(example)))
        if self.donated is not None:
            sides.append((0, self.donated.logits[example][0].to(sides[0][1].device)))
        return torch.cat([self.metric(logits[None], self.examples[example], side) for side, logits in sides])

    def masks(self, span: Span | SpanMask) -> list[SpanMask]:
        """A span in each group."""
        return [mask_of(span, found) for one in self.examples for found in one.spans]

    def starts(self, span: Span | SpanMask) -> dict[int, int]:
        """For each usable pair, the first position at which its source differs from its base on a span or after.

        An opening's tokens have no counterparts, so it is never one of those.
        """
        masks = self.masks(span)
        groups = self.runs.groups
        return {at: max(masks[at].indices[0], groups[at].opening or groups[at].fork) for at in self.usable}

    def activations(self, span: Span | SpanMask, side: int, site: Site) -> Activations:
        """One side's clean activations at a site, in every layer that has it, from the span's `starts` on."""
        wanted = [(site, layer) for layer in self.engine.model.layers_with(site)]
        runs, own_side = (self.donated, 0) if side and self.donated else (self.runs, side)
        return self.shared(
            (span, side, site), lambda: Activations.of(runs, self.starts(span), own_side, wanted)
        )

    def last_residuals(self, side: int) -> Float[Tensor, "usable layer d_model"]:
        """What enters each layer at the last token of one side of each usable pair. It is float32, on the CPU."""
        lasts = {at: self.runs.groups[at].length - 1 for at in self.usable}
        wanted: list[tuple[Site, int]] = [("resid_pre", layer) for layer in range(self.engine.model.n_layers)]
        tables = Activations.of(self.runs, lasts, side, wanted).tables
        return torch.stack([tables[key][:, 0].float().cpu() for key in wanted], dim=1)

    def shared(self, key: Hashable, make: Callable[[], T]) -> T:
        """A value that is made once for the batch. Interventions that share their edits also share a block's call."""
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def measure(self, interventions: Sequence[Intervention]) -> list[Float[Tensor, "intervention ..."]]:
        """The metric of each usable example under each intervention."""
        alike = defaultdict(list)
        firsts = [one.first_layer % self.engine.model.n_layers for one in interventions]
        for place in sorted(range(len(interventions)), key=firsts.__getitem__):
            alike[interventions[place].kind].append(place)
        # Spans whose interventions make the same edits, as patches do, go through the model together.
        walks: list[tuple[list[Variant], list[list[int]]]] = []
        for places in alike.values():
            variants = [self._variant(interventions[place], firsts[place]) for place in places]
            if not walks or walks[-1][0] != variants:
                walks.append((variants, []))
            walks[-1][1].append(places)
        values: dict[int, dict[int, Tensor]] = {example: {} for example in self.usable}
        for variants, spans in walks:
            each = [
                (places, branch) for places in spans for branch in interventions[places[0]].branches(self)
            ]
            by_prompt = defaultdict(list)
            found = self.metric.of_branches(self, [branch for _, branch in each], variants)
            for (places, branch), one in zip(each, found, strict=True):
                by_prompt[branch.example, tuple(places)].append(one)
            for (example, some), prompts in by_prompt.items():
                values[example].update(zip(some, self.metric.of_example(torch.stack(prompts)), strict=True))
        return [_stacked([found[place] for place in sorted(found)]) for found in values.values()]

    def _variant(self, intervention: Intervention, layer: int) -> Variant:
        edits = intervention.edits(self)
        return Variant(layer, self.runs.edits + edits if edits.table else self.runs.edits)


def _stacked(values: list[Tensor]) -> Tensor:
    return torch.stack(values) if values else torch.empty(0)
