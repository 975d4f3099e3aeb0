"""Follow a steered model's calls of `generate`, since a pass can't tell which reply it is a part of.

No class is changed. That one model object has stand-ins for a few of its methods, for as long as it is steered.
"""

import threading
from collections.abc import Callable
from contextvars import ContextVar
from functools import update_wrapper
from typing import Any

from jaxtyping import Int
from torch import Tensor, nn

from instrlens.errors import InputError
from instrlens.models.blocks import acting, open_entries, passing
from instrlens.models.sharing import ScopedHook, StandIn

FOR_LIFE = "_instrlens_blocks"  # The attribute in which a model from `il.steered` keeps its blocks.
_LOCK = threading.RLock()
_CALLS: ContextVar[tuple[tuple[nn.Module, dict[str, Any]], ...]] = ContextVar("calls", default=())
_HALF_STEERED = (
    "This reply has outlived its `with` block, or is from before it, and would not be steered throughout. Keep it "
    "inside the block, or use il.steered, whose model is steered for life."
)


def stand_in(network: nn.Module, name: str, around: Callable[..., Any]) -> None:
    """Have a model's method go through `around(network, method, ...)`."""
    method = getattr(network, name)
    vars(network)[name] = update_wrapper(StandIn(around, network, method), method, updated=())


def follow_calls(network: nn.Module) -> None:
    """Give a model its stand-ins if it is steered now, and otherwise its own methods back."""
    with _LOCK:
        for name, around in _AROUND.items():
            found: Any = getattr(network, name, None)
            if _is_steered(network) and found and not isinstance(found, StandIn):
                stand_in(network, name, around)
            elif not _is_steered(network) and isinstance(found, StandIn):
                del vars(network)[name]
                if getattr(network, name) != found.args[1]:  # It was the object's own, and not its class's.
                    vars(network)[name] = found.args[1]


def generate_prompts(network: Any) -> Int[Tensor, "batch pos"] | None:
    """The prompts of the model's call of `generate` that the calling code is inside, if there is one."""
    call = next((call for model, call in _CALLS.get() if model is network), None)
    if call is None:
        return None
    config = call.get("generation_config") or network.generation_config
    if call.get("guidance_scale", config.guidance_scale) not in (None, 1):
        raise InputError(
            "guidance_scale runs a second pass without the prompt, which has no instruction to steer. "
            "Leave it out, or use il.generate with il.Guidance."
        )
    return call.get("input_ids", call.get("inputs"))


def _is_steered(network: nn.Module) -> bool:
    return FOR_LIFE in vars(network) or bool(open_entries(network))


def whole_pass(_module: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Nothing else would end a pass that Ctrl-C cut short, and its interception would act on other models."""
    try:
        return forward(*args, **kwargs)
    except BaseException:
        for block in passing():
            block.abandon_pass()
        raise


def _generate(network: nn.Module, generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """After each pass, and so before its token is used, a reply must still have the blocks that it began with."""
    blocks = {block: block.openings for block in acting(network)}

    def check(*_: object) -> None:
        if not _is_steered(network) or {block: block.openings for block in acting(network)} != blocks:
            raise InputError(_HALF_STEERED)

    check()  # The method may have been taken from the model inside a block that has ended.
    call = dict(zip(("inputs", "generation_config"), args, strict=False)) | kwargs
    before = _CALLS.set((*_CALLS.get(), (network, call)))
    try:
        with network.register_forward_hook(ScopedHook(check)):
            return generate(*args, **kwargs)
    finally:
        _CALLS.reset(before)


def _prepare_step(network: nn.Module, prepare: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Without a cache, nothing else shows that another thread's reply is from before the block."""
    is_unknown = kwargs.get("use_cache") is False and all(model is not network for model, _ in _CALLS.get())
    own = {entry.block for entry in open_entries(network) if entry.thread is threading.current_thread()}
    if is_unknown and not acting(network) <= own:
        raise InputError(_HALF_STEERED)
    return prepare(*args, **kwargs)


def _refuse_batching(*_: Any, **__: Any) -> Any:
    raise InputError(
        "generate_batch and continuous batching pack all requests into one row of a paged cache, which can't be "
        "steered. Pad the prompts into a batch, and use generate."
    )


_AROUND: dict[str, Callable[..., Any]] = {
    "forward": whole_pass,
    "generate": _generate,
    "prepare_inputs_for_generation": _prepare_step,
    "generate_batch": _refuse_batching,
    "init_continuous_batching": _refuse_batching,
}
