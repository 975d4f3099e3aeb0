"""What `find_onset` returns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from jaxtyping import Float, Shaped
from plotly.graph_objects import Figure
from typing_extensions import Self

from instrlens.analyses.base import tidy_table
from instrlens.analyses.curves import OnsetCurve, panel_of, with_rows
from instrlens.analyses.onset_plan import SEARCH
from instrlens.results import colour, hover_text, plain, short_name
from instrlens.stats import (
    MIN_PAIRS,
    Estimate,
    Onset,
    coarse_layers,
    describe_shape,
    estimate_rate,
    locate_onset,
    unless_into_neither,
)


@dataclass(frozen=True, eq=False)
class Curve:
    """One span's outcome for each usable pair and layer. Everything is NaN at a layer that wasn't measured.

    Attributes:
        flips: Whether the patched run gave the donor prompt's answer. For a knockout, whether either prompt
            lost its own. It is boolean if every layer was measured, and otherwise 0, 1 or NaN.
        logit_diff: The donor's answer minus the receiver's, in logits. For a knockout, the wrong answer minus
            the right one, in the worse prompt.
        zero_by_causality: The span precedes every difference, so patching it can't change anything.
        neither: Whether the run gave neither of the pair's answers, in the form of `flips`. For a knockout,
            whether either prompt's did. None in a result from a file before version 4.
    """

    flips: Shaped[np.ndarray, "pair layer"]
    logit_diff: Float[np.ndarray, "pair layer"]
    zero_by_causality: bool = False
    neither: Shaped[np.ndarray, "pair layer"] | None = None

    @property
    def flip_rate(self) -> Float[np.ndarray, " layer"]:
        """The share of pairs that flipped. NaN when there are none."""
        return estimate_rate(self.flips).value

    @property
    def neither_rate(self) -> Float[np.ndarray, " layer"]:
        """The share of pairs that gave neither answer. NaN when there are none, or that wasn't recorded."""
        if self.neither is None or not len(self.neither):
            return np.full(self.flips.shape[1], np.nan)
        return self.neither.mean(axis=0)

    @property
    def band(self) -> tuple[Float[np.ndarray, " layer"], Float[np.ndarray, " layer"]]:
        """The 95% Wilson interval at each layer."""
        return estimate_rate(self.flips).band


