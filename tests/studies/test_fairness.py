"""Models are compared on the pairs that all can use, and whatever else differs is named."""

import dataclasses
import itertools
import json
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import planted
import pytest
import reference
import tiny

import instrlens as il
from instrlens.analyses import Curve, on_pairs
from instrlens.studies.config import read_config
from instrlens.studies.outcomes import OnsetCell

SAVED = Path(__file__).parents[1] / "saved"


def made(onsets, depth=20, **settings):
    """A result in which each pair, given by its index, flips up to its own layer."""
    base = il.load_result(SAVED / "onset-4.json")
    flips = np.arange(depth) <= np.array(list(onsets.values()))[:, None]
    layer = int(np.median(list(onsets.values())))
    return dataclasses.replace(
        base,
        curves={"keyword": Curve(flips, flips - 0.5)},
        dataset="toy",
        layer=layer,
        interval=(layer, layer),
        reason=None,
        gradual=None,
        pair_indices=np.array(list(onsets)),
        pair_keys=[f"prompt {index}" for index in onsets],
        drops=[],
        settings=base.settings | {"max_pairs": None, "layers": None} | settings,
    )


def study_of(**results):
    cells = [OnsetCell(label, "toy", result, None) for label, result in results.items()]
    return il.Study("toy", cells, [], {"spans": ["keyword"]})


def subtitle(figure):
    return figure.layout.title.subtitle.text.replace("<br>", "")


def curves(figure):
    return {trace.name: trace for trace in figure.data if trace.customdata}


def legend(figure):
    """The entries of the models."""
    names = [trace.name for trace in figure.data if trace.showlegend is not False]
    return [name for name in names if name not in ("onset", "band: 95% interval")]


EASY = dict.fromkeys(range(6), 5)
HARD = dict.fromkeys(range(6, 16), 12)


def test_a_difference_that_comes_from_the_pairs_alone_vanishes(tmp_path):
    weak, strong = made(EASY), made(EASY | HARD)
    assert il.compare_onsets(weak, strong, pairs="own").difference == 7
    il.compare_onsets(weak, strong).save(tmp_path / "shift.json")
    shift = il.load_result(tmp_path / "shift.json")
    assert (shift.difference, shift.interval) == (0, (0, 0))
    assert shift.to_frame()[["n_pairs", "n_own"]].values[:2].tolist() == [[6, 6], [6, 16]]
    assert "the 6 pairs that both can use, out of their own (first: 6, second: 16)" in shift.summary()

    study = study_of(weak=weak, strong=strong)
    assert study.to_frame()[["layer", "n_pairs", "n_own"]].values.tolist() == [[5, 6, 6], [5, 6, 16]]
    assert study.to_frame(pairs="own").layer.tolist() == [5, 12] and study.onset("strong", "toy") is strong
    assert study.to_frame(table="curves").flip_rate.tolist() == ([1] * 6 + [0] * 14) * 2
    results = {"weak": weak, "strong": strong}
    for figure in (il.plot_grid(results), study.plot()):
        assert all("onset 5 [5, 5], n = 6" in note.text for note in figure.layout.annotations)
        assert "weak: 6, strong: 16" in subtitle(figure)
    assert "Not compared on the same pairs" in subtitle(il.plot_grid(results, pairs="own"))
    with pytest.raises(il.InputError, match="'shared', 'own'"):
        il.plot_grid(results, pairs="all")


def test_too_few_shared_pairs_are_said_everywhere(tmp_path):
    first, second = made(EASY), made({4: 12, 5: 12} | HARD)
    study = study_of(a=first, b=second)
    study.save_html(tmp_path / "report.html")
    assert study.to_frame()[["layer", "n_pairs"]].values.tolist() == [[5, 6], [12, 12]]
    assert study.to_frame().differences.tolist() == ["pairs", "pairs"]
    texts = [
        study.summary(),
        (tmp_path / "report.html").read_text(),
        il.compare_onsets(first, second).summary(),
    ]
    for text in [*texts, *map(subtitle, study.figures().values())]:
        assert "Not compared on the same pairs: they have 2 in common, and 5 are needed" in text


def test_a_model_that_cannot_do_the_task_takes_no_pairs_from_the_others():
    study = study_of(a=made(EASY), untrained=made({0: 3}), b=made(EASY | HARD))
    assert study.to_frame().n_pairs.tolist() == [6, 1, 6]
    assert "Too few usable pairs to be compared: untrained (1)" in study.summary()
    assert legend(study.plot_overlay()) == [
        "a: onset 5 [5, 5]",
        "untrained: onset 3 [3, 3]",
        "b: onset 5 [5, 5]",
    ]


