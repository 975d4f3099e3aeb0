"""The one screening loop: run each pair unpatched, and hand the usable ones to a measurement."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, TypeVar

from jaxtyping import Float
from torch import Tensor

from instrlens.engine.edits import Steering, bind
from instrlens.engine.running import Engine, progress_bar
from instrlens.engine.runs import Group, Runs
from instrlens.engine.sweep import sweep
from instrlens.errors import check_count
from instrlens.onset.labels import Label, best_logit
from instrlens.onset.pairs import Drop, Prepared
from instrlens.onset.scoring import Asked, chosen_token, settle

T = TypeVar("T")
Logits = Float[Tensor, " vocab"]


class Batch(NamedTuple):
    """Clean runs of some pairs. `usable` lists the ones that passed, by their place in `pairs`."""

    pairs: Sequence[Prepared]
    usable: Sequence[int]
    runs: Runs


class Check(Protocol):
    """What decides whether the model answers a pair."""

    def could_pass(self, pair: Prepared, side: int, logits: Logits) -> bool:
        """Whether one prompt's first token leaves its answer possible. If the base's doesn't, nothing more is run."""

    def verdicts(self, pairs: Sequence[Prepared], runs: Runs) -> list[Prepared | Drop]:
        """Each pair with its labels settled, or why it is dropped."""


def screen(
    engine: Engine,
    prepared: Sequence[Prepared | Drop],
    check: Check,
    measure: Callable[[Batch], Sequence[T]],
    *,
    group: Callable[[Prepared], Group] = lambda pair: Group(pair.tokens),
    steer: Steering | None = None,
    max_pairs: int | None,
    progress: bool,
) -> Iterator[tuple[Prepared, T] | Drop]:
    """Yield each pair's measurement or drop, in order, until `max_pairs` are usable, whatever the batch sizes."""
    if max_pairs is not None:
        check_count("max_pairs", max_pairs)
    candidates = [pair for pair in prepared if isinstance(pair, Prepared)]
    for pair in candidates if steer is not None else ():
        bind(steer, engine.model, [pair.base.spans])
    wanted, done = min(max_pairs or len(candidates), len(candidates)), 0

    together = (
        8 if engine.model.device.type == "cpu" else 64
    )  # Pairs that are measured, and yielded, at once.

    def measure_batch(runs: Runs, some: Sequence[int]) -> Iterator[tuple[Prepared, T] | Drop]:
        given = [candidates[at] for at in some]
        verdicts = check.verdicts(given, runs)
        pairs = [new if isinstance(new, Prepared) else old for old, new in zip(given, verdicts, strict=True)]
        # `done` is kept by the loop below, which ends before it reaches a usable pair beyond `max_pairs`.
        usable = [at for at, verdict in enumerate(verdicts) if isinstance(verdict, Prepared)][: wanted - done]
        parts = (usable[first : first + together] for first in range(0, len(usable), together))
        values = (
            value for part in parts for _, value in zip(part, measure(Batch(pairs, part, runs)), strict=True)
        )
        for verdict in verdicts:
            yield verdict if isinstance(verdict, Drop) else (verdict, next(values))

    outcomes = sweep(
        engine,
        [group(pair) for pair in candidates],
        measure_batch,
        edits=lambda some: bind(steer, engine.model, [candidates[at].base.spans for at in some]),
        hopeful=lambda at, logits: check.could_pass(candidates[at], 0, logits[-1]),
        # Most pairs may fail, so more are screened at once than are measured, unless few are missing.
        limit=lambda: min(max(wanted - done, 4), 4 * together),
    )
    with closing(progress_bar(None, wanted, "pair", progress)) as bar:
        for count, entry in enumerate(prepared, 1):
            outcome = next(outcomes) if isinstance(entry, Prepared) else entry
            yield outcome
            done += not isinstance(outcome, Drop)
            bar.set_postfix(usable=done, dropped=count - done, refresh=False)
            if isinstance(entry, Prepared) and (wanted == len(candidates) or not isinstance(outcome, Drop)):
                bar.update()
            if done == max_pairs:
                return


@dataclass(frozen=True)
class AnswerCheck:
    """The `Check` of `find_onset`. Pairs that are known to be `screened` only have their labels settled."""

    scoring: str
    screened: bool = False

    def could_pass(self, pair: Prepared, side: int, logits: Logits) -> bool:
        mine, other = pair.labels[side], pair.labels[1 - side]
        if self.screened:
            return True
        if self.scoring == "argmax":
            return int(logits.argmax()) in mine.starts
        return bool(best_logit(logits, mine.starts) > best_logit(logits, other.whole))

    def verdicts(self, pairs: Sequence[Prepared], runs: Runs) -> list[Prepared | Drop]:
        logits = [found[:, -1] for found in runs.logits]
        failed = [
            [side for side, row in enumerate(found) if not self.could_pass(pair, side, row)]
            for pair, found in zip(pairs, logits, strict=True)
        ]
        asked = [
            Asked(pair.labels[side], pair.labels[1 - side], at, side)
            for at, pair in enumerate(pairs)
            if not failed[at]
            for side in (0, 1)
        ]
        labels, verdicts = iter(settle(runs, asked)), list[Prepared | Drop]()
        for pair, found, wrong in zip(pairs, logits, failed, strict=True):
            if not wrong:
                pair = replace(pair, labels=(next(labels), next(labels)))
                wrong = [side for side in (0, 1) if not self._is_right(pair, side, found[side])]
            verdicts.append(self._drop(pair, wrong, found, runs) if wrong else pair)
        return verdicts

    def _is_right(self, pair: Prepared, side: int, logits: Logits) -> bool:
        mine, other = pair.labels[side], pair.labels[1 - side]
        return self.screened or (
            not mine.unspelled and int(chosen_token(logits, mine, other, self.scoring)) in mine.tokens
        )

    def _drop(
        self, pair: Prepared, wrong: Sequence[int], logits: Float[Tensor, "side vocab"], runs: Runs
    ) -> Drop:
        faults = []
        for side in wrong:
            mine, other, top = pair.labels[side], pair.labels[1 - side], int(logits[side].argmax())
            said = runs.model.tokenizer.decode([top])
            if top in mine.shared and top not in mine.whole + other.whole:
                return Drop.same_start(pair.index, pair.labels, said)
            faults.append(
                f"the {pair.names[side]} prompt {self._fault(mine, other, top, said)} {mine.text!r}"
            )
        return Drop(pair.index, "wrong_answer", "; ".join(faults))

    def _fault(self, mine: Label, other: Label, top: int, said: str) -> str:
        if mine.unspelled and (top in mine.whole or (mine.whole and self.scoring == "choice")):
            return "runs on into a longer word or number after"
        if top in mine.starts or (mine.unspelled and self.scoring == "choice"):
            return f"answered {said!r} and doesn't go on to spell"
        return (
            f"answered {said!r}, not"
            if self.scoring == "argmax"
            else f"preferred {other.text!r} (top token {said!r}), not"
        )
