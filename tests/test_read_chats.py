"""`il.read_chats`. Each maker's shape is written out here as its documentation gives it."""

import json

import pandas as pd
import pytest

import instrlens as il

pytestmark = pytest.mark.filterwarnings("error")

RULE = "Be brief, café."
ARGUMENTS = {"city": "Lima"}
WRITTEN = json.dumps(ARGUMENTS)
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
FUNCTION = {"name": "weather", "description": "Look it up.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def part(kind, **fields):
    return {"type": kind, **fields}


def spoke(role, *parts, **more):
    """A message of OpenTelemetry's."""
    parts = [part("text", content=one) if isinstance(one, str) else one for one in parts]
    return {"role": role, "parts": parts, **more}


def call(arguments):
    return {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": arguments}}


TALK = [said("system", RULE), said("user", "Hi"), said("assistant", "Yo"), said("user", "Add\n1, 2")]
REPLY = said("assistant", "3")
COMPLETION = {"choices": [{"index": 0, "message": REPLY | {"refusal": None}, "finish_reason": "stop"}]}
OUTPUT = [part("message", role="assistant", content=[part("output_text", text="3", annotations=[])])]
SPAN = {
    "gen_ai.system_instructions": [part("text", content=RULE)],
    "gen_ai.input.messages": [spoke(one["role"], one["content"]) for one in TALK[1:]],
    "gen_ai.output.messages": [spoke("assistant", "3", finish_reason="stop")],
}
TALKS = {
    "fine-tuning": {"messages": [*TALK, REPLY | {"weight": 1}]},
    "developer": {"messages": [said("developer", [part("text", text=RULE)]), *TALK[1:], REPLY]},
    "logged": {"request": {"model": "m", "messages": TALK}, "response": COMPLETION},
    "logged flat": {"messages": TALK, **COMPLETION},
    "batch": {
        "custom_id": "a",
        "body": {"messages": TALK},
        "response": {"status_code": 200, "body": COMPLETION},
    },
    "responses": {"instructions": RULE, "input": TALK[1:], "output": OUTPUT},
    "responses logged": {
        "request": {"instructions": RULE, "input": TALK[1:]},
        "response": {"status": "completed", "error": None, "output": OUTPUT},
    },
    "anthropic": {"system": RULE, "messages": [*TALK[1:], REPLY]},
    "anthropic batch": {
        "params": {
            "system": [part("text", text=RULE, cache_control=part("ephemeral"))],
            "messages": TALK[1:],
        },
        "response": part(
            "message", role="assistant", content=[part("text", text="3")], stop_reason="end_turn"
        ),
    },
    "anthropic result": {"params": {"messages": TALK}, "result": part("succeeded", message=REPLY)},
    "sharegpt": {
        "conversations": [
            {"from": speaker, "value": one["content"]}
            for speaker, one in zip(["system", "human", "gpt", "human", "gpt"], [*TALK, REPLY], strict=True)
        ]
    },
    "alpaca": {
        "system": RULE,
        "history": [["Hi", "Yo"]],
        "instruction": "Add",
        "input": "1, 2",
        "output": "3",
    },
    "opentelemetry": SPAN,
    "opentelemetry span": {"name": "chat", "attributes": {key: json.dumps(SPAN[key]) for key in SPAN}},
}

USE = [
    said("user", "Rain?"),
    said("assistant", "", reasoning_content="I must look.", tool_calls=[call(ARGUMENTS)]),
    said("tool", '{"rain": true}', tool_call_id="c1"),
    said("assistant", "Yes."),
]
USES = {
    "openai": {
        "tools": TOOLS,
        "messages": [
            USE[0],
            said("assistant", None, reasoning="I must look.", tool_calls=[call(WRITTEN)]),
            *USE[2:],
        ],
    },
    "responses": {
        "tools": [part("function", **FUNCTION)],
        "input": [
            said("user", [part("input_text", text="Rain?")]),
            part("reasoning", id="r1", summary=[part("summary_text", text="I must look.")]),
            part("function_call", id="f1", call_id="c1", name="weather", arguments=WRITTEN),
            part("function_call_output", call_id="c1", output='{"rain": true}'),
        ],
        "output": [part("reasoning", summary=[]), part("message", **USE[3])],
    },
    "anthropic": {
        "tools": [{"name": "weather", "description": "Look it up.", "input_schema": SCHEMA}],
        "messages": [
            USE[0],
            said(
                "assistant",
                [
                    part("thinking", thinking="I must look.", signature="x"),
                    part("tool_use", id="c1", name="weather", input=ARGUMENTS),
                ],
            ),
            said(
                "user", [part("tool_result", tool_use_id="c1", content=[part("text", text='{"rain": true}')])]
            ),
            USE[3],
        ],
    },
    "opentelemetry": {
        "gen_ai.tool.definitions": [part("function", **FUNCTION)],
        "gen_ai.input.messages": [
            spoke("user", "Rain?"),
            spoke(
                "assistant",
                part("reasoning", content="I must look."),
                part("tool_call", id="c1", name="weather", arguments=ARGUMENTS),
            ),
            spoke("tool", part("tool_call_response", id="c1", response={"rain": True})),
        ],
        "gen_ai.output.messages": [spoke("assistant", "Yes.", finish_reason="stop")],
    },
}


def as_csv(rows):
    return pd.DataFrame(rows).map(lambda cell: cell if isinstance(cell, str) else json.dumps(cell)).to_csv()


WRITERS = {
    "a.jsonl": lambda rows: "\n".join(map(json.dumps, rows)),
    "a.json": lambda rows: json.dumps(rows, indent=1),
    "wrapped.json": lambda rows: json.dumps({"data": rows}),
    "pandas.json": lambda rows: pd.DataFrame(rows).to_json(),
    "json.csv": as_csv,
    "python.csv": lambda rows: pd.DataFrame(rows).to_csv(sep=";"),
}


@pytest.fixture
def read(tmp_path):
    def written(*rows, name="a.jsonl", **options):
        (tmp_path / name).write_text(WRITERS[name](rows), encoding="utf-8")
        return il.read_chats(tmp_path / name, **options)

    return written


@pytest.mark.parametrize("name", WRITERS)
def test_the_same_chats_in_each_shape_are_equal(read, name):
    for shapes, expected in [(TALKS, il.Chat([*TALK, REPLY])), (USES, il.Chat(USE, tools=TOOLS))]:
        chats = {shape: read(row, row, name=name) for shape, row in shapes.items()}
        assert chats == {shape: [expected, expected] for shape in shapes}


def test_a_file_may_be_one_chat_or_lists_of_messages(read, tmp_path):
    for row in [*TALKS.values(), [*TALK, REPLY]]:
        (tmp_path / "one.json").write_text(json.dumps(row, indent=1))
        assert il.read_chats(tmp_path / "one.json") == [il.Chat([*TALK, REPLY])]
    assert read(TALK, USE) == read(TALK, USE, name="a.json") == [il.Chat(TALK), il.Chat(USE)]


def test_the_nulls_of_parquet_are_no_fields(tmp_path):
    pd.DataFrame([USES["openai"], {"messages": TALK}]).to_parquet(tmp_path / "a.parquet")
    assert il.read_chats(tmp_path / "a.parquet") == [il.Chat(USE, tools=TOOLS), il.Chat(TALK)]


def test_calls_without_ids_in_sharegpt_and_in_openais_old_form(read):
    function = {"name": "weather", "arguments": ARGUMENTS}
    turns = {"human": "Rain?", "function_call": json.dumps(function), "observation": "Some."}
    share_gpt = [{"from": speaker, "value": text} for speaker, text in turns.items()]
    old = [
        USE[0],
        said("assistant", None, function_call=function | {"arguments": WRITTEN}),
        said("function", "Some."),
    ]
    calling = said("assistant", "", tool_calls=[{"type": "function", "function": function}])
    chats = read(
        {"conversations": share_gpt, "tools": json.dumps([FUNCTION])},
        {"messages": old, "functions": [FUNCTION]},
    )
    assert chats == [il.Chat([USE[0], calling, said("tool", "Some.")], tools=TOOLS)] * 2


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "Hi", "response": '{"a": 1}'}, [TALK[1], said("assistant", '{"a": 1}')]),
        ({"prompt": "Hi", "messages": TALK[1:3], "output": "Yo"}, TALK[1:3]),
        ({"instructions": RULE, "input": "Hi"}, TALK[:2]),
        ({"instructions": "Be kind.", "input": TALK[:2]}, [said("system", "Be kind."), *TALK[:2]]),
        ({"messages": [*TALK[1:3], said("developer", " a ")]}, [*TALK[1:3], said("system", " a ")]),
        ({"messages": [TALK[1], said("assistant", None, refusal="Yo")]}, TALK[1:3]),
        ({"messages": [TALK[1], said("assistant", ""), TALK[2]]}, [TALK[1], said("assistant", ""), TALK[2]]),
        (
            {"messages": [said("user", [part("tool_result", is_error=True), part("text", text="Hi")])]},
            [said("tool", "", is_error=True), TALK[1]],
        ),
        (
            {"messages": [TALK[1], said("assistant", "Yo", tool_calls=[call('{"city": "Li')])]},
            [TALK[1], said("assistant", "Yo", tool_calls=[call('{"city": "Li')])],
        ),
        (
            {"input": "Hi", "output": [part("reasoning", summary=[], encrypted_content="x"), TALK[2]]},
            [TALK[1], TALK[2] | {"encrypted_reasoning": ["x"]}],
        ),
        (
            {"messages": TALK[1:2], "response": TALK[2] | {"stop_reason": "max_tokens"}},
            [TALK[1], TALK[2] | {"finish_reason": "length"}],
        ),
    ],
)
def test_each_part_is_kept(read, row, expected):
    assert read(row) == [il.Chat(expected)]


