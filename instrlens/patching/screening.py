"""Stream a dataset through screening, and hand each batch of usable pairs to a measurement."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import count
from typing import Any, Generic, TypeVar

from jaxtyping import Float
from torch import Tensor
from tqdm.auto import tqdm

from instrlens.datasets import ContrastPair
from instrlens.errors import InputError, check_count
from instrlens.models import Edits
from instrlens.models.edits import Steering, bind
from instrlens.models.engine import Engine
from instrlens.models.session import Prefix
from instrlens.patching.pairs import Drop, Prepared, SpanRule, prepare
from instrlens.patching.runs import Group, Runs
from instrlens.patching.sweep import clean_runs, group_cost
from instrlens.prompts import Encoder

T = TypeVar("T")


def batch_limit(engine: Engine, missing: int) -> int:
    """Pairs to screen at once: few when few are missing, and on a CPU no more than fill its cores."""
    return min(max(missing, 4), 8 if engine.lens.device.type == "cpu" else 64)


@dataclass(frozen=True)
class Batch:
    """Clean runs of some pairs. `usable` lists the ones that passed, by their place in `pairs`."""

    pairs: Sequence[Prepared]
    usable: Sequence[int]
    runs: Runs
    edits: Edits


@dataclass(frozen=True)
class Screened(Generic[T]):
    """The usable pairs with their measurements, and the pairs dropped before the run stopped."""

    pairs: list[Prepared]
    values: list[T]
    drops: list[Drop]


def prepare_all(
    encoder: Encoder,
    dataset: Iterable[ContrastPair],
    spans: Mapping[str, SpanRule],
    *,
    indices: Iterable[int] | None = None,
    swap: bool = False,
    pad: bool = False,
    whole_answers: bool = False,
) -> list[Prepared | Drop]:
    """Prepare every pair first, so that a malformed one is reported before any work is done.

    `indices` are the pairs' places, when they are part of a larger dataset.
    """
    if isinstance(dataset, str) or not isinstance(dataset, Iterable):
        raise InputError(
            "The dataset must be a sequence of il.ContrastPair, such as il.datasets.key_value()."
        )
    seen: dict[Any, int] = {}
    prepared: list[Prepared | Drop] = []
    for index, pair in zip(indices or count(), dataset, strict=False):
        found = prepare(encoder, pair, index, spans, pad=pad, whole_answers=whole_answers)
        if isinstance(found, Prepared):
            # A repeat adds no evidence, and would narrow every interval.
            first = seen.setdefault((found.key, found.base.text), index)
            found = found.swapped() if swap else found
            found = found if first == index else Drop.repeat(index, first)
        prepared.append(found)
    if not prepared:
        raise InputError("The dataset is empty. Give it at least one pair.")
    return prepared


def templated(prepared: Sequence[Prepared | Drop]) -> bool:
    """Whether the prompts went through a chat template, here or when the user encoded them."""
    return any(pair.base._templated for pair in prepared if isinstance(pair, Prepared))


def wrong_answer(
    engine: Engine, pair: Prepared, logits: Float[Tensor, "2 keep vocab"], scoring: str
) -> Drop | None:
    """Why a pair's unpatched answers rule it out, if they do."""
    wrong = [side for side in (0, 1) if not pair.gives(logits[side, 0], side, scoring)]
    answers, said = (pair.pair.base_answer, pair.pair.source_answer), []
    for side in wrong:
        top = engine.lens.tokenizer.decode([int(logits[side, 0].argmax())])
        gave = (
            f"answered {top!r}"
            if scoring == "argmax"
            else f"preferred {answers[1 - side]!r} (top token {top!r})"
        )
        said.append(f"the {pair.names[side]} prompt {gave}, not {answers[side]!r}")
    return Drop(pair.index, "wrong_answer", "; ".join(said)) if wrong else None


def screen(
    engine: Engine,
    prepared: Sequence[Prepared | Drop],
    *,
    group: Callable[[Prepared], Group],
    check: Callable[[Prepared, Float[Tensor, "side keep vocab"]], Drop | None],
    measure: Callable[[Batch], Sequence[T]],
    steer: Steering | None,
    max_pairs: int | None,
    progress: bool,
) -> Screened[T]:
    """Go through the pairs in order until `max_pairs` are usable. The outcome doesn't depend on batch sizes."""
    if max_pairs is not None:
        check_count("max_pairs", max_pairs)
    candidates = [pair for pair in prepared if isinstance(pair, Prepared)]
    for pair in candidates if steer is not None else ():
        bind(steer, engine.lens, [pair.base.spans])
    result: Screened[T] = Screened([], [], [pair for pair in prepared if isinstance(pair, Drop)])
    wanted, prefix = max_pairs or len(candidates), Prefix()

    def run(pairs: Sequence[Prepared]) -> list[tuple[Prepared, Drop | T | None]]:
        edits = bind(steer, engine.lens, [pair.base.spans for pair in pairs])
        runs = clean_runs(engine, [group(pair) for pair in pairs], edits, prefix)
        outcomes: list[Drop | T | None] = [check(*both) for both in zip(pairs, runs.logits, strict=True)]
        usable = [at for at, outcome in enumerate(outcomes) if outcome is None][: wanted - len(result.pairs)]
        for at, value in zip(
            usable, measure(Batch(pairs, usable, runs, edits)) if usable else (), strict=True
        ):
            outcomes[at] = value
        return list(zip(pairs, outcomes, strict=True))

    def limit() -> int:
        return batch_limit(engine, wanted - len(result.pairs))

    outcomes = engine.batches(candidates, lambda pair: group_cost(engine, group(pair)), run, limit)
    bar = tqdm(total=min(wanted, len(candidates)), unit="pair", delay=2, leave=False, disable=not progress)
    with closing(bar):
        for pair, outcome in outcomes:
            if isinstance(outcome, Drop):
                result.drops.append(outcome)
            elif outcome is not None:
                result.pairs.append(pair)
                result.values.append(outcome)
            bar.set_postfix(usable=len(result.pairs), dropped=len(result.drops), refresh=False)
            bar.update(int(wanted >= len(candidates) or not isinstance(outcome, Drop)))
            if len(result.pairs) == max_pairs:
                result.drops[:] = [drop for drop in result.drops if drop.index < pair.index]
                break
    result.drops.sort(key=lambda drop: drop.index)
    return result
