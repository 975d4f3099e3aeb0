"""Figures as PDF, SVG and PNG files."""

import os
import tempfile
import textwrap
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, get_args
from xml.etree import ElementTree

from plotly.graph_objects import Figure

from instrlens.errors import InputError, check_choice
from instrlens.results.files import check_writable, write_atomic
from instrlens.results.style import SOFT_BREAK, count_panels

ImageFormat = Literal["pdf", "svg", "png"]
WIDTHS = {"column": 312, "page": 648}  # 3.25 and 6.75 inches, at 96 pixels each.
# The size of 7.5 point text, its line, and a wide letter of it, in pixels.
FONT = 10
LINE = 13
LETTER = 5.8


def save_figure(
    figure: Figure,
    path: str | os.PathLike[str],
    *,
    size: Literal["column", "page"] = "column",
    title: bool = True,
) -> None:
    """Write a figure at its size in a paper, with 7.5 point text and its legend below. It needs the extra `figures`.

    Args:
        figure: Any of our figures. It is left as it was. TeX between dollar signs is not typeset.
        path: The file, whose name ends in .pdf, .svg or .png.
        size: "column" is 3.25 inches wide, and "page" 6.75. Figures with several panels across need the page.
        title: False leaves out the title, for a caption of your own.

    Raises:
        InputError: The path can't be written, the figure doesn't fit a column or can't be drawn, or kaleido or
            Chrome is missing.

    Examples:
        >>> il.save_figure(result.plot(), "onset.pdf", size="column")
    """
    if not isinstance(figure, Figure):
        raise InputError(f"save_figure takes a figure, such as result.plot(), not {type(figure).__name__}.")
    check_choice("size", size, WIDTHS)
    check_writable(path)
    if size == "column" and count_panels(figure)[0] > 1:
        raise InputError(f"{count_panels(figure)[0]} panels don't fit across a column. Pass size='page'.")
    file = Path(path)
    write_images({file: _for_paper(figure, WIDTHS[size], title)}, file.suffix[1:].lower(), scale=4)


def check_images(format: str) -> None:
    """Refuse a format that can't be written here. Call it before a long run."""
    check_choice("The figures' format", format, get_args(ImageFormat))
    if find_spec("kaleido") is None:
        raise InputError("Saving figures needs kaleido. Run: pip install 'kaleido>=1.3'")


def write_images(figures: Mapping[Path, Figure], format: str, *, scale: int = 2) -> None:
    """Draw all the figures in one browser, each at its own size. A PNG has `scale` times as many pixels across.

    If one of them can't be drawn, no file is written.
    """
    check_images(format)
    with tempfile.TemporaryDirectory() as scratch:
        drafts = {path: Path(scratch, f"{at}.{format}") for at, path in enumerate(figures)}
        errors = _draw({drafts[path]: figure for path, figure in figures.items()}, format, scale)
        if errors:
            names = ", ".join(path.name for path, draft in drafts.items() if not draft.exists())
            raise InputError(
                f"Plotly could not draw {names}: {errors[0]!r}. "
                "Look for a control character in the figure's text, or a damaged image in it."
            ) from errors[0]
        for path, draft in drafts.items():
            _check_drawn(path.name, draft.read_bytes(), format)
        for path, draft in drafts.items():
            write_atomic(path, draft.read_bytes())


def _draw(figures: Mapping[Path, Figure], format: str, scale: int) -> tuple[Exception, ...]:
    """Write each figure that can be drawn, and return the errors of the others."""
    # Plotly's own write_images drops those errors, and can't stop kaleido from fetching MathJax.
    import kaleido
    from kaleido.errors import BrowserClosedError, BrowserFailedError, ChromeNotFoundError

    jobs = []
    for file, figure in figures.items():
        options = {
            "format": format,
            "width": figure.layout.width or max(900, 330 * count_panels(figure)[0]),
            "height": figure.layout.height or 500,
            "scale": scale if format == "png" else 1,
        }
        jobs.append({"fig": figure, "path": file, "opts": options})
    try:
        return kaleido.write_fig_from_object_sync(jobs, kopts={"mathjax": False})
    except ChromeNotFoundError as error:
        raise InputError(
            "Saving figures needs Chrome or Chromium, and none was found. "
            "Run plotly_get_chrome, or set BROWSER_PATH to the program."
        ) from error
    except (BrowserClosedError, BrowserFailedError) as error:
        raise InputError(
            f"The browser that draws figures stopped: {error!r}. Set BROWSER_PATH to a Chrome that runs here."
        ) from error


