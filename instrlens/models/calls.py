"""What a pass can't tell of the transformers call that it is a part of: `generate`'s prompts, or a lazy pipeline."""

import inspect
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol, runtime_checkable

from jaxtyping import Int
from torch import Tensor, nn

from instrlens.errors import InputError
from instrlens.models.blocks import open_blocks
from instrlens.models.wrapping import wrapped


@runtime_checkable
class Attached(Protocol):
    """The scope of `attach`, as this file sees it."""

    network: nn.Module

    def deferred(self, work: Callable[..., Any]) -> Callable[..., Any]:
        """`work`, made to run inside this scope whenever it is called."""


def generate_prompts(network: nn.Module) -> Int[Tensor, "batch pos"] | None:
    """The prompts of the call of this model's `generate` that the calling code is inside, if there is one.

    They are read off the stack, since the method may have been bound before any block could wrap it.
    """
    from transformers import GenerationMixin

    code = inspect.unwrap(GenerationMixin.generate).__code__
    calls = [frame.f_locals for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code is code]
    call = next((call for call in reversed(calls) if call["self"] is network), None)
    if call is None:
        return None
    if getattr(call.get("generation_config"), "guidance_scale", None) not in (None, 1):
        raise InputError(
            "guidance_scale runs a second pass without the prompt, where attach has no instruction to steer. "
            "Leave it out, or use il.generate with il.Guidance."
        )
    return call.get("input_ids")


@contextmanager
def watching_calls() -> Iterator[None]:
    """Within a `with` block, see the calls that are made on a model under `attach`."""
    from transformers import Pipeline
    from transformers.generation.continuous_batching import ContinuousMixin

    with (
        wrapped(ContinuousMixin, "generate_batch", _batch_continuously),
        wrapped(ContinuousMixin, "init_continuous_batching", _batch_continuously),
        wrapped(Pipeline, "get_iterator", _get_iterator),
    ):
        yield


def _attached_to(model: Any) -> list[Attached]:
    """The scopes that act, in the calling code, on a model or on the one that it wraps."""
    scopes = [block.scope for block in open_blocks() if isinstance(block.scope, Attached)]
    return [scope for scope in scopes if any(module is scope.network for module in model.modules())]


def _batch_continuously(method: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    if _attached_to(model):
        raise InputError(
            "generate_batch and continuous batching pack all requests into one row of a paged cache, which attach "
            "can't steer. Pad the prompts into a batch, and use generate."
        )
    return method(model, *args, **kwargs)


def _get_iterator(get_iterator: Callable[..., Any], pipeline: Any, *args: Any, **kwargs: Any) -> Any:
    """Given a generator or a dataset, a pipeline runs the model only as its results are read."""
    results = get_iterator(pipeline, *args, **kwargs)
    for scope in _attached_to(pipeline.model):
        results.loader.infer = scope.deferred(results.loader.infer)
    return results
