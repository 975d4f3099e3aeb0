"""What a run shows as it goes. Its progress bars leave nothing behind, in a terminal or in a saved notebook.

tqdm's own bar for notebooks is a widget, which shows as an error once its kernel is gone.
"""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from html import escape
from typing import Any, TypeVar

from tqdm import tqdm

T = TypeVar("T")
_STAGES = ContextVar[tuple[str, ...]]("stages", default=())


@contextmanager
def stage(label: str) -> Iterator[None]:
    """Within a `with` block, each new progress bar has this label, after those of any outer blocks."""
    token = _STAGES.set((*_STAGES.get(), label))
    try:
        yield
    finally:
        _STAGES.reset(token)


def progress_bar(
    items: Iterable[T] | None, total: int | None, unit: str, shown: bool, delay: float = 2
) -> "tqdm[T]":
    """A bar that appears once a run has taken `delay` seconds, and is gone when it ends."""
    kind = _NotebookBar if in_notebook() else tqdm
    label = ", ".join(_STAGES.get())
    return kind(items, desc=label, total=total, unit=unit, delay=delay, leave=False, disable=not shown)


def show(value: object) -> None:
    """Display a value in a notebook, and elsewhere print it."""
    if in_notebook():
        from IPython.display import display

        display(value)
    else:
        print(value)


def in_notebook() -> bool:
    """Whether this process is a Jupyter kernel."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class _NotebookBar(tqdm):
    """One output of plain HTML, which is emptied at the end."""

    output: Any = None

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        """Draw the bar or, if `msg` is empty, clear it. False tells tqdm to write nothing itself."""
        from IPython.display import display

        counts = escape(self.format_meter(**self.format_dict | {"ncols": 0}))
        share = f'value="{self.n}" max="{self.total}"' if self.total else ""
        shown = {} if msg == "" else {"text/html": f"<progress {share}></progress> {counts}"}
        if self.output is not None:
            self.output.update(shown, raw=True)
        elif shown:
            self.output = display(shown, raw=True, display_id=True)
        return False
