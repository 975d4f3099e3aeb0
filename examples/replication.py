"""The onset paper's six tasks on four small models, each cell in the first wording that its model can do.

Finished shards are kept in --out, so a rerun resumes.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import instrlens as il

SMALL = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
LARGE = ["HuggingFaceTB/SmolLM2-1.7B-Instruct", "allenai/OLMo-2-0425-1B-Instruct"]
TASKS = ["key_value", "quote_attribution", "letter_selection", "kv_letter", "quote_kv", "quote_letter"]
TWO_HOPS = {"kv_letter": "key_value", "quote_kv": "quote_attribution", "quote_letter": "quote_attribution"}
# In order of preference: the dataset's options, and whether the chat template is used.
WORDINGS = {"paper": ({}, None), "easy": ({"wording": "plain", "shots": 6}, False)}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--models", nargs="+", default=SMALL + LARGE)
parser.add_argument("--tasks", nargs="+", default=TASKS)
parser.add_argument("--wordings", nargs="+", default=list(WORDINGS), choices=WORDINGS)
parser.add_argument("--max-pairs", type=int, default=16, help="The usable pairs at which a cell stops.")
parser.add_argument("--dtype", help="bfloat16 halves the memory. The default is that of il.load.")
parser.add_argument("--out", type=Path, default=Path("out/replication"))
args = parser.parse_args()


def caps(name, wording):
    """The pairs that get a first look, and the most that are screened. Shots make a prompt several times as long."""
    return (16, 48) if name in LARGE and wording == "easy" else (24, 96)


def run(name, model, task, wording, n):
    """A study of one cell. One with a larger `n` takes over the shards of a smaller."""
    options, chat = WORDINGS[wording]
    label, dataset = Path(name).name, getattr(il.datasets, task)(n, **options)
    folder = args.out / label / f"{task} {wording}"
    study = il.run_study(
        {label: model}, {task: dataset}, out=folder, chat=chat, max_pairs=args.max_pairs, shard_size=8
    )
    if study.failures:
        raise SystemExit(study.failures[0].error)
    return study


def usable(study):
    return study.onsets[0].result.n_pairs


def measure(name, model, task):
    """The first wording that fills half of a cell, or else the fullest. The curves play no part in the choice."""
    tried = {}
    for wording in args.wordings:
        first, most = caps(name, wording)
        tried[wording] = run(name, model, task, wording, first)
        if 2 <= usable(tried[wording]) < args.max_pairs:  # With fewer, the rest is not worth screening.
            tried[wording] = run(name, model, task, wording, most)
        print(f"{name}, {task}, {wording} wording: {usable(tried[wording])} usable pairs", flush=True)
        if usable(tried[wording]) >= args.max_pairs / 2:
            return wording, tried[wording]
    return max(tried.items(), key=lambda item: usable(item[1]))


def measure_all(name):
    model = il.Lens(il.load(name, dtype=args.dtype))
    return [measure(name, model, task) for task in args.tasks]


wordings, studies = zip(*(cell for name in args.models for cell in measure_all(name)), strict=True)
grid = replace(studies[0], name="The onset paper on small models", onsets=[one.onsets[0] for one in studies])
grid = replace(grid, settings=grid.settings | {"chat": "by wording"})
grid.save(args.out / "study.json")
grid.plot(pairs="own").write_html(args.out / "curves.html")
table = grid.to_frame(pairs="own").assign(wording=wordings)
il.save_csv(table, args.out / "onsets.csv")
print(table.drop(columns=["n_measured", "note"]).round(2).to_string(index=False))

wording_of = table.set_index(["model", "dataset"])["wording"]
for (model, task), wording in wording_of.items():
    if task in TWO_HOPS and wording_of.get((model, TWO_HOPS[task])) == wording:
        found = il.compare_onsets(grid.onset(model, TWO_HOPS[task]), grid.onset(model, task))
        print(f"{model}, {task} less {TWO_HOPS[task]}: {found.reason or (found.difference, found.interval)}")
