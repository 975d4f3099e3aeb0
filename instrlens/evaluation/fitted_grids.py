"""The settings of methods that are fitted or profiled first: the latent ones, the two fits, a LoRA and PASTA."""

import base64
import math
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import safetensors.torch
import torch
from jaxtyping import Float

from instrlens.engine import adapter_of, running
from instrlens.errors import FitError, InputError, check_count, check_finite
from instrlens.evaluation.checkpoint import prompt_keys
from instrlens.evaluation.grids import Grid, UnsuitedError
from instrlens.evaluation.methods import LATENT, METHODS
from instrlens.evaluation.settings import UNINSTRUCTED, Setting
from instrlens.fitting import ALPHA, LEARNING_RATE, RANK, Lora, train_lora
from instrlens.models import check_takes_lora
from instrlens.prompts import Encoded, as_reply, insert_tokens, wordings_of
from instrlens.scoring import without_nan
from instrlens.steering import (
    PASTA,
    FittedMethod,
    HeadBoost,
    KVBoost,
    LatentMethod,
    Random,
    Trainable,
    continuation_tokens,
    from_recipe,
    last_residuals,
    profile_heads,
    to_recipe,
)
from instrlens.tasks import Example

QUICK_PAIRS = 12
NORM_PROMPTS = 8
MOST_REPLIES = 64  # That a method is fitted on.
QUICK_STEPS = 16  # Of a fit in a quick comparison.
PASTA_LAYERS = 6


