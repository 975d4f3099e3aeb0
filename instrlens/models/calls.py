"""What a pass can't tell of the transformers call that it is a part of: `generate`'s prompts, or a lazy pipeline."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, Protocol, runtime_checkable

from jaxtyping import Int
from torch import Tensor, nn

from instrlens.errors import InputError
from instrlens.models.blocks import open_blocks
from instrlens.models.wrapping import wrapped


@runtime_checkable
class Attached(Protocol):
    """The scope of `attach`, as this file sees it."""

    network: nn.Module
    has_spans: bool

    def deferred(self, work: Callable[..., Any]) -> Callable[..., Any]:
        """`work`, made to run inside this scope whenever it is called."""


class Generating(NamedTuple):
    """A call of `generate` that is under way."""

    network: nn.Module
    prompts: Int[Tensor, "prompt pos"]


_GENERATING: ContextVar[Generating | None] = ContextVar("generating", default=None)


def generating(network: nn.Module) -> Generating | None:
    """The call of this model's `generate` that the calling code is inside, if there is one."""
    call = _GENERATING.get()
    return call if call is not None and call.network is network else None


@contextmanager
def watching_calls() -> Iterator[None]:
    """Within a `with` block, see the calls that are made on a model under `attach`."""
    from transformers import GenerationMixin, Pipeline
    from transformers.generation.continuous_batching import ContinuousMixin

    with (
        wrapped(GenerationMixin, "generate", _generate),
        wrapped(ContinuousMixin, "generate_batch", _batch_continuously),
        wrapped(ContinuousMixin, "init_continuous_batching", _batch_continuously),
        wrapped(Pipeline, "get_iterator", _get_iterator),
    ):
        yield


def _attached_to(model: Any) -> list[Attached]:
    """The scopes that act, in the calling code, on a model or on the one that it wraps."""
    scopes = [block.scope for block in open_blocks() if isinstance(block.scope, Attached)]
    return [scope for scope in scopes if any(module is scope.network for module in model.modules())]


def _generate(
    generate: Callable[..., Any],
    model: Any,
    inputs: Tensor | None = None,
    generation_config: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    call = partial(generate, model, inputs, generation_config, *args, **kwargs)
    prompts = kwargs.get("input_ids") if inputs is None else inputs
    if prompts is None or generating(model) or not any(scope.has_spans for scope in _attached_to(model)):
        return call()
    scales = [
        getattr(config, "guidance_scale", None) for config in (generation_config, model.generation_config)
    ]
    if kwargs.get("guidance_scale", next(filter(None, scales), None)) not in (None, 1):
        raise InputError(
            "guidance_scale runs a second pass without the prompt, where attach has no instruction to steer. "
            "Leave it out, or use il.generate with il.Guidance."
        )
    before = _GENERATING.set(Generating(model, prompts))
    try:
        return call()
    finally:
        _GENERATING.reset(before)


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
