"""What a fit learns from: prompts with the replies that should follow them."""

import reprlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from instrlens.engine import Engine, Steering, bind
from instrlens.errors import InputError
from instrlens.models import Adapter
from instrlens.prompts import (
    Encoded,
    as_reply,
    check_fits,
    decode_after,
    encode_after,
    is_templated,
    turn_controls,
)
from instrlens.steering import check_paired, continue_prompts, encode_all, pair_up

PRESERVED_TOKENS = 24


class Lesson(NamedTuple):
    """A prompt and a reply. The reply is to be made likely or, if `preserved`, kept as likely as it was.

    `stress` gives each token's weight, where they differ.
    """

    prompt: Encoded
    reply: Int[Tensor, " new"]
    preserved: bool = False
    stress: Float[Tensor, " new"] | None = None

    @property
    def weights(self) -> Float[Tensor, " new"]:
        """What each token of the reply counts for."""
        return torch.ones(len(self.reply)) if self.stress is None else self.stress

    @property
    def tokens(self) -> Int[Tensor, " pos"]:
        """What the model reads."""
        return torch.cat([self.prompt.tokens.cpu(), self.reply[:-1]])

    @classmethod
    def of(cls, model: Adapter, prompt: Encoded, text: str, *, ends: bool) -> "Lesson":
        """The lesson of a reply's text, after which the turn `ends` or may go on."""
        end = [model.end_of_turn(templated=is_templated(prompt))] if ends else []
        return cls(prompt, torch.tensor([*encode_after(prompt, as_reply(prompt, text)), *end]))

    def text(self, model: Adapter) -> str:
        """The reply, without the end of its turn."""
        tokens = self.reply.tolist()
        ends = tokens[-1] in model.stop_ids() | turn_controls(self.prompt)
        return decode_after(self.prompt, tokens[:-1] if ends else tokens).strip()


def reply_lessons(
    model: Adapter, prompts: Any, replies: Any, steer: Steering | None, chat: bool | None, end_turn: bool
) -> list[Lesson]:
    """The user's prompts and replies, checked and encoded."""
    check_paired("replies", prompts, replies)
    replies = list(replies) if isinstance(replies, Iterable) and not isinstance(replies, str) else [replies]
    for index, reply in enumerate(replies):
        if not isinstance(reply, str) or not reply:
            raise InputError(
                f"Reply {index} is {reprlib.repr(reply):.60}. Give each reply as text that isn't empty."
            )
    encoded, targets = pair_up(
        model.encoder(chat), prompts, replies, lambda one: bind(steer, model, [one.spans]), are_replies=True
    )
    if not encoded:
        raise InputError("There is nothing to fit. Give some prompts, and a reply for each.")
    if end_turn:
        ends = [torch.tensor([model.end_of_turn(templated=is_templated(prompt))]) for prompt in encoded]
        targets = [
            reply if reply[-1] == end else torch.cat([reply, end])
            for reply, end in zip(targets, ends, strict=True)
        ]
    lessons = list(map(Lesson, encoded, targets))
    check_fits(max(len(lesson.tokens) for lesson in lessons), model.n_ctx)
    return lessons


def preserving_lessons(engine: Engine, prompts: Any, steer: Steering, chat: bool | None) -> list[Lesson]:
    """Prompts with the start of their unsteered answers."""
    try:
        encoded = encode_all(engine.model, prompts, steer, chat)
    except InputError as error:
        raise InputError(f"In preserve: {error}") from error
    answers = continue_prompts(engine, encoded, None, PRESERVED_TOKENS)
    # A lesson's last token is never read. This one gives it a position for what follows the answer.
    unread = torch.zeros(1, dtype=torch.long)
    return [Lesson(answer.prompt, torch.cat([answer.tokens, unread]), True) for answer in answers]
