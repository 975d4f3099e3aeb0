"""The look and the parts that every figure shares."""

import html
import re
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go
from jaxtyping import Float
from numpy.typing import ArrayLike
from plotly.colors import hex_to_rgb

from instrlens.results.display import shortened

# Six colours of Okabe and Ito's palette and a grey. The rest were chosen to stay apart from these and from each
# other in simulated colour blindness, so that every method of a comparison has its own.
COLOURS = (
    *("#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#D55E00", "#555555", "#AACC77"),
    *("#662200", "#4433AA", "#9988FF", "#AA5533", "#552266", "#DDBBBB", "#774433", "#885588", "#BB9944"),
)
MARK = "#D55E00"
# Curves that coincide can all be seen: the first is the widest, and the others' markers are hollow and differ.
_SYMBOLS = (
    "square-open",
    "diamond-open",
    "triangle-up-open",
    "circle-open",
    "triangle-down-open",
    "star-open",
)
# Plotly wraps no title. Lines of so many letters fit a window of 400 pixels.
TITLE_LETTERS = 44
SUBTITLE_LETTERS = 56
USUAL_MARGIN = 80
_WITH_INTERVAL = re.compile(r"onset \d+ \[\d+, \d+\]")
SOFT_BREAK = " <br>"
LEGEND_BELOW = {
    "orientation": "h",
    "x": 0,
    "yref": "container",
    "y": 0,
    "yanchor": "bottom",
    "traceorder": "normal",
}
INTERVAL = "95% interval"


def colour(index: int) -> str:
    """The palette's colour for the `index`-th series."""
    return COLOURS[index % len(COLOURS)]


def plain(text: str) -> str:
    """Make `text` show as typed: Plotly reads HTML tags, TeX between dollar signs, and `%{x}` in a hover."""
    escaped = html.escape(text, quote=False).replace("$", "&#36;").replace("%{", "&#37;{").replace("\n", "↵")
    # No SVG or PDF can hold a control character, so its code stands for it.
    return re.sub(r"[\x00-\x08\x0b-\x1f]", lambda match: f"\\x{ord(match[0]):02x}", escaped)


def wrapped(text: str) -> str:
    """A user's text for a hover or a legend: as typed, in short lines, and with a long one's middle left out."""
    return "<br>".join(map(plain, textwrap.wrap(shortened(text).replace("\n", "↵"), 60))) or "(nothing)"


def styled(figure: go.Figure, title: str, subtitle: str = "", **layout: Any) -> go.Figure:
    """Give `figure` the common look. `title` and `subtitle` are shown as typed."""
    common = {"template": "plotly_white", "colorway": COLOURS, "legend": LEGEND_BELOW, "height": 480}
    figure.update_layout(common, margin={"l": 60, "r": 20}, modebar_remove=["sendChartToCloud"])
    return add_title(figure.update_layout(**layout), title, subtitle)


def add_title(figure: go.Figure, title: str | None, subtitle: str = "") -> go.Figure:
    """Put a title and a subtitle over a styled figure, in short lines, and make room. None keeps the title."""
    heading = figure.layout.title.text if title is None else _in_lines(title, TITLE_LETTERS)
    letters = SUBTITLE_LETTERS * min(count_panels(figure)[0], 2)
    below = "<br>".join(_in_lines(part, letters) for part in subtitle.split("\n")) if subtitle else None
    headings = [note.text for note in figure.layout.annotations if note.yref == "paper"]  # Those of panels.
    room = 32 + 20 * _count_lines(heading) + 16 * max(map(_count_lines, headings), default=0)
    room += 12 + 16 * _count_lines(below) if below else 0
    # A figure's height is given as for Plotly's own margin.
    taken = figure.layout.margin.t or USUAL_MARGIN
    # Plotly anchors one line by its top, and several by the first one's baseline.
    place = {"x": 0, "y": 1, "yanchor": "top", "pad": {"l": 10, "t": 34 if "<br>" in heading else 22}}
    return figure.update_layout(
        title={"text": heading, "font_size": 15, "subtitle": {"text": below, "font_size": 12}, **place},
        height=figure.layout.height + room - taken,
        margin_t=room,
    )


