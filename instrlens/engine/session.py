"""Feed tokens to the rows of a batch and read logits: with a cache, or by whole plain passes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from instrlens.engine.cache import Cache
from instrlens.engine.edits import Constant, Edits
from instrlens.engine.hooks import plain_logits
from instrlens.engine.layout import Segment, Switch
from instrlens.engine.logits import check_finite_logits
from instrlens.engine.walk import Walker
from instrlens.models import Adapter, Tokens
from instrlens.results import stateful

Logits = Float[Tensor, "kept vocab"]


@dataclass
class Prefix:
    """One batch's first prompt, kept so that the next batch, under the same steering, can reuse its start."""

    signature: Int[Tensor, "pos feature"] | None = None
    cache: Cache | None = None


class CachedSession:
    """Rows of different lengths, each at its own true positions, with no padding through the blocks.

    Attributes:
        prompts: Each row's prompt, as the edits know it.
        switches: Where each row goes over to another opening, if the rows do.
    """

    def __init__(self, walker: Walker, edits: Edits, cache: Cache, prompts: Sequence[int] = ()) -> None:
        self.walker = walker
        self.edits = edits
        self.cache = cache
        self.prompts = list(prompts or range(len(cache.lengths)))
        self.switches: list[Switch] = []

    def start(
        self,
        prompts: Sequence[Tokens],
        keep: Sequence[int],
        prefix: Prefix | None = None,
        record_from: Sequence[int] = (),
    ) -> Logits:
        """Read the prompts, their shared start only once. Return logits at each one's last `keep` positions.

        With `record_from`, the cache keeps each row's residuals from that position on.
        """
        signatures = list(map(self.edits.signature, self.prompts, prompts))
        limits = record_from or [len(tokens) - count for tokens, count in zip(prompts, keep, strict=True)]
        shared = min(*limits, *(_common_length(signatures[0], other) for other in signatures))
        head = Cache(1)
        if prefix is not None and prefix.signature is not None and prefix.cache is not None:
            head = prefix.cache.prefix(min(shared, _common_length(prefix.signature, signatures[0])))
            head.rewind_to_states()
        # In a hybrid, branches and later batches go on from the states that this leaves.
        if len(prompts) > 1 or stateful(self.walker.model.kinds):
            shared_start = CachedSession(self.walker, self.edits, head, self.prompts[:1])
            shared_start.feed([prompts[0][head.lengths[0] : shared]], [0])
            head.share_states()
        self.cache = head.prefix(shared, len(prompts), self.cache.capacity)
        self.cache.origins = Constant(torch.tensor(record_from)) if record_from else None
        logits = self.feed([tokens[head.lengths[0] :] for tokens in prompts], keep)
        if prefix is not None:
            prefix.signature = signatures[0]
            prefix.cache = self.cache.prefix(len(prompts[0]))
        return check_finite_logits(logits)

    def feed(self, tokens: Sequence[Tokens], keep: Sequence[int]) -> Logits:
        """Add tokens to each row. Return logits at its last `keep` positions, row after row.

        They stay on the device, unread, so whoever reads them checks that they are finite.
        """
        width = max(self.walker.tokens_at_once // len(tokens), 1)
        finals: list[list[Tensor]] = [[] for _ in tokens]
        for start in range(0, max(map(len, tokens)), width):
            chunks = [new[start : start + width].cpu() for new in tokens]
            rows = []
            for at, (new, chunk, count) in enumerate(zip(tokens, chunks, keep, strict=True)):
                after = len(new) - start - len(chunk)
                kept = min(max(count - after, 0), len(chunk))
                rows.append(Segment(at, self.prompts[at], self.cache.lengths[at], len(chunk), kept))
            final = self.walker.read(self.cache, rows, torch.cat(chunks), self.edits, switches=self.switches)
            self.cache.lengths = [row.start + row.size for row in rows]
            for found, part in zip(finals, final.split([row.keep for row in rows]), strict=True):
                found.append(part)
        if not any(keep):
            return torch.empty(0, 1)
        return self.walker.stack.unembed(torch.cat([part for found in finals for part in found]))

    def select(self, rows: Sequence[int]) -> None:
        """Keep these rows, in this order."""
        self.prompts = [self.prompts[row] for row in rows]
        self.switches = self.switches and [self.switches[row] for row in rows]
        self.cache.select(rows, in_place=True)

    def fork(self, rows: Sequence[int]) -> CachedSession:
        """A copy of these rows."""
        return CachedSession(
            self.walker, self.edits, self.cache.fork(rows), [self.prompts[row] for row in rows]
        )


class PlainSession:
    """The calls that generation makes of a `CachedSession`, each answered by a whole pass of the model."""

    def __init__(self, model: Adapter, edits: Edits) -> None:
        self.model = model
        self.edits = edits
        self.rows: list[tuple[int, Tokens]] = []

    def start(self, prompts: Sequence[Tokens], keep: Sequence[int], prefix: Prefix | None = None) -> Logits:
        """Read the prompts. Return logits at each one's last `keep` positions."""
        self.rows = [(row, torch.empty(0, dtype=torch.long)) for row in range(len(prompts))]
        return self.feed(prompts, keep)

    def feed(self, tokens: Sequence[Tokens], keep: Sequence[int]) -> Logits:
        """Add tokens to each row. Return logits at its last `keep` positions, row after row."""
        self.rows = [
            (row, torch.cat([old, new.cpu()])) for (row, old), new in zip(self.rows, tokens, strict=True)
        ]
        return torch.cat([self._logits(*row, count) for row, count in zip(self.rows, keep, strict=True)])

    def _logits(self, row: int, tokens: Tokens, keep: int) -> Logits:
        return plain_logits(self.model, tokens, self.edits, row, keep)

    def select(self, rows: Sequence[int]) -> None:
        """Keep these rows, in this order."""
        self.rows = [self.rows[row] for row in rows]


def _common_length(first: Int[Tensor, "pos feature"], second: Int[Tensor, "other feature"]) -> int:
    """How many leading positions two signatures share."""
    length = min(len(first), len(second))
    return int((first[:length] == second[:length]).all(dim=1).cumprod(dim=0).sum())
