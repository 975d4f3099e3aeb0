"""`steered` and `attach`: steer a plain transformers model in the user's own calls."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, TypeVar, cast

from torch import nn

from instrlens.engine import AttachedScope, Lens, adapter_of, steered_copy
from instrlens.errors import InputError
from instrlens.steering.finding import attachment
from instrlens.steering.method import Method

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Network = TypeVar("Network", bound=nn.Module)


def steered(
    model: Network,
    tokenizer: PreTrainedTokenizerBase,
    method: Method,
    *,
    instruction: str | Mapping[str, str] | None = None,
    occurrence: int | None = None,
    allow_missing: bool = False,
) -> Network:
    """Make a model that shares the weights and is steered for life, in any thread. The original is untouched.

    Args:
        model: A causal language model of transformers, perhaps with a LoRA.
        tokenizer: Its tokenizer.
        method: A method or a sum of methods.
        instruction: The text to steer toward, which is looked for in each row of each batch. A fitted table
            knows its own. Methods on several spans take a mapping from their names to texts, and latent methods
            take none.
        occurrence: Which match to steer where a row has several: 0 is the first, or the system turn's if that has
            one, and -1 is the last. By default it is the system turn's, and other repeats are an error. For a fitted
            table, only the copies in its own turn count.
        allow_missing: Leave a row without the instruction unsteered. By default it is an error.

    Returns:
        A model of the same class, for `generate`, a `pipeline` or lm-eval. It has the hooks and settings that
        `model` has now, and runs uncompiled.

    Raises:
        InputError: A row lacks the instruction, a table was fitted for another, or a pass can't be steered exactly.
        ModelError: The model's attention can't be steered, or a replaced `forward` is tied to the original.

    Examples:
        >>> served = il.steered(model, tokenizer, il.load_method("rule.safetensors"))
        >>> output = served.generate(**batch)
    """
    _check_arguments(model, method)
    found = attachment(tokenizer, method, instruction, occurrence, allow_missing)
    return cast(Network, steered_copy(model, tokenizer, found))


def attach(
    model: nn.Module,
    tokenizer: PreTrainedTokenizerBase,
    method: Method,
    *,
    instruction: str | Mapping[str, str] | None = None,
    occurrence: int | None = None,
    allow_missing: bool = False,
) -> AbstractContextManager[None]:
    """Within a `with` block, steer a transformers model in your own `generate`, `pipeline` or forward pass.

    The block acts on the model while it is open, as a hook of PyTorch's does. For a reply that may outlive it, or to
    run unsteered work meanwhile, use `steered`.

    Args:
        model: A causal language model of transformers, perhaps with a LoRA.
        tokenizer: Its tokenizer.
        method: A method or a sum of methods.
        instruction: The text to steer toward, which is looked for in each row of each batch. A fitted table
            knows its own. Methods on several spans take a mapping from their names to texts, and latent methods
            take none.
        occurrence: Which match to steer where a row has several: 0 is the first, or the system turn's if that has
            one, and -1 is the last. By default it is the system turn's, and other repeats are an error. For a fitted
            table, only the copies in its own turn count.
        allow_missing: Leave a row without the instruction unsteered. By default it is an error.

    Returns:
        A context manager that can be entered many times. When a block ends, the model is as it was.

    Raises:
        InputError: A row lacks the instruction, a table was fitted for another, a pass can't be steered exactly,
            or a reply outlives the block.
        ModelError: The model's attention can't be steered.

    Examples:
        >>> with il.attach(model, tokenizer, il.load_method("rule.safetensors")):
        ...     output = model.generate(**batch)
    """
    _check_arguments(model, method)
    found = attachment(tokenizer, method, instruction, occurrence, allow_missing)
    return AttachedScope(adapter_of(Lens(model, tokenizer=tokenizer)), found)


def _check_arguments(model: object, method: object) -> None:
    if isinstance(model, Lens) or hasattr(model, "run_with_hooks"):
        raise InputError(
            "This takes a plain transformers model, as from AutoModelForCausalLM. To steer your own calls of "
            "a TransformerLens model, use method.apply(model, span)."
        )
    if not isinstance(method, Method):
        raise InputError(
            f"method must be one such as il.InstABoost(2.0) or il.load_method(path), not {method!r}."
        )
    if method._acts_on_decoding:
        raise InputError(
            "Guidance and a gate take two passes for each token, so they work only in il.generate."
        )
