"""Changes to a forward pass, in one table that the hook path and the fast path both read."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol, runtime_checkable

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from instrlens.errors import InputError
from instrlens.models import PROJECTIONS, Adapter, Site
from instrlens.prompts import SpanMask

Scores = Float[Tensor, "batch head query key"]

ABSENT = SpanMask.from_indices([], 1)
"""The instruction of a source that has none. A method that steers toward it leaves that prompt alone."""


@dataclass(frozen=True)
class Place:
    """Where an activation comes from: its layer, each row's prompt, and absolute token positions.

    Attributes:
        sinks: With scores, each head's attention sink, if the model has them: one more score, of no token.
    """

    layer: int
    rows: Int[Tensor, " batch"]
    queries: Int[Tensor, "#batch query"]
    keys: Int[Tensor, "1 key"]
    sinks: Float[Tensor, " head"] | None = None


Edit = Callable[[Float[Tensor, "batch ..."], Place], Float[Tensor, "batch ..."]]
"""It takes `Scores` at "scores" and "pattern", [batch, query, head, d_head] at "head" and attention's inputs, and
[batch, query, d_model] elsewhere.

It may use only each query's own part, since queries come in chunks, and must not change its argument. At "k_proj" and
"v_proj" it takes all heads side by side, and may change only a span's tokens: passes that come after those skip it.
"""


class Constant:
    """A tensor that is copied to each device once, however many layers and steps use it."""

    def __init__(self, value: Tensor) -> None:
        self.value = value
        self._copies = dict[torch.device, Tensor]()

    def on(self, device: torch.device) -> Tensor:
        """The tensor on that device."""
        if device not in self._copies:
            self._copies[device] = self.value.to(device)
        return self._copies[device]


class SpanRows:
    """One span for each prompt, or one for all, looked up by absolute position."""

    def __init__(self, spans: Sequence[SpanMask]) -> None:
        if not spans or not all(isinstance(span, SpanMask) for span in spans):
            raise InputError("Give a SpanMask, or a list with one for each row of the batch.")
        self.spans = list(spans)
        self.lengths = [span.length for span in spans]
        # A last column that is always False stands for every token after the prompt.
        masks = [span.pad(right=max(self.lengths) + 1 - span.length).mask for span in spans]
        self._table = self._marks = Constant(torch.stack(masks))

    def at(
        self, rows: Int[Tensor, " batch"], positions: Int[Tensor, "#batch pos"]
    ) -> Bool[Tensor, "batch pos"]:
        """Whether each position is in its row's span, on the positions' device."""
        return _looked_up(self._table, rows, positions)

    def marks(
        self, rows: Int[Tensor, " batch"], positions: Int[Tensor, "#batch pos"]
    ) -> Int[Tensor, "batch pos"]:
        """All that an edit is told of each position. It is 0 outside the span."""
        return _looked_up(self._marks, rows, positions).long()

    def sizes(self, rows: Int[Tensor, " batch"]) -> Int[Tensor, " batch"]:
        """How many tokens each row's span has."""
        return self._table.on(rows.device).sum(dim=1)[rows % len(self.spans)]


def _looked_up(by_row: Constant, rows: Int[Tensor, " batch"], positions: Int[Tensor, "#batch pos"]) -> Tensor:
    table = by_row.on(positions.device)
    return table[rows[:, None] % len(table), positions.clamp(max=table.shape[1] - 1)]


@dataclass(frozen=True, eq=False)
class KeyBias:
    """An edit of scores that only adds to a span's keys. Fused attention can run it with no score matrix.

    Attributes:
        amounts: What each head adds, or one amount for all.
        spared: Queries that get no bias.
    """

    keys: SpanRows
    amounts: Constant
    spared: SpanRows | None = None

    def bias(self, place: Place) -> Float[Tensor, "batch #head #query key"]:
        """What is added."""
        biased = self.keys.at(place.rows, place.keys)[:, None, None, :]
        if self.spared is not None:
            biased = biased & ~self.spared.at(place.rows, place.queries)[:, None, :, None]
        return torch.where(biased, self.amounts.on(biased.device)[:, None, None], 0)

    def __call__(self, scores: Scores, place: Place) -> Scores:
        return scores + self.bias(place).to(scores.dtype)


