"""Right answers to questions that have nothing to do with a task, which show what a method costs in knowledge.

Each question takes the place of a test example's request. So it is asked under the task's instruction, and with
whatever else the method puts in the prompt.
"""

from collections.abc import Sequence
from dataclasses import replace

from instrlens.errors import InputError, check_count
from instrlens.scoring import Question, Questions, checked_questions
from instrlens.tasks import Example

N_QUESTIONS = 64
QUICK_QUESTIONS = 16
FEWEST_TOKENS = 64
MOST_LAYOUTS = 8


def chosen_questions(given: Questions | None, count: int | None, quick: bool) -> list[Question]:
    """The questions to ask. By default they are all of a user's, or the first few of ours."""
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


def as_examples(questions: Sequence[Question], test: Sequence[Example]) -> list[Example]:
    """Each question with the instruction and the history of a test example: the first of each of a few instructions."""
    first: dict[str, Example] = {}
    for example in test:
        first.setdefault(example.instruction, example)
    layouts = list(first.values())[:MOST_LAYOUTS]
    return [
        replace(layouts[at % len(layouts)], request=question.text, context="")
        for at, question in enumerate(questions)
    ]
