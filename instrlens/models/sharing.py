"""Let threads share a model: our calls take turns, and a hook acts only on the work that it belongs to."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from instrlens.models.blocks import Block, open_blocks

_LOCK = threading.Lock()  # Guards the three records below.
_TURNS: WeakKeyDictionary[nn.Module, AbstractContextManager[Any]] = WeakKeyDictionary()
_UNCOMPILED: list[None] = []  # An entry for each call or block of ours that is under way.
_EAGER = ExitStack()
_SERIALS = count()
_PAUSED_BELOW = ContextVar("paused_below", default=0)
_IN_CALL = ContextVar("in_call", default=False)


@contextmanager
def uncompiled() -> Iterator[None]:
    """Within a `with` block, compiled code runs as written, or it would skip hooks."""
    with _LOCK:
        if not _UNCOMPILED:
            _EAGER.enter_context(torch.compiler.set_stance("force_eager"))
        _UNCOMPILED.append(None)
    try:
        yield
    finally:
        with _LOCK:
            _UNCOMPILED.pop()
            if not _UNCOMPILED:
                _EAGER.close()


@contextmanager
def taking_turns(model: nn.Module) -> Iterator[None]:
    """Wait for other threads' calls on this model to end. They change its mode and its tokenizer's settings."""
    with _LOCK:
        turn = _TURNS.setdefault(model, threading.RLock())
    with turn, uncompiled():
        before = _IN_CALL.set(True)
        try:
            yield
        finally:
            _IN_CALL.reset(before)


@contextmanager
def earlier_hooks_paused() -> Iterator[None]:
    """Within a `with` block, no `ScopedHook` from before it acts in this thread."""
    before = _PAUSED_BELOW.set(next(_SERIALS))
    try:
        yield
    finally:
        _PAUSED_BELOW.reset(before)


class ScopedHook:
    """A torch hook for the passes of a user's `block` or, with none, for those of the thread that made it.

    A block doesn't act on another thread's call of ours, which has `steer=` for that.
    """

    def __init__(self, hook: Callable[..., Any], block: Block | None = None) -> None:
        self.hook = hook
        self.block = block
        self.thread = threading.current_thread() if block is None else block.thread
        self.serial = next(_SERIALS)

    @property
    def active(self) -> bool:
        """Whether it acts on the calling code."""
        serves = self.thread is threading.current_thread()
        if self.block is not None:
            serves = self.block in open_blocks() and (serves or not _IN_CALL.get())
        return serves and self.serial >= _PAUSED_BELOW.get()

    def __call__(self, *args: Any) -> Any:
        return self.hook(*args) if self.active else None


class PausedHook(ScopedHook):
    """Stands in for a hook of the user's, which goes on acting in every thread but this one."""

    @property
    def active(self) -> bool:
        return self.thread is not threading.current_thread()
