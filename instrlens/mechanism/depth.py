"""Boost by depth: the gain from boosting only some layers."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Literal, get_args

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from plotly.graph_objects import Figure

from instrlens.engine import Edits, Model
from instrlens.engine.edits import bind
from instrlens.engine.running import running
from instrlens.engine.walk import Variant
from instrlens.errors import InputError, check_choice, check_count
from instrlens.mechanism.targets import Answers, Examples, read_targets, score_variants
from instrlens.onset import OnsetResult
from instrlens.onset.figures import Line, depth_figure
from instrlens.onset.result import measure_name, panel_of
from instrlens.prompts import INSTRUCTION, SpanMask
from instrlens.results import Provenance, Result
from instrlens.results.intervals import mean_interval
from instrlens.steering import InstABoost

Mode = Literal["up_to", "after", "window"]
MODES = get_args(Mode)


@dataclass(frozen=True, eq=False, repr=False)
class DepthResult(Result):
    """The gain in the answer's score over no boost.

    Attributes:
        gains: For each of `layers` l, by mode: "up_to" boosts layers 0 to l, "after" those above l, and "window"
            those within `radius` of l.
        everywhere: The gain from boosting all layers.
        layers: The layer l of each column of `gains`.
        n_layers: The model's depth.
        bias: What was added to the scores of the span's tokens.
        radius: How many layers a window reaches on each side.
        measure: What the score is: "log-probability" for prompts, or "logit difference" for contrast pairs.
        span: The name of the span that was boosted.
        seed: The seed of the bootstrap.
        path: "fast", or "plain" if the plain hook loop computed it.
        provenance: The model and the library versions behind it.

    Examples:
        >>> depth = il.boost_by_depth(model, dataset)
        >>> depth.gains["up_to"].mean(axis=0)
    """

    format: ClassVar[str] = "instrlens.depth"

    gains: dict[str, Float[np.ndarray, "example layer"]]
    everywhere: Float[np.ndarray, " example"]
    layers: Int[np.ndarray, " layer"]
    n_layers: int
    bias: float
    radius: int
    measure: str
    span: str
    seed: int
    path: str
    provenance: Provenance

    def _finding(self) -> str:
        low, high = mean_interval(self.everywhere, seed=self.seed)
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
        return "\n".join(lines)

    def _lines(self) -> dict[str, Line]:
        return {
            mode: Line(g.mean(axis=0), mean_interval(g, seed=self.seed)) for mode, g in self.gains.items()
        }

    def to_frame(self) -> pd.DataFrame:
        """A row for each mode and layer: the mean gain and its interval over examples."""
        frames = [
            pd.DataFrame({"mode": mode, "layer": self.layers, "gain": gain, "low": low, "high": high})
            for mode, (gain, (low, high)) in self._lines().items()
        ]
        return pd.concat(frames, ignore_index=True)

    def plot(self, onset: OnsetResult | None = None) -> Figure:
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
        if onset is not None and (not isinstance(onset, OnsetResult) or onset.n_layers != self.n_layers):
            raise InputError(f"onset must be a find_onset result for a model of {self.n_layers} layers.")
        behind = None if onset is None else (panel_of(onset, [next(iter(onset.curves))]), measure_name(onset))
        title = f"Boosting some layers by {self.bias:g}, {len(self.everywhere)} examples"
        return depth_figure(
            self.layers, self._lines(), float(self.everywhere.mean()), behind, title, self.measure
        )


def boost_by_depth(
    model: Model,
    examples: Examples,
    answers: Answers = None,
    *,
    bias: float = 2.0,
    modes: Mode | Sequence[Mode] = MODES,
    radius: int = 1,
    layers: Iterable[int] | None = None,
    span: str = INSTRUCTION,
    chat: bool | None = None,
    seed: int = 0,
    fast: bool = True,
    memory_mb: float | None = None,
    progress: bool = True,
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
        span: The name of the span to steer toward.
        chat: Whether to use the chat template. None uses it if there is one.
        seed: For the bootstrap.
        fast: False runs the plain hook loop. So does a model on which the fast path can't be exact, with a warning.
        memory_mb: Working MiB to aim for, above the weights. None is 512, or a third of what a GPU has free.
        progress: Whether to show a progress bar once the run has taken two seconds.

    Returns:
        Each example's gain in score over no boost, by mode and layer.

    Raises:
        InputError: An option, an example or an answer is malformed, or a prompt lacks the span.
        ModelError: The model's attention can't be edited, memory runs out, or its logits are not finite.

    Examples:
        >>> il.boost_by_depth(model, dataset, bias=3.0, modes=["up_to", "after"]).plot()
    """
    boost = InstABoost(bias)
    chosen: list[str] = list(dict.fromkeys([modes] if isinstance(modes, str) else modes))
    for mode in chosen or [""]:
        check_choice("Each of modes", mode, MODES)
    check_count("radius", radius, minimum=0)
    check_count("seed", seed, minimum=0)
    with running(model, fast=fast, memory_mb=memory_mb) as engine:
        depth = engine.model.n_layers
        at, targets = engine.model.checked_layers(layers), read_targets(engine, examples, answers, span, chat)
        ranges = {
            "up_to": [(0, layer + 1) for layer in at],
            "after": [(layer + 1, depth) for layer in at],
            "window": [(max(layer - radius, 0), min(layer + radius + 1, depth)) for layer in at],
        }
        wanted, whole, nothing = (
            {part for mode in chosen for part in ranges[mode]},
            (0, depth),
            (depth, depth),
        )

        def boosted(part: tuple[int, int], spans: list[SpanMask]) -> Edits:
            return bind(boost, engine.model, [{INSTRUCTION: mask} for mask in spans]).within(*part)

        def variants(parts: list[tuple[int, int]], edge: int, spans: list[SpanMask]) -> list[Variant]:
            edits = boosted(whole, spans)
            return [Variant(part[edge], edits.within(*part)) for part in parts]

        scores = {}
        # A range from layer 0 leaves the fully boosted run at its end; others leave the plain run at their start.
        for clean, edge in ((whole, 1), (nothing, 0)):
            parts = sorted(part for part in wanted - {whole, nothing} if (part[0] == 0) == (clean == whole))
            scores[clean], found = score_variants(
                engine,
                targets,
                partial(variants, parts, edge),
                lambda mask: mask.indices[0],
                progress,
                partial(boosted, clean),
            )
            scores.update(zip(parts, found.T, strict=True))
    gains = {
        mode: np.stack([scores[part] - scores[nothing] for part in ranges[mode]], axis=1) for mode in chosen
    }
    return DepthResult(
        gains,
        scores[whole] - scores[nothing],
        np.array(at),
        depth,
        float(bias),
        int(radius),
        targets.measure,
        span,
        int(seed),
        engine.path,
        engine.model.provenance(),
    )
