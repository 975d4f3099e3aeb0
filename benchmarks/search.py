"""The coarse-to-fine search against the full sweep, on the usable pairs of a finished study's cells.

The study must use built-in datasets. Each model's first cell with an onset is timed both ways. In its other
cells only the search is run, and is set beside the study's own full sweep.
"""

from functools import partial

import common

import instrlens as il

args = common.arguments(__doc__, study="out/smollm2/study.json")
model = common.load(args)
cells = [
    cell.result
    for cell in il.load_result(args.study).onsets
    if cell.status == "onset" and cell.result.provenance.model == args.model
]
if not cells:
    raise SystemExit(f"{args.model} has no onset in {args.study}. Choose another with --model.")

for number, full in enumerate(cells):
    settings = full.settings
    dataset = getattr(il.datasets, full.dataset)(settings["dataset_size"], seed=settings["dataset_seed"])
    pairs = [dataset[index] for index in full.pair_indices]
    run = partial(il.find_onset, model, scoring=settings["scoring"], progress=False)
    run(pairs[:1], layers=[0])  # The first use of a model checks its fast path.
    seconds, found = common.timed(partial(run, pairs, layers="search"))
    line = (
        f"{full.dataset}, {found.n_pairs} pairs: sweep {full.layer} {full.interval}, search {found.layer} "
        f"{found.interval} from {len(found.measured_layers)} of {found.n_layers} layers in {seconds:.1f} s"
    )
    if number == 0:
        whole, _ = common.timed(partial(run, pairs))
        line += f"; sweep {whole:.1f} s, {whole / seconds:.1f}x"
    print(line, flush=True)
