"""`boost_by_depth`: the gain from boosting only some layers.

1. For each layer, boost the span in the layers up to it, after it, and in a window around it.
2. Measure the answer's score, less its score with no boost.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from plotly.graph_objects import Figure
from typing_extensions import Unpack

from instrlens.analyses.base import AnswerScores, score_record, tidy_table
from instrlens.analyses.curves import OnsetCurve, over_onset
from instrlens.analyses.figures import Line
from instrlens.engine import Model, adapter_of
from instrlens.errors import check_choice, check_count, check_finite
from instrlens.experiment import Boost, Examples, Measurements, Options, OwnAnswer, Span, run
from instrlens.keywords import takes_keywords_of
from instrlens.prompts import INSTRUCTION
from instrlens.results import hover_text
from instrlens.stats import Estimate, estimate_mean
from instrlens.steering import Continuations

Mode = Literal["up_to", "after", "window"]
MODES = get_args(Mode)


@dataclass(frozen=True, eq=False, repr=False)
class DepthResult(AnswerScores):
    """The gain in the answer's score over no boost.

    Attributes:
        gains: For each of `layers` l, by mode: "up_to" boosts layers 0 to l, "after" those above l, and "window"
            those within `radius` of l.
        everywhere: The gain from boosting all layers.
        layers: The layer l of each column of `gains`.
        n_layers: The model's depth.
        bias: What was added to the scores of the span's tokens.
        radius: How many layers a window reaches on each side.

    Examples:
        >>> depth = il.boost_by_depth(model, dataset)
        >>> depth.gains["up_to"].mean(axis=0)
    """

    format = "instrlens.depth"
    format_version = 2
    _per_example = "everywhere"

    gains: dict[str, Float[np.ndarray, "example layer"]]
    everywhere: Float[np.ndarray, " example"]
    layers: Int[np.ndarray, " layer"]
    n_layers: int
    bias: float
    radius: int

    def _finding(self) -> str:
        low, high = estimate_mean(self.everywhere, seed=self.seed).band
        lines = [
            f"Boosting {self.span} by {self.bias:g} on {self.provenance.model}, {len(self.everywhere)} examples",
            f"Gain in {self.measure} from all layers: {self.everywhere.mean():+.2f}"
            + (f" (95% interval {low:+.2f} to {high:+.2f})" if np.isfinite(low) else ""),
        ]
        for mode, gains in self.gains.items():
            means = gains.mean(axis=0)
            lines.append(
                f"{mode}: from {means.min():+.2f} at layer {self.layers[means.argmin()]} "
                f"to {means.max():+.2f} at layer {self.layers[means.argmax()]}"
            )
        return "\n".join(lines + self._describe_unscreened())

    def _estimates(self) -> dict[str, Estimate]:
        return {mode: estimate_mean(gains, seed=self.seed) for mode, gains in self.gains.items()}

    def to_frame(self) -> pd.DataFrame:
        """A row for each mode and layer: the mean gain and its interval over examples."""
        gain, low, high = np.stack(list(self._estimates().values()), axis=1)
        return tidy_table({"mode": list(self.gains), "layer": self.layers}, gain=gain, low=low, high=high)

    def plot(self, onset: OnsetCurve | None = None) -> Figure:
        """Draw the mean gain of each mode by layer, and that of boosting all layers.

        Args:
            onset: A result of `find_onset` on this model, whose flip rate is drawn behind them.

        Returns:
            A Plotly figure.

        Raises:
            InputError: `onset` is not a result of `find_onset` on a model with as many layers.

        Examples:
            >>> il.boost_by_depth(model, dataset).plot(il.find_onset(model, dataset))
        """
        title = f"Boosting some layers by {self.bias:g}, {len(self.everywhere)} examples"
        measure = f"gain in {self.measure}"
        lines = [Line(mode, gain, x=self.layers) for mode, gain in self._estimates().items()]
        figure = self._curve_figure(lines, measure, title).add_scatter(
            x=self.layers[[0, -1]].tolist(),
            y=[float(self.everywhere.mean())] * 2,
            mode="lines",
            line={"color": "#333", "dash": "dot"},
            name="all layers",
            hovertemplate=hover_text("all layers", f"{measure}: %{{y:.3~g}}", self._count),
        )
        return over_onset(figure, onset, self.n_layers)


@takes_keywords_of(Options)
def boost_by_depth(
    model: Model,
    examples: Examples,
    answers: Continuations = None,
    *,
    bias: float = 2.0,
    modes: Mode | Sequence[Mode] = MODES,
    radius: int = 1,
    layers: Iterable[int] | None = None,
    span: Span = INSTRUCTION,
    **options: Unpack[Options],
) -> DepthResult:
    """Measure InstABoost's gain when it acts only up to, only after, or in a window around each of `layers`.

    Args:
        model: The model to steer.
        examples: One prompt or many, which are scored by their answers' log-probability; or contrast pairs, which
            are scored by the right answer's logit minus the other's, as the mean of both prompts.
        answers: The prompts' answers, as `log_prob` takes continuations. Leave it out for contrast pairs.
        bias: What to add to the pre-softmax scores of the span's tokens.
        modes: Which layers to boost for each layer l. "up_to" is 0 to l, "after" those above l, and "window" those
            within `radius` of l.
        radius: How many layers a window reaches on each side. With 0 it is one layer.
        layers: The layers l to measure. None is all.
        span: The span to steer toward: a name as in `find_onset`, or a function of the encoded prompt.
        **options: The keywords that all analyses share, such as `max_pairs`, `steer` and `check`.

    Returns:
        Each example's gain in score over no boost, by mode and layer.

    Raises:
        InputError: An option, an example or an answer is malformed, a prompt lacks the span, or no example can be used.
        ModelError: The model's attention can't be edited, memory runs out, or its logits are not finite.
        Interrupted: On Ctrl-C. It is a `KeyboardInterrupt` that holds the result so far. So does any error.

    Examples:
        >>> il.boost_by_depth(model, dataset, bias=3.0, modes=["up_to", "after"]).plot()
    """
    check_finite("bias", bias)
    chosen: list[str] = list(dict.fromkeys([modes] if isinstance(modes, str) else modes))
    for mode in chosen or [""]:
        check_choice("Each of modes", mode, MODES)
    check_count("radius", radius, minimum=0)
    adapter = adapter_of(model)
    depth = adapter.n_layers
    measured = adapter.checked_layers(layers)
    ranges = {
        "up_to": [range(layer + 1) for layer in measured],
        "after": [range(layer + 1, depth) for layer in measured],
        "window": [range(max(layer - radius, 0), min(layer + radius + 1, depth)) for layer in measured],
    }
    everywhere = tuple(adapter.attention_layers)
    # Only layers with attention count, so in a hybrid several ranges come to the same.
    acting = {
        mode: [tuple(at for at in some if at in everywhere) for some in ranges[mode]] for mode in chosen
    }
    boosted = list(dict.fromkeys([everywhere, *(some for mode in chosen for some in acting[mode] if some)]))

    def read(found: Measurements) -> DepthResult:
        record = score_record(found, span)
        changes = found.values() - found.clean().mean(axis=1, keepdims=True)
        gain = {(): np.zeros(len(changes)), **dict(zip(boosted, changes.T, strict=True))}
        gains = {mode: np.stack([gain[some] for some in acting[mode]], axis=1) for mode in chosen}
        return DepthResult(
            gains, gain[everywhere], np.array(measured), depth, float(bias), int(radius), **record
        )

    boosts = [Boost(span, some, bias) for some in boosted]
    return run(model, examples, boosts, OwnAnswer(), continuations=answers, read=read, **options)
