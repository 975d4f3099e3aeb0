"""Tokens that follow a patched run see what they would in a whole pass, and nothing else is computed for them."""

import dataclasses
from itertools import product

import families
import planted
import pytest
import tiny
import torch

import instrlens as il
from instrlens.engine import Edits, Group, PatchBranch, Rerun, Variant, followers, running, walk
from instrlens.engine.fast_runs import FastRuns
from instrlens.engine.runs import PlainRuns, edit_rows
from instrlens.models.cpu_linear import cpu_linear

BASE = torch.tensor([1, 40, 41, 42, 43, 44, 45, 46])
SOURCE = torch.tensor([1, 40, 50, 51, 43, 44, 45, 46])
LONGER = torch.tensor([1, 40, 50, 51, 52, 43, 44, 45, 46])
GROUPS = [Group([BASE, SOURCE]), Group([BASE, LONGER], opening=4)]
FEEDS = [(60, 61, 62), (70,), (80, 81, 82, 83)]


def patch(group, *positions):
    return PatchBranch(group, torch.isin(torch.arange(len(BASE)), torch.tensor(positions)))


def scaled_from(layer, depth):
    """A variant with edits of its own, as a knockout has. They act from position 4 on."""

    def scale(resid, place):
        return torch.where(place.queries[..., None] >= 4, resid.roll(1, dims=-1) + resid, resid)

    return Variant(layer, Edits.at("resid_post", range(layer, depth), scale))


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "qwen3_5", "falcon_h1"])
def test_followed_runs_equal_whole_passes(family, tmp_path):
    lens = il.Lens(families.plain(families.save(family, tmp_path)), tokenizer=tiny.tokenizer())
    depth = lens.n_layers
    # The keyword, a part of it, a token before it, the last token, every token, and openings of two lengths.
    patches = [patch(0, 2, 3), patch(0, 3), patch(0, 1), patch(0, 7), patch(0, *range(8)), patch(1, 2, 3)]
    cases = [
        (patches, [Variant(layer, Edits()) for layer in range(depth)]),
        ([Rerun(0, 0, 4), Rerun(0, 1, 4)], [scaled_from(layer, depth) for layer in range(depth)]),
    ]
    for (branches, variants), memory_mb in product(cases, [None, 0.015]):
        with running(lens, memory_mb=memory_mb) as engine:
            fast = FastRuns(engine.walker, GROUPS, Edits(), None, None)
            parts = list(followers(fast, branches, variants))
            assert (len(parts) > 1) == (memory_mb is not None)
            found = {}
            for follower in parts:
                list(follower.begin([()] * len(branches)))
                runs = list(product(follower.some, follower.under))
                follower.top_tokens(dict.fromkeys(runs[-1:], (90, 91)))  # A wrong guess leaves no trace.
                found |= follower.top_tokens({run: FEEDS[sum(run) % 3] for run in runs})
            if memory_mb is None:
                expected = whole_passes(engine.model, branches, variants)
        assert found == expected


def whole_passes(model, branches, variants):
    tops = {}
    for number, fed in enumerate(FEEDS):
        longer = [group.followed_by(fed) for group in GROUPS]
        plain = PlainRuns(model, longer, Edits(), edit_rows(longer), None)
        for run in product(range(len(branches)), range(len(variants))):
            if sum(run) % 3 == number:
                [(_, logits)] = plain.branch([branches[run[0]]], [variants[run[1]]])
                tops[run] = logits[0, 1:].argmax(dim=-1).tolist()
    return tops


def test_following_costs_one_token_in_each_runs_own_layers(planted_model, planted_pairs, monkeypatch):
    """The answers are whole words, so one more token tells that each has ended."""
    counted = []
    run_block = walk.Walker.run_block

    def counting(*args):
        counted.append(len(args[-1]))
        return run_block(*args)

    def sweep(pair):
        counted.clear()
        result = il.find_onset(planted_model, [pair], spans=["keyword"], chat=False)
        assert result.by_pair.tolist() == [[layer <= planted.ONSET for layer in range(planted.DEPTH)]]
        return sum(counted)

    pair = planted_pairs[0]
    base, source = (planted.label(planted_model, answer) for answer in (pair.base_answer, pair.source_answer))
    sweep(pair)  # The checks of a model's first use are not counted.
    monkeypatch.setattr(walk.Walker, "run_block", counting)
    with_ids = sweep(dataclasses.replace(pair, base_answer=base, source_answer=source))
    screening = 2 * planted.DEPTH
    # Both answers after the base, which patched runs start from, and the source's own, which is layer 0's run.
    clean = 3 * planted.DEPTH
    patched = sum(planted.DEPTH - layer for layer in range(1, planted.DEPTH))
    assert sweep(pair) - with_ids == screening + clean + patched


@pytest.mark.parametrize("has_bias", [True, False])
def test_an_unembedding_in_strips_equals_a_whole_one(has_bias):
    rng = torch.Generator().manual_seed(0)
    weight = torch.randn(33_000, 4, generator=rng)
    bias = torch.randn(33_000, generator=rng) if has_bias else None
    inputs = torch.randn(1, 50, 4, generator=rng, requires_grad=True)
    outputs = [cpu_linear(weight, bias, inputs), torch.nn.functional.linear(inputs, weight, bias)]
    torch.testing.assert_close(*outputs)
    gradients = [torch.autograd.grad(one[..., ::1000].sum(), inputs) for one in outputs]
    torch.testing.assert_close(*gradients)
