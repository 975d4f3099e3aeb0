"""Tell whether two models have the same weights, by what they compute.

A checksum would differ between dtypes, and between TransformerLens and transformers. A few logits don't.
"""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch
from torch import nn

from instrlens.models.adapter import Adapter
from instrlens.models.precision import rounding_step
from instrlens.models.state import evaluating, user_hooks_paused, weights_state

POSITIONS = 8
TOKENS = 16
_KNOWN: WeakKeyDictionary[nn.Module, tuple[object, tuple[float, ...]]] = WeakKeyDictionary()


def fingerprint(model: Adapter) -> tuple[float, ...]:
    """The model's rounding step, then some centred logits on fixed tokens."""
    step = rounding_step(model.dtype)
    state = weights_state(model), step
    if model.model not in _KNOWN or _KNOWN[model.model][0] != state:
        # Low ids, which are the same tokens however far a vocabulary is padded.
        ids = torch.arange(TOKENS) * 37 % min(model.n_vocab, 1000)
        with evaluating(model), user_hooks_paused(model):
            logits = model.forward(ids[None, : min(POSITIONS, model.n_ctx)])[0].float().cpu()[:, ids]
        centred = logits - logits.mean(dim=1, keepdim=True)
        _KNOWN[model.model] = state, (step, *centred.flatten().tolist())
    return _KNOWN[model.model][1]


def are_alike(first: Sequence[float], second: Sequence[float]) -> bool:
    """Whether two fingerprints differ by no more than the coarser one's rounding explains."""
    if len(first) != len(second):
        return False
    one = torch.tensor(first[1:])
    other = torch.tensor(second[1:])
    return bool((one - other).norm() <= max(16 * first[0], 16 * second[0], 2e-3) * one.norm())
