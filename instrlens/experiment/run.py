"""The one function that runs an experiment.

1. Prepare every example with the tokenizer alone. Those that can't be used, repeats included, are dropped.
2. Run a batch of examples clean, and keep its keys, values and residuals.
3. Screen the batch on those runs.
4. Measure each intervention on the usable examples, by computing only what it can change.
5. Stop once `max_pairs` are usable. On Ctrl-C, keep those that are done.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from jaxtyping import Float
from torch import Tensor
from typing_extensions import Unpack

from instrlens.engine import (
    Engine,
    EngineOptions,
    Group,
    Model,
    Runs,
    Steering,
    bind,
    progress_bar,
    running,
    sweep,
)
from instrlens.errors import Interrupted, check_choice, check_count, check_options, warn
from instrlens.experiment.batch import Batch, Intervention, Metric
from instrlens.experiment.examples import Drop, Prepared, prepare_all
from instrlens.experiment.interventions import Knockout, Patch, ReadOut, Transplant
from instrlens.experiment.measurements import Measurements
from instrlens.experiment.scoring import warn_of_unspelled
from instrlens.experiment.screening import SCORINGS, AnswerCheck, Check
from instrlens.experiment.spans import Span, check_span, name_of
from instrlens.prompts import SpanMask, is_templated
from instrlens.steering import Continuations

Measure = Callable[[Batch], Iterable[Float[Tensor, "..."]]]
Outcome = tuple[Prepared, Tensor, Tensor] | Drop  # A usable example has its clean metric and its values.


class Options(EngineOptions, total=False):
    """The keywords that every analysis takes, beside `fast`, `memory_mb` and `progress`.

    Attributes:
        max_pairs: Stop once this many examples are usable. By default all are run.
        steer: A steering method to apply in every run, screening included.
        chat: Whether to use the chat template. By default it is used if there is one.
        seed: For the bootstrap, and for all else that is random. It is 0 by default.
    """

    max_pairs: int | None
    steer: Steering | None
    chat: bool | None
    seed: int


def run(
    model: Model,
    examples: Any,
    interventions: Sequence[Intervention],
    metric: Metric,
    *,
    continuations: Continuations = None,
    scoring: str | Check | None = None,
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
        scoring: Keep only the pairs that the model answers, by "argmax", by "choice" or by a check. None keeps all.
        spans: The spans that the interventions name, where those are not names or functions of their own.
        aligned: Keep only pairs that differ in their instruction alone. By default, if anything is patched.
        align: "pad" puts space tokens before the shorter instruction of a pair.
        direction: "base_to_source" swaps the roles of a pair's prompts.
        measure: Gives the values of a batch's usable examples, in place of measuring every intervention.
        read: Makes the analysis's result of the measurements.
        warn: Shows a warning.
        **options: The keywords of `Options`.

    Returns:
        What `read` gives. By default that is the measurements.

    Raises:
        InputError: An option or an example is malformed.
        ModelError: The model is unsupported, memory runs out, or its logits are not finite.
        Interrupted: On Ctrl-C. It holds what `read` gives for the examples that were done.
    """
    check_options(options, Options)
    check_count("seed", options.get("seed", 0), minimum=0)
    if (max_pairs := options.get("max_pairs")) is not None:
        check_count("max_pairs", max_pairs)
    if scoring is not None and not isinstance(scoring, Check):
        check_choice("scoring", scoring, SCORINGS)
    for span in (one.span for one in interventions if not isinstance(one.span, SpanMask)):
        check_span(span)
    if aligned is None:
        aligned = any(isinstance(one, Patch | Transplant | ReadOut) for one in interventions)
    spans = spans or {one.span: one.span for one in interventions if not isinstance(one.span, SpanMask)}
    check = scoring if isinstance(scoring, Check) else AnswerCheck(scoring)
    steer = options.get("steer")

    with running(model, fast=options.get("fast", True), memory_mb=options.get("memory_mb")) as engine:
        prepared = prepare_all(
            engine.model.encoder(options.get("chat")),
            examples,
            spans,
            continuations=continuations,
            aligned=aligned,
            align=align,
            direction=direction,
            whole_answers=check.reads_whole_answers,
        )
        hidden = {one.span for one in interventions if isinstance(one, Knockout)}
        prepared = [_unless_last_is_hidden(example, hidden) for example in prepared]
        settings = {
            "dataset": str(getattr(examples, "name", None) or "custom"),
            "scoring": scoring if isinstance(scoring, str) else None,
            "direction": direction,
            "align": align,
            "max_pairs": max_pairs,
            "chat": any(is_templated(one.base) for one in prepared if isinstance(one, Prepared)),
            "steer": None if steer is None else repr(steer),
            "seed": int(options.get("seed", 0)),
        }
        found = Measurements(len(prepared), settings, engine.path, engine.fallback, engine.model.provenance())
        measure = measure or (lambda batch: batch.measure(interventions))
        try:
            for outcome in _outcomes(engine, prepared, interventions, metric, check, measure, options):
                found.add(outcome)
            if metric.reads_answers and not any(
                isinstance(one, Prepared) and one.is_settled for one in prepared
            ):
                warn_of_unspelled([label for example in found.examples for label in example.labels], warn)
            return read(found)
        except KeyboardInterrupt:
            found.partial = True
            raise Interrupted(read(found), f"{len(found.examples)} usable pairs were measured") from None


