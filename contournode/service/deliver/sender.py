"""The deliveries to one destination. Each destination has its own sender, so none holds up another."""

import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path

from sqlalchemy import select
from sqlalchemy.orm import Session

from contournode.errors import explain
from contournode.service.deliver.protocol import DeliveryError, Destination
from contournode.storage import lifecycle
from contournode.storage.data_folder import DataFolder
from contournode.storage.job_log import JobLog
from contournode.storage.spool import SeriesFolder, digest_of
from contournode.storage.states import DeliveryState
from contournode.storage.tables import Delivery, JobResult

log = logging.getLogger(__name__)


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
        with self._job_log.read() as session:  # most steps find nothing, and need not wait for the write lock
            if self._most_overdue(session) is None:
                return False
        with self._job_log.write() as session:
            if (delivery := self._most_overdue(session)) is None:
                return False
            job, error_before = delivery.result.job, delivery.error
            lifecycle.begin_attempt(delivery)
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
            problem: str | None = str(error) if isinstance(error, DeliveryError) else explain(error)
        else:
            problem = None
        with self._job_log.write() as session:
            self._record(session.get_one(Delivery, delivery.id), problem)
        if problem is None:
            log.info("Job %d was delivered to %s.", job.id, delivery.destination)
        elif problem != error_before:
            log.warning("Job %d was not delivered to %s (%s).", job.id, delivery.destination, problem)
        return True

    def _most_overdue(self, session: Session) -> Delivery | None:
        owed = select(Delivery).where(Delivery.destination == self._destination.name, Delivery.due_at.is_not(None))
        # No pause is longer than the maximum, so a time beyond it means that the system's clock was set back.
        is_paused = Delivery.due_at.between(self._clock() + 1e-3, self._clock() + 2 * lifecycle.MAX_PAUSE_SECONDS)
        return session.scalar(owed.where(~is_paused).order_by(Delivery.due_at).limit(1))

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
            if not delivery.is_owed:
                lifecycle.attempt_ended(delivery)
            return delivery.is_owed

    def _record(self, delivery: Delivery, problem: str | None) -> None:
        if problem is None:
            lifecycle.attempt_succeeded(delivery, self._clock())
        elif self._stopping.is_set():  # the node cut it short itself
            lifecycle.attempt_ended(delivery)
        else:
            give_up_seconds = self._destination.give_up_seconds
            lifecycle.attempt_failed(delivery, problem, self._clock(), give_up_seconds=give_up_seconds)


def resume_deliveries(job_log: JobLog, destinations: tuple[str, ...]) -> None:
    """At a start nothing is in flight. A delivery whose destination has left the config would wait unseen for ever."""
    is_stranded = Delivery.due_at.is_not(None) & Delivery.destination.not_in(destinations)
    with job_log.write() as session:
        for delivery in session.scalars(select(Delivery).filter_by(state=DeliveryState.IN_FLIGHT)).all():
            lifecycle.attempt_ended(delivery)
        for delivery in session.scalars(select(Delivery).where(is_stranded)).all():
            lifecycle.attempt_failed(delivery, "it is no longer in the config file", time.time(), give_up_seconds=0)
