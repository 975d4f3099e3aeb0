import numpy as np
import pytest
import ruptures
from scipy import stats

import instrlens as il
from instrlens.stats.intervals import estimate_mean, wilson
from instrlens.stats.step import locate_onset


@pytest.mark.parametrize("seed", range(40))
def test_fit_step_equals_ruptures(seed):
    rng = np.random.default_rng(seed)
    size = rng.integers(4, 40)
    curve = (np.arange(size) < rng.integers(size)) * rng.normal() + rng.normal(size=size) * 0.3
    split = ruptures.Dynp(model="l2", min_size=2, jump=1).fit(curve).predict(n_bkps=1)[0]
    step = il.fit_step(curve)
    assert step.layer == split - 1
    assert (step.before, step.after) == pytest.approx((curve[:split].mean(), curve[split:].mean()))


def test_each_side_keeps_two_layers_and_ties_go_to_the_earliest():
    assert il.fit_step([1, 0, 0, 0, 0, 0]).layer == 1
    assert il.fit_step([1, 1, 1, 1, 1, 0]).layer == 3
    assert il.fit_step([1, 1, 1, 0.5, 0, 0, 0]).layer == 2
    assert il.fit_step([0.1] * 7).layer == 1 and il.fit_step([0.1] * 7).explained == 0


@pytest.mark.parametrize("curve", [[1, 0, 0], [1, 1, np.nan, 0], [[1, 0]] * 4, "1100"])
def test_fit_step_refuses_what_is_not_a_curve(curve):
    with pytest.raises(il.InputError):
        il.fit_step(curve)


@pytest.mark.parametrize(("k", "n"), [(0, 7), (3, 7), (7, 7), (40, 200)])
def test_wilson_equals_scipy(k, n):
    assert wilson(k, n) == pytest.approx(tuple(stats.binomtest(k, n).proportion_ci(method="wilson")))


def test_the_bootstrap_of_a_mean_agrees_with_theory():
    values = np.random.default_rng(0).normal(size=400)
    expected = stats.t.interval(0.95, 399, values.mean(), stats.sem(values))
    assert estimate_mean(values, seed=0).band == pytest.approx(expected, abs=0.015)


def test_the_interval_covers_a_planted_onset():
    rates = np.where(np.arange(20) <= 11, 0.75, 0.25)
    found = [
        locate_onset((np.random.default_rng(s).random((12, 20)) < rates) * 1.0, seed=0) for s in range(40)
    ]
    assert (
        np.mean([onset.layer is not None and onset.interval[0] <= 11 <= onset.interval[1] for onset in found])
        >= 0.9
    )


@pytest.mark.parametrize("run", [1, 5])
def test_noise_seldom_gives_an_onset_even_when_neighbouring_layers_agree(run):
    noise = [
        np.random.default_rng(s).integers(2, size=(8, 20 // run)).repeat(run, axis=1) * 1.0
        for s in range(200)
    ]
    assert np.mean([locate_onset(flips, seed=0).layer is not None for flips in noise]) <= 0.06


@pytest.mark.parametrize(
    ("curve", "pairs", "reason"),
    [
        ([1] * 8, 20, "doesn't fall"),
        ([0] * 8, 20, "doesn't fall"),
        ([0, 0, 0, 1, 1, 1], 20, "doesn't fall"),
        ([1, 0, 1, 0, 1, 0, 1, 0, 0, 0], 20, "not a step"),
        ([1, 1, 1, 0, 0, 0], 4, "too few"),
        ([1, 1, 0], 20, "4 layers"),
    ],
)
def test_no_onset_comes_with_a_reason(curve, pairs, reason):
    onset = locate_onset(np.array([curve] * pairs, dtype=float), seed=0)
    assert onset.layer is None and onset.interval is None and reason in onset.reason
