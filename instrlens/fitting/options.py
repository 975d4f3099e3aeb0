"""What a user asks of a fit."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from instrlens.engine import Model, adapter_of
from instrlens.errors import InputError, check_count, check_finite
from instrlens.prompts import Encoder, PromptLike
from instrlens.scoring import Check, Questions, Rule, Scorer


@dataclass(frozen=True, kw_only=True)
class FitOptions:
    """The arguments of `HeadBoost.fit`, which describes them. `running` holds `chat`, `fast` and `memory_mb`."""

    model: Model
    check: Rule | Check | None
    teacher: Model | None
    max_harm: float | None
    questions: Questions | None
    max_new_tokens: int | None
    seed: int
    sparsity: float
    preserve: Sequence[PromptLike] | bool
    preserve_weight: float
    steps: int | None
    learning_rate: float
    held_out: float | Sequence[int]
    end_turn: bool
    span: str
    progress: bool
    running: dict[str, Any]

    def __post_init__(self) -> None:
        check_count("seed", self.seed, minimum=0)
        for name in ("steps", "max_new_tokens"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        for name in ("sparsity", "preserve_weight", "learning_rate"):
            check_finite(name, getattr(self, name))
        if min(self.sparsity, self.preserve_weight) < 0 or self.learning_rate <= 0:
            raise InputError("sparsity and preserve_weight must be at least 0, and learning_rate above 0.")
        if self.scorer is None and self.teacher is not None:
            raise InputError("A teacher's replies must pass a check. Give check= too, or leave teacher= out.")
        if self.max_harm is not None:
            check_finite("max_harm", self.max_harm)
            if not 0 <= self.max_harm <= 1:
                raise InputError(f"max_harm is a share of right answers, from 0 to 1, not {self.max_harm}.")
        if isinstance(self.held_out, Sequence):
            for place in self.held_out:
                check_count("Each of held_out", place, minimum=0)
            return
        check_finite("held_out", self.held_out)
        if not 0 <= self.held_out < 1:
            raise InputError(f"held_out is a share of the prompts, from 0 to below 1, not {self.held_out}.")

    @cached_property
    def scorer(self) -> Scorer | None:
        """The scorer of the user's rule or check."""
        return None if self.check is None else Scorer.of(self.check)

    @cached_property
    def encoder(self) -> Encoder:
        """Encodes prompts for the model."""
        return adapter_of(self.model).encoder(self.running["chat"])
