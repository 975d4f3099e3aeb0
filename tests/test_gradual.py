"""Falls that are too slow to have an onset, and how results show them and partial runs."""

import csv
import dataclasses
from pathlib import Path

import numpy as np
import pytest
import simulated
from scipy.optimize import nnls
from simulated import locate_by_search, ramp

import instrlens as il
from instrlens.analyses.onset_result import Curve
from instrlens.experiment import Measurements
from instrlens.stats.shape import fit_shape
from instrlens.stats.step import locate_onset
from instrlens.studies import folder
from instrlens.studies.outcomes import OnsetCell

SAVED = Path(__file__).parent / "saved"
# How many of 8 pairs flip at each layer of SmolLM2-135M-Instruct, with scoring="choice".
KEY_VALUE = [8] * 19 + [7, 7, 7, 6, 5, 2, 1, 2, 1, 1, 2]
WORLD_KNOWLEDGE = [8] * 17 + [7, 6, 6, 6, 6, 4, 1] + [0] * 6


def exactly(rate, pairs=8):
    return np.tile(rate, (pairs, 1))


def result_of(rate, pairs=20):
    """A result in which each pair flips up to its own layer."""
    flips = (np.arange(pairs)[:, None] + 0.5) / pairs < rate
    return dataclasses.replace(
        il.load_result(SAVED / "onset-2.json"),
        **dataclasses.asdict(locate_onset(flips.astype(float), seed=0)),
        curves={"keyword": Curve(flips, flips - 0.5), "answer_bottleneck": Curve(~flips, 0.5 - flips)},
        pair_indices=np.arange(pairs),
        pair_keys=[str(pair) for pair in range(pairs)],
    )


def boxes(figure):
    return [(shape.x0, shape.x1) for shape in figure.layout.shapes if shape.line.dash == "dot"]


@pytest.mark.parametrize(
    ("depth", "first", "last"), [(6, 0, 5), (7, 0, 6), (12, 3, 9), (24, 0, 23), (32, 8, 24), (80, 30, 79)]
)
@pytest.mark.parametrize(("top", "bottom"), [(1, 0), (0.6, 0.3), (9, 2)])
def test_a_long_ramp_is_gradual_over_its_own_layers(depth, first, last, top, bottom):
    flips = exactly(bottom + (top - bottom) * ramp(depth, first, last))
    for found in (locate_onset(flips, seed=0), locate_by_search(flips)):
        assert (found.layer, found.interval, found.gradual) == (None, None, (first, last))
        assert f"gradual, from layer {first} to layer {last}" in found.reason


@pytest.mark.parametrize(
    ("rate", "layer"),
    [
        (np.divide(KEY_VALUE, 8), 23),
        (np.divide(WORLD_KNOWLEDGE, 8), 22),
        (ramp(30, 16, 23), 19),
        ([1] * 14 + [0.62, 0.5, 0.44] + [0] * 7, 14),
        ([1] * 10 + [0.6] * 10 + [0] * 10, 19),
        ([1, 1, 0.6, 0.6, 0.6, 0, 0], 4),
        ([1, 1, 0.7, 0.3, 0, 0, 0], 2),
        ([1, 0.7, 0.3, 0], 1),
    ],
)
def test_sharp_falls_keep_their_onset(rate, layer):
    for found in (locate_onset(exactly(rate), seed=0), locate_by_search(exactly(rate))):
        assert (found.layer, found.gradual) == (layer, None)


@pytest.mark.parametrize("seed", range(8))
def test_the_fitted_falls_equal_scipys_least_squares(seed):
    rng = np.random.default_rng(seed)
    curve = (simulated.two_steps(rng, 16) if seed % 2 else ramp(16, 2, 13)) + rng.normal(size=16) * 0.04
    one = [[(first, last)] for last in range(16) for first in range(last)]
    two = [[(first, first + 1), (second, second + 1)] for second in range(15) for first in range(second - 1)]

    def fit(ends):
        return nnls(np.array([*(ramp(16, *pair) for pair in ends), np.ones(16), -np.ones(16)]).T, curve)

    best = min(two if seed % 2 else one, key=lambda ends: fit(ends)[1])
    (heights, error), shape = fit(best), fit_shape(curve)
    assert [(fall.first, fall.last) for fall in shape.falls] == best
    assert [fall.height for fall in shape.falls] == pytest.approx(heights[:-2])
    assert shape.explained == pytest.approx(1 - error**2 / (16 * curve.var()))


@pytest.mark.parametrize("independent", [False, True])
def test_few_simulated_curves_are_misjudged(independent):
    rng = np.random.default_rng(7)
    for shape in simulated.SLOW.values():
        assert simulated.share_gradual(rng, shape, 16, independent, runs=30) >= 0.8
    for shape in simulated.SHARP.values():
        assert simulated.share_gradual(rng, shape, 16, independent, runs=15) <= 0.07


