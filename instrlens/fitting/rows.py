"""What training reads: the tokens of prompts, and of the replies that should follow them."""

import reprlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from instrlens.errors import InputError
from instrlens.models import Adapter
from instrlens.prompts import (
    Encoded,
    check_fits,
    decode_after,
    turn_controls,
)
from instrlens.steering import check_paired, pair_up, turn_tokens


class OwnTokens(NamedTuple):
    """The unsteered model's likeliest tokens at some positions, their log-probabilities, and each position's weight."""

    tokens: Int[Tensor, "own top"]
    log_probs: Float[Tensor, "own top"]
    weights: Float[Tensor, " own"]


class TrainingRow(NamedTuple):
    """A prompt and a reply.

    Attributes:
        weights: How much each of the reply's tokens is to be made likely.
        own: The distribution to keep at each token whose weight is 0.
        preserved: The rule leaves this request alone.
        closing: The first token of a closing, which must not come where the model's own reply goes on.
    """

    prompt: Encoded
    reply: Int[Tensor, " new"]
    weights: Float[Tensor, " new"]
    own: OwnTokens | None = None
    preserved: bool = False
    closing: int | None = None

    @classmethod
    def of(cls, model: Adapter, prompt: Encoded, reply: str | list[int], *, ends: bool) -> "TrainingRow":
        """The row of a reply's text or tokens, after which the turn `ends` or may go on."""
        tokens = turn_tokens(model, prompt, reply, ends=ends)
        return cls(prompt, tokens, torch.ones(len(tokens)))

    @property
    def n_tokens(self) -> int:
        """How many tokens the model reads."""
        return len(self.prompt.tokens) + len(self.reply) - 1

    @property
    def is_spliced(self) -> bool:
        """Whether it is the model's own reply, with some tokens put in."""
        return self.own is not None and bool(self.weights.any())

    def strays(self, top: Int[Tensor, " new"]) -> bool:
        """Whether the top tokens along the reply miss one that is taught, or close too soon or too late."""
        counts = self.weights > 0
        if self.closing is not None:
            counts |= (top == self.closing) | (self.reply == self.closing)
        return bool((top != self.reply)[counts].any())

    def text(self, model: Adapter) -> str:
        """The reply, without the end of its turn."""
        tokens = self.reply.tolist()
        ends = tokens[-1] in model.stop_ids() | turn_controls(self.prompt)
        return decode_after(self.prompt, tokens[:-1] if ends else tokens).strip()


def given_rows(
    model: Adapter, prompts: Any, replies: Any, chat: bool | None, end_turn: bool
) -> list[TrainingRow]:
    """The user's prompts and replies, checked and encoded."""
    check_paired("replies", prompts, replies)
    replies = list(replies) if isinstance(replies, Iterable) and not isinstance(replies, str) else [replies]
    for index, reply in enumerate(replies):
        if not isinstance(reply, str) or not reply:
            raise InputError(
                f"Reply {index} is {reprlib.repr(reply):.60}. Give each reply as text that isn't empty."
            )
    encoded, targets = pair_up(model.encoder(chat), prompts, replies, are_replies=True)
    if not encoded:
        raise InputError("There is nothing to fit. Give some prompts, and a reply for each.")
    both = zip(encoded, targets, strict=True)
    rows = [TrainingRow.of(model, prompt, reply.tolist(), ends=end_turn) for prompt, reply in both]
    check_fits(max(row.n_tokens for row in rows), model.n_ctx)
    return rows
