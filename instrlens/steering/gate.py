"""`Gated`: a steered token stands only if the unsteered model finds it plausible."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from instrlens.engine import Edits
from instrlens.errors import InputError
from instrlens.models import Adapter
from instrlens.steering.method import Method, SpansByRow, check_fraction


@dataclass(frozen=True)
class Gated(Method):
    """Any method, behind the plausibility gate of DIRECTER (arXiv 2603.06745).

    `generate` runs the unsteered model beside the steered one. Where it refuses a steered token, the
    unsteered model's own choice takes its place.

    Attributes:
        method: The method, or a sum of methods.
        beta: A steered token needs this share of the best token's unsteered probability. Lower lets more by.

    Raises:
        InputError: `method` is not a method or has a gate already, or `beta` is not above 0 and at most 1.

    Examples:
        >>> il.generate(model, prompt, steer=il.Gated(il.InstABoost(3.0)))
    """

    method: Method
    _: KW_ONLY
    beta: float = 0.5

    _acts_on_decoding = True

    def __post_init__(self) -> None:
        if not isinstance(self.method, Method) or isinstance(self.method, Gated):
            raise InputError(f"Gated takes a method that has no gate yet, not {self.method!r}.")
        check_fraction("beta", self.beta)

    def _recipe_parts(self) -> Sequence[Method]:
        return [*self.method._recipe_parts(), self]

    def _accepts(self, tokens: Sequence[int], unsteered: Float[Tensor, "row vocab"]) -> list[bool]:
        """Whether each row's token is plausible under these logits."""
        chosen = unsteered.gather(1, torch.tensor(tokens, device=unsteered.device)[:, None])[:, 0]
        return (chosen.float() - unsteered.amax(dim=1).float() >= math.log(self.beta)).tolist()

    def _edits(self, model: Adapter, rows: SpansByRow) -> Edits:
        raise InputError(
            "A gate chooses between two models' tokens, so it works only where instrlens generates, as in "
            "il.generate. Here, pass its .method to steer without the gate."
        )

    def __repr__(self) -> str:
        return f"Gated({self.method!r}, beta={self.beta})"


def ungated(method: Method) -> Method:
    """The method that acts on the model."""
    return method.method if isinstance(method, Gated) else method
