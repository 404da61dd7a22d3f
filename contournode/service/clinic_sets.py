"""The clinic's own structure set for a job's CT."""

from sqlalchemy.orm import Session

from contournode.record.structure_sets import with_targets
from contournode.storage.reasons import Cause
from contournode.storage.received_sets import header_of, sets_near, sets_on
from contournode.storage.states import ReturnState
from contournode.storage.tables import Job, ReturnedSet


def clinic_set_of(session: Session, job: Job) -> ReturnedSet | None:
    """The one whose ROIs go into the job's result."""
    own = [each for each in sets_on(session, job) if each.is_clinics_own]
    current = with_targets([header_of(each) for each in own])
    return next((each for each in own if current and each.file_kept and header_of(each).digest == current.digest), None)


def waiting_for_set(session: Session, job: Job) -> Cause:
    """A set that was drawn on a phase or a MIP is not taken, and would otherwise seem not to have come."""
    elsewhere = (each.is_clinics_own and each.series_uid != job.series_uid for each in sets_near(session, job))
    return Cause.CLINIC_SET_ON_OTHER_SERIES if any(elsewhere) else Cause.AWAITS_CLINIC_SET


def has_unexamined_set(session: Session, job: Job) -> bool:
    return any(each.state == ReturnState.WAITING for each in sets_near(session, job))
