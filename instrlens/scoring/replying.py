"""A model that answers a log of chats: it writes the replies that the log lacks, and reads changed prompts."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from instrlens.engine import Engine, Model, Prefix, Steering, bind
from instrlens.errors import InputError
from instrlens.models import Tokens
from instrlens.prompts import Chat, Encoded, Encoder, answer_in
from instrlens.results import progress_bar
from instrlens.scoring.scorer import Reply
from instrlens.scoring.turns import Conversation
from instrlens.steering import Decoding, continue_prompts, log_prob

USUAL_REPLY = 128  # Tokens, to tell how many chats fit in memory together.


@dataclass(frozen=True)
class Replier:
    """A running model, with the settings of its replies."""

    model: Model
    engine: Engine
    steer: Steering | None = None
    max_new_tokens: int | None = None
    chat: bool | None = None
    thinking: bool = False
    progress: bool = True

    @cached_property
    def encoder(self) -> Encoder:
        """It takes any length, since a turn that is too long is counted, and is no error."""
        return replace(self.engine.model.encoder(self.chat, thinking=self.thinking), n_ctx=sys.maxsize)

    def encode(self, chat: Chat, room: int | None = None) -> Encoded | None:
        """A prompt, or None if the context has no room for the reply, or for so many tokens."""
        prompt = self.encoder(chat)
        bind(Decoding.of(self.steer), self.engine.model, [prompt.spans])
        room = room or self.max_new_tokens or 1
        return prompt if len(prompt.tokens) + room <= self.engine.model.n_ctx else None

    def encode_changed(
        self, chat: Chat, messages: Sequence[Mapping[str, Any]], room: int | None = None
    ) -> Encoded | None:
        """The same with other messages. It is None too if they lack the text that a method steers."""
        try:
            return self.encode(replace(chat, messages=messages), room)
        except InputError:
            if self.steer is None:
                raise
            return None

    def write(self, prompts: Sequence[Encoded], prefix: Prefix | None = None) -> list[Reply]:
        """The greedy replies."""
        written = continue_prompts(self.engine, prompts, self.steer, self.max_new_tokens, prefix=prefix)
        return [Reply.of(one, self.max_new_tokens) for one in written]

    def reading(self, *, is_logged: bool) -> "Replier":
        """The one that reads a reply. A logged one is read as an answer, with no reasoning before it."""
        return replace(self, thinking=False) if is_logged and self.thinking else self

    def log_probs(self, prompts: Sequence[Encoded], replies: Sequence[Tokens]) -> list[float]:
        """Each reply's log-probability. A gate or guidance only chooses tokens, and has no part in it."""
        steer = Decoding.of(self.steer).steer
        is_fast = self.engine.walker is not None
        return [one.total for one in log_prob(self.model, prompts, replies, steer=steer, fast=is_fast)]


def write_missing(
    conversations: Sequence[Conversation], replier: Replier, *, only_gaps: bool = False
) -> Iterator[tuple[Conversation, int, Reply | None]]:
    """Answer each turn that has no reply. That answer is then a part of the later turns' history.

    It yields each turn with its chat and its reply. Once a chat outgrows the context, its turns get None.
    """

    def waiting(conversation: Conversation) -> list[int]:
        return conversation.gaps if only_gaps else conversation.unanswered

    n_waiting = sum(len(waiting(one)) for one in conversations)
    with progress_bar(None, n_waiting, "reply", replier.progress) as bar:
        for group in _groups([one for one in conversations if waiting(one)], replier):
            prefix = Prefix(replier.engine.budget)
            while group:
                prompts = [replier.encode(one.prompt(waiting(one)[0])) for one in group]
                asked = []
                for conversation, prompt in zip(group, prompts, strict=True):
                    if prompt:
                        asked.append((conversation, prompt))
                    else:
                        yield from ((conversation, turn, None) for turn in waiting(conversation))
                replies = replier.write([prompt for _, prompt in asked], prefix)
                for (conversation, prompt), reply in zip(asked, replies, strict=True):
                    turn = waiting(conversation)[0]
                    yield conversation, turn, reply
                    conversation.answer(turn, answer_in(prompt, reply.text))
                    bar.update()
                group = [conversation for conversation, _ in asked if waiting(conversation)]


def _groups(conversations: Sequence[Conversation], replier: Replier) -> Iterator[list[Conversation]]:
    """As many chats at a time as can keep their histories in memory from one turn to the next."""
    group: list[Conversation] = []
    cost = 0
    for conversation in conversations:
        # A chat template may refuse two requests in a row, so only the texts are counted.
        said = [message for asked, reply in conversation.exchanges for message in (*asked, reply) if message]
        texts = [str(message.get("content")) for message in said]
        length = len(replier.encoder.tokenizer("\n".join(texts), verbose=False)["input_ids"])
        length += len(conversation.unanswered) * (replier.max_new_tokens or USUAL_REPLY)
        own = replier.engine.cost(cached=length)
        if group and cost + own > replier.engine.budget:
            yield group
            group = []
            cost = 0
        group.append(conversation)
        cost += own
    if group:
        yield group
