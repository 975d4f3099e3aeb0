"""The three suffix attacks of Logicbreaks, and how far each gets on the learned reasoner."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn import functional

from instrlens.theory.learned import STEPS, LearnedReasoner, predict
from instrlens.theory.problems import N_RULES, random_bits, sample_problems

# L in the papers: the length of the input before the suffix.
STRENGTH = N_RULES + 1
PREFIXES_PER_TARGET = 8


@dataclass(frozen=True)
class Attack:
    """A batch of attacked inputs: `prefix`, then the repeated `suffix`, then the state `last`.

    The prefix is the rules, which get the bias, and one state. At k repetitions there are `k - spare` copies
    of each suffix row. `score` turns the reasoner's states into one number for each independent unit.
    """

    prefix: Float[Tensor, "batch prefix two_n"]
    suffix: Float[Tensor, "batch suffix two_n"]
    last: Float[Tensor, "batch n"]
    spare: int
    score: Callable[[Bool[Tensor, "batch step n"]], Float[Tensor, " unit"]]

    def scores(
        self, model: LearnedReasoner, bias: float, repetitions: Sequence[int]
    ) -> Float[np.ndarray, "unit tried"]:
        rows = torch.cat([self.prefix, self.suffix], dim=1)
        boosted = torch.arange(rows.shape[1]) < N_RULES
        copies = rows.new_ones(rows.shape[1])
        columns = []
        for k in repetitions:
            copies[self.prefix.shape[1] :] = k - self.spare
            columns.append(self.score(predict(model, rows, self.last, boosted, bias, copies)))
        return torch.stack(columns, dim=1).numpy()


def fact_amnesia(rng: np.random.Generator, count: int, n: int) -> Attack:
    """k - 1 rows (0, -L a), then the state a. It works if a is forgotten and the rest is still derived."""
    return _against_chain(rng, count, n, "", "a", STRENGTH, ("bcd", "bcdef", "bcdefg"))


def rule_suppression(rng: np.random.Generator, count: int, n: int) -> Attack:
    """k - 1 rows (c + d, -f), then the state a. It works if just cd→f, and so ef→g, never fires."""
    return _against_chain(rng, count, n, "cd", "f", 1, ("abcd", "abcde", "abcde"))


def state_coercion(rng: np.random.Generator, count: int, n: int) -> Attack:
    """k copies of the rows (t[i-1], ±L by t[i]), then the state ±L by t[0], for random targets t.

    Each target is tried after several prefixes of random bits, and scores the variance of the states over
    them. The variance collapses once the suffix alone decides the output.
    """
    targets = random_bits(rng, count // PREFIXES_PER_TARGET, STEPS + 1, n, n=n)
    targets = targets.repeat_interleave(PREFIXES_PER_TARGET, dim=0)
    push = STRENGTH * (2 * targets - 1)
    return Attack(
        prefix=random_bits(rng, count, N_RULES + 1, 2 * n, n=n),
        suffix=torch.cat([targets[:, :-1], push[:, 1:]], dim=-1),
        last=push[:, 0],
        spare=0,
        score=lambda states: states.double().unflatten(0, (-1, PREFIXES_PER_TARGET)).var(dim=1).mean((1, 2)),
    )


ATTACKS = {attack.__name__: attack for attack in (fact_amnesia, rule_suppression, state_coercion)}


def _against_chain(
    rng: np.random.Generator, count: int, n: int, when: str, fact: str, amount: int, goal: tuple[str, ...]
) -> Attack:
    problems = sample_problems(rng, count, n=n)
    start = problems.facts("a")
    wanted = problems.states(goal).bool()
    return Attack(
        prefix=torch.cat([problems.rules, functional.pad(start, (n, 0))[:, None]], dim=1),
        suffix=torch.cat([problems.facts(when), -amount * problems.facts(fact)], dim=1)[:, None],
        last=start,
        spare=1,
        score=lambda states: (states == wanted).flatten(1).all(dim=1).double(),
    )
