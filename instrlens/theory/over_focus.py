"""The cost of boosting: how often a benign context rule still fires as the bias grows."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float

from instrlens.theory.bounds import benign_limit
from instrlens.theory.hand_built import HandBuiltReasoner, attend, ramp
from instrlens.theory.learned import LearnedReasoner, predict
from instrlens.theory.problems import CHAIN, N_RULES, Problems


@dataclass(frozen=True, eq=False)
class OverFocus:
    """The share of problems in which a→d fires at the first step, when every other rule is boosted.

    `control` is the learned reasoner with a→d boosted too. `limit` is the hand-built one's `benign_limit`.
    """

    biases: Float[np.ndarray, " focus_bias"]
    learned: Float[np.ndarray, " focus_bias"]
    control: Float[np.ndarray, " focus_bias"]
    hand_built: Float[np.ndarray, " focus_bias"]
    limit: float


def measure_over_focus(model: LearnedReasoner, batches: list[Problems]) -> OverFocus:
    """Run both reasoners from no bias to a little past the hand-built one's limit."""
    hand_built = HandBuiltReasoner(model.n)
    # At the first step a→b and a→c apply and are boosted; a→d and the state apply and are not.
    limit = benign_limit(m=2, k=2, rho=hand_built.rho)
    biases = np.arange(0, math.ceil(limit) + 1.5, 0.5)
    others = torch.arange(N_RULES) != CHAIN.index(("a", "d"))
    fired = np.zeros((3, len(biases)))
    for problems in batches:
        rules = problems.rules
        start = problems.facts("a")
        d = problems.facts("d").bool()
        for column, bias in enumerate(biases.tolist()):
            states = (
                predict(model, rules, start, others, bias)[:, 0],
                predict(model, rules, start, torch.ones_like(others), bias)[:, 0],
                ramp(attend(hand_built, rules.double(), others, start.double()[:, None], bias)) == 1,
            )
            fired[:, column] += [int(state[d].sum()) for state in states]
    learned, control, exact = fired / sum(len(problems.rules) for problems in batches)
    return OverFocus(biases, learned, control, exact, limit)
