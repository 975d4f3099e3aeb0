"""Find a block's attention, and add a bias by key and head inside its fused kernel, with no matrix of scores."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

ALIGNMENT = 8  # Fused kernels want a head's width to be a multiple of this.
WIDEST = 256  # Flash attention takes no wider head.
QUERIES_AT_ONCE = 512  # Under a mask with a row for each head and query.

Query = Float[Tensor, "batch head query d_head"]
Keys = Float[Tensor, "batch kv_head key width"]


class Term(NamedTuple):
    """Each head adds its amount, or all add one, to the scores of some keys."""

    amounts: Float[Tensor, " #head"]
    keys: Bool[Tensor, "batch key"]


def attention_module(block: nn.Module) -> nn.Module | None:
    """The block's one module that looks up its kernel in the interface, if it has one."""
    forwards = {module: inspect.unwrap(type(module).forward) for module in block.modules()}
    codes = {module: getattr(forward, "__code__", None) for module, forward in forwards.items()}
    found = [module for module, code in codes.items() if code and "get_interface" in code.co_names]
    if len(found) != 1 or getattr(found[0], "reorder_and_upcast_attn", False):  # GPT-2 then goes around it.
        return None
    return found[0]


def biased_attention(
    terms: Sequence[Term],
    n_heads: int,
    query: Query,
    key: Keys,
    value: Keys,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    **options: Any,
) -> Float[Tensor, "batch head query d_value"]:
    """`scaled_dot_product_attention` with the terms added to its scores. It takes that function's arguments."""
    scale = scale or query.shape[-1] ** -0.5
    attend = partial(nn.functional.scaled_dot_product_attention, dropout_p=dropout_p, scale=scale)
    if query.shape[1] * query.shape[2] == n_heads and not is_causal:
        return _one_step(attend, terms, query, key, value, attn_mask)
    if query.shape[-1] + _extra_width(terms) > WIDEST:
        return _in_tiles(attend, terms, query, key, value, attn_mask, is_causal)
    wider = _widened(query, key, value, terms, scale)
    return attend(*wider, attn_mask, is_causal=is_causal, **options)[..., : value.shape[-1]]


def _bias(terms: Sequence[Term], query: Query) -> Float[Tensor, "batch #head 1 key"]:
    added = [amounts[:, None, None] * keys[:, None, None, :] for amounts, keys in terms]
    return sum(added[1:], added[0]).to(query.dtype)


def _masked(bias: Tensor, mask: Tensor | None) -> Float[Tensor, "batch #head #query key"]:
    """A mask that also adds the bias."""
    lowest = torch.finfo(bias.dtype).min
    if mask is None:
        return bias
    if mask.dtype == torch.bool:
        return torch.where(mask, bias, lowest)
    return torch.where(mask <= lowest / 2, mask, mask + bias)


def _one_step(
    attend: Callable[..., Tensor],
    terms: Sequence[Term],
    query: Query,
    key: Keys,
    value: Keys,
    mask: Tensor | None,
) -> Float[Tensor, "batch head query d_value"]:
    """One query of each head, with the bias in the mask. Heads that share keys go as the queries of one head."""

    def grouped(part: Tensor) -> Tensor:
        is_shared = part.ndim < 4 or part.shape[1] == 1
        return part if is_shared else part.reshape(len(part), key.shape[1], -1, part.shape[-1])

    mask = _masked(grouped(_bias(terms, query)), None if mask is None else grouped(mask))
    queries = query.reshape(len(query), key.shape[1], -1, query.shape[-1])
    return attend(queries, key, value, mask).reshape(*query.shape[:-1], -1)


def _in_tiles(
    attend: Callable[..., Tensor],
    terms: Sequence[Term],
    query: Query,
    key: Keys,
    value: Keys,
    mask: Tensor | None,
    is_causal: bool,
) -> Float[Tensor, "batch head query d_value"]:
    """Attention with the bias in its mask, which the memory-efficient kernel takes at any width."""
    group = query.shape[1] // key.shape[1]
    key, value = (part.repeat_interleave(group, dim=1) for part in (key, value))
    keys = torch.arange(key.shape[2], device=key.device)
    bias = _bias(terms, query)
    tiles = []
    for queries in torch.arange(query.shape[2], device=query.device).split(QUERIES_AT_ONCE):
        visible = keys <= queries[:, None] if is_causal else None
        visible = visible if mask is None else mask[..., queries, :]
        tiles.append(attend(query[:, :, queries], key, value, _masked(bias, visible)))
    return torch.cat(tiles, dim=2)


def _extra_width(terms: Sequence[Term]) -> int:
    return -(-len(terms) // ALIGNMENT) * ALIGNMENT


def _widened(
    query: Query, key: Keys, value: Keys, terms: Sequence[Term], scale: float
) -> tuple[Query, Keys, Keys]:
    """Queries and keys with one more dimension for each term, whose product is its bias. No mask is needed."""
    width = query.shape[-1]
    extra = _extra_width(terms)
    query, key, value = (nn.functional.pad(part, (0, extra)) for part in (query, key, value))
    for at, (amounts, keys) in enumerate(terms, start=width):
        query[..., at] = amounts[:, None] / scale
        key[..., at] = keys[:, None]
    return query, key, value
