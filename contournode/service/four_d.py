"""The jobs of one 4DCT: which of its series a rule takes, and which phases go into an envelope."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from contournode.config.rules import Handling
from contournode.formats.dicom.phases import AVERAGE, percent_of
from contournode.storage.reasons import Cause, Reason
from contournode.storage.states import UNFINISHED, JobState
from contournode.storage.tables import Job, JobEvent


def scan_of(job: Job) -> tuple[str, ...]:
    return job.patient_id, job.study_uid, job.frame_of_reference_uid


def series_of_4dct(session: Session, job: Job) -> list[Job]:
    """The job itself among them."""
    of_study = select(Job).where(
        Job.study_uid == job.study_uid, Job.phase.is_not(None), Job.state != JobState.CANCELLED
    )
    return [each for each in session.scalars(of_study.order_by(Job.id)) if scan_of(each) == scan_of(job)]


def phases_of(session: Session, job: Job) -> list[Job]:
    return [each for each in series_of_4dct(session, job) if each.phase != AVERAGE]


def has_unjudged_series(session: Session, job: Job) -> bool:
    return any(each.state == JobState.RECEIVING and each.rule is None for each in series_of_4dct(session, job))


def is_still_needed(session: Session, job: Job) -> bool:
    """Whether a phase may yet go into an envelope."""
    return bool(job.phase) and any(each.state in UNFINISHED for each in series_of_4dct(session, job))


def gets_envelopes(job: Job, handling: Handling) -> bool:
    """The average does, and so does a phase that the rule takes in its place."""
    return bool(handling.envelopes and job.phase and (job.phase == AVERAGE or handling.phase))


def may_be_outranked(job: Job, handling: Handling) -> bool:
    """One that has been contoured under its rule was chosen, perhaps by a person, and stays so."""
    is_chosen = any(result.rule == job.rule for result in job.results)
    return bool(job.phase and handling.phase) and job.phase != handling.phase[0] and not is_chosen


def why_outranked(session: Session, job: Job, handling: Handling) -> Reason | None:
    if not may_be_outranked(job, handling) or has_unjudged_series(session, job):
        return None
    rivals = [each for each in _rivals(session, job) if each.state not in (JobState.FAILED, JobState.SKIPPED)]
    best = min([job, *rivals], key=lambda each: _rank(each, handling))
    return None if best is job else Reason(Cause.OUTRANKED, job=best.id, phase=best.phase)


def stand_ins(session: Session, job: Job, handling: Handling) -> list[Job]:
    """The series that were contoured because this one had not come, the best first.

    One that a person chose, or whose set a person has approved, stands in for nothing.
    """
    if not (job.phase and handling.phase):
        return []
    worse = [each for each in _rivals(session, job) if _rank(each, handling) > _rank(job, handling)]
    retried = select(JobEvent.job_id).where(
        JobEvent.job_id.in_([each.id for each in worse]), JobEvent.state == JobState.SKIPPED
    )
    chosen = set(session.scalars(retried))
    found = [each for each in worse if each.results and each.id not in chosen and not each.has_approved_set]
    return sorted((each for each in found if each.superseded_by is None), key=lambda each: _rank(each, handling))


def _rivals(session: Session, job: Job) -> list[Job]:
    return [each for each in series_of_4dct(session, job) if each.rule == job.rule]


def _rank(job: Job, handling: Handling) -> tuple[float, ...]:
    """Of a 4DCT, a rule takes the first series that it lists and that has come, or else the nearest phase."""
    phase, wanted = job.phase or "", [percent_of(each) for each in handling.phase if each != AVERAGE]
    if phase in handling.phase or phase == AVERAGE:
        return ((*handling.phase, AVERAGE).index(phase),)
    apart = abs(percent_of(phase) - (wanted or [50])[0])
    return len(handling.phase) + 1, min(apart, 100 - apart), percent_of(phase), "In" in phase
