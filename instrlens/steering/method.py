"""What all steering methods share: scoping around the user's own calls, and combining."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar

from instrlens.engine import Edits, Model, Scope, adapter_of
from instrlens.errors import InputError, check_finite
from instrlens.models import Adapter
from instrlens.prompts import INSTRUCTION, Encoded, SpanMask, Spans
from instrlens.steering.saving import save_method

Row = SpanMask | Encoded | Mapping[str, SpanMask]
SpansByRow = Sequence[Mapping[str, SpanMask]]  # For each prompt of a batch, its spans by name.


class Method(ABC):
    """A way to steer a model. `a + b` applies both, `a` first. To write one, subclass `AttentionMethod`.

    Examples:
        >>> both = il.InstABoost(2.0) + il.InstABoost(-1.0, span="context")
        >>> il.generate(model, il.Prompt(instruction="Be brief.", context="What is a cat?"), steer=both)
    """

    _acts_on_decoding: ClassVar[bool] = False  # It chooses tokens, so it can't be a part of a sum.
    _tensor_field: ClassVar[str | None] = None  # The field that is saved as a tensor.

    def apply(self, model: Model, span: Row | Sequence[Row] | None = None) -> AbstractContextManager[None]:
        """Steer every forward pass within a `with` block, those of `model.generate` included.

        Args:
            model: The model that you will run.
            span: The tokens to steer toward, as a `SpanMask`. Methods on several spans take the encoded prompt,
                or a mapping from names to masks. A list gives one for each row of the batch. Latent methods
                need none.

        Returns:
            A context manager that can be entered many times. When a block ends, the model is as it was.

        Raises:
            InputError: A span is missing or empty, the method doesn't fit the model or is `Gated` or `Guidance`, or
                a pass within the block doesn't fit the spans.
            ModelError: The model is unsupported, or hooks can't steer its attention.

        Examples:
            >>> encoded = il.encode(model, prompt)
            >>> with il.InstABoost(2.0).apply(model, encoded):
            ...     logits = model(encoded.tokens[None])
        """
        adapter = adapter_of(model)
        rows = span if isinstance(span, Sequence) and not isinstance(span, str) else [span]
        return Scope(adapter, self._edits(adapter, [self._named(row) for row in rows]), key="apply")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a built-in method, or a sum of them, atomically. `il.load_method` opens it.

        Args:
            path: The file, such as "rule.safetensors".

        Raises:
            InputError: The method is or holds a class of your own, or the path can't be written.

        Examples:
            >>> il.InstABoost(2.0, layers=range(12)).save("rule.safetensors")
        """
        save_method(self, path)

    def __add__(self, other: Method) -> Method:
        if not isinstance(other, Method):
            return NotImplemented
        if self._acts_on_decoding or other._acts_on_decoding:
            raise InputError(
                "Guidance and a gate can't be parts of a sum. To gate a sum, write il.Gated(a + b)."
            )
        return Combined((*parts_of(self), *parts_of(other)))

    def _recipe_parts(self) -> Sequence[Method]:
        """The methods that its recipe lists."""
        return parts_of(self)

    def _named(self, row: Any) -> Mapping[str, SpanMask]:
        if isinstance(row, Encoded):
            return row.spans
        if isinstance(row, Mapping) or row is None:
            return Spans(row or {})
        if not isinstance(row, SpanMask):
            raise InputError(f"span must be a SpanMask, such as prompt.spans['instruction'], not {row!r}.")
        names = {name for part in parts_of(self) if (name := getattr(part, "span", None))} or {INSTRUCTION}
        if len(names) > 1:
            raise InputError(
                f"This method steers the spans {sorted(names)}. Pass the encoded prompt, not one mask."
            )
        return {names.pop(): row}

    @abstractmethod
    def _edits(self, model: Adapter, rows: SpansByRow) -> Edits:
        """What the method does to prompts with these spans."""


@dataclass(frozen=True, repr=False)
class Combined(Method):
    """A sum of methods."""

    parts: tuple[Method, ...]

    def _edits(self, model: Adapter, rows: SpansByRow) -> Edits:
        return sum((part._edits(model, rows) for part in self.parts), Edits())

    def __repr__(self) -> str:
        return " + ".join(map(repr, self.parts))


def parts_of(method: Method) -> tuple[Method, ...]:
    """The methods of a sum, or else the method alone."""
    return method.parts if isinstance(method, Combined) else (method,)


def check_fraction(name: str, value: float) -> None:
    """Refuse anything but a number above 0 and at most 1."""
    check_finite(name, value)
    if not 0 < value <= 1:
        raise InputError(f"{name} must be above 0 and at most 1, not {value}.")
