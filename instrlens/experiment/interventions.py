"""The changes to a run that analyses are made of."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor

from instrlens.engine import Constant, Edits, KeyBias, PatchBranch, Place, Rerun, SpanRows, first_true
from instrlens.errors import InputError, ModelError
from instrlens.experiment.batch import Branch, CleanBatch, Intervention
from instrlens.experiment.examples import Prepared
from instrlens.experiment.spans import name_of
from instrlens.models import Site
from instrlens.prompts import SpanMask

BASE = 0
SOURCE = 1


@dataclass(frozen=True)
class Patch(Intervention):
    """Run a pair's base with the source's residual on the span, as it enters `layer`."""

    layer: int

    @property
    def first_layer(self) -> int:
        return self.layer

    def branches(self, batch: CleanBatch) -> list[Branch]:
        masks = batch.masks(self.span)
        return [Branch(at, BASE, PatchBranch(at, masks[at].mask)) for at in batch.usable]


@dataclass(frozen=True)
class Transplant(Intervention):
    """Run a pair's base with the source's activations on the span, at a `site` of some layers or heads.

    Attributes:
        cells: Each is `(layer, head)` for the site "head", and otherwise `(layer,)`.
    """

    site: Site
    cells: Sequence[tuple[int, ...]]

    @property
    def first_layer(self) -> int:
        return min(cell[0] for cell in self.cells)

    def obstacle(self, example: Prepared, span: SpanMask) -> tuple[str, str] | None:
        if example.opening is not None and span.indices[-1] == example.opening - 1:
            return "no_counterpart", "the two instructions' tokens don't stand for each other"
        return None

    def branches(self, batch: CleanBatch) -> list[Branch]:
        return [Branch(at, BASE, Rerun(at, BASE, start)) for at, start in batch.starts(self.span).items()]

    def edits(self, batch: CleanBatch) -> Edits:
        model = batch.engine.model
        if self.site == "resid_pre" and model.has_side_channel:
            raise ModelError(
                f"The blocks of {model.name} read more of a token than its residual, and only an exact patch takes "
                "that along. Leave out method= and receiver=, or patch another site."
            )
        source = batch.activations(self.span, SOURCE, self.site)
        spans = batch.shared((SpanRows, self.span), lambda: SpanRows(batch.masks(self.span)))
        edits = Edits()
        for layer in dict.fromkeys(cell[0] for cell in self.cells):
            heads = [head for cell in self.cells if cell[0] == layer for head in cell[1:]]
            edits += source.transplant(self.site, layer, spans, heads or None)
        return edits


@dataclass(frozen=True)
class SetResidual(Intervention):
    """Run each base with a vector in place of the residual on the span, as it enters `layer`.

    Attributes:
        vectors: One for each example, by its index in the dataset.
        adds: The vector is added to the residual instead.
    """

    layer: int
    vectors: Mapping[int, Float[Tensor, " d_model"]]
    adds: bool = False

    @property
    def first_layer(self) -> int:
        return self.layer

    @staticmethod
    def first_position(span: SpanMask) -> int:
        return span.indices[0]

    def branches(self, batch: CleanBatch) -> list[Branch]:
        masks = batch.masks(self.span)
        return [Branch(at, BASE, Rerun(at, BASE, self.first_position(masks[at]))) for at in batch.usable]

    def edits(self, batch: CleanBatch) -> Edits:
        table = torch.zeros(len(batch.examples), batch.engine.model.d_model)
        for at in batch.usable:
            table[at] = self.vectors[batch.examples[at].index]
        vectors = Constant(table)
        spans = batch.shared((SpanRows, self.span), lambda: SpanRows(batch.masks(self.span)))

        def edit(resid: Tensor, place: Place) -> Tensor:
            vector = vectors.on(resid.device)[place.rows, None].to(resid.dtype)
            is_on = spans.at(place.rows, place.queries)[..., None]
            return torch.where(is_on, resid + vector if self.adds else vector, resid)

        return Edits.at("resid_pre", [self.layer], edit, spans)


@dataclass(frozen=True)
class _Bias(Intervention):
    """Add to the attention scores of the span's tokens in some `layers`, in every prompt of an example."""

    layers: Sequence[int]

    def __post_init__(self) -> None:
        if not len(self.layers):
            raise InputError(f"A {type(self).__name__} needs at least one layer.")

    @property
    def first_layer(self) -> int:
        return min(self.layers)

    def branches(self, batch: CleanBatch) -> list[Branch]:
        masks = batch.masks(self.span)
        branches = []
        for at in batch.usable:
            for side in range(len(batch.examples[at].prompts)):
                group, own_side = batch.run_of(at, side)
                branches.append(Branch(at, side, Rerun(group, own_side, self._first_biased(masks[group]))))
        return branches

    def _first_biased(self, span: SpanMask) -> int:
        return self.first_position(span) or 0

    def _spared(self, spans: Sequence[SpanMask]) -> SpanRows | None:
        """The queries that get no bias."""
        return None

    def _adding(self, batch: CleanBatch, amounts: list[float]) -> Edits:
        def make() -> KeyBias:
            masks = batch.masks(self.span)
            return KeyBias(SpanRows(masks), Constant(torch.tensor(amounts)), self._spared(masks))

        bias = batch.shared((self.kind, *amounts), make)
        return Edits.at("scores", batch.engine.model.checked_attention_layers(self.layers), bias, bias.keys)


