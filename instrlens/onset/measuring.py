"""Screen prepared pairs, and measure the usable ones at the layers that a plan asks for."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pydantic
import torch
from jaxtyping import Float
from torch import Tensor

from instrlens.engine.edits import Steering
from instrlens.engine.running import Engine
from instrlens.engine.runs import Group, Patch, Rerun, first_true
from instrlens.engine.walk import Variant
from instrlens.onset import knockout
from instrlens.onset.pairs import Drop, Prepared, templated
from instrlens.onset.plan import Plan
from instrlens.onset.replies import NEITHER
from instrlens.onset.scoring import score_branches
from instrlens.onset.screening import AnswerCheck, Batch, screen
from instrlens.onset.search import search_path
from instrlens.results import Provenance

# One pair's flips, its logit differences, and whether it gave neither answer. NaN where not measured.
Values = Float[np.ndarray, "3 span layer"]


@dataclass(frozen=True)
class Row:
    """One usable pair. `unreachable` says of each span whether it ends before the first difference."""

    index: int
    key: str
    values: Values
    unreachable: list[bool]


@dataclass(frozen=True)
class Measured:
    """The outcome of each pair that was screened, and how it was computed."""

    __pydantic_config__ = pydantic.ConfigDict(arbitrary_types_allowed=True)

    rows: list[Row]
    drops: list[Drop]
    n_layers: int
    chat: bool
    path: str
    fallback: str | None
    provenance: Provenance

    def searched(self) -> list[int]:
        """The layers that a search reads. Once it has no `gaps`, they don't depend on how pairs were batched."""
        return _searched([row.values for row in self.rows], self.n_layers)

    def gaps(self) -> dict[int, list[int]]:
        """The layers that a search still needs, by pair index."""
        path = self.searched()
        return {row.index: lacking for row in self.rows if (lacking := _lacking(row.values, path))}

    def fill(self, more: "Measured") -> None:
        """Take in further layers of some of the pairs."""
        mine = {row.index: row.values for row in self.rows}
        for row in more.rows:
            np.copyto(mine[row.index], row.values, where=np.isnan(mine[row.index]))


class CutShort(KeyboardInterrupt):
    """Ctrl-C, with the pairs that were done by then."""

    def __init__(self, measured: Measured) -> None:
        self.measured = measured


def _searched(values: Iterable[Values], n_layers: int) -> list[int]:
    flips = np.array([one[0, 0] for one in values]).reshape(-1, n_layers)
    with np.errstate(invalid="ignore"):
        return search_path(np.nansum(flips, axis=0) / (~np.isnan(flips)).sum(axis=0))


def _lacking(values: Values, layers: Sequence[int]) -> list[int]:
    return [layer for layer in layers if np.isnan(values[0, 0, layer])]


def measure_pairs(
    engine: Engine,
    prepared: Sequence[Prepared | Drop],
    plan: Plan,
    *,
    steer: Steering | None = None,
    max_pairs: int | None = None,
    screened: bool = False,
    progress: bool = False,
) -> Measured:
    """Measure the pairs that pass screening, or all of them if they are already `screened`.

    In a search each batch follows the mean curve so far, while its clean runs are at hand. Early batches can
    therefore be left with gaps.
    """
    model, knocking = engine.model, plan.method == "knockout"
    fixed = None if isinstance(plan.layers, str) else model.checked_layers(plan.layers)
    if knocking:
        prepared = [_readable(pair) for pair in prepared]
    so_far: dict[int, Values] = {}

    def measure(batch: Batch) -> list[Values]:
        values = np.full((len(batch.usable), 3, len(plan.spans), model.n_layers), np.nan)
        so_far.update(zip((batch.pairs[at].index for at in batch.usable), values, strict=True))
        while layers := _lacking(values[0], fixed or _searched(so_far.values(), model.n_layers)):
            values[..., layers] = (_knock_out if knocking else _patch)(engine, plan, layers, batch).numpy()
        return list(values)

    found = screen(
        engine,
        prepared,
        AnswerCheck(plan.scoring, screened),
        measure,
        group=_knockout_group if knocking else lambda pair: Group(pair.tokens),
        steer=steer,
        max_pairs=max_pairs,
        progress=progress,
    )
    measured = Measured(
        [], [], model.n_layers, templated(prepared), engine.path, engine.fallback, model.provenance()
    )
    try:
        for outcome in found:
            if isinstance(outcome, Drop):
                measured.drops.append(outcome)
            else:
                pair, values = outcome
                unreachable = [not knocking and _unreachable(pair, name) for name in plan.spans]
                measured.rows.append(Row(pair.index, pair.key, values, unreachable))
    except KeyboardInterrupt as interrupt:
        raise CutShort(measured) from interrupt
    return measured


def _unreachable(pair: Prepared, name: str) -> bool:
    return pair.spans[name].indices[-1] < first_true(Group(pair.tokens).differs)


def _patch(
    engine: Engine, plan: Plan, layers: Sequence[int], batch: Batch
) -> Float[Tensor, "pair 3 span layer"]:
    patches = [Patch(at, batch.pairs[at].spans[name].mask) for at in batch.usable for name in plan.spans]
    labels = [batch.pairs[patch.group].labels[::-1] for patch in patches]
    variants = [Variant(layer, batch.runs.edits) for layer in layers]
    answers, margins = score_branches(batch.runs, patches, variants, labels, plan.scoring)
    values = torch.stack([answers == 0, margins, answers == NEITHER], dim=1)
    return values.unflatten(0, (-1, len(plan.spans))).transpose(1, 2)


def _readable(pair: Prepared | Drop) -> Prepared | Drop:
    for name, span in pair.spans.items() if isinstance(pair, Prepared) else ():
        if span.mask[-1]:
            return Drop(
                pair.index, "span_ends_prompt", f"{name!r} holds the last token, which can't be hidden"
            )
    return pair


def _knockout_group(pair: Prepared) -> Group:
    return Group(pair.tokens, earliest=min(map(knockout.first_reader, pair.spans.values())))


def _knock_out(
    engine: Engine, plan: Plan, layers: Sequence[int], batch: Batch
) -> Float[Tensor, "pair 3 span layer"]:
    values = torch.empty(len(plan.spans), 2 * len(batch.usable), 3, len(layers), dtype=torch.float32)
    for name, found in zip(plan.spans, values, strict=True):
        spans = [pair.spans[name] for pair in batch.pairs]
        reruns = [Rerun(at, side, knockout.first_reader(spans[at])) for at in batch.usable for side in (0, 1)]
        variants = knockout.from_each_layer(engine.model, spans, batch.runs.edits)
        labels = [(batch.pairs[at].labels[side], batch.pairs[at].labels[1 - side]) for at, side, _ in reruns]
        chosen = [variants[layer] for layer in layers]
        answers, margins = score_branches(batch.runs, reruns, chosen, labels, plan.scoring)
        found[:] = torch.stack([answers != 0, -margins, answers == NEITHER], dim=1)
    # A pair counts as its worse prompt does.
    return values.unflatten(1, (-1, 2)).amax(dim=2).permute(1, 2, 0, 3)
