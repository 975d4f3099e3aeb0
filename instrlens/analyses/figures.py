"""Curves over layers, and the marks of their onsets."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from plotly.colors import hex_to_rgb
from plotly.graph_objects import Figure

from instrlens.results import (
    INTERVAL,
    MARK,
    LayerKind,
    add_band_line,
    hover_text,
    map_figure,
    mark_kinds,
    named,
    plain,
    styled,
)
from instrlens.stats import Estimate, Onset

RATE_RANGE = (-0.03, 1.03)


class Line(NamedTuple):
    """A curve with its band. By default `x` counts the layers. Its `look` holds keywords of `add_band_line`."""

    name: str
    estimate: Estimate
    look: Mapping[str, Any] = {}
    x: Any = None


def add_lines(figure: Figure, lines: Iterable[Line], **shared: Any) -> None:
    """Draw some curves, by default each in the next colour. `shared` holds keywords of `add_band_line`."""
    for index, (name, estimate, look, x) in enumerate(lines):
        x = range(len(estimate.value)) if x is None else x
        look = {"index": index, **shared, **look}
        add_band_line(figure, x, estimate.value, estimate.band, name=name, **look)


def curve_figure(
    lines: Iterable[Line], axes: tuple[str, str], count: str, title: str, subtitle: str = ""
) -> Figure:
    """Some curves on one pair of `axes`. Each hover ends with the `count`, such as "pairs: 12"."""
    figure = Figure()
    add_lines(figure, lines, axes=axes, count=count)
    return styled(figure, title, subtitle, xaxis_title=axes[0], yaxis_title=axes[1])


class Panel(NamedTuple):
    """One result's curves from `n` pairs, and how the first one `falls`. If it doesn't, the `note` stands in."""

    curves: Mapping[str, Estimate]
    n: int = 0
    falls: Sequence[Onset] = (Onset(),)
    kinds: tuple[LayerKind, ...] = ()  # Those of a hybrid's layers.
    partial: bool = False
    is_rate: bool = True  # The curves lie between 0 and 1.
    note: str = "no onset"

    @property
    def caption(self) -> str:
        """The finding in a few words."""
        places = [
            "{} to {}".format(*fall.gradual) if fall.gradual else str(fall.layer) for fall in self.falls
        ]
        first = self.falls[0]
        if len(places) > 1:
            finding = f"steps at {', '.join(places)}"
        elif first.gradual:
            finding = f"gradual, layers {places[0]}"
        elif first.layer is None:
            finding = self.note
        else:
            finding = f"onset {first.layer}" + (f" {list(first.interval)}" if first.interval else "")
        return f"{finding} (partial)" if self.partial else finding

    @property
    def needs_caption(self) -> bool:
        """Whether its marks alone could be misread as one onset, or as the whole run's."""
        return bool(len(self.falls) > 1 or self.falls[0].gradual or self.partial)

    @property
    def basis(self) -> str:
        """What the curves rest on."""
        return f"pairs: {self.n}"

    @property
    def first(self) -> Estimate:
        """The first curve."""
        return next(iter(self.curves.values()))

    @property
    def lines(self) -> list[Line]:
        """Each curve at its measured layers. It is dotted if it skips some."""
        if not self.n:
            return [Line(name, Estimate.exact(curve.value)) for name, curve in self.curves.items()]
        lines = []
        for name, curve in self.curves.items():
            layers = np.flatnonzero(~np.isnan(curve.value))
            look = {"dash": "dot" if len(layers) < len(curve.value) else "solid", "count": self.basis}
            lines.append(Line(name, Estimate(*np.array(curve)[:, layers]), look, layers))
        return lines

    def figure(self, measure: str, title: str, subtitle: str = "") -> Figure:
        """The curves, with the marks of their falls."""
        figure = curve_figure(self.lines, ("layer", measure), self.basis, title, subtitle)
        add_falls(figure, self.falls)
        figure.update_layout(yaxis_range=RATE_RANGE if self.is_rate else None, showlegend=True)
        return mark_kinds(figure, self.kinds)


def shared_kinds(panels: Iterable[Panel]) -> tuple[LayerKind, ...]:
    """The kinds of layer to mark on an axis that some panels share. There are none if their models differ in them."""
    found = {panel.kinds for panel in panels}
    return found.pop() if len(found) == 1 else ()


