"""What `find_onset` returns."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from jaxtyping import Float, Int, Shaped
from plotly.graph_objects import Figure

from instrlens.onset.figures import Line, Panel, add_neither, curve_figure
from instrlens.onset.pairs import Drop
from instrlens.onset.step import MIN_PAIRS, describe_shape
from instrlens.results import Provenance, Result
from instrlens.results.intervals import wilson

_ADVICE = {
    "wrong_answer": 'Try scoring="choice", more pairs or a stronger model. Small models do far better '
    'on a built-in dataset with shots=6 and wording="plain", under chat=False.',
    "unequal_length": 'Choose instructions with equally many tokens, or pass align="pad".',
    "differ_outside_span": "Mark every difference between the two prompts.",
    "same_answer_token": "Choose answers that begin differently.",
}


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
        return self.flips.mean(axis=0) if len(self.flips) else np.full(self.flips.shape[1], np.nan)

    @property
    def neither_rate(self) -> Float[np.ndarray, " layer"]:
        """The share of pairs that gave neither answer. NaN when there are none, or that wasn't recorded."""
        if self.neither is None or not len(self.neither):
            return np.full(self.flips.shape[1], np.nan)
        return self.neither.mean(axis=0)

    @property
    def band(self) -> tuple[Float[np.ndarray, " layer"], Float[np.ndarray, " layer"]]:
        """The 95% Wilson interval at each layer."""
        return wilson(self.flips.sum(axis=0), len(self.flips))


@dataclass(frozen=True, eq=False, repr=False)
class OnsetResult(Result):
    """The onset of one model on one dataset.

    Attributes:
        layer: The last layer, from 0, before the first curve falls. None when `reason` says why there is none.
        interval: Its 95% bootstrap interval over pairs.
        before: The mean flip rate up to and at the best step.
        after: The mean flip rate after it.
        reason: Why there is no onset. None if there is one.
        curves: Each span's curve by name, with `flip_rate`, `band` and `neither_rate` by layer, and `flips`,
            `logit_diff` and `neither` by pair and layer.
        pair_indices: Each usable pair's place in the dataset, in the order of the curves' rows.
        pair_keys: A digest of each usable pair's prompts, by which two results are matched.
        drops: Each pair that was left out, with the model's answer or the token diff.
        dataset: The dataset's name, or "custom" if it has none.
        seed: The seed of the bootstrap and of the test of the step.
        settings: The options of the run, as plain values.
        path: "fast", or "plain" if the plain hook loop computed it.
        fallback: Why the fast path couldn't be used, if it was wanted. Otherwise None.
        provenance: The model and the library versions behind it.
        partial: The run was interrupted, and this holds only the pairs measured until then.
        gradual: The first and last layers of a fall that is too slow to have an onset.

    Examples:
        >>> result = il.find_onset(model, dataset)
        >>> result.layer, result.curves["keyword"].flip_rate
    """

    format: ClassVar[str] = "instrlens.onset"
    format_version: ClassVar[int] = 4

    layer: int | None
    interval: tuple[int, int] | None
    before: float | None
    after: float | None
    reason: str | None
    curves: dict[str, Curve]
    pair_indices: Int[np.ndarray, " pair"]
    pair_keys: list[str]
    drops: list[Drop]
    dataset: str
    seed: int
    settings: dict[str, Any]
    path: str
    fallback: str | None
    provenance: Provenance
    partial: bool = False
    gradual: tuple[int, int] | None = None

    @property
    def n_pairs(self) -> int:
        """How many pairs were usable."""
        return len(self.pair_keys)

    @property
    def n_layers(self) -> int:
        """The model's depth."""
        return main_curve(self).flips.shape[1]

    @property
    def measured_layers(self) -> list[int]:
        """The layers at which the curves have values."""
        return np.flatnonzero(~np.isnan(main_curve(self).flip_rate)).tolist()

    @property
    def relative_depth(self) -> float | None:
        """`layer / n_layers`: the share of blocks that come before the onset's residual."""
        return None if self.layer is None else self.layer / self.n_layers

    @property
    def dropped(self) -> dict[str, int]:
        """How many pairs were left out for each reason."""
        return dict(Counter(drop.reason for drop in self.drops))

    def _finding(self) -> str:
        given = self.settings
        notes = [f"{given['method']} of {next(iter(self.curves))}", given["scoring"], given["steer"]]
        notes += [given["direction"] == "base_to_source" and "base to source", given["align"] and "padded"]
        settings = ", ".join(filter(None, notes))
        lines = [f"{self.provenance.model} on {self.dataset} ({settings})"]
        if self.partial:
            lines.append(
                "Partial result: the run was interrupted, and these are the pairs measured until then."
            )
        if self.layer is None or self.interval is None:
            lines.append(f"No onset: {self.reason}.")
        else:
            lines.append(
                f"Onset: layer {self.layer} of {self.n_layers} (95% interval {self.interval[0]} to "
                f"{self.interval[1]}), relative depth {self.relative_depth:.2f}"
            )
            lines.append(f"Flip rate: {self.before:.2f} up to the onset, {self.after:.2f} after it")
            lines += describe_shape(main_curve(self).flip_rate)
        lines += _describe_neither(self)
        if 0 < len(self.measured_layers) < self.n_layers:
            lines.append(f"Measured layers: {', '.join(map(str, self.measured_layers))}")
        lines += describe_pairs(self.n_pairs, self.drops, self.settings["scoring"])
        lines += [
            f"{name} precedes the instruction, so it is zero by causality alone."
            for name, curve in self.curves.items()
            if curve.zero_by_causality
        ]
        if self.fallback:
            lines.append(f"Computed by the plain loop, because {self.fallback}.")
        return "\n".join(lines)

    def to_frame(self) -> pd.DataFrame:
        """A row for each span and layer: the flip rate, its band, the mean logit difference and `neither`."""
        frames = [
            pd.DataFrame(
                {"span": name, "layer": range(self.n_layers), "flip_rate": curve.flip_rate}
                | dict(zip(("low", "high"), curve.band, strict=True))
                | {"logit_diff": pd.DataFrame(curve.logit_diff).mean().to_numpy(), "n_pairs": self.n_pairs}
                | {"neither": curve.neither_rate}
            )
            for name, curve in self.curves.items()
        ]
        return pd.concat(frames, ignore_index=True)

    def plot(self) -> Figure:
        """Each curve with its band, and the onset with its interval."""
        title = f"{short_name(self.provenance.model)} on {self.dataset}, {self.n_pairs} pairs"
        figure = curve_figure(panel_of(self, list(self.curves)), title, measure_name(self))
        for name in _often_neither(self):
            add_neither(figure, name, list(self.curves).index(name), self.curves[name].neither_rate)
        return figure


