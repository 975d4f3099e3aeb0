"""`instrlens fit` writes only a finished table under the name of --out, and loses no other."""

import json
import shlex
import signal
import subprocess
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch

import instrlens as il
from instrlens.fitting.fit import _chosen
from instrlens.steering import ScaleResult

SAVED = Path(__file__).parent / "saved"
OUT = Path("my rule.safetensors")
TABLE = torch.arange(16.0).reshape(4, 4)


@pytest.fixture
def fit(command, llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("instrlens.cli.common.ModelOptions.load", lambda *_: llama)
    rows = [{"request": word, "reply": "red"} for word in ("sun", "moon", "rain", "snow")]
    Path("rows.json").write_text(json.dumps(rows))
    shared = ["--model", "m", "--data", "rows.json", "--instruction", "say red", "--out", OUT]
    return lambda *flags: command("fit", *shared, *flags)


def tables():
    return sorted(map(str, Path().glob("*.safetensors")))


def test_a_fit_that_learns_nothing_fails_and_keeps_the_old_table(fit):
    il.HeadBoost(TABLE).save(OUT)
    status, _, errors = fit("--max-harm", "none", "--sparsity", 1000, "--steps", 2)
    assert status == 1 and "No step lowered the loss" in errors
    assert tables() == [str(OUT)] and torch.equal(il.load_method(OUT).bias, TABLE)


@pytest.mark.parametrize(
    ("stop", "status"),
    [
        (mock.Mock(side_effect=KeyboardInterrupt), 130),
        (lambda: signal.raise_signal(signal.SIGTERM), 143),
        (mock.Mock(side_effect=il.ModelError("Memory ran out.")), 1),
        (mock.Mock(side_effect=il.InputError("The disk is full.")), 1),
    ],
)
def test_a_stopped_fit_keeps_its_table_under_a_name_that_says_so(fit, monkeypatch, stop, status):
    steps = []

    def step(adam, real=torch.optim.Adam.step):
        real(adam)
        steps.append(adam.param_groups[0]["params"][0].detach().clone())
        if len(steps) == 3:
            stop()

    monkeypatch.setattr(torch.optim.Adam, "step", step)
    code, printed, errors = fit("--max-harm", "none", "--held-out", 0)
    assert code == status and tables() == ["my rule.unfinished.safetensors"]
    assert tables()[0] in printed and "not measured" in printed and ".result" not in errors
    assert any(torch.equal(il.load_method(tables()[0]).bias, bias) for bias in steps[1:])


def tried(scale, kept, right):
    """Of 20 replies, `kept` keep the rule and `right` are right."""
    return ScaleResult(
        scale, [at < kept for at in range(20)], [], [at < right for at in range(20)], [False] * 40
    )


@pytest.mark.parametrize(
    ("kept", "scale", "harm"), [([20, 15, 0], 0.7, pytest.approx(0.25)), ([0, 0, 0], 1, None)]
)
def test_a_refused_table_is_accepted_by_the_printed_command(fit, monkeypatch, kept, scale, harm):
    strengths = list(map(tried, [1, 0.7, 0.5], kept, [10, 15, 20]))
    measured = {"unsteered": tried(0, 0, 20), "tried": strengths, "chosen": None, "table": ""}
    report = replace(il.load_result(SAVED / "fit_report-1.json"), **measured, max_harm=0.1, check="is_red")
    monkeypatch.setattr(il.HeadBoost, "fit", lambda *_, **__: _chosen(il.HeadBoost(TABLE), report, False))
    il.HeadBoost(-TABLE).save(OUT)
    status, _, errors = fit()
    assert status == 1 and ".result" not in errors and torch.equal(il.load_method(OUT).bias, -TABLE)
    assert tables() == ["my rule.refused.safetensors", str(OUT)]
    subprocess.run(shlex.split(errors.rpartition("run: ")[2]), check=True)
    accepted = il.load_method(OUT)
    assert torch.equal(accepted.bias, scale * TABLE)
    assert accepted.report.tried == strengths and accepted.report.harm == harm
