"""`tune`: the best setting of one method on validation examples."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, ClassVar

import pandas as pd
from plotly.graph_objects import Figure
from typing_extensions import Unpack

from instrlens.engine import Model, adapter_of
from instrlens.errors import InputError, check_options, keeping_work
from instrlens.evaluation.evaluator import evaluators
from instrlens.evaluation.figures import method_colours, strength_figure
from instrlens.evaluation.methods import UNTUNED, TunableName
from instrlens.evaluation.options import TuningOptions
from instrlens.evaluation.search import Search, make_grid, search, search_so_far
from instrlens.evaluation.summary import AT_END, PARTIAL, SOUND_NOTE, describe_unparsed
from instrlens.evaluation.task_record import SOUND, TaskRecord
from instrlens.keywords import takes_keywords_of
from instrlens.results import Provenance, Result
from instrlens.scoring import MEASURES, Trial, describe_limit, reply_frame
from instrlens.steering import Method
from instrlens.tasks import Task


@dataclass(frozen=True, eq=False, repr=False)
class Tuning(Result):
    """What `tune` returns. `best` is the method to use.

    Attributes:
        task: The task as it was run, with its judges and floors.
        search: Each setting's scored replies, and which setting was chosen.
        settings: The options of the run, such as `quick` and `seed`.
        provenance: The model and libraries behind the result.

    Examples:
        >>> tuning = il.tune(model, task, "instaboost")
        >>> tuning.to_frame()[["setting", "success", "fluency", "chosen"]]
        >>> il.generate(model, prompt, steer=tuning.best)
    """

    format: ClassVar[str] = "instrlens.tuning"
    format_version: ClassVar[int] = 4

    task: TaskRecord
    search: Search
    settings: dict[str, Any]
    provenance: Provenance

    @property
    def partial(self) -> bool:
        """Whether Ctrl-C or an error ended the search, so that this holds only the settings tried until then."""
        return self.settings.get("partial", False)

    @cached_property
    def best(self) -> Method:
        """The most successful setting that reached the floors. If none did, this is an error."""
        if self.partial:
            raise InputError(
                "This search ended early, so it chose no method. See to_frame(), and tune again."
            )
        if not self.search.passed:
            raise InputError(
                "No setting reached the floors: see to_frame(). Lower a floor, or try weaker strengths."
            )
        return self.search.rebuild()

    def _data_name(self) -> str:
        return self.task.label

    def _finding(self) -> str:
        trial = self.search.trials[self.search.chosen]
        is_sound = self.task.success_measure == SOUND
        shown = ("success", "raw_success", "fluency", "relevance") if is_sound else MEASURES
        scores = ", ".join(f"{measure.replace('_', ' ')} {trial.mean(measure):.2f}" for measure in shown)
        verdict = "Best" if self.search.passed else "No setting reached the floors. Nearest"
        lines = [
            f"{self.search.method} on {self.task.label} with {self.provenance.model}",
            *([PARTIAL] if self.partial else []),
            f"{verdict} of {len(self.search.trials)}: {trial.setting} ({scores}; n = {len(trial.replies)})",
            "These are the validation scores that chose it, so they flatter it.",
            *([AT_END] if self.search.at_end else []),
            f"Judged on {describe_limit(self.task.max_new_tokens)}: {self.task.describe_judges()}",
            *([SOUND_NOTE] if is_sound else []),
        ]
        return "\n".join(lines + describe_unparsed(self.search.trials))

    def to_frame(self) -> pd.DataFrame:
        """A row for each setting. One that was dropped early has a smaller `n`."""
        return pd.DataFrame(
            trial.row(self.settings["seed"])
            | {
                "passed_floors": self.task.shortfall(trial) == 0,  # So far, if it was dropped.
                "chosen": self.search.passed and not self.partial and at == self.search.chosen,
                "success_measure": self.task.success_measure,
            }
            for at, trial in enumerate(self.search.trials)
        )

    def generations(self) -> pd.DataFrame:
        """Every reply, with its scores."""
        return reply_frame([*self.search.profiled, *self.search.trials])

    def plot(self) -> Figure:
        """Success, fluency and relevance against strength."""
        colours = method_colours([self.search.method])
        return strength_figure(self.task, [self.search], colours, self.settings["seed"])


@takes_keywords_of(TuningOptions)
def tune(
    model: Model,
    task: Task,
    method: TunableName | Method | Iterable[Method] = "instaboost",
    *,
    strengths: Iterable[float] | None = None,
    **options: Unpack[TuningOptions],
) -> Tuning:
    """Find the setting with the best validation success among those whose fluency and relevance reach the floors.

    Args:
        model: The model to steer.
        task: The task, whose validation examples score each setting.
        method: A method's name, such as "instaboost" or "diffmean", or a list of method values to try.
        strengths: In place of the named method's own: multipliers, targets, scales, numbers of heads, or values
            of c. Each is run on all the validation examples.
        **options: The keywords of `TuningOptions`: `judge`, `fluency_floor`, `relevance_floor`, `sound`,
            `quick`, `exhaustive`, `n_validation`, `checkpoint`, `seed`, `memory_mb` and `progress`.

    Returns:
        The scores of every setting that was tried. Its `best` is the method to use.

    Raises:
        InputError: An option is malformed, the method changes only the prompt or is "lora", the task lacks what the
            method is fitted on, or a prompt and its reply don't fit the context.
        FitError: The fit of a "headboost" or a "kvboost" learnt nothing.
        ModelError: The model isn't supported or runs out of memory, or a judge can't be loaded or reached.
        Interrupted: On Ctrl-C. It is a `KeyboardInterrupt` that holds the settings so far. So does any error.

    Examples:
        >>> best = il.tune(model, il.tasks.get("privacy"), "instaboost", quick=True).best
    """
    check_options(options, TuningOptions)
    if method in (*UNTUNED, "examples"):
        raise InputError(
            f"{method!r} changes only the prompt, so there is no method to tune. Use il.compare to measure it."
        )
    if method == "lora":
        raise InputError(
            "'lora' changes the weights, so there is no method to tune. Use il.compare to measure it."
        )
    name = method if isinstance(method, str) else "custom"
    trials: list[Trial] = []
    with evaluators(model, [task], **options) as [evaluator]:
        grid = make_grid(evaluator, name, method, strengths)
        settings = asdict(evaluator.options)
        provenance = adapter_of(model).provenance()

        def partial_result() -> Tuning | None:
            if not trials:
                return None
            return Tuning(
                evaluator.record, search_so_far(grid, trials), settings | {"partial": True}, provenance
            )

        with keeping_work(trials, "settings", partial_result):
            found, setting = search(grid, trials)
    result = Tuning(evaluator.record, found, settings, provenance)
    if found.passed:
        vars(result)["best"] = setting.steer
    return result