@dataclass(frozen=True, eq=False, repr=False)
class OnsetResult(OnsetCurve):
    """The onset of one model on one dataset.

    Attributes:
        curves: Each span's curve by name, with `flip_rate`, `band` and `neither_rate` by layer, and `flips`,
            `logit_diff` and `neither` by pair and layer.
        dataset: The dataset's name, or "custom" if it has none.
        fallback: Why the fast path couldn't be used, if it was wanted. Otherwise None.

    Examples:
        >>> result = il.find_onset(model, dataset)
        >>> result.layer, result.curves["keyword"].flip_rate
    """

    format = "instrlens.onset"
    format_version = 4

    curves: dict[str, Curve]
    dataset: str
    fallback: str | None

    @property
    def by_pair(self) -> Float[np.ndarray, "pair layer"]:
        """The flips of the first span."""
        return self.curves[self._span].flips

    @property
    def quantity(self) -> str:
        """What the curves show."""
        return "flip rate" if self.settings["method"] == "patching" else "share of pairs broken"

    @property
    def _span(self) -> str:
        return next(iter(self.curves))

    def _estimates(self) -> dict[str, Estimate]:
        return {name: estimate_rate(curve.flips) for name, curve in self.curves.items()}

    def _locate(self) -> Onset:
        flips = self.by_pair.astype(float)
        neither = self.curves[self._span].neither
        tested = coarse_layers(self.n_layers) if self.settings.get("layers") == SEARCH else None
        onset = locate_onset(flips, seed=self.seed, tested=tested)
        if self.settings["method"] != "patching" or neither is None:
            return onset
        return unless_into_neither(onset, flips, neither.astype(float))

    def _on_rows(self, rows: Sequence[int]) -> Self:
        curves = {name: with_rows(curve, rows) for name, curve in self.curves.items()}
        return replace(super()._on_rows(rows), curves=curves)

    def _finding(self) -> str:
        given = self.settings
        notes = [f"{given['method']} of {self._span}", given["scoring"], given["steer"]]
        notes.append(given["direction"] == "base_to_source" and "base to source")
        notes.append({"pad": "padded", "end": "lined up at the ends"}.get(given["align"]))
        lines = [f"{self.provenance.model} on {self.dataset} ({', '.join(filter(None, notes))})"]
        if self.layer is None or self.interval is None:
            lines.append(f"No onset: {self.reason}.")
        else:
            lines.append(f"{self._describe_onset()}, relative depth {self.relative_depth:.2f}")
            lines.append(f"Flip rate: {self.before:.2f} up to the onset, {self.after:.2f} after it")
            lines += describe_shape(self.by_pair.mean(axis=0))
        often_neither = self._often_neither()
        for name, layers in often_neither.items():
            lines.append(
                f"With {name} patched, most runs give neither answer at {len(layers)} layers, from {layers[0]} to "
                f"{layers[-1]}."
            )
        if often_neither:
            lines.append(
                "Only a whole answer counts. To ask for less, give the replies' first words, or first tokens as ids."
            )
        return "\n".join(lines + self._describe_run())

    def _often_neither(self) -> dict[str, list[int]]:
        """For each patched span, the layers at which most runs give neither answer, if there are several."""
        curves = self.curves if self.settings["method"] == "patching" else {}
        layers = {name: np.flatnonzero(curve.neither_rate > 0.5).tolist() for name, curve in curves.items()}
        return {name: found for name, found in layers.items() if len(found) > 1}

    def _describe_run(self) -> list[str]:
        lines = []
        if 0 < len(self.measured_layers) < self.n_layers:
            lines.append(f"Measured layers: {', '.join(map(str, self.measured_layers))}")
        lines += self._describe_pairs(MIN_PAIRS)
        lines += [
            f"{name} can't flip the answer, since its tokens come before the instruction."
            for name, curve in self.curves.items()
            if curve.zero_by_causality
        ]
        if self.fallback:
            lines.append(f"Computed by the plain loop, because {self.fallback}.")
        return lines

    def to_frame(self) -> pd.DataFrame:
        """A row for each span and layer: the flip rate, its band, the mean logit difference and `neither`."""
        rate, low, high = np.stack(list(self._estimates().values()), axis=1)
        return tidy_table(
            {"span": list(self.curves), "layer": range(self.n_layers)},
            flip_rate=rate,
            low=low,
            high=high,
            logit_diff=[pd.DataFrame(curve.logit_diff).mean() for curve in self.curves.values()],
            n_pairs=self.n_pairs,
            neither=[curve.neither_rate for curve in self.curves.values()],
        )

    def _measured_frame(self) -> pd.DataFrame:
        frame = self.to_frame()
        return frame[frame["layer"].isin(self.measured_layers)]

    def plot(self) -> Figure:
        """Each curve with its band, and the onset with its interval."""
        panel = panel_of(self, *self.curves)
        source = f"{short_name(self.provenance.model)} on {self.dataset}, {self.n_pairs} pairs"
        figure = panel.figure(self.quantity, f"{source}: {panel.caption}")
        for name in self._often_neither():
            figure.add_scatter(
                y=self.curves[name].neither_rate.tolist(),
                mode="lines",
                connectgaps=True,
                name=f"{plain(name)}: neither answer",
                line={"color": colour(list(self.curves).index(name)), "width": 1.5, "dash": "dash"},
                hovertemplate=hover_text(name, "layer: %{x:d}", "share with neither answer: %{y:.2f}"),
            )
        return figure