def test_space_around_a_text_is_a_slip_only_in_a_table_that_was_typed(read):
    row = {"system": f" {RULE}\n", "prompt": "Hi "}
    assert read(row, name="json.csv") == [il.Chat(TALK[:2])]
    assert read(row) == [il.Chat([said("system", row["system"]), said("user", "Hi ")])]


def test_columns_can_be_named(read):
    row = {"log": {"sent": {"messages": TALK[1:]}, "got": COMPLETION}, "rules": RULE}
    columns = {"request": "log.sent", "response": "log.got", "system": "rules"}
    assert read(row, columns=columns) == [il.Chat([*TALK, REPLY])]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [said("user", [part("image_url")])]}, "message 1 of messages .* 'image_url'"),
        ({"messages": [spoke("user", "a", part("blob"))]}, "'blob'"),
        ({"messages": [said("user", [part("tool_result", content=[part("image")])])]}, "'image'"),
        ({"messages": [said("user", "a", images=["cat.png"])]}, "has images"),
        ({"instruction": "<image>?", "output": "a", "images": ["cat.png"]}, "has images"),
        ({"input": "a", "output": [part("web_search_call"), *OUTPUT]}, "of output .* 'web_search_call'"),
        ({"input": "a", "tools": [part("web_search")]}, "web_search"),
        ({"input": "a", "previous_response_id": "r1"}, "previous_response_id"),
        ({"messages": TALK, "choices": COMPLETION["choices"] * 2}, "2 replies"),
        ({"messages": TALK, "response": {"body": {"error": "overloaded"}}}, "overloaded"),
        ({"messages": [*TALK, REPLY], "response": "4"}, "column response differ"),
        ({"input": [part("input_text", text="a")]}, "must have a role"),
        ({"messages": [said("user", None)]}, "must have a role and a content"),
        ({"messages": [TALK[1], said("assistant", None, tool_calls=[{}])]}, "names no function"),
        ({"instruction": "a", "history": ["b"]}, "message 1 of history"),
        ({"instruction": "a", "context": "b", "response": "c"}, "there is no column"),
        ({"custom_id": "a", "response": {"body": COMPLETION}}, "there is no column"),
    ],
)
def test_what_a_chat_cannot_hold_is_refused_by_name_and_line(read, row, message):
    with pytest.raises(il.InputError, match=f"line 2: .*{message}"):
        read({"messages": TALK}, row)


