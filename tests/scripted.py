"""A model that says what it is told to: each token decides the next one."""

import tiny
import torch
import transformers as hf

import instrlens as il


def model(*chains, template=tiny.CHAT, special=(), added=()):
    """In each chain of texts, every token is followed by the next. Any other token is followed by the EOS."""
    tokenizer = tiny.tokenizer(template)
    tokenizer.add_tokens(list(special), special_tokens=True)
    tokenizer.add_tokens(list(added))
    size = len(tokenizer) + len(tokenizer) % 2
    config = hf.LlamaConfig(
        vocab_size=size,
        hidden_size=size,
        intermediate_size=4,
        num_hidden_layers=2,
        num_attention_heads=1,
        bos_token_id=1,
        eos_token_id=0,
        initializer_range=0.002,
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = hf.LlamaForCausalLM(config).eval()
    follows = torch.zeros(size, size)
    follows[0] = 0.5
    for chain in chains:
        tokens = [token for text in chain for token in tokenizer.encode(text)]
        follows[tokens[1:], tokens[:-1]] = 1
    network.model.embed_tokens.weight.data = torch.eye(size)
    network.lm_head.weight.data = follows
    return il.Lens(network, tokenizer=tokenizer)
