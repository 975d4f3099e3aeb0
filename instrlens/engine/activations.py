"""Keep one run's activations, to put them into another."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor

from instrlens.engine.edits import Constant, Edits, Place, SpanRows
from instrlens.engine.runs import Rerun, Runs
from instrlens.engine.walk import Variant
from instrlens.models import Site

Activation = Float[Tensor, "batch query ..."]


class Activations:
    """What some groups of a `Runs` hold at some sites, each from its own start on."""

    def __init__(self, runs: Runs, starts: Mapping[int, int]) -> None:
        self.runs = runs
        self.starts = starts
        self.shape = len(starts), max(runs.groups[at].length - start for at, start in starts.items())
        places = torch.zeros(2, 2 * len(runs.groups), dtype=torch.long)
        for row, (at, start) in enumerate(starts.items()):
            places[:, at] = torch.tensor([row, start])
            places[:, len(runs.groups) + at] = torch.tensor([row, start + runs.groups[at].shift(-1)])
        self.places = Constant(places)  # For each of `edit_rows`, its row of the tables, and its start.
        self.tables: dict[tuple[Site, int], Float[Tensor, "row pos ..."]] = {}

    @classmethod
    def of(
        cls, runs: Runs, starts: Mapping[int, int], side: int, wanted: Iterable[tuple[Site, int]]
    ) -> "Activations":
        """Those of one side's clean runs."""
        found = cls(runs, starts)
        recorder = found.recorder(wanted)
        variant = Variant(min(layer for _, layer in recorder.table), runs.edits + recorder)
        for _ in runs.branch([Rerun(at, side, start) for at, start in starts.items()], [variant]):
            pass
        return found

    def recorder(self, wanted: Iterable[tuple[Site, int]]) -> Edits:
        """Edits that change nothing, and keep what they see."""
        return Edits({key: (partial(self._keep, key),) for key in wanted})

    def _keep(self, key: tuple[Site, int], activation: Activation, place: Place) -> Activation:
        if key not in self.tables:
            self.tables[key] = activation.new_zeros(*self.shape, *activation.shape[2:])
        rows, columns = self._index(place)
        real = (columns >= 0) & (place.queries > 0)  # Padding has position 0, and is never a row's first.
        real[:, 0] = columns[:, 0] >= 0
        self.tables[key][rows.expand_as(columns)[real], columns[real]] = activation[real]
        return activation

    def _index(self, place: Place) -> tuple[Int[Tensor, "batch 1"], Int[Tensor, "batch query"]]:
        rows, starts = self.places.on(place.rows.device)[:, place.rows, None]
        return rows, place.queries - starts

    def at(self, site: Site, layer: int, place: Place, otherwise: Activation) -> Activation:
        """What was kept for these tokens. Before a group's start it gives `otherwise`."""
        rows, columns = self._index(place)
        kept = self.tables[site, layer].to(otherwise.device)[rows, columns.clamp(min=0)].to(otherwise.dtype)
        return torch.where(spread_like(columns >= 0, kept), kept, otherwise)

    def transplant(
        self, site: Site, layer: int, spans: SpanRows | None = None, heads: Sequence[int] | None = None
    ) -> Edits:
        """An edit that puts back what was kept: on `spans` or everywhere, and for some `heads` or all."""
        chosen = None if heads is None else Constant(torch.tensor(heads))

        def edit(activation: Activation, place: Place) -> Activation:
            new = self.at(site, layer, place, activation)
            if spans is not None:
                new = torch.where(spread_like(spans.at(place.rows, place.queries), new), new, activation)
            if chosen is None:
                return new
            return activation.index_copy(2, chosen.on(new.device), new[:, :, chosen.on(new.device)])

        return Edits.at(site, [layer], edit)


def spread_like(values: Tensor, activation: Activation) -> Tensor:
    """Values with trailing axes of size 1, so that they broadcast over an activation's."""
    return values.reshape(*values.shape, *[1] * (activation.ndim - values.ndim))
