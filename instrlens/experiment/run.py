"""The one function that runs an experiment.

1. Prepare every example with the tokenizer alone. Those that can't be used, repeats included, are dropped.
2. Run a batch of examples clean, and keep its keys, values and residuals.
3. Screen the batch on those runs. Pairs without answers are screened before them, by their greedy replies.
4. Measure each intervention on the usable examples, by computing only what it can change.
5. Stop once `max_pairs` are usable. On Ctrl-C or any error, keep those that are done.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

from torch import Tensor
from typing_extensions import Unpack

from instrlens.engine import (
    Edits,
    Engine,
    Group,
    Model,
    Runs,
    Steering,
    bind,
    running,
    sweep,
)
from instrlens.errors import InputError, check_choice, check_count, check_options, keeping_work, warn
from instrlens.experiment.batch import CleanBatch, Intervention, Metric
from instrlens.experiment.examples import Drop, Prepared, prepare_all
from instrlens.experiment.interventions import Patch, ReadOut, Transplant
from instrlens.experiment.judging import OnBothPrompts, RuleScreen
from instrlens.experiment.measurements import Measurements
from instrlens.experiment.options import Options, with_check_of
from instrlens.experiment.scoring import warn_of_unspelled
from instrlens.experiment.screening import SCORINGS, AnswerScreen, Screen, check_some_fit
from instrlens.experiment.spans import Span, check_span
from instrlens.prompts import SpanMask, as_prompt_list, is_templated
from instrlens.results import progress_bar
from instrlens.steering import Continuations

Measure = Callable[[CleanBatch], Iterable[Any]]
Outcome = tuple[Prepared, Tensor, Any] | Drop  # A usable example has its clean metric and its values.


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
    for span in (one.span for one in interventions if not isinstance(one.span, SpanMask)):
        check_span(span)
    if aligned is None:
        aligned = any(isinstance(one, Patch | Transplant | ReadOut) for one in interventions)
    spans = spans or {one.span: one.span for one in interventions if not isinstance(one.span, SpanMask)}
    screen = scoring if isinstance(scoring, Screen) else AnswerScreen(scoring)
    steer = options.get("steer")
    listed = as_prompt_list(examples)

    with running(model, fast=options.get("fast", True), memory_mb=options.get("memory_mb")) as engine:
        encoder = engine.model.encoder(options.get("chat"), thinking=options.get("thinking", False))
        prepared = prepare_all(
            encoder,
            listed,
            spans,
            continuations=continuations,
            aligned=aligned,
            align=align,
            direction=direction,
            whole_answers=screen.reads_whole_answers,
            judged=options.get("check") is not None,
        )
        kinds = list({one.kind: one for one in interventions}.values())
        prepared = [_unless_obstructed(example, kinds) for example in prepared]
        are_judged = {one.is_judged for one in prepared if isinstance(one, Prepared)}
        if True in are_judged or options.get("check") is not None:
            _check_judged(are_judged, metric)
            screen = screen if isinstance(screen, RuleScreen) else RuleScreen.of(options)
        elif options.get("max_new_tokens") is not None:
            raise InputError(
                "max_new_tokens is for replies that a check judges. Give check=, or leave it out."
            )
        elif encoder.thinking and any(isinstance(one, Prepared) and one.labels for one in prepared):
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
        found = Measurements(len(prepared), settings, engine.path, engine.fallback, provenance, encoder)
        measure = measure or (lambda batch: batch.measure(interventions))

        def partial_result() -> Any:
            found.partial = True
            return read(found)

        with keeping_work(found.examples, "usable pairs", partial_result):
            for outcome in _outcomes(engine, prepared, kinds, metric, screen, measure, options):
                found.add(outcome)
            if metric.reads_answers and not any(
                isinstance(one, Prepared) and one.has_answer_tokens for one in prepared
            ):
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
            if obstacle := one.obstacle(
                example, one.span if isinstance(one.span, SpanMask) else spans[one.span]
            ):
                return Drop(example.index, *obstacle)
    return example


def _groups(example: Prepared, interventions: Sequence[Intervention], is_steered: bool) -> list[Group]:
    """An example's prompts as the engine runs them, kept from the first token that an intervention changes."""
    groups = []
    for group, spans in zip(example.groups, example.spans, strict=True):
        masks = [one.span if isinstance(one.span, SpanMask) else spans[one.span] for one in interventions]
        starts = [one.first_position(mask) for one, mask in zip(interventions, masks, strict=True)]
        if (
            is_steered and group.opening is not None
        ):  # Each prompt is steered on its own spans, so they share nothing.
            starts.append(0)
        groups.append(replace(group, earliest=min((at for at in starts if at is not None), default=None)))
    return groups


