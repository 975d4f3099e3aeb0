"""Prove, by running a few tokens, that a model is a causal decoder whose hooks have an effect."""

import warnings
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float
from torch import Tensor, nn

from instrlens.engine.edits import Edits, Place, Scores
from instrlens.engine.hooks import hooked
from instrlens.engine.logits import check_finite_logits
from instrlens.models import (
    NO_ATTENTION,
    NOT_CAUSAL,
    Adapter,
    NoScoresError,
    evaluating,
    rounding_step,
    unsupported,
    user_hooks_paused,
)

_FINDINGS: WeakKeyDictionary[nn.Module, tuple[bool, str | None]] = WeakKeyDictionary()


def probe(model: Adapter) -> None:
    """Refuse a model that can't be patched, and tell its adapter whether and how hooks reach its scores."""
    if model.model not in _FINDINGS:
        with evaluating(model), user_hooks_paused(model), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # TransformerLens warns of the very hooks that this tries out.
            _check_patching(model)
            problem = _scores_problem(model)
            _FINDINGS[model.model] = model.scores_hook_runs, problem
    model.scores_hook_runs, model.scores_problem = _FINDINGS[model.model]


def _check_patching(model: Adapter) -> None:
    # Row 0 is clean. Row 1 has another last token, and row 2 an edited residual.
    tokens = model.probe_tokens(1, 4).repeat(3, 1)
    tokens[1, -1] = (tokens[1, -1] + 1) % model.n_vocab

    def roll(resid: Float[Tensor, "batch pos d_model"], _place: Place) -> Float[Tensor, "batch pos d_model"]:
        return torch.cat([resid[:2], resid[2:].roll(1, dims=-1)])

    with hooked(model, Edits.at("resid_pre", [model.n_layers - 1], roll)):
        logits = model.forward(tokens)
    if not isinstance(logits, Tensor) or logits.ndim != 3:
        raise unsupported(model.name, "it gives no next-token logits")
    clean, other_ending, edited = check_finite_logits(logits).float()
    noise = clean.abs().max() * max(8 * rounding_step(model.dtype), 1e-5)
    if (other_ending[:-1] - clean[:-1]).abs().max() > noise:
        raise unsupported(model.name, NOT_CAUSAL)
    if torch.equal(edited, clean):
        raise unsupported(model.name, "its resid_pre hook has no effect")


def _scores_problem(model: Adapter) -> str | None:
    masked: dict[int, bool] = {}

    def raise_first_key(scores: Scores, place: Place) -> Scores:
        """Edit row 1 and leave row 0 clean."""
        masked[place.layer] = scores.shape[1] == model.n_heads and bool(scores[:, :, 0, 1].isneginf().all())
        scores = scores.clone()
        scores[1, :, :, 0] += 50
        return scores

    try:
        with hooked(model, Edits.at("scores", range(model.n_layers), raise_first_key)):
            clean, edited = model.forward(model.probe_tokens(1, 4).repeat(2, 1))
    except NoScoresError:
        if model.config.get_text_config()._attn_implementation in ("eager", "sdpa"):
            raise unsupported(model.name, NO_ATTENTION) from None
        return "its attention kernel shows no scores. Load it with attn_implementation='sdpa'"
    if not any(masked.values()) and model.scores_hook_runs:
        # TransformerLens shows its hook no scores here, so they are intercepted.
        model.scores_hook_runs = False
        return _scores_problem(model)
    if len(masked) < model.n_layers or torch.equal(edited, clean):
        return "TransformerLens's attn_scores hook has no effect on this architecture"
    return None if all(masked.values()) else "its attn_scores hook doesn't see the masked scores of each head"
