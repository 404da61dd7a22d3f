"""A child process that answers one request at a time, so that whatever goes wrong in it, the node lives on."""

import ctypes
import logging
import math
import multiprocessing
import os
import signal
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from contournode.errors import ContournodeError, explain

_LOADING_SECONDS = 600
_LINGER_SECONDS = 60
_PR_SET_PDEATHSIG = 1

# Runs in the child, so it must pickle. Gives a greeting, and the function that answers requests.
Start = Callable[[], tuple[object, Callable[[Any], object]]]


class WorkerLostError(Exception):
    """The child is gone. The message completes "The worker ..."."""


class WorkAbandonedError(Exception):
    """The caller lost interest, and the child is gone."""


class ChildProcess:
    """Start it from a thread that outlives it: the child dies with that thread."""

    def __init__(self, start: Start, *, abandon: Callable[[], bool]) -> None:
        """Return once `start` has. Raises its ContournodeError, or one of the two above."""
        context = multiprocessing.get_context("spawn")  # a fork would copy the node's locks, sockets and threads
        self._pipe, childs_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(childs_end, start, os.getpid()), daemon=True)
        self._process.start()
        childs_end.close()
        try:
            self.greeting = self._reply(_LOADING_SECONDS, abandon)
        except ContournodeError:
            self.kill()
            raise

    @property
    def is_alive(self) -> bool:
        return not self._pipe.closed and self._process.is_alive()

    def ask(self, request: object, *, deadline_seconds: float, abandon: Callable[[], bool]) -> object:
        """Raises the answer's ContournodeError, WorkerLostError or WorkAbandonedError."""
        with suppress(OSError):  # the reply tells how it died
            self._pipe.send(request)
        return self._reply(deadline_seconds, abandon)

    def kill(self) -> None:
        self._process.kill()
        self._process.join(10)
        self._pipe.close()

    def _reply(self, seconds: float, abandon: Callable[[], bool]) -> object:
        deadline = time.monotonic() + seconds
        try:
            while not self._pipe.poll(0.2):
                if abandon():
                    raise WorkAbandonedError
                if time.monotonic() > deadline:
                    raise WorkerLostError(f"hung past its deadline of {seconds:g} s")
            reply = self._pipe.recv()
            if isinstance(reply, WorkerLostError):
                raise reply
        except (EOFError, ConnectionError):
            self._process.join(1)
            self.kill()
            code = self._process.exitcode or 0
            raise WorkerLostError(f"crashed ({signal.strsignal(-code) if code < 0 else f'status {code}'})") from None
        except BaseException:
            self.kill()  # or its late reply would be taken for the next job's
            raise
        if isinstance(reply, ContournodeError):
            raise reply
        return reply


class ChildOnDemand:
    """A child that any thread may ask. It starts at the first request, and is kept for a while after the last."""

    def __init__(self, start: Start, *, abandon: Callable[[], bool]) -> None:
        self._start = start
        self._abandon = abandon
        self._parent = ThreadPoolExecutor(1)
        self._child: ChildProcess | None = None
        self._idle_since = math.inf

    def ask(self, request: object, *, deadline_seconds: float) -> object:
        """Raises as `ChildProcess.ask` does."""
        return self._parent.submit(self._ask, request, deadline_seconds).result()

    def close_if_idle(self) -> None:
        if time.monotonic() - self._idle_since > _LINGER_SECONDS:
            self._idle_since = math.inf
            self._parent.submit(self.close)

    def close(self) -> None:
        if child := self._child:
            child.kill()

    def _ask(self, request: object, deadline_seconds: float) -> object:
        self._idle_since = math.inf
        try:
            if self._child is None or not self._child.is_alive:
                self._child = ChildProcess(self._start, abandon=self._abandon)
            return self._child.ask(request, deadline_seconds=deadline_seconds, abandon=self._abandon)
        finally:
            self._idle_since = time.monotonic()


def _serve(pipe: Connection, start: Start, node_pid: int) -> None:
    # A terminal and systemd signal the whole group. The node decides when its worker ends.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != node_pid:
        return
    os.umask(0o077)
    warnings.simplefilter("ignore")  # pydicom's quote the patient's data
    logging.disable()
    try:
        greeting, answer = start()
        pipe.send(greeting)
        while True:
            pipe.send(_attempt(answer, pipe.recv()))
    except Exception as error:
        # After an unknown error, and above all one of CUDA's, only a new process is known to be sound.
        cause = "ran out of memory" if "MemoryError" in type(error).__name__ else f"crashed ({explain(error)})"
        with suppress(OSError):
            pipe.send(error if isinstance(error, ContournodeError) else WorkerLostError(cause))


def _attempt(answer: Callable[[Any], object], request: object) -> object:
    try:
        return answer(request)
    except ContournodeError as refusal:
        return refusal
