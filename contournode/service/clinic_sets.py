"""The clinic's own structure set for a job's CT."""

from sqlalchemy import Select, select
from sqlalchemy.orm import Session

from contournode.storage.reasons import Cause
from contournode.storage.states import ReturnState
from contournode.storage.tables import Job, ReturnedSet


def clinic_set_of(session: Session, job: Job) -> ReturnedSet | None:
    """The latest. An archive may send an earlier one again, so a set counts from when its ROIs first came."""
    found = session.scalars(_sets_on(job).where(ReturnedSet.clinic_digest.is_not(None))).all()
    latest = list(dict.fromkeys(each.clinic_digest for each in found))[-1:]
    return next((each for each in found if each.file_kept and each.clinic_digest in latest), None)


def waiting_for_set(session: Session, job: Job) -> Cause:
    """A set that was drawn on a phase or a MIP is not taken, and would otherwise seem not to have come."""
    nearby = select(ReturnedSet.id).filter_by(
        patient_id=job.patient_id, frame_of_reference_uid=job.frame_of_reference_uid
    )
    elsewhere = nearby.where(
        ReturnedSet.clinic_digest.is_not(None), ReturnedSet.series_uid.not_in((job.series_uid, ""))
    )
    return Cause.CLINIC_SET_ON_OTHER_SERIES if session.scalar(elsewhere.limit(1)) else Cause.AWAITS_CLINIC_SET


def has_unexamined_set(session: Session, job: Job) -> bool:
    return session.scalar(_sets_on(job).where(ReturnedSet.state == ReturnState.WAITING).limit(1)) is not None


def jobs_for(session: Session, returned: ReturnedSet) -> list[Job]:
    """The jobs of the CT that a set is drawn on."""
    in_frame = Job.frame_of_reference_uid == returned.frame_of_reference_uid
    on_scan = Job.series_uid == returned.series_uid if returned.series_uid else in_frame
    return list(session.scalars(select(Job).where(on_scan, Job.patient_id == returned.patient_id)))


def _sets_on(job: Job) -> Select[ReturnedSet]:
    in_frame = (ReturnedSet.series_uid == "") & (ReturnedSet.frame_of_reference_uid == job.frame_of_reference_uid)
    on_scan = (ReturnedSet.series_uid == job.series_uid) | in_frame
    return select(ReturnedSet).where(on_scan, ReturnedSet.patient_id == job.patient_id).order_by(ReturnedSet.id)
