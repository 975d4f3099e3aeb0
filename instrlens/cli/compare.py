"""`instrlens compare`."""

from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Annotated, Any, cast

import typer

from instrlens.cli import common, outputs
from instrlens.errors import InputError, check_choice

_JUDGES = "chat:MODEL or openai:MODEL[@URL]"


@common.with_groups
def compare(
    loading: common.ModelOptions,
    task: Annotated[list[str], typer.Option(help="A built-in task, such as privacy. Repeat it for several.")],
    out: common.Out = None,
    html: common.Html = None,
    quick: Annotated[
        bool, typer.Option("--quick", help="Small samples and coarse grids, for all methods.")
    ] = False,
    exhaustive: Annotated[
        bool,
        typer.Option("--exhaustive", help="A search as wide as the papers', with no setting dropped early."),
    ] = False,
    raw: Annotated[
        bool, typer.Option("--raw", help="Count a pass even if its reply loops or recites the instruction.")
    ] = False,
    method: Annotated[list[str] | None, typer.Option(help="Only this method. Repeat it for several.")] = None,
    data: Annotated[
        Path | None, typer.Option(help="A local copy of the tasks' data, in place of a download.")
    ] = None,
    judge: Annotated[str | None, typer.Option(help=f"Rates fluency and relevance: {_JUDGES}.")] = None,
    task_judge: Annotated[
        str | None, typer.Option(help=f"Rates success: classifier:MODEL, zero-shot, {_JUDGES}.")
    ] = None,
    conflict: Annotated[
        int | None, typer.Option(min=0, help="Sentences of context that contradict the rule.")
    ] = None,
    filler: Annotated[
        list[int] | None, typer.Option(min=0, help="Sentences of filler. Repeat it for several.")
    ] = None,
    without_nltk: Annotated[
        bool,
        typer.Option("--without-nltk", help="Score only the IFEval prompts that need no data of NLTK's."),
    ] = False,
    n_validation: Annotated[
        int | None, typer.Option(min=1, help="At most this many validation examples.")
    ] = None,
    n_test: Annotated[int | None, typer.Option(min=1, help="At most this many test examples.")] = None,
    questions: Annotated[
        Path | None,
        typer.Option(
            help='Your own unrelated questions, as a JSON file such as {"Who wrote Emma?": "Austen"}.'
        ),
    ] = None,
    n_questions: Annotated[
        int | None,
        typer.Option(
            min=0, help="At most this many unrelated questions; 0 asks none.  [default: 64, or all of yours]"
        ),
    ] = None,
    max_new_tokens: Annotated[int | None, typer.Option(min=1, help="In place of each task's own.")] = None,
    checkpoint: Annotated[
        Path | None,
        typer.Option(help="A folder for finished steps, from which a rerun resumes.  [default: OUT.steps]"),
    ] = None,
    seed: common.Seed = 0,
) -> None:
    """Tune steering methods on tasks, and compare them on test examples."""
    from instrlens import evaluation, judges, tasks
    from instrlens.cli.inputs import read_questions
    from instrlens.evaluation import METHODS, MethodName
    from instrlens.tasks import TaskName

    for name in method or ():
        check_choice("--method", name, METHODS)
    if checkpoint is None and out is not None:
        checkpoint = Path(f"{out}.steps")
    models = [loading.model, *common.judge_models(judge), *common.judge_models(task_judge)]
    formats = [evaluation.Comparison.format]
    outputs.check_outputs(out, html, formats=formats, models=models, checkpoint=checkpoint)
    asked = None if questions is None else read_questions(questions)
    quality_judge, success_judge = (judges.parse(spec) if spec else None for spec in (judge, task_judge))
    flags: dict[str, tuple[str, list[Any]]] = {
        "path": ("--data", [data]),
        "judge": ("--task-judge", [success_judge]),
        "conflict": ("--conflict", [conflict]),
        "filler": ("--filler", [*filler] if filler else [None]),
        "without_nltk": ("--without-nltk", [without_nltk or None]),
    }
    names = cast(list[TaskName], task)
    accepted = {name: [key for key in flags if key in tasks.options(name)] for name in names}
    for key, (flag, values) in flags.items():
        if values[0] is not None and not any(key in keys for keys in accepted.values()):
            raise InputError(f"{flag} applies to none of {', '.join(accepted)}. Leave it out.")
    chosen = [
        tasks.get(name, seed=seed, **dict(zip(keys, values, strict=True)))
        for name, keys in accepted.items()
        for values in product(*(flags[key][1] for key in keys))
    ]
    with outputs.saving_partial(out, html):
        result = evaluation.compare(
            loading.load(),
            [replace(one, max_new_tokens=max_new_tokens or one.max_new_tokens) for one in chosen],
            methods=cast(list[MethodName] | None, method or None),
            judge=quality_judge,
            sound=not raw,
            quick=quick,
            exhaustive=exhaustive,
            n_validation=n_validation,
            n_test=n_test,
            questions=asked,
            n_questions=n_questions,
            checkpoint=checkpoint,
            seed=seed,
        )
    outputs.report(result, out, html)
