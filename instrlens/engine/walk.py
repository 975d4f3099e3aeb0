"""The fast path's one walk through the blocks.

To read new tokens, one copy of them walks every layer and leaves its keys in the cache. In a sweep, a further
copy joins at each layer, starting from a recorded residual, and leaves the cache as it was. Tokens that follow
those copies walk in the same way, as `Sequel`s.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from instrlens.engine.attention import attend
from instrlens.engine.cache import Cache
from instrlens.engine.cancelling import stop_if_cancelled
from instrlens.engine.edits import Constant, Edit, Edits, run_edits
from instrlens.engine.layout import Layout, Segment
from instrlens.engine.trails import Trail, TrailedCache
from instrlens.models import (
    ATTENTION_INPUTS,
    INSIDE_ATTENTION,
    PROJECTIONS,
    Adapter,
    Attend,
    AttentionSpec,
    DoneError,
    Heads,
    Mix,
    Resid,
    Site,
    Stack,
    attach,
)

# Tokens in a block at once.
CPU_TOKENS = 2048
GPU_TOKENS = 8192
# With a larger residual, each of the MLP's tensors is fresh memory, which is slow to touch.
CPU_FLOATS = 2**21

Layouts = Callable[[int, range], Layout]  # From a layer and the indices of some copies.
FirstResid = Callable[[int, Sequence[Resid]], Resid]  # From a copy's index, and the copies before it.
ONE = range(1)


class Variant(NamedTuple):
    """A layer at which to branch, and the edits of the whole pass. Below `layer` they equal the clean run's."""

    layer: int
    edits: Edits


class Sequel(NamedTuple):
    """Tokens that follow one prompt in one variant.

    Attributes:
        parent: The index of the clean sequel whose residual it starts from. None starts from the embedding.
        trail: What that variant computed of the prompt itself.
    """

    row: Segment
    tokens: Sequence[int]
    variant: Variant
    parent: int | None
    trail: Trail


