"""Tiny random models of many architectures, each built from its transformers config.

Each has the features that its published configurations turn on, where the config's own defaults leave them off.
"""

import copy

import pytest
import tiny
import torch
import transformers as hf
from packaging.version import Version

FAMILIES = """
apertus arcee bamba bitnet bloom codegen cohere cohere2 deepseek_v2 deepseek_v3 deepseek_v32 ernie4_5 ernie4_5_moe
exaone4 falcon falcon_h1 gemma gemma2 gemma3_text gemma3n_text gemma4 gemma4_text glm glm4 glm4_moe glm_moe_dsa gpt2
gpt_bigcode gpt_neo gpt_neox gpt_oss gptj granite granitemoe granitemoehybrid helium hunyuan_v1_dense jamba lfm2
lfm2_moe llama llama4_text mamba minimax_m2 ministral3 mistral mixtral mllama mpt nemotron nemotron_h olmo olmo2 olmo3
olmo_hybrid olmoe opt persimmon phi phi3 phimoe qwen2 qwen2_moe qwen3 qwen3_5 qwen3_5_moe_text qwen3_5_text qwen3_moe
qwen3_next seed_oss smollm3 stablelm starcoder2 xglm
""".split()
LAYERS, HEADS = 3, 4

# Each family takes those of these settings that its config has.
_SETTINGS = {
    32: "hidden_size n_embd d_model word_embed_proj_dim",
    48: "intermediate_size shared_intermediate_size intermediate_size_mlp ffn_dim ffn_hidden_size",
    16: "moe_intermediate_size moe_shared_expert_intermediate_size shared_expert_intermediate_size "
    "kv_lora_rank q_lora_rank",
    LAYERS: "num_hidden_layers n_layer n_layers num_layers",
    HEADS: "num_attention_heads n_head n_heads num_heads attention_heads "
    "num_experts num_local_experts n_routed_experts linear_num_value_heads",
    2: "num_key_value_heads num_experts_per_tok moe_k linear_num_key_heads",
    1: "n_group n_groups num_dense_layers topk_group first_k_dense_replace",
    8: "head_dim linear_key_head_dim linear_value_head_dim mamba_n_heads mamba_num_heads mamba_d_head mamba_head_dim "
    "mamba_d_state ssm_state_size mamba_chunk_size chunk_size",
    6: "sliding_window",
    256: "max_position_embeddings n_positions max_seq_len",
    0.2: "initializer_range init_std",
    0: "eos_token_id pad_token_id",
}
_LATENT = {"qk_rope_head_dim": 8, "qk_nope_head_dim": 4, "v_head_dim": 6, "num_key_value_heads": HEADS}
_SPARSE = _LATENT | {"index_topk": 6, "index_n_heads": 8, "index_head_dim": 16}
_WINDOWS = {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
_YARN = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 4.0, "original_max_position_embeddings": 64}
_LLAMA3 = _YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_SCALED = {
    "residual_multiplier": 0.4,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.5,
    "logits_scaling": 2.0,
}
_STATE, _FULL = "linear_attention", "full_attention"
_HYBRID = {"num_hidden_layers": 5, "layer_types": [_STATE, _FULL, _STATE, _FULL, _STATE]}
_QWEN_ROPE = {
    "rope_type": "default",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.75,
    "mrope_section": [1, 1, 1],
}
_QWEN3_5 = _HYBRID | {"rope_parameters": _QWEN_ROPE, "tie_word_embeddings": True}
_CONVOLUTIONS = {"num_hidden_layers": 4, "layer_types": ["conv", _FULL, "conv", _FULL]}
_GEMMA4 = {"global_head_dim": 16, "final_logit_softcapping": 30.0}
# As in the small models, E2B and E4B: an embedding for each layer, and upper layers that read lower ones' keys.
_SMALL_GEMMA = {
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention", _FULL, "sliding_attention", "sliding_attention", _FULL],
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": len(tiny.tokenizer()),
}
_OWN = {
    "bamba": {"attn_layer_indices": [1]},
    "codegen": {"rotary_dim": 4},
    "cohere": {"use_qk_norm": True},
    "cohere2": _WINDOWS,
    "deepseek_v2": _LATENT | {"rope_parameters": _YARN},
    "deepseek_v3": _LATENT | {"rope_parameters": _YARN},
    "deepseek_v32": _SPARSE,
    "ernie4_5_moe": {"moe_num_experts": 4},
    "exaone4": _WINDOWS,
    "falcon_h1": {
        "mamba_d_ssm": 64,
        "ssm_out_multiplier": 0.7,
        "attention_out_multiplier": 0.9,
        "key_multiplier": 0.4,
    },
    "gemma3_text": _WINDOWS,
    "gemma3n_text": _SMALL_GEMMA | {"activation_sparsity_pattern": [0.0] * 5, "laurel_rank": 4},
    "gemma4": _GEMMA4 | _SMALL_GEMMA | {"use_double_wide_mlp": True},
    # As in the large models, which have neither.
    "gemma4_text": _GEMMA4
    | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 2},
    "glm4_moe": {"use_qk_norm": True, "attention_bias": True},
    "glm_moe_dsa": _SPARSE,
    "gpt_neo": {"attention_types": [[["global", "local", "global"], 1]], "window_size": 6},
    "gptj": {"rotary_dim": 4},
    "granite": _SCALED,
    "granitemoe": _SCALED,
    "granitemoehybrid": _HYBRID
    | _SCALED
    | {
        "position_embedding_type": "nope",
        "layer_types": ["mamba", "attention", "mamba", "attention", "mamba"],
    },
    "hunyuan_v1_dense": {"head_dim": 8},
    "jamba": {
        "num_hidden_layers": 4,
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "use_mamba_kernels": False,
    },
    "lfm2": _CONVOLUTIONS,
    "lfm2_moe": _CONVOLUTIONS,
    "llama": {"rope_parameters": _LLAMA3},
    "mllama": {"num_hidden_layers": 5, "cross_attention_layers": [1, 4], "rope_parameters": _LLAMA3},
    "nemotron_h": {
        "layers_block_type": ["mamba", "mlp", "attention", "mamba", "attention", "moe"],
        "use_mamba_kernels": False,
    },
    "olmo3": _WINDOWS,
    "olmo_hybrid": _HYBRID | {"linear_num_key_heads": HEADS},
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_next": _HYBRID,
    "smollm3": {"no_rope_layer_interval": 2},
}
# Families that are published with an encoder of images: the type of their text model, and a tiny encoder.
_ENCODER = {"hidden_size": 16, "intermediate_size": 16}
_MULTIMODAL = {
    "gemma4": (
        "gemma4_text",
        _ENCODER | {"num_hidden_layers": 1, "head_dim": 8, "position_embedding_size": 8},
    ),
    "mllama": (
        "mllama_text_model",
        _ENCODER
        | {"num_hidden_layers": 1, "num_global_layers": 1, "attention_heads": 2, "image_size": 14}
        | {"intermediate_layers_indices": [0], "vision_output_dim": 32},
    ),
    "qwen3_5": (
        "qwen3_5_text",
        _ENCODER | {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "patch_size": 2},
    ),
}


