"""`layers=`: a subset, and the coarse-to-fine search."""

import math
from dataclasses import replace

import numpy as np
import planted
import pytest
import reference
import ruptures
import simulated
import tiny
from simulated import ramp, searched

import instrlens as il
from instrlens.analyses.onset_rows import OnsetRows
from instrlens.stats.search import coarse_layers, search_path
from instrlens.stats.step import locate_onset


def locate(flips):
    return locate_onset(flips, seed=0, tested=coarse_layers(flips.shape[1]))


@pytest.mark.parametrize("depth", [4, 5, 6, 16, 32, 80])
def test_the_search_finds_every_planted_step_from_few_layers(depth):
    for onset in range(1, depth - 2):
        rate = np.where(np.arange(depth) <= onset, 0.9, 0.1)
        seen = searched(np.tile(rate, (5, 1)))
        found = locate(seen)
        assert (found.layer, found.interval) == (onset, (onset, onset))
        assert (~np.isnan(seen[0])).sum() <= math.ceil(math.log2(depth)) + 3


def test_the_searchs_interval_covers_a_noisy_step():
    rates, covered = np.where(np.arange(48) <= 29, 0.85, 0.1), []
    for seed in range(30):
        flips = np.random.default_rng(seed).random((16, 48)) < rates
        low, high = locate(searched(flips)).interval
        covered.append(low <= 29 <= high)
    assert np.mean(covered) >= 0.9


@pytest.mark.parametrize("independent", [False, True])
def test_the_searchs_interval_holds_the_sweeps_onset_on_two_steps(independent):
    outcomes = [simulated.search_two_steps(np.random.default_rng(seed), independent) for seed in range(40)]
    assert outcomes.count("held") >= 36 and outcomes.count("missed") == 0


def test_the_search_refines_the_second_of_two_steps():
    # Halving only the gap of the best step stops at layer 23, with the later step hidden between 35 and 47.
    rate = 0.47 * ramp(48, 23, 24) + 0.53 * ramp(48, 38, 39)
    assert {23, 24, 38, 39} <= set(search_path(rate))


@pytest.mark.parametrize("seed", range(20))
def test_the_search_finds_the_best_step_of_any_curve_that_never_rises(seed):
    rng = np.random.default_rng(seed)
    rate = 1 - rng.dirichlet(np.full(rng.integers(8, 50), rng.choice([0.05, 0.3, 2]))).cumsum()
    path = search_path(rate)
    split = ruptures.Dynp(model="l2", min_size=2, jump=1).fit(rate).predict(n_bkps=1)[0]
    assert il.fit_step(np.interp(range(len(rate)), path, rate[path])).layer == split - 1
    assert search_path(np.where(np.isin(range(len(rate)), path), rate, np.nan)) == path


def test_the_search_finds_no_onset_in_noise():
    noise = np.random.default_rng(0).random((300, 8, 40)) < 0.5
    assert np.mean([locate(searched(flips)).layer is not None for flips in noise]) <= 0.06


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        ([0, 4, 8, 12, 16, 19], (8, (8, 11))),
        ([0, 5, 10, 11, 19], (10, (10, 10))),
        ([7, 8, 9, 10, 11, 12, 13], (10, (10, 10))),
        ([0, 1, 2, 18, 19], (2, (2, 17))),
        ([10, 11, 12, 13], (10, (1, 10))),
        ([8, 9, 10, 11], (10, (10, 17))),
        ([12, 13, 14, 19], (None, None)),
        ([0, 10, 11], (None, None)),
    ],
)
def test_an_interval_spans_the_gap_in_which_the_curve_falls(layers, expected):
    flips = np.full((6, 20), np.nan)
    flips[:, layers] = np.array(layers) <= 10
    found = locate_onset(flips, seed=0)
    assert (found.layer, found.interval) == expected and (found.reason is None) == (expected[0] is not None)


@pytest.mark.model
@pytest.mark.parametrize("fast", [True, False])
def test_a_subset_equals_a_hook_loop_and_is_nan_elsewhere(model, fast):
    pairs, layers = planted.pairs(model, 2, by_id=True), [1, tiny.LAYERS - 1]
    result = il.find_onset(model, pairs, layers=layers[::-1], chat=False, fast=fast)
    curve = result.curves["keyword"]
    for pair, found in zip(pairs, curve.logit_diff, strict=True):
        base, source = planted.encoded(model, pair)
        logits = reference.patched(model, base.tokens, source.tokens, base.spans["instruction"].indices)[
            :, -1
        ]
        theirs, ours = planted.label(model, pair.source_answer), planted.label(model, pair.base_answer)
        expected = logits[:, theirs].amax(1) - logits[:, ours].amax(1)
        np.testing.assert_allclose(found[layers], expected[layers], atol=1e-3)
    assert result.measured_layers == layers
    for values in (curve.flips[0], curve.logit_diff[0], curve.flip_rate, *curve.band):
        assert np.flatnonzero(~np.isnan(values)).tolist() == layers


