"""GPUs, simulated on the CPU. Tensors keep their real values, and their storages are tagged with a device.

What CUDA refuses is refused: mixed devices, `.numpy()` and a CPU generator. Copies and reads are counted.
"""

from collections import Counter

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

CPU = torch.device("cpu")
READS = {
    "item",
    "tolist",
    "__int__",
    "__float__",
    "__bool__",
    "__index__",
    "__contains__",
    "nonzero",
    "equal",
}
INDEXING = {"__getitem__", "__setitem__"}


def where(tensor):
    return getattr(tensor.untyped_storage(), "simulated", CPU)


def tensors_in(value):
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for part in value for tensor in tensors_in(part)]
    return []


def as_device(value):
    device = torch.device("cuda", value) if isinstance(value, int) else torch.device(value)
    return torch.device("cuda", device.index or 0) if device.type == "cuda" else device


class SimulatedDevices(TorchFunctionMode):
    """`transfers` counts copies between the host and a GPU, and reads of a GPU's values, by function."""

    def __init__(self):
        super().__init__()
        self.transfers = Counter()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name == "__get__":
            known = {"device": lambda d: d, "is_cpu": lambda d: d == CPU, "is_cuda": lambda d: d != CPU}
            attribute = getattr(func.__self__, "__name__", "")
            return known[attribute](where(args[0])) if attribute in known else func(*args)
        if func is torch.device:
            return as_device(*args) if len(args) == 1 and isinstance(args[0], int) else func(*args, **kwargs)
        if name in ("to", "cpu", "cuda"):
            return self._move(name, args, kwargs)
        tensors = tensors_in([*args, *kwargs.values()])
        home = next((where(tensor) for tensor in tensors if where(tensor) != CPU), CPU)
        if name in ("__set__", "_has_compatible_shallow_copy_type"):
            return func(*args, **kwargs)
        if home != CPU:
            self._check(name, args, kwargs, tensors, home)
        if kwargs.get("device") is not None:
            home, kwargs["device"] = as_device(kwargs["device"]), CPU
            self.transfers[name] += home != CPU and name in ("tensor", "as_tensor")
        result = func(*args, **kwargs)
        for leaf in tensors_in(result):
            if home != CPU and not any(leaf is given for given in tensors):
                leaf.untyped_storage().simulated = home
        return result

    def _check(self, name, args, kwargs, tensors, home):
        if name in ("numpy", "__array__") or kwargs.get("generator") is not None:
            raise TypeError(f"{name} can't take a tensor on {home}")
        indices = tensors_in(args[1]) if name in INDEXING else []
        masks = [index for index in indices if index.dtype == torch.bool]
        self.transfers[name] += name in READS or bool(masks)
        for tensor in tensors:
            if where(tensor) == CPU and (name == "copy_" or any(tensor is index for index in indices)):
                self.transfers[name] += 1
            elif where(tensor) != home and (tensor.ndim or where(tensor) != CPU):
                raise RuntimeError(f"{name} got tensors on {home} and {where(tensor)}")

    def _move(self, name, args, kwargs):
        tensor = args[0]
        target, dtype = {"cpu": CPU, "cuda": as_device("cuda")}.get(name, where(tensor)), tensor.dtype
        for given in (*args[1:], kwargs.get("device"), kwargs.get("dtype")):
            if isinstance(given, Tensor):
                target, dtype = where(given), given.dtype
            elif isinstance(given, torch.dtype):
                dtype = given
            elif given is not None and not isinstance(given, bool):
                target = as_device(given)
        moved = tensor.to(dtype, copy=target != where(tensor) or kwargs.get("copy", False))
        self.transfers[name] += (target == CPU) != (where(tensor) == CPU)
        moved.untyped_storage().simulated = target
        return moved
