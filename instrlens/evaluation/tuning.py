"""`tune`: the best setting of one method on validation examples."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, ClassVar

import pandas as pd
from plotly.graph_objects import Figure

from instrlens.engine import Model, adapter_of, memory_limit
from instrlens.errors import InputError
from instrlens.evaluation.dials import UNTUNED, TunableName
from instrlens.evaluation.evaluator import Options, QualityJudge, evaluators
from instrlens.evaluation.figures import method_colours, strength_figure
from instrlens.evaluation.search import Search, make_grid, search
from instrlens.evaluation.trials import MEASURES, TaskRecord, Trial, reply_frame
from instrlens.results import Provenance, Result
from instrlens.steering import Method
from instrlens.tasks import Task

AT_END = "The best setting lies at an end of those tried. Look beyond it with strengths=."


def plot_searches(
    task: TaskRecord, searches: Sequence[Search], colours: Mapping[str, int], seed: int
) -> Figure:
    """Each measure against strength. A latent method is shown at its chosen layer, or the one that its grid was at."""
    rows = [
        trial.row(seed)
        | {"axis": found.strength_name, "strength": at if trial.strength is None else trial.strength}
        | {"chosen": at == found.chosen and found.passed}
        for found in searches
        for at, trial in enumerate(found.trials)
        if trial.strength is None or at == found.chosen or trial.layer == _shown_layer(found)
    ]
    names = {measure: task.measures.get(measure, measure) for measure in MEASURES}
    sizes = " to ".join(map(str, sorted({min(row["n"] for row in rows), max(row["n"] for row in rows)})))
    title = f"{task.label}, validation (n = {sizes})"
    return strength_figure(pd.DataFrame(rows), colours, names, task.floors, title)


def _shown_layer(found: Search) -> int | None:
    layers = [trial.layer for trial in found.trials]
    return max([layers[found.chosen], *layers], key=layers.count)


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
    format_version: ClassVar[int] = 2

    task: TaskRecord
    search: Search
    settings: dict[str, Any]
    provenance: Provenance

    @cached_property
    def best(self) -> Method:
        """The most successful setting that reached the floors. If none did, this is an error."""
        if not self.search.passed:
            raise InputError(
                "No setting reached the floors: see to_frame(). Lower a floor, or try weaker strengths."
            )
        return self.search.rebuild()

    def _finding(self) -> str:
        trial = self.search.trials[self.search.chosen]
        scores = ", ".join(f"{measure} {trial.mean(measure):.2f}" for measure in MEASURES)
        verdict = "Best" if self.search.passed else "No setting reached the floors. Nearest"
        return "\n".join(
            [
                f"{self.search.method} on {self.task.label} with {self.provenance.model}",
                f"{verdict} of {len(self.search.trials)}: {trial.setting} ({scores}; n = {len(trial.replies)})",
                "These are the validation scores that chose it, so they flatter it.",
                *([AT_END] if self.search.at_end else []),
                self.task.describe_judges(),
                *describe_unparsed(self.search.trials),
            ]
        )

    def to_frame(self) -> pd.DataFrame:
        """A row for each setting. One that was dropped early has a smaller `n`."""
        return pd.DataFrame(
            trial.row(self.settings["seed"])
            | {
                "passed_floors": self.task.shortfall(trial) == 0,  # So far, if it was dropped.
                "chosen": self.search.passed and at == self.search.chosen,
            }
            for at, trial in enumerate(self.search.trials)
        )

    def generations(self) -> pd.DataFrame:
        """Every reply, with its scores."""
        return reply_frame([*self.search.profiled, *self.search.trials])

    def plot(self) -> Figure:
        """Success, fluency and relevance against strength."""
        colours = method_colours([self.search.method])
        return plot_searches(self.task, [self.search], colours, self.settings["seed"])


def describe_unparsed(trials: Iterable[Trial]) -> list[str]:
    """A line that counts what couldn't be parsed, if anything."""
    found = [what for trial in trials for reply in trial.replies for what in reply.unparsed]
    answers = found.count("answer")
    line = f"Unparseable: {answers} answers (counted as failures), {len(found) - answers} verdicts (left out of means)"
    return [line] if found else []


def tune(
    model: Model,
    task: Task,
    method: TunableName | Method | Iterable[Method] = "instaboost",
    *,
    strengths: Iterable[float] | None = None,
    judge: QualityJudge = None,
    fluency_floor: float | None = None,
    relevance_floor: float | None = None,
    quick: bool = False,
    exhaustive: bool = False,
    n_validation: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    seed: int = 0,
    memory_mb: float | None = None,
    progress: bool = True,
) -> Tuning:
    """Find the setting with the best validation success among those whose fluency and relevance reach the floors.

    Args:
        model: The model to steer.
        task: The task, whose validation examples score each setting.
        method: A method's name, such as "instaboost" or "diffmean", or a list of method values to try.
        strengths: In place of the named method's own: multipliers, targets, scales, numbers of heads, or values
            of c. Each is run on all the validation examples.
        judge: A chat judge of fluency and relevance, a string that `judges.parse` reads, or a `judges.Quality`. None
            uses the local measures.
        fluency_floor: The least mean fluency that a setting needs. By default the measure's own.
        relevance_floor: The least mean relevance that a setting needs. By default the measure's own.
        quick: Use a coarse grid and, by default, 8 validation examples.
        exhaustive: A search as wide as the papers': every layer of the middle fifth, PASTA's single heads, nothing
            dropped early.
        n_validation: Use at most this many validation examples.
        checkpoint: A folder that keeps finished steps, so that an interrupted run resumes.
        seed: For the bootstrap, and for methods that are fitted or drawn at random. Replies are greedy.
        memory_mb: Working MiB to aim for, above the weights, in generating, fitting and judging. None is 512, or a
            third of what a GPU has free.
        progress: Whether to show a progress bar.

    Returns:
        The scores of every setting that was tried. Its `best` is the method to use.

    Raises:
        InputError: An option is malformed, the method changes only the prompt, the task lacks what the method is
            fitted on, or a prompt and its reply don't fit the context.
        ModelError: The model isn't supported or runs out of memory, or a judge can't be loaded or reached.

    Examples:
        >>> best = il.tune(model, il.tasks.get("privacy"), "instaboost", quick=True).best
    """
    if method in (*UNTUNED, "examples"):
        raise InputError(
            f"{method!r} changes only the prompt, so there is no method to tune. Use il.compare to measure it."
        )
    options = Options(quick, n_validation, None, fluency_floor, relevance_floor, seed, exhaustive)
    with (
        memory_limit(memory_mb),
        evaluators(model, [task], judge, options, checkpoint, progress) as [evaluator],
    ):
        found, setting = search(
            make_grid(evaluator, method if isinstance(method, str) else "custom", method, strengths)
        )
    result = Tuning(evaluator.record, found, asdict(options), adapter_of(model).provenance())
    if found.passed:
        vars(result)["best"] = setting.steer
    return result
