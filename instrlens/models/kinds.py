"""The adapters of a transformers model, a `TransformerBridge` and a `HookedTransformer`."""

from contextlib import AbstractContextManager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from instrlens.errors import InputError, ModelError
from instrlens.models.adapter import NO_ATTENTION, NO_BLOCKS, NOT_CAUSAL, Adapter, unsupported
from instrlens.models.hooked_stack import HookedStack
from instrlens.models.interception import intercept
from instrlens.models.points import (
    INSIDE_ATTENTION,
    PROJECTIONS,
    Change,
    Point,
    Projection,
    Site,
    Wrap,
    attach,
)
from instrlens.models.projections import Projections, find_projections, split_copies
from instrlens.models.stack import Stack
from instrlens.models.tracing import Points, trace_points
from instrlens.models.transformers_stack import TransformersStack

_TRACED: WeakKeyDictionary[nn.Module, list[Points]] = WeakKeyDictionary()
_PROJECTIONS: WeakKeyDictionary[nn.Module, Projections] = WeakKeyDictionary()
# TransformerLens's choices of BOS and context length, for a model that isn't in a bridge. They are repeated here
# because it takes seconds to import. A test holds the two equal.
_WITHOUT_BOS = (
    "bloom ernie4_5 ernie4_5_moe exaone4 glm glm4 glm4_moe glm4_moe_lite glm_moe_dsa gpt_neox granite granitemoe "
    "granitemoehybrid minimax_m2 mpt phi phimoe qwen2 qwen2_moe qwen3 qwen3_5 qwen3_5_moe qwen3_5_moe_text "
    "qwen3_5_text qwen3_moe qwen3_next seed_oss smollm3 starcoder2 glm4v qwen2_5_vl qwen3_vl qwen3_vl_moe"
).split()
_CONTEXT_FIELDS = (
    "n_positions max_position_embeddings max_context_length max_length seq_length max_seq_len max_sequence_length"
).split()
_DEFAULT_CONTEXT = 2048


def prepends_bos(config: Any) -> bool:
    """Whether a prompt without a chat template begins with BOS."""
    return config.model_type not in _WITHOUT_BOS


def context_length(config: Any) -> int:
    """The most tokens that the model reads."""
    lengths = (getattr(config.get_text_config(), field, None) for field in _CONTEXT_FIELDS)
    return next(filter(None, lengths), _DEFAULT_CONTEXT)


def adapt(model: object, tokenizer: Any = None) -> Adapter:
    """The adapter of a model of any kind. A transformers model needs its `tokenizer`; others have their own."""
    from transformers import PreTrainedModel

    model = getattr(model, "_orig_mod", model)  # What `torch.compile` wrapped.
    model = _without_peft_wrapper(model)
    if isinstance(model, PreTrainedModel):
        if tokenizer is None:
            raise InputError(
                "A transformers model needs its tokenizer. Pass il.Lens(model, tokenizer=tokenizer) in its place."
            )
        return TransformersAdapter(model, tokenizer)
    if not isinstance(model, nn.Module) or not hasattr(model, "run_with_hooks"):
        raise InputError(
            f"Expected a TransformerLens model, a transformers model or a Lens, not {type(model).__name__}. "
            "Load the model with il.load(name)."
        )
    kind = BridgeAdapter if hasattr(model, "original_model") else HookedAdapter
    return kind(model, tokenizer)


def _without_peft_wrapper(model: Any) -> Any:
    """The model inside a `PeftModel`, whose layers hold the adapter."""
    if not hasattr(type(model), "get_base_model"):
        return model
    config = model.active_peft_config
    if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
        raise ModelError(
            "This adapter acts outside the model's layers, as prompt tuning does. Use one such as a LoRA."
        )
    return model.get_base_model()


