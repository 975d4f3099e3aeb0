import numpy as np
import pytest
import reference
import safetensors.torch
import tiny
import torch

import instrlens as il

LEARNED = [il.DiffMean, il.Linear, il.PCAct, il.PCDiff]
POSITIVE = ["say red", "say the word gold", "please be brief and say blue"]
NEGATIVE = ["cat", "say the word dog now", "fox and owl"]


def planted_points(seed):
    rng = np.random.default_rng(seed)
    direction = rng.normal(size=32)
    direction /= np.linalg.norm(direction)
    negative, noise = 5 + rng.normal(size=(2, 400, 32)) * 0.2
    return direction, torch.tensor(noise + rng.uniform(1, 5, (400, 1)) * direction), torch.tensor(negative)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", [il.DiffMean, il.Linear, il.PCDiff, il.Projection])
def test_a_planted_direction_is_recovered_with_its_sign(kind, seed):
    direction, positive, negative = planted_points(seed)
    vector = kind.from_activations(positive, negative).vector.numpy()
    assert np.linalg.norm(vector) == pytest.approx(1)
    assert vector @ direction * (-1 if kind is il.Projection else 1) > 0.97


def leading_axis(rows):
    """By power iteration, the unit vector with the greatest sum of squared cosines with the rows."""
    vector = torch.ones(rows.shape[1], dtype=rows.dtype)
    for _ in range(300):
        vector = sum(row * (row @ vector) / (row @ row) for row in rows)
        vector /= vector.norm()
    return vector


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("count", [1, 5, 20])
@pytest.mark.parametrize("kind", [il.PCAct, il.PCDiff])
def test_components_are_of_unit_examples_without_centring(kind, count, seed):
    rng = np.random.default_rng(seed)
    sides = rng.normal(size=(2, count, 8)) + rng.normal(size=(2, 1, 8)) * 2
    positive, negative = torch.tensor(sides * rng.lognormal(size=(2, count, 1)))
    expected = leading_axis(positive if kind is il.PCAct else positive - negative)
    expected *= ((positive @ expected).mean() - (negative @ expected).mean()).sign()
    torch.testing.assert_close(kind.from_activations(positive, negative).vector, expected.float())


def test_pcdiff_keeps_the_shift_that_all_pairs_share():
    negative = torch.arange(18.0).reshape(6, 3)
    differences = torch.tensor([[4.0, 1, 0], [4, -1, 0]] * 3)  # They vary along the second axis alone.
    for sign in (1, -1):
        vector = il.PCDiff.from_activations(negative + sign * differences, negative).vector
        assert vector.tolist() == pytest.approx([sign, 0, 0], abs=1e-6)


def test_examples_without_a_direction_are_reported():
    negative = torch.ones(3, 2, dtype=torch.float64)
    positive = negative + torch.tensor([[2, 0], [0, 0], [1e-9, 1e-9]])
    with pytest.warns(UserWarning, match="leaves out 2 of 3.*index 1"):
        assert il.PCDiff.from_activations(positive, negative).vector.tolist() == [1, 0]
    with pytest.raises(il.InputError, match="Every example is zero"):
        il.PCAct.from_activations(negative * 0, negative)


def test_random_depends_on_its_seed_alone():
    a, b, c = (
        il.Random.from_activations(*planted_points(data)[1:], seed=seed).vector
        for data, seed in [(0, 1), (1, 1), (0, 2)]
    )
    assert torch.equal(a, b) and abs(a @ c) < 0.6


@pytest.mark.model
def test_fit_reads_the_last_token_entering_the_layer(model):
    def mean(texts):
        caches = [model.run_with_cache(il.encode(model, text).tokens[None])[1] for text in texts]
        return torch.stack([cache[reference.resid(2)][0, -1] for cache in caches]).mean(0)

    expected = torch.nn.functional.normalize(mean(POSITIVE) - mean(NEGATIVE), dim=0)
    torch.testing.assert_close(
        il.DiffMean.fit(model, POSITIVE, NEGATIVE, layer=2).vector, expected, atol=1e-4, rtol=0
    )


@pytest.mark.model
@pytest.mark.parametrize("kind", [il.DiffMean, il.Projection])
def test_every_layers_output_moves_at_every_position(model, kind):
    method = kind.fit(model, POSITIVE, NEGATIVE, strength=0.5 if kind is il.DiffMean else 1.0)
    v, tokens = method.vector, il.encode(model, "say sun").tokens

    def move(h, hook):
        return h + 0.5 * v if kind is il.DiffMean else h - torch.einsum("bpd,d,e->bpe", h, v, v)

    hooks = [(f"blocks.{layer}.hook_resid_post", move) for layer in range(tiny.LAYERS)]
    with method.apply(model):
        found = reference.logits(model, tokens)
    torch.testing.assert_close(found, reference.logits(model, tokens, hooks), atol=1e-4, rtol=0)
    [answer] = il.generate(model, "say sun", steer=method, max_new_tokens=6)
    assert answer.tokens.tolist() == reference.greedy(model, tokens, 6, hooks)[: len(answer.tokens)]


@pytest.mark.parametrize("kind", [*LEARNED, il.Projection, il.Random, il.LatentMethod])
def test_saving_and_loading(kind, tmp_path):
    method = kind(torch.arange(4.0), 0.3, layer=2, model="m")
    method.save(tmp_path / "v.safetensors")
    again = il.load_method(tmp_path / "v.safetensors")
    assert (type(again), again.strength, again.layer, again.model) == (kind, 0.3, 2, "m")
    assert torch.equal(again.vector, safetensors.torch.load_file(tmp_path / "v.safetensors")["vector"])


def test_bad_files_and_examples(llama, tmp_path):
    path = tmp_path / "v.safetensors"
    il.Linear(torch.ones(4)).save(path)
    with pytest.raises(il.InputError, match="4 dimensions"):
        il.load_method(path).apply(llama)
    later = {"format": "instrlens.latent", "format_version": "3"}
    safetensors.torch.save_file({"vector": torch.ones(4)}, path, later)
    with pytest.raises(il.InputError, match="Upgrade"):
        il.load_method(path)
    path.write_bytes(b"junk")
    with pytest.raises(il.InputError, match="Can't open"):
        il.load_method(path)
    for kind, positive, layer, message in [
        (il.DiffMean, POSITIVE, 0, "later layer"),
        (il.PCDiff, POSITIVE[:2], 2, "equally many"),
        (il.Linear, [], 2, "no examples"),
    ]:
        with pytest.raises(il.InputError, match=message):
            kind.fit(llama, positive, NEGATIVE, layer=layer)


def test_a_one_token_example_keeps_its_residual_beside_long_ones(build, monkeypatch):
    model = build("llama")
    model.cfg.default_prepend_bos = False
    monkeypatch.setattr("instrlens.engine.walk.CPU_TOKENS", 4)
    positive = ["red", "say the word gold and then"]
    caches = [
        model.run_with_cache(il.encode(model, text, chat=False).tokens[None])[1]
        for text in [*positive, "cat"]
    ]
    first, second, other = (cache[reference.resid(2)][0, -1] for cache in caches)
    expected = torch.nn.functional.normalize((first + second) / 2 - other, dim=0)
    torch.testing.assert_close(
        il.DiffMean.fit(model, positive, ["cat"], chat=False).vector, expected, atol=1e-4, rtol=0
    )