@dataclass(frozen=True)
class Edits:
    """What to run at each site and layer, in order.

    Attributes:
        spans: Every per-row mask that the edits read.
        sized: An edit may read the size of a row's whole span, as a user's method can.
    """

    table: Mapping[tuple[Site, int], tuple[Edit, ...]] = field(default_factory=dict)
    spans: tuple[SpanRows, ...] = ()
    sized: bool = False

    @classmethod
    def at(cls, site: Site, layers: Iterable[int], edit: Edit, *spans: SpanRows) -> Edits:
        """One edit, which reads `spans`, at one site of some layers."""
        return cls({(site, layer): (edit,) for layer in layers}, spans)

    def __add__(self, other: Edits) -> Edits:
        keys = {*self.table, *other.table}
        table = {key: self.table.get(key, ()) + other.table.get(key, ()) for key in keys}
        return Edits(table, self.spans + other.spans, self.sized or other.sized)

    def within(self, start: int, stop: int) -> Edits:
        """Only the edits at layers `start` to `stop - 1`."""
        table = {key: edits for key, edits in self.table.items() if start <= key[1] < stop}
        return replace(self, table=table)

    def only_on(self, rows: Sequence[bool]) -> Edits:
        """The same edits, which leave the other rows alone."""
        if all(rows):
            return self
        distinct = {edit for edits in self.table.values() for edit in edits}
        limited = {edit: _only_on(rows, edit) for edit in distinct}
        table = {key: tuple(limited[edit] for edit in edits) for key, edits in self.table.items()}
        return replace(self, table=table)

    def of_layer(self, layer: int) -> dict[Site, tuple[Edit, ...]]:
        """One layer's edits, by site."""
        return {site: edits for (site, at), edits in self.table.items() if at == layer}

    @cached_property
    def after_spans(self) -> Edits:
        """Only the edits that can change a pass which begins at `spans_end` or later."""
        table = {key: edits for key, edits in self.table.items() if key[0] not in PROJECTIONS}
        return replace(self, table=table)

    @cached_property
    def spans_end(self) -> int:
        """The position after the last token of any span. From there on, no edit at a projection has anything to do."""
        ends = [span.indices[-1] + 1 for rows in self.spans for span in rows.spans if span]
        return max(ends, default=0)

    def signature(self, row: int, tokens: Int[Tensor, " pos"]) -> Int[Tensor, "pos feature"]:
        """All that decides a row's activations: rows that agree up to a position compute the same up to it."""
        rows = torch.tensor([row])
        positions = torch.arange(len(tokens))[None]
        masks = [spans.marks(rows, positions)[0] for spans in self.spans]
        sizes = [spans.sizes(rows).expand(len(tokens)) for spans in self.spans if self.sized]
        return torch.stack([tokens.cpu(), *masks, *sizes], dim=1)


def _only_on(rows: Sequence[bool], edit: Edit) -> Edit:
    if isinstance(edit, KeyBias):
        keys = [span if on else span - span for span, on in zip(edit.keys.spans, rows, strict=True)]
        return replace(edit, keys=SpanRows(keys))
    chosen = Constant(torch.tensor(rows))

    def limited(activation: Tensor, place: Place) -> Tensor:
        on = chosen.on(activation.device)[place.rows].view(-1, *[1] * (activation.ndim - 1))
        return torch.where(on, edit(activation, place), activation)

    return limited


def attention_pattern(scores: Scores, sinks: Float[Tensor, " head"] | None) -> Scores:
    """Each key's share of attention. A sink takes a share too."""
    if sinks is None:
        return scores.softmax(dim=-1)
    column = sinks.to(scores)[:, None, None].expand(*scores.shape[:-1], 1)
    return torch.cat([scores, column], dim=-1).softmax(dim=-1)[..., :-1]


def run_edits(
    edits: Sequence[Edit], activation: Float[Tensor, "batch ..."], place: Place
) -> Float[Tensor, "batch ..."]:
    """The activation after each edit in turn."""
    for edit in edits:
        activation = edit(activation, place)
    return activation


def run_score_edits(
    edits: Sequence[Edit], scores: Scores, hidden: Bool[Tensor, "#batch #head query key"], place: Place
) -> Scores:
    """As `run_edits`. Hidden keys are -inf before and after each edit, whatever it returns."""
    scores = scores.masked_fill(hidden, -torch.inf)
    for edit in edits:
        scores = edit(scores, place).masked_fill(hidden, -torch.inf)
    return scores


@runtime_checkable
class Steering(Protocol):
    """A steering method, as the code that runs one sees it."""

    def _edits(self, model: Adapter, rows: Sequence[Mapping[str, SpanMask]]) -> Edits: ...


def bind(steer: Steering | None, model: Adapter, rows: Sequence[Mapping[str, SpanMask]]) -> Edits:
    """A method's edits for prompts with these spans. No method makes none."""
    if steer is None:
        return Edits()
    if isinstance(steer, type) or not isinstance(steer, Steering):
        raise InputError(
            f"steer must be a method such as il.InstABoost(2.0), or a sum of them, not {steer!r}."
        )
    return steer._edits(model, rows)
