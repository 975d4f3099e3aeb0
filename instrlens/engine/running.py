"""Choose the fast path or the plain one for a run, and fit its batches to memory."""

import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Annotated, TypeVar

import torch
from typing_extensions import TypedDict

from instrlens.engine.cache import Cache
from instrlens.engine.edits import Edits
from instrlens.engine.lens import Model, adapter_of
from instrlens.engine.prefixes import Prefix
from instrlens.engine.session import CachedSession, PlainSession
from instrlens.engine.splicing import PlainSplicedSession, Splice, SplicedSession
from instrlens.engine.verify import CacheSize, is_out_of_memory, out_of_memory, verified_stack
from instrlens.engine.walk import Walker
from instrlens.errors import InputError, check_finite, warn
from instrlens.models import Adapter, UnsupportedError, acting, evaluating, open_entries

T = TypeVar("T")
CPU_BUDGET_MB = 512
MOST_ROWS = 256
NO_CACHE = CacheSize(token=0, row=0)
_MEMORY_MB: ContextVar[float | None] = ContextVar("memory_mb", default=None)

RunBatch = Callable[[Sequence[int], Prefix | None], Iterable[T]]
"""From some items' indices, and the start that batches share, to a result for each."""


class EngineOptions(TypedDict, total=False):
    """How a run is computed. None of these changes a result beyond rounding.

    Attributes:
        fast: False runs the plain hook loop. So does a model on which the fast path can't be exact, with a warning.
        memory_mb: Working MiB to aim for, above the weights. By default 512, or a third of what a GPU has free.
        progress: False hides the progress bar, which appears once a run has taken two seconds.

    Examples:
        >>> il.generate(model, prompts, memory_mb=256, progress=False)
    """

    fast: Annotated[bool, True]
    memory_mb: float | None
    progress: Annotated[bool, True]


@dataclass(frozen=True)
class Engine:
    """How one run is computed. Without a `walker` it takes the plain path, and `fallback` says why."""

    model: Adapter
    budget: float
    walker: Walker | None = None
    cache_size: CacheSize = NO_CACHE
    fallback: str | None = None

    @property
    def path(self) -> str:
        """Either "fast" or "plain"."""
        return "plain" if self.walker is None else "fast"

    def session(
        self, edits: Edits, rows: int, capacity: int, splices: Sequence[Splice] = ()
    ) -> CachedSession | PlainSession:
        """A batch of `rows` that may grow to `capacity` tokens each. `splices` has one for each row, or none."""
        if self.walker is None and splices:
            return PlainSplicedSession(self.model, edits, splices)
        if self.walker is None:
            return PlainSession(self.model, edits)
        if splices:
            return SplicedSession(self.walker, edits, Cache(rows, capacity), splices)
        return CachedSession(self.walker, edits, Cache(rows, capacity))

    def cost(self, *, cached: int = 0, recorded: int = 0, logits: int = 0) -> int:
        """Bytes for one row of so many cached tokens, recorded residuals and rows of logits."""
        resid_bytes = self.model.n_layers * self.model.d_model * self.model.dtype.itemsize
        cache_bytes = cached * self.cache_size.token + (self.cache_size.row if cached else 0)
        return cache_bytes + recorded * resid_bytes + logits * self.model.n_vocab * 4

    def batches(
        self,
        costs: Sequence[int],
        run: RunBatch[T],
        limit: Callable[[], int] = lambda: MOST_ROWS,
        prefix: Prefix | None = None,
    ) -> Iterator[T]:
        """Yield the result of each item, in order. Out of memory, batches halve down to one item.

        A caller's own `prefix` lets them go on from the prompts of its earlier calls.
        """
        done = 0
        most = len(costs) if self.walker else 1
        own = Prefix()
        while done < len(costs):
            size = 1
            room = min(most, limit(), len(costs) - done)
            while size < room and (size + 1) * max(costs[done : done + size + 1]) <= self.budget:
                size += 1
            try:
                for result in run(range(done, done + size), prefix or (own if size < len(costs) else None)):
                    yield result
                    done += 1
                continue
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if size == 1:
                    raise out_of_memory() from error
            most = size // 2
            gc.collect()  # Only now has the error let go of the batch's tensors.


def check_memory(memory_mb: float | None) -> None:
    """Refuse a budget that is neither None nor above 0."""
    if memory_mb is not None:
        check_finite("memory_mb", memory_mb)
        if memory_mb <= 0:
            raise InputError(f"memory_mb must be above 0, not {memory_mb}.")


@contextmanager
def memory_limit(memory_mb: float | None) -> Iterator[None]:
    """Within a `with` block, the budget of every run that names none, such as a judge's."""
    check_memory(memory_mb)
    before = _MEMORY_MB.set(memory_mb or _MEMORY_MB.get())
    try:
        yield
    finally:
        _MEMORY_MB.reset(before)


@contextmanager
def running(model: Model, *, fast: bool = True, memory_mb: float | None = None) -> Iterator[Engine]:
    """The engine for one run, with the model in eval mode and gradients off until the run ends."""
    adapter = adapter_of(model)
    check_memory(memory_mb)
    memory_mb = memory_mb or _MEMORY_MB.get()
    budget = _default_budget(adapter) if memory_mb is None else memory_mb * 2**20
    with evaluating(adapter):
        if open_entries(adapter.network) and not acting(adapter.network):
            warn("Another thread's `with` block doesn't act on this call. To steer it, pass steer=.")
        engine = Engine(adapter, budget)
        try:
            if fast:
                stack, cache_size = verified_stack(adapter)
                engine = Engine(adapter, budget, Walker(adapter, stack, budget), cache_size)
        except UnsupportedError as error:
            engine = Engine(adapter, budget, fallback=str(error))
            warn(f"Taking the slower, plain path on {adapter.name}: {error}.")
        yield engine


def _default_budget(model: Adapter) -> float:
    """A third of what is free on the fullest GPU that holds weights."""
    devices = {weight.device for weight in model.model.parameters()}
    # What torch has reserved and isn't using is free to us too.
    free = [
        torch.cuda.mem_get_info(device)[0]
        + torch.cuda.memory_reserved(device)
        - torch.cuda.memory_allocated(device)
        for device in devices
        if device.type == "cuda"
    ]
    return max(min(free) / 3, 2**20) if free else CPU_BUDGET_MB * 2**20
