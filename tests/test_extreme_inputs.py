"""Names that no file system takes, and values nested deeper than Python can handle, get an `InputError`."""

import json
import sys
from pathlib import Path

import pandas as pd
import pytest

import instrlens as il
from instrlens.studies.config import read_config

SAVED = Path(__file__).parent / "saved"
ANSWERS = '"base_answer": "x", "source_answer": "y"'


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_task(path):
    return il.tasks.read(path, "Be brief.", lambda example, text: True)


def read_study(text):
    Path("s.toml").write_text(text)
    return read_config(Path("s.toml"))


USES = {
    "pairs": il.datasets.read,
    "template": lambda path: il.datasets.from_template("{word}", path),
    "task": read_task,
    "result": il.load_result,
    "save": lambda path: il.load_result(SAVED / "onset-3.json").save(path),
    "save_html": lambda path: il.load_result(SAVED / "onset-3.json").save_html(path),
    "save_csv": lambda path: il.load_result(SAVED / "study-3.json").save_csv(path),
    "method": il.InstABoost(1.0).save,
    "study out": lambda path: il.run_study(["./model"], ["key_value"], out=path),
    "study dataset": lambda path: il.run_study(["./model"], [path], out="out"),
    "study file": lambda path: read_config(Path(path)),
    "dataset in a study file": lambda path: read_study(f"datasets = [{json.dumps(path)}]"),
}


@pytest.mark.parametrize(
    "path", ["x" * 300, "x" * 300 + "/a.json", "a\0.json"], ids=["file", "folder", "zero"]
)
@pytest.mark.parametrize("use", USES)
def test_an_impossible_name(use, path):
    with pytest.raises(il.InputError, match=r"too long|must name a file|must be a path|not a file"):
        USES[use](path)


def nested(depth):
    return "[" * depth + '"a"' + "]" * depth


@pytest.mark.parametrize(
    ("read", "row"),
    [
        (il.datasets.read, '{"base": [{"role": "user", "content": %s}], "source": "b", ' + ANSWERS + "}"),
        (il.datasets.read, "[%s]"),
        (read_task, '{"request": "a", "answer": %s}'),
    ],
    ids=["content", "row", "answer"],
)
def test_a_deeply_nested_row(read, row):
    limit = sys.getrecursionlimit()
    # Just under the limit a value is parsed, and can't then be printed.
    for depth in [51, limit // 2, *range(limit - 150, limit + 1), 100_000]:
        Path("rows.jsonl").write_text(row % nested(depth))
        with pytest.raises(il.InputError, match=r"line 1.*(nested|expected an object)"):
            read("rows.jsonl")


def test_deeply_nested_content_in_memory():
    content = "a"
    for _ in range(5000):
        content = [content]
    messages = [{"role": "user", "content": content}]
    row = {"base": messages, "source": "b", "base_answer": "x", "source_answer": "y"}
    with pytest.raises(il.InputError, match="index 0: base is nested more than 50 levels deep"):
        il.datasets.from_frame(pd.DataFrame([row]))
    with pytest.raises(il.InputError, match="The template is nested"):
        il.datasets.from_template(messages, [])
    with pytest.raises(il.InputError, match=r"rows\[0\]: expected an object"):
        il.datasets.from_template("{word}", [content])


def test_a_deeply_nested_study_file():
    with pytest.raises(il.InputError, match=r"s\.toml.*nested more than 50"):
        read_study("models = [{" + "a." * 990 + "a = 1}]")


def test_deeply_nested_messages_and_impossible_names_get_clear_errors(llama):
    content = "red"
    for _ in range(5000):
        content = [content]
    messages = [{"role": "user", "content": content}]
    calls = [
        lambda: il.encode(llama, messages),
        lambda: il.Chat(messages),
        lambda: il.ContrastPair("a", "b", content, "c"),
        lambda: il.load("./" + "m" * 300),
        lambda: il.load_method("m" * 300),
        lambda: il.InstABoost(1.0).save("m" * 300),
        lambda: il.tasks.emotion("joy", path="m" * 300),
    ]
    for call in calls:
        with pytest.raises(il.InputError):
            call()
