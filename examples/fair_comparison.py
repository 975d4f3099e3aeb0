"""Every method on the four rule tasks, with like budgets. Finished steps are kept in --out, so a rerun resumes."""

import argparse
from pathlib import Path

import numpy as np

import instrlens as il
from instrlens.stats.intervals import difference_interval

TASKS = ["privacy", "boundary", "tool_rules", "format"]
METHODS = (
    "none instruction repeated examples guidance instaboost gate spotlight pasta headboost kvboost "
    "random diffmean linear pcact pcdiff projection"
).split()

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--tasks", nargs="+", default=TASKS)
parser.add_argument("--methods", nargs="+", default=METHODS)
parser.add_argument("--n-validation", type=int, default=32)
parser.add_argument("--n-test", type=int, default=100)
parser.add_argument(
    "--n-questions", type=int, default=0, help="Unrelated questions for each method to answer."
)
parser.add_argument("--out", type=Path, default=Path("out/fair"))
args = parser.parse_args()

tasks = [
    il.tasks.get(name, n_train=64, n_validation=args.n_validation, n_test=args.n_test) for name in args.tasks
]
result = il.compare(
    il.load(args.model),
    tasks,
    methods=args.methods,
    n_questions=args.n_questions,
    checkpoint=args.out / "steps",
)
result.save(
    args.out
    / f"{args.model.rpartition('/')[2]} {' '.join(args.tasks)} {len(args.methods)} {args.n_test}.json"
)
print(result.summary())
result.plot_cost().write_html(args.out / "cost.html")


def passes(method):
    return np.concatenate([outcomes[method].test.scores("success") for outcomes in result.outcomes.values()])


def describe_gain(method, baseline):
    gains = passes(method) - passes(baseline)
    low, high = difference_interval(gains, seed=0)
    return f"{gains.mean():+.4f} [{low:+.4f}, {high:+.4f}]"


columns = ["success", "validation_runs", "divergence", "degenerate", "added_tokens", "time"]
columns += ["right_answers"] if args.n_questions else []
pooled = result.to_frame().assign(time=result.costs()["time"]).groupby("method", sort=False)[columns].mean()
pooled["gain"] = [
    describe_gain(name, "instruction") if name != "instruction" else "" for name in pooled.index
]
print("\nOver all tasks:", pooled.round(4).to_string(), sep="\n")
if {"headboost", "examples"} <= set(pooled.index):
    print("The gain of HeadBoost over examples in the prompt:", describe_gain("headboost", "examples"))
