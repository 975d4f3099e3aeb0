"""Choose each row's next token from its logits."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from instrlens.engine import check_finite_logits, not_finite
from instrlens.errors import InputError, check_count, check_finite
from instrlens.prompts import Encoded


@dataclass(frozen=True)
class Sampler:
    """Greedy at a temperature of 0. The fields are as in `generate`."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0

    def __post_init__(self) -> None:
        check_finite("temperature", self.temperature)
        check_finite("top_p", self.top_p)
        if self.top_k is not None:
            check_count("top_k", self.top_k)
        if self.temperature < 0 or not 0 < self.top_p <= 1:
            raise InputError("temperature must be at least 0, and top_p above 0 and at most 1.")
        if not self.temperature and (self.top_k is not None or self.top_p < 1):
            raise InputError("top_k and top_p do nothing in greedy decoding. Set a temperature above 0.")

    def __call__(self, logits: Float[Tensor, "row vocab"], rngs: Sequence[torch.Generator]) -> list[int]:
        """Each row's next token. This is a decoding step's one read from the device."""
        if self.temperature:
            rows = check_finite_logits(logits.cpu())
            return [self._draw(row, rng) for row, rng in zip(rows, rngs, strict=True)]
        best = logits.max(dim=-1)
        tokens = torch.where(best.values.isfinite(), best.indices, -1).tolist()
        if -1 in tokens:
            raise not_finite(logits.dtype)
        return tokens

    def _draw(self, logits: Float[Tensor, " vocab"], rng: torch.Generator) -> int:
        scaled = logits.double() / self.temperature
        if self.top_k is not None or self.top_p < 1:
            top, order = scaled.topk(min(self.top_k or len(scaled), len(scaled)))
            chances = top.softmax(dim=0)
            kept = order[chances.cumsum(dim=0) - chances < self.top_p]
            scaled = torch.full_like(scaled, -torch.inf).index_copy(0, kept, scaled[kept])
        return int(torch.multinomial(scaled.softmax(dim=0), 1, generator=rng))


def prompt_seeds(prompts: Sequence[Encoded], seed: int) -> list[int]:
    """A seed for each prompt that doesn't depend on the other prompts. Repeats of one prompt differ."""
    repeats = Counter[str]()
    seeds = []
    for prompt in prompts:
        name = repr((int(seed), prompt.tokens.tolist(), sorted(prompt.spans.items())))
        repeats[name] += 1
        seeds.append(int.from_bytes(hashlib.sha256(f"{name}{repeats[name]}".encode()).digest()[:7], "big"))
    return seeds
