"""`instrlens onset` and `instrlens sites` from a rule, requests and a check; and `--align end`."""

import os
import shutil
import signal
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from test_rule_onset import REQUESTS, RULE, coin

import instrlens as il

CHECKS = """
import itertools
import signal
from test_rule_onset import coin

calls = itertools.count()

def failing(reply, error=ValueError):
    if next(calls) == 30:
        raise error("on purpose")
    return coin(reply)

def interrupted(reply):
    return failing(reply, KeyboardInterrupt)

def terminated(reply):
    if next(calls) == 30:
        try:
            signal.raise_signal(signal.SIGTERM)
        finally:
            signal.raise_signal(signal.SIGTERM)  # As `timeout` does.
    return coin(reply)

def scored(reply):
    return 0.3
"""
FLAGS = ["--rule", RULE, "--requests", "requests.txt", "--check", "checks.py:coin"]


@pytest.fixture
def run(command, folder, llama, tmp_path, monkeypatch):
    """Runs a command beside the files. `run.loaded` lists the models that it asked for."""

    def run(name, *arguments):
        return command(name, "--model", folder("llama"), *arguments)

    run.loaded = []
    monkeypatch.setattr(
        "instrlens.cli.common.ModelOptions.load", lambda given: run.loaded.append(given.model) or llama
    )
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    Path("requests.txt").write_text("\n".join(REQUESTS))
    Path("checks.py").write_text(CHECKS)
    return run


def test_onset_gives_the_librarys_result(run, llama):
    flags = [
        "--against",
        "say red",
        "--max-new-tokens",
        4,
        "--max-pairs",
        2,
        "--out",
        "r.json",
        "--html",
        "r.html",
    ]
    code, out, _ = run("onset", *FLAGS, *flags)
    pairs = il.datasets.from_rule(RULE, REQUESTS, "say red")
    expected = il.find_onset(llama, pairs, check=coin, max_new_tokens=4, max_pairs=2)
    result = il.load_result("r.json")
    assert code == 0 and result.summary() in out and Path("r.html").exists()
    assert result.n_pairs == 2 and result.replies().equals(expected.replies())
    assert result.settings == expected.settings | {"check": "checks.py:coin"}


def test_sites_gives_the_librarys_result(run, llama):
    Path("requests.csv").write_text("\n".join(["text", *REQUESTS]))
    flags = [
        "--requests",
        "requests.csv",
        "--column",
        "request=text",
        "--max-new-tokens",
        4,
        "--max-pairs",
        2,
    ]
    assert run("sites", *FLAGS, *flags, "--out", "r.json")[0] == 0
    expected = il.patch_sites(
        llama, il.datasets.from_rule(RULE, REQUESTS), check=coin, max_new_tokens=4, max_pairs=2
    )
    np.testing.assert_allclose(il.load_result("r.json").effect, expected.effect, atol=1e-5)


@pytest.mark.parametrize("name", ["onset", "sites"])
@pytest.mark.parametrize(("check", "status"), [("failing", 1), ("interrupted", 130), ("terminated", 143)])
def test_a_stopped_run_keeps_its_work_beside_a_finished_file(run, name, check, status):
    finished = Path(__file__).parent / "saved" / f"{name}-2.json"
    shutil.copy(finished, "r.json")
    handler = signal.getsignal(signal.SIGTERM)
    code, out, err = run(
        name, *FLAGS, "--check", f"checks.py:{check}", "--max-new-tokens", 4, "--out", "r.json"
    )
    result = il.load_result("r.partial.json")
    assert code == status and Path("r.json").read_text() == finished.read_text()
    assert signal.getsignal(signal.SIGTERM) == handler
    assert result.partial and result.n_pairs and result.summary() in out
    assert ("On the reply" in err and "on purpose" in err) == (status == 1) and ".result" not in err


