"""Estimates over turns that come in chats. The turns of one chat go together, so the chat is the unit.

Each function takes a row for each chat: a sum over its turns, such as its passes, and how many turns it has.
"""

import numpy as np
from jaxtyping import Float
from scipy.stats import beta, fisher_exact, t

from instrlens.stats.significance import FLIPS

Counts = Float[np.ndarray, "chat 2"]
Interval = tuple[float, float, float]  # A value, and the ends of its 95% interval.


def rate_over_chats(counts: Counts) -> Interval:
    """The share that passes, with Clopper and Pearson's interval for the independent turns that they are worth."""
    if not counts[:, 1].any():
        return np.nan, np.nan, np.nan
    kept, lost = _as_independent(counts)
    low = beta.ppf(0.025, kept, lost + 1) if kept else 0.0
    high = beta.ppf(0.975, kept + 1, lost) if lost else 1.0
    return float(counts[:, 0].sum() / counts[:, 1].sum()), float(low), float(high)


def higher_p(first: Counts, second: Counts) -> float:
    """Fisher's one-sided test that the first rate is the higher, on the independent turns that each is worth."""
    table = np.round([_as_independent(first), _as_independent(second)]).astype(int)
    return float(fisher_exact(table, alternative="greater").pvalue)


def _as_independent(counts: Counts) -> tuple[float, float]:
    """The passes and failures of as many independent turns as would give the rate the same variance.

    A small log may lack the rare chat that goes wholly the other way, so the variance is reckoned with one such chat.
    """
    passes, turns = counts.T
    rate = passes.sum() / turns.sum()
    size = (turns**2).sum() / turns.sum()  # Of the chat that a random turn is in.
    seen = ((passes - rate * turns) ** 2).sum() + size**2
    if_independent = turns.sum() * rate * (1 - rate) + size
    worth = turns.sum() / np.clip(seen / if_independent, 1, size)
    return rate * worth, (1 - rate) * worth


def mean_over_chats(sums: Counts) -> Interval:
    """The mean over turns, with Student's interval. One chat gives none."""
    totals, turns = sums[sums[:, 1] > 0].T
    mean = totals.sum() / (turns.sum() or np.nan)
    half = _half_width((totals - mean * turns) / turns.sum())
    return float(mean), float(mean - half), float(mean + half)


def change_over_chats(before: Counts, after: Counts, *, paired: bool) -> Interval:
    """How far a rate has risen. If `paired`, both have the same chats in the same order."""
    old, old_low, old_high = rate_over_chats(before)
    new, new_low, new_high = rate_over_chats(after)
    change = new - old
    if not paired or np.isnan(change):  # Newcombe's interval.
        down = np.hypot(new - new_low, old_high - old)
        up = np.hypot(new_high - new, old - old_low)
        return change, float(change - down), float(change + up)
    shares = (after @ [1, -new]) / after[:, 1].sum() - (before @ [1, -old]) / before[:, 1].sum()
    shares = shares[before[:, 1] + after[:, 1] > 0]
    # As in Bonett and Price's interval, one chat that is won and one that is lost are added.
    half = _half_width(np.append(shares, np.array([1, -1]) / (len(shares) + 2)))
    return change, max(change - half, -1.0), min(change + half, 1.0)


def change_p(before: Counts, after: Counts, *, paired: bool, seed: int) -> float:
    """Two-sided, by dealing the chats out again. If `paired`, a chat's two runs change places or don't."""
    if not (before[:, 1].any() and after[:, 1].any()):
        return np.nan
    rng = np.random.default_rng(seed)
    if paired:
        moves, times = np.unique(after - before, axis=0, return_counts=True)
        firsts = before.sum(axis=0) + rng.binomial(times, 0.5, size=(FLIPS, len(times))) @ moves
    else:
        before = before[before[:, 1] > 0]
        after = after[after[:, 1] > 0]
        kinds, times = np.unique(np.concatenate([before, after]), axis=0, return_counts=True)
        firsts = rng.multivariate_hypergeometric(times, len(before), size=FLIPS) @ kinds
    firsts = np.concatenate([before.sum(axis=0, keepdims=True), firsts])
    seconds = before.sum(axis=0) + after.sum(axis=0) - firsts
    gaps = abs(firsts[:, 0] / firsts[:, 1].clip(1) - seconds[:, 0] / seconds[:, 1].clip(1))
    return float((gaps >= gaps[0] - 1e-12).mean())


def _half_width(shares: Float[np.ndarray, " chat"]) -> float:
    """Half of the interval of an estimate, from what each chat adds to its error."""
    if len(shares) < 2:
        return np.nan
    return float(t.ppf(0.975, len(shares) - 1) * np.sqrt((shares**2).sum() * len(shares) / (len(shares) - 1)))
