"""Why does a rule fail? Ask the model again with one thing changed, and see whether that mends the reply.

1. Sample each rule's failures, from as many chats as there are.
2. Keep those that the model reproduces. A log may come from another model, or from sampling.
3. Try each change on those. The control, which means nothing, shows how many are mended by chance.
4. If a change mends more, see how often the model keeps the rule anyway, in a random draw of the turns that it alters.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from instrlens.auditing.log import Log
from instrlens.auditing.records import (
    CONTROL,
    FAILURES,
    NO_BROKEN_REPLIES,
    NO_HISTORY,
    REMINDER,
    UNCHANGED,
    UNTRIED,
    WITHOUT,
    AuditedTurn,
    Retry,
    RuleAtTurn,
    by_chat,
    failures_of,
)
from instrlens.prompts import JOIN, Chat, Encoded, rule_as_held, with_reminder, with_systems, without_text
from instrlens.results import progress_bar
from instrlens.scoring import NOT_APPLICABLE, Replier, Reply

CONTROL_LINE = "Reference: 4821"
DRAWN_PER_FAILURE = 2  # Turns that are answered unchanged, for each failure that may be sampled.
Asked = tuple[
    str, AuditedTurn, Encoded | None
]  # A rule, a turn, and a prompt for that if there is room for one.


class Failure(NamedTuple):
    """A turn that breaks a rule, with the numbers of the earlier turns of its chat that do."""

    rule: str
    turn: AuditedTurn
    earlier: list[int]


def changes_for(rules: Sequence[str]) -> list[str]:
    """Every change, from the one that says most about a cause to the one that says least."""
    return [NO_BROKEN_REPLIES, *(WITHOUT + rule for rule in rules), NO_HISTORY, REMINDER]


def _sample_failures(
    shuffled: Sequence[AuditedTurn], rules: Sequence[str], max_failures: int
) -> list[Failure]:
    """Up to so many of each rule's. Rules draw in the same order, so that one reply often serves several."""
    sample = []
    for rule in rules:
        failures = failures_of(shuffled, rule)
        taken = Counter[int]()
        rounds = []
        for turn in failures:
            taken[turn.chat] += 1
            rounds.append(taken[turn.chat])
        for at in np.argsort(rounds, kind="stable")[:max_failures]:
            turn = failures[at]
            earlier = [one.number for one in failures if one.chat == turn.chat and one.number < turn.number]
            sample.append(Failure(rule, turn, earlier))
    return sample


def retry(log: Log, replier: Replier, max_failures: int, seed: int) -> None:
    """Record the model's reply to a sample of the failures under each change, and to some turns unchanged."""
    rules = list(log.scorers)
    turns = log.in_order()
    shuffled = [turns[at] for at in np.random.default_rng(seed).permutation(len(turns))]
    failures = _sample_failures(shuffled, rules, max_failures)
    replies: dict[str, Reply] = {}  # By the prompt's text.

    def answers(asked: Sequence[Asked]) -> list[tuple[RuleAtTurn, Retry]]:
        """Each reply with its verdict, beside the record that it belongs to."""
        usable = [(rule, turn, prompt) for rule, turn, prompt in asked if prompt]
        log.left_out[UNTRIED] += len(asked) - len(usable)
        new = {prompt.text: prompt for *_, prompt in usable if prompt.text not in replies}
        replies.update(zip(new, replier.write(list(new.values())), strict=True))
        answered = [(rule, turn, replies[prompt.text]) for rule, turn, prompt in usable]
        return [
            (turn.rules[rule], Retry(reply.text, log.verdict(rule, turn, reply)))
            for rule, turn, reply in answered
        ]

    def unchanged(rule: str, turn: AuditedTurn) -> Asked:
        return rule, turn, replier.encode(log.prompt(turn))

    for rule, turn, _ in failures:
        if not turn.is_logged:
            turn.rules[rule].retries[UNCHANGED] = Retry(turn.reply, turn.rules[rule].verdict)
    changes = [CONTROL, *changes_for(rules)]
    with progress_bar(None, len(changes) + 2, "step", replier.progress) as bar:
        for record, found in answers([unchanged(rule, turn) for rule, turn, _ in failures if turn.is_logged]):
            record.retries[UNCHANGED] = found
        bar.update()
        reproduced = [(one, log.prompt(one.turn)) for one in failures if is_reproduced(one.turn, one.rule)]
        for change in changes:
            asked = []
            for failure, chat in reproduced:
                messages = _changed(log, chat, failure, change)
                if messages != chat.messages:
                    asked.append((failure.rule, failure.turn, replier.encode_changed(chat, messages)))
            for record, found in answers(asked):
                record.retries[change] = found
            bar.update()
        for rule, change in product(rules, changes_for(rules)):
            drawn = _draw(shuffled, rule, change, DRAWN_PER_FAILURE * max_failures)
            for record, found in answers([unchanged(rule, turn) for turn in drawn if turn.is_logged]):
                record.anyway[change] = found.verdict
            for record in (turn.rules[rule] for turn in drawn if not turn.is_logged):
                record.anyway[change] = record.verdict
        bar.update()


