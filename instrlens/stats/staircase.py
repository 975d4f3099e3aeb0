"""Find every step of a curve that falls in several, as that of a real rule may.

1. For each number of falls, fit the mean curve with level stretches that are joined by straight falls.
2. Take a fit with more falls only if it is clearly closer, and by more than it would be by chance if the
   simpler fit were true.
3. Give each fall its own step and interval, or call it gradual.
"""

from dataclasses import replace
from itertools import pairwise

import numpy as np
from jaxtyping import Float, Int

from instrlens.stats.intervals import resample
from instrlens.stats.shape import TWO_FALLS_ERROR, Fall, is_long
from instrlens.stats.step import (
    MIN_FALL,
    MIN_PAIRS,
    MIN_SIDE,
    Onset,
    locate_onset,
    resampled_onsets,
    reversal_test,
    step_layers,
    whole_interval,
)

MOST_FALLS = 4
SMALLEST_SHARE = 0.15  # Of the whole fall. A smaller one is no step.
SHORTEST_LEVEL = 3  # Layers between two falls. With fewer, they are one.
SHARP_SHARE = 0.1  # Of the depth. A longer fall lies wholly within its interval.
SIMULATIONS = 199

Levels = list[tuple[int, int]]  # The first and last layers of each level stretch.


def find_steps(curves: Float[np.ndarray, "pair layer"], *, seed: int) -> list[Onset]:
    """Each fall of the mean curve that the pairs support, from the lowest layer up.

    If there is none, the list has one entry, whose `reason` says why. Layers that are NaN were not measured.
    """
    single = locate_onset(curves, seed=seed)
    layers = np.flatnonzero(~np.isnan(curves).any(axis=0))
    measured = curves[:, layers]
    if len(curves) < MIN_PAIRS or len(layers) < 2 * MIN_SIDE or reversal_test(measured, seed) > 0.05:
        return [single]
    fits = _fits(measured.mean(axis=0))
    closest = _choose(fits, measured, None)
    supported = _choose(fits, measured, np.random.default_rng(seed))
    if supported > 1:
        return _steps(measured, layers, fits[supported], seed)
    if closest > 1 and single.interval is not None:
        # The curve looks like a staircase, and the pairs are too few to tell. The interval then holds all of it.
        ends = [*single.interval, int(layers[fits[closest][0][1]]), int(layers[fits[closest][-1][0]]) - 1]
        return [replace(single, interval=(min(ends), max(ends)))]
    return [single]


def _errors(curve: Float[np.ndarray, " layer"]) -> Float[np.ndarray, "2 first last"]:
    """The squared error of each stretch as a level, and as a fall between its ends. Infinite where it can't be one."""
    layers = np.arange(len(curve))
    first = layers[:, None]
    size = np.maximum(layers - first + 1, 1)

    def total(values: Float[np.ndarray, " layer"]) -> Float[np.ndarray, "first last"]:
        return np.triu(np.broadcast_to(values, size.shape)).cumsum(axis=1)

    level = total(curve**2) - total(curve) ** 2 / size
    is_level = (layers >= first) & ((size >= SHORTEST_LEVEL) | (first == 0) | (layers == layers[-1]))

    heights = np.triu(curve - curve[first])  # Above the stretch's first layer.
    steps = np.triu(layers - first)
    slope = heights / np.maximum(steps, 1)
    fall = total(heights**2) - 2 * slope * total(heights * steps) + slope**2 * total(steps**2)
    is_fall = (-heights >= SMALLEST_SHARE * -heights.min()) & (-heights.min() >= MIN_FALL)
    # Of falls that tie, the narrowest wins.
    return np.stack([np.where(is_level, level, np.inf), np.where(is_fall, fall + 1e-9 * size, np.inf)])


def _fits(curve: Float[np.ndarray, " layer"]) -> dict[int, Levels]:
    """By its number of falls, each fit of least squared error."""
    depth = len(curve)
    level_error, fall_error = _errors(curve)
    fits = {}
    errors = level_error[0]  # Of the best fit so far whose last level ends at each layer.
    paths: list[Levels] = [[(0, last)] for last in range(depth)]
    for count in range(1, MOST_FALLS + 1):
        falling = errors[:, None] + fall_error
        level = falling.min(axis=0)[:, None] + level_error
        tops = falling.argmin(axis=0)
        errors = level.min(axis=0)
        paths = [[*paths[tops[first]], (int(first), last)] for last, first in enumerate(level.argmin(axis=0))]
        if np.isfinite(errors[-1]):
            fits[count] = paths[-1]
    return fits


