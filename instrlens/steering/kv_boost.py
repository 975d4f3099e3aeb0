"""`KVBoost`: a change to the keys and values of an instruction's own tokens.

1. Line the span's tokens up with those that the change was fitted for.
2. While the span is read, add each token's change to the outputs of the key and value projections.

The changed keys and values lie in the cache, so nothing is left to do while the reply is written. A changed key is a
boost that depends on the query: it can draw attention at a reply's end, and rest in between.
"""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import lru_cache
from typing import Any

import torch
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor
from typing_extensions import Self

from instrlens.engine import ABSENT, Constant, Edit, Edits, KVChange, NumberedSpans
from instrlens.errors import InputError
from instrlens.models import PROJECTIONS, Adapter, Shape, Site
from instrlens.prompts import SpanMask, span_tokens
from instrlens.results import map_figure
from instrlens.steering.attention_method import span_masks
from instrlens.steering.fitted import FittedMethod
from instrlens.steering.method import SpansByRow

Change = Float[Tensor, "layer 2 token kv_head d_head"]


@dataclass(frozen=True, eq=False, repr=False)
class KVBoost(FittedMethod):
    """Add a small change to the keys and values of the span's tokens, in every layer. `fit` learns it.

    Attributes:
        change: [layer, 2, token, kv_head, d_head], with a row for each layer that has attention, and the keys' change
            before the values'. It is added to what the projections give, before any norm or rotary turn, in units of
            the root mean square of that token's head. A layer with fewer or narrower heads takes the first entries.
        tokens: The text of each of the span's tokens. A span that is split into other tokens is lined up with these.
        layers: Layers to steer. None is all.
        span: The name of the span whose tokens are changed.
        heads: It must be None, since query heads share their keys.
        layer_kinds: What each layer does, if it is for a hybrid. A fit fills in this and the rest, as in `HeadBoost`.
        model: The name of the model that it was fitted on.
        fingerprint: A few of that model's logits, by which other weights are noticed.
        losses: With `max_harm=None`, the held-out loss before the fit and at each check.
        instruction: The text that it was fitted for. It refuses to steer any other.
        wordings: Each form of that text, with the turns that it stood in.
        report: What the fit measured, or None.

    Raises:
        InputError: `change` is not a finite tensor of that shape, `heads` is given, or another argument is malformed.

    Examples:
        >>> boost = il.KVBoost.fit(model, prompts, replies)
        >>> il.generate(model, prompt, steer=boost)
    """

    change: Change
    tokens: Sequence[str]

    _tensor_field = "change"
    _learning_rate = 0.015

    def __post_init__(self) -> None:
        change = self.change
        is_shaped = isinstance(change, Tensor) and change.ndim == 5 and change.shape[1] == 2
        if not is_shaped or not change.numel() or not change.isfinite().all():
            raise InputError(
                "change must be a finite tensor [layer, 2, token, kv_head, d_head]. To fit one, call KVBoost.fit."
            )
        are_texts = isinstance(self.tokens, list | tuple) and all(isinstance(one, str) for one in self.tokens)
        if not are_texts or len(self.tokens) != change.shape[2]:
            raise InputError(f"tokens must list a text for each of the change's {change.shape[2]} tokens.")
        if self.heads is not None:
            raise InputError("Query heads share their keys, so a KVBoost takes no heads=. Choose layers=.")
        object.__setattr__(self, "tokens", tuple(self.tokens))
        super().__post_init__()

    @classmethod
    def _blank(cls, model: Adapter, rows: SpansByRow, span: str) -> Self:
        ways = Counter(span_tokens(mask) or () for mask in span_masks(rows, span))
        [(ids, _)] = ways.most_common(1)
        change = torch.zeros(len(model.attention_layers), 2, len(ids), *_largest_heads(model))
        return cls(change, _texts(model.tokenizer, ids), layer_kinds=model.hybrid_kinds, span=span)

    def _edits_with(self, values: Change, model: Adapter, rows: SpansByRow) -> Edits:
        self._check_sizes(model, *_largest_heads(model))
        masks = span_masks(rows, self.span)
        spans = NumberedSpans(masks, [self._numbers(mask, model.tokenizer) for mask in masks])
        steered = model.checked_attention_layers(self.layers)
        table: dict[tuple[Site, int], tuple[Edit, ...]] = {}
        for layer, both in zip(self.attention_layers, values, strict=True):
            for site, change in zip(PROJECTIONS, both, strict=True):
                if layer in steered and (projection := model.projections.get((site, layer))):
                    own = change[:, : projection.heads, : projection.width]
                    table[site, layer] = (KVChange(spans, Constant(own)),)
        if not table:
            raise InputError(f"The layers {steered} of {model.name} read lower layers' keys. Widen layers=.")
        return Edits(table, (spans,))

    def _check_sizes(self, model: Shape, heads: int, width: int) -> None:
        """Refuse a model with other attention layers, or with other key-value heads."""
        layers = len(model.attention_layers)
        own_layers, _, _, own_heads, own_width = self.change.shape
        if (own_layers, own_heads, own_width) != (layers, heads, width):
            raise InputError(
                f"This KVBoost has {own_layers} layers of {own_heads} key-value heads, {own_width} wide, and "
                f"{model.name} has {layers} of {heads}, {width} wide. Fit one on this model."
            )
        self._check_layers(model)

    def _numbers(self, span: SpanMask, tokenizer: Any) -> Sequence[int]:
        """For each of a span's tokens, which of `tokens` it stands for, from 1. It is 0 if there is none."""
        if span is ABSENT:
            return ()
        if ids := span_tokens(span):
            return _lined_up(tuple(self.tokens), _texts(tokenizer, ids))
        if len(span.indices) != len(self.tokens):
            raise InputError(
                f"This KVBoost is for {len(self.tokens)} tokens, and the span has {len(span.indices)}. Give a span "
                "from il.encode, which knows its tokens."
            )
        return range(1, len(self.tokens) + 1)

    def _identity(self) -> list[Any]:
        return [hashlib.sha256(self.change.numpy().tobytes()).hexdigest(), self.tokens]

    def plot(self) -> Figure:
        """The size of each token's change in each layer, as a heat map: the root mean square of its entries."""
        sizes = self._by_layer(self.change.square().mean(dim=(1, 3, 4)).sqrt())
        title = f"The change to the keys and values of the {self.span}"
        return map_figure(sizes, title, self.layer_kinds, rows="token", measure="size", labels=self.tokens)

    def __repr__(self) -> str:
        layers, _, tokens, heads, _ = self.change.shape
        size = self.change.square().mean().sqrt()
        where = f", layers={self.layers!r}" if self.layers else ""
        return f"{type(self).__name__}({tokens} tokens in {layers}×{heads} heads, size {size:.2f}{where})"


