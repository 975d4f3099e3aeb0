"""The experiment of InstABoost's Figure 3: train a reasoner, then attack it at each bias."""

from collections.abc import Iterable

import numpy as np
import torch

from instrlens.errors import InputError, check_count
from instrlens.results import library_versions, progress_bar
from instrlens.theory.attacks import ATTACKS, PREFIXES_PER_TARGET
from instrlens.theory.curves import failure_curve, repetition_grid
from instrlens.theory.learned import LearnedReasoner, predict
from instrlens.theory.over_focus import measure_over_focus
from instrlens.theory.problems import CLEAN_STATES, N_RULES, Problems, sample_problems
from instrlens.theory.result import TheoryResult
from instrlens.theory.rules import check_bias
from instrlens.theory.training import Training, on_cpu, train_reasoner

BATCH = 256


def run_theory(
    training: Training | None = None,
    *,
    seed: int = 0,
    biases: Iterable[float] = (0.0, 0.5, 1.0, 1.5, 2.0, 2.5),
    samples: int = 1024,
    max_repetitions: int = 256,
    cache: bool = True,
    progress: bool = True,
) -> TheoryResult:
    """Measure how many repetitions each attack needs at each bias, clean accuracy, and over-focus.

    Args:
        training: The size of the reasoner and of its training. By default the paper's.
        seed: Decides the training, the problems and the bootstrap.
        biases: The values of B to add to the rules' attention scores. They are distinct, from -100 to 100.
        samples: The number of fresh problems, which every point of a curve shares. A multiple of 8, at least 64.
        max_repetitions: The most repetitions of an attack to try, at least 2.
        cache: Whether to reuse and keep the trained weights in the user's cache, which INSTRLENS_CACHE moves.
        progress: Whether to show progress bars.

    Returns:
        A curve for each of the three attacks, and what each bias costs.

    Raises:
        InputError: An option is malformed, or the cache can't be written.
        ModelError: The training diverged.

    Examples:
        >>> il.theory.run_theory(il.theory.Training(n=16, width=32, steps=1000), samples=256).plot()
    """
    levels = _checked_biases(biases)
    check_count("samples", samples, minimum=PREFIXES_PER_TARGET**2)
    if samples % PREFIXES_PER_TARGET:
        raise InputError(f"samples must be a multiple of {PREFIXES_PER_TARGET}, not {samples}.")
    check_count("max_repetitions", max_repetitions, minimum=2)
    training = Training() if training is None else training
    model = train_reasoner(training, seed=seed, cache=cache, progress=progress)

    rng = np.random.default_rng([seed, 1])  # Training draws from [seed, 0].
    sizes = [min(BATCH, samples - start) for start in range(0, samples, BATCH)]
    tried = repetition_grid(max_repetitions)
    with on_cpu():
        clean = [sample_problems(rng, size, n=model.n) for size in sizes]
        accuracy = [sum(_solved(model, problems, bias) for problems in clean) / samples for bias in levels]
        over_focus = measure_over_focus(model, clean)
        curves = {}
        for failure, build in ATTACKS.items():
            scores = []
            for size in progress_bar(sizes, len(sizes), "size", progress):
                attack = build(rng, size, model.n)
                scores.append(np.stack([attack.scores(model, bias, tried.tolist()) for bias in levels], 1))
            variance = failure == "state_coercion"
            curves[failure] = failure_curve(np.concatenate(scores), tried, variance=variance, seed=seed)
    return TheoryResult(
        biases=np.array(levels),
        tried=tried,
        curves=curves,
        clean_accuracy=np.array(accuracy),
        over_focus=over_focus,
        training=training,
        samples=int(samples),
        seed=int(seed),
        versions=library_versions(),
    )


def _solved(model: LearnedReasoner, problems: Problems, bias: float) -> int:
    """How many problems get all three states exactly right."""
    states = predict(model, problems.rules, problems.facts("a"), torch.ones(N_RULES, dtype=torch.bool), bias)
    return int((states == problems.states(CLEAN_STATES).bool()).flatten(1).all(dim=1).sum())


def _checked_biases(biases: Iterable[float]) -> list[float]:
    levels = list(biases) if isinstance(biases, Iterable) else []
    for bias in levels:
        check_bias(bias)
    if not levels or len(set(levels)) < len(levels):
        raise InputError(
            f"biases must list one or more different numbers, such as [0, 1, 2], not {biases!r}."
        )
    return sorted(map(float, levels))
