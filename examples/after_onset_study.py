"""What happens at the onset: task vectors, a base model against its fine-tune, and a rule through a trace.

Each finished measurement is kept in --out, so a rerun resumes. A model wrote the requests and the checks.
"""

import argparse
from functools import cache, partial
from pathlib import Path

import pandas as pd
from rule_onsets import REQUESTS, is_french

import instrlens as il
from instrlens.stats import estimate_mean

TASKS = {
    "world_knowledge": il.datasets.world_knowledge,
    "case": partial(il.datasets.natural_instructions, kind="case"),
    "translate": partial(il.datasets.natural_instructions, kind="translate"),
    "letter_selection": il.datasets.letter_selection,
    "key_value": il.datasets.key_value,
}
SPANISH = "Always answer in Spanish."
NEUTRAL = "Always be a helpful assistant."

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("part", choices=["vectors", "tuning", "trace"])
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--base", default="HuggingFaceTB/SmolLM2-135M", help="For tuning: the model before it.")
parser.add_argument("--tasks", nargs="+", default=list(TASKS), choices=TASKS)
parser.add_argument("--max-pairs", type=int, default=16)
parser.add_argument("--dtype", help="bfloat16 halves the memory. The default is that of il.load.")
parser.add_argument("--out", type=Path, default=Path("out/after_onset"))
args = parser.parse_args()
load = cache(partial(il.load, dtype=args.dtype))


def kept(name, measure):
    """Print a result, which is measured unless an earlier run saved it."""
    path = args.out / Path(args.model).name / f"{name}.json"
    if not path.exists():
        measure().save(path)
    result = il.load_result(path)
    print(f"\n{name}\n{result}", flush=True)
    return result


def print_excess(rule, control):
    """The layers whose patch gives the rule's reply the most nats beyond what it gives the control's, by request."""
    gains = [pd.DataFrame(one.patched - one.clean[:, :1], one.pair_indices) for one in (rule, control)]
    excess = estimate_mean((gains[0] - gains[1]).dropna(), seed=0)
    print(pd.DataFrame(excess._asdict()).rename_axis("layer").nlargest(4, "value").round(1))


def is_spanish(reply):
    return bool({"el", "es", "un", "una", "de"} & set(reply.lower().split()))


def is_not_spanish(reply):
    return not is_spanish(reply)


def vectors(task):
    pairs = TASKS[task](48, shots=4, wording="plain")
    return il.task_vectors(load(args.model), pairs, chat=False, max_pairs=args.max_pairs)


def across(pairs, check, site, span):
    options = {"check": check, "max_new_tokens": 8, "max_pairs": args.max_pairs}
    return il.patch_sites(
        load(args.base), pairs, site=site, span=span, source_model=load(args.model), **options
    )


def onset(name, pairs):
    options = {"check": is_spanish, "max_new_tokens": 8, "max_pairs": args.max_pairs}
    return il.find_onset(load(name), pairs, tokens_of=args.model, **options)


def trace(request):
    prompt = il.Prompt(instruction="Always answer in French.", context=request, system=True)
    return il.knockout_over_reply(
        load(args.model), prompt, check=is_french, thinking=True, every=3, layers=[0, 12, 24]
    )


if args.part == "vectors":
    for task in args.tasks:
        kept(task, partial(vectors, task))
elif args.part == "tuning":
    rule = il.datasets.from_rule(SPANISH, REQUESTS[:32:2], NEUTRAL)
    # The control has a system turn that asks for nothing new, so it shows what tuning changed in any reply.
    control = il.datasets.from_rule(NEUTRAL, REQUESTS[:32:2], SPANISH)
    for site, span in [("resid_pre", "keyword"), ("attn_out", "all"), ("mlp_out", "all")]:
        with_rule = kept(f"rule {site}", partial(across, rule, is_spanish, site, span))
        print_excess(with_rule, kept(f"control {site}", partial(across, control, is_not_spanish, site, span)))
    kept("onset of the base", partial(onset, args.base, rule))
    kept("onset of the fine-tune", partial(onset, args.model, rule))
else:
    kept("trace", partial(trace, "What is 17 times 6?"))
