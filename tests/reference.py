"""Hand-written TransformerLens hook loops. They share no code with the package."""

import torch
from torch.nn.utils.rnn import pad_sequence


def resid(layer):
    return f"blocks.{layer}.hook_resid_pre"


def scores(layer):
    return f"blocks.{layer}.attn.hook_attn_scores"


def boost_hooks(positions, bias, layers, heads=slice(None)):
    def boost(values, hook):
        values = values.clone()
        for position in positions:
            values[:, heads, :, position] += bias
        return values

    return [(scores(layer), boost) for layer in layers]


@torch.no_grad()
def logits(model, tokens, hooks=()):
    return model.run_with_hooks(tokens[None], fwd_hooks=list(hooks))[0]


@torch.no_grad()
def patched(model, base, source, positions, hooks=(), layers=None):
    """Logits [layer, pos, vocab] of the base with the source's resid_pre at `positions`. Each layer has a row."""
    layers, donor = layers or range(model.cfg.n_layers), {}

    def keep(layer):
        return lambda values, hook: donor.update({layer: values.clone()})

    def patch(row, layer):
        def put(values, hook):
            values = values.clone()
            values[row, positions] = donor[layer][0, positions]
            return values

        return put

    logits(model, source, [*hooks, *[(resid(layer), keep(layer)) for layer in layers]])
    patches = [(resid(layer), patch(row, layer)) for row, layer in enumerate(layers)]
    return model.run_with_hooks(base.repeat(len(layers), 1), fwd_hooks=[*hooks, *patches])


def greedy(model, tokens, steps, hooks=()):
    """The uncached loop: one whole pass for each new token."""
    new = []
    for _ in range(steps):
        new.append(
            int(logits(model, torch.cat([tokens, torch.tensor(new, dtype=torch.long)]), hooks)[-1].argmax())
        )
    return new


@torch.no_grad()
def greedy_of_each(model, prompts, steps):
    """The same for many prompts at once. They are padded on the right, where none of their tokens looks."""
    rows = list(prompts)
    for _ in range(steps):
        top = model(pad_sequence(rows, batch_first=True, padding_value=5)).argmax(-1)
        rows = [torch.cat([row, own[len(row) - 1, None]]) for row, own in zip(rows, top, strict=True)]
    return [row[-steps:].tolist() for row in rows]
