"""What every analysis gets from the one experiment layer."""

import dataclasses
import re
from functools import partial
from pathlib import Path

import numpy as np
import planted
import pytest
import reference
import torch
from test_mechanism import block

import instrlens as il
from instrlens.engine import walk
from instrlens.experiment.measurements import Measurements

ANALYSES = {
    "find_onset": il.find_onset,
    "screen": il.screen,
    "patch_sites": il.patch_sites,
    "attribution": partial(il.patch_sites, method="attribution", confirm=1),
    "faithfulness": partial(il.faithfulness, heads=[(4, 1)], draws=1),
    "logit_lens": il.logit_lens,
    "knockout_sweep": il.knockout_sweep,
    "reader_heads": partial(il.reader_heads, confirm=1),
    "boost_by_depth": il.boost_by_depth,
    "find_token_onsets": il.find_token_onsets,
}
each_analysis = pytest.mark.parametrize("name", ANALYSES)


@pytest.fixture
def analyse(name, planted_model):
    return partial(ANALYSES[name], planted_model, chat=False)


@each_analysis
def test_a_bare_pair_and_its_repeats_are_one_example(analyse, planted_pairs):
    bare = analyse(planted_pairs[0])
    repeated = analyse([planted_pairs[0]] * 8)
    assert (bare.n_pairs, repeated.n_pairs, repeated.dropped) == (1, 1, {"duplicate": 7})
    assert "7 duplicate" in repeated.summary()


@each_analysis
def test_max_pairs_and_answers_that_begin_alike(analyse, name, planted_pairs):
    alike = dataclasses.replace(planted_pairs[5], base_answer="red cat", source_answer="red dog")
    result = analyse([alike, *planted_pairs], max_pairs=2)
    reason = "wrong_answer" if name == "find_token_onsets" else "same_answer_token"  # It reads whole answers.
    assert result.pair_indices.tolist() == [1, 2] and result.dropped == {reason: 1}


@each_analysis
def test_a_misspelt_keyword_is_refused(analyse, planted_pairs):
    with pytest.raises(TypeError, match="max_pair'"):
        analyse(planted_pairs, max_pair=2)


@pytest.fixture
def ctrl_c(monkeypatch):
    """Ctrl-C comes as the fourth pair is done."""
    add = Measurements.add

    def interrupted(found, outcome):
        if len(found.examples) == 3:
            raise KeyboardInterrupt
        add(found, outcome)

    monkeypatch.setattr(Measurements, "add", interrupted)


@each_analysis
def test_ctrl_c_keeps_the_finished_pairs(analyse, name, planted_pairs, ctrl_c, tmp_path):
    with pytest.raises(il.Interrupted, match="3 usable pairs") as caught:
        analyse(planted_pairs)
    caught.value.result.save(tmp_path / "r.json")
    result = il.load_result(tmp_path / "r.json")
    assert (
        result.partial and result.n_pairs == 3 and "Partial result" in result.summary() and result.plot().data
    )
    whole = analyse(planted_pairs[:3]).to_frame().select_dtypes("number")
    columns = [
        column for column in whole if name not in ("attribution", "reader_heads") or column == "estimate"
    ]
    np.testing.assert_allclose(
        *(np.sort(one[columns], axis=0) for one in (result.to_frame(), whole)), atol=1e-3
    )


