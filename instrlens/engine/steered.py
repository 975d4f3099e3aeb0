"""A model that is steered for life: a copy of the modules, with blocks on it that never end."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from instrlens.engine.attached import AttachedScope, Attachment
from instrlens.engine.lens import Lens, adapter_of
from instrlens.models import FOR_LIFE, Adapter, follow_calls, sharing_copy, stand_in, whole_pass


def steered_copy(model: nn.Module, tokenizer: Any, attachment: Attachment) -> nn.Module:
    """A model with the same weights, and with this attachment for life, after any that `model` has for life."""
    original = adapter_of(Lens(model, tokenizer=tokenizer))
    earlier = [scope.attachment for scope in vars(original.network).get(FOR_LIFE, ())]
    made = sharing_copy(model)
    adapter = adapter_of(Lens(made, tokenizer=tokenizer))
    network: Any = adapter.network
    vars(network)[FOR_LIFE] = [_ScopeForLife(adapter, one) for one in (*earlier, attachment)]
    follow_calls(network)
    # Compiled code would skip the hooks.
    stand_in(network.get_decoder(), "forward", torch.compiler.disable(whole_pass))
    return made


class _ScopeForLife(AttachedScope):
    def __init__(self, model: Adapter, attachment: Attachment) -> None:
        super().__init__(model, attachment)
        self._hooks = self.put_on_hooks(nullcontext())

    def is_open(self) -> bool:
        return True

    def is_entered_here(self) -> bool:
        return True

    def is_wanted(self) -> bool:
        return True
