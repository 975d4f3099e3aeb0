"""Choose PASTA's heads by steering one at a time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd
from jaxtyping import Float
from plotly.graph_objects import Figure

from instrlens.engine import Model, adapter_of
from instrlens.errors import InputError, check_count, check_finite
from instrlens.results import Provenance, Result, map_figure, progress_bar
from instrlens.steering.attention import PASTA

Score = Callable[[PASTA], float]


def rank_heads(values: Float[np.ndarray, "layer head"], k: int) -> list[tuple[int, int]]:
    """The `k` heads of highest value, best first. NaN marks a head not measured; ties go to the earlier head."""
    check_count("k", k)
    measured = int(np.isfinite(values).sum())
    if k > measured:
        raise InputError(f"Only {measured} heads were measured. Ask for at most that many, not {k}.")
    return [divmod(int(at), values.shape[1]) for at in np.argsort(-values, axis=None, kind="stable")[:k]]


@dataclass(frozen=True, eq=False, repr=False)
class HeadProfile(Result):
    """Each task's score with PASTA on one head at a time.

    Attributes:
        scores: A table [layer, head] for each task's name. Layers that were passed over, or have no heads, are NaN.
        alpha: PASTA's `alpha` in every trial.
        provenance: The model and the library versions behind it.

    Examples:
        >>> profile = il.profile_heads(model, score)
        >>> il.PASTA(profile.top(8), profile.alpha)
    """

    format: ClassVar[str] = "instrlens.head_profile"

    scores: dict[str, Float[np.ndarray, "layer head"]]
    alpha: float
    provenance: Provenance

    def top(self, k: int, *, task: str | None = None) -> list[tuple[int, int]]:
        """Choose the heads with the best scores.

        Args:
            k: How many of each task's heads to take.
            task: The task to rank by. With several tasks and none named, only heads in every task's best `k` are given.

        Returns:
            At most `k` `(layer, head)` pairs, as `heads=` takes them. They go best first, by the named or first task.

        Raises:
            InputError: The task is unknown, `k` is below 1 or above the heads measured, or the tasks share no head.

        Examples:
            >>> il.PASTA(il.profile_heads(model, score).top(8))
        """
        if task is not None and task not in self.scores:
            raise InputError(f"There is no task {task!r}. Use one of {list(self.scores)}.")
        first, *others = (rank_heads(self.scores[name], k) for name in ([task] if task else self.scores))
        shared = [head for head in first if all(head in best for best in others)]
        if not shared:
            raise InputError(f"No head is among the best {k} of every task. Raise k, or name one task.")
        return shared

    def _finding(self) -> str:
        lines = [f"PASTA head profile of {self.provenance.model}, alpha = {self.alpha}"]
        for task, scores in self.scores.items():
            best = rank_heads(scores, min(5, int(np.isfinite(scores).sum())))
            lines.append(f"{task}: " + ", ".join(f"{head} {scores[head]:.3g}" for head in best))
        return "\n".join(lines)

    def to_frame(self) -> pd.DataFrame:
        """A row for each task and measured head."""
        rows = [
            (task, *at, score) for task, scores in self.scores.items() for at, score in np.ndenumerate(scores)
        ]
        return pd.DataFrame(rows, columns=["task", "layer", "head", "score"]).dropna(ignore_index=True)

    def plot(self) -> Figure:
        """The mean score over tasks."""
        mean = np.mean(list(self.scores.values()), axis=0)
        return map_figure(
            mean, "Score with PASTA on one head", self.provenance.layer_kinds, rows="head", measure="score"
        )


def profile_heads(
    model: Model,
    score: Score | Mapping[str, Score],
    *,
    alpha: float = 0.01,
    top_layers: int | None = None,
    progress: bool = True,
) -> HeadProfile:
    """Score PASTA on each head alone.

    Args:
        model: The model whose heads to try. `score` does the running of it.
        score: A function from a method to its validation score, higher being better; or a mapping with one for each
            task. A lone function's task is named "task".
        alpha: PASTA's factor on attention to the rest of the prompt, above 0 and at most 1.
        top_layers: Score whole layers first, and only the heads of this many best ones. The usual figure is 6.
            None scores every head.
        progress: Whether to show a progress bar once the run has taken two seconds.

    Returns:
        Each task's score for each head. Its `top` chooses heads for `PASTA`.

    Raises:
        InputError: An option is malformed, or `score` gives anything but a finite number.
        ModelError: The model is unsupported.

    Examples:
        >>> def score(method):
        ...     return il.log_prob(model, prompt, "Bonjour", steer=method)[0].total
        >>> il.profile_heads(model, score, top_layers=6).top(8)
    """
    adapter = adapter_of(model)
    scorers = dict(score) if isinstance(score, Mapping) else {"task": score}
    if not scorers or not all(map(callable, scorers.values())):
        raise InputError(
            "score must be a function from a method to a number, or a mapping of task names to them."
        )
    if top_layers is not None:
        check_count("top_layers", top_layers)
    depth = len(adapter.attention_layers)
    kept = min(top_layers or depth, depth)
    total = len(scorers) * (kept * adapter.n_heads + (depth if kept < depth else 0))
    scores = {task: np.full((adapter.n_layers, adapter.n_heads), np.nan) for task in scorers}
    with progress_bar(None, total, "setting", progress) as bar:

        def measure(task: str, method: PASTA) -> float:
            value = scorers[task](method)
            value = value.item() if hasattr(value, "item") else value
            check_finite(f"The score of {method}", value)
            bar.update()
            return value

        for task, found in scores.items():
            layers = adapter.attention_layers
            if kept < depth:
                layers = sorted(layers, key=lambda at: -measure(task, PASTA(None, alpha, layers=at)))[:kept]
            for layer in layers:
                found[layer] = [
                    measure(task, PASTA([(layer, head)], alpha)) for head in range(adapter.n_heads)
                ]
    return HeadProfile(scores, alpha, adapter.provenance())
