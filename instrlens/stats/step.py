"""Fit one step to a curve, and decide whether a set of per-pair curves really has one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from instrlens.errors import InputError
from instrlens.stats.intervals import RESAMPLES, bootstrap, resample
from instrlens.stats.shape import fit_shape, is_long

MIN_SIDE = 2
MIN_PAIRS = 5  # The fewest with which the test below can reach p < 0.05.
MIN_FALL = 0.2
MIN_EXPLAINED = 0.5
PLATEAU_SHARE = 1 / 8  # Two falls that are closer than this share of the depth are described as one.
FEWEST_AFTER = 3  # The layers after a fall that tell where it leads.

Layers = Int[np.ndarray, " n"]


@dataclass(frozen=True)
class Step:
    """`layer` is the last layer left of the break. `explained` is the share of variance that it accounts for."""

    layer: int
    before: float
    after: float
    explained: float


def step_gains(curves: Float[np.ndarray, "*curve layer"]) -> Float[np.ndarray, "*curve split"]:
    """The root of the squared error that each allowed break removes, positive where the curve falls."""
    total = curves.shape[-1]
    left = np.arange(MIN_SIDE, total - MIN_SIDE + 1)
    sums = np.cumsum(curves - curves.mean(axis=-1, keepdims=True), axis=-1)[..., left - 1]
    return sums * np.sqrt(total / (left * (total - left)))


def step_layers(curves: Float[np.ndarray, "*curve layer"]) -> Int[np.ndarray, "*curve"]:
    """The best break of each curve. Of breaks that tie within rounding, the earliest."""
    gains = np.abs(step_gains(curves))
    slack = 1e-12 * np.abs(curves).max(axis=-1, keepdims=True)
    return (gains >= gains.max(axis=-1, keepdims=True) - slack).argmax(axis=-1) + MIN_SIDE - 1


def fit_step(curve: ArrayLike) -> Step:
    """Fit the two-mean step of least squared error, with at least two layers a side.

    It always finds one, even in a flat or rising curve. `find_onset` also tests whether the step is real.

    Args:
        curve: One number for each layer, such as a curve's `flip_rate`.

    Returns:
        The last `layer` left of the break, the means `before` and `after` it, and the share of variance `explained`.

    Raises:
        InputError: The curve is not one row of at least four finite numbers.

    Examples:
        >>> il.fit_step([1.0, 0.9, 1.0, 0.1, 0.0]).layer
        2
    """
    try:
        values = np.asarray(curve, dtype=float)
    except (TypeError, ValueError) as error:
        raise InputError("fit_step takes one number for each layer, such as a curve's .flip_rate.") from error
    if values.ndim != 1 or len(values) < 2 * MIN_SIDE or not np.isfinite(values).all():
        raise InputError(
            f"fit_step takes one row of at least 4 finite numbers; got the shape {values.shape}."
        )
    layer = int(step_layers(values))
    spread = values.var() * len(values) if np.ptp(values) else np.inf
    explained = min(step_gains(values)[layer + 1 - MIN_SIDE] ** 2 / spread, 1.0)
    return Step(layer, float(values[: layer + 1].mean()), float(values[layer + 1 :].mean()), float(explained))


@dataclass(frozen=True)
class Onset:
    """A step that passed its tests, or the `reason` that it didn't. The means are those of the best step.

    `gradual` holds the first and last layers of a fall that is too slow to be a step.
    """

    layer: int | None = None
    interval: tuple[int, int] | None = None
    before: float | None = None
    after: float | None = None
    reason: str | None = None
    gradual: tuple[int, int] | None = None


def locate_onset(
    flips: Float[np.ndarray, "pair layer"],
    *,
    seed: int,
    allow_few: bool = False,
    tested: Sequence[int] | None = None,
) -> Onset:
    """Where the mean of per-pair curves falls, with a bootstrap interval over pairs.

    With `allow_few`, too few curves to test give a step that is judged by its shape alone, and no interval.
    Layers that are NaN were not measured. Gaps are bridged by straight lines; the onset is then the last
    measured layer before the break, and its interval spans every gap that it touches. If some layers
    were chosen by looking at the curves, `tested` lists the others: the test against noise reads those alone.
    """
    measured = np.flatnonzero(~np.isnan(flips).any(axis=0))
    if len(measured) == flips.shape[1]:
        return _locate(flips, flips, flips, seed, allow_few)
    if len(measured) < 2 * MIN_SIDE:
        return Onset(reason=f"a step needs at least {2 * MIN_SIDE} measured layers, not {len(measured)}")
    first, bridged = _bridged(flips, measured)
    found = _locate(flips, bridged, flips[:, measured if tested is None else tested], seed, allow_few)
    if found.layer is None:
        return found
    breaks = first + np.array([found.layer, *(found.interval or (found.layer, found.layer))])
    layer = measured[np.searchsorted(measured, breaks[0], side="right") - 1]
    starts, ends = _gaps_of(breaks, measured, flips.shape[1])
    return replace(found, layer=int(layer), interval=found.interval and (int(starts[1]), int(ends[2])))


def _bridged(
    curves: Float[np.ndarray, "pair layer"], measured: Layers
) -> tuple[int, Float[np.ndarray, "pair window"]]:
    """The first layer of the window in which a step is fitted, and the curves there with their gaps filled."""
    # A level layer beyond each end of the window lets the break lie in its outermost gaps too.
    first = max(int(measured[0]) - 1, 0)
    return first, np.stack([fill_gaps(row) for row in curves[:, first : measured[-1] + 2]])


def _gaps_of(breaks: Layers, measured: Layers, depth: int) -> tuple[Layers, Layers]:
    """The first and last layers at which each break could lie, had every layer been measured."""
    below = np.searchsorted(measured, breaks, side="right") - 1
    # In an outermost gap, the curve may be falling beyond the window as well.
    starts = np.where((below == 0) & (measured[0] > 0), MIN_SIDE - 1, measured[below])
    ends = measured[below + 1] - 1
    return starts, np.where(below == len(measured) - 2, np.maximum(ends, depth - MIN_SIDE - 1), ends)


def resampled_bounds(
    curves: Float[np.ndarray, "pair layer"], draws: Int[np.ndarray, "resample pair"]
) -> tuple[Layers, Layers]:
    """The earliest and the latest layer of each resample's onset. They differ where it lies in a gap of NaN."""
    measured = np.flatnonzero(~np.isnan(curves).any(axis=0))
    first, bridged = _bridged(curves, measured)
    return _gaps_of(first + resampled_onsets(bridged, draws), measured, curves.shape[1])


