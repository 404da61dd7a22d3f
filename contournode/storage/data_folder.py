"""The data folder: where things lie in it, and the lock that gives it to one node."""

import fcntl
import json
import os
import re
import shutil
import threading
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import BinaryIO

from contournode import durable
from contournode.errors import ContournodeError

_SCRATCH_NAME = re.compile(r"[0-9a-f]{32}(-seg)?|\.[0-9a-f]{16}\.part")  # ours, and the drafts of their writers


@dataclass(frozen=True)
class NodeReport:
    """What a running node tells `contournode status` about itself."""

    pid: int
    ae_title: str
    host: str
    port: int
    worker: str = "starting"
    model_version: str | None = None
    device: str | None = None
    web_port: int | None = None
    problems: list[str] = field(default_factory=list)


class _FolderLock:
    """What a restore would change: which files the names stand for, the lock's time, and the job log's length."""

    def __init__(self, lock: BinaryIO, lock_path: Path) -> None:
        self._lock, self._lock_path = lock, lock_path
        self._turn = threading.RLock()
        self._inodes = {lock_path: os.fstat(lock.fileno()).st_ino}
        self._renewed_ns = os.fstat(lock.fileno()).st_mtime_ns
        self._newest_event_id = 0
        self._is_lost = False

    def is_lost(self) -> bool:
        with self._turn:
            try:
                is_same = all(path.stat().st_ino == inode for path, inode in self._inodes.items())
                self._is_lost |= not is_same or self._lock_path.stat().st_mtime_ns != self._renewed_ns
            except (FileNotFoundError, NotADirectoryError):
                self._is_lost = True
            return self._is_lost

    def renew(self, paths: Iterable[Path], newest_event_id: int) -> None:
        with self._turn:
            self._is_lost |= newest_event_id < self._newest_event_id
            if not self.is_lost():
                self._newest_event_id = newest_event_id
                self._inodes = {path: path.stat().st_ino for path in paths} | self._inodes
                os.utime(self._lock.fileno())
                self._renewed_ns = os.fstat(self._lock.fileno()).st_mtime_ns


class DataFolder:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.database = root / "jobs.sqlite"
        self.spool = root / "spool"
        self.rtstructs = root / "rtstructs"
        self.results = root / "results"
        self.returned = root / "returned"  # structure sets that were sent to the node
        self.doses = root / "doses"  # and their plans
        self.corrected = root / "corrected"  # the cases kept for `contournode dataset`
        self.exported = root / "exported"  # an empty file for each CT image that was copied to a destination folder
        self.scratch = root / "scratch"  # nothing here has been acknowledged or is still wanted after a restart
        self.known_folders = root / "folders.json"
        self._lock = root / "node.lock"
        self._report = root / "node.json"
        side_files = (root / f"{self.database.name}-{kind}" for kind in ("wal", "shm"))
        self.passing_files = (self.scratch, self._lock, self._report, *side_files)  # no backup needs them
        self._claim: _FolderLock | None = None

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder for this process and make it ready. The system frees the lock however the process ends."""
        durable.make_folder(self.root)
        with os.fdopen(os.open(self._lock, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as lock:  # its time is its holder's
            # `status` holds the lock for an instant to see whether it is free.
            if not _try_lock(lock, fcntl.LOCK_EX, attempts=10):
                raise ContournodeError(f"Another node is using {self.root}; stop it, or set another data_dir.")
            self._report.unlink(missing_ok=True)
            for left in self.scratch.glob("*"):
                if _SCRATCH_NAME.fullmatch(left.name):  # data_dir may be a folder with a `scratch` of the user's
                    shutil.rmtree(left, ignore_errors=True) if left.is_dir() else left.unlink()
            for folder in (self.spool, self.rtstructs, self.returned, self.doses, self.scratch):
                durable.make_folder(folder)
            self._claim = _FolderLock(lock, self._lock)
            yield

    @property
    def is_lost(self) -> bool:
        """Whether the folder has been deleted, moved or restored since this process claimed it."""
        return self._claim is not None and self._claim.is_lost()

    def confirm(self) -> None:
        if self.is_lost:
            raise ContournodeError("The node's data folder was replaced or deleted; restart the node.")

    def renew_claim(self, newest_event_id: int) -> None:
        """Call often, and with the job log open. A restored backup shows only if it is older than the last call."""
        assert self._claim
        log_files = self.database, self.database.with_name(f"{self.database.name}-wal")
        self._claim.renew((*log_files, self.spool, self.rtstructs, self.returned, self.scratch), newest_event_id)

    def scratch_path(self) -> Path:
        return self.scratch / uuid.uuid4().hex

    def free_mb(self) -> int:
        existing = next(folder for folder in (self.root, *self.root.parents) if folder.exists())
        return shutil.disk_usage(existing).free // 10**6

    def write_json(self, path: Path, document: object) -> None:
        """Replace a file in this folder, whole or not at all."""
        with durable.replacing(path, draft=self.scratch_path()) as file:
            file.write(json.dumps(document).encode())

    def publish(self, report: NodeReport) -> None:
        self.write_json(self._report, asdict(report))

    def running_node(self) -> NodeReport | None:
        try:
            with self._lock.open("rb") as lock:
                if _try_lock(lock, fcntl.LOCK_SH, attempts=1):
                    return None
            return NodeReport(**json.loads(self._report.read_bytes()))
        except FileNotFoundError:
            return None


def _try_lock(file: BinaryIO, kind: int, *, attempts: int) -> bool:
    for attempt in range(attempts):
        time.sleep(0.05 if attempt else 0)
        try:
            fcntl.flock(file, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            continue
        return True
    return False
