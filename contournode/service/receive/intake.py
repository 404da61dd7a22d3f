"""Received files into jobs, and the record of which series are still arriving, were cut off or lack images."""

import logging
import shutil
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pydicom import Dataset
from sqlalchemy import select

from contournode import durable
from contournode.errors import PastLimitError, UnsafeScanError
from contournode.formats.dicom import limits
from contournode.formats.dicom.completeness import position_mm, why_not_a_slice
from contournode.formats.dicom.files import optional, read_header, read_header_and_length
from contournode.record.headers import RT_CLASSES
from contournode.service.receive.comparing import PixelComparer
from contournode.service.receive.fingerprints import HeaderSummary, completes, fingerprint_of, instance_of, summarise
from contournode.service.receive.job_lookup import SeriesKey, describe, is_readdressed, note_origin
from contournode.service.receive.transfers import IncomingSeries, SeriesTransfer, Transfer
from contournode.service.rt_objects import keep_rt_object
from contournode.storage import lifecycle
from contournode.storage.data_folder import DataFolder
from contournode.storage.job_log import JobLog, JobLogError
from contournode.storage.reasons import Cause
from contournode.storage.spool import Fingerprint, SeriesFolder
from contournode.storage.states import OPEN, JobState
from contournode.storage.tables import Job

log = logging.getLogger(__name__)

NODE_STOPPED = "The node stopped during the transfer"


