"""Find `head`, `attn_out` and `mlp_out` in any transformers block, by watching a few tokens go through it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import combinations, groupby
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

from instrlens.models.adapter import Adapter
from instrlens.models.interception import intercept
from instrlens.models.points import Point, Site, attach, unwrapped
from instrlens.models.sharing import evaluating, user_hooks_paused
from instrlens.results import LayerKind

Flat = Float[Tensor, " value"]
_INPUT = "<input>"
_SCORES = "<scores>"


class _Event(NamedTuple):
    """A module that has finished, by its path from the block, and its output."""

    path: str
    output: Any


def trace_points(model: Adapter) -> list[dict[Site, Point]]:
    """For each layer, the sites that some module's input or output gives."""
    logs: list[list[_Event]] = [[] for _ in model.blocks]

    def note(log: list[_Event], path: str, value: Any) -> Any:
        log.append(_Event(path, value.float().flatten().cpu().clone() if isinstance(value, Tensor) else None))
        return value

    with evaluating(model), user_hooks_paused(model), ExitStack() as hooks:
        for block, log in zip(model.blocks, logs, strict=True):
            hooks.enter_context(attach(block, Point("", before=True), partial(note, log, _INPUT)))
            scores = partial(note, log, _SCORES)
            hooks.enter_context(
                intercept(block, "scores", model.n_heads, scores, lambda hook: hook, required=False)
            )
            for path in ["", *dict(_descendants(block))]:
                hooks.enter_context(attach(block, Point(path), partial(note, log, path)))
        model.forward(model.probe_tokens(1, 4))
    rounding = max(torch.finfo(model.dtype).eps, 1e-5)
    return [_read(*layer, rounding) for layer in zip(model.blocks, model.kinds, logs, strict=True)]


def _descendants(module: nn.Module, start: str = "") -> Iterator[tuple[str, nn.Module]]:
    for name, child in unwrapped(module).named_children():
        yield start + name, unwrapped(child)
        yield from _descendants(child, f"{start}{name}.")


def _read(block: nn.Module, kind: LayerKind, log: list[_Event], rounding: float) -> dict[Site, Point]:
    paths = [event.path for event in log]
    modules = dict(_descendants(block))
    points: dict[Site, Point] = {}
    attention = None
    later = paths
    if _SCORES in paths:
        later = paths[paths.index(_SCORES) + 1 :]
        attention = next(path for path in later if "." not in path)
        # The output map is the last matrix that attention applies.
        if maps := [path for path in later[: later.index(attention)] if _is_matrix(modules[path])]:
            points["head"] = Point(maps[-1], before=True)

    calls = Counter(paths)
    children = [
        event
        for event in log
        if event.path in modules and "." not in event.path and calls[event.path] == 1
        if event.output is not None and event.output.shape == log[0].output.shape
    ]
    # Attention is a branch, or else the first branch is its norm.
    candidates = [
        some
        for count in ([1] if len(children) <= 2 else [])
        + [2, 3]  # A block of one branch has only its norm beside it.
        for some in combinations(children, count)
        if any(event.path == attention for event in some) or some[0].path in later
    ]
    branches = _branches(candidates, log[0].output, log[-1].output, rounding)
    if not branches:
        return points
    # What mixes tokens comes first, unless it is attention beside something else.
    mixing = next((branch for branch in branches if branch.path == attention), branches[0])
    rest = [branch for branch in branches if branch is not mixing]
    if kind == "attention and state":
        rest = rest[1:]
    if kind == "mlp":
        rest = branches
    else:
        points["attn_out"] = mixing
    return points | ({"mlp_out": rest[0]} if len(rest) == 1 else {})


def _is_matrix(module: nn.Module) -> bool:
    return getattr(getattr(module, "weight", None), "ndim", 0) == 2


def _branches(
    candidates: Sequence[Sequence[_Event]], before: Flat, after: Flat, rounding: float
) -> list[Point]:
    """The fewest children whose outputs add up to what the block adds. Of three, each may have its own scale."""
    for count, alike in groupby(candidates, key=len):
        fits = []
        for some in alike:
            outputs = torch.stack([event.output for event in some], dim=1).double()
            fits.append(
                (*_fit(outputs, before, after, scales_differ=count > 2), [event.path for event in some])
            )
        error, scales, paths = min(fits)
        if error <= rounding and min(map(abs, scales)) > rounding:
            scales = [1.0 if abs(scale - 1) < min(100 * rounding, 0.05) else scale for scale in scales]
            return [Point(path, scale=scale) for path, scale in zip(paths, scales, strict=True)]
    return []


def _fit(
    outputs: Float[Tensor, "value branch"], before: Flat, after: Flat, *, scales_differ: bool
) -> tuple[float, list[float]]:
    """The error that is left when some outputs are scaled to add up to what the block adds, and their scales.

    Each value's error counts relative to its own size, since a few dimensions of a residual can dwarf the rest.
    """
    size = (outputs.abs().sum(dim=1) + before.abs() + after.abs()).clamp(min=1e-30)
    found = (outputs if scales_differ else outputs.sum(dim=1, keepdim=True)) / size[:, None]
    wanted = (after - before) / size
    scales = torch.linalg.pinv(found) @ wanted if found.any() else found.new_ones(1)
    error = (wanted - (found * scales).sum(dim=1)).square().mean().sqrt()
    return float(error), scales.expand(outputs.shape[1]).tolist()