def test_a_subset_of_a_knockout_equals_those_layers_of_the_whole(planted_model, planted_pairs):
    whole, part = (
        il.find_onset(planted_model, planted_pairs, method="knockout", layers=layers, chat=False)
        for layers in (None, [2, 5])
    )
    curves = whole.curves["keyword"], part.curves["keyword"]
    np.testing.assert_allclose(*(curve.logit_diff[:, [2, 5]] for curve in curves), atol=1e-3)


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """A deep random model, whose pairs stop flipping at different layers."""
    model = il.load(tiny.save("llama", tmp_path_factory.mktemp("deep"), num_hidden_layers=20), device="cpu")
    return model, planted.pairs(model, 14, by_id=True)


def test_the_search_reads_what_it_would_from_a_full_sweep_however_pairs_are_batched(deep, monkeypatch):
    model, pairs = deep
    flips = il.find_onset(model, pairs, spans=["keyword"], chat=False).curves["keyword"].flips
    pairs = [pairs[at] for at in np.argsort(-flips.sum(axis=1))]  # The first pairs mislead the search.
    full = il.find_onset(model, pairs, chat=False)
    expected, fills, fill = searched(full.curves["keyword"].flips), [], OnsetRows.fill
    monkeypatch.setattr(OnsetRows, "fill", lambda *both: fills.append(fill(*both)))
    for memory_mb in (None, 0.001):
        result = il.find_onset(model, pairs, layers="search", chat=False, memory_mb=memory_mb)
        np.testing.assert_array_equal(result.curves["keyword"].flips, expected)
        for name, curve in result.curves.items():
            at = result.measured_layers
            np.testing.assert_allclose(
                curve.logit_diff[:, at], full.curves[name].logit_diff[:, at], atol=1e-2
            )
    assert fills and len(result.measured_layers) < 10


def test_a_searched_result_says_what_was_measured(planted_model, planted_pairs, planted_result, tmp_path):
    il.find_onset(planted_model, planted_pairs, layers="search", chat=False).save(tmp_path / "r.json")
    result = il.load_result(tmp_path / "r.json")
    assert (result.layer, result.interval, result.measured_layers) == (
        planted.ONSET,
        (4, 4),
        [0, 2, 3, 4, 5, 6],
    )
    assert "Measured layers: 0, 2, 3, 4, 5, 6" in result.summary()
    assert list(result.plot().data[1].x) == result.measured_layers
    assert result.to_frame().query("layer == 1").flip_rate.isna().all()
    assert np.isnan(il.plot_heatmap([result]).data[0].z[0][1])
    assert il.compare_onsets(planted_result, result).interval == (0, 0)


def test_a_difference_of_onsets_allows_for_the_layers_that_were_skipped(planted_result):
    def falling_after(onset, layers):
        flips = np.full((planted_result.n_pairs, 20), np.nan)
        flips[:, layers] = np.array(layers) <= onset
        curve = replace(planted_result.curves["keyword"], flips=flips, neither=None)
        return replace(planted_result, curves={"keyword": curve})._fitted()

    coarse = [0, 4, 8, 12, 16, 19]
    found = il.compare_onsets(falling_after(5, coarse), falling_after(13, coarse))
    assert (found.difference, found.interval) == (8, (12 - 7, 15 - 4))
    found = il.compare_onsets(falling_after(5, list(range(20))), falling_after(13, coarse))
    assert (found.difference, found.interval) == (7, (12 - 5, 15 - 5)) and found.plot().data


def test_a_search_without_usable_pairs_has_no_onset(planted_model, planted_pairs):
    wrong = [il.ContrastPair(p.base, p.source, p.source_answer, p.base_answer) for p in planted_pairs]
    result = il.find_onset(planted_model, wrong, layers="search", chat=False)
    assert (result.layer, result.n_pairs, result.measured_layers) == (None, 0, [])


@pytest.mark.parametrize("layers", [[], [7], [-1], [1.5], [True], "all", "12", {"a": 1}])
def test_bad_layers_are_refused(planted_model, planted_pairs, layers):
    with pytest.raises(il.InputError, match="layer"):
        il.find_onset(planted_model, planted_pairs, layers=layers, chat=False)