def _unless_last_is_hidden(example: Prepared | Drop, hidden: Iterable[Any]) -> Prepared | Drop:
    """The answer is read from a prompt's last token, so no knockout can hide that."""
    for span in hidden if isinstance(example, Prepared) else ():
        if isinstance(example, Prepared) and any(found.get(span, span).mask[-1] for found in example.spans):
            return Drop(
                example.index,
                "span_ends_prompt",
                f"{name_of(span)!r} holds the last token, which can't be hidden",
            )
    return example


def _groups(example: Prepared, interventions: Sequence[Intervention]) -> list[Group]:
    """An example's prompts as the engine runs them, kept from the first token that an intervention changes."""
    groups = []
    for group, spans in zip(example.groups, example.spans, strict=True):
        masks = [one.span if isinstance(one.span, SpanMask) else spans[one.span] for one in interventions]
        starts = [one.first_position(mask) for one, mask in zip(interventions, masks, strict=True)]
        groups.append(replace(group, earliest=min((at for at in starts if at is not None), default=None)))
    return groups


def _outcomes(
    engine: Engine,
    prepared: Sequence[Prepared | Drop],
    interventions: Sequence[Intervention],
    metric: Metric,
    check: Check,
    measure: Measure,
    options: Options,
) -> Iterator[Outcome]:
    """Yield each example's outcome, in order, until `max_pairs` are usable, whatever the sizes of the batches."""
    steer = options.get("steer")
    max_pairs = options.get("max_pairs")
    candidates = [example for example in prepared if isinstance(example, Prepared)]
    for example in candidates:
        bind(steer, engine.model, example.marked)  # A prompt must suit the method, before any work is done.
    wanted = min(max_pairs or len(candidates), len(candidates))
    done = 0
    together = (
        8 if engine.model.device.type == "cpu" else 64
    )  # Examples that are measured, and yielded, at once.

    def measure_batch(runs: Runs, some: Sequence[int]) -> Iterator[Outcome]:
        given = [candidates[at] for at in some]
        verdicts = check.verdicts(Batch(engine, runs, given, metric))
        examples = [
            new if isinstance(new, Prepared) else old for old, new in zip(given, verdicts, strict=True)
        ]
        # `done` is kept by the loop below, which ends before it reaches a usable example beyond `max_pairs`.
        usable = [at for at, verdict in enumerate(verdicts) if isinstance(verdict, Prepared)][: wanted - done]
        measured: dict[int, Tensor] = {}
        for at, verdict in enumerate(verdicts):
            if isinstance(verdict, Drop):
                yield verdict
                continue
            if at not in measured:
                batch = Batch(engine, runs, examples, metric, usable[usable.index(at) :][:together])
                measured = dict(zip(batch.usable, measure(batch), strict=True))
            yield verdict, batch.clean(at), measured[at]

    kinds = list({one.kind: one for one in interventions}.values())
    outcomes = sweep(
        engine,
        [_groups(example, kinds) for example in candidates],
        measure_batch,
        edits=lambda some: bind(
            steer, engine.model, [spans for at in some for spans in candidates[at].marked]
        ),
        needs_source=lambda at, logits: check.could_pass(candidates[at], 0, logits[-1]),
        # Most pairs may fail, so more are screened at once than are measured, unless few are missing.
        limit=lambda: min(max(wanted - done, 4), 4 * together),
    )
    with closing(progress_bar(None, wanted, "pair", options.get("progress", True))) as bar:
        for count, entry in enumerate(prepared, 1):
            outcome = next(outcomes) if isinstance(entry, Prepared) else entry
            yield outcome
            done += not isinstance(outcome, Drop)
            bar.set_postfix(usable=done, dropped=count - done, refresh=False)
            if isinstance(entry, Prepared) and (wanted == len(candidates) or not isinstance(outcome, Drop)):
                bar.update()
            if done == max_pairs:
                return
