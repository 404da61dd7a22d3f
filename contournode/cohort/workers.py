"""Where the work runs: on this machine or a Dask cluster, in a child process whose death costs one task."""

import multiprocessing
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, Protocol, TypeVar

from contournode.child_process import ChildOnDemand, WorkerLostError
from contournode.cores import usable_cores
from contournode.errors import ContournodeError, explain, needing_extra

Task = TypeVar("Task")
Answer = TypeVar("Answer")

_WORKER_BYTES = 3 * 1024**3


@dataclass(frozen=True)
class Lost:
    """In place of an answer. The cause completes "The worker ..."."""

    cause: str


class Workers(Protocol):
    @property
    def count(self) -> int: ...

    def submit(self, function: Callable[[Any], Any], task: Any, deadline_seconds: float) -> Future[Any]:
        """Called only while fewer than `count` tasks are under way. A task that ends its worker is tried twice."""

    def result(self, future: Future[Any]) -> Any:
        """That of a finished task, or Lost."""

    def close(self) -> None: ...


def answers(
    workers: Workers, function: Callable[[Task], Answer], tasks: Iterable[Task], deadline_seconds: float
) -> Iterator[tuple[Task, Answer | Lost]]:
    """In the order in which they finish. It holds one task more than there are workers."""
    running: dict[Future[Any], Task] = {}

    def finished(timeout: float) -> Iterator[tuple[Task, Answer | Lost]]:
        for future in wait(running, timeout, FIRST_COMPLETED).done:
            yield running.pop(future), workers.result(future)

    for task in tasks:
        yield from finished(0)
        while len(running) >= workers.count:
            yield from finished(5)  # a cluster may have grown meanwhile
        running[workers.submit(function, task, deadline_seconds)] = task
    while running:
        yield from finished(5)


def _new_child(threads: int) -> ChildOnDemand:
    """It keeps its models, however long the PACS takes over the next patient."""
    return ChildOnDemand(partial(_use_threads, threads), idle_seconds=24 * 3600)


def _use_threads(threads: int) -> None:
    # Torch is not imported yet. It would obey MKL's number, which Dask sets to 1, before the user's own.
    os.environ["MKL_NUM_THREADS"] = os.environ.setdefault("OMP_NUM_THREADS", str(threads))


def _answer(function: Callable[[Task], Answer], task: Task) -> Answer:
    try:
        return function(task)
    except OSError as error:  # every patient would meet it
        raise ContournodeError(
            f"A worker cannot use the study's folder ({explain(error)}); check the disk, and run this again to go on."
        ) from None


def _ask(child: ChildOnDemand, function: Callable[[Any], Any], task: Any, deadline_seconds: float) -> Any:
    with suppress(WorkerLostError):
        return child.run(partial(_answer, function, task), deadline_seconds=deadline_seconds)
    try:
        return child.run(partial(_answer, function, task), deadline_seconds=deadline_seconds)
    except WorkerLostError as error:
        return Lost(str(error))


def affordable_workers(device: str = "auto") -> int:
    """One for each core, as far as the memory goes. A GPU has less memory, and two workers keep it busy."""
    import torch

    cores = usable_cores()
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):  # no control group, or one with no limit
        memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    on_gpu = device != "cpu" and torch.cuda.is_available()
    return max(1, min(cores, 2 if on_gpu else cores, memory // _WORKER_BYTES))


class LocalWorkers:
    """They cost nothing until there is a task for them. Without a count, there are as many as the machine affords."""

    def __init__(self, count: int | None = None, device: str = "auto") -> None:
        self._count, self._device = count, device
        self._idle: list[ChildOnDemand] = []
        self._busy: dict[Future[Any], ChildOnDemand] = {}
        self._waiters = ThreadPoolExecutor(count or os.cpu_count())

    @cached_property
    def count(self) -> int:
        return self._count or affordable_workers(self._device)

    def submit(self, function: Callable[[Any], Any], task: Any, deadline_seconds: float) -> Future[Any]:
        child = self._idle.pop() if self._idle else _new_child(max(1, usable_cores() // self.count))
        future = self._waiters.submit(_ask, child, function, task, deadline_seconds)
        self._busy[future] = child
        return future

    def result(self, future: Future[Any]) -> Any:
        self._idle.append(self._busy.pop(future))
        return future.result()

    def close(self) -> None:
        for child in (*self._idle, *self._busy.values()):
            child.close()
        self._waiters.shutdown()


@cache
def _child_of_dask_worker() -> ChildOnDemand:
    multiprocessing.current_process().daemon = False  # as Dask's nanny starts it, it may have no children
    return _new_child(1)


def _on_dask_worker(function: Callable[[Any], Any], task: Any, deadline_seconds: float) -> Any:
    return _ask(_child_of_dask_worker(), function, task, deadline_seconds)


class DaskWorkers:
    def __init__(self, address: str) -> None:
        with needing_extra("dask", "--scheduler"):
            from distributed import Client
        try:
            self._client = Client(address, set_as_default=False)
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise ContournodeError(
                f"The Dask scheduler at {address} cannot be reached; check its address, and the TLS settings."
            ) from error
        self._executor = self._client.get_executor(pure=False)

    @property
    def count(self) -> int:
        """At least one, so that a cluster that starts workers on demand sees some."""
        return max(1, len(self._client.nthreads()))

    def submit(self, function: Callable[[Any], Any], task: Any, deadline_seconds: float) -> Future[Any]:
        future: Future[Any] = self._executor.submit(_on_dask_worker, function, task, deadline_seconds)
        return future

    def result(self, future: Future[Any]) -> Any:
        from distributed import KilledWorker

        try:
            return future.result()
        except KilledWorker:  # Dask has tried it on others already
            return Lost("was ended each time by the cluster")
        except CancelledError:
            raise ContournodeError("The Dask scheduler went away; start it, and run this again to go on.") from None

    def close(self) -> None:
        self._client.close()
