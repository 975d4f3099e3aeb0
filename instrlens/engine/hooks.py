"""The hook path: run `Edits` as hooks on the model's own forward pass."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast, get_args

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from instrlens.engine.alignment import check_aligned
from instrlens.engine.attached_cache import Read, cached_length, keep_read, reads_of
from instrlens.engine.cancelling import stop_if_cancelled
from instrlens.engine.edits import Edits, KeyBias, Place, Scores, run_edits, run_score_edits
from instrlens.engine.logits import check_finite_logits
from instrlens.errors import InputError, ModelError
from instrlens.models import (
    ATTENTION_INPUTS,
    INSIDE_ATTENTION,
    Adapter,
    Block,
    Keys,
    ScopedHook,
    Site,
    Term,
    Tokens,
    attention_module,
    has_user_hooks,
    intercept,
    uncompiled,
)


def plain_logits(
    model: Adapter, tokens: Tokens, edits: Edits, row: int, keep: int
) -> Float[Tensor, "keep vocab"]:
    """The last `keep` logits of one whole pass of one prompt, which the edits know as `row`."""

    def last_only(_module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return args[0][:, -keep:], *args[1:]

    stop_if_cancelled()
    with ExitStack() as stack:
        # All logits of a long prompt take gigabytes. They are computed only if a user's hook might read them.
        if len(tokens) * model.n_vocab > 2**22 and not has_user_hooks(model):
            stack.enter_context(model.unembedding.register_forward_pre_hook(ScopedHook(last_only)))
        stack.enter_context(hooked(model, edits, row=row))
        return check_finite_logits(model.forward(tokens[None])[0, -keep:].clone())


@contextmanager
def hooked(model: Adapter, edits: Edits, *, row: int | None = None) -> Iterator[None]:
    """Attach `edits` in this thread. With `row`, every pass is of that prompt; otherwise batch row i is prompt i."""
    check_hookable(model, edits)
    with uncompiled(), following(model, Passes(model, edits, row, Seen())):
        yield


@contextmanager
def following(
    model: Adapter, passes: "Passes", block: Block | None = None, *, fused: bool = False
) -> Iterator[None]:
    """Show `passes` each forward pass of a user's `block`, or else of this thread, and have it make its edits.

    With `fused`, a layer whose scores only get a bias keeps its fused kernel. These are torch hooks, so
    TransformerLens's `reset_hooks`, which `run_with_cache` calls, leaves them on.
    """
    wrap = partial(ScopedHook, applies=None if block is None else block.is_passing)
    standing = passes.standing_edits().table
    inside = {"scores": passes.edit_scores, "pattern": passes.edit_pattern}

    def hook(site: Site, layer: int) -> AbstractContextManager[object]:
        change = partial(inside.get(site) or partial(passes.edit, site), layer)
        are_biases = all(isinstance(edit, KeyBias) for edit in passes.edits.table[site, layer])
        if fused and are_biases and (module := attention_module(model.blocks[layer])) is not None:
            return intercept(module, site, model.n_heads, change, wrap, terms=partial(passes.terms, layer))
        return model.hook(site, layer, change, wrap)

    with ExitStack() as stack:
        if passes.row is None:
            note = ScopedHook(passes.note_tokens, None if block is None else block.is_wanted)
            stack.enter_context(model.embedding.register_forward_pre_hook(note))
        for layer in sorted({0, *(layer for _, layer in standing)}):
            begin = wrap(partial(passes.begin_block, layer))
            stack.enter_context(model.blocks[layer].register_forward_pre_hook(begin, with_kwargs=True))
            for site in get_args(Site):
                if (site, layer) in standing:
                    stack.enter_context(hook(site, layer))
        yield


def check_hookable(model: Adapter, edits: Edits) -> None:
    """Refuse edits that no hook can reach."""
    if any(site in ATTENTION_INPUTS for site, _ in edits.table):
        raise ModelError(
            f"A head's query, key or value can be patched only on the fast path, which {model.name} isn't on. "
            "Leave out fast=False and your own hooks, or patch the path to the logits."
        )
    if model.scores_problem and any(site in INSIDE_ATTENTION for site, _ in edits.table):
        raise ModelError(
            f"Attention can't be steered or read through hooks on {model.name}: {model.scores_problem}."
        )
    # Finding a site may run the model, which must happen before any hook is on.
    for site, layer in edits.table:
        if site not in INSIDE_ATTENTION:
            model.point(site, layer)


@dataclass
class Seen:
    """The end of the longest pass that any thread has run in a block."""

    reached: int = 0


def _is_checkpointed() -> bool:
    """Whether the calling code runs under gradient checkpointing, or is run again by it.

    The reentrant kind runs inside an autograd function, where forward gradients are off. The other kind sets hooks
    on the tensors that autograd saves.
    """
    is_backward = torch._C._current_graph_task_id() != -1
    if is_backward or not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()):
        return True
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return torch.is_grad_enabled()


def _cache_of(arguments: Sequence[Any]) -> tuple[Any, int]:
    """A block's cache, and how many tokens it has seen. The scores don't show that, since a window cuts the keys."""
    for value in arguments:
        if hasattr(value, "get_seq_length"):
            return value, cached_length(value)
        if hasattr(value, "past_keys"):
            return value, value.past_keys.shape[1]
    return None, 0


class Passes(threading.local):
    """Follows the forward passes of one `with` block, to tell each edit where its activation comes from.

    Every thread follows its own passes.
    """

    def __init__(self, model: Adapter, edits: Edits, row: int | None, seen: Seen, key: str = "") -> None:
        self.model = model
        self.edits = edits
        self.row = row
        self.seen = seen
        self.key = key
        self.prompts_of_rows: Int[Tensor, " batch"] | None = None  # Where the cache has moved its rows.
        self.sinks = {layer: model.sinks(layer) for site, layer in edits.table if site == "scores"}
        self.batch = self.start = self.end = 0  # The rows and positions of the pass that is under way.
        self.layer = model.n_layers
        self.may_backpropagate = True  # Through the pass that is under way.
        # What the embedding saw of the pass that is about to begin: its tokens, and whether gradients were on.
        self.embedded: tuple[Tensor | None, bool] = None, True
        self.marked: dict[object, Bool[Tensor, "batch key"]] = {}  # The pass's masks, which its layers share.

    def standing_edits(self) -> Edits:
        """The edits whose hooks are on for every pass."""
        return self.edits

    def note_tokens(self, _module: nn.Module, args: tuple[Any, ...]) -> None:
        self.embedded = args[0] if args else None, torch.is_grad_enabled() or _is_checkpointed()

    def begin_block(
        self, layer: int, _module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.batch, queries = (args[0] if args else kwargs["hidden_states"]).shape[:2]
        if layer <= self.layer:  # A new pass begins.
            from transformers import Cache

            if not isinstance(kwargs.get("cache"), Cache | None):
                raise ModelError(
                    "A paged cache can't be steered. Pad the prompts into a batch, and use generate."
                )
            tokens, self.may_backpropagate = self.embedded
            self.embedded = None, True
            self.marked = {}
            cache, self.start = _cache_of([*args, *kwargs.values()])
            self.end = self.start + queries
            self.seen.reached = max(self.seen.reached, self.end)
            if self.row is None:
                are_ours = tokens is not None and tokens.shape == (self.batch, queries)
                self.begin_pass(tokens if are_ours else None, cache)
        # Later layers may keep no cache of their own, and may take only the pass's last tokens.
        self.layer = layer
        self.start = self.end - queries

    def begin_pass(self, tokens: Int[Tensor, "batch new"] | None, cache: Any) -> None:
        """Check that the user's pass fits the spans. It has no `tokens` if it was given embeddings."""
        # What such a cache has read is, for each row, the number of its prompt.
        known = reads_of(cache).get(self.key) if self.start else None
        read = known or Read(torch.arange(self.batch)[:, None], [None] * self.batch)
        if hasattr(cache, "reorder_cache"):
            keep_read(cache, self.key, read)
        prompts = read.tokens[:, 0].tolist()
        is_moved = prompts != list(range(self.batch))
        self.prompts_of_rows = read.tokens[:, 0] if is_moved else None
        for spans in self.edits.spans:
            if len(spans.lengths) not in (1, self.batch) and known is None:
                raise InputError(
                    f"There are {len(spans.lengths)} spans for {self.batch} rows. Give one for each, "
                    "and under beam search repeat it for each beam."
                )
            if len(set(spans.lengths)) > 1:
                raise InputError(f"The rows' spans have lengths {spans.lengths}. Pad them with il.pad_batch.")
            for row, ids in enumerate([] if tokens is None else tokens.tolist()):
                check_aligned(spans.spans[prompts[row] % len(spans.spans)], ids, self.start, row)

    def place(self, layer: int, n_keys: int, device: torch.device) -> Place:
        """Where the pass under way is, for an edit that sees so many keys."""
        if self.row is None and (self.may_backpropagate or torch.is_grad_enabled()) and _is_checkpointed():
            raise InputError(
                "Gradient checkpointing runs each block again in the backward pass, where it can't be steered as "
                "it was, so the gradients would be wrong. Call model.gradient_checkpointing_disable(), and set no "
                "hooks on saved tensors."
            )
        count = partial(torch.arange, device=device)
        rows = count(self.batch) if self.row is None else torch.full([self.batch], self.row, device=device)
        rows = rows if self.prompts_of_rows is None else self.prompts_of_rows.to(device)
        keys = count(n_keys) + max(self.end - n_keys, 0)
        return Place(layer, rows, count(self.start, self.end)[None], keys[None])

    def terms(self, layer: int, key: Keys) -> list[Term]:
        """What a layer's biases add to its fused attention."""
        terms = []
        for edit in cast(Sequence[KeyBias], self.edits.table["scores", layer]):
            kind = edit.keys, key.shape[2], key.device
            if kind not in self.marked or self.may_backpropagate:
                place = self.place(layer, key.shape[2], key.device)
                self.marked[kind] = edit.keys.at(place.rows, place.keys)
            terms.append(Term(edit.amounts.on(key.device), self.marked[kind]))
        return terms

    def edit_scores(self, layer: int, scores: Scores) -> Scores:
        hidden = scores <= max(torch.finfo(scores.dtype).min / 2, -1e30)
        wide = scores.to(torch.promote_types(scores.dtype, torch.float32))
        place = replace(self.place(layer, scores.shape[-1], scores.device), sinks=self.sinks[layer])
        edited = run_score_edits(self.edits.table["scores", layer], wide, hidden, place)
        return torch.where(hidden, scores, edited.to(scores.dtype))

    def edit_pattern(self, layer: int, pattern: Scores) -> Scores:
        wide = pattern.to(torch.promote_types(pattern.dtype, torch.float32))
        place = self.place(layer, pattern.shape[-1], pattern.device)
        return run_edits(self.edits.table["pattern", layer], wide, place).to(pattern.dtype)

    def edit(self, site: Site, layer: int, activation: Tensor) -> Tensor:
        shape = (self.model.n_heads, -1) if site == "head" else (-1,)
        laid = activation.reshape(self.batch, self.end - self.start, *shape)
        place = self.place(layer, self.end, activation.device)
        return run_edits(self.edits.table[site, layer], laid, place).reshape(activation.shape)
