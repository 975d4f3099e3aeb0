"""What `find_token_onsets` returns."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int
from plotly.graph_objects import Figure

from instrlens.onset.figures import Line, Panel, heatmap_figure
from instrlens.onset.pairs import Drop
from instrlens.onset.result import Curve, describe_pairs
from instrlens.onset.step import Onset
from instrlens.results import Provenance, Result


@dataclass(frozen=True, eq=False, repr=False)
class TokenOnsets(Result):
    """Flips for each token of the source's answer, with its earlier tokens given.

    Attributes:
        onsets: For each token: its `layer`, `interval`, `before`, `after`, `reason` and `gradual`.
        flips: Whether the patched base gave that token.
        counted: Whether the pair has that token and the unpatched base doesn't give it anyway. Only these count.
        answers: Each usable pair's source answer, in the tokens that the model gave.
        pair_indices: Each usable pair's place in the dataset.
        drops: Each pair that was left out, with the model's answer or the token diff.
        dataset: The dataset's name, or "custom" if it has none.
        settings: The options of the run, as plain values.
        path: "fast", or "plain" if the plain hook loop computed it.
        provenance: The model and the library versions behind it.

    Examples:
        >>> [onset.layer for onset in il.find_token_onsets(model, dataset).onsets]
    """

    format: ClassVar[str] = "instrlens.token_onsets"
    format_version: ClassVar[int] = 2

    onsets: list[Onset]
    flips: Bool[np.ndarray, "pair token layer"]
    counted: Bool[np.ndarray, "pair token"]
    answers: list[list[str]]
    pair_indices: Int[np.ndarray, " pair"]
    drops: list[Drop]
    dataset: str
    settings: dict[str, Any]
    path: str
    provenance: Provenance

    def _panels(self) -> list[Panel]:
        panels = []
        for token, onset in enumerate(self.onsets):
            flips = self.flips[self.counted[:, token], token]
            curve = Curve(flips, np.zeros(flips.shape))
            lines = {"keyword": Line(curve.flip_rate, curve.band)}
            panels.append(Panel(lines, onset.layer, onset.interval, len(flips), onset.gradual))
        return panels

    def _finding(self) -> str:
        lines = [f"{self.provenance.model} on {self.dataset}, by answer token"]
        for token, (panel, onset) in enumerate(zip(self._panels(), self.onsets, strict=True)):
            line = f"Token {token}: {panel.caption}, {panel.n} pairs counted"
            lines.append(f"{line}: {onset.reason}" if onset.reason and not onset.gradual else line)
        return "\n".join(lines + describe_pairs(len(self.answers), self.drops, None))

    def to_frame(self) -> pd.DataFrame:
        """A row for each answer token and layer: the flip rate, its Wilson band and the token's onset."""
        frames = [
            pd.DataFrame(
                {"token": token, "layer": range(len(rate)), "flip_rate": rate, "low": low, "high": high}
            ).assign(n_pairs=panel.n, onset=panel.onset)
            for token, panel in enumerate(self._panels())
            for rate, (low, high) in panel.lines.values()
        ]
        return pd.concat(frames, ignore_index=True)

    def plot(self) -> Figure:
        """The flip rate by layer and answer token."""
        panels = {(f"token {token}", self.dataset): panel for token, panel in enumerate(self._panels())}
        return heatmap_figure(panels, "Flip rate by answer token; lines mark the onset", "flip rate")
