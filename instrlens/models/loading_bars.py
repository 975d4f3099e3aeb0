"""Clear the progress bars that transformers and the hub show in a notebook while a model loads."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from instrlens.models.wrapping import wrapped
from instrlens.results import in_notebook

_WIDGET = "application/vnd.jupyter.widget-view+json"
_SHOWN: list[str] = []


@contextmanager
def clearing_bars() -> Iterator[None]:
    """The bars of a `with` block are gone when it ends. They are widgets, which a saved notebook shows as errors."""
    if not in_notebook():
        yield
        return
    from IPython.core.getipython import get_ipython
    from IPython.display import update_display

    shell: Any = get_ipython()
    try:
        with wrapped(type(shell.display_pub), "publish", _publish):
            yield
    finally:
        while _SHOWN:
            update_display({}, display_id=_SHOWN.pop(), raw=True)


def _publish(publish: Callable[..., Any], publisher: object, data: Any, *others: Any, **options: Any) -> None:
    """Give each bar's output a name, by which it can be emptied."""
    if _WIDGET in data and not options.get("transient"):
        _SHOWN.append(uuid.uuid4().hex)
        options["transient"] = {"display_id": _SHOWN[-1]}
    publish(publisher, data, *others, **options)