HELLO = [said("user", "Hi")]


@pytest.mark.parametrize(
    ("row", "reply"),
    [
        ({"instruction": "Hi", "output": "[]"}, said("assistant", "[]")),
        ({"messages": HELLO, "reply": None, "output": "Yo"}, said("assistant", "Yo")),
        ({"messages": HELLO, "response": '{"role": "user"}'}, said("assistant", '{"role": "user"}')),
        *(
            (row, said("assistant", "Yo", finish_reason="length"))
            for row in [
                {"messages": [*HELLO, said("assistant", "Yo", finish_reason="length")]},
                {"messages": HELLO, "response": "Yo", "finish_reason": "length"},
                {"input": "Hi", "output": "Yo", "incomplete_details": {"reason": "max_output_tokens"}},
            ]
        ),
    ],
)
def test_a_reply_is_kept_as_it_was_logged(tmp_path, row, reply):
    (tmp_path / "log.jsonl").write_text(json.dumps(row))
    assert list(il.read_chats(tmp_path / "log.jsonl")[0].messages) == [*HELLO, reply]


def test_a_column_that_may_be_half_the_request_is_named(tmp_path):
    (tmp_path / "log.jsonl").write_text(json.dumps({"prompt": "Translate", "input": "Hello"}))
    with pytest.warns(UserWarning, match="'input' was not read"):
        il.read_chats(tmp_path / "log.jsonl")
