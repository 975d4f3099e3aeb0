"""Tiny random models of many architectures, each built from its transformers config."""

import tiny
import torch
import transformers as hf

FAMILIES = """
apertus arcee bitnet bloom codegen cohere cohere2 deepseek_v2 deepseek_v3 deepseek_v32 ernie4_5 ernie4_5_moe
exaone4 falcon gemma gemma2 gemma3_text gemma4_text glm glm4 glm4_moe glm_moe_dsa gpt2 gpt_bigcode gpt_neo
gpt_neox gpt_oss gptj granite granitemoe helium hunyuan_v1_dense jamba lfm2 llama llama4_text mamba
minimax_m2 ministral3 mistral mixtral mpt nemotron olmo olmo2 olmo3 olmoe opt persimmon phi phi3 phimoe qwen2
qwen2_moe qwen3 qwen3_moe seed_oss smollm3 stablelm starcoder2 xglm
""".split()
LAYERS, HEADS = 3, 4

# Each family takes those of these settings that its config has.
_SETTINGS = {
    32: "hidden_size n_embd d_model word_embed_proj_dim",
    48: "intermediate_size intermediate_size_mlp ffn_dim ffn_hidden_size",
    16: "moe_intermediate_size shared_expert_intermediate_size kv_lora_rank q_lora_rank",
    LAYERS: "num_hidden_layers n_layer n_layers num_layers",
    HEADS: "num_attention_heads n_head n_heads num_heads attention_heads "
    "num_experts num_local_experts n_routed_experts",
    2: "num_key_value_heads num_experts_per_tok moe_k",
    1: "n_group topk_group first_k_dense_replace",
    8: "head_dim global_head_dim",
    6: "sliding_window",
    256: "max_position_embeddings n_positions max_seq_len",
    0.2: "initializer_range init_std",
    0: "eos_token_id pad_token_id",
}
_LATENT = {"qk_rope_head_dim": 8, "qk_nope_head_dim": 4, "v_head_dim": 6, "num_key_value_heads": HEADS}
_SPARSE = _LATENT | {"index_topk": 6, "index_n_heads": 8, "index_head_dim": 16}
_OWN = {
    "codegen": {"rotary_dim": 4},
    "deepseek_v2": _LATENT,
    "deepseek_v3": _LATENT,
    "deepseek_v32": _SPARSE,
    "ernie4_5_moe": {"moe_num_experts": 4},
    "gemma4_text": {"hidden_size_per_layer_input": 0},
    "glm_moe_dsa": _SPARSE,
    "gpt_neo": {"attention_types": [[["global", "local", "global"], 1]], "window_size": 6},
    "gptj": {"rotary_dim": 4},
    "granite": {"residual_multiplier": 0.4, "embedding_multiplier": 3.0, "attention_multiplier": 0.5},
    "hunyuan_v1_dense": {"head_dim": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "lfm2": {"full_attn_idxs": [1]},
}


def save(family, folder, **overrides):
    """Save a family's model, with the tokenizer of `tiny`."""
    kind, tokenizer = hf.CONFIG_MAPPING[family], tiny.tokenizer()
    known = kind().to_dict()
    settings = {name: value for value, names in _SETTINGS.items() for name in names.split() if name in known}
    settings |= {"vocab_size": len(tokenizer), "bos_token_id": 1} | _OWN.get(family, {}) | overrides
    with torch.random.fork_rng():
        torch.manual_seed(0)
        hf.AutoModelForCausalLM.from_config(kind(**settings)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def plain(folder, **options):
    """The saved model in plain transformers."""
    return hf.AutoModelForCausalLM.from_pretrained(folder, **options).eval()
