"""Curves over layers with their onset: alone, in a grid, or as a heatmap."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import plotly.graph_objects as go
from jaxtyping import Float, Int
from plotly.colors import hex_to_rgb
from plotly.subplots import make_subplots

from instrlens.results import (
    INTERVAL,
    MARK,
    LayerKind,
    add_band_line,
    colour,
    hover_text,
    mark_kinds,
    named,
    plain,
    styled,
)
from instrlens.stats import Estimate, Onset

RATE_RANGE = (-0.03, 1.03)


class Panel(NamedTuple):
    """One result's curves, and its onset or `gradual` range. A `note` says why it has neither."""

    lines: Mapping[str, Estimate]
    onset: int | None
    interval: tuple[int, int] | None
    n: int
    gradual: tuple[int, int] | None = None
    partial: bool = False
    note: str = "no onset"
    is_rate: bool = True  # The curves lie between 0 and 1.
    steps: Sequence[Onset] = ()  # Each fall of a curve that has several.
    kinds: tuple[LayerKind, ...] = ()  # Those of a hybrid's layers.

    @property
    def caption(self) -> str:
        """The finding in a few words."""
        if self.steps:
            places = [
                "{} to {}".format(*step.gradual) if step.gradual else str(step.layer) for step in self.steps
            ]
            finding = f"steps at {', '.join(places)}"
        elif self.gradual is not None:
            finding = f"gradual, layers {self.gradual[0]} to {self.gradual[1]}"
        elif self.onset is None:
            finding = self.note
        elif self.interval is None:
            finding = f"onset {self.onset}"
        else:
            finding = f"onset {self.onset} [{self.interval[0]}, {self.interval[1]}]"
        return f"{finding} (partial)" if self.partial else finding

    @property
    def basis(self) -> str:
        """What the curves rest on."""
        return f"pairs: {self.n}"

    @property
    def falls(self) -> Sequence[Onset]:
        """What there is to mark."""
        return self.steps or [Onset(self.onset, self.interval, gradual=self.gradual)]


def shared_kinds(panels: Iterable[Panel]) -> tuple[LayerKind, ...]:
    """The kinds of layer to mark on an axis that some panels share. There are none if their models differ in them."""
    found = {panel.kinds for panel in panels}
    return found.pop() if len(found) == 1 else ()


def add_fall(figure: go.Figure, fall: Onset, *, tint: str = MARK, what: str = "onset", **place: Any) -> None:
    """Mark a step with a line and its interval with a shade, or a gradual fall with a dotted box."""
    shade = "rgba({},{},{},0.12)".format(*hex_to_rgb(tint))
    if fall.gradual is not None:
        edge = {"color": tint, "width": 1.5, "dash": "dot"}
        name = "gradual fall" if tint == MARK else f"{what}: gradual"
        figure.add_vrect(*fall.gradual, **named(figure, name, fillcolor=shade, line=edge), **place)
    if fall.interval is not None:
        figure.add_vrect(
            *fall.interval, **named(figure, f"{what}: {INTERVAL}", fillcolor=shade, line_width=0), **place
        )
    if fall.layer is not None:
        figure.add_vline(
            fall.layer, **named(figure, what, line={"color": tint, "width": 2, "dash": "dash"}), **place
        )


def add_onset(figure: go.Figure, panel: Panel, **look: Any) -> None:
    """Mark a panel's onset, or each of its steps."""
    for fall in panel.falls:
        add_fall(figure, fall, **look)


def _add_panel(figure: go.Figure, panel: Panel, measure: str, *, legend: bool, **place: Any) -> None:
    for index, (name, line) in enumerate(panel.lines.items()):
        layers = np.flatnonzero(~np.isnan(line.value)) if panel.n else np.arange(len(line.value))
        band = (line.low[layers], line.high[layers]) if panel.n else None
        look: dict[str, Any] = {"name": name, "index": index, "legend": legend, "count": panel.basis}
        look["dash"] = "solid" if len(layers) == len(line.value) else "dot"
        add_band_line(figure, layers, line.value[layers], band, axes=("layer", measure), **look, **place)
    add_onset(figure, panel, **place)


