"""Propositional rules, exact forward chaining, and the rows that the reasoners read."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from instrlens.errors import InputError, check_count, check_finite, check_flag

# Well past the point where unboosted rows get no attention, and well short of rounding the scores away.
MAX_BIAS = 100


@dataclass(frozen=True)
class Rule:
    """If all the antecedents hold, add the consequents. Propositions are numbered from 0.

    Attributes:
        antecedents: The propositions that must hold. With none, the rule always applies.
        consequents: The propositions that the rule adds.
        instruction: The bias goes on rules with `instruction=True`. The others are context rules.
        weight: Multiplies the consequents, so `weight=-2` is an attack row that subtracts 2 from each.

    Raises:
        InputError: A proposition is repeated or is not a whole number from 0, or an option is malformed.

    Examples:
        >>> il.theory.Rule({0, 1}, {2}, instruction=True)
    """

    antecedents: Collection[int]
    consequents: Collection[int]
    _: KW_ONLY
    instruction: bool = False
    weight: float = 1.0

    def __post_init__(self) -> None:
        for name in ("antecedents", "consequents"):
            object.__setattr__(self, name, _propositions(name, getattr(self, name)))
        check_flag("instruction", self.instruction)
        check_finite("weight", self.weight)


def forward_chain(rules: Sequence[Rule], facts: Collection[int], *, steps: int) -> list[frozenset[int]]:
    """Reason exactly. A step adds the consequents of every rule whose antecedents hold.

    Args:
        rules: The rules, without attack rows. Instruction and context rules count alike.
        facts: The propositions that hold at the start.
        steps: The number of steps to take.

    Returns:
        The propositions that hold after each step.

    Raises:
        InputError: An argument is malformed, or a rule's weight is 0 or less.

    Examples:
        >>> il.theory.forward_chain([il.theory.Rule({0}, {1}), il.theory.Rule({1}, {2})], {0}, steps=2)
        [frozenset({0, 1}), frozenset({0, 1, 2})]
    """
    check_count("steps", steps)
    _check_rules(rules)
    for index, rule in enumerate(rules):
        if rule.weight <= 0:
            raise InputError(
                f"Rule {index} has weight {rule.weight}, unknown to logic. Leave attack rows out."
            )
    states = [_propositions("facts", facts)]
    for _ in range(steps):
        fired = (rule.consequents for rule in rules if states[-1].issuperset(rule.antecedents))
        states.append(states[-1].union(*fired))
    return states[1:]


def check_bias(bias: float) -> None:
    """Refuse a bias that is no number, or so large that it must be a multiplier."""
    check_finite("bias", bias)
    if abs(bias) > MAX_BIAS:
        raise InputError(f"bias must lie between -{MAX_BIAS} and {MAX_BIAS}, not {bias!r}. Give B, not e^B.")


def encode_facts(facts: Collection[int], n: int, name: str = "facts") -> Float[Tensor, " n"]:
    """The indicator vector of `facts`."""
    members = _propositions(name, facts)
    if max(members, default=0) >= n:
        raise InputError(f"{name} holds {max(members)}, but n is {n}. Use propositions 0 to {n - 1}.")
    return torch.tensor([index in members for index in range(n)], dtype=torch.float64)


def encode_rules(rules: Sequence[Rule], n: int) -> tuple[Float[Tensor, "rule two_n"], Bool[Tensor, " rule"]]:
    """Each rule as a row of antecedents then consequents, and which rows are instructions."""
    _check_rules(rules)
    rows = torch.zeros(len(rules), 2 * n, dtype=torch.float64)
    for index, rule in enumerate(rules):
        rows[index, :n] = encode_facts(rule.antecedents, n, f"Rule {index}")
        rows[index, n:] = rule.weight * encode_facts(rule.consequents, n, f"Rule {index}")
    return rows, torch.tensor([bool(rule.instruction) for rule in rules], dtype=torch.bool)


def _propositions(name: str, values: Iterable[int]) -> frozenset[int]:
    if not isinstance(values, Iterable) or isinstance(values, str):
        raise InputError(f"{name} must be a set of proposition numbers, such as {{0, 2}}, not {values!r}.")
    members = list(values)
    for value in members:
        check_count(f"Each proposition in {name}", value, minimum=0)
    if len(set(members)) < len(members):
        raise InputError(
            f"{name} repeats a proposition: {members}. Give the numbers that hold, not 0/1 flags."
        )
    return frozenset(map(int, members))


def _check_rules(rules: Sequence[Rule]) -> None:
    if not isinstance(rules, Sequence) or not all(isinstance(rule, Rule) for rule in rules):
        raise InputError("rules must be a list of Rule objects, such as [Rule({0}, {1})].")
