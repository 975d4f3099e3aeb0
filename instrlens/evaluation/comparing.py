"""`compare`: tune each method on validation examples and report it on test examples."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import product
from typing import Any

from typing_extensions import Unpack

from instrlens.engine import Model, adapter_of
from instrlens.errors import FitError, InputError, check_options, keeping_work
from instrlens.evaluation.comparison import Comparison, Outcome
from instrlens.evaluation.evaluator import evaluators
from instrlens.evaluation.grids import Grid, UnsuitedError
from instrlens.evaluation.methods import UNTUNED, MethodName, by_label
from instrlens.evaluation.options import TuningOptions
from instrlens.evaluation.search import make_grid, search
from instrlens.evaluation.task_record import TaskRecord
from instrlens.keywords import takes_keywords_of
from instrlens.scoring import Questions, chosen_questions
from instrlens.steering import Method
from instrlens.tasks import Task


@takes_keywords_of(TuningOptions)
def compare(
    model: Model,
    tasks: Task | Iterable[Task],
    *,
    methods: Iterable[MethodName] | Mapping[str, MethodName | Method | Iterable[Method]] | None = None,
    strengths: Mapping[str, Iterable[float]] | None = None,
    n_test: int | None = None,
    questions: Questions | None = None,
    n_questions: int | None = None,
    **options: Unpack[TuningOptions],
) -> Comparison:
    """Tune each method on each task, as `tune` does, then measure it on the test split.

    Args:
        model: The model to steer.
        tasks: One task or many.
        methods: Names; by default "none", "instruction", "instaboost", "spotlight", "pasta", "random",
            "diffmean", "linear", "pcact", "pcdiff", "projection", "repeated", "examples" and "guidance". "gate",
            "headboost", "kvboost", "vsteer" and "lora" run if they are named. A mapping may also give a label its own
            list of method values to try. "instruction" always runs. By default, a method that a task can't run is
            left out and named.
        strengths: For some of the methods, the strengths to try, as in `{"instaboost": [3, 9]}`.
        n_test: Use at most this many test examples.
        questions: Unrelated questions, which each method answers at its chosen setting. Each maps to a word that a
            right reply holds, or to a list of such words. By default they are our own, on everyday knowledge.
        n_questions: Ask at most this many, or none with 0. By default all of yours, or else 64 of our 128, and 16
            with `quick`.
        **options: The keywords of `TuningOptions`: `judge`, `fluency_floor`, `relevance_floor`, `sound`,
            `quick`, `exhaustive`, `n_validation`, `checkpoint`, `seed`, `memory_mb` and `progress`.

    Returns:
        Each method's success, quality, right answers and costs on each task, with every reply.

    Raises:
        InputError: An option is malformed, a task can't run a method that you named, two tasks can't be told apart,
            or a prompt and its reply don't fit the context.
        ModelError: The model isn't supported or runs out of memory, or a judge can't be loaded or reached.
        Interrupted: On Ctrl-C. It is a `KeyboardInterrupt` that holds the methods so far. So does any error.

    Examples:
        >>> il.compare(model, il.tasks.get("privacy"), methods=["instaboost", "diffmean"], quick=True)
    """
    check_options(options, TuningOptions)
    labelled = by_label(methods)
    if strengths is not None and not (isinstance(strengths, Mapping) and strengths.keys() <= labelled.keys()):
        raise InputError(
            f"strengths must map some of {list(labelled)} to lists, as in {{'instaboost': [3, 9]}}."
        )
    tried = {
        name: list(some) if isinstance(some, Iterable) else some for name, some in (strengths or {}).items()
    }
    listed = tasks if isinstance(tasks, Iterable) else [tasks]
    asked = chosen_questions(questions, n_questions, options.get("quick", False))
    with evaluators(model, listed, n_test=n_test, questions=asked, **options) as prepared:
        for one, label in zip(prepared, _labels([one.record for one in prepared]), strict=True):
            one.record = replace(one.record, label=label)
        grids = list[Grid]()
        for one, (name, given) in product(prepared, labelled.items()):
            try:
                grids.append(make_grid(one, name, given, tried.get(name)))
            except UnsuitedError as error:
                if methods is not None or name in tried:
                    raise
                one.record.skipped[name] = str(error)
        for one in prepared:
            one.record = replace(one.record, majority=one.majority())
        records = {one.record.label: one.record for one in prepared}
        finished: dict[tuple[str, str], Outcome] = {}  # By task and method.

        def result(**marks: Any) -> Comparison:
            measured = {
                label: record for label, record in records.items() if (label, "instruction") in finished
            }
            outcomes = {
                label: {name: finished[label, name] for name in labelled if (label, name) in finished}
                for label in measured
            }
            settings = asdict(prepared[0].options) | marks
            return Comparison(measured, outcomes, settings, adapter_of(model).provenance())

        with keeping_work(finished, "methods", lambda: result(partial=True) if finished else None):
            # Differences are taken from "instruction", so it goes first.
            for grid in sorted(grids, key=lambda grid: grid.name != "instruction"):
                try:
                    found, setting = (None, grid.settings()[0]) if grid.kind in UNTUNED else search(grid, [])
                except FitError as error:
                    grid.evaluator.record.skipped[grid.name] = f"{grid.name} learnt nothing. {error}"
                    continue
                test = grid.evaluator.test(grid.name, setting)
                finished[test.task, grid.name] = Outcome(test, found)
        return result()


def _labels(tasks: Sequence[TaskRecord]) -> list[str]:
    """Tasks that share a name are told apart by the options in which they differ, or else by their context's length."""
    names = Counter(task.name for task in tasks)
    labels = []
    for task in tasks:
        mark = ", ".join(task.options_unlike(tasks).values()) or f"{task.context_tokens:.0f} tokens"
        labels.append(f"{task.name} ({mark})" if names[task.name] > 1 else task.name)
    [(label, count)] = Counter(labels).most_common(1)
    if count > 1:
        raise InputError(
            f"{count} tasks would be labelled {label!r}. Rename one: dataclasses.replace(task, name=...)."
        )
    return labels
