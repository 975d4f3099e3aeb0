"""What a fit measures of its own method."""

from dataclasses import dataclass, field
from functools import cached_property
from html import escape
from typing import ClassVar

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure

from instrlens.errors import FitError
from instrlens.results import (
    MARK,
    Provenance,
    Result,
    colour,
    model_notes,
    short_name,
    styled,
    text_table,
    wrapped,
)
from instrlens.stats import difference_interval, wilson
from instrlens.steering.losses import FEWEST_BEFORE, RIGHT_ANSWERS, Loss, harm_of

LEAST_GAIN = 0.25  # The share of the unsteered failures that a method must remove, to count as a help.
FEWEST_FAILURES = 4  # With fewer on the held-out prompts, a gain there can't be told from chance.


@dataclass(frozen=True)
class ScaleResult:
    """The greedy replies under a method, each as a yes or a no. None was learnt from.

    Attributes:
        scale: 1 for the method, and 0 for the unsteered model. An older report may have weaker tables too.
        kept: For each held-out prompt, whether the reply passes. Those that the rule doesn't apply to are left out.
        kept_on_questions: The same for each question. It is empty with no check, or with `preserve=True`.
        right: For each question, whether the reply holds its answer.
        unsound: For each reply, whether it loops, recites the instruction or is broken.
        verdicts: For each reply, its verdict under the rule. A report of version 1 has none.
        kept_on_open: As `kept_on_questions`, for each open request.
        rules: If there are several rules, whether each reply passes, for each rule and wherever it applies.
        losses: What is lost against the unsteered model. A report before version 3 has none.
    """

    scale: float
    kept: list[bool]
    kept_on_questions: list[bool]
    right: list[bool]
    unsound: list[bool]
    verdicts: list[str] = field(default_factory=list)
    kept_on_open: list[bool] = field(default_factory=list)
    rules: dict[str, list[bool]] = field(default_factory=dict)
    losses: list[Loss] = field(default_factory=list)

    @property
    def keeping(self) -> float | None:
        """The mean of the rates at which the rule is kept. None if none was measured."""
        rates = [np.mean(kept) for kept in (self.kept, self.kept_on_questions, self.kept_on_open) if kept]
        return float(np.mean(rates)) if rates else None

    @property
    def n_judged(self) -> int:
        """On how many replies the rule was measured."""
        return len(self.kept) + len(self.kept_on_questions) + len(self.kept_on_open)

    def harm(self, unsteered: "ScaleResult") -> float:
        """The greatest of the losses. In an older report, those are of right answers and of sound replies."""
        if self.losses:
            return harm_of(self.losses)
        lost = (sum(unsteered.right) - sum(self.right)) / max(sum(unsteered.right), FEWEST_BEFORE)
        return max(lost, (sum(self.unsound) - sum(unsteered.unsound)) / len(self.unsound))


