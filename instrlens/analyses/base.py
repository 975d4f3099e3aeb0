"""What the results of all analyses share: the record of their run, and a curve, a map and a table."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from jaxtyping import Int
from numpy.typing import ArrayLike
from plotly.graph_objects import Figure

from instrlens.analyses.figures import Line, curve_figure
from instrlens.experiment import Drop, Measurements, Span, explain_drops, name_of
from instrlens.results import Provenance, Result, folded, map_figure, mark_kinds, short_name, text_table
from instrlens.stats import Estimate

SHOWN_DROPS = 5


def tidy_table(axes: Mapping[str, Collection[Any]], **columns: ArrayLike) -> pd.DataFrame:
    """A row for each combination of the axes' labels. Each column is an array over those axes, or broadcasts to one."""
    index = pd.MultiIndex.from_product(list(axes.values()), names=list(axes))
    shape = [len(labels) for labels in axes.values()]
    values = {name: np.broadcast_to(column, shape).ravel() for name, column in columns.items()}
    return pd.DataFrame(values, index).reset_index()


def table_text(frame: pd.DataFrame) -> str:
    """A table for a summary."""
    return frame.to_string(index=False, float_format="{:.3f}".format, na_rep="-")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ExperimentResult(Result):
    """What the result of every analysis has. A prompt with its continuation counts as a pair.

    Attributes:
        pair_indices: Each usable pair's place in the dataset, in the order of the result's rows.
        drops: Each pair that was left out, with the model's answer or the token diff.
        settings: The options of the run, as plain values.
        path: "fast", or "plain" if the plain hook loop computed it.
        provenance: The model and the library versions behind it.
        partial: Ctrl-C or an error ended the run, and this holds only what was measured until then.

    Examples:
        >>> result = il.patch_sites(model, dataset)
        >>> result.n_pairs, result.dropped, result.provenance.model
    """

    _unit: ClassVar[str] = "pairs"

    pair_indices: Int[np.ndarray, " pair"]
    drops: list[Drop] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    path: str = ""
    provenance: Provenance
    partial: bool = False

    @property
    def n_pairs(self) -> int:
        """How many pairs were usable."""
        return len(self.pair_indices)

    @property
    def dropped(self) -> dict[str, int]:
        """How many pairs were left out for each reason."""
        return dict(Counter(drop.reason for drop in self.drops))

    def summary(self) -> str:
        first, *rest = super().summary().split("\n")
        note = "Partial result: the run ended early, and these are the pairs measured until then."
        return "\n".join([first, note, *rest] if self.partial else [first, *rest])

    def _describe_pairs(self, fewest: int = 1) -> list[str]:
        """Lines that count the pairs and, with under `fewest` usable ones, show why the others were dropped."""
        causes = ", ".join(f"{count} {reason}" for reason, count in Counter(self.dropped).most_common())
        line = f"Pairs: {self.n_pairs} usable of {self.n_pairs + len(self.drops)} screened"
        lines = [f"{line}; dropped {causes}" if causes else line]
        if self.n_pairs < fewest:
            lines += explain_drops(self.drops, self.settings.get("scoring"))
        return lines

    def _describe_unscreened(self) -> list[str]:
        """Lines for an analysis that seldom drops a pair or is steered, and says so only then."""
        steered = [f"Every run is under {self.settings['steer']}."] if self.settings.get("steer") else []
        return steered + (self._describe_pairs() if self.drops else [])

    def _describe_source(self) -> str:
        """What a title says of where the numbers come from."""
        parts = [
            f"{short_name(self.provenance.model)} on {self.settings['dataset']}",
            "1 pair" if self.n_pairs == 1 else f"{self.n_pairs} pairs",
            self.settings["direction"] == "base_to_source" and "base to source",
            self.settings["steer"] and f"under {self.settings['steer']}",
        ]
        return ", ".join(filter(None, parts))

    @property
    def _count(self) -> str:
        return f"{self._unit}: {self.n_pairs}"

    def _curve_figure(self, lines: Iterable[Line], measure: str, title: str, subtitle: str = "") -> Figure:
        """Some curves over this model's layers."""
        figure = curve_figure(lines, ("layer", measure), self._count, title, subtitle)
        return mark_kinds(figure, self.provenance.layer_kinds)

    def _head_map(self, found: Estimate, measure: str, title: str, subtitle: str = "") -> Figure:
        """A signed value for each head of each layer."""
        kinds = self.provenance.layer_kinds
        about: dict[str, Any] = {"subtitle": subtitle, "band": found.band, "count": self._count}
        return map_figure(found.value, title, kinds, rows="head", measure=measure, signed=True, **about)

    def _data_name(self) -> str:
        return getattr(self, "dataset", "") or self.settings.get("dataset", "")

    def _appendix_html(self, *, is_whole: bool) -> str:
        """The pairs that were left out, each with its token diff or with what the model said."""
        counts = Counter[str]()
        rows = []
        for drop in self.drops:
            counts[drop.reason] += 1
            if is_whole or counts[drop.reason] <= SHOWN_DROPS:
                rows.append((drop.index, drop.reason, drop.detail))
        title = f"Dropped pairs: {len(self.drops)}"
        if len(rows) < len(self.drops):
            title += f". These are the first {SHOWN_DROPS} for each reason, and .drops has all"
        return folded(title, text_table(("pair", "reason", "detail"), rows)) if rows else ""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class AnswerScores(ExperimentResult):
    """What a result has if it says how a change to one span moves the score of each example's own answer.

    Attributes:
        measure: What the score is: "log-probability" for prompts, or "logit difference" for contrast pairs.
        span: The name of the span that was blocked or boosted.
        seed: The seed of the bootstrap.

    Examples:
        >>> il.reader_heads(model, dataset).measure
    """

    _unit: ClassVar[str] = "examples"
    _per_example: ClassVar[str]  # A field with a row for each example.

    measure: str
    span: str
    seed: int

    @classmethod
    def _migrated(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """A file from before its analysis dropped any example has a row for each."""
        return {"pair_indices": np.arange(len(fields.get(cls._per_example, ())))} | fields


def score_record(found: Measurements, span: Span, **settings: Any) -> dict[str, Any]:
    """The fields of `AnswerScores`. There are none without a usable example."""
    found.check_some()
    measure = "logit difference" if found.examples[0].labels else "log-probability"
    seed = found.settings["seed"]
    return {"measure": measure, "span": name_of(span), "seed": seed, **found.record(**settings)}
