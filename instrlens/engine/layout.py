"""Where the tokens of one pass lie. They are packed for the blocks, and spread into rows for attention and edits."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from instrlens.engine.edits import Place


class Segment(NamedTuple):
    """Consecutive tokens of one prompt."""

    cached: int  # The row of the cache that holds the tokens before them.
    prompt: int  # The prompt, as the edits know it.
    start: int  # The first one's position.
    size: int
    keep: int  # Logits are wanted for this many last ones.


class Layout:
    """The indices of some rows. They are worked out on the host, and reach the device in one copy.

    Attributes:
        cached: Each row's row of the cache.
        prompts: Each row's prompt.
        positions: The position at each row and column. Past a row's end it is 0.
        row: Each packed token's row. So are `column`, `token_positions` and `token_cached` its column, its position and
            its row of the cache.
        embedded: Each packed token's place among those that were embedded, where its position's tables are.
        is_as_embedded: The packed tokens are all of those, in order.
        wanted: The packed tokens whose logits are wanted.
        masks: Attention masks that several layers share.
    """

    def __init__(
        self, rows: Sequence[Segment], device: torch.device, embedded: Int[Tensor, " token"] | None = None
    ) -> None:
        self.rows = rows
        self.device = device
        self.width = max(row.size for row in rows)
        self.end = max(row.start + row.size for row in rows if row.size)
        cached, prompts, starts, sizes, keeps = torch.tensor(rows).T
        real = torch.arange(self.width) < sizes[:, None]
        positions = torch.where(real, starts[:, None] + torch.arange(self.width), 0)
        row, column = real.nonzero().T
        wanted = (column >= (sizes - keeps)[row]).nonzero()[:, 0]
        self.is_as_embedded = embedded is None
        embedded = torch.arange(len(row)) if embedded is None else embedded
        parts = [
            cached,
            prompts,
            positions.flatten(),
            row,
            column,
            positions[real],
            wanted,
            cached[row],
            embedded,
        ]
        sent = torch.cat(parts).to(device)
        *moved, self.token_cached, self.embedded = sent.split([len(part) for part in parts])
        self.cached, self.prompts, flat, self.row, self.column, self.token_positions, self.wanted = moved
        self.positions = flat.view(real.shape)
        self._dense = bool(real.all())
        self._keys = torch.arange(self.end, device=device)[None]
        self.masks: dict[object, Tensor] = {}

    def place(self, layer: int, columns: slice | None = None) -> Place:
        """What edits are told of some columns. Keys that none of them can see are left out."""
        if columns is None or columns.stop - columns.start >= self.width:
            return Place(layer, self.prompts, self.positions, self._keys)
        end = max(row.start + min(row.size, columns.stop) for row in self.rows if row.size)
        return Place(layer, self.prompts, self.positions[:, columns], self._keys[:, :end])

    def spread(self, packed: Float[Tensor, "token ..."]) -> Float[Tensor, "row column ..."]:
        """Packed tokens by row, with zeros past each row's end."""
        if self._dense:
            return packed.unflatten(0, self.positions.shape)
        spread = packed.new_zeros(*self.positions.shape, *packed.shape[1:])
        spread[self.row, self.column] = packed
        return spread

    def pack(self, spread: Float[Tensor, "row column ..."]) -> Float[Tensor, "token ..."]:
        """The reverse of `spread`."""
        return spread.flatten(0, 1) if self._dense else spread[self.row, self.column]