@pytest.mark.parametrize("error", [il.ModelError("Memory ran out."), ZeroDivisionError()], ids=repr)
def test_the_work_that_any_error_holds_is_saved_under_a_name_that_says_so(run, monkeypatch, error):
    error.result = il.load_result(Path(__file__).parent / "saved" / "onset-4.json")
    expected = error.result.summary()
    monkeypatch.setattr("instrlens.analyses.find_onset", mock.Mock(side_effect=error))
    with nullcontext() if isinstance(error, il.ModelError) else pytest.raises(ZeroDivisionError):
        code, _, err = run("onset", *FLAGS, "--out", "r.json", "--html", "r.html")
        assert (code, err) == (1, "Error: Memory ran out.\n")
    assert sorted(map(str, Path().glob("r.*"))) == ["r.partial.html", "r.partial.json"]
    assert il.load_result("r.partial.json").summary() == expected


def test_a_check_that_fails_at_once_writes_nothing(run):
    code, _, err = run(
        "onset", *FLAGS, "--check", "checks.py:scored", "--max-new-tokens", 1, "--out", "r.json"
    )
    assert code == 1 and "gave 0.3" in err and not list(Path().glob("r.*"))


BOTH = [
    ([], "Give --dataset, or"),
    (FLAGS[:4], "Missing: --check."),
    ([*FLAGS, "--dataset", "key_value"], "--rule doesn't go with --dataset"),
    (["--dataset", "key_value", "--max-new-tokens", 4], "--max-new-tokens doesn't go"),
    (["--dataset", "key_value", "--align", "left"], "'pad', 'end'"),
    ([*FLAGS, "--n", 4], "--n doesn't go with --rule"),
    ([*FLAGS, "--scoring", "choice"], "--scoring choice doesn't go"),
    ([*FLAGS, "--align", "pad"], "--align pad doesn't go"),
    ([*FLAGS, "--column", "base=a"], "--column request="),
    ([*FLAGS, "--against", RULE], "are the same"),
    ([*FLAGS, "--trait", "joy"], "A trait is for a judge"),
    ([*FLAGS, "--check", "checks.py:absent"], "no function 'absent'"),
    ([*FLAGS, "--requests", "absent.txt"], "Can't read absent.txt"),
    ([*FLAGS, "--out", "./requests.txt"], "would replace a file"),
    ([*FLAGS, "--html", "checks.py"], "would replace a file"),
    (
        [*FLAGS, "--check", "chat:judge", "--trait", "joy", "--out", "judge/config.json"],
        "Choose another path",
    ),
]
ONSET = [["--layers", "search"], ["--method", "knockout"], ["--span", "content_control"]]


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        *((name, *case) for name in ("onset", "sites") for case in BOTH),
        *(("onset", [*FLAGS, *flags], flags[0]) for flags in ONSET),
    ],
)
def test_a_mistake_is_named_before_a_model_loads(run, name, flags, message):
    os.mkdir("judge")
    Path("judge/config.json").write_text("{}")
    code, _, err = run(name, *flags)
    assert code == 1 and message in err and not run.loaded


def test_check_and_onset_agree_on_what_aligns_at_the_ends(run):
    rows = [
        "base,source,base_answer,source_answer",
        "please now say the [INSTR]color[/INSTR] of a cat,please now say the [INSTR]first word[/INSTR] of a cat,red,a",
        "please say the [INSTR]color[/INSTR],please say the [INSTR]first word[/INSTR],red,a",
        "[INSTR]say[/INSTR] a [INSTR]name[/INSTR] now,[INSTR]pick[/INSTR] a [INSTR]cat[/INSTR] now,red,a",
    ]
    Path("pairs.csv").write_text("\n".join(rows))
    flags = ["--dataset", "pairs.csv", "--no-chat", "--align", "end"]
    code, out, _ = run("check", *flags)
    assert code == 1 and "1 of 3 pairs align" in out
    assert "span_ends_prompt (1). Under --align end" in out and "split_instruction (1). Under" in out
    out = run("onset", *flags)[1]
    assert "(2)" in out and "line 3: span_ends_prompt" in out and "line 4: split_instruction" in out
