"""Why does a rule fail? Ask the model again with one thing changed, and see whether that mends the reply.

1. Sample each rule's failures, from as many chats as there are.
2. Keep those that the model reproduces. A log may come from another model, or from sampling.
3. Try each change on those. The control, which means nothing, shows how many are mended by chance.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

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
    failures_of,
)
from instrlens.prompts import JOIN, Chat, Encoded, rule_as_held, with_reminder, with_systems, without_text
from instrlens.results import progress_bar
from instrlens.scoring import Replier, Reply

CONTROL_LINE = "Reference: 4821"


class Failure(NamedTuple):
    """A turn that breaks a rule, with the numbers of the earlier turns of its chat that do."""

    rule: str
    turn: AuditedTurn
    earlier: list[int]


def changes_for(rules: Sequence[str]) -> list[str]:
    """Every change, from the one that says most about a cause to the one that says least."""
    return [NO_BROKEN_REPLIES, *(WITHOUT + rule for rule in rules), NO_HISTORY, REMINDER]


def sample_failures(log: Log, max_failures: int, seed: int) -> list[Failure]:
    """Up to so many of each rule's. Rules draw in the same order, so that one reply often serves several."""
    turns = log.in_order()
    shuffled = [turns[at] for at in np.random.default_rng(seed).permutation(len(turns))]
    sample = []
    for rule in log.scorers:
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


def retry(log: Log, replier: Replier, failures: Sequence[Failure]) -> None:
    """Record the model's reply to each failure under each change."""
    replies: dict[str, Reply] = {}  # By the prompt's text.

    def attempt(change: str, prompts: Sequence[tuple[Failure, Encoded | None]]) -> None:
        asked = [(failure, prompt) for failure, prompt in prompts if prompt]
        log.left_out[UNTRIED] += len(prompts) - len(asked)
        new = {prompt.text: prompt for _, prompt in asked if prompt.text not in replies}
        replies.update(zip(new, replier.write(list(new.values())), strict=True))
        verdicts = [log.verdict(rule, turn, replies[prompt.text]) for (rule, turn, _), prompt in asked]
        for ((rule, turn, _), prompt), verdict in zip(asked, verdicts, strict=True):
            turn.rules[rule].retries[change] = Retry(replies[prompt.text].text, verdict)

    for rule, turn, _ in failures:
        if not turn.is_logged:
            turn.rules[rule].retries[UNCHANGED] = Retry(turn.reply, turn.rules[rule].verdict)
    changes = [CONTROL, *changes_for(list(log.scorers))]
    with progress_bar(None, 1 + len(changes), "change", replier.progress) as bar:
        logged = [one for one in failures if one.turn.is_logged]
        attempt(UNCHANGED, [(one, replier.encode(log.prompt(one.turn))) for one in logged])
        bar.update()
        reproduced = [(one, log.prompt(one.turn)) for one in failures if is_reproduced(one.turn, one.rule)]
        for change in changes:
            prompts = []
            for failure, chat in reproduced:
                messages = _changed(log, chat, failure, change)
                if messages != chat.messages:
                    prompts.append((failure, replier.encode_changed(chat, messages)))
            attempt(change, prompts)
            bar.update()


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
