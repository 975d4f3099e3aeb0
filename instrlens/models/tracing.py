"""Find `head`, `attn_out` and `mlp_out` in any transformers block, by watching a few tokens go through it."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

from instrlens.models.adapter import Adapter
from instrlens.models.interception import intercept
from instrlens.models.mixers import mixer_modules
from instrlens.models.points import Point, Site, attach, unwrapped
from instrlens.models.precision import HALF
from instrlens.models.sharing import ScopedHook, evaluating, user_hooks_paused
from instrlens.results import LayerKind

Flat = Float[Tensor, " value"]
Points = dict[Site, Point | None]
"""None is for a branch that a block doesn't have. A site that no one module gives is left out."""
MOST_BRANCHES = 3
_INPUT = "<input>"
_SCORES = "<scores>"


class _Event(NamedTuple):
    """A module that has finished, by its path from the block, and its output."""

    path: str
    output: Any


def trace_points(model: Adapter) -> list[Points]:
    """For each layer, the sites that some module's input or output gives."""
    if model.dtype in HALF:
        # Half precision could hide a small branch. A block that has a matrix of its own can't mix dtypes, though.
        with suppress(RuntimeError, KeyError):
            return _trace(model, torch.float32)
    return _trace(model, model.dtype)


def _trace(model: Adapter, dtype: torch.dtype) -> list[Points]:
    """Watch one pass, in which each block adds up its parts in `dtype`."""
    logs: list[list[_Event]] = [[] for _ in model.blocks]

    def note(log: list[_Event], path: str, value: Any) -> Any:
        log.append(_Event(path, value.float().flatten().cpu().clone() if isinstance(value, Tensor) else None))
        return value

    with evaluating(model), user_hooks_paused(model), ExitStack() as hooks:
        for block, log in zip(model.blocks, logs, strict=True):
            hooks.enter_context(attach(block, Point("", before=True), partial(note, log, _INPUT), ScopedHook))
            scores = partial(note, log, _SCORES)
            hooks.enter_context(intercept(block, "scores", model.n_heads, scores, ScopedHook, required=False))
            for path in ["", *dict(descendants(block))]:
                hooks.enter_context(attach(block, Point(path), partial(note, log, path), ScopedHook))
            if dtype != model.dtype:
                for point, cast_to in _casts(block, dtype, model.dtype):
                    hooks.enter_context(attach(block, point, partial(_cast, cast_to), ScopedHook))
        model.forward(model.probe_tokens(1, 4))
    rounding = max(torch.finfo(dtype).eps, 1e-5)
    return [_read(*layer, rounding) for layer in zip(model.blocks, model.kinds, logs, strict=True)]


def _casts(block: nn.Module, wide: torch.dtype, own: torch.dtype) -> Iterator[tuple[Point, torch.dtype]]:
    """Where to change the dtype, so that a block's sums are wide, and its parts and their kernels run as ever."""
    yield Point("", before=True), wide
    for name, _ in unwrapped(block).named_children():
        yield Point(name, before=True), own
        yield Point(name), wide
    yield Point(""), own


def _cast(dtype: torch.dtype, value: Any) -> Any:
    return value.to(dtype) if isinstance(value, Tensor) and value.is_floating_point() else value


def descendants(module: nn.Module, start: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Each module below this one, with its path. A bridge's wrappers are left out."""
    for name, child in unwrapped(module).named_children():
        yield start + name, unwrapped(child)
        yield from descendants(child, f"{start}{name}.")


def _read(block: nn.Module, kind: LayerKind, log: list[_Event], rounding: float) -> Points:
    paths = [event.path for event in log]
    modules = dict(descendants(block))
    # The modules that end after the scores. The first child of the block among them is its attention.
    later = [path for path in paths[paths.index(_SCORES) + 1 :] if path] if _SCORES in paths else []
    attention = next((path for path in later if "." not in path), None)
    points: Points = {}
    if output_map := _output_map(modules, later, attention):
        points["head"] = Point(output_map, before=True)

    calls = Counter(paths)
    children = [
        event
        for event in log
        if event.path in modules and "." not in event.path and calls[event.path] == 1
        if event.output is not None and event.output.shape == log[0].output.shape
    ]
    branches = _branches(children, attention, later, log[0].output, log[-1].output, rounding)
    if not branches:
        return points
    if kind == "mlp":
        return {"attn_out": None, "mlp_out": branches[0]} if len(branches) == 1 else {"attn_out": None}
    # Where a norm follows attention or a mixer, the branch is that norm, and comes first.
    mixing = next((branch for branch in branches if branch.path == attention), branches[0])
    mlps = [one for one in branches if one is not mixing and modules[one.path] not in mixer_modules(block)]
    points["attn_out"] = mixing
    if len(mlps) < 2:
        points["mlp_out"] = mlps[0] if mlps else None
    return points


def _output_map(modules: Mapping[str, nn.Module], later: Sequence[str], attention: str | None) -> str | None:
    """The last matrix of the module that holds the first one after the scores. An adapter's own don't count."""
    inside = [path for path in later if path.startswith(f"{attention}.") and _is_matrix(modules[path])]
    maps = [path for path in inside if not any(path.startswith(f"{outer}.") for outer in inside)]
    alike = [path for path in maps if path.rpartition(".")[0] == maps[0].rpartition(".")[0]]
    return alike[-1] if alike else None


def _is_matrix(module: nn.Module) -> bool:
    return getattr(getattr(module, "weight", None), "ndim", 0) == 2


def _branches(
    children: Sequence[_Event],
    attention: str | None,
    later: Sequence[str],
    before: Flat,
    after: Flat,
    rounding: float,
) -> list[Point]:
    """The children whose outputs add up to what the block adds. More of them must explain that clearly better."""
    best = []
    least = rounding
    # A block of one branch has only its norm beside it.
    for count in range(1 if len(children) <= 2 else 2, MOST_BRANCHES + 1):
        fits = [
            _fit(some, before, after)
            for some in combinations(children, count)
            if attention in (None, *(event.path for event in some)) or some[0].path in later
        ]
        error, points = min(fits, default=(math.inf, []))
        if error <= least and all(abs(point.scale) > rounding for point in points):
            best = points
            least = error / 2
    is_one = min(100 * rounding, 0.05)
    return [point._replace(scale=1.0) if abs(point.scale - 1) < is_one else point for point in best]


def _fit(some: Sequence[_Event], before: Flat, after: Flat) -> tuple[float, list[Point]]:
    """The error that is left when a block's input and some outputs are scaled to add up to its own output.

    Two branches share their scale, and three have one each. Each value's error counts relative to its own size, since
    a few dimensions of a residual can dwarf the rest.
    """
    outputs = torch.stack([event.output for event in some], dim=1).double()
    size = (outputs.abs().sum(dim=1) + before.abs() + after.abs()).clamp(min=1e-30)
    terms = outputs if len(some) > 2 else outputs.sum(dim=1, keepdim=True)
    found = torch.cat([before[:, None], terms], dim=1) / size[:, None]
    wanted = after / size
    scales = torch.linalg.pinv(found) @ wanted
    error = float((wanted - (found * scales).sum(dim=1)).square().mean().sqrt())
    own = scales[1:].expand(len(some)).tolist() if terms.any() else [1.0] * len(some)
    return error, [Point(event.path, scale=scale) for event, scale in zip(some, own, strict=True)]
