"""See where attention goes, with and without steering."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from plotly.graph_objects import Figure
from torch import Tensor

from instrlens.engine import (
    Edits,
    Model,
    Place,
    Prefix,
    Steering,
    adapter_of,
    attention_pattern,
    bind,
    running,
)
from instrlens.errors import InputError, check_choice
from instrlens.prompts import INSTRUCTION, Encoded, PromptLike, SpanMask, instruction_places, reply_pieces
from instrlens.results import Provenance, Result, attention_figure, map_figure, token_labels
from instrlens.steering.answers import UNSTEERED, Methods, name_methods
from instrlens.steering.generation import generate
from instrlens.steering.reading import Continuation, continuation_tokens


@dataclass(frozen=True, eq=False, repr=False)
class AttentionMass(Result):
    """The share of attention on a span.

    Attributes:
        mass: The share, by layer, head and token. Column t is the query that gave `tokens[t]`, so column 0 is the
            prompt's last token. A hybrid's layers without attention are NaN.
        tokens: Each token of the answer, as text.
        span: The positions of the span's tokens in the prompt.
        steer: The steering method as it prints, or None.
        provenance: The model and the library versions behind it.

    Examples:
        >>> il.attention_mass(model, prompt).mass.mean(axis=(1, 2))  # The mean of each layer.
    """

    format: ClassVar[str] = "instrlens.attention_mass"

    mass: Float[np.ndarray, "layer head token"]
    tokens: list[str]
    span: list[int]
    steer: str | None
    provenance: Provenance

    def _finding(self) -> str:
        return (
            f"{self.provenance.model}, {self.steer or UNSTEERED}: mean attention of {np.nanmean(self.mass):.3f} on "
            f"{len(self.span)} tokens while giving {''.join(self.tokens)!r}"
        )

    def to_frame(self) -> pd.DataFrame:
        """A row for each layer, head and generated token."""
        layer, head, step = np.indices(self.mass.shape).reshape(3, -1)
        tokens = [self.tokens[at] for at in step]
        return pd.DataFrame(
            {"layer": layer, "head": head, "step": step, "token": tokens, "mass": self.mass.ravel()}
        ).dropna(ignore_index=True)

    def plot(self, *, by: Literal["token", "head"] = "token") -> Figure:
        """Draw the share of attention as a heat map over layers.

        Args:
            by: Set layers against generated "token" (the mean of heads) or against "head" (the mean of tokens).

        Returns:
            A Plotly figure, coloured from 0 to 1.

        Raises:
            InputError: `by` is neither of these.

        Examples:
            >>> il.attention_mass(model, prompt).plot(by="head")
        """
        check_choice("by", by, ("token", "head"))
        values = self.mass.mean(axis=1 if by == "token" else 2)
        labels = token_labels(self.tokens) if by == "token" else None
        title = f"Attention on the span, {self.steer or UNSTEERED}"
        return map_figure(
            values, title, self.provenance.layer_kinds, rows=by, labels=labels, measure="mass", limits=(0, 1)
        )


def read_attention(
    model: Model,
    prompt: Encoded,
    new: Int[Tensor, " new"],
    steer: Steering | None,
    spans: Sequence[SpanMask] = (),
    prefix: Prefix | None = None,
) -> Float[Tensor, "layer head query key"]:
    """Attention of the prompt's last token and `new` ones: summed over each of `spans`, or on each prompt token.

    Layers without attention are NaN.
    """
    with running(model) as engine:
        adapter = engine.model
        length = len(prompt.tokens)
        found = torch.full((adapter.n_layers, adapter.n_heads, len(new) + 1, len(spans) or length), torch.nan)

        def record(scores: Float[Tensor, "1 head q k"], place: Place) -> Float[Tensor, "1 head q k"]:
            wanted = place.queries[0] >= length - 1
            if wanted.any():
                pattern = attention_pattern(scores[:, :, wanted], place.sinks)[0, ..., :length].float().cpu()
                # A matrix product would be rounded under autocast.
                sums = [pattern[..., span.mask].sum(dim=-1) for span in spans]
                summed = torch.stack(sums, dim=-1) if spans else pattern
                found[place.layer][:, place.queries[0, wanted].cpu() - length + 1] = summed
            return scores

        edits = bind(steer, adapter, [prompt.spans]) + Edits.at("scores", adapter.attention_layers, record)
        # The tokens whose logits are kept are read anew, even if `prefix` has them.
        keep = 1 if prefix is None else len(new) + 1
        row = torch.cat([prompt.tokens.cpu(), new])
        engine.session(edits, 1, len(row)).start([row], [keep], prefix)
        return found


def attention_mass(
    model: Model,
    prompt: PromptLike,
    span: str | SpanMask = INSTRUCTION,
    *,
    steer: Steering | None = None,
    continuation: Continuation | None = None,
    max_new_tokens: int = 32,
    chat: bool | None = None,
) -> AttentionMass:
    """Measure attention on any span, by layer, head and token of the answer.

    Args:
        model: The model to read.
        prompt: One prompt, in any form.
        span: The name of a span, or a `SpanMask` over the encoded prompt. It need not be the steered one.
        steer: A method or a sum of methods, but not `Gated` or `Guidance`. None doesn't steer.
        continuation: The answer to follow, as text or token ids. None takes the greedy answer under `steer`.
        max_new_tokens: The most tokens in that greedy answer.
        chat: Whether to use the chat template. None uses it if there is one.

    Returns:
        The share of each head's attention that falls on the span, for each token of the answer.

    Raises:
        InputError: An argument is malformed, the prompt lacks the span, or the greedy answer is empty.
        ModelError: The model is unsupported, its attention can't be read, or its logits are not finite.

    Examples:
        >>> il.attention_mass(model, prompt, steer=il.InstABoost(2.0)).plot()
    """
    adapter = adapter_of(model)
    encoded = adapter.encoder(chat)(prompt)
    mask = encoded.spans[span] if isinstance(span, str) else encoded.with_spans(span=span).spans["span"]
    bind(steer, adapter, [encoded.spans])  # A gate or guidance is refused before any answer is written.
    if continuation is None:
        continuation = generate(model, encoded, steer=steer, max_new_tokens=max_new_tokens)[0].tokens
        if not len(continuation):
            raise InputError(
                "The model ends its turn at once, so there is no answer to follow. Pass continuation=."
            )
    new = continuation_tokens(adapter.encoder(chat), encoded, continuation)
    mass = read_attention(model, encoded, new[:-1], steer, [mask])[..., 0].double().numpy()
    tokens = reply_pieces(encoded, new.tolist())
    label = None if steer is None else repr(steer)
    return AttentionMass(mass, tokens, mask.indices, label, adapter.provenance())


def plot_attention(
    model: Model,
    prompt: PromptLike,
    steer: Methods,
    *,
    layers: Iterable[int] | None = None,
    chat: bool | None = None,
) -> Figure:
    """Draw the last token's attention over the prompt (the mean of heads), beside the change that each method makes.

    Args:
        model: The model to read.
        prompt: One prompt, in any form.
        steer: A method, a list of methods, or a mapping from labels to methods. The default label is the `repr`.
            `Gated` and `Guidance` are refused.
        layers: The layers to show. None is all that have attention.
        chat: Whether to use the chat template. None uses it if there is one.

    Returns:
        A Plotly figure of tokens against layers, with a panel for the unsteered model and one for each method.

    Raises:
        InputError: The prompt, a method or a layer is malformed, the prompt lacks a steered span, or labels clash.
        ModelError: The model is unsupported, its attention can't be read, or its logits are not finite.

    Examples:
        >>> il.plot_attention(model, prompt, [il.InstABoost(2.0), il.SpotLight(0.2)])
    """
    adapter = adapter_of(model)
    encoded = adapter.encoder(chat)(prompt)
    shown = adapter.checked_attention_layers(layers)
    nothing = torch.empty(0, dtype=torch.long)

    def pattern(method: Steering | None) -> Float[np.ndarray, "layer key"]:
        return read_attention(model, encoded, nothing, method)[shown, :, 0].mean(dim=1).numpy()

    named = name_methods(steer)
    base = pattern(None)
    changes = {label: pattern(method) - base for label, method in named.items()}
    marked = instruction_places(encoded)
    figure = attention_figure(base, changes, shown, token_labels(encoded.pieces), marked)
    return figure.update_xaxes(type="category", title="attention layer") if adapter.hybrid_kinds else figure
