"""`compare`: tune each method on validation examples and report it on test examples."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import product

from instrlens.engine import Model, adapter_of, memory_limit
from instrlens.errors import InputError
from instrlens.evaluation.comparison import Comparison, Outcome
from instrlens.evaluation.dials import UNTUNED, MethodName, by_label
from instrlens.evaluation.evaluator import Evaluator, Options, QualityJudge, evaluators
from instrlens.evaluation.grids import Grid, UnsuitedError
from instrlens.evaluation.search import make_grid, search
from instrlens.steering import Method
from instrlens.tasks import Task


def compare(
    model: Model,
    tasks: Task | Iterable[Task],
    *,
    methods: Iterable[MethodName] | Mapping[str, MethodName | Method | Iterable[Method]] | None = None,
    strengths: Mapping[str, Iterable[float]] | None = None,
    judge: QualityJudge = None,
    fluency_floor: float | None = None,
    relevance_floor: float | None = None,
    quick: bool = False,
    exhaustive: bool = False,
    n_validation: int | None = None,
    n_test: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    seed: int = 0,
    memory_mb: float | None = None,
    progress: bool = True,
) -> Comparison:
    """Tune each method on each task, as `tune` does, then measure it on the test split.

    Args:
        model: The model to steer.
        tasks: One task or many.
        methods: Names; by default "none", "instruction", "instaboost", "spotlight", "pasta", "random",
            "diffmean", "linear", "pcact", "pcdiff", "projection", "repeated", "examples" and "guidance". "gate"
            and "headboost" run if they are named. A mapping may also give a label its own list of method values
            to try. "instruction" always runs. By default, a method that a task can't run is left out and named.
        strengths: For some of the methods, the strengths to try, as in `{"instaboost": [3, 9]}`.
        judge: A chat judge of fluency and relevance, a string that `judges.parse` reads, or a `judges.Quality`. None
            uses the local measures.
        fluency_floor: The least mean fluency that a setting needs. By default the measure's own.
        relevance_floor: The least mean relevance that a setting needs. By default the measure's own.
        quick: Use a coarse grid and, by default, 8 validation and 16 test examples.
        exhaustive: A search as wide as the papers': every layer of the middle fifth, PASTA's single heads, nothing
            dropped early.
        n_validation: Use at most this many validation examples.
        n_test: Use at most this many test examples.
        checkpoint: A folder that keeps finished steps, so that an interrupted run resumes.
        seed: For the bootstrap, and for methods that are fitted or drawn at random. Replies are greedy.
        memory_mb: Working MiB to aim for, above the weights, in generating, fitting and judging. None is 512, or a
            third of what a GPU has free.
        progress: Whether to show a progress bar.

    Returns:
        Each method's success, quality and costs on each task, with every reply.

    Raises:
        InputError: An option is malformed, a task can't run a method that you named, two tasks can't be told apart,
            or a prompt and its reply don't fit the context.
        ModelError: The model isn't supported or runs out of memory, or a judge can't be loaded or reached.

    Examples:
        >>> il.compare(model, il.tasks.get("privacy"), methods=["instaboost", "diffmean"], quick=True)
    """
    labelled = by_label(methods)
    if strengths is not None and not (isinstance(strengths, Mapping) and strengths.keys() <= labelled.keys()):
        raise InputError(
            f"strengths must map some of {list(labelled)} to lists, as in {{'instaboost': [3, 9]}}."
        )
    tried = {
        name: list(some) if isinstance(some, Iterable) else some for name, some in (strengths or {}).items()
    }
    options = Options(quick, n_validation, n_test, fluency_floor, relevance_floor, seed, exhaustive)
    listed = tasks if isinstance(tasks, Iterable) else [tasks]
    with memory_limit(memory_mb), evaluators(model, listed, judge, options, checkpoint, progress) as prepared:
        _tell_apart(prepared)
        grids = list[Grid]()
        for one, (name, given) in product(prepared, labelled.items()):
            try:
                grids.append(make_grid(one, name, given, tried.get(name)))
            except UnsuitedError as error:
                if methods is not None or name in tried:
                    raise
                one.record.skipped[name] = str(error)
        outcomes: dict[str, dict[str, Outcome]] = {one.record.label: {} for one in prepared}
        for grid in grids:
            found, setting = (None, grid.settings()[0]) if grid.kind in UNTUNED else search(grid)
            test = grid.evaluator.test(grid.name, setting)
            outcomes[test.task][grid.name] = Outcome(test, found)
        records = {one.record.label: replace(one.record, majority=one.majority()) for one in prepared}
    return Comparison(records, outcomes, asdict(options), adapter_of(model).provenance())


def _tell_apart(prepared: Sequence[Evaluator]) -> None:
    """Label tasks that share a name by the options in which they differ, or else by their context's length."""
    for one in prepared:
        record = one.record
        alike = [other.record.options for other in prepared if other.record.name == record.name]
        apart = [
            f"{key} {value}"
            for key, value in record.options.items()
            if any(o.get(key) != value for o in alike)
        ]
        if len(alike) > 1:
            mark = ", ".join(apart) or f"{record.context_tokens:.0f} tokens"
            one.record = replace(record, label=f"{record.name} ({mark})")
    [(label, count)] = Counter(one.record.label for one in prepared).most_common(1)
    if count > 1:
        raise InputError(
            f"{count} tasks would be labelled {label!r}. Rename one: dataclasses.replace(task, name=...)."
        )
