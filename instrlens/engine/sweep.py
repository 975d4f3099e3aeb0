"""The one sweep: clean runs of some groups, batch by batch, handed to whatever measures them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from instrlens.engine.edits import Edits
from instrlens.engine.fast_runs import FastRuns
from instrlens.engine.prefixes import Prefix
from instrlens.engine.running import MOST_ROWS, Engine
from instrlens.engine.runs import Group, NeedsSource, PlainRuns, Runs, edit_rows

T = TypeVar("T")


def clean_runs(
    engine: Engine,
    groups: Sequence[Group],
    edits: Edits,
    prefix: Prefix | None = None,
    needs_source: NeedsSource | None = None,
) -> Runs:
    """Run one batch of groups on the engine's path."""
    if engine.walker is None:
        return PlainRuns(engine.model, groups, edits, edit_rows(groups), needs_source)
    return FastRuns(engine.walker, groups, edits, prefix, needs_source)


def sweep(
    engine: Engine,
    examples: Sequence[Sequence[Group]],
    measure: Callable[[Runs, Sequence[int]], Iterable[T]],
    *,
    edits: Callable[[Sequence[int]], Edits] = lambda _: Edits(),
    needs_source: NeedsSource | None = None,
    limit: Callable[[], int] = lambda: MOST_ROWS,
) -> Iterator[T]:
    """Yield each example's measurement, in order.

    Args:
        engine: The path and the memory budget.
        examples: The prompts of each, as one group or several.
        measure: From the clean runs of a batch's groups, and its examples' indices, to a value for each example.
        edits: From those indices to the edits of the clean runs, which know the prompts by `edit_rows`.
        needs_source: Which groups' second prompts to run, by their example's index. None is all.
        limit: The most examples in the next batch.
    """

    def run(some: Sequence[int], prefix: Prefix | None) -> Iterable[T]:
        batch = [group for at in some for group in examples[at]]
        owners = [at for at in some for _ in examples[at]]
        needed: NeedsSource | None = needs_source and (lambda at, logits: needs_source(owners[at], logits))
        return measure(clean_runs(engine, batch, edits(some), prefix, needed), some)

    def cost(group: Group) -> int:
        size = engine.cost(cached=group.longest, recorded=group.longest - group.fork, logits=group.keep)
        return size * len(group.tokens)

    # The clean runs get half of the budget, and their branches the rest.
    return engine.batches([2 * sum(map(cost, groups)) for groups in examples], run, limit)
