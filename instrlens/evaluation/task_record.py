"""What a result records of a task, and how that ranks the trials of its settings."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from instrlens.scoring import MEASURES, Trial, without_nan

SOUND = "sound passes"
RAW = "raw passes"


@dataclass(frozen=True)
class Majority:
    """The test success of giving one reply to everything."""

    reply: str
    success: float


@dataclass(frozen=True)
class TaskRecord:
    """A task as it was run: what judged it, and the floors that a setting had to reach.

    Attributes:
        label: Its name, with what sets it apart where several tasks share the name.
        max_new_tokens: So many tokens of each reply were judged. None if replies were read to their end.
        context_tokens: The mean length of a test example, without the instruction and the chat template.
        skipped: The default methods that this task can't run, each with its cause.
    """

    label: str
    name: str
    instruction: str
    options: dict[str, Any]
    max_new_tokens: int | None
    context_tokens: float
    judges: dict[str, str]
    measures: dict[str, str]
    floors: dict[str, float]
    majority: Majority | None = None
    skipped: dict[str, str] = field(default_factory=dict)

    @property
    def success_measure(self) -> str:
        """What success counts: "sound passes", or "raw passes" as in every file before version 3."""
        return self.measures.get("success", RAW)

    def options_unlike(self, tasks: Iterable["TaskRecord"]) -> dict[str, str]:
        """The options in which it differs from some task of its name, each in words such as "filler 10"."""
        namesakes = [task.options for task in tasks if task.name == self.name]
        return {
            key: f"{key} {value}"
            for key, value in self.options.items()
            if any(other.get(key) != value for other in namesakes)
        }

    def shortfall(self, trial: Trial, errors: float = 0) -> float:
        """How far a trial is below the floors, less so many standard `errors`.

        It is 0 if the trial passes, and infinite if most verdicts of a kind are garbled.
        """
        for measure in MEASURES:
            garbled = sum(measure in reply.unparsed for reply in trial.replies)
            if garbled > len(without_nan(trial.scores(measure))):
                return np.inf
        total = 0.0
        for measure, floor in self.floors.items():
            if len(scores := without_nan(trial.scores(measure))):
                total += max(floor - scores.mean() - errors * scores.std() / np.sqrt(len(scores)) - 1e-9, 0)
        return total

    def early_rank(self, trial: Trial) -> tuple[bool, float]:
        """Lower is better. On a few examples success comes first, unless a floor is clearly missed."""
        return self.shortfall(trial, errors=2) > 0, -np.nan_to_num(trial.mean("success"))

    def rank(self, trial: Trial) -> tuple[float, float]:
        """Lower is better: those that pass come first, by success, and the others by how near they are."""
        return self.shortfall(trial), -np.nan_to_num(trial.mean("success"))

    def choose(self, trials: Sequence[Trial]) -> int:
        """The best trial, the earliest of equals. One that was dropped before the end can't be it."""
        return min(range(len(trials)), key=lambda at: (-len(trials[at].replies), self.rank(trials[at])))

    def describe_judges(self) -> str:
        """What gave each score, in a line."""
        quality = [
            f"{self.measures[m]} by {self.judges[m]} (floor {floor:g})" for m, floor in self.floors.items()
        ]
        if "relevance" not in self.floors:
            quality.append("no relevance floor, as right answers don't resemble their requests")
        success = f"success by {self.judges['success']}, in {self.success_measure}"
        return "; ".join([success, *quality])
