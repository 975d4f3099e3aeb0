"""Estimates with their intervals. All are at 95%."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from scipy.special import ndtri

RESAMPLES = 1000
MOST_VALUES = 2**22  # That are resampled at once.

Values = Float[np.ndarray, "..."]
Statistic = Callable[..., Float[np.ndarray, "sample ..."]]
"""From arrays [sample, example, ...] to a value for each sample."""


class Estimate(NamedTuple):
    """A statistic and its interval. Each is a number, a curve or a map."""

    value: Values
    low: Values
    high: Values

    @classmethod
    def exact(cls, value: Values) -> "Estimate":
        """A value with no interval."""
        return cls(value, np.full_like(value, np.nan), np.full_like(value, np.nan))

    @property
    def band(self) -> tuple[Values, Values]:
        """The interval."""
        return self.low, self.high


def wilson(successes: ArrayLike, n: ArrayLike) -> tuple[Float[np.ndarray, "..."], Float[np.ndarray, "..."]]:
    """Wilson score interval of a proportion. With no trials it is 0 to 1."""
    k = np.asarray(successes, dtype=float)
    total = np.asarray(n, dtype=float)
    z = ndtri(0.975)
    centre = (k + z**2 / 2) / (total + z**2)
    half = z * np.sqrt(k * (total - k) / np.maximum(total, 1) + z**2 / 4) / (total + z**2)
    return np.where(k == 0, 0.0, centre - half), np.where(k == total, 1.0, centre + half)


def resample(n: int, *, seed: int) -> Int[np.ndarray, "resample n"]:
    """Row indices of 1,000 bootstrap resamples."""
    return np.random.default_rng(seed).integers(n, size=(RESAMPLES, n))


def bootstrap(statistic: Statistic, *arrays: Values, draws: Int[np.ndarray, "resample n"]) -> Values:
    """A statistic of each resample of some arrays, whose rows belong to the same examples."""
    together = max(MOST_VALUES // max(sum(array.size for array in arrays), 1), 1)
    parts = (draws[first : first + together] for first in range(0, len(draws), together))
    return np.concatenate([statistic(*(array[rows] for array in arrays)) for rows in parts])


def estimate(statistic: Statistic, *arrays: Values, seed: int) -> Estimate:
    """A statistic with its percentile bootstrap interval over examples, which is NaN with fewer than two."""
    value = statistic(*(array[None] for array in arrays))[0]
    if len(arrays[0]) < 2:
        return Estimate.exact(value)
    samples = bootstrap(statistic, *arrays, draws=resample(len(arrays[0]), seed=seed))
    return Estimate(value, *np.percentile(samples, [2.5, 97.5], axis=0))


def estimate_mean(values: ArrayLike, *, seed: int) -> Estimate:
    """The mean over the first axis. It is NaN if there is no row."""
    rows = np.asarray(values, float)
    return estimate(lambda samples: samples.sum(axis=1) / (len(rows) or np.nan), rows, seed=seed)


def estimate_rate(passed: Float[np.ndarray, "example ..."]) -> Estimate:
    """The share of examples that passed, with Wilson's interval. It is NaN if there are none."""
    return Estimate(passed.sum(axis=0) / (len(passed) or np.nan), *wilson(passed.sum(axis=0), len(passed)))


def rate_interval(values: Float[np.ndarray, " n"], *, seed: int) -> tuple[float, float]:
    """Bootstrap interval of a mean of scores from 0 to 1.

    With passes and failures it is too narrow near 0 and 1, and with equal scores it has no width. In those
    cases it is widened to hold Wilson's interval.
    """
    intervals = [estimate_mean(values, seed=seed).band]
    if _is_coarse(values):
        intervals.append(wilson(values.sum(), len(values)))
    return float(np.nanmin(intervals)), float(np.nanmax(intervals))


def difference_interval(differences: Float[np.ndarray, " n"], *, seed: int) -> tuple[float, float]:
    """Bootstrap interval of a mean of paired differences from -1 to 1.

    As in `rate_interval`, it is widened: to Bonett and Price's interval, which adds one win and one loss.
    """
    intervals = [estimate_mean(differences, seed=seed).band]
    if _is_coarse(differences):
        padded = np.append(differences, [1, -1])
        half = ndtri(0.975) * padded.std() / np.sqrt(len(padded))
        intervals.append((padded.mean() - half, padded.mean() + half))
    return max(float(np.nanmin(intervals)), -1.0), min(float(np.nanmax(intervals)), 1.0)


def _is_coarse(values: Float[np.ndarray, " n"]) -> bool:
    return bool((values == values.round()).all() or np.ptp(values) == 0)
