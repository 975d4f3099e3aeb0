"""Find out, by running a few tokens, what a model's layers do, and prove that hooks have an effect on them."""

import warnings
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float
from torch import Tensor, nn

from instrlens.engine.edits import Edits, Place, Scores
from instrlens.engine.hooks import hooked
from instrlens.engine.logits import check_finite_logits
from instrlens.models import (
    NOT_CAUSAL,
    Adapter,
    NoScoresError,
    evaluating,
    mixer_modules,
    rounding_step,
    survey,
    unsupported,
    user_hooks_paused,
)
from instrlens.results import LayerKind

Resid = Float[Tensor, "batch pos d_model"]


class _Findings(NamedTuple):
    """The places of the blocks that run, and then the attributes of `Adapter` that have these names."""

    running: list[int]
    kinds: tuple[LayerKind, ...]
    n_block_outputs: int | None
    has_side_channel: bool
    scores_hook_runs: bool
    scores_problem: str | None


_FINDINGS: WeakKeyDictionary[nn.Module, _Findings] = WeakKeyDictionary()


def probe(model: Adapter) -> None:
    """Refuse a model that can't be patched, and tell its adapter what its layers are and how hooks reach them."""
    blocks = model.blocks
    if model.model not in _FINDINGS:
        with evaluating(model), user_hooks_paused(model), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # TransformerLens warns of the very hooks that this tries out.
            _FINDINGS[model.model] = _find(model)
    found = _FINDINGS[model.model]
    model.blocks = [blocks[at] for at in found.running]
    model.kinds = found.kinds
    model.n_block_outputs = found.n_block_outputs
    model.has_side_channel = found.has_side_channel
    model.scores_hook_runs = found.scores_hook_runs
    model.scores_problem = found.scores_problem


def _find(model: Adapter) -> _Findings:
    attends, n_block_outputs = survey(model)
    model.blocks = [model.blocks[at] for at in attends]
    model.kinds = tuple("attention" if one else "mlp" for one in attends.values())  # States are found last.
    has_side_channel = _check_patching(model)
    problem = _scores_problem(model)
    kinds = _with_states(model, can_block=problem is None)
    return _Findings(list(attends), kinds, n_block_outputs, has_side_channel, model.scores_hook_runs, problem)


def _differ(found: Tensor, expected: Tensor, model: Adapter) -> bool:
    """Whether two rows of one batch differ by more than one block's rounding."""
    tolerance = max(2 * rounding_step(model.dtype), 1e-5)
    return bool((found.float() - expected.float()).norm() > tolerance * expected.float().norm())


def _check_patching(model: Adapter) -> bool:
    """Refuse a model that isn't causal or can't be patched. Return whether a full patch misses the source's run."""
    # Row 0 is clean. Row 1 has another last token, and row 2 an edited residual.
    # Rows 3 and 4 have other tokens, and take row 0's whole residual: at the first layer, and at the last.
    tokens = model.probe_tokens(1, 4).repeat(5, 1)
    tokens[1, -1] += 1
    tokens[3:] += 1

    def patch_first(resid: Resid, _place: Place) -> Resid:
        return resid[[0, 1, 2, 0, 4]]

    def patch_last(resid: Resid, _place: Place) -> Resid:
        return torch.stack([resid[0], resid[1], resid[2].roll(1, dims=-1), resid[3], resid[0]])

    edits = Edits.at("resid_pre", [0], patch_first) + Edits.at("resid_pre", [model.n_layers - 1], patch_last)
    with hooked(model, edits):
        logits = model.forward(tokens % model.n_vocab)
    if not isinstance(logits, Tensor) or logits.ndim != 3:
        raise unsupported(model.name, "it gives no next-token logits")
    clean, other_ending, edited, patched_first, patched_last = check_finite_logits(logits).float()
    noise = clean.abs().max() * max(8 * rounding_step(model.dtype), 1e-5)
    if (other_ending[:-1] - clean[:-1]).abs().max() > noise:
        raise unsupported(model.name, NOT_CAUSAL)
    if torch.equal(edited, clean):
        raise unsupported(model.name, "its resid_pre hook has no effect")
    return bool((patched_first - clean).abs().max() > noise) or _differ(patched_last, clean, model)


def _scores_problem(model: Adapter) -> str | None:
    masked: dict[int, bool] = {}

    def raise_first_key(scores: Scores, place: Place) -> Scores:
        """Edit row 1 and leave row 0 clean."""
        masked[place.layer] = scores.shape[1] == model.n_heads and bool(scores[:, :, 0, 1].isneginf().all())
        scores = scores.clone()
        scores[1, :, :, 0] += 50
        return scores

    layers = model.attention_layers
    try:
        with hooked(model, Edits.at("scores", layers, raise_first_key)):
            clean, edited = model.forward(model.probe_tokens(1, 4).repeat(2, 1))
    except NoScoresError:
        return "its attention kernel shows no scores. Load it with attn_implementation='sdpa'"
    if not any(masked.values()) and model.scores_hook_runs:
        # TransformerLens shows its hook no scores here, so they are intercepted.
        model.scores_hook_runs = False
        return _scores_problem(model)
    if len(masked) < len(layers) or torch.equal(edited, clean):
        return "TransformerLens's attn_scores hook has no effect on this architecture"
    return None if all(masked.values()) else "its attn_scores hook doesn't see the masked scores of each head"


def _with_states(model: Adapter, *, can_block: bool) -> tuple[LayerKind, ...]:
    """Each layer's kind. It has a state if it has a mixer, or if the first token reaches others without attention."""
    given: list[Resid] = []
    leaks = {}

    def give(resid: Resid, _place: Place) -> Resid:
        """Every block gets the embeddings, which are small beside what it adds. Row 1 has another first one."""
        if not given:
            given.append(resid.clone())
            given[0][1, 0] = resid[0, -1]
        return given[0].to(resid, copy=True)

    def hide_first_key(scores: Scores, _place: Place) -> Scores:
        scores = scores.clone()
        scores[:, :, 1:, 0] = -torch.inf
        return scores

    def compare(resid: Resid, place: Place) -> Resid:
        leaks[place.layer] = _differ(resid[1, 1:], resid[0, 1:], model)
        return resid

    layers = range(model.n_layers)
    edits = Edits.at("resid_pre", layers, give) + Edits.at("resid_post", layers, compare)
    if can_block:
        edits += Edits.at("scores", model.attention_layers, hide_first_key)
    with hooked(model, edits):
        model.forward(model.probe_tokens(1, 4).repeat(2, 1))

    def kind(layer: int) -> LayerKind:
        has_mixer = bool(mixer_modules(model.blocks[layer]))
        if model.kinds[layer] == "attention":
            return "attention and state" if has_mixer or (can_block and leaks[layer]) else "attention"
        return "state" if has_mixer or leaks[layer] else "mlp"

    return tuple(map(kind, layers))
