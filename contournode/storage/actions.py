"""What an operator can do to a job, and whether it can work. The page and the commands both ask here.

An action runs inside one write transaction, so it is safe beside a running node.
"""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

from sqlalchemy import select
from sqlalchemy.orm import Session, object_session

from contournode import __version__
from contournode.config import Config
from contournode.errors import ContournodeError
from contournode.storage import lifecycle
from contournode.storage.data_folder import DataFolder
from contournode.storage.lifecycle import Event
from contournode.storage.reasons import COMMANDS, ActionWords, Cause
from contournode.storage.spool import SeriesFolder
from contournode.storage.states import Action, JobState
from contournode.storage.tables import Job

ANY_SETTINGS = "any"  # under which a series without an axial CT image is refused
IN_THE_AUDIT_TRAIL = {
    Action.RETRY: "retried",
    Action.RETRY_WITH_GAPS: "retried with gaps allowed",
    Action.CONFIRM_PATIENT: "confirmed as the right patient's",
    Action.RESEND: "resent",
    Action.CANCEL: "cancelled",
}


class ActionRefusedError(ContournodeError):
    pass


def find(session: Session, job_id: int) -> Job:
    job = session.get(Job, job_id) if 0 < job_id < 2**63 else None
    if job is None:
        raise ContournodeError(f"There is no job {job_id}; `contournode jobs` lists them.")
    return job


def ids_in(session: Session, state: JobState | None) -> Sequence[int]:
    return session.scalars(select(Job.id).where(Job.state == state).order_by(Job.id)).all()


def settings_digest(config: Config) -> str:
    """Stands for all that decides whether a scan is contoured, beside its images."""

    def as_json(value: object) -> object:
        if isinstance(value, Path):  # a model folder, which may have been mended where it lies
            return [str(value.resolve()), sorted(file.lstat().st_mtime for file in value.glob("*"))]
        return str(value)

    settings = json.dumps(config.model_dump(include={"rules", "contouring", "templates"}), default=as_json)
    return hashlib.sha256(f"{__version__} {settings}".encode()).hexdigest()[:16]


def possible(job: Job, config: Config) -> list[Action]:
    found = [action for action in Action if _why_not(job, action, config) is None]
    return [action for action in found if action != Action.RETRY_WITH_GAPS or Action.RETRY not in found]


def perform(job: Job, action: Action, config: Config, words: ActionWords = COMMANDS) -> None:
    """Raises ActionRefusedError, with a remedy in those words."""
    if action == Action.CANCEL and job.state == JobState.CANCELLED:
        return
    if why_not := _why_not(job, action, config):
        remedies = {str(each): text.format(id=job.id) for each, text in words.items()}
        raise ActionRefusedError(why_not.format(id=job.id, state=job.state, other=job.superseded_by, **remedies))
    match action:
        case Action.RETRY | Action.RETRY_WITH_GAPS if _needs_judging(job, action):
            if job.state != JobState.RECEIVING:
                lifecycle.apply(job, Event.REOPENED, Cause.RETRIED)
            job.allow_gaps = action == Action.RETRY_WITH_GAPS
        case Action.RETRY:
            lifecycle.apply(job, Event.RETRIED, Cause.RETRIED)
        case Action.RETRY_WITH_GAPS:
            lifecycle.apply(job, Event.RETRIED, Cause.RETRIED_WITH_GAPS)
            job.allow_gaps = True
        case Action.CONFIRM_PATIENT:
            _confirm_patient(job)
            job.allow_gaps = _may_have_gaps(job, config)
        case Action.RESEND:
            lifecycle.send(job, _to_resend_to(job, config), Event.RESENT, Cause.RESENT)
        case Action.CANCEL:
            lifecycle.cancel(job)
            if job.state == JobState.CANCELLED:  # so that a series which is then sent afresh is not held to them
                job.instances, job.refused = sorted(set(job.instances).union(*job.refused.values())), {}


def _why_not(job: Job, action: Action, config: Config) -> str | None:
    if action == Action.CANCEL:
        can_cancel = lifecycle.can_happen(Event.CANCELLED, job)
        return None if can_cancel else "Job {id} is already {state}, so there is nothing to cancel."
    if action == Action.CONFIRM_PATIENT:
        if job.superseded_by is None:
            return "The patient of job {id} is not in doubt; {retry} to contour it again."
    elif job.superseded_by is not None:
        return (
            "Job {id} may be under the wrong patient, since its scan came again under another as job {other}; "
            "dismiss it or, if its patient is the right one, {confirm_patient}."
        )
    return _why_not_resend(job, config) if action == Action.RESEND else _why_not_retry(job, action, config)


def _why_not_resend(job: Job, config: Config) -> str | None:
    if job.result is None or not lifecycle.can_happen(Event.RESENT, job):
        return "Job {id} has no result for its present images, so there is nothing to send."
    if not (DataFolder(config.data_dir).rtstructs / job.result.file_name).exists():
        return "The data folder has lost the result of job {id}; {retry} to make another."
    if not _to_resend_to(job, config):
        return "The destinations of job {id} have left the config; {retry} to apply the rules again."
    return None


def _why_not_retry(job: Job, action: Action, config: Config) -> str | None:
    # Until its series has been judged, nothing is known of its gaps or of its patient.
    is_unjudged = job.state == JobState.RECEIVING and not job.reason.is_shortfall
    if is_unjudged or not lifecycle.can_happen(Event.RETRIED, job):
        return "Job {id} is still {state}; let it finish, or cancel it first."
    if not SeriesFolder(DataFolder(config.data_dir), job).files():
        cause = "are not in the data folder" if job.images_kept else "were deleted after the retention time"
        return f"The images of job {{id}} {cause}; send them again."
    if job.refused_under == ANY_SETTINGS:
        return "Job {id} holds no axial CT image, so there is nothing to contour."
    if job.refused_under == settings_digest(config):
        return "Job {id} would end the same way; send a corrected scan, or first change the rules or the models."
    if action == Action.RETRY and _may_have_gaps(job, config):
        return "Job {id} may hold only part of its series; send it again, or {retry_with_gaps} to contour that part."
    return None


def _may_have_gaps(job: Job, config: Config) -> bool:
    return bool(job.has_gaps or job.interruption or SeriesFolder(DataFolder(config.data_dir), job).what_is_missing())


def _needs_judging(job: Job, action: Action) -> bool:
    """If it was cancelled or fell short, it was never weighed against another patient's job of the same series."""
    session, others = object_session(job), select(Job.id).where(Job.series_uid == job.series_uid, Job.id != job.id)
    assert session
    return (job.state == JobState.CANCELLED or action == Action.RETRY_WITH_GAPS) and bool(session.scalar(others))


def _to_resend_to(job: Job, config: Config) -> list[str]:
    """Of the destinations that the job's rule chose, those that lack the result or, when none does, all."""
    assert job.result
    chosen = [name for name in config.destination_names if name in (job.chosen_destinations or [name])]
    have_it = {each.destination for each in job.result.deliveries if each.delivered_at and not each.is_owed}
    return [name for name in chosen if name not in have_it] or chosen


def _confirm_patient(job: Job) -> None:
    """The doubt passes to the other job, so that one scan is never done under two patients."""
    session = object_session(job)
    assert session
    lifecycle.supersede(session.get_one(Job, job.superseded_by), job.id)
    job.superseded_by = None
    lifecycle.apply(job, Event.RETRIED, Cause.PATIENT_CONFIRMED)
