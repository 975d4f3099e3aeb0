"""A reply with no room in the context costs one pair, and an error in mid-run costs only the unfinished work."""

import dataclasses
import sys
from unittest import mock

import pytest
import test_compare
import test_diagnose
import torch
from test_experiment import ANALYSES, each_analysis
from test_rule_onset import NEW, REQUESTS, RULE

import instrlens as il
from instrlens.engine import fast_runs
from instrlens.errors import keeping_work
from instrlens.experiment.measurements import Measurements
from instrlens.steering import read_attention

CONTEXT = 256


def filled(model, pair, spare):
    """The pair with words before its prompts, so that the context has `spare` places left."""
    missing = CONTEXT - spare - len(il.encode(model, "sun " + pair.base, chat=False).tokens)
    start = "sun " * (missing + 1)
    assert len(il.encode(model, start + pair.base, chat=False).tokens) == CONTEXT - spare
    return dataclasses.replace(pair, base=start + pair.base, source=start + pair.source)


@each_analysis
def test_a_pair_with_no_room_for_its_answer_is_dropped(name, planted_model, planted_pairs):
    pairs = [planted_pairs[0], filled(planted_model, planted_pairs[1], spare=0)]
    result = ANALYSES[name](planted_model, pairs, chat=False)
    assert result.pair_indices.tolist() == [0] and not result.partial
    assert [(drop.index, drop.reason) for drop in result.drops] == [(1, "too_long")]
    assert "1 too_long" in result.summary()


@pytest.mark.parametrize("spare", [NEW - 1, NEW])
@pytest.mark.parametrize("name", ["find_onset", "screen", "knockout_sweep"])
def test_a_request_is_dropped_just_if_its_reply_has_no_room(llama, name, spare):
    [short] = il.datasets.from_rule(RULE, ["red"])
    missing = CONTEXT - spare - len(il.encode(llama, short.base).tokens)
    pairs = il.datasets.from_rule(RULE, [*REQUESTS[:3], "red" + " red" * missing])
    with_rule = {reply.text for reply in il.generate(llama, [pairs[0].base], max_new_tokens=NEW)}
    result = ANALYSES[name](llama, pairs, check=with_rule.__contains__, max_new_tokens=NEW)
    assert 0 in result.pair_indices
    assert [drop.index for drop in result.drops if drop.reason == "too_long"] == [3] * (spare < NEW)


def test_a_prompt_with_no_room_for_its_continuation_is_dropped(llama):
    prompts = ["[INSTR]say[/INSTR] red", "[INSTR]say[/INSTR]" + " red" * (CONTEXT - 3)]
    assert il.knockout_sweep(llama, prompts, " cat dog fox", chat=False).dropped == {"too_long": 1}
    with pytest.raises(il.InputError, match=r"Pair 0.*3 are to follow"):
        il.knockout_sweep(llama, prompts[1], " cat dog fox", chat=False)
    with pytest.raises(il.InputError, match=r"Prompt 1.*context holds 256"):
        il.knockout_sweep(llama, [prompts[0], prompts[1] + " red" * 3], " cat", chat=False)


@pytest.mark.parametrize("is_answered", [True, False])
def test_diagnose_counts_the_turns_that_have_no_room(llama, is_answered):
    start = test_diagnose.CHAT[: 3 if is_answered else 2]
    chat = [*start, test_diagnose.message("user", "red")]
    missing = CONTEXT - 1 - len(test_diagnose.tokens_of(llama, test_diagnose.SYSTEM, chat[1:]))
    chat[-1] = test_diagnose.message("user", "red" + " red" * missing)
    found = test_diagnose.diagnose(llama, chat=chat)
    assert found.turns == test_diagnose.diagnose(llama, chat=start).turns
    assert found.n_too_long == 1 and not found.partial and "no room for a reply: 1." in found.summary()


def test_an_interrupted_audit_has_counted_the_turns_that_have_no_room(llama):
    def check(_reply):
        seen.append(_reply)
        if len(seen) == 2:
            raise KeyboardInterrupt
        return True

    seen = []
    system = test_diagnose.message("system", "say red")
    requests = [["red" + " red" * CONTEXT, "cat"], ["sun", "moon", "owl"]]
    chats = [[system, *(test_diagnose.message("user", text) for text in texts)] for texts in requests]
    with pytest.raises(KeyboardInterrupt) as caught:
        il.audit(chats, il.Rule("say red", check), model=llama, max_new_tokens=2)
    assert caught.value.result.partial and caught.value.result.left_out == {"too_long": 2}


