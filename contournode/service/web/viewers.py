"""The child processes that decode scans for the viewer, so that no image can crash the node or make it grow."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from contournode.child_process import ChildOnDemand, WorkAbandonedError, WorkerLostError
from contournode.errors import ContournodeError
from contournode.service.web.viewer_process import Images, give_way_to_the_node

MAX_OPEN_SCANS = 2
DEADLINE_SECONDS = 180
IDLE_SECONDS = 300


class ViewerBusyError(ContournodeError):
    """It will pass, so the browser asks again."""


class Viewers:
    """One process for each open scan. It ends when idle, or when a newer scan needs its place."""

    def __init__(self, *, deadline_seconds: float = DEADLINE_SECONDS, idle_seconds: float = IDLE_SECONDS) -> None:
        self._deadline_seconds, self._idle_seconds = deadline_seconds, idle_seconds
        self._open: dict[Images, tuple[ChildOnDemand, Future[bytes]]] = {}  # with its latest answer; the oldest first
        self._lock = threading.Lock()

    def ask(self, images: Images, call: Callable[[Images], bytes]) -> bytes:
        """The answer, as JSON. Raises ContournodeError."""
        with self._lock:
            child = self._open.pop(images)[0] if images in self._open else self._new_child()
            answer = child.submit(partial(call, images), deadline_seconds=self._deadline_seconds)
            self._open[images] = child, answer
        try:
            return answer.result()
        except WorkerLostError as error:
            raise ContournodeError(f"The viewer {error}; try again, or use the planning system.") from None
        except WorkAbandonedError:
            raise ViewerBusyError("The node is stopping; the viewer will go on once it is running.") from None

    def close(self) -> None:
        with self._lock:
            while self._open:
                self._open.popitem()[1][0].close()

    def _new_child(self) -> ChildOnDemand:
        if len(self._open) >= MAX_OPEN_SCANS:
            unused = next((each for each, (_, answer) in self._open.items() if answer.done()), None)
            if unused is None:
                raise ViewerBusyError("The viewer is busy with other scans, and will show this one in a moment.")
            self._open.pop(unused)[0].close()
        return ChildOnDemand(give_way_to_the_node, idle_seconds=self._idle_seconds)
