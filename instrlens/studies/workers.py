"""Where jobs run: in this process, or on a Dask cluster."""

import logging
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from instrlens.errors import InputError, InstrlensError


def attempt(call: Callable[[], Any]) -> Any:
    """The call's value, or its error in words alone: a traceback holds the model, and may not be picklable."""
    try:
        return call()
    except Exception as error:
        if not isinstance(error, InstrlensError):
            logging.getLogger("instrlens").exception("A job of the study failed.")
        vars(error)["result"] = None  # A shard's partial work isn't kept, so the message must not offer it.
        return InstrlensError(in_words(error))


def in_words(error: Exception) -> str:
    """An error's message, with its class if it isn't one of ours."""
    return str(error) if isinstance(error, InstrlensError) else f"{type(error).__name__}: {error}"


class Workers(NamedTuple):
    """What runs the calls, and a function that says how many to keep in flight."""

    executor: Executor
    capacity: Callable[[], int]


class _InProcess(Executor):
    """Runs each call at once, and in this thread, so that Ctrl-C stops it."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **options: Any) -> Future[Any]:
        future = Future[Any]()
        future.set_result(function(*args, **options))
        return future


@contextmanager
def connect(client: Any) -> Iterator[Workers]:
    """Workers for None, a Dask client, or a scheduler's address. Only a client made here is closed."""
    if client is None:
        yield Workers(_InProcess(), lambda: 1)
        return
    try:
        from distributed import Client
    except ImportError as error:
        raise InputError("A cluster needs Dask. Run: pip install 'dask[distributed]>=2024.9.1'") from error
    if not isinstance(client, Client | str) or not client:
        raise InputError(
            f"client must be a dask.distributed.Client or a scheduler's address, not {client!r}."
        )
    try:
        own = Client(client, set_as_default=False) if isinstance(client, str) else None
    except (OSError, ValueError) as error:
        raise InputError(f"No Dask scheduler answers at {client} ({error}). Check the address.") from error
    cluster: Any = own or client
    executor = cluster.get_executor(pure=False)
    try:
        # One more than can run, so that no worker waits for the driver and an adaptive cluster sees demand.
        yield Workers(executor, lambda: len(cluster.nthreads()) + 1)
    finally:
        with suppress(Exception):  # A cluster that was lost can't withdraw the calls in flight.
            executor.shutdown(wait=False)
        if own is not None:
            own.close()
