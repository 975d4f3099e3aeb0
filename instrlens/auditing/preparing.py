"""From a user's chats to the log that is audited: with any edit of the system prompt, and the span to steer."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import dropwhile
from typing import Any

from instrlens.auditing.log import Log
from instrlens.auditing.records import NO_TURN, REPEATED
from instrlens.engine import Steering
from instrlens.errors import InputError, check_not_table
from instrlens.prompts import SYSTEM_ROLES, Chat, as_prompt_list, rule_as_held, with_systems
from instrlens.scoring import Conversation, Rule, conversations_in
from instrlens.steering import Decoding, FittedMethod, Method, parts_of

System = str | Callable[[str], str]


def log_of(
    chats: Any, rules: Sequence[Rule], system: System | None, steer: Steering | None, *, regenerate: bool
) -> Log:
    """The log, before any turn is judged."""
    check_not_table("chats", chats)
    listed = as_prompt_list(chats)
    given = conversations_in(listed)
    conversations = [Conversation.of(one.index, _marked(one.chat, system, steer)) for one in given]
    pairs = zip(given, conversations, strict=True)
    if system is not None and all(old.chat.messages == new.chat.messages for old, new in pairs):
        raise InputError("system= leaves every system prompt as it was. Check the text that it replaces.")
    if not any(rule_as_held(one.chat, rule.text) for one in conversations for rule in rules):
        raise InputError(f"No rule is in any chat's system turn. Copy {rules[0].text!r} from there exactly.")
    for conversation in conversations if regenerate else ():
        for turn in range(len(conversation.exchanges)):
            conversation.answer(turn, None)
    log = Log(conversations, rules)
    log.left_out[REPEATED] = len(listed) - len(given)
    log.left_out[NO_TURN] = sum(
        not one.exchanges or bool(one.chat.messages[-1].get("tool_calls")) for one in given
    )
    return log


def _marked(chat: Chat, system: System | None, steer: Steering | None) -> Chat:
    """A chat with its edited system prompt. It has an instruction only if something is steered."""
    messages = chat.messages
    if isinstance(system, str):
        rest = dropwhile(lambda message: message["role"] in SYSTEM_ROLES, messages)
        messages = [{"role": "system", "content": system}, *rest]
    elif system is not None:
        messages = with_systems(chat, lambda text: _edited(system, text))
    unmarked = replace(chat, messages=messages, instruction="")
    if steer is None:
        return unmarked
    method = Decoding.of(steer).steer
    parts = parts_of(method) if isinstance(method, Method) else ()
    own = [part.instruction for part in parts if isinstance(part, FittedMethod) and part.instruction]
    fitted = rule_as_held(unmarked, own[0]) if own and not chat.markup else ""
    return replace(unmarked, instruction=chat.instruction or fitted or None)


def _edited(edit: Any, text: str) -> str:
    edited = edit(text) if callable(edit) else edit
    if not isinstance(edited, str):
        raise InputError(f"system is a text, or a function from one text to another. It gave {edited!r:.60}.")
    return edited
