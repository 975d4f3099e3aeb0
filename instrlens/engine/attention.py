"""The fast path's attention: fused where every edit is a `KeyBias`, and otherwise written out."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from instrlens.engine.cache import Stored
from instrlens.engine.edits import Edit, KeyBias, Place, attention_pattern, run_edits, run_score_edits
from instrlens.engine.layout import Layout
from instrlens.models import AttentionSpec, Heads, Site

Queries = Float[Tensor, "row head query d_head"]
Mixed = Float[Tensor, "row head query d_value"]
COPIES = 6  # How many tensors the size of its scores a tile may hold at once.


def attend(
    query: Heads,
    keys: Stored,
    values: Stored,
    rule: AttentionSpec,
    edits: Mapping[Site, Sequence[Edit]],
    layout: Layout,
    layer: int,
    budget: float,
) -> Heads:
    """Each head's output for a layout's tokens. Queries are taken in tiles that fit in `budget` bytes."""
    score_edits = edits.get("scores", ())
    biases = [edit for edit in score_edits if isinstance(edit, KeyBias)]
    only_biases = len(biases) == len(score_edits) and "pattern" not in edits
    fused = only_biases and rule.softcap is None and rule.sinks is None
    # Fused attention holds only a mask. Heads share it, unless their biases differ.
    is_one_amount = all(len(bias.amounts.value) == 1 for bias in biases)
    alike = fused and is_one_amount and keys.shape[-1] == values.shape[-1]
    query_bytes = 4 * COPIES * len(layout.rows) * layout.end * (1 if alike else query.shape[1])
    width = max(int(budget // query_bytes), 1)
    queries = layout.spread(query).transpose(1, 2)
    tiles = []
    # The last tile sees the most keys. Taken first, it leaves memory that each of the others fits into.
    for start in reversed(range(0, layout.width, width)):
        columns = slice(start, start + width)
        place = layout.place(layer, columns)
        end = place.keys.shape[1]
        seen = queries[:, :, columns], keys[:, :, :end], values[:, :, :end]
        if fused:
            shared = layout.masks if width >= layout.width and not torch.is_grad_enabled() else {}
            tiles.append(_fused(*seen, rule, _mask(rule, biases, place, query.dtype, shared)))
        else:
            tiles.append(_explicit(*seen, rule, edits, place))
    mixed = tiles[0] if len(tiles) == 1 else torch.cat(tiles[::-1], dim=2)
    return layout.pack(mixed.transpose(1, 2))


def _hidden(rule: AttentionSpec, place: Place) -> Bool[Tensor, "row 1 query key"]:
    return ~rule.visible(place.queries[:, None, :, None], place.keys[:, None, None, :])


def _mask(
    rule: AttentionSpec,
    biases: Sequence[KeyBias],
    place: Place,
    dtype: torch.dtype,
    shared: dict[object, Tensor],
) -> Float[Tensor, "row #head query key"]:
    """What to add to the scores. The last few are kept in `shared`, since most layers need the same."""
    name = (rule.visible, *biases, dtype)
    if name not in shared:
        if len(shared) == 2:
            shared.clear()
        added = sum((bias.bias(place) for bias in biases), place.keys.new_zeros((), dtype=dtype))
        shared[name] = torch.where(_hidden(rule, place), -torch.inf, added.to(dtype))
    return shared[name]


def _fused(
    query: Queries,
    keys: Stored,
    values: Stored,
    rule: AttentionSpec,
    mask: Float[Tensor, "row #head query key"],
) -> Mixed:
    rows, heads, width, _ = query.shape
    kv_heads = keys.shape[1]
    if mask.requires_grad and not query.requires_grad:
        # CUDA's kernels raise in the backward pass if only the mask needs a gradient (pytorch issue 148476).
        query = query.detach().requires_grad_()
    if width == 1:  # In decoding, the heads that share a key head are taken as its queries, and read it once.
        query = query.reshape(rows, kv_heads, heads // kv_heads, -1)
        mask = mask if mask.shape[1] == 1 else mask.reshape(*query.shape[:3], -1)
    elif not query.is_cpu:  # With a mask, CUDA's fused kernels need a key head for each query head.
        keys, values = (part.repeat_interleave(heads // kv_heads, dim=1) for part in (keys, values))
    mixed = torch.nn.functional.scaled_dot_product_attention(
        query, keys, values, mask, scale=rule.scale, enable_gqa=query.shape[1] != keys.shape[1]
    )
    return mixed.reshape(rows, heads, width, -1)


def _explicit(
    query: Queries,
    keys: Stored,
    values: Stored,
    rule: AttentionSpec,
    edits: Mapping[Site, Sequence[Edit]],
    place: Place,
) -> Mixed:
    rows, heads, width, d_head = query.shape
    kv_heads, end = keys.shape[1:3]
    # Query heads that share a key head meet it in one product, so keys are never repeated.
    scores = (query * rule.scale).reshape(rows, kv_heads, -1, d_head) @ keys.transpose(-1, -2)
    scores = scores.view(rows, heads, width, end).to(torch.promote_types(scores.dtype, torch.float32))
    if rule.softcap:
        scores = (scores / rule.softcap).tanh() * rule.softcap
    hidden = _hidden(rule, place)
    scores = run_score_edits(edits.get("scores", ()), scores, hidden, replace(place, sinks=rule.sinks))
    pattern = attention_pattern(scores, rule.sinks)
    pattern = run_edits(edits.get("pattern", ()), pattern, place).to(values.dtype)
    return (pattern.reshape(rows, kv_heads, -1, end) @ values).view(rows, heads, width, -1)
