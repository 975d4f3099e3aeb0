"""`instrlens fix`."""

from pathlib import Path
from typing import Annotated, Any, cast

import typer

from instrlens.cli import common, outputs


@common.with_groups
def fix(
    loading: common.ModelOptions,
    chats: Annotated[Path, typer.Option(help="A log of chats, such as log.jsonl.")],
    rules: Annotated[Path, typer.Option(help="A Python file with a list RULES, or a TOML file of rules.")],
    out: common.Out = None,
    html: common.Html = None,
    save_method: Annotated[
        Path | None, typer.Option(help="Save the best repair if it is a method, as in fix.safetensors.")
    ] = None,
    rule: Annotated[
        str | None,
        typer.Option(help="The text of the rule to repair.  [default: the one that is kept least]"),
    ] = None,
    rewording: Annotated[
        list[str] | None, typer.Option(help="Your own other wording of that rule. Repeat it for several.")
    ] = None,
    candidate: Annotated[
        list[str] | None,
        typer.Option(
            help="Only this of repeated, reworded, examples, instaboost, headboost and kvboost. Repeat it."
        ),
    ] = None,
    good_enough: Annotated[
        float, typer.Option(help="Stop at a repair that keeps the rule at this rate.")
    ] = 0.9,
    try_all: Annotated[bool, typer.Option("--all", help="Go on after a repair that is good enough.")] = False,
    max_harm: Annotated[float, typer.Option(min=0, max=1, help="The budget of harm.")] = 0.1,
    max_minutes: Annotated[float, typer.Option(help="Begin no candidate after so long.")] = 30,
    max_turns: Annotated[
        int, typer.Option(min=2, help="At most this many turns from each half of the chats.")
    ] = 64,
    max_new_tokens: Annotated[
        int | None, typer.Option(min=1, help="Judge only so many tokens of each reply.  [default: all]")
    ] = None,
    questions: Annotated[
        Path | None,
        typer.Option(help='Questions that measure harm, as JSON such as {"Who wrote Emma?": "Austen"}.'),
    ] = None,
    n_questions: Annotated[
        int | None, typer.Option(min=0, help="At most this many questions.  [default: 64, or all of yours]")
    ] = None,
    teacher: Annotated[
        str | None, typer.Option(help="A larger model, which writes replies for a fit where this one fails.")
    ] = None,
    encoding: Annotated[str | None, typer.Option(help="That of --chats, such as cp1252.")] = None,
    seed: common.Seed = 0,
) -> None:
    """Try repairs of a rule that the model breaks in a log of chats, the cheapest first, and name the best."""
    from instrlens import evaluation
    from instrlens.cli.inputs import read_questions, read_rules
    from instrlens.tables import read_chats

    models = [loading.model, *([teacher] if teacher else [])]
    outputs.check_outputs(out, html, formats=[evaluation.Repairs.format], models=models, method=save_method)
    log = read_chats(chats, encoding=encoding)
    listed = read_rules(rules)
    asked = None if questions is None else read_questions(questions)
    with outputs.saving_partial(out, html):
        result = evaluation.fix(
            loading.load(),
            log,
            listed,
            rule=rule,
            rewordings=rewording or (),
            candidates=cast(Any, candidate or None),
            good_enough=None if try_all else good_enough,
            max_harm=max_harm,
            max_minutes=max_minutes,
            max_turns=max_turns,
            max_new_tokens=max_new_tokens,
            questions=asked,
            n_questions=n_questions,
            teacher=loading.load_other(teacher),
            seed=seed,
        )
    outputs.report(result, out, html)
    best = result.best
    if save_method and best and best.method:
        best.save(save_method)
        print(f"Wrote {save_method}")
    elif save_method:
        print(f"No method was chosen, so {save_method} is not written.")
    if best is None and result.needs_repair:
        raise typer.Exit(1)
