"""Feed cells' jobs to workers, and store each value as it arrives."""

from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from itertools import zip_longest
from typing import Any, NamedTuple, TypeVar

from instrlens.errors import InstrlensError
from instrlens.results import Store
from instrlens.studies.workers import Workers, attempt

K = TypeVar("K")
_LOST = "The cluster was lost ({}). Finished shards are kept: run the study again."


class Job(NamedTuple):
    """A call for a worker. `keep` says whether its value goes in the store, under `key`."""

    key: str
    call: Callable[[], Any]
    keep: bool = False


# A cell yields the job that it needs now, then those that it may need later. It is sent the first one's value.
Work = Generator[list[Job], Any, Any]


class Schedule:
    """Runs cells side by side. Spare workers take later jobs ahead of need; no result depends on that."""

    def __init__(self, workers: Workers, store: Store, on_job: Callable[[], object]) -> None:
        self.workers = workers
        self.store = store
        self.on_job = on_job
        self.values: dict[str, Any] = {}
        self.absent: set[str] = set()
        self.running: dict[Future[Any], Job] = {}

    def run(self, cells: Mapping[K, Work]) -> Iterator[tuple[K, Any]]:
        """Yield each cell's label with its result, or the error that stopped it. No job is left running."""
        waiting: dict[K, list[Job]] = {label: [] for label in cells}
        while waiting or self.running:
            for label in list(waiting):
                try:
                    waiting[label] = self._advance(cells[label], waiting[label])
                except Exception as end:  # Whatever stops one cell must not stop the others.
                    del waiting[label]
                    yield label, end.value if isinstance(end, StopIteration) else end
            try:
                self._fill(list(waiting.values()))
            except (OSError, RuntimeError) as error:
                raise InstrlensError(_LOST.format(error)) from error
            if self.running:
                self._collect()
        self.values.clear()
        self.absent.clear()

    def _advance(self, cell: Work, jobs: list[Job]) -> list[Job]:
        jobs = jobs or next(cell)
        while self._done(jobs[0]):
            if isinstance(value := self.values[jobs[0].key], Exception):
                raise value
            jobs = cell.send(value)
        return jobs

    def _done(self, job: Job) -> bool:
        if job.keep and job.key not in self.values and job.key not in self.absent:
            self.absent.add(job.key)
            with suppress(KeyError):
                self.values[job.key] = self.store.get(job.key)
        return job.key in self.values

    def _fill(self, queues: list[list[Job]]) -> None:
        room = self.workers.capacity() if queues else 0
        for job in (job for rank in zip_longest(*queues) for job in rank if job is not None):
            if len(self.running) >= room:
                break
            if all(job.key != other.key for other in self.running.values()) and not self._done(job):
                self.running[self.workers.executor.submit(attempt, job.call)] = job

    def _collect(self) -> None:
        ended, _ = wait(self.running, return_when=FIRST_COMPLETED)
        for future in sorted(ended, key=Future.cancelled):  # What was finished is stored first.
            job = self.running.pop(future)
            if future.cancelled():
                raise InstrlensError(_LOST.format("it cancelled a job"))
            # A future holds an error of its own if its job killed every worker that tried it.
            value = future.exception() or future.result()
            if job.keep and not isinstance(value, Exception):
                self.store.put(job.key, value)
            self.values[job.key] = value
            self.on_job()