def unless_into_neither(
    onset: Onset,
    flips: Float[np.ndarray, "pair layer"],
    neither: Float[np.ndarray, "pair layer"],
    what: str = "are neither answer",
    since: int = 0,
) -> Onset:
    """The onset, or none if over half of its fall goes to runs that give neither answer.

    Such runs are common for a layer or two, as one answer gives way to the other. So this reads a few layers more.
    The fall is measured from the level that starts at layer `since`, where any earlier fall has ended.
    """
    if onset.gradual is not None:
        top, bottom = onset.gradual
    elif onset.layer is not None:
        top = onset.layer
        bottom = onset.layer + 1
    else:
        return onset
    before = slice(min(since, top), top + 1)
    after = slice(bottom, bottom + max(FEWEST_AFTER, round(PLATEAU_SHARE * flips.shape[1])))
    flip_rate = fill_gaps(flips.mean(axis=0))
    neither_rate = fill_gaps(neither.mean(axis=0))
    fall = flip_rate[before].mean() - flip_rate[after].mean()
    rise = neither_rate[after].mean() - neither_rate[before].mean()
    if rise <= max(fall, 0) / 2:
        return onset
    reason = (
        f"the flip rate falls after layer {top}, but into replies that {what} "
        f"({neither_rate[after].mean():.0%} of the runs in the layers that follow)"
    )
    return Onset(before=onset.before, after=onset.after, reason=reason)


def fill_gaps(curve: Float[np.ndarray, " layer"]) -> Float[np.ndarray, " layer"]:
    """The curve with a straight line across each run of NaN, and level ones at its ends."""
    measured = np.flatnonzero(~np.isnan(curve))
    return np.interp(np.arange(len(curve)), measured, curve[measured])