def _fitted(curve: Float[np.ndarray, " layer"], levels: Levels) -> Float[np.ndarray, " layer"]:
    heights = [curve[first : last + 1].mean() for first, last in levels]
    return np.interp(np.arange(len(curve)), np.ravel(levels), np.repeat(heights, 2))


def _misfit(curve: Float[np.ndarray, " layer"], levels: Levels) -> float:
    return float(((curve - _fitted(curve, levels)) ** 2).sum())


def _choose(
    fits: dict[int, Levels], curves: Float[np.ndarray, "pair layer"], rng: np.random.Generator | None
) -> int:
    """How many falls to take. With `rng`, more falls must also fit better than chance would have them."""
    mean = curves.mean(axis=0)
    chosen = min(fits, default=0)
    for count in fits:
        simpler = _misfit(mean, fits[chosen])
        closer = _misfit(mean, fits[count])
        if closer + 1e-9 >= TWO_FALLS_ERROR * simpler:
            continue
        if rng is not None:
            truth = _fitted(mean, fits[chosen])
            gains = [_gain(_simulated(curves, truth, rng), chosen, count) for _ in range(SIMULATIONS)]
            if (1 + sum(gain >= simpler - closer for gain in gains)) / (1 + SIMULATIONS) > 0.05:
                continue
        chosen = count
    return chosen


def _simulated(
    curves: Float[np.ndarray, "pair layer"], truth: Float[np.ndarray, " layer"], rng: np.random.Generator
) -> Float[np.ndarray, " layer"]:
    """The mean curve of as many new pairs, if the true one were `truth`."""
    if np.isin(curves, (0, 1)).all():  # Each pair flips up to a layer of its own.
        return (rng.random((len(curves), 1)) < truth).mean(axis=0)
    return truth + rng.choice(curves, len(curves)).mean(axis=0) - curves.mean(axis=0)


def _gain(curve: Float[np.ndarray, " layer"], fewer: int, more: int) -> float:
    """How much of the error with `fewer` falls goes, if there may be up to `more`."""
    misfits = {count: _misfit(curve, levels) for count, levels in _fits(curve).items() if count <= more}
    simple = [misfit for count, misfit in misfits.items() if count <= fewer]
    return min(simple) - min(misfits.values()) if simple else 0.0


def _steps(
    curves: Float[np.ndarray, "pair measured"],
    layers: Int[np.ndarray, " measured"],
    levels: Levels,
    seed: int,
) -> list[Onset]:
    """A step for each fall, fitted between the falls on either side of it."""
    whole = np.full(layers[-1] + 1, np.nan)
    whole[layers] = curves.mean(axis=0)
    steps = []
    for (first, top), (bottom, last) in pairwise(levels):
        before = float(curves[:, first : top + 1].mean())
        after = float(curves[:, bottom : last + 1].mean())
        fall = Fall(int(layers[top]), int(layers[bottom]), before - after)
        if is_long(fall, whole):
            steps.append(Onset(before=before, after=after, gradual=(fall.first, fall.last)))
            continue
        # A layer is repeated at each end, so that the step may lie next to either.
        window = np.pad(curves[:, first : last + 1], ((0, 0), (1, 1)), mode="edge")
        best = int(step_layers(window.mean(axis=0)))
        low, high = whole_interval(resampled_onsets(window, resample(len(curves), seed=seed)), best)
        interval = int(layers[first + low - 1]), int(layers[first + high]) - 1
        if fall.last - fall.first > max(1, SHARP_SHARE * len(whole)):
            # Every resample may agree on the middle of a ramp. No one layer of it is the step.
            interval = min(interval[0], fall.first), max(interval[1], fall.last - 1)
        steps.append(Onset(int(layers[first + best - 1]), interval, before, after))
    return steps
