"""The hook path for someone else's loop, in which each new batch brings its own spans."""

import uuid
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from instrlens.engine.attached_cache import Read, RowSpans, keep_read, reads_of
from instrlens.engine.edits import ABSENT, Edits, Steering, bind
from instrlens.engine.hooks import Passes, Seen, following
from instrlens.engine.scope import Scope
from instrlens.errors import InputError, ModelError
from instrlens.models import INSIDE_ATTENTION, PROJECTIONS, Adapter, ScopedHook, generate_prompts


@dataclass(frozen=True)
class Attachment:
    """A method, and how to find its spans.

    Attributes:
        names: The spans that it steers.
        find: From a row's index and token ids to its spans.
        reads_prompt: The method may treat the prompt's tokens and generated ones differently.
        reads_last: It also treats the prompt's last token differently from those before it.
    """

    steer: Steering
    names: Sequence[str]
    find: Callable[[int, Sequence[int]], RowSpans]
    reads_prompt: bool
    reads_last: bool = False

    def edits(self, model: Adapter, rows: Sequence[RowSpans]) -> Edits:
        """The method's edits for these rows."""
        stand_in = dict.fromkeys(self.names, ABSENT)
        edits = bind(self.steer, model, [stand_in if row is None else row for row in rows])
        return edits.only_on([row is not None for row in rows])


class AttachedScope(Scope):
    """An attachment, as a value that can be entered any number of times."""

    runs_all_layers = True

    def __init__(self, model: Adapter, attachment: Attachment) -> None:
        edits = attachment.edits(model, [None if attachment.names else {}])
        super().__init__(model, edits, key=uuid.uuid4().hex)
        self.attachment = attachment

    def _hooked(self) -> AbstractContextManager[None]:
        passes = _AttachedPasses(self.model, self._edits, self._seen, self)
        return following(self.model, passes, self, fused=True)

    def _check_ended(self, reached: int) -> None:
        if not reached:
            warnings.warn(
                "The model didn't run inside this `with` block, so nothing was steered. For work that runs later, "
                "such as a stream or a lazy pipeline, use il.steered.",
                stacklevel=3,
            )


