"""What `find_onset` returns under a check."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np
import pandas as pd
from jaxtyping import Float
from plotly.graph_objects import Figure
from plotly.subplots import make_subplots

from instrlens.analyses.curves import panel_of
from instrlens.analyses.figures import RATE_RANGE, add_fall
from instrlens.analyses.onset_result import OnsetResult
from instrlens.analyses.onset_rows import PairReplies
from instrlens.results import MARK, add_band_line, mark_kinds, short_name, styled, text_table, wrapped
from instrlens.scoring import BROKEN, CUT_OFF, FAILS, LOOPS, PASSES, RECITES, describe_limit
from instrlens.stats import Estimate, Onset, estimate_mean

# The verdicts that are no flip either way, in words.
NEITHER = {LOOPS: "loop", BROKEN: "are broken", RECITES: "recite the rule", CUT_OFF: "are cut off"}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RuleOnset(OnsetResult):
    """The onset of a rule, judged by a check of each reply. `layer` is None unless the flip rate falls in one step.

    In `curves["keyword"]`, `neither` marks the replies that are unsound or cut off, and `logit_diff` is NaN.

    Attributes:
        steps: Each fall of the flip rate that the pairs support. It has a `layer` and an `interval`, or else a
            `gradual` range, and the rates `before` and `after` it.
        graded_steps: The same for the log-probability that the unpatched reply loses, in nats.
        log_prob_change: The log-probability of the unpatched reply under each patch, less that with none.
        pair_replies: Each usable pair's `base` and `source` replies, and its `patched` ones with their `verdicts`.

    Examples:
        >>> result = il.find_onset(model, il.datasets.from_rule("Answer in French.", requests), check=is_french)
        >>> [(step.layer, step.interval) for step in result.steps], result.replies()
    """

    format: ClassVar[str] = "instrlens.rule_onset"
    format_version: ClassVar[int] = 1

    steps: list[Onset]
    graded_steps: list[Onset]
    log_prob_change: Float[np.ndarray, "pair layer"]
    pair_replies: list[PairReplies]

    @property
    def graded(self) -> Estimate:
        """The mean of `log_prob_change` at each layer, as `value`, with its 95% interval from `low` to `high`."""
        return estimate_mean(self.log_prob_change, seed=self.seed)

    def replies(self) -> pd.DataFrame:
        """A row for each usable pair and measured layer, with the patched `reply` and its `verdict`."""
        rows = [
            (int(index), layer, pair.patched[layer], pair.verdicts[layer])
            for index, pair in zip(self.pair_indices, self.pair_replies, strict=True)
            for layer in self.measured_layers
        ]
        return pd.DataFrame(rows, columns=["pair", "layer", "reply", "verdict"])

    def to_frame(self) -> pd.DataFrame:
        """A row for each layer: the flip rate, the shares that are unsound or cut off, and the graded curve."""
        frame = super().to_frame().drop(columns=["logit_diff", "neither"])
        replies = self.replies()
        for verdict in NEITHER:
            frame[verdict] = (replies["verdict"] == verdict).groupby(replies["layer"]).mean()
        change, low, high = self.graded
        return frame.assign(log_prob_change=change, change_low=low, change_high=high)

    def _falls(self) -> Sequence[Onset]:
        return self.steps

    def _finding(self) -> str:
        given = self.settings
        notes = [f"judged by {given['check']} on {describe_limit(given['max_new_tokens'])}", given["steer"]]
        notes += [given["direction"] == "base_to_source" and "base to source"]
        lines = [f"{self.provenance.model} on {self.dataset!r} ({', '.join(filter(None, notes))})"]
        if self.layer is None or self.interval is None:
            lines.append(f"No {'single ' if self.steps else ''}onset: {self.reason}.")
            lines += [f"  The flip rate falls {_described(step)}" for step in self.steps]
        else:
            low, high = self.interval
            lines.append(f"Onset: layer {self.layer} of {self.n_layers} (95% interval {low} to {high})")
            lines.append(f"Flip rate: {self.before:.2f} up to the onset, {self.after:.2f} after it")
            if high - low > self.n_layers / 4:
                lines.append("That interval is wide, and may hold several steps. Measure more pairs to tell.")
        if self.graded_steps:
            lines.append("The log-probability that the unpatched reply loses, in nats:")
            lines += [f"  It falls {_described(step)}" for step in self.graded_steps]
        verdicts = Counter(self.replies()["verdict"])
        if counts := [
            f"{verdicts[verdict]} {words}" for verdict, words in NEITHER.items() if verdicts[verdict]
        ]:
            lines.append(
                f"Of {verdicts.total()} patched replies, {' and '.join(counts)}. Those are not flips."
            )
        return "\n".join(lines + self._describe_run())

    def _example(self, layers: Sequence[int]) -> PairReplies:
        """The pair whose flips at some layers are most like those of all pairs."""
        flips = self.by_pair[:, layers].astype(float)
        return self.pair_replies[int(abs(flips - flips.mean(axis=0)).sum(axis=1).argmin())]

    def _sides(self, step: Onset) -> list[tuple[int, str]]:
        """A layer and its reply from each side of a step, of a pair that flips on the lower side alone if one does."""
        low, high = step.gradual or step.interval or (0, 0)
        below = max(layer for layer in self.measured_layers if layer <= low)
        above = next((layer for layer in self.measured_layers if layer > high), self.measured_layers[-1])
        flips = self.by_pair.astype(float)
        clearest = max(
            range(self.n_pairs),
            key=lambda row: (
                flips[row, below] - flips[row, above],
                self.pair_replies[row].verdicts[above] in (PASSES, FAILS),
            ),
        )
        return [(layer, self.pair_replies[clearest].patched[layer] or "") for layer in (below, above)]

    def plot(self) -> Figure:
        """The flip rate over the graded curve, each with its steps. Hover to read replies."""
        figure = make_subplots(2, 1, shared_xaxes=True, vertical_spacing=0.06)
        layers = self.measured_layers
        if layers:
            self._draw(figure, layers)
        figure.update_yaxes(title="flip rate", range=RATE_RANGE, row=1)
        figure.update_yaxes(title="change in the reply's<br>log-probability (nats)", row=2)
        figure.update_xaxes(title="patched layer", row=2)
        mark_kinds(figure, self.provenance.layer_kinds, row=2)
        title = self.dataset if len(self.dataset) < 70 else f"{self.dataset[:68]}…"
        subtitle = f"{short_name(self.provenance.model)}, {self.n_pairs} pairs: {panel_of(self).caption}"
        return styled(figure, title, subtitle, height=620, hoverlabel_align="left")

    def _draw(self, figure: Figure, layers: list[int]) -> None:
        frame = self.to_frame().loc[layers]
        example = self._example(layers)
        replies = [
            f"One pair's reply ({example.verdicts[layer]}):<br>{wrapped(example.patched[layer] or '')}"
            for layer in layers
        ]
        line = partial(add_band_line, figure, layers, count=f"pairs: {self.n_pairs}", col=1)
        band = frame["low"], frame["high"]
        line(
            frame["flip_rate"],
            band,
            name="flip rate",
            index=0,
            axes=("layer", "flip rate"),
            notes=replies,
            row=1,
        )
        band = frame["change_low"], frame["change_high"]
        line(
            frame["log_prob_change"],
            band,
            name="log-probability",
            index=1,
            axes=("layer", "change in nats"),
            row=2,
        )
        if (unsound := frame[list(NEITHER)].sum(axis=1)).any():
            shares = frame[list(NEITHER)].to_dict("records")
            notes = ["<br>".join(f"{NEITHER[name]}: {row[name]:.2f}" for name in NEITHER) for row in shares]
            line(
                unsound,
                None,
                name="unsound or cut off",
                index=6,
                axes=("layer", "share"),
                dash="dot",
                notes=notes,
                row=1,
            )
        for row, (steps, sign) in enumerate([(self.steps, 1), (self.graded_steps, -1)], 1):
            for step in steps:
                add_fall(figure, step, what="step", row=row, col=1)
            figure.add_scatter(
                x=[np.mean(step.gradual) if step.gradual else step.layer for step in steps],
                y=[sign * np.mean([step.before or 0, step.after or 0]) for step in steps],
                hovertext=[self._step_note(step) for step in steps],
                hoverinfo="text",
                mode="markers",
                marker={"color": MARK, "size": 12, "symbol": "diamond"},
                name="hover for the replies at a fall",
                showlegend=row == (1 if self.steps else 2),
                row=row,
                col=1,
            )

    def _step_note(self, step: Onset) -> str:
        replies = [
            f"<b>Patched at layer {layer}:</b><br>{wrapped(reply)}" for layer, reply in self._sides(step)
        ]
        return "<br>".join([f"It falls {_described(step)}", *replies])

    def _details_html(self) -> str:
        rows = [
            (_described(step), *(f"layer {layer}: {reply}" for layer, reply in self._sides(step)))
            for step in self.steps
        ]
        heads = ("the flip rate falls", "a reply below the step", "that pair's reply above it")
        return text_table(heads, rows) if rows else ""


def _described(step: Onset) -> str:
    if step.gradual is not None:
        return "gradually, from layer {} to layer {}".format(*step.gradual)
    before, after = (round(height or 0, 2) + 0.0 for height in (step.before, step.after))  # With no "-0.00".
    heights = f"from {before:.2f} to {after:.2f}"
    return f"{heights} after layer {step.layer}" + " (95% interval {} to {})".format(*step.interval or ())
