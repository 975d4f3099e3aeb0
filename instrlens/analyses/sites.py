"""`patch_sites`: which heads, attention layers or MLPs carry the difference between two prompts.

1. Take one head's or one layer's activations on the span from the source's run, and put them into the base's.
2. Measure how far the answer moves, on a scale from the base at 0 to the source at 1.

Attribution first estimates every cell from gradients, and takes those steps for the largest alone. With a second model,
the source's run is that model's run of the base.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any, Literal, get_args

import numpy as np
import torch
from typing_extensions import Unpack

from instrlens.analyses.across_models import TwoModels
from instrlens.analyses.attribution import estimate_cells
from instrlens.analyses.paths import Path, Receiver, first_reader, measure_received
from instrlens.analyses.scaling import scale_metric, scale_record, scaled
from instrlens.analyses.site_effects import SiteEffects
from instrlens.engine import Model, adapter_of
from instrlens.errors import InputError, check_choice, check_count
from instrlens.experiment import (
    LAST,
    Align,
    Direction,
    Measurements,
    Options,
    OwnAnswer,
    PairFunction,
    Pairs,
    Patch,
    Scoring,
    Span,
    Transplant,
    run,
)
from instrlens.keywords import takes_keywords_of
from instrlens.models import ATTENTION_INPUTS, Adapter

PatchedSite = Literal["head", "attn_out", "mlp_out", "resid_pre"]
CONFIRMED = 8


@takes_keywords_of(Options)
def patch_sites(
    model: Model,
    dataset: Pairs,
    *,
    site: PatchedSite = "head",
    span: Span = LAST,
    method: Literal["exact", "attribution"] = "exact",
    steps: int | None = None,
    confirm: int | None = None,
    receiver: Literal["logits"] | tuple[int, int, Literal["query", "key", "value"]] | None = None,
    metric: PairFunction | None = None,
    scoring: Scoring | None = "argmax",
    direction: Direction = "source_to_base",
    align: Align | None = None,
    source_model: Model | None = None,
    **options: Unpack[Options],
) -> SiteEffects:
    """Put each head or layer of the source's run into the base's, one at a time, and see how far the answer moves.

    Args:
        model: The model to patch.
        dataset: One contrast pair or many.
        site: Each "head"'s output, what attention ("attn_out") or the MLP ("mlp_out") adds, or "resid_pre". In a
            hybrid, "attn_out" is also what a recurrence or convolution adds, and a layer without the site is NaN.
        span: Where to patch: "all" positions, or a span as in `find_onset`. The default is the last token.
        method: "attribution" estimates every cell from gradients, and patches only the largest.
        steps: For attribution, use integrated gradients over this many inputs.
        confirm: For attribution, how many cells to patch exactly. By default 8.
        receiver: Patch only the paths that reach this through no other head: "logits", or a head's input, such as
            `(9, 6, "query")`.
        metric: A function of one run's last logits and its pair, which gives a number. By default the source's
            answer less the base's, in logits.
        scoring: Which pairs are usable, as in `find_onset`. None keeps wrongly answered ones too.
        direction: "base_to_source" swaps the two prompts' roles, so 0 is then the source and 1 the base.
        align: "end" or "pad" keeps pairs whose instructions differ in length, as in `find_onset`.
        source_model: A second model of the same shape, such as a fine-tune. Both then read each base, in this one's
            tokens, and the patches come from its run: 0 is `model` and 1 is this one. Pairs are screened on it.
            "base_to_source" then swaps the two models' roles in the patch.
        **options: The keywords that all analyses share, such as `max_pairs`, `steer` and `check`.

    Returns:
        The effects, scaled so that the base is 0 and the source 1.

    Raises:
        InputError: An option or a pair is malformed.
        ModelError: The model is unsupported or has no such site, two models don't match, memory runs out, or logits
            are not finite.
        Interrupted: On Ctrl-C. It is a `KeyboardInterrupt` that holds the result so far. So does any error.

    Examples:
        >>> sites = il.patch_sites(model, il.datasets.key_value(), max_pairs=8)
        >>> il.InstABoost(2.0, heads=sites.top(5))
    """
    check_site_options(site, method, steps, confirm, receiver)
    adapter = adapter_of(model)
    if method == "attribution":
        adapter.check_gradients()
    target = _receiver(adapter, receiver)
    shape = (adapter.n_layers, adapter.n_heads) if site == "head" else (adapter.n_layers,)
    cells = [(Transplant if receiver is None else Path)(span, site, [cell]) for cell in np.ndindex(shape)]
    layers = adapter.layers_with(site)
    chosen = [
        at
        for at, cell in enumerate(cells)
        if cell.first_layer in layers and (target is None or first_reader(cell) <= target.layer)
    ]
    if not chosen:
        raise InputError(f"No {site} comes before this receiver. Choose a later one.")
    two = None if source_model is None else TwoModels(model, source_model, direction, options)
    if two and (steps, align) != (None, None):
        raise InputError("With source_model both runs have the same tokens. Leave out steps and align.")
    score = OwnAnswer() if two and metric is None else scale_metric(metric)
    again = two.again if two else partial(run, model, **options)

    def read(found: Measurements) -> SiteEffects:
        patched = np.full((len(found.examples), len(cells)), np.nan)
        estimated = patched.copy()
        if method == "exact":
            patched[:, chosen] = found.values(len(chosen))
        else:
            estimated[:, chosen] = found.values(len(cells))[:, chosen]
        if method == "attribution" and confirm != 0 and found.examples and not found.partial:
            order = np.argsort(-abs(scaled(estimated, found.clean())), kind="stable")
            largest = order[: min(confirm or CONFIRMED, len(chosen))]
            patched[:, largest] = again(found.examples, [cells[at] for at in largest], score).values()
        paths = receiver and list(target or [receiver])
        return SiteEffects(
            patched.reshape(len(patched), *shape),
            estimated.reshape(len(patched), *shape),
            **scale_record(found, span, metric, site=site, method=method, steps=steps, receiver=paths),
        )

    some = [cells[at] for at in chosen]
    measure = None if target is None else partial(measure_received, some, target)
    measure = partial(estimate_cells, span, site, steps) if method == "attribution" else measure
    if two:
        return two.run(dataset, some, score, scoring=scoring, measure=measure, read=read)
    pairing: dict[str, Any] = {"scoring": scoring, "direction": direction, "align": align}
    if adapter.has_side_channel and site == "resid_pre" and measure is None and receiver is None:
        patches = [Patch(span, layer) for layer in layers]  # These take the side channels along.
        return run(model, dataset, patches, score, read=read, **pairing, **options)
    return run(model, dataset, some, score, measure=measure, read=read, **pairing, **options)


def check_site_options(
    site: Any = "head", method: Any = "exact", steps: Any = None, confirm: Any = None, receiver: Any = None
) -> None:
    """Refuse what can be refused without a model."""
    check_choice("site", site, get_args(PatchedSite))
    check_choice("method", method, ("exact", "attribution"))
    check_count("steps", 1 if steps is None else steps)
    check_count("confirm", 0 if confirm is None else confirm, minimum=0)
    if method == "exact" and (steps, confirm) != (None, None):
        raise InputError('steps and confirm belong to method="attribution". Name it, or leave them out.')
    if method == "attribution" and receiver is not None:
        raise InputError('Paths are patched exactly. Leave out method="attribution" or receiver.')
    is_head = isinstance(receiver, list | tuple) and len(receiver) == 3 and receiver[2] in ATTENTION_INPUTS
    if not is_head and receiver not in (None, "logits"):
        raise InputError(
            f'receiver must be "logits", or (layer, head, "query", "key" or "value"); not {receiver!r}.'
        )
    if method == "attribution" and torch.is_inference_mode_enabled():
        raise InputError("Attribution needs gradients. Call it outside torch.inference_mode().")


def _receiver(model: Adapter, given: Any) -> Receiver | None:
    if given is None or given == "logits":
        return None
    [(layer, head)] = checked_heads(model, [given[:2]])
    return Receiver(layer, head, given[2])


def checked_heads(model: Adapter, heads: Any) -> list[tuple[int, int]]:
    """A user's `(layer, head)` pairs, in their order."""
    listed = list(heads) if isinstance(heads, Iterable) else [heads]
    for one in listed:
        if not isinstance(one, list | tuple) or len(one) != 2:
            raise InputError(f"A head is a pair (layer, head), as a result's top() gives; not {one!r}.")
        for name, value, count in zip(("layer", "head"), one, (model.n_layers, model.n_heads), strict=True):
            check_count(f"A {name}", value, minimum=0)
            if value >= count:
                raise InputError(f"{model.name} has no {name} {value}. They run from 0 to {count - 1}.")
        model.checked_attention_layers(one[0])
    return [(int(layer), int(head)) for layer, head in listed]
