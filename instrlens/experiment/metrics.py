"""What analyses measure of a run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from instrlens.datasets import ContrastPair
from instrlens.engine import PatchBranch, Variant
from instrlens.errors import InputError
from instrlens.experiment.batch import Branch, CleanBatch, Logits, Metric
from instrlens.experiment.examples import Prepared
from instrlens.experiment.interventions import BASE, SOURCE
from instrlens.experiment.labels import margin
from instrlens.experiment.replies import NEITHER
from instrlens.experiment.scoring import score_branches
from instrlens.steering import token_log_probs

PairFunction = Callable[[Float[Tensor, " vocab"], ContrastPair], Float[Tensor, ""] | float]


class OwnAnswer(Metric):
    """How well a prompt is answered: its continuation's log-probability or, in a pair, its answer's lead in logits."""

    scores_replies = True

    def __call__(self, logits: Logits, example: Prepared, side: int) -> Float[Tensor, " run"]:
        if example.continuation is not None:
            return token_log_probs(logits, example.scored).sum(dim=-1)
        return margin(logits[:, -1], example.labels[side], example.labels[1 - side])


class NextLogits(Metric):
    """The logits of the next token."""

    reads_answers = False

    def __call__(self, logits: Logits, example: Prepared, side: int) -> Float[Tensor, "run vocab"]:
        return logits[:, -1]


class TopTokens(NextLogits):
    """The top token at the prompt's end, and along any continuation."""

    def __call__(self, logits: Logits, example: Prepared, side: int) -> Int[Tensor, "run keep"]:
        return logits.argmax(dim=-1)


class TowardSource(Metric):
    """The source's answer minus the base's, in logits. Without answers, how unlikely the base's reply is, in nats."""

    scores_replies = True

    def __call__(self, logits: Logits, example: Prepared, side: int) -> Float[Tensor, " run"]:
        if example.continuation is not None:
            return -token_log_probs(logits, example.scored).sum(dim=-1)
        return margin(logits[:, -1], example.labels[SOURCE], example.labels[BASE])


@dataclass(frozen=True)
class UsersMetric(Metric):
    """The user's `function` of the logits at a prompt's last token, and of its pair."""

    function: Callable[..., Any]

    reads_answers = False
    scores_replies = True

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise InputError(f"metric must be a function of (logits, pair), not {self.function!r}.")

    def __call__(self, logits: Logits, example: Prepared, side: int) -> Float[Tensor, " run"]:
        values = torch.stack([_number(self.function(row, example.pair)) for row in logits[:, 0].float()])
        if not values.isfinite().all():
            raise InputError(
                f"Pair {example.index}: the metric gave NaN or infinity. Make it finite on any logits."
            )
        return values


def _number(value: Any) -> Float[Tensor, ""]:
    if not isinstance(value, Tensor | float | int | np.number) or torch.as_tensor(value).numel() != 1:
        raise InputError(f"metric must return one number for a run's last logits [vocab], not {value!r:.80}.")
    return torch.as_tensor(value).reshape(()).float().cpu()


@dataclass(frozen=True)
class Flips(TowardSource):
    """Three values from a run's greedy reply: whether it flipped, by what margin, and if it is neither answer.

    A patched run flips if it gives the source's answer, and any other run if it loses its own.
    """

    scoring: str = "argmax"

    names = ("flips", "logit_diff", "neither")
    scores_replies = False

    def of_branches(
        self, batch: CleanBatch, branches: Sequence[Branch], variants: Sequence[Variant]
    ) -> Sequence[Float[Tensor, "variant 3"]]:
        is_patched = isinstance(branches[0].run, PatchBranch)
        wanted = [(batch.examples[at].labels, SOURCE if is_patched else side) for at, side, _ in branches]
        labels = [(both[side], both[1 - side]) for both, side in wanted]
        runs = [branch.run for branch in branches]
        answers, margins = score_branches(batch.runs, runs, variants, labels, self.scoring)
        flips = [answers == 0, margins] if is_patched else [answers != 0, -margins]
        return list(torch.stack([*flips, answers == NEITHER], dim=-1))

    def of_example(self, values: Float[Tensor, "prompt variant 3"]) -> Float[Tensor, "variant 3"]:
        """A pair counts as its worse prompt does."""
        return values.amax(dim=0)


@dataclass(frozen=True)
class WhichAnswer(TowardSource):
    """The place among its example's labels of the answer that a run's greedy reply gives, or `NEITHER`."""

    scoring: str = "argmax"

    scores_replies = False

    def of_branches(
        self, batch: CleanBatch, branches: Sequence[Branch], variants: Sequence[Variant]
    ) -> Sequence[Int[Tensor, " variant"]]:
        labels = [batch.examples[branch.example].labels for branch in branches]
        runs = [branch.run for branch in branches]
        answers, _ = score_branches(batch.runs, runs, variants, labels, self.scoring)
        return list(answers)