def _often_neither(result: OnsetResult) -> dict[str, list[int]]:
    """For each patched span, the layers at which most runs give neither answer, if there are several."""
    if result.settings["method"] != "patching":
        return {}
    layers = {
        name: np.flatnonzero(curve.neither_rate > 0.5).tolist() for name, curve in result.curves.items()
    }
    return {name: found for name, found in layers.items() if len(found) > 1}


def _describe_neither(result: OnsetResult) -> list[str]:
    lines = [
        f"With {name} patched, most runs give neither answer at {len(layers)} layers, from {layers[0]} to "
        f"{layers[-1]}."
        for name, layers in _often_neither(result).items()
    ]
    advice = (
        "Only a whole answer counts. To ask for less, give the replies' first words, or first tokens as ids."
    )
    return [*lines, advice] if lines else []


def main_curve(result: OnsetResult) -> Curve:
    """The curve that gives the onset."""
    return next(iter(result.curves.values()))


def measure_name(result: OnsetResult) -> str:
    """What the curves show."""
    return "flip rate" if result.settings["method"] == "patching" else "share of pairs broken"


def panel_of(result: OnsetResult, spans: Sequence[str]) -> Panel:
    """Some of the curves, and the onset, for a figure."""
    lines = {name: Line(result.curves[name].flip_rate, result.curves[name].band) for name in spans}
    return Panel(lines, result.layer, result.interval, result.n_pairs, result.gradual, result.partial)


def short_name(model: str) -> str:
    """A hub id or folder without its owner or parents."""
    return model.rstrip("/").rpartition("/")[2]


def describe_pairs(
    n_pairs: int, drops: Sequence[Drop], scoring: str | None, fewest: int = MIN_PAIRS
) -> list[str]:
    """Lines that count the pairs and, with under `fewest` usable ones, show why the others were dropped."""
    counts = Counter(drop.reason for drop in drops)
    causes = ", ".join(f"{count} {reason}" for reason, count in counts.most_common())
    lines = [
        f"Pairs: {n_pairs} usable of {n_pairs + len(drops)} screened"
        + (f"; dropped {causes}" if drops else "")
    ]
    if drops and n_pairs < fewest:
        for reason in counts:
            lines += [f"  pair {drop.index}: {drop.detail}" for drop in drops if drop.reason == reason][:3]
            if advice := _ADVICE.get(reason):
                lines.append(advice if scoring == "argmax" else advice.replace('scoring="choice", ', ""))
    return lines