def _locate(
    flips: Float[np.ndarray, "pair layer"],
    bridged: Float[np.ndarray, "pair window"],
    tested: Float[np.ndarray, "pair some"],
    seed: int,
    allow_few: bool,
) -> Onset:
    """The step is fitted to `bridged`. A ramp is fitted to `flips`, since a bridge would pass for one."""
    n_pairs, n_layers = bridged.shape
    if n_layers < 2 * MIN_SIDE:
        return Onset(reason=f"a step needs at least {2 * MIN_SIDE} layers, and the model has {n_layers}")
    too_few = f"too few usable pairs ({n_pairs}; at least {MIN_PAIRS} are needed)"
    if not n_pairs:
        return Onset(reason=too_few)
    step = fit_step(bridged.mean(axis=0))
    gradual = _gradual(flips.mean(axis=0))
    if n_pairs < MIN_PAIRS and not allow_few:
        reason = too_few
    elif not gradual and step.before - step.after < MIN_FALL - 1e-9:
        reason = (
            f"the curve doesn't fall by {MIN_FALL} (its best step is {step.before:.2f} to {step.after:.2f})"
        )
    elif not gradual and step.explained < MIN_EXPLAINED:
        reason = f"the curve is not a step (the best one explains {step.explained:.0%} of its variance)"
    elif n_pairs >= MIN_PAIRS and (p_value := reversal_test(tested, seed)) > 0.05:
        reason = f"the fall could be noise (p = {p_value:.2f} over {n_pairs} pairs)"
    elif gradual:
        reason = f"the fall is gradual, from layer {gradual[0]} to layer {gradual[1]}"
        return Onset(before=step.before, after=step.after, reason=reason, gradual=gradual)
    elif n_pairs < MIN_PAIRS:
        return Onset(step.layer, None, step.before, step.after)
    else:
        layers = resampled_onsets(bridged, resample(n_pairs, seed=seed))
        return Onset(step.layer, whole_interval(layers, step.layer), step.before, step.after)
    return Onset(before=step.before, after=step.after, reason=reason)


def resampled_onsets(
    curves: Float[np.ndarray, "pair layer"], draws: Int[np.ndarray, "resample pair"]
) -> Int[np.ndarray, " resample"]:
    """The best step of the mean curve in each resample."""
    return bootstrap(lambda some: step_layers(some.mean(axis=1)), curves, draws=draws)


def _gradual(curve: Float[np.ndarray, " layer"]) -> tuple[int, int] | None:
    """The first and last layers of the curve's fall, if it is one long ramp."""
    shape = fit_shape(curve)
    if len(shape.falls) != 1 or shape.explained < MIN_EXPLAINED:
        return None
    fall = shape.falls[0]
    return (fall.first, fall.last) if fall.height >= MIN_FALL - 1e-9 and is_long(fall, curve) else None


def describe_shape(curve: Float[np.ndarray, " layer"]) -> list[str]:
    """A line for the summary of an onset, if one step describes its curve poorly."""
    falls = [fall for fall in fit_shape(curve).falls if fall.height >= MIN_FALL - 1e-9]
    if len(falls) == 2 and falls[1].first - falls[0].last >= PLATEAU_SHARE * len(curve):
        first, second = (f"by {fall.height:.2f} after layer {fall.first}" for fall in falls)
        return [f"The curve has several falls: {first}, and {second}."]
    if np.isnan(curve).any():
        return []
    if np.corrcoef(np.arange(len(curve)), curve)[0, 1] ** 2 <= fit_step(curve).explained:
        return []
    return ["The fall may be gradual: a straight line fits the curve better than this step."]


def whole_interval(samples: Int[np.ndarray, " resample"], estimate: int) -> tuple[int, int]:
    """The central 95% of whole-numbered resamples, rounded outward and widened to hold the estimate."""
    low, high = np.percentile(samples, [2.5, 97.5])
    return min(int(np.floor(low)), estimate), max(int(np.ceil(high)), estimate)


def reversal_test(flips: Float[np.ndarray, "pair layer"], seed: int) -> float:
    """How often the best fall is as large when each pair's curve may be read backward.

    With no trend in depth both readings are equally likely. Reversing keeps the likeness of neighbouring
    layers, which a shuffle would destroy.
    """
    n_pairs = len(flips)
    if 2**n_pairs <= RESAMPLES:
        turned = np.array(list(product((0, 1), repeat=n_pairs)))
    else:
        turned = np.random.default_rng(seed).integers(2, size=(RESAMPLES, n_pairs))
        turned[0] = 0
    falls = step_gains(((1 - turned) @ flips + turned @ flips[:, ::-1]) / n_pairs).max(axis=-1)
    return float((falls >= falls[0] - 1e-12).mean())
