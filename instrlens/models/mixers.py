"""Run the recurrence or convolution of a hybrid's layer from any state, through transformers' cache protocol."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from instrlens.models.points import unwrapped
from instrlens.models.stack import State

_WRITERS = {"update_conv_state", "update_recurrent_state"}


def mixer_modules(block: nn.Module) -> list[nn.Module]:
    """The parts of a block that write a state to the cache."""
    children = map(unwrapped, unwrapped(block).children())
    return [child for child in children if any(map(_writes_state, vars(type(child)).values()))]


def _writes_state(method: Any) -> bool:
    return inspect.isfunction(method) and not _WRITERS.isdisjoint(inspect.unwrap(method).__code__.co_names)


def run_mixer(
    forward: Callable[..., Tensor], cache_keyword: str, inputs: Float[Tensor, "row pos d_model"], state: State
) -> tuple[Float[Tensor, "row pos d_model"], State]:
    """A mixer's outputs, and its state after them. `state` may be written to, and is empty at a prompt's start."""
    cache = _OneState(state)
    return forward(inputs, **{cache_keyword: cache}), cache.state


def cache_keyword(mixer: nn.Module) -> str:
    """The name under which a mixer takes its cache."""
    return (
        "cache_params" if "cache_params" in inspect.signature(mixer.forward).parameters else "past_key_values"
    )


class _OneState:
    """Stands for transformers' cache in one call of one mixer."""

    def __init__(self, state: State) -> None:
        self.state = dict(state)
        self.is_resumed = bool(state)

    def has_previous_state(self, *_: object, **__: object) -> bool:
        return self.is_resumed

    def is_recording_past(self, _layer: int) -> bool:
        return False

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.state.get(("conv", state_idx))

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.state.get(("recurrent", state_idx))

    def update_conv_state(
        self,
        new: Float[Tensor, "row channel pos"],
        layer_idx: int,
        state_idx: int = 0,
        *,
        conv_kernel_size: int,
    ) -> Float[Tensor, "row channel longer"]:
        """The new inputs, after those that the convolution can still see."""
        before = self.state.get(("conv", state_idx), new.new_zeros(*new.shape[:2], conv_kernel_size))
        whole = torch.cat([before, new], dim=-1)
        self.state["conv", state_idx] = whole[..., -conv_kernel_size:].clone()
        return whole

    def update_recurrent_state(self, new: Tensor, layer_idx: int, state_idx: int = 0) -> Tensor:
        self.state["recurrent", state_idx] = new
        return new
