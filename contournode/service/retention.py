"""Deleting finished jobs' images and returned files. Results, and the images of jobs that need someone, are kept."""

import logging
import shutil
import time
from collections.abc import Callable

from sqlalchemy import exists, select

from contournode.service.four_d import is_still_needed
from contournode.service.receive.intake import Intake
from contournode.storage.data_folder import DataFolder
from contournode.storage.job_log import JobLog
from contournode.storage.spool import SeriesFolder
from contournode.storage.states import JobState, ReturnState
from contournode.storage.tables import Job, ReturnedSet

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
    shutil.rmtree(doomed, ignore_errors=True)
    log.info("Job %d is past the retention time, and its images are deleted.", job.id)
    return True


def delete_expired_returns(
    data: DataFolder, job_log: JobLog, keep_days: float, clock: Callable[[], float] = time.time
) -> bool:
    """Delete the files of some structure sets that came back, and say whether there were any. Their figures stay."""
    expired = select(ReturnedSet).where(
        ReturnedSet.file_kept,
        ReturnedSet.state != ReturnState.WAITING,
        # A clinic's own set lasts as long as its CT, or a retry would leave its targets out.
        ReturnedSet.clinic_digest.is_(None)
        | ~exists().where(Job.series_uid == ReturnedSet.series_uid, Job.images_kept),
        ReturnedSet.received_at <= clock() - keep_days * 86400,
    )
    with job_log.write() as session:
        found = session.scalars(expired.limit(100)).all()
        for returned in found:
            returned.file_kept = False
            (data.returned / returned.file_name).unlink(missing_ok=True)
    return bool(found)