def add_falls(
    figure: Figure, falls: Iterable[Onset], *, tint: str = MARK, what: str = "onset", **place: Any
) -> None:
    """Mark each step with a line and its interval with a shade, and a gradual fall with a dotted box."""
    shade = "rgba({},{},{},0.12)".format(*hex_to_rgb(tint))
    for fall in falls:
        if fall.gradual is not None:
            edge = {"color": tint, "width": 1.5, "dash": "dot"}
            name = "gradual fall" if tint == MARK else f"{what}: gradual"
            figure.add_vrect(*fall.gradual, **named(figure, name, fillcolor=shade, line=edge), **place)
        if fall.interval is not None:
            look = named(figure, f"{what}: {INTERVAL}", fillcolor=shade, line_width=0)
            figure.add_vrect(*fall.interval, **look, **place)
        if fall.layer is not None:
            look = named(figure, what, line={"color": tint, "width": 2, "dash": "dash"})
            figure.add_vline(fall.layer, **look, **place)


def heatmap_figure(
    panels: Mapping[tuple[str, str], Panel], title: str, measure: str, subtitle: str = ""
) -> Figure:
    """A row of colour for each panel's first curve. Grey shows through where nothing was measured."""
    depth = max(len(panel.first.value) for panel in panels.values())
    models = {column for _, column in panels}
    cells = np.full((3, depth, len(panels)), np.nan)
    ticks = []
    for row, ((dataset, model), panel) in enumerate(panels.items()):
        cells[:, : len(panel.first.value), row] = panel.first
        label = plain(dataset if len(models) == 1 else f"{dataset}, {model}")
        ticks.append(f"{label} (n = {panel.n})" + (f"<br>{panel.caption}" if panel.needs_caption else ""))
    values, low, high = cells
    top = 1 if all(panel.is_rate for panel in panels.values()) else np.nanmax(values)
    title = f"{models.pop()}: {title[0].lower()}{title[1:]}" if len(models) == 1 else title
    figure = map_figure(
        values, title, (), rows="row", measure=measure, limits=(0, top), subtitle=subtitle, band=(low, high)
    )
    for row, panel in enumerate(panels.values()):
        for fall in panel.falls:
            if fall.layer is not None:
                look = named(figure, "onset", line={"color": MARK, "width": 3})
                figure.add_shape(
                    type="line", x0=fall.layer, x1=fall.layer, y0=row - 0.5, y1=row + 0.5, **look
                )
            if fall.gradual is not None:
                first, last = fall.gradual
                box = {"x0": first - 0.5, "x1": last + 0.5, "y0": row - 0.44, "y1": row + 0.44}
                look = named(figure, "gradual fall", line={"color": MARK, "width": 3, "dash": "dot"})
                figure.add_shape(type="rect", fillcolor="rgba(0,0,0,0)", **box, **look)
    has_gaps = np.isnan(values).any()
    figure.update_traces(ygap=3, colorbar_title_side="right")
    figure.update_xaxes(title="layer (grey: no measurement)" if has_gaps else "layer")
    figure.update_yaxes(title=None, tickvals=list(range(len(ticks))), ticktext=ticks, tickfont_size=12)
    height = figure.layout.margin.t + 150 + 45 * len(ticks)
    figure.update_layout(plot_bgcolor="#b5b5b5" if has_gaps else "white", height=height)
    return mark_kinds(figure, shared_kinds(panels.values()))


def add_behind(figure: Figure, panel: Panel, measure: str) -> None:
    """Draw a panel's first curve and its onset in grey, on an axis at the right."""
    figure.set_subplots(specs=[[{"secondary_y": True}]])
    figure.add_scatter(
        y=panel.first.value.tolist(),
        mode="lines",
        connectgaps=True,
        name=f"{measure} (right)" + (f"<br>{panel.caption}" if panel.needs_caption else ""),
        fill="tozeroy",
        fillcolor="rgba(120,120,120,0.10)",
        line={"color": "#999", "width": 1},
        hovertemplate=hover_text(panel.caption, "layer: %{x:d}", f"{measure}: %{{y:.2f}}", panel.basis),
        secondary_y=True,
    )
    figure.update_yaxes(title=measure, showgrid=False, zeroline=False, secondary_y=True)
    if panel.is_rate:
        figure.update_yaxes(range=RATE_RANGE, tickmode="linear", dtick=0.25, secondary_y=True)
    add_falls(figure, panel.falls)
