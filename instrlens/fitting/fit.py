"""A fit, from a user's prompts to a table within the budget of harm.

1. Hold some prompts out. If there are no replies, gather some that pass the check.
2. Measure the unsteered model, on the held-out prompts and on everyday questions.
3. Add practice: right answers to other such questions, which keep the rule.
4. Train the table.
5. Measure it. If it is over the budget, train once more, and then weaken it until it is within.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from instrlens.datasets import as_request
from instrlens.engine import Engine, running
from instrlens.errors import FitError, InputError, warn
from instrlens.fitting.gathering import gather_replies
from instrlens.fitting.measuring import Measure, last_requests, measure_unsteered, new_requests
from instrlens.fitting.options import FitOptions
from instrlens.fitting.practice import form_of, practice_rows, preserved_rows
from instrlens.fitting.rows import TrainingRow, given_rows
from instrlens.fitting.table import TableTraining
from instrlens.prompts import (
    Chat,
    Encoded,
    PromptLike,
    as_prompt_list,
    rule_as_held,
    template_date,
    to_turns,
    using_date,
    without_history,
)
from instrlens.results import show
from instrlens.scoring import (
    NOT_APPLICABLE,
    PASSES,
    Reply,
    Rule,
    Scorer,
    describe_limit,
    in_prompts,
    not_asked,
    split_questions,
)
from instrlens.steering import FitReport, HeadBoost, check_paired, encode_all

STEPS = 40
STEPS_WITH_PRACTICE = 64
WEAKER_SCALES = (0.85, 0.7, 0.5)


def fit_head_boost(kind: type[HeadBoost], prompts: Any, replies: Any, options: FitOptions) -> HeadBoost:
    """What `HeadBoost.fit` does."""
    if torch.is_inference_mode_enabled():
        raise InputError("HeadBoost.fit needs gradients. Call it outside torch.inference_mode().")
    check_paired("replies", prompts, replies)
    fast, memory_mb = options.running["fast"], options.running["memory_mb"]
    with running(options.model, fast=fast, memory_mb=memory_mb) as engine, using_date(template_date()):
        engine.model.check_gradients()
        prompts = _marked(prompts, options)
        zeros = torch.zeros(len(engine.model.attention_layers), engine.model.n_heads)
        blank = kind(zeros, span=options.span, layer_kinds=engine.model.hybrid_kinds)
        practised, measured = split_questions(options.questions)
        encoded, rows, sources = _replies(engine, blank, prompts, replies, options)
        training = TableTraining(engine, options, blank, encoded, rows)
        if options.max_harm is not None:
            practised = not_asked(practised, last_requests([prompt for prompt, _ in training.held_out]))
        if options.preserve is True:
            others = in_prompts(options.encoder, list(map(without_history, prompts)), practised, options.span)
        else:
            others = [] if options.preserve is False else _marked(options.preserve, options)
        training.add(preserved_rows(engine, others, blank, options))
        if options.max_harm is None:
            with training.keeping_best():
                training.run(STEPS)
            if not training.best.bias.any():
                raise FitError(None, None)
            return training.best

        form = form_of(engine, list(rows.values()), options) if training.is_one_rule else None
        scorer = options.scorer or (Scorer.of(form) if form else None)
        learnt = [row.prompt for row in training.train]
        requests, left_out = new_requests(options, prompts, training.held_out, measured, learnt)
        unsteered, measure = measure_unsteered(options, scorer, requests)
        report = FitReport(
            unsteered,
            tried=[],
            chosen=None,
            max_harm=float(options.max_harm),
            check=scorer.name if scorer else None,
            sources=sources,
            provenance=engine.model.provenance(),
            judged=describe_limit(options.max_new_tokens),
            left_out=left_out,
        )
        if unsteered.keeping == 1 and options.scorer:
            raise FitError(report, None)
        practice = []
        if training.is_one_rule and scorer and options.preserve is not True:
            practice = practice_rows(engine, prompts[0], practised, form, scorer, options)
            report = replace(report, sources=sources | {"for practice": len(practice)})
            training.add(practice, least_share=0.5)
        with training.keeping_best():
            report = _train_within_budget(training, report, measure, has_practice=bool(practice))
    return _chosen(training.best, report, options.progress)


def _marked(prompts: Any, options: FitOptions) -> list[PromptLike]:
    """The prompts as a list. A rule is the instruction of each chat that marks none of its own.

    Such a chat may come from a log, so its final reply is left out.
    """
    marked = as_prompt_list(prompts)
    for at, prompt in enumerate(marked):
        if isinstance(options.check, Rule) and isinstance(prompt, Chat | list | tuple):
            chat = prompt if isinstance(prompt, Chat) else Chat(prompt, markup=True)
            has_tags = to_turns(chat, keep_tags=True) != to_turns(chat)
            if not has_tags and not chat.instruction:
                if not (text := rule_as_held(chat, options.check.text)):
                    raise InputError(
                        f"Prompt {at}: the rule {options.check.text!r} is not in the system turn. Add it."
                    )
                marked[at] = replace(as_request(replace(chat, markup=False)), instruction=text)
    return marked


def _replies(
    engine: Engine, blank: HeadBoost, prompts: Sequence[PromptLike], replies: Any, options: FitOptions
) -> tuple[list[Encoded], dict[int, TrainingRow], dict[str, int]]:
    """The encoded prompts, the rows of those that have a reply, and how many replies came from where."""
    scorer = options.scorer
    if replies is None:
        if scorer is None:
            raise InputError(
                "Give a reply for each prompt, or check= to have the fit find replies that pass."
            )
        encoded = encode_all(engine.model, prompts, blank, options.running["chat"])
        found = gather_replies(options, scorer, prompts)
        return encoded, found.rows, dict(found.sources)
    rows = given_rows(engine.model, prompts, replies, blank, options.running["chat"], options.end_turn)
    if scorer and options.end_turn:
        verdicts = [scorer.verdict(Reply.to(row.prompt, row.text(engine.model), "end", None)) for row in rows]
        if failing := [at for at, verdict in enumerate(verdicts) if verdict not in (PASSES, NOT_APPLICABLE)]:
            warn(
                f"{len(failing)} of your {len(rows)} replies fail the check, and the fit learns them all the same. The "
                f"first is reply {failing[0]}, whose verdict is {verdicts[failing[0]]!r}. Mend those, or the check."
            )
    return [row.prompt for row in rows], dict(enumerate(rows)), {"yours": len(rows)}


def _train_within_budget(
    training: TableTraining, report: FitReport, measure: Measure, *, has_practice: bool
) -> FitReport:
    """Train, and measure ever weaker tables until one is within the budget. That one is chosen if it helps."""
    for _ in range(2 if has_practice and training.options.steps is None else 1):
        before = training.best.bias
        training.run(STEPS_WITH_PRACTICE if has_practice else STEPS)
        if training.best.bias.equal(before):
            break
        report = replace(report, tried=[measure(1.0, training.best)])
        if report.is_within_budget:
            break
    for scale in WEAKER_SCALES:
        if report.tried and not report.is_within_budget:
            weaker = replace(training.best, bias=scale * training.best.bias)
            report = replace(report, tried=[*report.tried, measure(scale, weaker)])
    is_accepted = report.is_within_budget and report.helps(report.tried[-1])
    return replace(report, chosen=len(report.tried) - 1 if is_accepted else None)


def _chosen(table: HeadBoost, report: FitReport, shown: bool) -> HeadBoost:
    """The table at the chosen strength, with its report. A refusal holds the one that helps with the least harm."""
    if not report.tried:
        raise FitError(report, None)
    at = report.least_harmful if report.chosen is None else report.chosen
    table = replace(table, bias=report.tried[at or 0].scale * table.bias, report=replace(report, chosen=at))
    if report.chosen is None:
        raise FitError(report, table)
    if not report.sees_losses:
        warn(report.blind_spot)
    if shown:
        show(table.report)
    return table
