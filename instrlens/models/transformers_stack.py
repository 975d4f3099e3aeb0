"""The `Stack` of a transformers model. A bridge's wrappers, if it has them, are left out.

Attention and masks reach us through transformers' `AttentionInterface` and `AttentionMaskInterface`. Rotary
tables, embedding scales and logit caps come from running the model's own forward with its blocks left out.
"""

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from instrlens.models.adapter import Adapter
from instrlens.models.cpu_linear import cpu_linear
from instrlens.models.interface import attention_module
from instrlens.models.mixers import CachedMixer, mixer_modules
from instrlens.models.points import hidden_states, unwrapped
from instrlens.models.stack import (
    Attend,
    AttentionSpec,
    DoneError,
    Index,
    Mix,
    Mixer,
    Resid,
    Stack,
    UnsupportedError,
    device_of,
    shallow_copy,
)
from instrlens.results import stateful

_NAME = "instrlens"
_OWN_ATTENTION = "its attention doesn't go through transformers' attention interface"
Call = tuple[tuple[Any, ...], dict[str, Any]]


class TransformersStack(Stack):
    """Copies of the model's modules, whose attention and mixers call what `block` is given."""

    def __init__(self, adapter: Adapter) -> None:
        from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache

        if adapter.has_side_channel:
            raise UnsupportedError("its blocks also read embeddings of their own, or a lower layer's keys")
        model: Any = adapter.network
        AttentionInterface.register(_NAME, _attention)
        AttentionMaskInterface.register(_NAME, _mask)
        if not getattr(model.get_decoder(), "_can_set_attn_implementation", lambda: True)():
            raise UnsupportedError(_OWN_ATTENTION)
        config = model.config.get_text_config()
        kernel = config._attn_implementation or "eager"
        if kernel not in ("eager", "sdpa", "flex_attention") and "flash" not in kernel:
            raise UnsupportedError(f"it has an attention function of its own, {kernel!r}")
        has_longrope = "longrope" in str(getattr(config, "rope_parameters", ""))
        if has_longrope or getattr(config, "attn_temperature_tuning", False):
            raise UnsupportedError("its attention changes with the length of the sequence")
        if getattr(config, "index_topk", None):
            raise UnsupportedError("its attention is sparse, and chooses which keys to read")
        self._attend: list[Attend] = []
        self._mix: list[Mix] = []
        self._n_outputs = adapter.n_block_outputs
        self._attending = set(adapter.attention_layers)
        self._copies: dict[int, Any] = {}
        self.model = self._unwrap(model)
        self.blocks = [self._copies[id(block)] for block in adapter.blocks]
        empty_cache = DynamicCache(config=config) if stateful(adapter.kinds) else None
        for layer in stateful(adapter.kinds):
            self._hand_over_mixer(layer, empty_cache)
        self.devices = [device_of(block) for block in self.blocks]
        self.device = device_of(self.model.get_input_embeddings())
        if len({weight.device for weight in self.model.parameters()}) > 1:
            for module in self.model.modules():
                if not module._modules and module._parameters:
                    module.register_forward_pre_hook(
                        lambda leaf, args: _gather(args, None, 0, device_of(leaf))
                    )

    def _unwrap(self, wrapper: nn.Module) -> Any:
        module = unwrapped(wrapper)
        made: Any = shallow_copy(module)
        self._copies[id(wrapper)] = made
        # torchao has its own tensors.
        is_plain = type(module) is nn.Linear and type(module.weight) is nn.Parameter
        if is_plain and module.weight.is_cpu and module.weight.dtype == torch.float32:
            vars(made)["forward"] = partial(cpu_linear, made.weight, made.bias)
        fused = None if module is wrapper else wrapper._modules.get("qkv")
        for name, child in module._modules.items():
            if child is not None and child is fused:
                # The bridge computes with its own split copies of this matrix, which the user may have changed.
                parts = [self._unwrap(getattr(wrapper, part)) for part in "qkv"]
                heads = made.config.num_attention_heads if name == "query_key_value" else 1
                made._modules[name] = _Fused(parts, heads)
            elif child is not None:
                made._modules[name] = self._unwrap(child)
        if hasattr(vars(made).get("config"), "_attn_implementation"):
            made.config = _with_our_attention(made.config)
            made._instrlens_attend = self._attend
        return made

    def _hand_over_mixer(self, layer: int, empty_cache: Any) -> None:
        """Have a layer's recurrence or convolution go through the `mix` of each call of `block`."""
        found = mixer_modules(self.blocks[layer])
        if len(found) != 1 or attention_module(found[0]) is not None:
            raise UnsupportedError(f"layer {layer} passes a state between tokens that we can't cache")
        [module] = found
        vars(module)["forward"] = partial(_mixed, self._mix, CachedMixer(module, empty_cache))

    def _without_blocks(self, tokens: Tensor, positions: Tensor, stand_in: Callable[..., Tensor]) -> Any:
        for layer, block in enumerate(self.blocks):
            vars(block)["forward"] = partial(self._as_block, stand_in, layer)
        inputs = {"input_ids": tokens[None], "attention_mask": torch.ones_like(tokens[None])}
        try:
            return self.model(**inputs, position_ids=positions[None], use_cache=False, return_dict=True)
        finally:
            for block in self.blocks:
                del vars(block)["forward"]

    def _as_block(self, stand_in: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Any:
        """A stand-in's residual, in the form in which the model takes a block's."""
        resid = stand_in(*args, **kwargs)
        return resid if self._n_outputs is None else (resid, *[None] * (self._n_outputs - 1))

    def embed(self, tokens: Int[Tensor, " token"], positions: Int[Tensor, " token"]) -> tuple[Resid, Any]:
        calls: list[Call] = []
        first: list[Resid] = []

        def record(layer: int, resid: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            calls.append((args, kwargs))
            if layer == len(self.blocks) - 1:
                first.append(resid[0])
                raise DoneError
            return resid

        with suppress(DoneError):
            self._without_blocks(tokens, positions, record)
        return first[0], (calls, len(tokens))

    def block(self, layer: int, resid: Resid, tables: Any, index: Index, attend: Attend, mix: Mix) -> Resid:
        calls, embedded = tables
        args, kwargs = _gather(calls[layer], index, embedded, self.devices[layer])
        self._attend[:] = [attend] if layer in self._attending else []
        self._mix[:] = [mix]
        try:
            output = self.blocks[layer].forward(resid[None], *args, **kwargs)
            if self._attend:
                raise UnsupportedError(_OWN_ATTENTION)
        finally:
            self._attend.clear()
            self._mix.clear()
        return hidden_states(output)[0]

    def unembed(self, resid: Resid) -> Float[Tensor, "token vocab"]:
        zeros = torch.zeros(len(resid), dtype=torch.long, device=self.device)
        return self._without_blocks(zeros, zeros, lambda *_, **__: resid[None]).logits[0].to(self.device)


def _mixed(
    mix: Sequence[Mix], mixer: Mixer, hidden_states: Float[Tensor, "1 token d_model"], *_: Any, **__: Any
) -> Float[Tensor, "1 token d_model"]:
    return mix[0](hidden_states[0], mixer)[None]


def _with_our_attention(config: Any) -> Any:
    made = copy.copy(config)
    vars(made).update(_attn_implementation_internal=_NAME, _output_attentions=False)
    if "text_config" in vars(made):  # A multimodal model may build its masks from this.
        vars(made)["text_config"] = _with_our_attention(made.text_config)
    return made


def _gather(value: Any, index: Index, embedded: int, device: torch.device) -> Any:
    """Move a block's arguments to its device, and pick `index` from those with a row for each token."""
    if isinstance(value, Tensor):
        value = value.to(device)
        if index is not None and value.shape[:2] == (1, embedded):
            return value.index_select(1, index)
    if isinstance(value, tuple):
        return tuple(_gather(item, index, embedded, device) for item in value)
    if isinstance(value, dict):
        return {key: _gather(item, index, embedded, device) for key, item in value.items()}
    return value


def _mask(
    *, mask_function: Callable[..., Bool[Tensor, "..."]], **_: Any
) -> Callable[..., Bool[Tensor, "..."]]:
    """In place of a mask, its rule, with the batch and head fixed."""
    return partial(mask_function, 0, 0)


def _attention(
    module: Any,
    query: Float[Tensor, "1 head token d_head"],
    key: Float[Tensor, "1 kv_head token d_head"],
    value: Float[Tensor, "1 kv_head token d_head"],
    attention_mask: Any,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Float[Tensor, " head"] | None = None,
    **others: Any,
) -> tuple[Float[Tensor, "1 token head d_head"], None]:
    extras = [name for name, extra in others.items() if isinstance(extra, Tensor) and "position" not in name]
    if extras or not callable(attention_mask):
        raise UnsupportedError(f"its attention takes {', '.join(extras) or 'a mask of its own'}")
    rule = AttentionSpec(scaling or query.shape[-1] ** -0.5, softcap, attention_mask, s_aux)
    attend = module._instrlens_attend.pop()
    mixed = attend(query[0].transpose(0, 1), key[0].transpose(0, 1), value[0].transpose(0, 1), rule)
    return mixed[None], None


class _Fused(nn.Module):
    """Separate query, key and value maps as one, end to end or interleaved by head."""

    def __init__(self, parts: list[nn.Module], heads: int) -> None:
        super().__init__()
        self.parts = nn.ModuleList(parts)
        self.heads = heads

    def forward(self, resid: Float[Tensor, "1 token d_model"]) -> Float[Tensor, "1 token qkv"]:
        split = [part(resid).unflatten(-1, (self.heads, -1)) for part in self.parts]
        return torch.cat(split, dim=-1).flatten(-2)
