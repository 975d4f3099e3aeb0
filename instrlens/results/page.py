"""What the saved pages share. A page opens offline, and nothing leaves it."""

from html import escape

from plotly.graph_objects import Figure
from plotly.offline import get_plotlyjs

from instrlens.results.style import count_panels

PANEL_WIDTH = 300  # The least pixels for each panel. A figure that is wider than the window scrolls.
_POLICY = "default-src 'none'; script-src 'unsafe-inline' 'unsafe-eval'; style-src 'unsafe-inline'; img-src data: blob:"
_STYLE = """
:root { color-scheme: light dark; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 76em; margin: 2em auto; padding: 0 1em; }
h1 { font-size: 1.4em; }
h1, summary, li, pre, p { overflow-wrap: anywhere; }
h2 { margin-top: 2em; border-bottom: 1px solid #8885; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; margin: 1em 0; }
th, td { padding: .25em .9em; text-align: left; vertical-align: top; border-bottom: 1px solid #8883; }
th, pre { background: #8881; }
pre { padding: .7em 1em; font-size: 13px; white-space: pre-wrap; }
summary { cursor: pointer; }
.wide { overflow-x: auto; }
/* A figure is drawn for paper. On a dark page its lightness is turned over, and its hues stay. */
@media screen and (prefers-color-scheme: dark) { .plotly-graph-div { filter: invert(93%) hue-rotate(180deg); } }
"""


def page_head(title: str, *, has_figures: bool = True) -> str:
    """All of a page that comes before its body's contents. The heading is `title`, as text."""
    plotly = f"<script>{get_plotlyjs()}</script>" if has_figures else ""
    return (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n<meta name="generator" content="instrlens">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
        f"<title>{escape(title)}</title>\n<style>{_STYLE}</style>\n{plotly}\n<body>\n<h1>{escape(title)}</h1>\n"
    )


def figure_html(figure: Figure, name: str) -> str:
    """A figure for a page, without Plotly's button that uploads its data."""
    config = {"displaylogo": False, "showSendToCloud": False}
    drawn = figure.to_html(
        div_id=name, full_html=False, include_plotlyjs=False, config=config, default_height="480px"
    )
    return f'<div class="wide"><div style="min-width:{PANEL_WIDTH * count_panels(figure)[0]}px">{drawn}</div></div>'
