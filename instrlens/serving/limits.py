"""What is refused when a server starts: all that would be wrong, or that has not been tested."""

from collections.abc import Mapping
from typing import Any

from instrlens.errors import ModelError

_PLAIN_CACHES = ("auto", "float16", "bfloat16")
# vLLM says that FlashAttention takes heads up to 512 wide, but the kernel takes none between this and that.
_WIDEST_IN_FLASH = 256
# vLLM may reorder a projection's columns as it loads them. In these it is tested to keep the order of transformers.
_KV_FAMILIES = ("gemma3_text", "llama", "mistral", "phi3", "qwen2", "qwen3")


def check_config(config: Any, *, tokenizer_mode: str, may_use_rust: bool) -> None:
    """Refuse a `VllmConfig`. `tokenizer_mode` is what vLLM makes of the config's, which may be "auto"."""
    model = config.model_config
    parallel = config.parallel_config
    other_parallelism = [
        parallel.pipeline_parallel_size,
        parallel.data_parallel_size,
        parallel.decode_context_parallel_size,
        parallel.prefill_context_parallel_size,
    ]
    _refuse_any(
        {
            "the Rust front end, which goes around the plugin (set VLLM_USE_RUST_FRONTEND=0)": may_use_rust,
            "latent attention": model.use_mla,
            "a hybrid model": model.is_hybrid or model.is_attention_free,
            "a multimodal model": model.is_multimodal_model or model.is_encoder_decoder,
            "a diffusion model": model.is_diffusion,
            "a model that doesn't generate text": model.runner_type != "generate",
            "quantised weights": model.quantization,
            "a server without a tokenizer": model.skip_tokenizer_init,
            f"the tokenizer mode {tokenizer_mode!r} (pass --tokenizer-mode hf)": tokenizer_mode != "hf",
            "a quantised cache, such as fp8": config.cache_config.cache_dtype not in _PLAIN_CACHES,
            "speculative decoding or a draft model": config.speculative_config,
            "LoRA adapters": config.lora_config,
            "a cache that is sent elsewhere": config.kv_transfer_config,
            "another decode_backend": "decode_backend" in config.additional_config,
            "other parallelism than tensor parallelism": max(other_parallelism) > 1 or parallel.use_ubatching,
            "workers that Ray starts, or that are on other machines": parallel.nnodes > 1
            or parallel.distributed_executor_backend not in ("uni", "mp"),
        }
    )


def check_family(model_type: str) -> None:
    """Refuse a model that a `KVBoost` is not tested in."""
    if model_type not in _KV_FAMILIES:
        raise refusal(f"a KVBoost in a {model_type} model (it is tested in {', '.join(_KV_FAMILIES)})")


def check_layer(settings: Mapping[str, Any]) -> None:
    """Refuse the arguments of one of vLLM's attention layers."""
    _refuse_any(
        {
            "a soft cap on attention scores, which would cap the bias too": settings["logits_soft_cap"],
            "ALiBi": settings["alibi_slopes"] is not None,
            "attention sinks": settings["extra_impl_args"].get("sinks") is not None,
            "attention that isn't causal": settings["attn_type"] != "decoder",
            "layers that share their keys": settings["kv_sharing_target_layer_name"],
            "values of another width than keys": settings["head_size_v"] not in (None, settings["head_size"]),
            "a model that brings its own attention back end": settings["attn_backend"],
        }
    )


def check_backend(layer: Any) -> None:
    """Refuse a layer that has been made, if its cache or its back end can't take the wider heads."""
    name = layer.attn_backend.get_name()
    width = layer.head_size
    fits = layer.attn_backend.supports_head_size(width) and (
        name != "FLASH_ATTN" or width <= _WIDEST_IN_FLASH
    )
    advice = "on a GPU, pass --attention-backend TRITON_ATTN"
    _refuse_any(
        {
            "a quantised cache, such as fp8": layer.kv_cache_dtype not in _PLAIN_CACHES,
            f"the back end {name}, which takes no heads {width} wide ({advice})": not fits,
        }
    )


def refusal(what: str) -> ModelError:
    """The error that stops a server."""
    return ModelError(f"instrlens can't serve tables with {what}. Change that, or unset INSTRLENS_TABLES.")


def _refuse_any(cases: Mapping[str, object]) -> None:
    if found := [what for what, holds in cases.items() if holds]:
        raise refusal(", or with ".join(found))