@pytest.fixture(scope="module")
def mixed(models, tmp_path_factory):
    """Two models of different depths, and pairs of which each prefers the right answers in some."""
    deep = tiny.save("llama", tmp_path_factory.mktemp("fair") / "deep", num_hidden_layers=9)
    loaded = {"late": il.load(models[1]), "deep": il.load(deep)}
    ids = [tiny.tokenizer().encode(f" {word}")[0] for word in planted.KEYWORDS + planted.CONTENTS]
    by_kind = {kind: [] for kind in itertools.product((False, True), repeat=2)}
    for content, words in itertools.product(planted.CONTENTS[:4], itertools.pairwise(planted.KEYWORDS)):
        texts = [planted.text(content, word) for word in words]
        logits = [
            [
                reference.logits(model, il.encode(model, text, chat=False).tokens)[-1].tolist()
                for text in texts
            ]
            for model in loaded.values()
        ]
        kinds = {
            tuple(base[one] > base[other] and source[other] > source[one] for base, source in logits): (
                one,
                other,
            )
            for one, other in itertools.permutations(ids, 2)
        }
        kind = min(kinds, key=lambda kind: len(by_kind[kind]) / (1 + all(kind)))
        by_kind[kind].append(il.ContrastPair(*texts, *kinds[kind]))
    dealt = [entry for rank in itertools.zip_longest(*by_kind.values()) for entry in rank if entry]
    usable = [
        [pair for pair in dealt if pair in by_kind[True, True] + by_kind[kind]]
        for kind in [(True, False), (False, True)]
    ]
    assert len(by_kind[True, True]) >= 8 and by_kind[True, False] and by_kind[False, True]
    return loaded, dealt, usable


def same_numbers(found, expected):
    for name in ("layer", "interval", "before", "after", "reason", "gradual", "pair_keys"):
        assert getattr(found, name) == pytest.approx(getattr(expected, name), abs=1e-3), name
    np.testing.assert_allclose(found.by_pair, expected.by_pair, atol=1e-3)


@pytest.mark.parametrize("max_pairs", [None, 11])
def test_a_study_equals_runs_on_the_pairs_that_both_answer(mixed, tmp_path, no_report, max_pairs):
    loaded, pairs, usable = mixed
    options = {"scoring": "choice", "chat": False}
    study = il.run_study(loaded, {"mixed": pairs}, out=tmp_path, max_pairs=max_pairs, **options)
    own = [some[:max_pairs] for some in usable]
    both = [pair for pair in own[0] if pair in own[1]]
    table = study.to_frame()
    assert table.n_own.tolist() == list(map(len, own)) and table.n_pairs.tolist() == [len(both)] * 2
    assert ("max_pairs stopped late, deep early" in study.summary()) == bool(max_pairs)
    for cell, model in zip(study._compared(), loaded.values(), strict=True):
        expected = il.find_onset(model, both, **options)
        same_numbers(cell.result, expected)
        drawn = curves(study.plot_overlay())[cell.model]
        assert list(drawn.y) == expected.curves["keyword"].flips.mean(axis=0).tolist()
        assert list(drawn.x) == [layer / model.cfg.n_layers for layer in range(model.cfg.n_layers)]


@pytest.mark.parametrize("analysis", [il.find_onset, il.knockout_sweep])
def test_pairs_are_matched_by_their_prompts_and_not_their_places(mixed, analysis):
    loaded, _, usable = mixed
    pairs = usable[0]
    options = {"chat": False} | ({"scoring": "choice"} if analysis is il.find_onset else {})
    first, second, apart, expected = (
        analysis(loaded["late"], some, **options)
        for some in (pairs[:8], pairs[2:][::-1], pairs[8:], pairs[2:8])
    )
    shift = il.compare_onsets(first, second)
    same_numbers(shift.first, expected)
    assert (
        shift.second.pair_keys == expected.pair_keys[::-1] and "datasets are not the same" in shift.summary()
    )
    assert on_pairs({"a": first, "b": apart}, "shared") == {"a": first, "b": apart}
    assert il.compare_onsets(first, apart).n_shared == 0


def test_a_searched_result_is_fitted_again_on_its_measured_layers(planted_model, planted_pairs):
    many, few = (il.find_onset(planted_model, planted_pairs[:n], layers="search", chat=False) for n in (8, 6))
    results = {"many": many, "few": few}
    same_numbers(on_pairs(results, "shared")["many"], few)
    assert [round(7 * depth) for depth in curves(il.plot_overlay(results))["many"].x] == [0, 2, 3, 4, 5, 6]


