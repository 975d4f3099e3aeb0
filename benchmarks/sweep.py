"""find_onset against a batched run_with_hooks loop, and an nnsight loop if nnsight is installed.

Both sides multiply matrices with torch's default kernels, but for the one case that names oneDNN.
`--only screening` times just the sweep of three spans with its screening.
"""

import dataclasses
import importlib.util
import statistics
import sys
from unittest import mock

import common
import torch

import instrlens as il
from instrlens.models import cpu_linear
from instrlens.prompts import spellings

args = common.arguments(__doc__, pairs=6, failing=10, long_pairs=2, content=500, only="")
if args.only not in ("", "screening"):
    sys.exit('--only takes "screening".')
HAS_ONEDNN = cpu_linear.HAS_ONEDNN
cpu_linear.HAS_ONEDNN = False
model = common.load(args)
LAYERS = range(model.cfg.n_layers)
torch.set_grad_enabled(False)


def screened(pairs, n):
    """The first `n` pairs that pass screening, and those that fail before them."""
    result = il.find_onset(
        model, pairs, spans=["content_control"], scoring="choice", max_pairs=n, progress=False
    )
    return [pairs[index] for index in result.pair_indices], [pairs[drop.index] for drop in result.drops]


def of_one_length(pairs):
    lengths = [len(il.encode(model, pair.base).tokens) for pair in pairs]
    return [
        pair for pair, length in zip(pairs, lengths, strict=True) if length == max(lengths, key=lengths.count)
    ]


def with_content(pair, index, place):
    """Content "before" or "after" the keyword. Each pair gets its own, so that none of it is shared."""
    text = f"{index}." + "".join(
        f" Day {day + index} was quiet and the road was long." for day in range(args.content)
    )
    content = model.tokenizer.decode(
        model.tokenizer(text, add_special_tokens=False)["input_ids"][: args.content]
    )
    base, source = (
        f"{content}\n{text}" if place == "before" else text.replace("[/INSTR]", f"[/INSTR]\n{content}")
        for text in (pair.base, pair.source)
    )
    return dataclasses.replace(pair, base=base, source=source)


def with_ids(pair):
    """The pair with each answer's first tokens as ids. Like the loop, a sweep then follows no answer to its end."""
    base, source = (
        sorted({tokens[0] for tokens in spellings(model.tokenizer, answer)})
        for answer in (pair.base_answer, pair.source_answer)
    )
    return dataclasses.replace(pair, base_answer=base, source_answer=source)


def batch(pairs):
    prompts = [il.encode(model, pair.base) for pair in pairs]
    base = torch.stack([prompt.tokens for prompt in prompts])
    source = torch.stack([il.encode(model, pair.source).tokens for pair in pairs])
    keyword = prompts[0].spans["instruction"].indices
    return base, source, {"keyword": keyword, "content_control": [keyword[0] - 15], "answer_bottleneck": [-1]}


def hook_loop(base, source, spans, layers):
    """Seconds for the clean runs, and each span's seconds and logits."""

    def clean():
        model(base)
        return model.run_with_cache(source, names_filter=lambda name: name.endswith("hook_resid_pre"))[1]

    def patched(layer, positions):
        name = f"blocks.{layer}.hook_resid_pre"

        def patch(resid, hook):
            resid[:, positions] = cache[name][:, positions]
            return resid

        return model.run_with_hooks(base, fwd_hooks=[(name, patch)])[:, -1].clone()

    seconds, cache = common.timed(clean)
    return seconds, {
        name: common.timed(lambda at=at: torch.stack([patched(i, at) for i in layers]))
        for name, at in spans.items()
    }


def fast(pairs, spans):
    return common.timed(lambda: il.find_onset(model, pairs, spans=spans, scoring="choice", progress=False))


def largest_difference(result, pairs, loop, layers):
    worst = 0.0
    for name, (_, logits) in loop.items():
        for row, at in enumerate(result.pair_indices):
            answers = (pairs[at].source_answer, pairs[at].base_answer)
            theirs, ours = (logits[:, at, list(ids)].amax(1).float().cpu().numpy() for ids in answers)
            worst = max(worst, abs(theirs - ours - result.curves[name].logit_diff[row, layers]).max())
    return worst


