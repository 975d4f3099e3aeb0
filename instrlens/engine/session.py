"""Feed tokens to the rows of a batch and read logits: with a cache, or by whole plain passes."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from instrlens.engine.cache import Cache, Loan
from instrlens.engine.edits import Constant, Edits
from instrlens.engine.hooks import plain_logits
from instrlens.engine.layout import Segment
from instrlens.engine.logits import check_finite_logits
from instrlens.engine.prefixes import WORTH_SHARING, Prefix, Signature, common_length, loans_within
from instrlens.engine.walk import Walker
from instrlens.models import Adapter, Resid, Tokens
from instrlens.results import stateful

Logits = Float[Tensor, "kept vocab"]


class CachedSession:
    """Rows of different lengths, each at its own true positions, with no padding through the blocks.

    Attributes:
        prompts: Each row's prompt, as the edits know it.
    """

    def __init__(self, walker: Walker, edits: Edits, cache: Cache, prompts: Sequence[int] = ()) -> None:
        self.walker = walker
        self.edits = edits
        self.cache = cache
        self.prompts = list(prompts or range(len(cache.lengths)))

    def start(
        self,
        prompts: Sequence[Tokens],
        keep: Sequence[int],
        prefix: Prefix | None = None,
        record_from: Sequence[int] = (),
    ) -> Logits:
        """Read the prompts, and only once what they share. Return logits at each one's last `keep` positions.

        With `record_from`, the cache keeps each row's residuals from that position on.
        """
        signatures = list(map(self.edits.signature, self.prompts, prompts))
        limits = record_from or [len(tokens) - count for tokens, count in zip(prompts, keep, strict=True)]
        self._begin(prompts, signatures, limits, prefix or Prefix())
        self.cache.origins = Constant(torch.tensor(record_from)) if record_from else None
        # A backward pass would go through a copy of the whole cache for each loan.
        loans = [] if torch.is_grad_enabled() else loans_within(signatures, self.cache.lengths, limits)
        for loan in loans:
            self.cache.lengths[loan.row] = loan.end
        unread = [tokens[start:] for tokens, start in zip(prompts, self.cache.lengths, strict=True)]
        logits = self.feed(unread, keep, loans)
        if prefix is not None:
            prefix.keep(signatures, self.cache)
        return check_finite_logits(logits)

    def _begin(
        self,
        prompts: Sequence[Tokens],
        signatures: Sequence[Signature],
        limits: Sequence[int],
        prefix: Prefix,
    ) -> None:
        """Give each row the start that all have in common, or any longer one that `prefix` has."""
        shared = min(*limits, *(common_length(signatures[0], other) for other in signatures))
        found = list(map(prefix.longest, signatures))
        length, kept = found[0]
        head = kept.prefix(min(shared, length))
        head.rewind_to_states()
        # In a hybrid, branches and later batches go on from the states that this leaves.
        if len(prompts) > 1 or stateful(self.walker.model.kinds):
            shared_start = CachedSession(self.walker, self.edits, head, self.prompts[:1])
            shared_start.feed([prompts[0][head.lengths[0] : shared]], [0])
            head.share_states()
        self.cache = head.prefix(shared, len(prompts), self.cache.capacity)
        for row, ((length, kept), limit) in enumerate(zip(found, limits, strict=True)):
            if min(length, limit) - shared >= WORTH_SHARING:
                self.cache.take(row, kept, min(length, limit))

    def feed(self, tokens: Sequence[Tokens], keep: Sequence[int], loans: Sequence[Loan] = ()) -> Logits:
        """Add tokens to each row. Return logits at its last `keep` positions, row after row.

        They stay on the device, unread, so whoever reads them checks that they are finite.
        """
        width = max(self.walker.tokens_at_once // len(tokens), 1)
        unread = {row: new.cpu() for row, new in enumerate(tokens) if len(new)}
        waiting = {loan.row: loan for loan in loans}
        finals: list[list[Tensor]] = [[] for _ in tokens]
        while unread:
            rows = []
            chunks = []
            self.cache.loans = []
            for row, new in list(unread.items()):
                if loan := waiting.get(row):
                    # It can begin in the very pass in which its lender reads the last token of the loan.
                    if loan.lender in waiting or self.cache.lengths[loan.lender] < loan.end:
                        continue
                    self.cache.loans.append(waiting.pop(row))
                chunks.append(new[:width])
                unread[row] = new[width:]
                kept = min(max(keep[row] - len(unread[row]), 0), len(chunks[-1]))
                rows.append(Segment(row, self.prompts[row], self.cache.lengths[row], len(chunks[-1]), kept))
                self.cache.lengths[row] += len(chunks[-1])
            unread = {row: new for row, new in unread.items() if len(new)}
            final = self._read(rows, torch.cat(chunks))
            for segment, part in zip(rows, final.split([one.keep for one in rows]), strict=True):
                finals[segment.cached].append(part)
        self.cache.loans = []
        if not any(keep):
            return torch.empty(0, 1)
        return self.walker.stack.unembed(torch.cat([part for found in finals for part in found]))

    def _read(self, rows: Sequence[Segment], tokens: Tokens) -> Resid:
        return self.walker.read(self.cache, rows, tokens, self.edits)

    def select(self, rows: Sequence[int]) -> None:
        """Keep these rows, in this order."""
        self.prompts = [self.prompts[row] for row in rows]
        self.cache.select(rows, in_place=True)

    def fork(self, rows: Sequence[int]) -> CachedSession:
        """A copy of these rows."""
        prompts = [self.prompts[row] for row in rows]
        return CachedSession(self.walker, self.edits, self.cache.fork(rows), prompts)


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
