"""Add a bias by key and head inside a live model's own attention kernel, through transformers' interface.

The model is told of no other implementation, since its masks, and a sparse model's choice of keys, depend on that.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from instrlens.errors import ModelError
from instrlens.models.wrapping import wrapped

ALIGNMENT = 8  # Fused kernels want a head's width to be a multiple of this.
WIDEST = 256  # Flash attention takes no wider head.
QUERIES_AT_ONCE = 512  # Under a mask with a row for each head and query.

Query = Float[Tensor, "batch head query d_head"]
Keys = Float[Tensor, "batch kv_head key width"]


class Term(NamedTuple):
    """Each head adds its amount, or all add one, to the scores of some keys."""

    amounts: Float[Tensor, " #head"]
    keys: Bool[Tensor, "batch key"]


Source = Callable[[Query, Keys], Sequence[Term] | None]
_SOURCES: list[tuple[nn.Module, Source]] = []  # Threads share it, so each change is one call of the list.


def attention_module(block: nn.Module) -> nn.Module | None:
    """The block's one module that looks up its kernel in the interface, if it has one."""
    forwards = {module: inspect.unwrap(type(module).forward) for module in block.modules()}
    codes = {module: getattr(forward, "__code__", None) for module, forward in forwards.items()}
    found = [module for module, code in codes.items() if code and "get_interface" in code.co_names]
    if len(found) != 1 or getattr(found[0], "reorder_and_upcast_attn", False):  # GPT-2 then goes around it.
        return None
    return found[0]


@contextmanager
def biased(module: nn.Module, source: Source) -> Iterator[None]:
    """Within a `with` block, the module's attention adds what `source` gives. Blocks may end in any order."""
    from transformers import AttentionInterface

    _SOURCES.append((module, source))
    try:
        with wrapped(AttentionInterface, "get_interface", _get_interface):
            yield
    finally:
        _SOURCES.remove((module, source))


def _get_interface(
    get_interface: Callable[..., Any], interface: object, kernel: str | None, default: Any
) -> Callable[..., Any]:
    return partial(_attention, get_interface(interface, kernel, default), kernel or "eager")


def _attention(
    attend: Callable[..., Any],
    kernel: str,
    module: nn.Module,
    query: Query,
    key: Keys,
    value: Keys,
    attention_mask: Tensor | None = None,
    *others: Any,
    **options: Any,
) -> tuple[Float[Tensor, "batch query head d_value"], Tensor | None]:
    sources = [source for owner, source in _SOURCES.copy() if owner is module]
    terms = [term for source in sources for term in source(query, key) or ()]
    if not terms:
        return attend(module, query, key, value, attention_mask, *others, **options)
    if kernel not in ("sdpa", "eager") or options.get("cache") is not None:
        raise ModelError(
            f"Attention can't be steered under {kernel!r}, or with a paged cache. Load the model with "
            "attn_implementation='sdpa', and use generate."
        )
    if kernel == "eager" or query.shape[2] == 1:
        return attend(module, query, key, value, _with_bias(attention_mask, terms, query), *others, **options)
    if query.shape[-1] + _extra_width(terms) > WIDEST:
        return _in_tiles(
            partial(attend, module), query, key, value, attention_mask, terms, others, options
        ), None
    options["scaling"] = options.get("scaling") or query.shape[-1] ** -0.5
    wider = _widened(query, key, value, terms, options["scaling"])
    mixed, weights = attend(module, *wider, attention_mask, *others, **options)
    return mixed[..., : value.shape[-1]].contiguous(), weights


def _with_bias(
    mask: Tensor | None, terms: Sequence[Term], query: Query
) -> Float[Tensor, "batch #head #query key"]:
    """A mask that also adds the bias. It is as large as the scores, so it suits one query or eager attention."""
    added = [amounts[:, None, None] * keys[:, None, None, :] for amounts, keys in terms]
    bias = sum(added[1:], added[0]).to(query.dtype)
    lowest = torch.finfo(query.dtype).min
    if mask is None:
        return bias
    if mask.dtype == torch.bool:
        return torch.where(mask, bias, lowest)
    return torch.where(mask <= lowest / 2, mask, mask + bias)


def _in_tiles(
    attend: Callable[..., Any],
    query: Query,
    key: Keys,
    value: Keys,
    mask: Tensor | None,
    terms: Sequence[Term],
    others: Sequence[Any],
    options: dict[str, Any],
) -> Float[Tensor, "batch query head d_value"]:
    """Attention with the bias in its mask, which the memory-efficient kernel takes at any width."""
    keys = torch.arange(key.shape[2], device=key.device)
    tiles = []
    for queries in torch.arange(query.shape[2], device=query.device).split(QUERIES_AT_ONCE):
        # With no mask, transformers means a causal one.
        visible = (keys <= queries[:, None])[None, None] if mask is None else mask[:, :, queries]
        tile, _ = attend(
            query[:, :, queries], key, value, _with_bias(visible, terms, query), *others, **options
        )
        tiles.append(tile)
    return torch.cat(tiles, dim=1)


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
