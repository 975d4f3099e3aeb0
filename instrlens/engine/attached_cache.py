"""A cache that was filled in a `with` block. It knows what each row has read, and goes on only under that steering."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from jaxtyping import Int
from torch import Tensor

from instrlens.errors import InputError
from instrlens.models import passing
from instrlens.prompts import SpanMask

RowSpans = Mapping[str, SpanMask] | None  # None for a row that is left unsteered.


class Read(NamedTuple):
    """The tokens that a batch has read, and each row's spans."""

    tokens: Int[Tensor, "batch pos"]
    spans: Sequence[RowSpans]


def cached_length(cache: Any) -> int:
    """How many tokens a transformers cache has seen. In a hybrid's, layers without attention count none."""
    counting = [layer for layer in getattr(cache, "layers", ()) if hasattr(layer, "get_seq_length")]
    return next(filter(None, (int(layer.get_seq_length()) for layer in counting or [cache])), 0)


def reads_of(cache: Any) -> Mapping[str, Read | None]:
    """What each attachment that filled a cache has read, by its key. One with no spans has None."""
    return cache.attached_reads if isinstance(cache, _AttachedCache) else {}


def keep_read(cache: Any, key: str, read: Read | None) -> None:
    """Record on a cache what an attachment has read into it. A copy of the cache has the record too."""
    cache.attached_reads = {**reads_of(cache), key: read}
    if not isinstance(cache, _AttachedCache):
        cache.__class__ = _attached_class(cache.__class__)


@cache
def _attached_class(plain: type) -> type:
    return type(plain.__name__, (_AttachedCache, plain), {"plain_class": plain})


def _new_cache(plain: type) -> Any:
    return object.__new__(_attached_class(plain))


class _AttachedCache:
    """Mixed into the class of a transformers cache, for as long as it holds steered tokens."""

    plain_class: Any
    attached_reads: dict[str, Read | None]
    attached_layer = 0  # The last one that used the cache.

    def update(
        self: Any, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Any:
        self._note_layer(layer_idx)
        return self.plain_class.update(self, key_states, value_states, layer_idx, *args, **kwargs)

    def get_conv_state(self: Any, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        """A hybrid's pass may begin here."""
        self._note_layer(layer_idx)
        return self.plain_class.get_conv_state(self, layer_idx, *args, **kwargs)

    def has_previous_state(self: Any, *args: Any, **kwargs: Any) -> Any:
        """Or here, in older releases of transformers. Some of their caches take no layer."""
        layer = args[0] if args else kwargs.get("layer_idx")
        if layer is not None:
            self._note_layer(layer)
        return self.plain_class.has_previous_state(self, *args, **kwargs)

    def _note_layer(self: Any, layer: int) -> None:
        """As a pass begins, check that it is steered as the cache was."""
        if layer <= self.attached_layer:
            acting = {"", *(getattr(block, "key", "") for block in passing())}
            if not self.attached_reads.keys() <= acting and cached_length(self):
                raise InputError(
                    "This cache holds tokens that were read steered, and this pass isn't steered as they were, so the "
                    "reply would be half steered. Go on with the model from il.steered, or inside the block, that "
                    "filled it, or start from an empty cache."
                )
            self.attached_reads = {key: read for key, read in self.attached_reads.items() if key in acting}
        self.attached_layer = layer

    def reset(self: Any) -> None:
        del self.attached_reads
        self.__class__ = self.plain_class
        self.reset()

    def reorder_cache(self, beam_idx: Int[Tensor, " batch"]) -> None:
        self.plain_class.reorder_cache(self, beam_idx)
        self._keep_rows(beam_idx)

    def batch_select_indices(self, indices: Int[Tensor, " batch"]) -> None:
        self.plain_class.batch_select_indices(self, indices)
        self._keep_rows(indices)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.plain_class.batch_repeat_interleave(self, repeats)
        if read := next(filter(None, self.attached_reads.values()), None):
            self._keep_rows(torch.arange(len(read.tokens)).repeat_interleave(repeats))

    def _keep_rows(self, index: Any) -> None:
        reads = dict(self.attached_reads)
        for key, read in reads.items():
            if read is not None:
                rows = torch.arange(len(read.tokens), device=getattr(index, "device", "cpu"))[index].tolist()
                spans = [read.spans[row] for row in rows]
                # Beams change places within their prompt, and then the edits need not be made again.
                reads[key] = Read(read.tokens[rows], read.spans if spans == read.spans else spans)
        self.attached_reads = reads

    def __reduce_ex__(self, _protocol: Any) -> tuple[Any, ...]:
        return _new_cache, (self.plain_class,), vars(self)
