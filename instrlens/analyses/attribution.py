"""Estimate every cell's patched metric from gradients."""

from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from instrlens.engine import Activation, Activations, Edits, Place, Rerun, SpanRows, Variant, spread_like
from instrlens.errors import InputError, ModelError
from instrlens.experiment import BASE, SOURCE, CleanBatch, Span
from instrlens.models import Site


def estimate_cells(
    span: Span, site: Site, steps: int | None, batch: CleanBatch
) -> Float[Tensor, "pair layer *head"]:
    """The base's metric, plus its gradient times the source's activation less the base's.

    With `steps`, the gradient is a mean over so many inputs on the line from the base's embeddings to the source's.
    """
    model = batch.engine.model
    runs = batch.runs
    spans = SpanRows(batch.masks(span))
    if model.has_side_channel and (steps is not None or site == "resid_pre"):
        raise ModelError(
            f"The blocks of {model.name} read more of a token than its residual, which a gradient in the residual "
            "misses. Patch exactly, or estimate another site without steps."
        )
    base = batch.activations(span, BASE, site)
    source = batch.activations(span, SOURCE, site)
    # The gradient in each cell's share of its patch, at a share of 0, is the estimate.
    heads = [model.n_heads] if site == "head" else []
    shares = torch.zeros(len(runs.groups), model.n_layers, *heads, requires_grad=True)

    def add_share(activation: Activation, place: Place) -> Activation:
        new, old = (side.at(site, place.layer, place, activation.detach()) for side in (source, base))
        change = (new - old) * spread_like(spans.at(place.rows, place.queries), new)
        share = shares[:, place.layer].to(new.device)[place.rows].unsqueeze(1)
        return activation + (spread_like(share, new) * change).to(activation.dtype)

    starts = batch.starts(span)
    paths = [Edits()]
    if steps is not None:
        if runs.groups[0].opening is not None:
            raise InputError("Integrated gradients need prompts that align token by token. Leave out steps.")
        starts = {at: runs.groups[at].fork for at in batch.usable}
        embedded = Activations.of(runs, starts, SOURCE, [("resid_pre", 0)])
        paths = [
            Edits.at("resid_pre", [0], partial(_toward, embedded, (at + 0.5) / steps)) for at in range(steps)
        ]
    total = torch.zeros_like(shares)
    probe = Edits.at(site, model.layers_with(site), add_share)
    for at, start in starts.items():
        for path in paths:
            with torch.enable_grad():
                [(_, logits)] = runs.branch([Rerun(at, BASE, start)], [Variant(0, runs.edits + path + probe)])
                score = batch.metric(logits, batch.examples[at], BASE)
                if not score.requires_grad:
                    raise InputError("Attribution needs the metric's gradient. Return a tensor, not a float.")
                total += torch.autograd.grad(score, shares)[0]
    if not total.isfinite().all():
        raise ModelError(f"A gradient is not finite in {model.dtype}. Load the model with dtype='float32'.")
    changes = total[list(starts)] / len(paths)
    return spread_like(torch.stack([batch.clean(at)[BASE] for at in starts]), changes) + changes


def _toward(source: Activations, share: float, resid: Activation, place: Place) -> Activation:
    return resid.lerp(source.at("resid_pre", 0, place, resid), share)
