"""The interface of a method that changes attention scores, and how it becomes the engine's edits."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from instrlens.engine import ABSENT, Constant, Edit, Edits, KeyBias, Place, Scores, SpanRows
from instrlens.errors import InputError, check_count
from instrlens.models import Adapter, Shape
from instrlens.prompts import INSTRUCTION, SpanMask, Spans
from instrlens.steering.method import Method, SpansByRow

Heads = int | Iterable[int | tuple[int, int]] | Mapping[int, Iterable[int]] | Mapping[str, Iterable[int]]
Amount = float | Mapping[int, Float[Tensor, " head"]]  # One for all heads, or each layer's own.


class _HeadList(tuple[Any, ...]):
    """Checked heads. They print as a list, which can't be mistaken for one `(layer, head)` pair."""

    def __repr__(self) -> str:
        return repr(list(self))


@dataclass(frozen=True)
class AttentionSite:
    """What `AttentionMethod.edit` knows about its scores. Each tensor broadcasts against them.

    Attributes:
        layer: The layer that the scores are of, from 0.
        span: Which keys are in the method's span.
        prompt: Which keys are in the prompt, and so were not generated.
        queries: Each query's absolute position.
        keys: Each key's absolute position. Keys that no query here can see may be missing.
        span_size: How many tokens the whole span has, which `span.sum()` doesn't tell.
        sinks: Each head's attention sink, if the model has them. It is one more score in the softmax.

    Examples:
        >>> class BoostShortSpans(il.AttentionMethod):
        ...     def edit(self, scores, site):
        ...         return scores + 8.0 * site.span / site.span_size
    """

    layer: int
    span: Bool[Tensor, "batch 1 1 key"]
    prompt: Bool[Tensor, "batch 1 1 key"]
    queries: Int[Tensor, "#batch 1 query 1"]
    keys: Int[Tensor, "#batch 1 1 key"]
    span_size: Int[Tensor, "batch 1 1 1"]
    sinks: Float[Tensor, "head 1 1"] | None = None


@dataclass(frozen=True, kw_only=True, repr=False)
class HeadMethod(Method):
    """A method that acts on a span, in some heads. `AttentionMethod` describes its fields."""

    heads: Heads | None = None
    layers: int | Iterable[int] | None = None
    span: str = INSTRUCTION

    def __post_init__(self) -> None:
        if not isinstance(self.span, str):
            raise InputError(
                "span= is a span's name. Give the mask itself to .apply(), or use prompt.with_spans()."
            )
        if self.layers is not None:
            object.__setattr__(self, "layers", _whole_numbers("layers", self.layers))
        if isinstance(self.heads, Mapping):
            pairs = [
                (_layer_number(layer), head)
                for layer, heads in self.heads.items()
                for head in _whole_numbers("heads", heads)
            ]
            object.__setattr__(self, "heads", pairs)
        if type(self.heads) is tuple and len(self.heads) == 2 and not isinstance(self.heads[0], Iterable):
            raise InputError(
                f"heads={self.heads} is ambiguous. Write [{self.heads}] for one head of one layer, "
                f"or {list(self.heads)} for two heads of every layer."
            )
        if self.heads is not None:
            object.__setattr__(self, "heads", _HeadList(_whole_numbers("heads", self.heads, pairs=True)))

    def _span_names(self) -> tuple[str, ...]:
        """The spans that a prompt must have."""
        return (self.span,)

    def _heads_by_layer(self, model: Shape) -> dict[int, tuple[bool, ...]]:
        """For each steered layer, whether each head is steered. One value stands for all heads."""
        layers = model.checked_attention_layers(self.layers)
        if self.heads is None:
            return dict.fromkeys(layers, (True,))
        chosen = torch.zeros(model.n_layers, model.n_heads, dtype=torch.bool)
        for entry in _whole_numbers("heads", self.heads, pairs=True):
            layer, head = entry if isinstance(entry, tuple) else (layers, entry)
            if head >= model.n_heads:
                raise InputError(
                    f"{model.name} has no head {head}. Its query heads are 0 to {model.n_heads - 1}."
                )
            chosen[model.checked_attention_layers(layer), head] = True
        if not chosen[layers].any():
            raise InputError("None of the heads is in the chosen layers. Widen layers=, or leave it out.")
        return {layer: tuple(chosen[layer].tolist()) for layer in layers if chosen[layer].any()}

    def __repr__(self) -> str:
        shown = sorted(fields(self), key=lambda item: bool(item.kw_only))
        values = [(item, getattr(self, item.name)) for item in shown]
        listed = [
            f"{item.name}={value!r}" for item, value in values if not item.kw_only or value != item.default
        ]
        return f"{type(self).__name__}({', '.join(listed)})"


