"""What happens at the onset: task vectors, a base model against its fine-tune, and a rule through a trace.

Each finished measurement is kept in --out, so a rerun resumes. A model wrote the requests and the checks.
"""

import argparse
from functools import cache, partial
from pathlib import Path

import pandas as pd
from rule_onsets import REQUESTS, is_french

import instrlens as il
from instrlens.analyses.task_probes import instruction_of
from instrlens.experiment import LAST, SOURCE, SetResidual, WhichAnswer, run
from instrlens.stats import estimate_mean
from instrlens.steering import last_residuals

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


def pairs_of(task):
    return TASKS[task](48, shots=4, wording="plain")


def vectors(task):
    return il.task_vectors(load(args.model), pairs_of(task), chat=False, max_pairs=args.max_pairs)


def print_same_instruction(task, result):
    """A control of the window: patch from the next prompt that has the base's own instruction, and other answers."""
    pairs = [pairs_of(task)[index] for index in result.pair_indices]
    model = load(args.model)

    def instruction(prompt):
        return instruction_of(il.encode(model, prompt, chat=False), model.tokenizer)

    donors = {}
    for at, pair in enumerate(pairs):
        for other in pairs[at + 1 :] + pairs[:at]:
            for prompt, answer in ((other.base, other.base_answer), (other.source, other.source_answer)):
                is_new = answer not in (pair.base_answer, pair.source_answer)
                if is_new and instruction(prompt) == instruction(pair.base):
                    donors.setdefault(at, prompt)
    layer = result.layer
    [residuals] = last_residuals(model, list(donors.values()), [layer], chat=False)
    patch = SetResidual(LAST, layer, dict(enumerate(residuals)))
    answers = run(model, [pairs[at] for at in donors], [patch], WhichAnswer(), chat=False).values()
    moved = (result.outcomes[:, layer] == SOURCE).sum()
    print(
        f"At layer {layer} the other task is done in {moved} of {len(pairs)} pairs after the other instruction,"
    )
    print(f"and in {(answers == SOURCE).sum()} of {len(answers)} after the same one.", flush=True)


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
    options = {"thinking": True, "max_new_tokens": 400, "memory_mb": 3000}
    return il.knockout_over_reply(
        load(args.model), prompt, check=is_french, every=2, layers=[0, 12, 24], **options
    )


if args.part == "vectors":
    for task in args.tasks:
        result = kept(task, partial(vectors, task))
        if result.window:
            print_same_instruction(task, result)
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
    kept("trace", partial(trace, "What is the capital of Australia?"))
