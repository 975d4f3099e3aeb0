"""Chats in the files of tasks and of `instrlens fit`."""

import json

import pandas as pd
import pytest

from instrlens import tasks
from instrlens.errors import InputError
from instrlens.tasks import Example, prompt_of, read_replies

SPEAKERS = {"system": "system", "user": "human", "assistant": "gpt"}
CALL = {"type": "function", "function": {"name": "look", "arguments": {}}}


def chat(*turns):
    return [dict(zip(("role", "content"), turn.split(": ", 1), strict=True)) for turn in turns]


CHATS = [
    chat("system: Be brief.", 'user: Say "né", [INSTR]', "assistant: né"),
    chat("system: Use digits.", "user: One?", "assistant: 1", "user: Seven,\nplease", "assistant: 007"),
]
EXPECTED = [
    Example('Say "né", [INSTR]', reply="né", instruction="Be brief.", history=CHATS[0][:1]),
    Example("Seven,\nplease", reply="007", instruction="Use digits.", history=CHATS[1][:3]),
]


def in_parts(message):
    halves = message["content"][:3], message["content"][3:]
    return message | {"content": [{"type": "text", "text": half} for half in halves]}


def share_gpt(messages):
    return [{"from": SPEAKERS[one["role"]], "value": one["content"]} for one in messages]


FORMS = {
    "openai": lambda messages: {"messages": messages},
    "parts": lambda messages: {"messages": list(map(in_parts, messages))},
    "sharegpt": lambda messages: {"id": "a", "conversations": share_gpt(messages)},
    "system beside": lambda messages: {
        "system": messages[0]["content"],
        "conversations": share_gpt(messages[1:]),
    },
    "alpaca": lambda messages: {
        "system": messages[0]["content"],
        "history": [[one["content"] for one in messages[1:3]]] if len(messages) > 3 else [],
        "instruction": messages[-2]["content"],
        "output": messages[-1]["content"],
    },
    "by field": lambda messages: {"messages": {key: [one[key] for one in messages] for key in messages[0]}},
    "reply beside": lambda messages: {"request": messages[:-1], "reply": messages[-1]["content"]},
}


def as_json_text(frame):
    return frame.map(lambda cell: cell if isinstance(cell, str) else json.dumps(cell))


WRITERS = {
    "a.jsonl": lambda frame, file: frame.to_json(file, orient="records", lines=True),
    "a.json": lambda frame, file: frame.to_json(file, orient="records", indent=1),
    "a.parquet": lambda frame, file: frame.to_parquet(file),
    "json.csv": lambda frame, file: as_json_text(frame).to_csv(file, index=False),
    "python.csv": lambda frame, file: frame.to_csv(file, sep=";"),
}


@pytest.fixture
def saved(tmp_path):
    def save(*rows):
        lines = [json.dumps(row if isinstance(row, dict) else {"messages": row}) for row in rows]
        (tmp_path / "a.jsonl").write_text("\n".join(lines))
        return tmp_path / "a.jsonl"

    return save


def train(file, instruction=None, **options):
    return read_replies(file, instruction, {}, None, **options)["train"]


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_examples(tmp_path, form, name):
    WRITERS[name](pd.DataFrame(map(FORMS[form], CHATS)), tmp_path / name)
    assert train(tmp_path / name) == EXPECTED


def test_a_given_instruction_is_in_the_system_turn_whatever_the_flag_says(saved):
    asked = chat("user: Hi", "assistant: Yo")
    file = saved(asked, chat("system: You bake. Be brief.") + asked, {"request": "Hi", "reply": "Yo"})
    added, within, plain = (prompt_of(one, one.instruction, False) for one in train(file, "Be brief."))
    assert added.messages == chat("system: Be brief.", "user: Hi")
    assert within.messages == chat("system: You bake. Be brief.", "user: Hi")
    assert added.instruction == within.instruction == plain.instruction == "Be brief." and not plain.system