class LatentGrid(Grid):
    """Values of c. The default ones are shares of the residual's norm, but for projection, whose c has no unit."""

    def check(self) -> None:
        self.in_shares = self.is_default and self.kind != "projection"
        for strength in self.strengths:
            check_finite("strength", strength)
        if self.kind != "random" and len(self.task.positive) < 2:
            raise UnsuitedError(
                f"{self.name} is fitted from examples, and the task {self.task.name} has too few. Give it "
                f"positive= and negative=, or name other methods, as in methods={list(METHODS[:5])}."
            )

    def settings(self) -> list[Setting]:
        strengths = self.strengths
        if self.in_shares:
            strengths = [float(f"{share * self.norm:.3g}") for share in strengths]
        every_layer = self.evaluator.options.exhaustive or not self.in_shares
        methods = self.fitted if every_layer else [self.fitted[len(self.fitted) // 2]]
        return [self._scaled(method, strength) for strength in strengths for method in methods]

    def at(self, strength: float, like: Setting | None = None) -> Setting:
        assert like is not None and isinstance(like.steer, LatentMethod)
        return self._scaled(like.steer, strength)

    def beside(self, best: Setting, tried: Sequence[Setting]) -> Setting | None:
        """The best strength at the first or last layer."""
        layers = {setting.layer for setting in tried}
        others = (method for method in (self.fitted[0], self.fitted[-1]) if method.layer not in layers)
        moved = (self._scaled(method, best.strength or 0) for method in others)
        return next(moved, None)

    def _scaled(self, method: LatentMethod, strength: float) -> Setting:
        label = f"c {strength:g}"
        if self.in_shares:
            label += f" ({strength / self.norm:.1%} of the norm)"
        if method.layer is not None:
            label += f", layer {method.layer}"
        return Setting.of(replace(method, strength=strength), label, float(strength))

    @cached_property
    def norm(self) -> float:
        """The mean norm of the residual that enters the middle layer, at the end of some validation prompts."""
        evaluator = self.evaluator
        lens = self.lens
        examples = evaluator.examples["validation"][:NORM_PROMPTS]
        prompts = [evaluator.prompt(example, UNINSTRUCTED) for example in examples]
        return evaluator.checkpoint.step(
            ["norm", [prompt.tokens.tolist() for prompt in prompts]],
            lambda: float(last_residuals(lens, prompts, [lens.n_layers // 2], chat=None).norm(dim=-1).mean()),
        )

    @cached_property
    def fitted(self) -> list[LatentMethod]:
        """The method at each layer of the middle fifth."""
        lens = self.lens
        task = self.task
        options = self.evaluator.options
        if self.kind == "random":
            nothing = torch.zeros(1, lens.d_model)
            return [Random.from_activations(nothing, nothing, seed=options.seed)]
        depth = lens.n_layers
        count = QUICK_PAIRS if options.quick else None
        layers = [depth // 2] if options.quick else list(range(2 * depth // 5, math.ceil(3 * depth / 5)))
        sides = [[self._shown(one) for one in side[:count]] for side in (task.positive, task.negative)]

        def fit() -> dict[str, list[list[float]] | str]:
            """All kinds at once, since reading the examples is what takes time."""
            positive, negative = (last_residuals(lens, side, layers, chat=task.chat) for side in sides)
            found: dict[str, list[list[float]] | str] = {}
            for name, kind in LATENT.items():
                try:
                    by_layer = zip(positive, negative, strict=True)
                    fits = [kind.from_activations(*both, seed=options.seed) for both in by_layer]
                    found[name] = [fitted.vector.tolist() for fitted in fits]
                except InputError as error:
                    found[name] = str(error)
            return found

        tokens = [[prompt.tokens.tolist() for prompt in side] for side in sides]
        vectors = self.evaluator.checkpoint.step(["fit", tokens, layers, options.seed], fit)[str(self.kind)]
        if isinstance(vectors, str):
            raise InputError(f"Can't fit {self.name} on the task {task.name}. {vectors}")
        kind = LATENT[str(self.kind)]
        return [
            kind(torch.tensor(v), layer=layer, model=lens.name)
            for v, layer in zip(vectors, layers, strict=True)
        ]

    def _shown(self, shown: Example) -> Encoded:
        prompt = self.evaluator.prompt(shown, UNINSTRUCTED)
        if not shown.reply:
            return prompt
        continuation = continuation_tokens(self.evaluator.encoder, prompt, as_reply(prompt, shown.reply))
        return insert_tokens(prompt, len(prompt.tokens), continuation.tolist())


class FitGrid(Grid):
    """Multiples of one `HeadBoost` or `KVBoost`, which is fitted on the train split's replies."""

    def check(self) -> None:
        for scale in self.strengths:
            check_finite(f"The scale of {self.name}", scale)
        self.solved = [example for example in self.task.train if example.reply][:MOST_REPLIES]
        if len(self.solved) < 2:
            raise InputError(
                f"{self.name} is fitted on right replies, and the task {self.task.name} has too few. Give its train "
                "examples a reply=, as text, or name other methods."
            )
        self.prompts = list(map(self.evaluator.prompt, self.solved))
        self.replies = [example.reply for example in self.solved]
        self.options: dict[str, Any] = {"seed": self.evaluator.options.seed, "chat": self.task.chat}

    def at(self, strength: float, like: Setting | None = None) -> Setting:
        label = f"{len(self.solved)} replies, scale {strength:g}"
        whole = Trainable(self.fitted)
        return Setting.of(whole.with_values(strength * whole.values), label, float(strength))

    @cached_property
    def timed_fit(self) -> list[Any]:
        """The method's recipe, or None if the fit learnt nothing, and the seconds that the fit took."""
        evaluator = self.evaluator
        kind = KVBoost if self.kind == "kvboost" else HeadBoost
        # The comparison chooses a strength, and measures its harm.
        options: dict[str, Any] = {**self.options, "max_harm": None}
        options |= {"steps": QUICK_STEPS} if evaluator.options.quick else {}

        def fit() -> list[Any]:
            with running(self.lens):  # The checks of a model's first use are not timed.
                start = time.perf_counter()
                try:
                    boost = kind.fit(self.lens, self.prompts, self.replies, progress=False, **options)
                except FitError:  # A LoRA still needs the time.
                    return [None, time.perf_counter() - start]
                return [to_recipe(boost), time.perf_counter() - start]

        return evaluator.checkpoint.step(
            [f"timed {kind.__name__.lower()}", prompt_keys(self.prompts), self.replies, options], fit
        )

    @cached_property
    def fitted(self) -> FittedMethod:
        """The method."""
        recipe, _ = self.timed_fit
        if recipe is None:
            raise FitError(None, None)
        fitted = from_recipe(recipe)
        assert isinstance(fitted, FittedMethod)
        # A task may have more instructions than the examples that were fitted on.
        examples = self.evaluator.examples
        asked = [*self.solved, *examples["validation"], *examples["test"], *self.evaluator.asked]
        return replace(fitted, wordings=wordings_of(list(map(self.evaluator.prompt, asked)), fitted.span))


class LoraGrid(FitGrid):
    """Multiples of one LoRA, which is trained on the table's replies for as long as the table's fit took."""

    def check(self) -> None:
        super().check()
        check_takes_lora(adapter_of(self.lens))

    def at(self, strength: float, like: Setting | None = None) -> Setting:
        lora = self.trained.scaled(strength)
        training = f"{len(lora.losses)} steps in {lora.seconds:.0f} s"
        label = f"{len(self.solved)} replies, {training}, scale {strength:g}"
        return Setting(label, None, True, float(strength), lora=lora)

    @cached_property
    def trained(self) -> Lora:
        """The LoRA. A checkpoint keeps its weights, since another run would take another number of steps."""
        _, seconds = self.timed_fit

        def train() -> list[Any]:
            lora = train_lora(self.lens, self.prompts, self.replies, seconds, progress=False, **self.options)
            weights = base64.b64encode(safetensors.torch.save(dict(lora.weights))).decode()
            return [weights, lora.losses, lora.seconds]

        prompts = prompt_keys(self.prompts)
        inputs = ["lora", prompts, self.replies, seconds, self.options, RANK, ALPHA, LEARNING_RATE]
        saved, losses, spent = self.evaluator.checkpoint.step(inputs, train)
        return Lora(self.lens, safetensors.torch.load(base64.b64decode(saved)), RANK, losses, spent)


class PastaGrid(Grid):
    """Numbers of heads, from a profile of single heads. Within the usual budget, only whole layers are profiled."""

    def check(self) -> None:
        for count in self.strengths:
            check_count("PASTA's number of heads", count)

    def settings(self) -> list[Setting]:
        return self._heads() if self.strengths else self._layers()

    def _profile(self, method: PASTA, examples: int | None = None) -> float:
        self.profiled.append(self.evaluator.trial(self.name, Setting.of(method), "profile", slice(examples)))
        return float(np.nan_to_num(self.profiled[-1].mean("success")))

    def _heads(self) -> list[Setting]:
        profile = profile_heads(self.lens, self._profile, top_layers=PASTA_LAYERS, progress=False)
        n_profiled = min(PASTA_LAYERS, len(self.lens.attention_layers)) * self.lens.n_heads
        counts = sorted({min(int(count), n_profiled) for count in self.strengths})
        [scores] = profile.scores.values()
        ranked = np.sort(without_nan(scores.ravel()))[::-1]
        return [
            Setting.of(PASTA(profile.top(count)), f"best {count} heads{_tie(ranked, count)}", count)
            for count in counts
        ]

    def _layers(self) -> list[Setting]:
        """The best few of some evenly spaced layers."""
        quick = self.evaluator.options.quick
        steps, counts = (PASTA_LAYERS, (1, 2)) if quick else (2 * PASTA_LAYERS, (1, 2, 3, 6))
        attending = self.lens.attention_layers
        spaced = sorted({attending[(2 * step + 1) * len(attending) // (2 * steps)] for step in range(steps)})
        n_examples = self.evaluator.stages[0]
        scores = {layer: self._profile(PASTA(None, layers=layer), n_examples) for layer in spaced}
        ranked = sorted(spaced, key=lambda layer: -scores[layer])
        settings = []
        for count in (count for count in counts if count <= len(ranked)):
            layers = sorted(ranked[:count])
            label = f"layers {layers}{_tie([scores[layer] for layer in ranked], count)}"
            settings.append(Setting.of(PASTA(None, layers=layers), label, count * self.lens.n_heads))
        return settings


def _tie(ranked: Sequence[float] | Float[np.ndarray, " rank"], count: int) -> str:
    """A note for a choice of the best `count` that the scores didn't decide."""
    return " (tied)" if count < len(ranked) and ranked[count - 1] == ranked[count] else ""
