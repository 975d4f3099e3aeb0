"""Is a rule kept less often than in an earlier audit?"""

from collections.abc import Mapping, Sequence
from itertools import groupby

import numpy as np
import pandas as pd

from instrlens.auditing.causes import LEVEL
from instrlens.auditing.records import AuditedTurn, passes_by_chat
from instrlens.errors import InputError
from instrlens.stats import Counts, change_over_chats, change_p, holm, rate_over_chats

Chats = list[list[AuditedTurn]]


def matched(
    rules: Sequence[str], checks: Sequence[str], old_rules: Sequence[str], old_checks: Sequence[str]
) -> dict[str, str | None]:
    """Each rule's own in the baseline. It has the same text or, if it was reworded, the same place and named check."""
    matches: dict[str, str | None] = {rule: rule if rule in old_rules else None for rule in rules}
    if len(rules) == len(old_rules):
        for rule, check, old, old_check in zip(rules, checks, old_rules, old_checks, strict=False):
            if matches[rule] is None and old not in rules and check == old_check != "<lambda>":
                matches[rule] = old
    if not any(matches.values()):
        raise InputError("The baseline has none of these rules. Audit it again with them.")
    return matches


def changes(
    before: Sequence[AuditedTurn], after: Sequence[AuditedTurn], matches: Mapping[str, str | None]
) -> pd.DataFrame:
    """The table of `Audit.against`."""
    old_chats = _by_requests(before)
    new_chats = _by_requests(after)
    paired = list(map(_requests, old_chats)) == list(map(_requests, new_chats))
    rows = []
    for rule, old_rule in matches.items():
        old = _counts(old_chats, old_rule)
        new = _counts(new_chats, rule)
        rates = rate_over_chats(old)[0], rate_over_chats(new)[0]
        p = change_p(old, new, paired=paired, seed=0)
        rows.append((rule, old_rule, *rates, *change_over_chats(old, new, paired=paired), p))
    frame = pd.DataFrame(rows, columns="rule baseline_rule before after change low high p".split())
    frame["p"] = holm(frame["p"].to_numpy())
    return frame.assign(paired=paired, is_worse=(frame["change"] < 0) & (frame["p"] < LEVEL))


def _by_requests(turns: Sequence[AuditedTurn]) -> Chats:
    """The chats in an order that doesn't depend on the log's."""
    return sorted((list(own) for _, own in groupby(turns, key=lambda turn: turn.chat)), key=_requests)


def _requests(chat: Sequence[AuditedTurn]) -> list[str]:
    return [turn.request for turn in chat]


def _counts(chats: Chats, rule: str | None) -> Counts:
    """A row for every chat, even one where the rule never applies."""
    return np.array([passes_by_chat(chat, rule).sum(axis=0) if rule else np.zeros(2) for chat in chats])
