"""Reach the attention scores or pattern of a block that has no hook for them.

While the block runs, torch shows us each function that it calls. The scores are the input of its first
softmax and the pattern is its output. Or both lie inside `scaled_dot_product_attention`, which is then written out.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from instrlens.errors import ModelError
from instrlens.models.interface import Keys, Term, biased_attention
from instrlens.models.points import Change, Site, Wrap

_SOFTMAXES = (nn.functional.softmax, torch.softmax, Tensor.softmax)
_FUSED = nn.functional.scaled_dot_product_attention

Terms = Callable[[Keys], Sequence[Term]]
"""From a layer's keys to what its attention is to add."""


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.watchers: list[_Watcher] = []  # As on torch's own stack of modes, which is each thread's own.


_THIS_THREAD = _ThisThread()


class NoScoresError(ModelError):
    """A block ran without showing its attention scores."""


def stop_watching() -> None:
    """End this thread's interceptions. They end by themselves, unless Ctrl-C skips the hook that does it."""
    while _THIS_THREAD.watchers:
        _THIS_THREAD.watchers.pop().__exit__(None, None, None)


@contextmanager
def intercept(
    block: nn.Module,
    site: Site,
    n_heads: int,
    change: Change,
    wrap: Wrap,
    *,
    required: bool = True,
    terms: Terms | None = None,
) -> Iterator[None]:
    """Within a `with` block, pass `block`'s "scores" or "pattern" [batch, head, query, key] through `change`.

    If they are `required`, a run of the block that shows none raises `NoScoresError`. If `change` only adds `terms`,
    and `block` is the attention itself, a fused kernel stays fused.
    """

    def begin(_module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        n_tokens = (args[0] if args else kwargs["hidden_states"]).shape[:-1].numel()
        _THIS_THREAD.watchers.append(_Watcher(site, n_heads, n_tokens, change, terms).__enter__())

    def stop() -> _Watcher | None:
        watchers = _THIS_THREAD.watchers
        if not watchers or watchers[-1].change is not change:
            return None
        watchers[-1].__exit__(None, None, None)
        return watchers.pop()

    def end(_module: nn.Module, _args: object, output: object) -> None:
        watcher = stop()
        has_run = output is not None  # None follows an error.
        if required and has_run and watcher is not None and not watcher.done:
            raise NoScoresError(
                "This model's attention shows no scores to a hook. Load it with attn_implementation='sdpa' or 'eager'."
            )

    with (
        block.register_forward_pre_hook(wrap(begin), with_kwargs=True),
        block.register_forward_hook(wrap(end), always_call=True, prepend=True),
    ):
        try:
            yield
        finally:
            if any(watcher.change is change for watcher in _THIS_THREAD.watchers):
                stop_watching()


class _Watcher(TorchFunctionMode):
    def __init__(self, site: Site, n_heads: int, n_tokens: int, change: Change, terms: Terms | None) -> None:
        super().__init__()
        self.site = site
        self.n_heads = n_heads
        self.n_tokens = n_tokens
        self.change = change
        self.terms = terms
        self.done = False
        self.multiplied = False
        self.has_sinks = False

    def __torch_function__(
        self,
        func: Callable[..., Any],
        _types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is _FUSED and self.terms is not None:
            self.done = True
            return biased_attention(self.terms(args[1]), self.n_heads, *args, **kwargs)
        # Differential attention attends twice. Inside the attention itself, that is told from any other softmax.
        if args and (not self.done or (self.terms is not None and not self.has_sinks)):
            if func is _FUSED:
                return self._attend(*args, **kwargs)
            if func in _SOFTMAXES and self._are_scores(args[0]):
                return self._softmax(args[0], lambda scores: func(scores, *args[1:], **kwargs))
            if func in (torch.matmul, Tensor.matmul, Tensor.__matmul__):
                self.multiplied = True
            elif func is torch.cat and self.multiplied and self._are_scores_and_sinks(args[0]):
                self.has_sinks = True
                if self.site == "scores":
                    args = ([self._edit(args[0][0]), args[0][1]], *args[1:])
        return func(*args, **kwargs)

    def _softmax(
        self, scores: Float[Tensor, "*batch query key"], softmax: Change
    ) -> Float[Tensor, "*batch query key"]:
        """The pattern, with the change made before the softmax or after it."""
        if self.site == "scores":
            return softmax(self._edit(scores))
        pattern = softmax(scores)
        if self.has_sinks:  # Their column is the last, and is of no token.
            return torch.cat([self._edit(pattern[..., :-1]), pattern[..., -1:]], dim=-1)
        return self._edit(pattern)

    def _are_scores(self, values: Tensor) -> bool:
        """A router's softmax has a row for each token, and attention's one for each token and head."""
        return values.ndim > 2 and values.shape[:-1].numel() >= self.n_tokens * self.n_heads

    def _are_scores_and_sinks(self, parts: list[Tensor]) -> bool:
        return len(parts) == 2 and parts[1].ndim == 4 and parts[1].shape[1::2] == (self.n_heads, 1)

    def _edit(self, scores: Float[Tensor, "*batch query key"]) -> Float[Tensor, "*batch query key"]:
        self.done = True
        # Some models fold the heads into the batch, and some fold grouped heads into the queries.
        batch = len(scores) if scores.ndim == 4 else len(scores) // self.n_heads
        return self.change(scores.reshape(batch, self.n_heads, -1, scores.shape[-1])).reshape(scores.shape)

    def _attend(
        self,
        query: Float[Tensor, "batch head query d_head"],
        key: Float[Tensor, "batch kv_head key d_head"],
        value: Float[Tensor, "batch kv_head key d_value"],
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Float[Tensor, "batch head query d_value"]:
        key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for part in (key, value))
        scores = (query * (scale or query.shape[-1] ** -0.5)) @ key.transpose(-1, -2)
        if is_causal:
            attn_mask = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril()
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            scores = scores.masked_fill(~attn_mask, torch.finfo(scores.dtype).min)
        elif attn_mask is not None:
            scores = scores + attn_mask
        wide = torch.promote_types(scores.dtype, torch.float32)
        pattern = self._softmax(scores, partial(torch.softmax, dim=-1, dtype=wide)).to(value.dtype)
        return nn.functional.dropout(pattern, dropout_p) @ value
