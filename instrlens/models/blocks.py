"""Which passes a user's `with` block acts on.

As with any hook of PyTorch's, a block acts on its model while it is open. A thread or task that is inside blocks gets
those alone. Any other gets the open block. A pass keeps the blocks that it began with, so that none is half steered.
"""

import asyncio
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from threading import RLock, Thread, current_thread
from typing import Any

from torch import nn

from instrlens.errors import InputError
from instrlens.models.adapter import Adapter
from instrlens.models.interception import stop_watching
from instrlens.models.sharing import ScopedHook, is_our_call, uncompiled


@dataclass(eq=False)
class Entry:
    """One `with` statement that is under way, and who began it."""

    block: "Block"
    thread: Thread
    task: object = None


_LOCK = RLock()  # Guards the two records below, and each block's hooks.
_OPEN: list[Entry] = []
_PASSES: dict[tuple["Block", Thread], ExitStack] = {}  # Those that are under way, each with its own hooks.
_INSIDE: ContextVar[tuple[Entry, ...]] = ContextVar("inside", default=())


def open_entries(network: nn.Module) -> list[Entry]:
    """Those on a model, in any thread."""
    return [entry for entry in _OPEN.copy() if entry.block.network is network]


def passing() -> list["Block"]:
    """The blocks of the pass that is under way in this thread."""
    return [block for block, thread in _PASSES.copy() if thread is current_thread()]


def acting(network: nn.Module) -> set["Block"]:
    """The open blocks that a pass would get, if the calling code began one now."""
    entries = open_entries(network)
    if is_our_call():  # It has `steer=`, and must not change when another thread opens or ends a block.
        entries = [entry for entry in entries if entry.thread is current_thread()]
    if inside := [entry for entry in _INSIDE.get() if entry in entries]:
        return _opened_with(inside[-1], inside)
    choices = [_opened_with(entry, entries) for entry in entries]
    if any(choice != choices[0] for choice in choices):
        raise InputError(
            "Different `with` blocks are open on this model, and this thread or task is inside none of them. Open "
            "one here, or give each use a model of its own with il.steered."
        )
    return choices[0] if choices else set()


def _opened_with(one: Entry, entries: Sequence[Entry]) -> set["Block"]:
    return {entry.block for entry in entries if entry.thread is one.thread and entry.task is one.task}


class Block(AbstractContextManager[None]):
    """Hooks on a model, as a value that can be entered any number of times, and acts once.

    Attributes:
        runs_all_layers: The model is a plain one of transformers, whose passes can't start or stop at another layer.
    """

    runs_all_layers = False

    def __init__(self, model: Adapter) -> None:
        self.model = model
        self.network: Any = model.network
        self.openings = 0
        self._hooks: ExitStack | None = None

    @abstractmethod
    def _hooked(self) -> AbstractContextManager[object]:
        """Its own hooks, which act if `is_passing`."""

    def is_open(self) -> bool:
        """Whether any thread or task is inside it."""
        return any(entry.block is self for entry in _OPEN.copy())

    def is_entered_here(self) -> bool:
        """Whether the calling code is inside it."""
        return any(entry.block is self for entry in _INSIDE.get())

    def is_wanted(self) -> bool:
        """Whether it would act on a pass that the calling code began now."""
        return self in acting(self.network)

    def is_passing(self) -> bool:
        """Whether it acts on the pass that is under way in this thread."""
        return (self, current_thread()) in _PASSES

    def __enter__(self) -> None:
        entry = Entry(self, current_thread())
        with suppress(RuntimeError):  # No event loop is running.
            entry.task = asyncio.current_task()
        with _LOCK:
            self._hooks = self._hooks or self.put_on_hooks(uncompiled())
            self.openings += not self.is_open()
            _OPEN.append(entry)
        _INSIDE.set((*_INSIDE.get(), entry))

    def __exit__(self, *_: object) -> None:
        with _LOCK:
            # A generator may end its block in another thread or task than the one that opened it.
            _OPEN.remove([one for one in (*_OPEN, *_INSIDE.get()) if one.block is self and one in _OPEN][-1])
            _INSIDE.set(tuple(entry for entry in _INSIDE.get() if entry in _OPEN))
            self.abandon_pass()

    def abandon_pass(self) -> None:
        """End this thread's pass, if Ctrl-C has skipped the hooks that would."""
        if self.is_passing():
            stop_watching()
        self._end_pass()

    def put_on_hooks(self, meanwhile: AbstractContextManager[None]) -> ExitStack:
        """Hook the model, and hold `meanwhile`, until the stack that it gives is closed."""
        with ExitStack() as hooks:
            hooks.enter_context(meanwhile)
            hooks.enter_context(self._hooked())
            self._follow_passes(hooks)
            return hooks.pop_all()

    def keep_for_pass(self, hook: AbstractContextManager[object]) -> None:
        """Keep a hook on until the pass that is under way in this thread ends."""
        _PASSES[self, current_thread()].enter_context(hook)

    def _follow_passes(self, hooks: ExitStack) -> None:
        """Add the hooks that tell where each pass begins and ends."""
        layers = dict(enumerate(self.model.blocks))
        first_layers = last_layers = layers
        if self.runs_all_layers:  # The layers between need no hooks. An error is seen where the decoder ends.
            last = len(layers) - 1
            first_layers = {0: layers[0]}
            last_layers = {last: layers[last]}
            end = ScopedHook(partial(self._after_layer, last), self.is_passing)
            hooks.enter_context(self.network.get_decoder().register_forward_hook(end, always_call=True))
        for layer, module in first_layers.items():
            begin = ScopedHook(self._begin_pass, partial(self._may_begin, layer))
            hooks.enter_context(module.register_forward_pre_hook(begin, prepend=True))
        for layer, module in last_layers.items():
            end = ScopedHook(partial(self._after_layer, layer), self.is_passing)
            hooks.enter_context(module.register_forward_hook(end, always_call=True))

    def _may_begin(self, layer: int) -> bool:
        if layer == 0:
            return self.is_passing() or self.is_wanted()
        # TransformerLens can start at a later layer. Outside the block, such a pass is one from before it.
        return not self.is_passing() and self.is_entered_here() and self.is_wanted()

    def _begin_pass(self, *_: object) -> None:
        with _LOCK:
            self.abandon_pass()
            if self.is_wanted():
                _PASSES[self, current_thread()] = ExitStack()

    def _after_layer(self, layer: int, _module: nn.Module, _args: object, output: object) -> None:
        if output is None or layer == self.model.n_layers - 1:  # None follows an error.
            self._end_pass()

    def _end_pass(self) -> None:
        """The hooks come off once no one is inside the block, and its last pass has ended."""
        with _LOCK:
            if own_hooks := _PASSES.pop((self, current_thread()), None):
                own_hooks.close()
            if self._hooks and not self.is_open() and all(block is not self for block, _ in _PASSES):
                self._hooks.close()
                self._hooks = None
