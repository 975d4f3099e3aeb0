"""Studies of rules, which a check judges."""

import numpy as np
import pytest
from test_rule_onset import REQUESTS, RULE, only_with_the_rule

import instrlens as il
from instrlens.studies import jobs
from instrlens.studies.config import read_config

NEW = 3


@pytest.fixture(scope="module")
def late(models):
    return il.load(models[1], device="cpu")


@pytest.fixture(scope="module")
def check(late):
    return only_with_the_rule(late, il.datasets.from_rule(RULE, REQUESTS, "say red"), NEW)


@pytest.fixture(scope="module")
def rule(late, check):
    """The second pair is the only one that isn't usable."""
    pairs = il.datasets.from_rule(RULE, REQUESTS, "say red")
    passes = [
        check(reply.text) for reply in il.generate(late, [pair.base for pair in pairs], max_new_tokens=NEW)
    ]
    usable = [request for request, passed in zip(REQUESTS, passes, strict=True) if passed]
    return il.datasets.from_rule(RULE, [usable[0], REQUESTS[passes.index(False)], *usable[1:9]], "say red")


@pytest.fixture
def shards(monkeypatch):
    seen = []
    measure = jobs.measure_pairs

    def measuring(lens, prepared, *args, **options):
        seen.append([pair.index for pair in prepared])
        return measure(lens, prepared, *args, **options)

    monkeypatch.setattr(jobs, "measure_pairs", measuring)
    return seen


def test_pairs_from_an_il_rule_are_judged_by_its_check(late, check, tmp_path, no_report):
    pairs = il.datasets.from_rule(il.Rule(RULE, check), REQUESTS[:6], "say red")
    study = il.run_study([late], {"rule": pairs}, out=tmp_path, max_new_tokens=NEW)
    expected = il.find_onset(late, list(pairs), check=check, max_new_tokens=NEW)
    assert expected.n_pairs and study.onsets[0].result.replies().equals(expected.replies())


def test_a_rule_beside_pairs_with_answers_gives_what_find_onset_does(late, rule, check, data, tmp_path):
    options = {"max_new_tokens": NEW, "max_pairs": 6}
    datasets = {"rule": rule, "answers": data["for late"]}
    il.run_study({"m": late}, datasets, out=tmp_path, check={"rule": check}, shard_size=4, **options)
    study = il.load_result(tmp_path / "study.json")
    found = study.onset("m", "rule")
    alone = il.find_onset(late, rule, check=check, **options)
    assert (found.layer, found.n_pairs) == (4, 6)
    assert (found.steps, found.drops, found.settings) == (alone.steps, alone.drops, alone.settings)
    assert found.replies().equals(alone.replies())
    np.testing.assert_allclose(found.log_prob_change, alone.log_prob_change, atol=1e-2)
    assert type(study.onset("m", "answers")) is il.OnsetResult
    assert len(study.onset("m", "answers").curves) == 3
    assert study.to_frame().steps.tolist() == ["4 [4, 4]", ""]


def test_stored_work_is_used_only_while_the_check_agrees_with_it(
    late, rule, check, shards, no_report, tmp_path
):
    def run(judge):
        shards.clear()
        options = {"max_new_tokens": NEW, "shard_size": 3}
        study = il.run_study(
            {"m": late}, {"r": rule[:6]}, out=tmp_path, check=lambda text: judge(text), **options
        )
        return study.onset("m", "r")

    first = run(check)
    assert shards == [[0, 1, 2], [3, 4, 5]]
    assert run(check).replies().equals(first.replies()) and shards == []

    def stricter(reply):
        return check(reply) and reply != first.pair_replies[-1].base

    alone = il.find_onset(late, rule[:6], check=stricter, max_new_tokens=NEW)
    assert run(stricter).pair_indices.tolist() == alone.pair_indices.tolist() != first.pair_indices.tolist()
    assert [3, 4, 5] in shards
    for judge, expected in [(stricter, alone), (check, first)]:
        assert run(judge).replies().equals(expected.replies()) and shards == []


def test_sites_take_a_rule_against_none(late, no_report, tmp_path):
    pairs = il.datasets.from_rule(RULE, REQUESTS[:12])
    options = {"check": only_with_the_rule(late, pairs, NEW), "max_new_tokens": NEW, "max_pairs": 1}
    study = il.run_study({"m": late}, {"r": pairs}, out=tmp_path, sites={"site": "attn_out"}, **options)
    alone = il.patch_sites(late, pairs, site="attn_out", **options)
    assert alone.n_pairs == 1
    np.testing.assert_allclose(study.effects("m", "r").patched, alone.patched, atol=1e-3)


def test_an_error_in_the_check_fails_its_cell_and_names_the_reply(late, rule, no_report, tmp_path):
    [reply] = il.generate(late, rule[0].base, max_new_tokens=NEW)
    with pytest.warns(UserWarning, match="failed"):
        study = il.run_study({"m": late}, [rule], out=tmp_path, check=lambda text: 1 / 0, max_new_tokens=NEW)
    assert repr(reply.text) in study.onsets[0].error and "ZeroDivisionError" in study.onsets[0].error


def test_rules_are_compared_on_the_pairs_that_both_have(late, rule, check):
    options = {"check": check, "max_new_tokens": NEW}
    whole = il.find_onset(late, rule, **options)
    few = il.find_onset(late, rule[3:], **options)
    assert whole.n_pairs > few.n_pairs >= 5
    fair = il.analyses.on_pairs({"whole": whole, "few": few}, "shared")["whole"]
    assert (fair.pair_replies, fair.steps) == (few.pair_replies, few.steps)
    assert fair.graded_steps[0].before == pytest.approx(few.graded_steps[0].before, abs=1e-3)


def test_a_file_names_a_rule_its_requests_and_its_check(tmp_path):
    (tmp_path / "asks.txt").write_text("red cat\nblue dog\n")
    (tmp_path / "study.toml").write_text(
        'models = ["gpt2"]\n'
        'datasets = [{ name = "captain", rule = "Say Captain.", against = "Say Sir.", requests = "asks.txt" }]\n'
        'check = { captain = "regex:^Captain" }\n'
    )
    given = read_config(tmp_path / "study.toml")
    [pairs] = given["datasets"]
    assert pairs.name == "captain"
    assert list(pairs) == list(il.datasets.from_rule("Say Captain.", ["red cat", "blue dog"], "Say Sir."))
    assert given["check"]["captain"]("Captain, yes") and not given["check"]["captain"]("Sir")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "have no answers"),
        ({"check": {"other": bool}}, "A label in check"),
        ({"check": "regex:a"}, "A check is a function"),
        ({"check": len, "layers": "search"}, "A search looks for one step"),
        ({"check": len, "max_new_tokens": 0}, "max_new_tokens"),
    ],
)
def test_bad_options_are_refused_before_any_work(rule, tmp_path, options, words):
    with pytest.raises(il.InputError, match=words):
        il.run_study(["no/such-model"], {"rule": rule}, out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
