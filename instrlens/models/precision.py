"""How coarsely a model rounds: by its dtype, by quantised weights, and by torch's settings."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from instrlens.models.quantised import quantisation, unpacked_from

HALF = (torch.bfloat16, torch.float16)
# The rounding step of a product of float32 matrices, under each of torch's names for a setting.
_MATMUL_STEPS = {"high": 2.0**-10, "tf32": 2.0**-10, "medium": 2.0**-7, "bf16": 2.0**-7}
_RAW_MEMORY = (Tensor.data_ptr, Tensor.untyped_storage, Tensor.__dlpack__)
# transformers' own operators are loops of torch's functions.
_PLAIN_OPERATORS = ("torch._ops.aten", "torch._ops.mkldnn", "torch._ops.transformers")


def coarse_arithmetic() -> dict[str, str]:
    """The settings in force, if any, that make torch round more coarsely than the model's dtype."""
    found = {f"autocast on {kind}": _name(dtype) for kind, dtype in _autocasts().items()}
    matmul = _matmul_precision()
    return found | ({"matmul precision": matmul} if matmul in _MATMUL_STEPS else {})


def _autocasts() -> dict[str, torch.dtype]:
    kinds = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
    return {kind: torch.get_autocast_dtype(kind) for kind in kinds}


def _matmul_precision() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # It was set for each backend, in the newer way.
        backends: list[Any] = [torch.backends.cuda, torch.backends.mkldnn]
        settings = [str(backend.matmul.fp32_precision) for backend in backends]
        return max(settings, key=lambda setting: _MATMUL_STEPS.get(setting, 0))


def rounding_step(dtype: torch.dtype) -> float:
    """The relative size of one rounding, in a model of this dtype and under the settings in force."""
    steps = [torch.finfo(used).eps for used in (dtype, *_autocasts().values())]
    if dtype == torch.float32:
        steps.append(_MATMUL_STEPS.get(_matmul_precision(), 0))
    return max(steps)


def describe_precision(network: nn.Module) -> str:
    """The weights' dtypes, and all else that lowers the precision, as in "float32, quantised (gptq, 4-bit)"."""
    dtypes = {weight.dtype for weight in network.parameters() if weight.is_floating_point()}
    parts = [" and ".join(sorted(map(_name, dtypes)))]
    if how := quantisation(network):
        parts.append(f"quantised ({how})")
    if how := unpacked_from(network):
        parts.append(f"unpacked from {how}")
    return ", ".join([*parts, *(f"{name} {value}" for name, value in coarse_arithmetic().items())])


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class InFloat32(TorchFunctionMode):
    """Within a `with` block, a model in half precision computes in float32. Each weight is widened as it is used.

    That holds only for torch's own functions. Another library's kernel would get the address of a passing copy, or
    round as it likes, so the run ends with a `RuntimeError` before such a kernel starts.
    """

    def __torch_function__(
        self,
        func: Callable[..., Any],
        _types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if _leaves_torch(func):
            raise RuntimeError("A kernel from outside torch can't be made to compute in float32.")
        if func in (nn.functional.embedding, Tensor.__getitem__):  # These read only a part of a large weight.
            return _widened(func(*args, **kwargs))
        if getattr(func, "__name__", "") in ("__get__", "size", "dim", "numel", "detach"):
            return func(*args, **kwargs)
        return _widened(func(*tree_map(_widened, args), **tree_map(_widened, kwargs)))


def _leaves_torch(func: Callable[..., Any]) -> bool:
    """Whether a function hands out a tensor's memory, as Triton asks, or is an operator that a library added."""
    home = getattr(func, "__module__", None) or ""
    return func in _RAW_MEMORY or (home.startswith("torch._ops.") and home not in _PLAIN_OPERATORS)


def _widened(value: Any) -> Any:
    if isinstance(value, torch.dtype) and value in HALF:
        return torch.float32
    return value.float() if isinstance(value, Tensor) and value.dtype in HALF else value
