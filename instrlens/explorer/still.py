"""The widget as plain HTML, which is what a saved notebook shows."""

import json
from collections.abc import Mapping, Sequence
from html import escape
from itertools import groupby
from typing import Any

from instrlens.explorer.scene import Choices, Scene
from instrlens.prompts import Encoded, instruction_places
from instrlens.results import as_text, colour, folded, preformatted, text_table, tinted

# The two colours of widget.js.
RAISED = "0,114,178"
LOWERED = "213,94,0"
MOST_ROWS = 40
UNFINISHED = (
    "This view was saved before its work had ended, so it is incomplete. To wait for that, call view.wait()."
)


def still_view(name: str, scene: Scene, choices: Choices, parts: Mapping[str, Any]) -> str:
    """All that the live widget shows. That hides the class `name`."""
    status = parts["status"]
    sections = [_prompt(choices.prompt(scene))]
    if not status.get("is_done"):
        sections.insert(0, _heading(UNFINISHED))
    sections += [_paragraph(line) for line in (*status["warnings"], status["error"]) if line]
    sections.append(_replies(parts["replies"] or {}, status["method"]))
    if parts["layers"]:
        sections.append(_by_layer(parts["layers"], choices.layer))
    if parts["heads"]:
        sections.append(_heads(parts["heads"], choices))
    if parts["patches"]:
        sections.append(_patches(parts["patches"], choices.cell))
    if parts["top"]:
        sections.append(_top(parts["top"]))
    sections.append(folded("Code", preformatted(escape(status["code"]))))
    sections.append("<small>A still view of il.explore. Run the cell to use it.</small>")
    # With no kernel, JupyterLab shows an error in the live widget's place, which is the output before this.
    style = f".jp-OutputArea-child:has(+ * .{name}):not(:has(.instrlens-explorer)) {{ display: none; }}"
    return f'<div class="{name}"><style>{style}</style>{as_text("".join(sections))}</div>'


def _prompt(prompt: Encoded) -> str:
    """The text, with the span shaded."""
    span = instruction_places(prompt)
    marked = {at for token in span for at in range(*prompt.offsets[token])}
    parts = []
    for is_marked, run in groupby(range(len(prompt.text)), key=marked.__contains__):
        text = "".join(prompt.text[at] for at in run)
        parts.append(tinted(text, colour(3)) if is_marked else escape(text))
    return preformatted("".join(parts), "max-height:14em;overflow:auto")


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
        notes = [f"mean attention on the span {sum(masses) / len(masses):.3f}"] if reply["mass"] else []
        heads.append(f'<th style="{style}">{escape(title)}</th>')
        cells.append(
            f'<td style="{style}">{text}\n<small>{escape("; ".join(notes + reply["notes"]))}</small></td>'
        )
    return f'<table style="width:100%"><tr>{"".join(heads)}</tr><tr>{"".join(cells)}</tr></table>'


def _by_layer(layers: Mapping[str, Any], chosen: int) -> str:
    """The patched replies. Layers in a row that give the same one share a line."""
    rows = [("With the rule", *layers["base"].values()), (layers["source_title"], *layers["source"].values())]
    for reply, run in groupby(range(len(layers["patched"])), key=layers["patched"].__getitem__):
        first, *rest = run
        place = f"Layers {first} to {rest[-1]}" if rest else f"Layer {first}"
        rows.append((tinted(place, colour(3)) if chosen in (first, *rest) else place, *reply.values()))
    source = folded(f"The prompt {layers['source_title'].lower()}", _paragraph(layers["source_prompt"]))
    table = text_table(("", "reply", "verdict"), rows)
    opening = _heading(layers["title"]) + _paragraph(layers["finding"])
    return opening + table + _paragraph(layers["check"]) + source


def _heading(text: str) -> str:
    return f"<p><b>{escape(text)}</b></p>"


def _heads(mass: Sequence[Sequence[float]], choices: Choices) -> str:
    top = max(map(max, mass)) or 1
    rows = {f"head {head}": [value / top for value in values] for head, values in enumerate(mass)}
    picked = [] if choices.file or choices.uses_given else [(head, layer) for layer, head in choices.heads]
    note = f"The strongest is {top:.3f}." + (" The boosted heads have a frame." if picked else "")
    return _heading("Heads: unsteered attention on the span") + _map(rows, picked) + _paragraph(note)


def _patches(patches: Mapping[str, Any], cell: Sequence[int] | None) -> str:
    """A long map keeps the tokens with the largest effects, and says so."""
    effect = patches["effect"]
    clicked = None if cell is None else cell[1] - patches["first"]
    strongest = sorted(
        range(len(effect)), key=lambda row: (row != clicked, -max(abs(one or 0) for one in effect[row]))
    )
    shown = sorted(strongest[:MOST_ROWS])
    rows = {patches["labels"][row]: effect[row] for row in shown}
    picked = [] if cell is None or clicked is None else [(shown.index(clicked), cell[0])]
    prompts = text_table(list(patches["prompts"]), [list(map("".join, patches["prompts"].values()))])
    note = f"The {len(shown)} strongest tokens of {len(effect)}." if len(shown) < len(effect) else ""
    heading = _heading("Patching one token, unsteered: 0 is the base, and 1 (blue) the source")
    return heading + prompts + _paragraph(patches["summary"]) + _map(rows, picked) + note


def _map(rows: Mapping[str, Sequence[float | None]], picked: Sequence[tuple[int, int]]) -> str:
    """Values from -1 to 1, with layers across. Each cell that is `picked`, by row and layer, has a frame."""
    depth = len(next(iter(rows.values())))
    lines = ["<th>layer</th>" + "".join(f'<th style="padding:0 2px">{layer}</th>' for layer in range(depth))]
    for row, (label, values) in enumerate(rows.items()):
        cells = []
        for layer, value in enumerate(values):
            frame = f";border:3px solid {colour(3)}" if (row, layer) in picked else ""
            cells.append(f'<td style="{_tint(value or 0)}{frame}"></td>')
        shown = escape(label.replace("\n", "↵"))
        lines.append(f'<th style="padding:0 .5em;white-space:pre">{shown}</th>{"".join(cells)}')
    body = "".join(f'<tr style="background:none">{line}</tr>' for line in lines)
    return f'<div style="overflow-x:auto"><table style="margin-left:0">{body}</table></div>'


def _top(top: Mapping[str, Any]) -> str:
    columns = [
        [f"{json.dumps(text, ensure_ascii=False)} {share:.3f}" for text, share in found]
        for found in top["columns"].values()
    ]
    heading = _heading("The top tokens at layer {}, token {}".format(*top["cell"]))
    return heading + text_table([top["titles"][name] for name in top["columns"]], zip(*columns, strict=True))
