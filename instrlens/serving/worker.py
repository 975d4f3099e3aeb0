"""The plugin in a worker: wider attention layers, and the marks of each step's tokens."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.models.utils import extract_layer_index
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from instrlens.models import Shape
from instrlens.serving.limits import check_backend, check_layer, refusal
from instrlens.serving.tables import Steered, Table
from instrlens.serving.widening import EXTRA, Flat, Marks, Widening
from instrlens.serving.wrapping import around
from instrlens.steering import bias_table

STATE = "instrlens"  # The key of the plugin's state in vLLM's config.
STEERED = "instrlens_steered"  # The key of a `Steered` in a request's arguments, which no client can set.


def state_of(tables: Mapping[str, Table]) -> list[Any]:
    """All that a compiled model depends on."""
    return [EXTRA, *([name, table.digest] for name, table in tables.items())]


def biases_of(tables: Mapping[str, Table], config: Any) -> Float[Tensor, "table layer head"]:
    """What each table adds in the served model."""
    text = config.model_config.hf_text_config
    shape = Shape(
        config.model_config.model, ("attention",) * text.num_hidden_layers, text.num_attention_heads
    )
    return torch.stack([bias_table(table.method, shape) for table in tables.values()])


def install(tables: Mapping[str, Table]) -> None:
    """Wrap vLLM's attention layer and its model runner."""
    around(Attention, "__init__")(_make_wider)
    around(Attention, "forward")(_attend)
    around(GPUModelRunner, "prepare_inputs")(_mark_tokens)

    @around(GPUModelRunner, "load_model")
    def load_model(load: Callable[..., None], runner: Any, *args: Any, **kwargs: Any) -> None:
        if runner.vllm_config.additional_config.get(STATE) != state_of(tables):
            raise refusal(
                "a worker whose tables are not the front end's, as when a file changes during the start"
            )
        load(runner, *args, **kwargs)
        _give_biases(runner, biases_of(tables, runner.vllm_config))

    @around(GPUModelRunner, "add_requests")
    def add_requests(add: Callable[..., None], runner: Any, scheduled: Any) -> None:
        add(runner, scheduled)
        for request in scheduled.scheduled_new_reqs:  # One that was preempted comes as new.
            found = (getattr(request.sampling_params, "extra_args", None) or {}).get(STEERED)
            slot = runner.req_states.req_id_to_index[request.req_id]
            runner.instrlens_requests[slot] = 0
            if found is not None:
                name, start, stop = Steered(*found)
                runner.instrlens_requests[slot] = 1 + list(tables).index(name), start, stop


def _make_wider(make: Callable[..., None], layer: Any, *args: Any, **kwargs: Any) -> None:
    call = inspect.signature(make).bind(layer, *args, **kwargs)
    call.apply_defaults()
    check_layer(call.arguments)
    call.arguments["head_size"] += EXTRA  # The scale is an argument of its own, and stays.
    call.arguments["head_size_v"] = None
    make(*call.args, **call.kwargs)
    check_backend(layer)


def _give_biases(runner: Any, biases: Float[Tensor, "table layer head"]) -> None:
    """Give each attention layer the biases of its own heads, which are some of all under tensor parallelism."""
    layers = [module for module in runner.get_model().modules() if isinstance(module, Attention)]
    places = [extract_layer_index(layer.layer_name) for layer in layers]
    if places != list(range(biases.shape[1])) or any(type(layer) is not Attention for layer in layers):
        raise refusal("a model whose layers don't each have one plain attention")
    runner.instrlens_requests = np.zeros((runner.max_num_reqs, 3), dtype=np.int64)
    runner.instrlens_marks = Marks(runner.max_num_tokens, runner.dtype, runner.device)
    for layer, of_layer in zip(layers, biases.unbind(1), strict=True):
        own = of_layer.split(layer.num_heads, dim=1)[get_tensor_model_parallel_rank()]
        layer.instrlens = Widening.of(runner.instrlens_marks, own, layer.impl.scale, layer.head_size - EXTRA)


def _attend(
    attend: Callable[..., Flat], layer: Any, query: Flat, key: Flat, value: Flat, *others: Any, **options: Any
) -> Flat:
    if others or options or key is None:  # The first, dummy run finds that.
        raise refusal("a model that writes its cache or shapes its attention's output itself")
    return layer.instrlens.narrow(attend(layer, *layer.instrlens.widen(query, key, value)))


def _mark_tokens(prepare: Callable[..., Any], runner: Any, *args: Any, **kwargs: Any) -> Any:
    batch = prepare(runner, *args, **kwargs)
    requests = runner.instrlens_requests[batch.idx_mapping_np].repeat(batch.num_scheduled_tokens, axis=0)
    runner.instrlens_marks.write(torch.from_numpy(requests), batch.positions[: len(requests)])
    return batch
