"""What an audit records of each turn. All its tables are worked out from these."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from instrlens.scoring import FAILS, NOT_APPLICABLE, PASSES, UNSOUND
from instrlens.stats import Counts

FAILURES = (FAILS, *UNSOUND)

# The changes under which a failure is tried again.
UNCHANGED = "unchanged"
CONTROL = "control"
NO_BROKEN_REPLIES = "no broken replies"
NO_HISTORY = "no history"
REMINDER = "reminder"
WITHOUT = "without: "  # Another rule's text follows.

# Why something is left out.
NO_REPLY = "no_reply"
TOO_LONG = "too_long"
REPEATED = "repeated"
NO_TURN = "no_turn"
UNTRIED = "untried"
_LEFT_OUT = {
    NO_REPLY: "Turns left out, as they have no reply: {}. A model can answer them.",
    TOO_LONG: "Turns left out, as the context has no room for a reply: {}. Shorten them, or lower any max_new_tokens.",
    REPEATED: "Rows that are only the start of another row, and are counted with it: {}.",
    NO_TURN: "Chats that end in a call of a tool or have no request, and so end with no reply to judge: {}.",
    UNTRIED: "Prompts left out of causes and sentences, as they are too long or lack the text that is steered: {}.",
}


@dataclass(frozen=True)
class Retry:
    """Another reply to a turn, and its verdict under one rule."""

    reply: str
    verdict: str


@dataclass(kw_only=True)
class RuleAtTurn:
    """How one rule fares at one turn.

    Attributes:
        verdict: What is said of the reply, such as "passes", "fails" or "not_applicable".
        is_in_prompt: The system turn has the rule. If not, it doesn't apply.
        retries: If this failure was sampled, the model's reply under each change that alters the prompt.
        pull: The reply's log-probability, less that with the rule taken out, in nats.
        anyway: For each change that drew this turn to compare with, the verdict on the model's unchanged reply.
    """

    verdict: str
    is_in_prompt: bool = True
    retries: dict[str, Retry] = field(default_factory=dict)
    pull: float | None = None
    anyway: dict[str, str] = field(default_factory=dict)

    def is_mended_by(self, change: str) -> bool:
        """Whether the model keeps the rule under a change."""
        return change in self.retries and self.retries[change].verdict == PASSES


@dataclass(kw_only=True)
class AuditedTurn:
    """One reply.

    Attributes:
        chat: Its chat's place in the list, from 0.
        number: Its turn, from 1.
        request: The user's last message.
        is_logged: It comes from the log, and not from the model.
        is_cut_off: It was stopped before its writer ended it.
        rules: How each rule fares, by its text.
        n_tokens: How many tokens it has, if the model has read it.
        effects: The reply's log-probability, less that with each sentence of the system prompt taken out.
        origin: The file and line that hold it, if it was read from one.
    """

    chat: int
    number: int
    request: str
    reply: str
    is_logged: bool
    is_cut_off: bool
    rules: Mapping[str, RuleAtTurn]
    n_tokens: int | None = None
    effects: dict[str, float] = field(default_factory=dict)
    origin: str = ""


def by_chat(values: Iterable[tuple[int, float]]) -> Counts:
    """From a chat and a value for each turn, to the sum and the number of values in each chat."""
    chats = defaultdict(list)
    for chat, value in values:
        chats[chat].append(value)
    return np.array([[sum(own), len(own)] for own in chats.values()], dtype=float).reshape(-1, 2)


def passes_by_chat(turns: Iterable[AuditedTurn], rule: str) -> Counts:
    """Each chat's passes, among its turns to which the rule applies."""
    verdicts = ((turn.chat, turn.rules[rule].verdict) for turn in turns)
    return by_chat((chat, verdict == PASSES) for chat, verdict in verdicts if verdict != NOT_APPLICABLE)


def failures_of(turns: Iterable[AuditedTurn], rule: str) -> list[AuditedTurn]:
    """The turns that break a rule. One that was cut off is counted apart."""
    return [turn for turn in turns if turn.rules[rule].verdict in FAILURES]


def describe_left_out(left_out: Mapping[str, int]) -> list[str]:
    """A line for each reason."""
    return [
        _LEFT_OUT[reason].format(f"{count:,}") for reason, count in left_out.items() if reason in _LEFT_OUT
    ]