@each_analysis
@pytest.mark.parametrize("kind", [il.ModelError, ZeroDivisionError])
def test_any_error_keeps_the_finished_pairs(name, kind, planted_model, planted_pairs, monkeypatch):
    add = Measurements.add

    def failing(found, outcome):
        if len(found.examples) == 2:
            raise kind("It broke.")
        add(found, outcome)

    monkeypatch.setattr(Measurements, "add", failing)
    with pytest.raises(kind) as caught:
        ANALYSES[name](planted_model, planted_pairs[:3], chat=False)
    result = caught.value.result
    assert result.partial and result.pair_indices.tolist() == [0, 1] and "Partial result" in result.summary()
    said = [str(caught.value), *getattr(caught.value, "__notes__", [])]
    assert " ".join(said) == "It broke. The finished work is this error's .result."


def test_an_error_in_a_users_metric_keeps_the_earlier_batch(planted_model, planted_pairs):
    def metric(logits, pair):
        return {one: logits[5] for one in planted_pairs[:10]}[pair]

    options = {"site": "mlp_out", "metric": metric, "chat": False}
    with pytest.raises(KeyError) as caught:
        il.patch_sites(planted_model, planted_pairs, **options)
    assert caught.value.result.partial and caught.value.result.n_pairs == 8


def test_running_out_of_memory_keeps_the_finished_pairs(
    planted_model, planted_pairs, planted_result, monkeypatch
):
    long = filled(planted_model, planted_pairs[3], spare=100)
    init = fast_runs.FastRuns.__init__

    def limited(runs, walker, groups, *rest):
        if any(group.length == CONTEXT - 100 for group in groups):
            raise torch.OutOfMemoryError("CUDA out of memory")
        init(runs, walker, groups, *rest)

    monkeypatch.setattr(fast_runs.FastRuns, "__init__", limited)
    with pytest.raises(il.ModelError, match=r"memory.*\.result") as caught:
        il.find_onset(planted_model, [*planted_pairs[:3], long], chat=False)
    assert caught.value.result.by_pair.tolist() == planted_result.by_pair[:3].tolist()


def test_an_error_in_diagnose_keeps_the_finished_turns(llama, monkeypatch):
    whole = test_diagnose.diagnose(llama)
    failing = mock.Mock(wraps=read_attention, side_effect=[mock.DEFAULT, OSError])
    monkeypatch.setattr(sys.modules[il.diagnose.__module__], "read_attention", failing)
    with pytest.raises(OSError) as caught:
        test_diagnose.diagnose(llama)
    assert caught.value.result.partial and caught.value.result.turns[0] == whole.turns[0]
    assert caught.value.result.rates().equals(whole.rates())


@pytest.mark.parametrize("kind", [ZeroDivisionError, KeyboardInterrupt])
def test_tune_and_compare_keep_the_finished_trials(llama, kind, monkeypatch, tmp_path):
    def generate(*args, steer, **options):
        if steer == il.InstABoost(3.0):
            raise kind
        return il.generate(*args, steer=steer, **options)

    task = test_compare.task()
    options = {"judge": test_compare.quality(), "quick": True}
    tried = [il.InstABoost(bias) for bias in (1.0, 2.0, 3.0)]
    monkeypatch.setattr("instrlens.scoring.evaluating.generate", generate)
    with pytest.raises(kind) as caught:
        il.tune(llama, task, tried, **options)
    caught.value.result.save(tmp_path / "t.json")
    tuning = il.load_result(tmp_path / "t.json")
    whole = il.tune(llama, task, tried[:2], **options)
    assert (
        tuning.partial and not whole.partial and "Partial result" in tuning.summary() and tuning.plot().data
    )
    assert tuning.generations().equals(whole.generations())
    with pytest.raises(il.InputError, match="ended early"):
        _ = tuning.best

    with pytest.raises(kind) as caught:
        il.compare(llama, task, methods={"weak": tried[0], "strong": tried[2]}, n_questions=0, **options)
    caught.value.result.save(tmp_path / "c.json")
    comparison = il.load_result(tmp_path / "c.json")
    whole = il.compare(llama, task, methods={"weak": tried[0]}, n_questions=0, **options)
    assert comparison.partial and not whole.partial and "Partial result" in comparison.summary()
    assert comparison.to_frame().equals(whole.to_frame())


@pytest.mark.parametrize("finished", [[], ["one"]])
def test_an_error_from_a_run_within_a_run_holds_the_outer_ones_work(finished):
    with (
        pytest.raises(KeyError) as caught,
        keeping_work(finished, "turns", lambda: "outer"),
        keeping_work(["one"], "pairs", lambda: "inner"),
    ):
        raise KeyError
    assert caught.value.result == ("outer" if finished else None)
    assert len(caught.value.__notes__) == len(finished)