def test_replies_may_be_optional(saved):
    file = saved(CHATS[1][:-1], CHATS[0])
    assert [(one.request, one.reply) for one in train(file, need_replies=False)] == [
        ("Seven,\nplease", ""),
        (EXPECTED[0].request, "né"),
    ]
    with pytest.warns(UserWarning, match="In 1 of 2 chats.*line 1"):
        assert (train(file)[0].request, train(file)[0].reply) == ("One?", "1")
    file = saved({"request": "Hi"})
    assert train(file, "Be brief.", need_replies=False) == [Example("Hi", instruction="Be brief.")]
    with pytest.raises(InputError, match="no column 'reply'"):
        train(file, "Be brief.")


def test_tool_calls_stay_in_the_history_and_unread_tools_are_named(saved):
    call = {"role": "assistant", "content": None, "tool_calls": [CALL]}
    messages = [*chat("user: Look"), call, *chat("tool: 3", "assistant: 3", "user: More", "assistant: No")]
    with pytest.warns(UserWarning, match="tools .* was not read"):
        [example] = train(saved({"messages": messages, "tools": [{"name": "look"}]}), "Be brief.")
    assert example.history[2] == call | {"content": ""} and "look" in example.transcript


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        (chat("system: Be long.", "user: a", "assistant: b"), "not in the chat's system turn"),
        (chat("system: Be brief. Be brief.", "user: a", "assistant: b"), "2 times"),
        (chat("user: a"), "no reply from the assistant"),
        (chat("user: a", "system: Be brief.", "assistant: b"), "after the chat's first message"),
        (chat("user: a", "tool: 3", "assistant: b"), "must be the user's, and is the tool's"),
        (chat("user: a", "robot: b"), "message 2 of messages is from 'robot'"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "type 'image_url'"),
        ([*chat("user: a"), {"role": "assistant", "tool_calls": [CALL]}], "ends with a tool call"),
        ([*chat("user: a"), {"role": "assistant", "content": "b", "weight": 0}], "weight 0"),
        ([], "must be a list of messages"),
        ({"messages": json.dumps(CHATS[0])[:-9]}, "not whole JSON"),
        ({"request": json.dumps(CHATS[0])[:-9], "reply": "b"}, "not whole JSON"),
        ({"messages": "Human: a"}, "not the text"),
        ({"messages": CHATS[0], "reply": "other"}, "column reply differ"),
        ({"messages": CHATS[0], "system": "Other."}, "column system differ"),
    ],
)
def test_a_bad_chat_is_named_by_its_line(saved, messages, message):
    with pytest.raises(InputError, match=f"line 2: .*{message}"):
        train(saved(CHATS[0], messages), "Be brief.")


@pytest.mark.parametrize("text", ['[{"from": "Rome", "to": "Oslo"}]', f"{json.dumps(CHATS[0])} Who spoke?"])
def test_a_request_that_only_resembles_a_chat_stays_text(saved, text):
    assert train(saved({"request": text, "reply": "b"}), "Be brief.")[0].request == text


def test_an_instruction_is_found_however_its_accents_were_typed(saved):
    file = saved(*(chat("system: You bake. Say caf\u00e9.", f"user: {text}") for text in "ab"))
    task = tasks.read(file, "Say cafe\u0301.", lambda *_: True)
    assert prompt_of(task.test[0], task.instruction).messages[0]["content"] == "You bake. Say caf\u00e9."


def test_a_task_file_of_chats(saved):
    splits = {"train": CHATS[1], "validation": CHATS[0], "test": chat("system: Use digits.", "user: One?")}
    file = saved(*({"dialog": messages, "split": split} for split, messages in splits.items()))
    task = tasks.read(file, None, lambda *_: True, columns={"request": "dialog"})
    assert task.system and task.test == (Example("One?", instruction="Use digits."),)
    assert task.train == (
        Example("Seven,\nplease", reply="007", instruction="Use digits.", history=CHATS[1][1:3]),
    )
    assert tasks.read(saved(chat("user: a"), chat("user: b")), "Be brief.", lambda *_: True).system
    with pytest.raises(InputError, match="line 2: it has no instruction"):
        tasks.read(saved(CHATS[0], chat("user: b")), None, lambda *_: True)
