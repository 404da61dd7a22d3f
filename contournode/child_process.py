"""A child process that makes one call at a time, so that whatever goes wrong in it, its parent lives on.

A call is a function of no arguments that pickles, such as a `partial` of a module's function.
"""

import ctypes
import logging
import multiprocessing
import os
import signal
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import TypeVar, cast

from contournode.errors import ContournodeError, explain

_LOADING_SECONDS = 600
_PR_SET_PDEATHSIG = 1

T = TypeVar("T")


class WorkerLostError(Exception):
    """The child is gone. The message completes "The worker ..."."""


class WorkAbandonedError(Exception):
    """The caller lost interest, and the child is gone."""


class ChildProcess:
    """Start it from a thread that outlives it: the child dies with that thread."""

    def __init__(self, prepare: Callable[[], object] | None, *, abandon: Callable[[], bool]) -> None:
        """Return once `prepare` has run in it. Raises its ContournodeError, or one of the two above."""
        context = multiprocessing.get_context("spawn")  # a fork would copy the node's locks, sockets and threads
        self._pipe, childs_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(childs_end, prepare, os.getpid()), daemon=True)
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

    def run(self, call: Callable[[], T], *, deadline_seconds: float, abandon: Callable[[], bool]) -> T:
        """Raises the call's ContournodeError, WorkerLostError or WorkAbandonedError."""
        with suppress(OSError):  # the reply tells how it died
            self._pipe.send(call)
        return cast(T, self._reply(deadline_seconds, abandon))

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
    """A child for any thread. It starts at the first call, and is kept for `idle_seconds` after the last."""

    def __init__(
        self,
        prepare: Callable[[], object] | None = None,
        *,
        abandon: Callable[[], bool] = lambda: False,
        idle_seconds: float = 60,
    ) -> None:
        self._prepare = prepare
        self._is_closed = False
        self._abandon = lambda: self._is_closed or abandon()
        self._idle_seconds = idle_seconds
        self._parent = ThreadPoolExecutor(1)
        self._child: ChildProcess | None = None
        self._idle_timer: threading.Timer | None = None

    def submit(self, call: Callable[[], T], *, deadline_seconds: float) -> Future[T]:
        """Its result raises as `ChildProcess.run` does."""
        try:
            return self._parent.submit(self._run, call, deadline_seconds)
        except RuntimeError:  # it has been closed
            raise WorkAbandonedError from None

    def run(self, call: Callable[[], T], *, deadline_seconds: float) -> T:
        return self.submit(call, deadline_seconds=deadline_seconds).result()

    def close(self) -> None:
        """Any call that is under way is abandoned."""
        self._is_closed = True
        self._parent.shutdown()
        self._stop_timer()
        self._end_child()

    def _run(self, call: Callable[[], T], deadline_seconds: float) -> T:
        self._stop_timer()
        try:
            if self._child is None or not self._child.is_alive:
                self._child = ChildProcess(self._prepare, abandon=self._abandon)
            return self._child.run(call, deadline_seconds=deadline_seconds, abandon=self._abandon)
        finally:
            self._idle_timer = threading.Timer(self._idle_seconds, self._parent.submit, [self._end_child])
            self._idle_timer.daemon = True
            self._idle_timer.start()

    def _stop_timer(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()

    def _end_child(self) -> None:
        if self._child:
            self._child.kill()


def _serve(pipe: Connection, prepare: Callable[[], object] | None, node_pid: int) -> None:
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
        pipe.send(prepare and prepare())
        while True:
            pipe.send(_attempt(pipe.recv()))
    except Exception as error:
        # After an unknown error, and above all one of CUDA's, only a new process is known to be sound.
        cause = "ran out of memory" if "MemoryError" in type(error).__name__ else f"crashed ({explain(error)})"
        with suppress(OSError):
            pipe.send(error if isinstance(error, ContournodeError) else WorkerLostError(cause))


def _attempt(call: Callable[[], object]) -> object:
    try:
        return call()
    except ContournodeError as refusal:
        return refusal
