"""From an attack's scores to its curve and to the repetitions it needs, with intervals."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from instrlens.stats import resample, wilson


@dataclass(frozen=True, eq=False)
class FailureCurve:
    """A failure rate (for state coercion, the output's variance), and the repetitions at its first crossing.

    `low` and `high` are 95% intervals. Repetitions that lie beyond those tried are NaN.
    """

    value: Float[np.ndarray, "bias tried"]
    low: Float[np.ndarray, "bias tried"]
    high: Float[np.ndarray, "bias tried"]
    repetitions: Float[np.ndarray, " bias"]
    repetitions_low: Float[np.ndarray, " bias"]
    repetitions_high: Float[np.ndarray, " bias"]


def repetition_grid(largest: int) -> Int[np.ndarray, " tried"]:
    """1 to `largest`: every number up to 16, then steps of at most an eighth."""
    grid = [1]
    while grid[-1] < largest:
        grid.append(min(grid[-1] + max(grid[-1] // 8, 1), largest))
    return np.array(grid)


def first_crossing(tried: Int[np.ndarray, " tried"], progress: Float[np.ndarray, " tried"]) -> float:
    """Where `progress` first reaches one half, interpolated linearly; infinite if it never does."""
    reached = np.flatnonzero(progress >= 0.5)
    if len(reached) == 0:
        return np.inf
    around = slice(max(reached[0] - 1, 0), reached[0] + 1)
    return float(np.interp(0.5, progress[around], tried[around]))


def failure_curve(
    scores: Float[np.ndarray, "unit bias tried"],
    tried: Int[np.ndarray, " tried"],
    *,
    variance: bool,
    seed: int,
) -> FailureCurve:
    """Average `scores` over units, and bootstrap the crossing by resampling units with their whole curves.

    A rate crosses at 50%. A `variance` crosses at half of what it is at one repetition and the same bias.
    """

    def crossing(curve: Float[np.ndarray, " tried"]) -> float:
        if not variance:
            return first_crossing(tried, curve)
        return first_crossing(tried, 1 - curve / curve[0]) if curve[0] > 0 else np.inf

    units = len(scores)
    value = scores.mean(axis=0)
    draws = np.stack([np.bincount(rows, minlength=units) for rows in resample(units, seed=seed)])
    resampled = np.tensordot(draws, scores, axes=1) / units
    low, high = np.percentile(resampled, [2.5, 97.5], axis=0) if variance else wilson(scores.sum(0), units)
    # A resample that never crosses stays in, as infinity: dropping it would make the interval too narrow.
    crossings = np.apply_along_axis(crossing, -1, resampled)
    earliest = np.percentile(crossings, 2.5, axis=0, method="lower")
    latest = np.percentile(crossings, 97.5, axis=0, method="higher")
    ends = np.stack([np.apply_along_axis(crossing, -1, value), earliest, latest])
    return FailureCurve(value, low, high, *np.where(np.isinf(ends), np.nan, ends))
