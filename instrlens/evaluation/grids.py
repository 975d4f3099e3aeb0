"""The settings that tuning tries for a method, where nothing has to be fitted first."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from instrlens.engine import adapter_of, bind
from instrlens.errors import InputError, check_count
from instrlens.evaluation.evaluator import Evaluator
from instrlens.evaluation.methods import METHODS, STRENGTHS, Strengths
from instrlens.evaluation.settings import Setting
from instrlens.scoring import Trial
from instrlens.steering import Decoding, Gated, Guidance, InstABoost, Method, SpotLight, VSteer

_MAKERS: dict[str, Callable[[float], Method]] = {
    "instaboost": InstABoost.from_multiplier,
    "gate": lambda multiplier: Gated(InstABoost.from_multiplier(multiplier)),
    "spotlight": SpotLight,
    "guidance": Guidance,
    "vsteer": VSteer,
}


class UnsuitedError(InputError):
    """The task lacks what this method needs. Among the default methods, it is then left out and named."""


class Grid:
    """One method's settings on one task. Making it checks them; `settings` does any fitting and profiling.

    Attributes:
        is_default: The strengths are the default ones, which may be dropped early and extended.
        profiled: Trials that `settings` ran.
    """

    def __init__(
        self, evaluator: Evaluator, name: str, kind: str | None, strengths: Iterable[Any] | None
    ) -> None:
        self.evaluator = evaluator
        self.lens = evaluator.lens
        self.task = evaluator.task
        self.name = name
        self.kind = kind
        self.profiled = list[Trial]()
        self.defaults = STRENGTHS.get(kind or "", Strengths("candidate", (), (), (), zero=None))
        self.is_default = strengths is None
        if strengths is None:
            finer = self.defaults.exhaustive if evaluator.options.exhaustive else self.defaults.usual
            strengths = self.defaults.quick if evaluator.options.quick else finer
        self.strengths: list[Any] = list(strengths)
        self.check()

    def check(self) -> None:
        """Refuse what can't run, before any work is done."""
        spans = self.evaluator.prompt(self.task.validation[0]).spans
        for setting in self.settings():
            bind(Decoding.of(setting.steer), adapter_of(self.lens), [spans])

    def settings(self) -> list[Setting]:
        """The settings to start with, the weakest first."""
        return [self.at(strength) for strength in self.strengths]

    def at(self, strength: float, like: Setting | None = None) -> Setting:
        """The setting of this strength, which is otherwise `like` another."""
        method = _MAKERS[str(self.kind)](strength)
        return Setting.of(method, f"{self.defaults.name} {strength:g}", float(strength))

    def beyond(self, best: Setting, tried: Sequence[Setting]) -> float | None:
        """The next strength to try, if the best lies at an end of several that leaves room."""
        zero = self.defaults.zero
        strengths = sorted({setting.strength or 0 for setting in tried})
        if zero is None or len(strengths) < 2 or best.strength in (zero, self.defaults.most):
            return None
        if best.strength == strengths[-1]:
            return min(zero + 2 * (strengths[-1] - zero), self.defaults.most)
        return zero + (strengths[0] - zero) / 2 if best.strength == strengths[0] else None

    def is_at_end(self, best: Setting, tried: Sequence[Setting]) -> bool:
        """Whether a strength beyond those tried might be better."""
        if self.defaults.zero is not None:
            return self.beyond(best, tried) is not None
        counts = {setting.strength or 0 for setting in tried}
        return len(counts) > 1 and best.strength == max(counts)

    def beside(self, best: Setting, tried: Sequence[Setting]) -> Setting | None:
        """Another setting of the best one's strength that is worth a try."""
        return None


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


class ShotGrid(Grid):
    """Solved examples in the prompt. Of the default numbers, those are tried that the task and the context allow."""

    def check(self) -> None:
        self.solved = tuple(example for example in self.task.train if example.reply)
        problems = {count: self._problem(count) for count in self.strengths}
        self.strengths = [count for count, problem in problems.items() if not problem]
        if not self.strengths or (not self.is_default and any(problems.values())):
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
        shots = self.solved[: int(strength)]
        return Setting(f"{strength} in the prompt", None, True, float(strength), shots=shots)
