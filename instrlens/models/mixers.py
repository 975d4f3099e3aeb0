"""Run the recurrence or convolution of a hybrid's layer from any state.

What a mixer asks of its cache changes between releases of transformers. So it gets transformers' own cache, and we call
none of that cache's methods. A state is the tensors that the mixer left in its layer of the cache.
"""

import copy
import inspect
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from instrlens.models.points import unwrapped
from instrlens.models.precision import rounding_step
from instrlens.models.stack import Rows, State

CHUNK = 64  # Mixers pad a row to about so many tokens, and take time and memory for them all.
# Whether a class of mixer goes on from a state by several tokens at once. Its kernels depend on the device.
_READS_SEVERAL: dict[tuple[type, torch.device], bool] = {}


def mixer_modules(block: nn.Module) -> list[nn.Module]:
    """The parts of a block that hold a convolution over tokens, as transformers' recurrences also do."""
    children = map(unwrapped, unwrapped(block).children())
    return [child for child in children if any(isinstance(part, nn.Conv1d) for part in child.modules())]


class CachedMixer:
    """A module's forward as a `Mixer`. It may write to the state that it gets, which is empty at a prompt's start."""

    def __init__(self, module: Any, empty_cache: Any) -> None:
        self._kind = type(module)
        self._forward = module.forward
        called = inspect.unwrap(module.forward).__code__.co_names
        self._has_delta_rule = "torch_chunk_gated_delta_rule" in called
        self._layer = module.layer_idx
        self._cache = empty_cache
        # The attributes of the cache's layer, but for the state: before any token, and after some.
        self._unused = tree_flatten(vars(self._cache.layers[self._layer]))
        self._used = self._unused

    def __call__(self, inputs: Rows, state: State) -> tuple[Rows, State]:
        if not state or inputs.shape[1] == 1 or self._reads_several(inputs):
            return self._read(inputs, state)
        outputs = []
        for token in inputs.split(1, dim=1):
            output, state = self._read(token, state)
            outputs.append(output)
        return torch.cat(outputs, dim=1), state

    def _read(self, inputs: Rows, state: State) -> tuple[Rows, State]:
        others, structure = self._used if state else self._unused
        layer = copy.copy(self._cache.layers[self._layer])
        vars(layer).update(tree_unflatten([state.get(*place) for place in enumerate(others)], structure))
        cache = copy.copy(self._cache)
        cache.layers = [layer] * len(cache.layers)
        options = {}
        if self._has_delta_rule and inputs.is_cpu and inputs.shape[1] < CHUNK:
            options["chunk_size"] = inputs.shape[1]  # Or the short rows of a sweep are padded, at much cost.
        outputs = self._forward(inputs, cache, **options)
        values, structure = tree_flatten(vars(layer))
        after = {at: value for at, value in enumerate(values) if isinstance(value, Tensor) and value.ndim}
        self._used = [None if at in after else value for at, value in enumerate(values)], structure
        return outputs, after

    def _reads_several(self, inputs: Rows) -> bool:
        key = self._kind, inputs.device
        if key not in _READS_SEVERAL:
            sample = torch.arange(4 * inputs.shape[2]).sin().view(1, 4, -1).to(inputs)
            try:
                _READS_SEVERAL[key] = self._goes_on(sample)
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, ValueError, AssertionError):  # Its code for a state takes one token only.
                _READS_SEVERAL[key] = False
        return _READS_SEVERAL[key]

    def _goes_on(self, sample: Float[Tensor, "1 4 d_model"]) -> bool:
        """Whether two halves give what the whole does. Rounding could hide a lost part of a state, but no NaN."""
        first, second = sample.chunk(2, dim=1)
        expected = self._read(sample, {})[0][:, 2:].float()
        _, state = self._read(first, {})
        for spoilt in state:
            given = {at: part * (torch.nan if at == spoilt else 1) for at, part in state.items()}
            if self._read(second, given)[0].isfinite().all():
                return False
        found, _ = self._read(second, state)
        tolerance = max(1e-3, 8 * rounding_step(sample.dtype))
        return found.shape == expected.shape and bool(
            (found - expected).norm() <= tolerance * expected.norm()
        )