class TransformersAdapter(Adapter):
    """A causal language model of transformers. Its sites are found by watching it run."""

    network: Any

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.model = self.network = model
        self.config = model.config
        self.tokenizer = tokenizer
        text = model.config.get_text_config()
        self.name = str(model.name_or_path or model.config.model_type)
        lists = [found for found in model.get_decoder().modules() if isinstance(found, nn.ModuleList)]
        depth = getattr(text, "num_hidden_layers", None)
        self.blocks = next((list(found) for found in lists if len(found) == depth), [])
        if model.config.is_encoder_decoder or not self.blocks:
            raise unsupported(self.name, NO_BLOCKS)
        if getattr(text, "attn_type", None) == "bi":  # XLNet, whose layers no probe can read.
            raise unsupported(self.name, NOT_CAUSAL)
        if not hasattr(text, "num_attention_heads"):
            raise unsupported(self.name, NO_ATTENTION)
        self.embedding = model.get_input_embeddings()
        self.unembedding = model.get_output_embeddings()
        if self.unembedding is None:
            raise unsupported(self.name, "it gives no next-token logits (load it with AutoModelForCausalLM)")
        self.n_heads = text.num_attention_heads
        self.d_model = text.hidden_size
        self.n_ctx = context_length(model.config)
        self.n_vocab = text.vocab_size
        self.prepend_bos = prepends_bos(model.config)

    def forward(self, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos vocab"]:
        tokens = tokens.to(self.device)
        options = {"attention_mask": torch.ones_like(tokens), "use_cache": False, "return_dict": True}
        return self.network(input_ids=tokens, **options).logits

    def point(self, site: Site, layer: int) -> Point:
        if site in ("resid_pre", "resid_post"):
            return Point("", before=site == "resid_pre")
        if site in PROJECTIONS:
            return self.projections[site, layer].point
        point = self._traced[layer].get(site)
        if point is None:
            raise ModelError(
                f"{self.name} has no {site} in layer {layer}: no module of that block gives it. Use another site."
            )
        return point

    @property
    def _traced(self) -> list[Points]:
        if self.model not in _TRACED:
            _TRACED[self.model] = trace_points(self)
        return _TRACED[self.model]

    @property
    def projections(self) -> Projections:
        if self.model not in _PROJECTIONS:
            _PROJECTIONS[self.model] = find_projections(self)
        return _PROJECTIONS[self.model]

    def layers_with(self, site: Site) -> list[int]:
        layers = super().layers_with(site)
        if site not in ("attn_out", "mlp_out"):
            return layers
        lacking = {layer for layer, points in enumerate(self._traced) if (site, None) in points.items()}
        # If none has it, `point` says so.
        return [layer for layer in layers if layer not in lacking] or layers

    def hook(self, site: Site, layer: int, change: Change, wrap: Wrap) -> AbstractContextManager[object]:
        if site in INSIDE_ATTENTION:
            return intercept(self.blocks[layer], site, self.n_heads, change, wrap)
        return super().hook(site, layer, change, wrap)

    def stack(self) -> Stack:
        return TransformersStack(self)


class _TransformerLensAdapter(Adapter):
    """What both of TransformerLens's classes share."""

    model: Any

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.model = model
        self.network = getattr(model, "original_model", model)
        self.config = getattr(self.network, "config", model.cfg)
        self.name = str(model.cfg.model_name)
        self.blocks = list(getattr(model, "blocks", ()))
        if getattr(self.config, "is_encoder_decoder", False) or not self.blocks:
            raise unsupported(self.name, NO_BLOCKS)
        if self.network is not model and not hasattr(self.config.get_text_config(), "num_attention_heads"):
            raise unsupported(self.name, NO_ATTENTION)
        self.tokenizer = model.tokenizer if tokenizer is None else tokenizer
        self.embedding = model.embed
        self.unembedding = model.unembed
        self.n_heads = model.cfg.n_heads
        self.d_model = model.cfg.d_model
        self.n_ctx = model.cfg.n_ctx
        self.n_vocab = model.cfg.d_vocab
        self.prepend_bos = bool(model.cfg.default_prepend_bos)

    def forward(self, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos vocab"]:
        tokens = tokens.to(self.device)
        return self.model(tokens, attention_mask=torch.ones_like(tokens))


class BridgeAdapter(_TransformerLensAdapter, TransformersAdapter):
    """A `TransformerBridge`: TransformerLens's hook points, around a transformers model."""

    def point(self, site: Site, layer: int) -> Point:
        own = {"resid_pre": "hook_in", "scores": "attn.hook_attn_scores", "resid_post": "hook_out"}
        return Point(own[site]) if site in own else super().point(site, layer)

    def hook(self, site: Site, layer: int, change: Change, wrap: Wrap) -> AbstractContextManager[object]:
        block = self.blocks[layer]
        has_hook = self.scores_hook_runs and hasattr(getattr(block, "attn", None), "hook_attn_scores")
        if site in ("resid_pre", "resid_post") or (site == "scores" and has_hook):
            return attach(block.get_submodule(self.point(site, layer).path), Point(""), change, wrap)
        if site in (copies := split_copies(block)):
            return attach(copies[site], Point(""), change, wrap)
        return super().hook(site, layer, change, wrap)


class HookedAdapter(_TransformerLensAdapter):
    """A `HookedTransformer`, which TransformerLens 3 has."""

    def point(self, site: Site, layer: int) -> Point:
        inside = {"k_proj": "k", "v_proj": "v", "scores": "attn_scores", "pattern": "pattern", "head": "z"}
        return Point(f"attn.hook_{inside[site]}" if site in inside else f"hook_{site}")

    @property
    def projections(self) -> Projections:
        heads = self.config.n_key_value_heads or self.n_heads
        return {
            (site, layer): Projection(self.point(site, layer), heads, self.config.d_head)
            for layer in range(self.n_layers)
            for site in PROJECTIONS
        }

    def stack(self) -> Stack:
        return HookedStack(self.model)
