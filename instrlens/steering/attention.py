"""The published methods that change attention scores: InstABoost, SpotLight and PASTA."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from instrlens.engine import Scores
from instrlens.errors import InputError, check_finite
from instrlens.keywords import takes_keywords_of
from instrlens.prompts import SpanMask
from instrlens.steering.attention_method import AttentionMethod, AttentionSite, Heads
from instrlens.steering.method import check_fraction


def add_bias(
    scores: Float[Tensor, "*query key"], keys: Bool[Tensor, "*#query key"], bias: float
) -> Float[Tensor, "*query key"]:
    """Add `bias` to the pre-softmax scores of `keys`, which multiplies their attention by e^bias."""
    return scores + bias * keys.to(scores.dtype)


@dataclass(frozen=True, repr=False)
class InstABoost(AttentionMethod):
    """Add `bias` to the scores of the span's tokens (arXiv 2506.13734).

    It also takes `heads`, `layers` and `span`, as in `AttentionMethod`.

    Attributes:
        bias: What is added before the softmax. 0 changes nothing, and a negative bias turns attention away.

    Raises:
        InputError: `bias` is not a finite number, or `heads`, `layers` or `span` is malformed.

    Examples:
        >>> il.generate(model, prompt, steer=il.InstABoost(2.0, layers=range(12)))
    """

    bias: float

    def __post_init__(self) -> None:
        super().__post_init__()
        check_finite("bias", self.bias)

    @classmethod
    @takes_keywords_of(AttentionMethod)
    def from_multiplier(cls, multiplier: float, **where: Any) -> InstABoost:
        """Make the boost that multiplies the span's attention by `multiplier`, then renormalises.

        Args:
            multiplier: The factor, above 0. 1 changes nothing.
            **where: Any of `heads`, `layers` and `span`, as in `AttentionMethod`.

        Returns:
            The method whose bias is the natural logarithm of `multiplier`.

        Raises:
            InputError: `multiplier` is not a finite number above 0, or `heads`, `layers` or `span` is malformed.

        Examples:
            >>> il.InstABoost.from_multiplier(5.0)
        """
        check_finite("multiplier", multiplier)
        if multiplier <= 0:
            raise InputError(f"multiplier must be above 0, not {multiplier}. 1 changes nothing.")
        return cls(math.log(multiplier), **where)

    @classmethod
    @takes_keywords_of(AttentionMethod, but=("layers",))
    def from_onset(cls, onset: Any, bias: float, **where: Any) -> InstABoost:
        """Boost only the layers that read the instruction.

        Args:
            onset: A result of `find_onset` or `knockout_sweep`.
            bias: What is added before the softmax.
            **where: Either of `heads` and `span`, as in `AttentionMethod`.

        Returns:
            The method that acts from layer 0 up to and at the onset.

        Raises:
            InputError: `onset` is not such a result or has no onset, or another argument is malformed.

        Examples:
            >>> il.InstABoost.from_onset(il.find_onset(model, dataset), 2.0)
        """
        if not hasattr(onset, "layer") or not hasattr(onset, "reason"):
            raise InputError(f"from_onset takes a result of find_onset or knockout_sweep, not {onset!r}.")
        if "layers" in where:
            raise InputError(
                "from_onset chooses the layers. To choose your own, call InstABoost(bias, layers=...)."
            )
        if onset.layer is None:
            raise InputError(f"This result has no onset: {onset.reason}. Choose layers= yourself.")
        return cls(bias, layers=range(onset.layer + 1), **where)

    def edit(self, scores: Scores, site: AttentionSite) -> Scores:
        return add_bias(scores, site.span, self.bias)

    def _key_bias(self, span: SpanMask) -> tuple[SpanMask, float] | None:
        # A subclass's own `edit` may do anything.
        return (span, float(self.bias)) if type(self).edit is InstABoost.edit else None


@dataclass(frozen=True, repr=False)
class SpotLight(AttentionMethod):
    """Where a query gives the span a mass p below `target`, add ln(target / p) to it (arXiv 2505.12025).

    It also takes `heads`, `layers` and `span`, as in `AttentionMethod`.

    Attributes:
        target: The share of attention below which a query is steered. It is above 0 and at most 1.

    Raises:
        InputError: `target` is out of range, or `heads`, `layers` or `span` is malformed.

    Examples:
        >>> il.generate(model, prompt, steer=il.SpotLight(0.2))
    """

    target: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_fraction("target", self.target)

    def edit(self, scores: Scores, site: AttentionSite) -> Scores:
        # In logs, since p can underflow. A query that sees none of the span gets a bias on masked keys only.
        floor = torch.finfo(scores.dtype).min / 4
        finite = scores.clamp(min=floor)
        total = finite.logsumexp(-1, True)
        total = total if site.sinks is None else total.logaddexp(site.sinks)
        log_mass = finite.masked_fill(~site.span, floor).logsumexp(-1, True) - total
        return scores + (math.log(self.target) - log_mass).clamp(min=0) * site.span


@dataclass(frozen=True, repr=False)
class PASTA(AttentionMethod):
    """On `heads`, multiply attention to the rest of the prompt by `alpha` (arXiv 2311.02262).

    `profile_heads` chooses the heads. It also takes `layers` and `span`, as in `AttentionMethod`.

    Attributes:
        heads: The heads to steer, in any form that `AttentionMethod` takes. It has no default, and None is all.
        alpha: The factor, above 0 and at most 1. Lower steers harder, and 1 changes nothing.

    Raises:
        InputError: `alpha` is out of range, or `heads`, `layers` or `span` is malformed.

    Examples:
        >>> il.generate(model, prompt, steer=il.PASTA([(9, 6), (10, 0)], alpha=0.01))
    """

    heads: Heads | None = field()
    alpha: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        check_fraction("alpha", self.alpha)

    def edit(self, scores: Scores, site: AttentionSite) -> Scores:
        return add_bias(scores, site.prompt & ~site.span, math.log(self.alpha))

    def _key_bias(self, span: SpanMask) -> tuple[SpanMask, float] | None:
        return (~span, math.log(self.alpha)) if type(self).edit is PASTA.edit else None
