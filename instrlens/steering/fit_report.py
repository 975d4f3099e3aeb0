"""What a fit measures of its own table."""

from dataclasses import dataclass, field
from functools import cached_property
from html import escape
from itertools import cycle, islice
from typing import ClassVar

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure

from instrlens.errors import FitError
from instrlens.results import MARK, Provenance, Result, colour, model_notes, short_name, styled, text_table
from instrlens.stats import difference_interval, wilson

LEAST_GAIN = 0.25  # The share of the unsteered failures that a table must remove, to count as a help.
FEWEST_FAILURES = 4  # With fewer on the held-out prompts, a gain there can't be told from chance.
FEWEST_RIGHT = 10  # With fewer right answers unsteered, a loss of them can't be told from chance.
# The places of the strengths' labels, which differ since their points often coincide.
CORNERS = ("top left", "bottom left", "top center", "bottom center")


@dataclass(frozen=True)
class ScaleResult:
    """The greedy replies under one strength of a table, each as a yes or a no. None was learnt from.

    Attributes:
        scale: What the fitted table was multiplied by. It is 0 for the unsteered model.
        kept: For each held-out prompt, whether the reply passes. Those that the rule doesn't apply to are left out.
        kept_on_questions: The same for each question. It is empty with no check, or with `preserve=True`.
        right: For each question, whether the reply holds its answer.
        unsound: For each of all those replies, whether it loops, recites the instruction or is broken.
        verdicts: For each of them, its verdict under the rule. A report of version 1 has none.
    """

    scale: float
    kept: list[bool]
    kept_on_questions: list[bool]
    right: list[bool]
    unsound: list[bool]
    verdicts: list[str] = field(default_factory=list)

    @property
    def keeping(self) -> float | None:
        """The mean of the rates at which the rule is kept. None if neither was measured."""
        rates = [np.mean(kept) for kept in (self.kept, self.kept_on_questions) if kept]
        return float(np.mean(rates)) if rates else None

    def harm(self, unsteered: "ScaleResult") -> float:
        """The share of right answers that is lost, or the rise in the share of unsound replies if that is more."""
        lost = (sum(unsteered.right) - sum(self.right)) / max(sum(unsteered.right), FEWEST_RIGHT)
        return max(lost, (sum(self.unsound) - sum(unsteered.unsound)) / len(self.unsound))


