"""Find a curve's step from few of its layers. NaN marks a layer that was not measured."""

from itertools import pairwise

import numpy as np
from jaxtyping import Float

from instrlens.stats.step import MIN_FALL, MIN_SIDE, step_gains, step_layers

Gap = tuple[int, int]  # Two measured layers with unmeasured ones between them.


def coarse_layers(depth: int) -> list[int]:
    """Where a search starts: five evenly spaced layers, with the first and the last."""
    return np.unique(np.linspace(0, depth - 1, 5).round().astype(int)).tolist()


def search_path(rate: Float[np.ndarray, " layer"]) -> list[int]:
    """The layers that a coarse-to-fine search reads, up to the first one that has yet to be measured."""
    path = coarse_layers(len(rate))
    while len(path) < len(rate) and not np.isnan(rate[path]).any():
        gaps = [(below, above) for below, above in pairwise(path) if above - below > 1]
        gap = _next_gap(np.interp(np.arange(len(rate)), path, rate[path]), gaps)
        if gap is None:
            break
        path = sorted([*path, sum(gap) // 2])
    return path


def _next_gap(curve: Float[np.ndarray, " layer"], gaps: list[Gap]) -> Gap | None:
    """The gap to halve: the best step's, then one with a large fall, then one that could hide a better step."""
    layer = int(step_layers(curve))
    for below, above in gaps:
        if below <= layer < above:
            return below, above
    if curve[: layer + 1].mean() <= curve[layer + 1 :].mean():
        return None  # The best step rises, so there is no onset to refine.
    for below, above in gaps:
        if curve[below] - curve[above] >= max(MIN_FALL, np.ptp(curve) / 3):
            return below, above
    return _doubtful_gap(curve, layer, gaps)


def _doubtful_gap(curve: Float[np.ndarray, " layer"], layer: int, gaps: list[Gap]) -> Gap | None:
    """The gap that could do most to make another break better than `layer`. None if no break could be.

    Within a gap, the curve is taken to go from one end's value to the other's without turning back. If it
    rises anywhere it is noisy, and a whole gap may also lie higher or lower by half of the largest rise.
    """
    # A break's gain is a weighted sum of the curve, so its lead over the best break is one too.
    weights = step_gains(np.eye(len(curve)))
    lead = weights - weights[:, [layer + 1 - MIN_SIDE]]
    noise = (curve - np.minimum.accumulate(curve)).max() / 2
    hidden = np.zeros((len(gaps), lead.shape[1]))
    for row, (below, above) in enumerate(gaps):
        # A lead grows most if the gap's whole change comes at once. Try that after each of its layers.
        inside = np.arange(below, above)
        jumps = np.where(inside <= inside[:, None], curve[below], curve[above])
        hidden[row] = ((jumps - curve[inside]) @ lead[inside]).max(axis=0)
        hidden[row] += noise * np.abs(lead[below + 1 : above].sum(axis=0))
    most = curve @ lead + hidden.sum(axis=0)
    rival = most.argmax()
    return gaps[hidden[:, rival].argmax()] if most[rival] > 1e-9 else None
