import dataclasses

import numpy as np
import planted
import pytest
import reference
import torch

import instrlens as il
from instrlens.engine import session

pytestmark = [pytest.mark.model, pytest.mark.filterwarnings("error:Taking the slower")]


def test_a_planted_onset_is_found(planted_result):
    result = planted_result
    assert (result.layer, result.interval, result.before, result.after) == (4, (4, 4), 1, 0)
    assert (result.n_pairs, result.relative_depth, result.path, result.reason) == (12, 4 / 7, "fast", None)
    assert result.curves["answer_bottleneck"].flip_rate.tolist() == [0, 0, 0, 0, 0, 1, 1]
    control = result.curves["content_control"]
    assert not control.flips.any() and control.zero_by_causality and "can't flip" in result.summary()


@pytest.mark.parametrize("scoring", ["argmax", "choice"])
def test_flips_and_logit_differences_equal_a_hook_loop(model, scoring):
    pairs = planted.pairs(
        model, 3, make=lambda content, word: f"{content} is [INSTR]{word}[/INSTR] and say", by_id=True
    )
    spans = ["keyword", "content_control", "after_control", "answer_bottleneck"]
    result = il.find_onset(model, pairs, spans=spans, scoring=scoring, chat=False)
    assert result.n_pairs == 3
    for row, pair in enumerate(pairs):
        base, source = planted.encoded(model, pair)
        [keyword] = base.spans["instruction"].indices
        for name, position in zip(spans, [keyword, keyword - 2, keyword + 1, -1], strict=True):
            logits = reference.patched(model, base.tokens, source.tokens, [position])[:, -1]
            theirs, ours = planted.label(model, pair.source_answer), planted.label(model, pair.base_answer)
            difference = logits[:, theirs].amax(1) - logits[:, ours].amax(1)
            flips = (
                difference > 0 if scoring == "choice" else torch.isin(logits.argmax(1), torch.tensor(theirs))
            )
            np.testing.assert_allclose(result.curves[name].logit_diff[row], difference, atol=1e-3)
            assert result.curves[name].flips[row].tolist() == flips.tolist()


@pytest.mark.parametrize("options", [{"fast": False}, {"memory_mb": 0.001}])
def test_prompts_of_many_lengths_in_one_batch_equal_one_at_a_time(model, options):
    def make(content, word):
        filler = " and then" * planted.CONTENTS.index(content)
        return f"please be brief {content}{filler} [INSTR]{word}[/INSTR]{filler[: 9 * len(content) - 27]} say"

    pairs = planted.pairs(model, 6, make=make, by_id=True)
    batched, single = (il.find_onset(model, pairs, chat=False, **given) for given in ({}, options))
    assert batched.n_pairs == 6
    for name, curve in batched.curves.items():
        np.testing.assert_allclose(curve.logit_diff, single.curves[name].logit_diff, atol=1e-3)


def test_the_start_that_pairs_share_is_computed_once(llama, monkeypatch):
    pairs = planted.pairs(llama, 6, make=lambda *words: "please " * 100 + planted.text(*words), by_id=True)
    fed, feed = [], session.CachedSession.feed
    monkeypatch.setattr(
        session.CachedSession, "feed", lambda s, rows, *rest: fed.extend(rows) or feed(s, rows, *rest)
    )
    assert il.find_onset(llama, pairs, chat=False, memory_mb=0.001).n_pairs == 6
    assert 100 < sum(map(len, fed)) < 200


def test_the_other_direction_patches_the_base_into_the_source(llama):
    pairs = planted.pairs(llama, 3)
    swapped = [il.ContrastPair(p.source, p.base, p.source_answer, p.base_answer) for p in pairs]
    forward, backward, expected = (
        il.find_onset(llama, data, chat=False, direction=direction).curves["keyword"].logit_diff
        for data, direction in [
            (pairs, "source_to_base"),
            (pairs, "base_to_source"),
            (swapped, "source_to_base"),
        ]
    )
    np.testing.assert_array_equal(backward, expected)
    assert not np.allclose(forward, backward)


def test_spans_that_the_user_names(planted_model, planted_pairs, planted_result):
    def mark(text):
        return text.replace("say", "[SPAN verb]say[/SPAN]")

    pairs = [dataclasses.replace(p, base=mark(p.base), source=mark(p.source)) for p in planted_pairs]
    spans = {"mine": lambda prompt: prompt.spans["instruction"], "verb": "verb"}
    result = il.find_onset(planted_model, pairs, spans=spans, chat=False)
    assert result.layer == 4
    assert (result.curves["verb"].flips == planted_result.curves["answer_bottleneck"].flips).all()
    rising = il.find_onset(planted_model, pairs, spans=["verb"], chat=False)
    assert rising.layer is None and "doesn't fall" in rising.reason


