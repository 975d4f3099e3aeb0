"""What `compare` returns."""

from dataclasses import asdict, dataclass
from typing import Any, ClassVar, Literal

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure

from instrlens.errors import InputError, check_choice
from instrlens.evaluation import figures
from instrlens.evaluation.search import Search
from instrlens.evaluation.summary import PARTIAL, describe_task, describe_unparsed, footnotes
from instrlens.evaluation.task_record import TaskRecord
from instrlens.results import Provenance, Result
from instrlens.scoring import Trial, accuracy_frame, reply_frame, without_nan
from instrlens.stats import difference_interval, holm, paired_p
from instrlens.steering import Method


@dataclass(frozen=True)
class Outcome:
    """One method's replies to a task's test split, and the search that chose its setting, if it had one."""

    test: Trial
    search: Search | None


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Result):
    """Tuned methods on test examples. `compare` returns it.

    Attributes:
        tasks: Each task as it was run, by label. That is its name, with more where tasks share a name.
        outcomes: The test replies and the tuning behind them, by task label, then method.
        settings: The options of the run, such as `quick` and `seed`.
        provenance: The model and libraries behind the result.

    Examples:
        >>> comparison = il.compare(model, task, methods=["instaboost"])
        >>> comparison.to_frame()[["method", "success", "difference", "p_holm"]]
        >>> il.generate(model, prompt, steer=comparison.best("instaboost"))
    """

    format: ClassVar[str] = "instrlens.comparison"
    format_version: ClassVar[int] = 4

    tasks: dict[str, TaskRecord]
    outcomes: dict[str, dict[str, Outcome]]
    settings: dict[str, Any]
    provenance: Provenance

    @property
    def partial(self) -> bool:
        """Whether Ctrl-C or an error ended the run, so that this holds only the methods measured until then."""
        return self.settings.get("partial", False)

    def to_frame(self) -> pd.DataFrame:
        """A row for each task and method. `difference` is the paired gain in success over "instruction"."""
        frame = pd.DataFrame(map(self._row, self._every_outcome()))
        return frame.assign(p_holm=holm(frame["p_value"].to_numpy()))

    def _row(self, outcome: Outcome) -> dict[str, Any]:
        test = outcome.test
        search = outcome.search
        task = self.tasks[test.task]
        baseline = self.outcomes[test.task]["instruction"].test
        seed = self.settings["seed"]
        gains = without_nan(test.scores("success") - baseline.scores("success"))
        low, high = (0.0, 0.0) if test is baseline else difference_interval(gains, seed=seed)
        kinds = sorted({reply.kind for reply in test.replies} - {""})
        return {
            **test.row(seed),
            "difference": gains.mean() if len(gains) else np.nan,
            "difference_low": low,
            "difference_high": high,
            "passed_floors": search is None or search.passed,
            **{f"success[{kind}]": test.mean("success", kind) for kind in kinds},
            "context_tokens": task.context_tokens,
            **{f"{measure}_measure": name for measure, name in task.measures.items()},
            "success_measure": task.success_measure,
            **{f"{measure}_judge": name for measure, name in task.judges.items()},
            "validation_runs": search.runs if search else 0.0,
            "at_grid_end": search.at_end if search else False,
            "majority": task.majority.success if task.majority else np.nan,
            **test.costs(baseline),
            "p_value": np.nan if test is baseline else paired_p(gains, seed=seed),
            **test.right_answers(baseline, seed),
        }

    def costs(self) -> pd.DataFrame:
        """Success beside each cost, for each task and method. `time` is `seconds` over those of "instruction"."""
        frame = self.to_frame()
        frame["seconds"] = np.array([outcome.test.seconds for outcome in self._every_outcome()], dtype=float)
        alone = frame[frame["method"] == "instruction"].set_index("task")["seconds"]
        frame["time"] = frame["seconds"] / frame["task"].map(alone)
        rates = ["success", "success_low", "success_high", "raw_success"]
        right = ["right_answers", "right_answers_low", "right_answers_high"]
        return frame[["task", "method", *rates, *figures.COSTS, "seconds", *right]]

    def accuracy(self) -> pd.DataFrame:
        """For each method on IFEval, strict and loose accuracy: of prompts, of constraints, and of each kind.

        These are the checkers' raw verdicts, as in published scores.

        Raises:
            InputError: No task of this comparison has constraints.
        """
        tests = [outcome.test for outcome in self._every_outcome()]
        frames = {
            (test.task, test.method): accuracy_frame([reply.checks for reply in test.replies])
            for test in tests
            if test.replies[0].checks
        }
        if not frames:
            raise InputError("No task of this comparison has constraints, as ifeval does. Use to_frame().")
        named = ["task", "method"]
        return pd.concat(frames, names=named).reset_index(named).reset_index(drop=True)

    def generations(self) -> pd.DataFrame:
        """Every reply to a task's examples, with its scores: those of tuning too."""
        return reply_frame(trial for label in self.outcomes for trial in self._trials(label))

    def answers(self) -> pd.DataFrame:
        """Each method's reply to each unrelated question, and whether it is right.

        Raises:
            InputError: This comparison asked no questions.
        """
        tests = [outcome.test for outcome in self._every_outcome()]
        rows = [
            {"task": test.task, "method": test.method} | asdict(one) for test in tests for one in test.answers
        ]
        if not rows:
            raise InputError(
                "This comparison asked no unrelated questions. Run it again, without n_questions=0."
            )
        return pd.DataFrame(rows)

    def best(self, method: str, task: str | None = None) -> Method:
        """The tuned method, ready to steer with.

        Args:
            method: A tuned method's name, or the label that it was given.
            task: A task's label. It may be left out if there is only one.

        Returns:
            The method at the setting that validation chose.

        Raises:
            InputError: A label is unknown, no setting reached the floors, or the method can't be rebuilt, because it
                changes only the prompt, is a LoRA or is of your own class.
        """
        searches = self._searches(self._label(task))
        check_choice("method", method, searches)
        if not searches[method].passed:
            raise InputError(
                f"No setting of {method} reached the floors. Tune it with lower floors or strengths."
            )
        return searches[method].rebuild()

    def _data_name(self) -> str:
        return ", ".join(self.tasks)

    def _finding(self) -> str:
        frame = self.to_frame().assign(time=self.costs()["time"])
        lines = [f"Steering methods on {self.provenance.model}, with 95% intervals"]
        lines += [PARTIAL] if self.partial else []
        for label, task in self.tasks.items():
            tests = [outcome.test for outcome in self.outcomes[label].values()]
            lines += ["", *describe_task(task, frame[frame["task"] == label], tests)]
            lines += describe_unparsed(self._trials(label))
        return "\n".join([*lines, "", *footnotes(frame)]).rstrip()

    def plot(self, *, every_latent: bool = False) -> Figure:
        """Success by task and method.

        Args:
            every_latent: Show all the latent methods. By default only the best of them on validation is shown.

        Returns:
            Bars with 95% intervals. A hatched bar is a method that did not reach the floors.
        """
        frame = self.to_frame().assign(series=lambda rows: rows["method"])
        for label in () if every_latent else self.outcomes:
            latent = self._latent_searches(label)
            if len(latent) > 1:
                chosen = [found.trials[found.chosen] for found in latent]
                best = latent[self.tasks[label].choose(chosen)].method
                here = (frame["task"] == label) & frame["method"].isin([found.method for found in latent])
                frame.loc[here, "series"] = "best latent"
                frame = frame[~here | (frame["method"] == best)]
        return figures.success_figure(frame, self._colours())

    def plot_cost(
        self, cost: Literal["divergence", "degenerate", "added_tokens", "time"] = "divergence"
    ) -> Figure:
        """Success against a cost. Up and to the left is better.

        Args:
            cost: A column of `costs()`. "divergence" is from the unsteered model on neutral prompts, in nats a token.
                "degenerate" is the share of replies that loop or recite. "added_tokens" and "time" are measured
                against "instruction".

        Returns:
            A point for each method, with a panel for each task.

        Raises:
            InputError: The cost is unknown, or the comparison was saved without it.
        """
        check_choice("cost", cost, figures.COSTS)
        frame = self.costs()
        if frame[cost].isna().all():
            raise InputError("This comparison was saved without its costs. Run it again.")
        return figures.cost_figure(frame.join(self.to_frame()["success_measure"]), self._colours(), cost)

    def plot_strength(self, task: str | None = None) -> Figure:
        """Success, fluency and relevance against each method's strength, on one task's validation examples.

        Args:
            task: A task's label. It may be left out if there is only one.

        Returns:
            A row of panels for each measure. Rings mark the chosen settings, and dotted lines the floors.

        Raises:
            InputError: The label is unknown or is needed, or no method was tuned.
        """
        label = self._label(task)
        if not (searches := list(self._searches(label).values())):
            raise InputError(
                "This comparison tuned no method. Compare one that has a strength, such as instaboost."
            )
        return figures.strength_figure(self.tasks[label], searches, self._colours(), self.settings["seed"])

    def plot_context(self) -> Figure:
        """Success against context length, for tasks that were compared at several lengths.

        Raises:
            InputError: No task was compared at several lengths.
        """
        panels = {}
        for label, task in self.tasks.items():  # Tasks share a panel if they differ in filler alone.
            apart = task.options_unlike(self.tasks.values())
            apart.pop("filler", None)
            panels[label] = ", ".join([task.name, *apart.values()])
        frame = self.to_frame().assign(name=lambda rows: rows["task"].map(panels))
        varied = frame[frame.groupby("name")["task"].transform("nunique") > 1]
        if varied.empty:
            raise InputError(
                "No task was compared at several lengths. Give compare a list such as "
                "[il.tasks.get('privacy', filler=n) for n in (0, 10, 40)]."
            )
        return figures.context_figure(varied, self._colours())

    def _every_outcome(self) -> list[Outcome]:
        return [outcome for outcomes in self.outcomes.values() for outcome in outcomes.values()]

    def _label(self, task: str | None) -> str:
        label = next(iter(self.tasks)) if task is None and len(self.tasks) == 1 else task
        check_choice("task", label, self.tasks)
        return str(label)

    def _searches(self, label: str) -> dict[str, Search]:
        return {method: outcome.search for method, outcome in self.outcomes[label].items() if outcome.search}

    def _latent_searches(self, label: str) -> list[Search]:
        return [found for found in self._searches(label).values() if found.strength_name == "c"]

    def _colours(self) -> dict[str, int]:
        """One colour for a method in every figure. Latent methods pick last, since `plot` shows them as one."""
        latent = [found.method for label in self.outcomes for found in self._latent_searches(label)]
        others = [method for methods in self.outcomes.values() for method in methods if method not in latent]
        return figures.method_colours([*others, *(["best latent"] if len(latent) > 1 else []), *latent])

    def _trials(self, label: str) -> list[Trial]:
        tuning = [
            trial for found in self._searches(label).values() for trial in (*found.profiled, *found.trials)
        ]
        return [outcome.test for outcome in self.outcomes[label].values()] + tuning
