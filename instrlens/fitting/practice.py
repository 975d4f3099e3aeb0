"""Extra lessons that keep a model answering: its own right answers to everyday questions, under the user's rule.

A table that learns from a few replies alone keeps the rule and forgets how to answer. Where the user's replies share
an opening or a closing, the model's unsteered answers are put into that form.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import regex
import torch

from instrlens.datasets import shared_start
from instrlens.engine import Engine
from instrlens.fitting.checks import Checker
from instrlens.fitting.rows import Lesson
from instrlens.prompts import Encoded, decode_after
from instrlens.scoring import Question
from instrlens.steering import continue_prompts

FEWEST_ALIKE = 4  # Fewer replies may begin alike by chance.
ANSWER_TOKENS = 20
ANSWER_WEIGHT = 2.0
_STOPS = ".!?。！？ "
_FIRST_SENTENCE = regex.compile(r"[^\n]*?(?<!\b\p{Lu})[.!?](?=\s|$)")
# An apostrophe or a hyphen within a word, as in "It's", neither ends an opening nor begins a closing.
_OPENING = regex.compile(r"(?s).*(?!(?<=\w)['’-](?!\s))[\p{P}\p{S}]\s*")
_PIECE = regex.compile(r"\w{3,}|[\[\]{}<>*]")
_CLOSING = regex.compile(r"(?s)(?!['’-]\w)(\s*[\p{P}\p{S}]|\s+\p{Lu}).*")


@dataclass(frozen=True)
class Form:
    """What all of a user's replies begin and end with. It is also a check, of whether another reply does."""

    opening: str
    closing: str

    def __call__(self, reply: str) -> bool:
        has_closing = reply.rstrip(_STOPS + "\n").endswith(self.closing.strip(_STOPS))
        return reply.lstrip().startswith(self.opening.rstrip()) and has_closing

    @property
    def __name__(self) -> str:
        return f"the form {self.opening + '…' + self.closing!r}"

    def is_begun_in(self, text: str) -> bool:
        """Whether a text has some word or mark of the form already."""
        return any(piece in text for piece in _PIECE.findall(self.opening + " " + self.closing))

    def around(self, sentence: str) -> str:
        """A sentence in this form."""
        has_own_stop = self.closing.startswith((*_STOPS.strip(), *",;:"))
        return self.opening + (sentence.rstrip(_STOPS) if has_own_stop else sentence) + self.closing


def shared_form(replies: Sequence[str], *, are_whole: bool) -> Form | None:
    """The form of some replies, if they have one. An opening ends in a mark, since many replies begin with "The"."""
    if len(set(replies) if are_whole else replies) < FEWEST_ALIKE:
        return None
    start = _common_start([f"{reply} " for reply in replies])
    end = _common_start([reply[::-1] for reply in replies])[::-1] if are_whole else ""
    opening = found[0] if (found := _OPENING.match(start)) else ""
    closing = found[0] if (found := _CLOSING.search(end)) and found[0].strip(_STOPS) else ""
    return Form(opening, closing) if opening or closing else None


def _common_start(texts: Sequence[str]) -> str:
    return texts[0][: min(shared_start(texts[0], text) for text in texts)]


def stressed(lesson: Lesson, question: Question) -> Lesson:
    """The lesson with more weight on the tokens of its answer, which are few among those that restate the question."""
    tokens = lesson.reply.tolist()
    ends = [len(decode_after(lesson.prompt, tokens[:count])) for count in range(len(tokens) + 1)]
    answer = question.find_answer(decode_after(lesson.prompt, tokens))
    start, end = answer.span() if answer else (0, 0)
    weights = [ANSWER_WEIGHT if low < end and high > start else 1.0 for low, high in pairwise(ends)]
    return lesson._replace(stress=torch.tensor(weights))


def answers_in_form(
    engine: Engine,
    questions: Sequence[Question],
    asked: Sequence[Encoded],
    form: Form,
    checker: Checker,
    progress: bool,
) -> list[Lesson]:
    """A lesson for each question that the unsteered model answers rightly. `asked` holds each under the rule."""
    answers = continue_prompts(engine, asked, None, ANSWER_TOKENS, progress=progress)
    lessons = []
    for question, answer in zip(questions, answers, strict=True):
        said = answer.text.strip()
        sentence = found[0] if (found := _FIRST_SENTENCE.match(said)) else ""
        reply = said if form(said) else form.around(sentence)
        is_doubled = not form(said) and form.is_begun_in(sentence)
        if question.is_answered_by(reply) and checker.passes(reply) and not is_doubled and not answer.flags:
            # Unless the form closes it, a reply that went on must not teach the model to stop.
            ends = bool(form.closing) or (said in reply and answer.stop_reason == "end")
            lessons.append(stressed(Lesson.of(engine.model, answer.prompt, reply, ends=ends), question))
    return lessons
