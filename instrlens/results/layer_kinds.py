"""The kinds of layer in a hybrid model, and how summaries and figures show them."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal

import plotly.graph_objects as go

LayerKind = Literal["attention", "state", "attention and state", "mlp"]
"""How a layer lets earlier tokens reach later ones. A state is a recurrence's or a convolution's. An MLP has no way."""

SYMBOLS = {"attention": "●", "state": "○", "attention and state": "◐", "mlp": "·"}
_NAMES = {
    "attention": "attention",
    "state": "recurrent or convolution",
    "attention and state": "attention beside a state",
    "mlp": "MLP only",
}


def attending(kinds: Sequence[LayerKind]) -> list[int]:
    """The layers that have attention."""
    return [layer for layer, kind in enumerate(kinds) if "attention" in kind]


def stateful(kinds: Sequence[LayerKind]) -> list[int]:
    """The layers that pass a state from token to token."""
    return [layer for layer, kind in enumerate(kinds) if "state" in kind]


def describe_kinds(kinds: Sequence[LayerKind]) -> str:
    """What a summary says of a hybrid."""
    counts = ", ".join(f"{count} {_NAMES[kind]}" for kind, count in Counter(kinds).items())
    note = " A boost, a knockout or a held head leaves the states alone." if stateful(kinds) else ""
    return f"Layers of a hybrid: {counts}.{note}"


def mark_kinds(figure: go.Figure, kinds: Sequence[LayerKind], **place: Any) -> go.Figure:
    """Make a hybrid's kinds the ticks of the axis of layers, with a key in its title. `place` picks a subplot."""
    if not kinds:
        return figure
    every = 1 + len(kinds) // 17  # Of these many layers one has its number, so that numbers don't touch.
    ticks = [f"{SYMBOLS[kind]}<br>{'' if layer % every else layer}" for layer, kind in enumerate(kinds)]
    key = "   ".join(f"{SYMBOLS[kind]} {_NAMES[kind]}" for kind in SYMBOLS if kind in kinds)
    figure.update_xaxes(
        tickvals=list(range(len(kinds))), ticktext=ticks, tickangle=0, showgrid=False, **place
    )
    axis = next(figure.select_xaxes(**place))
    if axis.title.text:  # In a grid, only the lowest row has one.
        axis.title.text += f"<br><sub>{key}</sub>"
    return figure
