"""A background task that outlives its own errors."""

import logging
import threading
from collections.abc import Callable

from contournode.errors import explain

log = logging.getLogger(__name__)

_PAUSE_AFTER_ERROR_SECONDS = 5


class Loop:
    """Calls `step` until told to stop: at once while it finds work, else when woken or after `interval_seconds`."""

    def __init__(self, name: str, step: Callable[[], bool], interval_seconds: float, stopping: threading.Event) -> None:
        self._step = step
        self._interval_seconds = interval_seconds
        self._stopping = stopping
        self._woken = threading.Event()
        self.is_failing = False  # its latest step raised
        self.thread = threading.Thread(target=self._run, name=name, daemon=True)

    def wake(self) -> None:
        self._woken.set()

    def _run(self) -> None:
        while not self._stopping.is_set():
            try:
                found_work = self._step()
                self.is_failing = False
                if not found_work:
                    self._woken.wait(self._interval_seconds)
                    self._woken.clear()
            except Exception as error:
                self.is_failing = True
                log.error("The task '%s' failed and will run again: %s", self.thread.name, explain(error))
                self._stopping.wait(_PAUSE_AFTER_ERROR_SECONDS)
