"""Every method by name, and the strengths that tuning tries for it."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from instrlens.errors import InputError
from instrlens.steering import LATENT_METHODS, Method

LatentName = Literal["random", "diffmean", "linear", "pcact", "pcdiff", "projection"]
TunableName = Literal[
    "instaboost", "spotlight", "pasta", LatentName, "guidance", "gate", "headboost", "kvboost", "vsteer"
]
MethodName = Literal["none", "instruction", "repeated", "examples", "lora", TunableName]
Candidates = str | Method | Iterable[Method]


@dataclass(frozen=True)
class Strengths:
    """One method's strengths.

    Attributes:
        name: What a strength is called.
        quick, usual, exhaustive: The three grids. The usual ones are equally long, so that budgets are alike.
        zero: The strength that does nothing. None for counts, whose grid is never extended.
        most: The greatest that there is.
    """

    name: str
    quick: Sequence[float]
    usual: Sequence[float]
    exhaustive: Sequence[float]
    zero: float | None = 0
    most: float = math.inf


BASELINES = ("none", "instruction")
UNTUNED = (*BASELINES, "repeated")
LATENT = {kind.__name__.lower(): kind for kind in LATENT_METHODS}
_ATTENTION = ("instaboost", "spotlight", "pasta")
DEFAULT_METHODS = (*BASELINES, *_ATTENTION, *LATENT, "repeated", "examples", "guidance")
METHODS = (*DEFAULT_METHODS, "gate", "headboost", "kvboost", "vsteer", "lora")

_BOOSTS = (1.25, 1.5, 2, 3, 5, 7, 11, 19)
_TARGETS = (0.025, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4)
_GATED = (2, 3, 5, 8, 12, 20, 35, 60)
_GUIDED = (1.1, 1.25, 1.5, 1.75, 2, 2.5, 3, 4)
_SCALES = (0.3, 0.45, 0.6, 0.75, 0.9, 1, 1.15, 1.3)
_VALUES = (1.25, 1.5, 2, 2.5, 3, 3.5, 5, 7)
_SHOTS = (1, 2, 3, 4, 6, 8, 12, 16)
# A latent method's grids are shares of the residual's norm.
_SHARES = (0.005, 0.01, 0.015, 0.02, 0.03, 0.045, 0.07, 0.1)
STRENGTHS = {
    "instaboost": Strengths("multiplier", (1.5, 3, 7), _BOOSTS, (1, 1.5, 2, *range(3, 20, 2)), zero=1),
    "gate": Strengths("multiplier", (3, 8, 20), _GATED, _GATED, zero=1),
    "spotlight": Strengths("target", (0.05, 0.1, 0.3), _TARGETS, (0.05, 0.1, 0.15, 0.2, 0.25, 0.3), most=1),
    "guidance": Strengths("guidance scale", (1.25, 1.5, 2.5), _GUIDED, _GUIDED, zero=1),
    "vsteer": Strengths("value scale", (1.5, 2.5, 3.5), _VALUES, _VALUES, zero=1),
    "examples": Strengths("examples", (2, 4, 6), _SHOTS, _SHOTS, zero=None),
    "pasta": Strengths("heads", (), (), (10, 25, 50), zero=None),
    "headboost": Strengths("scale", (0.5, 1), _SCALES, _SCALES),
    "kvboost": Strengths("scale", (0.5, 1), _SCALES, _SCALES),
    "lora": Strengths("LoRA scale", (0.5, 1), _SCALES, _SCALES),
    **dict.fromkeys(LATENT, Strengths("c", (0.01, 0.03, 0.06), _SHARES, [n / 100 for n in range(1, 11)])),
    "projection": Strengths("c", (1,), (1,), (1,)),
}


def by_label(methods: Iterable[str] | Mapping[str, Candidates] | None) -> dict[str, Candidates]:
    """The methods to compare. "instruction" is always among them, since differences are taken from it."""
    listed = DEFAULT_METHODS if methods is None else [methods] if isinstance(methods, str) else methods
    names = list(listed) if isinstance(listed, Iterable) else [listed]
    if not all(isinstance(name, str) for name in names):
        raise InputError(
            "methods must be a list of names, or a mapping from labels to a name or to methods to try."
        )
    labelled: dict[str, Candidates] = {
        name: listed[name] if isinstance(listed, Mapping) else name for name in names
    }
    for label, given in labelled.items():
        if label in BASELINES and given != label:
            raise InputError(f"The label {label!r} belongs to a baseline. Choose another.")
        labelled[label] = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else given
    return labelled if "instruction" in labelled else {"instruction": "instruction", **labelled}
