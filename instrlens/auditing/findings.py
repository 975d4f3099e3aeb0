"""What an audit says of one rule, in plain words: how often it is kept, why not, and what to do next."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from instrlens.auditing.causes import best_of, mendings
from instrlens.auditing.records import (
    FAILURES,
    NO_BROKEN_REPLIES,
    NO_HISTORY,
    REMINDER,
    WITHOUT,
    AuditedTurn,
    failures_of,
    passes_by_chat,
)
from instrlens.results import counted
from instrlens.scoring import CUT_OFF, NOT_APPLICABLE, PASSES, UNSOUND
from instrlens.stats import rate_over_chats

# For each change: what is done, and what it shows if it mends the failures.
_MEANINGS = {
    NO_BROKEN_REPLIES: (
        "the earlier replies that broke it taken out",
        "The model copies its earlier replies",
    ),
    NO_HISTORY: ("no history", "The history outweighs the rule"),
    REMINDER: ("the rule said again before the reply", "The rule doesn't carry from the system prompt"),
}


class Rate(NamedTuple):
    """A row of `Audit.rates`."""

    passes: int
    fails: int
    cut_off: int
    not_applicable: int
    rate: float
    low: float
    high: float


class Step(NamedTuple):
    """What to do next, in a sentence and as code."""

    advice: str
    code: str


_ADD_MODEL = Step("Ask a model why.", "il.audit(chats, rules, model=model)")
_REGENERATE = Step(
    "Use the model that wrote the log, or audit this one's own replies.",
    "il.audit(chats, rules, model=model, regenerate=True)",
)


class Finding:
    """All that is said of one rule, from the records of all turns.

    Attributes:
        n_lacking: Turns whose system prompt lacks the rule.
        failures: The turns that break it. Those that the best change mends come first.
        mendings: The control, and each change that was tried.
        best: The cause or, if none is shown, the change that mends most.
    """

    def __init__(
        self, turns: Sequence[AuditedTurn], rule: str, rules: Sequence[str], *, has_model: bool
    ) -> None:
        self.rule = rule
        self.has_model = has_model
        self.rate = rate_row(turns, rule)
        self.n_lacking = sum(not turn.rules[rule].is_in_prompt for turn in turns)
        self.mendings = mendings(turns, rule, rules)
        self.best = best_of(self.mendings)
        self.failures = failures_of(turns, rule)
        if best := self.best:
            self.failures.sort(key=lambda turn: not turn.rules[rule].is_mended_by(best.change))

    @property
    def n_applicable(self) -> int:
        """To how many turns the rule applies."""
        return self.rate.passes + self.rate.fails + self.rate.cut_off

    @property
    def is_nowhere(self) -> bool:
        """Whether every turn's system prompt lacks the rule."""
        return self.n_lacking == self.n_applicable + self.rate.not_applicable > 0

    @property
    def how_often(self) -> str:
        """The rate, and the turns that are counted apart."""
        passes, _, cut_off, not_applicable, rate, low, high = self.rate
        if self.is_nowhere:
            return "It is in no chat's system prompt. Copy its text from there exactly."
        kept = f"Kept in {passes:,} of {counted(self.n_applicable, 'turn')}: {rate:.0%} ({low:.0%} to {high:.0%})."
        unsound = sum(turn.rules[self.rule].verdict in UNSOUND for turn in self.failures)
        apart = {
            "Replies that loop, recite or are broken": unsound,
            "Replies that were cut off": cut_off,
            "Turns where it doesn't apply": not_applicable - self.n_lacking,
            "Turns whose system prompt lacks it": self.n_lacking,
        }
        counts = [f"{words}: {count:,}." for words, count in apart.items() if count]
        return " ".join([kept if self.n_applicable else "It applies to no turn.", *counts])

    @property
    def why(self) -> str:
        """The cause and the evidence for it, or why none is known."""
        if not self.mendings and not self.has_model:
            return "Not known without a model."
        if not self.mendings:
            return "Not known, as no failure was tried again."
        control = self.mendings[0]
        n_reproduced = control.sampled - control.not_reproduced
        if not n_reproduced:
            return f"Not known, as this model reproduces no logged failure, of {control.sampled} tried."
        failures = counted(n_reproduced, "failure")
        apart = (
            f" This model doesn't reproduce {control.not_reproduced} more." if control.not_reproduced else ""
        )
        if len(self.mendings) == 1:
            return f"Not known, as no change was tried on {failures}.{apart}"
        if self.best is None:
            return f"Not known, as no change mends any of {failures}.{apart}"
        evidence = (
            f"with {describe_change(self.best.change)}, it is kept in {self.best.mended} of {failures} "
            f"({self.best.low:.0%} to {self.best.high:.0%}), and with a change that means nothing in {control.mended}"
        )
        if math.isnan(self.best.p):
            return (
                f"Not known. At best, {evidence}. The run ended before that was tested against chance.{apart}"
            )
        if not self.best.is_cause:
            is_usual = self.best.anyway > max(self.best.low, 0.5)
            anyway = (
                f", since the model keeps it in {self.best.anyway:.0%} of turns anyway" if is_usual else ""
            )
            return f"Not known. At best, {evidence}. That could be chance{anyway}.{apart}"
        _, meaning = _MEANINGS.get(self.best.change, ("", "Another rule gets in its way"))
        return f"{meaning}: {evidence}.{apart}"

    @property
    def next_step(self) -> Step:
        """What to do about the failures."""
        if not self.has_model:
            return _ADD_MODEL
        if self.mendings and self.mendings[0].sampled == self.mendings[0].not_reproduced:
            return _REGENERATE
        if self.best and self.best.is_cause and self.best.change.startswith(WITHOUT):
            other = self.best.change.removeprefix(WITHOUT)
            code = f"il.audit(chats, rules, model=model, without={other!r})"
            return Step("Reword the other rule or drop it, and audit the edited prompt.", code)
        code = f"il.fix(model, chats, rules, rule={self.rule!r})"
        return Step("Compare the repairs on your chats. The command for that is instrlens fix.", code)


def rate_row(turns: Sequence[AuditedTurn], rule: str) -> Rate:
    """A rule's counts and its rate on some turns."""
    verdicts = Counter(turn.rules[rule].verdict for turn in turns)
    n_fails = sum(verdicts[one] for one in FAILURES)
    counts = verdicts[PASSES], n_fails, verdicts[CUT_OFF], verdicts[NOT_APPLICABLE]
    return Rate(*counts, *rate_over_chats(passes_by_chat(turns, rule)))


def describe_change(change: str) -> str:
    """What a change does, as words that can follow "with"."""
    if change.startswith(WITHOUT):
        return f"{change.removeprefix(WITHOUT)!r} taken out"
    return _MEANINGS.get(change, ("a change that means nothing",))[0]
