"""A model's layers and heads, and the check of those that a user names."""

import numbers
from collections.abc import Iterable
from dataclasses import dataclass

from instrlens.errors import InputError
from instrlens.results import LayerKind, attending


@dataclass(eq=False, repr=False)
class Shape:
    """All that a method must know of a model to choose its heads. It needs no weights."""

    name: str
    kinds: tuple[LayerKind, ...]
    n_heads: int

    @property
    def n_layers(self) -> int:
        """How many layers there are."""
        return len(self.kinds)

    @property
    def attention_layers(self) -> list[int]:
        """The layers that have heads. In a hybrid, not all do."""
        return attending(self.kinds)

    @property
    def hybrid_kinds(self) -> tuple[LayerKind, ...]:
        """`kinds`, as results record them: empty if all layers are of attention alone."""
        return () if set(self.kinds) == {"attention"} else self.kinds

    def checked_layers(self, layers: int | Iterable[int] | None) -> list[int]:
        """A user's `layers` argument, in order. None is all."""
        if layers is None:
            return list(range(self.n_layers))
        chosen = list(layers) if isinstance(layers, Iterable) else [layers]
        if not chosen:
            raise InputError("layers is empty. Name at least one, or pass None for all.")
        for layer in chosen:
            if not isinstance(layer, numbers.Integral) or not 0 <= int(layer) < self.n_layers:
                raise InputError(f"{self.name} has no layer {layer!r}. Use 0 to {self.n_layers - 1}.")
        return sorted(set(map(int, chosen)))

    def checked_attention_layers(self, layers: int | Iterable[int] | None) -> list[int]:
        """Those of a user's `layers` that have attention. There must be one."""
        chosen = self.checked_layers(layers)
        if found := sorted(set(chosen).intersection(self.attention_layers)):
            return found
        raise InputError(
            f"{self.name} has no attention in layer {' or '.join(map(str, chosen))}. It is a hybrid, whose heads are "
            f"in the layers {self.attention_layers}."
        )
