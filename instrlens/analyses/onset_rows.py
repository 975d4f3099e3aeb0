"""Each pair's measures, as plain values that a study can store and a search can fill in."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pydantic
from jaxtyping import Float
from torch import Tensor

from instrlens.analyses.rule_result import PairReplies
from instrlens.experiment import Drop
from instrlens.results import Provenance
from instrlens.stats import search_path

MEASURES = ("flips", "neither", "logit_diff", "log_prob_change")


@dataclass
class OnsetRow:
    """One usable pair.

    Attributes:
        unreachable: For each span, whether it ends before the prompts' first difference.
        measures: Each of `MEASURES`, as `Curve` and `RuleOnset` describe it. It is NaN where it wasn't measured.
        replies: What the model wrote, if a check judged the pair.
    """

    index: int
    key: str
    unreachable: list[bool]
    measures: dict[str, Float[np.ndarray, "span layer"]]
    replies: PairReplies | None = None

    def put(self, layers: Sequence[int], found: Mapping[str, Float[Tensor, " intervention"]]) -> None:
        """Take in some measures of every span, each at some layers."""
        for name, values in found.items():
            self.measures[name][:, layers] = values.reshape(-1, len(layers)).numpy()

    def lacking(self, layers: Sequence[int]) -> list[int]:
        """Those of some layers at which it has not been measured."""
        return [layer for layer in layers if np.isnan(self.measures["flips"][0, layer])]


@dataclass(frozen=True)
class OnsetRows:
    """The outcome of each pair that was screened, and how it was computed."""

    __pydantic_config__ = pydantic.ConfigDict(arbitrary_types_allowed=True)

    rows: list[OnsetRow]
    drops: list[Drop]
    n_layers: int
    settings: dict[str, Any]  # What the run found out, or was told beside its plan.
    path: str
    fallback: str | None
    provenance: Provenance
    partial: bool = False

    def gaps(self) -> dict[int, list[int]]:
        """The layers that a search still needs, by pair index."""
        path = searched_layers(self.rows, self.n_layers)
        return {row.index: lacking for row in self.rows if (lacking := row.lacking(path))}

    def fill(self, more: "OnsetRows") -> None:
        """Take in further layers of some of the pairs."""
        mine = {row.index: row.measures for row in self.rows}
        for row in more.rows:
            for name, values in mine[row.index].items():
                np.copyto(values, row.measures[name], where=np.isnan(values))


def searched_layers(rows: Iterable[OnsetRow], n_layers: int) -> list[int]:
    """The layers that a search reads, up to the first that it has yet to measure.

    Once no row has gaps, they don't depend on how the pairs were batched.
    """
    flips = np.array([row.measures["flips"][0] for row in rows]).reshape(-1, n_layers)
    with np.errstate(invalid="ignore"):
        return search_path(np.nansum(flips, axis=0) / (~np.isnan(flips)).sum(axis=0))
