"""A vector that stands for an instruction, added at one layer and one token."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from instrlens.engine import Edits, Place, SpanRows
from instrlens.errors import InputError, check_count
from instrlens.models import Adapter
from instrlens.prompts import SpanMask, Spans
from instrlens.steering.latent import LatentMethod
from instrlens.steering.method import SpansByRow
from instrlens.steering.reading import Resid


@dataclass(frozen=True, eq=False, repr=False)
class TaskVector(LatentMethod):
    """Add `strength * vector` to the residual that enters `layer`, at the prompt's last token alone.

    The prompt needs no instruction and no span. `il.task_vectors(...).method(layer)` gives one.

    Raises:
        InputError: `layer` is missing, or `vector` or `strength` is malformed.

    Examples:
        >>> il.generate(model, "Peru:", steer=il.TaskVector(vector, layer=22))
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("layer", self.layer, minimum=0)

    def _edits(self, model: Adapter, rows: SpansByRow) -> Edits:
        assert self.layer is not None
        vector = self._vector_for(model)
        ends = SpanRows([_last_token(row) for row in rows])

        def edit(resid: Resid, place: Place) -> Resid:
            is_last = ends.at(place.rows, place.queries)[..., None]
            return torch.where(is_last, self._move(resid, vector.on(resid.device)), resid)

        return Edits.at("resid_pre", model.checked_layers([self.layer]), edit, ends)


def _last_token(row: Mapping[str, SpanMask]) -> SpanMask:
    if not isinstance(row, Spans) or row.last_token is None:
        raise InputError(
            "A task vector must know where the prompt ends. Pass it as steer=, or use "
            "method.apply(model, il.encode(model, prompt))."
        )
    return row.last_token