@pytest.mark.parametrize(
    ("rate", "layers", "gradual"),
    [
        (ramp(32, 0, 31), range(0, 32, 4), (0, 28)),
        (ramp(32, 0, 31), range(10, 20), (10, 19)),
        (ramp(30, 16, 23), range(14, 26), None),
        (ramp(32, 11, 12), [0, 4, 8, 24, 31], None),  # A bridge across a gap is no evidence of a ramp.
        (ramp(32, 11, 12) - 0.05 * (np.arange(32) == 8), [0, 4, 8, 24, 31], None),
    ],
)
def test_a_subset_is_judged_by_its_measured_layers(rate, layers, gradual):
    found = locate_onset(exactly(np.where(np.isin(range(len(rate)), layers), rate, np.nan)), seed=0)
    assert found.gradual == gradual and (found.layer is None) == (gradual is not None)


@pytest.mark.parametrize(
    ("flips", "reason"),
    [
        (exactly(ramp(24, 0, 23), 4), "too few"),
        (exactly(0.1 * ramp(24, 0, 23)), "doesn't fall"),
        (exactly(1 - ramp(24, 0, 23)), "doesn't fall"),
        (np.vstack([exactly(ramp(24, 0, 23), 4), exactly(ramp(24, 0, 23)[::-1], 2)]), "noise"),
    ],
)
def test_a_gradual_fall_passes_the_other_tests_first(flips, reason):
    found = locate_onset(flips, seed=0)
    assert found.gradual is None and reason in found.reason


def test_a_gradual_result_shows_its_range():
    result, words = result_of(ramp(32, 6, 26)), "gradual, layers 6 to 26"
    assert "No onset: the fall is gradual, from layer 6 to layer 26." in result.summary()
    assert words in result.plot().layout.title.text.replace("<br>", "") and boxes(result.plot()) == [(6, 26)]
    grid, heatmap = il.plot_grid([result]), il.plot_heatmap([result])
    assert words in grid.layout.annotations[0].text and boxes(grid) == [(6, 26)]
    assert words in heatmap.layout.yaxis.ticktext[0] and boxes(heatmap) == [(5.5, 26.5)]
    difference = il.compare_onsets(result_of(ramp(32, 9, 10)), result)
    assert difference.difference is None and "gradual" in difference.reason
    assert boxes(difference.plot()) == [(6, 26)]


def test_a_summary_names_two_falls():
    summary = result_of(0.4 * ramp(30, 9, 10) + 0.6 * ramp(30, 19, 20)).summary()
    assert "several falls: by 0.40 after layer 9, and by 0.60 after layer 19" in summary
    assert "gradual" not in summary and "falls" not in result_of(ramp(30, 9, 12)).summary()


def test_a_knockout_of_one_prompt_can_be_gradual(planted_model, monkeypatch):
    monkeypatch.setattr(Measurements, "values", lambda found: found.clean() - 3 * ramp(7, 0, 6))
    result = il.knockout_sweep(planted_model, "say [INSTR]red[/INSTR] and then", " cat", chat=False)
    assert (result.layer, result.gradual) == (None, (0, 6))
    assert "gradual" in result.summary() and boxes(result.plot()) == [(0, 6)]


def test_an_answers_token_can_be_gradual():
    result = il.load_result(SAVED / "token_onsets-2.json")
    assert "Token 1: gradual, layers 0 to 6, 6 pairs counted" in result.summary()
    assert boxes(result.plot()) == [(-0.5, 6.5)]


def test_a_study_gives_the_range_in_every_output(tmp_path):
    rates = {"slow": ramp(32, 6, 26), "sharp": ramp(32, 9, 10)}
    cells = [OnsetCell("model", name, result_of(rate), None) for name, rate in rates.items()]
    old = il.load_result(SAVED / "study-1.json")
    study = dataclasses.replace(old, onsets=cells, settings=old.settings | {"spans": ["keyword"]})
    folder.write(tmp_path, study)
    assert "gradual, layers 6 to 26 of 32" in study.summary()
    assert "<td>gradual, layers 6 to 26 of 32</td>" in (tmp_path / "report.html").read_text()
    with open(tmp_path / "onsets.csv", newline="") as file:
        rows = [
            (r["status"], r["layer"], r["gradual_first"], r["gradual_last"]) for r in csv.DictReader(file)
        ]
    assert rows == [("gradual", "", "6", "26"), ("onset", "9", "", "")]
    assert (tmp_path / "onsets.csv").read_bytes().startswith(b"model,dataset,status,layer,")


@pytest.mark.parametrize("rate", [ramp(32, 9, 10), ramp(32, 6, 26), np.zeros(32)])
def test_a_partial_result_says_so_everywhere(rate, tmp_path):
    def texts(result):
        difference = il.compare_onsets(result_of(rate), result)
        return [
            result.summary(),
            result._repr_html_(),
            result.plot().layout.title.text.replace("<br>", ""),
            il.plot_grid([result]).layout.annotations[0].text,
            il.plot_heatmap([result]).layout.yaxis.ticktext[0],
            difference.summary(),
            difference.plot().data[-1].name,
        ]

    dataclasses.replace(result_of(rate), partial=True).save(tmp_path / "r.json")
    assert all("partial" in text.lower() for text in texts(il.load_result(tmp_path / "r.json")))
    assert not any("partial" in text.lower() for text in texts(result_of(rate)))
