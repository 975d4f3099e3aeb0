"""`knockout_sweep`: the onset of prompts that have no counterfactual.

1. For each layer, hide the span from every other token, from that layer upward.
2. Measure how much of the answer's score is lost.
3. Fit one step to that loss.

In a hybrid the span still reaches later tokens through the states, so the curve is given with no onset.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Float
from plotly.graph_objects import Figure
from typing_extensions import Unpack

from instrlens.analyses.base import AnswerScores, score_record, tidy_table
from instrlens.analyses.curves import OnsetCurve, panel_of
from instrlens.engine import Model, adapter_of
from instrlens.experiment import Examples, Knockout, Measurements, Options, OwnAnswer, Span, run
from instrlens.keywords import takes_keywords_of
from instrlens.prompts import INSTRUCTION
from instrlens.results import stateful
from instrlens.stats import Estimate, Onset, describe_shape, estimate_mean, locate_onset
from instrlens.steering import Continuations

LEAKS = (
    "a knockout blocks attention alone, and in this model the span also reaches later tokens through a recurrence or "
    "a convolution. To find its onset, patch contrast pairs"
)


@dataclass(frozen=True, eq=False, repr=False)
class KnockoutResult(OnsetCurve, AnswerScores):
    """How the answer's score changes when attention to the span is blocked from each layer upward.

    Attributes:
        change: Each example's score with the span blocked from a layer upward, minus `clean`. A loss is negative.
        clean: Each example's score with nothing blocked.

    Examples:
        >>> knockout = il.knockout_sweep(model, dataset)
        >>> knockout.layer, knockout.change.mean(axis=0)
    """

    format = "instrlens.knockout"
    format_version = 3
    _per_example = "clean"

    change: Float[np.ndarray, "example layer"]
    clean: Float[np.ndarray, " example"]

    @property
    def by_pair(self) -> Float[np.ndarray, "example layer"]:
        """Each example's loss."""
        return -self.change

    @property
    def quantity(self) -> str:
        """What the curves show."""
        return f"loss of {self.measure}"

    @property
    def _span(self) -> str:
        return self.span

    def _estimates(self) -> dict[str, Estimate]:
        return {self.span: estimate_mean(self.by_pair, seed=self.seed)}

    def _locate(self) -> Onset:
        if stateful(self.provenance.layer_kinds):
            return Onset(reason=LEAKS)
        return locate_onset(self.by_pair, seed=self.seed, allow_few=True)

    def _finding(self) -> str:
        head = (
            f"Knockout of {self.span} on {self.provenance.model}, {len(self.clean)} examples\n"
            f"With nothing blocked, the answer's mean {self.measure} is {self.clean.mean():.2f}"
        )
        is_given = "check" not in self.settings  # Otherwise the answers are the model's own replies.
        if is_given and self.clean.mean() < (np.log(0.1) if self.measure == "log-probability" else 0):
            head += ". The model seldom gives these answers, so a step may not show where it reads the span"
        if self.layer is None:
            return "\n".join([head, f"No onset: {self.reason}.", *self._describe_unscreened()])
        sizes = f"{self.before:.2f} up to the onset, {self.after:.2f} after it"
        lines = [head, self._describe_onset(), f"The answer's {self.measure} loses {sizes}"]
        lines += describe_shape(self.by_pair.mean(axis=0))
        return "\n".join(lines + self._describe_unscreened())

    def to_frame(self) -> pd.DataFrame:
        """A row for each layer: the mean change and its interval over examples."""
        change, low, high = estimate_mean(self.change, seed=self.seed)
        return tidy_table({"layer": range(self.n_layers)}, change=change, low=low, high=high)

    def plot(self) -> Figure:
        """The change by layer, with its band and the onset."""
        panel = panel_of(self)._replace(curves={self.span: estimate_mean(self.change, seed=self.seed)})
        what = "Knockout of attention alone" if stateful(panel.kinds) else "Knockout"
        title = f"{what} from each layer upward, {panel.n} examples: {panel.caption}"
        return panel.figure(f"change in {self.measure}", title)


@takes_keywords_of(Options)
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
        **options: The keywords that all analyses share, such as `max_pairs`, `steer` and `check`.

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
        record = score_record(found, span, **found.encoding())
        clean = found.clean().mean(axis=1)
        change = np.pad(found.values() - clean[:, None], ((0, 0), (0, 1)))[:, columns]
        keys = [example.key for example in found.examples]
        return KnockoutResult._of(change=change, clean=clean, pair_keys=keys, **record)

    return run(model, examples, knockouts, OwnAnswer(), continuations=answers, read=read, **options)
