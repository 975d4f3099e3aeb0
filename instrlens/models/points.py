"""The sites of a block, and how to hook the module where one is."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

Site = Literal[
    "resid_pre",
    "k_proj",
    "v_proj",
    "query",
    "key",
    "value",
    "scores",
    "pattern",
    "head",
    "attn_out",
    "mlp_out",
    "resid_post",
]
"""A block's input; its keys and values as their projections give them; what its attention is given; its scores before
the softmax, and their weights after it; each head's output, before the output map; what attention and the MLP add to
the residual, after any norm or multiplier; and the block's output."""
PROJECTIONS: tuple[Site, ...] = ("k_proj", "v_proj")
ATTENTION_INPUTS: tuple[Site, ...] = ("query", "key", "value")  # Only the fast path has these.
INSIDE_ATTENTION: tuple[Site, ...] = ("scores", "pattern")  # These have an entry for each query and key.

Change = Callable[[Tensor], Tensor]
TorchHook = Callable[..., Any]
Wrap = Callable[[TorchHook], TorchHook]


class Point(NamedTuple):
    """A module's output or, if `before`, its input. Multiplied by `scale`, that is a site's activation."""

    path: str  # From the block, with dots. Empty for the block itself.
    before: bool = False
    scale: float = 1.0
    columns: tuple[int, ...] = ()  # The site's, if the module gives more than the site.


class Projection(NamedTuple):
    """Where a layer's keys or its values are made, for so many heads of such a width."""

    point: Point
    heads: int
    width: int


def unwrapped(module: nn.Module) -> nn.Module:
    """The transformers module that a bridge's wrapper stands for, or else the module itself."""
    while (inner := module._modules.get("_original_component")) is not None:
        module = inner
    return module


def hidden_states(value: Any) -> Any:
    """The tensor in a module's output, which may be the first of several things."""
    return value[0] if isinstance(value, tuple | list) and value else value


def attach(block: nn.Module, point: Point, change: Change, wrap: Wrap = lambda hook: hook) -> RemovableHandle:
    """Pass the activation at a point through `change`, until the handle is removed."""
    module = block
    for name in filter(None, point.path.split(".")):
        module = getattr(unwrapped(module), name)

    def changed(value: Any) -> Any:
        old = hidden_states(value)
        if point.columns:
            new = old.clone()
            new[..., point.columns] = change(old[..., point.columns])
        else:
            new = change(old) if point.scale == 1 else change(old * point.scale) / point.scale
        return new if old is value else type(value)([new, *value[1:]])

    def on_input(_module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args:
            return changed(args), kwargs
        return args, kwargs | {"hidden_states": changed(kwargs["hidden_states"])}

    if point.before:
        return module.register_forward_pre_hook(wrap(on_input), with_kwargs=True)
    return module.register_forward_hook(wrap(lambda _module, _args, output: changed(output)))
