"""Finished steps of a comparison, in memory and in a store."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import date
from typing import Any, TypeVar

from instrlens.engine import Lens, adapter_of
from instrlens.models import coarse_arithmetic, of_buffers, of_loaded
from instrlens.prompts import Encoded, template_date
from instrlens.results import Store, digest

T = TypeVar("T")
# Part of every key. Raise it when a step's inputs come to give another value, as with a new way to fit or judge.
STEP_VERSION = 5


class FinishedSteps:
    """Remembers steps in memory and, given a folder, across runs.

    Attributes:
        date: What chat templates print: the user's date, or else that of the first run. It is a part of each key.
    """

    def __init__(self, lens: Lens, folder: str | os.PathLike[str] | None) -> None:
        self.store = None if folder is None else Store(folder)
        model = adapter_of(lens)
        self.model = [] if folder is None else [*of_loaded(model), of_buffers(model), coarse_arithmetic()]
        self.memory: dict[str, Any] = {}
        started = self.step("started", template_date().isoformat)
        self.date = template_date(date.fromisoformat(started))
        self.model.append(self.date.isoformat())

    def step(self, inputs: Any, compute: Callable[[], T]) -> T:
        """What `compute` gives for these `inputs`. Both must be plain JSON values."""
        key = digest([STEP_VERSION, self.model, inputs])
        if key not in self.memory and self.store is not None:
            with suppress(KeyError):
                self.memory[key] = self.store.get(key)
        if key not in self.memory:
            self.memory[key] = compute()
            if self.store is not None:
                self.store.put(key, self.memory[key])
        return self.memory[key]


def prompt_keys(prompts: Iterable[Encoded]) -> list[Any]:
    """Some prompts as the inputs of a step."""
    return [[prompt.tokens.tolist(), repr(prompt.spans)] for prompt in prompts]
