"""Which change to name as a rule's cause, from the replies that `retrying` recorded.

Any change to a prompt mends some failures by chance. So a change is a cause only if both of these hold:

1. It mends more than the control does, by a test that flips the signs of whole chats, at 5% after Holm's correction.
2. It mends a larger share than the rule's own rate, which is what another throw of the dice would give.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from instrlens.auditing.records import CONTROL, REMINDER, UNCHANGED, AuditedTurn, by_chat, passes_by_chat
from instrlens.auditing.retrying import changes_for, is_reproduced
from instrlens.stats import holm, paired_p, rate_over_chats

LEVEL = 0.05


@dataclass(frozen=True)
class Mending:
    """What one change does for one rule. `Audit.causes` describes the fields."""

    rule: str
    change: str
    sampled: int
    not_reproduced: int
    tried: int
    mended: int
    share: float
    low: float
    high: float
    p: float
    is_cause: bool = False


def mendings(turns: Sequence[AuditedTurn], rule: str, rules: Sequence[str]) -> list[Mending]:
    """The control, and then each change that was tried on a rule's failures. It is empty if none was sampled."""
    sampled = [turn for turn in turns if UNCHANGED in turn.rules[rule].retries]
    reproduced = [turn for turn in sampled if is_reproduced(turn, rule)]

    def measure(change: str) -> Mending:
        mended = by_chat((turn.chat, turn.rules[rule].is_mended_by(change)) for turn in reproduced)
        tried = [(turn.chat, turn.rules[rule]) for turn in reproduced if change in turn.rules[rule].retries]
        gains = by_chat(
            (chat, one.is_mended_by(change) - one.is_mended_by(CONTROL))
            for chat, one in tried
            if CONTROL in one.retries
        )[:, 0]
        p = paired_p(gains, seed=0) / 2 if gains.sum() > 0 else 1.0
        counts = len(sampled), len(sampled) - len(reproduced), len(tried), int(mended[:, 0].sum())
        return Mending(rule, change, *counts, *rate_over_chats(mended), np.nan if change == CONTROL else p)

    found = [
        one for one in map(measure, [CONTROL, *changes_for(rules)]) if one.tried or one.change == CONTROL
    ]
    rate, _, _ = rate_over_chats(passes_by_chat(turns, rule))
    return [
        replace(one, p=float(p), is_cause=bool(p < LEVEL and one.mended > rate * one.tried))
        for one, p in zip(found, holm(np.array([one.p for one in found])), strict=True)
        if sampled
    ]


def leading(found: Sequence[Mending]) -> Mending | None:
    """The cause that mends most, or else the change that does. A reminder mends much, so other causes come first."""
    helpful = [one for one in found if one.change != CONTROL and one.mended]
    return max(
        helpful,
        key=lambda one: (one.is_cause, one.is_cause and one.change != REMINDER, one.mended),
        default=None,
    )
