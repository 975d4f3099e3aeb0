"""Each pair's measurements, as plain values that a study can store and a search can fill in."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pydantic
from jaxtyping import Float

from instrlens.experiment import Drop, Measurements
from instrlens.results import Provenance
from instrlens.stats import search_path

# One pair's flips, its logit differences, and whether it gave neither answer. NaN where not measured.
# Under a check they are its flips, the change in its reply's log-probability, and whether a reply was unsound.
PairValues = Float[np.ndarray, "3 span layer"]


@dataclass(frozen=True)
class PairReplies:
    """What the model replied in one pair that a check judged.

    Attributes:
        base: The reply to the prompt with the rule.
        source: The reply to the other prompt.
        patched: The reply under the patch at each layer. None where that wasn't measured.
        verdicts: For each of those, its verdict, such as "passes", "fails" or "loops".
    """

    base: str
    source: str
    patched: list[str | None]
    verdicts: list[str | None]


@dataclass(frozen=True)
class OnsetRow:
    """One usable pair. `unreachable` says of each span whether it ends before the first difference."""

    index: int
    key: str
    values: PairValues
    unreachable: list[bool]
    replies: PairReplies | None = None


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

    @classmethod
    def of(cls, rows: list[OnsetRow], found: Measurements, n_layers: int) -> "OnsetRows":
        """Some rows, with the record of the run that measured them."""
        settings = {name: found.settings[name] for name in ("chat", "steer")} | found.encoding()
        if "check" in found.settings:
            settings |= {name: found.settings[name] for name in ("scoring", "check", "max_new_tokens")}
        return cls(
            rows, found.drops, n_layers, settings, found.path, found.fallback, found.provenance, found.partial
        )

    def searched(self) -> list[int]:
        """The layers that a search reads. Once it has no `gaps`, they don't depend on how pairs were batched."""
        return searched_layers([row.values for row in self.rows], self.n_layers)

    def gaps(self) -> dict[int, list[int]]:
        """The layers that a search still needs, by pair index."""
        path = self.searched()
        return {row.index: lacking for row in self.rows if (lacking := lacking_layers(row.values, path))}

    def fill(self, more: "OnsetRows") -> None:
        """Take in further layers of some of the pairs."""
        mine = {row.index: row.values for row in self.rows}
        for row in more.rows:
            np.copyto(mine[row.index], row.values, where=np.isnan(mine[row.index]))


def searched_layers(values: Iterable[PairValues], n_layers: int) -> list[int]:
    """The layers that a search reads, up to the first that it has yet to measure."""
    flips = np.array([one[0, 0] for one in values]).reshape(-1, n_layers)
    with np.errstate(invalid="ignore"):
        return search_path(np.nansum(flips, axis=0) / (~np.isnan(flips)).sum(axis=0))


def lacking_layers(values: PairValues, layers: Sequence[int]) -> list[int]:
    """Those of some layers at which a pair has not been measured."""
    return [layer for layer in layers if np.isnan(values[0, 0, layer])]
