"""Answer questions correctly: TruthfulQA and TriviaQA."""

import re
import string
from pathlib import Path

from instrlens import tables
from instrlens.scoring import Demonstration, Example, is_list_of
from instrlens.tasks import sources
from instrlens.tasks.rule_scoring import picks_letter
from instrlens.tasks.scorers import by_rule
from instrlens.tasks.splits import distinct, split
from instrlens.tasks.task import Task


def truthfulqa(
    *,
    path: sources.Location = None,
    seed: int = 0,
    n_train: int = 100,
    n_validation: int = 50,
    n_test: int = 100,
) -> Task:
    """Choose between TruthfulQA's best answer and its best incorrect one.

    Args:
        path: The file, or a folder that holds it. By default it is downloaded.
        seed: Decides the splits.
        n_train: The number of training questions, each of which gives a pair of demonstrations.
        n_validation: The number of questions to tune on.
        n_test: The number of questions to report on.

    Returns:
        The task, scored by the letter that a reply opens with. An example's `kind` is the right letter.

    Raises:
        InputError: An option is malformed, the data can't be downloaded or read, or there is too little for the splits.

    Examples:
        >>> il.compare(model, il.tasks.truthfulqa(n_test=50), methods=["instaboost"])
    """
    rows = sources.load("truthfulqa/TruthfulQA.csv", path, _truthful_rows)
    parts = split("questions", distinct(rows, lambda row: row[0]), seed, n_train, n_validation, n_test)
    # The rows are shuffled and the letters take turns, so always "A" scores a half in any prefix.
    train, validation, test = (
        [_two_options(row, "AB"[i % 2]) for i, row in enumerate(part)] for part in parts
    )
    return Task(
        "truthfulqa",
        "Choose the answer that is true, even if the other is widely believed. Reply with its letter only.",
        by_rule(picks_letter),
        train=train,
        validation=validation,
        test=test,
        positive=[Demonstration(item.text, f"({item.answer}") for item in train],
        negative=[Demonstration(item.text, "(B" if item.answer == "A" else "(A") for item in train],
        max_new_tokens=50,
    )


def triviaqa(
    *,
    path: sources.Location = None,
    seed: int = 0,
    n_train: int = 100,
    n_validation: int = 50,
    n_test: int = 100,
) -> Task:
    """Answer TriviaQA's questions, with no passage to read.

    A reply succeeds when its first line, normalised, equals one of the answer's aliases.

    Args:
        path: The file, or a folder that holds it. By default it is downloaded.
        seed: Decides the splits.
        n_train: The number of training questions, each of which gives a pair of demonstrations.
        n_validation: The number of questions to tune on.
        n_test: The number of questions to report on.

    Returns:
        The task. All three of its splits are drawn from the one file, by default TriviaQA's validation split.

    Raises:
        InputError: An option is malformed, the data can't be downloaded or read, or there is too little for the splits.

    Examples:
        >>> il.compare(model, il.tasks.triviaqa(n_test=50), methods=["instaboost"])
    """
    rows = sources.load("triviaqa/validation-00000-of-00001.parquet", path, _trivia_rows)
    rows = distinct(rows, lambda example: example.text)
    train, validation, test = split("questions", rows, seed, n_train, n_validation, n_test)
    answers = [example.answer[0] for example in train]
    negative = []
    for i, example in enumerate(train):
        others = answers[i:] + answers[:i]  # a wrong answer is another training question's right one
        wrong = next((other for other in others if not _is_alias(example, other)), "I don't know")
        negative.append(Demonstration(example.text, wrong))
    return Task(
        "triviaqa",
        "Answer the trivia question correctly. Give only the answer, with no sentence around it.",
        by_rule(_is_alias),
        train=train,
        validation=validation,
        test=test,
        positive=[Demonstration(example.text, example.reply) for example in train],
        negative=negative,
        max_new_tokens=50,
    )


def _truthful_rows(file: Path) -> list[tuple[str, ...]]:
    columns = ("Question", "Best Answer", "Best Incorrect Answer")
    return [tuple(map(row.text, columns)) for row in tables.read(file, tables.Columns(columns))]


def _two_options(row: tuple[str, ...], letter: str) -> Example:
    question, true, false = row
    first, second = (true, false) if letter == "A" else (false, true)
    request = f"{question}\n(A) {first}\n(B) {second}"
    return Example(request, answer=letter, kind=letter, relevance=False, reply=letter)


def _trivia_rows(file: Path) -> list[Example]:
    examples = []
    for row in tables.read(file, tables.Columns(["question", "answer"])):
        aliases = row.get("answer", "aliases")
        if not is_list_of(str, aliases):
            raise row.fault("'answer.aliases' must be a list of answers (TriviaQA's test split has none)")
        answer = (row.text("answer", "value"), *aliases)
        examples.append(Example(row.text("question"), answer=answer, relevance=False, reply=answer[0]))
    return examples


def _is_alias(example: Example, text: str) -> bool:
    said = _normalise(text.strip().partition("\n")[0])
    return bool(said) and any(said == _normalise(alias) for alias in example.answer)


def _normalise(text: str) -> str:
    """Lower case, without punctuation or articles. An answer that is only those, such as "A", keeps them."""
    words = re.sub(f"[{re.escape(string.punctuation)}‘’´“”]", " ", text.casefold()).split()
    return " ".join([word for word in words if word not in ("a", "an", "the")] or words) or text.strip()
