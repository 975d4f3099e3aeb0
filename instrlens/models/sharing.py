"""Share a model with other threads, and with the user's own hooks.

Our calls take turns, and a hook of ours acts only on the work that it belongs to.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache, partial
from importlib.util import find_spec
from itertools import count
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import torch
from torch import nn

from instrlens.errors import InputError
from instrlens.models.adapter import Adapter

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
def evaluating(model: Adapter) -> Iterator[None]:
    """No dropout, no gradients and no other thread's call, then each module's mode as it was.

    Calls take turns because they change the model's mode and its tokenizer's settings.
    """
    with _LOCK:
        turn = _TURNS.setdefault(model.model, threading.RLock())
    with turn, uncompiled(), torch.no_grad():
        training = [module for module in model.modules if module.training]
        before = _IN_CALL.set(True)
        try:
            for module in training:
                module.training = False
            yield
        finally:
            for module in training:
                module.training = True
            _IN_CALL.reset(before)


def is_our_call() -> bool:
    """Whether the calling code is inside `evaluating`."""
    return _IN_CALL.get()


class ScopedHook:
    """A torch hook that acts where `applies` says so or, without that, in the thread that made it."""

    def __init__(self, hook: Callable[..., Any], applies: Callable[[], bool] | None = None) -> None:
        self.hook = hook
        self.applies = applies
        self.thread = threading.current_thread()
        self.serial = next(_SERIALS)

    @property
    def active(self) -> bool:
        """Whether it acts on the calling code."""
        if self.serial < _PAUSED_BELOW.get():
            return False
        return self.thread is threading.current_thread() if self.applies is None else self.applies()

    def __call__(self, *args: Any) -> Any:
        return self.hook(*args) if self.active else None

    def __reduce__(self) -> NoReturn:
        raise InputError(
            "A steered model can't be copied or pickled. Copy the original, and steer that copy."
        )


class StandIn(partial[Any]):
    """Takes the place of one model's method. Its arguments are that model and that method."""


class PausedHook(ScopedHook):
    """Stands in for a hook of the user's, which goes on acting in every thread but this one."""

    @property
    def active(self) -> bool:
        return self.thread is not threading.current_thread()


def has_user_hooks(model: Adapter) -> bool:
    """Whether anything of the user's would watch or change a plain forward pass."""
    everywhere = nn.modules.module
    if everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks:
        return True
    for module in model.modules:
        attached = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
        state = vars(module)
        # accelerate wraps a module's `forward`, and calls the methods of its `_hf_hook` around it.
        for name in state.keys() & {"forward", "_old_forward"}:
            forward = state[name].args[1] if isinstance(state[name], StandIn) else state[name]
            if getattr(forward, "__func__", None) is not type(module).forward:
                attached.append(forward)
        if "_hf_hook" in state:
            attached += [state["_hf_hook"].pre_forward, state["_hf_hook"].post_forward]
        if any(map(_is_users, attached)):
            return True
    return False


def hooks_state(model: Adapter) -> object:
    """A value that changes when the user attaches or removes a hook."""
    return has_user_hooks(model) and [
        key for module in model.modules for key in (*module._forward_hooks, *module._forward_pre_hooks)
    ]


@contextmanager
def user_hooks_paused(model: Adapter) -> Iterator[None]:
    """Keep our own checks of the model from reaching the user's hooks. Other threads' passes still reach them."""
    tables = [table for m in model.modules for table in (m._forward_hooks, m._forward_pre_hooks) if table]
    paused = [
        (table, key, hook)
        for table in tables
        for key, hook in list(table.items())
        if not isinstance(hook, ScopedHook) and _is_users(hook)
    ]
    before = _PAUSED_BELOW.set(next(_SERIALS))  # No `ScopedHook` from before now acts in this thread.
    try:
        for table, key, hook in paused:
            if key in table:  # Another thread may remove a hook at any time.
                table[key] = PausedHook(hook)
        yield
    finally:
        _PAUSED_BELOW.reset(before)
        for table, key, hook in paused:
            if key in table:
                table[key] = hook


def _is_users(function: Callable[..., object]) -> bool:
    """The libraries hook their own models and mark nothing, so theirs are known by where their code lies."""
    if isinstance(function, ScopedHook):
        return function.active
    code = getattr(getattr(function, "func", function), "__code__", None)
    return code is None or not code.co_filename.startswith(_library_folders())


@cache
def _library_folders() -> tuple[str, ...]:
    """Of TransformerLens only the bridge's, since the rest wraps the user's hooks."""
    libraries = [("transformers", ""), ("accelerate", ""), ("transformer_lens", "model_bridge")]
    specs = [(find_spec(name), inner) for name, inner in libraries]
    return tuple(
        os.path.join(os.path.dirname(spec.origin), inner, "") for spec, inner in specs if spec and spec.origin
    )
