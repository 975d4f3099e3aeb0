"""A log of chats as the examples of a task, and the changes that can be made to their prompts."""

import json
import random
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, NamedTuple

from instrlens.errors import InputError
from instrlens.prompts import SYSTEM_ROLES, Chat, Turn, rule_as_held, to_turns, with_reminder, with_systems
from instrlens.scoring import (
    Conversation,
    Example,
    History,
    Replier,
    Reply,
    Rule,
    Scorer,
    conversations_in,
    write_missing,
)

FEWEST_CHATS = 6  # On fewer, no gain could be told from chance.
BEYOND = "beyond max_turns"


@dataclass(frozen=True, kw_only=True)
class LoggedTurn(Example):
    """A turn of a chat. Unlike another example, it may hold tools and later system turns, and end in a tool's result.

    Attributes:
        chat: All that comes before the reply.
        place: Which of the user's chats it is in, and which turn of that, both from 0.
        logged: The reply in the log, if it has one.
    """

    chat: Chat = field(hash=False)
    place: tuple[int, int] = (0, 0)
    logged: Reply | None = field(default=None, hash=False)

    @classmethod
    def of(cls, chat: Chat, **fields: Any) -> "LoggedTurn":
        """The turn that answers a chat."""
        said = [turn.text for turn in to_turns(chat) if turn.role in ("user", "tool") and turn.text.strip()]
        return cls(said[-1] if said else "(blank)", relevance=False, chat=chat, **fields)

    @property
    def messages(self) -> History:
        """Those before the reply."""
        return [turn.message for turn in to_turns(self.chat)]

    @property
    def transcript(self) -> str:
        """The messages and tools as one text, for telling turns apart."""
        return json.dumps([self.messages, self.chat.tools], ensure_ascii=False, default=repr)


@dataclass(frozen=True)
class PromptChange:
    """What is done to each chat for the sake of one rule. With no more than the rule, its messages stay as they are.

    Attributes:
        repeated: The rule is said again after the last request.
        rewording: Takes the rule's place in the system turn.
        examples: Requests with their replies, which come after the system turn.
    """

    rule: str
    repeated: bool = False
    rewording: str = ""
    examples: tuple[tuple[str, str], ...] = ()

    def __call__(self, chat: Chat) -> Chat:
        """The changed chat, with the rule as its instruction."""
        held = rule_as_held(chat, self.rule)
        if not held:
            raise InputError(
                f"This chat's system turn doesn't hold the rule {self.rule!r:.80}. Put it there."
            )
        wording = self.rewording or held
        messages = with_systems(chat, lambda text: text.replace(held, wording))
        start = next(
            (at for at, one in enumerate(messages) if one["role"] not in SYSTEM_ROLES), len(messages)
        )
        for request, reply in reversed(self.examples):
            messages[start:start] = [Turn("user", request).message, Turn("assistant", reply).message]
        changed = replace(chat, messages=messages, instruction=wording)
        return with_reminder(changed, wording) if self.repeated else changed


class Halves(NamedTuple):
    """The turns of two sets of chats.

    Attributes:
        practice: Those by which candidates are made, tuned and fitted.
        test: Those on which they are measured.
        left_out: How many turns are in neither, by cause.
    """

    practice: list[LoggedTurn]
    test: list[LoggedTurn]
    left_out: dict[str, int]


def split_log(chats: Any, rules: Sequence[Rule], max_turns: int, seed: int, replier: Replier) -> Halves:
    """Deal the chats out to two halves, and draw at most `max_turns` turns from each.

    `replier` writes the replies that the history of a later turn lacks.
    """
    rng = random.Random(seed)
    conversations = conversations_in(chats)
    left_out = Counter[str]()
    whole = [one for one in conversations if not one.gaps]
    with_gaps = [one for one in conversations if one.gaps]
    rng.shuffle(with_gaps)
    # Writing takes time, so only as many of these are filled as could be drawn.
    n_turns = list(accumulate(len(one.exchanges) for one in with_gaps))
    n_filled = max(bisect_left(n_turns, 2 * max_turns) + 1, FEWEST_CHATS)
    left_out[BEYOND] = sum(len(one.exchanges) for one in with_gaps[n_filled:])
    written = write_missing(with_gaps[:n_filled], replier, only_gaps=True)
    if too_long := [conversation for conversation, _, reply in written if reply is None]:
        place = too_long[0].chat.origin or f"Chat {too_long[0].index}"
        raise InputError(
            f"{place}: the context has no room for a reply. Shorten it, or lower any max_new_tokens."
        )
    by_chat = _usable_turns(whole + with_gaps[:n_filled], rules, left_out)
    if len(by_chat) < FEWEST_CHATS:
        raise InputError(
            f"Candidates are chosen on some chats and measured on others, so give at least {FEWEST_CHATS} different "
            f"chats whose system turn holds each rule word for word. Of your {len(conversations)}, "
            f"{len(by_chat)} are such."
        )
    rng.shuffle(by_chat)
    # Chats in which the same rules apply are dealt out in turn, so that a rare rule is in both halves.
    by_chat.sort(key=lambda turns: [applies_to_any(rule, turns) for rule in rules])
    test, practice = ([turn for turns in by_chat[first::2] for turn in turns] for first in (0, 1))
    drawn = [rng.sample(turns, min(max_turns, len(turns))) for turns in (practice, test)]
    left_out[BEYOND] += len(practice) + len(test) - sum(map(len, drawn))
    return Halves(drawn[0], sorted(drawn[1], key=lambda turn: turn.place), dict(+left_out))


def applies_to_any(rule: Rule, turns: Sequence[LoggedTurn]) -> bool:
    """Whether a rule covers the reply to any of some turns."""
    scorer = Scorer.of(rule)
    return any(scorer.applies(turn.messages) for turn in turns)


def _usable_turns(
    conversations: Sequence[Conversation], rules: Sequence[Rule], left_out: Counter[str]
) -> list[list[LoggedTurn]]:
    """Each chat's turns. One that repeats another would get the same reply, and could lie in both halves."""
    seen = set[str]()
    by_chat = defaultdict(list)
    for one in conversations:
        for at in range(len(one.exchanges)):
            turn = LoggedTurn.of(one.prompt(at), place=(one.index, at), logged=one.reply(at))
            if not all(rule_as_held(turn.chat, rule.text) for rule in rules):
                left_out["whose system turn lacks a rule"] += 1
            elif turn.transcript in seen:
                left_out["that repeat another"] += 1
            else:
                seen.add(turn.transcript)
                by_chat[one.index].append(turn)
    return list(by_chat.values())
