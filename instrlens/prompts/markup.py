"""The forms that a prompt can take, each reduced to turns of text with marked character ranges."""

from __future__ import annotations

import copy
import re
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, NamedTuple

from instrlens.errors import InputError, check_not_table
from instrlens.prompts.encoded import Encoded
from instrlens.prompts.spans import INSTRUCTION
from instrlens.prompts.words import needs_space

CONTEXT = "context"
SYSTEM_ROLES = ("system", "developer")
JOIN = "\n\n"
_TAG = re.compile(r"\[(/?)(INSTR|SPAN)(?: (\w+))?\]")


@dataclass(frozen=True, kw_only=True)
class Prompt:
    """An instruction and its context as plain text, which give the spans "instruction" and "context".

    Neither is read for markup or control tokens, so this is the form for documents you didn't write.

    Attributes:
        instruction: What the model is told to do. If it is blank, the prompt has no such span.
        context: The question or document that the instruction applies to. It may be blank in the same way.
        system: Put the instruction in a system turn. Otherwise both share the user's turn.
        instruction_last: In a shared turn, put the instruction after the context.

    Raises:
        InputError: A text is not a string, both are blank, or `system` and `instruction_last` are both set.

    Examples:
        >>> prompt = il.Prompt(instruction="Answer in French.", context="What is a cat?", system=True)
    """

    instruction: str = ""
    context: str = ""
    system: bool = False
    instruction_last: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.instruction, str) or not isinstance(self.context, str):
            raise InputError("A Prompt's instruction and context must be strings.")
        if not (self.instruction.strip() or self.context.strip()):
            raise InputError("This Prompt is empty. Give it an instruction, a context or both.")
        if self.system and self.instruction_last:
            raise InputError("A system turn comes first. Choose system=True or instruction_last=True.")


@dataclass(frozen=True, repr=False)
class Chat:
    """A conversation as a server holds it. Its system turn is the span "instruction", and all is plain text.

    No message, tool call, result or definition is read for markup or control tokens.

    Attributes:
        messages: As for `apply_chat_template`. Content is text or a list of text parts.
        tools: Tool definitions, as for `apply_chat_template`.
        markup: Read tags and control tokens, as in a plain list of messages. If there are tags, they give the spans.
            Use it only on text that you wrote.
        instruction: The span is only this part of the system turn, such as one rule of several. With "" there is
            no span.
        origin: Where the chat was read, such as "log.jsonl, line 7". It plays no part in comparisons.

    Raises:
        InputError: A message or its markup is malformed, `tools` is not a list, the chat has no text, or
            `instruction` is not in the system turn exactly once.

    Examples:
        >>> il.Chat([{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}])
    """

    messages: Sequence[Mapping[str, Any]]
    _: KW_ONLY
    tools: Sequence[Any] | None = None
    markup: bool = False
    instruction: str | None = None
    origin: str = field(default="", compare=False)

    def __post_init__(self) -> None:
        if not isinstance(self.messages, list | tuple) or not isinstance(self.tools, list | tuple | None):
            raise InputError("A Chat takes a list of messages and, as tools=, a list of tool definitions.")
        try:  # A server goes on adding to its lists.
            object.__setattr__(self, "messages", copy.deepcopy(list(self.messages)))
            object.__setattr__(self, "tools", copy.deepcopy(list(self.tools)) if self.tools else None)
        except RecursionError:
            raise InputError("A message or a tool is nested too deeply to be read. Flatten it.") from None
        if self.instruction not in (None, "") and (
            self.markup or not isinstance(self.instruction, str) or self.instruction.isspace()
        ):
            raise InputError(
                "A Chat's instruction is some text of its system turn. It can't go with markup=True."
            )
        to_turns(self)

    def __repr__(self) -> str:
        # Saved results match their pairs by a digest of this text, so a default is left out of it.
        part = "" if self.instruction is None else f", instruction={self.instruction!r}"
        return f"Chat(messages={self.messages!r}, tools={self.tools!r}, markup={self.markup!r}{part})"


PromptLike = str | Sequence[Mapping[str, Any]] | Prompt | Chat | Encoded


class Mark(NamedTuple):
    """A named range of characters."""

    name: str
    start: int
    end: int


@dataclass(frozen=True)
class Turn:
    """One message without its tags. `extra` holds its other fields, for the chat template."""

    role: str
    text: str
    marks: tuple[Mark, ...] = ()
    extra: Mapping[str, Any] = field(default_factory=dict)

    @property
    def message(self) -> dict[str, Any]:
        """The turn as a chat template takes it."""
        return {"role": self.role, "content": self.text, **self.extra}


def join(turns: Sequence[Turn], role: str) -> Turn:
    """Several turns as one, with a blank line between them."""
    marks = []
    shift = 0
    for turn in turns:
        marks += [Mark(name, start + shift, end + shift) for name, start, end in turn.marks]
        shift += len(turn.text) + len(JOIN)
    return Turn(role, JOIN.join(turn.text for turn in turns), tuple(marks), turns[-1].extra)


