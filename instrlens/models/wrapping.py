"""Wrap a library's method for as long as any `with` block needs that."""

import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

Around = Callable[..., Any]
"""Takes the library's own method, and then the arguments of a call to it."""

_LOCK = threading.Lock()
_USERS = Counter[tuple[type, str]]()
_WRAPPERS: dict[tuple[type, str], Any] = {}


@contextmanager
def wrapped(owner: type, name: str, around: Around) -> Iterator[None]:
    """Within a `with` block, calls of a class's method go through `around`. Blocks may end in any order.

    That holds in every thread, so `around` must leave alone the calls that aren't its business.
    """
    key = owner, name
    with _LOCK:
        if key not in _WRAPPERS:
            method = getattr(owner, name)
            _WRAPPERS[key] = functools.wraps(method)(lambda *args, **kwargs: around(method, *args, **kwargs))
            setattr(owner, name, _WRAPPERS[key])
        _USERS[key] += 1
    try:
        yield
    finally:
        with _LOCK:
            _USERS[key] -= 1
            # If another library has wrapped our wrapper since, both must stay.
            if not _USERS[key] and vars(owner)[name] is _WRAPPERS[key]:
                setattr(owner, name, _WRAPPERS.pop(key).__wrapped__)
