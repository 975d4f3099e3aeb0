"""A model taken apart into embedding, blocks and unembedding, with attention and states left to the caller.

Everything else treats tokens one by one, so the fast path can pack any tokens, of any prompts and
positions, along one axis. The blocks are the model's own code and weights.
"""

import copy
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn


class UnsupportedError(Exception):
    """The fast path can't be exact on this model."""


class DoneError(Exception):
    """Leaves a forward pass early, once it has given what was needed."""


class AttentionSpec(NamedTuple):
    """How one block attends. `visible(queries, keys)` is the model's own mask, on broadcast positions.

    Blocks with the same mask give the same function. A head's sink is one more score, whose key has no value.
    """

    scale: float
    softcap: float | None
    visible: Callable[[Int[Tensor, "..."], Int[Tensor, "..."]], Bool[Tensor, "..."]]
    sinks: Float[Tensor, " head"] | None = None


Heads = Float[Tensor, "token head d_head"]
Resid = Float[Tensor, "token d_model"]
Index = Int[Tensor, " token"] | None
Attend = Callable[[Heads, Heads, Heads, AttentionSpec], Heads]
Rows = Float[Tensor, "row pos d_model"]
State = dict[int, Float[Tensor, "row ..."]]
Mixer = Callable[[Rows, State], tuple[Rows, State]]
"""A layer's recurrence or convolution: from inputs and the state before them, to outputs and the state after."""
Mix = Callable[[Resid, Mixer], Resid]


class Stack(ABC):
    """The parts of one model. `blocks` are copies that share its weights, and may be hooked freely."""

    blocks: list[nn.Module]
    devices: list[torch.device]  # Each block's.
    device: torch.device  # Where tokens go in.

    @abstractmethod
    def embed(self, tokens: Int[Tensor, " token"], positions: Int[Tensor, " token"]) -> tuple[Resid, Any]:
        """The first residual, and the position tables that `block` needs for these tokens."""

    @abstractmethod
    def block(self, layer: int, resid: Resid, tables: Any, index: Index, attend: Attend, mix: Mix) -> Resid:
        """Run one block. Row i of `resid` is at the position of token `index[i]` of those embedded.

        Without an index, the rows are those tokens in order. The block calls `attend` if it has attention, and
        `mix` if it has a state.
        """

    @abstractmethod
    def unembed(self, resid: Resid) -> Float[Tensor, "token vocab"]:
        """Logits from the last block's output."""


def shallow_copy(module: nn.Module) -> nn.Module:
    """A copy that shares the weights, in eval mode and without hooks. The original is never changed.

    Its weights take no gradient, so a backward pass keeps nothing for them.
    """
    made = copy.copy(module)
    state = vars(made)
    for name in ("forward", "_old_forward", "_hf_hook", "_compiled_call_impl"):
        state.pop(name, None)
    state.update(training=False, _modules=dict(module._modules), _buffers=dict(module._buffers))
    state["_parameters"] = {
        name: weight.detach() if weight is not None and weight.requires_grad else weight
        for name, weight in module._parameters.items()
    }
    for name in ("_forward_hooks", "_forward_pre_hooks", "_forward_pre_hooks_with_kwargs", "_backward_hooks"):
        state[name] = OrderedDict()
    return made


def device_of(module: nn.Module) -> torch.device:
    """Where a module's weights are."""
    return next(module.parameters()).device
