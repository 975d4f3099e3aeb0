"""What a user asks of a fit."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from instrlens.engine import Model, adapter_of
from instrlens.errors import InputError, check_count, check_finite
from instrlens.prompts import INSTRUCTION, Encoded, Encoder, PromptLike
from instrlens.scoring import (
    ANY_REPLY,
    NOT_APPLICABLE,
    PASSES,
    Check,
    Questions,
    Reply,
    Rule,
    Scorer,
    checked_questions,
)


@dataclass(frozen=True, kw_only=True)
class FitOptions:
    """The arguments of `HeadBoost.fit`, which describes them."""

    model: Model
    check: Rule | Check | Sequence[Rule | Check] | None = None
    keep: Sequence[Rule] = ()
    teacher: Model | None = None
    max_harm: float | None = 0.1
    questions: Questions | None = None
    max_new_tokens: int | None = None
    seed: int = 0
    sparsity: float = 0.0
    preserve: Sequence[PromptLike] | bool = ()
    preserve_weight: float = 1.0
    steps: int | None = None
    learning_rate: float | None = None
    held_out: float | Sequence[int] = 0.125
    end_turn: bool = True
    span: str = INSTRUCTION
    chat: bool | None = None
    fast: bool = True
    memory_mb: float | None = None
    progress: bool = True

    def __post_init__(self) -> None:
        check_count("seed", self.seed, minimum=0)
        for name in ("steps", "max_new_tokens"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        rate = 1.0 if self.learning_rate is None else self.learning_rate
        check_finite("learning_rate", rate)
        for name in ("sparsity", "preserve_weight"):
            check_finite(name, getattr(self, name))
        if min(self.sparsity, self.preserve_weight) < 0 or rate <= 0:
            raise InputError("sparsity and preserve_weight must be at least 0, and learning_rate above 0.")
        if not isinstance(self.keep, list | tuple) or not all(isinstance(one, Rule) for one in self.keep):
            raise InputError(f"keep is a list of il.Rule, not {self.keep!r:.80}.")
        if self.keep and self.max_harm is None:
            raise InputError("With max_harm=None nothing is measured, so leave keep= out.")
        names = [scorer.rule or scorer.name for scorer in (*self.scorers, *self.kept_scorers)]
        if len(set(names)) < len(names):
            raise InputError(
                f"A report tells rules apart by their texts or names, and these repeat: {names}. "
                "Give each once, as an il.Rule."
            )
        checked_questions(self.questions)
        if not self.scorers and self.teacher is not None:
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

    @property
    def running(self) -> dict[str, Any]:
        """The keywords that every run of the model gets."""
        return {"chat": self.chat, "fast": self.fast, "memory_mb": self.memory_mb}

    @property
    def checks(self) -> list[Any]:
        """The rules and checks to teach."""
        if isinstance(self.check, list | tuple):
            return list(self.check)
        return [] if self.check is None else [self.check]

    @cached_property
    def scorers(self) -> list[Scorer]:
        """Their scorers."""
        return list(map(Scorer.of, self.checks))

    @cached_property
    def kept_scorers(self) -> list[Scorer]:
        """Those of the rules that are only measured."""
        return list(map(Scorer.of, self.keep))

    @cached_property
    def encoder(self) -> Encoder:
        """Encodes prompts for the model."""
        return adapter_of(self.model).encoder(self.chat)

    def applies(self, prompt: Encoded) -> bool:
        """Whether any rule to teach covers a prompt. With no check, each is taken to be covered."""
        return any(scorer.applies(prompt.messages) for scorer in self.scorers or [ANY_REPLY])

    def verdict(self, prompt: Encoded, text: str, stop_reason: str = "end") -> str:
        """A reply's verdict under all of the rules to teach. With no check, any sound reply passes."""
        reply = Reply.to(prompt, text, stop_reason, self.max_new_tokens)
        return joint_verdict([scorer.verdict(reply) for scorer in self.scorers or [ANY_REPLY]])


def joint_verdict(verdicts: Sequence[str]) -> str:
    """The verdict under several rules at once: the first that is no pass, of the rules that apply."""
    applying = [verdict for verdict in verdicts if verdict != NOT_APPLICABLE]
    return next(
        (verdict for verdict in applying if verdict != PASSES), PASSES if applying else NOT_APPLICABLE
    )
