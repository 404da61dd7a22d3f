"""A watched folder as a source. It only reads: the job log remembers which files have been taken.

Each series is one transfer, which stays open while a file that may belong to it is still being copied.
"""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from pydicom.uid import MediaStorageDirectoryStorage

from contournode.config import Config, WatchedFolderConfig
from contournode.errors import PastLimitError, UnsafeScanError
from contournode.formats.dicom.completeness import CT_SOP_CLASSES
from contournode.formats.dicom.files import read_header, refusing_damage
from contournode.service.receive.dropped_files import DroppedFile, copy_whole, list_files
from contournode.service.receive.intake import Intake
from contournode.service.receive.transfers import Transfer, TransferSource
from contournode.storage.data_folder import DataFolder
from contournode.storage.job_log import JobLog
from contournode.storage.taken_files import TakenFiles

log = logging.getLogger(__name__)

INCOMPLETE_FILE = "A file in the watched folder is damaged, unreadable or was never copied in full"
_FILES_PER_STEP = 500
_RETRY_SECONDS = 60  # for a file that could not be read, since a share's faults pass
_SAME_BATCH_SECONDS = 600  # a nameless fragment older than a series by this much is not part of it


@dataclass
class _PendingFile:
    """A file that has not been taken."""

    file: DroppedFile
    seen_at: float
    refused_at: float | None = None
    series_uid: str | None = None
    instance_uid: str | None = None
    is_ct: bool = False
    refusal: str = INCOMPLETE_FILE
    is_reported: bool = False


@dataclass
class _WatchedSeries:
    transfer: Transfer
    heard_at: float = 0.0
    files: dict[str, DroppedFile] = field(default_factory=dict)  # by path
    folders: set[Path] = field(default_factory=set)
    instance_uids: set[str | None] = field(default_factory=set)
    was_taken_away: bool = False  # with files that were still to be taken, as when a share is unmounted


