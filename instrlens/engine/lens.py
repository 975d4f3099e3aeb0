"""`Lens`: any supported model, with the user's two hooks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from instrlens.engine.edits import Edits, Place, Scores, SpanRows
from instrlens.engine.probe import probe
from instrlens.engine.scope import Scope
from instrlens.models import Adapter, adapt
from instrlens.prompts import Encoded, PromptLike, SpanMask
from instrlens.results import LayerKind

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Hook = Callable[[Float[Tensor, "batch ..."], int], Float[Tensor, "#batch ..."] | None]
Resid = Float[Tensor, "batch pos d_model"]


class Lens:
    """A model with scoped hooks, addressed by a `SpanMask` in absolute token positions.

    Every function that takes a model takes a `Lens`. Wrapping runs a few tokens to prove that the model is a
    causal decoder and that the hooks have an effect.

    Args:
        model: A `TransformerBridge`, a `HookedTransformer`, a causal language model of transformers, or a `Lens`.
        tokenizer: The tokenizer of a transformers model. The others have their own.

    Attributes:
        model: The wrapped model.
        name: Its name, as results record it.
        n_layers: How many of its blocks run on text.
        layer_kinds: What each layer does: "attention", "state" for a recurrence or a convolution, "attention and
            state", or "mlp".
        attention_layers: The layers that have heads. In a hybrid, not all do.
        n_heads: How many query heads a block has.
        d_model: The width of the residual stream.
        n_ctx: The most tokens that it reads.

    Raises:
        InputError: `model` is none of these, or a transformers model comes without its tokenizer.
        ModelError: The model is not a causal decoder, or hooks have no effect on it.

    Examples:
        >>> from transformers import AutoModelForCausalLM, AutoTokenizer
        >>> network = AutoModelForCausalLM.from_pretrained("gpt2", dtype="float32")
        >>> model = il.Lens(network, tokenizer=AutoTokenizer.from_pretrained("gpt2"))
    """

    def __init__(self, model: Model, *, tokenizer: PreTrainedTokenizerBase | None = None) -> None:
        if isinstance(model, Lens):
            tokenizer = model._tokenizer if tokenizer is None else tokenizer
            model = model.model
        adapter = adapt(model, tokenizer)
        probe(adapter)
        self.model: Any = adapter.model
        self._tokenizer: Any = tokenizer
        self.name: str = adapter.name
        self.n_layers: int = adapter.n_layers
        self.layer_kinds: tuple[LayerKind, ...] = adapter.kinds
        self.attention_layers: list[int] = adapter.attention_layers
        self.n_heads: int = adapter.n_heads
        self.d_model: int = adapter.d_model
        self.n_ctx: int = adapter.n_ctx

    @property
    def tokenizer(self) -> Any:
        """The model's tokenizer."""
        return adapter_of(self).tokenizer

    @property
    def device(self) -> torch.device:
        """Where tokens go in."""
        return adapter_of(self).device

    @property
    def dtype(self) -> torch.dtype:
        """The weights' dtype."""
        return adapter_of(self).dtype

    def resid_pre(
        self, span: SpanMask | Sequence[SpanMask], hook: Hook, *, layers: int | Iterable[int] | None = None
    ) -> AbstractContextManager[None]:
        """Within a `with` block, call `hook(resid, layer)` on a copy of each `resid_pre` [batch, pos, d_model].

        Args:
            span: One mask for all rows, or one for each.
            hook: What it returns replaces the span's positions and no others. None changes nothing.
            layers: Where to call it. None is every layer.

        Returns:
            A context manager that can be entered many times. When a block ends, the model is as it was.

        Raises:
            InputError: A span or a layer is malformed, or a pass within the block doesn't fit the spans.
            ModelError: The model is unsupported.

        Examples:
            >>> encoded = il.encode(model, prompt)
            >>> with il.Lens(model).resid_pre(encoded.spans["instruction"], lambda resid, layer: 0 * resid, layers=4):
            ...     logits = model(encoded.tokens[None])
        """
        model = adapter_of(self)
        spans = SpanRows([span] if isinstance(span, SpanMask) else span)

        def edit(resid: Resid, place: Place) -> Resid:
            new = hook(resid.clone(), place.layer)
            marked = spans.at(place.rows, place.queries)[:, :, None]
            return resid if new is None else torch.where(marked, new.to(resid), resid)

        return Scope(model, Edits.at("resid_pre", model.checked_layers(layers), edit, spans))

    def attn_scores(
        self, span: SpanMask | Sequence[SpanMask], hook: Hook, *, layers: int | Iterable[int] | None = None
    ) -> AbstractContextManager[None]:
        """As `resid_pre`, for pre-softmax scores [batch, head, query, key]. Masked keys are -inf and stay masked.

        Args:
            span: One mask for all rows, or one for each.
            hook: What it returns replaces the scores of the span's keys and no others. None changes nothing.
            layers: Where to call it. None is every layer. Those without attention have no scores.

        Returns:
            A context manager that can be entered many times. When a block ends, the model is as it was.

        Raises:
            InputError: A span or a layer is malformed, or a pass within the block doesn't fit the spans.
            ModelError: Hooks can't reach this model's attention scores.

        Examples:
            >>> encoded = il.encode(model, prompt)
            >>> with il.Lens(model).attn_scores(encoded.spans["instruction"], lambda scores, layer: scores + 2):
            ...     logits = model(encoded.tokens[None])
        """
        model = adapter_of(self)
        spans = SpanRows([span] if isinstance(span, SpanMask) else span)

        def edit(scores: Scores, place: Place) -> Scores:
            new = hook(scores.clone(), place.layer)
            marked = spans.at(place.rows, place.keys)[:, None, None]
            return scores if new is None else torch.where(marked, new.to(scores), scores)

        return Scope(model, Edits.at("scores", model.checked_attention_layers(layers), edit, spans))

    def __repr__(self) -> str:
        return (
            f"Lens({self.name!r}, {self.n_layers} layers, {self.n_heads} heads, {self.dtype}, {self.device})"
        )


Model = nn.Module | Lens


def as_lens(model: Model) -> Lens:
    """`model` if it is a `Lens`, otherwise one around it."""
    return model if isinstance(model, Lens) else Lens(model)


def adapter_of(model: Model) -> Adapter:
    """The package's own view of a user's model, as it is now."""
    adapter = adapt(model.model, model._tokenizer) if isinstance(model, Lens) else adapt(model)
    probe(adapter)
    return adapter


def encode(
    model: Model,
    prompt: PromptLike,
    *,
    chat: bool | None = None,
    keep_tags: bool = False,
    thinking: bool = False,
) -> Encoded:
    """Tokenise a prompt and find its spans.

    Args:
        model: The model whose tokenizer and chat template to use.
        prompt: Text with `[INSTR]…[/INSTR]` or `[SPAN name]…[/SPAN]`, messages of such text, a `Prompt`
            or a `Chat`.
        chat: Whether to use the chat template. None uses it if there is one.
        keep_tags: Leave the tags in the text. They are not part of the span.
        thinking: Let a thinking template open its reasoning block.

    Returns:
        The text, its tokens on the model's device, and its spans by name. `[INSTR]` marks the span "instruction".

    Raises:
        InputError: The prompt or its markup is malformed, it is too long, or the chat template can't take it.
        ModelError: The model is unsupported, or its tokenizer is not a fast one.

    Examples:
        >>> il.encode(model, "[INSTR]Answer in French.[/INSTR] What is a cat?").spans["instruction"]
    """
    adapter = adapter_of(model)
    return adapter.encoder(chat, keep_tags=keep_tags, thinking=thinking, device=adapter.device)(prompt)
