"""`read_requests`."""

import json

import pandas as pd
import pytest

import instrlens as il

TEXTS = ['Say "hi", then; stop.', "007", "Où est [INSTR] ?"]
CHAT = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": "Hi"}]


@pytest.fixture
def read(tmp_path):
    def written(name, content, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return il.datasets.read_requests(tmp_path / name, **options)

    return written


def test_a_text_file_has_a_request_on_each_line(read):
    text = "\r\n \r\n".join(f" {line}\t" for line in TEXTS)
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        assert read("a.TXT", text.encode(encoding)) == TEXTS
    assert read("a.txt", text.encode("cp1252"), encoding="cp1252") == TEXTS
    assert read("a.txt", "\ufeffa\n\ufeffb\u2028c\na") == ["a", "b\u2028c", "a"]


@pytest.mark.parametrize("name", ["request", "Prompt", "QUESTION ", "messages"])
@pytest.mark.parametrize("others", [{}, {"id": [1, 2, 3]}])
def test_every_format_of_table(tmp_path, name, others):
    frame = pd.DataFrame(others | {name: TEXTS})
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.to_csv(tmp_path / "a.txt", index=False, sep="\t")  # As a spreadsheet saves it.
    frame.to_json(tmp_path / "a.json")
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_excel(tmp_path / "a.xlsx", index=False)
    for file in tmp_path.iterdir():
        assert il.datasets.read_requests(file) == TEXTS


def test_texts_and_chats_in_json(read):
    assert read("a.json", json.dumps(TEXTS)) == TEXTS
    requests = read("a.jsonl", f'{json.dumps({"messages": CHAT})}\n\n{{"messages": "Why?"}}')
    assert requests == [CHAT, "Why?"] and len(il.datasets.from_rule("Be brief.", requests)) == 2


def test_no_part_of_a_chat_is_lost(read):
    answered = [*CHAT, {"role": "assistant", "content": "Yo"}]
    tools = [{"type": "function", "function": {"name": "look"}}]
    rows = [
        {"system": "Be kind.", "messages": answered[1:]},
        {"system": "Be kind.", "history": [["Hi", "Yo"]], "prompt": "Hi"},
        {"messages": CHAT, "tools": tools},
        {"prompt": "Hi", "response": {"score": 1}},
    ]
    requests = read("a.jsonl", "\n".join(map(json.dumps, rows)))
    assert requests == [answered, [*answered, CHAT[1]], il.Chat(CHAT, tools=tools), "Hi"]


def test_a_column_can_be_named(read):
    assert read("a.csv", "prompt,question\na,b", column="question") == ["b"]
    assert read("a.csv", "Prompt,prompt\na,b", column="prompt") == ["b"]
    assert read("a.txt", "id\ttext\n1\tb", column="text") == ["b"]


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.csv", "id,text\n1,a", {}, r"among \['id', 'text'\].*column=.*ends in .txt"),
        ("a.csv", "request,prompt\na,b", {}, r"\['request', 'prompt'\] could each be"),
        ("a.csv", "prompt\na", {"column": "text"}, "no column 'text'"),
        ("a.csv", "prompt\na", {"column": 0}, "name of a column"),
        ("a.csv", "id,prompt\n1,a\n2,", {}, "line 3: prompt is blank"),
        ("a.csv", "prompt\nYes, or no?", {}, "line 2: .* in quotes"),
        ("a.csv", "prompt\n", {}, "has no rows"),
        ("a.jsonl", '{"messages": [{"role": "Usr", "content": "Hi"}]}', {}, "line 1: .* is from 'Usr'"),
        ("a.txt", " \n", {}, "is empty"),
        ("a.txt", b"a\n\xe9", {}, "line 2: this is not UTF-8.*encoding="),
        ("a.txt", f"a\n\n{json.dumps(CHAT)[:-3]}", {}, "line 3: .* not whole JSON"),
        ("a.jsonl", json.dumps({"messages": CHAT[:1]}), {}, "line 1: It has no turn"),
    ],
)
def test_what_cant_be_read_is_named(read, name, content, options, message):
    with pytest.raises(il.InputError, match=message):
        read(name, content, **options)
