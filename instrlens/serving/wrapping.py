"""Wrap one of vLLM's functions for the life of the process."""

import functools
from collections.abc import Callable
from typing import Any


def around(owner: object, name: str) -> Callable[[Callable[..., Any]], None]:
    """A decorator. Its function gets the one that it stands in for, and then the arguments of the call."""

    def put(wrapper: Callable[..., Any]) -> None:
        own = getattr(owner, name)

        @functools.wraps(own)
        def call(*args: Any, **kwargs: Any) -> Any:
            return wrapper(own, *args, **kwargs)

        setattr(owner, name, call)

    return put
