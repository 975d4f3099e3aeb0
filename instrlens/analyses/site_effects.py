"""What `patch_sites` returns."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Float
from plotly.graph_objects import Figure

from instrlens.analyses.base import table_text, tidy_table
from instrlens.analyses.figures import Line
from instrlens.analyses.scaling import ScaledEffects, scaled
from instrlens.errors import InputError
from instrlens.results import add_rings
from instrlens.stats import Values
from instrlens.steering import rank_heads

ROUNDING = 1e-4  # Smaller effects are float32's noise.


@dataclass(frozen=True, eq=False, repr=False)
class SiteEffects(ScaledEffects):
    """How far each head or layer moves the base's answer toward the source's.

    Attributes:
        patched: The metric of each patched run. NaN where none was made.
        estimated: Attribution's estimate of it. Otherwise NaN.

    Examples:
        >>> sites = il.patch_sites(model, dataset)
        >>> sites.effect, sites.top(5)
    """

    format = "instrlens.sites"
    format_version = 2

    patched: Float[np.ndarray, "pair layer *head"]
    estimated: Float[np.ndarray, "pair layer *head"]

    @property
    def effect(self) -> Float[np.ndarray, "layer *head"]:
        """0 is the base and 1 the source. Under attribution it is exact where confirmed, and else the estimate."""
        return scaled(self._best, self.clean)

    @property
    def interval(self) -> tuple[Values, Values]:
        """The effect's 95% bootstrap interval over pairs. NaN with one pair."""
        return self._estimate(self._best).band

    @property
    def estimate(self) -> Float[np.ndarray, "layer *head"]:
        """Attribution's estimate of every effect."""
        return scaled(self.estimated, self.clean)

    @property
    def _best(self) -> Float[np.ndarray, "pair layer *head"]:
        return np.where(np.isnan(self.patched), self.estimated, self.patched)

    def top(self, k: int) -> list[tuple[int, int]]:
        """Choose the heads that move the answer furthest toward the source's.

        Args:
            k: How many heads to give.

        Returns:
            `(layer, head)` pairs, the largest effect first, as `heads=` takes them.

        Raises:
            InputError: The result is not of heads, no head has an effect, or `k` is below 1 or above those measured.

        Examples:
            >>> il.InstABoost(2.0, heads=il.patch_sites(model, dataset).top(5))
        """
        if self.settings["site"] != "head":
            raise InputError(f'This result is of {self.settings["site"]}. For heads, patch site="head".')
        if len(self.clean) and not (abs(self.effect) > ROUNDING).any():
            raise InputError(
                "No head has an effect, so there are none to rank. Patch a span that reaches the prompts' first "
                "difference and, for paths to the logits, holds the last token."
            )
        return rank_heads(self.effect, k)

    def to_frame(self) -> pd.DataFrame:
        """A row for each head or layer. `exact` says whether it was really patched."""
        effect, low, high = self._estimate(self._best)
        exact = np.isfinite(self.patched).any(axis=0)
        axes = dict(zip(("layer", "head"), map(range, exact.shape), strict=False))
        frame = tidy_table(axes, effect=effect, low=low, high=high, exact=exact, estimate=self.estimate)
        return frame.assign(n_pairs=self.n_pairs)

    def _measured_frame(self) -> pd.DataFrame:
        return self.to_frame().dropna(subset="effect")

    def _finding(self) -> str:
        lines = [self._title(), self._describe_source(), *self._describe_scale()]
        frame = self._measured_frame().drop(columns="n_pairs")
        if len(frame):
            shown = frame.sort_values("effect", key=abs, ascending=False, kind="stable").head(8)
            shown = shown if self.settings["method"] == "attribution" else shown.drop(columns="exact")
            lines += [table_text(shown.dropna(axis=1, how="all"))]
        confirmed = frame[frame["exact"]].dropna(subset="estimate")
        if len(confirmed) > 2:
            agreement = confirmed["effect"].corr(confirmed["estimate"], method="spearman")
            lines += [
                f"Among the {len(confirmed)} confirmed cells, the estimate's rank correlation is {agreement:.2f}."
            ]
        return "\n".join(lines + self._describe_pairs())

    def plot(self) -> Figure:
        """A map of heads, or a line over layers. Under attribution, rings mark the confirmed cells."""
        found = self._estimate(self._best)
        is_map = found.value.ndim == 2
        titles = self._title(), self._describe_source()
        if is_map:
            figure = self._head_map(found, "effect", *titles)
        else:
            figure = self._curve_figure([Line("effect", found)], "effect", *titles)
        if self.settings["method"] == "attribution":
            exact = self.to_frame().query("exact")
            notes = [
                f"exact effect: {row.effect:.3g}<br>estimate: {row.estimate:.3g}"
                for row in exact.itertuples()
            ]
            add_rings(figure, exact["layer"], exact["head" if is_map else "effect"], notes, len(found.value))
        return figure

    def _title(self) -> str:
        given = self.settings
        what = f"Effect of each {given['site']} at {self._describe_span()}"
        if receiver := given["receiver"]:
            target = "logits directly" if len(receiver) == 1 else "{2} of {0}.{1}".format(*receiver)
            what += f", on the {target}"
        if given["method"] == "attribution":
            what += f", by {'integrated gradients' if given['steps'] else 'attribution'}"
        return what
