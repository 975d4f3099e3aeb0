"""Sessions in which each row's instruction is patched at a layer, whatever the lengths of the two instructions.

A base and its source share an ending: all after the instruction, and the reply so far. Below the patched layer that
ending reads the base's opening, and from there upward the source's. With n rows, edits know row i's source as n + i.

So below their patches, rows of one base that have written the same tokens compute the same. The one with the highest
patch leads, and each of the others starts from the leader's residual at its own layer.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from instrlens.engine.cache import Cache
from instrlens.engine.cancelling import stop_if_cancelled
from instrlens.engine.edits import Edits, Place
from instrlens.engine.hooks import plain_logits
from instrlens.engine.layout import Layout, Segment
from instrlens.engine.prefixes import Loan, Prefix
from instrlens.engine.runs import held_layers
from instrlens.engine.session import CachedSession, Logits, PlainSession
from instrlens.engine.walk import Walker
from instrlens.models import Adapter, Resid, Tokens


class Splice(NamedTuple):
    """From `layer` upward, the tokens `source_opening` stand in for a row's first `opening` tokens."""

    layer: int
    opening: int
    source_opening: Tokens


class Switch(NamedTuple):
    """From `layer` upward, a row's tokens follow another opening: that of `prompt`, which is `shift` tokens longer."""

    layer: int
    prompt: int
    shift: int

    def moved(self, row: Segment) -> Segment:
        """Where a row's tokens lie in those layers."""
        return row._replace(prompt=self.prompt, start=row.start + self.shift)


class SplicedSession(CachedSession):
    """One cache whose lower layers are the base's and whose upper ones are the source's.

    Attributes:
        leaders: For each row, the one whose lower layers stand for its own. Only a leader's are up to date.
    """

    def __init__(self, walker: Walker, edits: Edits, cache: Cache, splices: Sequence[Splice]) -> None:
        super().__init__(walker, edits, cache)
        self.splices = splices
        self.switches = [
            Switch(splice.layer, len(splices) + row, len(splice.source_opening) - splice.opening)
            for row, splice in enumerate(splices)
        ]
        self.leaders = list(range(len(splices)))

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
        wholes = [self.edits.signature(*both).numpy().tobytes() for both in enumerate(prompts)]
        self.leaders = self._leaders_of(list(zip(cached[:count], wholes, strict=True)))
        endings = [tokens[start:] for tokens, start in zip(prompts, self.cache.lengths, strict=True)]
        return self.feed(endings, keep)

    def feed(self, tokens: Sequence[Tokens], keep: Sequence[int], loans: Sequence[Loan] = ()) -> Logits:
        """As `CachedSession.feed`. A row leaves its leader once their tokens differ."""
        self._part([tuple(new.tolist()) for new in tokens])
        return super().feed(tokens, keep, loans)

    def select(self, rows: Sequence[int]) -> None:
        """Keep these rows, in this order."""
        self._part([row in rows for row in range(len(self.leaders))])
        self.leaders = [rows.index(self.leaders[row]) for row in rows]
        self.switches = [self.switches[row] for row in rows]
        super().select(rows)

    def _leaders_of(self, marks: Sequence[Hashable]) -> list[int]:
        """For each row, the one with the highest patch among those that have its mark."""
        alike = defaultdict(list)
        for row, mark in enumerate(marks):
            alike[mark].append(row)
        highest = {mark: max(rows, key=lambda row: self.switches[row].layer) for mark, rows in alike.items()}
        return [highest[mark] for mark in marks]

    def _part(self, marks: Sequence[Hashable]) -> None:
        """Part each leader's rows by their marks. A new leader takes over the old one's lower layers."""
        leaders = self._leaders_of(list(zip(self.leaders, marks, strict=True)))
        for row in set(leaders) - set(self.leaders):
            self.cache.copy_below(self.switches[row].layer, row, self.leaders[row])
        self.leaders = leaders

    def _read(self, rows: Sequence[Segment], tokens: Tokens) -> Resid:
        stack = self.walker.stack
        switches = [self.switches[row.cached] for row in rows]
        # Each token is embedded at both of its positions. The first gives its residual.
        both = Layout([*rows, *map(Switch.moved, switches, rows)], stack.device)
        resid, tables = stack.embed(tokens.repeat(2).to(stack.device), both.token_positions)
        resid = resid[: len(tokens)]

        sizes = torch.tensor([row.size for row in rows])
        switch_layers = torch.tensor([one.layer for one in switches]).repeat_interleave(sizes)
        starts = dict(zip((row.cached for row in rows), accumulate(sizes.tolist(), initial=0), strict=False))
        own = torch.arange(len(tokens))
        leaders = torch.cat([starts[self.leaders[row.cached]] + torch.arange(row.size) for row in rows])
        places = own  # Where each token's residual is, in `resid`.
        for layer, device in enumerate(stack.devices):
            stop_if_cancelled()
            here = [self._in_layer(row, layer) for row in rows]
            is_patched = layer >= switch_layers
            computed = is_patched | (leaders == own)
            layout = Layout(here, device, (own + len(tokens) * is_patched)[computed])
            resid = resid.to(device)[places[computed]]
            edits = self.edits.of_layer(layer)
            resid = self.walker.run_block(layer, layout, tables, edits, self.cache, (), True, resid)
            places = (computed.cumsum(dim=0) - 1)[torch.where(computed, own, leaders)]
        return resid

    def _in_layer(self, row: Segment, layer: int) -> Segment:
        """What a row computes in a layer. Below its patch that is nothing, unless it leads."""
        switch = self.switches[row.cached]
        if layer >= switch.layer:
            return switch.moved(row)
        return row if self.leaders[row.cached] == row.cached else row._replace(size=0, keep=0)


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
