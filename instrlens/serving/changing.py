"""Add a `KVBoost`'s change to what a layer's projection gives. Attention and its cache stay as they are.

Nothing here needs vLLM.
"""

from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from instrlens.engine import changed_heads


class Entries:
    """For each token of the step at hand, its table and the token of that table that it stands for. Table 0 is none.

    They are written in place, since a CUDA graph keeps reading the same memory.
    """

    def __init__(self, most_tokens: int, device: torch.device) -> None:
        self.tables = torch.zeros(most_tokens, dtype=torch.long, device=device)
        self.tokens = torch.zeros(most_tokens, dtype=torch.long, device=device)

    def write(
        self,
        tables: Int[Tensor, " token"],
        places: Int[Tensor, "token fitted"],
        positions: Int[Tensor, " token"],
    ) -> None:
        """`tables` and `places` are those of each token's request, as in `Steered`."""
        is_changed, tokens = (places.to(positions.device, non_blocking=True) == positions[:, None]).max(dim=1)
        self.tables[: len(tables)] = tables.to(positions.device, non_blocking=True) * is_changed
        self.tokens[: len(tables)] = tokens


@dataclass(frozen=True)
class Changing:
    """That of one layer.

    Attributes:
        changes: What each table adds to each of its tokens: to the keys' heads, and then to the values'.
    """

    entries: Entries
    changes: Float[Tensor, "table fitted head d_head"]

    def change(self, projected: Float[Tensor, "*batch token column"]) -> Float[Tensor, "*batch token column"]:
        """Queries, keys and values, side by side, with the changes made."""
        count = projected.shape[-2]
        changes = self.changes[self.entries.tables[:count], self.entries.tokens[:count]]
        first = projected.shape[-1] - changes.shape[1] * changes.shape[2]
        return torch.cat([projected[..., :first], changed_heads(projected[..., first:], changes)], dim=-1)
