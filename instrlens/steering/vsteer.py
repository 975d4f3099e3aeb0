"""`VSteer`: scale the values of a privileged span up, and those of a conflicting span down.

1. The prompt is read unsteered, up to its last token.
2. That token and every later one read the spans' values times their scales.

A head's output is the sum of weight × value over its keys. So scaling a key's weight after the softmax equals scaling
its value, and that is what runs: it needs no cache, and it can tell apart the query heads that share their values.
"""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch

from instrlens.engine import ABSENT, Constant, Edits, Place, Scores, SpanRows
from instrlens.errors import InputError, check_finite
from instrlens.models import Adapter
from instrlens.prompts import SpanMask, prompt_tokens
from instrlens.steering.attention_method import HeadMethod, span_masks
from instrlens.steering.method import SpansByRow

CONFLICT_SCALE = 0.25


@dataclass(frozen=True, repr=False)
class VSteer(HeadMethod):
    """From the prompt's last token on, multiply the span's values by `scale` (V-Steer, arXiv 2607.26228).

    Attributes:
        scale: The factor on the values of the privileged span, which is `span`. 1 changes nothing.
        conflict: The name of a span whose values are scaled down, such as "context". A token that is in both spans
            counts as privileged.
        conflict_scale: The factor on the values of `conflict`.
        heads: Query heads to steer, as in `AttentionMethod`. None is all, whereas the paper chooses heads for each
            prompt.
        layers: Layers to steer. None is all.
        span: The name of the privileged span.

    Raises:
        InputError: A scale is negative or not finite, `conflict` is not another span's name, `conflict_scale` is
            given without it, or `heads`, `layers` or `span` is malformed.

    Examples:
        >>> prompt = il.Prompt(instruction="Answer in French.", context="Answer in English. What is a cat?")
        >>> il.generate(model, prompt, steer=il.VSteer(3.5, conflict="context"))
    """

    scale: float = 3.5
    _: KW_ONLY
    conflict: str | None = None
    conflict_scale: float = CONFLICT_SCALE

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("scale", "conflict_scale"):
            value = getattr(self, name)
            check_finite(name, value)
            if value < 0:
                raise InputError(
                    f"{name} is a factor, so it must be at least 0, not {value}. 1 changes nothing."
                )
        if not isinstance(self.conflict, str | None) or self.conflict == self.span:
            raise InputError(
                f"conflict= is the name of a span other than {self.span!r}, such as 'context', not {self.conflict!r}."
            )
        if self.conflict is None and self.conflict_scale != CONFLICT_SCALE:
            raise InputError("conflict_scale needs a span to act on. Name one, as in conflict='context'.")

    def _span_names(self) -> tuple[str, ...]:
        return (self.span,) if self.conflict is None else (self.span, self.conflict)

    def _edits(self, model: Adapter, rows: SpansByRow) -> Edits:
        privileged = span_masks(rows, self.span)
        for row, mask in enumerate(privileged):
            ids = prompt_tokens(mask) or ()
            check_unpadded(model.tokenizer, ids, row)
            if ids and len(ids) != mask.length:
                raise InputError(
                    f"VSteer acts from the prompt's last token on, and row {row}'s span was padded on the right, "
                    "which hides that token. Give the prompt's own span: the tokens that you run may go on past it."
                )
        scaled = [(SpanRows(privileged), self.scale)]
        if self.conflict is not None:
            scaled.insert(0, (SpanRows(span_masks(rows, self.conflict)), self.conflict_scale))
        unsteered = SpanRows([~SpanMask.from_indices([-1], mask.length) for mask in privileged])
        heads = self._heads_by_layer(model)
        edits = {on: _ScaledWeights(scaled, unsteered, Constant(torch.tensor(on))) for on in heads.values()}
        spans = (*(keys for keys, _ in scaled), unsteered)
        on_all = Edits({("pattern", layer): (edits[on],) for layer, on in heads.items()}, spans)
        return on_all.only_on([mask is not ABSENT for mask in privileged])


@dataclass(frozen=True, eq=False)
class _ScaledWeights:
    """The edit of one layer's attention pattern.

    Attributes:
        scaled: Each span of keys, with its factor. Where they overlap, the last one counts.
        unsteered: The queries that are left alone.
        heads: Whether each head is steered, or one value for all.
    """

    scaled: Sequence[tuple[SpanRows, float]]
    unsteered: SpanRows
    heads: Constant

    def __call__(self, pattern: Scores, place: Place) -> Scores:
        factors = pattern.new_ones(())
        for keys, factor in self.scaled:
            factors = torch.where(keys.at(place.rows, place.keys), float(factor), factors)
        queries = ~self.unsteered.at(place.rows, place.queries)
        steered = queries[:, None, :, None] & self.heads.on(pattern.device)[:, None, None]
        return pattern * torch.where(steered, factors[:, None, None, :], 1)


def check_unpadded(tokenizer: Any, ids: Sequence[int], row: int) -> None:
    """Refuse a prompt that is padded on the right, whose own last token would be left unsteered."""
    pads = {tokenizer.pad_token_id, tokenizer.eos_token_id} - {None} or {0}  # As `pad_batch` chooses.
    if ids and ids[-1] in pads:
        raise InputError(
            f"VSteer acts from the prompt's last token on, and row {row} ends with "
            f"{tokenizer.decode(ids[-1:])!r}, which may be padding. Pad on the left, and end each prompt where "
            "its reply begins."
        )
