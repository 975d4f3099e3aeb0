"""The hand-built reasoner: one attention head that does forward chaining, and its update taken apart."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn import functional

from instrlens.errors import InputError, check_count, check_positive
from instrlens.steering import add_bias
from instrlens.theory.rules import Rule, check_bias, encode_facts, encode_rules


@dataclass(frozen=True, eq=False)
class Decomposition:
    """One update as `state + instruction + context`, which is within `error_bound` of the running reasoner's.

    Attributes:
        state: The current state, with 1 for each proposition that holds.
        instruction: What the applicable instruction rules add to each proposition.
        context: What the other applicable rows add to each proposition.
        m: The number of applicable instruction rules.
        k: The number of other applicable rows, states among them.
        error_bound: The most by which attention on rows that don't apply can move a proposition's update.

    Examples:
        >>> rules = [il.theory.Rule({0}, {1}, instruction=True), il.theory.Rule({1}, {2})]
        >>> parts = il.theory.HandBuiltReasoner(8).decompose(rules, [{0}], bias=1.0)
        >>> parts.state + parts.instruction + parts.context
    """

    state: Float[np.ndarray, " n"]
    instruction: Float[np.ndarray, " n"]
    context: Float[np.ndarray, " n"]
    m: int
    k: int
    error_bound: float


class HandBuiltReasoner:
    """One head over `n` propositions that reads the rules, then the states so far.

    A row scores -`gap` (λ) for each antecedent that the last state s lacks. The update is
    z = s + `rho` Σ attention × consequents, and the next state is a ramp in z from 0 at 1/3 to 1 at 2/3.

    Args:
        n: The number of propositions, which are numbered from 0.
        rho: The scale of each update. By default n².
        gap: What a missing antecedent takes from a row's attention score. By default n².

    Raises:
        InputError: `n` is not a whole number of at least 1, or `rho` or `gap` is not above 0.

    Examples:
        >>> rules = [il.theory.Rule({0}, {1}, instruction=True), il.theory.Rule({1}, {2})]
        >>> il.theory.HandBuiltReasoner(8).run(rules, {0}, steps=2, bias=1.0)
    """

    def __init__(self, n: int, *, rho: float | None = None, gap: float | None = None) -> None:
        check_count("n", n)
        self.n = n
        self.rho = n**2 if rho is None else rho
        self.gap = n**2 if gap is None else gap
        check_positive("rho", self.rho)
        check_positive("gap", self.gap)

    def __repr__(self) -> str:
        return f"HandBuiltReasoner({self.n}, rho={self.rho}, gap={self.gap})"

    def run(
        self, rules: Sequence[Rule], facts: Collection[int], *, steps: int, bias: float = 0.0
    ) -> Float[np.ndarray, "step n"]:
        """Reason for some steps.

        Args:
            rules: The instruction rules, context rules and attack rows.
            facts: The propositions that hold at the start.
            steps: The number of steps to take.
            bias: B, which is added to the attention score of each instruction rule. It lies from -100 to 100.

        Returns:
            The state after each step. A value between 0 and 1 is a fact that only partly fired.

        Raises:
            InputError: An argument is malformed, or a proposition is `n` or more.
        """
        check_count("steps", steps)
        check_bias(bias)
        rows, boosted = encode_rules(rules, self.n)
        states = encode_facts(facts, self.n)[None]
        for _ in range(steps):
            states = torch.cat([states, ramp(attend(self, rows, boosted, states, bias))[None]])
        return states[1:].cpu().numpy()

    def update(
        self, rules: Sequence[Rule], states: Sequence[Collection[int]], *, bias: float = 0.0
    ) -> Float[np.ndarray, " n"]:
        """Compute the next update by running the head.

        Args:
            rules: The instruction rules, context rules and attack rows.
            states: The states so far, the current one last. Each is the set of propositions that hold.
            bias: B, which is added to the attention score of each instruction rule. It lies from -100 to 100.

        Returns:
            The update z of each proposition, before the ramp.

        Raises:
            InputError: An argument is malformed, or a proposition is `n` or more.
        """
        check_bias(bias)
        return attend(self, *encode_rules(rules, self.n), self._encode(states), bias).cpu().numpy()

    def decompose(
        self, rules: Sequence[Rule], states: Sequence[Collection[int]], *, bias: float = 0.0
    ) -> Decomposition:
        """Predict `update` by counting the applicable rows (InstABoost's Proposition 3.1).

        With D = m e^B + k, an instruction rule adds its consequents times ρ e^B / D, and any other
        applicable row adds them times ρ / D.

        Args:
            rules: The instruction rules, context rules and attack rows.
            states: The states so far, the current one last. Each is the set of propositions that hold.
            bias: B, which is added to the attention score of each instruction rule. It lies from -100 to 100.

        Returns:
            The update's three parts, the counts m and k, and a bound on the prediction's error.

        Raises:
            InputError: An argument is malformed, or a proposition is `n` or more.
        """
        check_bias(bias)
        history = self._encode(states)
        rows, boosted = _with_states(*encode_rules(rules, self.n), history)
        missing = rows[:, : self.n] @ (1 - history[-1])
        consequents = rows[:, self.n :]
        instruction = (missing == 0) & boosted
        context = (missing == 0) & ~boosted
        m = int(instruction.sum())
        k = int(context.sum())
        total = m * math.exp(bias) + k
        # Rows that don't apply still get some attention. Taking it from the others moves z by at most
        # ρ × their share × the range of the consequents.
        leak = float(add_bias(-self.gap * missing, boosted, bias)[missing > 0].exp().sum())
        return Decomposition(
            state=history[-1].cpu().numpy(),
            instruction=(self.rho * math.exp(bias) / total * consequents[instruction].sum(0)).cpu().numpy(),
            context=(self.rho / total * consequents[context].sum(0)).cpu().numpy(),
            m=m,
            k=k,
            error_bound=self.rho * leak / (total + leak) * float(consequents.max() - consequents.min()),
        )

    def _encode(self, states: Sequence[Collection[int]]) -> Float[Tensor, "state n"]:
        if not isinstance(states, Sequence) or not states:
            raise InputError(f"states must be a list of one or more sets, such as [{{0}}], not {states!r}.")
        return torch.stack([encode_facts(state, self.n, "a state") for state in states])


def attend(
    reasoner: HandBuiltReasoner,
    rules: Float[Tensor, "*batch rule two_n"],
    boosted: Bool[Tensor, " rule"],
    states: Float[Tensor, "*batch state n"],
    bias: float,
) -> Float[Tensor, "*batch n"]:
    """The update z at the last state."""
    rows, boosted = _with_states(rules, boosted, states)
    antecedents, consequents = rows.chunk(2, dim=-1)
    scores = -reasoner.gap * (antecedents * (1 - states[..., -1:, :])).sum(dim=-1)
    pattern = add_bias(scores, boosted, bias).softmax(dim=-1)
    return states[..., -1, :] + reasoner.rho * (pattern[..., None] * consequents).sum(dim=-2)


def ramp(z: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    return (3 * z - 1).clamp(0, 1)


def _with_states(
    rules: Float[Tensor, "*batch rule two_n"],
    boosted: Bool[Tensor, " rule"],
    states: Float[Tensor, "*batch state n"],
) -> tuple[Float[Tensor, "*batch row two_n"], Bool[Tensor, " row"]]:
    """A state is an unboosted row with no antecedents."""
    count, n = states.shape[-2:]
    return torch.cat([rules, functional.pad(states, (n, 0))], dim=-2), functional.pad(boosted, (0, count))
