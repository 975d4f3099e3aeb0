"""Tests of paired differences, and their correction for how many were made."""

import numpy as np
from jaxtyping import Float
from scipy.stats import binomtest

FLIPS = 20_000


def paired_p(differences: Float[np.ndarray, " n"], *, seed: int) -> float:
    """Two-sided, by flipping signs. On wins and losses it is McNemar's exact test."""
    moved = differences[differences != 0]
    if not len(moved):
        return 1.0 if len(differences) else np.nan
    if np.ptp(abs(moved)) == 0:
        return float(binomtest(int((moved > 0).sum()), len(moved)).pvalue)
    signs = np.random.default_rng(seed).choice(np.array([-1, 1], np.int8), size=(FLIPS, len(moved)))
    return float((1 + (abs(signs @ moved) >= abs(moved.sum()) - 1e-12).sum()) / (1 + FLIPS))


def holm(p_values: Float[np.ndarray, " test"]) -> Float[np.ndarray, " test"]:
    """Holm's adjusted p-values. A NaN is no test, and stays NaN."""
    order = np.argsort(p_values)[: (~np.isnan(p_values)).sum()]
    adjusted = np.full(len(p_values), np.nan)
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return adjusted