def test_the_same_weights_under_other_prompts_say_so(models, data, tmp_path):
    folders = [shutil.copytree(models[1], tmp_path / name) for name in ("bare", "chat", "other")]
    (folders[0] / "chat_template.jinja").unlink()
    (folders[2] / "chat_template.jinja").write_text("Q: {{ messages[0].content }} A:")
    tokenizer = json.loads((folders[2] / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["~"], vocabulary["^"] = vocabulary["^"], vocabulary["~"]
    (folders[2] / "tokenizer.json").write_text(json.dumps(tokenizer))
    pairs = data["for late"][:2]
    study = il.run_study(folders, {"pairs": pairs}, out=tmp_path / "out", shard_size=1)
    templated = tiny.tokenizer().apply_chat_template(
        [{"role": "user", "content": "..."}], tokenize=False, add_generation_prompt=True
    )
    assert study.to_frame().differences.tolist() == ["chat template, prompt format, tokenizer"] * 3
    for line in (
        "chat template of bare: none",
        "chat template of chat, other: used",
        f"prompt format of chat: {templated!r}",
        "prompt format of other: 'Q: ... A:'",
        "tokenizer of bare, chat: ",
    ):
        assert line in il.load_result(tmp_path / "out" / "study.json").summary()
    assert "is the word" not in repr([cell.result.settings for cell in study.onsets])
    assert "chat template of bare: none" in (tmp_path / "out" / "report.html").read_text()


def test_every_recorded_difference_is_named_and_nothing_else():
    first = made(EASY, scoring="argmax", steer=None, chat=False)
    second = made(EASY, scoring="choice", steer="InstABoost(2.0)", chat=True, max_pairs=6)
    about = dataclasses.replace(first.provenance, model="other", dtype="float16, quantised (gptq, 4-bit)")
    second = dataclasses.replace(second, provenance=about)
    [named] = set(study_of(a=first, b=second).to_frame().differences)
    assert set(named.split(", ")) == {"scoring", "steering", "chat template", "precision"}
    shift = il.compare_onsets(first, second)
    assert (
        named in shift.summary() and named in subtitle(shift.plot()) and "are not recorded" in shift.summary()
    )
    assert "differ beside" not in il.compare_onsets(first, first).summary()


def test_checkpoints_of_different_depths_are_drawn_by_relative_depth():
    results = {"<b>wide": made(EASY, depth=10), "deep": made(dict.fromkeys(EASY, 9), depth=40)}
    figure = il.plot_checkpoints(results)
    assert [(*trace.x, *trace.y) for trace in figure.data if trace.xaxis == "x2"] == [
        (0, 5 / 10),
        (1, 9 / 40),
    ]
    overlay = il.plot_overlay(results)
    assert legend(figure) == ["&lt;b&gt;wide", "deep"]
    assert legend(overlay) == ["&lt;b&gt;wide: onset 5 [5, 5]", "deep: onset 9 [9, 9]"]
    for drawn in (figure, overlay):
        assert all(trace.hovertemplate.startswith(f"<b>{name}<") for name, trace in curves(drawn).items())
        assert "<b>wide" not in str(drawn.to_dict())


def test_a_study_names_one_model_at_several_revisions(models, tmp_path, monkeypatch):
    """The hub's cache, offline, stands in for the hub. The onset moves from layer 4 to layer 2."""
    root = tmp_path / "hub" / "models--lab--net"
    (root / "refs").mkdir(parents=True)
    for step, commit, folder in [("step9", "a" * 40, models[1]), ("step10", "b" * 40, models[0])]:
        shutil.copytree(folder, root / "snapshots" / commit)
        (root / "refs" / step).write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    entries = [f'{{name = "lab/net", revision = "{step}"}}' for step in ("absent", "step9", "step10")]
    (tmp_path / "s.toml").write_text(f"chat = false\nmodels = [{', '.join(entries)}]")
    pairs = [*planted.pairs(il.load(models[1]), 6), *planted.pairs(il.load(models[0]), 16)[10:]]
    with pytest.warns(UserWarning, match="Some cells failed"):
        study = il.run_study(**read_config(tmp_path / "s.toml") | {"datasets": {"pairs": pairs}})

    def onsets(figure):
        marks = [(trace.marker.symbol, *trace.y) for trace in figure.data if trace.xaxis == "x2"]
        return list(zip(figure.layout.xaxis2.ticktext, marks, strict=True))

    expected = [("net absent", ("x", 0)), ("net step9", ("diamond", 4)), ("net step10", ("diamond", 2))]
    assert onsets(study.figures()["checkpoints"]) == expected
    assert onsets(study.plot_checkpoints(["net step10", "net step9"])) == expected[:0:-1]
    assert 'id="checkpoints"' in (tmp_path / "s-results" / "report.html").read_text()
    listed = il.plot_checkpoints([cell.result for cell in study.onsets[1:]])
    assert listed.layout.xaxis2.ticktext == ("net aaaaaaa", "net bbbbbbb")
    with pytest.raises(il.InputError, match="'net step9'"):
        study.plot_overlay(["step9"])
