import dataclasses
import json
import shutil

import numpy as np
import planted
import pytest
import tiny
import torch

import instrlens as il
from instrlens.studies import jobs
from instrlens.tasks import Example


def same(first, second):
    for field in ("layer", "interval", "before", "after", "reason", "pair_keys", "drops"):
        assert getattr(first, field) == getattr(second, field), field
    assert first.settings == second.settings
    assert first.pair_indices.tolist() == second.pair_indices.tolist()
    for name, curve in first.curves.items():
        np.testing.assert_array_equal(curve.flips, second.curves[name].flips)
        np.testing.assert_allclose(curve.logit_diff, second.curves[name].logit_diff, atol=1e-2)
        assert curve.zero_by_causality == second.curves[name].zero_by_causality


@pytest.fixture
def run(models, data, tmp_path, no_report):
    """A study of one cell, in four shards."""

    def run(model=models[1], pairs=data["for late"], **options):
        options = {"out": tmp_path / "out", "chat": False, "shard_size": 3, "progress": False} | options
        return il.run_study([model], [pairs], **options)

    return run


def test_a_study_finds_each_planted_onset_and_marks_the_other_cells(study):
    assert study.onset("early", "for early").layer == 2 and study.onset("late", "for late").layer == 4
    frame = study.to_frame()
    assert frame.status.tolist() == ["onset", "can't do the task", "can't do the task", "onset"]
    assert frame.loc[3, ["layer", "low", "high", "n_layers", "n_pairs"]].tolist() == [4, 4, 4, 7, 12]
    assert frame.relative_depth[0] == 2 / 7 and frame.layer.isna().tolist() == [False, True, True, False]
    assert "4 [4, 4] of 7" in study.summary() and not study.failures
    with pytest.raises(il.InputError, match="'early', 'late'"):
        study.onset("middle", "for late")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_pairs": 7},
        {"scoring": "choice", "direction": "base_to_source", "spans": ["keyword", "after_control"]},
        {"method": "knockout", "layers": [0, 3, 4, 5], "seed": 3},
    ],
)
def test_a_cell_equals_find_onset(run, models, data, options):
    good = data["for late"]
    wrong = dataclasses.replace(good[0], base=good[0].base + " so", source=good[0].source + " so")
    unequal = dataclasses.replace(good[1], source=good[1].source + " and then")
    pairs = [unequal, *good[:4], wrong, good[0], unequal, wrong, *good[4:], good[-1]]
    expected = il.find_onset(il.load(models[1]), pairs, chat=False, **options)
    assert {"duplicate", "unequal_length"} <= set(expected.dropped)
    same(run(pairs=pairs, **options).onsets[0].result, expected)


def test_a_searched_cell_equals_find_onset(run, tmp_path, calls):
    deep = tiny.save("llama", tmp_path / "deep", num_hidden_layers=20)
    pairs = planted.pairs(model := il.load(deep), 14, by_id=True)
    result = run(deep, pairs, layers="search", shard_size=1).onsets[0].result
    same(result, il.find_onset(model, pairs, layers="search", chat=False))
    assert len(calls["shards"]) > 14, "no shard had a gap to fill"


def test_each_model_is_loaded_once_and_a_rerun_loads_none(models, data, tmp_path, calls, no_report):
    il.run_study(models, data, out=tmp_path, chat=False, shard_size=5)
    assert calls["loads"] == [str(path) for path in models] and len(calls["shards"]) == 12
    first = (tmp_path / "study.json").read_bytes()
    il.run_study(models, data, out=tmp_path, chat=False, shard_size=5)
    assert (len(calls["loads"]), len(calls["shards"])) == (2, 12)
    assert (tmp_path / "study.json").read_bytes() == first and not jobs._RESIDENT


def test_more_pairs_cost_only_the_new_shards(run, calls):
    assert run(max_pairs=4).onsets[0].result.n_pairs == 4 and len(calls["shards"]) == 2
    assert run().onsets[0].result.n_pairs == 12
    assert calls["shards"] == [[0, 1, 2], [3, 4, 5], [6, 7, 8], [9, 10, 11]]


