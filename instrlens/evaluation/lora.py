"""`train_lora`: fine-tuning, as a baseline for a fitted table.

1. Put a LoRA on a copy of the model's modules, which shares its weights.
2. Take Adam steps on the replies' log-probability until the time is up. They run on the engine that fits a table, so
   that a second buys both the same work.
"""

import hashlib
import math
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice

import safetensors.torch
import torch
from jaxtyping import Float
from torch import Tensor, nn

from instrlens.engine import Edits, Engine, Lens, Model, adapter_of, backward_bytes, running
from instrlens.errors import InputError, ModelError, check_count, check_finite
from instrlens.fitting import BATCH, Lesson, batches_of, reply_lessons
from instrlens.models import LoraWeights, check_takes_lora, with_lora
from instrlens.prompts import PromptLike
from instrlens.results import progress_bar
from instrlens.steering import token_log_probs

RANK = 8
ALPHA = 16
LEARNING_RATE = 1e-3
MOST_NORM = 1.0  # Of a step's gradient.


@dataclass(frozen=True, eq=False)
class Lora:
    """A trained LoRA. Give its `model` to `il.generate`.

    Attributes:
        base: The model that it was trained on, which is unchanged.
        weights: Its matrices, by name.
        rank: Their inner size.
        losses: The loss of each step, in nats a token.
        seconds: How long the steps took.
        scale: A factor on all that it adds. 1 is as it was trained.

    Examples:
        >>> lora = il.train_lora(model, prompts, replies, seconds=60)
        >>> il.generate(lora.model, prompt), lora.n_bytes
    """

    base: Model = field(repr=False)
    weights: LoraWeights = field(repr=False)
    rank: int
    losses: Sequence[float] = field(repr=False)
    seconds: float
    scale: float = 1.0

    @cached_property
    def model(self) -> Lens:
        """The model with the LoRA, which is not merged. It shares the memory of the weights of `base`."""
        base = adapter_of(self.base)
        network, _ = with_lora(base, self.rank, ALPHA * self.scale, 0, self.weights)
        return Lens(network, tokenizer=base.tokenizer)

    @property
    def n_bytes(self) -> int:
        """The size of its matrices, which are in float32 unless the model is in float64."""
        return sum(matrix.nbytes for matrix in self.weights.values())

    @cached_property
    def checksum(self) -> str:
        """A name for its matrices."""
        return hashlib.sha256(safetensors.torch.save(dict(self.weights))).hexdigest()

    def scaled(self, scale: float) -> "Lora":
        """Make the LoRA weaker or stronger.

        Args:
            scale: The factor on all that it adds, against the LoRA as it was trained.

        Returns:
            A copy, which has its own `model`.

        Raises:
            InputError: The scale is not a finite number.
        """
        check_finite("A LoRA's scale", scale)
        return replace(self, scale=float(scale))


