"""Tiny random models of every supported family, with a tokenizer made on the spot."""

import os
from importlib.metadata import version

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

LEGACY = version("transformer-lens").startswith("3.")
CHAT = (
    "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
WORDS = (
    "red blue green gold cat dog fox owl sun moon rain snow pick name color animal first last say the "
    "word answer now user system assistant field rule be brief please is a of and then"
).split()
LAYERS, HEADS, WINDOW = 4, 4, 6

_SIZE = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
}
_GROUPED = _SIZE | {"num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 256}
_MIXED = ["sliding_attention", "full_attention"] * 2
FAMILIES = {
    "llama": (hf.LlamaConfig, _GROUPED),
    "mistral": (hf.MistralConfig, _GROUPED | {"sliding_window": WINDOW}),
    "gemma2": (
        hf.Gemma2Config,
        _GROUPED
        | {"sliding_window": WINDOW, "query_pre_attn_scalar": 6}
        | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 5.0},
    ),
    "gemma3": (
        hf.Gemma3TextConfig,
        _GROUPED | {"sliding_window": WINDOW, "layer_types": _MIXED, "query_pre_attn_scalar": 6},
    ),
    "qwen3": (hf.Qwen3Config, _GROUPED),
    "neox": (hf.GPTNeoXConfig, _SIZE | {"max_position_embeddings": 256}),
    "gpt2": (hf.GPT2Config, {"n_embd": 32, "n_layer": LAYERS, "n_head": HEADS, "n_positions": 256}),
}
OTHERS = {
    "phi3": (hf.Phi3Config, _GROUPED),
    "qwen2": (hf.Qwen2Config, _GROUPED),
    "bloom": (hf.BloomConfig, {"hidden_size": 32, "n_layer": LAYERS, "n_head": HEADS}),
    "opt": (
        hf.OPTConfig,
        {"hidden_size": 32, "ffn_dim": 48, "num_hidden_layers": 4, "num_attention_heads": 4},
    ),
    "mamba": (hf.MambaConfig, {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4}),
}
HOOKED = {
    "hooked-gpt2": {"act_fn": "gelu_new", "normalization_type": "LN"},
    "hooked-gemma": {
        "act_fn": "silu",
        "normalization_type": "RMS",
        "gated_mlp": True,
        "positional_embedding_type": "rotary",
        "n_key_value_heads": 2,
        "use_local_attn": True,
        "window_size": WINDOW,
        "attn_types": ["local", "global"] * 2,
        "attn_scores_soft_cap": 3.0,
        "output_logits_soft_cap": 5.0,
        "use_qk_norm": True,
    },
}
BRIDGES = ["llama"] if LEGACY and not os.environ.get("INSTRLENS_SLOW") else FAMILIES
MODELS = [*BRIDGES, *(HOOKED if LEGACY else ())]


def tokenizer(template=CHAT):
    """Byte-level BPE in which each of WORDS is one token, with or without a leading space."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=1000,
        special_tokens=["<eos>", "<bos>", "<|start|>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator([f"{word} {word}" for word in WORDS], trainer)
    made = hf.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<bos>", eos_token="<eos>", pad_token="<eos>"
    )
    made.chat_template = template
    return made


def _prefer_words(tok):
    texts = [tok.decode([token]).strip() for token in range(len(tok))]
    return torch.tensor([1.0 if text.isascii() and text.isalpha() else 0.1 for text in texts])


def save(family, folder, **overrides):
    """Weights are large enough that attention is far from uniform and patches move the logits."""
    tok = tokenizer()
    config_class, settings = (FAMILIES | OTHERS)[family]
    ids = {"vocab_size": len(tok), "bos_token_id": 1, "eos_token_id": 0, "pad_token_id": 0}
    config = config_class(
        **ids | settings | {"initializer_range": 0.2, "tie_word_embeddings": False} | overrides
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = hf.AutoModelForCausalLM.from_config(config)
    model.get_output_embeddings().weight.data.mul_(_prefer_words(tok)[:, None])
    model.save_pretrained(folder)
    tok.save_pretrained(folder)
    return str(folder)


def hooked(name, **overrides):
    from transformer_lens import HookedTransformer, HookedTransformerConfig

    tok = tokenizer()
    size = {"n_layers": LAYERS, "d_model": 32, "n_ctx": 256, "d_head": 8, "n_heads": HEADS, "d_mlp": 48}
    settings = size | HOOKED[name] | {"d_vocab": len(tok), "initializer_range": 0.2, "seed": 0} | overrides
    with torch.random.fork_rng():
        model = HookedTransformer(HookedTransformerConfig(**settings, device="cpu"))
    model.unembed.W_U.data.mul_(_prefer_words(tok))
    model.tokenizer = tok
    return model.eval()
