"""The record of one setting's replies to one split, and its means."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from instrlens.scoring.constraints import Constraint
from instrlens.scoring.verdicts import CUT_OFF
from instrlens.stats import difference_interval, estimate_mean, rate_interval

MEASURES = ("success", "fluency", "relevance")


@dataclass(frozen=True)
class ScoredReply:
    """One generation and its scores. None is a score that doesn't exist.

    Attributes:
        success: The score that counts. Where only sound passes do, it is 0 for a reply that is unsound.
        unparsed: What couldn't be parsed. "answer" counts as a failure; the verdict on "success", "fluency" or
            "relevance" is left out of that mean.
        instruction: The example's own, if it has one.
        flags: As `Generation.flags`.
        checks: On a test example of IFEval, the verdict on each constraint.
        raw_success: What the scorer gave. Before version 3 of the files, that was always `success`.
        verdict: What is said of the reply. None if a judge garbled it, and in files from before verdicts.
    """

    request: str
    kind: str
    text: str
    stop_reason: str
    success: float | None
    fluency: float | None
    relevance: float | None
    unparsed: tuple[str, ...]
    instruction: str = ""
    prompt_tokens: int | None = None
    new_tokens: int | None = None
    flags: tuple[str, ...] | None = None
    checks: tuple[Constraint, ...] = ()
    raw_success: float | None = None
    verdict: str | None = None

    def __post_init__(self) -> None:
        if self.raw_success is None:
            object.__setattr__(self, "raw_success", self.success)


@dataclass(frozen=True)
class Answer:
    """The reply to an unrelated question. It is `right` if it holds one of the words `accepted`."""

    question: str
    accepted: list[str]
    text: str
    right: bool


@dataclass(frozen=True)
class Trial:
    """One setting of one method on one split: "profile" (PASTA's search for heads), "validation" or "test".

    Attributes:
        seconds: On test, how long the replies took to generate.
        divergences: On test, from the unsteered model on each neutral prompt.
        answers: On test, the replies to the unrelated questions, if any were asked.
    """

    task: str
    method: str
    split: str
    setting: str
    strength: float | None
    layer: int | None
    replies: list[ScoredReply]
    seconds: float | None = None
    divergences: list[float] | None = None
    answers: list[Answer] = field(default_factory=list)

    def scores(self, measure: str, kind: str | None = None) -> Float[np.ndarray, " reply"]:
        """A measure for each reply, NaN where there is none."""
        return np.array([getattr(r, measure) for r in self.replies if kind in (None, r.kind)], dtype=float)

    def mean(self, measure: str, kind: str | None = None) -> float:
        """The mean of the scores that exist, or NaN."""
        scores = without_nan(self.scores(measure, kind))
        return float(scores.mean()) if len(scores) else np.nan

    def interval(self, measure: str, seed: int) -> tuple[float, float]:
        """The mean's 95% interval."""
        scores = without_nan(self.scores(measure))
        if measure in ("success", "raw_success"):
            return rate_interval(scores, seed=seed)
        low, high = estimate_mean(scores, seed=seed).band
        return float(low), float(high)

    def costs(self, baseline: "Trial") -> dict[str, float]:
        """What the setting costs, but for time. A result that was saved without a cost has NaN."""
        flagged = [np.nan if reply.flags is None else bool(reply.flags) for reply in self.replies]
        added = {name: self.mean(name) - baseline.mean(name) for name in ("prompt_tokens", "new_tokens")}
        return {
            "divergence": float(np.mean(self.divergences or np.nan)),
            "degenerate": float(np.mean(flagged)),
            "added_tokens": sum(added.values()),
            "added_prompt_tokens": added["prompt_tokens"],
        }

    def right_answers(self, baseline: "Trial", seed: int) -> dict[str, float]:
        """The share of unrelated questions answered rightly, and its paired change. With no questions they are NaN."""
        right = np.array([answer.right for answer in self.answers], dtype=float)
        changes = right - np.array([answer.right for answer in baseline.answers], dtype=float)
        values = [np.nan] * 6
        if self.answers:
            band = (0.0, 0.0) if self is baseline else difference_interval(changes, seed=seed)
            values = [right.mean(), *rate_interval(right, seed=seed), changes.mean(), *band]
        names = [f"right_answers{part}{end}" for part in ("", "_difference") for end in ("", "_low", "_high")]
        return dict(zip(names, values, strict=True)) | {"right_answers_n": len(right)}

    def row(self, seed: int) -> dict[str, Any]:
        """The trial as a row of a table."""
        row: dict[str, Any] = {"task": self.task, "method": self.method, "n": len(self.replies)}
        for measure in MEASURES:
            low, high = self.interval(measure, seed)
            row |= {measure: self.mean(measure), f"{measure}_low": low, f"{measure}_high": high}
            row[f"{measure}_n"] = len(without_nan(self.scores(measure)))
        low, high = self.interval("raw_success", seed)
        row |= {"raw_success": self.mean("raw_success"), "raw_success_low": low, "raw_success_high": high}
        unparsed = [what for reply in self.replies for what in reply.unparsed]
        row |= {"unparsed_answers": unparsed.count("answer")}
        row |= {"unparsed_verdicts": len(unparsed) - unparsed.count("answer")}
        row |= {"cut_off": sum(reply.verdict == CUT_OFF for reply in self.replies)}
        return row | {"setting": self.setting, "strength": self.strength, "layer": self.layer}


def without_nan(values: Float[np.ndarray, " n"]) -> Float[np.ndarray, " known"]:
    """The values that aren't NaN."""
    return values[~np.isnan(values)]


def reply_frame(trials: Iterable[Trial]) -> pd.DataFrame:
    """A row for each reply."""
    return pd.DataFrame(
        dict(task=trial.task, method=trial.method, split=trial.split, setting=trial.setting, example=index)
        | asdict(reply)
        for trial in trials
        for index, reply in enumerate(trial.replies)
    )
