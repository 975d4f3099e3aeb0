"""The record of what produced a result."""

import dataclasses
import functools
import platform
from importlib import metadata

from instrlens.results.layer_kinds import LayerKind

# Read once: that is slow, and an upgrade on disk doesn't change the code that this process has imported.
_version = functools.cache(metadata.version)


def library_versions() -> dict[str, str]:
    """Versions of Python and of the libraries that can change a number."""
    names = ("instrlens", "transformer-lens", "transformers", "torch", "numpy", "scipy")
    return {"python": platform.python_version()} | {name: _version(name) for name in names}


@dataclasses.dataclass(frozen=True)
class Provenance:
    """The model and libraries behind a result.

    Attributes:
        model: Its name, and the state of any adapter that isn't merged.
        revision: Its hub commit. None if it has none, or its weights are not those of a downloaded one.
        dtype: The weights' dtype, then any quantisation, autocast or coarse matrix products.
        layer_kinds: What each layer of a hybrid does. For any other model it is empty, and is not saved.
    """

    model: str
    revision: str | None
    dtype: str
    device: str
    model_class: str
    versions: dict[str, str] = dataclasses.field(default_factory=library_versions)
    layer_kinds: tuple[LayerKind, ...] = ()
