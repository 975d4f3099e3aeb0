"""What `diagnose` returns."""

from dataclasses import asdict, dataclass
from typing import ClassVar

import pandas as pd
from plotly.graph_objects import Figure
from plotly.subplots import make_subplots

from instrlens.results import (
    Provenance,
    Result,
    colour,
    short_name,
    shortened,
    styled,
    text_table,
    wrapped,
)
from instrlens.scoring import CUT_OFF, FAILS, NOT_APPLICABLE, PASSES, describe_limit

NO_DROP = (PASSES, NOT_APPLICABLE, CUT_OFF)  # A reply that was cut off can't be judged either way.
SIGNS = {PASSES: ("✓", "circle"), NOT_APPLICABLE: ("–", "circle-open"), CUT_OFF: ("…", "diamond-open")}
DROPPED = "✗", "x"
WEAK_PULL = 1.0  # In nats. Below it, a reply is about as likely without the rule.


@dataclass(frozen=True)
class RuleAtTurn:
    """How one rule fares at one turn.

    Attributes:
        verdict: What is said of the model's reply, such as "passes", "fails" or "not_applicable".
        attention: The share of attention on the rule, as the mean of layers, heads and the reply's tokens.
        pull: The reply's log-probability, less that with the rule taken out, in nats.
        given_passes: Whether the chat's own reply passes. None if it has none, that was cut off, or the rule
            doesn't apply.
        passes_alone: At the turn where the rule is first dropped, whether it is kept with no history.
    """

    verdict: str
    attention: float
    pull: float
    given_passes: bool | None
    passes_alone: bool | None


