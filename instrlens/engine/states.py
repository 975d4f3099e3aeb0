"""The states of a hybrid's recurrent and convolution layers, for the rows of a cache.

A state can't be cut back to an earlier token, as keys can. So the cache keeps each token's input to such a layer too.
A run that starts where no state was kept takes the nearest earlier one, and reads the inputs between once more.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from instrlens.engine.layout import Segment
from instrlens.models import CHUNK, Mixer, Resid, State

Inputs = Float[Tensor, "row pos d_model"]


class Snapshot(NamedTuple):
    """One row's state after so many tokens. It is never written to, so rows may share it."""

    position: int
    state: State


START = Snapshot(0, {})


@dataclass
class LayerStates:
    """One layer's states.

    Attributes:
        latest: Each row's, after the last token that it read.
        shared: The state after a start that all rows have in common.
    """

    latest: list[Snapshot]
    shared: Snapshot = START
    # By row and position. Every variant of a sweep begins from the same few, so they outlast one call.
    resumed: dict[tuple[int, int], State] = field(default_factory=dict)

    @property
    def row_bytes(self) -> int:
        """What one row's state takes."""
        return max(sum(part.nbytes for part in snapshot.state.values()) for snapshot in self.latest)

    def of_rows(self, rows: Sequence[int]) -> LayerStates:
        """Those of some rows. A row may be named twice."""
        return LayerStates([self.latest[row] for row in rows], self.shared)

    def cut(self, lengths: Sequence[int]) -> LayerStates:
        """Those that still hold when each row is cut to its length."""
        latest = [self._nearest(row, length) for row, length in enumerate(lengths)]
        return LayerStates(latest, self.shared if self.shared.position <= min(lengths) else START)

    def mix(
        self,
        mixer: Mixer,
        rows: Sequence[Segment],
        new: Resid,
        cached: Inputs,
        *,
        keep: bool,
        tokens_at_once: int,
    ) -> Resid:
        """The mixer's output for packed tokens, which follow the `cached` inputs. With `keep`, states move on."""
        rows = [row for row in rows if row.size]
        parts = new.split([row.size for row in rows])
        if torch.is_grad_enabled():
            # Mixers write to a state in place, which no backward pass survives. So each row is read whole.
            earlier = [cached[row.cached, : row.start] for row in rows]
            wholes = [torch.cat(both) for both in zip(earlier, parts, strict=True)]
            results = _run(mixer, wholes, [{}] * len(rows), tokens_at_once)
            return torch.cat([results[at][0][row.start :] for at, row in enumerate(rows)])
        self._resume(mixer, rows, cached, tokens_at_once)
        states = [self.resumed[row.cached, row.start] for row in rows]
        results = _run(mixer, parts, states, tokens_at_once, with_states=keep)
        if keep:
            self.resumed.clear()
            for row, (_, state) in zip(rows, results, strict=True):
                self.latest[row.cached] = Snapshot(row.start + row.size, state)
        return torch.cat([outputs for outputs, _ in results])

    def _resume(self, mixer: Mixer, rows: Sequence[Segment], cached: Inputs, tokens_at_once: int) -> None:
        """Put the state at each row's start in `resumed`."""
        starts = dict.fromkeys((row.cached, row.start) for row in rows)
        nearest = {start: self._nearest(*start) for start in starts if start not in self.resumed}
        while behind := [start for start, found in nearest.items() if found.position < start[1]]:
            between = [cached[row, nearest[row, end].position : end][:tokens_at_once] for row, end in behind]
            results = _run(mixer, between, [nearest[start].state for start in behind], tokens_at_once)
            for start, (outputs, state) in zip(behind, results, strict=True):
                nearest[start] = Snapshot(nearest[start].position + len(outputs), state)
        self.resumed |= {start: found.state for start, found in nearest.items()}

    def _nearest(self, row: int, position: int) -> Snapshot:
        return next(found for found in (self.latest[row], self.shared, START) if found.position <= position)


def _run(
    mixer: Mixer,
    inputs: Sequence[Resid],
    states: Sequence[State],
    tokens_at_once: int,
    *,
    with_states: bool = True,
) -> list[tuple[Resid, State]]:
    """Each row's outputs and its state after them. Padding would enter a state, so rows go together by length."""
    alike = defaultdict(list)
    for row, (tokens, state) in enumerate(zip(inputs, states, strict=True)):
        alike[len(tokens), tuple(state)].append(row)
    results = {}
    for (length, names), rows in alike.items():
        together = max(tokens_at_once // max(length, CHUNK), 1)
        for first in range(0, len(rows), together):
            some = rows[first : first + together]
            before = {name: torch.cat([states[row][name] for row in some]) for name in names}
            outputs, after = mixer(torch.stack([inputs[row] for row in some]), before)
            for at, row in enumerate(some):
                state = {name: part[at : at + 1] for name, part in after.items()} if with_states else {}
                results[row] = outputs[at], state
    return [results[row] for row in range(len(inputs))]
