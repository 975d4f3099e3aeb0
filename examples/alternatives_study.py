"""A default fit beside the other ways to have a model keep a rule. Run safe_fit_study.py first, for its tables."""

import argparse
from pathlib import Path

from safe_fit_study import ANSWERS, NEW, RULES, USUAL, counts, prompts, replies

import instrlens as il
from instrlens.scoring import checked_questions, find_answer

VALIDATION = checked_questions(None)[:24]
CONSTANTS = {
    "InstABoost": [il.InstABoost(bias) for bias in (1.0, 2.0, 3.0)],
    "guidance": [il.Guidance(scale) for scale in (1.5, 2.0, 3.0)],
    "V-Steer": [il.VSteer(scale) for scale in (1.5, 2.5, 3.5)],
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--rules", nargs="+", default=USUAL, choices=list(RULES))
parser.add_argument("--seed", type=int, default=1)
parser.add_argument(
    "--seconds", type=float, required=True, help="How long the LoRA trains: as long as a fit took."
)
parser.add_argument("--tables", type=Path, default=Path("out/safe_fits"))
args = parser.parse_args()
model = il.load(args.model)


def with_examples(name, requests):
    shown = [{"role": "system", "content": RULES[name][0]}]
    for request, reply in zip(ANSWERS, replies(name), strict=True):
        shown += [{"role": "user", "content": request}, {"role": "assistant", "content": reply}]
    return [il.Chat([*shown, {"role": "user", "content": request}]) for request in requests]


def way(name, steer=None, on=model, layout=prompts):
    """A function from requests to their answers."""
    return lambda requests, tokens=64: il.generate(
        on, layout(name, requests), steer=steer, max_new_tokens=tokens, progress=False
    )


def best(name, ways):
    """The way with the most validation replies that keep the rule and are right, and then that keep it."""

    def passes(setting):
        answers = ways[setting]([question.request for question in VALIDATION], 32)
        kept = [RULES[name][2](answer.text.strip()) and not answer.flags for answer in answers]
        right = [bool(find_answer(one, answer.text)) for one, answer in zip(VALIDATION, answers, strict=True)]
        return sum(map(min, kept, right)), sum(kept)

    setting = max(ways, key=passes)
    return setting, ways[setting]


for name in args.rules:
    path = args.tables / Path(args.model).name / f"{name}-{args.seed}.safetensors"
    lora = il.train_lora(
        model, prompts(name, ANSWERS), replies(name), args.seconds, learning_rate=2e-4, seed=args.seed
    )
    print(
        f"{name}: the table's file has {path.stat().st_size} bytes, and the LoRA's matrices {lora.n_bytes}."
    )
    ways = {
        "the instruction alone": ("", way(name)),
        "examples in the prompt": ("", way(name, layout=with_examples)),
        "a LoRA": best(name, {scale: way(name, on=lora.scaled(scale).model) for scale in (0.5, 0.75, 1)}),
        **{label: best(name, {one: way(name, one) for one in steers}) for label, steers in CONSTANTS.items()},
        "the table": ("", way(name, il.load_method(path))),
    }
    for label, (setting, answer) in ways.items():
        kept, right = counts(name, answer(NEW))
        print(f"{name}, {label} {setting}: kept {kept}, right {right}, of {len(NEW)}", flush=True)