def test_an_interrupt_keeps_the_finished_shards(run, calls, monkeypatch, study):
    measure = jobs.measure_pairs

    def interrupted(*args, **options):
        if len(calls["shards"]) == 2:
            raise KeyboardInterrupt
        return measure(*args, **options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(jobs, "measure_pairs", interrupted)
        run()
    same(run().onsets[0].result, study.onset("late", "for late"))
    assert len(calls["shards"]) == 4


@pytest.mark.parametrize(
    "change",
    [
        {"scoring": "choice"},
        {"direction": "base_to_source"},
        {"method": "knockout"},
        {"spans": ["keyword"]},
        {"layers": [1, 2]},
        {"align": "pad"},
        {"chat": True},
        {"dtype": "float64"},
    ],
    ids=str,
)
def test_a_changed_setting_reuses_nothing(run, data, calls, change):
    for options in ({}, change):
        run(pairs=data["for late"][:2], **options)
    assert len(calls["shards"]) == 2


def test_a_changed_pair_redoes_its_shard_alone(run, data, calls):
    pairs = list(data["for late"])
    run(pairs=pairs)
    pairs[4] = dataclasses.replace(pairs[4], base_answer="zebra")
    assert [drop.index for drop in run(pairs=pairs).onsets[0].result.drops] == [4]
    assert calls["shards"][4:] == [[3, 4, 5]]


def test_changed_weights_or_libraries_reuse_nothing(run, models, tmp_path, calls, monkeypatch):
    folder = shutil.copytree(models[1], tmp_path / "model")
    assert run(folder).onsets[0].status == "onset"
    shutil.copy2(models[0] / "model.safetensors", folder)
    assert run(folder).onsets[0].status == "can't do the task"
    monkeypatch.setattr("instrlens.models.identity.library_versions", lambda: {"torch": "99"})
    run(folder)
    assert len(calls["shards"]) == 12


@pytest.mark.model
def test_a_loaded_model_is_known_by_its_weights(run, fresh, calls):
    pairs = planted.pairs(fresh, 3, by_id=True)
    for _ in range(2):
        same(run(fresh, pairs).onsets[0].result, il.find_onset(fresh, pairs, chat=False))
    with torch.no_grad():
        next(fresh.parameters()).mul_(1.01)
    run(fresh, pairs)
    next(buffer for buffer in fresh.buffers() if buffer.is_floating_point() and buffer.ndim).mul_(0.5)
    run(fresh, pairs)
    assert (len(calls["shards"]), calls["loads"]) == (3, [])


@pytest.mark.filterwarnings("ignore:Taking the slower")
def test_work_done_under_autocast_is_not_reused(run, data):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        rough = run(pairs=data["for late"][:3]).onsets[0].result
    exact = run(pairs=data["for late"][:3]).onsets[0].result
    assert not np.array_equal(rough.curves["keyword"].logit_diff, exact.curves["keyword"].logit_diff)


def test_stopping_early_is_not_being_unable(run, data):
    wrong = [dataclasses.replace(pair, base_answer="zebra") for pair in data["for late"][:5]]
    cell = run(pairs=[*wrong, *data["for late"][5:]], max_pairs=4, chat=0).onsets[0]
    assert (cell.status, cell.result.n_pairs) == ("too few pairs", 4)


@pytest.mark.parametrize("name", ["study.json", "report.html", "curves.csv", "comparisons.csv"])
def test_a_users_own_file_is_never_replaced(run, tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(il.InputError, match="not a study's"):
        run(out=tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_failed_rerun_keeps_the_earlier_result(run, models, tmp_path):
    folder = shutil.copytree(models[1], tmp_path / "model")
    run({"name": folder})
    (tmp_path / "out" / "study.json").chmod(0o600)
    shutil.rmtree(folder)
    for _ in range(2):
        with pytest.warns(UserWarning):
            assert run(folder).failures
    assert il.load_result(tmp_path / "out" / "study.previous.json").onsets[0].result.layer == 4
    assert {path.stat().st_mode & 0o777 for path in (tmp_path / "out").glob("study*.json")} == {0o600}


def flip_a_value(text):
    saved = json.loads(text)
    saved["value"]["rows"][0]["measures"]["flips"]["data"][0] = 0.0
    return json.dumps(saved)


@pytest.mark.parametrize(
    "damage", [lambda text: text[: len(text) // 2], lambda _: "", lambda _: "[]", flip_a_value]
)
def test_a_damaged_shard_is_redone(run, tmp_path, calls, damage):
    expected = run().onsets[0].result
    victim = next((tmp_path / "out" / "store").iterdir())
    victim.write_text(damage(victim.read_text()))
    with pytest.warns(UserWarning, match="damaged"):
        same(run().onsets[0].result, expected)
    run()
    assert len(calls["shards"]) == 5


def test_a_template_that_prints_the_date_gets_a_fixed_one(run, models, tmp_path, monkeypatch):
    folder = shutil.copytree(models[1], tmp_path / "dated")
    (folder / "chat_template.jinja").write_text("{{ strftime_now('%Y-%m-%d') }} {{ messages[0].content }}")
    texts, measure = [], jobs.measure_pairs
    monkeypatch.setattr(
        jobs,
        "measure_pairs",
        lambda e, some, *a, **k: texts.append(some[0].base.text) or measure(e, some, *a, **k),
    )
    run(folder, chat=True)
    assert len(texts) == 4 and all(text.startswith("2024-07-26 ") for text in texts)


def test_a_failed_cell_stops_no_other(models, data, tmp_path):
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken" / "config.json").write_text("{")
    good = data["for late"]
    long = [*good[:4], dataclasses.replace(good[0], base=good[0].base + " so" * 5000)]
    with pytest.warns(UserWarning, match="Some cells failed"):
        study = il.run_study(
            [tmp_path / "missing", tmp_path / "broken", models[1]],
            {"long": long, "good": good},
            out=tmp_path / "out",
            chat=False,
            shard_size=3,
        )
    assert [cell.status for cell in study.onsets] == ["failed"] * 5 + ["onset"]
    errors = [cell.error for cell in il.load_result(tmp_path / "out" / "study.json").failures]
    assert "config.json" in errors[0] and "Can't load" in errors[2] and errors[4].startswith("Pair 4:")
    with pytest.raises(il.InputError, match="Pair 4"):
        study.onset("late", "long")


@pytest.mark.real
def test_comparisons_resume_from_the_same_store(models, tmp_path, monkeypatch):
    examples = [Example(f"say {word}") for word in tiny.WORDS[:6]]
    task = il.Task(
        "toy",
        "be brief",
        lambda _, text: len(text) % 2 == 0,
        validation=examples[:3],
        test=examples[3:],
        max_new_tokens=2,
    )
    options = {"methods": ["instaboost"], "quick": True, "n_questions": 1}
    expected = il.compare(il.load(models[0]), task, **options).to_frame()
    for _ in range(2):
        study = il.run_study(models[:1], tasks=[task], compare=options, out=tmp_path)
        assert study.comparison("early", "toy").to_frame().equals(expected)
        monkeypatch.setattr("instrlens.scoring.evaluating.generate", None)
    assert study.to_frame(table="comparisons").method.tolist() == ["instruction", "instaboost"]
    assert list((tmp_path / "store").iterdir()) and "instaboost" in (tmp_path / "report.html").read_text()
    assert sorted(path.name for path in tmp_path.glob("*.csv")) == ["comparisons.csv"]


def test_models_that_share_a_name_are_told_apart(models, data, tmp_path):
    given = [{"name": models[0], "dtype": dtype} for dtype in ("float32", "float64")]
    study = il.run_study(given, data["for early"][:1], out=tmp_path, chat=False)
    assert [(cell.model, cell.result.provenance.dtype) for cell in study.onsets] == [
        ("early float32", "float32"),
        ("early float64", "float64"),
    ]


UNCLOSED = il.ContrastPair("[INSTR]a", "[INSTR]b[/INSTR]", "x", "y")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"models": []}, "at least one model"),
        ({"models": 3}, "must be a list"),
        ({"models": ["a", "a"]}, "2 models would be labelled"),
        ({"models": [{"name": "a", "dtpye": "x"}]}, "dtype"),
        ({"datasets": []}, "at least one"),
        ({"datasets": ["key_valeu"]}, "key_value"),
        ({"datasets": ["missing.csv"]}, "missing.csv"),
        ({"datasets": [[UNCLOSED], [UNCLOSED]]}, "Give a mapping"),
        ({"datasets": {"mine": [UNCLOSED]}}, "Pair 0 of 'mine'.*never closed"),
        ({"datasets": {"mine": []}}, "empty"),
        ({"spans": {"cue": lambda prompt: None}}, "Mark the span"),
        ({"scoring": "best"}, "scoring"),
        ({"shard_size": 0}, "shard_size"),
        ({"max_pairs": 0}, "max_pairs"),
        ({"memory_mb": "lots"}, "memory_mb"),
        ({"dtype": "float8"}, "dtype"),
        ({"compare": {"fast": True}}, "quick"),
        ({"compare": {"quick": "false"}, "tasks": ["privacy"]}, "must be true or false"),
        ({"compare": {"quick": True}}, "there are none"),
        ({"compare": {"methods": ["nope"]}, "tasks": ["privacy"]}, "instaboost"),
        ({"datasets": [{"name": "key_value", "n": 8}]}, "from_frame"),
        ({"device": "gpu"}, "not a device"),
        ({"out": None}, "must name a folder"),
        ({"client": 5}, "Client"),
        ({"out": __file__}, "not a writable folder"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(models, tmp_path, calls, change, message):
    with pytest.raises(il.InputError, match=message):
        il.run_study(**{"models": models, "datasets": ["key_value"], "out": tmp_path / "out"} | change)
    assert not calls["loads"] and not (tmp_path / "out").exists()
