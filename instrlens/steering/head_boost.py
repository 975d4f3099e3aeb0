"""`HeadBoost`: InstABoost with one bias for each head."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor
from typing_extensions import Self

from instrlens.engine import Edits, Model, Scores
from instrlens.errors import InputError
from instrlens.models import Adapter, Shape
from instrlens.prompts import INSTRUCTION, PromptLike, SpanMask
from instrlens.results import map_figure
from instrlens.steering.attention_method import Amount, AttentionMethod, AttentionSite
from instrlens.steering.fitted import FittedMethod
from instrlens.steering.profiling import rank_heads

if TYPE_CHECKING:
    from instrlens.scoring import Check, Questions, Rule


@dataclass(frozen=True, eq=False, repr=False)
class HeadBoost(FittedMethod, AttentionMethod):
    """Each head adds its own bias to the scores of the span's tokens. `fit` learns the table.

    It also takes `heads`, `layers` and `span`, as in `AttentionMethod`.

    Attributes:
        bias: The table, [layer, head], with a row for each layer that has attention. A negative entry turns that head
            away from the span.
        layer_kinds: What each layer does, if it is for a hybrid. A fit fills this in. Give a table of your own
            `il.Lens(model).layer_kinds`.
        model: The name of the model that it was fitted on.
        fingerprint: A few of that model's logits, by which other weights are noticed.
        losses: The held-out loss before the fit and at each check. The table is that of the lowest, times the
            scale that `report` chose.
        instruction: The text that it was fitted for, or the shortest of several. It refuses to steer any that it
            wasn't fitted for. None, as in a `transferable` copy, steers whichever is marked.
        wordings: Each text that it was fitted for, as its passages and the turns that they stood in. A fit fills
            this in, and a copy with another `instruction` has only that, in no known turn.
        report: What the fit measured: the rule kept and right answers, with the table and without. It is None if
            nothing was measured, and in a copy whose table, heads or layers are changed.

    Raises:
        InputError: `bias` is not a finite two-dimensional tensor, or another argument is malformed.

    Examples:
        >>> boost = il.HeadBoost.fit(model, prompts, replies)
        >>> il.generate(model, prompt, steer=boost)
    """

    bias: Float[Tensor, "layer head"]

    _tensor_field = "bias"

    def __post_init__(self) -> None:
        if not isinstance(self.bias, Tensor) or self.bias.ndim != 2 or not self.bias.isfinite().all():
            raise InputError("bias must be a finite tensor [layer, head]. To fit one, call HeadBoost.fit.")
        super().__post_init__()

    @classmethod
    def _blank(cls, model: Adapter, rows: Sequence[Mapping[str, SpanMask]], span: str) -> Self:
        return cls(
            torch.zeros(len(model.attention_layers), model.n_heads), layer_kinds=model.hybrid_kinds, span=span
        )

    def _edits_with(
        self, values: Float[Tensor, "layer head"], model: Adapter, rows: Sequence[Mapping[str, SpanMask]]
    ) -> Edits:
        steered = copy.copy(self)  # Unlike `replace`, this leaves the values their gradients.
        object.__setattr__(steered, "bias", values)
        return AttentionMethod._edits(steered, model, rows)

    def _identity(self) -> list[Any]:
        return [self.bias.tolist()]

    @property
    def _rows(self) -> dict[int, Float[Tensor, " head"]]:
        return dict(zip(self.attention_layers, self.bias, strict=True))

    def _by_layer(self) -> Float[np.ndarray, "layer head"]:
        """The table with a row of NaN for each layer that has no heads."""
        values = np.full((len(self.layer_kinds or self.bias), self.bias.shape[1]), np.nan, np.float32)
        values[self.attention_layers] = self.bias.numpy()
        return values

    @classmethod
    def fit(
        cls,
        model: Model,
        prompts: Sequence[PromptLike],
        replies: str | Sequence[str] | None = None,
        *,
        check: Rule | Check | None = None,
        teacher: Model | None = None,
        max_harm: float | None = 0.1,
        questions: Questions | None = None,
        max_new_tokens: int | None = None,
        seed: int = 0,
        sparsity: float = 0.0,
        preserve: Sequence[PromptLike] | bool = (),
        preserve_weight: float = 1.0,
        steps: int | None = None,
        learning_rate: float = 0.5,
        held_out: float | Sequence[int] = 0.125,
        end_turn: bool = True,
        span: str = INSTRUCTION,
        chat: bool | None = None,
        fast: bool = True,
        memory_mb: float | None = None,
        progress: bool = True,
    ) -> HeadBoost:
        """Learn a table under which the model keeps an instruction and still answers. No weight changes.

        The fit measures its table on requests that it didn't learn from, and weakens it until its harm is within
        `max_harm`. The measurements are the table's `report`.

        Args:
            model: The model to steer.
            prompts: Prompts in any form, each with its instruction marked. A few dozen are enough.
            replies: For each prompt, a reply that follows the instruction. Without a chat template, a space
                parts it from the prompt. Leave them out to have the fit find replies that pass `check`.
            check: A function from a reply's text to whether it keeps the rule, or an `il.Rule`. A rule's text is the
                instruction of each chat that marks none. Where its `when` says no, it isn't counted or practised.
            teacher: A larger model, which writes replies where this one finds none that pass.
            max_harm: The budget: the share of the unsteered model's right answers that the table may lose. It also
                bounds the rise in the share of replies that loop, recite or are broken. None learns from the
                replies alone, and measures nothing.
            questions: Your own questions, each with a word that a right reply holds, or a list of such words. A
                third are practised, and the others measure the harm. None takes 256 everyday questions in English.
            max_new_tokens: Judge only the first so many tokens of each reply that is gathered or measured. None reads
                replies to their end. One that is cut off even so is counted apart, and is never a pass.
            seed: Chooses the held-out prompts and the order of the others.
            sparsity: A penalty on the table's absolute sum, which sets most heads to exactly 0. Try 0.001.
            preserve: Other prompts with the instruction, whose answers should stay as they are unsteered. True
                takes the practice questions, for a rule that leaves them alone.
            preserve_weight: What divergence on those answers costs, against the loss on `replies`.
            steps: The most Adam steps, each on eight replies. None is 40, or 64 if the fit adds practice.
            learning_rate: Adam's first step size.
            held_out: The share of prompts kept out, to tell when to stop. With 0, every step is taken. A list
                gives the places of the prompts to keep out.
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
            FitError: The fit learnt nothing, or no table both helps and stays within the budget. Its `.result` is
                then the table that helps with the least harm, with its report.
            InputError: An option, a prompt or a reply is malformed, a prompt lacks the span, there are too few
                prompts to hold one out, or too few replies pass. It is refused within `torch.inference_mode()` too.
            ModelError: The model's attention can't be steered, memory runs out, or the loss is not finite.
            Interrupted: On Ctrl-C, once something is learnt. Its `.result` is the best table so far, not measured.
                Any other error from then on has that `.result` too.

        Examples:
            >>> prompts = [il.Prompt(instruction="Answer in brackets.", context=q) for q in questions]
            >>> boost = il.HeadBoost.fit(model, prompts, ["[Paris]", "[blue]", ...])
            >>> boost = il.HeadBoost.fit(model, chats, check=is_french)
        """
        # A fit measures its table, so it lies above this package.
        from instrlens.fitting import FitOptions, fit_head_boost

        options = FitOptions(
            model=model,
            check=check,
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
            running={"chat": chat, "fast": fast, "memory_mb": memory_mb},
        )
        return fit_head_boost(cls, prompts, replies, options)

    def top(self, k: int) -> list[tuple[int, int]]:
        """Choose the most raised heads.

        Args:
            k: How many heads to give.

        Returns:
            `(layer, head)` pairs, the highest bias first, as `heads=` takes them.

        Raises:
            InputError: `k` is not a whole number from 1 to the number of heads.

        Examples:
            >>> il.InstABoost(2.0, heads=il.HeadBoost.fit(model, prompts, replies).top(8))
        """
        return rank_heads(self._by_layer(), k)

    def plot(self) -> Figure:
        """The table as a heat map. Blue heads attend more to the span, and red ones less."""
        title = f"Each head's bias on the {self.span}"
        return map_figure(self._by_layer(), title, self.layer_kinds, rows="head", measure="bias", signed=True)

    def edit(self, scores: Scores, site: AttentionSite) -> Scores:
        return scores + self._rows[site.layer].to(scores)[:, None, None] * site.span

    def _key_bias(self, span: SpanMask) -> tuple[SpanMask, Amount] | None:
        return (span, self._rows) if type(self).edit is HeadBoost.edit else None

    def _heads_by_layer(self, model: Shape) -> dict[int, tuple[bool, ...]]:
        layers, heads = self.bias.shape
        if (layers, heads) != (len(model.attention_layers), model.n_heads):
            raise InputError(
                f"This table has {layers} layers of {heads} heads, and {model.name} has "
                f"{len(model.attention_layers)} of {model.n_heads}. Fit one on this model."
            )
        self._check_layers(model)
        return super()._heads_by_layer(model)

    def __repr__(self) -> str:
        layers, heads = self.bias.shape
        where = [f", {name}={getattr(self, name)!r}" for name in ("heads", "layers") if getattr(self, name)]
        return (
            f"{type(self).__name__}({int(self.bias.count_nonzero())} of {layers}×{heads} heads, "
            f"{self.bias.min():.2f} to {self.bias.max():.2f}{''.join(where)})"
        )
