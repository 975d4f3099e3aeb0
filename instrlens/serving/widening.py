"""Add a bias to attention with no change to its kernel, by giving each head a few more dimensions.

There, a key of the span holds 1, and a query its head's bias over the attention's scale. So the mark of a token lives
in the paged cache, with its key. Nothing here needs vLLM.
"""

from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

EXTRA = 8  # Kernels want a head's width to be a multiple of this.

Flat = Float[Tensor, "token width"]  # All heads, side by side.


class Marks:
    """For each token of the step at hand, its table and its key's extra dimensions. Table 0 is none.

    They are written in place, since a CUDA graph keeps reading the same memory.
    """

    def __init__(self, most_tokens: int, dtype: torch.dtype, device: torch.device) -> None:
        self.tables = torch.zeros(most_tokens, dtype=torch.long, device=device)
        self.keys = torch.zeros(most_tokens, 1, EXTRA, dtype=dtype, device=device)

    def write(self, requests: Int[Tensor, "token 3"], positions: Int[Tensor, " token"]) -> None:
        """`requests` has the table, and the start and stop of the span, of each token's request."""
        tables, starts, stops = requests.to(positions.device, non_blocking=True).T
        self.tables[: len(tables)] = tables
        self.keys[: len(tables), 0, :2] = ((positions >= starts) & (positions < stops))[:, None]


@dataclass(frozen=True)
class Widening:
    """That of one layer.

    Attributes:
        queries: What each table adds to each head's query.
        width: A head's own width.
    """

    marks: Marks
    queries: Float[Tensor, "table head extra"]
    width: int

    @classmethod
    def of(cls, marks: Marks, biases: Float[Tensor, "table head"], scale: float, width: int) -> "Widening":
        """Each bias is split into a high and a low part, so that half precision keeps it."""
        amounts = nn.functional.pad(biases.double() / scale, (0, 0, 1, 0))
        high = amounts.to(marks.keys.dtype)
        low = (amounts - high).to(marks.keys.dtype)
        queries = nn.functional.pad(torch.stack([high, low], dim=-1), (0, EXTRA - 2))
        return cls(marks, queries.to(marks.keys.device), width)

    def widen(self, query: Flat, key: Flat, value: Flat) -> tuple[Flat, Flat, Flat]:
        """What the kernel is to get."""
        count = query.shape[0]
        query, key, value = (part.flatten(1).unflatten(1, (-1, self.width)) for part in (query, key, value))
        query = torch.cat([query, self.queries[self.marks.tables[:count]]], dim=-1)
        key = torch.cat([key, self.marks.keys[:count].expand(-1, key.shape[1], -1)], dim=-1)
        return query.flatten(1), key.flatten(1), nn.functional.pad(value, (0, EXTRA)).flatten(1)

    def narrow(self, output: Flat) -> Flat:
        """The kernel's output, without the extra dimensions."""
        return output.unflatten(1, (-1, self.width + EXTRA))[..., : self.width].flatten(1)
