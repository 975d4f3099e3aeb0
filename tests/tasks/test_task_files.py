"""A user's own task from a file."""

import pytest

from instrlens import tasks
from instrlens.errors import InputError
from instrlens.tasks import Example


def exact(example, text):
    return text == example.answer


@pytest.fixture
def read(tmp_path):
    def read(text, file="mine.csv", **options):
        (tmp_path / file).write_text(text, encoding="utf-16")
        return tasks.read(tmp_path / file, "Be exact.", exact, **options)

    return read


def test_rows_are_divided_as_examples_are(read):
    rows = "".join(f"Agent {i}?;00{i};;\r\n" for i in range(6))
    columns = {"request": "question", "answer": "gold"}
    task = read(
        f"Spies;;;\r\nQuestion; GOLD;context;kind\r\n{rows}", columns=columns, seed=3, max_new_tokens=5
    )
    examples = [Example(f"Agent {i}?", answer=f"00{i}") for i in range(6)]
    expected = tasks.Task.from_examples("mine", "Be exact.", examples, exact, seed=3)
    assert (task.validation, task.test) == (expected.validation, expected.test)
    assert (task.name, task.max_new_tokens, task.options) == ("mine", 5, {"seed": 3})


def test_a_split_column_is_followed(read):
    task = read(
        '{"request": "a", "split": "train"}\n'
        '{"request": "b", "split": "Validation", "answer": 1.50, "context": "c", "kind": "k"}\n'
        '{"request": "[INSTR]", "split": "test", "answer": ["NA", 7]}\n',
        "mine.jsonl",
    )
    assert task.train == (Example("a"),)
    assert task.validation == (Example("b", context="c", answer="1.50", kind="k"),)
    assert task.test == (Example("[INSTR]", answer=("NA", "7")),)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("request\na\nb\na", "line 4: this repeats .*line 2"),
        ("request,split\na,test\nb,dev\nc,", "(?s)line 3: split must be one of.*line 4: split is blank"),
        ("request,split\na,test\nb,test", "has the split 'validation'"),
        ("request,answer\nYes, or no?,", "line 2: expected 2 fields"),
        ("question\na\nb", "no column 'request'"),
    ],
)
def test_faulty_files(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_a_lone_columns_last_comma_is_not_lost(read):
    with pytest.raises(InputError, match=r"line 2.*in quotes"):
        read("request\nOnce upon a time,\nDear John,\nHi there\n")


def test_a_misspelt_column_is_named(read):
    with pytest.warns(UserWarning, match="'answers' was not read"):
        read("request,answers\na,1\nb,2\nc,3\n")


def read_with_reply(read, reply):
    rows = [
        '{"request": "a", "split": "validation"}',
        '{"request": "b", "split": "test"}',
        f'{{"request": "c", "split": "train", "reply": {reply}}}',
    ]
    return read("\n".join(rows), "mine.jsonl")


@pytest.mark.parametrize("reply", ["42", "0", "1.50", "false"])
def test_a_reply_that_is_a_number_is_read_as_written(read, reply):
    assert read_with_reply(read, reply).train[0].reply == reply


@pytest.mark.parametrize("reply", ['{"text": "hi"}', '["hi"]', "{}"])
def test_a_reply_that_is_an_object_or_a_list_is_refused(read, reply):
    with pytest.raises(InputError, match="line 3: reply must be text"):
        read_with_reply(read, reply)
