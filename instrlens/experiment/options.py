"""The keywords that every analysis takes."""

from typing import Annotated, Any

from instrlens.datasets import Dataset
from instrlens.engine import EngineOptions, Model, Steering
from instrlens.scoring import Check, Rule


class Options(EngineOptions, total=False):
    """The keywords that every analysis takes, beside `fast`, `memory_mb` and `progress`.

    Attributes:
        max_pairs: Stop once this many examples are usable. By default all are run.
        steer: A steering method to apply in every run, screening included.
        chat: Whether to use the chat template. By default it is used if there is one.
        thinking: Let a reasoning model think before it answers. Pairs then need a `check`, which reads the answer
            after the trace.
        tokens_of: Another model with the same vocabulary, or its name. Prompts get its chat template and its first
            token, so that two models that are compared read the same tokens.
        seed: For the bootstrap, and for all else that is random. It is 0 by default.
        check: An `il.Rule`, or its check alone. A pair is then usable if the base's reply passes and the source's
            fails, and it is scored by that reply of the base's in place of any answers.
        max_new_tokens: Judge only so many tokens of each reply. By default replies are read to their end, and the
            first 32 tokens of their answers give the log-probability.

    Examples:
        >>> il.find_onset(model, pairs, max_pairs=16, steer=il.InstABoost(2.0), seed=1)
    """

    max_pairs: int | None
    steer: Steering | None
    chat: bool | None
    thinking: Annotated[bool, False]
    tokens_of: Model | str | None
    seed: Annotated[int, 0]
    check: Rule | Check | None
    max_new_tokens: int | None


def with_check_of(examples: Any, options: Options) -> Options:
    """The options, with the rule that a dataset was made from as their `check` unless they have one."""
    rule = examples.rule if isinstance(examples, Dataset) else None
    return options if rule is None or options.get("check") is not None else {**options, "check": rule}
