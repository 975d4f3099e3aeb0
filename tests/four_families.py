"""Tiny models of four families, each in a `Lens` and as plain transformers for hand-written hooks."""

import functools

import families
import tiny
import torch
import transformers as hf

import instrlens as il

# Grouped queries; learned positions; a sliding window with soft caps; and a hybrid.
NAMES = ["llama", "gpt2", "gemma2", "qwen3_5"]


@functools.cache
def both(family, seed=0):
    """Two models with the same weights. The second has eager attention, and instrlens never sees it."""
    if family in tiny.FAMILIES:
        kind, settings = tiny.FAMILIES[family]
        ids = {"vocab_size": len(tiny.tokenizer()), "bos_token_id": 1, "eos_token_id": 0, "pad_token_id": 0}
        make_config = functools.partial(
            kind, **ids, **settings, initializer_range=0.2, tie_word_embeddings=False
        )
    else:
        make_config = functools.partial(families.config, family)
    made = []
    for _ in range(2):
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            made.append(
                hf.AutoModelForCausalLM.from_config(make_config(), attn_implementation="eager").eval()
            )
    return il.Lens(made[0], tokenizer=tiny.tokenizer()), made[1]