def config(family, **overrides):
    """A family's tiny config."""
    if family in ("deepseek_v32", "glm_moe_dsa") and "deepseek_v32" not in hf.CONFIG_MAPPING:
        pytest.skip("This transformers lacks DeepSeek V3.2, and its GLM's sparse attention is not causal.")
    if family == "nemotron_h" and Version(hf.__version__) < Version("5.15"):
        pytest.skip(
            "This transformers gives wrong logits for Nemotron-H, after its first chunk and with padding."
        )
    text, encoder = _MULTIMODAL.get(family, (family, None))
    kind = hf.CONFIG_MAPPING[text]
    known = kind().to_dict()
    settings = {name: value for value, names in _SETTINGS.items() for name in names.split() if name in known}
    settings |= {"vocab_size": len(tiny.tokenizer()), "bos_token_id": 1} | _OWN.get(family, {}) | overrides
    settings = copy.deepcopy(settings)  # A config writes to the dictionaries that it is given.
    if encoder is None:
        return kind(**settings)
    return hf.CONFIG_MAPPING[family](text_config=settings, vision_config=dict(encoder))


def save(family, folder, **overrides):
    """Save a family's model, with the tokenizer of `tiny`."""
    maker = hf.AutoModelForImageTextToText if family in _MULTIMODAL else hf.AutoModelForCausalLM
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = maker.from_config(config(family, **overrides))
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):  # Gemma 4 scales each block's output.
            buffer.fill_(0.8)
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


def plain(folder, **options):
    """The saved model in plain transformers."""
    is_multimodal = hf.AutoConfig.from_pretrained(folder).model_type in _MULTIMODAL
    maker = hf.AutoModelForImageTextToText if is_multimodal else hf.AutoModelForCausalLM
    return maker.from_pretrained(folder, **options).eval()