def nnsight_loop(base, source, positions, layers):
    """Seconds for the clean runs and for the patched ones, and the patched logits."""
    from nnsight import TransformersModel

    options = {"device": base.device, "dtype": il.Lens(model).dtype}
    traced = TransformersModel(args.model, task="text-generation", dispatch=True, **options)
    blocks = traced.model.layers
    donors = {}

    def clean():
        with traced.trace(base, logits_to_keep=1):
            pass
        with traced.trace(source, logits_to_keep=1):
            for layer in LAYERS:
                donors[layer] = blocks[layer].input[:, positions].save()

    def patched(layer):
        with traced.trace(base, logits_to_keep=1):
            blocks[layer].input[:, positions] = donors[layer]
            logits = traced.lm_head.output[:, -1].save()
        return logits

    clean()
    return common.timed(clean)[0], *common.timed(lambda: torch.stack([patched(layer) for layer in layers]))


def report(title, loop_seconds, fast_seconds):
    print(
        f"{title}: loop {loop_seconds:.1f} s, find_onset {fast_seconds:.2f} s, {loop_seconds / fast_seconds:.1f}x"
    )


candidates = of_one_length(list(il.datasets.key_value(n=40 * args.pairs)))
pairs, _ = screened(candidates, args.pairs)
mixed = sorted(pairs + screened(candidates, 2 * args.pairs)[1][: args.failing], key=candidates.index)
base, source, spans = batch(pairs)
by_id = list(map(with_ids, pairs))
model(base)
assert fast(by_id, ["content_control"])[1].n_pairs == len(pairs)
print(f"{len(pairs)} pairs of {base.shape[1]} tokens, alone and among {len(mixed)}")

# The machine's speed drifts, so the two sides take turns. Each round times one span of the loop, since all
# spans cost it the same, and over the rounds every pass of the loop is timed.
loop, rounds = {}, []
for name, positions in spans.items():
    clean, found = hook_loop(base, source, {name: positions}, LAYERS)
    loop |= found
    screening, _ = hook_loop(*batch(mixed)[:2], {}, LAYERS)
    patching = found[name][0]
    cases = {"with screening": (screening + 3 * patching, fast(mixed, list(spans))[0])}
    if HAS_ONEDNN:
        with mock.patch.object(cpu_linear, "HAS_ONEDNN", True):
            cases["with screening and oneDNN"] = (screening + 3 * patching, fast(mixed, list(spans))[0])
    if not args.only:
        plain_seconds, result = fast(by_id, list(spans))
        cases["three spans"] = (clean + 3 * patching, fast(pairs, list(spans))[0])
        cases["three spans, answers as token ids"] = (clean + 3 * patching, plain_seconds)
        cases["keyword alone"] = (clean + patching, fast(pairs, ["keyword"])[0])
    rounds.append(cases)
for case in rounds[0]:
    times = sorted((one[case] for one in rounds), key=lambda both: both[0] / both[1])
    report(f"{case}, the median of {[round(slow / quick, 1) for slow, quick in times]}", *times[1])
if args.only:
    sys.exit()
seconds = statistics.median(one["three spans"][1] for one in rounds)
print(
    f"largest difference from the loop's logit differences: {largest_difference(result, by_id, loop, LAYERS):.1e}"
)

with torch.profiler.profile() as profile:
    il.find_onset(model, pairs, scoring="choice", progress=False)
times = {event.key: event.self_cpu_time_total for event in profile.key_averages()}
products = sum(
    took for key, took in times.items() if key.endswith(("::mm", "::bmm", "::addmm", "::_linear_pointwise"))
)
print(f"matrix products: {products / sum(times.values()):.0%} of the time in torch operators")

few = list(LAYERS)[:: len(LAYERS) // 3][:3]
if importlib.util.find_spec("nnsight"):
    clean, took, logits = nnsight_loop(base, source, spans["keyword"], few)
    report(
        f"nnsight, three spans, scaled from {len(few)} passes",
        clean + took * 3 * len(LAYERS) / len(few),
        seconds,
    )
    print(
        f"largest difference of nnsight from the hook loop: {(logits - loop['keyword'][1][few]).abs().max():.1e}"
    )

for place in ("before", "after"):
    lengthened = [with_content(pair, at, place) for at, pair in enumerate(candidates)]
    pairs, _ = screened(lengthened, args.long_pairs)
    base, source, spans = batch(pairs)
    print(
        f"{len(pairs)} pairs of {base.shape[1]} tokens; {len(few)} passes of the loop are timed, and scaled"
    )
    clean, loop = hook_loop(base, source, {"keyword": spans["keyword"]}, few)
    seconds, _ = fast(pairs, list(spans))
    report(f"content {place} the keyword", clean + loop["keyword"][0] * 3 * len(LAYERS) / len(few), seconds)
    pairs = list(map(with_ids, pairs))
    result = il.find_onset(model, pairs, spans=["keyword"], layers=few, scoring="choice", progress=False)
    worst = largest_difference(result, pairs, loop, few)
    print(f"largest difference from the loop's logit differences: {worst:.1e}")
