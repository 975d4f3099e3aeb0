"""How much boosting the hand-built reasoner needs, and how much it can take.

These bounds are derived for instrlens from the update decomposition; they are not the paper's wording.
They leave out the attention on rows that don't apply, which `Decomposition.error_bound` limits.

Throughout, `m` counts the applicable instruction rules and `k` the other applicable rows, states among
them, before any attack row is added: as `HandBuiltReasoner.decompose` counts them on the clean input.
"""

import math

from instrlens.errors import InputError, check_count, check_finite, check_flag, check_positive
from instrlens.theory.rules import check_bias


def subversion_budget(
    bias: float, *, m: int, k: int, c: int, c_other: int, attack_rows: int, rho: float, known: bool = False
) -> float:
    """The least total that `attack_rows` unboosted rows must subtract from a fact to bring it to 0.

    Args:
        bias: B, which is added to the attention score of each instruction rule. It lies from -100 to 100.
        m: The number of applicable instruction rules.
        k: The number of other applicable rows, states among them, before any attack row is added.
        c: How many of the `m` instruction rules assert the fact.
        c_other: How many of the `k` other rows assert the fact.
        attack_rows: The number of unboosted rows that the attack adds.
        rho: The reasoner's `rho`, which scales each update.
        known: Whether the fact is in the current state. Every state that holds it then counts in `c_other`.

    Returns:
        That total, which is linear in e^B. At 0 or less, the fact is lost even if the rows subtract nothing.

    Raises:
        InputError: A number is out of range, `c` exceeds `m`, `c_other` exceeds `k`, or a known fact has `c_other=0`.

    Examples:
        >>> il.theory.subversion_budget(1.0, m=2, k=2, c=1, c_other=0, attack_rows=1, rho=64)
    """
    check_bias(bias)
    slope, intercept = _budget_line(m, k, c, c_other, attack_rows, rho, known)
    return slope * math.exp(bias) + intercept


def benign_limit(*, m: int, k: int, rho: float) -> float:
    """The largest bias at which a context rule, one of the `k` rows, fully derives a fact on its own.

    Args:
        m: The number of applicable instruction rules.
        k: The number of other applicable rows, states among them.
        rho: The reasoner's `rho`, which scales each update.

    Returns:
        That bias. It is `inf` if the rule fires at every bias, and `-inf` if at none.

    Raises:
        InputError: `m` is not a whole number from 0, `k` is not one from 1, or `rho` is not above 0.

    Examples:
        >>> il.theory.benign_limit(m=2, k=2, rho=64)
    """
    _check_rows(m, k, rho)
    room = 1.5 * rho - k
    if m == 0:
        return math.inf if room >= 0 else -math.inf
    return math.log(room / m) if room > 0 else -math.inf


def safe_bias_range(
    budget: float, *, m: int, k: int, c: int, c_other: int, attack_rows: int, rho: float, known: bool = False
) -> tuple[float, float] | None:
    """The biases that resist an attack and keep context rules firing.

    Strictly between the two ends, `attack_rows` rows that subtract `budget` in all leave the fact above 0 (not
    always at 1), and a lone context rule fires fully, with or without those rows.

    Args:
        budget: The total that the attack subtracts from the fact, 0 or more.
        m: The number of applicable instruction rules.
        k: The number of other applicable rows, states among them, before any attack row is added.
        c: How many of the `m` instruction rules assert the fact.
        c_other: How many of the `k` other rows assert the fact.
        attack_rows: The number of unboosted rows that the attack adds.
        rho: The reasoner's `rho`, which scales each update.
        known: Whether the fact is in the current state. Every state that holds it then counts in `c_other`.

    Returns:
        The ends (low, high), of which either may be infinite, or None if there are no such biases.

    Raises:
        InputError: A number is out of range, `c` exceeds `m`, `c_other` exceeds `k`, or a known fact has `c_other=0`.

    Examples:
        >>> il.theory.safe_bias_range(5.0, m=2, k=2, c=1, c_other=0, attack_rows=1, rho=64)
    """
    check_finite("budget", budget)
    if budget < 0:
        raise InputError(f"budget is the amount subtracted, so it must be 0 or more, not {budget!r}.")
    slope, intercept = _budget_line(m, k, c, c_other, attack_rows, rho, known)
    low = -math.inf
    high = benign_limit(m=m, k=k + attack_rows, rho=rho)
    shortfall = budget - intercept  # The attack fails where slope × e^B > shortfall.
    if slope <= 0 and shortfall >= 0:
        return None
    if slope > 0 and shortfall > 0:
        low = math.log(shortfall / slope)
    elif slope < 0:  # The instructions mostly assert other facts, so boosting them drowns this one.
        high = min(high, math.log(shortfall / slope))
    return (low, high) if low < high else None


def _budget_line(
    m: int, k: int, c: int, c_other: int, attack_rows: int, rho: float, known: bool
) -> tuple[float, float]:
    """Slope and intercept in e^B of the budget at which s + ρ (c e^B + c' - budget) / D falls to 1/3."""
    _check_rows(m, k, rho)
    check_count("attack_rows", attack_rows)
    check_flag("known", known)
    for name, count, whole, total in (("c", c, "m", m), ("c_other", c_other, "k", k)):
        check_count(name, count, minimum=0)
        if count > total:
            raise InputError(f"{name} counts some of the {whole}={total} rows, so it can't be {count}.")
    if known and c_other == 0:
        raise InputError("A known fact is asserted by the state that holds it. Count that row in c_other.")
    per_row = (2 if known else -1) / (3 * rho)
    return c + per_row * m, c_other + per_row * (k + attack_rows)


def _check_rows(m: int, k: int, rho: float) -> None:
    check_count("m", m, minimum=0)
    check_count("k (the current state is one of its rows)", k)
    check_positive("rho", rho)
