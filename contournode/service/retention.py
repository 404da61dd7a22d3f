"""Deleting finished jobs' images and, if the clinic asks, their records. A job that needs someone keeps both."""

import logging
import shutil
import time
from collections.abc import Callable

from sqlalchemy import select

from contournode.service.four_d import is_still_needed
from contournode.service.receive.intake import Intake
from contournode.storage.data_folder import DataFolder
from contournode.storage.erasure import erase_expired
from contournode.storage.job_log import JobLog
from contournode.storage.spool import SeriesFolder
from contournode.storage.states import JobState
from contournode.storage.tables import Job

log = logging.getLogger(__name__)

_FINISHED = (JobState.DONE, JobState.SKIPPED, JobState.CANCELLED)


def delete_expired_images(
    data: DataFolder, job_log: JobLog, intake: Intake, keep_days: float, clock: Callable[[], float] = time.time
) -> bool:
    """Delete the images of one job, and say whether there was one."""
    expired = select(Job).where(
        Job.state.in_(_FINISHED), Job.images_kept, Job.changed_at <= clock() - keep_days * 86400
    )
    with intake.lock, job_log.write() as session:
        found = session.scalars(expired.limit(100)).all()
        job = next((job for job in found if not intake.is_arriving(job) and not is_still_needed(session, job)), None)
        if job is None:
            return False
        job.images_kept, job.refused = False, {}
        job.forget_images()
        job.deleted_image_count = job.image_count if job.state == JobState.DONE else 0
        doomed = SeriesFolder(data, job).set_aside()
    for folder in (doomed, data.exported / job.file_stem):
        shutil.rmtree(folder, ignore_errors=True)
    log.info("Job %d is past the retention time, and its images are deleted.", job.id)
    return True


class Erasure:
    def __init__(
        self,
        data: DataFolder,
        job_log: JobLog,
        intake: Intake,
        keep_days: float,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._data = data
        self._job_log = job_log
        self._intake = intake
        self._keep_seconds = keep_days * 86400
        self._clock = clock
        self._has_traces = True  # an earlier run may have been killed before it could vacuum
        self.interval_seconds = min(max(self._keep_seconds / 10, 1), 6 * 3600)  # each vacuum rewrites the job log

    def step(self) -> bool:
        with self._intake.lock, self._job_log.write() as session:
            count = erase_expired(session, self._data, before=self._clock() - self._keep_seconds, limit=50)
        if count:
            log.info("Erased %d jobs, structure sets or doses that were past the retention time.", count)
        elif self._has_traces:
            self._job_log.vacuum()
        self._has_traces = bool(count)
        return bool(count)
