"""Follow key_value from its onset to the heads that carry it, and set those beside the heads that HeadBoost raises.

Each result is kept in --out, so a rerun does only what is missing. docs/findings_mechanism.md has the findings.
"""

import argparse
from pathlib import Path

from scipy.stats import spearmanr

import instrlens as il

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
parser.add_argument("--out", type=Path, default=Path("out/onset_to_heads"))
args = parser.parse_args()
model = il.load(args.model)


def kept(name, compute):
    path = args.out / f"{name}.json"
    if not path.exists():
        compute().save(path)
    print(result := il.load_result(path), end="\n\n", flush=True)
    return result


dataset = il.datasets.key_value(n=128)
usable = [
    dataset[at] for at in kept("screening", lambda: il.screen(model, dataset, max_pairs=24)).pair_indices
]
pairs, others = (il.datasets.Dataset(some, name="key_value") for some in (usable[:16], usable[16:]))

onset = kept("onset", lambda: il.find_onset(model, pairs, spans=["keyword"], layers="search"))
kept("lens", lambda: il.logit_lens(model, pairs))
heads = kept("heads", lambda: il.patch_sites(model, pairs))
kept("direct", lambda: il.patch_sites(model, pairs[:8], receiver="logits"))
kept("faithfulness", lambda: il.faithfulness(model, others, heads.top(16)))

if not (path := args.out / "boost.safetensors").exists():
    taught = il.datasets.key_value(n=32, seed=1)
    prompts = [prompt for pair in taught for prompt in (pair.base, pair.source)]
    answers = [answer for pair in taught for answer in (pair.base_answer, pair.source_answer)]
    il.HeadBoost.fit(model, prompts, answers, max_harm=None, steps=24, end_turn=False).save(path)
boost = il.load_method(path).transferable()  # The screening below has other keywords.
print(boost, f"with a held-out loss from {boost.losses[0]:.2f} to {min(boost.losses):.2f}")
print(
    "Most raised:",
    boost.top(16),
    "\nAlso among patching's first 16:",
    set(boost.top(16)) & set(heads.top(16)),
)
print("Rank correlation:", spearmanr(boost.bias.flatten(), heads.effect.ravel()).statistic)
kept("faithfulness of the raised heads", lambda: il.faithfulness(model, others, boost.top(16)))
for name, steer in {"unsteered": None, "boosted": boost}.items():
    kept(
        f"screening {name}",
        lambda steer=steer: il.screen(model, il.datasets.key_value(n=24, seed=2), steer=steer),
    )
