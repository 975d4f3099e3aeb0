"""Sessions in which each row's instruction is patched at a layer, whatever the lengths of the two instructions.

A base and its source share an ending: all after the instruction, and the reply so far. Below the patched layer that
ending reads the base's opening, and from there upward the source's. With n rows, edits know row i's source as n + i.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from instrlens.engine.cache import Cache
from instrlens.engine.edits import Edits, Place
from instrlens.engine.hooks import plain_logits
from instrlens.engine.layout import Switch
from instrlens.engine.prefixes import Prefix
from instrlens.engine.runs import held_layers
from instrlens.engine.session import CachedSession, Logits, PlainSession
from instrlens.engine.walk import Walker
from instrlens.models import Adapter, Tokens


class Splice(NamedTuple):
    """From `layer` upward, the tokens `source_opening` stand in for a row's first `opening` tokens."""

    layer: int
    opening: int
    source_opening: Tokens


class SplicedSession(CachedSession):
    """One cache whose lower layers are the base's and whose upper ones are the source's. A token costs one pass."""

    def __init__(self, walker: Walker, edits: Edits, cache: Cache, splices: Sequence[Splice]) -> None:
        super().__init__(walker, edits, cache)
        self.splices = splices

    def start(
        self,
        prompts: Sequence[Tokens],
        keep: Sequence[int],
        prefix: Prefix | None = None,
        record_from: Sequence[int] = (),
    ) -> Logits:
        """Read each distinct opening once, and then every row's ending."""
        count = len(prompts)
        openings = [tokens[: splice.opening] for tokens, splice in zip(prompts, self.splices, strict=True)]
        openings += [splice.source_opening for splice in self.splices]
        signatures = [self.edits.signature(*both).numpy().tobytes() for both in enumerate(openings)]
        distinct = list(dict.fromkeys(signatures))
        firsts = list(map(signatures.index, distinct))
        clean = CachedSession(self.walker, self.edits, Cache(len(firsts), self.cache.capacity), firsts)
        clean.start([openings[row] for row in firsts], [1] * len(firsts), prefix)

        cached = list(map(distinct.index, signatures))
        self.cache = clean.cache.spliced(cached[:count], cached[count:], [one.layer for one in self.splices])
        self.switches = [
            Switch(splice.layer, count + row, len(splice.source_opening) - splice.opening)
            for row, splice in enumerate(self.splices)
        ]
        return self.feed(
            [tokens[start:] for tokens, start in zip(prompts, self.cache.lengths, strict=True)], keep
        )


class PlainSplicedSession(PlainSession):
    """The reference: run the base, and put the residuals of its ending into a run of the source."""

    def __init__(self, model: Adapter, edits: Edits, splices: Sequence[Splice]) -> None:
        super().__init__(model, edits)
        self.splices = splices

    def _logits(self, row: int, tokens: Tokens, keep: int) -> Logits:
        layer, opening, source_opening = self.splices[row]
        layers = held_layers(self.model, layer)
        endings = {}

        def record(resid: Float[Tensor, "1 pos d"], place: Place) -> Float[Tensor, "1 pos d"]:
            endings[place.layer] = resid[:, opening:].clone()
            return resid

        def put(resid: Float[Tensor, "1 pos d"], place: Place) -> Float[Tensor, "1 pos d"]:
            return torch.cat([resid[:, : len(source_opening)], endings[place.layer]], dim=1)

        plain_logits(self.model, tokens, Edits.at("resid_pre", layers, record) + self.edits, row, 1)
        source = torch.cat([source_opening, tokens[opening:]])
        patched = Edits.at("resid_pre", layers, put) + self.edits
        return plain_logits(self.model, source, patched, len(self.splices) + row, keep)
