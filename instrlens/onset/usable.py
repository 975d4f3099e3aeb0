"""`screen`: which pairs a model can do, with no sweep."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from jaxtyping import Int
from plotly.graph_objects import Bar, Figure

from instrlens.datasets import ContrastPair
from instrlens.engine import Model
from instrlens.engine.edits import Steering
from instrlens.engine.running import running
from instrlens.onset import screening
from instrlens.onset.pairs import Drop, templated
from instrlens.onset.plan import Align, Plan, Scoring
from instrlens.onset.result import describe_pairs, short_name
from instrlens.results import Provenance, Result
from instrlens.results.style import colour, styled


@dataclass(frozen=True, eq=False, repr=False)
class Screening(Result):
    """Which pairs are usable.

    Attributes:
        pair_indices: Each usable pair's place in the dataset.
        drops: Each pair that isn't, with what the model said or the token diff.
        settings: The options of the run, as plain values.
        provenance: The model and the library versions behind it.

    Examples:
        >>> screening = il.screen(model, dataset)
        >>> usable = [dataset[index] for index in screening.pair_indices]
    """

    format: ClassVar[str] = "instrlens.screening"

    pair_indices: Int[np.ndarray, " pair"]
    drops: list[Drop]
    settings: dict[str, Any]
    provenance: Provenance

    @property
    def n_pairs(self) -> int:
        """How many pairs are usable."""
        return len(self.pair_indices)

    def to_frame(self) -> pd.DataFrame:
        """A row for each pair that was screened. A usable one has the `reason` "usable"."""
        rows = [Drop(int(index), "usable", "") for index in self.pair_indices] + self.drops
        return pd.DataFrame(map(asdict, rows)).sort_values("index", ignore_index=True)

    def _finding(self) -> str:
        lines = describe_pairs(self.n_pairs, self.drops, self.settings["scoring"])
        shown = [] if len(lines) > 1 else [f"  pair {drop.index}: {drop.detail}" for drop in self.drops[:3]]
        return "\n".join([self._title(), *lines, *shown])

    def plot(self) -> Figure:
        """How many pairs have each outcome."""
        counts = self.to_frame()["reason"].value_counts()
        bars = Bar(x=counts.index.tolist(), y=counts.tolist(), marker_color=colour(0))
        return styled(Figure(bars), self._title(), yaxis_title="pairs")

    def _title(self) -> str:
        return (
            f"{short_name(self.provenance.model)} on {self.settings['dataset']} ({self.settings['scoring']})"
        )


def screen(
    model: Model,
    dataset: ContrastPair | Iterable[ContrastPair],
    *,
    scoring: Scoring = "argmax",
    max_pairs: int | None = None,
    steer: Steering | None = None,
    align: Align | None = None,
    chat: bool | None = None,
    fast: bool = True,
    memory_mb: float | None = None,
    progress: bool = True,
) -> Screening:
    """Run each pair unpatched, and tell which ones `find_onset` would use.

    Args:
        model: The model that answers.
        dataset: One contrast pair or many.
        scoring: "argmax" takes the top token as the answer; "choice" the likelier of the pair's two answers.
        max_pairs: Stop once this many pairs are usable. None screens them all.
        steer: A steering method to apply in every run.
        align: "pad" keeps pairs whose instructions differ in length, as in `find_onset`.
        chat: Whether to use the chat template. None uses it if there is one.
        fast: False runs the plain hook loop. So does a model on which the fast path can't be exact, with a warning.
        memory_mb: Working MiB to aim for, above the weights. None is 512, or a third of what a GPU has free.
        progress: Whether to show a progress bar once the run has taken two seconds.

    Returns:
        The usable pairs, and what the model said to the others.

    Raises:
        InputError: An option or a pair is malformed.
        ModelError: The model is unsupported, memory runs out, or its logits are not finite.

    Examples:
        >>> il.screen(model, il.datasets.key_value(shots=6, wording="plain"), chat=False)
    """
    plan = Plan.checked(
        spans=None,
        layers=None,
        scoring=scoring,
        direction="source_to_base",
        method="patching",
        align=align,
        chat=chat,
    )
    dataset = [dataset] if isinstance(dataset, ContrastPair) else dataset
    with running(model, fast=fast, memory_mb=memory_mb) as engine:
        prepared, check = plan.prepare(engine.model.encoder(chat), dataset), screening.AnswerCheck(scoring)
        options: dict[str, Any] = {"steer": steer, "max_pairs": max_pairs, "progress": progress}
        found = list(screening.screen(engine, prepared, check, lambda batch: batch.usable, **options))
    settings = {
        "dataset": str(getattr(dataset, "name", None) or "custom"),
        "scoring": scoring,
        "align": align,
    }
    return Screening(
        np.array([one[0].index for one in found if not isinstance(one, Drop)], dtype=np.int64),
        [one for one in found if isinstance(one, Drop)],
        settings | {"max_pairs": max_pairs, "chat": templated(prepared), "steer": steer and repr(steer)},
        engine.model.provenance(),
    )
