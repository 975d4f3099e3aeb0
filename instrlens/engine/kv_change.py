"""The edit that changes the keys or the values of a span's own tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from instrlens.engine.edits import Constant, Place, SpanRows
from instrlens.prompts import SpanMask


class NumberedSpans(SpanRows):
    """Spans whose tokens each have a number, from 1. Every other token has 0."""

    def __init__(self, spans: Sequence[SpanMask], numbers: Sequence[Sequence[int]]) -> None:
        super().__init__(spans)
        table = torch.zeros(self._table.value.shape, dtype=torch.long)
        for row, span, own in zip(table, spans, numbers, strict=True):
            row[span.indices] = torch.tensor(own, dtype=torch.long)
        self._marks = Constant(table)


@dataclass(frozen=True, eq=False)
class KVChange:
    """An edit at "k_proj" or "v_proj". The span's token number n gets entry n - 1 of `change`."""

    span: NumberedSpans
    change: Constant  # [token, kv_head, d_head]

    def __call__(
        self, projected: Float[Tensor, "batch query column"], place: Place
    ) -> Float[Tensor, "batch query column"]:
        change = torch.nn.functional.pad(self.change.on(projected.device), (0, 0, 0, 0, 1, 0))
        numbers: Int[Tensor, "batch query"] = self.span.marks(place.rows, place.queries)
        return changed_heads(projected, change[numbers])


def changed_heads(
    projected: Float[Tensor, "*token column"], change: Float[Tensor, "*token kv_head d_head"]
) -> Float[Tensor, "*token column"]:
    """Keys or values with a change added, in units of the root mean square of that token's head."""
    heads = projected.unflatten(-1, change.shape[-2:])
    wide = heads.to(torch.promote_types(heads.dtype, torch.float32))
    size = torch.linalg.vector_norm(wide, dim=-1, keepdim=True) / heads.shape[-1] ** 0.5
    return (wide + size * change).to(heads.dtype).flatten(-2)
