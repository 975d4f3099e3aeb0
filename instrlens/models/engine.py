"""Choose the fast path or the plain one for a run, and fit its batches to memory."""

import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch

from instrlens.errors import InputError, ModelError, check_finite
from instrlens.models.bridge_stack import BridgeStack
from instrlens.models.edits import Edits
from instrlens.models.hooked_stack import HookedStack
from instrlens.models.hooks import evaluating, has_user_hooks
from instrlens.models.lens import Lens, Model, as_lens
from instrlens.models.probe import probe_tokens
from instrlens.models.session import CachedSession, PlainSession
from instrlens.models.stack import Stack, UnsupportedError

T = TypeVar("T")
U = TypeVar("U")
CPU_BUDGET_MB = 512

# The state of each model's weights when the fast path was last checked against it.
_VERIFIED: WeakKeyDictionary[Any, list[Any]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Engine:
    """How one run is computed. Without a `stack` it takes the plain path, and `fallback` says why."""

    lens: Lens
    stack: Stack | None
    fallback: str | None
    budget: float

    @property
    def path(self) -> str:
        """Either "fast" or "plain"."""
        return "plain" if self.stack is None else "fast"

    def session(self, edits: Edits, rows: int, capacity: int) -> CachedSession | PlainSession:
        """A batch of `rows` that may grow to `capacity` tokens each."""
        if self.stack is None:
            return PlainSession(self.lens, edits)
        return CachedSession(self.stack, edits, rows, capacity)

    def cost(self, *, cached: int = 0, recorded: int = 0, logits: int = 0) -> int:
        """Bytes for so many cached tokens, recorded residuals and rows of logits."""
        lens, config = self.lens, self.lens.model.cfg
        width = 2 * (getattr(config, "n_key_value_heads", None) or lens.n_heads) * config.d_head
        per_layer = (cached * width + recorded * lens.d_model) * lens.dtype.itemsize
        return lens.n_layers * per_layer + logits * config.d_vocab * 4

    def batches(
        self,
        items: Sequence[T],
        cost: Callable[[T], int],
        run: Callable[[Sequence[T]], Sequence[U]],
        limit: Callable[[], int] = lambda: 256,
    ) -> Iterator[U]:
        """Yield `run`'s result for each item, in order. Out of memory, batches halve down to one item."""
        done, most = 0, len(items) if self.stack else 1
        while done < len(items):
            size, largest = 1, cost(items[done])
            while size < min(most, limit(), len(items) - done):
                largest = max(largest, cost(items[done + size]))
                if (size + 1) * largest > self.budget:
                    break
                size += 1
            try:
                results = run(items[done : done + size])
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if size == 1:
                    raise ModelError(
                        "Out of memory with a batch of one. Use a shorter prompt, a smaller dtype or model, "
                        "or il.load(..., device_map='auto')."
                    ) from error
                most, results = size // 2, None
            if results is None:
                gc.collect()
                continue
            yield from results
            done += size


def is_out_of_memory(error: BaseException) -> bool:
    """CUDA has a class for it; the CPU and MPS have only a message."""
    said = any(words in str(error).lower() for words in ("out of memory", "can't allocate memory"))
    return said or isinstance(error, MemoryError | torch.OutOfMemoryError)


def check_memory(memory_mb: float | None) -> None:
    """Refuse a budget that is neither None nor above 0."""
    if memory_mb is not None:
        check_finite("memory_mb", memory_mb)
        if memory_mb <= 0:
            raise InputError(f"memory_mb must be above 0, not {memory_mb}.")


@contextmanager
def running(model: Model, *, fast: bool = True, memory_mb: float | None = None) -> Iterator[Engine]:
    """The engine for one run, with the model in eval mode and gradients off until the run ends."""
    lens = as_lens(model)
    if memory_mb is None:
        free = torch.cuda.mem_get_info(lens.device)[0] / 2**20 if lens.device.type == "cuda" else None
        memory_mb = CPU_BUDGET_MB if free is None else max(free / 3, 1)
    check_memory(memory_mb)
    with evaluating(lens.model):
        stack, fallback = None, None
        try:
            stack = _verified_stack(lens) if fast else None
        except UnsupportedError as error:
            fallback = str(error)
            warnings.warn(f"Taking the slower, plain path on {lens.name}: {fallback}.", stacklevel=4)
        yield Engine(lens, stack, fallback, memory_mb * 2**20)


def _verified_stack(lens: Lens) -> Stack:
    """The model's stack, once it has given the model's own logits on two packed rows read in two steps."""
    model = lens.model
    if has_user_hooks(model):
        raise UnsupportedError("it has hooks attached, which must see whole forward passes")
    weights = list(model.parameters())
    if any(weight.is_meta for weight in weights):
        raise UnsupportedError("some of its weights are offloaded")
    state: list[Any] = [(weight.data_ptr(), weight.is_inference() or weight._version) for weight in weights]
    try:
        stack = BridgeStack(model) if hasattr(model, "original_model") else HookedStack(model)
        if _VERIFIED.get(model) == state:
            return stack
        tokens = probe_tokens(model, 2, 6)
        session = CachedSession(stack, Edits(), 2, tokens.shape[1])
        session.start([tokens[0, :1], tokens[1, :-2]], [0, 0])
        found = session.feed([tokens[0, 1:2], tokens[1, -2:]], [0, 2]).float()
    except UnsupportedError:
        raise
    except (
        Exception
    ) as error:  # An unknown architecture can fail in any way; the plain path needs none of this.
        raise UnsupportedError(f"its blocks can't be run apart ({type(error).__name__}: {error})") from error
    expected = lens._forward(tokens[1], Edits(), 0)[-2:].float()
    tolerance = max(1e-4, 8 * torch.finfo(lens.dtype).eps)
    if found.shape != expected.shape or (found - expected).norm() > tolerance * expected.norm():
        raise UnsupportedError("its blocks, run apart, don't reproduce its logits")
    _VERIFIED[model] = state
    return stack
