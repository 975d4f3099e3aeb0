"""What a user may have done to a model: set it training, changed its weights, or attached hooks."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from threading import current_thread

import torch
from torch import nn

from instrlens.models.adapter import Adapter
from instrlens.models.blocks import open_blocks
from instrlens.models.sharing import PausedHook, ScopedHook, earlier_hooks_paused, taking_turns
from instrlens.models.unmerged import adapter_state


@contextmanager
def evaluating(model: Adapter) -> Iterator[None]:
    """No dropout, no gradients and no other thread's call, then each module's mode as it was."""
    with taking_turns(model.model), torch.no_grad():
        training = [module for module in model.modules if module.training]
        try:
            for module in training:
                module.training = False
            yield
        finally:
            for module in training:
                module.training = True


def weights_state(model: Adapter) -> object:
    """A value that changes when a weight is replaced or written to, or an adapter is changed or switched."""
    weights = model.model.parameters()
    versions = [(weight.data_ptr(), weight.is_inference() or weight._version) for weight in weights]
    return versions, adapter_state(model.modules)


def has_user_hooks(model: Adapter) -> bool:
    """Whether anything of the user's would watch or change a plain forward pass."""
    everywhere = nn.modules.module
    if everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks:
        return True
    for module in model.modules:
        attached = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
        state = vars(module)
        # accelerate wraps a module's `forward`, and calls the methods of its `_hf_hook` around it.
        forwards = [state[name] for name in ("forward", "_old_forward") if name in state]
        attached += [
            found for found in forwards if getattr(found, "__func__", None) is not type(module).forward
        ]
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


def has_only_foreign_block(model: Adapter) -> bool:
    """Whether this thread was started inside another's `with` block on the model, and has none of its own."""
    hooks = list(model.blocks[0]._forward_pre_hooks.values())
    blocks = [hook.block for hook in hooks if isinstance(hook, ScopedHook)]
    return any(block in blocks and block.thread is not current_thread() for block in open_blocks())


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
    try:
        for table, key, hook in paused:
            if key in table:  # Another thread may remove a hook at any time.
                table[key] = PausedHook(hook)
        with earlier_hooks_paused():
            yield
    finally:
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
