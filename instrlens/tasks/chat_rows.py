"""A file's chat as an example: its system turn is the instruction, and its last assistant turn the reply."""

from collections.abc import Mapping
from typing import Any

from instrlens.errors import InputError
from instrlens.prompts import Chat
from instrlens.scoring import Example, system_text

Messages = list[Mapping[str, Any]]


def trimmed_messages(chat: Chat) -> Messages:
    """A chat's messages without the space around their texts, and without a system turn that is blank."""
    messages: Messages = [{**one, "content": one["content"].strip()} for one in chat.messages]
    messages = [one for one in messages if one["role"] != "system" or one["content"]]
    if any(one["role"] == "system" for one in messages[1:]):
        raise InputError("a system turn comes after the chat's first message. Move its text to the start.")
    return messages


def up_to_last_reply(messages: Messages) -> Messages:
    """The messages without those after the assistant's last answer. If it gave none, they are all kept."""
    roles = [one["role"] for one in messages]
    answers = [at for at, role in enumerate(roles) if role == "assistant" and "user" in roles[:at]]
    return messages[: answers[-1] + 1] if answers else messages


def chat_example(messages: Messages, instruction: str) -> Example:
    """The example of a chat that ends with the user's turn, or with the reply to it.

    A blank `instruction` is none given. The history has a system turn only if that says more than the instruction.
    """
    system = system_text(messages)
    instruction = instruction or system
    if system and instruction not in system:
        raise InputError(
            f"the instruction {instruction!r:.80} is not in the chat's system turn, {system!r:.80}. Copy it from "
            "there exactly, or give none, which makes that whole turn the instruction."
        )
    if system and (count := system.count(instruction)) > 1:
        raise InputError(f"{instruction!r:.80} is in the system turn {count} times. Quote more of it.")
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
    return Example(turns[-1]["content"], reply=reply["content"], instruction=instruction, history=history)