def _steering(steer: Steering | None, engine: Engine, examples: Sequence[Prepared]) -> Edits:
    """A method's edits for some examples, by the engine's `edit_rows`."""
    rows = [spans for example in examples for spans in example.marked]
    if examples[0].opening is None:
        return bind(steer, engine.model, rows)
    return bind(OnBothPrompts(steer), engine.model, rows + [example.source.spans for example in examples])


def _outcomes(
    engine: Engine,
    prepared: Sequence[Prepared | Drop],
    interventions: Sequence[Intervention],
    metric: Metric,
    screen: Screen,
    measure: Measure,
    options: Options,
) -> Iterator[Outcome]:
    """Yield each example's outcome, in order, until `max_pairs` are usable, whatever the sizes of the batches."""
    steer = options.get("steer")
    max_pairs = options.get("max_pairs")
    candidates = [example for example in prepared if isinstance(example, Prepared)]
    for example in candidates:  # A prompt must suit the method, before any work is done.
        instructed = example.prompts[example.names.index("base")] if example.opening else None
        bind(steer, engine.model, example.marked if instructed is None else [instructed.spans])
    wanted = min(max_pairs or len(candidates), len(candidates))
    done = 0
    # Examples that are measured, and yielded, at once.
    together = screen.together * (1 if engine.model.device.type == "cpu" else 8)

    def limit() -> int:
        """Most pairs may fail, so more are screened at once than are measured, unless few are missing."""
        return min(max(wanted - done, 4), 4 * together)

    def measure_batch(ready: Sequence[Prepared], runs: Runs, some: Sequence[int]) -> Iterator[Outcome]:
        given = [ready[at] for at in some]
        verdicts = screen.verdicts(CleanBatch(engine, runs, given, metric))
        examples = [
            new if isinstance(new, Prepared) else old for old, new in zip(given, verdicts, strict=True)
        ]
        # `done` is kept by the loop below, which ends before it reaches a usable example beyond `max_pairs`.
        usable = [at for at, verdict in enumerate(verdicts) if isinstance(verdict, Prepared)][: wanted - done]
        for at, verdict in enumerate(verdicts):
            if isinstance(verdict, Drop):
                yield verdict
                continue
            if at in usable[::together]:
                batch = CleanBatch(engine, runs, examples, metric, usable[usable.index(at) :][:together])
                values = iter(measure(batch))
            yield verdict, batch.clean(at), next(values)

    def measure_part(part: Sequence[Prepared | Drop]) -> Iterator[Outcome]:
        ready = [example for example in part if isinstance(example, Prepared)]
        found = sweep(
            engine,
            [_groups(example, interventions, steer is not None) for example in ready],
            partial(measure_batch, ready),
            edits=lambda some: _steering(steer, engine, [ready[at] for at in some]),
            needs_source=lambda at, logits: screen.could_pass(ready[at], 0, logits[-1]),
            limit=limit,
        )
        return (next(found) if isinstance(entry, Prepared) else entry for entry in part)

    outcomes = (outcome for part in screen.parts(engine, prepared, limit) for outcome in measure_part(part))
    with closing(progress_bar(None, wanted, "pair", options.get("progress", True))) as bar:
        for count, (entry, outcome) in enumerate(zip(prepared, outcomes, strict=True), 1):
            yield outcome
            done += not isinstance(outcome, Drop)
            bar.set_postfix(usable=done, dropped=count - done, refresh=False)
            if isinstance(entry, Prepared) and (wanted == len(candidates) or not isinstance(outcome, Drop)):
                bar.update()
            if done == max_pairs:
                return
