"""Heatmaps with layers across, and tokens or heads down."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
import plotly.graph_objects as go
from jaxtyping import Float
from numpy.typing import ArrayLike
from plotly.subplots import make_subplots

from instrlens.results.layer_kinds import LayerKind, mark_kinds
from instrlens.results.style import INTERVAL, hover_text, named, plain, styled

_EXACT = "measured exactly"


def token_labels(tokens: Sequence[str]) -> list[str]:
    """Tokens as tick labels, each with its position."""
    return [f"{token} ({position})" for position, token in enumerate(tokens)]


def _down(count: int, labels: Sequence[str] | None) -> dict[str, Any]:
    axis = {"range": (count - 0.5, -0.5), "showgrid": False, "zeroline": False, "tickfont_size": 10}
    if labels is None:
        return axis
    # Rows are numbers with labels on top, so that repeated tokens don't merge.
    return axis | {"tickvals": list(range(count)), "ticktext": [plain(text) for text in labels]}


def _height(count: int) -> int:
    return max(360, 200 + 14 * count)


def map_figure(
    values: Float[np.ndarray, "layer row"],
    title: str,
    kinds: Sequence[LayerKind],
    *,
    rows: str,
    measure: str,
    labels: Sequence[str] | None = None,
    limits: tuple[float, float] | None = None,
    signed: bool = False,
    subtitle: str = "",
    band: tuple[Float[np.ndarray, "layer row"], Float[np.ndarray, "layer row"]] | None = None,
    count: str = "",
) -> go.Figure:
    """One map, with a hybrid's `kinds` of layer. `signed` centres the colours on zero. NaN cells stay blank.

    Hovers give each cell's `band`, and a `count` such as "12 pairs".
    """
    scale = {"colorscale": "RdBu", "zmid": 0} if signed else {"colorscale": "Blues"}
    bounds = {} if limits is None else {"zmin": limits[0], "zmax": limits[1]}
    edges = None if band is None or not np.isfinite(band).any() else np.transpose(band).tolist()
    hover = hover_text(
        measure,
        "layer: %{x:d}",
        f"{rows}: %{{y}}",
        f"{plain(measure)}: %{{z:.3~g}}",
        "" if edges is None else f"{INTERVAL}: %{{customdata[0]:.3~g}} to %{{customdata[1]:.3~g}}",
        count,
    )
    heatmap = go.Heatmap(
        z=values.T.tolist(),
        customdata=edges,
        colorbar={"title": measure, "thickness": 14},
        hovertemplate=hover,
        hoverongaps=False,
        **scale,
        **bounds,
    )
    xaxis = {"title": "layer", "showgrid": False, "zeroline": False, "dtick": 1 if len(values) < 8 else None}
    yaxis = _down(values.shape[1], labels) | {"title": rows}
    layout = {"xaxis": xaxis, "yaxis": yaxis, "height": _height(values.shape[1]), "plot_bgcolor": "#ddd"}
    return mark_kinds(styled(go.Figure(heatmap), title, subtitle, **layout), kinds)


def add_rings(
    figure: go.Figure, layers: ArrayLike, rows: ArrayLike, notes: Sequence[str], depth: int
) -> go.Figure:
    """Mark the cells that were measured exactly, each with a note to hover over."""
    ring = {"symbol": "circle-open", "size": 9, "color": "#E69F00", "line_width": 2}
    hover = hover_text(_EXACT, "layer: %{x:d}", "%{hovertext}")
    figure.add_scatter(
        x=np.asarray(layers).tolist(),
        y=np.asarray(rows).tolist(),
        mode="markers",
        marker=ring,
        hovertext=notes,
        hovertemplate=hover,
        name=_EXACT,
        showlegend=True,
    )
    return figure.update_xaxes(range=(-0.5, depth - 0.5))


def attention_figure(
    base: Float[np.ndarray, "layer key"],
    changes: Mapping[str, Float[np.ndarray, "layer key"]],
    layers: Sequence[int],
    labels: Sequence[str],
    marked: Sequence[int],
) -> go.Figure:
    """Unsteered attention, then each method's change on one shared scale. Dashes bound the `marked` tokens."""
    titles = ["unsteered", *(f"Δ {plain(label)}" for label in changes)]
    figure = make_subplots(1, len(titles), shared_yaxes=True, subplot_titles=titles, horizontal_spacing=0.02)
    for column, (name, values) in enumerate([("unsteered", base), *changes.items()], start=1):
        measure = "attention" if column == 1 else "change in attention"
        hover = hover_text(name, "layer: %{x}", "token: %{y}", f"{measure}: %{{z:.3~g}}")
        axis = "coloraxis" if column == 1 else "coloraxis2"
        heatmap = go.Heatmap(z=values.T.tolist(), x=list(layers), coloraxis=axis, hovertemplate=hover)
        figure.add_trace(heatmap, row=1, col=column)
    edges = {at - 0.5 for at in marked} ^ {at + 0.5 for at in marked}
    dashes = {"dash": "dash", "width": 1, "color": "#333"}
    for edge, column in product(sorted(edges), range(1, len(titles) + 1)):
        figure.add_hline(edge, **named(figure, "edge of the instruction", line=dashes), row=1, col=column)
    # A few sink tokens take most attention; scaling to them would leave every other cell white.
    top = max(float(np.quantile(np.abs(base), 0.95)), 1e-6)
    reach = max(float(np.quantile(np.abs([*changes.values()]), 0.95)), 1e-6)
    upper_bar = {"len": 0.45, "thickness": 14, "y": 0.77, "title": "attention"}
    lower_bar = upper_bar | {"y": 0.25, "title": "Δ"}
    figure.update_annotations(font_size=12).update_xaxes(title="layer")
    figure.update_yaxes(**_down(len(labels), labels))
    return styled(
        figure,
        "The last token's attention, mean of heads",
        "The colours end at the 95th percentile.",
        height=_height(len(labels)),
        coloraxis={"colorscale": "Greys", "cmin": 0, "cmax": top, "colorbar": upper_bar},
        coloraxis2={"colorscale": "RdBu", "cmin": -reach, "cmax": reach, "colorbar": lower_bar},
    )
