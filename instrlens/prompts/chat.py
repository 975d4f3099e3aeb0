"""Render turns through a chat template, and find where their marked text went."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import date
from functools import lru_cache
from itertools import count, islice
from typing import Any

from instrlens.errors import InputError, warn
from instrlens.prompts.dates import with_clock
from instrlens.prompts.markup import Mark, Turn
from instrlens.prompts.recasting import REFUSALS, Render, shown_turns
from instrlens.prompts.tool_calls import with_arguments_as_taken

_PRIVATE_USE = 0xF0000
THOUGHT = re.compile(r"[<\[◁][\w:|]*(?:think|thought|reasoning)[\w|]*[>\]▷]", re.IGNORECASE)
_QUESTION = "zqQUESTIONqz"
_ANSWER = "zqANSWERqz"


class RewrittenSpanError(InputError):
    """A chat template changes marked text, so that its span can't be followed."""


def render(
    tokenizer: Any,
    turns: Sequence[Turn],
    *,
    now: date,
    thinking: bool,
    tools: Sequence[Any] | None = None,
) -> Turn:
    """The template's text, with each mark on the text that it had. A last assistant turn is left open."""
    prefilled = turns[-1].role == "assistant"
    if prefilled and not turns[-1].text and turns[-1].extra.get("tool_calls"):
        raise InputError("This chat ends with a tool call. Add the tool's result, for the model to answer.")
    template = with_clock(tokenizer.get_chat_template(tools=tools), now.strftime)

    def apply(turns: Sequence[Turn], tools: Sequence[Any] | None = tools) -> str:
        is_open = turns[-1].role == "assistant"
        return tokenizer.apply_chat_template(
            [turn.message for turn in turns],
            tools=tools,
            tokenize=False,
            add_generation_prompt=not is_open,
            continue_final_message=is_open,
            enable_thinking=thinking,
            chat_template=template,
        )

    turns = shown_turns(with_arguments_as_taken(turns, apply), apply)
    try:
        text = apply(turns)
    except REFUSALS as error:
        raise InputError(f"The chat template refused these messages: {error}") from error
    _check_tool_use(turns, tools, text, apply)
    opening = ""
    if not thinking and not prefilled:
        last = replace(turns[-1], text=turns[-1].text + _QUESTION)
        ending = apply([*turns[:-1], last]).partition(_QUESTION)[2]
        opening = _answer_opening(ending, _finished_header(tokenizer, template))
    return Turn("", text + opening, _follow_marks(turns, text, apply))


def _check_tool_use(
    turns: Sequence[Turn], tools: Sequence[Any] | None, text: str, apply: Callable[..., str]
) -> None:
    """Many templates leave out tool definitions or calls without a word. Their text then doesn't change."""

    def is_same(changed: Sequence[Turn], tools: Sequence[Any] | None) -> bool:
        try:
            return apply(changed, tools) == text
        except REFUSALS:  # It can't do without them.
            return False

    if tools and is_same(turns, None):
        raise InputError(
            "This chat template leaves out tool definitions. Describe the tools in the system turn instead."
        )
    no_calls = [replace(t, extra={k: v for k, v in t.extra.items() if k != "tool_calls"}) for t in turns]
    if any(turn.extra.get("tool_calls") for turn in turns) and is_same(no_calls, tools):
        warn("This chat template leaves out tool calls. Write them as content instead.")


@lru_cache(maxsize=8)
def _finished_header(tokenizer: Any, template: str) -> str:
    """What a template puts between a question and a finished answer."""
    chat = [{"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _ANSWER}]
    try:
        text = tokenizer.apply_chat_template(
            chat, tokenize=False, enable_thinking=False, chat_template=template
        )
    except REFUSALS:  # The template asks for other roles, so it shows nothing here.
        return ""
    header, answered, _ = text.partition(_QUESTION)[2].partition(_ANSWER)
    return header if answered else ""


def _answer_opening(ending: str, finished_header: str) -> str:
    """What must follow a template's `ending` for the next token to be the answer's first.

    That is the end of a reasoning block that it opens, or the rest of a header that a finished answer has.
    """
    rest = finished_header.removeprefix(ending) if finished_header.startswith(ending) else ""
    tags = THOUGHT.findall(ending)
    tag = tags[-1] if tags and not re.search("end|stop|no_?think", tags[-1], re.IGNORECASE) else ""
    closing = f"{tag[:1]}/{tag[1:]}"
    if (tag and closing not in ending.rpartition(tag)[2]) or "<|channel|>analysis" in ending:
        if rest.strip():
            return rest
        if tag and "|" not in tag:
            return f"\n{closing}\n\n"
        raise InputError(
            f"This chat template ends in {ending[-60:]!r}, so the model would reason before it answers. Render "
            "the chat yourself with that block closed and pass chat=False, or use il.encode(..., thinking=True)."
        )
    # Some templates of models that never reason give a finished answer an empty block.
    # A last space belongs to the answer's first token.
    return "" if THOUGHT.search(rest) else rest.rstrip(" ")


def _follow_marks(turns: Sequence[Turn], text: str, apply: Render) -> tuple[Mark, ...]:
    """Render again with a unique character at each end of each mark, and see where those land."""
    marks = [mark for turn in turns for mark in turn.marks]
    if not marks:
        return ()
    unused = (chr(code) for code in count(_PRIVATE_USE) if chr(code) not in text)
    flags = "".join(islice(unused, 2 * len(marks)))
    pattern = re.compile(f"[{flags}]")
    # A flag at the edge of a turn stops a template from trimming it; the second try keeps them off the edges.
    for trimmed in (False, True):
        supply = iter(flags)
        flagged = apply([_flag(turn, [next(supply) for _ in turn.marks * 2], trimmed) for turn in turns])
        if pattern.sub("", flagged) == text:
            break
    else:
        raise RewrittenSpanError(
            "The chat template rewrites the marked text, so its span can't be followed. "
            "Render the chat yourself, mark that text, and pass chat=False."
        )
    places: dict[str, list[int]] = {flag: [] for flag in flags}
    for seen, match in enumerate(pattern.finditer(flagged)):
        places[match[0]].append(match.start() - seen)
    found = []
    for mark, opening, closing in zip(marks, flags[::2], flags[1::2], strict=True):
        starts = places[opening]
        ends = places[closing]
        if len(starts) != len(ends) or not starts:
            raise RewrittenSpanError(
                f"The chat template cuts the text of the span {mark.name!r}. Mark other text."
            )
        found += [Mark(mark.name, start, end) for start, end in zip(starts, ends, strict=True)]
    return tuple(found)


def _flag(turn: Turn, flags: Sequence[str], trimmed: bool) -> Turn:
    text = turn.text
    low, high = (len(text) - len(text.lstrip()), len(text.rstrip())) if trimmed else (0, len(text))
    edges = [min(max(edge, low), high) for mark in turn.marks for edge in (mark.start, mark.end)]
    for edge, flag in sorted(zip(edges, flags, strict=True), reverse=True):
        text = text[:edge] + flag + text[edge:]
    return replace(turn, text=text)
