"""The jobs of one 4DCT: which of its series a rule takes, and which phases go into an envelope."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from contournode.config.rules import Handling
from contournode.formats.dicom.phases import AVERAGE, percent_of
from contournode.storage.states import JobState
from contournode.storage.tables import Job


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
    unfinished = (JobState.RECEIVING, JobState.QUEUED, JobState.CONTOURING)
    return bool(job.phase) and any(each.state in unfinished for each in series_of_4dct(session, job))


def gets_envelopes(job: Job, handling: Handling) -> bool:
    """The average does, and so does a phase that the rule takes in its place."""
    return bool(handling.envelopes and job.phase and (job.phase == AVERAGE or handling.phase))


def may_be_outranked(job: Job, handling: Handling) -> bool:
    """One that has been contoured under its rule was chosen, perhaps by a person, and stays so."""
    is_chosen = any(result.rule == job.rule for result in job.results)
    return bool(job.phase and handling.phase) and job.phase != handling.phase[0] and not is_chosen


def why_outranked(session: Session, job: Job, handling: Handling) -> str | None:
    """Of a 4DCT, a rule takes the first series that it lists and that has come, or else the nearest phase."""
    if not may_be_outranked(job, handling) or has_unjudged_series(session, job):
        return None

    def rank(series: Job) -> tuple[float, ...]:
        phase, wanted = series.phase or "", [percent_of(each) for each in handling.phase if each != AVERAGE]
        if phase in handling.phase or phase == AVERAGE:
            return ((*handling.phase, AVERAGE).index(phase),)
        apart = abs(percent_of(phase) - (wanted or [50])[0])
        return len(handling.phase) + 1, min(apart, 100 - apart), percent_of(phase), "In" in phase

    rivals = [each for each in series_of_4dct(session, job) if each.rule == job.rule]
    best = min((each for each in rivals if each.state not in (JobState.FAILED, JobState.SKIPPED)), key=rank)
    return (
        f"The rule takes one series of this 4DCT, and prefers job {best.id} ({best.phase})."
        if rank(best) < rank(job)
        else None
    )
