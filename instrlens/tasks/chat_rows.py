"""A file's chat as an example: its system turn is the instruction, and its last assistant turn the reply."""

from typing import Any, NamedTuple

from instrlens import tables
from instrlens.errors import InputError
from instrlens.scoring import system_text

# What chat files call the column that we call request.
NAMES = ("messages", "conversations", "conversation")
# Columns that some chat files have beside it.
BESIDE = ("system", "tools")


class ChatRow(NamedTuple):
    """A chat in its parts. `history` has a system turn only if that says more than the instruction."""

    instruction: str
    history: list[dict[str, Any]]
    request: str
    reply: str


def told_apart(record: tables.Record, *, by_heading: bool) -> tables.Record:
    """The row, with its request as the field `messages` if that is a chat, by its value or perhaps `by_heading`."""
    if record.problem:
        return record
    heading = record.heading("request")
    if not tables.is_chat(record.get("request")) and not (by_heading and tables.plain(heading) in NAMES):
        return record
    fields = {"messages" if name == "request" else name: value for name, value in record.fields.items()}
    return record._replace(fields=fields, headings={**record.headings, "messages": heading})


def holds_chat(record: tables.Record) -> bool:
    """Whether `told_apart` found a chat in this row."""
    return "messages" in record.get()


def messages_of(record: tables.Record) -> list[dict[str, Any]]:
    """A row's messages. A system turn may be among them, or in the column `system`."""
    messages = tables.as_messages(record.heading("messages"), record.get("messages"))
    messages = [one for one in messages if one["role"] != "system" or one["content"]]
    if any(one["role"] == "system" for one in messages[1:]):
        raise InputError("a system turn comes after the chat's first message. Move its text to the start.")
    if not record.has("system"):
        return messages
    beside = record.cell("system").strip()
    if not system_text(messages):
        return [{"role": "system", "content": beside}, *messages]
    if system_text(messages) != beside:
        raise InputError("the chat's system turn and the column system differ. Keep one.")
    return messages


def up_to_last_reply(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The messages without those after the assistant's last answer. If it gave none, they are all kept."""
    roles = [one["role"] for one in messages]
    answers = [at for at, role in enumerate(roles) if role == "assistant" and "user" in roles[:at]]
    return messages[: answers[-1] + 1] if answers else messages


def divide(messages: list[dict[str, Any]], instruction: str) -> ChatRow:
    """A chat that ends with the user's turn, or with the reply to it. A blank `instruction` is none given."""
    system = system_text(messages)
    instruction = _instruction(system, instruction)
    turns = messages[1:] if system and system == instruction else list(messages)
    reply = turns.pop() if turns and turns[-1]["role"] == "assistant" else {"content": ""}
    if reply.get("tool_calls"):
        raise InputError("the chat ends with a tool call, and a reply must be text.")
    if reply.get("weight") == 0:
        raise InputError("the last reply has the weight 0, which says not to learn from it.")
    if not turns or turns[-1]["role"] != "user":
        found = f"the {turns[-1]['role']}'s" if turns else "none"
        raise InputError(f"the turn to reply to must be the user's, and is {found}.")
    history = [{key: value for key, value in one.items() if key != "weight"} for one in turns[:-1]]
    return ChatRow(instruction, history, turns[-1]["content"], reply["content"])


def _instruction(system: str, given: str) -> str:
    given = tables.as_text("the instruction", given).strip()
    if not system or not given:
        return given or system
    if given not in system:
        raise InputError(
            f"the instruction {given!r:.80} is not in the chat's system turn, {system!r:.80}. Copy it from there "
            "exactly, or give none, which makes that whole turn the instruction."
        )
    if system.count(given) > 1:
        raise InputError(
            f"{given!r:.80} is in the system turn {system.count(given)} times. Quote more of it."
        )
    return given
