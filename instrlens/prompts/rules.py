"""Put a rule into a chat's system turn or take one out, and compare two prompts but for their rules."""

import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from instrlens.errors import check_choice
from instrlens.prompts.encoded import Encoded, instruction_places
from instrlens.prompts.markup import (
    JOIN,
    SYSTEM_ROLES,
    Chat,
    Mark,
    Prompt,
    PromptLike,
    Turn,
    as_tagged,
    reads_markup,
    to_turns,
)
from instrlens.prompts.spans import INSTRUCTION


def check_roles(chat: Chat) -> None:
    """Refuse a role such as "User". A chat template would write it out as it is, or drop its turn."""
    for message in chat.messages:
        check_choice("role", message["role"], (*SYSTEM_ROLES, "user", "assistant", "tool"))


def rule_as_held(chat: Chat, rule: str) -> str:
    """A rule as a system turn of the chat spells it, whatever its spacing and accents. It is "" if none holds it."""
    systems = [turn.text for turn in to_turns(chat) if turn.role in SYSTEM_ROLES]
    return next((text[slice(*place)] for text in systems for place in places_of(rule, text)), "")


def places_of(rule: str, text: str) -> list[tuple[int, int]]:
    """The characters of each copy of a rule in a text, whatever its spacing and accents."""
    return [found.span() for found in _spellings(rule).finditer(text)]


@lru_cache(maxsize=1024)
def _spellings(rule: str) -> re.Pattern[str]:
    forms = [unicodedata.normalize(form, rule) for form in ("NFC", "NFD")]
    return re.compile("|".join(r"\s+".join(map(re.escape, form.split())) for form in [rule, *forms]))


def with_rule(chat: Chat, rule: str) -> Chat:
    """The chat with `rule` as its instruction, in place of the one that it names.

    If it names none, the rule goes at the end of its system turn. If it has no such turn, it gets one.
    """
    messages = list(chat.messages)
    turns = to_turns(chat)
    if chat.instruction:
        [at] = [at for at, turn in enumerate(turns) if turn.marks]
        messages[at] = {**messages[at], "content": turns[at].text.replace(chat.instruction, rule)}
    elif turns[0].role in SYSTEM_ROLES:
        text = turns[0].text
        messages[0] = {**messages[0], "content": f"{text}{JOIN}{rule}" if text.strip() else rule}
    else:
        messages.insert(0, {"role": "system", "content": rule})
    return replace(chat, messages=messages, instruction=rule)


def without_rule(chat: Chat) -> Sequence[Mapping[str, Any]]:
    """A chat's messages with its instruction taken out. A system turn that held nothing else is left out too."""
    messages = []
    for message, turn in zip(chat.messages, to_turns(chat), strict=True):
        if not turn.marks:
            messages.append(message)
            continue
        [(_, start, end)] = turn.marks
        if text := _joined(turn.text[:start], turn.text[end:]):
            messages.append({**message, "content": text})
    return messages


def without_text(unwanted: str, text: str) -> str:
    """A text with each copy of another taken out, whatever its spacing and accents."""
    return without_places(text, places_of(unwanted, text))


def without_places(text: str, places: Sequence[tuple[int, int]]) -> str:
    """A text with some ranges of characters taken out, as its writer would leave it."""
    for start, end in reversed(places):
        text = _joined(text[:start], text[end:])
    return text


def with_systems(chat: Chat, edit: Callable[[str], str]) -> list[Mapping[str, Any]]:
    """A chat's messages with each system turn edited. One that is left blank is left out."""
    messages = []
    for message, turn in zip(chat.messages, to_turns(chat), strict=True):
        text = edit(turn.text) if turn.role in SYSTEM_ROLES else turn.text
        if text == turn.text:
            messages.append(message)
        elif text.strip():
            messages.append({**message, "content": text})
    return messages


def with_reminder(chat: Chat, rule: str) -> Chat:
    """The chat with a rule said again after the last request, in the user's turn. Every template and API takes that."""
    messages = list(chat.messages)
    turns = to_turns(chat, keep_tags=True)
    last = max(at for at, turn in enumerate(turns) if turn.role in ("user", "tool"))
    if turns[last].role == "tool":
        messages.append({"role": "user", "content": rule})
    else:
        messages[last] = {**messages[last], "content": f"{turns[last].text}{JOIN}{rule}"}
    return replace(chat, messages=messages)


def without_history(prompt: PromptLike) -> PromptLike:
    """A chat's system turns and its last request. A prompt with no history, or with a span in it, comes back itself."""
    if isinstance(prompt, str | Prompt | Encoded):
        return prompt
    turns = to_turns(prompt)
    last = max((at for at, turn in enumerate(turns) if turn.role == "user"), default=0)
    history = {at for at, turn in enumerate(turns[:last]) if turn.role not in SYSTEM_ROLES}
    if not history or any(turns[at].marks for at in history):
        return prompt
    messages = prompt.messages if isinstance(prompt, Chat) else prompt
    kept = [message for at, message in enumerate(messages) if at not in history]
    return replace(prompt, messages=kept) if isinstance(prompt, Chat) else kept


def as_source(source: PromptLike, base: PromptLike) -> PromptLike:
    """A pair's source. Untagged, its system turn is its instruction only if the base's whole system turn is."""
    if isinstance(source, str | Prompt | Encoded) or not reads_markup(source):
        return source
    turns = [] if isinstance(base, Encoded) else to_turns(base)
    systems = [turn for turn in turns if turn.role in SYSTEM_ROLES]
    return source if systems and not any(map(_other_words, systems)) else as_tagged(source)


def differ_only_in_instruction(base: PromptLike, source: PromptLike) -> bool:
    """Whether two prompts say the same beside their instructions, but for spacing and the bullet of a rule."""
    if _beside_instruction(base) == _beside_instruction(source):
        return True
    if not isinstance(base, Chat) or not base.instruction or not isinstance(source, Chat):
        return False
    return source.instruction == "" and (source.messages, source.tools) == (without_rule(base), base.tools)


def _beside_instruction(prompt: PromptLike) -> list[Any]:
    if isinstance(prompt, Encoded):
        marked = instruction_places(prompt)
        turns = [Turn("", prompt.text, tuple(Mark(INSTRUCTION, *prompt.offsets[at]) for at in marked))]
    else:
        turns = to_turns(prompt)
    said = [(turn.role, words, turn.extra) for turn in turns if (words := _other_words(turn)) or turn.extra]
    return [getattr(prompt, "tools", None), *said]


def _other_words(turn: Turn) -> list[str]:
    """The words of a turn that are not its instruction."""
    cut = {at for name, start, end in turn.marks if name == INSTRUCTION for at in range(start, end)}
    return "".join(character for at, character in enumerate(turn.text) if at not in cut).split()


def _joined(before: str, after: str) -> str:
    """The texts on both sides of a rule as one, parted by the stronger of the two breaks around it."""
    opening = before.rpartition("\n")[2]
    if not any(map(str.isalpha, opening)) and not after.partition("\n")[0].strip():
        # A line that held only the rule takes its bullet or number along.
        before = before.removesuffix(opening)
    head = before.rstrip()
    tail = after.lstrip()
    if not head or not tail:
        return head + tail
    breaks = [after.removesuffix(tail), before.removeprefix(head)]
    return head + max(breaks, key=lambda space: space.count("\n")) + tail
