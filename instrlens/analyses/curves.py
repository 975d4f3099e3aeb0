"""What every result with an onset has, whether its curve is of flips or of a loss."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
from jaxtyping import Float
from plotly.graph_objects import Figure
from typing_extensions import Self

from instrlens.analyses.base import ExperimentResult
from instrlens.analyses.figures import Panel, add_behind
from instrlens.errors import InputError
from instrlens.stats import MIN_PAIRS, Estimate, Onset

NOT_SHARED = "not_shared"  # Why a usable pair is left out of a comparison.


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class OnsetCurve(ExperimentResult):
    """A curve over layers for each pair, and the onset at which their mean falls.

    Attributes:
        layer: The last layer, from 0, before the curve falls. None when `reason` says why there is none.
        interval: Its 95% bootstrap interval over pairs. None with fewer than five pairs.
        before: The curve's mean up to and at the best step.
        after: Its mean after that step.
        reason: Why there is no onset. None if there is one.
        gradual: The first and last layers of a fall that is too slow to have an onset.
        pair_keys: A digest of each usable pair's prompts, by which two results are matched.
        seed: The seed of the bootstrap and of the test of the step.

    Examples:
        >>> result = il.knockout_sweep(model, dataset)
        >>> result.layer, result.interval, result.relative_depth
    """

    layer: int | None
    interval: tuple[int, int] | None
    before: float | None
    after: float | None
    reason: str | None
    gradual: tuple[int, int] | None = None
    pair_keys: list[str] = field(default_factory=list)
    seed: int

    @property
    @abstractmethod
    def by_pair(self) -> Float[np.ndarray, "pair layer"]:
        """The curves that the onset is fitted to."""

    @property
    @abstractmethod
    def quantity(self) -> str:
        """What the curves show."""

    @property
    @abstractmethod
    def _span(self) -> str:
        """The name of the span that gives the onset."""

    @abstractmethod
    def _estimates(self) -> Mapping[str, Estimate]:
        """Each span's mean curve. The first gives the onset."""

    @abstractmethod
    def _locate(self) -> Onset:
        """The onset that the curves give."""

    @classmethod
    def _of(cls, **fields: Any) -> Self:
        """The result with these curves, and the onset that they give."""
        return cls(**asdict(Onset()), **fields)._fitted()

    def _fitted(self) -> Self:
        return replace(self, **asdict(self._locate()))

    def _on_rows(self, rows: Sequence[int]) -> Self:
        """A copy with some of the pairs. Its onset has yet to be fitted to those."""
        return replace(with_rows(self, rows), pair_keys=[self.pair_keys[row] for row in rows])

    def _falls(self) -> Sequence[Onset]:
        """What a figure marks."""
        return [Onset(self.layer, self.interval, gradual=self.gradual)]

    def _describe_onset(self) -> str:
        sure = f"no interval from fewer than {MIN_PAIRS} examples"
        sure = sure if self.interval is None else "95% interval {} to {}".format(*self.interval)
        return f"Onset: layer {self.layer} of {self.n_layers} ({sure})"

    @property
    def n_layers(self) -> int:
        """The model's depth."""
        return self.by_pair.shape[1]

    @property
    def measured_layers(self) -> list[int]:
        """The layers at which the curves have values."""
        return np.flatnonzero(~np.isnan(self.by_pair).any(axis=0)).tolist() if len(self.by_pair) else []

    @property
    def relative_depth(self) -> float | None:
        """`layer / n_layers`: the share of blocks that come before the onset's residual."""
        return None if self.layer is None else self.layer / self.n_layers


def with_rows(holder: Any, rows: Sequence[int]) -> Any:
    """A result or a curve with some rows of each of its arrays, which all have a row for each pair."""
    arrays = {name: value[rows] for name, value in vars(holder).items() if isinstance(value, np.ndarray)}
    return replace(holder, **arrays)


def own_count(result: OnsetCurve) -> int:
    """How many pairs the model could use, whether or not those that it is compared with could."""
    return result.n_pairs + result.dropped.get(NOT_SHARED, 0)


def panel_of(result: OnsetCurve, *spans: str) -> Panel:
    """The onset for a figure, with the curves of some spans, or else the one that gives it."""
    curves = result._estimates()
    chosen = {name: curves[name] for name in spans or list(curves)[:1]}
    is_rate = not result.quantity.startswith("loss")
    kinds = result.provenance.layer_kinds
    return Panel(chosen, result.n_pairs, result._falls(), kinds, result.partial, is_rate)


def over_onset(figure: Figure, onset: OnsetCurve | None, n_layers: int) -> Figure:
    """A figure of a model with so many layers, with an onset's curve drawn behind it."""
    if onset is None:
        return figure
    if not isinstance(onset, OnsetCurve) or onset.n_layers != n_layers:
        raise InputError(
            f"onset must be a result of find_onset or knockout_sweep on a model of {n_layers} layers."
        )
    add_behind(figure, panel_of(onset), onset.quantity)
    return figure
