"""The README's code and each page's first example run, and the reference is whole."""

import inspect
import os
import re
import shlex
from functools import partial
from pathlib import Path

import pytest

import instrlens as il

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text()


def blocks(language, text=README):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.S | re.M)


# A page's code up to the first output that it shows, and that output.
EXAMPLE = re.compile(r"(.*?```python\n(?:(?!```).)*```)\n\n```text\n(.*?)```", re.S)
EXAMPLES = {
    path.stem: ("\n".join(blocks("python", found[1])), found[2])
    for path in ROOT.glob("docs/*.md")
    if (found := EXAMPLE.match(path.read_text()))
}


@pytest.mark.real
def test_the_readmes_python_prints_what_its_comments_promise(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(blocks("python"))
    # The comment on each print is its output. What follows a colon explains it.
    promised = re.findall(r"print\(.*# ([^:\n]+)", code)
    assert promised and len(promised) == code.count("print(")
    if not os.environ.get("INSTRLENS_SLOW"):  # The whole of it takes minutes.
        code = code.replace("max_new_tokens=24", "max_new_tokens=12, candidates=['kvboost'], n_questions=0")
        code = code.replace("world_knowledge(24", "world_knowledge(2")
        code = code.replace("il.audit(chats,", "il.audit(chats[:2],")
        monkeypatch.setattr("instrlens.fitting.fit.filling", lambda *_: [])
        monkeypatch.setattr("instrlens.fitting.learning.STEPS", 16)
    exec(code, {})
    shown = capsys.readouterr().out.splitlines()
    assert shown[-len(promised) :] == promised  # Before them, the audit says how much work it has.


@pytest.mark.real
def test_the_readmes_commands_run_on_fewer_pairs(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = [shlex.split(line, comments=True) for block in blocks("bash") for line in block.splitlines()]
    ours = [words[1:] for words in lines if words[0] == "instrlens"]
    assert ours and all(command(*words, "--n", 3)[0] == 0 for words in ours)
    targets = re.findall(r"^(\w+):", (ROOT / "Makefile").read_text(), re.M)
    assert {words[1] for words in lines if words[0] == "make"} <= set(targets)


@pytest.mark.real
@pytest.mark.skipif(not os.environ.get("INSTRLENS_SLOW"), reason="INSTRLENS_SLOW=1 runs this")
@pytest.mark.parametrize("page", sorted(EXAMPLES))
def test_a_pages_first_example_prints_what_the_page_shows(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    code, promised = EXAMPLES[page]
    exec(code, {})
    # Times and the last digits differ between machines, so only the words are compared.
    assert re.findall("[A-Za-z]+", capsys.readouterr().out) == re.findall("[A-Za-z]+", promised)


def test_the_manual_is_short_and_the_release_has_one_version():
    assert sum(len(path.read_text().split()) for path in ROOT.glob("docs/*.md")) <= 28_000
    assert f'version = "{il.__version__}"' in (ROOT / "pyproject.toml").read_text()
    assert f"version: {il.__version__}" in (ROOT / "CITATION.cff").read_text()
    assert f"## {il.__version__}" in (ROOT / "CHANGELOG.md").read_text()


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
