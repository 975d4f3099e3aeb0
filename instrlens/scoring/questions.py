"""Everyday questions and open requests, by which fits and comparisons measure harm. A model wrote them.

A question is an `Example` whose `answer` lists the words of which a right reply holds one. An open request has none.
"""

import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from importlib.resources import files
from itertools import cycle
from typing import Any, TypeVar

import regex

from instrlens.errors import InputError, check_count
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
    after_reasoning,
    is_in_system_turn,
    is_templated,
    is_whole,
    marked_text,
    to_turns,
)
from instrlens.scoring.examples import Example

N_PRACTICE = 128  # A fit may learn from the first questions. It is measured on the others.
N_OPEN_PRACTICE = 32  # The same, of the open requests.
OPEN = "open"  # The kind of an open request.
ENGLISH = "english"  # The kind of a question of ours whose answer other languages spell differently.
N_QUESTIONS = 64  # That a comparison asks.
QUICK_QUESTIONS = 16
MOST_LAYOUTS = 8
# The second part of a word or a number, as in twenty-|five and 2.|5.
_AFTER_A_JOINT = regex.compile(r"(?<=\p{L}-)\p{L}|(?<=\d[.,/:^-])\d")

Layout = TypeVar("Layout")
Questions = Mapping[str, str | Sequence[str]]
"""Each question, with the words of which a right reply holds one."""


def find_answer(question: Example, reply: str) -> regex.Match[str] | None:
    """The first right answer in a reply, as a whole word or its plural, in any case. Reasoning doesn't count."""
    start = len(reply) - len(after_reasoning(reply))
    found = [
        match
        for answer in question.answer
        for match in regex.finditer(regex.escape(answer) + "s?", reply, regex.IGNORECASE, start)
        if is_whole(reply, *match.span()) and not _AFTER_A_JOINT.match(reply, match.start())
    ]
    return min(found, key=lambda match: (match.start(), -match.end()), default=None)


def not_asked(questions: Sequence[Example], requests: Sequence[str]) -> list[Example]:
    """The questions that none of the requests holds, whatever their case, spacing and punctuation."""
    asked = "\n".join(map(_words, requests))
    return [question for question in questions if _words(question.request) not in asked]


def _words(text: str) -> str:
    return " ".join(["", *regex.findall(r"[\w\p{S}*/-]+", text.casefold()), ""])


def built_in_questions() -> list[Example]:
    """All of our questions. In their file, "=" stands before an answer that other languages spell as English does."""
    parts = (line.rpartition("? ") for line in _lines("questions.txt"))
    return [
        Example(f"{text}?", answer=words.lstrip("=").split("|"), kind="" if words[0] == "=" else ENGLISH)
        for text, _, words in parts
    ]


def open_requests() -> tuple[list[Example], list[Example]]:
    """The open requests that a fit may learn from, and those to measure on."""
    requests = [Example(line, kind=OPEN) for line in _lines("open_requests.txt")]
    return requests[:N_OPEN_PRACTICE], requests[N_OPEN_PRACTICE:]


def _lines(name: str) -> list[str]:
    return files(__package__).joinpath(name).read_text(encoding="utf-8").splitlines()


def split_questions(given: Any) -> tuple[list[Example], list[Example]]:
    """The questions that a fit may learn from, and those to measure it on. Of a user's, it learns from a third."""
    if given is None:
        return built_in_questions()[:N_PRACTICE], checked_questions(None)
    questions = checked_questions(given)
    measured = [question for at, question in enumerate(questions) if at % 3 != 2]
    return not_asked(questions[2::3], [question.request for question in measured]), measured


def checked_questions(given: Any) -> list[Example]:
    """The questions to measure on: a user's, or else ours that no fit learns from."""
    if given is None:
        return built_in_questions()[N_PRACTICE:]
    advice = "questions maps each question to a word that a right reply holds, or to a list of such words"
    if not isinstance(given, Mapping) or not given:
        raise InputError(f"{advice}; not {given!r:.80}.")
    questions = []
    for text, value in given.items():
        answers = value if isinstance(value, list | tuple) else [value]
        if not answers or not all(isinstance(words, str) and words.strip() for words in (text, *answers)):
            raise InputError(f"{advice}; not {text!r:.80} to {value!r:.80}.")
        # Models write an accent as part of its letter.
        questions.append(Example(text, answer=[unicodedata.normalize("NFC", one.strip()) for one in answers]))
    return questions


def chosen_questions(given: Questions | None, count: int | None, quick: bool) -> list[Example]:
    """The questions that a comparison asks. By default they are all of a user's, or the first few of ours."""
    if count is not None:
        check_count("n_questions", count, minimum=0)
    if given is not None and count == 0:
        raise InputError(
            "n_questions=0 asks no question, and yet questions are given. Leave out one of them."
        )
    if isinstance(given, bool):
        raise InputError(
            "questions maps each question to its answer. To ask ours, leave it out; to ask none, pass n_questions=0."
        )
    if given is None and count is None:
        count = QUICK_QUESTIONS if quick else N_QUESTIONS
    return checked_questions(given)[:count]


def _taking_turns(layouts: Sequence[Layout], instruction_of: Callable[[Layout], object]) -> Iterator[Layout]:
    """The first example or prompt with each of a few instructions, over and over."""
    first: dict[object, Layout] = {}
    for layout in layouts:
        first.setdefault(instruction_of(layout), layout)
    return cycle(list(first.values())[:MOST_LAYOUTS])


def in_examples(questions: Sequence[Example], test: Sequence[Example]) -> list[Example]:
    """Each question with the instruction and the history of a test example."""
    layouts = _taking_turns(test, lambda example: example.instruction)
    return [replace(next(layouts), request=question.request, context="") for question in questions]


def in_prompts(
    encoder: Encoder, prompts: Sequence[PromptLike], questions: Sequence[Example], span: str
) -> list[PromptLike]:
    """Each question in place of a prompt's last request. Of those with one instruction, the longest is taken."""
    longest = sorted(prompts, key=lambda prompt: len(encoder(prompt).tokens))[::-1]
    layouts = _taking_turns(longest, lambda one: marked_text(encoder(one).spans[span], encoder.tokenizer))
    return [_asking(encoder, next(layouts), question.request, span) for question in questions]


def _asking(encoder: Encoder, prompt: PromptLike, request: str, span: str) -> PromptLike:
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
