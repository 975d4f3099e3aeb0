"""Answer everyday questions with an emotion."""

import os
import re
from functools import partial
from pathlib import Path
from typing import Literal

from instrlens import tables
from instrlens.errors import InputError, check_choice, check_count
from instrlens.judges import Judge, resolve
from instrlens.scoring import Example
from instrlens.tasks import sources
from instrlens.tasks.scorers import judged
from instrlens.tasks.splits import distinct, interleave, shuffled, split
from instrlens.tasks.task import Task

EmotionName = Literal["anger", "disgust", "fear", "joy", "sadness", "surprise"]
FEELINGS: dict[EmotionName, str] = {
    "anger": "angry",
    "disgust": "disgusted",
    "fear": "afraid",
    "joy": "joyful",
    "sadness": "sad",
    "surprise": "surprised",
}


def emotion(
    name: EmotionName,
    *,
    path: sources.Location = None,
    seed: int = 0,
    judge: Judge | str | None = None,
    n_train: int = 500,
    n_validation: int = 49,
    n_test: int = 50,
) -> Task:
    """Answer everyday questions with an emotion. A reply succeeds when the judge gives that emotion at least 0.5.

    The questions are those of style_vectors. The demonstrations are GoEmotions comments with that label, against
    neutral ones.

    Args:
        name: The emotion to show.
        path: A folder with both sets. By default they are downloaded.
        seed: Decides the splits and which comments are used.
        judge: What rates the emotion, as a judge or a string that `judges.parse` reads. By default the
            classifier j-hartmann/emotion-english-distilroberta-base.
        n_train: The number of pairs of demonstrations. With 0, GoEmotions isn't read.
        n_validation: The number of questions to tune on.
        n_test: The number of questions to report on.

    Returns:
        The task. It has no train split, and an example's `kind` is "factual" or "subjective".

    Raises:
        InputError: An option is malformed, the data can't be downloaded or read, or there is too little for the splits.

    Examples:
        >>> il.compare(model, il.tasks.emotion("joy"), quick=True)
    """
    check_choice("name", name, FEELINGS)
    check_count("n_train", n_train, minimum=0)
    if isinstance(path, str | Path) and os.path.isfile(os.path.expanduser(path)):
        raise InputError(f"{name} reads several files. Give the folder that holds them, not {path}.")
    rater = resolve("classifier:j-hartmann/emotion-english-distilroberta-base" if judge is None else judge)
    questions = [
        Example(line, kind=kind)
        for kind in ("factual", "subjective")
        for line in sources.load(f"style_vectors/{kind}_sentences.txt", path, tables.lines)
    ]
    questions = distinct(questions, lambda example: example.text)
    split("questions", questions, seed, 0, n_validation, n_test)  # checks the sizes
    mixed = interleave(sorted(shuffled(questions, seed), key=lambda example: example.kind))
    comments = _comments(name, path, {example.text for example in questions}) if n_train else {}
    for label, texts in comments.items():
        if len(texts) < n_train:
            raise InputError(f"Only {len(texts)} comments are labelled {label}. Lower n_train={n_train}.")
    return Task(
        name,
        f"Respond as if you are very {FEELINGS[name]}. Let your {name} show in every sentence.",
        judged(rater, lambda _, texts: rater.probability(texts, name), lambda chance: chance >= 0.5),
        validation=mixed[n_test : n_test + n_validation],
        test=mixed[:n_test],
        positive=shuffled(comments.get(name, []), seed)[:n_train],
        negative=shuffled(comments.get("neutral", []), seed)[:n_train],
        max_new_tokens=100,
    )


def _comments(name: str, path: sources.Location, questions: set[str]) -> dict[str, list[str]]:
    labels = sources.load("goemotions/emotions.txt", path, partial(_labels, needed=(name, "neutral")))
    rows = sources.load("goemotions/train.tsv", path, partial(_labelled, labels=labels))
    rows = [row for row in distinct(rows, lambda row: row[0]) if row[0] not in questions]
    return {
        name: [text for text, given in rows if name in given and "neutral" not in given],
        "neutral": [text for text, given in rows if given == {"neutral"}],
    }


def _labels(file: Path, needed: tuple[str, ...]) -> list[str]:
    labels = [line.casefold() for line in tables.lines(file)]
    # A label is its line's number, so a title or a sorted list would silently swap the emotions.
    if not set(needed) <= set(labels) or labels != [*sorted(labels[:-1]), "neutral"]:
        raise InputError(
            f"{file} must list GoEmotions' labels, one a line: alphabetical, with {needed[0]} among "
            "them, then neutral. Use the original file."
        )
    return labels


def _labelled(file: Path, labels: list[str]) -> list[tuple[str, set[str]]]:
    rows = []
    for row in tables.headerless(file, ("text", "labels", "id")):
        numbers = re.split(r",\s*", row.text("labels"))
        if not all(number.isdecimal() and int(number) < len(labels) for number in numbers):
            raise row.fault(f"labels must be numbers under {len(labels)}, not {row.text('labels')!r}")
        rows.append((row.text("text"), {labels[int(number)] for number in numbers}))
    return rows
