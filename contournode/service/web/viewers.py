"""The child processes that decode scans for the viewer, so that no image can crash the node or make it grow."""

import json
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import cast

from contournode.child_process import ChildProcess, WorkAbandonedError, WorkerLostError
from contournode.errors import ContournodeError
from contournode.formats.dicom.rtstruct_reader import read_rois
from contournode.formats.dicom.series import read_scan
from contournode.render.slices import Slices, Window

MAX_OPEN_SCANS = 2
DEADLINE_SECONDS = 180
IDLE_SECONDS = 300


class ViewerBusyError(ContournodeError):
    """It will pass, so the browser asks again."""


@dataclass(frozen=True)
class Case:
    images: tuple[Path, ...]  # named by their content, so equal cases show the same thing
    rtstruct: Path | None


@dataclass(frozen=True)
class PictureRequest:
    plane: str
    index: int
    window: Window


class Viewers:
    """One process for each open scan. It ends when idle, or when a newer scan needs its place."""

    def __init__(self, *, deadline_seconds: float = DEADLINE_SECONDS, idle_seconds: float = IDLE_SECONDS) -> None:
        self._seconds = deadline_seconds, idle_seconds
        self._open: dict[Case, _Viewer] = {}  # the least recently used first
        self._lock = threading.Lock()

    def ask(self, case: Case, picture: PictureRequest | None) -> bytes:
        """A picture or, with None, the layout, as JSON. Raises ContournodeError."""
        with self._lock:
            viewer = self._open.pop(case, None) or self._make_room(case)
            self._open[case] = viewer
            reply = viewer.submit(picture)
        return reply.result()

    def close(self) -> None:
        with self._lock:
            while self._open:
                self._open.popitem()[1].close()

    def _make_room(self, case: Case) -> "_Viewer":
        if len(self._open) >= MAX_OPEN_SCANS:
            unused = next((each for each, viewer in self._open.items() if not viewer.is_busy), None)
            if unused is None:
                raise ViewerBusyError("The viewer is busy with other scans, and will show this one in a moment.")
            self._open.pop(unused).close()
        return _Viewer(case, *self._seconds)


class _Viewer:
    """A child, and the thread that it lives and dies with."""

    def __init__(self, case: Case, deadline_seconds: float, idle_seconds: float) -> None:
        self._case = case
        self._deadline_seconds = deadline_seconds
        self._idle_seconds = idle_seconds
        self._child: ChildProcess | None = None
        self._requests: SimpleQueue[tuple[PictureRequest | None, Future[bytes]] | None] = SimpleQueue()
        self._latest_reply: Future[bytes] = Future()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="viewer", daemon=True)
        self._thread.start()

    @property
    def is_busy(self) -> bool:
        return not self._latest_reply.done()

    def submit(self, picture: PictureRequest | None) -> Future[bytes]:
        self._latest_reply = Future()
        self._requests.put((picture, self._latest_reply))
        return self._latest_reply

    def close(self) -> None:
        self._closing.set()
        self._requests.put(None)
        self._thread.join()

    def _run(self) -> None:
        while request := self._next_request():
            picture, reply = request
            try:
                reply.set_result(self._ask(picture))
            except Exception as error:
                reply.set_exception(error)
        self._end_child()

    def _next_request(self) -> tuple[PictureRequest | None, Future[bytes]] | None:
        try:
            return self._requests.get(timeout=self._idle_seconds)
        except Empty:
            self._end_child()
            return self._requests.get()

    def _ask(self, picture: PictureRequest | None) -> bytes:
        abandon = self._closing.is_set
        try:
            if self._child is None or not self._child.is_alive:
                self._end_child()
                self._child = ChildProcess(partial(_start, self._case), abandon=abandon)
            return cast(bytes, self._child.ask(picture, deadline_seconds=self._deadline_seconds, abandon=abandon))
        except WorkerLostError as error:
            raise ContournodeError(f"The viewer {error}; try again, or use the planning system.") from None
        except WorkAbandonedError:
            raise ViewerBusyError("The node is stopping; the viewer will go on once it is running.") from None

    def _end_child(self) -> None:
        if self._child:
            self._child.kill()
        self._child = None


def _start(case: Case) -> tuple[None, Callable[[PictureRequest | None], bytes]]:
    with suppress(OSError):  # short of memory, Linux should end this before the node or its worker
        Path("/proc/self/oom_score_adj").write_text("1000")

    @cache
    def slices() -> Slices:
        scan = read_scan(case.images, allow_gaps=True, allow_projections=True)
        return Slices(scan, read_rois(case.rtstruct, scan) if case.rtstruct else [])

    def answer(picture: PictureRequest | None) -> bytes:
        document = slices().picture(picture.plane, picture.index, picture.window) if picture else slices().layout()
        return json.dumps(document).encode()

    return None, answer