def test_a_marked_control_wins_and_need_only_be_in_the_base(planted_model, planted_pairs):
    pair = planted_pairs[0]
    marked = dataclasses.replace(pair, base=pair.base.replace("say", "[SPAN content_control]say[/SPAN]"))
    result = il.find_onset(planted_model, [marked], chat=False, direction="base_to_source")
    assert result.curves["content_control"].flip_rate.tolist() == [0, 0, 0, 0, 0, 1, 1]
    assert "patching of keyword, argmax, base to source" in result.summary()


def test_each_dropped_pair_is_counted_and_explained(planted_model, planted_pairs):
    good = planted_pairs[0]
    bad = {
        "unequal_length": dataclasses.replace(good, source=planted.text("sun", "red blue")),
        "differ_outside_span": dataclasses.replace(good, source=good.source.replace("then", "now")),
        "same_prompt": dataclasses.replace(good, source=good.base),
        "same_answer_token": dataclasses.replace(good, base_answer="zebra", source_answer="Zulu"),
        "wrong_answer": il.ContrastPair(good.source, good.base, good.base_answer, good.source_answer),
        "duplicate": good,
    }
    result = il.find_onset(planted_model, [good, *bad.values()], chat=False)
    assert result.dropped == dict.fromkeys(bad, 1) and result.pair_indices.tolist() == [0]
    assert [(drop.index, drop.reason) for drop in result.drops] == list(enumerate(bad, start=1))
    assert "[' then'] against [' now']" in result.drops[1].detail
    assert result.layer is None and result.interval is None and "too few" in result.reason


def test_max_pairs_stops_early_whatever_the_batch_size(planted_model, planted_pairs):
    wrong = [il.ContrastPair(p.source, p.base, p.base_answer, p.source_answer) for p in planted_pairs]
    mixed = [pair for both in zip(wrong, planted_pairs, strict=True) for pair in both]
    for memory_mb in (None, 0.001):
        result = il.find_onset(planted_model, mixed, max_pairs=5, chat=False, memory_mb=memory_mb)
        assert result.pair_indices.tolist() == [1, 3, 5, 7, 9] and result.dropped == {"wrong_answer": 5}


def test_a_model_that_cannot_do_the_task_says_so(llama, tmp_path):
    result = il.find_onset(llama, il.datasets.key_value(n=6, seed=3))
    assert (result.layer, result.n_pairs, result.before) == (None, 0, None)
    assert "answered" in result.summary() and 'scoring="choice"' in result.summary()
    result.save(tmp_path / "r.json")
    again = il.load_result(tmp_path / "r.json")
    assert again.to_frame()[
        "flip_rate"
    ].isna().all() and "no onset" in again.plot().layout.title.text.replace("<br>", "")
    assert (again.dataset, again.settings["dataset_seed"]) == ("key_value", 3)


def test_a_fallback_is_recorded(build):
    model = build("llama")
    pairs = planted.pairs(model, 2)
    model.add_hook(reference.resid(1), lambda values, hook: None)
    with pytest.warns(UserWarning, match="plain path"):
        result = il.find_onset(model, pairs, chat=False)
    assert (result.path, result.n_pairs) == ("plain", 2) and "hooks attached" in result.summary()


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        ([], {}, "empty"),
        ("key_value", {}, "il.datasets.key_value"),
        ([("a", "b")], {}, "Item 0"),
        ([il.ContrastPair("no tags", "none here", "a", "b")], {}, "Pair 0: No span.*no tags"),
        (None, {"scoring": "top"}, "'argmax', 'choice'"),
        (None, {"max_pairs": 0}, "at least 1"),
        (None, {"spans": ["typo"]}, "No span is named 'typo'"),
        (None, {"spans": {"mine": lambda prompt: [1]}}, "must return a SpanMask"),
        (None, {"memory_mb": 0}, "above 0"),
    ],
)
def test_bad_input(llama, dataset, options, message):
    with pytest.raises(il.InputError, match=message):
        il.find_onset(llama, il.datasets.key_value(n=2) if dataset is None else dataset, **options)


@pytest.mark.real
def test_a_real_model_equals_its_hook_loop_at_three_layers(smol):
    pair = il.datasets.key_value(n=1)[0]
    base, source = il.encode(smol, pair.base), il.encode(smol, pair.source)
    found = il.patch_sweep(smol, base.tokens, source.tokens, base.spans["instruction"])
    layers = [0, 15, 29]
    expected = reference.patched(
        smol, base.tokens, source.tokens, base.spans["instruction"].indices, layers=layers
    )
    torch.testing.assert_close(found[layers], expected[:, -1], atol=1e-3, rtol=0)
