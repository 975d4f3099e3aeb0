"""Find a curve's step from few of its layers. NaN marks a layer that was not measured."""

import numpy as np
from jaxtyping import Float

from instrlens.stats.step import fill_gaps, step_layers


def coarse_layers(depth: int) -> list[int]:
    """Where a search starts: five evenly spaced layers, with the first and the last."""
    return np.unique(np.linspace(0, depth - 1, 5).round().astype(int)).tolist()


def search_path(rate: Float[np.ndarray, " layer"]) -> list[int]:
    """The layers that a coarse-to-fine search reads, up to the first one that has yet to be measured.

    It halves the gap that holds the best step until none does.
    """
    path = set(coarse_layers(len(rate)))
    while len(path) < len(rate) and not np.isnan(rate[list(path)]).any():
        seen = np.where(np.isin(np.arange(len(rate)), list(path)), rate, np.nan)
        layer = int(step_layers(fill_gaps(seen)))
        below, above = max(at for at in path if at <= layer), min(at for at in path if at > layer)
        if above - below == 1:
            break
        path.add((below + above) // 2)
    return sorted(path)