def _draw(shuffled: Sequence[AuditedTurn], rule: str, change: str, size: int) -> list[AuditedTurn]:
    """If a change mends more than the control, so many turns that it alters. If the model wrote them all, all."""
    altered = altered_by(change, shuffled, rule) if gains_by_chat(shuffled, rule, change).sum() > 0 else []
    return altered[:size] if any(turn.is_logged for turn in altered) else altered


def gains_by_chat(turns: Sequence[AuditedTurn], rule: str, change: str) -> Float[np.ndarray, " chat"]:
    """In each chat that had both, how many more failures a change mends than the control does."""
    records = [(turn.chat, turn.rules[rule]) for turn in turns]
    return by_chat(
        (chat, record.is_mended_by(change) - record.is_mended_by(CONTROL))
        for chat, record in records
        if change in record.retries and CONTROL in record.retries
    )[:, 0]


def altered_by(change: str, turns: Sequence[AuditedTurn], rule: str) -> list[AuditedTurn]:
    """The turns under a rule whose prompts a change would alter, whether they keep the rule or not."""
    covered = [turn for turn in turns if turn.rules[rule].verdict != NOT_APPLICABLE]
    if change == NO_HISTORY:
        first = min(turn.number for turn in turns)
        return [turn for turn in covered if turn.number > first]
    if change == NO_BROKEN_REPLIES:
        latest_first = sorted(failures_of(turns, rule), key=lambda turn: -turn.number)
        firsts = {turn.chat: turn.number for turn in latest_first}
        return [turn for turn in covered if turn.number > firsts.get(turn.chat, np.inf)]
    if change.startswith(WITHOUT):
        return [turn for turn in covered if turn.rules[change.removeprefix(WITHOUT)].is_in_prompt]
    return covered


def is_reproduced(turn: AuditedTurn, rule: str) -> bool:
    """Whether the model's own greedy reply breaks the rule too."""
    retries = turn.rules[rule].retries
    return UNCHANGED in retries and retries[UNCHANGED].verdict in FAILURES


def _changed(log: Log, chat: Chat, failure: Failure, change: str) -> Sequence[Mapping[str, Any]]:
    """A failure's messages under a change. They are its own if the change finds nothing to alter."""
    rule, turn, earlier = failure
    if change == CONTROL:
        return with_systems(chat, lambda text: text + JOIN + CONTROL_LINE)
    if change == NO_BROKEN_REPLIES:
        return log.prompt(turn, without=earlier).messages
    if change == NO_HISTORY:
        return log.prompt(turn, without=range(log.n_examples + 1, turn.number)).messages
    if change == REMINDER:
        return with_reminder(chat, rule).messages
    other = change.removeprefix(WITHOUT)
    messages = with_systems(chat, partial(without_text, other))
    return messages if rule_as_held(Chat(messages), rule) else chat.messages
