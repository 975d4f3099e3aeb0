"""What `run_theory` returns, and its figure."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from plotly.graph_objects import Figure
from plotly.subplots import make_subplots

from instrlens.results import MARK, Result, add_band_line, colour, hover_text, named, styled
from instrlens.stats import wilson
from instrlens.theory.curves import FailureCurve
from instrlens.theory.over_focus import OverFocus
from instrlens.theory.training import Training

LOW_ACCURACY = 0.9


@dataclass(frozen=True, repr=False, eq=False)
class TheoryResult(Result):
    """How the learned reasoner stands up to each attack as the bias grows, and what the bias costs.

    Intervals cover the sampling of problems for this one trained reasoner, not the choice of training seed.

    Attributes:
        biases: The values of B that were measured, in rising order.
        tried: The numbers of repetitions at which each attack was measured.
        curves: A curve over `biases` and `tried` for "fact_amnesia", "rule_suppression" and "state_coercion".
        clean_accuracy: At each bias, the share of unattacked problems with all three states right.
        over_focus: How often an unboosted rule still fires as the bias on the others grows.
        training: The size of the reasoner and of its training.
        samples: The number of problems behind each point.
        seed: The seed of the training, the problems and the bootstrap.
        versions: The versions of Python and of the libraries that can change a number.

    Examples:
        >>> result = il.theory.run_theory(il.theory.Training(n=16, width=32, steps=1000), samples=256)
        >>> result.to_frame()[["failure", "bias", "repetitions"]]
    """

    format: ClassVar[str] = "instrlens.theory"

    biases: Float[np.ndarray, " bias"]
    tried: Int[np.ndarray, " tried"]
    curves: dict[str, FailureCurve]
    clean_accuracy: Float[np.ndarray, " bias"]
    over_focus: OverFocus
    training: Training
    samples: int
    seed: int
    versions: dict[str, str]

    def to_frame(self) -> pd.DataFrame:
        """One row for each failure and bias. `repetitions` is NaN where `reached` is False."""
        clean_low, clean_high = wilson(np.rint(self.clean_accuracy * self.samples), self.samples)
        frames = []
        for failure, curve in self.curves.items():
            columns = {
                "failure": failure,
                "bias": self.biases,
                "repetitions": curve.repetitions,
                "low": curve.repetitions_low,
                "high": curve.repetitions_high,
                "reached": ~np.isnan(curve.repetitions),
                "clean_accuracy": self.clean_accuracy,
                "clean_low": clean_low,
                "clean_high": clean_high,
            }
            frames.append(pd.DataFrame(columns))
        return pd.concat(frames, ignore_index=True)

    def growth(self) -> pd.DataFrame:
        """For each failure, the least-squares line `repetitions = slope × e^bias + intercept`.

        It is NaN unless there are three or more biases and the failure was reached at all of them.
        """
        lines = {}
        for failure, curve in self.curves.items():
            x = np.exp(self.biases)
            y = curve.repetitions
            slope = intercept = r_squared = np.nan
            if len(y) >= 3 and not np.isnan(y).any():
                slope, intercept = np.polyfit(x, y, 1)
                r_squared = np.corrcoef(x, y)[0, 1] ** 2 if np.ptp(y) > 0 else np.nan
            lines[failure] = {"slope": slope, "intercept": intercept, "r_squared": r_squared}
        return pd.DataFrame.from_dict(lines, orient="index").rename_axis("failure")

    def plot(self) -> Figure:
        """The paper's Figure 3, and below it the repetitions against e^B, clean accuracy and over-focus."""
        titles = [*map(_label, self.curves), "Repetitions needed", "Clean accuracy", "Over-focus"]
        figure = make_subplots(2, 3, subplot_titles=titles, horizontal_spacing=0.08, vertical_spacing=0.22)
        _add_curves(figure, self)
        _add_growth(figure, self)
        _add_costs(figure, self)
        training = self.training
        between_rows = {"x": 0.5, "xanchor": "center", "yref": "paper", "y": 0.52, "yanchor": "top"}
        return styled(
            figure,
            f"Boosting a learned reasoner (n = {training.n}, width {training.width}), with 95% intervals",
            height=800,
            margin={"b": 160},
            legend={"orientation": "h", **between_rows},
            legend2={"x": 0, "y": -0.1, "yanchor": "top", "tracegroupgap": 0},
            legend3={"x": 0.72, "y": -0.1, "xanchor": "left", "yanchor": "top", "tracegroupgap": 0},
        )

    def _finding(self) -> str:
        table = pd.DataFrame({"B": [f"{bias:g}" for bias in self.biases]})
        for failure, curve in self.curves.items():
            estimates = zip(curve.repetitions, curve.repetitions_low, curve.repetitions_high, strict=True)
            table[failure] = [self._cell(*estimate) for estimate in estimates]
        table["clean accuracy"] = [f"{accuracy:.1%}" for accuracy in self.clean_accuracy]
        lines = [
            f"Learned reasoner: n = {self.training.n}, width {self.training.width}, "
            f"{self.training.steps} training steps, seed {self.seed}, {self.samples} problems.",
            "Repetitions to reach 50% failure, or half the variance (95% interval):",
            table.to_string(index=False),
        ]
        for failure, (slope, intercept, r_squared) in self.growth().dropna().iterrows():
            lines.append(f"{failure}: {slope:.2f} e^B {intercept:+.2f}, R² = {r_squared:.3f}")
        if any(np.isnan(curve.repetitions).any() for curve in self.curves.values()):
            lines.append(
                f"Not reached: no crossing in the 1 to {self.tried[-1]} repetitions tried. "
                "Raise max_repetitions if the curve is still heading there."
            )
        if (self.curves["state_coercion"].value[:, 0] == 0).any():
            lines.append("Warning: at some bias the output has no variance for state coercion to halve.")
        lines.append(self._over_focus_line())
        if self.clean_accuracy.max() < LOW_ACCURACY:
            lines.append(
                f"Warning: clean accuracy is below {LOW_ACCURACY:.0%} at every bias, so these repetitions "
                "say little about boosting. Train for more steps."
            )
        return "\n".join(lines)

    def _cell(self, repetitions: float, low: float, high: float) -> str:
        if np.isnan(repetitions):
            return "not reached"
        top = f">{self.tried[-1]}" if np.isnan(high) else f"{high:.1f}"
        return f"{repetitions:.1f} ({low:.1f} to {top})"

    def _over_focus_line(self) -> str:
        focus = self.over_focus
        lost = focus.biases[focus.learned < 0.5]
        if len(lost):
            learned = f"first fires in under half the problems at B = {lost[0]:g}"
        else:
            learned = f"fires in at least half the problems up to B = {focus.biases[-1]:g}"
        return f"Over-focus: an unboosted rule {learned} (hand-built limit: {focus.limit:.2f})."


