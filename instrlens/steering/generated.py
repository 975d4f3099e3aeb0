"""What `generate` gives for one prompt."""

from dataclasses import dataclass, field

import torch
from jaxtyping import Int
from torch import Tensor

from instrlens.prompts import Encoded, answer_in
from instrlens.steering.degenerate import flags_of, instruction_in


@dataclass(frozen=True, eq=False)
class Generation:
    """One prompt's answer.

    Attributes:
        text: The new text, up to the end of the turn or any stop string, and without control tokens.
        tokens: The new tokens. Those that end the turn are left out; those of a stop string are kept.
        stop_reason: "end" of the turn, a "stop" string, or "length".
        prompt: The encoded prompt that was answered.
        path: "fast", or "plain" for one whole pass a token.
        refused: How many steered tokens a gate refused. Under sampling, any unlikely draw is among them.
        end_token: The token by which the model ended its turn, if it did.

    Examples:
        >>> [answer] = il.generate(model, prompt, steer=il.InstABoost(2.0))
        >>> answer.text, answer.stop_reason, answer.flags
    """

    text: str
    tokens: Int[Tensor, " new"] = field(repr=False)
    stop_reason: str
    prompt: Encoded = field(repr=False)
    path: str = field(repr=False)
    refused: int = field(default=0, repr=False, kw_only=True)
    end_token: int | None = field(default=None, repr=False, kw_only=True)

    @property
    def with_end(self) -> Int[Tensor, " new"]:
        """The new tokens, and then any that ended the turn."""
        if self.end_token is None:
            return self.tokens
        return torch.cat([self.tokens, torch.tensor([self.end_token])])

    @property
    def answer(self) -> str:
        """The text after any reasoning. It is empty if the reasoning never ends."""
        return answer_in(self.prompt, self.text)

    @property
    def flags(self) -> tuple[str, ...]:
        """Signs of over-steering: "loops" if it repeats itself, and "recites" if it mostly copies the instruction."""
        instruction = instruction_in(self.prompt)
        is_unfinished = self.stop_reason == "length"
        return flags_of(self.answer, instruction, self.prompt.messages, is_unfinished=is_unfinished)
