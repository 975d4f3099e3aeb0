"""The README's code runs, and the reference is whole."""

import inspect
import os
import re
import shlex
from functools import partial
from pathlib import Path

import pytest

import instrlens as il

ROOT = Path(__file__).parents[1]


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "README.md").read_text(), re.S | re.M)


@pytest.mark.real
def test_the_readmes_python_prints_what_its_comments_promise(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(blocks("python"))
    # The comment on each print is its output. What follows a colon explains it.
    promised = re.findall(r"print\(.*# ([^:\n]+)", code)
    assert promised and len(promised) == code.count("print(")
    is_whole = bool(os.environ.get("INSTRLENS_SLOW"))
    if not is_whole:  # The default fit takes minutes.
        code = code.replace("max_new_tokens=32", "max_harm=None, held_out=0, steps=6, learning_rate=0.05")
        code = code.replace("world_knowledge(24", "world_knowledge(2")
    exec(code, {})
    report = il.load_method("captain.safetensors").report
    assert capsys.readouterr().out.replace(f"{report}\n", "").splitlines() == promised
    # The README's own counts are of one machine, since a fit amplifies rounding.
    assert not is_whole or (report.tried[report.chosen].keeping >= 0.9 and report.harm <= 0.1)


@pytest.mark.real
def test_the_readmes_commands_run_on_fewer_pairs(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = [shlex.split(line, comments=True) for block in blocks("bash") for line in block.splitlines()]
    ours = [words[1:] for words in lines if words[0] == "instrlens"]
    assert ours and all(command(*words, "--n", 3)[0] == 0 for words in ours)
    targets = re.findall(r"^(\w+):", (ROOT / "Makefile").read_text(), re.M)
    assert {words[1] for words in lines if words[0] == "make"} <= set(targets)


def test_the_reference_lists_every_public_name():
    listed = set(re.findall(r"^::: .*\.(\w+)$", (ROOT / "docs" / "api.md").read_text(), re.M))
    assert set(il.__all__) - listed == {"Task", "Example"}  # They are listed with the tasks.


def public_functions():
    for package in (il, il.datasets, il.tasks, il.judges, il.theory):
        for found in map(partial(getattr, package), package.__all__):
            members = (
                inspect.getmembers(found, inspect.isroutine) if inspect.isclass(found) else [("", found)]
            )
            for name, member in members:
                if not name.startswith("_") and getattr(member, "__module__", "").startswith("instrlens"):
                    yield member


def test_a_functions_help_shows_every_keyword_that_it_takes():
    open_ended = set()
    for function in filter(inspect.isroutine, public_functions()):
        parameters = inspect.signature(function).parameters.values()
        if any(one.kind is one.VAR_KEYWORD for one in parameters):
            open_ended.add(function.__name__)
        elif "__signature__" in vars(function):
            described = re.findall(r"^ {4}(\w+): ", inspect.getdoc(function), re.M)
            assert {one.name for one in parameters} <= set(described), function
    # The keywords of these are the user's own names, or depend on the task or the constraint.
    assert open_ended == {"with_spans", "get", "ifeval_check"}
    shown = inspect.signature(il.find_onset).parameters
    assert [shown[name].default for name in ("fast", "seed", "check")] == [True, 0, None]