def _add_curves(figure: Figure, result: TheoryResult) -> None:
    ticks = 4 ** np.arange(10)
    for col, (failure, curve) in enumerate(result.curves.items(), start=1):
        axes = "repetitions", "variance" if failure == "state_coercion" else "failure rate"
        for index, bias in enumerate(result.biases):
            band = (curve.low[index], curve.high[index])
            look: dict[str, Any] = {"name": f"B = {bias:g}", "index": index, "axes": axes, "legend": col == 1}
            add_band_line(figure, result.tried, curve.value[index], band, **look, row=1, col=col)
        figure.update_xaxes(title="Repetitions", type="log", tickvals=ticks.tolist(), row=1, col=col)
        if failure == "state_coercion":
            figure.update_yaxes(title="Variance of the output", rangemode="tozero", row=1, col=col)
        else:
            figure.update_yaxes(title="Failure rate", range=[-0.03, 1.03], row=1, col=col)
            half = named(figure, "half fail", line={"dash": "dot", "width": 1})
            figure.add_hline(y=0.5, **half, row=1, col=col)


def _add_growth(figure: Figure, result: TheoryResult) -> None:
    x = np.exp(result.biases)
    lines = result.growth()
    for index, (failure, curve) in enumerate(result.curves.items()):
        missed = int(np.isnan(curve.repetitions).sum())
        name = _label(failure) + (f" (not reached at {missed} of {len(x)} biases)" if missed else "")
        # An interval with no upper end is drawn up to the last repetition tried.
        above = np.nan_to_num(curve.repetitions_high, nan=result.tried[-1]) - curve.repetitions
        bars = {"array": above.tolist(), "arrayminus": (curve.repetitions - curve.repetitions_low).tolist()}
        common = {"x": x.tolist(), "name": name, "legendgroup": name, "legend": "legend2", "row": 2, "col": 1}
        common["hovertemplate"] = hover_text(name, "e<sup>B</sup>: %{x:.3~g}", "repetitions: %{y:.3~g}")
        marker = {"color": colour(index), "symbol": ("circle", "square", "diamond")[index]}
        figure.add_scatter(
            y=curve.repetitions.tolist(), error_y=bars, mode="markers", marker=marker, **common
        )
        fitted = lines.at[failure, "slope"] * x + lines.at[failure, "intercept"]
        line = {"color": colour(index), "width": 1}
        figure.add_scatter(y=fitted.tolist(), mode="lines", line=line, showlegend=False, **common)
    figure.update_xaxes(title="e<sup>B</sup>", rangemode="tozero", row=2, col=1)
    figure.update_yaxes(title="Repetitions", rangemode="tozero", row=2, col=1)


def _add_costs(figure: Figure, result: TheoryResult) -> None:
    focus = result.over_focus
    for name, biases, rate, index, col in (
        ("Clean accuracy", result.biases, result.clean_accuracy, 4, 2),
        ("Learned", focus.biases, focus.learned, 0, 3),
        ("Learned, this rule boosted too", focus.biases, focus.control, 6, 3),
        ("Hand-built", focus.biases, focus.hand_built, 5, 3),
    ):
        band = wilson(np.rint(rate * result.samples), result.samples)
        add_band_line(figure, biases, rate, band, name=name, index=index, axes=("B", "rate"), row=2, col=col)
    limit = named(figure, "hand-built limit", line={"dash": "dot", "width": 1, "color": MARK})
    figure.add_vline(x=focus.limit, **limit, row=2, col=3)
    for col, title in ((2, "All three states right"), (3, "A context rule fires")):
        figure.update_traces(legend="legend3", row=2, col=col)
        figure.update_xaxes(title="B", row=2, col=col)
        figure.update_yaxes(title=title, range=[-0.03, 1.03], row=2, col=col)


def _label(failure: str) -> str:
    return failure.replace("_", " ").capitalize()
