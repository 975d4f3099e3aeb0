"""The plugin in a worker: wider attention layers for biases, and changed projections for a `KVBoost`.

A server gets only what its tables need.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.linear import QKVParallelLinear
from vllm.model_executor.models.utils import extract_layer_index
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from instrlens.models import Shape
from instrlens.serving.changing import Changing, Entries
from instrlens.serving.limits import check_backend, check_family, check_layer, refusal
from instrlens.serving.tables import Steered, Table
from instrlens.serving.widening import EXTRA, Flat, Marks, Widening
from instrlens.serving.wrapping import around
from instrlens.steering import KVBoost, bias_table, change_table

STATE = "instrlens"  # The key of the plugin's state in vLLM's config.
STEERED = "instrlens_steered"  # The key of a `Steered` in a request's arguments, which no client can set.


def state_of(tables: Mapping[str, Table]) -> list[Any]:
    """All that a compiled model depends on."""
    return [EXTRA, *([name, table.digest] for name, table in tables.items())]


def biases_of(tables: Mapping[str, Table], config: Any) -> Float[Tensor, "table layer head"]:
    """What each table adds to the scores in the served model."""
    shape = _shape_of(config)
    biases = torch.zeros(len(tables), shape.n_layers, shape.n_heads)
    for at, table in enumerate(tables.values()):
        if not isinstance(table.method, KVBoost):
            biases[at] = bias_table(table.method, shape)
    return biases


def changes_of(
    tables: Mapping[str, Table], config: Any
) -> Float[Tensor, "table layer 2 fitted kv_head d_head"]:
    """What each table adds to the keys and values. Table 0 is none, and adds nothing."""
    model = config.model_config
    shape = _shape_of(config)
    heads = model.get_total_num_kv_heads(), model.get_head_size()
    changes = torch.zeros(1 + len(tables), shape.n_layers, 2, _most_tokens(tables), *heads)
    for at, table in enumerate(tables.values(), start=1):
        if isinstance(table.method, KVBoost):
            check_family(model.hf_text_config.model_type)
            changes[at, :, :, : len(table.method.tokens)] = change_table(table.method, shape, *heads)
    return changes


def _shape_of(config: Any) -> Shape:
    text = config.model_config.hf_text_config
    return Shape(config.model_config.model, ("attention",) * text.num_hidden_layers, text.num_attention_heads)


def _most_tokens(tables: Mapping[str, Table]) -> int:
    """How many tokens the longest `KVBoost` has."""
    methods = [table.method for table in tables.values()]
    return max((len(method.tokens) for method in methods if isinstance(method, KVBoost)), default=0)


def install(tables: Mapping[str, Table]) -> None:
    """Wrap vLLM's model runner, and those of its layers that the tables act in."""
    has_biases = not all(isinstance(table.method, KVBoost) for table in tables.values())
    most_tokens = _most_tokens(tables)
    if has_biases:
        around(Attention, "__init__")(_make_wider)
        around(Attention, "forward")(_attend)
        around(GPUModelRunner, "prepare_inputs")(_mark_spans)
    if most_tokens:
        around(QKVParallelLinear, "forward")(_project)
        around(GPUModelRunner, "prepare_inputs")(_mark_entries)

    @around(GPUModelRunner, "load_model")
    def load_model(load: Callable[..., None], runner: Any, *args: Any, **kwargs: Any) -> None:
        if runner.vllm_config.additional_config.get(STATE) != state_of(tables):
            raise refusal(
                "a worker whose tables are not the front end's, as when a file changes during the start"
            )
        load(runner, *args, **kwargs)
        runner.instrlens_requests = np.zeros((runner.max_num_reqs, 3), dtype=np.int64)
        runner.instrlens_places = np.zeros((runner.max_num_reqs, most_tokens), dtype=np.int64)
        if has_biases:
            _give_biases(runner, biases_of(tables, runner.vllm_config))
        if most_tokens:
            _give_changes(runner, changes_of(tables, runner.vllm_config))

    @around(GPUModelRunner, "add_requests")
    def add_requests(add: Callable[..., None], runner: Any, scheduled: Any) -> None:
        add(runner, scheduled)
        for request in scheduled.scheduled_new_reqs:  # One that was preempted comes as new.
            found = (getattr(request.sampling_params, "extra_args", None) or {}).get(STEERED)
            slot = runner.req_states.req_id_to_index[request.req_id]
            runner.instrlens_requests[slot] = 0
            runner.instrlens_places[slot] = -1
            if found is not None:
                name, start, stop, places = Steered(*found)
                runner.instrlens_requests[slot] = 1 + list(tables).index(name), start, stop
                runner.instrlens_places[slot, : len(places)] = places


def _one_in_each_layer(runner: Any, kind: type, n_layers: int, name: str) -> list[Any]:
    """The model's modules of this very class."""
    found: list[Any] = [module for module in runner.get_model().modules() if isinstance(module, kind)]
    places = [extract_layer_index(one.layer_name if kind is Attention else one.prefix) for one in found]
    if places != list(range(n_layers)) or any(type(module) is not kind for module in found):
        raise refusal(f"a model whose layers don't each have one plain {name}")
    return found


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
    layers = _one_in_each_layer(runner, Attention, biases.shape[1], "attention")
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


def _mark_spans(prepare: Callable[..., Any], runner: Any, *args: Any, **kwargs: Any) -> Any:
    batch = prepare(runner, *args, **kwargs)
    requests = runner.instrlens_requests[batch.idx_mapping_np].repeat(batch.num_scheduled_tokens, axis=0)
    runner.instrlens_marks.write(torch.from_numpy(requests), batch.positions[: len(requests)])
    return batch


def _give_changes(runner: Any, changes: Float[Tensor, "table layer 2 fitted kv_head d_head"]) -> None:
    """Give each projection the changes of its own heads. Where there are more workers than heads, some share one."""
    layers = _one_in_each_layer(runner, QKVParallelLinear, changes.shape[1], "projection of keys and values")
    runner.instrlens_entries = Entries(runner.max_num_tokens, runner.device)
    for layer, of_layer in zip(layers, changes.unbind(1), strict=True):
        part = get_tensor_model_parallel_rank() // layer.num_kv_head_replicas
        own = of_layer.split(layer.num_kv_heads, dim=3)[part]
        layer.instrlens = Changing(
            runner.instrlens_entries, torch.cat(own.unbind(1), dim=2).to(runner.device)
        )


def _project(project: Callable[..., Any], layer: Any, hidden: Tensor) -> Any:
    """vLLM's own models take a bias with the output. Those that run transformers' code take the output alone."""
    output = project(layer, hidden)
    if layer.return_bias:
        return layer.instrlens.change(output[0]), output[1]
    return layer.instrlens.change(output)


def _mark_entries(prepare: Callable[..., Any], runner: Any, *args: Any, **kwargs: Any) -> Any:
    batch = prepare(runner, *args, **kwargs)
    slots = batch.idx_mapping_np.repeat(batch.num_scheduled_tokens)
    tables = torch.from_numpy(runner.instrlens_requests[slots, 0])
    places = torch.from_numpy(runner.instrlens_places[slots])
    runner.instrlens_entries.write(tables, places, batch.positions[: len(slots)])
    return batch
