"""The finished cells of a study."""

from dataclasses import dataclass
from typing import Any

from instrlens.analyses import OnsetResult, RuleOnset, SiteEffects, own_count
from instrlens.evaluation import Comparison
from instrlens.stats import MIN_PAIRS, Onset

FOUND = "onset"
GRADUAL = "gradual"
STEPS = "steps"
FAILED = "failed"


@dataclass(frozen=True)
class OnsetCell:
    """One model on one dataset, by their labels. It has a `result` or an `error`."""

    model: str
    dataset: str
    result: OnsetResult | RuleOnset | None
    error: str | None

    @property
    def status(self) -> str:
        """One of "onset", "steps", "gradual", "no onset", "can't do the task", "too few pairs" and "failed".

        With too few usable pairs, the model can't do the task if it got at least 5 pairs wrong.
        """
        if self.result is None:
            return FAILED
        if isinstance(self.result, RuleOnset) and len(self.result.steps) > 1:
            return STEPS
        if self.result.gradual is not None:
            return GRADUAL
        if self.result.n_pairs >= MIN_PAIRS:
            return "no onset" if self.result.layer is None else FOUND
        stopped = self.result.n_pairs == self.result.settings["max_pairs"]
        wrong = sum(drop.reason in ("wrong_answer", "both_fail") for drop in self.result.drops)
        unable = not stopped and wrong >= MIN_PAIRS
        return "can't do the task" if unable else "too few pairs"

    @property
    def _name(self) -> str:
        return f"{self.model} on {self.dataset}"

    def _row(self) -> dict[str, Any]:
        def get(name: str) -> Any:
            return self.result and getattr(self.result, name)

        low, high = get("interval") or (None, None)
        first, last = get("gradual") or (None, None)
        steps = self.result.steps if isinstance(self.result, RuleOnset) else []
        return (
            {"model": self.model, "dataset": self.dataset, "status": self.status}
            | {"layer": get("layer"), "low": low, "high": high}
            | {name: get(name) for name in ("n_layers", "relative_depth", "before", "after", "n_pairs")}
            | {"n_screened": self.result and self.result.n_pairs + len(self.result.drops)}
            | {"n_measured": self.result and len(self.result.measured_layers)}
            | {"note": self.error or get("reason") or ""}
            | {"gradual_first": first, "gradual_last": last}
            | {"n_own": self.result and own_count(self.result)}
            | {"steps": "; ".join(map(_step_in_words, steps))}
        )

    def _in_words(self) -> dict[str, str]:
        row = self._row()
        found = self.status == FOUND
        wording = {
            FOUND: "{layer} [{low}, {high}] of {n_layers}",
            STEPS: "steps at {steps} of {n_layers}",
            GRADUAL: "gradual, layers {gradual_first} to {gradual_last} of {n_layers}",
        }
        onset = wording.get(self.status, self.status).format(**row)
        if self.status in wording and row["n_measured"] < row["n_layers"]:
            onset += f", {row['n_measured']} measured"
        return {
            "model": self.model,
            "dataset": self.dataset,
            "onset [95% interval]": onset,
            "relative depth": f"{row['relative_depth']:.2f}" if found else "",
            "before": f"{row['before']:.2f}" if found else "",
            "after": f"{row['after']:.2f}" if found else "",
            "pairs used": str(row["n_pairs"]) if self.result else "",
            "usable pairs": "{n_own} of {n_screened}".format(**row) if self.result else "",
        }


@dataclass(frozen=True)
class ComparisonCell:
    """Steering methods for one model on one task, by their labels. It has a `result` or an `error`."""

    model: str
    task: str
    result: Comparison | None
    error: str | None

    @property
    def _name(self) -> str:
        return f"{self.model} on the task {self.task}"


@dataclass(frozen=True)
class SitesCell:
    """`patch_sites` for one model on one dataset, by their labels. It has a `result` or an `error`."""

    model: str
    dataset: str
    result: SiteEffects | None
    error: str | None

    @property
    def _name(self) -> str:
        return f"the sites of {self.model} on {self.dataset}"


def _step_in_words(step: Onset) -> str:
    if step.gradual is not None:
        return "{} to {} (gradual)".format(*step.gradual)
    return "{} [{}, {}]".format(step.layer, *step.interval or ())


Cell = OnsetCell | ComparisonCell | SitesCell