@dataclass(frozen=True, eq=False, repr=False)
class FitReport(Result):
    """What a fitted method does to the rule and to the replies, on requests that it didn't learn from.

    It holds no request and no reply.

    Attributes:
        unsteered: The model's own replies, each as a yes or a no.
        tried: The same under the method, with its `losses`. It is empty if the fit ended before it had one.
        chosen: The method's place in `tried`. None if it doesn't help, and in the report of a refusal.
        max_harm: The budget.
        check: The name of the check. With none, the rule is not measured.
        sources: How many of the fit's replies came from where.
        provenance: The model and the library versions behind it.
        table: A digest of the method, by which a changed one is noticed.
        judged: How much of each reply was judged, in words. A report of version 1 doesn't say.
        left_out: How many held-out prompts and questions were not measured, for each reason.
        method: The kind of method.

    Examples:
        >>> boost = il.HeadBoost.fit(model, prompts, check=is_french)
        >>> boost.report.harm, boost.report.to_frame(), boost.report.losses
    """

    format: ClassVar[str] = "instrlens.fit_report"
    format_version: ClassVar[int] = 3

    unsteered: ScaleResult
    tried: list[ScaleResult]
    chosen: int | None
    max_harm: float
    check: str | None
    sources: dict[str, int]
    provenance: Provenance
    table: str = ""
    judged: str = ""
    left_out: dict[str, int] = field(default_factory=dict)
    method: str = "HeadBoost"

    @property
    def losses(self) -> list[Loss]:
        """Each share that the method loses, with its interval."""
        return self.tried[self.chosen or 0].losses if self.tried else []

    @property
    def harm(self) -> float | None:
        """The greatest of the losses. None if the method is not chosen, or if the questions can show no loss."""
        return self._harm if self.chosen is not None and self.sees_losses else None

    @property
    def _harm(self) -> float:
        return self.tried[-1 if self.chosen is None else self.chosen].harm(self.unsteered)

    @property
    def is_within_budget(self) -> bool:
        """Whether the method does no more harm than `max_harm`."""
        return bool(self.tried) and self._harm <= self.max_harm

    @property
    def _n_right(self) -> int:
        """How many of the unsteered model's right answers count toward the harm."""
        if not self.losses:
            return sum(self.unsteered.right)
        return sum(loss.n for loss in self.losses if loss.measure == RIGHT_ANSWERS)

    @property
    def sees_losses(self) -> bool:
        """Whether the unsteered model answers enough questions rightly for a loss of them to show."""
        return self._n_right >= FEWEST_BEFORE

    @property
    def blind_spot(self) -> str:
        """What to tell a user if it doesn't."""
        return (
            f"Under this instruction, the unsteered model has a right answer that can be compared for only "
            f"{self._n_right} of {len(self.unsteered.right)} questions, so the harm is not known. Pass questions= "
            "that it can answer, as in {'Who wrote Hamlet?': 'Shakespeare'}."
        )

    def helps(self, tried: ScaleResult) -> bool:
        """Whether a method removes enough of the unsteered failures to keep the rule.

        Args:
            tried: One of `tried`. If the rule itself was not measured, it counts as a help.

        Returns:
            Whether it does so in the mean, and on the held-out prompts alone if several of those failed.
        """
        before = self.unsteered.keeping
        if self.check is None or before is None:
            return True
        failures = self.unsteered.kept.count(False)
        if failures >= FEWEST_FAILURES and failures - tried.kept.count(False) < LEAST_GAIN * failures:
            return False
        return (tried.keeping or 0) - before >= LEAST_GAIN * (1 - before)

    def _measures(self, tried: ScaleResult) -> dict[str, list[bool]]:
        kept = "rule kept" if self.check else "follows your reply"  # Only an older report has the second.
        measures = {
            f"{kept}, on held-out prompts": tried.kept,
            "rule kept, on the questions": tried.kept_on_questions,
            "rule kept, on open requests": tried.kept_on_open,
            **{f"passes of {rule!r}": passes for rule, passes in tried.rules.items()},
            RIGHT_ANSWERS: tried.right,
            "loops, recites or is broken": tried.unsound,
            "cut off": [verdict == "cut_off" for verdict in tried.verdicts],
        }
        return {name: values for name, values in measures.items() if values}

    def to_frame(self) -> pd.DataFrame:
        """A row for each measure, unsteered and steered: its rate and its change, with 95% intervals."""
        before = self._measures(self.unsteered)
        rows = []
        for at, tried in enumerate([self.unsteered, *self.tried], -1):
            for name, values in self._measures(tried).items():
                changes = np.subtract(values, before[name], dtype=float)
                rate = np.mean(values), *wilson(sum(values), len(values))
                change = (changes.mean(), *difference_interval(changes, seed=0)) if at >= 0 else [np.nan] * 3
                rows.append((tried.scale, at == self.chosen, name, sum(values), len(values), *rate, *change))
        columns = "scale chosen measure count n rate low high change change_low change_high"
        return pd.DataFrame(rows, columns=columns.split()).astype({"low": float, "high": float})

    @cached_property
    def _rates(self) -> pd.DataFrame:
        """Each measure, unsteered and steered, as text."""
        frame = self.to_frame()
        cells = [f"{row.count}/{row.n} [{row.low:.0%}, {row.high:.0%}]" for row in frame.itertuples()]
        shown = frame.assign(cell=cells, label=frame["scale"].map(self._label))
        table = shown.pivot_table("cell", "measure", "label", aggfunc="first", sort=False)
        return table.rename_axis(index=None, columns=None)

    def _label(self, scale: float) -> str:
        if not scale:
            return "unsteered"
        if len(self.tried) == 1:
            return self.method
        is_chosen = self.chosen is not None and self.tried[self.chosen].scale == scale
        return f"{self.method} × {scale:g}{' (chosen)' if is_chosen else ''}"

    def _opening(self) -> list[str]:
        sources = "; ".join(f"{count} {source}" for source, count in self.sources.items()) or "none learnt"
        check = (self.check or "").replace("<lambda>", "your check")
        judged = f"The rule is judged by {check}." if check else "The rule is not measured: pass check=."
        lines = [f"A fit on {self.provenance.model}. Replies: {sources}. {judged}"]
        lines += [f"Requests {reason} are not counted: {count}." for reason, count in self.left_out.items()]
        if self.check and (count := self.unsteered.verdicts.count("not_applicable")):
            lines.append(f"The rule doesn't apply to {count} of the {len(self.unsteered.verdicts)} requests.")
        judging = f", judging {self.judged}" if self.judged else ""
        return [*lines, f"On requests that it didn't learn from{judging}, with 95% intervals:"]

    def _lost(self) -> list[str]:
        """The losses, as a line if there are any. What has more than doubled is plain from the rates."""
        shown = [one for one in self.losses if one.share >= -1]
        shares = [f"{one.measure} {one.share:.0%} [{one.low:.0%}, {one.high:.0%}]" for one in shown]
        return [f"Lost: {'; '.join(shares)}."] if shares else []

    def _finding(self) -> str:
        return "\n".join(
            [*self._opening(), self._rates.to_string(col_space=21), *self._lost(), self._verdict()]
        )

    def _summary_html(self) -> str:
        table = text_table(["", *self._rates.columns], self._rates.itertuples())
        opening = escape(" ".join(self._opening()))
        lost = "".join(f"<p>{escape(line)}</p>" for line in self._lost())
        notes = escape("".join(f"\n{note}" for note in model_notes(self)))
        return f"<p>{opening}</p>{table}{lost}<p><b>{escape(self._verdict())}</b>{notes}</p>"

    def _verdict(self) -> str:
        if not self.tried and self.unsteered.keeping != 1:
            return FitError.NOTHING_LEARNT
        if not self.tried:
            return "The unsteered model keeps the rule every time. Give prompts on which it fails, and hold out more."
        others = "Solved examples in the prompt, or a larger model, may serve better."
        if self.chosen is None and not self.helps(self.tried[0]):
            return (
                f"The {self.method} doesn't help. Give more prompts, or set steps= to a few hundred. {others}"
            )
        if self.is_within_budget and not self.sees_losses:
            return self.blind_spot
        worst = max(self.losses, key=lambda loss: loss.weight * loss.share, default=None)
        cause = f", in {worst.measure}" if worst and self._harm > 0 else ""
        finding = f"The harm is {max(self._harm, 0):.0%}{cause}, of a budget of {self.max_harm:.0%}."
        if self.is_within_budget:
            return finding
        return (
            f"{finding} {others} To accept the cost, pass max_harm={np.ceil(100 * self._harm) / 100:g} or more. If "
            "the rule should leave everyday questions alone, pass preserve=True. If it asks for other words or shorter "
            "replies, give a check= that rejects the old ones, or questions= of your own."
        )

    def plot(self) -> Figure:
        """Each rate, unsteered and steered, with its 95% interval."""
        frame = self.to_frame()
        figure = Figure()
        for at, (scale, rows) in enumerate(frame.groupby("scale", sort=False), -1):
            figure.add_scatter(
                x=rows["rate"],
                y=[wrapped(measure) for measure in rows["measure"]],
                error_x={"array": rows["high"] - rows["rate"], "arrayminus": rows["rate"] - rows["low"]},
                mode="markers",
                orientation="h",
                marker={"color": colour(at) if scale else MARK, "size": 9},
                name=self._label(scale),
                customdata=rows[["count", "n", "low", "high"]].to_numpy().tolist(),
                hovertemplate="%{y}: %{customdata[0]} of %{customdata[1]}<br>"
                "95% interval: %{customdata[2]:.0%} to %{customdata[3]:.0%}",
            )
        figure.update_xaxes(
            title="share of replies, with its 95% interval", tickformat=".0%", range=(-0.03, 1.03)
        )
        figure.update_yaxes(autorange="reversed")
        figure.update_layout(scattermode="group", scattergap=0.6)
        return styled(figure, f"{short_name(self.provenance.model)}: what the {self.method} gains and costs")
