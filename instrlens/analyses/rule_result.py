"""What `find_onset` returns under a check."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

import numpy as np
import pandas as pd
from jaxtyping import Float
from plotly.graph_objects import Figure
from plotly.subplots import make_subplots
from scipy.stats import binomtest
from typing_extensions import Self

from instrlens.analyses.curves import own_count, panel_of
from instrlens.analyses.figures import RATE_RANGE, Line, add_falls, add_lines
from instrlens.analyses.onset_result import OnsetResult
from instrlens.results import MARK, mark_kinds, short_name, styled, text_table, wrapped
from instrlens.scoring import BROKEN, CUT_OFF, FAILS, LOOPS, PASSES, RECITES, describe_limit
from instrlens.stats import MIN_PAIRS, Estimate, Onset, estimate_mean, find_steps, unless_into_neither

# The verdicts that are no flip either way, in words.
NEITHER = {LOOPS: "loop", BROKEN: "are broken", RECITES: "recite the rule", CUT_OFF: "are cut off"}


@dataclass(frozen=True)
class PairReplies:
    """What the model replied in one pair that a check judged.

    Attributes:
        base: The reply to the prompt with the rule.
        source: The reply to the other prompt.
        patched: The reply under the patch at each layer. None where that wasn't measured.
        verdicts: For each of those, its verdict, such as "passes", "fails" or "loops".
    """

    base: str
    source: str
    patched: list[str | None]
    verdicts: list[str | None]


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

    format = "instrlens.rule_onset"
    format_version = 1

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
        return self.steps if len(self.steps) > 1 else super()._falls()

    def _on_rows(self, rows: Sequence[int]) -> Self:
        return replace(super()._on_rows(rows), pair_replies=[self.pair_replies[row] for row in rows])

    def _fitted(self) -> Self:
        """A copy with every step of both curves. It has an onset only if the flip rate falls in one."""
        flips = self.by_pair.astype(float)
        unsound = np.asarray(self.curves["keyword"].neither, dtype=float)
        what = "loop, recite, are broken or are cut off"
        steps = []
        since = 0
        for step in find_steps(flips, seed=self.seed):
            steps.append(unless_into_neither(step, flips, unsound, what, since))
            since = step.gradual[1] if step.gradual else (step.layer or 0) + 1
        graded_steps = find_steps(-self.log_prob_change, seed=self.seed)
        if doubt := self._by_chance():
            steps = graded_steps = [Onset(reason=doubt)]
        onset = steps[0]
        if len(steps) > 1:
            reasons = [f"the flip rate falls in {len(steps)} steps"]
            reasons += [step.reason for step in steps if step.reason]
            onset = Onset(before=steps[0].before, after=steps[-1].after, reason="; ".join(reasons))
        return replace(
            self,
            **asdict(onset),
            steps=[step for step in steps if step.layer is not None or step.gradual],
            graded_steps=[step for step in graded_steps if step.layer is not None or step.gradual],
        )

    def _by_chance(self) -> str | None:
        """Why the usable pairs show nothing, if about as many go the other way.

        Between two prompts that the model follows equally well, some pairs still pass under one alone. Their flip
        rate must fall from 1 to 0, so screening alone would make an onset.
        """
        usable = own_count(self)
        against = self.dropped.get("only_source_passes", 0)
        if usable < MIN_PAIRS or binomtest(usable, usable + against, alternative="greater").pvalue <= 0.05:
            return None
        return (
            f"the rule makes no clear difference to the check ({usable} pairs pass under the base alone, and "
            f"{against} under the source alone)"
        )

    def _finding(self) -> str:
        given = self.settings
        notes = [f"judged by {given['check']} on {describe_limit(given['max_new_tokens'])}", given["steer"]]
        notes += [given["direction"] == "base_to_source" and "base to source"]
        notes += [given.get("thinking") and "after thinking"]
        lines = [f"{self.provenance.model} on {self.dataset!r} ({', '.join(filter(None, notes))})"]
        if self.layer is None or self.interval is None:
            lines.append(f"No {'single ' if self.steps else ''}onset: {self.reason}.")
            lines += [f"  The flip rate falls {_described(step)}" for step in self.steps]
        else:
            low, high = self.interval
            lines.append(self._describe_onset())
            lines.append(f"Flip rate: {self.before:.2f} up to the onset, {self.after:.2f} after it")
            if high - low > self.n_layers / 4:
                lines.append("That interval is wide, and may hold several steps. Measure more pairs to tell.")
        if self.graded_steps:
            lines.append("The log-probability that the unpatched reply loses, in nats:")
            lines += [f"  It falls {_described(step)}" for step in self.graded_steps]
        verdicts = Counter(self.replies()["verdict"])
        counts = [f"{verdicts[verdict]} {words}" for verdict, words in NEITHER.items() if verdicts[verdict]]
        if listed := " and ".join(counts):
            lines.append(f"Of {verdicts.total()} patched replies, {listed}. Those are not flips.")
        return "\n".join(lines + self._describe_run())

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
        # The example is the pair whose flips are most like those of all pairs.
        by_pair = self.by_pair[:, layers].astype(float)
        example = self.pair_replies[int(abs(by_pair - by_pair.mean(axis=0)).sum(axis=1).argmin())]
        replies = [
            f"One pair's reply ({example.verdicts[layer]}):<br>{wrapped(example.patched[layer] or '')}"
            for layer in layers
        ]
        flips = Estimate(*frame[["flip_rate", "low", "high"]].to_numpy().T)
        graded = Estimate(*np.array(self.graded)[:, layers])
        lines = [
            Line("flip rate", flips, {"axes": ("layer", "flip rate"), "notes": replies}, layers),
            Line("log-probability", graded, {"axes": ("layer", "change in nats"), "row": 2}, layers),
        ]
        if (unsound := frame[list(NEITHER)].sum(axis=1)).any():
            shares = frame[list(NEITHER)].to_dict("records")
            notes = ["<br>".join(f"{NEITHER[name]}: {row[name]:.2f}" for name in NEITHER) for row in shares]
            look = {"index": 6, "axes": ("layer", "share"), "dash": "dot", "notes": notes}
            lines.append(Line("unsound or cut off", Estimate.exact(unsound.to_numpy()), look, layers))
        add_lines(figure, lines, count=self._count, row=1, col=1)
        for row, (steps, sign) in enumerate([(self.steps, 1), (self.graded_steps, -1)], 1):
            add_falls(figure, steps, what="step", row=row, col=1)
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
