"""What a patched copy leaves behind, so that later tokens can follow it without its being computed again."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from jaxtyping import Float
from torch import Tensor

from instrlens.engine.cache import Cache, Stored
from instrlens.engine.layout import Layout
from instrlens.models import Heads, Mixer, Resid


@dataclass
class Trail:
    """One copy's keys, values and inputs to a state, by kind and layer, for its tokens from `start` on."""

    start: int
    stored: dict[tuple[str, int], Float[Tensor, "token ..."]] = field(default_factory=dict)


class TrailedCache:
    """A cache as one layout's rows see it, each through its trail.

    A row that begins where its trail does fills that trail. One that begins later reads it.
    """

    def __init__(self, cache: Cache, trails: Sequence[Trail], layout: Layout) -> None:
        self.cache = cache
        self.trails = trails
        self.rows = layout.rows
        # Each row from its trail's start. Its own tokens are the wanted ones.
        self.whole = layout
        if any(row.start > trail.start for row, trail in zip(self.rows, trails, strict=True)):
            rows = [
                row._replace(start=trail.start, size=row.start + row.size - trail.start, keep=row.size)
                for row, trail in zip(self.rows, trails, strict=True)
            ]
            self.whole = Layout(rows, layout.device)

    def overlay(self, layer: int, layout: Layout, key: Heads, value: Heads) -> tuple[Stored, Stored]:
        """As `Cache.overlay`."""
        keys = self._with_trails(("keys", layer), key)
        values = self._with_trails(("values", layer), value)
        return self.cache.overlay(layer, self.whole, keys, values)

    def mix(
        self, layer: int, layout: Layout, new: Resid, mixer: Mixer, *, keep: bool, tokens_at_once: int
    ) -> Resid:
        """As `Cache.mix`. A state is too large to keep for each copy, so the mixer reads the trail once more."""
        inputs = self._with_trails(("inputs", layer), new)
        mixed = self.cache.mix(layer, self.whole, inputs, mixer, keep=keep, tokens_at_once=tokens_at_once)
        return mixed if self.whole is layout else mixed[self.whole.wanted]

    def _with_trails(
        self, name: tuple[str, int], new: Float[Tensor, "token ..."]
    ) -> Float[Tensor, "all ..."]:
        parts = []
        # A copy is kept, since `new` may be a view of something much larger.
        own = new.clone().split([row.size for row in self.rows])
        for trail, row, part in zip(self.trails, self.rows, own, strict=True):
            if row.start > trail.start:
                parts.append(trail.stored[name])
            else:
                trail.stored[name] = part
            parts.append(part)
        return torch.cat(parts) if len(parts) > len(own) else new
