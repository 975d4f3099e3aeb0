"""A second model on the same weights. Its modules, hooks and settings are its own."""

import copy
import inspect
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any, cast

from torch import nn

from instrlens.errors import ModelError
from instrlens.models.calls import FOR_LIFE
from instrlens.models.sharing import PausedHook, ScopedHook, StandIn

# What a model has compiled or cached for its own calls.
_NOT_SHARED = (
    FOR_LIFE,
    "_compiled_call_impl",
    "_compiled_call",
    "_cache",
    "_cached_continuous_batching_manager",
)
_SHARED = "merged_adapters"  # peft's record of what it has merged into the weights, which both models have.
_RUNS_MODEL = ("forward", "_old_forward", "generate")
_SETTINGS = ("config", "generation_config")


def copy_modules(model: nn.Module, inner: Callable[[nn.Module], nn.Module]) -> dict[nn.Module, nn.Module]:
    """Each module's copy, which has the same parameters and buffers, and no list or setting in common with it.

    `inner` gives the module that a wrapper stands for.
    """
    copies: dict[nn.Module, nn.Module] = {}
    settings: dict[int, Any] = {}  # Modules that share a config go on sharing its copy.

    def copied(wrapper: nn.Module) -> nn.Module:
        module = inner(wrapper)
        if module not in copies:
            made = copies[module] = object.__new__(type(module))
            for name, value in vars(module).copy().items():
                if name in _SETTINGS:
                    vars(made)[name] = copy.deepcopy(value, settings)
                elif name == _SHARED:
                    vars(made)[name] = value
                elif name not in _NOT_SHARED:
                    vars(made)[name] = copy.copy(value) if isinstance(value, dict | list | set) else value
            children = module._modules.items()
            made._modules.update({name: copied(child) for name, child in children if child is not None})
        copies[wrapper] = copies[module]
        return copies[module]

    copied(model)
    return copies


def sharing_copy(model: nn.Module) -> nn.Module:
    """A copy that computes what the model does, with accelerate's hooks and the user's. It is not compiled."""
    copies = copy_modules(model, lambda module: module._modules.get("_orig_mod") or module)
    for made in set(copies.values()):
        state = vars(made)
        for name, value in state.items():
            if callable(value):
                state[name] = _rebound(name, value, copies)
        for hooks in (made._forward_hooks, made._forward_pre_hooks):
            for key, hook in list(hooks.items()):
                if isinstance(hook, PausedHook):
                    hooks[key] = hook.hook
                elif isinstance(hook, ScopedHook):
                    del hooks[key]
    return copies[model]


def _rebound(name: str, function: Any, copies: dict[nn.Module, nn.Module]) -> Any:
    """A module's own function, which would run the original, made to run the copy. Others are left as they are."""

    def is_copied(value: Any) -> bool:
        return isinstance(value, nn.Module) and value in copies

    if is_copied(function):
        return copies[function]
    if isinstance(function, StandIn):
        return _rebound(name, function.args[1], copies)
    if isinstance(function, MethodType) and is_copied(function.__self__):
        # A function that wraps the method from before it runs the original, whatever it is bound to.
        tied = [getattr(value, "__self__", value) for value in _named_by(function.__func__)]
        if name not in _RUNS_MODEL or not any(map(is_copied, tied)):
            return MethodType(function.__func__, copies[cast(nn.Module, function.__self__)])
    if isinstance(function, partial) and any(map(is_copied, function.args)):  # As accelerate makes them.
        args = [copies[value] if is_copied(value) else value for value in function.args]
        rebound = partial(function.func, *args, **function.keywords)
        vars(rebound).update(vars(function))
        return rebound
    if hasattr(function, "_torchdynamo_orig_callable"):
        return _rebound(name, function._torchdynamo_orig_callable, copies)
    if name in _RUNS_MODEL:
        raise ModelError(
            f"A module's {name} has been replaced by {function!r:.80}, which would run the original model and not "
            "its steered copy. Call il.steered before you replace it, or use il.attach."
        )
    return function


def _named_by(function: Any) -> list[Any]:
    """The values that a function takes from outside it, and the arguments of those that are partial calls."""
    if not inspect.isfunction(function):
        return []
    variables = inspect.getclosurevars(function)
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    values = [*variables.nonlocals.values(), *variables.globals.values(), *defaults]
    return values + [argument for value in values if isinstance(value, partial) for argument in value.args]
