"""`run_study`: every model on every dataset and task."""

import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Literal

import torch
from tqdm import tqdm

from instrlens.analyses import OnsetMethod, Plan, check_rule_plan
from instrlens.engine import check_memory
from instrlens.errors import InputError, check_count
from instrlens.experiment import Align, Direction, Scoring
from instrlens.models import Dtype
from instrlens.prompts import template_date
from instrlens.results import Store, progress_bar
from instrlens.scoring import Check
from instrlens.studies import folder, inputs, jobs
from instrlens.studies.cells import Sharding, onset_cell, single, sites_cell
from instrlens.studies.outcomes import Cell, ComparisonCell, OnsetCell, SitesCell
from instrlens.studies.result import Study
from instrlens.studies.schedule import Job, Schedule, Work
from instrlens.studies.workers import connect, in_words


def run_study(
    models: Any,
    datasets: Any = (),
    *,
    out: str | os.PathLike[str],
    name: str | None = None,
    max_pairs: int | None = None,
    spans: Sequence[str] | None = None,
    layers: Iterable[int] | Literal["search"] | None = None,
    scoring: Scoring = "argmax",
    direction: Direction = "source_to_base",
    method: OnsetMethod = "patching",
    align: Align | None = None,
    chat: bool | None = None,
    tokens_of: str | None = None,
    check: Check | Mapping[str, Check] | None = None,
    max_new_tokens: int | None = None,
    sites: Mapping[str, Any] | None = None,
    tasks: Any = (),
    compare: Mapping[str, Any] | None = None,
    device: str | None = None,
    dtype: Dtype | torch.dtype | None = None,
    shard_size: int = 16,
    client: Any = None,
    seed: int = 0,
    memory_mb: float | None = None,
    progress: bool = True,
) -> Study:
    """Find each model's onset on each dataset, keeping finished shards so that a rerun does only the rest.

    The options that `find_onset` also has mean the same here. A cell that fails is recorded, with a warning.

    Args:
        models: A list, or a mapping from labels. Each is a hub id, a folder, a loaded model, or a dict of
            arguments for `load`.
        datasets: A list, or a mapping from labels. Each is a sequence of pairs, a built-in's name or a file.
        out: The folder for the shards, the result, its report and its CSV files. It is refused while
            another study runs there.
        name: The report's title. By default the folder's name.
        max_pairs: Stop a cell once this many pairs are usable. None screens them all.
        spans: The names of the spans to patch, as in `find_onset`; the first gives the onset. Functions are refused.
        layers: Measure only these layers. "search" chooses about log2(depth) + 3 of them, from coarse to fine.
            None is all.
        scoring: "argmax" takes the top token as the answer; "choice" the likelier of the pair's two answers.
        direction: "source_to_base" puts the source's residual in the base's run; "base_to_source" the reverse.
        method: "knockout" blocks attention to the span from each layer upward, in place of patching.
        align: "end" or "pad" keeps pairs whose instructions differ in length, as in `find_onset`. None drops them.
        chat: Whether the datasets use the chat template. None uses it if there is one. A task has its own setting.
        tokens_of: A hub id or folder. Every model reads the datasets in that model's tokens, as in `find_onset`.
        check: A function from a reply's text to whether it keeps the rule, as in `find_onset`. A mapping gives one
            for each of some datasets, by label. On those, the instruction is the only span.
        max_new_tokens: Judge only so many tokens of each reply. None reads replies to their end.
        sites: Options for `patch_sites`, such as `{"site": "head"}`, to run it too on each model and dataset.
        tasks: Steering tasks, or their names, on which to `compare` methods for each model.
        compare: Options for `compare`, such as `{"quick": True}`.
        device: Where to load the models that name no device, as in `load`.
        dtype: The precision of the models that name none, as in `load`.
        shard_size: Pairs in a shard, the most work that a crash loses on one worker.
        client: A `dask.distributed.Client` or a scheduler's address. By default the study runs in this process.
        seed: For the datasets and tasks that are given by name, and the `seed` of every analysis.
        memory_mb: Working MiB to aim for, above the weights. None is 512, or a third of what a GPU has free.
        progress: Whether to show a progress bar.

    Returns:
        Every cell's result or error. It is also in `out`, as study.json, report.html and CSV files.

    Raises:
        InputError: An option, a model's arguments, a dataset or a task is malformed, `out` is in use or can't be
            written, or no scheduler answers.
        ModelError: A model that you loaded is unsupported. Any other fault of a model fails only its cells.
        InstrlensError: The cluster was lost. Finished shards are kept.

    Examples:
        >>> il.run_study(["gpt2", "gpt2-medium"], ["key_value", "quote_kv"], out="out/gpt2", max_pairs=32)
    """
    plan = Plan.checked(
        spans=spans,
        layers=layers,
        scoring=scoring,
        direction=direction,
        method=method,
        align=align,
        chat=chat,
    )
    if any(callable(rule) for rule in plan.spans.values()):
        raise InputError(
            "A stored shard can't tell what a function does. Mark the span: [SPAN name]…[/SPAN]."
        )
    check_count("seed", seed, minimum=0)
    check_count("shard_size", shard_size)
    check_count("max_pairs", 1 if max_pairs is None else max_pairs)
    check_memory(memory_mb)
    compare = inputs.compare_options(compare)
    sites = inputs.sites_options(sites)
    sources = inputs.labelled_models(models, {"device": device, "dtype": dtype})
    data = inputs.labelled_datasets(datasets, seed)
    judged = inputs.labelled_checks(check, max_new_tokens, data)
    rule_plan = replace(plan, spans={"keyword": "keyword"}) if spans is None else plan
    if judged:
        check_rule_plan(rule_plan)
    if judged and len(judged) == len(data):
        plan = rule_plan
    steered = inputs.labelled_tasks(tasks, seed)
    if not sources or not (data or steered):
        raise InputError("A study needs at least one model, and at least one dataset or task.")
    if compare and not steered:
        raise InputError(
            "The options in compare apply to tasks, and there are none. Add some, or leave it out."
        )
    if sites is not None and not data:
        raise InputError(
            "The options in sites apply to datasets, and there are none. Add some, or leave it out."
        )
    if client is not None and any(source.lens is not None for source in sources.values()):
        raise InputError("Workers load their own models. Give hub ids or folders in place of loaded models.")
    sharding = Sharding(plan, max_pairs, shard_size, seed, memory_mb, inputs.token_options(tokens_of))
    settings = asdict(plan) | {"spans": list(plan.spans), "max_pairs": max_pairs, "seed": seed}
    settings |= {
        "shard_size": shard_size,
        "onset_template_date": template_date(jobs.TEMPLATE_DATE).isoformat(),
    }
    settings |= {"tokens_of": tokens_of} if tokens_of else {}
    patched = {} if sites is None else data
    to_load = [source.name for source in sources.values() if source.lens is None]
    with connect(client) as workers, folder.claim(out, has_sites=bool(patched), models=to_load) as home:
        store = Store(home / folder.STORE)
        comparing = {
            "memory_mb": memory_mb,
            **compare,
            "checkpoint": store.folder,
            "seed": seed,
            "progress": progress and not client,
        }

        def work(source: jobs.Source, identity: Any) -> dict[tuple[type[Cell], str], Work]:
            """One model's cells, each by its class and its dataset's or task's label."""
            found: dict[tuple[type[Cell], str], Work] = {}
            for label, dataset in data.items():
                options = replace(sharding, plan=rule_plan) if label in judged else sharding
                found[OnsetCell, label] = onset_cell(source, identity, dataset, options, judged.get(label))
            for label, dataset in patched.items():
                found[SitesCell, label] = sites_cell(
                    source, identity, dataset, sites or {}, sharding, judged.get(label)
                )
            for label, task in steered.items():
                call = partial(jobs.run_comparison, source, identity, task, comparing)
                found[ComparisonCell, label] = single(Job(f"compare {label}", call))
            return found

        total = len(sources) * (len(data) + len(patched) + len(steered))
        with progress_bar(None, total, "cell", progress, delay=0) as bar:
            cells = _run_models(sources, work, Schedule(workers, store, bar.refresh), bar)
        title = home.name if name is None else str(name)
        study = Study(title, cells[OnsetCell], cells[ComparisonCell], settings, cells[SitesCell])
        kept = folder.write(home, study)
    if kept:
        warnings.warn(
            f"Cells that have now failed had results before. Those are kept in {kept}.", stacklevel=2
        )
    if study.failures:
        warnings.warn("\n".join(["Some cells failed.", *study._failure_lines()]), stacklevel=2)
    return study


def _run_models(
    sources: Mapping[str, jobs.Source],
    work: Callable[[jobs.Source, Any], dict[tuple[type[Cell], str], Work]],
    schedule: Schedule,
    bar: tqdm,
) -> dict[type[Cell], list[Any]]:
    """The finished cells by class. One model runs after another, so a worker loads each once and never holds two."""
    cells = defaultdict(list)
    try:
        for model, source in sources.items():
            bar.set_description(model)
            [(_, identity)] = schedule.run({model: single(Job("identify", partial(jobs.identify, source)))})
            waiting = work(source, identity)
            # An error in identifying the model fails all its cells.
            outcomes = dict.fromkeys(waiting, identity)
            for key, outcome in () if isinstance(identity, Exception) else schedule.run(waiting):
                outcomes[key] = outcome
                bar.update()
            for (kind, label), outcome in outcomes.items():
                error = in_words(outcome) if isinstance(outcome, Exception) else None
                cells[kind].append(kind(model, label, outcome if error is None else None, error))
    finally:
        jobs.release()
    return cells
