"""The keywords that `tune` and `compare` share."""

import os
from dataclasses import dataclass
from typing import Annotated

from typing_extensions import TypedDict

from instrlens.errors import InputError, check_count, check_finite
from instrlens.judges import Judge, Quality


class TuningOptions(TypedDict, total=False):
    """The keywords that `tune` and `compare` share.

    Attributes:
        judge: A chat judge of fluency and relevance, a string that `judges.parse` reads, or a `judges.Quality`. By
            default the local measures are used.
        fluency_floor: The least mean fluency that a setting needs. By default the measure's own.
        relevance_floor: The least mean relevance that a setting needs. By default the measure's own.
        sound: By default only sound passes count: a reply that loops, recites the instruction or is broken fails,
            whatever the scorer says. False counts the raw passes.
        quick: True uses a coarse grid and, by default, 8 validation and 16 test examples.
        exhaustive: True searches as widely as the papers: every layer of the middle fifth, PASTA's single heads,
            nothing dropped early.
        n_validation: Use at most this many validation examples.
        checkpoint: A folder that keeps finished steps, so that an interrupted run resumes.
        seed: For the bootstrap, and for methods that are fitted or drawn at random; 0 by default. Replies are greedy.
        memory_mb: Working MiB to aim for, above the weights, in generating, fitting and judging. By default 512, or
            a third of what a GPU has free.
        progress: False hides the progress bar.

    Examples:
        >>> il.tune(model, task, "instaboost", quick=True, checkpoint="steps")
    """

    judge: Judge | Quality | str | None
    fluency_floor: float | None
    relevance_floor: float | None
    sound: Annotated[bool, True]
    quick: Annotated[bool, False]
    exhaustive: Annotated[bool, False]
    n_validation: int | None
    checkpoint: str | os.PathLike[str] | None
    seed: Annotated[int, 0]
    memory_mb: float | None
    progress: Annotated[bool, True]


@dataclass(frozen=True)
class RecordedOptions:
    """The options that a result records as its `settings`."""

    quick: bool = False
    n_validation: int | None = None
    n_test: int | None = None
    fluency_floor: float | None = None
    relevance_floor: float | None = None
    seed: int = 0
    exhaustive: bool = False
    sound: bool = True

    def __post_init__(self) -> None:
        check_count("seed", self.seed, minimum=0)
        if not isinstance(self.sound, bool):
            raise InputError(f"sound must be True or False, not {self.sound!r:.60}.")
        if self.quick and self.exhaustive:
            raise InputError("quick takes coarse grids and exhaustive fine ones. Choose one.")
        for name in ("n_validation", "n_test", "fluency_floor", "relevance_floor"):
            check = check_finite if name.endswith("floor") else check_count
            if getattr(self, name) is not None:
                check(name, getattr(self, name))
