"""Quantised weights: name them, reach their bytes, and tell whether a gradient passes through them."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from instrlens.errors import ModelError
from instrlens.models.points import unwrapped


def quantisation(network: nn.Module) -> str:
    """How the weights are quantised: as the config says, or else as they are stored. Empty if they aren't."""
    config = getattr(getattr(network, "config", None), "quantization_config", None)
    if config is not None:
        settings = config if isinstance(config, dict) else config.to_dict()
        method = settings.get("quant_method") or "bitsandbytes"
        bits = (
            4 if settings.get("load_in_4bit") else 8 if settings.get("load_in_8bit") else settings.get("bits")
        )
        return f"{getattr(method, 'value', method)}{f', {bits}-bit' if bits else ''}"
    is_torch_ao = any(
        type(module).__module__.startswith("torch.ao.nn.quantized") for module in network.modules()
    )
    kinds = {"torch.ao"} if is_torch_ao else set()
    for weight in network.parameters():
        if not type(weight).__module__.startswith("torch."):
            kinds.add(type(weight).__name__)
        elif weight.dtype.itemsize == 1 or not weight.is_floating_point():
            kinds.add(str(weight.dtype).removeprefix("torch."))
    return ", ".join(sorted(kinds))


def unpacked_from(network: nn.Module) -> str:
    """What `load` unpacked the weights from. Empty if they were stored as they are."""
    return getattr(network, "_instrlens_unpacked_from", "")


def note_unpacked(network: nn.Module, source: str) -> None:
    """Record that the weights are plain now, and have only the precision of `source`."""
    vars(network)["_instrlens_unpacked_from"] = source


def stored_tensors(weights: Iterable[Tensor]) -> Iterator[Tensor]:
    """The tensors that hold some weights' bytes. One of torchao's weights is made of several."""
    for weight in weights:
        if hasattr(weight, "__tensor_flatten__"):
            yield from stored_tensors(getattr(weight, name) for name in weight.__tensor_flatten__()[0])
        else:
            yield weight


def check_gradients(network: nn.Module, dtype: torch.dtype) -> None:
    """Refuse a quantised model whose layers drop a gradient, as those that round their inputs do."""
    if not quantisation(network):
        return
    for name, module in network.named_modules():
        is_linear = unwrapped(module) is module and hasattr(module, "in_features")
        if is_linear and not _passes_gradient(module, dtype):
            raise ModelError(
                f"This needs gradients, and the quantised layer {name} passes none. Quantise the weights alone, as "
                "torchao's Int8WeightOnlyConfig does, or use the unquantised model. A table that is fitted there can "
                "steer this model too."
            )


def _passes_gradient(linear: Any, dtype: torch.dtype) -> bool:
    """Whether a linear map's gradient foretells at least half of what its input does to its output."""
    device = next((weight.device for weight in linear.parameters()), None)
    inputs = torch.arange(linear.in_features, device=device)[None].sin().to(dtype).requires_grad_()
    with torch.enable_grad():
        outputs = linear(inputs)
        change = (outputs - linear(torch.zeros_like(inputs))).detach()
        if not outputs.requires_grad:
            return False
        try:
            [gradient] = torch.autograd.grad(outputs, inputs, change, materialize_grads=True)
        except RuntimeError:  # Its kernel has no backward pass.
            return False
    return bool((gradient.float() * inputs).sum() >= change.float().square().sum() / 2)
