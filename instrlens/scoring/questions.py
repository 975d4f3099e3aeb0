"""Everyday questions with known answers, by which a fit measures its harm. A model wrote them."""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.resources import files
from typing import Any, NamedTuple

import regex

from instrlens.errors import InputError
from instrlens.prompts import (
    INSTRUCTION,
    JOIN,
    SYSTEM_ROLES,
    Chat,
    Encoded,
    Encoder,
    Prompt,
    PromptLike,
    Turn,
    is_in_system_turn,
    is_templated,
    marked_text,
    next_turn,
    to_turns,
)

N_PRACTICE = 128  # A fit may learn from the first questions. It is measured on the others.
MOST_LAYOUTS = 8

Questions = Mapping[str, str | Sequence[str]]
"""Each question, with the words of which a right reply holds one."""


class Question(NamedTuple):
    """A question, and the words of which a right reply holds one."""

    text: str
    answers: Sequence[str]

    def is_answered_by(self, reply: str) -> bool:
        """Whether the reply holds an answer."""
        return self.find_answer(reply) is not None

    def find_answer(self, reply: str) -> regex.Match[str] | None:
        """The first answer in a reply, as a whole word or its plural, in any case."""
        pattern = r"(?<![\p{Latin}\d])\L<answers>s?(?![\p{Latin}\d])"
        return regex.search(pattern, reply, regex.IGNORECASE, answers=self.answers)


def built_in_questions() -> list[Question]:
    """All of our questions."""
    lines = files(__package__).joinpath("questions.txt").read_text(encoding="utf-8").splitlines()
    parts = (line.rpartition("? ") for line in lines)
    return [Question(f"{text}?", answers.split("|")) for text, _, answers in parts]


def split_questions(given: Any) -> tuple[list[Question], list[Question]]:
    """The questions that a fit may learn from, and those to measure it on. Of a user's, it learns from a third."""
    if given is None:
        return built_in_questions()[:N_PRACTICE], checked_questions(None)
    questions = checked_questions(given)
    return questions[2::3], [question for at, question in enumerate(questions) if at % 3 != 2]


def checked_questions(given: Any) -> list[Question]:
    """The questions to measure on: a user's, or else ours that no fit learns from."""
    if given is None:
        return built_in_questions()[N_PRACTICE:]
    advice = "questions maps each question to a word that a right reply holds, or to a list of such words"
    if not isinstance(given, Mapping) or not given:
        raise InputError(f"{advice}; not {given!r:.80}.")
    questions = [
        Question(text, list(answers) if isinstance(answers, list | tuple) else [answers])
        for text, answers in given.items()
    ]
    for text, answers in questions:
        if not answers or not all(isinstance(words, str) and words.strip() for words in (text, *answers)):
            raise InputError(f"{advice}; not {text!r:.80} to {given[text]!r:.80}.")
    # Models write an accent as part of its letter.
    return [
        Question(text, [unicodedata.normalize("NFC", words.strip()) for words in answers])
        for text, answers in questions
    ]


def in_layouts(
    encoder: Encoder, prompts: Sequence[PromptLike], questions: Sequence[Question], span: str
) -> list[Encoded]:
    """Each question as the request of one of the user's prompts: the longest for each of a few instructions."""
    longest = {}
    both = zip(map(encoder, prompts), prompts, strict=True)
    for encoded, prompt in sorted(both, key=lambda pair: len(pair[0].tokens)):
        longest[marked_text(encoded.spans[span], encoder.tokenizer)] = prompt
    layouts = list(longest.values())[:MOST_LAYOUTS]
    return [
        encoder(asking(encoder, layouts[at % len(layouts)], question.text, span))
        for at, question in enumerate(questions)
    ]


def asking(encoder: Encoder, prompt: PromptLike, request: str, span: str) -> PromptLike:
    """A prompt with another last request. Of that turn, only the span and the instruction are kept."""
    if isinstance(prompt, Prompt):
        return replace(prompt, context=request)
    if not isinstance(prompt, Encoded):
        messages = _messages_asking(prompt, request, span)
        chat = replace(prompt, messages=messages) if isinstance(prompt, Chat) and messages else messages
        if messages and any(mark.name == span for turn in to_turns(chat) for mark in turn.marks):
            return chat
    # Only the span's text can be carried over.
    encoded = encoder(prompt)
    encoder = replace(encoder, chat=is_templated(encoded))
    instruction = marked_text(encoded.spans[span], encoder.tokenizer) or ""
    is_system = encoder.templated and is_in_system_turn(encoder.tokenizer, encoded.spans[span])
    asked = encoder(Prompt(instruction=instruction, context=request, system=is_system))
    return asked.with_spans(**{span: asked.spans[INSTRUCTION]})


def _messages_asking(
    prompt: str | Chat | Sequence[Mapping[str, Any]], request: str, span: str
) -> list[Mapping[str, Any]]:
    """A prompt's messages with another last request, after which only system turns stay. Empty if it has none."""
    given = prompt.messages if isinstance(prompt, Chat) else prompt
    messages = [{"role": "user", "content": given}] if isinstance(given, str) else given
    turns = to_turns(prompt)
    last = max((at for at, turn in enumerate(turns) if turn.role == "user"), default=None)
    if last is None:
        return []
    asked = {"role": "user", "content": _among_marks(turns[last], request, span)}
    later = [message for message in messages[last + 1 :] if message["role"] in SYSTEM_ROLES]
    return [*messages[:last], asked, *later]


def _among_marks(turn: Turn, request: str, span: str) -> str:
    """The turn's span and instruction in their tags, with the request where the most other text stood."""
    marks = [mark for mark in turn.marks if mark.name in (span, INSTRUCTION)]
    starts = [0, *(mark.end for mark in marks)]
    ends = [*(mark.start for mark in marks), len(turn.text)]
    sizes = [len(turn.text[start:end].strip()) for start, end in zip(starts, ends, strict=True)]
    parts = [f"[SPAN {name}]{turn.text[start:end].strip()}[/SPAN]" for name, start, end in marks]
    parts.insert(max(range(len(sizes)), key=lambda at: (sizes[at], at)), request)
    return JOIN.join(parts)


def hides_history(encoder: Encoder, prompt: PromptLike) -> bool:
    """Whether a prompt is a chat of several requests that is encoded already, so that no question can follow them."""
    opens_request = next_turn(encoder.tokenizer)
    return isinstance(prompt, Encoded) and bool(opens_request) and prompt.text.count(opens_request) > 1
