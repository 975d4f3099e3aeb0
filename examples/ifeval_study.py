"""IFEval: the instruction alone, the steering methods, and one table fitted for any instruction.

Finished steps are kept in --out, so a rerun resumes.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import any_instruction
import numpy as np

import instrlens as il
from instrlens.judges.measures import repetition
from instrlens.stats.intervals import difference_interval

# Each is tried on the whole validation split. Dropping some early would leave batches too small for a CPU.
STRENGTHS = {
    "instaboost": [1.5, 2.5, 4, 7],
    "spotlight": [0.05, 0.1, 0.2, 0.3],
    "gate": [3, 8, 20, 50],
    "guidance": [1.25, 1.5, 2, 3],
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument(
    "--system", action="store_true", help="System-prompt IFEval, with settings chosen by sound passes."
)
parser.add_argument("--without-nltk", action="store_true", help="Leave out the prompts that need its data.")
parser.add_argument("--methods", nargs="*", default=[*STRENGTHS, "table"])
parser.add_argument("--strengths", nargs="+", type=float, help="One for each method, in place of its grid.")
parser.add_argument("--ways", nargs="+", default=list(any_instruction.WAYS), help="Of fitting the table.")
parser.add_argument("--each", type=int, default=16, help="Prompts to sample from, for each constraint.")
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--data", help="A folder with the task's files, in place of a download.")
parser.add_argument("--n-validation", type=int)
parser.add_argument("--n-test", type=int)
parser.add_argument("--max-new-tokens", type=int, default=128)
parser.add_argument("--memory-mb", type=float, default=3000, help="Large batches are faster.")
parser.add_argument("--out", type=Path, default=Path("out"))
args = parser.parse_args()


def unrepeated_share(requests, texts):
    return [1 - repetition(text) for text in texts]


def keeps(trial, kinds, inside):
    """For each prompt with constraints inside these kinds, or outside them, whether its reply keeps those."""
    kept = []
    for reply in trial.replies:
        verdicts = [check.strict for check in reply.checks if (check.kind in kinds) == inside]
        if verdicts:
            kept.append(all(verdicts) and not (args.system and reply.flags))
    return np.array(kept, dtype=float)


def sound_passes(trial):
    """A reply that copies its instruction passes many checkers. This counts none that recites or loops."""
    return np.array([reply.success and not reply.flags for reply in trial.replies], dtype=float)


def describe_gain(before, after):
    low, high = difference_interval(after - before, seed=0)
    return f"{before.mean():.4f} to {after.mean():.4f} [{low:+.3f}, {high:+.3f}]"


task = il.tasks.get(
    "system_ifeval" if args.system else "ifeval", path=args.data, without_nltk=args.without_nltk
)
task = replace(task, max_new_tokens=args.max_new_tokens)
model = il.load(args.model)
folder = args.out / task.name / args.model.rpartition("/")[2]
methods = {name: name for name in args.methods}
if "table" in methods:  # Validation chooses the way and the scale.
    fits = {
        way: any_instruction.fit(model, way, args.system, folder, args.each, args.steps, args.memory_mb)
        for way in args.ways
    }
    tried = [(way, scale) for way in fits for scale in (0.5, 1)]
    methods["table"] = [replace(fits[way][0], bias=scale * fits[way][0].bias) for way, scale in tried]
options = {"n_validation": args.n_validation, "n_test": args.n_test, "checkpoint": folder / "steps"}
options["strengths"] = {name: STRENGTHS[name] for name in methods if name in STRENGTHS}
if args.strengths:
    options["strengths"] = {name: [given] for name, given in zip(methods, args.strengths, strict=True)}
# By IFEval's protocol the best strict accuracy wins, with no floors. So fluency can be a measure that costs no pass.
unrepeated = il.judges.Measure("unrepeated", judge="rule", scale=(0, 1), floor=0, function=unrepeated_share)
quality = replace(il.judges.quality(None, model), fluency=unrepeated)
result = il.compare(
    model,
    task,
    methods=methods,
    judge=quality,
    relevance_floor=0,
    sound=args.system,
    n_questions=0,
    memory_mb=args.memory_mb,
    **options,
)
result.save(folder / f"{' '.join(args.methods)} {args.n_validation} {args.n_test} {args.max_new_tokens}.json")
print(result.summary())

kinds = result.accuracy().query("of not in ('prompts', 'instructions')")
print(kinds.pivot_table("strict", ["of", "n"], "method", sort=False).round(2).to_string())
outcomes = result.outcomes[task.name]
for name, outcome in outcomes.items():
    cut_off = np.mean([reply.stop_reason == "length" for reply in outcome.test.replies])
    gain = describe_gain(sound_passes(outcomes["instruction"].test), sound_passes(outcome.test))
    print(f"{name}: {cut_off:.2f} cut off; passes that neither loop nor recite, {gain}")
if "table" in methods:
    search = outcomes["table"].search
    for (way, scale), trial in zip(tried, search.trials, strict=True):
        print(f"Validation, {way}, scale {scale}: {trial.mean('success'):.3f}")
    fitted_kinds = fits[tried[search.chosen][0]][1]
    for label, wanted in {"kinds in the fit": True, "kinds held out": False}.items():
        alone, table = (keeps(outcomes[name].test, fitted_kinds, wanted) for name in ("instruction", "table"))
        if len(alone):
            print(f"{label}, {len(alone)} prompts: {describe_gain(alone, table)}")
