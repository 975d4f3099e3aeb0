"""Do solved examples move the onset? One model and task, with nothing changed but the number of shots."""

import argparse
from pathlib import Path

import instrlens as il

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
parser.add_argument("--n", type=int, default=96, help="The most pairs to screen.")
parser.add_argument("--out", type=Path, default=Path("out/shots"))
args = parser.parse_args()

datasets = {f"{shots} shots": il.datasets.key_value(args.n, shots=shots) for shots in (0, 2, 6)}
# The replication's easy wording also changes the question, and drops the chat template.
easy = {"easy": il.datasets.key_value(args.n, shots=6, wording="plain")}
options = {"max_pairs": 16, "shard_size": 8}
cells = il.run_study([args.model], datasets, out=args.out / "paper", **options).onsets
cells += il.run_study([args.model], easy, out=args.out / "easy", chat=False, **options).onsets
for cell in cells:
    found = il.compare_onsets(cells[0].result, cell.result)
    print(f"{cell.dataset}: {cell.result.summary()}")
    print(f"Less the onset with no shots: {found.reason or (found.difference, found.interval)}\n")
