"""Find where each layer's keys and values are made: the outputs of its projections, before any norm or rotary turn.

Most models have a `k_proj` and a `v_proj`. Others make queries, keys and values with one matrix, in one of two orders.
To tell which, one token is run: it attends only to itself, so each head's output is its value.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from instrlens.errors import ModelError
from instrlens.models.adapter import Adapter
from instrlens.models.points import PROJECTIONS, Point, Projection, Site, attach, unwrapped
from instrlens.models.sharing import ScopedHook, evaluating, user_hooks_paused
from instrlens.models.tracing import descendants

Projections = dict[tuple[Site, int], Projection]
Seen = Mapping[Point, Float[Tensor, " column"]]
_FUSED = ("qkv_proj", "c_attn", "query_key_value", "Wqkv")


def find_projections(model: Adapter) -> Projections:
    """Those of each layer. A layer that reads a lower one's keys has none, and some have one for keys and values."""
    holders = {layer: _holder(model.blocks[layer]) for layer in model.attention_layers}
    paths = {layer: path for layer, path in holders.items() if path is not None}
    seen = _watch(model, paths)
    found: Projections = {}
    for layer, path in paths.items():
        own = _of_layer(model, layer, path, seen[layer])
        found |= {(site, layer): projection for site, projection in own.items()}
    if not found:
        raise ModelError(
            f"The keys and values of {model.name} can't be changed: no projection gives those of each head, as in "
            "latent attention. Use a HeadBoost."
        )
    return found


def split_copies(block: nn.Module) -> dict[Site, nn.Module]:
    """The parts into which a bridge has split a fused matrix, and with which it computes."""
    attention = block._modules.get("attn")
    if attention is None or attention is unwrapped(attention) or "qkv" not in attention._modules:
        return {}
    return {"k_proj": attention.get_submodule("k"), "v_proj": attention.get_submodule("v")}


def _holder(block: nn.Module) -> str | None:
    """The path of the block's module that holds its projections."""
    paths = [path.rpartition(".") for path, _ in descendants(block)]
    return next((holder for holder, _, name in paths if name in ("k_proj", *_FUSED)), None)


def _watch(model: Adapter, holders: Mapping[int, str]) -> dict[int, Seen]:
    """For one token, the input and the output of each module beside the projections."""
    seen: dict[int, Any] = {layer: {} for layer in holders}

    def note(layer: int, point: Point, value: Any) -> Any:
        if isinstance(value, Tensor):
            seen[layer][point] = value.flatten().float().cpu().clone()
        return value

    with evaluating(model), user_hooks_paused(model), ExitStack() as hooks:
        for layer, holder in holders.items():
            block = model.blocks[layer]
            paths = [path for path, _ in descendants(block) if path.rpartition(".")[0] == holder]
            for point in [Point(path, before) for path in paths for before in (True, False)]:
                hooks.enter_context(attach(block, point, partial(note, layer, point), ScopedHook))
            for site, module in split_copies(block).items():
                hooks.enter_context(attach(module, Point(""), partial(note, layer, Point(site)), ScopedHook))
        model.forward(model.probe_tokens(1, 1))
    return seen


def _of_layer(model: Adapter, layer: int, holder: str, seen: Seen) -> dict[Site, Projection]:
    attention = dict(descendants(model.blocks[layer]))[holder]
    width = getattr(attention, "head_dim", None) or getattr(attention, "head_size", 0)
    fused = next((Point(f"{holder}.{name}") for name in _FUSED if name in attention._modules), None)
    if fused is None:
        points = {site: Point(f"{holder}.{site}") for site in PROJECTIONS}
        sizes = {site: len(seen[point]) for site, point in points.items() if point in seen}
    elif Point("k_proj") in seen:
        # On the fast path, `TransformersStack` holds a bridge's copies in the place of the fused matrix.
        points = {"k_proj": Point(f"{fused.path}.parts.1"), "v_proj": Point(f"{fused.path}.parts.2")}
        sizes = {site: len(seen[Point(site)]) for site in PROJECTIONS}
    else:
        return _of_fused(fused, seen, model.n_heads, width) if fused in seen and width else {}
    if not width or "k_proj" not in sizes:
        return {}
    heads = sizes["k_proj"] // width
    return {site: Projection(points[site], heads, size // heads) for site, size in sizes.items()}


def _of_fused(fused: Point, seen: Seen, n_heads: int, width: int) -> dict[Site, Projection]:
    """The keys' and values' columns of one matrix: in the order whose values are what the output map is given."""
    output = seen[fused]
    heads = (len(output) // width - n_heads) // 2
    if heads < 1 or n_heads % heads or len(output) != (n_heads + 2 * heads) * width:
        return {}
    inputs = [value for point, value in seen.items() if point.before and len(value) == n_heads * width]
    for keys, values in _orders(n_heads, heads, width):
        expected = output[values].repeat_interleave(n_heads // heads, dim=0).flatten()
        if any((given - expected).norm() < 0.05 * expected.norm() for given in inputs):
            return {
                "k_proj": Projection(fused._replace(columns=tuple(keys.flatten().tolist())), heads, width),
                "v_proj": Projection(fused._replace(columns=tuple(values.flatten().tolist())), heads, width),
            }
    return {}


def _orders(n_heads: int, heads: int, width: int) -> list[tuple[Int[Tensor, "kv_head d_head"], ...]]:
    """The columns of keys and of values: after all of the queries, or each after its own group of queries."""
    columns = torch.arange((n_heads + 2 * heads) * width)
    end_to_end = columns.view(-1, width)[n_heads:].split(heads)
    by_group = columns.view(heads, -1, width)[:, -2:].unbind(1)
    return [end_to_end, by_group]
