"""A log of chats as turns, each with a prompt and perhaps a reply, and the rules that they are held to."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from instrlens.errors import InputError, check_not_table, faults_in
from instrlens.prompts import JOIN, SYSTEM_ROLES, Chat, as_prompt_list, check_roles, to_turns
from instrlens.scoring.rules import Messages, Rule
from instrlens.scoring.scorer import Reply


class Exchange(NamedTuple):
    """One turn: the messages since the last reply, with any tool use among them, and the reply if there is one."""

    asked: Messages
    reply: Mapping[str, Any] | None


@dataclass(frozen=True)
class Conversation:
    """A chat, cut into turns.

    Attributes:
        index: Its place in the user's list.
        chat: It gives each turn's prompt its tools and its instruction.
        calls: In a log with a row for each call, the row that ends with each turn. It has that turn's true prompt.
        origins: In such a log, the origin of the row that holds each turn's reply, or else its request.
    """

    index: int
    chat: Chat
    exchanges: list[Exchange]
    calls: dict[int, Conversation] = field(default_factory=dict)
    origins: dict[int, str] = field(default_factory=dict)

    @classmethod
    def of(cls, index: int, chat: Chat) -> Conversation:
        """The turns of a chat."""
        return cls(index, chat, _exchanges(chat))

    @property
    def unanswered(self) -> list[int]:
        """The turns that have no reply."""
        return [turn for turn, exchange in enumerate(self.exchanges) if exchange.reply is None]

    @property
    def gaps(self) -> list[int]:
        """The turns that have no reply, and that another follows."""
        return [turn for turn in self.unanswered if turn < len(self.exchanges) - 1]

    @property
    def ends_in_call(self) -> bool:
        """Whether the chat's last message calls a tool, so that its reply is still to come."""
        return bool(self.chat.messages[-1].get("tool_calls"))

    def answer(self, turn: int, text: str | None) -> None:
        """Give a turn a reply, or take its reply away."""
        if text is None:
            self.calls.clear()  # Their histories hold the old reply.
        reply = None if text is None else {"role": "assistant", "content": text}
        self.exchanges[turn] = self.exchanges[turn]._replace(reply=reply)

    def prompt(self, turn: int, without: Iterable[int] = ()) -> Chat:
        """All that comes before a turn's reply. Of the earlier turns in `without`, only system messages are left."""
        if call := self.calls.get(turn):
            last = len(call.exchanges) - 1
            return call.prompt(last, [earlier - turn + last for earlier in without])
        left_out = set(without)
        messages: list[Mapping[str, Any]] = []
        for earlier, (asked, reply) in enumerate(self.exchanges[:turn]):
            said = [*asked, reply] if reply else asked
            messages += [one for one in said if earlier not in left_out or one["role"] in SYSTEM_ROLES]
        return replace(self.chat, messages=[*messages, *self.exchanges[turn].asked])

    def messages(self, turn: int) -> Messages:
        """A turn's prompt as a check gets it, with each message's content as one text."""
        return [one.message for one in to_turns(self.prompt(turn))]

    def reply(self, turn: int) -> Reply | None:
        """A turn's reply as a scorer takes it, or None if it has none."""
        message = self.exchanges[turn].reply
        if message is None:
            return None
        is_cut_off = message.get("finish_reason") == "length"
        return Reply(message["content"], self.messages(turn), is_unfinished=is_cut_off, is_cut_off=is_cut_off)


def checked_chats(chats: Any) -> list[Chat]:
    """One chat or many, as a list. An error names the chat."""
    check_not_table("chats", chats)
    checked = []
    for index, given in enumerate(as_prompt_list(chats)):
        with faults_in(f"Chat {index}"):
            messages = given.tolist() if isinstance(given, np.ndarray) else given  # As pandas holds a list.
            if not isinstance(messages, Chat | list | tuple):
                raise InputError(
                    f"A chat is an il.Chat or a list of messages, not {given!r:.60}. Read a file with il.read_chats."
                )
            checked.append(messages if isinstance(messages, Chat) else Chat(messages))
            check_roles(checked[-1])
    return checked


def _exchanges(chat: Chat) -> list[Exchange]:
    """A reply is due after each user's message, or after the last of some tool results.

    A message that calls a tool is no reply. Several messages of the assistant's in a row are one.
    """
    turns = to_turns(chat)
    roles = ["call" if turn.extra.get("tool_calls") else turn.role for turn in turns] + ["end"]
    speakers = [at for at, role in enumerate(roles) if role not in SYSTEM_ROLES]
    exchanges = []
    done = 0
    for at, following in pairwise(speakers):
        end = next(after for after in range(following, len(roles)) if roles[after] != "assistant")
        if roles[at] not in ("user", "tool") or roles[end] in ("call", "tool"):
            continue
        start = at + 1 if roles[following] == "user" else following
        text = JOIN.join(turn.text for turn in turns[following:end])
        reply = {**chat.messages[end - 1], "content": text} if end > following else None
        exchanges.append(Exchange(chat.messages[done:start], reply))
        done = end if reply else start
    return exchanges


def checked_rules(rules: Any) -> list[Rule]:
    """One rule, several, or a mapping from texts to checks, as a list."""
    if isinstance(rules, Mapping):
        rules = [Rule(text, check) for text, check in rules.items()]
    listed = list(rules) if isinstance(rules, list | tuple) else [rules]
    if not listed or not all(isinstance(rule, Rule) for rule in listed):
        raise InputError("rules is a list of rules, as in [il.Rule('Answer in French.', is_french)].")
    if len({rule.text for rule in listed}) < len(listed):
        raise InputError("Two of the rules have the same text. Give it once, with one check.")
    return listed
