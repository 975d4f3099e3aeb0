"""Figures that compare steering methods. Each takes its `colours` from `method_colours`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from instrlens.evaluation.search import Search
from instrlens.evaluation.task_record import TaskRecord
from instrlens.results import INTERVAL, add_band_line, colour, named, plain, styled
from instrlens.scoring import MEASURES

_FIXED = {"instaboost": 0, "pasta": 1, "best latent": 2, "spotlight": 3, "instruction": 5, "none": 6}
_RATE = (-0.03, 1.03)
_SYMBOLS = ("circle", "square", "diamond", "triangle-up", "cross")
_RING = {"symbol": "circle-open", "size": 17, "line_width": 2}
COSTS = {
    "divergence": "divergence on neutral prompts<br>(nats a token)",
    "degenerate": "share of replies that loop or recite",
    "added_tokens": "tokens added to the instruction alone",
    "time": "time, against the instruction alone",
}


def method_colours(methods: Iterable[str]) -> dict[str, int]:
    """A palette index for each method. The paper's methods keep theirs from result to result."""
    names = list(dict.fromkeys(methods))
    taken = {_FIXED[name] for name in names if name in _FIXED}
    spare = (index for index in range(len(names) + len(_FIXED)) if index not in taken)
    return {name: _FIXED[name] if name in _FIXED else next(spare) for name in names}


def success_figure(frame: pd.DataFrame, colours: Mapping[str, int]) -> go.Figure:
    """Bars by task and `series`. Hatched bars did not reach the floors."""
    figure = go.Figure()
    tasks = list(frame["task"].unique())
    for series, rows in frame.groupby("series", sort=False):
        figure.add_bar(
            x=[tasks.index(task) for task in rows["task"]],
            y=rows["success"].tolist(),
            name=plain(str(series)),
            error_y=_error_bars(rows, width=3),
            marker={
                "color": colour(colours[str(series)]),
                "pattern_shape": ["" if ok else "/" for ok in rows["passed_floors"]],
            },
            hovertext=[
                f"{_hover(row)}<br>examples: {row.n}<br>setting: {plain(row.setting)}"
                for row in rows.itertuples()
            ],
            hoverinfo="text",
        )
    for task, majority in frame.groupby("task")["majority"].first().dropna().items():
        at = tasks.index(task)
        ends = {"x0": at - 0.45, "x1": at + 0.45, "y0": majority, "y1": majority}
        dotted = {"dash": "dot", "width": 1.5, "color": "black"}
        figure.add_shape(type="line", **named(figure, "majority answer", line=dotted), **ends)
    sizes = frame.groupby("task")["n"].first()
    ticks = [f"{plain(task)}<br>n = {sizes[task]}" for task in tasks]
    figure.update_xaxes(tickvals=list(range(len(tasks))), ticktext=ticks)
    figure.update_yaxes(title=_success_title(frame), range=(0, 1.03))
    note = "" if frame["passed_floors"].all() else " (hatched: below a floor)"
    return styled(figure, f"Success on test examples, with 95% intervals{note}", barmode="group")