class Intake:
    def __init__(self, data: DataFolder, job_log: JobLog, clock: Callable[[], float] = time.monotonic) -> None:
        self._data = data
        self._job_log = job_log
        self._clock = clock
        self._incoming: dict[int, IncomingSeries] = {}  # by job
        self._unrecorded: dict[tuple[SeriesKey, str], tuple[Dataset, Transfer, str]] = {}  # refusals, by instance
        self.comparer = PixelComparer()
        # While this is held no file enters or leaves the spool. Take it before the job log's write lock.
        self.lock = threading.RLock()

    def store(self, transfer: Transfer, file: Path) -> None:
        """Move a file into its job, and return once both are safe on the disk.

        A structure set, dose or plan joins no job. Raises UnsafeScanError for a file that is damaged or past a limit.
        """
        self._data.confirm()
        header, header_bytes = read_header_and_length(file)
        if optional(header, "SOPClassUID") in RT_CLASSES:
            keep_rt_object(file, header, str(transfer.source), self._data, self._job_log)
        else:
            self._store_in_series(transfer, file, header, header_bytes)
        self._data.confirm()

    def refuse(self, transfer: Transfer, header: Dataset | None, why: str) -> None:
        """Record that a CT image was not stored, so that its series is not complete until it comes."""
        try:
            key = SeriesKey.of(header := header or Dataset())
        except UnsafeScanError:
            transfer.unplaced_loss = why
            return
        with suppress(UnsafeScanError):
            if why_not_a_slice(header):
                return
        with self.lock, suppress(JobLogError):
            self._unrecorded[key, instance_of(header)] = header, transfer, why
            self.record_refusals()

    def record_refusals(self) -> None:
        """On a disk with no room at all they wait in memory, and this raises JobLogError."""
        with self.lock:
            if not self._unrecorded or self._data.is_lost:
                return
            with self._job_log.write() as session:
                for (key, instance), (header, transfer, why) in self._unrecorded.items():
                    job = key.find_or_create(session, header, transfer)
                    is_held = instance in SeriesFolder(self._data, job).instances()
                    if is_held and not transfer.source.host:
                        continue  # a spare copy in a watched folder, which would never come again
                    is_news = job.note_refused(instance, why, at_most=limits.MAX_SLICES)
                    if job.images_kept and job.state != JobState.CANCELLED and not is_held:
                        if transfer.source.host:  # a watched folder has already waited for the file
                            self._incoming_series(job).heard_at = self._clock()
                        if is_news:
                            self._reopen(job, Cause.IMAGE_REFUSED)
            self._unrecorded.clear()

    def end_silent_series(self, transfer: Transfer, seconds: float) -> None:
        """A sender that has gone on to other requests, echoes included, has finished with these series."""
        with self.lock:
            silent = [job_id for job_id, sent in transfer.series.items() if self._clock() - sent.heard_at >= seconds]
            if silent:
                self.end(replace(transfer, series={each: transfer.series.pop(each) for each in silent}), None)

    def end(self, transfer: Transfer, problem: str | None, *, held_open: bool = False) -> None:
        """Record how a transfer ended: in order, or with a problem that may have left its series short.

        The quiet time counts from now or, for one that was `held_open` through it, from its last file.
        """
        with self.lock:
            ended, transfer.series = transfer.series, {}
            if transfer.unplaced_loss and not ended and (job_id := self._sent_one_by_one(transfer)):
                ended = {job_id: SeriesTransfer(interruptions_before=-1)}
            problem = transfer.unplaced_loss or problem
            for job_id, sent in ended.items():
                incoming = self._incoming[job_id]
                incoming.transfers.discard(sent)
                if not held_open:
                    incoming.heard_at = self._clock()
                if problem and (transfer.unplaced_loss or sent.new_instances or incoming.interruption):
                    incoming.interruption, incoming.interruptions = problem, incoming.interruptions + 1
                if sent.images:
                    incoming.sent_singly_by = transfer.source if len(sent.images) == 1 else None
            if ended and not self._data.is_lost:
                with self._job_log.write() as session:
                    for job_id, sent in ended.items():
                        self._conclude(session.get_one(Job, job_id), sent, transfer, is_broken=problem is not None)

    def quiet_since(self, job: Job) -> float | None:
        """When a series was last heard from, or None while a transfer is bringing it."""
        with self.lock:
            incoming = self._incoming_series(job)
            return None if incoming.transfers else incoming.heard_at

    def is_arriving(self, job: Job) -> bool:
        return job.id in self._incoming

    def summaries(self, job: Job, files: list[Path]) -> list[HeaderSummary]:
        """Of some of a job's files. Only those that came before a restart or a long pause are read."""
        known = incoming.summaries if (incoming := self._incoming.get(job.id)) else {}
        for file in files:
            if file.name not in known:
                try:
                    known[file.name] = summarise(read_header(file))
                except UnsafeScanError as error:
                    known[file.name] = HeaderSummary(fault=str(error))
        return [known[file.name] for file in files]

    def forget(self, *, quiet_before: float) -> None:
        """Let go of the jobs that are silent and no longer waited for."""
        with self.lock, self._job_log.read() as session:
            waiting = set(session.scalars(select(Job.id).where(Job.state.in_(OPEN))))
            for job_id, incoming in list(self._incoming.items()):
                if not incoming.transfers and incoming.heard_at <= quiet_before and job_id not in waiting:
                    del self._incoming[job_id]

    def _incoming_series(self, job: Job) -> IncomingSeries:
        fresh = IncomingSeries(self._clock(), job.interruption, reopened=job.state in OPEN)
        return self._incoming.setdefault(job.id, fresh)

    def _store_in_series(self, transfer: Transfer, file: Path, header: Dataset, header_bytes: int) -> None:
        key, summary = SeriesKey.of(header), summarise(header)
        image = fingerprint_of(file, header, header_bytes, summary)
        same, unfinished = self._held_alike(key, image, file)
        durable.sync(file)  # last, so that the disk has worked while the header was read
        with self.lock:
            # The job changes first: a crash between the two then costs a needless wait, never a missed image.
            with self._job_log.write() as session:
                job = key.find_or_create(session, header, transfer)
                folder, incoming = SeriesFolder(self._data, job), self._incoming_series(job)
                sent = transfer.series.setdefault(job.id, SeriesTransfer(incoming.interruptions, incoming.version))
                incoming.transfers.add(sent)
                incoming.heard_at = sent.heard_at = self._clock()
                if not job.images_kept:  # any assignment makes SQLAlchemy flush, and most images change nothing
                    job.images_kept, job.image_count = True, 0
                stays_cancelled = image.is_image and self._stays_cancelled(job, folder, sent, image)
                versions = folder.versions_of(image)
                if not versions and len(folder.names()) >= limits.MAX_SLICES:
                    raise PastLimitError(f"The series has more than the limit of {limits.MAX_SLICES:,} images.")
                image = same if same and same in versions else image
                # A later transfer corrects an image. Two versions in one are a conflict, for the job to fail on.
                replaced = {each.file_name for each in versions if each not in (image, sent.images.get(image.instance))}
                if image.is_image:
                    if not sent.images and not folder.images():
                        describe(job, header)  # what came first may have been a localizer, or a refused image
                    changed = replaced - unfinished.difference(job.outdated_images)
                    self._admit(job, folder, transfer, image, changed, stays_cancelled=stays_cancelled)
                    self._unrecorded.pop((key, image.instance), None)
                    if job.note_came(image.instance) and job.state == JobState.FAILED and job.result is None:
                        self._reopen(job, Cause.REFUSED_IMAGE_ARRIVED)
                    if replaced:
                        describe(job, header)
            if image not in versions:
                folder.add(file, image)
                incoming.summaries[image.file_name] = summary
            folder.remove(replaced)
        durable.sync(folder.path)

    def _held_alike(self, key: SeriesKey, image: Fingerprint, file: Path) -> tuple[Fingerprint | None, set[str]]:
        """The held file that is this image in another compression, and the names of unfinished copies of it."""
        with self._job_log.read() as session:
            job = key.find(session)
        if job is None or not image.is_image:
            return None, set()
        folder = SeriesFolder(self._data, job)
        alike = {
            each: folder.path / each.file_name for each in folder.versions_of(image) if each.header == image.header
        }
        if image in alike:
            return image, set()
        same = next((each for each, held in alike.items() if self.comparer.are_same(image, each, (file, held))), None)
        return same, {held.name for held in alike.values() if not same and completes(file, held)}

    def _stays_cancelled(self, job: Job, folder: SeriesFolder, sent: SeriesTransfer, image: Fingerprint) -> bool:
        """The rest of the transfer during which an operator cancelled is stored, but does not undo that."""
        if job.state != JobState.CANCELLED:
            return False
        incoming = self._incoming_series(job)
        if incoming.reopened and (sent.images or image.instance != incoming.first_instance):
            return True
        if folder.versions_of(image):  # cancel, then send again: the way to be rid of a wrong image in a series
            shutil.rmtree(folder.set_aside(), ignore_errors=True)
            job.forget_images()
            job.image_count = 0
            incoming.interruption = incoming.sent_singly_by = None
        return False

    def _admit(
        self,
        job: Job,
        folder: SeriesFolder,
        transfer: Transfer,
        image: Fingerprint,
        replaced: set[str],
        *,
        stays_cancelled: bool,
    ) -> None:
        """Make the job ready for an image."""
        incoming, sent, held = self._incoming_series(job), transfer.series[job.id], set(folder.names("ct-"))
        incoming.first_instance = incoming.first_instance or image.instance
        if incoming.interruption and not job.broke_off_at:  # the node was killed
            job.broke_off_at = self._last_received(job, folder)
        before = held.intersection(job.outdated_images)
        outdated = incoming.outdated_after(sent, image, held, before, replaced)
        if outdated != before:
            job.outdated_images = sorted(outdated)
        if is_new := image.file_name not in held or bool(replaced):
            sent.new_instances.add(image.instance)
            if job.interruption != (interruption := incoming.interruption or NODE_STOPPED):
                job.interruption = interruption
            if image.file_name in job.outdated_images:  # from when the job last held it
                job.outdated_images = sorted(outdated)
        if has_new_address := is_readdressed(job, transfer):
            note_origin(job, transfer)
        if stays_cancelled:
            job.revision += is_new
        elif has_new_address:
            self._reopen(job, Cause.READDRESSED)
        elif is_new or outdated != before or (job.interruption and not job.allow_gaps):
            self._reopen(job, Cause.CHANGED_IMAGES if replaced else Cause.MORE_IMAGES)

    def _reopen(self, job: Job, why: Cause) -> None:
        if job.allow_gaps:  # they were allowed in the series as it was
            job.allow_gaps = False
        if job.state != JobState.RECEIVING:
            lifecycle.apply(job, lifecycle.Event.REOPENED, why)
            self._incoming_series(job).reopened = True

    def _conclude(self, job: Job, sent: SeriesTransfer, transfer: Transfer, *, is_broken: bool) -> None:
        incoming, folder = self._incoming[job.id], SeriesFolder(self._data, job)
        if job.state not in (*OPEN, JobState.CANCELLED) and not job.interruption:
            incoming.interruption = None  # it brought nothing that the job lacked
            return
        if incoming.interruption and is_broken and (sent.new_instances or not job.broke_off_at):
            last = list(sent.images)[-1:] if sent.new_instances else self._last_received(job, folder)
            job.broke_off_at = [*job.broke_off_at, *last]
        elif incoming.interruption and sent.images and sent.interruptions_before == incoming.interruptions:
            job.broke_off_at = self._breaks_left(job, folder, sent, transfer)
            incoming.interruption = incoming.interruption if job.broke_off_at else None
        is_still_changing = any(other.new_instances for other in incoming.transfers)
        job.interruption = incoming.interruption or (NODE_STOPPED if is_still_changing else None)
        job.note_held(folder.instances())

    def _last_received(self, job: Job, folder: SeriesFolder) -> list[str]:
        """That image's instance, if there is one. A backup may have kept the files' times only to the second."""
        times = {image: image.stat().st_mtime_ns for image in folder.images()}
        latest_ns = max(times.values(), default=0)
        latest = [image for image, written_ns in times.items() if written_ns == latest_ns]
        numbers = [max((frame.number or 0 for frame in each.frames), default=0) for each in self.summaries(job, latest)]
        return [Fingerprint.of_file(image.name).instance for _, image in sorted(zip(numbers, latest, strict=True))[-1:]]

    def _breaks_left(self, job: Job, folder: SeriesFolder, sent: SeriesTransfer, transfer: Transfer) -> list[str]:
        """A transfer that began after a break and ended in order mends it by getting at least as far."""
        left, images = [each for each in job.broke_off_at if each not in sent.images], folder.images()
        if not sent.new_instances:
            return left
        if not transfer.source.host or len(folder.instances() - sent.new_instances) < 2:  # there is no direction
            return []
        positions_mm = {
            Fingerprint.of_file(file.name).instance: position_mm(frame.origin_mm, frame.orientation)
            for file, summary in zip(images, self.summaries(job, images), strict=True)
            for frame in summary.frames[:1]
        }
        ends_mm = min(positions_mm.values(), default=0), max(positions_mm.values(), default=0)
        return [each for each in left if positions_mm.get(each) in ends_mm]

    def _sent_one_by_one(self, transfer: Transfer) -> int | None:
        """The job to blame when a sender that opens one association for each image loses one, header unseen."""
        suspects = {
            incoming.heard_at: job_id
            for job_id, incoming in self._incoming.items()
            if incoming.reopened and incoming.sent_singly_by == transfer.source and len(incoming.summaries) > 1
        }
        return suspects[max(suspects)] if suspects else None
