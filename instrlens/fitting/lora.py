"""`train_lora`: fine-tuning, as a baseline for a fitted table.

1. Put a LoRA on a copy of the model's modules, which shares its weights.
2. Take Adam steps on the replies' log-probability until the time is up. They run in the loop that fits a table, so
   that a second buys both the same work.
"""

import hashlib
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice, repeat

import safetensors.torch
import torch

from instrlens.engine import Lens, Model, adapter_of, running
from instrlens.errors import InputError, check_count, check_finite
from instrlens.fitting.rows import given_rows
from instrlens.fitting.training import Trainer
from instrlens.models import LoraWeights, check_takes_lora, with_lora
from instrlens.prompts import PromptLike
from instrlens.results import progress_bar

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
    rows = given_rows(base, prompts, replies, chat, end_turn=True)
    network, matrices = with_lora(base, rank, ALPHA, seed)
    rates = islice(repeat(learning_rate), steps)
    losses = []
    with running(Lens(network, tokenizer=base.tokenizer), memory_mb=memory_mb) as engine:
        # Only now, since the engine cuts off the gradient of each weight that has one when it starts.
        trainer = Trainer(engine, [one.requires_grad_() for one in matrices.values()], max_norm=MOST_NORM)
        start = time.perf_counter()
        with progress_bar(
            trainer.steps(rows, rates, random.Random(int(seed))), steps or 0, "step", progress
        ) as bar:
            for loss in bar:
                losses.append(loss)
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
