"""The state of PEFT adapters that lie in a model's layers. It can change with no write to a weight."""

import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

SAMPLES = 64  # Values that are read of each of an adapter's weights.


def adapter_state(modules: Iterable[nn.Module]) -> str:
    """Which adapters act, with a checksum of their scales and weights. Empty for a model that has none."""
    layers: list[Any] = [module for module in modules if "_disable_adapters" in vars(module)]
    if not layers:
        return ""
    names = sorted({name for layer in layers for name in _acting(layer)})
    if not names:
        return "its adapters switched off"
    switches = [(_acting(layer), vars(layer).get("scaling")) for layer in layers]
    samples = [
        weight.detach().flatten()[:: max(weight.numel() // SAMPLES, 1)].float()
        for layer in layers
        for path, weight in layer.named_parameters()
        if not weight.is_meta and set(names) & set(path.split("."))
    ]
    values = torch.cat([sample.to(samples[0].device) for sample in samples]).tolist() if samples else []
    return f"the adapter {' and '.join(names)} ({zlib.crc32(repr((switches, values)).encode()):08x})"


def _acting(layer: Any) -> Sequence[str]:
    return [] if layer.disable_adapters else layer.active_adapters
