"""Which change to name as a rule's cause, from the replies that `retrying` recorded.

Any change to a prompt mends some failures by chance. So a change is a cause only if both of these hold:

1. It mends more than the control does, by a test that flips the signs of whole chats.
2. It mends a larger share than is kept anyway among the turns that it alters, by Fisher's test. That share is what
   another throw of the dice would give, and a large change may be one where the control is not.

The larger of the two p-values must be below 5%, after Holm's correction over the rule's changes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from instrlens.auditing.records import (
    CONTROL,
    NO_BROKEN_REPLIES,
    NO_HISTORY,
    REMINDER,
    UNCHANGED,
    WITHOUT,
    AuditedTurn,
    by_chat,
    failures_of,
    passes_by_chat,
)
from instrlens.auditing.retrying import changes_for, is_reproduced
from instrlens.stats import higher_p, holm, paired_p, rate_over_chats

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
    if not sampled:
        return []

    def measure(change: str) -> Mending:
        mended = by_chat((turn.chat, turn.rules[rule].is_mended_by(change)) for turn in reproduced)
        tried = [turn for turn in reproduced if change in turn.rules[rule].retries]
        p = _p(tried, _altered(turns, rule, change), rule, change) if tried and change != CONTROL else np.nan
        counts = len(sampled), len(sampled) - len(reproduced), len(tried), int(mended[:, 0].sum())
        return Mending(rule, change, *counts, *rate_over_chats(mended), p)

    found = [measure(CONTROL), *(one for one in map(measure, changes_for(rules)) if one.tried)]
    corrected = holm(np.array([one.p for one in found])).tolist()
    return [replace(one, p=p, is_cause=p < LEVEL) for one, p in zip(found, corrected, strict=True)]


def _p(tried: Sequence[AuditedTurn], altered: Sequence[AuditedTurn], rule: str, change: str) -> float:
    """The larger p-value of the two tests."""
    gains = by_chat(
        (turn.chat, turn.rules[rule].is_mended_by(change) - turn.rules[rule].is_mended_by(CONTROL))
        for turn in tried
        if CONTROL in turn.rules[rule].retries
    )[:, 0]
    if gains.sum() <= 0:
        return 1.0
    mended = by_chat((turn.chat, turn.rules[rule].is_mended_by(change)) for turn in tried)
    return max(paired_p(gains, seed=0) / 2, higher_p(mended, passes_by_chat(altered, rule)))


def _altered(turns: Sequence[AuditedTurn], rule: str, change: str) -> Sequence[AuditedTurn]:
    """The turns whose prompts a change would alter, whether they keep the rule or not."""
    if change == NO_HISTORY:
        first = min(turn.number for turn in turns)
        return [turn for turn in turns if turn.number > first]
    if change == NO_BROKEN_REPLIES:
        firsts = {turn.chat: turn.number for turn in reversed(failures_of(turns, rule))}
        return [turn for turn in turns if turn.number > firsts.get(turn.chat, np.inf)]
    if change.startswith(WITHOUT):
        return [turn for turn in turns if turn.rules[change.removeprefix(WITHOUT)].is_in_prompt]
    return turns


def best_of(found: Sequence[Mending]) -> Mending | None:
    """The cause that mends most, or else the change that does. A reminder mends much, so other causes come first."""

    def rank(one: Mending) -> tuple[bool, bool, int]:
        return one.is_cause, one.is_cause and one.change != REMINDER, one.mended

    return max((one for one in found if one.change != CONTROL and one.mended), key=rank, default=None)