def _check_drawn(name: str, data: bytes, format: str) -> None:
    """Refuse the two kinds of broken file that kaleido writes without an error."""
    if format == "png" and not data.startswith(b"\x89PNG"):
        raise InputError(f"{name} has more pixels than the browser can draw. Save it as PDF or SVG.")
    if format == "svg":
        try:
            ElementTree.fromstring(data)
        except ElementTree.ParseError as error:
            raise InputError(
                f"Plotly could not draw {name}: {error!r}. Look for a control character in the figure's text."
            ) from error


def _for_paper(original: Figure, width: int, has_title: bool) -> Figure:
    """A copy with small text, a wrapped title and no spare margin."""
    figure = Figure(original)
    (across, down) = count_panels(original)
    titles = (figure.layout.title.text, figure.layout.title.subtitle.text) if has_title else ()
    lines = [line for text in titles for line in _wrapped((text or "").replace(SOFT_BREAK, " "), width)]
    figure.layout.title = None
    headings = [note for note in figure.layout.annotations if note.yref == "paper" and note.text]
    for note in headings:  # Those of panels.
        note.text = "<br>".join(_wrapped(note.text, width / across))
    heading_lines = max((note.text.count("<br>") + 1 for note in headings), default=0)
    top = 10 + LINE * (len(lines) + heading_lines)
    ticks = max((len(axis.tickvals or ()) for axis in figure.select_yaxes()), default=0)
    panel_height = max(130 if down > 1 else 150, (FONT + 1) * ticks)
    height = top + down * (panel_height + 40) + (down - 1) * LINE * (heading_lines + 1)
    legend_lines = _legend_lines(figure, width)
    # Plotly anchors several lines by the first one's baseline.
    place = {"x": 0.5, "y": 1, "yanchor": "top", "pad_t": LINE if len(lines) > 1 else 5}
    figure.update_layout(
        width=width,
        height=height + 20 * legend_lines,
        font={"size": FONT, "family": "Arial, Helvetica, sans-serif", "color": "black"},
        margin={"l": 4, "r": 8, "t": top, "b": 38 + 20 * legend_lines},
        title={"text": "<br>".join(lines), "font_size": FONT, **place},
        legend={"orientation": "h", "title": None, "xref": "container", "x": 0.5, "xanchor": "center"}
        | {"yref": "container", "y": 0, "yanchor": "bottom", "tracegroupgap": 0},
    )
    axes = {"automargin": True, "title_font_size": FONT, "title_standoff": 4, "tickfont_size": FONT}
    bar = {"thickness": 8, "xpad": 2, "title": {"side": "right", "font_size": FONT}}
    figure.update_xaxes(axes).update_yaxes(axes).update_annotations(font_size=FONT)
    figure.update_traces(colorbar=bar, selector="heatmap").update_coloraxes(colorbar=bar)
    for trace in figure.select_traces({"mode": "lines+markers"}):
        trace.update(marker_size=(trace.marker.size or 6) / 2, line_width=(trace.line.width or 2) * 0.6)
    return figure


def _wrapped(text: str, width: float) -> list[str]:
    """Lines are broken only at spaces, so that no tag or entity is cut."""
    wrapper = textwrap.TextWrapper(int(width / LETTER), break_long_words=False, break_on_hyphens=False)
    return [line for part in text.split("<br>") for line in wrapper.wrap(part)]


def _legend_lines(figure: Figure, width: int) -> int:
    """Plotly lays a long legend out in columns as wide as its widest entry."""
    names = [trace.name for trace in figure.data if trace.name and trace.showlegend is not False]
    names += [shape.name for shape in figure.layout.shapes if shape.showlegend]
    if not names or figure.layout.showlegend is False:
        return 0
    in_a_line = max(int(width // (45 + LETTER * max(map(len, names)))), 1)
    return -(-len(names) // in_a_line)
