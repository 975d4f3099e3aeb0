"""The record of what produced a result."""

import dataclasses
import functools
import platform
from datetime import date
from importlib import metadata

from instrlens.results.layer_kinds import LayerKind

OMIT_IF_EMPTY = "omit_if_empty"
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
        versions: All else that can change a number: the libraries and, under "template_date", the date that a
            chat template was given if it prints one.
        layer_kinds: What each layer of a hybrid does. For any other model it is empty, and is not saved.
    """

    model: str
    revision: str | None
    dtype: str
    device: str
    model_class: str
    versions: dict[str, str] = dataclasses.field(default_factory=library_versions)
    layer_kinds: tuple[LayerKind, ...] = dataclasses.field(default=(), metadata={OMIT_IF_EMPTY: True})

    @property
    def template_date(self) -> str | None:
        """The date in the prompts, as `set_template_date` takes it. None if the chat template prints none."""
        return self.versions.get("template_date")

    def dated(self, day: date) -> "Provenance":
        """A copy that records the date in the prompts."""
        return dataclasses.replace(self, versions=self.versions | {"template_date": day.isoformat()})