@dataclass(frozen=True)
class Knockout(_Bias):
    """Block attention to the span from every token outside it, in some `layers`, and in one `head` or all.

    That cuts the span off, unless the model is a hybrid, whose states still carry it.

    Attributes:
        start: Tokens before this position still read the span.
    """

    head: int | None = None
    start: int = 0

    @property
    def kind(self) -> Hashable:
        return type(self), self.span, self.start

    def obstacle(self, example: Prepared, span: SpanMask) -> tuple[str, str] | None:
        if span.mask[-1]:  # The answer is read there.
            return "span_ends_prompt", f"{name_of(self.span)!r} holds the last token, which can't be hidden"
        return None

    @staticmethod
    def first_position(span: SpanMask) -> int:
        return first_true((span.mask.cumsum(dim=0) > 0) & ~span.mask)

    def edits(self, batch: CleanBatch) -> Edits:
        heads = [None] if self.head is None else range(batch.engine.model.n_heads)
        return self._adding(batch, [-torch.inf if head == self.head else 0.0 for head in heads])

    @staticmethod
    def readers(span: SpanMask, start: int) -> SpanMask:
        """The tokens that still read a span: its own, and all before `start`, which may lie in the reply."""
        own = span.pad(right=max(start - span.length, 0)).mask
        return SpanMask(own | (torch.arange(len(own)) < start))

    def _first_biased(self, span: SpanMask) -> int:
        return max(self.first_position(span), self.start)

    def _spared(self, spans: Sequence[SpanMask]) -> SpanRows:
        return SpanRows([self.readers(span, self.start) for span in spans])


@dataclass(frozen=True)
class Boost(_Bias):
    """InstABoost in some `layers`: add `bias` to the scores of the span's tokens."""

    bias: float

    @staticmethod
    def first_position(span: SpanMask) -> int:
        return span.indices[0]

    def edits(self, batch: CleanBatch) -> Edits:
        return self._adding(batch, [float(self.bias)])


@dataclass(frozen=True)
class ReadOut(Intervention):
    """The logit lens: put what enters `layer`, at the span's last token of one `side`, in the output's place."""

    side: int
    layer: int

    @property
    def first_layer(self) -> int:
        return -1

    @property
    def kind(self) -> Hashable:
        return type(self), self.span, self.side

    def branches(self, batch: CleanBatch) -> list[Branch]:
        groups = batch.runs.groups
        return [Branch(at, self.side, Rerun(at, self.side, groups[at].length - 1)) for at in batch.usable]

    def edits(self, batch: CleanBatch) -> Edits:
        kept = batch.activations(self.span, self.side, "resid_pre")
        lasts = [mask.indices[-1] for mask in batch.masks(self.span)]
        shifted = [last + group.shift(SOURCE) for last, group in zip(lasts, batch.runs.groups, strict=True)]
        ends = Constant(torch.tensor(lasts + shifted))  # For each of the engine's `edit_rows`.

        def put(resid: Tensor, place: Place) -> Tensor:
            there = ends.on(resid.device)[place.rows, None].expand(-1, resid.shape[1])
            return kept.at("resid_pre", self.layer, replace(place, queries=there), resid)

        return Edits.at("resid_post", [batch.engine.model.n_layers - 1], put)