@dataclass(frozen=True, eq=False, repr=False)
class FitReport(Result):
    """What a fitted table does to the rule and to right answers, on requests that it didn't learn from.

    It holds no prompt, and of the replies only the form that they share.

    Attributes:
        unsteered: The model's replies with no table, each as a yes or a no.
        tried: The same for each strength that was tried, with its `scale`.
        chosen: The place in `tried` of the table. None if no strength both helps and is within the budget. A
            refused table's own report has the place of its strength.
        max_harm: That budget.
        check: The name of the check, or the form that all the given replies share. With neither, the rule counts as
            kept by a reply that follows the given one further than the unsteered reply does, or to its end.
        sources: How many of the fit's replies came from where.
        provenance: The model and the library versions behind it.
        table: A digest of the chosen table, by which a changed one is noticed.
        judged: How much of each reply was judged, in words. A report of version 1 doesn't say.
        left_out: How many held-out prompts and questions were not measured, for each reason.

    Examples:
        >>> boost = il.HeadBoost.fit(model, prompts, check=is_french)
        >>> boost.report.harm, boost.report.to_frame()
    """

    format: ClassVar[str] = "instrlens.fit_report"
    format_version: ClassVar[int] = 2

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

    @property
    def harm(self) -> float | None:
        """The share of right answers that the chosen table loses, or its rise in unsound replies if that is more.

        It is None if no table was chosen, or if the questions can show no loss.
        """
        is_known = self.chosen is not None and self.sees_losses
        return self.tried[self.chosen or 0].harm(self.unsteered) if is_known else None

    @property
    def is_within_budget(self) -> bool:
        """Whether the last strength that was tried does no more harm than `max_harm`."""
        return bool(self.tried) and self.tried[-1].harm(self.unsteered) <= self.max_harm

    @property
    def least_harmful(self) -> int | None:
        """The place in `tried` of the strength that helps with the least harm. None if none helps."""
        helping = [at for at, tried in enumerate(self.tried) if self.helps(tried)]
        return min(helping, key=lambda at: self.tried[at].harm(self.unsteered), default=None)

    @property
    def sees_losses(self) -> bool:
        """Whether the unsteered model answers enough questions rightly for a loss of them to show."""
        return sum(self.unsteered.right) >= FEWEST_RIGHT

    @property
    def blind_spot(self) -> str:
        """What to tell a user if it doesn't."""
        return (
            f"The unsteered model answers only {sum(self.unsteered.right)} of {len(self.unsteered.right)} questions "
            "rightly under this instruction, so the table's harm is not known. Pass questions= that it can answer, as "
            "in {'Who wrote Hamlet?': 'Shakespeare'}."
        )

    def helps(self, tried: ScaleResult) -> bool:
        """Whether a strength removes enough of the unsteered failures to keep the rule.

        Args:
            tried: One of `tried`. If the rule itself was not measured, the whole table counts as a help.

        Returns:
            Whether it does so in the mean, and on the held-out prompts alone if several of those failed.
        """
        before = self.unsteered.keeping
        if (self.check is None or before is None) and tried.scale == 1:
            return True
        if before is None or tried.keeping is None:
            return False
        failures = self.unsteered.kept.count(False)
        if failures >= FEWEST_FAILURES and failures - tried.kept.count(False) < LEAST_GAIN * failures:
            return False
        return tried.keeping - before >= LEAST_GAIN * (1 - before)

    def _measures(self, tried: ScaleResult) -> dict[str, list[bool]]:
        kept = "rule kept" if self.check else "follows your reply"
        measures = {
            f"{kept}, on held-out prompts": tried.kept,
            "rule kept, on the questions": tried.kept_on_questions,
            "right answers": tried.right,
            "loops, recites or is broken": tried.unsound,
            "cut off": [verdict == "cut_off" for verdict in tried.verdicts],
        }
        return {name: values for name, values in measures.items() if values}

    def to_frame(self) -> pd.DataFrame:
        """A row for each strength and measure: its rate and its change from unsteered, with 95% intervals."""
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
        """Each measure against each strength, as text."""
        frame = self.to_frame()
        cells = [f"{row.count}/{row.n} [{row.low:.0%}, {row.high:.0%}]" for row in frame.itertuples()]
        labels = [self._label(row.scale, row.chosen) for row in frame.itertuples()]
        shown = frame.assign(cell=cells, label=labels)
        table = shown.pivot_table("cell", "measure", "label", aggfunc="first", sort=False)
        return table.rename_axis(index=None, columns=None)

    def _opening(self) -> list[str]:
        sources = ", ".join(f"{count} {source}" for source, count in self.sources.items())
        judged = (
            f"The rule is judged by {self.check}."
            if self.check
            else "Pass check= to measure the rule itself."
        )
        lines = [f"A fit on {self.provenance.model}. Replies: {sources}. {judged}"]
        lines += [f"Requests {reason} are not counted: {count}." for reason, count in self.left_out.items()]
        if self.check and (count := self.unsteered.verdicts.count("not_applicable")):
            lines.append(f"The rule doesn't apply to {count} of the {len(self.unsteered.verdicts)} requests.")
        judging = f", judging {self.judged}" if self.judged else ""
        return [*lines, f"On requests that it didn't learn from{judging}, with 95% intervals:"]

    def _finding(self) -> str:
        return "\n".join([*self._opening(), self._rates.to_string(col_space=21), self._verdict()])

    def _summary_html(self) -> str:
        table = text_table(["", *self._rates.columns], self._rates.itertuples())
        opening = escape(" ".join(self._opening()))
        notes = escape("".join(f"\n{note}" for note in model_notes(self)))
        return f"<p>{opening}</p>{table}<p><b>{escape(self._verdict())}</b>{notes}</p>"

    @staticmethod
    def _label(scale: float, is_chosen: bool) -> str:
        return "unsteered" if not scale else f"table × {scale:g}{' (chosen)' if is_chosen else ''}"

    def _verdict(self) -> str:
        budget = f"{self.max_harm:.0%}"
        if self.chosen is not None and not self.sees_losses:
            return self.blind_spot
        if self.chosen is not None:
            changes = np.subtract(self.tried[self.chosen].right, self.unsteered.right, dtype=float)
            low, high = difference_interval(changes, seed=0)
            return (
                f"Right answers change by {100 * changes.mean():+.0f} points ({100 * low:+.0f} to "
                f"{100 * high:+.0f}). The harm is {max(self.harm or 0, 0):.0%}, of a budget of {budget}."
            )
        if not self.tried and self.unsteered.keeping != 1:
            return FitError.NOTHING_LEARNT
        if not self.tried:
            return "The unsteered model keeps the rule every time. Give prompts on which it fails, and hold out more."
        if self.least_harmful is None:
            return (
                "No table helps. Give more prompts, or more steps. Solved examples in the prompt, or a larger model, "
                "may serve better."
            )
        harm = self.tried[self.least_harmful].harm(self.unsteered)
        return (
            f"No table both helps and stays within the budget of {budget} harm: the least that one does is "
            f"{harm:.0%}. Solved examples in the prompt, or a larger model, may serve better. To accept the "
            f"cost, pass max_harm={np.ceil(100 * harm) / 100:g} or more. If the rule should leave everyday "
            "questions alone, pass preserve=True. If it forbids their answers, or changes their language, pass "
            "questions= of your own."
        )

    def _unsound_note(self, tried: ScaleResult) -> str:
        """Why a point above the budget's line may be over the budget all the same."""
        rise = (sum(tried.unsound) - sum(self.unsteered.unsound)) / len(tried.unsound)
        return f", {np.mean(tried.unsound):.0%} unsound" if rise > self.max_harm else ""

    def plot(self) -> Figure:
        """The trade-off: the rule kept against right answers, at each strength, with the budget."""
        points = [*self.tried, self.unsteered]
        names = [
            self._label(one.scale, at == self.chosen) + self._unsound_note(one)
            for at, one in enumerate(points)
        ]
        right = np.array([np.mean(one.right) for one in points])
        low, high = wilson([sum(one.right) for one in points], len(self.unsteered.right))
        keeping = [one.keeping or 0 for one in points]
        figure = Figure()
        figure.add_scatter(
            x=keeping,
            y=right,
            error_y={"array": high - right, "arrayminus": right - low, "thickness": 1},
            text=names,
            textposition=[*islice(cycle(CORNERS), len(self.tried)), "middle right"],
            cliponaxis=False,
            mode="markers+text",
            marker={"color": colour(0), "size": 10},
            name="a strength, with its 95% interval",
            customdata=np.stack([low, high], axis=1).tolist(),
            hovertemplate="<b>%{text}</b><br>rule kept: %{x:.0%}<br>right answers: %{y:.0%}<br>"
            "95% interval: %{customdata[0]:.0%} to %{customdata[1]:.0%}<extra></extra>",
        )
        figure.add_scatter(
            x=[-0.05, 1.15],
            y=[right[-1] * (1 - self.max_harm)] * 2,
            mode="lines",
            line={"color": MARK, "dash": "dash"},
            name=f"the budget, {self.max_harm:.0%} fewer right answers",
            hovertemplate="fewest right answers within the budget: %{y:.0%}<extra></extra>",
        )
        ticks = {"tickformat": ".0%", "tickvals": np.linspace(0, 1, 6)}
        kept = "rule kept" if self.check else "follows your reply"
        note = " (not measured: no prompt was held out)" if self.unsteered.keeping is None else ""
        figure.update_xaxes(ticks, title=kept + note, range=(-0.05, 1.15))
        figure.update_yaxes(ticks, title="right answers", range=(-0.1, 1.1))
        title = f"{short_name(self.provenance.model)}: what the table gains and costs"
        return styled(figure, title)
