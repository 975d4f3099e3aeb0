"""What every result with an onset has, whether its curve is of flips or of a loss."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Float

from instrlens.analyses.figures import Panel
from instrlens.errors import InputError
from instrlens.experiment import ExperimentResult
from instrlens.stats import Estimate, Onset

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

    @abstractmethod
    def _lines(self) -> Mapping[str, Estimate]:
        """Each span's mean curve. The first gives the onset."""

    def _falls(self) -> Sequence[Onset]:
        """Each fall of the curve, where the analysis looks for several."""
        return ()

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


def own_count(result: OnsetCurve) -> int:
    """How many pairs the model could use, whether or not those that it is compared with could."""
    return result.n_pairs + result.dropped.get(NOT_SHARED, 0)


def panel_of(result: OnsetCurve, *spans: str) -> Panel:
    """The onset for a figure, with the curves of some spans, or else the one that gives it."""
    lines = result._lines()
    chosen = {name: lines[name] for name in spans or list(lines)[:1]}
    falls = result._falls()
    is_rate = not result.quantity.startswith("loss")
    return Panel(
        chosen,
        result.layer,
        result.interval,
        result.n_pairs,
        result.gradual,
        result.partial,
        is_rate=is_rate,
        steps=falls if len(falls) > 1 else (),
        kinds=result.provenance.layer_kinds,
    )


def behind(onset: OnsetCurve | None, n_layers: int) -> tuple[Panel, str] | None:
    """An onset to draw behind another figure of a model with so many layers, and what its curve shows."""
    if onset is not None and (not isinstance(onset, OnsetCurve) or onset.n_layers != n_layers):
        raise InputError(
            f"onset must be a result of find_onset or knockout_sweep on a model of {n_layers} layers."
        )
    return None if onset is None else (panel_of(onset), onset.quantity)
