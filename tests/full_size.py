"""Random weights at the shape of Llama-3.1-8B."""

import torch
import transformers as hf

SHAPE = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 500000.0,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}


def save(folder, tokenizer, device="cuda"):
    """Write 16 GB in bfloat16. The model never writes a token that the tokenizer lacks, or a special one."""
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    with torch.random.fork_rng(), torch.device(device):
        torch.manual_seed(0)
        model = hf.AutoModelForCausalLM.from_config(hf.LlamaConfig(**SHAPE, **ids), dtype=torch.bfloat16)
    model.lm_head.weight.data[len(tokenizer) :] *= 0.1
    model.lm_head.weight.data[list(tokenizer.added_tokens_decoder)] *= 0.1
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