def curve_figure(panel: Panel, title: str, measure: str) -> go.Figure:
    """One result."""
    figure = go.Figure()
    _add_panel(figure, panel, measure, legend=True)
    yaxis = {"title": measure, "range": RATE_RANGE if panel.is_rate else None}
    styled(figure, f"{title}: {panel.caption}", xaxis_title="layer", yaxis=yaxis, showlegend=True)
    return mark_kinds(figure, panel.kinds)


def add_neither(figure: go.Figure, name: str, index: int, rate: Float[np.ndarray, " layer"]) -> None:
    """Draw how often a span's runs gave neither answer, dashed and in the colour of the curve at `index`."""
    line = {"color": colour(index), "width": 1.5, "dash": "dash"}
    hover = hover_text(name, "layer: %{x:d}", "share with neither answer: %{y:.2f}")
    label = f"{plain(name)}: neither answer"
    figure.add_scatter(
        y=rate.tolist(), mode="lines", connectgaps=True, name=label, line=line, hovertemplate=hover
    )


def add_rate_behind(figure: go.Figure, panel: Panel, rate: str) -> None:
    """Draw a rate and its onset in grey, on the right axis."""
    values = next(iter(panel.lines.values())).value.tolist()
    grey = {
        "fill": "tozeroy",
        "fillcolor": "rgba(120,120,120,0.10)",
        "line": {"color": "#999", "width": 1},
        "hovertemplate": hover_text(panel.caption, "layer: %{x:d}", f"{rate}: %{{y:.2f}}", panel.basis),
    }
    name = f"{rate} (right)"
    if panel.gradual or panel.steps or panel.partial:
        name += f"<br>{panel.caption}"
    figure.add_scatter(y=values, mode="lines", connectgaps=True, name=name, secondary_y=True, **grey)
    figure.update_yaxes(title=rate, showgrid=False, zeroline=False, secondary_y=True)
    if panel.is_rate:
        figure.update_yaxes(range=RATE_RANGE, tickmode="linear", dtick=0.25, secondary_y=True)
    add_onset(figure, panel)


def depth_figure(
    layers: Int[np.ndarray, " layer"],
    gains: Mapping[str, Estimate],
    everywhere: float,
    behind: tuple[Panel, str] | None,
    title: str,
    measure: str,
    count: str,
) -> go.Figure:
    """Gains on the left axis, over a rate and its onset on the right one."""
    figure = make_subplots(specs=[[{"secondary_y": True}]])
    for index, (name, line) in enumerate(gains.items()):
        add_band_line(
            figure,
            layers,
            line.value,
            line.band,
            name=name,
            index=index,
            axes=("layer", f"gain in {measure}"),
            count=count,
        )
    ends = [int(layers[0]), int(layers[-1])]
    figure.add_scatter(
        x=ends,
        y=[everywhere] * 2,
        mode="lines",
        line={"color": "#333", "dash": "dot"},
        name="all layers",
        hovertemplate=hover_text("all layers", f"gain in {measure}: %{{y:.3~g}}", count),
    )
    if behind is not None:
        add_rate_behind(figure, *behind)
    return styled(figure, title, xaxis_title="layer", yaxis_title=f"gain in {measure}")


def grid_figure(panels: Mapping[tuple[str, str], Panel], title: str, measure: str) -> go.Figure:
    """Panels by (row, column) name."""
    rows, columns = (list(dict.fromkeys(key[axis] for key in panels)) for axis in (0, 1))
    captions = [
        f"<b>{plain(row)}</b>, {plain(column)}<br>{panel.caption}, n = {panel.n}" if panel else " "
        for row in rows
        for column in columns
        for panel in [panels.get((row, column))]
    ]
    figure = make_subplots(
        len(rows), len(columns), subplot_titles=captions, vertical_spacing=0.36 / len(rows)
    )
    keyed = max(panels, key=lambda key: len(panels[key].lines) if panels[key].n else 0)
    for (row, column), panel in panels.items():
        place = {"row": rows.index(row) + 1, "col": columns.index(column) + 1}
        _add_panel(figure, panel, measure, legend=(row, column) == keyed, **place)
        if not panel.lines:
            figure.add_scatter(showlegend=False, **place)  # Without a trace, the axes aren't drawn.
            figure.update_xaxes(showticklabels=False, showgrid=False, zeroline=False, **place)
    figure.update_annotations(font_size=12)
    figure.update_yaxes(range=RATE_RANGE if all(panel.is_rate for panel in panels.values()) else None)
    figure.update_yaxes(title=measure, col=1).update_xaxes(title="layer", row=len(rows))
    for (row, column), panel in panels.items():
        mark_kinds(figure, panel.kinds, row=rows.index(row) + 1, col=columns.index(column) + 1)
    return styled(figure, title, height=170 + 230 * len(rows))


