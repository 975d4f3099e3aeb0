"""Patch one span at every layer, and return the raw logits."""

from collections.abc import Sequence

from jaxtyping import Float, Int
from torch import Tensor

from instrlens.engine import Group, Model, PatchBranch, Runs, Variant, running, sweep
from instrlens.errors import InputError
from instrlens.prompts import SpanMask


def patch_sweep(
    model: Model,
    base_tokens: Int[Tensor, " pos"],
    source_tokens: Int[Tensor, " pos"],
    span: SpanMask,
    *,
    fast: bool = True,
    memory_mb: float | None = None,
) -> Float[Tensor, "layer vocab"]:
    """Run the base prompt with `resid_pre` on `span` taken from the source, at one layer at a time.

    Args:
        model: The model to patch.
        base_tokens: The token ids of the prompt that receives the patch.
        source_tokens: Those of the prompt that gives it, which has as many tokens.
        span: The positions to patch.
        fast: False runs the plain hook loop. So does a model on which the fast path can't be exact, with a warning.
        memory_mb: Working MiB to aim for, above the weights. None is 512, or a third of what a GPU has free.

    Returns:
        The base prompt's last-position logits in float32, [layer, vocab]. Row i is with the patch at layer i.

    Raises:
        InputError: The tokens are malformed or unequally many, or the span is empty or of another length.
        ModelError: The model is unsupported, memory runs out, or its logits are not finite.

    Examples:
        >>> base, source = il.encode(model, pair.base), il.encode(model, pair.source)
        >>> il.patch_sweep(model, base.tokens, source.tokens, base.spans["instruction"]).argmax(dim=-1)
    """
    with running(model, fast=fast, memory_mb=memory_mb) as engine:
        base = engine.model.encoder(False).checked_tokens("base_tokens", base_tokens)
        source = engine.model.encoder(False).checked_tokens("source_tokens", source_tokens)
        if len(base) != len(source):
            raise InputError(
                f"The base has {len(base)} tokens and the source {len(source)}. "
                "Patching needs equal lengths: choose instructions with equally many tokens."
            )
        if not isinstance(span, SpanMask) or span.length != len(base) or not span:
            raise InputError(f"span must be a SpanMask that marks some of {len(base)} tokens, not {span!r}.")

        def measure(runs: Runs, _some: Sequence[int]) -> list[Float[Tensor, "layer vocab"]]:
            variants = [Variant(layer, runs.edits) for layer in range(engine.model.n_layers)]
            [(_, logits)] = runs.branch([PatchBranch(0, span.mask)], variants)
            return [logits[:, 0].float().contiguous()]

        return next(sweep(engine, [[Group([base, source])]], measure))
