"""The child processes that decode scans for the viewer, so that no image can crash the node or make it grow."""

import threading
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import cast

from contournode.child_process import ChildProcess, WorkAbandonedError, WorkerLostError
from contournode.errors import ContournodeError
from contournode.service.web.viewer_process import LayoutRequest, PictureRequest, start

MAX_OPEN_SCANS = 2
DEADLINE_SECONDS = 180
IDLE_SECONDS = 300

_Images = tuple[Path, ...]  # named by their content, so the same names are the same scan
_Request = LayoutRequest | PictureRequest


class ViewerBusyError(ContournodeError):
    """It will pass, so the browser asks again."""


class Viewers:
    """One process for each open scan. It ends when idle, or when a newer scan needs its place."""

    def __init__(self, *, deadline_seconds: float = DEADLINE_SECONDS, idle_seconds: float = IDLE_SECONDS) -> None:
        self._seconds = deadline_seconds, idle_seconds
        self._open: dict[_Images, _Viewer] = {}  # the least recently used first
        self._lock = threading.Lock()

    def ask(self, images: _Images, request: _Request) -> bytes:
        """The answer, as JSON. Raises ContournodeError."""
        with self._lock:
            viewer = self._open.pop(images, None) or self._make_room(images)
            self._open[images] = viewer
            reply = viewer.submit(request)
        return reply.result()

    def close(self) -> None:
        with self._lock:
            while self._open:
                self._open.popitem()[1].close()

    def _make_room(self, images: _Images) -> "_Viewer":
        if len(self._open) >= MAX_OPEN_SCANS:
            unused = next((each for each, viewer in self._open.items() if not viewer.is_busy), None)
            if unused is None:
                raise ViewerBusyError("The viewer is busy with other scans, and will show this one in a moment.")
            self._open.pop(unused).close()
        return _Viewer(images, *self._seconds)


class _Viewer:
    """A child, and the thread that it lives and dies with."""

    def __init__(self, images: _Images, deadline_seconds: float, idle_seconds: float) -> None:
        self._images = images
        self._deadline_seconds = deadline_seconds
        self._idle_seconds = idle_seconds
        self._child: ChildProcess | None = None
        self._requests: SimpleQueue[tuple[_Request, Future[bytes]] | None] = SimpleQueue()
        self._latest_reply: Future[bytes] = Future()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="viewer", daemon=True)
        self._thread.start()

    @property
    def is_busy(self) -> bool:
        return not self._latest_reply.done()

    def submit(self, request: _Request) -> Future[bytes]:
        self._latest_reply = Future()
        self._requests.put((request, self._latest_reply))
        return self._latest_reply

    def close(self) -> None:
        self._closing.set()
        self._requests.put(None)
        self._thread.join()

    def _run(self) -> None:
        while asked := self._next_request():
            request, reply = asked
            try:
                reply.set_result(self._ask(request))
            except Exception as error:
                reply.set_exception(error)
        self._end_child()

    def _next_request(self) -> tuple[_Request, Future[bytes]] | None:
        try:
            return self._requests.get(timeout=self._idle_seconds)
        except Empty:
            self._end_child()
            return self._requests.get()

    def _ask(self, request: _Request) -> bytes:
        abandon = self._closing.is_set
        try:
            if self._child is None or not self._child.is_alive:
                self._end_child()
                self._child = ChildProcess(partial(start, self._images), abandon=abandon)
            return cast(bytes, self._child.ask(request, deadline_seconds=self._deadline_seconds, abandon=abandon))
        except WorkerLostError as error:
            raise ContournodeError(f"The viewer {error}; try again, or use the planning system.") from None
        except WorkAbandonedError:
            raise ViewerBusyError("The node is stopping; the viewer will go on once it is running.") from None

    def _end_child(self) -> None:
        if self._child:
            self._child.kill()
        self._child = None