class Watcher:
    def __init__(
        self,
        settings: WatchedFolderConfig,
        config: Config,
        data: DataFolder,
        job_log: JobLog,
        intake: Intake,
        stopping: threading.Event,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._settings = settings
        self._config = config
        self._data = data
        self._intake = intake
        self._stopping = stopping
        self._clock = clock
        self._taken = TakenFiles(job_log, settings.name)
        self._pending: dict[str, _PendingFile] = {}  # by digest
        self._series: dict[str, _WatchedSeries] = {}  # by series UID
        self._rest_until = 0.0
        self.is_readable = True

    def step(self) -> bool:
        started = self._clock()
        if started < self._rest_until:
            return False
        files, unread = list_files(self._settings.folder)
        now = self._clock()
        if unread and self.is_readable:
            log.warning("Cannot read all of the watched folder %s; check it and its permissions.", self._settings.name)
        self.is_readable = not unread
        if files and not unread:  # a share that is not mounted looks empty
            self._taken.keep_only({file.digest for file in files})
        self._note_what_has_gone({file.path for file in files})
        in_hand = {file.digest for series in self._series.values() for file in series.files.values()}
        self._pending = {
            file.digest: self._pending.get(file.digest) or _PendingFile(file, now)
            for file in files
            if file.digest not in self._taken and file.digest not in in_hand
        }
        for series_uid in list(self._series):
            self._end_if_over(series_uid, unread, now)
        for pending in self._pending.values():
            has_stalled = pending.refused_at is not None and now - pending.seen_at >= self._config.listener.idle_seconds
            if has_stalled and pending.series_uid not in self._series:
                self._report(pending)

        due = [pending for pending in self._pending.values() if self._is_due(pending, now)][:_FILES_PER_STEP]
        for pending in due:
            if self._stopping.is_set() or self._data.free_mb() < self._config.storage.min_free_mb:
                return False  # the files wait where they are
            self._take(pending)
        if not due:
            self._rest_until = now + 10 * (now - started)  # so that a large folder costs a tenth of a core at most
        return bool(due)

    def _note_what_has_gone(self, present: set[str]) -> None:
        """A single file may go because it was renamed, so it counts only if the series' other files go too."""
        emptied = {pending.file.folder for pending in self._pending.values() if pending.file.path not in present}
        for series in self._series.values():
            has_lost_some = series.was_taken_away or not emptied.isdisjoint(series.folders)
            series.was_taken_away = has_lost_some and present.isdisjoint(series.files)

    def _is_due(self, pending: _PendingFile, now: float) -> bool:
        if pending.refused_at is None:
            return now - pending.seen_at >= self._settings.settle_seconds
        return now - pending.refused_at >= _RETRY_SECONDS

    def _take(self, pending: _PendingFile) -> None:
        file, copy = pending.file, self._data.scratch_path()
        try:
            if not file.may_be_dicom() or not _identify(pending):
                self._taken.add([file.digest])
            else:
                copy_whole(Path(file.path), copy)
                if DroppedFile.at(file.path) == file:  # or it was written to meanwhile, and will be seen afresh
                    self._store(pending, copy)
        except (UnsafeScanError, OSError) as error:
            if isinstance(error, PastLimitError):
                pending.refusal = "A file in the watched folder is past the limits on size"
            if pending.refused_at is None:
                log.warning("A file in the watched folder %s is incomplete, damaged or too large.", self._settings.name)
            pending.refused_at = self._clock()
        finally:
            copy.unlink(missing_ok=True)

    def _store(self, pending: _PendingFile, copy: Path) -> None:
        file, series_uid = pending.file, pending.series_uid or ""
        if series_uid in self._series and file.path in self._series[series_uid].files:
            # Only a later transfer may correct an image. A new quiet time covers the moment between the two.
            self._end(series_uid, held_open=False)
        series = self._series.get(series_uid) or _WatchedSeries(Transfer(TransferSource(self._settings.name, "")))
        self._series[series_uid] = series
        series.heard_at = self._clock()
        self._intake.store(series.transfer, copy)
        series.files[file.path] = file
        series.folders.add(file.folder)
        series.instance_uids.add(pending.instance_uid)

    def _end_if_over(self, series_uid: str, unread: set[Path], now: float) -> None:
        series = self._series[series_uid]
        if now - series.heard_at < self._config.listener.quiet_seconds:
            return
        began_at = min((file.changed_at for file in series.files.values()), default=0) - _SAME_BATCH_SECONDS

        def may_belong(pending: _PendingFile) -> bool:
            if pending.series_uid:
                is_spare = pending.refused_at is not None and pending.instance_uid in series.instance_uids
                return pending.series_uid == series_uid and not is_spare
            if pending.refused_at is None and self._is_due(pending, now):
                return True  # it is in line, and a series may lie in several folders
            is_recent = pending.refused_at is None or pending.file.changed_at >= began_at
            return pending.file.folder in series.folders and is_recent and pending.file.may_be_dicom()

        awaited = [pending for pending in self._pending.values() if may_belong(pending)]
        is_hidden = any(own.is_relative_to(each) for own in series.folders for each in unread)
        if not (awaited or is_hidden or series.was_taken_away):
            self._end(series_uid)
        elif all(pending.refused_at is not None for pending in awaited):
            stirred_at = max([series.heard_at, *(pending.seen_at for pending in awaited)])
            if now - stirred_at >= self._config.listener.idle_seconds:
                for pending in awaited:
                    self._report(pending)
                is_unplaced = not awaited or not all(pending.is_reported for pending in awaited)
                series.transfer.unplaced_loss = INCOMPLETE_FILE if is_unplaced else None
                self._end(series_uid)

    def _report(self, pending: _PendingFile) -> None:
        """No sender is told that a file was refused, so its job says so, even if it has no other image."""
        if pending.is_ct and not pending.is_reported:
            with suppress(UnsafeScanError):
                header = read_header(Path(pending.file.path))
                self._intake.refuse(Transfer(TransferSource(self._settings.name, "")), header, pending.refusal)
                pending.is_reported = True

    def _end(self, series_uid: str, *, held_open: bool = True) -> None:
        series = self._series.pop(series_uid)
        self._intake.end(series.transfer, None, held_open=held_open)
        # Only now, so that after a crash the whole series is taken again, which is what mends its job.
        self._taken.add([file.digest for file in series.files.values()])


def _identify(pending: _PendingFile) -> bool:
    """Note what a file belongs to, if it is long enough to say so, and tell whether it is an object to store."""
    header = read_header(Path(pending.file.path))
    with refusing_damage("A file"):
        if header.file_meta.get("MediaStorageSOPClassUID") == MediaStorageDirectoryStorage:
            return False
        # A UID may itself be cut short, unless something that comes after it is there.
        if "Rows" in header or (header.get("SeriesInstanceUID") and header.SOPClassUID not in CT_SOP_CLASSES):
            pending.series_uid, pending.instance_uid = str(header.SeriesInstanceUID), str(header.SOPInstanceUID)
            pending.is_ct = header.SOPClassUID in CT_SOP_CLASSES
    return True
