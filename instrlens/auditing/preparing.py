"""From a user's chats to the log that is audited: with any edit of the system prompt, and the span to steer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from instrlens.auditing.log import Log
from instrlens.auditing.records import NO_TURN, REPEATED
from instrlens.engine import Steering
from instrlens.errors import InputError, faults_in
from instrlens.prompts import SYSTEM_ROLES, Chat, rule_as_held, with_systems, without_text
from instrlens.scoring import Rule, checked_chats, conversations_in
from instrlens.steering import Decoding, FittedMethod, Method, parts_of

System = str | Callable[[str], str]


def edit_of(system: System | None, without: str | None) -> System | None:
    """The one edit of the system prompt that the user asks for, if any."""
    if without is None:
        return system
    if system is not None:
        raise InputError("Give either system or without.")
    if not isinstance(without, str) or not without.strip():
        raise InputError(f"without is a text to take out of the system prompt, not {without!r:.60}.")
    return partial(without_text, without)


def log_of(
    chats: Any,
    rules: Sequence[Rule],
    system: System | None,
    steer: Steering | None,
    *,
    regenerate: bool,
    n_examples: int,
) -> Log:
    """The log, before any turn is judged."""
    given = checked_chats(chats)
    if isinstance(system, str) and len({repr(_system_of(chat)) for chat in given}) > 1:
        raise InputError(
            "The chats have different system prompts, and one text would replace them all. Edit each one's own, as "
            "in system=lambda text: text.replace(old, new), or with --replace OLD NEW."
        )
    marked = []
    for index, chat in enumerate(given):
        with faults_in(chat.origin or f"Chat {index}"):
            marked.append(_marked(chat, system, steer))
    conversations = conversations_in(marked)
    if system is not None and [chat.messages for chat in given] == [chat.messages for chat in marked]:
        raise InputError("The edit leaves every system prompt as it was. Check the text that it replaces.")
    if not any(rule_as_held(chat, rule.text) for chat in marked for rule in rules):
        raise InputError(f"No rule is in any chat's system turn. Copy {rules[0].text!r} from there exactly.")
    for conversation in conversations if regenerate else ():
        for turn in range(n_examples, len(conversation.exchanges)):
            conversation.answer(turn, None)
    log = Log(conversations, rules, n_examples)
    log.left_out[REPEATED] = len(given) - len(conversations)
    log.left_out[NO_TURN] = sum(not one.exchanges or one.ends_in_call for one in conversations)
    return log


def _system_of(chat: Chat) -> Sequence[Mapping[str, Any]]:
    """The chat's first message, if that is its system prompt."""
    return [message for message in chat.messages[:1] if message["role"] in SYSTEM_ROLES]


def _marked(chat: Chat, system: System | None, steer: Steering | None) -> Chat:
    """A chat with its edited system prompt. It has an instruction only if something is steered."""
    messages = chat.messages
    if isinstance(system, str):
        messages = [{"role": "system", "content": system}, *messages[len(_system_of(chat)) :]]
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
