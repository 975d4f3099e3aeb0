"""Whose passes a user's `with` block acts on, and for how long.

A block acts on the code inside it, and on what that code starts: a thread, a job in a thread pool, or an asyncio
task. Its hooks stay until the last of those ends, so that no reply is half steered. All other work is left alone.
"""

import asyncio
import gc
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from contextvars import Context, ContextVar
from functools import partial
from typing import Any

from tqdm import TMonitor

from instrlens.models.wrapping import wrapped

_LOCK = threading.Lock()  # Guards each block's count of holders.
_OPEN: ContextVar[tuple["Block", ...]] = ContextVar("open_blocks", default=())


class Block:
    """One entry of a `with` block. It is open in the calling thread or task from now on.

    Attributes:
        scope: The value that was entered.
        hooks: What to undo once the block, and all that it started, has ended.
        holders: How many of those have yet to end.
    """

    def __init__(self, scope: object) -> None:
        self.scope = scope
        self.thread = threading.current_thread()
        self.holders = 1
        self.hooks = ExitStack()
        # Python tells a new thread nothing of who started it.
        self.hooks.enter_context(wrapped(threading.Thread, "start", _start_thread))
        self.hooks.enter_context(wrapped(ThreadPoolExecutor, "submit", _submit_job))
        _OPEN.set((*_OPEN.get(), self))

    def leave(self) -> bool:
        """End the block in the calling thread or task. Return whether that was the last of its work."""
        _OPEN.set(tuple(block for block in _OPEN.get() if block is not self and block.holders))
        return self._hand_over()

    def _hand_over(self, _ended: object = None) -> bool:
        """Let go of the block, after each task that has it open has taken hold of it."""
        with suppress(RuntimeError):  # No event loop is running.
            for task in asyncio.all_tasks():
                if self in _context_of(task).get(_OPEN, ()) and _hold([self]):
                    task.add_done_callback(self._hand_over, context=Context())
        _release([self])
        return not self.holders


def open_blocks() -> list[Block]:
    """Those that the calling thread or task has opened or, if it has none, those that it was started inside."""
    blocks = [block for block in _OPEN.get() if block.holders]
    return [block for block in blocks if block.thread is threading.current_thread()] or blocks


def _context_of(task: Any) -> Context:
    if hasattr(task, "get_context"):
        return task.get_context()
    # Before Python 3.12, a task doesn't show its context.
    held = [getattr(task, "_context", None), *gc.get_referents(task)]
    return next(found for found in held if isinstance(found, Context))


def _hold(blocks: Sequence[Block]) -> list[Block]:
    """Keep these blocks' hooks on, and give those that hadn't ended already."""
    with _LOCK:
        held = [block for block in blocks if block.holders]
        for block in held:
            block.holders += 1
    return held


def _release(blocks: Sequence[Block]) -> None:
    with _LOCK:
        for block in blocks:
            block.holders -= 1
        ended = [block for block in blocks if not block.holders]
    for block in ended:
        block.hooks.close()


def _run_inside(blocks: Sequence[Block], work: Callable[[], Any]) -> Any:
    """Do some work with just these blocks open, and then let go of them."""
    before = _OPEN.set(tuple(blocks))
    try:
        return work()
    finally:
        _OPEN.reset(before)
        _release(blocks)


def _start_thread(start: Callable[[threading.Thread], None], thread: threading.Thread) -> None:
    # The first progress bar starts a monitor, which never ends.
    blocks = [] if isinstance(thread, TMonitor) or thread.ident else _hold(open_blocks())
    if blocks:
        vars(thread)["run"] = partial(_run_inside, blocks, thread.run)
    try:
        start(thread)
    except RuntimeError:
        _release(blocks)
        raise


def _submit_job(
    submit: Callable[..., Future[Any]], pool: ThreadPoolExecutor, job: Any, /, *args: Any, **kwargs: Any
) -> Future[Any]:
    blocks = _hold(open_blocks())
    if not blocks:
        return submit(pool, job, *args, **kwargs)
    try:
        # A worker that starts now will serve others too, so it starts inside no block.
        future = _run_inside([], partial(submit, pool, _run_inside, blocks, partial(job, *args, **kwargs)))
    except RuntimeError:
        _release(blocks)
        raise
    future.add_done_callback(lambda done: _release(blocks) if done.cancelled() else None)
    return future
