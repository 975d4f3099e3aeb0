"""Prompts that begin alike are read once: a system prompt for all its chats, and a history for all its turns.

Within a batch, a row borrows its start from an earlier row. Between batches, a `Prefix` keeps what was read.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from jaxtyping import Int
from torch import Tensor

from instrlens.engine.cache import Cache, Loan

Signature = Int[Tensor, "pos feature"]
WORTH_SHARING = 16  # Fewer tokens than this are quicker to read again.


@dataclass
class Prefix:
    """Prompts that were read, kept so that later batches, under the same steering, can reuse their starts.

    Attributes:
        budget: The bytes to keep. The last prompt is kept whatever its size.
    """

    budget: float = 0
    _kept: list[tuple[Signature, Cache]] = field(default_factory=list)

    def longest(self, signature: Signature) -> tuple[int, Cache]:
        """How many of a prompt's tokens need no reading, and the cache of one row that has them."""
        found = [(common_length(known, signature), cache) for known, cache in self._kept]
        return max(found, key=lambda both: both[0], default=(0, Cache(1)))

    def keep(self, signatures: Sequence[Signature], cache: Cache) -> None:
        """Keep the rows of a batch, in place of the prompts that they go on from, and then of the oldest."""
        for row in range(0 if self.budget else len(signatures) - 1, len(signatures)):
            signature = signatures[row]
            self._kept = [
                (known, kept)
                for known, kept in self._kept
                if len(known) - common_length(known, signature) >= WORTH_SHARING
            ]
            self._kept.append((signature, cache.prefix(len(signature), row=row)))
            while len(self._kept) > 1 and sum(kept.row_bytes for _, kept in self._kept) > self.budget:
                del self._kept[0]


def loans_within(signatures: Sequence[Signature], known: Sequence[int], limits: Sequence[int]) -> list[Loan]:
    """What each row can take from an earlier one, beyond its `known` tokens and up to its limit."""
    loans: dict[int, Loan] = {}
    for row in range(1, len(signatures)):
        end = min(limits[row], common_length(signatures[row - 1], signatures[row]))
        lender = row - 1
        while lender in loans and loans[lender].end >= end:  # It has those tokens from another row too.
            lender = loans[lender].lender
        if end - known[row] >= WORTH_SHARING:
            loans[row] = Loan(row, lender, known[row], end)
    return list(loans.values())


def sharing_order(prompts: Sequence[Int[Tensor, " pos"]], costs: Sequence[int]) -> list[int]:
    """The order in which to batch some prompts: by cost, but with those that begin alike side by side."""
    order = sorted(range(len(prompts)), key=lambda at: prompts[at].tolist())
    common = [common_length(prompts[one][:, None], prompts[other][:, None]) for one, other in pairwise(order)]
    enough = min(common, default=0) + WORTH_SHARING
    families = [order[:1]] if order else []
    for at, length in zip(order[1:], common, strict=True):
        if length < enough:
            families.append([])
        families[-1].append(at)
    families.sort(key=lambda family: (max(costs[at] for at in family), min(family)))
    return [at for family in families for at in family]


def common_length(first: Signature, second: Signature) -> int:
    """How many leading positions two signatures share."""
    length = min(len(first), len(second))
    return int((first[:length] == second[:length]).all(dim=1).cumprod(dim=0).sum())
