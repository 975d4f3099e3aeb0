"""Figures that compare steering methods.

Each takes a table with `task`, `method` and a measure's interval, and the result's `method_colours`.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from instrlens.results import add_band_line, colour, plain, styled

_FIXED = {"instaboost": 0, "pasta": 1, "best latent": 2, "spotlight": 3, "instruction": 5, "none": 6}
_RATE = (-0.03, 1.03)
_SYMBOLS = ("circle", "square", "diamond", "triangle-up", "cross")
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


def success_figure(frame: pd.DataFrame, colours: Mapping[str, int], title: str) -> go.Figure:
    """Bars by task and `series`. Hatched bars did not reach the floors."""
    figure = go.Figure()
    tasks = list(dict.fromkeys(frame["task"]))
    for series in frame["series"].unique():
        rows = frame[frame["series"] == series]
        reach = {
            "array": rows["success_high"] - rows["success"],
            "arrayminus": rows["success"] - rows["success_low"],
        }
        figure.add_bar(
            x=[tasks.index(task) for task in rows["task"]],
            y=rows["success"].tolist(),
            name=plain(series),
            error_y={side: values.tolist() for side, values in reach.items()} | {"thickness": 1, "width": 3},
            marker={
                "color": colour(colours[series]),
                "pattern_shape": ["" if ok else "/" for ok in rows["passed_floors"]],
            },
            hovertext=[plain(f"{row.method} {row.setting}") for row in rows.itertuples()],
        )
    for task, majority in frame.groupby("task")["majority"].first().dropna().items():
        at = tasks.index(task)
        line = {"dash": "dot", "width": 1.5, "color": "black"}
        first = not figure.layout.shapes
        figure.add_shape(
            type="line",
            x0=at - 0.45,
            x1=at + 0.45,
            y0=majority,
            y1=majority,
            line=line,
            opacity=1,
            name="majority answer",
            showlegend=first,
        )
    sizes = frame.groupby("task")["n"].first()
    xaxis = {
        "tickvals": list(range(len(tasks))),
        "ticktext": [f"{plain(task)}<br>n = {sizes[task]}" for task in tasks],
    }
    note = "" if frame["passed_floors"].all() else " (hatched: below a floor)"
    return styled(
        figure, title + note, barmode="group", xaxis=xaxis, yaxis={"title": "success", "range": (0, 1.03)}
    )


def cost_figure(frame: pd.DataFrame, colours: Mapping[str, int], cost: str) -> go.Figure:
    """A point for each method, with a panel for each task."""
    tasks = list(dict.fromkeys(frame["task"]))
    columns = min(len(tasks), 2)
    rows = -(-len(tasks) // 2)
    figure = make_subplots(rows, columns, subplot_titles=list(map(plain, tasks)), vertical_spacing=0.3 / rows)
    shown = frame["method"].duplicated()
    for (_, row), is_shown in zip(frame.iterrows(), shown, strict=True):
        index = colours[row["method"]]
        (down, across) = divmod(tasks.index(row["task"]), columns)
        reach = {
            "array": [row["success_high"] - row["success"]],
            "arrayminus": [row["success"] - row["success_low"]],
        }
        figure.add_scatter(
            x=[row[cost]],
            y=[row["success"]],
            error_y=reach | {"thickness": 1, "width": 0},
            mode="markers",
            marker={"color": colour(index), "size": 10, "symbol": _SYMBOLS[index % len(_SYMBOLS)]},
            name=plain(row["method"]),
            legendgroup=plain(row["method"]),
            showlegend=not is_shown,
            row=down + 1,
            col=across + 1,
        )
    figure.update_xaxes(title=COSTS[cost], title_font_size=12).update_yaxes(range=_RATE)
    figure.update_yaxes(title="success", col=1)
    return styled(
        figure, "Success against cost, with 95% intervals", height=200 + 300 * rows, legend_tracegroupgap=0
    )


def strength_figure(
    frame: pd.DataFrame,
    colours: Mapping[str, int],
    measures: Mapping[str, str],
    floors: Mapping[str, float],
    title: str,
) -> go.Figure:
    """A row for each measure that has values, and a column for each `axis` of strength."""
    axes = list(dict.fromkeys(frame["axis"]))
    shown = [measure for measure in measures if frame[measure].notna().any()] or ["success"]
    figure = make_subplots(len(shown), len(axes), shared_xaxes=True, shared_yaxes=True, vertical_spacing=0.05)
    for row, measure in enumerate(shown, start=1):
        for method, unordered in frame.groupby("method", sort=False):
            rows = unordered.sort_values("strength")
            place: dict[str, Any] = {"row": row, "col": axes.index(rows["axis"].iloc[0]) + 1}
            band = (rows[f"{measure}_low"], rows[f"{measure}_high"])
            index = colours[str(method)]
            add_band_line(
                figure,
                rows["strength"],
                rows[measure],
                band,
                name=str(method),
                index=index,
                legend=row == 1,
                **place,
            )
            chosen = rows[rows["chosen"]]
            ring = {"symbol": "circle-open", "size": 13, "color": colour(index), "line_width": 2}
            group = {"legendgroup": plain(str(method)), "showlegend": False, "hoverinfo": "skip"}
            figure.add_scatter(
                x=chosen["strength"].tolist(),
                y=chosen[measure].tolist(),
                mode="markers",
                marker=ring,
                **group,
                **place,
            )
        figure.update_yaxes(title=plain(measures[measure]), title_font_size=12, row=row, col=1)
        if measure in floors:
            figure.add_hline(
                floors[measure],
                line={"dash": "dot", "width": 1, "color": "#555"},
                opacity=1,
                row=row,
                col="all",
            )
    for column, axis in enumerate(axes, start=1):
        figure.update_xaxes(title=axis, row=len(shown), col=column)
    figure.update_yaxes(range=(-0.07, 1.07), row=1)
    return styled(
        figure, f"{title}; rings mark the chosen settings, dots the floors", height=200 + 170 * len(shown)
    )


def context_figure(frame: pd.DataFrame, colours: Mapping[str, int], title: str) -> go.Figure:
    """Success against `context_tokens`, with a panel for each `name`."""
    names = list(dict.fromkeys(frame["name"]))
    figure = make_subplots(1, len(names), shared_yaxes=True, subplot_titles=[plain(name) for name in names])
    for column, name in enumerate(names, start=1):
        for method in frame["method"].unique():
            rows = frame[(frame["name"] == name) & (frame["method"] == method)].sort_values("context_tokens")
            band = (rows["success_low"], rows["success_high"])
            place: dict[str, Any] = {"row": 1, "col": column}
            add_band_line(
                figure,
                rows["context_tokens"],
                rows["success"],
                band,
                name=method,
                index=colours[method],
                legend=column == 1,
                **place,
            )
    figure.update_xaxes(title="context tokens").update_yaxes(range=_RATE).update_yaxes(title="success", col=1)
    return styled(figure, title)
