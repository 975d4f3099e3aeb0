"""The widget as plain HTML, which is what a saved notebook shows."""

from collections.abc import Mapping, Sequence
from html import escape
from itertools import groupby
from typing import Any

from instrlens.prompts import INSTRUCTION, Encoded
from instrlens.results import as_text, colour, tinted

# The two colours of widget.js.
RAISED = "0,114,178"
LOWERED = "213,94,0"
MOST_ROWS = 40


def still_view(name: str, prompt: Encoded, parts: Mapping[str, Any]) -> str:
    """The prompt, both replies, any patch map and the code. A live widget hides the class `name`."""
    status = parts["status"]
    sections = [_prompt(prompt)]
    sections += [_paragraph(line) for line in (*status["warnings"], status["error"]) if line]
    sections.append(_replies(parts["replies"] or {}, status["method"]))
    if parts["patches"]:
        sections += [_paragraph(parts["patches"]["summary"]), _patch_table(parts["patches"])]
    sections.append(f"<details><summary>Code</summary><pre>{escape(status['code'])}</pre></details>")
    sections.append("<small>A still view of il.explore. Run the cell to use it.</small>")
    return f'<div class="{name}">{as_text("".join(sections))}</div>'


def _prompt(prompt: Encoded) -> str:
    """The text, with the span shaded."""
    span = prompt.spans[INSTRUCTION].indices if INSTRUCTION in prompt.spans else []
    marked = {at for token in span for at in range(*prompt.offsets[token])}
    parts = []
    for is_marked, run in groupby(range(len(prompt.text)), key=marked.__contains__):
        text = "".join(prompt.text[at] for at in run)
        parts.append(tinted(text, colour(3)) if is_marked else escape(text))
    return f'<pre style="white-space:pre-wrap;max-height:14em;overflow:auto">{"".join(parts)}</pre>'


def _paragraph(text: str) -> str:
    return f'<p style="white-space:pre-wrap">{escape(text)}</p>'


def _tint(value: float) -> str:
    return f"background-color:rgba({LOWERED if value < 0 else RAISED},{0.65 * min(abs(value), 1):.2f})"


def _replies(replies: Mapping[str, Any], method: str) -> str:
    top = max((mass for reply in replies.values() for mass in reply["mass"] or ()), default=0) or 1
    style = "text-align:left;vertical-align:top;white-space:pre-wrap;width:50%"
    heads = []
    cells = []
    for title, reply in zip(("Unsteered", method), replies.values(), strict=False):
        masses: Sequence[float] = reply["mass"] or [0] * len(reply["pieces"])
        text = "".join(
            f'<span style="{_tint(mass / top)}">{escape(piece)}</span>'
            for piece, mass in zip(reply["pieces"], masses, strict=True)
        )
        heads.append(f'<th style="{style}">{escape(title)}</th>')
        cells.append(f'<td style="{style}">{text}\n<small>{escape("; ".join(reply["notes"]))}</small></td>')
    return f'<table style="width:100%"><tr>{"".join(heads)}</tr><tr>{"".join(cells)}</tr></table>'


def _patch_table(patches: Mapping[str, Any]) -> str:
    """A long map keeps the tokens with the largest effects, and says so."""
    rows = list(range(len(patches["tokens"])))
    effect = patches["effect"]
    shown = sorted(sorted(rows, key=lambda row: -max(abs(value or 0) for value in effect[row]))[:MOST_ROWS])
    head = "".join(f'<th style="padding:0 2px">{layer}</th>' for layer in range(len(effect[0])))
    lines = [f"<tr><th>token, by layer</th>{head}</tr>"]
    for row in shown:
        label = f"{patches['tokens'][row]} ({patches['first'] + row})".replace("\n", "↵")
        cells = "".join(f'<td style="{_tint(value or 0)}"></td>' for value in effect[row])
        lines.append(
            f'<tr style="background:none"><th style="padding:0 .5em;white-space:pre">{escape(label)}</th>{cells}</tr>'
        )
    note = f"The {len(shown)} strongest tokens of {len(rows)}." if len(shown) < len(rows) else ""
    return f"<table>{''.join(lines)}</table>{note}"
