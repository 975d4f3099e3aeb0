"""The figure of a `TheoryResult`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from plotly.graph_objects import Figure
from plotly.subplots import make_subplots

from instrlens.results import MARK, add_band_line, colour, styled
from instrlens.stats import wilson

if TYPE_CHECKING:
    from instrlens.theory.result import TheoryResult


def theory_figure(result: TheoryResult) -> Figure:
    """Two rows of three panels."""
    titles = [*map(_label, result.curves), "Repetitions needed", "Clean accuracy", "Over-focus"]
    figure = make_subplots(2, 3, subplot_titles=titles, horizontal_spacing=0.08, vertical_spacing=0.22)
    _add_curves(figure, result)
    _add_growth(figure, result)
    _add_costs(figure, result)
    training = result.training
    return styled(
        figure,
        f"Boosting a learned reasoner (n = {training.n}, width {training.width}), with 95% intervals",
        height=800,
        margin={"b": 160},
        legend={"orientation": "h", "x": 0.5, "xanchor": "center", "y": 0.52, "yanchor": "top"},
        legend2={"x": 0, "y": -0.1, "yanchor": "top", "tracegroupgap": 0},
        legend3={"x": 0.72, "y": -0.1, "xanchor": "left", "yanchor": "top", "tracegroupgap": 0},
    )


def _add_curves(figure: Figure, result: TheoryResult) -> None:
    ticks = 4 ** np.arange(10)
    for col, (failure, curve) in enumerate(result.curves.items(), start=1):
        for index, bias in enumerate(result.biases):
            band = (curve.low[index], curve.high[index])
            name = f"B = {bias:g}"
            values = curve.value[index]
            add_band_line(
                figure, result.tried, values, band, name=name, index=index, legend=col == 1, row=1, col=col
            )
        figure.update_xaxes(title="Repetitions", type="log", tickvals=ticks.tolist(), row=1, col=col)
        if failure == "state_coercion":
            figure.update_yaxes(title="Variance of the output", rangemode="tozero", row=1, col=col)
        else:
            figure.update_yaxes(title="Failure rate", range=[-0.03, 1.03], row=1, col=col)
            figure.add_hline(y=0.5, line={"dash": "dot", "width": 1}, row=1, col=col)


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
        ("Clean accuracy", result.biases, result.clean_accuracy, 6, 2),
        ("Learned", focus.biases, focus.learned, 0, 3),
        ("Learned, this rule boosted too", focus.biases, focus.control, 6, 3),
        ("Hand-built (dotted: its limit)", focus.biases, focus.hand_built, 5, 3),
    ):
        band = wilson(np.rint(rate * result.samples), result.samples)
        add_band_line(figure, biases, rate, band, name=name, index=index, legend=col == 3, row=2, col=col)
    figure.update_traces(legend="legend3", row=2, col=3)
    figure.add_vline(x=focus.limit, line={"dash": "dot", "width": 1, "color": MARK}, row=2, col=3)
    for col, title in ((2, "All three states right"), (3, "A context rule fires")):
        figure.update_xaxes(title="B", row=2, col=col)
        figure.update_yaxes(title=title, range=[-0.03, 1.03], row=2, col=col)


def _label(failure: str) -> str:
    return failure.replace("_", " ").capitalize()
