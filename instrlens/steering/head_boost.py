"""`HeadBoost`: InstABoost with one bias for each head."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor
from typing_extensions import Self

from instrlens.engine import Edits, Scores
from instrlens.errors import InputError
from instrlens.models import Adapter, Shape
from instrlens.prompts import SpanMask
from instrlens.results import map_figure
from instrlens.steering.attention_method import Amount, AttentionMethod, AttentionSite
from instrlens.steering.fitted import FittedMethod
from instrlens.steering.method import SpansByRow
from instrlens.steering.profiling import rank_heads


@dataclass(frozen=True, eq=False, repr=False)
class HeadBoost(FittedMethod, AttentionMethod):
    """Each head adds its own bias to the scores of the span's tokens. `fit` learns the table.

    It also takes `heads`, `layers` and `span`, as in `AttentionMethod`.

    Attributes:
        bias: The table, [layer, head], with a row for each layer that has attention. A negative entry turns that head
            away from the span.
        layer_kinds: What each layer does, if it is for a hybrid. A fit fills this in. Give a table of your own
            `il.Lens(model).layer_kinds`.
        model: The name of the model that it was fitted on.
        fingerprint: A few of that model's logits, by which other weights are noticed.
        losses: With `max_harm=None`, the held-out loss before the fit and at each check. The table is that of the
            lowest.
        instruction: The text that it was fitted for, or the shortest of several. It refuses to steer any that it
            wasn't fitted for. None, as in a `transferable` copy, steers whichever is marked.
        wordings: Each text that it was fitted for, as its passages and the turns that they stood in. A fit fills
            this in, and a copy with another `instruction` has only that, in no known turn.
        report: What the fit measured: the rule kept and right answers, with the table and without. It is None if
            nothing was measured, and in a copy whose table, heads or layers are changed.

    Raises:
        InputError: `bias` is not a finite two-dimensional tensor, or another argument is malformed.

    Examples:
        >>> boost = il.HeadBoost.fit(model, prompts, replies)
        >>> il.generate(model, prompt, steer=boost)
    """

    bias: Float[Tensor, "layer head"]

    _tensor_field = "bias"
    _learning_rate = 0.5

    def __post_init__(self) -> None:
        if not isinstance(self.bias, Tensor) or self.bias.ndim != 2 or not self.bias.isfinite().all():
            raise InputError("bias must be a finite tensor [layer, head]. To fit one, call HeadBoost.fit.")
        super().__post_init__()

    @classmethod
    def _blank(cls, model: Adapter, rows: SpansByRow, span: str) -> Self:
        bias = torch.zeros(len(model.attention_layers), model.n_heads)
        return cls(bias, layer_kinds=model.hybrid_kinds, span=span)

    def _edits_with(self, values: Float[Tensor, "layer head"], model: Adapter, rows: SpansByRow) -> Edits:
        steered = copy.copy(self)  # Unlike `replace`, this leaves the values their gradients.
        object.__setattr__(steered, "bias", values)
        return AttentionMethod._edits(steered, model, rows)

    def _identity(self) -> list[Any]:
        return [self.bias.tolist()]

    @property
    def _rows(self) -> dict[int, Float[Tensor, " head"]]:
        return dict(zip(self.attention_layers, self.bias, strict=True))

    def top(self, k: int) -> list[tuple[int, int]]:
        """Choose the most raised heads.

        Args:
            k: How many heads to give.

        Returns:
            `(layer, head)` pairs, the highest bias first, as `heads=` takes them.

        Raises:
            InputError: `k` is not a whole number from 1 to the number of heads.

        Examples:
            >>> il.InstABoost(2.0, heads=il.HeadBoost.fit(model, prompts, replies).top(8))
        """
        return rank_heads(self._by_layer(self.bias), k)

    def plot(self) -> Figure:
        """The table as a heat map. Blue heads attend more to the span, and red ones less."""
        title = f"Each head's bias on the {self.span}"
        biases = self._by_layer(self.bias)
        return map_figure(biases, title, self.layer_kinds, rows="head", measure="bias", signed=True)

    def edit(self, scores: Scores, site: AttentionSite) -> Scores:
        return scores + self._rows[site.layer].to(scores)[:, None, None] * site.span

    def _key_bias(self, span: SpanMask) -> tuple[SpanMask, Amount] | None:
        return (span, self._rows) if type(self).edit is HeadBoost.edit else None

    def _heads_by_layer(self, model: Shape) -> dict[int, tuple[bool, ...]]:
        layers, heads = self.bias.shape
        if (layers, heads) != (len(model.attention_layers), model.n_heads):
            raise InputError(
                f"This table has {layers} layers of {heads} heads, and {model.name} has "
                f"{len(model.attention_layers)} of {model.n_heads}. Fit one on this model."
            )
        self._check_layers(model)
        return super()._heads_by_layer(model)

    def __repr__(self) -> str:
        layers, heads = self.bias.shape
        where = [f", {name}={getattr(self, name)!r}" for name in ("heads", "layers") if getattr(self, name)]
        return (
            f"{type(self).__name__}({int(self.bias.count_nonzero())} of {layers}×{heads} heads, "
            f"{self.bias.min():.2f} to {self.bias.max():.2f}{''.join(where)})"
        )
