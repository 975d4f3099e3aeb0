"""A model that is compiled, shared by threads, or interrupted."""

import threading
from concurrent.futures import ThreadPoolExecutor

import planted
import pytest
import reference
import tiny
import torch

import instrlens as il
from instrlens.experiment.batch import CleanBatch

pytestmark = [pytest.mark.model, pytest.mark.filterwarnings("error:Taking the slower")]

TOKENS = torch.arange(20, 32)
SPAN = il.SpanMask.from_indices([2, 9], 12)


def boosted(model, bias):
    return reference.logits(model, TOKENS, reference.boost_hooks([2, 9], bias, range(model.cfg.n_layers)))


@pytest.mark.parametrize("fast", [True, False])
def test_threads_each_get_their_own_sweep(fresh, fast):
    sources = [TOKENS + shift for shift in range(1, 7)]
    expected = [reference.patched(fresh, TOKENS, source, [2, 9])[:, -1] for source in sources]
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda source: il.patch_sweep(fresh, TOKENS, source, SPAN, fast=fast), sources))
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


def test_blocks_that_are_open_at_once_steer_only_their_own_thread(fresh):
    both_open, expected = threading.Barrier(2, timeout=120), [boosted(fresh, bias) for bias in (1.0, -2.0)]

    def run(bias):
        with torch.no_grad(), il.InstABoost(bias).apply(fresh, SPAN):
            both_open.wait()
            logits = fresh(TOKENS[None])[0]
            both_open.wait()
        return logits

    with ThreadPoolExecutor(2) as pool:
        torch.testing.assert_close(list(pool.map(run, (1.0, -2.0))), expected, atol=1e-4, rtol=0)


def test_a_block_steers_a_streaming_thread_but_not_another_threads_call(fresh):
    steered, sweep = boosted(fresh, 2.0), reference.patched(fresh, TOKENS, TOKENS + 1, [2, 9])[:, -1]
    with il.InstABoost(2.0).apply(fresh, SPAN), ThreadPoolExecutor(1) as pool:
        torch.testing.assert_close(pool.submit(fresh, TOKENS[None]).result()[0], steered, atol=1e-4, rtol=0)
        for fast in (True, False):
            with pytest.warns(UserWarning, match="Another thread's"):
                found = pool.submit(il.patch_sweep, fresh, TOKENS, TOKENS + 1, SPAN, fast=fast).result()
            torch.testing.assert_close(found, sweep, atol=1e-3, rtol=0)


def test_a_compiled_model_is_patched_and_steered(tmp_path):
    model = il.load(
        tiny.save("llama", tmp_path, num_hidden_layers=2), device="cpu"
    )  # Each layer is slow to compile.
    steered, sweep = boosted(model, 2.0), reference.patched(model, TOKENS, TOKENS + 1, [2, 9])[:, -1]
    compiled = torch.compile(model, backend="eager")
    with torch.no_grad():
        plain = compiled(TOKENS[None])
        with il.InstABoost(2.0).apply(compiled, SPAN):
            torch.testing.assert_close(compiled(TOKENS[None])[0], steered, atol=1e-4, rtol=0)
        torch.testing.assert_close(compiled(TOKENS[None]), plain)
    for fast in (True, False):
        found = il.patch_sweep(compiled, TOKENS, TOKENS + 1, SPAN, fast=fast)
        torch.testing.assert_close(found, sweep, atol=1e-3, rtol=0)


@pytest.fixture
def ctrl_c(monkeypatch):
    """Interrupts a sweep once it has measured one batch of pairs."""
    seen = []
    measure = CleanBatch.measure

    def interrupted(batch, interventions):
        seen.append(batch)
        if batch is not seen[0]:
            raise KeyboardInterrupt
        return measure(batch, interventions)

    monkeypatch.setattr(CleanBatch, "measure", interrupted)


@pytest.mark.parametrize("layers", [None, "search"])
def test_ctrl_c_keeps_the_measured_pairs(
    planted_model, planted_pairs, planted_result, ctrl_c, layers, tmp_path
):
    with pytest.raises(KeyboardInterrupt, match="8 usable pairs") as caught:
        il.find_onset(planted_model, planted_pairs, layers=layers, chat=False)
    caught.value.result.save(tmp_path / "r.json")
    result = il.load_result(tmp_path / "r.json")
    assert result.partial and not planted_result.partial and "partial" in result.summary().lower()
    assert (result.layer, result.pair_keys) == (planted.ONSET, planted_result.pair_keys[:8])


def test_ctrl_c_in_the_statistics_keeps_every_pair(planted_model, planted_pairs, monkeypatch):
    def interrupt(*args, **options):
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr("instrlens.analyses.onset_result.locate_onset", interrupt)
    with pytest.raises(il.Interrupted) as caught:
        il.find_onset(planted_model, planted_pairs, chat=False)
    assert (caught.value.result.n_pairs, caught.value.result.layer) == (12, planted.ONSET)


def test_the_command_saves_a_partial_result_under_a_name_that_says_so(
    planted_model, planted_pairs, ctrl_c, command, monkeypatch, tmp_path
):
    monkeypatch.setattr("instrlens.cli.common.ModelOptions.load", lambda *_: planted_model)
    monkeypatch.setattr("instrlens.cli.data.DatasetOptions.read", lambda *_, **__: planted_pairs)
    out = tmp_path / "r.json"
    status, *_ = command("onset", "--model", "m", "--dataset", "d", "--no-chat", "--out", out)
    assert status == 130 and not out.exists()
    assert il.load_result(tmp_path / "r.partial.json").n_pairs == 8
