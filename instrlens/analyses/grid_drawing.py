"""Draw the onsets of several models and datasets together, in each of four ways."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from plotly.colors import sample_colorscale
from plotly.graph_objects import Figure
from plotly.subplots import make_subplots

from instrlens.analyses.curves import OnsetCurve
from instrlens.analyses.fairness import describe_fairness
from instrlens.analyses.figures import RATE_RANGE, Line, Panel, add_falls, add_lines, heatmap_figure
from instrlens.results import attending, colour, hover_text, mark_kinds, plain, styled
from instrlens.stats import Estimate, Onset


class OnsetGrid(NamedTuple):
    """Panels by dataset and model, what they `measure`, and the `results` behind them, by dataset and then model."""

    panels: Mapping[tuple[str, str], Panel]
    measure: str
    results: Mapping[str, Mapping[str, OnsetCurve]]

    @property
    def subject(self) -> str:
        """What the curves show, and of which span."""
        spans = " or ".join(dict.fromkeys(span for panel in self.panels.values() for span in panel.curves))
        return f"{self.measure.capitalize()} {'of' if self._range else 'without'} {spans}"

    @property
    def _range(self) -> tuple[float, float] | None:
        return RATE_RANGE if all(panel.is_rate for panel in self.panels.values()) else None

    @property
    def _datasets(self) -> list[str]:
        return list(dict.fromkeys(dataset for dataset, _ in self.panels))

    @property
    def _models(self) -> list[str]:
        return list(dict.fromkeys(model for _, model in self.panels))

    @property
    def _notes(self) -> str:
        """Which pairs each dataset's models rest on, and what else differs."""
        notes = {dataset: describe_fairness(models, brief=True) for dataset, models in self.results.items()}
        return "\n".join(f"{dataset}: {' '.join(lines)}" for dataset, lines in notes.items() if lines)

    def side_by_side(self, title: str) -> Figure:
        """A row for each dataset and a column for each model."""
        rows = self._datasets
        columns = self._models
        captions = [
            f"<b>{plain(row)}</b>, {plain(column)}<br>{panel.caption}, n = {panel.n}" if panel else " "
            for row in rows
            for column in columns
            for panel in [self.panels.get((row, column))]
        ]
        figure = make_subplots(
            len(rows), len(columns), subplot_titles=captions, vertical_spacing=0.36 / len(rows)
        )
        figure.update_annotations(font_size=12).update_yaxes(range=self._range)
        figure.update_yaxes(title=self.measure, col=1).update_xaxes(title="layer", row=len(rows))
        keyed = max(self.panels.values(), key=lambda panel: len(panel.curves) if panel.n else 0)
        for (row, column), panel in self.panels.items():
            place: dict[str, Any] = {"row": rows.index(row) + 1, "col": columns.index(column) + 1}
            add_lines(figure, panel.lines, axes=("layer", self.measure), legend=panel is keyed, **place)
            add_falls(figure, panel.falls, **place)
            if not panel.curves:
                figure.add_scatter(showlegend=False, **place)  # Without a trace, the axes aren't drawn.
                figure.update_xaxes(showticklabels=False, showgrid=False, zeroline=False, **place)
            mark_kinds(figure, panel.kinds, **place)
        return styled(figure, title, self._notes, height=170 + 230 * len(rows))

    def heatmap(self) -> Figure:
        """A row of colour for each panel that has a curve."""
        drawn = {key: panel for key, panel in self.panels.items() if panel.curves}
        return heatmap_figure(drawn, self.subject, self.measure, self._notes)

    def overlay(self) -> Figure:
        """Each dataset's curves over each other, against relative depth."""
        return self._curves(f"{self.subject} by relative depth", columns=1, is_relative=True, tints=None)

    def checkpoints(self) -> Figure:
        """Each dataset's curves from dark to light, and its onsets in the models' order."""
        models = self._models
        depths = {len(panel.first.value) for panel in self.panels.values() if panel.curves}
        is_relative = len(depths) > 1
        tints = sample_colorscale("Viridis", np.linspace(0, 0.9, len(models)).tolist())
        title = f"{self.subject}, and the onset, along the checkpoints"
        figure = self._curves(title, columns=2, is_relative=is_relative, tints=tints)
        for (dataset, model), panel in self.panels.items():
            at = models.index(model)
            scale = len(panel.first.value) if is_relative and panel.curves else 1
            look = _entry(model) | {"hovertemplate": hover_text(model, panel.caption, panel.basis)}
            for fall in panel.falls:
                mark = _onset_mark(fall, at, scale, tints[at])
                figure.add_scatter(**mark, **look, row=self._datasets.index(dataset) + 1, col=2)
        ticks = {"tickvals": list(range(len(models))), "ticktext": list(map(plain, models))}
        figure.update_xaxes(
            **ticks, range=(-0.5, len(models) - 0.5), zeroline=False, showticklabels=False, col=2
        )
        figure.update_xaxes(showticklabels=True, row=len(self._datasets), col=2)
        unit, top = ("relative depth", 1) if is_relative else ("layer", max(depths, default=1))
        return figure.update_yaxes(title=f"onset ({unit})", range=(0, top), col=2)

    def _curves(self, title: str, *, columns: int, is_relative: bool, tints: list[str] | None) -> Figure:
        """A row for each dataset, with its curves in the first column. Curves with `tints` have no bands."""
        datasets = self._datasets
        headings = [f"<b>{plain(dataset)}</b>" for dataset in datasets for _ in range(columns)]
        spacing = {"horizontal_spacing": 0.14, "vertical_spacing": 0.35 / len(datasets)}
        figure = make_subplots(len(datasets), columns, subplot_titles=headings, **spacing)
        for dataset, model in self.panels:
            self._add_curve(figure, dataset, model, is_relative, tints)
        for at, model in enumerate(self._models):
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
        figure.update_yaxes(title=self.measure, range=self._range, col=1)
        height = 180 + max(300 * len(datasets), 20 * len(self._models))
        return styled(figure, title, self._notes, height=height, showlegend=True)

    def _add_curve(
        self, figure: Figure, dataset: str, model: str, is_relative: bool, tints: list[str] | None
    ) -> None:
        """One model's curve at its measured layers, with a diamond at its onset or at each of its steps."""
        panel = self.panels[dataset, model]
        index = self._models.index(model)
        place: dict[str, Any] = {"row": self._datasets.index(dataset) + 1, "col": 1}
        if not panel.curves or not panel.n:
            figure.add_scatter(showlegend=False, **place)  # Without a trace, the axes aren't drawn.
            return
        [(_, curve, look, layers)] = panel.lines
        depth = len(panel.first.value)
        scale = depth if is_relative else 1
        notes = [
            f"layer: {at} of {depth}<br>{panel.caption}" if is_relative else panel.caption for at in layers
        ]
        line = Line(model, Estimate.exact(curve.value) if tints else curve, look, layers / scale)
        axes = "relative depth" if is_relative else "layer", self.measure
        add_lines(figure, [line], axes=axes, index=index, legend=False, notes=notes, **place)
        tint = tints[index] if tints else colour(index)
        figure.data[-1].update(line_color=tint)
        if panel.kinds:  # Models of different kinds share this axis, so each point shows its own layer's.
            symbols = ["circle" if layer in attending(panel.kinds) else "circle-open" for layer in layers]
            figure.data[-1].update(marker={"symbol": symbols, "size": 7})
        if marked := [fall.layer for fall in panel.falls if fall.layer is not None]:
            points = {"x": [layer / scale for layer in marked], "y": panel.first.value[marked].tolist()}
            figure.add_scatter(
                **points, mode="markers", marker=_diamond(tint), hoverinfo="skip", **_entry(model), **place
            )


def _entry(model: str) -> dict[str, Any]:
    """What ties a trace to its model's entry in the legend."""
    return {"name": plain(model), "legendgroup": plain(model), "showlegend": False}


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
    below, above = (abs(end - fall.layer) / scale for end in fall.interval or (fall.layer, fall.layer))
    bar = {"array": [above], "arrayminus": [below], "color": tint}
    return {"x": [at], "y": [fall.layer / scale], "mode": "markers", "marker": _diamond(tint), "error_y": bar}
