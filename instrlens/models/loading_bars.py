"""Clear the progress bars that transformers and the hub show in a notebook while a model loads."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from instrlens.models.wrapping import wrapped
from instrlens.results import in_notebook

_OUTPUTS: list[Any] = []


@contextmanager
def clearing_bars() -> Iterator[None]:
    """The bars of a `with` block are gone when it ends. They are widgets, which a saved notebook shows as errors."""
    if not in_notebook():
        yield
        return
    import tqdm.notebook

    try:
        with wrapped(tqdm.notebook, "display", _display):
            yield
    finally:
        while _OUTPUTS:
            _OUTPUTS.pop().update({}, raw=True)


def _display(display: Callable[..., Any], bar: object) -> None:
    _OUTPUTS.append(display(bar, display_id=True))
