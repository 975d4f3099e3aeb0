"""What the methods that are fitted share: their record of the fit, its report, and the guards against misuse."""

from __future__ import annotations

import html
import warnings
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, get_args

import torch
from jaxtyping import Float
from torch import Tensor
from typing_extensions import Self

from instrlens.engine import Edits
from instrlens.errors import InputError, check_choice
from instrlens.models import Adapter, Shape, adapters_differ, are_alike, fingerprint
from instrlens.prompts import SpanMask, TurnName, Wording, checked_turn
from instrlens.results import LayerKind, as_text, attending, digest, preformatted
from instrlens.steering.attention_method import HeadMethod
from instrlens.steering.fit_report import FitReport
from instrlens.steering.instructions import check_spans, own_wordings

Values = Float[Tensor, "layer ..."]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FittedMethod(HeadMethod):
    """A method that is one tensor, with a row for each layer that has attention. `HeadBoost` describes its fields."""

    layer_kinds: Sequence[LayerKind] = ()
    model: str | None = None
    fingerprint: Sequence[float] = ()
    losses: Sequence[float] = ()
    instruction: str | None = None
    report: FitReport | None = None
    wordings: Sequence[Wording] = ()

    _tensor_field: ClassVar[str]
    __eq__ = object.__eq__  # The base class's would ignore the tensor.
    __hash__ = object.__hash__

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.instruction is not None and not (
            isinstance(self.instruction, str) and self.instruction.strip()
        ):
            raise InputError(
                f"instruction must be the text that the table is for, or None; not {self.instruction!r}."
            )
        object.__setattr__(self, "wordings", own_wordings(self.wordings, self.instruction))
        object.__setattr__(
            self, self._tensor_field, self._values.detach().to("cpu", torch.float32, copy=True)
        )
        for name in ("fingerprint", "losses"):
            object.__setattr__(self, name, tuple(map(float, getattr(self, name))))
        object.__setattr__(self, "layer_kinds", tuple(self.layer_kinds))
        for kind in self.layer_kinds:
            check_choice("Each of layer_kinds", kind, get_args(LayerKind))
        if len(self.attention_layers) != len(self._values):
            raise InputError(
                f"{self._tensor_field} needs a row for each of the attention layers, {self.attention_layers}."
            )
        if self.report is not None:
            if not isinstance(self.report, FitReport):
                raise InputError(f"report comes from a fit, and can't be {self.report!r:.80}. Leave it out.")
            table = digest([*self._identity(), self.heads, self.layers, self.span])
            is_its_own = self.report.table in ("", table)
            object.__setattr__(self, "report", replace(self.report, table=table) if is_its_own else None)

    @classmethod
    @abstractmethod
    def _blank(cls, model: Adapter, rows: Sequence[Mapping[str, SpanMask]], span: str) -> Self:
        """One that changes nothing, from which a fit on prompts with these spans can start."""

    @abstractmethod
    def _edits_with(self, values: Values, model: Adapter, rows: Sequence[Mapping[str, SpanMask]]) -> Edits:
        """Its edits, with `values` in the place of its own tensor. Gradients flow to them."""

    @abstractmethod
    def _identity(self) -> list[Any]:
        """Plain values that stand for its tensor, by which a report is held to it."""

    @property
    def _values(self) -> Values:
        return getattr(self, self._tensor_field)

    def _with(self, values: Values, **fields: Any) -> Self:
        """A copy with another tensor."""
        fields[self._tensor_field] = values
        return replace(self, **fields)

    @property
    def attention_layers(self) -> list[int]:
        """The layer of each of its tensor's rows."""
        return attending(self.layer_kinds) if self.layer_kinds else list(range(len(self._values)))

    def transferable(self) -> Self:
        """A copy that steers any instruction. It carries over what it has learnt, so check its replies."""
        return replace(self, instruction=None)

    def in_turn(self, turn: TurnName) -> Self:
        """Say in whose turn the instruction is steered, in a copy. A fit records the turn that it stood in.

        Args:
            turn: "system", "later system" for a system message after the first request, "user", "assistant",
                "tool" or "any".

        Returns:
            The same table, which `attach` and the server steer in that turn.

        Raises:
            InputError: `turn` is none of these, or the table records no instruction.

        Examples:
            >>> il.load_method("rule.safetensors").in_turn("user").save("rule.safetensors")
        """
        if self.instruction is None:
            raise InputError("This table records no instruction. Give it one with dataclasses.replace.")
        moved = [
            tuple(replace(passage, turn=checked_turn(turn), occurrence=None) for passage in wording)
            for wording in self.wordings
        ]
        return replace(self, wordings=tuple(dict.fromkeys(moved)))

    def _check_layers(self, model: Shape) -> None:
        if self.attention_layers != model.attention_layers:
            raise InputError(
                f"This table is for attention in the layers {self.attention_layers}, and {model.name} has it in "
                f"{model.attention_layers}. Fit one on it, or give yours layer_kinds=il.Lens(model).layer_kinds."
            )

    def _edits(self, model: Adapter, rows: Sequence[Mapping[str, SpanMask]]) -> Edits:
        edits = self._edits_with(self._values, model, rows)
        check_spans(self.wordings, model.tokenizer, [row[self.span] for row in rows])
        # In half precision, rounding can hide an adapter's effect on the logits.
        if adapters_differ(self.model or "", model.name_with_adapters) or (
            self.fingerprint and not are_alike(self.fingerprint, fingerprint(model))
        ):
            warnings.warn(
                f"This table was fitted on {self.model or 'another model'}, and the weights of "
                f"{model.name_with_adapters} are not the same as those were. Check that it still works, or fit "
                "it again.",
                stacklevel=1,  # One place, so that Python shows it once and not for each prompt.
            )
        return edits

    def _repr_html_(self) -> str:
        report = "" if self.report is None else self.report._repr_html_()
        return as_text(preformatted(html.escape(repr(self)))) + report
