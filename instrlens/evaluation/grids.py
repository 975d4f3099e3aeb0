"""The settings that tuning tries for a method, where nothing has to be fitted first."""

from collections.abc import Callable, Sequence
from typing import Any

from instrlens.engine import adapter_of, bind
from instrlens.errors import InputError, check_count
from instrlens.evaluation.dials import DIALS, METHODS, Dial
from instrlens.evaluation.evaluator import Evaluator
from instrlens.evaluation.settings import Setting
from instrlens.evaluation.trials import Trial
from instrlens.steering import Decoding, Gated, Guidance, InstABoost, Method, SpotLight

_MAKERS: dict[str, Callable[[float], Method]] = {
    "instaboost": InstABoost.from_multiplier,
    "gate": lambda multiplier: Gated(InstABoost.from_multiplier(multiplier)),
    "spotlight": SpotLight,
    "guidance": Guidance,
}


class UnsuitedError(InputError):
    """The task lacks what this method needs. Among the default methods, it is then left out and named."""


class Grid:
    """One method's settings on one task. Making it checks them; `settings` does any fitting and profiling.

    Attributes:
        is_ours: The strengths are the default ones, which may be dropped early and extended.
        profiled: Trials that `settings` ran.
    """

    def __init__(
        self, evaluator: Evaluator, name: str, kind: str | None, strengths: Sequence[Any] | None
    ) -> None:
        self.evaluator = evaluator
        self.name = name
        self.kind = kind
        self.profiled = list[Trial]()
        self.dial = DIALS.get(kind or "", Dial("candidate", (), (), (), zero=None))
        options = evaluator.options
        self.is_ours = kind is not None and strengths is None
        ours = (
            self.dial.quick
            if options.quick
            else self.dial.exhaustive
            if options.exhaustive
            else self.dial.usual
        )
        self.strengths: list[Any] = list(ours if strengths is None else strengths)
        self.check()

    def check(self) -> None:
        """Refuse what can't run, before any work is done."""
        spans = self.evaluator.prompt(self.evaluator.task.validation[0]).spans
        for setting in self.settings():
            bind(Decoding.of(setting.steer), adapter_of(self.evaluator.lens), [spans])

    def settings(self) -> list[Setting]:
        """The settings to start with, the weakest first."""
        return [self.at(strength) for strength in self.strengths]

    def at(self, strength: float, like: Setting | None = None) -> Setting:
        """The setting of this strength, which is otherwise `like` another."""
        return Setting.of(
            _MAKERS[str(self.kind)](strength), f"{self.dial.name} {strength:g}", float(strength)
        )

    def is_at_end(self, best: Setting, tried: Sequence[Setting]) -> bool:
        """Whether a strength beyond those tried might be better."""
        return self._further(best, tried) is not None

    def beyond(self, best: Setting, tried: Sequence[Setting]) -> Setting | None:
        """The next setting past the grid's end, if the best lies there."""
        strength = self._further(best, tried)
        return None if strength is None else self.at(strength, best)

    def beside(self, best: Setting, tried: Sequence[Setting]) -> Setting | None:
        """Another setting of the best one's strength that is worth a try."""
        return None

    def _further(self, best: Setting, tried: Sequence[Setting]) -> float | None:
        return self.dial.beyond(best.strength or 0, [setting.strength or 0 for setting in tried])


class CandidateGrid(Grid):
    """The user's own list of method values."""

    def settings(self) -> list[Setting]:
        if not self.strengths or not all(isinstance(method, Method) for method in self.strengths):
            raise InputError(
                f"{self.name} must be one of {', '.join(METHODS)}, or a list of method values to try."
            )
        return [Setting.of(method) for method in self.strengths]


class UntunedGrid(Grid):
    """A baseline with one prompt."""

    def check(self) -> None:
        try:
            self.evaluator.check_room(self.settings()[0])
        except InputError as error:
            raise UnsuitedError(f"{self.name} makes a prompt too long. {error}") from error

    def settings(self) -> list[Setting]:
        return [Setting("", None, self.kind != "none", repeated=self.kind == "repeated")]


class CountedGrid(Grid):
    """A grid of counts, which is never extended."""

    def is_at_end(self, best: Setting, tried: Sequence[Setting]) -> bool:
        counts = {setting.strength or 0 for setting in tried}
        return len(counts) > 1 and best.strength == max(counts)


class ShotGrid(CountedGrid):
    """Solved examples in the prompt. Of the default numbers, those are tried that the task and the context allow."""

    def check(self) -> None:
        self.solved = tuple(example for example in self.evaluator.task.train if example.reply)
        problems = {count: self._problem(count) for count in self.strengths}
        self.strengths = [count for count, problem in problems.items() if not problem]
        if not self.strengths or (not self.is_ours and any(problems.values())):
            raise UnsuitedError(next(filter(None, problems.values())))

    def _problem(self, count: int) -> str | None:
        check_count("The number of examples", count)
        if count > len(self.solved):
            return f"{self.name} needs {count} train examples with a reply=, and the task has {len(self.solved)}."
        try:
            self.evaluator.check_room(self.at(count))
        except InputError as error:
            return f"{self.name} makes a prompt too long, with {count} of them. {error}"
        return None

    def at(self, strength: float, like: Setting | None = None) -> Setting:
        return Setting(
            f"{strength} in the prompt", None, True, float(strength), shots=self.solved[: int(strength)]
        )
