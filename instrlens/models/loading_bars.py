"""Clear the progress bars that transformers and the hub show in a notebook while a model loads."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from instrlens.results import in_notebook

_WIDGET = "application/vnd.jupyter.widget-view+json"


@contextmanager
def clearing_bars() -> Iterator[None]:
    """The bars of a `with` block are gone when it ends. They are widgets, which a saved notebook shows as errors."""
    if not in_notebook():
        yield
        return
    from IPython.core.getipython import get_ipython
    from IPython.display import update_display

    shown = []

    def name_bar(message: dict[str, Any]) -> dict[str, Any]:
        """Give each bar's output a name, by which it can be emptied."""
        content = message["content"]
        if _WIDGET in content.get("data", ()) and not content.get("transient"):
            shown.append(uuid.uuid4().hex)
            content["transient"] = {"display_id": shown[-1]}
        return message

    shell: Any = get_ipython()
    shell.display_pub.register_hook(name_bar)
    try:
        yield
    finally:
        shell.display_pub.unregister_hook(name_bar)
        for name in shown:
            update_display({}, display_id=name, raw=True)