def change_table(boost: KVBoost, model: Shape, heads: int, width: int) -> Change:
    """What is added in each layer of a model that has so many key-value heads of such a width."""
    boost._check_sizes(model, heads, width)
    table = torch.zeros(model.n_layers, *boost.change.shape[1:])
    for layer in model.checked_attention_layers(boost.layers):
        table[layer] = boost.change[boost.attention_layers.index(layer)]
    return table


def token_places(boost: KVBoost, span: SpanMask, tokenizer: Any) -> tuple[int, ...]:
    """The position at which each of its tokens stands in a span, or -1."""
    places = dict(zip(boost._numbers(span, tokenizer), span.indices, strict=True))
    return tuple(places.get(number, -1) for number in range(1, len(boost.tokens) + 1))


def _largest_heads(model: Adapter) -> tuple[int, int]:
    """The most key-value heads that a layer has, and the greatest width of one."""
    projections = model.projections.values()
    return max(one.heads for one in projections), max(one.width for one in projections)


@lru_cache(maxsize=256)
def _texts(tokenizer: Any, ids: tuple[int, ...]) -> tuple[str, ...]:
    return tuple(tokenizer.decode([token], clean_up_tokenization_spaces=False) for token in ids)


@lru_cache(maxsize=256)
def _lined_up(fitted: tuple[str, ...], given: tuple[str, ...]) -> tuple[int, ...]:
    """The number of the fitted token that each given one stands for, or 0.

    Tokens that are equal but for white space are paired. Between those, the two stretches are lined up at their ends:
    a word's last token is the first to have read all of it.
    """
    matcher = SequenceMatcher(
        None, [one.strip() for one in fitted], [one.strip() for one in given], autojunk=False
    )
    numbers = [0] * len(given)
    for _, start, stop, given_start, given_stop in matcher.get_opcodes():
        count = min(stop - start, given_stop - given_start)
        numbers[given_stop - count : given_stop] = range(stop - count + 1, stop + 1)
    return tuple(numbers)
