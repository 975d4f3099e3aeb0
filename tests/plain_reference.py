"""Hand-written loops on plain transformers models with eager attention. They share no code with the package."""

from contextlib import ExitStack
from functools import partial
from itertools import repeat
from unittest import mock

import torch


def blocks(model):
    """Those that run on text."""
    decoder = getattr(model.base_model, "language_model", model)
    found = next(found for found in decoder.modules() if isinstance(found, torch.nn.ModuleList))
    return [block for block in found if not hasattr(block, "cross_attn")]


@torch.no_grad()
def logits(model, tokens):
    return model(tokens[None], use_cache=False).logits[0]


def patched(model, base, source, positions):
    """Last logits [layer, vocab] of the base, with the source's block input at `positions`.

    For Gemma 4 that input is also each later block's embedding, and the keys and values that lower blocks hand up.
    """
    every = blocks(model)
    given = []

    def record(_, args, options):
        embedding = args[1] if "shared_kv_states" in options else None
        given.append((args[0].clone(), embedding, dict(options.get("shared_kv_states") or {})))

    def mixed(own, donor, axis):
        index = torch.arange(len(base), device=base.device)[positions]
        return own.index_copy(axis, index, donor.index_select(axis, index))

    def put(layer, is_first, _, args, options):
        resid, embedding, shared = given[layer]
        args = list(args)
        if embedding is not None:
            args[1] = mixed(args[1], embedding, 1)
        if is_first:
            args[0] = mixed(args[0], resid, 1)
            for name, both in shared.items():
                own = options["shared_kv_states"]
                own[name] = tuple(mixed(*parts, 2) for parts in zip(own[name], both, strict=True))
        return tuple(args), options

    def run(tokens, hooks):
        with ExitStack() as stack:
            for layer, hook in hooks.items():
                stack.enter_context(every[layer].register_forward_pre_hook(hook, with_kwargs=True))
            return logits(model, tokens)[-1]

    depth = len(every)
    run(source, dict.fromkeys(range(depth), record))
    sweep = [{at: partial(put, at, at == layer) for at in range(layer, depth)} for layer in range(depth)]
    return torch.stack([run(base, hooks) for hooks in sweep])


def boosted(model, tokens, positions, bias):
    """Logits with `bias` added at `positions` in every softmax over the tokens. A table has a row for each."""
    softmax, length = torch.nn.functional.softmax, len(tokens)
    rows = iter(bias[:, :, None, None]) if torch.is_tensor(bias) else repeat(bias)

    def biased(scores, *args, **options):
        if scores.ndim > 2 and scores.shape[-2] == length <= scores.shape[-1]:
            scores = scores.clone()
            scores[..., positions] += next(rows)
        return softmax(scores, *args, **options)

    with mock.patch("torch.nn.functional.softmax", biased):
        return logits(model, tokens)


def greedy(model, tokens, positions, bias, count):
    """The boosted model's next tokens, each from a whole pass."""
    for _ in range(count):
        tokens = torch.cat([tokens, boosted(model, tokens, positions, bias)[-1:].argmax(-1)])
    return tokens[-count:]


def spliced(model, base, source, ending, layer):
    """Last logits of the source, with the base's block input at the `ending` last tokens that they share."""
    kept = []

    def put(_, args):
        return torch.cat([args[0][:, :-ending], kept[0][:, -ending:]], dim=1), *args[1:]

    with blocks(model)[layer].register_forward_pre_hook(lambda _, args: kept.append(args[0].clone())):
        logits(model, base)
    with blocks(model)[layer].register_forward_pre_hook(put):
        return logits(model, source)[-1]
