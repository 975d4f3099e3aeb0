"""Tell a slow fall from one sharp fall or two. NaN marks a layer that was not measured."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

MIN_WIDTH = 5  # A fall over fewer layers is sharp, however shallow the model.
DEPTH_SHARE = 1 / 3
WINDOW_SHARE = 0.8  # A ramp that fills the measured window may go on beyond it.
MAX_UNSEEN = 0.4  # If more of a ramp lies within one gap, it could as well be a step there.
TWO_FALLS_ERROR = 0.6  # Two falls bend to noise more easily than one ramp, so they must fit clearly better.


@dataclass(frozen=True)
class Fall:
    """A ramp: level up to `first`, straight down by `height`, and level from `last`."""

    first: int
    last: int
    height: float


@dataclass(frozen=True)
class RampFit:
    """The `falls` that describe a curve, and the share of its variance that they explain."""

    falls: list[Fall]
    explained: float


def fit_shape(curve: Float[np.ndarray, " layer"]) -> RampFit:
    """The ramp of least squared error, or two sharp ones if they fit clearly better. A level curve has none."""
    layers = np.flatnonzero(~np.isnan(curve))
    if len(layers) < 2 or np.ptp(curve[layers]) < 1e-9:
        return RampFit([], 0.0)
    values = curve[layers] - curve[layers].mean()
    one = _one_fall(layers, values)
    two = _two_falls(layers, values, widest=max(len(curve) // 10, 1))
    return two if 1 - two.explained + 1e-9 < TWO_FALLS_ERROR * (1 - one.explained) else one


def is_long(fall: Fall, curve: Float[np.ndarray, " layer"]) -> bool:
    """Whether the fall takes a large part of the depth, and was measured on its way down."""
    layers = np.flatnonzero(~np.isnan(curve))
    width = fall.last - fall.first
    needed = max(MIN_WIDTH, min(DEPTH_SHARE * len(curve), WINDOW_SHARE * np.ptp(layers)))
    widest_gap = np.diff(layers.clip(fall.first, fall.last)).max()
    return bool(width >= needed and widest_gap <= MAX_UNSEEN * width)


def _ramps(
    layers: Int[np.ndarray, " measured"], widest: int
) -> tuple[Int[np.ndarray, "ramp 2"], Float[np.ndarray, "ramp measured"]]:
    """The ends and the values of every ramp of height 1, narrowest first. Each has its mean taken off."""
    widths = range(1, widest + 1)
    ends = np.array([(at, at + width) for width in widths for at in range(layers[0], layers[-1] - width + 1)])
    first = ends[:, :1]
    last = ends[:, 1:]
    ramps = np.clip((last - layers) / (last - first), 0, 1)
    return ends, ramps - ramps.mean(axis=1, keepdims=True)


def _one_fall(layers: Int[np.ndarray, " measured"], values: Float[np.ndarray, " measured"]) -> RampFit:
    """The best ramp for values with a mean of zero. Of those that tie within rounding, the narrowest."""
    ends, ramps = _ramps(layers, widest=int(np.ptp(layers)))
    heights = np.maximum(ramps @ values, 0) / (ramps**2).sum(axis=1)
    explained = heights * (ramps @ values) / (values @ values)
    best = np.argmax(explained >= explained.max() - 1e-9)
    fall = Fall(int(ends[best, 0]), int(ends[best, 1]), float(heights[best]))
    return RampFit([fall], float(explained[best]))


def _two_falls(
    layers: Int[np.ndarray, " measured"], values: Float[np.ndarray, " measured"], widest: int
) -> RampFit:
    """The best two narrow ramps with a plateau between them, for values with a mean of zero."""
    ends, ramps = _ramps(layers, widest)
    products = ramps @ values
    overlap = ramps @ ramps.T
    size = overlap.diagonal()
    # Least squares on every two ramps: heights[i, j] is that of ramp i, when it is fitted together with j.
    determinant = np.maximum(size[:, None] * size - overlap**2, 1e-9)
    heights = (products[:, None] * size - overlap * products) / determinant
    explained = (heights * products[:, None] + heights.T * products) / (values @ values)
    plateau = ends[:, 0] - ends[:, 1:]
    explained[(plateau <= 0) | (heights <= 0) | (heights.T <= 0)] = 0
    one, other = np.unravel_index(explained.argmax(), explained.shape)
    falls = [
        Fall(int(ends[i, 0]), int(ends[i, 1]), float(heights[i, j])) for i, j in ((one, other), (other, one))
    ]
    return RampFit(falls, float(explained[one, other]))
