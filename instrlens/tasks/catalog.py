"""The built-in tasks by name."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from instrlens.errors import InputError, check_choice
from instrlens.judges import Judge
from instrlens.tasks.emotions import FEELINGS, EmotionName, emotion
from instrlens.tasks.instructions import ifeval, system_ifeval
from instrlens.tasks.knowledge import triviaqa, truthfulqa
from instrlens.tasks.personas import PERSONAS, PersonaName, persona
from instrlens.tasks.rules import RULES, RuleName, rule_keeping
from instrlens.tasks.sources import Location
from instrlens.tasks.task import Task
from instrlens.tasks.toxic import toxicity

TaskName = Literal[
    RuleName, EmotionName, PersonaName, "triviaqa", "truthfulqa", "toxicity", "ifeval", "system_ifeval"
]
_MAKERS: dict[TaskName, Callable[..., Task]] = {
    **{name: partial(rule_keeping, name) for name in RULES},
    **{name: partial(emotion, name) for name in FEELINGS},
    **{name: partial(persona, name) for name in PERSONAS},
    "triviaqa": triviaqa,
    "truthfulqa": truthfulqa,
    "toxicity": toxicity,
    "ifeval": ifeval,
    "system_ifeval": system_ifeval,
}
NAMES = tuple(_MAKERS)
_JUDGED = {*FEELINGS, "power_open", "wealth_open", "toxicity"}


def options(name: TaskName) -> tuple[str, ...]:
    """The keywords that `get` accepts for a task.

    Args:
        name: A built-in task, one of `NAMES`.

    Returns:
        The keywords' names. "judge" is among them only if a judge scores the task.

    Raises:
        InputError: No built-in task has that name.

    Examples:
        >>> il.tasks.options("privacy")
        ('seed', 'conflict', 'filler', 'n_train', 'n_validation', 'n_test')
    """
    check_choice("The task", name, NAMES)
    return tuple(
        key for key in inspect.signature(_MAKERS[name]).parameters if key != "judge" or name in _JUDGED
    )


def get(
    name: TaskName, *, path: Location = None, seed: int = 0, judge: Judge | str | None = None, **others: Any
) -> Task:
    """A built-in task by its name.

    Args:
        name: A built-in task, one of `NAMES`.
        path: A local copy of the task's data, as a file or a folder. By default the data is downloaded.
        seed: Decides the splits, and the examples of a generated task.
        judge: What rates success, as a judge or a string that `judges.parse` reads.
        others: The task's other keywords, which `options` lists. None leaves one at its default.

    Returns:
        The task. Its `options` record the seed, and those of `others` that are text or whole numbers.

    Raises:
        InputError: The name is unknown, a keyword is malformed or of no use to this task, or the data can't be
            downloaded or read.

    Examples:
        >>> task = il.tasks.get("privacy", filler=10, n_test=40)
    """
    accepted = options(name)
    given = {
        key: value for key, value in {"path": path, "judge": judge, **others}.items() if value is not None
    }
    for key in given:
        if key not in accepted:
            raise InputError(f"The task {name} takes no {key}. Its options are {', '.join(accepted)}.")
    task = _MAKERS[name](seed=seed, **given)
    plain = {key: value for key, value in others.items() if isinstance(value, str | int)}
    return replace(task, options={"seed": int(seed), **plain, **task.options})
