"""The `Stack` of a `HookedTransformer`, which TransformerLens 3 has."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from instrlens.models.stack import (
    Attend,
    AttentionSpec,
    Index,
    Mix,
    Resid,
    Stack,
    UnsupportedError,
    device_of,
    shallow_copy,
)

_UNSUPPORTED = ("use_logn_attn", "use_dynamic_ntk_rope", "use_attention_sinks", "load_in_4bit", "clip_qkv")


def _copy_tree(module: nn.Module) -> Any:
    made = shallow_copy(module)
    for name, child in module._modules.items():
        if child is not None:
            made._modules[name] = _copy_tree(child)
    return made


@cache
def _within(window: int) -> Callable[[Int[Tensor, "..."], Int[Tensor, "..."]], Bool[Tensor, "..."]]:
    return lambda queries, keys: (keys <= queries) & (keys > queries - window)


class HookedStack(Stack):
    """Runs the model's own blocks, each with the middle of its attention replaced."""

    def __init__(self, model: Any) -> None:
        self.cfg = model.cfg
        if self.cfg.positional_embedding_type not in ("standard", "rotary"):
            raise UnsupportedError(f"it has {self.cfg.positional_embedding_type} positions")
        for flag in _UNSUPPORTED:
            if getattr(self.cfg, flag, None):
                raise UnsupportedError(f"its config sets {flag}")
        self.model = _copy_tree(model)
        self.blocks = list(self.model.blocks)
        self.devices = list(map(device_of, self.blocks))
        self.device = device_of(self.model.embed)

    def embed(self, tokens: Int[Tensor, " token"], positions: Int[Tensor, " token"]) -> tuple[Resid, Any]:
        resid = self.model.embed(tokens[None])[0]
        if self.cfg.positional_embedding_type == "standard":
            resid = resid + self.model.pos_embed.W_pos[positions]
        return resid, positions

    def block(self, layer: int, resid: Resid, tables: Any, index: Index, attend: Attend, mix: Mix) -> Resid:
        block = self.model.blocks[layer]
        positions = tables.to(resid.device) if index is None else tables.to(resid.device)[index]
        vars(block.attn)["forward"] = partial(self._attention, block.attn, positions, attend)
        try:
            return block(resid[None])[0]
        finally:
            del vars(block.attn)["forward"]

    def _attention(
        self, attn: Any, positions: Int[Tensor, " token"], attend: Attend, **inputs: Any
    ) -> Float[Tensor, "1 token d_model"]:
        given = inputs["query_input"], inputs["key_input"], inputs["value_input"]
        query, key, value = attn.calculate_qkv_matrices(*given)
        if self.cfg.positional_embedding_type == "rotary":
            if len(attn.rotary_cos) < self.cfg.n_ctx:
                attn._extend_rotary_embeddings(self.cfg.n_ctx)
            placed: Any = shallow_copy(attn)
            placed.rotary_cos = attn.rotary_cos[positions]
            placed.rotary_sin = attn.rotary_sin[positions]
            query = placed.apply_rotary(query)
            key = placed.apply_rotary(key)
        window = self.cfg.window_size if attn.attn_type == "local" else self.cfg.n_ctx
        cap = self.cfg.attn_scores_soft_cap
        rule = AttentionSpec(1 / float(attn.attn_scale), cap if cap > 0 else None, _within(window))
        mixed = attend(query[0].to(value.dtype), key[0].to(value.dtype), value[0], rule)
        return attn.hook_z(mixed[None]).flatten(2) @ attn.W_O.flatten(0, 1) + attn.b_O

    def unembed(self, resid: Resid) -> Float[Tensor, "token vocab"]:
        final = resid[None].to(device_of(self.model.unembed))
        logits = self.model.unembed(self.model.ln_final(final) if self.cfg.normalization_type else final)[0]
        cap = self.cfg.output_logits_soft_cap
        return cap * torch.tanh(logits / cap) if cap > 0 else logits
