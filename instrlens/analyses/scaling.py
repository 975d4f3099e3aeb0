"""Put a metric on the scale on which the base is 0 and the source 1, and say in words what was measured."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

from instrlens.analyses.base import ExperimentResult
from instrlens.errors import warn
from instrlens.experiment import Measurements, Metric, PairFunction, Span, TowardSource, UsersMetric, name_of
from instrlens.results import short_name
from instrlens.stats import Estimate, Values, estimate, estimate_mean


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ScaledEffects(ExperimentResult):
    """What a result has if its effects are on the scale on which the base is 0 and the source 1.

    Attributes:
        clean: The metric of each base, and of its source.

    Examples:
        >>> il.patch_sites(model, dataset).clean.mean(axis=0)
    """

    clean: Float[np.ndarray, "pair 2"]

    def _estimate(self, values: Float[np.ndarray, "pair ..."]) -> Estimate:
        """Some effects with their interval over pairs, which is NaN on an unsure scale."""
        found = estimate(_scaled, values, self.clean, seed=self.settings["seed"])
        return Estimate.exact(found.value) if doubt(self.clean) else found

    def _describe_source(self) -> str:
        given = self.settings
        if "source_model" not in given:
            return super()._describe_source()
        donor = short_name(given["source_model"])
        donor += "" if given["source_dtype"] == self.provenance.dtype else f" in {given['source_dtype']}"
        return f"From {donor} into {super()._describe_source()}"

    def _describe_span(self) -> str:
        span = self.settings["span"]
        return {"answer_bottleneck": "the last token", "all": "all positions"}.get(span, span)

    def _describe_scale(self) -> list[str]:
        """Lines that say what 0 and 1 stand for."""
        if not len(self.clean):
            return []
        given = self.settings
        names = ["the base", "the source"][:: 1 if given["direction"] == "source_to_base" else -1]
        if "source_model" in given:
            names = ["the patched model", "the other model"]
        low, high = self.clean.mean(axis=0)
        line = f"0 is {names[0]}'s {given['metric']} ({low:.3g}), and 1 {names[1]}'s ({high:.3g})."
        return [line, *filter(None, [doubt(self.clean)])]


def scaled(values: Float[np.ndarray, "pair ..."], clean: Float[np.ndarray, "pair 2"]) -> Values:
    """The mean change over the mean gap, so that a pair with a small gap can't dominate. NaN with no gap."""
    return _scaled(values[None], clean[None])[0]


def _scaled(
    values: Float[np.ndarray, "sample pair ..."], clean: Float[np.ndarray, "sample pair 2"]
) -> Values:
    base, source = clean.sum(axis=1).T
    gap = np.where(source == base, np.nan, source - base)
    return ((values.sum(axis=1).T - base) / gap).T


def scale_metric(function: PairFunction | None) -> Metric:
    """The metric that an analysis's `metric=` stands for."""
    return TowardSource() if function is None else UsersMetric(function)


def scale_record(
    found: Measurements, span: Span, function: PairFunction | None, **settings: Any
) -> dict[str, Any]:
    """The fields of `ScaledEffects`. It warns if the scale is unsure."""
    if not found.partial and (problem := doubt(found.clean(2))):
        warn(problem)
    sign = "" if "source_model" in found.settings else "negative "
    default = f"{sign}log-probability of the reply" if "check" in found.settings else "logit difference"
    metric = default if function is None else name_of(function)
    return {"clean": found.clean(2), **found.record(span=name_of(span), metric=metric, **settings)}


def doubt(clean: Float[np.ndarray, "pair 2"]) -> str | None:
    """What is wrong with the scale, if the pairs' gaps cancel so far that their mean might be 0."""
    gaps = clean[:, 1] - clean[:, 0]
    if not len(gaps):
        return None
    low, high = estimate_mean(gaps, seed=0).band if len(gaps) > 1 else (gaps[0], gaps[0])
    if low > 0 or high < 0:
        return None
    return (
        f"From one run to the other, the metric rises in {(gaps > 0).sum()} pairs and falls in "
        f"{(gaps < 0).sum()}, so effects have no sure scale. Screen the pairs, or give your metric one sign."
    )