def train_lora(
    model: Model,
    prompts: Sequence[PromptLike],
    replies: str | Sequence[str],
    seconds: float | None = None,
    *,
    steps: int | None = None,
    rank: int = RANK,
    learning_rate: float = LEARNING_RATE,
    seed: int = 0,
    chat: bool | None = None,
    memory_mb: float | None = None,
    progress: bool = True,
) -> Lora:
    """Train a LoRA, with peft, to give these replies and then end its turn. `model` is not changed.

    Args:
        model: The model to adapt. Every linear map in its blocks gets a LoRA.
        prompts: Prompts in any form. They need no marked span.
        replies: A reply for each prompt, or one for all. Without a chat template, a space parts it from the prompt.
        seconds: Stop after the step in which this time runs out.
        steps: Stop after this many Adam steps, each on eight replies. Unlike a time, that can be repeated exactly.
        rank: The inner size of the matrices. Alpha is 16 at any rank.
        learning_rate: Adam's step size, which is constant.
        seed: Chooses the first weights and the order of the replies.
        chat: Whether to use the chat template. None uses it if there is one.
        memory_mb: Working MiB to aim for, above the weights. None is 512, or a third of what a GPU has free.
        progress: Whether to show a progress bar once the run has taken two seconds.

    Returns:
        The LoRA, with the `model` to generate with and its size as `n_bytes`.

    Raises:
        InputError: An argument is malformed, neither `seconds` nor `steps` is given, peft is missing, or the model
            has hooks. The call is refused within `torch.inference_mode()` too.
        ModelError: The model is a `HookedTransformer`, has an adapter or lies on several devices; memory runs out; or
            the loss is not finite.

    Examples:
        >>> lora = il.train_lora(model, prompts, replies, seconds=60)
        >>> il.generate(lora.model, prompt)
    """
    _check_settings(seconds, steps, rank, learning_rate, seed)
    base = adapter_of(model)
    check_takes_lora(base)
    base.check_gradients()
    lessons = reply_lessons(base, prompts, replies, None, chat, end_turn=True)
    network, matrices = with_lora(base, rank, ALPHA, seed)
    learnt = list(matrices.values())
    adam = torch.optim.Adam(learnt, lr=learning_rate)
    batches = islice(batches_of(lessons, BATCH, random.Random(int(seed))), steps)
    losses = []
    with (
        running(Lens(network, tokenizer=base.tokenizer), memory_mb=memory_mb) as engine,
        progress_bar(batches, steps or 0, "step", progress) as bar,
    ):
        # Only now, since the engine cuts off the gradient of each weight that has one when it starts.
        for matrix in learnt:
            matrix.requires_grad_(True)
        start = time.perf_counter()
        for batch in bar:
            losses.append(_set_gradients(engine, batch, learnt))
            norm = nn.utils.clip_grad_norm_(learnt, MOST_NORM)
            if not math.isfinite(losses[-1] + float(norm)):
                raise ModelError(
                    f"The LoRA's loss or its gradient is not finite in {base.dtype}. Load the model with "
                    "dtype='float32' or 'bfloat16', or lower learning_rate."
                )
            adam.step()
            spent = time.perf_counter() - start
            if seconds is not None and spent >= seconds:
                break
    weights = {name: matrix.detach().cpu() for name, matrix in matrices.items()}
    return Lora(model, weights, rank, losses, spent)


def _check_settings(
    seconds: float | None, steps: int | None, rank: int, learning_rate: float, seed: int
) -> None:
    if seconds is None and steps is None:
        raise InputError("Say how long to train, with seconds= or steps=.")
    if steps is not None:
        check_count("steps", steps)
    check_count("rank", rank)
    check_count("seed", seed, minimum=0)
    for name, value in {"seconds": 1 if seconds is None else seconds, "learning_rate": learning_rate}.items():
        check_finite(name, value)
        if value <= 0:
            raise InputError(f"{name} must be above 0, not {value}.")
    if torch.is_inference_mode_enabled():
        raise InputError("Training a LoRA needs gradients. Do it outside torch.inference_mode().")


def _set_gradients(engine: Engine, lessons: Sequence[Lesson], matrices: Sequence[nn.Parameter]) -> float:
    """The mean loss of the replies' tokens. Each matrix gets its gradient, from parts that fit the budget."""
    n_tokens = sum(len(lesson.reply) for lesson in lessons)
    totals: list[Float[Tensor, "out in"]] = [torch.zeros_like(matrix) for matrix in matrices]

    def run(some: Sequence[int], _prefix: object) -> list[float]:
        rows = [lessons[at].tokens for at in some]
        replies = [lessons[at].reply for at in some]
        keep = list(map(len, replies))
        with torch.enable_grad():
            logits = engine.session(Edits(), len(rows), max(map(len, rows))).start(rows, keep)
            loss = -token_log_probs(logits, torch.cat(replies)).sum() / n_tokens
        # Not `backward`: a part that runs out of memory is tried again, and must have added nothing.
        gradients = torch.autograd.grad(loss, matrices, materialize_grads=True)
        for total, gradient in zip(totals, gradients, strict=True):
            total += gradient
        return [float(loss.detach()) / len(some)] * len(some)

    costs = [
        engine.cost(cached=len(lesson.tokens), logits=4 * len(lesson.reply))
        + backward_bytes(engine.model, len(lesson.tokens))
        for lesson in lessons
    ]
    loss = sum(engine.batches(costs, run))
    for matrix, total in zip(matrices, totals, strict=True):
        matrix.grad = total
    return loss