def _in_lines(text: str, letters: int) -> str:
    """An onset stays on one line with its interval. While the text is wrapped, a NUL stands for their spaces."""
    glued = _WITH_INTERVAL.sub(lambda found: found[0].replace(" ", "\0"), text.replace("\n", "↵"))
    lines = textwrap.wrap(glued, letters, break_on_hyphens=False)
    return SOFT_BREAK.join(plain(line.replace("\0", " ")) for line in lines)


def _count_lines(text: str | None) -> int:
    return text.count("<br>") + 1 if text else 0


def count_panels(figure: go.Figure) -> tuple[int, int]:
    """How many panels lie across, and how many down."""
    across = {axis.domain for axis in figure.select_xaxes()}
    down = {axis.domain for axis in figure.select_yaxes() if not axis.overlaying}
    return max(len(across), 1), max(len(down), 1)


def named(figure: go.Figure, name: str, **look: Any) -> dict[str, Any]:
    """The settings of a shape that is to be added. The first of each name stands in the legend for them all."""
    figure.update_layout(showlegend=True)
    is_first = all(shape.name != name for shape in figure.layout.shapes)
    return {"name": name, "showlegend": is_first, "opacity": 1, **look}


def hover_text(name: str, *lines: str) -> str:
    """A hover of named values, under the `name` of their series."""
    return "<br>".join([f"<b>{plain(name)}</b>", *filter(None, lines)]) + "<extra></extra>"


def add_band_line(
    figure: go.Figure,
    x: ArrayLike,
    y: ArrayLike,
    band: tuple[ArrayLike, ArrayLike] | None,
    *,
    name: str,
    index: int,
    axes: tuple[str, str],
    count: str = "",
    band_name: str = INTERVAL,
    legend: bool = True,
    dash: str = "solid",
    notes: Sequence[str] | None = None,
    **place: Any,
) -> None:
    """Add a line with its interval as a band. `place` goes to `add_trace`.

    A hover names the values by `axes`. It ends with `count`, such as "12 pairs", and with the point's HTML in `notes`.
    """
    xs = np.asarray(x).tolist()
    label = plain(name)
    edges = None
    if band is not None and np.isfinite(np.asarray(band, dtype=float)).any():
        edges = np.asarray(band, dtype=float).T
        _add_band(figure, xs, edges, f"band: {band_name}", label, colour(index), place)
    hover = hover_text(
        name,
        f"{plain(axes[0])}: %{{x:.4~g}}",
        f"{plain(axes[1])}: %{{y:.3~g}}",
        "" if edges is None else f"{band_name}: %{{customdata[0]:.3~g}} to %{{customdata[1]:.3~g}}",
        count,
        "" if notes is None else "%{hovertext}",
    )
    marker = {"symbol": _SYMBOLS[(index - 1) % len(_SYMBOLS)], "size": 9} if index else {"size": 7}
    line = go.Scatter(
        x=xs,
        y=np.asarray(y, dtype=float).tolist(),
        mode="lines+markers",
        line={"color": colour(index), "dash": dash, "width": 1.5 if index else 4},
        marker=marker,
        customdata=None if edges is None else edges.tolist(),
        hovertext=None if notes is None else list(notes),
        hovertemplate=hover,
        showlegend=legend,
        name=label,
        legendgroup=label,
    )
    figure.add_trace(line, **place)


def _add_band(
    figure: go.Figure,
    xs: list[Any],
    edges: Float[np.ndarray, "point 2"],
    name: str,
    group: str,
    tint: str,
    place: dict[str, Any],
) -> None:
    """Fill between the edges, wherever they are known. The first band of a figure stands in its legend."""
    for run in np.ma.clump_unmasked(np.ma.masked_invalid(edges.sum(axis=1))):
        low, high = edges[run].T.tolist()
        outline = go.Scatter(
            x=xs[run] + xs[run][::-1],
            y=high + low[::-1],
            mode="lines",
            line_width=0,
            fill="toself",
            fillcolor="rgba({},{},{},0.15)".format(*hex_to_rgb(tint)),
            name=name,
            legendgroup=group,
            legendrank=2000,  # After the lines.
            showlegend=all(trace.name != name for trace in figure.data),
            hoverinfo="skip",
        )
        figure.add_trace(outline, **place)


def short_name(model: str) -> str:
    """A hub id or folder without its owner or parents."""
    return model.rstrip("/").rpartition("/")[2]
