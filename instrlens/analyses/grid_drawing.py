"""Draw the onsets of several models and datasets together, in each of four ways."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from plotly.colors import sample_colorscale
from plotly.graph_objects import Figure
from plotly.subplots import make_subplots

from instrlens.analyses.curves import OnsetCurve
from instrlens.analyses.fairness import describe_fairness
from instrlens.analyses.figures import RATE_RANGE, Panel, grid_figure, heatmap_figure
from instrlens.results import add_band_line, add_title, attending, colour, hover_text, plain, styled
from instrlens.stats import Onset


class Grid(NamedTuple):
    """Panels by dataset and model, what they `measure`, and the `results` behind them, by dataset and then model."""

    panels: Mapping[tuple[str, str], Panel]
    measure: str
    results: Mapping[str, Mapping[str, OnsetCurve]]

    @property
    def subject(self) -> str:
        """What the curves show, and of which span."""
        spans = " or ".join(dict.fromkeys(span for panel in self.panels.values() for span in panel.lines))
        return f"{self.measure.capitalize()} {'of' if self._is_rate else 'without'} {spans}"

    @property
    def _is_rate(self) -> bool:
        return all(panel.is_rate for panel in self.panels.values())

    def side_by_side(self, title: str) -> Figure:
        """A row for each dataset and a column for each model."""
        return self._with_notes(grid_figure(self.panels, title, self.measure))

    def heatmap(self) -> Figure:
        """A row of colour for each panel that has a curve."""
        drawn = {key: panel for key, panel in self.panels.items() if panel.lines}
        return self._with_notes(heatmap_figure(drawn, f"{self.subject}", self.measure))

    def overlay(self) -> Figure:
        """Each dataset's curves over each other, against relative depth."""
        figure = self._curves(f"{self.subject} by relative depth", columns=1, is_relative=True, tints=None)
        return self._with_notes(figure)

    def checkpoints(self) -> Figure:
        """Each dataset's curves from dark to light, and its onsets in the models' order."""
        models = self._labels(1)
        depths = {_depth(panel) for panel in self.panels.values() if panel.lines}
        is_relative = len(depths) > 1
        tints = sample_colorscale("Viridis", np.linspace(0, 0.9, len(models)).tolist())
        title = f"{self.subject}, and the onset, along the checkpoints"
        figure = self._curves(title, columns=2, is_relative=is_relative, tints=tints)
        top = 1 if is_relative else max(depths, default=1)
        for row, dataset in enumerate(self._labels(0), 1):
            for at, model in enumerate(models):
                if panel := self.panels.get((dataset, model)):
                    scale = _depth(panel) if is_relative and panel.lines else 1
                    hover = hover_text(model, panel.caption, panel.basis)
                    for fall in panel.falls:
                        mark = _onset_mark(fall, at, scale, tints[at])
                        figure.add_scatter(**mark, **_entry(model), hovertemplate=hover, row=row, col=2)
        ticks = {"tickvals": list(range(len(models))), "ticktext": list(map(plain, models))}
        figure.update_xaxes(
            **ticks, range=(-0.5, len(models) - 0.5), zeroline=False, showticklabels=False, col=2
        )
        figure.update_xaxes(showticklabels=True, row=len(self._labels(0)), col=2)
        unit = "relative depth" if is_relative else "layer"
        figure.update_yaxes(title=f"onset ({unit})", range=(0, top), col=2)
        return self._with_notes(figure)

    def _labels(self, axis: int) -> list[str]:
        return list(dict.fromkeys(key[axis] for key in self.panels))

    def _curves(self, title: str, *, columns: int, is_relative: bool, tints: list[str] | None) -> Figure:
        """A row for each dataset, with its curves in the first column. Curves with `tints` have no bands."""
        datasets = self._labels(0)
        models = self._labels(1)
        headings = [f"<b>{plain(dataset)}</b>" for dataset in datasets for _ in range(columns)]
        figure = make_subplots(
            len(datasets),
            columns,
            subplot_titles=headings,
            horizontal_spacing=0.14,
            vertical_spacing=0.35 / len(datasets),
        )
        for (dataset, model), panel in self.panels.items():
            place: dict[str, Any] = {"row": datasets.index(dataset) + 1, "col": 1}
            _add_curve(figure, panel, self.measure, model, models.index(model), is_relative, tints, place)
        for at, model in enumerate(models):
            own = [panel for key, panel in self.panels.items() if key[1] == model]
            name = f"{plain(model)}: {own[0].caption}" if len(datasets) == columns == 1 else plain(model)
            line = {"color": tints[at] if tints else colour(at)}
            figure.add_scatter(
                x=[None], y=[None], mode="lines", line=line, name=name, legendgroup=plain(model)
            )
        if any(fall.layer is not None for panel in self.panels.values() for fall in panel.falls):
            figure.add_scatter(x=[None], y=[None], mode="markers", marker=_diamond("#555"), name="onset")
        figure.update_annotations(font_size=12)
        key = " (hollow: no attention)" if any(panel.kinds for panel in self.panels.values()) else ""
        figure.update_xaxes(title=("relative depth" if is_relative else "layer") + key, col=1)
        figure.update_yaxes(title=self.measure, range=RATE_RANGE if self._is_rate else None, col=1)
        height = 180 + max(300 * len(datasets), 20 * len(models))
        return styled(figure, title, height=height, showlegend=True)

    def _with_notes(self, figure: Figure) -> Figure:
        """Say under the title which pairs each dataset's models rest on, and what else differs."""
        notes = {dataset: describe_fairness(models, brief=True) for dataset, models in self.results.items()}
        return add_title(
            figure,
            None,
            "\n".join(f"{dataset}: {' '.join(lines)}" for dataset, lines in notes.items() if lines),
        )