def test_ctrl_c_in_the_confirming_run_keeps_every_estimate(planted_model, planted_pairs, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(walk.Walker, "branch", interrupt)
    with pytest.raises(il.Interrupted) as caught:
        il.reader_heads(planted_model, planted_pairs, chat=False)
    result = caught.value.result
    assert result.n_pairs == 12 and result.estimate.any() and np.isnan(result.confirmed).all()


def test_the_sites_command_saves_a_partial_result(
    planted_model, planted_pairs, ctrl_c, command, monkeypatch, tmp_path
):
    monkeypatch.setattr("instrlens.cli.common.ModelOptions.load", lambda *_: planted_model)
    monkeypatch.setattr("instrlens.cli.data.DatasetOptions.read", lambda *_, **__: planted_pairs)
    status, *_ = command("sites", "--model", "m", "--dataset", "d", "--no-chat", "--out", tmp_path / "r.json")
    assert status == 130 and il.load_result(tmp_path / "r.partial.json").n_pairs == 3


def test_ctrl_c_in_a_fit_keeps_its_steps(llama, monkeypatch):
    words = ["sun", "moon", "rain", "snow"]
    prompts = [il.Prompt(instruction="say red", context=word) for word in words]
    expected = il.HeadBoost.fit(
        llama, prompts, "red", steps=2, max_harm=None
    ).bias  # Both steps are at the full learning rate.
    steps, step = [], torch.optim.Adam.step

    def interrupted(adam):
        step(adam)
        steps.append(1)
        if len(steps) % 2 == 0:
            raise KeyboardInterrupt

    monkeypatch.setattr(torch.optim.Adam, "step", interrupted)
    with pytest.raises(il.Interrupted) as caught:
        il.HeadBoost.fit(llama, prompts, "red", max_harm=None)
    assert expected.any() and torch.equal(caught.value.result.bias, expected)


@pytest.mark.model
@pytest.mark.parametrize("fast", [True, False])
def test_analyses_that_are_steered_equal_a_hook_loop(llama, fast):
    text = "sun is [INSTR]red cat[/INSTR] and then"
    prompt = il.encode(llama, text, chat=False)
    span = prompt.spans["instruction"].indices
    boost = reference.boost_hooks(span, 1.5, range(4))
    options = {"steer": il.InstABoost(1.5), "chat": False, "fast": fast}

    def score(*hooks):
        return float(reference.logits(llama, prompt.tokens, [*boost, *hooks])[-1].log_softmax(-1)[50])

    knockout = il.knockout_sweep(llama, text, [50], **options)
    expected = [score(*block(span, range(layer, 4))) - score() for layer in range(4)]
    np.testing.assert_allclose(knockout.change[0], expected, atol=1e-3)
    depth = il.boost_by_depth(llama, text, [50], bias=1.0, **options)
    expected = [score(*reference.boost_hooks(span, 1.0, range(layer + 1))) - score() for layer in range(4)]
    np.testing.assert_allclose(depth.gains["up_to"][0], expected, atol=1e-3)
    readers = il.reader_heads(llama, text, [50], confirm=1, **options)
    [(layer, head)] = readers.top(1)
    loss = score() - score(*block(span, [layer], head))
    assert (
        readers.confirmed[0, layer, head] == pytest.approx(loss, abs=1e-3)
        and "InstABoost" in readers.summary()
    )


def test_a_steered_map_and_token_onsets_equal_a_hook_loop(planted_model):
    def hooks(prompt):
        return reference.boost_hooks(prompt.spans["instruction"].indices, 1.5, range(planted.DEPTH))

    [pair] = planted.pairs(planted_model, 1, hooks)
    base, source = planted.encoded(planted_model, pair)
    [keyword] = base.spans["instruction"].indices
    logits = reference.patched(planted_model, base.tokens, source.tokens, [keyword], hooks(base))[:, -1]
    ours, theirs = (planted.label(planted_model, answer) for answer in (pair.base_answer, pair.source_answer))
    found = il.patch_map(planted_model, pair, steer=il.InstABoost(1.5), chat=False).logit_diff[:, keyword]
    np.testing.assert_allclose(found, logits[:, theirs].amax(1) - logits[:, ours].amax(1), atol=1e-3)
    tokens = il.find_token_onsets(planted_model, pair, steer=il.InstABoost(1.5), chat=False)
    assert tokens.flips[0, 0].tolist() == [int(top) in theirs for top in logits.argmax(1)]


def test_a_knockouts_onset_is_compared_and_drawn_like_any_other(
    planted_model, planted_pairs, planted_result, tmp_path
):
    knockout = il.knockout_sweep(planted_model, planted_pairs, chat=False)
    il.compare_onsets(planted_result, knockout).save(tmp_path / "r.json")
    shift = il.load_result(tmp_path / "r.json")
    assert (shift.difference, shift.n_shared, shift.second.layer) == (
        0,
        12,
        planted.ONSET,
    ) and shift.plot().data
    assert il.plot_grid([knockout]).layout.yaxis.range is None and il.plot_heatmap([knockout]).data
    few = il.knockout_sweep(planted_model, planted_pairs[:2], chat=False)
    assert "too few pairs" in il.compare_onsets(knockout, few).reason
    with pytest.raises(il.InputError, match="different things"):
        il.plot_grid([planted_result, knockout])


def test_the_docs_new_analysis_equals_a_hook_loop(llama):
    page = (Path(__file__).parents[1] / "docs" / "new_analysis.md").read_text(encoding="utf-8")
    [code, _] = re.findall(r"^```python\n(.*?)^```", page, re.S | re.M)
    exec(code, names := {})
    prompt = il.encode(llama, "sun is [INSTR]red[/INSTR] and then", chat=False)
    hidden = [block(prompt.spans["instruction"].indices, [layer]) for layer in range(4)]
    clean, *blocked = (
        reference.logits(llama, prompt.tokens, one)[-1].log_softmax(-1)[50] for one in [[], *hidden]
    )
    np.testing.assert_allclose(
        names["needed_layers"](llama, prompt, [50])["value"], clean - np.array(blocked), atol=1e-3
    )
    assert len(code.splitlines()) < 40
