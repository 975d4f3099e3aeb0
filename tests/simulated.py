"""Simulated flips. `python tests/simulated.py` prints the error rates that docs/onset.md reports."""

from collections import Counter

import numpy as np

from instrlens.stats.search import coarse_layers, search_path
from instrlens.stats.step import locate_onset


def ramp(depth, first, last):
    """1 up to `first`, 0 from `last`, and a straight line between."""
    return np.interp(np.arange(depth), [first, last], [1, 0])


def somewhere(rng, depth, width):
    first = rng.integers(2, depth - width - 2)
    return ramp(depth, first, first + width)


def two_steps(rng, depth):
    first = rng.integers(2, depth // 2)
    second, share = rng.integers(first + depth // 5, depth - 3), rng.uniform(0.35, 0.65)
    return share * ramp(depth, first, first + 1) + (1 - share) * ramp(depth, second, second + 1)


def resting(rng, depth):
    first = rng.integers(2, depth - 7)
    return (ramp(depth, first, first + 1) + ramp(depth, first + 3, first + 4)) / 2


SLOW = {
    "a line over all layers": lambda rng, depth: ramp(depth, 0, depth - 1),
    "a ramp over half of them": lambda rng, depth: somewhere(rng, depth, depth // 2),
}
SHARP = {
    "a fall over 2 to 4 layers": lambda rng, depth: 0.03 + 0.94 * somewhere(rng, depth, rng.integers(2, 5)),
    "one that rests at a half for 3": resting,
    "a fall over 7 layers of 30": lambda rng, depth: somewhere(rng, 30, 7),
    "two steps with a plateau": two_steps,
}


def draw(rng, rate, pairs, independent):
    """Flips that are independent at each layer, or else that last up to each pair's own layer."""
    return (rng.random((pairs, len(rate) if independent else 1)) < rate).astype(float)


def searched(flips):
    """The flips at the layers that a search asks for."""
    seen = np.full(flips.shape, np.nan)
    while np.isnan(seen[0, path := search_path(seen.mean(axis=0))]).any():
        seen[:, path] = flips[:, path]
    return seen


def locate_by_search(flips):
    depth = flips.shape[1]
    seen = np.where(np.isin(range(depth), search_path(flips.mean(axis=0))), flips, np.nan)
    return locate_onset(seen, seed=0, tested=coarse_layers(depth))


def share_gradual(rng, shape, pairs, independent, runs, search=False):
    """How often a curve of this shape, on 24 or 32 layers, is called gradual."""
    curves = [draw(rng, shape(rng, rng.choice([24, 32])), pairs, independent) for _ in range(runs)]
    found = [locate_by_search(flips) if search else locate_onset(flips, seed=0) for flips in curves]
    return np.mean([onset.gradual is not None for onset in found])


def search_two_steps(rng, independent):
    """Whether a search's interval "held" or "missed" the full sweep's onset, or one of them has "no onset"."""
    rate = two_steps(rng, rng.choice([24, 32, 48, 80]))
    flips = draw(rng, 0.05 + 0.9 * rate, rng.choice([8, 16, 32, 64]), independent)
    full, search = locate_onset(flips, seed=0), locate_by_search(flips)
    if full.layer is None or search.layer is None:
        return "no onset"
    return "held" if search.interval[0] <= full.layer <= search.interval[1] else "missed"


if __name__ == "__main__":
    rng = np.random.default_rng(10694)
    for independent in (False, True):
        print("Independent flips" if independent else "Each pair flips up to its own layer")
        for name, shape in (SLOW | SHARP).items():
            shares = [share_gradual(rng, shape, pairs, independent, 100) for pairs in (8, 16, 64)]
            shares.append(share_gradual(rng, shape, 16, independent, 100, search=True))
            print(
                "  {}: gradual in {:.0%}, {:.0%}, {:.0%} (8, 16, 64 pairs); {:.0%} (16, searched)".format(
                    name, *shares
                )
            )
        print(
            "  searches on two steps:", dict(Counter(search_two_steps(rng, independent) for _ in range(240)))
        )
