"""`screen`: which pairs a model can do.

It is `find_onset`'s first step alone: each pair is prepared and run clean, and nothing is patched.
"""

from dataclasses import asdict, dataclass

import pandas as pd
from plotly.graph_objects import Bar, Figure
from typing_extensions import Unpack

from instrlens.analyses.base import ExperimentResult
from instrlens.analyses.onset_plan import default_spans
from instrlens.engine import Model
from instrlens.errors import check_choice
from instrlens.experiment import (
    SCORINGS,
    Align,
    Drop,
    Options,
    Pairs,
    Scoring,
    TowardSource,
    run,
    with_check_of,
)
from instrlens.keywords import takes_keywords_of
from instrlens.results import colour, short_name, styled
from instrlens.stats import MIN_PAIRS


@dataclass(frozen=True, eq=False, repr=False)
class Screening(ExperimentResult):
    """Which pairs are usable.

    Examples:
        >>> screening = il.screen(model, dataset)
        >>> usable = [dataset[index] for index in screening.pair_indices]
    """

    format = "instrlens.screening"
    format_version = 2

    def to_frame(self) -> pd.DataFrame:
        """A row for each pair that was screened. A usable one has the `reason` "usable"."""
        rows = [Drop(int(index), "usable", "") for index in self.pair_indices] + self.drops
        return pd.DataFrame(map(asdict, rows)).sort_values("index", ignore_index=True)

    def _finding(self) -> str:
        lines = self._describe_pairs(MIN_PAIRS)
        shown = [] if len(lines) > 1 else [f"  pair {drop.index}: {drop.detail}" for drop in self.drops[:3]]
        return "\n".join([self._title(), *lines, *shown])

    def plot(self) -> Figure:
        """How many pairs have each outcome."""
        counts = self.to_frame()["reason"].value_counts()
        bars = Bar(
            x=counts.index.tolist(),
            y=counts.tolist(),
            marker_color=colour(0),
            hovertemplate="outcome: %{x}<br>pairs: %{y}<extra></extra>",
        )
        return styled(Figure(bars), self._title(), yaxis_title="pairs")

    def _title(self) -> str:
        given = self.settings
        return f"{short_name(self.provenance.model)} on {given['dataset']} ({given['scoring']})"


@takes_keywords_of(Options)
def screen(
    model: Model,
    dataset: Pairs,
    *,
    scoring: Scoring = "argmax",
    align: Align | None = None,
    **options: Unpack[Options],
) -> Screening:
    """Run each pair unpatched, and tell which ones `find_onset` would use.

    Args:
        model: The model that answers.
        dataset: One contrast pair or many.
        scoring: "argmax" takes the top token as the answer; "choice" the likelier of the pair's two answers.
        align: "end" or "pad" keeps pairs whose instructions differ in length, as in `find_onset`.
        **options: The keywords that all analyses share, such as `max_pairs`, `steer` and `check`.

    Returns:
        The usable pairs, and what the model said to the others.

    Raises:
        InputError: An option or a pair is malformed.
        ModelError: The model is unsupported, memory runs out, or its logits are not finite.
        Interrupted: On Ctrl-C. It is a `KeyboardInterrupt` that holds the result so far. So does any error.

    Examples:
        >>> il.screen(model, il.datasets.key_value(shots=6, wording="plain"), chat=False)
    """
    check_choice("scoring", scoring, SCORINGS)
    names = default_spans("patching", with_check_of(dataset, options).get("check"))
    return run(
        model,
        dataset,
        [],
        TowardSource(),
        scoring=scoring,
        spans={name: name for name in names},
        aligned=True,
        align=align,
        read=lambda found: Screening(**found.record()),
        **options,
    )
