"""Take prepared examples through the engine in batches: their clean runs, their screening and their measures."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from instrlens.engine import Edits, Engine, Group, Runs, Steering, bind, clean_runs, sweep
from instrlens.experiment.batch import CleanBatch, Intervention, Metric
from instrlens.experiment.examples import Drop, Prepared
from instrlens.experiment.judging import OnBothPrompts
from instrlens.experiment.options import Options
from instrlens.experiment.screening import Screen
from instrlens.experiment.spans import mask_of
from instrlens.results import progress_bar

Measure = Callable[[CleanBatch], Iterable[Any]]
Outcome = tuple[Prepared, Tensor, Any] | Drop  # A usable example has its clean metric and its values.


def _groups(
    example: Prepared, interventions: Sequence[Intervention], is_steered: bool, has_donor: bool
) -> list[Group]:
    """An example's prompts as the engine runs them, kept from the first token that an intervention changes."""
    groups = []
    for group, spans in zip(example.groups, example.spans, strict=True):
        masks = [mask_of(one.span, spans) for one in interventions]
        starts = [one.first_position(mask) for one, mask in zip(interventions, masks, strict=True)]
        if is_steered and group.opening is not None:
            starts.append(0)  # Each prompt is steered on its own spans, so they share nothing.
        if has_donor:
            starts += [mask.indices[0] for mask in masks]  # Two models differ at every token.
        groups.append(replace(group, earliest=min((at for at in starts if at is not None), default=None)))
    return groups


def _steering(steer: Steering | None, engine: Engine, examples: Sequence[Prepared]) -> Edits:
    """A method's edits for some examples, by the engine's `edit_rows`."""
    rows = [spans for example in examples for spans in example.marked]
    if examples[0].opening is None:
        return bind(steer, engine.model, rows)
    return bind(OnBothPrompts(steer), engine.model, rows + [example.source.spans for example in examples])


def outcomes(
    engine: Engine,
    donor: Engine | None,
    prepared: Sequence[Prepared | Drop],
    interventions: Sequence[Intervention],
    metric: Metric,
    screen: Screen,
    measure: Measure,
    options: Options,
) -> Iterator[Outcome]:
    """Yield each example's outcome, in order, until `max_pairs` are usable, whatever the sizes of the batches.

    A `donor` is a second model, which is run on the same tokens.
    """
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
        donated = None if donor is None else clean_runs(donor, runs.groups, _steering(steer, donor, given))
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
                chosen = usable[usable.index(at) :][:together]
                batch = CleanBatch(engine, runs, examples, metric, chosen, donated)
                values = iter(measure(batch))
            yield verdict, batch.clean(at), next(values)

    def measure_part(part: Sequence[Prepared | Drop]) -> Iterator[Outcome]:
        ready = [example for example in part if isinstance(example, Prepared)]
        found = sweep(
            engine if donor is None else replace(engine, budget=engine.budget / 2),
            [_groups(example, interventions, steer is not None, donor is not None) for example in ready],
            partial(measure_batch, ready),
            edits=lambda some: _steering(steer, engine, [ready[at] for at in some]),
            needs_source=lambda at, logits: screen.could_pass(ready[at], 0, logits[-1]),
            limit=limit,
        )
        return (next(found) if isinstance(entry, Prepared) else entry for entry in part)

    each = (outcome for part in screen.parts(engine, prepared, limit) for outcome in measure_part(part))
    with closing(progress_bar(None, wanted, "pair", options.get("progress", True))) as bar:
        for count, (entry, outcome) in enumerate(zip(prepared, each, strict=True), 1):
            yield outcome
            done += not isinstance(outcome, Drop)
            bar.set_postfix(usable=done, dropped=count - done, refresh=False)
            if isinstance(entry, Prepared) and (wanted == len(candidates) or not isinstance(outcome, Drop)):
                bar.update()
            if done == max_pairs:
                return