def _depth(panel: Panel) -> int:
    return len(next(iter(panel.lines.values())).value)


def _entry(model: str) -> dict[str, Any]:
    """What ties a trace to its model's entry in the legend."""
    return {"name": plain(model), "legendgroup": plain(model), "showlegend": False}


def _add_curve(
    figure: Figure,
    panel: Panel,
    measure: str,
    model: str,
    index: int,
    is_relative: bool,
    tints: list[str] | None,
    place: dict[str, Any],
) -> None:
    """One model's curve at its measured layers, with a diamond at its onset or at each of its steps."""
    if not panel.lines or not panel.n:
        figure.add_scatter(showlegend=False, **place)  # Without a trace, the axes aren't drawn.
        return
    [line] = panel.lines.values()
    depth = len(line.value)
    layers = np.flatnonzero(~np.isnan(line.value))
    x = layers / depth if is_relative else layers
    band = None if tints else (line.low[layers], line.high[layers])
    dash = "solid" if len(layers) == depth else "dot"
    notes = (
        [f"layer: {layer} of {depth}<br>{panel.caption}" for layer in layers]
        if is_relative
        else [panel.caption] * len(x)
    )
    look: dict[str, Any] = {
        "name": model,
        "index": index,
        "legend": False,
        "dash": dash,
        "count": panel.basis,
        "notes": notes,
    }
    axes = "relative depth" if is_relative else "layer", measure
    add_band_line(figure, x, line.value[layers], band, axes=axes, **look, **place)
    tint = tints[index] if tints else colour(index)
    figure.data[-1].update(line_color=tint)
    if panel.kinds:  # Models of different kinds share this axis, so each point shows its own layer's.
        symbols = ["circle" if layer in attending(panel.kinds) else "circle-open" for layer in layers]
        figure.data[-1].update(marker={"symbol": symbols, "size": 7})
    if marked := [fall.layer for fall in panel.falls if fall.layer is not None]:
        onset = {
            "x": x[np.isin(layers, marked)].tolist(),
            "y": line.value[marked].tolist(),
            "mode": "markers",
        }
        figure.add_scatter(**onset, marker=_diamond(tint), hoverinfo="skip", **_entry(model), **place)


def _diamond(tint: str) -> dict[str, Any]:
    return {"color": tint, "symbol": "diamond", "size": 11}


def _onset_mark(fall: Onset, at: int, scale: int, tint: str) -> dict[str, Any]:
    """A diamond with its interval, a dotted line along a gradual fall, or else a cross on the axis."""
    if fall.gradual is not None:
        ends = [layer / scale for layer in fall.gradual]
        return {"x": [at, at], "y": ends, "mode": "lines", "line": {"color": tint, "width": 4, "dash": "dot"}}
    if fall.layer is None:
        cross = {"color": "#999", "symbol": "x", "size": 9}
        return {"x": [at], "y": [0], "mode": "markers", "marker": cross, "cliponaxis": False}
    low, high = fall.interval or (fall.layer, fall.layer)
    bar = {
        "array": [(high - fall.layer) / scale],
        "arrayminus": [(fall.layer - low) / scale],
        "color": tint,
    }
    return {
        "x": [at],
        "y": [fall.layer / scale],
        "mode": "markers",
        "marker": _diamond(tint),
        "error_y": bar,
    }