@dataclass(frozen=True)
class Walker:
    """Walks tokens through one model, in about `budget` bytes of working memory."""

    model: Adapter
    stack: Stack
    budget: float

    @property
    def tokens_at_once(self) -> int:
        """How many tokens a block should take. Each needs the MLP's hidden layer a few times over."""
        fitting = int(self.budget / 2 // (4 * 16 * self.model.d_model))
        on_cpu = min(CPU_TOKENS, CPU_FLOATS // self.model.d_model)
        return max(min(fitting, on_cpu if self.stack.device.type == "cpu" else GPU_TOKENS), 1)

    def read(
        self,
        cache: Cache,
        rows: Sequence[Segment],
        tokens: Int[Tensor, " token"],
        edits: Edits,
        *,
        keep: bool = True,
    ) -> Resid:
        """Read packed tokens after those of a cache. Return the last residual of the wanted ones.

        To `keep` them in the cache, `rows` must be in its order.
        """
        device = self.stack.device
        layouts = self._layouts(rows)
        resid, tables = self.stack.embed(tokens.to(device), layouts(0, ONE).token_positions.to(device))
        reads_span = any(row.size and row.start < edits.spans_end for row in rows)
        variant = Variant(0, edits if reads_span else edits.after_spans)
        [final] = self._walk(layouts, tables, [variant], lambda *_: resid, cache, keep, 1)
        return final

    def branch(
        self,
        cache: Cache,
        rows: Sequence[Segment],
        donors: Int[Tensor, "token 2"],
        variants: Sequence[Variant],
        trails: Sequence[Sequence[Trail]] = (),
    ) -> Float[Tensor, "variant wanted d_model"]:
        """Compute tokens again in each variant. Each starts from the residual at its donor's row and position.

        `trails` has an empty one to fill for each variant and row, or none.
        """
        layouts = self._layouts(rows)
        givers = Constant(donors)
        layout = layouts(0, ONE)
        positions = layout.token_positions.to(self.stack.device)
        _, tables = self.stack.embed(torch.zeros_like(positions), positions)
        together = self._copies_at_once(cache, len(donors), len(rows) * layout.end)

        def recorded(at: int, _copies: Sequence[Resid]) -> Resid:
            layer = variants[at].layer
            return cache.recorded(layer, *givers.on(self.stack.devices[layer]).T)

        return torch.stack(self._walk(layouts, tables, variants, recorded, cache, False, together, trails))

    def follow(self, cache: Cache, sequels: Sequence[Sequel]) -> list[Resid]:
        """The last residual of each sequel's tokens. Sequels are in order of layer, each after its parent."""
        rows = [sequel.row for sequel in sequels]
        sizes = [row.size for row in rows]
        starts = [0, *accumulate(sizes)]
        whole = Layout(rows, self.stack.device)
        tokens = torch.tensor([token for sequel in sequels for token in sequel.tokens])
        resid, tables = self.stack.embed(tokens.to(self.stack.device), whole.token_positions)

        def layouts(layer: int, some: range) -> Layout:
            embedded = torch.arange(starts[some.start], starts[some.stop])
            return Layout(rows[some.start : some.stop], self.stack.devices[layer], embedded)

        def first_resid(at: int, copies: Sequence[Resid]) -> Resid:
            parent = sequels[at].parent
            return resid[starts[at] : starts[at + 1]] if parent is None else copies[parent]

        variants = [sequel.variant for sequel in sequels]
        trails = [[sequel.trail] for sequel in sequels]
        together = self._copies_at_once(cache, max(sizes), whole.end)
        return self._walk(layouts, tables, variants, first_resid, cache, False, together, trails)

    def _copies_at_once(self, cache: Cache, tokens: int, keys: int) -> int:
        """How many copies can share a block's call, if each has so many tokens and reads so many keys."""
        overlay_bytes = keys * cache.token_bytes / self.model.n_layers
        return max(int(min(self.tokens_at_once / tokens, self.budget / 8 / overlay_bytes)), 1)

    def _layouts(self, rows: Sequence[Segment]) -> Layouts:
        """The layouts of copies of some rows. Only the last few are kept, as each holds masks."""
        once = torch.arange(sum(row.size for row in rows))

        @lru_cache(maxsize=4)
        def layout(copies: int, device: torch.device) -> Layout:
            return Layout([*rows] * copies, device, once.repeat(copies) if copies > 1 else None)

        return lambda layer, some: layout(len(some), self.stack.devices[layer])

    def _walk(
        self,
        layouts: Layouts,
        tables: Any,
        variants: Sequence[Variant],
        first_resid: FirstResid,
        cache: Cache,
        keep: bool,
        together: int,
        trails: Sequence[Sequence[Trail]] = (),
    ) -> list[Resid]:
        """Each variant's last residual at the wanted tokens. Up to `together` copies share a block's call."""
        copies: list[Resid] = []
        for layer in range(variants[0].layer, self.model.n_layers):
            stop_if_cancelled()
            device = self.stack.devices[layer]
            while len(copies) < len(variants) and variants[len(copies)].layer == layer:
                copies.append(first_resid(len(copies), copies))
            copies = [resid.to(device) for resid in copies]
            if keep:
                cache.record(layer, layouts(layer, ONE), copies[0])
            done: list[Resid] = []
            for edits, alike in groupby(variant.edits.of_layer(layer) for variant in variants[: len(copies)]):
                for count in _even_parts(len(list(alike)), together):
                    part = copies[:count]
                    copies = copies[count:]
                    resid = part[0] if count == 1 else torch.cat(part)
                    some = range(len(done), len(done) + count)
                    layout = layouts(layer, some)
                    own = [trail for one in trails[some.start : some.stop] for trail in one]
                    run = partial(self.run_block, layer, layout, tables, edits, cache, own, keep)
                    if torch.is_grad_enabled() and self._too_long(layout):
                        resid = checkpoint(run, resid, use_reentrant=False)
                    else:
                        resid = run(resid)
                    done += _split(resid, layout, count, layer == self.model.n_layers - 1)
            copies = done
        return copies

    def _too_long(self, layout: Layout) -> bool:
        """Whether a backward pass should compute a block again, since keeping all blocks' activations won't fit."""
        return len(layout.rows) * backward_bytes(self.model, layout.end) > self.budget

    def run_block(
        self,
        layer: int,
        layout: Layout,
        tables: Any,
        edits: Mapping[Site, Sequence[Edit]],
        cache: Cache,
        trails: Sequence[Trail],
        keep: bool,
        resid: Resid,
    ) -> Resid:
        """One block on a layout's tokens. The last block gives only the wanted ones."""
        seen = TrailedCache(cache, trails, layout) if trails else cache

        def edited(site: Site, packed: Tensor) -> Tensor:
            if site not in edits:
                return packed
            shape: Sequence[int] = (self.model.n_heads, -1) if site == "head" else (-1,)
            if site in ATTENTION_INPUTS:  # Keys and values may have fewer heads.
                shape = packed.shape[1:]
            spread = layout.spread(packed.reshape(len(resid), *shape))
            return layout.pack(run_edits(edits[site], spread, layout.place(layer))).reshape(packed.shape)

        def attention(query: Heads, key: Heads, value: Heads, rule: AttentionSpec) -> Heads:
            query, key, value = map(edited, ATTENTION_INPUTS, (query, key, value))
            keys, values = (cache.write if keep else seen.overlay)(layer, layout, key, value)
            return attend(query, keys, values, rule, edits, layout, layer, self.budget / 2)

        mix = partial(seen.mix, layer, layout, keep=keep, tokens_at_once=self.tokens_at_once)
        resid = edited("resid_pre", resid)
        last = layer == self.model.n_layers - 1
        can_skip = self.model.kinds[layer] == "attention" and edits.keys() <= {"resid_pre", *INSIDE_ATTENTION}
        if last and can_skip and len(layout.wanted) < 0.8 * len(resid):
            return self._wanted_only(layer, resid, layout, tables, attention, mix)
        with ExitStack() as hooks:
            for site in edits.keys() & {*PROJECTIONS, "head", "attn_out", "mlp_out"}:
                point = self.model.point(site, layer)
                hooks.enter_context(attach(self.stack.blocks[layer], point, partial(edited, site)))
            index = None if layout.is_as_embedded else layout.embedded
            output = self.stack.block(layer, resid, tables, index, attention, mix)
        output = edited("resid_post", output)
        return output[layout.wanted] if last else output

    def _wanted_only(
        self, layer: int, resid: Resid, layout: Layout, tables: Any, attention: Attend, mix: Mix
    ) -> Resid:
        """A block's output for the wanted tokens. The others give their keys and values, and skip the MLP."""
        wanted = layout.wanted
        index = layout.embedded
        attended: list[Heads] = []

        def attend_and_stop(query: Heads, key: Heads, value: Heads, rule: AttentionSpec) -> Heads:
            attended.append(attention(query, key, value, rule)[wanted])
            raise DoneError

        with suppress(DoneError):
            self.stack.block(layer, resid, tables, index, attend_and_stop, mix)
        if not len(wanted):
            return resid[wanted]
        return self.stack.block(layer, resid[wanted], tables, index[wanted], lambda *_: attended[0], mix)


def backward_bytes(model: Adapter, length: int) -> int:
    """What all blocks keep of one prompt for a backward pass."""
    return 4 * (20 * model.d_model + 2 * model.n_heads * length) * length * model.n_layers


def _split(resid: Resid, layout: Layout, copies: int, is_last: bool) -> Sequence[Resid]:
    """A block's output, by copy. Copies have equally many rows, which may differ in size."""
    sizes = [row.keep if is_last else row.size for row in layout.rows]
    rows = len(sizes) // copies
    return resid.split([sum(sizes[first : first + rows]) for first in range(0, len(sizes), rows)])


def _even_parts(total: int, most: int) -> list[int]:
    """The fewest numbers of at most `most` that add up to `total`, as equal as they can be."""
    parts = -(-total // most)
    return [(total + at) // parts for at in range(parts)]