def parse(text: str, *, keep_tags: bool) -> tuple[str, tuple[Mark, ...]]:
    """Read `[INSTR]…[/INSTR]` and `[SPAN name]…[/SPAN]`. Tags of one name add up to one span."""
    clean = ""
    marks = []
    done = 0
    opened: re.Match[str] | None = None

    def refuse(tag: re.Match[str], problem: str) -> InputError:
        place = text[max(tag.start() - 25, 0) : tag.end() + 25]
        return InputError(f"{tag[0]} at character {tag.start()}, in {place!r}, {problem}.")

    for tag in _TAG.finditer(text):
        closing, kind, name = tag.groups()
        between = text[done : tag.start()]
        clean = clean + between
        done = tag.end()
        if closing:
            if opened is None or opened[2] != kind or name not in (None, opened[3]):
                raise refuse(tag, "has no opening tag to match. Add one, or use il.Prompt for plain text")
            if not between.strip():
                raise refuse(opened, "marks no text. Put the span's words between the tags")
            marks.append(Mark(opened[3] or INSTRUCTION, len(clean) - len(between), len(clean)))
            opened = None
        elif opened is not None:
            raise refuse(tag, f"is inside {opened[0]}. Close that first: spans can't be nested")
        elif (kind == "SPAN") != bool(name):
            raise refuse(tag, "is malformed. Write [INSTR] or [SPAN name]")
        else:
            opened = tag
        clean += tag[0] if keep_tags else ""
    if opened is not None:
        raise refuse(opened, f"is never closed. Add [/{opened[2]}], or use il.Prompt for plain text")
    return clean + text[done:], tuple(marks)


def to_turns(prompt: object, *, keep_tags: bool = False, templated: bool = True) -> list[Turn]:
    """Any form of prompt but an encoded one, as turns. They are `templated` if they go into a chat template."""
    if isinstance(prompt, Prompt):
        parts = [("system", INSTRUCTION, prompt.instruction), ("user", CONTEXT, prompt.context)]
        turns = [Turn(role, text, (Mark(name, 0, len(text)),)) for role, name, text in parts if text.strip()]
        if prompt.system and prompt.instruction.strip():
            return turns if len(turns) == 2 else [*turns, Turn("user", prompt.context)]
        return [join(turns[::-1] if prompt.instruction_last else turns, "user")]
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    messages = prompt.messages if isinstance(prompt, Chat) else messages
    if not isinstance(messages, Sequence) or not all(map(_is_message, messages)):
        raise InputError(
            "A prompt is a string, an il.Prompt, an il.Chat, or a list of messages such as "
            f"{{'role': 'user', 'content': 'text'}}; got {reprlib.repr(messages):.80}."
        )
    turns = []
    for message in messages:
        text = _text(message.get("content"), templated)
        text, marks = parse(text, keep_tags=keep_tags) if reads_markup(prompt) else (text, ())
        extra = {key: value for key, value in message.items() if key not in ("role", "content")}
        turns.append(Turn(message["role"], text, marks, extra))
    if not any(turn.text for turn in turns):
        raise InputError("The prompt is empty. Give it some text.")
    instruction = prompt.instruction if isinstance(prompt, Chat) else None
    if instruction == "" or any(turn.marks for turn in turns):
        return turns
    turns = [_marked(turn, instruction) if turn.role in SYSTEM_ROLES else turn for turn in turns]
    if instruction:
        _check_marked_once(instruction, turns)
    return turns


def reads_markup(prompt: object) -> bool:
    """Whether tags and control tokens count in a prompt."""
    return prompt.markup if isinstance(prompt, Chat) else not isinstance(prompt, Prompt)


def as_tagged(prompt: str | Sequence[Mapping[str, Any]] | Chat) -> Chat:
    """A prompt of markup with no span but those of its tags, even if it has none."""
    if isinstance(prompt, Chat):
        return replace(prompt, instruction="")
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return Chat(messages, markup=True, instruction="")


def _marked(turn: Turn, instruction: str | None) -> Turn:
    """A system turn with each copy of the instruction marked, or else all of its text."""
    places = re.finditer(re.escape(instruction or turn.text), turn.text) if turn.text.strip() else []
    return replace(turn, marks=tuple(Mark(INSTRUCTION, *place.span()) for place in places))


def _check_marked_once(instruction: str, turns: Sequence[Turn]) -> None:
    count = sum(len(turn.marks) for turn in turns)
    if count > 1:
        raise InputError(
            f"{instruction!r} is in the system turn {count} times. Keep one, or quote more of it."
        )
    if not count:
        advice = "Copy it from there exactly, or add it"
        if others := [turn.role for turn in turns if instruction in turn.text]:
            advice = f"It is in a turn of the {others[0]}: move it"
        raise InputError(f"{instruction!r} is not in the system turn. {advice}.")


def _is_message(value: object) -> bool:
    if not isinstance(value, Mapping) or not isinstance(value.get("role"), str):
        return False
    content = value.get("content")
    return isinstance(content, str | list | tuple) or (content is None and bool(value.get("tool_calls")))


def _text(content: str | Sequence[Any] | None, templated: bool) -> str:
    """A message's content. Its parts go end to end, as templates join them; otherwise words are kept apart."""
    if content is None or isinstance(content, str):
        return content or ""
    text = ""
    for part in content:
        if not (
            isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)
        ):
            raise InputError(
                f"Each part of a message must be text, as in {{'type': 'text', 'text': '…'}}; "
                f"got {reprlib.repr(part):.80}."
            )
        text += " " if not templated and needs_space(text, part["text"]) else ""
        text += part["text"]
    return text


def as_prompt_list(prompts: Any) -> list[PromptLike]:
    """One prompt or many, as a list. A list of messages is one prompt."""
    if isinstance(prompts, str | Prompt | Encoded | Mapping) or not hasattr(prompts, "__iter__"):
        return [prompts]
    check_not_table("prompts", prompts)
    items = list(prompts)
    return [items] if items and isinstance(items[0], Mapping) else items


def describe(prompt: PromptLike) -> str:
    """The prompt's own text, for tables and saved results."""
    if isinstance(prompt, str | Encoded):
        return prompt if isinstance(prompt, str) else prompt.text
    turns = to_turns(prompt, keep_tags=True)
    return turns[0].text if len(turns) == 1 else "\n".join(f"{turn.role}: {turn.text}" for turn in turns)
