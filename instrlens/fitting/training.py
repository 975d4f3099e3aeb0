"""Learn a bias for each head by gradient, with the weights frozen."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from instrlens.engine import Constant, Edits, Engine, KeyBias, SpanRows, backward_bytes
from instrlens.errors import InputError, ModelError, check_count, check_finite
from instrlens.fitting.rows import Lesson
from instrlens.prompts import Encoded
from instrlens.results import progress_bar
from instrlens.steering import divergence, token_log_probs

STEPS = 40
PRACTISED_STEPS = 64
LEARNING_RATE = 0.5
HELD_OUT = 0.125
BATCH = 8  # Replies in a step.
CHECK_EVERY = 8  # Steps between held-out checks.
PATIENCE = 2  # Checks without a gain that end a fit.
MOST_HELD_OUT = 32

Table = Float[Tensor, "layer head"]


@dataclass(frozen=True)
class FitPlan:
    """The settings of one fit, as `HeadBoost.fit` describes them."""

    seed: int
    sparsity: float
    preserve_weight: float
    steps: int | None
    learning_rate: float
    held_out: float | Sequence[int]

    def __post_init__(self) -> None:
        check_count("seed", self.seed, minimum=0)
        if self.steps is not None:
            check_count("steps", self.steps)
        for name in ("sparsity", "preserve_weight", "learning_rate"):
            check_finite(name, getattr(self, name))
        if min(self.sparsity, self.preserve_weight) < 0 or self.learning_rate <= 0:
            raise InputError("sparsity and preserve_weight must be at least 0, and learning_rate above 0.")
        if isinstance(self.held_out, Sequence):
            for place in self.held_out:
                check_count("Each of held_out", place, minimum=0)
            return
        check_finite("held_out", self.held_out)
        if not 0 <= self.held_out < 1:
            raise InputError(f"held_out is a share of the prompts, from 0 to below 1, not {self.held_out}.")


@dataclass(frozen=True)
class Course:
    """The lessons to learn and those to preserve, each with some that are held out to tell when to stop."""

    taught: list[Lesson]
    taught_out: list[Lesson]
    kept: list[Lesson]
    kept_out: list[Lesson]
    steps: int = STEPS

    def with_practice(self, practice: list[Lesson], practice_out: list[Lesson]) -> "Course":
        """The course with more lessons, which come round at least half as often as the others."""
        if not practice:
            return self
        taught = self.taught + math.ceil(len(self.taught) / (2 * len(practice))) * practice
        return replace(self, taught=taught, taught_out=self.taught_out + practice_out, steps=PRACTISED_STEPS)


@dataclass
class Best:
    """The best table so far, and the held-out loss at each check. It outlives an error in the fit."""

    bias: Table
    losses: list[float] = field(default_factory=list)


def fit_table(
    engine: Engine, course: Course, span: str, plan: FitPlan, rng: random.Random, progress: bool, best: Best
) -> None:
    """Improve `best` by held-out loss. From a table that is not all 0, the steps are of half the size."""
    taught_out = course.taught_out
    steps = plan.steps or course.steps
    bias = best.bias.clone().requires_grad_()
    rate = plan.learning_rate / 2 if best.bias.any() else plan.learning_rate
    adam = torch.optim.Adam([bias], lr=rate)
    earlier = best.losses
    losses = list[float]()

    def check() -> bool:
        """Measure the held-out loss, keep the table if it is the best so far, and say whether to stop."""
        weighted = [*_weigh(taught_out, 1.0), *_weigh(course.kept_out, plan.preserve_weight)]
        losses.append(_loss(engine, weighted, bias, span)[0] + plan.sparsity * float(bias.abs().sum()))
        if losses[-1] == min(losses):
            best.bias = bias.detach().clone()
        best.losses = earlier + losses[1:] if earlier else losses
        return len(losses) - 1 - losses.index(min(losses)) >= PATIENCE

    if taught_out:
        check()
    batches = zip(
        batches_of(course.taught, BATCH, rng), batches_of(course.kept, BATCH // 2, rng), strict=True
    )
    unchecked = 0  # Steps since the last check.
    try:
        with progress_bar(islice(batches, steps), steps, "step", progress) as bar:
            for step, (some_taught, some_kept) in enumerate(bar, start=1):
                weighted = [*_weigh(some_taught, 1.0), *_weigh(some_kept, plan.preserve_weight)]
                with torch.enable_grad():
                    loss, bias.grad = _loss(engine, weighted, bias, span)
                adam.param_groups[0]["lr"] = rate * min(2 * (1 - (step - 1) / steps), 1)
                adam.step()
                _shrink(bias, adam, plan.sparsity)
                unchecked += 1
                bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
                if not taught_out:
                    best.bias = bias.detach().clone()
                elif step % CHECK_EVERY == 0 or step == steps:
                    has_stalled = check()
                    unchecked = 0
                    if has_stalled:
                        break
    except KeyboardInterrupt:
        if taught_out and unchecked:
            check()
        raise


def held_out_places(
    prompts: Sequence[Encoded], held_out: float | Sequence[int], rng: random.Random
) -> set[int]:
    """The places of the prompts to hold out: those that are named, or else a share of them."""
    if isinstance(held_out, Sequence):
        out = set(held_out)
        if max(out, default=0) >= len(prompts) or len(out) == len(prompts):
            raise InputError(f"held_out must name some of the places 0 to {len(prompts) - 1}, and not all.")
        return out
    out = _draw(prompts, held_out, rng)
    if held_out and not out:
        raise InputError("With one prompt, none can be held out. Give more, or pass held_out=0.")
    return out


def split(lessons: Sequence[Lesson], share: float, rng: random.Random) -> tuple[list[Lesson], list[Lesson]]:
    """Lessons to learn from, and a share that is held out."""
    out = _draw([lesson.prompt for lesson in lessons], share, rng)
    return (
        [lesson for at, lesson in enumerate(lessons) if at not in out],
        [lesson for at, lesson in enumerate(lessons) if at in out],
    )


def _draw(prompts: Sequence[Encoded], share: float, rng: random.Random) -> set[int]:
    """The places of a share of the prompts. All copies of one prompt go to the same side."""
    texts = list(dict.fromkeys(prompt.text for prompt in prompts))
    count = min(max(round(share * len(texts)), 1), MOST_HELD_OUT, len(texts) - 1) if share and texts else 0
    out = set(rng.sample(texts, count))
    return {at for at, prompt in enumerate(prompts) if prompt.text in out}


def batches_of(lessons: Sequence[Lesson], size: int, rng: random.Random) -> Iterator[list[Lesson]]:
    """Full batches without end, from one shuffle after another."""
    size = min(size, len(lessons))
    waiting = list[Lesson]()
    while True:
        if len(waiting) < size:
            waiting += rng.sample(lessons, len(lessons))
        yield waiting[:size]
        del waiting[:size]


def _weigh(lessons: Sequence[Lesson], total: float) -> list[tuple[Lesson, float]]:
    """Each lesson with the factor on its tokens' weights. All the tokens' weights add up to `total`."""
    tokens = sum(float(lesson.weights.sum()) for lesson in lessons)
    return [(lesson, total / tokens) for lesson in lessons]


def _loss(
    engine: Engine, weighted: Sequence[tuple[Lesson, float]], bias: Table, span: str
) -> tuple[float, Table]:
    """The weighted loss of some lessons and, if gradients are on, its gradient. Batches fit the budget."""

    def run(some: Sequence[int], _prefix: object) -> list[tuple[float, Table]]:
        lessons, weights = zip(*(weighted[at] for at in some), strict=True)
        spans = SpanRows([lesson.prompt.spans[span] for lesson in lessons])
        biases: dict[Any, Any] = {
            ("scores", layer): (KeyBias(spans, Constant(row)),)
            for layer, row in zip(engine.model.attention_layers, bias, strict=True)
        }
        steered = _logits(engine, lessons, Edits(biases, (spans,)))
        with torch.no_grad():
            unsteered = iter(_logits(engine, [lesson for lesson in lessons if lesson.preserved], Edits()))
        loss = torch.zeros(())
        for lesson, weight, logits in zip(lessons, weights, steered, strict=True):
            if lesson.preserved:
                loss = loss + weight * divergence(next(unsteered), logits).sum().cpu()
            else:
                loss = loss - weight * (lesson.weights * token_log_probs(logits, lesson.reply)).sum()
        gradient = torch.autograd.grad(loss, bias)[0] if loss.requires_grad else torch.zeros_like(bias)
        # `batches` wants a result for each lesson. The first stands for them all.
        return [(float(loss.detach()), gradient), *[(0.0, torch.zeros_like(gradient))] * (len(some) - 1)]

    costs = [
        engine.cost(cached=len(lesson.tokens), logits=4 * len(lesson.reply))
        + (backward_bytes(engine.model, len(lesson.tokens)) if torch.is_grad_enabled() else 0)
        for lesson, _ in weighted
    ]
    losses, gradients = zip(*engine.batches(costs, run), strict=True)
    loss = sum(losses)
    gradient = torch.stack(gradients).sum(dim=0)
    if not (gradient + loss).isfinite().all():
        raise ModelError(
            f"The loss or its gradient is not finite in {engine.model.dtype}. Load the model with "
            "dtype='float32' or 'bfloat16', or lower learning_rate."
        )
    return loss, gradient


def _logits(engine: Engine, lessons: Sequence[Lesson], edits: Edits) -> Sequence[Float[Tensor, "new vocab"]]:
    """The logits that predict each lesson's reply."""
    if not lessons:
        return []
    rows = [lesson.tokens for lesson in lessons]
    keep = [len(lesson.reply) for lesson in lessons]
    return engine.session(edits, len(rows), max(map(len, rows))).start(rows, keep).split(keep)


def _shrink(bias: Table, adam: torch.optim.Adam, sparsity: float) -> None:
    """The step of the penalty on absolute values, scaled as Adam scales each entry's. It stops at 0."""
    state = adam.state[bias]
    settings = adam.param_groups[0]
    spread = (state["exp_avg_sq"] / (1 - settings["betas"][1] ** state["step"])).sqrt() + settings["eps"]
    bias.copy_(bias.sign() * (bias.abs() - settings["lr"] * sparsity / spread).clamp(min=0))
