"""Which change to name as a rule's cause, from the replies that `retrying` recorded.

Any change to a prompt mends some failures by chance. So a change is a cause only if both of these hold:

1. It mends more than the control does, by a test that flips the signs of whole chats.
2. It mends a larger share than the model keeps anyway among the turns that it alters, by Fisher's test. That is what
   another throw of the dice would give, and a large change may be one where the control is not.

The larger of the two p-values must be below 5%, after Holm's correction over the rule's changes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from instrlens.auditing.records import (
    CONTROL,
    REMINDER,
    UNCHANGED,
    AuditedTurn,
    by_chat,
)
from instrlens.auditing.retrying import altered_by, changes_for, gains_by_chat, is_reproduced
from instrlens.scoring import PASSES
from instrlens.stats import Counts, higher_p, holm, paired_p, rate_over_chats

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
    anyway: float
    p: float
    is_cause: bool = False


def mendings(turns: Sequence[AuditedTurn], rule: str, rules: Sequence[str]) -> list[Mending]:
    """The control, and then each change that was tried on a rule's failures. It is empty if none was sampled."""
    sampled = [turn for turn in turns if UNCHANGED in turn.rules[rule].retries]
    reproduced = [turn for turn in sampled if is_reproduced(turn, rule)]
    if not sampled:
        return []

    def measure(change: str) -> Mending:
        mended = by_chat((turn.chat, turn.rules[rule].is_mended_by(change)) for turn in reproduced)
        tried = [turn for turn in reproduced if change in turn.rules[rule].retries]
        anyway = _kept_anyway(turns, rule, change)
        p = _p(tried, anyway, rule, change) if tried and change != CONTROL else np.nan
        counts = len(sampled), len(sampled) - len(reproduced), len(tried), int(mended[:, 0].sum())
        return Mending(rule, change, *counts, *rate_over_chats(mended), rate_over_chats(anyway)[0], p)

    found = [measure(CONTROL), *(one for one in map(measure, changes_for(rules)) if one.tried)]
    corrected = holm(np.array([one.p for one in found])).tolist()
    return [replace(one, p=p, is_cause=p < LEVEL) for one, p in zip(found, corrected, strict=True)]


def _p(tried: Sequence[AuditedTurn], anyway: Counts, rule: str, change: str) -> float:
    """The larger p-value of the two tests. It is NaN if the run ended before the second could be made."""
    gains = gains_by_chat(tried, rule, change)
    if gains.sum() <= 0:
        return 1.0
    if not len(anyway):
        return np.nan
    mended = by_chat((turn.chat, turn.rules[rule].is_mended_by(change)) for turn in tried)
    return max(paired_p(gains, seed=0) / 2, higher_p(mended, anyway))


def _kept_anyway(turns: Sequence[AuditedTurn], rule: str, change: str) -> Counts:
    """The model's own passes in each chat, among the turns that were drawn for a change."""
    verdicts = [(turn.chat, turn.rules[rule].anyway.get(change)) for turn in altered_by(change, turns, rule)]
    return by_chat((chat, verdict == PASSES) for chat, verdict in verdicts if verdict)


def best_of(found: Sequence[Mending]) -> Mending | None:
    """The cause that mends most, or else the change that does. A reminder mends much, so other causes come first."""

    def rank(one: Mending) -> tuple[bool, bool, int]:
        return one.is_cause, one.is_cause and one.change != REMINDER, one.mended

    return max((one for one in found if one.change != CONTROL and one.mended), key=rank, default=None)
