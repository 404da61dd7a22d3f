"""The deliveries to one destination. Each destination has its own sender, so none holds up another."""

import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path

from sqlalchemy import select
from sqlalchemy.orm import Session

from contournode.errors import explain
from contournode.service.deliver.destinations import DeliveryError, Destination
from contournode.storage.data_folder import DataFolder
from contournode.storage.job_log import JobLog
from contournode.storage.spool import SeriesFolder, digest_of
from contournode.storage.states import DeliveryState, JobState
from contournode.storage.tables import Delivery, Job, JobResult

log = logging.getLogger(__name__)

MAX_PAUSE_SECONDS = 60

# A failed delivery has been reported to a person, and is still tried until they dismiss its job.
_IS_OWED = (Delivery.state == DeliveryState.PENDING) | (
    (Delivery.state == DeliveryState.FAILED)
    & (JobResult.revision == Job.revision)
    & Job.state.in_((JobState.SENDING, JobState.FAILED))
)


class Sender:
    def __init__(
        self,
        destination: Destination,
        data: DataFolder,
        job_log: JobLog,
        stopping: threading.Event,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._destination = destination
        self._data = data
        self._job_log = job_log
        self._stopping = stopping
        self._clock = clock

    def step(self) -> bool:
        """Make the attempt that is most overdue, and say whether there was one."""
        now = self._clock()
        # No pause is longer than the maximum, so a time beyond it means that the system's clock was set back.
        is_due = (Delivery.due_at <= now) | (Delivery.due_at > now + 2 * MAX_PAUSE_SECONDS)
        due = (
            select(Delivery)
            .join(JobResult)
            .join(Job)
            .where(Delivery.destination == self._destination.name, _IS_OWED, is_due)
        )
        with self._job_log.read() as session:
            delivery = session.scalar(due.order_by(Delivery.due_at).limit(1))
            if delivery is None:
                return False
            job = delivery.result.job
        try:
            files = self._files_of(delivery.result)
            if self._destination.forward_ct and not delivery.ct_forwarded and job.images_kept and job.image_count:
                images = SeriesFolder(self._data, job).images()
                if digest_of(images) != delivery.result.images_digest:
                    raise DeliveryError("the data folder lacks some of the CT that it takes; send the series again")
                self._destination.send(images)
                if not self._note_ct_forwarded(delivery.id):
                    return True
            self._destination.send(files)
        except Exception as error:
            if not self._stopping.is_set():
                self._record(delivery.id, str(error) if isinstance(error, DeliveryError) else explain(error))
        else:
            self._record(delivery.id, None)
        return True

    def _files_of(self, result: JobResult) -> list[Path]:
        written = {"rtstruct": result.file_name, "seg": result.seg_file_name}
        wanted = [name for kind, name in written.items() if kind in self._destination.formats]
        if None in wanted:
            raise DeliveryError("it takes SEG, and this result has none; retry the job to make one")
        files = [self._data.rtstructs / name for name in wanted if name]
        if not all(file.exists() for file in files):
            raise DeliveryError("the data folder has lost the result's file; cancel the job, then retry it")
        return files

    def _note_ct_forwarded(self, delivery_id: int) -> bool:
        """Also say whether the result is still wanted, since forwarding takes a while."""
        with self._job_log.write() as session:
            delivery = session.get_one(Delivery, delivery_id)
            delivery.ct_forwarded = True
            return _is_owed(session, delivery)

    def _record(self, delivery_id: int, error: str | None) -> None:
        now = self._clock()
        with self._job_log.write() as session:
            delivery = session.get_one(Delivery, delivery_id)
            job = delivery.result.job
            is_owed, before = _is_owed(session, delivery), (delivery.state, delivery.error)
            delivery.attempts += 1
            delivery.error = error or ""
            if error is None:  # even if it was withdrawn meanwhile: the log says what happened
                delivery.state, delivery.delivered_at = DeliveryState.DELIVERED, now
            elif is_owed:
                delivery.failing_since = delivery.failing_since or now
                delivery.due_at = now + min(2 ** min(delivery.attempts - 1, 10), MAX_PAUSE_SECONDS)
                if now - delivery.failing_since >= self._destination.give_up_seconds:
                    delivery.state = DeliveryState.FAILED
            if is_owed:
                job.follow_deliveries()
        if error is None:
            log.info("Job %d was delivered to %s, and is %s.", job.id, delivery.destination, job.state)
        elif (delivery.state, error) != before:
            level = logging.ERROR if delivery.state == DeliveryState.FAILED else logging.WARNING
            log.log(level, "Job %d was not delivered to %s (%s); will try again.", job.id, delivery.destination, error)


def _is_owed(session: Session, delivery: Delivery) -> bool:
    found = select(Delivery.id).join(JobResult).join(Job).where(Delivery.id == delivery.id, _IS_OWED)
    return session.scalar(found) is not None


def fail_stranded_deliveries(job_log: JobLog, destinations: tuple[str, ...]) -> None:
    """A delivery whose destination has left the config has no sender, and would wait unseen for ever."""
    stranded = (Delivery.state == DeliveryState.PENDING) & Delivery.destination.not_in(destinations)
    with job_log.write() as session:
        for delivery in session.scalars(select(Delivery).where(stranded)).all():
            delivery.state, delivery.error = DeliveryState.FAILED, "it is no longer in the config file"
            delivery.result.job.follow_deliveries()
