"""task_vectors against a batched run_with_hooks loop that gives the same figure: the keyword's flips and the crossings.

Both sides multiply matrices with torch's default kernels. Answers are their first tokens, which is all that the loop
reads. The prompts of a batch are padded on the right.
"""

import dataclasses

import common
import torch

import instrlens as il
from instrlens.models import cpu_linear

args = common.arguments(__doc__, pairs=8, shots=6, timed_layers=2)
cpu_linear.HAS_ONEDNN = False
model = common.load(args)
DEPTH = model.cfg.n_layers
torch.set_grad_enabled(False)


def with_ids(pair):
    base, source = (
        model.tokenizer.encode(f" {answer}", add_special_tokens=False)[0]
        for answer in (pair.base_answer, pair.source_answer)
    )
    return dataclasses.replace(pair, base_answer=base, source_answer=source)


drawn = [with_ids(pair) for pair in il.datasets.world_knowledge(64, shots=args.shots, wording="plain")]
usable = il.screen(model, drawn, max_pairs=args.pairs, chat=False, progress=False).pair_indices
pairs = [drawn[index] for index in usable]


def ours(layer):
    return il.task_vectors(model, pairs, layer=layer, chat=False, progress=False)


seconds, result = min((common.timed(lambda: ours(None)) for _ in range(2)), key=lambda timed: timed[0])
assert result.n_pairs == len(pairs)

batches = {
    side: il.pad_batch([il.encode(model, getattr(pair, side), chat=False) for pair in pairs], side="right")
    for side in ("base", "source")
}
rows = torch.arange(len(pairs))
last = batches["base"].attention_mask.sum(dim=1) - 1
keyword = torch.stack([prompt.spans["instruction"].mask for prompt in batches["base"].prompts])


def clean():
    return {
        side: model.run_with_cache(batch.tokens, names_filter=lambda name: name.endswith("hook_resid_pre"))[1]
        for side, batch in batches.items()
    }


def top_tokens(layer):
    """The next token with the keyword patched from the source, and with the last token patched from the partner."""
    name = f"blocks.{layer}.hook_resid_pre"

    def patch_keyword(resid, hook):
        resid[keyword] = caches["source"][name][keyword]
        return resid

    def patch_last(resid, hook):
        resid[rows, last] = torch.stack([caches[side][name][at, last[at]] for at, side in result.partners])
        return resid

    return [
        model.run_with_hooks(batches["base"].tokens, fwd_hooks=[(name, patch)])[rows, last]
        .argmax(dim=-1)
        .tolist()
        for patch in (patch_keyword, patch_last)
    ]


def agrees(layer, flipped, crossed):
    flips = [top == pair.source_answer for top, pair in zip(flipped, pairs, strict=True)]
    outcomes = []
    for top, pair, (at, side) in zip(crossed, pairs, result.partners, strict=True):
        answers = [pair.base_answer, pair.source_answer, getattr(pairs[at], f"{side}_answer")]
        outcomes.append(answers.index(top) if top in answers else -1)
    return flips == result.onset.by_pair[:, layer].tolist() and outcomes == result.outcomes[:, layer].tolist()


cleaning, caches = common.timed(clean)
some = list(range(DEPTH))[3 * DEPTH // 4 :: -DEPTH // 6][: args.timed_layers]
patching, found = common.timed(lambda: [top_tokens(layer) for layer in some])
loop = cleaning + patching * DEPTH / len(some)
same = all(agrees(layer, *tops) for layer, tops in zip(some, found, strict=True))
print(
    f"{len(pairs)} pairs of {float(last.float().mean()) + 1:.0f} tokens: task_vectors(layer=None) {seconds:.1f} s"
)
print(f"the loop: {loop:.1f} s, scaled from {len(some)} layers, {loop / seconds:.1f}x; same outcomes: {same}")
print(
    f"with the two tests at one layer, which the loop lacks: {common.timed(lambda: ours(some[0]))[0]:.1f} s"
)
