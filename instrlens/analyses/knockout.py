"""`knockout_sweep`: the onset of prompts that have no counterfactual.

1. For each layer, hide the span from every other token, from that layer upward.
2. Measure how much of the answer's score is lost.
3. Fit one step to that loss.

In a hybrid the span still reaches later tokens through the states, so the curve is given with no onset.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from jaxtyping import Float
from plotly.graph_objects import Figure
from typing_extensions import Unpack

from instrlens.analyses.curves import OnsetCurve, panel_of
from instrlens.analyses.figures import curve_figure
from instrlens.engine import Model, adapter_of
from instrlens.experiment import (
    Examples,
    Knockout,
    Measurements,
    Options,
    OwnAnswer,
    Span,
    describe_unscreened,
    name_of,
    run,
    with_pair_indices,
)
from instrlens.prompts import INSTRUCTION
from instrlens.results import LayerKind, stateful
from instrlens.stats import MIN_PAIRS, Estimate, Onset, describe_shape, estimate_mean, locate_onset
from instrlens.steering import Continuations

LEAKS = (
    "a knockout blocks attention alone, and in this model the span also reaches later tokens through a recurrence or "
    "a convolution. To find its onset, patch contrast pairs"
)


@dataclass(frozen=True, eq=False, repr=False)
class KnockoutResult(OnsetCurve):
    """How the answer's score changes when attention to the span is blocked from each layer upward.

    Attributes:
        change: Each example's score with the span blocked from a layer upward, minus `clean`. A loss is negative.
        clean: Each example's score with nothing blocked.
        measure: What the score is: "log-probability" for prompts, or "logit difference" for contrast pairs.
        span: The name of the span that was blocked.

    Examples:
        >>> knockout = il.knockout_sweep(model, dataset)
        >>> knockout.layer, knockout.change.mean(axis=0)
    """

    format: ClassVar[str] = "instrlens.knockout"
    format_version: ClassVar[int] = 3

    change: Float[np.ndarray, "example layer"]
    clean: Float[np.ndarray, " example"]
    measure: str
    span: str

    @classmethod
    def _migrated(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return with_pair_indices(fields, "clean")

    @property
    def by_pair(self) -> Float[np.ndarray, "example layer"]:
        """Each example's loss."""
        return -self.change

    @property
    def quantity(self) -> str:
        """What the curves show."""
        return f"loss of {self.measure}"

    def _lines(self) -> dict[str, Estimate]:
        return {self.span: estimate_mean(self.by_pair, seed=self.seed)}

    def _finding(self) -> str:
        head = (
            f"Knockout of {self.span} on {self.provenance.model}, {len(self.clean)} examples\n"
            f"With nothing blocked, the answer's mean {self.measure} is {self.clean.mean():.2f}"
        )
        is_given = "check" not in self.settings  # Otherwise the answers are the model's own replies.
        if is_given and self.clean.mean() < (np.log(0.1) if self.measure == "log-probability" else 0):
            head += ". The model seldom gives these answers, so a step may not show where it reads the span"
        if self.layer is None:
            return "\n".join([head, f"No onset: {self.reason}.", *describe_unscreened(self)])
        sure = f"no interval from fewer than {MIN_PAIRS} examples"
        sure = sure if self.interval is None else "95% interval {} to {}".format(*self.interval)
        lines = [
            head,
            f"Onset: layer {self.layer} of {self.n_layers} ({sure})",
            f"The answer's {self.measure} loses {self.before:.2f} up to the onset, {self.after:.2f} after it",
        ]
        return "\n".join(lines + describe_shape(-self.change.mean(axis=0)) + describe_unscreened(self))

    def to_frame(self) -> pd.DataFrame:
        """A row for each layer: the mean change and its interval over examples."""
        change, low, high = estimate_mean(self.change, seed=self.seed)
        return pd.DataFrame({"layer": range(self.n_layers), "change": change, "low": low, "high": high})

    def plot(self) -> Figure:
        """The change by layer, with its band and the onset."""
        panel = panel_of(self)._replace(lines={self.span: estimate_mean(self.change, seed=self.seed)})
        what = "Knockout of attention alone" if stateful(panel.kinds) else "Knockout"
        title = f"{what} from each layer upward, {panel.n} examples"
        return curve_figure(panel, title, f"change in {self.measure}")


def knockout_onset(
    loss: Float[np.ndarray, "example layer"],
    kinds: Sequence[LayerKind],
    *,
    seed: int,
    allow_few: bool = False,
) -> Onset:
    """The step of a knockout's curve, unless the model's states leave the span a way around it."""
    return Onset(reason=LEAKS) if stateful(kinds) else locate_onset(loss, seed=seed, allow_few=allow_few)


def knockout_sweep(
    model: Model,
    examples: Examples,
    answers: Continuations = None,
    *,
    span: Span = INSTRUCTION,
    **options: Unpack[Options],
) -> KnockoutResult:
    """Block attention to `span` from each layer upward, and measure the change in the answer's score.

    Args:
        model: The model to read.
        examples: One prompt or many, which are scored by their answers' log-probability; or contrast pairs, which
            are scored by the right answer's logit minus the other's, as the mean of both prompts.
        answers: The prompts' answers, as `log_prob` takes continuations. Leave it out for contrast pairs.
        span: The span to block: a name as in `find_onset`, or a function of the encoded prompt.
        **options: The keywords that all analyses share, such as `max_pairs`, `steer` and `check`. See `Options`.

    Returns:
        Each example's change by layer, and the onset, after which blocking the span costs less. A hybrid
        has no such onset, since its states still carry the span.

    Raises:
        InputError: An argument is malformed, the span is missing from a prompt, or no example can be used.
        ModelError: The model's attention can't be edited, memory runs out, or its logits are not finite.
        Interrupted: On Ctrl-C. It is a `KeyboardInterrupt` that holds the result so far. So does any error.

    Examples:
        >>> il.knockout_sweep(model, "[INSTR]Answer in French.[/INSTR] Say hello.", "Bonjour").plot()
    """
    adapter = adapter_of(model)
    blocked = adapter.attention_layers
    knockouts = [Knockout(span, blocked[first:]) for first in range(len(blocked))]
    # The knockout that stands for each layer. Above the last layer with attention there is none.
    columns = np.searchsorted(blocked, range(adapter.n_layers))

    def read(found: Measurements) -> KnockoutResult:
        found.check_some()
        seed = found.settings["seed"]
        clean = found.clean().mean(axis=1)
        change = np.pad(found.values() - clean[:, None], ((0, 0), (0, 1)))[:, columns]
        onset = knockout_onset(-change, adapter.kinds, seed=seed, allow_few=True)
        return KnockoutResult(
            change,
            clean,
            found.measure,
            name_of(span),
            pair_keys=[example.key for example in found.examples],
            seed=seed,
            **asdict(onset),
            **found.record(**found.encoding()),
        )

    return run(model, examples, knockouts, OwnAnswer(), continuations=answers, read=read, **options)
