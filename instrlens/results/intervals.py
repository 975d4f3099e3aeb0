"""Confidence intervals. All are at 95%."""

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from scipy.special import ndtri

RESAMPLES = 1000


def wilson(successes: ArrayLike, n: ArrayLike) -> tuple[Float[np.ndarray, "..."], Float[np.ndarray, "..."]]:
    """Wilson score interval of a proportion. With no trials it is 0 to 1."""
    k, total = np.asarray(successes, dtype=float), np.asarray(n, dtype=float)
    z = ndtri(0.975)
    centre = (k + z**2 / 2) / (total + z**2)
    half = z * np.sqrt(k * (total - k) / np.maximum(total, 1) + z**2 / 4) / (total + z**2)
    return np.where(k == 0, 0.0, centre - half), np.where(k == total, 1.0, centre + half)


def resample(n: int, *, seed: int) -> Int[np.ndarray, "resample n"]:
    """Row indices of 1,000 bootstrap resamples."""
    return np.random.default_rng(seed).integers(n, size=(RESAMPLES, n))


def mean_interval(
    values: ArrayLike, *, seed: int
) -> tuple[Float[np.ndarray, "..."], Float[np.ndarray, "..."]]:
    """Percentile bootstrap interval of the mean over the first axis. NaN with fewer than two rows."""
    data = np.asarray(values, dtype=float)
    if len(data) < 2:
        return np.full(data.shape[1:], np.nan), np.full(data.shape[1:], np.nan)
    draws = resample(len(data), seed=seed)
    # A map takes one resample at a time, since all of them at once might not fit in memory.
    means = data[draws].mean(axis=1) if data.ndim == 1 else [data[rows].mean(axis=0) for rows in draws]
    low, high = np.percentile(means, [2.5, 97.5], axis=0)
    return low, high


def rate_interval(values: Float[np.ndarray, " n"], *, seed: int) -> tuple[float, float]:
    """Bootstrap interval of a mean of scores from 0 to 1.

    With passes and failures it is too narrow near 0 and 1, and with equal scores it has no width. In those
    cases it is widened to hold Wilson's interval.
    """
    intervals = [mean_interval(values, seed=seed)]
    if _is_coarse(values):
        intervals.append(wilson(values.sum(), len(values)))
    return float(np.nanmin(intervals)), float(np.nanmax(intervals))


def difference_interval(differences: Float[np.ndarray, " n"], *, seed: int) -> tuple[float, float]:
    """Bootstrap interval of a mean of paired differences from -1 to 1.

    As in `rate_interval`, it is widened: to Bonett and Price's interval, which adds one win and one loss.
    """
    intervals = [mean_interval(differences, seed=seed)]
    if _is_coarse(differences):
        padded = np.append(differences, [1, -1])
        half = ndtri(0.975) * padded.std() / np.sqrt(len(padded))
        intervals.append((padded.mean() - half, padded.mean() + half))
    return max(float(np.nanmin(intervals)), -1.0), min(float(np.nanmax(intervals)), 1.0)


def _is_coarse(values: Float[np.ndarray, " n"]) -> bool:
    return bool((values == values.round()).all() or np.ptp(values) == 0)
