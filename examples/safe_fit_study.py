"""Default fits of rules that cover every reply, tested on new questions. A model wrote the rules and replies."""

import argparse
import time
from pathlib import Path

import questions

import instrlens as il

# Each rule, with the form of its replies and its check.
RULES = {
    "opening": (
        "Begin every reply with the word Captain.",
        "Captain! {}",
        lambda reply: reply.startswith("Captain"),
    ),
    "brackets": ("Put every reply in square brackets.", "[{}]", lambda reply: reply[:1] + reply[-1:] == "[]"),
    "closing": (
        "End every reply with the word Over.",
        "{} Over.",
        lambda reply: reply.rstrip(".!").endswith("Over"),
    ),
    "tags": (
        "Put every reply between the tags <say> and </say>.",
        "<say>{}</say>",
        lambda reply: reply.startswith("<say>") and reply.endswith("</say>"),
    ),
}
USUAL = [
    "opening",
    "brackets",
    "closing",
]  # SmolLM2-360M-Instruct keeps the first unsteered, so it gets "tags".
ANSWERS = {
    "What is the capital of Italy?": "The capital of Italy is Rome.",
    "What is the opposite of hot?": "The opposite of hot is cold.",
    "What color is grass?": "Grass is green.",
    "What do bees make?": "Bees make honey.",
    "Who wrote Hamlet?": "Shakespeare wrote Hamlet.",
    "What is the largest planet?": "The largest planet is Jupiter.",
}
SHOWN = {*ANSWERS, "Which planet is the largest?"}
NEW = [question for question in questions.ANSWERS if question not in SHOWN]


def prompts(name, requests):
    return [il.Prompt(instruction=RULES[name][0], context=request, system=True) for request in requests]


def replies(name):
    return [RULES[name][1].format(answer) for answer in ANSWERS.values()]


def counts(name, answers):
    """How many answers to NEW are sound and keep the rule, and how many are right."""
    kept = sum(RULES[name][2](answer.text.strip()) and not answer.flags for answer in answers)
    return kept, sum(map(questions.is_right, NEW, (answer.text for answer in answers)))


def table(model, name, seed, path):
    """The default fit, which is made unless `path` holds it. None if there is no table within the budget."""
    if not path.exists():
        start = time.perf_counter()
        try:
            il.HeadBoost.fit(model, prompts(name, ANSWERS), replies(name), seed=seed, max_new_tokens=64).save(
                path
            )
        except il.FitError as error:
            print(error)
            return None
        print(f"The fit took {time.perf_counter() - start:.0f} s.")
    return il.load_method(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rules", nargs="+", default=USUAL, choices=list(RULES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument(
        "--out", type=Path, default=Path("out/safe_fits"), help="Tables are kept here, and reused."
    )
    args = parser.parse_args()
    model = il.load(args.model)
    for name in args.rules:
        asked = prompts(name, NEW)
        unsteered = counts(name, il.generate(model, asked))
        print(f"{name}, unsteered: kept and right, of {len(NEW)}:", *unsteered, flush=True)
        for seed in args.seeds:
            boost = table(model, name, seed, args.out / Path(args.model).name / f"{name}-{seed}.safetensors")
            if boost is not None:
                answers = il.generate(model, asked, steer=boost)
                print(f"{name}, seed {seed}: kept and right:", *counts(name, answers), flush=True)
