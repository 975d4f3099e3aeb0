"""What `patch_sites` returns."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from jaxtyping import Float
from plotly.graph_objects import Figure

from instrlens.analyses.scaling import describe_run, describe_scale, describe_span, estimate_scaled, scaled
from instrlens.errors import InputError
from instrlens.experiment import ExperimentResult, describe_pairs
from instrlens.results import add_band_line, add_rings, map_figure, mark_kinds, styled
from instrlens.stats import Values
from instrlens.steering import rank_heads

ROUNDING = 1e-4  # Smaller effects are float32's noise.


@dataclass(frozen=True, eq=False, repr=False)
class SiteEffects(ExperimentResult):
    """How far each head or layer moves the base's answer toward the source's.

    Attributes:
        patched: The metric of each patched run. NaN where none was made.
        estimated: Attribution's estimate of it. Otherwise NaN.
        clean: The metric of each base, and of its source.

    Examples:
        >>> sites = il.patch_sites(model, dataset)
        >>> sites.effect, sites.top(5)
    """

    format: ClassVar[str] = "instrlens.sites"
    format_version: ClassVar[int] = 2

    patched: Float[np.ndarray, "pair layer *head"]
    estimated: Float[np.ndarray, "pair layer *head"]
    clean: Float[np.ndarray, "pair 2"]

    @property
    def effect(self) -> Float[np.ndarray, "layer *head"]:
        """0 is the base and 1 the source. Under attribution it is exact where confirmed, and else the estimate."""
        return scaled(self._best, self.clean)

    @property
    def interval(self) -> tuple[Values, Values]:
        """The effect's 95% bootstrap interval over pairs. NaN with one pair."""
        return estimate_scaled(self._best, self.clean, self.settings["seed"]).band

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
        low, high = self.interval
        exact = np.isfinite(self.patched).any(axis=0)
        columns: dict[str, Any] = dict(zip(("layer", "head"), np.indices(exact.shape), strict=False))
        columns |= {
            "effect": self.effect,
            "low": low,
            "high": high,
            "exact": exact,
            "estimate": self.estimate,
        }
        return pd.DataFrame({name: values.ravel() for name, values in columns.items()}).assign(
            n_pairs=len(self.clean)
        )

    def _measured_frame(self) -> pd.DataFrame:
        return self.to_frame().dropna(subset="effect")

    def _finding(self) -> str:
        lines = [self._title(), *describe_scale(self.clean, self.settings)]
        frame = self.to_frame().drop(columns="n_pairs").dropna(subset="effect")
        if len(frame):
            shown = frame.sort_values("effect", key=abs, ascending=False, kind="stable").head(8)
            shown = shown if self.settings["method"] == "attribution" else shown.drop(columns="exact")
            lines += [shown.dropna(axis=1, how="all").to_string(index=False, float_format="{:.3f}".format)]
        confirmed = frame[frame["exact"]].dropna(subset="estimate")
        if len(confirmed) > 2:
            agreement = confirmed["effect"].corr(confirmed["estimate"], method="spearman")
            lines += [
                f"Among the {len(confirmed)} confirmed cells, the estimate's rank correlation is {agreement:.2f}."
            ]
        return "\n".join(lines + describe_pairs(self))

    def plot(self) -> Figure:
        """A map of heads, or a line over layers. Under attribution, rings mark the confirmed cells."""
        effect = self.effect
        frame = self.to_frame()
        title, _, subtitle = self._title().partition("\n")
        band = self.interval if len(self.clean) > 1 else None
        count = f"pairs: {len(self.clean)}"
        kinds = self.provenance.layer_kinds
        if effect.ndim == 2:
            figure = map_figure(
                effect,
                title,
                kinds,
                rows="head",
                measure="effect",
                signed=True,
                subtitle=subtitle,
                band=band,
                count=count,
            )
        else:
            figure = Figure()
            add_band_line(
                figure,
                range(len(effect)),
                effect,
                band,
                name="effect",
                index=0,
                axes=("layer", "effect"),
                count=count,
            )
            mark_kinds(styled(figure, title, subtitle, xaxis_title="layer", yaxis_title="effect"), kinds)
        if self.settings["method"] == "attribution":
            exact = frame[frame["exact"]]
            notes = [
                f"exact effect: {row.effect:.3g}<br>estimate: {row.estimate:.3g}"
                for row in exact.itertuples()
            ]
            add_rings(
                figure, exact["layer"], exact["head" if effect.ndim == 2 else "effect"], notes, len(effect)
            )
        return figure

    def _title(self) -> str:
        given = self.settings
        receiver = self.settings["receiver"]
        what = f"Effect of each {given['site']} at {describe_span(given)}"
        if receiver:
            what += (
                ", on the logits directly"
                if len(receiver) == 1
                else ", on the {2} of {0}.{1}".format(*receiver)
            )
        if given["method"] == "attribution":
            what += f", by {'integrated gradients' if given['steps'] else 'attribution'}"
        return f"{what}\n{describe_run(len(self.clean), given, self.provenance.model)}"
