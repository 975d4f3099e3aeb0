"""Run the recurrence or convolution of a hybrid's layer from any state, through transformers' cache protocol."""

import inspect
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from instrlens.models.points import unwrapped
from instrlens.models.stack import Mixer, State

CHUNK = 64  # Mixers pad a row to about so many tokens, and take time and memory for them all.
_WRITERS = {"update_conv_state", "update_recurrent_state"}


def mixer_modules(block: nn.Module) -> list[nn.Module]:
    """The parts of a block that write a state to the cache."""
    children = map(unwrapped, unwrapped(block).children())
    return [child for child in children if any(map(_writes_state, vars(type(child)).values()))]


def _writes_state(method: Any) -> bool:
    return inspect.isfunction(method) and not _WRITERS.isdisjoint(inspect.unwrap(method).__code__.co_names)


def as_mixer(module: Any) -> Mixer:
    """A module's forward as a `Mixer`. It may write to the state that it gets, which is empty at a prompt's start."""
    forward = module.forward
    keyword = "cache_params" if "cache_params" in inspect.signature(forward).parameters else "past_key_values"
    has_delta_rule = "torch_chunk_gated_delta_rule" in inspect.unwrap(forward).__code__.co_names

    def mixer(
        inputs: Float[Tensor, "row pos d_model"], state: State
    ) -> tuple[Float[Tensor, "row pos d_model"], State]:
        cache = _OneState(state)
        options: dict[str, Any] = {keyword: cache}
        if has_delta_rule and inputs.is_cpu and inputs.shape[1] < CHUNK:
            options["chunk_size"] = inputs.shape[1]  # Or the short rows of a sweep are padded, at much cost.
        return forward(inputs, **options), cache.state

    return mixer


def forgets_state(mixer: Mixer, inputs: Float[Tensor, "1 pos d_model"]) -> bool:
    """Whether a mixer that reads several tokens ignores a part of its state. NaN in that part then does no harm."""
    _, state = mixer(inputs, {})
    for spoilt in state:
        given = {name: part * (torch.nan if name == spoilt else 1) for name, part in state.items()}
        if mixer(inputs, given)[0].isfinite().all():
            return True
    return False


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
