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


def test_the_teacher_and_the_rules_to_keep_reach_the_fit(fit, monkeypatch):
    monkeypatch.setattr(
        "instrlens.cli.common.ModelOptions.load", lambda options: (options.model, options.dtype)
    )
    monkeypatch.setattr(il.HeadBoost, "fit", mock.Mock(return_value=il.HeadBoost(TABLE)))
    Path("rules.toml").write_text('[[rules]]\ntext = "Be brief."\ncheck = "regex:^a"')
    status, _, errors = fit(
        "--check", "regex:red", "--teacher", "large", "--dtype", "float16", "--keep", "rules.toml"
    )
    assert status == 0, errors
    given = il.HeadBoost.fit.call_args
    assert given.args[0] == ("m", "float16") and given.kwargs["teacher"] == ("large", "float16")
    assert [rule.text for rule in given.kwargs["keep"]] == ["Be brief."]


def test_a_refused_table_is_accepted_by_the_printed_command(fit, monkeypatch):
    report = replace(il.load_result(SAVED / "fit_report-3.json"), table="", max_harm=0.0)
    refusal = il.FitError(replace(report, chosen=None), il.HeadBoost(TABLE, report=report))
    monkeypatch.setattr(il.HeadBoost, "fit", mock.Mock(side_effect=refusal))
    il.HeadBoost(-TABLE).save(OUT)
    status, _, errors = fit()
    assert status == 1 and ".result" not in errors and torch.equal(il.load_method(OUT).bias, -TABLE)
    assert tables() == ["my rule.refused.safetensors", str(OUT)]
    subprocess.run(shlex.split(errors.rpartition("run: ")[2].splitlines()[0]), check=True)
    accepted = il.load_method(OUT)
    assert torch.equal(accepted.bias, TABLE) and accepted.report.tried == report.tried


def test_the_command_fits_keys_and_values(fit, llama):
    assert "'kvboost'" in fit("--method", "kv")[2]
    assert fit("--method", "kvboost", "--max-harm", "none", "--steps", 2, "--held-out", 0)[0] == 0
    prompts = [il.Prompt(instruction="say red", context=word) for word in ("sun", "moon", "rain", "snow")]
    expected = il.KVBoost.fit(llama, prompts, "red", max_harm=None, steps=2, held_out=0)
    assert expected.change.any() and torch.equal(il.load_method(OUT).change, expected.change)