class _AttachedPasses(Passes):
    """Finds the spans as each batch begins."""

    def __init__(self, model: Adapter, edits: Edits, seen: Seen, scope: AttachedScope) -> None:
        super().__init__(model, edits, None, seen, scope.key)
        self.scope = scope
        self.attachment = scope.attachment
        self.last: Read | None = None
        self.last_call: Tensor | None = None  # The prompts of `generate`, if that made the last pass.
        self.given: Tensor | None = None  # The prompts that the last call of `generate` was given,
        self.prompts = torch.empty(0)  # a copy with one for each row,
        self.prompt_spans: Sequence[RowSpans] = ()  # and their spans.

    def begin_pass(self, tokens: Int[Tensor, "batch new"] | None, cache: Any) -> None:
        kernel = self.model.config.get_text_config()._attn_implementation
        shows_scores = kernel in (None, "sdpa", "eager")
        if not shows_scores and any(site in INSIDE_ATTENTION for site, _ in self.edits.table):
            raise ModelError(
                f"Attention can't be steered under {kernel!r}. Load the model with attn_implementation='sdpa'."
            )
        if self.start and self.key not in reads_of(cache):
            raise _unsteered_cache()
        read = self._read(tokens, cache) if self.attachment.names else None
        if cache is not None:
            keep_read(cache, self.key, read)
        if self.start < self.edits.spans_end:
            self._hook_projections()

    def standing_edits(self) -> Edits:
        return self.edits.after_spans

    def _hook_projections(self) -> None:
        """Only a pass that reads a span has these hooks, so that decoding runs without them."""
        for site, layer in self.edits.table:
            if site in PROJECTIONS:
                hook = self.model.hook(site, layer, partial(self.edit, site, layer), ScopedHook)
                self.scope.keep_for_pass(hook)

    def _read(self, tokens: Int[Tensor, "batch new"] | None, cache: Any) -> Read:
        if tokens is None:
            raise InputError(
                "The instruction is found in token ids, and this pass has none. Pass input_ids and not "
                "inputs_embeds. If another thread opened the block during this pass, use il.steered."
            )
        before = reads_of(cache)[self.key] if self.start else None
        read = self._begin(tokens, cache) if before is None else self._continue(tokens, before)
        if self.last is None or read.spans is not self.last.spans:
            self.edits = self.attachment.edits(self.model, read.spans)
        self.last = read
        self.last_call = generate_prompts(self.model.network)
        return read

    def _of_prompts(self, whole: Int[Tensor, "batch pos"]) -> Sequence[RowSpans] | None:
        """The spans of `generate`'s prompts, if these rows are read for those. A pass may hold less, or guesses too."""
        given = generate_prompts(self.model.network)
        if given is None or self.batch % len(given):
            return None
        prompts = given.to(whole.device).repeat_interleave(self.batch // len(given), dim=0)
        shared = min(whole.shape[1], prompts.shape[1])
        if not torch.equal(whole[:, :shared], prompts[:, :shared]):
            return None
        self.given = given
        if not torch.equal(prompts, self.prompts.to(prompts)):
            self.prompt_spans = self._find(prompts)
            self.prompts = prompts
        return self.prompt_spans

    def _begin(self, tokens: Int[Tensor, "batch pos"], cache: Any) -> Read:
        """A pass from position 0: new prompts or, in a loop without a cache, the last rows and one more token."""
        if spans := self._of_prompts(tokens):
            return Read(tokens.clone(), spans)
        spans = self._inherited(tokens)
        # With use_cache=False it is such a loop. Otherwise it may be a new prompt that is one token longer.
        if spans is not None and cache is not None:
            if self.attachment.reads_prompt:
                raise InputError(
                    f"{self.attachment.steer!r} tells the prompt from generated tokens, and this pass is the last "
                    "and one more token. In a loop, pass use_cache=False. For a new prompt, call model.generate."
                )
            if None in spans:
                spans = None
        return Read(tokens.clone(), spans or self._find(tokens))

    def _inherited(self, tokens: Int[Tensor, "batch pos"]) -> Sequence[RowSpans] | None:
        """The last pass's spans, if each row is one of its rows and one more token, in the same call or in none."""
        if generate_prompts(self.model.network) is not self.last_call:
            return None
        if self.last is None or self.last.tokens.shape != tokens[:, :-1].shape:
            return None
        before = self.last.tokens.tolist()
        rows = tokens[:, :-1].tolist()
        if rows == before:
            return self.last.spans
        if not all(row in before for row in rows):
            return None
        return [self.last.spans[before.index(row)] for row in rows]  # Beams change places.

    def _continue(self, tokens: Int[Tensor, "batch new"], before: Read) -> Read:
        """A pass that goes on from a cache."""
        if before.tokens.shape[1] < self.start:
            raise _unsteered_cache()
        if len(before.tokens) != self.batch:
            raise InputError(
                f"This cache was filled for {len(before.tokens)} rows and now has {self.batch}, so their "
                "instructions can't be followed. Fill it with the whole batch."
            )
        whole = torch.cat([before.tokens[:, : self.start], tokens], dim=1)
        if before.spans is self.prompt_spans and generate_prompts(self.model.network) is self.given:
            return Read(whole, before.spans)  # A step of the same call needs no wait for the device.
        spans = self._of_prompts(whole)
        if spans is None and self.attachment.reads_prompt:
            raise InputError(
                f"{self.attachment.steer!r} tells the prompt from generated tokens, and a pass on a cache could be "
                "either. Call model.generate with the whole prompt, or pass use_cache=False."
            )
        if spans is None:
            is_step = tokens.shape[1] == 1 and before.tokens.shape[1] == self.start
            spans = before.spans if is_step else self._find(whole)
        if spans is not before.spans:
            for row, (old, new) in enumerate(zip(before.spans, spans, strict=True)):
                if self._cached(old) != self._cached(new):
                    raise InputError(
                        f"In row {row} the instruction, or the prompt's end, is now found elsewhere than when its "
                        "cache was filled. Read the whole prompt in one pass."
                    )
        return Read(whole, spans)

    def _cached(self, spans: RowSpans) -> set[tuple[str, int]]:
        """What of a row's spans has steered the tokens in the cache."""
        marked = set[tuple[str, int]]()
        for name, span in (spans or {}).items():
            marked |= {(name, at) for at in span.indices if at < self.start}
            if self.attachment.reads_prompt:
                marked.add(("", min(span.length, self.start)))
            if self.attachment.reads_last:
                marked.add(("", min(span.length - 1, self.start)))
        return marked

    def _find(self, tokens: Int[Tensor, "batch pos"]) -> list[RowSpans]:
        rows = list(map(tuple, tokens.tolist()))
        found = dict[tuple[int, ...], RowSpans]()
        for index, ids in enumerate(rows):
            if ids not in found:  # Beams and samples repeat a prompt.
                found[ids] = self.attachment.find(index, list(ids))
        return [found[ids] for ids in rows]


def _unsteered_cache() -> InputError:
    return InputError(
        "This cache holds tokens that were read without this attachment, and so unsteered. Start from an "
        "empty cache. To keep one, fill it and go on with it on one model from il.steered."
    )
