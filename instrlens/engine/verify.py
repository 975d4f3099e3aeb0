"""Prove that the fast path gives a model's own logits, before it is trusted with any."""

from contextlib import suppress
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import nn

from instrlens.engine.edits import Edits
from instrlens.engine.fast_runs import FastRuns
from instrlens.engine.runs import Group, PatchBranch, PlainRuns, PromptContinuation, Runs
from instrlens.engine.walk import Variant, Walker
from instrlens.errors import ModelError
from instrlens.models import (
    HALF,
    Adapter,
    InFloat32,
    Stack,
    UnsupportedError,
    has_user_hooks,
    quantisation,
    rounding_step,
    weights_state,
)
from instrlens.results import stateful


class CacheSize(NamedTuple):
    """The bytes that a cache takes for each token, and for each row's states."""

    token: int
    row: int


# For each model, the state of its weights when it was last checked, and the size of its cache.
_VERIFIED: WeakKeyDictionary[nn.Module, tuple[object, CacheSize]] = WeakKeyDictionary()


def is_out_of_memory(error: BaseException) -> bool:
    """CUDA has a class for it; the CPU and MPS have only a message."""
    said = any(words in str(error).lower() for words in ("out of memory", "can't allocate memory"))
    return said or isinstance(error, MemoryError | torch.OutOfMemoryError)


def out_of_memory() -> ModelError:
    """The error for when no batch is small enough."""
    return ModelError(
        "Out of memory with a batch of one. Use a shorter prompt, a lower memory_mb, a smaller dtype or model, "
        "or a device_map over more GPUs."
    )


def verified_stack(model: Adapter) -> tuple[Stack, CacheSize]:
    """The model's stack and the size of its cache, or else an `UnsupportedError` that says why not."""
    if has_user_hooks(model):
        raise UnsupportedError("it has hooks attached, which must see whole forward passes")
    if any(weight.is_meta for weight in model.model.parameters()):
        raise UnsupportedError("some of its weights are offloaded")
    state = weights_state(model)
    try:
        stack = model.stack()
        if model.model not in _VERIFIED or _VERIFIED[model.model][0] != state:
            with torch.autocast(model.device.type, enabled=False):  # It would only blur the check.
                _VERIFIED[model.model] = state, _check(model, stack)
    except (UnsupportedError, ModelError):
        raise
    except Exception as error:
        # An unknown architecture can fail in any way, and the plain path needs none of this.
        if is_out_of_memory(error):
            raise out_of_memory() from error
        raise UnsupportedError(f"its blocks can't be run apart ({type(error).__name__}: {error})") from error
    return stack, _VERIFIED[model.model][1]


def _check(model: Adapter, stack: Stack) -> CacheSize:
    """Compare the paths as they will run. Half precision could hide a fault, so such a model runs in float32 too."""
    size = _compare(model, stack, model.dtype)
    if model.dtype in HALF and not quantisation(model.network):
        # Other libraries' kernels stop this run, or refuse float32. A full GPU has no room for a widened weight.
        with suppress(RuntimeError, ValueError, TypeError, AssertionError), InFloat32():
            _compare(model, stack, torch.float32)
    return size


def _compare(model: Adapter, stack: Stack, dtype: torch.dtype) -> CacheSize:
    """Run a small sweep on both paths: two packed rows, a fork, and a patch that joins near the top.

    A hybrid's states must go on by several tokens and by one, which their code does in different ways.
    """
    tokens = model.probe_tokens(3, 6)
    tokens[1, :2] = tokens[0, :2]
    tokens[1, 3:] = tokens[0, 3:]
    pair = Group(tokens[:2].unbind())
    patch = PatchBranch(0, torch.arange(tokens.shape[1]) == 2)
    steps = [PromptContinuation(0, 0, tokens[2, :1].tolist())] if stateful(model.kinds) else []

    def logits(runs: Runs) -> torch.Tensor:
        [(_, patched)] = runs.branch([patch], [Variant(max(model.n_layers - 2, 0), Edits())])
        return torch.cat([runs.logits[0][:, 0], patched[:, 0], *runs.logits_after(steps)]).float().cpu()

    fast = FastRuns(Walker(model, stack, 2**28), [pair, Group([tokens[2, :3]])], Edits(), None, None)
    found = logits(fast)
    expected = logits(PlainRuns(model, [pair], Edits(), [(0, 0)], None))
    tolerance = max(1e-4, 8 * rounding_step(dtype))
    if found.shape != expected.shape or (found - expected).norm() > tolerance * expected.norm():
        raise UnsupportedError("its blocks, run apart, don't reproduce its logits")
    return CacheSize(fast.session.cache.token_bytes, fast.session.cache.state_bytes)
