"""What the methods that are fitted share: their record of the fit, its report, and the guards against misuse."""

from __future__ import annotations

import html
import warnings
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, get_args

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from typing_extensions import Self

from instrlens.engine import Edits, Model
from instrlens.errors import InputError, check_choice
from instrlens.models import Adapter, Shape, adapters_differ, are_alike, fingerprint
from instrlens.prompts import INSTRUCTION, PromptLike, TurnName, Wording, checked_turn
from instrlens.results import LayerKind, as_text, attending, digest, preformatted
from instrlens.steering.attention_method import HeadMethod
from instrlens.steering.fit_report import FitReport
from instrlens.steering.instructions import check_spans, own_wordings
from instrlens.steering.method import SpansByRow

if TYPE_CHECKING:
    from instrlens.scoring import Check, Questions, Rule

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
    _learning_rate: ClassVar[float]  # A fit's default.
    __eq__ = object.__eq__  # The base class's would ignore the tensor.
    __hash__ = object.__hash__

    def __post_init__(self) -> None:
        super().__post_init__()
        is_text = isinstance(self.instruction, str) and self.instruction.strip()
        if self.instruction is not None and not is_text:
            raise InputError(
                f"instruction must be the text that the table is for, or None; not {self.instruction!r}."
            )
        object.__setattr__(self, "wordings", own_wordings(self.wordings, self.instruction))
        own = self._values.detach().to("cpu", torch.float32, copy=True)
        object.__setattr__(self, self._tensor_field, own)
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
    def fit(
        cls,
        model: Model,
        prompts: Sequence[PromptLike],
        replies: str | Sequence[str | None] | None = None,
        *,
        check: Rule | Check | Sequence[Rule | Check] | None = None,
        keep: Sequence[Rule] = (),
        teacher: Model | None = None,
        max_harm: float | None = 0.1,
        questions: Questions | None = None,
        max_new_tokens: int | None = None,
        seed: int = 0,
        sparsity: float = 0.0,
        preserve: Sequence[PromptLike] | bool = (),
        preserve_weight: float = 1.0,
        steps: int | None = None,
        learning_rate: float | None = None,
        held_out: float | Sequence[int] = 0.125,
        end_turn: bool = True,
        span: str = INSTRUCTION,
        chat: bool | None = None,
        fast: bool = True,
        memory_mb: float | None = None,
        progress: bool = True,
    ) -> Self:
        """Learn a method under which the model keeps an instruction and still gives its own reply. No weight changes.

        The fit learns from your replies, and from the model's own with the least change that keeps the rule. It then
        measures the method on requests that it didn't learn from, as the method's `report`.

        Args:
            model: The model to steer.
            prompts: Prompts in any form, each with its instruction marked. A few dozen are enough.
            replies: For each prompt, a reply that follows the instruction. Without a chat template, a space
                parts it from the prompt. Leave them out, or give None for some, to have the fit find replies that
                pass `check`.
            check: A function from a reply's text to whether it keeps the rule, an `il.Rule`, or a list of them. In a
                chat that marks no instruction, one rule marks its own text, and several the system turn. Where a
                rule's `when` says no, the model's own reply is learnt. With no check, the rule is not measured.
            keep: Other rules, which are not taught. The report gives each, and their lost passes count as harm.
            teacher: A larger model, which writes replies where this one finds none that pass.
            max_harm: The budget: the share of the right answers, of the sound replies, of their content or of a
                rule's passes that may be lost, or half of the share of their length. None learns from the
                replies alone, and measures nothing.
            questions: Your own questions, each with a word that a right reply holds, or a list of such words. A
                third are learnt from, and the others measure the harm. None takes 256 everyday questions in English.
            max_new_tokens: Judge only the first so many tokens of each reply that is gathered or measured. None reads
                replies to their end. One that is cut off even so is counted apart, and is never a pass.
            seed: Chooses the held-out prompts and the order of the others.
            sparsity: A penalty on the absolute sum of what is learnt, which sets most of it to exactly 0. For a
                `HeadBoost`, try 0.001.
            preserve: Other prompts with the instruction, whose answers should stay as they are unsteered. True
                takes the built-in requests, for a rule that leaves them alone.
            preserve_weight: What divergence from the model's own replies costs, against the loss on the rule's tokens.
            steps: The most Adam steps, each on eight replies. None is 32, and 64 more for a rule that is slow to
                learn. With `max_harm=None` it is 40.
            learning_rate: Adam's first step size. None is 0.5 for a `HeadBoost`, and 0.015 for a `KVBoost`.
            held_out: The share of prompts kept out for the report or, with `max_harm=None`, to tell when to stop. A
                list gives their places.
            end_turn: Whether the turn ends after each reply. Pass False if they are only openings.
            span: The name of the span to steer toward.
            chat: Whether to use the chat template. None uses it if there is one.
            fast: False runs the plain hook loop, one prompt at a time. So does a model on which the fast path can't
                be exact, with a warning.
            memory_mb: Working MiB to aim for, above the weights. None is 512, or a third of what a GPU has free.
            progress: Whether to print the report, and show a progress bar once a stage has taken two seconds.

        Returns:
            The fitted method.

        Raises:
            FitError: The fit learnt nothing, or its method doesn't help or is over the budget. Its `.result` is then
                that method, with its report.
            InputError: An option, a prompt or a reply is malformed, a prompt lacks the span, there are too few
                prompts to hold one out, or too few replies pass. It is refused within `torch.inference_mode()` too.
            ModelError: The model's attention can't be steered, memory runs out, or the loss is not finite.
            Interrupted: On Ctrl-C, once something is learnt. Its `.result` is the best method so far, not measured.
                Any other error from then on has that `.result` too.

        Examples:
            >>> prompts = [il.Prompt(instruction="Answer in brackets.", context=q) for q in questions]
            >>> boost = il.HeadBoost.fit(model, prompts, ["[Paris]", "[blue]", ...])
            >>> boost = il.KVBoost.fit(model, chats, check=is_french)
        """
        # A fit measures its method, so it lies above this package.
        from instrlens.fitting import Fit, FitOptions

        options = FitOptions(
            model=model,
            check=check,
            keep=keep,
            teacher=teacher,
            max_harm=max_harm,
            questions=questions,
            max_new_tokens=max_new_tokens,
            seed=seed,
            sparsity=sparsity,
            preserve=preserve,
            preserve_weight=preserve_weight,
            steps=steps,
            learning_rate=learning_rate,
            held_out=held_out,
            end_turn=end_turn,
            span=span,
            progress=progress,
            chat=chat,
            fast=fast,
            memory_mb=memory_mb,
        )
        return Fit(prompts, replies, options).run(cls)

    @classmethod
    @abstractmethod
    def _blank(cls, model: Adapter, rows: SpansByRow, span: str) -> Self:
        """One that changes nothing, from which a fit on prompts with these spans can start."""

    @abstractmethod
    def _edits_with(self, values: Values, model: Adapter, rows: SpansByRow) -> Edits:
        """Its edits, with `values` in the place of its own tensor. Gradients flow to them."""

    @abstractmethod
    def _identity(self) -> list[Any]:
        """Plain values that stand for its tensor, by which a report is held to it."""

    @property
    def _values(self) -> Values:
        return getattr(self, self._tensor_field)

    def _with(self, values: Values) -> Self:
        """A copy with another tensor."""
        changed: dict[str, Any] = {self._tensor_field: values}
        return replace(self, **changed)

    def _by_layer(self, rows: Float[Tensor, "row column"]) -> Float[np.ndarray, "layer column"]:
        """A row for each of its tensor's, among rows of NaN for the layers that have no attention."""
        values = np.full((len(self.layer_kinds or rows), rows.shape[1]), np.nan, np.float32)
        values[self.attention_layers] = rows.numpy()
        return values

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

    def _edits(self, model: Adapter, rows: SpansByRow) -> Edits:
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