def _row_label(name: str, panel: Panel) -> str:
    label = f"{name} (n = {panel.n})"
    return f"{label}<br>{panel.caption}" if panel.gradual or panel.steps or panel.partial else label


def _cell_notes(label: str, panel: Panel, measure: str) -> list[str]:
    """The hover at each layer of a panel's row."""
    line = next(iter(panel.lines.values()))
    return [
        f"<b>{label}</b><br>layer: {layer}<br>{measure}: {value:.3g}<br>"
        f"{INTERVAL}: {low:.3g} to {high:.3g}<br>{panel.basis}"
        for layer, (value, low, high) in enumerate(zip(*line, strict=True))
    ]


def heatmap_figure(panels: Mapping[tuple[str, str], Panel], title: str, measure: str) -> go.Figure:
    """A row of colour for each panel's first line. Grey shows through where nothing was measured."""
    values = [next(iter(panel.lines.values())).value.tolist() for panel in panels.values()]
    depth = max(map(len, values))
    models = {column for _, column in panels}
    labels = [plain(row if len(models) == 1 else f"{row}, {column}") for row, column in panels]
    cells = [row + [None] * (depth - len(row)) for row in values]
    top = 1 if all(panel.is_rate for panel in panels.values()) else np.nanmax(np.array(cells, dtype=float))
    notes = [_cell_notes(label, panel, measure) for label, panel in zip(labels, panels.values(), strict=True)]
    hover = {"hovertext": notes, "hoverinfo": "text", "hoverongaps": False}
    bar = {"title": {"text": measure, "side": "right"}, "thickness": 14}
    figure = go.Figure(
        go.Heatmap(z=cells, zmin=0, zmax=top, colorscale="Blues", ygap=3, colorbar=bar, **hover)
    )
    for row, fall in ((row, fall) for row, panel in enumerate(panels.values()) for fall in panel.falls):
        if fall.layer is not None:
            ends = {"x0": fall.layer, "x1": fall.layer, "y0": row - 0.5, "y1": row + 0.5}
            figure.add_shape(type="line", **named(figure, "onset", line={"color": MARK, "width": 3}), **ends)
        if fall.gradual is not None:
            first, last = fall.gradual
            box = {"x0": first - 0.5, "x1": last + 0.5, "y0": row - 0.44, "y1": row + 0.44}
            edge = {"color": MARK, "width": 3, "dash": "dot"}
            figure.add_shape(
                type="rect", **named(figure, "gradual fall", line=edge, fillcolor="rgba(0,0,0,0)"), **box
            )
    ticks = [_row_label(label, panel) for label, panel in zip(labels, panels.values(), strict=True)]
    yaxis = {
        "tickvals": list(range(len(ticks))),
        "ticktext": ticks,
        "autorange": "reversed",
        "showgrid": False,
    }
    title = f"{next(iter(models))}: {title[0].lower()}{title[1:]}" if len(models) == 1 else title
    gaps = any(cell is None or np.isnan(cell) for row in cells for cell in row)
    xaxis = {
        "title": "layer (grey: no measurement)" if gaps else "layer",
        "showgrid": False,
        "zeroline": False,
    }
    figure.update_layout(plot_bgcolor="#b5b5b5" if gaps else None)
    styled(figure, title, xaxis=xaxis, yaxis=yaxis | {"zeroline": False}, height=230 + 45 * len(ticks))
    return mark_kinds(figure, shared_kinds(panels.values()))