@dataclass(frozen=True)
class DiagnosedTurn:
    """One turn of a diagnosis.

    Attributes:
        request: The message that is answered.
        reply: The model's greedy reply.
        n_tokens: How many tokens that has.
        is_cut_off: It was stopped before the model ended it.
        given: The chat's own reply, if it has one.
        alone: The model's reply with no history, if a rule is first dropped here.
        rules: How each rule fares, by its text.
    """

    request: str
    reply: str
    n_tokens: int
    is_cut_off: bool
    given: str | None
    alone: str | None
    rules: dict[str, RuleAtTurn]


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis(Result):
    """Each rule of a system prompt at each turn of one chat. Nothing is sampled, so its values have no interval.

    Attributes:
        rules: The rules' texts.
        turns: Each turn's `request` and `reply`, and in `rules` each rule's `verdict`, `attention` and `pull`.
        max_new_tokens: So many tokens of each reply were judged. None if replies were read to their end.
        provenance: The model and the library versions behind it.
        partial: Ctrl-C or an error ended the run, and this holds only the first turns.
        n_too_long: How many of the chat's last turns were left out, as the context had no room for their replies.

    Examples:
        >>> diagnosis = il.diagnose(model, messages, [il.Rule("Always answer in French.", is_french)])
        >>> diagnosis.dropped, diagnosis.next_step
    """

    format: ClassVar[str] = "instrlens.diagnosis"
    format_version: ClassVar[int] = 2

    rules: list[str]
    turns: list[DiagnosedTurn]
    max_new_tokens: int | None
    provenance: Provenance
    partial: bool = False
    n_too_long: int = 0

    @property
    def dropped(self) -> dict[str, int]:
        """Each rule that the model drops, with the first turn at which it does. Turns count from 1."""
        return {rule: turns[0] for rule in self.rules if (turns := self._failing(rule))}

    @property
    def next_step(self) -> str:
        """What to do about the first rule that is dropped, in a few sentences."""
        dropped = self.dropped
        if not dropped:
            return self._advice_if_kept()
        rule = min(dropped, key=dropped.__getitem__)
        number = dropped[rule]
        here = self.turns[number - 1].rules[rule]
        fit = f"il.HeadBoost.fit(model, chats, check=il.Rule({rule!r}, check)), on a few dozen chats like this one"
        if here.verdict != FAILS:
            return (
                f"The reply at turn {number} is not sound ({here.verdict}), whatever the rules. Read it, and check "
                "the chat's format."
            )
        if any(turn.rules[rule].given_passes is False for turn in self.turns[: number - 1]):
            return (
                f"An earlier reply in the chat breaks {rule!r}, and models copy their history. Mend that reply and "
                f"diagnose again. If you can't, run {fit}."
            )
        if here.passes_alone:
            return (
                f"With no history the model keeps {rule!r} on the same request, so the history outweighs the rule. "
                f"Run {fit}."
            )
        if here.passes_alone is None and number > 1:
            return (
                f"The model breaks {rule!r} at turn {number}. Its reply to that request alone can't be judged, so "
                "the cause is not known."
            )
        where = (
            "from the first turn" if number == 1 else f"on the request of turn {number} even with no history"
        )
        if max(turn.rules[rule].pull for turn in self.turns) < WEAK_PULL:
            return (
                f"The model breaks {rule!r} {where}, and the rule hardly moves any reply. Reword it, or show an "
                "example of it in the prompt, before you steer."
            )
        return (
            f"The model breaks {rule!r} {where}, though the rule does move its replies. Show an example of the rule on "
            f"such a request, or run {fit}."
        )

    def _advice_if_kept(self) -> str:
        everywhere = [found for turn in self.turns for found in turn.rules.values()]
        if any(found.given_passes is False and found.verdict == PASSES for found in everywhere):
            return (
                "The chat's own replies break a rule that the model's greedy ones keep. Check that they come from "
                "this model, and lower its temperature."
            )
        if any(self._turns_with(rule, CUT_OFF) for rule in self.rules):
            return "Some replies didn't end, so they can't be judged. To judge only their start, pass max_new_tokens."
        return "No rule is dropped in this chat. Try a longer one, or requests that pull against the rules."

    def _failing(self, rule: str) -> list[int]:
        return [
            number for number, turn in enumerate(self.turns, 1) if turn.rules[rule].verdict not in NO_DROP
        ]

    def _turns_with(self, rule: str, verdict: str) -> list[int]:
        return [number for number, turn in enumerate(self.turns, 1) if turn.rules[rule].verdict == verdict]

    def _finding(self) -> str:
        sizes = {"rule": len(self.rules), "turn": len(self.turns)}
        rules, turns = (f"{count} {noun}{'s' * (count != 1)}" for noun, count in sizes.items())
        lines = [
            f"{self.provenance.model}: {rules} over {turns}, judged on {describe_limit(self.max_new_tokens)}"
        ]
        if self.partial:
            lines.append("Partial result: the run ended early, and these are the turns measured until then.")
        if self.n_too_long:
            lines.append(
                f"Left out: {self.n_too_long} of {len(self.turns) + self.n_too_long} turns. From turn "
                f"{len(self.turns) + 1} on, the context has no room for a reply. Shorten the chat, or lower any "
                "max_new_tokens."
            )
        lines += [self._describe(rule) for rule in self.rules if self.turns]
        return "\n".join(lines + ([f"Next step: {self.next_step}"] if self.turns else []))

    def _describe(self, rule: str) -> str:
        failing = self._failing(rule)
        first = self.turns[0].rules[rule]
        number = failing[0] if failing else len(self.turns)
        then = self.turns[number - 1].rules[rule]
        kept = self._turns_with(rule, PASSES)
        finding = (
            "kept at every turn"
            if len(kept) == len(self.turns)
            else f"kept at {len(kept)} of {len(self.turns)} turns"
        )
        finding = f"dropped at turn {number}" if failing else finding
        if len(failing) > 1:
            finding += f", and at {', '.join(map(str, failing[1:]))}"
        for verdict, words in ((NOT_APPLICABLE, "it doesn't apply"), (CUT_OFF, "the reply is cut off")):
            if numbers := self._turns_with(rule, verdict):
                finding += f"; {words} at turn {', '.join(map(str, numbers))}"
        if number == 1:
            return (
                f"{rule!r} is {finding}. At turn 1 its attention is {first.attention:.3f}, and its pull "
                f"{_nats(first.pull)} nats."
            )
        return (
            f"{rule!r} is {finding}. From turn 1 to turn {number} its attention goes from {first.attention:.3f} to "
            f"{then.attention:.3f}, and its pull from {_nats(first.pull)} to {_nats(then.pull)} nats."
        )

    def to_frame(self) -> pd.DataFrame:
        """A row for each rule and turn: whether it is `kept`, its `attention` and `pull`, and the reply."""
        rows = [
            {"rule": rule, "turn": number, "kept": _kept(turn.rules[rule].verdict)}
            | asdict(turn.rules[rule])
            | {"n_tokens": turn.n_tokens, "request": turn.request, "reply": turn.reply}
            for rule in self.rules
            for number, turn in enumerate(self.turns, 1)
        ]
        return pd.DataFrame(rows)

    def _details_html(self) -> str:
        def cell(found: RuleAtTurn) -> str:
            sign, _ = SIGNS.get(found.verdict, DROPPED)
            return f"{sign} {found.verdict}\nattention {found.attention:.3f}\npull {_nats(found.pull)}"

        rows = [
            (number, shortened(turn.request), shortened(turn.reply), *map(cell, turn.rules.values()))
            for number, turn in enumerate(self.turns, 1)
        ]
        return text_table(["turn", "request", "the model's reply", *self.rules], rows)

    def plot(self) -> Figure:
        """Each rule's verdicts, attention and pull by turn. Hover to read the reply."""
        heights = [0.08 * len(self.rules) + 0.04, 0.4, 0.4]
        figure = make_subplots(3, 1, shared_xaxes=True, row_heights=heights, vertical_spacing=0.05)
        numbers = list(range(1, len(self.turns) + 1))
        for index, rule in enumerate(self.rules):
            found = [turn.rules[rule] for turn in self.turns]
            notes = [
                f"<b>{wrapped(rule)}</b><br>turn {number}: {one.verdict}, attention {one.attention:.3f}, "
                f"pull {_nats(one.pull)} nats<br>{wrapped(turn.reply)}"
                for number, one, turn in zip(numbers, found, self.turns, strict=True)
            ]
            symbols = [SIGNS.get(one.verdict, DROPPED)[1] for one in found]
            values = [
                [f"rule {index + 1}"] * len(found),
                [one.attention for one in found],
                [one.pull for one in found],
            ]
            for row, series in enumerate(values, 1):
                figure.add_scatter(
                    x=numbers,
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
            f"{short_name(self.provenance.model)}: each rule by turn",
            "● the reply keeps the rule, ✖ it doesn't, ○ the rule doesn't apply, ◇ the reply is cut off",
            height=620 + 45 * len(self.rules),
            hoverlabel_align="left",
            legend_orientation="v",
        )


def _kept(verdict: str) -> bool | None:
    return None if verdict == NOT_APPLICABLE else verdict == PASSES


def _nats(pull: float) -> str:
    """Adding zero takes the sign off a pull that rounds to it."""
    return f"{round(pull, 1) + 0.0:.1f}"
