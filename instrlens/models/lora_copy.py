"""A LoRA on a copy of a model's modules. The copy shares the frozen weights, and the model itself is never changed."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from instrlens.errors import InputError, ModelError
from instrlens.models.adapter import Adapter
from instrlens.models.copying import copy_modules
from instrlens.models.identity import are_alike, fingerprint
from instrlens.models.kinds import TransformersAdapter
from instrlens.models.mixers import mixer_modules
from instrlens.models.peft_adapters import adapter_state
from instrlens.models.points import unwrapped
from instrlens.models.sharing import has_user_hooks
from instrlens.models.stack import shallow_copy

LoraWeights = Mapping[str, Float[Tensor, "out in"]]
"""A LoRA's matrices, by their names in the model."""


def check_takes_lora(model: Adapter) -> None:
    """Refuse a model whose copy would not compute what it does."""
    if find_spec("peft") is None:
        raise InputError("A LoRA needs peft. Run: pip install 'peft>=0.18'")
    if not isinstance(model, TransformersAdapter):
        raise ModelError("peft can't put a LoRA on a HookedTransformer. Load the model with il.load(name).")
    if adapter_state(model.modules):
        raise ModelError(
            f"{model.name} already has an adapter in its layers. Merge that first, with peft's merge_and_unload()."
        )
    if has_user_hooks(model):
        raise InputError(
            "A LoRA runs on a copy of the model, where its hooks wouldn't act. Remove them. If TransformerLens put "
            "them there, as it does on OPT, load the model with transformers, and pass il.Lens(model, tokenizer=...)."
        )
    devices = {weight.device for weight in model.network.parameters()}
    if len(devices) > 1 or torch.device("meta") in devices:
        raise ModelError("A LoRA needs all of the model on one device. Load it without a device_map.")
    if not are_alike(fingerprint(model), fingerprint(_plain_copy(model))):
        raise ModelError(
            f"A LoRA runs on the transformers model inside {model.name}, which gives other logits than the whole. "
            "If you changed its weights, load it again."
        )


def with_lora(
    model: Adapter, rank: int, alpha: float, seed: int, weights: LoraWeights | None = None
) -> tuple[nn.Module, dict[str, nn.Parameter]]:
    """A transformers model with a LoRA on every linear map of its blocks, and the LoRA's matrices, frozen.

    They start at `weights`, or else at peft's own first values, with which the LoRA changes nothing.
    """
    from peft import LoraConfig, get_peft_model
    from transformers.pytorch_utils import Conv1D

    plain = _plain_copy(model)
    inside = set(nn.ModuleList(plain.blocks).modules())
    # A fused kernel may read a mixer's last matrix directly, so peft refuses an adapter there.
    mixers = [mixer for block in plain.blocks for mixer in mixer_modules(block)]
    inside.difference_update(getattr(mixer, "out_proj", None) for mixer in mixers)
    maps = {
        name: module
        for name, module in plain.network.named_modules()
        # Some routers of experts are subclasses of `Linear`, but give several tensors.
        if module in inside
        and isinstance(module, nn.Linear | Conv1D)
        and "Router" not in type(module).__name__
    }
    transposed = any(isinstance(module, Conv1D) for module in maps.values())
    sizes: dict[str, Any] = {"r": rank, "lora_alpha": alpha}  # peft takes any alpha, but declares an int.
    config = LoraConfig(**sizes, target_modules=list(maps), fan_in_fan_out=transposed)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network = get_peft_model(plain.network, config).get_base_model().eval()
    matrices = {name: weight for name, weight in network.named_parameters() if weight.requires_grad}
    for name, matrix in matrices.items():
        matrix.requires_grad_(False)
        if weights is not None:
            matrix.copy_(weights[name])
    return network, matrices


def _plain_copy(model: Adapter) -> TransformersAdapter:
    """The transformers model, frozen, without a bridge's wrappers or any hook. It shares the weights' memory."""
    frozen: dict[int, nn.Parameter] = {}  # By the original's id, so that tied weights stay tied.
    copies = copy_modules(model.network, unwrapped)
    for made in set(copies.values()):
        weights = dict(made._parameters)
        for name, weight in weights.items():
            if weight is not None and weight.requires_grad:
                weights[name] = frozen.setdefault(id(weight), nn.Parameter(weight.data, requires_grad=False))
        state = vars(shallow_copy(made))
        vars(made).clear()
        vars(made).update(state, _parameters=weights)
    return TransformersAdapter(copies[model.network], model.tokenizer)
