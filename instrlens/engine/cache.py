"""The keys and values of the tokens that some rows have read, and a hybrid's states. It can grow and fork."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from instrlens.engine.edits import Constant
from instrlens.engine.layout import Layout
from instrlens.engine.states import START, LayerStates
from instrlens.models import Heads, Mixer, Resid

Stored = Float[Tensor, "row kv_head pos width"]
Indices = Int[Tensor, " token"]


class Loan(NamedTuple):
    """Positions that a row doesn't read, since an earlier row has the same tokens up to their end."""

    row: int
    lender: int
    start: int
    end: int


class Cache:
    """Index i along `pos` is position i. What lies beyond a row's length is stale, and hidden by causality.

    Attributes:
        lengths: How many tokens each row has read.
        capacity: The length to make room for at once, if it is known that the rows will reach it.
        origins: If set, each layer's incoming residual is kept too, for each row from this position on.
        loans: What the pass that is under way copies between rows, in each layer.
    """

    def __init__(self, rows: int, capacity: int = 0) -> None:
        self.lengths = [0] * rows
        self.capacity = capacity
        self.origins: Constant | None = None
        self.loans: list[Loan] = []
        # By "keys", "values", "inputs" or "resid", and layer.
        self._stored: dict[tuple[str, int], Stored] = {}
        self._states: dict[int, LayerStates] = {}

    @property
    def token_bytes(self) -> int:
        """What one token's keys, values and inputs to a state take, in all layers."""
        return sum(stored[0, :, 0].nbytes for (kind, _), stored in self._stored.items() if kind != "resid")

    @property
    def state_bytes(self) -> int:
        """What one row's states take, however long it is."""
        return sum(states.row_bytes for states in self._states.values())

    @property
    def row_bytes(self) -> int:
        """What one row takes, with its residuals."""
        return self.state_bytes + sum(stored[0].nbytes for stored in self._stored.values())

    def write(self, layer: int, layout: Layout, key: Heads, value: Heads) -> tuple[Stored, Stored]:
        """Add the new tokens of a layout, whose rows are in this cache's order. Return their keys and values."""
        keys = self._append(("keys", layer), layout, key)
        values = self._append(("values", layer), layout, value)
        if len(layout.rows) < len(self.lengths):
            return keys.index_select(0, layout.cached), values.index_select(0, layout.cached)
        return keys, values

    def overlay(self, layer: int, layout: Layout, key: Heads, value: Heads) -> tuple[Stored, Stored]:
        """As `write`, but into copies of the layout's rows. A branch's tokens are never read again."""
        starts = (_grown(self._stored[kind, layer], layout.end) for kind in ("keys", "values"))
        keys, values = (start[:, :, : layout.end].index_select(0, layout.cached) for start in starts)
        keys[layout.row, :, layout.token_positions] = key
        values[layout.row, :, layout.token_positions] = value
        return keys, values

    def mix(
        self, layer: int, layout: Layout, new: Resid, mixer: Mixer, *, keep: bool, tokens_at_once: int
    ) -> Resid:
        """Take a layout's tokens through a layer's state. With `keep` it is as `write`, and otherwise as `overlay`."""
        if keep:
            self._append(("inputs", layer), layout, new[:, None])
            self._states.setdefault(layer, LayerStates([START] * len(self.lengths)))
        for other in self._states.keys() - {layer}:
            self._states[other].resumed.clear()  # A walk has no more use for them.
        inputs = self._stored["inputs", layer][:, 0]
        return self._states[layer].mix(
            mixer, layout.rows, new, inputs, keep=keep, tokens_at_once=tokens_at_once
        )

    def record(self, layer: int, layout: Layout, resid: Resid) -> None:
        """Keep the residual that enters a layer, if there are `origins`."""
        if self.origins is not None:
            origins = self.origins.value.tolist()
            size = 1 + max(max(row.start + row.size - origins[row.cached] for row in layout.rows), 0)
            slots = self._slots(layout.token_cached, layout.token_positions)
            self._put(("resid", layer), layout, slots, resid[:, None], size)

    def recorded(self, layer: int, rows: Indices, positions: Indices) -> Resid:
        """The residual that entered a layer, at these tokens."""
        return self._stored["resid", layer][rows, 0, self._slots(rows, positions)]

    def select(self, rows: Sequence[int], *, up_to: int | None = None, in_place: bool = False) -> None:
        """Keep these rows in this order, and perhaps only their start.

        A row may be named twice, but not `in_place`, which copies only the rows whose place changes.
        """
        index = Constant(torch.tensor(rows))
        moves = [(place, row) for place, row in enumerate(rows) if place != row]
        moved = Constant(torch.tensor(moves, dtype=torch.long).reshape(-1, 2).T)
        self.lengths = [self.lengths[row] if up_to is None else min(self.lengths[row], up_to) for row in rows]
        self.origins = self.origins and Constant(self.origins.value[index.value])
        for name, stored in self._stored.items():
            if in_place:
                places, origins = moved.on(stored.device)
                stored[places] = stored[origins]
                self._stored[name] = stored[: len(rows), :, :up_to]
            else:
                self._stored[name] = stored[:, :, :up_to].index_select(0, index.on(stored.device))
        self._states = {layer: states.of_rows(rows) for layer, states in self._states.items()}
        if up_to is not None:
            self.rewind(self.lengths)

    def rewind(self, lengths: Sequence[int]) -> None:
        """Forget each row's tokens from its new length on."""
        self.lengths = list(lengths)
        self._states = {layer: states.cut(lengths) for layer, states in self._states.items()}

    def fork(self, rows: Sequence[int]) -> Cache:
        """A copy of some rows."""
        made = copy.copy(self)
        made._stored = dict(self._stored)
        made.select(rows)
        return made

    def spliced(self, lower: Sequence[int], upper: Sequence[int], layers: Sequence[int]) -> Cache:
        """A new cache. Row i has the keys and values of row `lower[i]` below `layers[i]`, then those of `upper[i]`."""
        made = Cache(len(lower), self.capacity)
        made.lengths = [self.lengths[row] for row in lower]
        rows = Constant(torch.tensor([lower, upper, layers]))
        for (kind, layer), stored in self._stored.items():
            below, above, first_above = rows.on(stored.device)
            chosen = torch.where(layer < first_above, below, above)
            made._stored[kind, layer] = _grown(stored, self.capacity).index_select(0, chosen)
        for layer, states in self._states.items():
            places = zip(lower, upper, layers, strict=True)
            made._states[layer] = states.of_rows([low if layer < at else high for low, high, at in places])
        return made

    def prefix(self, length: int, rows: int = 1, capacity: int = 0, *, row: int = 0) -> Cache:
        """A new cache, each of whose rows holds the keys and values of the first `length` tokens of `row`."""
        made = Cache(1, capacity)
        made.lengths = self.lengths
        made._stored = {name: stored for name, stored in self._stored.items() if name[0] != "resid"}
        made._states = self._states
        made.select([row] * rows, up_to=length)
        return made

    def take(self, row: int, other: Cache, length: int) -> None:
        """Let a row go on from the first `length` tokens of a cache of one row."""
        for name, theirs in other._stored.items():
            empty = theirs.new_zeros(len(self.lengths), theirs.shape[1], 0, theirs.shape[3])
            self._stored[name] = _grown(self._stored.get(name, empty), max(length, self.capacity))
            self._stored[name][row, :, :length] = theirs[0, :, :length]
        for layer, states in other._states.items():
            mine = self._states.setdefault(layer, LayerStates([START] * len(self.lengths)))
            if states.latest[0].position <= length:
                mine.latest[row] = states.latest[0]
        self.lengths[row] = length

    def copy_below(self, layer: int, row: int, lender: int) -> None:
        """Give a row all that another holds in the layers below `layer`."""
        for (_, at), stored in self._stored.items():
            if at < layer:
                stored[row] = stored[lender]
        for at, states in self._states.items():
            if at < layer:
                states.latest[row] = states.latest[lender]

    def rewind_to_states(self) -> None:
        """Forget the tokens of this cache's one row that come after its states."""
        positions = [states.latest[0].position for states in self._states.values()]
        self.rewind([min([self.lengths[0], *positions])])

    def share_states(self) -> None:
        """Keep the states of this cache's one row for as long as any row begins with its tokens."""
        for states in self._states.values():
            states.shared = states.latest[0]

    def extend(self, other: Cache) -> None:
        """Take in the rows of a fork, after these."""
        self.lengths = self.lengths + other.lengths
        if self.origins is not None and other.origins is not None:
            self.origins = Constant(torch.cat([self.origins.value, other.origins.value]))
        for name, mine in self._stored.items():
            theirs = other._stored.pop(name)
            size = max(mine.shape[2], theirs.shape[2])
            self._stored[name] = torch.cat([_grown(mine, size), _grown(theirs, size)])
        for layer, states in self._states.items():
            states.latest += other._states[layer].latest

    def _slots(self, rows: Indices, positions: Indices) -> Indices:
        """Where residuals are kept. Those before a row's origin all go to slot 0, which is never read."""
        assert self.origins is not None
        return (positions - self.origins.on(rows.device)[rows] + 1).clamp(min=0)

    def _append(self, name: tuple[str, int], layout: Layout, new: Heads) -> Stored:
        """Put tokens at their positions, and make the `loans`. Return all rows, up to the layout's end."""
        stored = self._put(name, layout, layout.token_positions, new, layout.end, self.capacity)
        for row, lender, start, end in self.loans:
            stored[row, :, start:end] = stored[lender, :, start:end]
        return stored[:, :, : layout.end]

    def _put(
        self, name: tuple[str, int], layout: Layout, slots: Indices, new: Heads, size: int, room: int = 0
    ) -> Stored:
        stored = self._stored.get(name)
        if stored is None:
            stored = new.new_zeros(len(self.lengths), new.shape[1], max(size, room), new.shape[2])
        elif stored.shape[2] < size:
            stored = _grown(stored, max(size, room))
        elif torch.is_grad_enabled():
            stored = stored.clone()  # A backward pass needs what earlier chunks saw.
        stored[layout.token_cached, :, slots] = new
        self._stored[name] = stored
        return stored


def _grown(stored: Stored, size: int) -> Stored:
    missing = size - stored.shape[2]
    return torch.nn.functional.pad(stored, (0, 0, 0, missing)) if missing > 0 else stored
