"""The one training loop: Adam on the loss of some replies, in parts that fit the budget of memory."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from instrlens.engine import Edits, Engine, backward_bytes
from instrlens.errors import ModelError
from instrlens.fitting.rows import TrainingRow
from instrlens.steering import reply_logits

BATCH = 8  # Replies in a step. Half as many preserved ones come with them.
BODY_WEIGHT = 20.0  # A reply has far more tokens of its own than of the rule's.
EARLY_WEIGHT = 1.0  # Any sentence may be taken for the last, so small chances of closing early add up.
LEAST_REST = 1e-6  # A smaller probability is lost in rounding.
Parameter = Float[Tensor, "..."]


@dataclass(frozen=True)
class Trainer:
    """Trains `parameters`, which act through the model's modules or through the `edits` of some rows.

    The loss is the taught tokens' negative log-probability, plus `preserve_weight` times the divergence from the
    unedited model: along the preserved replies, and `BODY_WEIGHT` times along the others. Each is a weighted mean.
    A row with a closing adds `EARLY_WEIGHT` times the negative log-probability of never closing before its end.
    """

    engine: Engine
    parameters: Sequence[Parameter]
    edits: Callable[[Sequence[TrainingRow]], Edits] = lambda _: Edits()
    preserve_weight: float = 1.0
    sparsity: float = 0.0
    max_norm: float | None = None  # Of a step's gradient.

    def steps(
        self, rows: Sequence[TrainingRow], rates: Iterable[float], rng: random.Random
    ) -> Iterator[float]:
        """Take an Adam step at each of the learning rates, and yield its loss."""
        adam = torch.optim.Adam(self.parameters)
        targets = _batches([row for row in rows if not row.preserved], BATCH, rng)
        preserved = _batches([row for row in rows if row.preserved], BATCH // 2, rng)
        for rate in rates:
            with torch.enable_grad():
                loss = self.loss(next(targets) + next(preserved))
            if self.max_norm is not None:
                torch.nn.utils.clip_grad_norm_(self.parameters, self.max_norm)
            adam.param_groups[0]["lr"] = rate
            adam.step()
            for parameter in self.parameters if self.sparsity else ():
                _shrink(parameter, adam, self.sparsity)
            yield loss

    def loss(self, rows: Sequence[TrainingRow]) -> float:
        """The loss of some rows. If gradients are on, each parameter gets its own."""
        rows = sorted(rows, key=lambda row: row.n_tokens)
        total_weight = sum(float(row.weights.sum()) for row in rows) or 1.0
        own_weights = defaultdict[bool, float](float)
        for row in rows:
            own_weights[row.preserved] += 0 if row.own is None else float(row.own.weights.sum())
        gradients = [torch.zeros_like(parameter) for parameter in self.parameters]

        def run(some: Sequence[int], _prefix: object) -> list[float]:
            part = [rows[at] for at in some]
            steered = reply_logits(self.engine, [(row.prompt, row.reply) for row in part], self.edits(part))
            loss = torch.zeros(())
            for row, logits in zip(part, steered, strict=True):
                log_probs = logits.float().log_softmax(dim=-1)
                found = log_probs[torch.arange(len(row.reply)), row.reply].cpu()
                loss = loss - (row.weights * found).sum() / total_weight
                if row.own is not None:
                    places = (row.weights == 0).nonzero()
                    moved = _divergence(row.own.log_probs, log_probs[places, row.own.tokens].cpu())
                    weight = self.preserve_weight * (1 if row.preserved else BODY_WEIGHT)
                    loss = loss + weight * (row.own.weights / own_weights[row.preserved] * moved).sum()
                if row.closing is not None:
                    goes_on = (row.weights == 0) & (row.reply != row.closing)
                    closes = log_probs[:, row.closing].cpu()[goes_on].exp()
                    loss = loss - EARLY_WEIGHT * (1 - closes).clamp(min=LEAST_REST).log().sum() / len(rows)
            if loss.requires_grad:
                # Not `backward`: a part that runs out of memory is tried again, and must have added nothing.
                added = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
                for gradient, more in zip(gradients, added, strict=True):
                    gradient += more
            return [float(loss.detach()) / len(some)] * len(some)

        costs = [
            self.engine.cost(cached=row.n_tokens, logits=4 * len(row.reply))
            + (backward_bytes(self.engine.model, row.n_tokens) if torch.is_grad_enabled() else 0)
            for row in rows
        ]
        loss = sum(self.engine.batches(costs, run))
        if not math.isfinite(loss + float(torch.nn.utils.get_total_norm(gradients))):
            raise ModelError(
                f"The loss or its gradient is not finite in {self.engine.model.dtype}. Load the model with "
                "dtype='float32' or 'bfloat16', or lower learning_rate."
            )
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            parameter.grad = gradient
        return loss


def _divergence(own: Float[Tensor, "pos top"], steered: Float[Tensor, "pos top"]) -> Float[Tensor, " pos"]:
    """KL(own ‖ steered), from the log-probabilities of a few tokens. All the other tokens count as one."""
    own_rest, steered_rest = ((1 - side.exp().sum(dim=-1)).clamp(min=LEAST_REST) for side in (own, steered))
    return (own.exp() * (own - steered)).sum(dim=-1) + own_rest * (own_rest / steered_rest).log()


def _batches(rows: Sequence[TrainingRow], size: int, rng: random.Random) -> Iterator[list[TrainingRow]]:
    """Full batches without end, from one shuffle after another."""
    size = min(size, len(rows))
    waiting = list[TrainingRow]()
    while True:
        if len(waiting) < size:
            waiting += rng.sample(rows, len(rows))
        yield waiting[:size]
        del waiting[:size]


def _shrink(parameter: Parameter, adam: torch.optim.Adam, sparsity: float) -> None:
    """The step of the penalty on absolute values, scaled as Adam scales each entry's. It stops at 0."""
    state = adam.state[parameter]
    settings = adam.param_groups[0]
    spread = (state["exp_avg_sq"] / (1 - settings["betas"][1] ** state["step"])).sqrt() + settings["eps"]
    parameter.copy_(parameter.sign() * (parameter.abs() - settings["lr"] * sparsity / spread).clamp(min=0))