def cost_figure(frame: pd.DataFrame, colours: Mapping[str, int], cost: str) -> go.Figure:
    """A point for each method, with a panel for each task."""
    tasks = list(frame["task"].unique())
    columns = min(len(tasks), 2)
    rows = -(-len(tasks) // 2)
    figure = make_subplots(rows, columns, subplot_titles=list(map(plain, tasks)), vertical_spacing=0.3 / rows)
    for _, point in frame.groupby(["task", "method"], sort=False):
        row = point.iloc[0]
        index = colours[row["method"]]
        down, across = divmod(tasks.index(row["task"]), columns)
        figure.add_scatter(
            x=[row[cost]],
            y=[row["success"]],
            error_y=_error_bars(point, width=0),
            mode="markers",
            marker={"color": colour(index), "size": 10, "symbol": _SYMBOLS[index % len(_SYMBOLS)]},
            hovertext=[f"{_hover(row)}<br>{cost.replace('_', ' ')}: {row[cost]:.3g}"],
            hoverinfo="text",
            name=plain(row["method"]),
            legendgroup=plain(row["method"]),
            showlegend=all(trace.name != plain(row["method"]) for trace in figure.data),
            row=down + 1,
            col=across + 1,
        )
    figure.update_xaxes(title=COSTS[cost], title_font_size=12).update_yaxes(range=_RATE)
    figure.update_yaxes(title=_success_title(frame), col=1)
    return styled(
        figure, "Success against cost, with 95% intervals", height=200 + 300 * rows, legend_tracegroupgap=0
    )


def _hover(row: Any) -> str:
    """One method's success on one task."""
    return (
        f"<b>{plain(row.method)}</b><br>task: {plain(row.task)}<br>success: {row.success:.2f}<br>"
        f"{INTERVAL}: {row.success_low:.2f} to {row.success_high:.2f}"
    )


def _success_title(frame: pd.DataFrame) -> str:
    return f"success ({plain(frame['success_measure'].iloc[0])})"


def _error_bars(rows: pd.DataFrame, width: int) -> dict[str, Any]:
    above = rows["success_high"] - rows["success"]
    below = rows["success"] - rows["success_low"]
    return {"array": above.tolist(), "arrayminus": below.tolist(), "thickness": 1, "width": width}


def strength_figure(
    task: TaskRecord, searches: Sequence[Search], colours: Mapping[str, int], seed: int
) -> go.Figure:
    """A row for each measure that has values, and a column for each kind of strength."""
    frames = [_by_strength(found, seed) for found in searches]
    whole = pd.concat([frame[["n", *MEASURES]] for frame in frames])
    axes = list(dict.fromkeys(found.strength_name for found in searches))
    shown = [measure for measure in MEASURES if whole[measure].notna().any()] or ["success"]
    figure = make_subplots(len(shown), len(axes), shared_xaxes=True, shared_yaxes=True, vertical_spacing=0.05)
    for row, measure in enumerate(shown, start=1):
        for found, frame in zip(searches, frames, strict=True):
            place: dict[str, Any] = {"row": row, "col": axes.index(found.strength_name) + 1}
            index = colours[found.method]
            _add_curve(
                figure, frame, "strength", measure, name=found.method, index=index, legend=row == 1, **place
            )
            chosen = frame[frame["chosen"]]
            points = {"x": chosen["strength"].tolist(), "y": chosen[measure].tolist(), "mode": "markers"}
            ring = _RING | {"color": colour(index)}
            group = {"legendgroup": plain(found.method), "showlegend": False, "hoverinfo": "skip"}
            figure.add_scatter(marker=ring, **points, **group, **place)
        figure.update_yaxes(
            title=plain(task.measures.get(measure, measure)), title_font_size=12, row=row, col=1
        )
        if measure in task.floors:
            dotted = {"dash": "dot", "width": 1, "color": "#555"}
            for column in range(1, len(axes) + 1):
                figure.add_hline(
                    task.floors[measure], **named(figure, "floor", line=dotted), row=row, col=column
                )
    figure.add_scatter(
        x=[None], y=[None], mode="markers", marker=_RING | {"color": "#555"}, name="chosen setting"
    )
    for column, axis in enumerate(axes, start=1):
        figure.update_xaxes(title=axis, row=len(shown), col=column)
    figure.update_yaxes(range=(-0.07, 1.07), row=1)
    sizes = " to ".join(map(str, sorted({whole["n"].min(), whole["n"].max()})))
    title = f"{task.label}, validation (n = {sizes})"
    return styled(figure, title, height=200 + 170 * len(shown))


def _by_strength(found: Search, seed: int) -> pd.DataFrame:
    """A search's trials. A latent method is shown at its chosen layer, or the one that its grid was at."""
    layers = [trial.layer for trial in found.trials]
    shown_layer = max([layers[found.chosen], *layers], key=layers.count)
    return pd.DataFrame(
        trial.row(seed)
        | {"strength": at if trial.strength is None else trial.strength}
        | {"chosen": at == found.chosen and found.passed}
        for at, trial in enumerate(found.trials)
        if trial.strength is None or at == found.chosen or trial.layer == shown_layer
    )


def context_figure(frame: pd.DataFrame, colours: Mapping[str, int]) -> go.Figure:
    """Success against `context_tokens`, with a panel for each `name`."""
    names = list(frame["name"].unique())
    figure = make_subplots(1, len(names), shared_yaxes=True, subplot_titles=[plain(name) for name in names])
    for column, name in enumerate(names, start=1):
        for method in frame["method"].unique():
            rows = frame[(frame["name"] == name) & (frame["method"] == method)]
            look = {"name": method, "index": colours[method], "legend": column == 1}
            _add_curve(figure, rows, "context_tokens", "success", row=1, col=column, **look)
    figure.update_xaxes(title="context tokens").update_yaxes(range=_RATE)
    figure.update_yaxes(title=_success_title(frame), col=1)
    return styled(figure, "Success against context length, with 95% intervals")


def _add_curve(figure: go.Figure, frame: pd.DataFrame, x: str, measure: str, **look: Any) -> None:
    """A measure and its interval against the column `x`."""
    rows = frame.sort_values(x)
    band = rows[f"{measure}_low"], rows[f"{measure}_high"]
    notes = [f"examples: {count}" for count in rows["n"]]
    add_band_line(
        figure, rows[x], rows[measure], band, axes=(x.replace("_", " "), measure), notes=notes, **look
    )
