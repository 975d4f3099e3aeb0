"""What a fit needs of a method, and users don't."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from instrlens.engine import Edits
from instrlens.models import Adapter
from instrlens.steering.fitted import FittedMethod, Values
from instrlens.steering.method import SpansByRow

M = TypeVar("M", bound=FittedMethod)


def blank_method(kind: type[M], model: Adapter, rows: SpansByRow, span: str) -> M:
    """A method that changes nothing, from which a fit on prompts with these spans can start."""
    return kind._blank(model, rows, span)


@dataclass(frozen=True)
class Trainable(Generic[M]):
    """A method, seen as the one tensor that a fit trains."""

    method: M

    @property
    def values(self) -> Values:
        """That tensor."""
        return self.method._values

    @property
    def learning_rate(self) -> float:
        """The default for its kind."""
        return self.method._learning_rate

    def with_values(self, values: Values) -> M:
        """A copy of the method with another tensor."""
        return self.method._with(values)

    def edits(self, values: Values, model: Adapter, rows: SpansByRow) -> Edits:
        """The edits of that copy, through which gradients flow to `values`."""
        return self.method._edits_with(values, model, rows)
