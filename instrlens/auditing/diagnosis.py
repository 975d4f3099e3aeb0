"""What `diagnose` returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import pandas as pd
from plotly.graph_objects import Figure
from plotly.subplots import make_subplots

from instrlens.auditing.records import TOO_LONG, AuditedTurn, RuleAtTurn, failures_of
from instrlens.auditing.result import Audit
from instrlens.auditing.views import NATS
from instrlens.results import colour, shortened, styled, text_table, visible, wrapped
from instrlens.scoring import CUT_OFF, NOT_APPLICABLE, PASSES

SIGNS = {PASSES: ("✓", "circle"), NOT_APPLICABLE: ("–", "circle-open"), CUT_OFF: ("…", "diamond-open")}
DROPPED = "✗", "x"
TERMS = (
    f"A rule's pull is the log-probability that the reply loses when the rule is taken out. {NATS} Its attention is "
    "the share, from 0 to 1, that the reply's tokens give it. That is high if it is above the rule's share of the "
    "prompt's length, and so it falls as any chat grows."
)


@dataclass(kw_only=True)
class DiagnosedRule(RuleAtTurn):
    """How one rule fares at one turn of a diagnosis.

    Attributes:
        attention: The share of attention on the rule, as the mean of layers, heads and the reply's tokens.
        given_passes: Whether the chat's own reply passes. None if it has none, that was cut off, or the rule
            doesn't apply.
        passes_alone: If the failure was tried with no history, whether the rule is then kept.
    """

    attention: float | None = None
    given_passes: bool | None
    passes_alone: bool | None


@dataclass(kw_only=True)
class DiagnosedTurn(AuditedTurn):
    """One turn of a diagnosis.

    Attributes:
        given: The chat's own reply, if it has one.
        alone: The model's reply with no history, if that was tried.
    """

    rules: Mapping[str, DiagnosedRule]
    given: str | None
    alone: str | None


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Diagnosis(Audit):
    """An `Audit` of one chat. In its `turns`, each of the `rules` has an `attention` and a `pull` too.

    Attributes:
        n_too_long: How many of the chat's turns were left out, as the context had no room for their replies.

    Examples:
        >>> diagnosis = il.diagnose(model, messages, [il.Rule("Always answer in French.", is_french)])
        >>> diagnosis.dropped, diagnosis.next_step
    """

    format: ClassVar[str] = "instrlens.diagnosis"
    format_version: ClassVar[int] = 4

    turns: Sequence[DiagnosedTurn]
    n_too_long: int = 0

    @classmethod
    def _migrated(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Before version 3, the verdicts were always on the model's replies."""
        turns = super()._migrated(fields).get("turns", [])
        numbered = [{"chat": 0, "number": at, "is_logged": False} | turn for at, turn in enumerate(turns, 1)]
        left_out = {TOO_LONG: fields["n_too_long"]} if fields.get("n_too_long") else {}
        return {"left_out": left_out} | fields | ({"turns": numbered} if turns else {})

    @property
    def dropped(self) -> dict[str, int]:
        """Each rule that is broken, with the first turn at which it is. Turns count from 1."""
        return {rule: turns[0].number for rule in self.rules if (turns := failures_of(self.turns, rule))}

    @property
    def next_step(self) -> str:
        """For each broken rule, why it breaks and what to do."""
        broken = [one for one in self._findings if one.failures]
        steps = ["{!r}: {} {}\n{}".format(one.rule, one.why, *one.next_step) for one in broken]
        return (
            "\n".join(steps)
            or "No rule is broken. Try a longer chat, or requests that pull against the rules."
        )

    def to_frame(self) -> pd.DataFrame:
        """An audit's rows, with whether the rule is `kept`, its `attention` and its `pull`."""
        rows = [
            {
                "chat": turn.chat,
                "turn": turn.number,
                "rule": rule,
                "verdict": found.verdict,
                "reply": turn.reply,
                "kept": None if found.verdict == NOT_APPLICABLE else found.verdict == PASSES,
                "attention": found.attention,
                "pull": found.pull,
                "given_passes": found.given_passes,
                "passes_alone": found.passes_alone,
                "n_tokens": turn.n_tokens,
                "request": turn.request,
            }
            for rule in self.rules
            for turn in self.turns
            for found in [turn.rules[rule]]
        ]
        return pd.DataFrame(rows)

    def _finding(self) -> str:
        lines = [super()._finding(), ""]
        for rule in self.rules:
            turns = [f"turn {turn.number} {_described(turn.rules[rule], ', ')}" for turn in self.turns]
            lines.append(f"{rule!r}: {'; '.join(turns)}")
        return "\n".join([*lines, TERMS])

    def _details_html(self) -> str:
        rows = [
            (
                turn.number,
                shortened(turn.request),
                shortened(visible(turn.reply)),
                *(_described(turn.rules[rule], "\n") for rule in self.rules),
            )
            for turn in self.turns
        ]
        table = text_table(["turn", "request", "reply", *self.rules], rows)
        return f"{super()._details_html()}<h3>Turn by turn</h3><p>{TERMS}</p>{table}"

    def plot(self) -> Figure:
        """Each rule's verdicts, attention and pull by turn. Hover to read the reply."""
        heights = [0.08 * len(self.rules) + 0.04, 0.4, 0.4]
        figure = make_subplots(3, 1, shared_xaxes=True, row_heights=heights, vertical_spacing=0.05)
        for index, rule in enumerate(self.rules):
            found = [turn.rules[rule] for turn in self.turns]
            notes = [
                f"<b>{wrapped(rule)}</b><br>turn {turn.number}: {_described(one, ', ')}<br>{wrapped(turn.reply)}"
                for one, turn in zip(found, self.turns, strict=True)
            ]
            symbols = [SIGNS.get(one.verdict, DROPPED)[1] for one in found]
            values = [
                [f"rule {index + 1}"] * len(found),
                [one.attention for one in found],
                [one.pull for one in found],
            ]
            for row, series in enumerate(values, 1):
                figure.add_scatter(
                    x=[turn.number for turn in self.turns],
                    y=series,
                    mode="markers" if row == 1 else "lines+markers",
                    marker={"color": colour(index), "symbol": symbols, "size": 12 if row == 1 else 9},
                    hovertext=notes,
                    hoverinfo="text",
                    name=f"rule {index + 1}: {wrapped(rule)}",
                    legendgroup=str(index),
                    showlegend=row == 2,
                    row=row,
                    col=1,
                )
        figure.update_yaxes(range=(len(self.rules) - 0.4, -0.6), row=1)
        figure.update_yaxes(title="attention on the rule", rangemode="tozero", row=2)
        figure.update_yaxes(title="pull (nats)", rangemode="tozero", row=3)
        figure.update_xaxes(dtick=1).update_xaxes(title="turn", row=3)
        return styled(
            figure,
            "Each rule by turn",
            "● the reply keeps the rule, ✖ it doesn't, ○ the rule doesn't apply, ◇ the reply is cut off",
            height=620 + 45 * len(self.rules),
            hoverlabel_align="left",
            legend_orientation="v",
        )


def _described(found: DiagnosedRule, between: str) -> str:
    parts = [f"{SIGNS.get(found.verdict, DROPPED)[0]} {found.verdict}"]
    if found.given_passes is False and found.verdict == PASSES:
        parts.append("but the chat's own reply fails")
    if found.passes_alone:
        parts.append("but kept with no history")
    if found.attention is not None:
        parts.append(f"attention {found.attention:.3f}")
    if found.pull is not None:
        # Adding zero takes the sign off a rounded zero.
        parts.append(f"pull {round(found.pull, 1) + 0.0:.1f}")
    return between.join(parts)
