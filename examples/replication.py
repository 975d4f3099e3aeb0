"""The onset paper's six tasks on four small models, each cell in the first wording that its model can do.

Finished shards are kept in --out, so a rerun resumes.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import instrlens as il

MODELS = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "allenai/OLMo-2-0425-1B-Instruct",
]
TASKS = ["key_value", "quote_attribution", "letter_selection", "kv_letter", "quote_kv", "quote_letter"]
TWO_HOPS = {"kv_letter": "key_value", "quote_kv": "quote_attribution", "quote_letter": "quote_attribution"}
# In order of preference: the dataset's options, and whether the chat template is used.
WORDINGS = {"paper": ({}, None), "easy": ({"wording": "plain", "shots": 6}, False)}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--models", nargs="+", default=MODELS)
parser.add_argument("--tasks", nargs="+", default=TASKS)
parser.add_argument("--n", type=int, default=96, help="The most pairs to screen in one wording.")
parser.add_argument("--max-pairs", type=int, default=16, help="The usable pairs at which a cell stops.")
parser.add_argument("--out", type=Path, default=Path("out/replication"))
args = parser.parse_args()


def run(model, task, wording, n):
    """A study of one cell. One with a larger `n` takes over the shards of a smaller."""
    options, chat = WORDINGS[wording]
    dataset = getattr(il.datasets, task)(n, **options)
    folder = args.out / Path(model).name / f"{task} {wording}"
    study = il.run_study(
        [model], {task: dataset}, out=folder, chat=chat, max_pairs=args.max_pairs, shard_size=8
    )
    if study.failures:
        raise SystemExit(study.failures[0].error)
    return study


def usable(study):
    return study.onsets[0].result.n_pairs


def measure(model, task):
    """The first wording that fills half of a cell, or else the fullest. The curves play no part in the choice."""
    tried = {}
    for wording in WORDINGS:
        tried[wording] = run(model, task, wording, args.n // 4)
        if 2 <= usable(tried[wording]) < args.max_pairs:  # With fewer, the rest is not worth screening.
            tried[wording] = run(model, task, wording, args.n)
        print(f"{model}, {task}, {wording} wording: {usable(tried[wording])} usable pairs", flush=True)
        if usable(tried[wording]) >= args.max_pairs / 2:
            return wording, tried[wording]
    return max(tried.items(), key=lambda item: usable(item[1]))


wordings, studies = zip(*(measure(model, task) for model in args.models for task in args.tasks), strict=True)
grid = replace(studies[0], name="The onset paper on small models", onsets=[one.onsets[0] for one in studies])
grid = replace(grid, settings=grid.settings | {"chat": "by wording"})
grid.save(args.out / "study.json")
grid.plot().write_html(args.out / "curves.html")
table = grid.to_frame().assign(wording=wordings)
table.to_csv(args.out / "onsets.csv", index=False)
print(table.drop(columns=["n_measured", "note"]).round(2).to_string(index=False))

wording_of = table.set_index(["model", "dataset"])["wording"]
for (model, task), wording in wording_of.items():
    if task in TWO_HOPS and wording_of.get((model, TWO_HOPS[task])) == wording:
        found = il.compare_onsets(grid.onset(model, TWO_HOPS[task]), grid.onset(model, task))
        print(f"{model}, {task} less {TWO_HOPS[task]}: {found.reason or (found.difference, found.interval)}")
