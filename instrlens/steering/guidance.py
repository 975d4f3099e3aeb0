"""`Guidance`: move the logits away from those that the model gives without the instruction."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from instrlens.engine import Edits
from instrlens.errors import InputError, check_finite
from instrlens.models import Adapter
from instrlens.prompts import INSTRUCTION, SpanMask
from instrlens.steering.method import Method, SpansByRow

Logits = Float[Tensor, "pos vocab"]


@dataclass(frozen=True)
class Guidance(Method):
    """Classifier-free guidance on a span (arXiv 2306.17806).

    `generate` also runs the prompt without the span's tokens, and chooses from without + scale × (with − without).

    Attributes:
        scale: 1 changes nothing, and more follows the span more.
        span: The name of the span.

    Raises:
        InputError: `scale` is not a finite number, or `span` is not a name.

    Examples:
        >>> il.generate(model, prompt, steer=il.Guidance(1.5))
    """

    scale: float
    _: KW_ONLY
    span: str = INSTRUCTION

    _acts_on_decoding = True

    def __post_init__(self) -> None:
        check_finite("scale", self.scale)
        if not isinstance(self.span, str):
            raise InputError(f"span is a span's name, such as 'instruction', not {self.span!r}.")

    def _check(self, spans: Mapping[str, SpanMask]) -> None:
        if not spans[self.span] or not ~spans[self.span]:
            raise InputError(
                f"Guidance needs a span {self.span!r} that marks some of the prompt, and not all."
            )

    def _mix(self, whole: Logits, without: Logits) -> Logits:
        """The guided logits. A token that the model rules out stays out."""
        return torch.where(whole.isneginf(), whole.float(), without.float().lerp(whole.float(), self.scale))

    def _edits(self, model: Adapter, rows: SpansByRow) -> Edits:
        raise InputError(
            "Guidance mixes the logits of two prompts, so it works only where instrlens generates, as in "
            "il.generate."
        )

    def __repr__(self) -> str:
        return f"Guidance({self.scale}{'' if self.span == INSTRUCTION else f', span={self.span!r}'})"
