"""The one function that runs an experiment.

1. Prepare every example with the tokenizer alone. Those that can't be used, repeats included, are dropped.
2. Run a batch of examples clean, and keep its keys, values and residuals.
3. Screen the batch on those runs. Pairs without answers are screened before them, by their greedy replies.
4. Measure each intervention on the usable examples, by computing only what it can change.
5. Stop once `max_pairs` are usable. On Ctrl-C or any error, keep those that are done.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import product
from typing import Any

from typing_extensions import Unpack

from instrlens.engine import Model, running
from instrlens.errors import InputError, check_choice, check_count, check_options, keeping_work, warn
from instrlens.experiment.batch import Intervention, Metric
from instrlens.experiment.examples import Drop, Prepared, prepare_all
from instrlens.experiment.interventions import Patch, ReadOut, Transplant
from instrlens.experiment.judging import RuleScreen
from instrlens.experiment.measurements import Measurements
from instrlens.experiment.options import Options, with_check_of
from instrlens.experiment.outcomes import Measure, outcomes
from instrlens.experiment.scoring import warn_of_unspelled
from instrlens.experiment.screening import SCORINGS, AnswerScreen, Screen, check_some_fit
from instrlens.experiment.spans import Span, check_span, mask_of
from instrlens.experiment.two_models import encoder_for
from instrlens.prompts import SpanMask, as_prompt_list, is_templated, prints_date
from instrlens.steering import Continuations


def run(
    model: Model,
    examples: Any,
    interventions: Sequence[Intervention],
    metric: Metric,
    *,
    continuations: Continuations = None,
    scoring: str | Screen | None = None,
    spans: Mapping[Any, Span] | None = None,
    aligned: bool | None = None,
    align: str | None = None,
    direction: str = "source_to_base",
    source_model: Model | None = None,
    measure: Measure | None = None,
    read: Callable[[Measurements], Any] = lambda measurements: measurements,
    warn: Callable[[str], None] = warn,
    **options: Unpack[Options],
) -> Any:
    """Measure each intervention on each usable example.

    Args:
        model: The model to run.
        examples: One or many contrast pairs, or prompts; or the `examples` of an earlier run.
        interventions: What to change, one at a time.
        metric: What to measure of each run.
        continuations: What should follow each prompt. Pairs hold their own answers.
        scoring: Keep only the pairs that the model answers, by "argmax", by "choice" or by a screen. None keeps all.
        spans: The spans that the interventions name, where those are not names or functions of their own.
        aligned: Keep only pairs that differ in their instruction alone. By default, if anything is patched.
        align: "pad" puts space tokens before the shorter instruction of a pair, and "end" lines up their ends.
        direction: "base_to_source" swaps the roles of a pair's prompts.
        source_model: A matching model, whose run of each example's one prompt stands in for its source.
        measure: Gives each usable example of a batch a tensor or a record, in place of measuring every intervention.
        read: Makes the analysis's result of the measurements.
        warn: Shows a warning.
        **options: The keywords of `Options`.

    Returns:
        What `read` gives. By default that is the measurements.

    Raises:
        InputError: An option or an example is malformed.
        ModelError: The model is unsupported, memory runs out, or its logits are not finite.
        Interrupted: On Ctrl-C. It holds what `read` gives for the examples that were done. So does any error.
        CheckError: The check raised an error, or gave no verdict.
    """
    check_options(options, Options)
    options = with_check_of(examples, options)
    check_count("seed", options.get("seed", 0), minimum=0)
    if (max_pairs := options.get("max_pairs")) is not None:
        check_count("max_pairs", max_pairs)
    if scoring is not None and not isinstance(scoring, Screen):
        check_choice("scoring", scoring, SCORINGS)
    named = [one.span for one in interventions if not isinstance(one.span, SpanMask)]
    for span in named:
        check_span(span)
    if aligned is None:
        aligned = any(isinstance(one, Patch | Transplant | ReadOut) for one in interventions)
    spans = spans or {span: span for span in named}
    screen = scoring if isinstance(scoring, Screen) else AnswerScreen(scoring)
    steer = options.get("steer")
    has_check = options.get("check") is not None
    listed = as_prompt_list(examples)
    start = partial(running, fast=options.get("fast", True), memory_mb=options.get("memory_mb"))

    with start(model) as engine, nullcontext() if source_model is None else start(source_model) as donor:
        encoder = encoder_for(engine.model, options)
        prepared = prepare_all(
            encoder,
            listed,
            spans,
            continuations=continuations,
            aligned=aligned,
            align=align,
            direction=direction,
            whole_answers=screen.reads_whole_answers,
            judged=has_check,
            unanswered=screen.answers_prompts,
        )
        kinds = list({one.kind: one for one in interventions}.values())
        prepared = [_unless_obstructed(example, kinds) for example in prepared]
        ready = [one for one in prepared if isinstance(one, Prepared)]
        are_judged = {one.is_judged or screen.answers_prompts for one in ready}
        if True in are_judged or has_check:
            _check_judged(are_judged, metric)
            screen = screen if isinstance(screen, RuleScreen) else RuleScreen.of(options)
        elif options.get("max_new_tokens") is not None:
            raise InputError(
                "max_new_tokens is for replies that a check judges. Give check=, or leave it out."
            )
        has_pairs = any(one.labels or one.is_judged for one in ready)
        if encoder.thinking and has_pairs and not has_check and not screen.answers_prompts:
            raise InputError(
                "With thinking=True the next token begins a trace, and is no answer. Give a check= that reads the "
                "answer after the trace, or leave thinking out."
            )
        prepared = [screen.unless_too_long(example, encoder.n_ctx) for example in prepared]
        if not isinstance(listed[0], Prepared | Drop):  # Prepared examples may be only a part of a dataset.
            check_some_fit(prepared)
        settings = {
            "dataset": str(getattr(examples, "name", None) or "custom"),
            "scoring": scoring if isinstance(scoring, str) else None,
            "direction": direction,
            "align": align,
            "max_pairs": max_pairs,
            "chat": any(is_templated(one.base) for one in prepared if isinstance(one, Prepared)),
            "steer": None if steer is None else repr(steer),
            "seed": int(options.get("seed", 0)),
        } | screen.settings
        if encoder.thinking:
            settings["thinking"] = True
        provenance = engine.model.provenance()
        if prints_date(encoder.tokenizer):
            provenance = provenance.dated(encoder.now)
        found = Measurements(len(prepared), settings, engine.path, engine.fallback, provenance, encoder)
        measure = measure or (lambda batch: batch.measure(interventions))

        def partial_result() -> Any:
            found.partial = True
            return read(found)

        with keeping_work(found.examples, "usable pairs", partial_result):
            for outcome in outcomes(engine, donor, prepared, kinds, metric, screen, measure, options):
                found.add(outcome)
            is_rerun = any(isinstance(one, Prepared) and one.has_answer_tokens for one in prepared)
            if metric.reads_answers and not is_rerun:
                warn_of_unspelled([label for example in found.examples for label in example.labels], warn)
            return read(found)


def _check_judged(are_judged: Collection[bool], metric: Metric) -> None:
    if not metric.scores_replies:
        raise InputError(
            "This needs a right answer to each prompt. Pairs from a rule have none: give them to find_onset with "
            "check=, or to knockout_sweep, reader_heads, boost_by_depth, patch_sites or faithfulness."
        )
    if False in are_judged:
        raise InputError(
            "Some of these pairs have answers and some have none. Give check= to judge all by replies."
        )


def _unless_obstructed(example: Prepared | Drop, interventions: Sequence[Intervention]) -> Prepared | Drop:
    if isinstance(example, Prepared):
        for spans, one in product(example.spans, interventions):
            if obstacle := one.obstacle(example, mask_of(one.span, spans)):
                return Drop(example.index, *obstacle)
    return example