@dataclass(frozen=True, kw_only=True, repr=False)
class AttentionMethod(HeadMethod):
    """Subclass this as a frozen dataclass and write `edit`. Layers, heads, batching and caching are handled.

    Attributes:
        heads: Query heads to steer: numbers (in every steered layer), `(layer, head)` pairs, or a mapping from
            layer to heads, whose keys may be text, as in JSON's `{"3": [1, 2]}`. None is all.
        layers: Layers to steer. None is all. In a hybrid, those without attention are left alone.
        span: The name of the span to steer toward.

    Raises:
        InputError: `heads` or `layers` is empty or malformed, or `span` is not a name.

    Examples:
        >>> @dataclasses.dataclass(frozen=True)
        ... class Fading(il.AttentionMethod):
        ...     bias: float
        ...
        ...     def edit(self, scores, site):
        ...         return scores + self.bias * site.span / (1 + 0.01 * site.queries)
        >>> il.generate(model, prompt, steer=Fading(3.0, layers=range(8)))
    """

    @abstractmethod
    def edit(self, scores: Scores, site: AttentionSite) -> Scores:
        """Compute one layer's new pre-softmax scores, without changing `scores`.

        Queries arrive in chunks, so treat each query's row on its own.

        Args:
            scores: The scores of every head, [batch, head, query, key]. Masked keys are -inf and stay masked.
            site: The layer, the positions of these queries and keys, and which keys are in the span.

        Returns:
            New scores of the same shape. Only those of the steered heads are used.
        """

    def _key_bias(self, span: SpanMask) -> tuple[SpanMask, Amount] | None:
        """If `edit` only adds to some keys, those keys and what it adds."""
        return None

    def _edits(self, model: Adapter, rows: SpansByRow) -> Edits:
        masks = span_masks(rows, self.span)
        spans = SpanRows(masks)
        heads = self._heads_by_layer(model)
        edits: Mapping[int, Edit]
        if declared := [found for found in map(self._key_bias, masks) if found is not None]:
            other = SpanRows([keys for keys, _ in declared])
            edits = _biases(other, heads, declared[0][1])
        else:
            other = SpanRows([~SpanMask.from_indices([], mask.length) for mask in masks])
            runs = {on: partial(self._run, spans, other, Constant(torch.tensor(on))) for on in heads.values()}
            edits = {layer: runs[on] for layer, on in heads.items()}
        sized = not declared
        on_all = Edits({("scores", layer): (edit,) for layer, edit in edits.items()}, (spans, other), sized)
        return on_all.only_on([mask is not ABSENT for mask in masks])

    def _run(
        self, spans: SpanRows, prompts: SpanRows, heads: Constant, scores: Scores, place: Place
    ) -> Scores:
        span, prompt = (table.at(place.rows, place.keys)[:, None, None] for table in (spans, prompts))
        queries = place.queries[:, None, :, None]
        keys = place.keys[:, None, None]
        sinks = None if place.sinks is None else place.sinks.to(scores)[:, None, None]
        span_size = spans.sizes(place.rows).view(-1, 1, 1, 1)
        site = AttentionSite(place.layer, span, prompt, queries, keys, span_size, sinks)
        everywhere = len(heads.value) == 1
        edited = self.edit(scores if everywhere else scores.clone(), site)
        if not isinstance(edited, Tensor) or edited.shape != scores.shape:
            raise InputError(
                f"{type(self).__name__}.edit must return scores of the shape {tuple(scores.shape)}."
            )
        return edited if everywhere else torch.where(heads.on(scores.device)[:, None, None], edited, scores)


def span_masks(rows: SpansByRow, name: str) -> list[SpanMask]:
    """Each row's span of this name, which must mark some token."""
    masks = [(row if isinstance(row, Spans) else Spans(row))[name] for row in rows]
    if not all(mask or mask is ABSENT for mask in masks):
        raise InputError(f"The span {name!r} marks no token, so there is nothing to steer toward.")
    return masks


def steered_heads(method: HeadMethod, model: Adapter) -> list[tuple[int, int]]:
    """Every `(layer, head)` that a method acts on."""
    by_layer = method._heads_by_layer(model)
    return [
        (layer, head) for layer, on in by_layer.items() for head in range(model.n_heads) if on[head % len(on)]
    ]


def bias_table(method: AttentionMethod, model: Shape) -> Float[Tensor, "layer head"]:
    """What each head adds to the scores of the span, under an `InstABoost` or a `HeadBoost`."""
    heads = method._heads_by_layer(model)
    declared = method._key_bias(ABSENT)
    assert declared is not None
    table = torch.zeros(model.n_layers, model.n_heads)
    for layer, bias in _biases(SpanRows([ABSENT]), heads, declared[1]).items():
        table[layer] = bias.amounts.value
    return table


def _biases(keys: SpanRows, heads: Mapping[int, tuple[bool, ...]], amount: Amount) -> dict[int, KeyBias]:
    """Each steered layer's bias. Layers that add the same share one, and so share a mask."""
    if isinstance(amount, Mapping):
        return {
            layer: KeyBias(keys, Constant(torch.tensor(on) * amount[layer])) for layer, on in heads.items()
        }
    shared = {on: KeyBias(keys, Constant(torch.tensor(on) * amount)) for on in heads.values()}
    return {layer: shared[on] for layer, on in heads.items()}


def _layer_number(key: int | str) -> int:
    """A key of a mapping of heads. JSON's keys are always text."""
    if isinstance(key, str) and not key.strip().isdecimal():
        raise InputError(
            f'Each key of heads must be a layer\'s number, as in {{"3": [1, 2]}}, not {key!r:.60}.'
        )
    return int(key) if isinstance(key, str) else key


def _whole_numbers(name: str, given: Any, *, pairs: bool = False) -> tuple[Any, ...]:
    given = given.tolist() if hasattr(given, "tolist") else given
    found: list[Any] = []
    for item in given if isinstance(given, Iterable) else [given]:
        if pairs and isinstance(item, list | tuple) and len(item) == 2:
            found.append(_whole_numbers(name, item))
        else:
            check_count(f"Each of {name}", item, minimum=0)
            found.append(int(item))
    if not found:
        raise InputError(f"{name} is empty. Name at least one.")
    return tuple(found)
