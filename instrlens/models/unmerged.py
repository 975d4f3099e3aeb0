"""The state of PEFT adapters that lie in a model's layers. It can change with no write to a weight."""

import re
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

SAMPLES = (
    64  # Values that are read of each of an adapter's weights, and rounded so that any dtype gives the same.
)
_STATE = re.compile(r"with (?:its adapters switched off|the adapter .* (\(\w{8}\)))$")


def adapter_state(modules: Iterable[nn.Module]) -> str:
    """Which adapters act, with a checksum of their scales and weights. Empty for a model that has none."""
    layers: list[Any] = [module for module in modules if "_disable_adapters" in vars(module)]
    if not layers:
        return ""
    names = sorted({name for layer in layers for name in _acting(layer)})
    if not names:
        return "its adapters switched off"
    switches = [[vars(layer).get("scaling", {}).get(name) for name in _acting(layer)] for layer in layers]
    samples = [
        weight.detach().flatten()[:: max(weight.numel() // SAMPLES, 1)].bfloat16()
        for layer in layers
        for path, weight in layer.named_parameters()
        if not weight.is_meta and set(names) & set(path.split("."))
    ]
    values = torch.cat([sample.to(samples[0].device) for sample in samples]).tolist() if samples else []
    return f"the adapter {' and '.join(names)} ({zlib.crc32(repr((switches, values)).encode()):08x})"


def adapters_differ(first: str, second: str) -> bool:
    """Whether two names of models, each with its `adapter_state`, show different adapters at work."""
    states = [_STATE.search(name) for name in (first, second)]
    return len({state[1] for state in states if state}) == 2


def _acting(layer: Any) -> Sequence[str]:
    return [] if layer.disable_adapters else layer.active_adapters
