"""Put the plugin into vLLM, in whichever of its processes this is."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

from vllm import envs
from vllm.engine.arg_utils import EngineArgs
from vllm.tokenizers.registry import tokenizer_args_from_config

from instrlens.results import short_name
from instrlens.serving import front_end, worker
from instrlens.serving.limits import check_config
from instrlens.serving.tables import Table, read_tables
from instrlens.serving.wrapping import around


def install(registered: str) -> None:
    """Serve the tables that `registered` names."""
    tables = read_tables(registered)

    @around(EngineArgs, "create_engine_config")
    def create_engine_config(create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        config = create(*args, **kwargs)
        tokenizer_mode, *_ = tokenizer_args_from_config(config.model_config)
        check_config(
            config, tokenizer_mode=tokenizer_mode, may_use_rust=envs.VLLM_USE_RUST_FRONTEND is not False
        )
        # A table of another shape is refused before any weight is read.
        worker.biases_of(tables, config)
        worker.changes_of(tables, config)
        _warn_of_other_models(tables, config.model_config.model)
        # This is a part of the compile cache's key, and each worker checks its own tables against it.
        config.additional_config = {**config.additional_config, worker.STATE: worker.state_of(tables)}
        return config

    front_end.install(tables)
    worker.install(tables)


def _warn_of_other_models(tables: Mapping[str, Table], served: str) -> None:
    for name, table in tables.items():
        fitted_on = getattr(table.method, "model", None)
        if fitted_on and short_name(fitted_on) != short_name(served):
            warnings.warn(
                f"{name!r} was fitted on {fitted_on}, not on {served}. Check that it works here.",
                stacklevel=1,
            )
