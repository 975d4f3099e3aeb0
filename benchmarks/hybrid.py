"""A sweep and boosted decoding against plain transformers, with random weights at the shape of Qwen3.5-0.8B."""

import dataclasses
import statistics

import common
import torch
import transformers as hf

import instrlens as il
from instrlens.experiment import NextLogits, Patch, run

args = common.arguments(__doc__, pairs=4, rows=8, tokens=16, repeats=3)
SHAPE = {"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24, "tie_word_embeddings": True}
HEADS = {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16}
torch.manual_seed(0)
torch.set_grad_enabled(False)
network = hf.AutoModelForCausalLM.from_config(hf.Qwen3_5TextConfig(**SHAPE, **HEADS), dtype=args.dtype).eval()
tokenizer = hf.AutoTokenizer.from_pretrained(args.model)  # `--model` gives only this.
model = il.Lens(network.to(args.device), tokenizer=tokenizer)
print(f"# {model}, {network.num_parameters() / 1e6:.0f}M weights, {torch.get_num_threads()} threads")

candidates = list(il.datasets.key_value(n=40 * args.pairs))
lengths = [len(il.encode(model, pair.base).tokens) for pair in candidates]
usual = [pair for pair, length in zip(candidates, lengths, strict=True) if length == statistics.mode(lengths)]
# Random weights pass no screening, and give no word to follow to its end.
pairs = [dataclasses.replace(pair, base_answer=[1], source_answer=[2]) for pair in usual[: args.pairs]]
base = torch.stack([il.encode(model, pair.base).tokens for pair in pairs])
source = torch.stack([il.encode(model, pair.source).tokens for pair in pairs])
keyword = il.encode(model, pairs[0].base).spans["instruction"].indices
SPANS = ("keyword", "content_control", "answer_bottleneck")
FEW = (2, 11, 20)


def last_logits(tokens):
    return network(tokens, logits_to_keep=1, use_cache=False).logits[:, -1]


def hook_loop():
    """The seconds of the whole loop, from those of its clean runs and a few patched ones, and the patched logits."""
    donors = {}

    def keep(block, inputs):
        donors[block] = inputs[0][:, keyword]

    def put(block, inputs):
        inputs[0][:, keyword] = donors[block]

    def clean():
        last_logits(base)
        hooks = [block.register_forward_pre_hook(keep) for block in network.model.layers]
        last_logits(source)
        for hook in hooks:
            hook.remove()

    def patched(layer):
        with network.model.layers[layer].register_forward_pre_hook(put):
            return last_logits(base)

    clean_seconds, _ = common.timed(clean)
    seconds, logits = common.timed(lambda: torch.stack([patched(layer) for layer in FEW], dim=1))
    return clean_seconds + seconds * len(SPANS) * model.n_layers / len(FEW), logits


def sweep():
    patches = [Patch(span, layer) for span in SPANS for layer in range(model.n_layers)]
    return run(model, pairs, patches, NextLogits(), scoring=None, progress=False)


prompts = [il.encode(model, pair.base) for pair in usual[: args.rows]]
boost = il.HeadBoost(torch.randn(len(model.attention_layers), model.n_heads), layer_kinds=model.layer_kinds)


def unsteered(count):
    tokens = torch.stack([prompt.tokens for prompt in prompts])
    network.generate(
        tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=count, min_new_tokens=count
    )


def boosted(count):
    replies = il.generate(model, prompts, steer=boost, max_new_tokens=count, progress=False)
    assert all(len(reply.tokens) == count for reply in replies)


def decoding_seconds(write):
    """Those of the new tokens after the first, which leaves out the reading of the prompts."""
    return common.timed(lambda: write(1 + args.tokens))[0] - common.timed(lambda: write(1))[0]


il.generate(model, prompts[0], max_new_tokens=1)  # The self-check runs once.
loop_seconds, expected = hook_loop()
seconds, found = common.timed(sweep)
difference = (torch.from_numpy(found.values()[:, FEW]) - expected.float().cpu()).abs().max()
print(f"{len(pairs)} pairs of {base.shape[1]} tokens, on the {found.path} path")
print(f"three spans: loop {loop_seconds:.0f} s, ours {seconds:.1f} s, {loop_seconds / seconds:.1f}x")
print(f"largest difference from the loop's logits: {difference:.1e}", flush=True)
ratios = [decoding_seconds(unsteered) / decoding_seconds(boosted) for _ in range(args.repeats)]
print(
    f"boosted decoding of {len(prompts)} rows, against unsteered transformers:",
    *(f"{one:.2f}" for one in ratios),
)
