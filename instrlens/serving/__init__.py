"""A plugin that serves tables with vLLM. vLLM imports it in every process, so this file imports nothing heavy."""

import os
from importlib.metadata import version

from instrlens.errors import InputError

TESTED_VERSIONS = ("0.36.0",)
VARIABLE = "INSTRLENS_TABLES"


def register() -> None:
    """vLLM calls this. With no table registered, it does nothing."""
    registered = os.environ.get(VARIABLE, "").strip()
    if not registered:
        return
    if (found := version("vllm")).partition("+")[0] not in TESTED_VERSIONS:
        raise InputError(
            f"instrlens leans on vLLM's insides, and is tested with {' and '.join(TESTED_VERSIONS)} alone, not "
            f"{found}. Install that, or unset {VARIABLE} to serve without tables."
        )
    from instrlens.serving.plugin import install

    install(registered)
