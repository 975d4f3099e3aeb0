"""What a method costs, as `scoring.measure_harm` finds it and a fit's report keeps it."""

from collections.abc import Iterable
from dataclasses import dataclass

RIGHT_ANSWERS = "right answers"
FEWEST_BEFORE = 10  # With fewer right answers or passes unsteered, a loss of them can't be told from chance.


@dataclass(frozen=True)
class Loss:
    """The share of one good thing that is lost, against the unsteered model. A gain is negative.

    Attributes:
        measure: What is lost, such as "right answers".
        share: How much of it.
        low: The lower end of the 95% interval, which is paired by request.
        high: Its upper end.
        n: How many of the unsteered replies it is a share of.
        weight: What the share counts for in the harm.

    Examples:
        >>> {loss.measure: loss.share for loss in boost.report.losses}
    """

    measure: str
    share: float
    low: float
    high: float
    n: int
    weight: float = 1.0


def harm_of(losses: Iterable[Loss]) -> float:
    """The greatest of some losses, each at its weight. It is 0 if nothing is lost."""
    return max([0.0, *(loss.weight * loss.share for loss in losses)])
