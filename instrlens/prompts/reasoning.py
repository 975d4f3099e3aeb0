"""Tell a reply's reasoning from the answer that follows it."""

import re
from collections.abc import Sequence

from instrlens.prompts.chat import THOUGHT
from instrlens.prompts.continuations import decode_after
from instrlens.prompts.encoded import Encoded
from instrlens.prompts.sentences import tokens_before

_OPENING = re.compile(rf"{THOUGHT.pattern}|<\|channel\|>analysis<\|message\|>", re.IGNORECASE)
_CLOSING = re.compile(
    r"[<\[◁](?:/|\|end_)[\w:|]*(?:think|thought|reasoning)[\w|]*[>\]▷]|<\|channel\|>final<\|message\|>",
    re.IGNORECASE,
)


def is_thinking(prompt: Encoded) -> bool:
    """Whether a prompt lets its reply begin with reasoning."""
    return prompt._thinking


def open_tag(prompt: Encoded) -> str:
    """The tag of the reasoning that a thinking prompt begins for its reply, or "" if it begins none."""
    tags = list(_OPENING.finditer(prompt.text)) if prompt._thinking else []
    if not tags or _CLOSING.search(prompt.text, tags[-1].start()):
        return ""
    last = prompt.messages[-1]
    begun = last["content"].strip() if last["role"] == "assistant" else ""
    # A tag that comes before the reply's own start is only spoken of.
    return tags[-1][0] if prompt.text[tags[-1].end() :].strip() in begun else ""


def after_reasoning(reply: str) -> str:
    """A reply without the block of reasoning that it, or its prompt, opens. One that is never closed leaves nothing."""
    thought, *answer = _CLOSING.split(reply, maxsplit=1)
    opening = _OPENING.search(thought)
    # The reply only speaks of such a tag, or answers first.
    if opening and thought[: opening.start()].strip():
        return reply
    if answer:
        return answer[0].lstrip()
    return "" if opening else reply


def answer_in(prompt: Encoded, reply: str) -> str:
    """The part of a prompt's reply that follows any reasoning."""
    return after_reasoning(open_tag(prompt) + reply)


def reasoning_length(prompt: Encoded, tokens: Sequence[int]) -> int:
    """How many tokens of a prompt's reply come before its answer."""
    text = decode_after(prompt, tokens)
    return tokens_before(prompt, tokens, len(text) - len(answer_in(prompt, text)))
