"""Run an experiment in which the source of every patch is a second model, on the same tokens.

1. Screen the pairs on the second model. Under a check, its reply is the one that is scored.
2. Run each usable base in both models, and put one model's activations into the other's run.

This is the cross-model patching of "Fine-Tuning Enhances Existing Mechanisms" (arXiv 2402.14811).
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from instrlens.engine import Model, adapter_of
from instrlens.experiment import (
    Intervention,
    Measurements,
    Metric,
    Options,
    Pairs,
    Prepared,
    check_alignment,
    check_match,
    run,
)

Read = Callable[[Measurements], Any]


class TwoModels:
    """A model, the one that it is compared with, and the shared keywords of their runs.

    Attributes:
        patched: The one whose runs are changed. The other is the `donor`.
    """

    def __init__(self, model: Model, source_model: Model, direction: str, options: Options) -> None:
        check_alignment(None, direction)
        check_match(adapter_of(model), adapter_of(source_model))
        self.screener = source_model
        self.patched, self.donor = (
            (model, source_model) if direction == "source_to_base" else (source_model, model)
        )
        self.options: Options = {**options, "tokens_of": options.get("tokens_of") or source_model}

    def run(
        self,
        pairs: Pairs,
        interventions: Sequence[Intervention],
        metric: Metric,
        *,
        scoring: str | None,
        read: Read,
        **more: Any,
    ) -> Any:
        """As `experiment.run`. Each example's clean values are the patched model's, and then the donor's."""
        donor = adapter_of(self.donor).provenance()
        about = {
            "source_model": donor.model,
            "source_revision": donor.revision,
            "source_dtype": donor.dtype,
            "screened_on": adapter_of(self.screener).name,
        }

        def read_screened(screened: Measurements) -> Any:
            screened.settings |= about
            if screened.examples and not screened.partial:
                return screened
            own = adapter_of(self.patched).provenance()
            return read(replace(screened, examples=[], provenance=own))

        spans: dict[Any, Any] = {one.span: one.span for one in interventions}
        screened = run(
            self.screener, pairs, [], metric, scoring=scoring, spans=spans, read=read_screened, **self.options
        )
        if not isinstance(screened, Measurements):
            return screened

        def read_both(found: Measurements) -> Any:
            drops = sorted(screened.drops + found.drops, key=lambda drop: drop.index)
            return read(replace(found, drops=drops, settings=screened.settings))

        bases = [replace(one, prompts=one.prompts[:1], spans=one.spans[:1]) for one in screened.examples]
        return self.again(bases, interventions, metric, read=read_both, **more)

    def again(
        self, bases: Sequence[Prepared], interventions: Sequence[Intervention], metric: Metric, **more: Any
    ) -> Any:
        """Measure some interventions on bases that are screened already."""
        return run(
            self.patched, bases, interventions, metric, source_model=self.donor, **more, **self.options
        )
