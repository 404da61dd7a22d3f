"""The job log as plain values, ready to print or to write as JSON."""

from itertools import pairwise
from typing import Any

from sqlalchemy import func, select
from sqlalchemy.orm import Session, selectinload

from contournode.config import Config
from contournode.record.structure_sets import doubt_about_targets
from contournode.storage import activity
from contournode.storage.data_folder import DataFolder
from contournode.storage.doses import describe_dose
from contournode.storage.reasons import COMMANDS, ActionWords
from contournode.storage.received_sets import header_of, sets_on
from contournode.storage.scores import standing
from contournode.storage.search import Search
from contournode.storage.states import SCORES, JobState, local_time
from contournode.storage.tables import Delivery, Edit, Job, JobResult, ReturnedSet, ReviewerScore

Report = dict[str, Any]


def list_jobs(
    session: Session,
    data: DataFolder,
    search: Search,
    *,
    limit: int | None,
    offset: int = 0,
    words: ActionWords = COMMANDS,
) -> list[Report]:
    """The latest jobs but for `offset`, oldest first."""
    query = select(Job).where(*search.conditions).order_by(Job.id.desc()).limit(limit).offset(offset)
    jobs = session.scalars(query.options(selectinload(Job.results).selectinload(JobResult.deliveries))).all()
    return [summarise(job, data, words) for job in reversed(jobs)]


def summarise(job: Job, data: DataFolder, words: ActionWords = COMMANDS) -> Report:
    result = job.result
    notes = [{"message": note} if isinstance(note, str) else note for note in result.notes] if result else []
    return {
        "id": job.id,
        "state": job.state,
        "cause": job.reason.cause,
        "reason": job.reason_in_words(words),
        "partial": bool(result and result.is_partial),
        "notes": [note["message"] for note in notes],
        "routine_notes": [note["message"] for note in notes if note.get("severity") == "routine"],
        "flags": result.flags if result else [],
        "rule": job.rule,
        "template": job.template,
        "patient_id": job.patient_id,
        "patient_name": job.patient_name,
        "series_description": job.series_description,
        "phase": job.phase,
        "series_uid": job.series_uid,
        "study_uid": job.study_uid,
        "images": job.image_count,
        "source": {"ae_title": job.source_ae_title, "host": job.source_host},
        "called_ae_title": job.called_ae_title or None,
        "created_at": local_time(job.created_at),
        "changed_at": local_time(job.changed_at),
        "model_version": result and result.model_version,
        "rtstruct_uid": result and result.rtstruct_uid,
        "replaces_uid": result and result.replaces_uid,
        "rtstruct_file": result and str(data.rtstructs / result.file_name),
        "seg_file": result and result.seg_file_name and str(data.rtstructs / result.seg_file_name),
        "deliveries": [_delivery(delivery) for delivery in result.deliveries] if result else [],
    }


def describe(session: Session, job: Job, data: DataFolder, words: ActionWords = COMMANDS) -> Report:
    events = session.scalars(job.events.select()).all()
    seconds = [round(later.at - event.at, 3) for event, later in pairwise(events)]
    returns = sorted(sets_on(session, job), key=lambda each: each.id)
    correction = job.result and job.result.correction
    summary, own = summarise(job, data, words), [each for each in returns if each.is_clinics_own]
    # Not a note of the result, which stays as it is when a set comes that is not used.
    is_merged = any(each.clinic_digest in job.input_digests for each in own)
    if is_merged and (doubt := doubt_about_targets([header_of(each) for each in own])):
        summary["notes"].insert(0, str(doubt))
    return {
        **summary,
        "roi_names": job.result.roi_names if job.result else {},
        "edits": [_edit(edit) for edit in correction.edits] if correction else [],
        "returned": [_returned(each) for each in returns],
        **_scores(job),
        "dose": describe_dose(session, job),
        "has_approved_set": job.has_approved_set,
        "images_kept": job.images_kept,
        "volumes_ml": job.result.volumes_ml if job.result else {},
        "calcium": job.result.calcium if job.result else None,
        "stage_seconds": job.result.stage_seconds if job.result else {},
        "earlier_rtstruct_uids": [result.rtstruct_uid for result in job.results if result is not job.result],
        "timeline": [
            {
                "at": local_time(event.at),
                "state": event.state,
                "seconds": lasted,
                "cause": event.reason.cause,
                "reason": event.reason.in_words(job.id, event.state, words),
            }
            for event, lasted in zip(events, [*seconds, None], strict=True)
        ],
    }


def list_returned(session: Session, *, limit: int | None) -> list[Report]:
    """The latest structure sets that were sent to the node, oldest first, whether or not they match a job."""
    query = select(ReturnedSet).order_by(ReturnedSet.id.desc()).limit(limit)
    found = session.scalars(query.options(selectinload(ReturnedSet.edits), selectinload(ReturnedSet.result))).all()
    return [_returned(each) for each in reversed(found)]


def count_in_every_state(session: Session | None, search: Search | None = None) -> dict[str, int]:
    """With no session, as it is before any node has run."""
    if session is None or search is None or not search.conditions:
        return activity.jobs_by_state(session)
    counts = select(Job.state, func.count()).where(*search.conditions).group_by(Job.state)
    return activity.jobs_by_state(None) | {str(state): count for state, count in session.execute(counts)}


def destinations(session: Session | None, config: Config) -> list[Report]:
    """Each destination's address and backlog. With no session, as they are before any node has run."""
    addresses = {each.name: each.address for each in config.destinations}
    return [
        {
            "name": name,
            "address": addresses.get(name, str(DataFolder(config.data_dir).results)),
            **_backlog(session, name),
        }
        for name in config.destination_names
    ]


def _backlog(session: Session | None, name: str) -> Report:
    backlog = activity.backlog(session, name) if session else activity.Backlog()
    dismissed = (
        select(Job.id)
        .join(JobResult)
        .join(Delivery)
        .where(Delivery.destination == name, Delivery.delivered_at.is_(None))
        .where(JobResult.revision == Job.revision, Job.state == JobState.CANCELLED, Job.superseded_by.is_(None))
    )
    return {
        "waiting": backlog.waiting,
        "failed": backlog.failed,
        "never_arrived": sorted(session.scalars(dismissed)) if session else [],
        "last_delivered_at": local_time(backlog.last_delivered_at),
        "error": backlog.error,
    }


def _delivery(delivery: Delivery) -> Report:
    return {
        "destination": delivery.destination,
        "state": delivery.state,
        "attempts": delivery.attempts,
        "error": delivery.error,
        "delivered_at": local_time(delivery.delivered_at),
    }


def _returned(returned: ReturnedSet) -> Report:
    edits = [_edit(edit) for edit in returned.edits]
    return {
        "id": returned.id,
        "state": returned.state,
        "reason": returned.reason,
        "job": returned.result and returned.result.job_id,
        "patient_id": returned.patient_id,
        "received_at": local_time(returned.received_at),
        "source": returned.source,
        "rtstruct_uid": returned.rtstruct_uid,
        "label": returned.label,
        "clinics_own": returned.is_clinics_own,
        "current": returned.is_current,
        "in_result": bool(returned.result and returned.clinic_digest in returned.result.job.input_digests),
        "corrects_uid": returned.result.rtstruct_uid if returned.result and not returned.is_clinics_own else None,
        "approved": returned.is_approved,
        "file_kept": returned.file_kept,
        "case_kept": returned.case_kept,
        "tolerance_mm": returned.tolerance_mm,
        "edits": [] if returned.is_clinics_own else edits,
        "comparison": edits if returned.is_clinics_own else [],
    }


def _edit(edit: Edit) -> Report:
    return {
        "structure": edit.structure,
        "roi_name": edit.roi_name,
        "change": edit.change,
        "dice": edit.dice,
        "surface_dice": edit.surface_dice,
        "added_path_mm": edit.added_path_mm,
    }


def _scores(job: Job) -> Report:
    """The scores of the present contours, under their present names, and those given to other images or models."""
    now = job.result
    names = {now.structure_of(name): name for name in now.volumes_ml} if now else {}
    present, earlier = [], []
    for result, score in standing(job.results):
        is_alike = now and (result.model_version, result.images_digest) == (now.model_version, now.images_digest)
        if is_alike and score.structure in names:
            present.append(_score(score, result) | {"roi_name": names[score.structure]})
        else:
            earlier.append(_score(score, result))
    return {"scores": present, "earlier_scores": earlier}


def _score(score: ReviewerScore, result: JobResult) -> Report:
    return {
        "structure": score.structure,
        "roi_name": score.roi_name,
        "score": score.score,
        "meaning": SCORES[score.score],
        "reviewer": score.reviewer,
        "account": score.account,
        "model_version": result.model_version,
        "at": local_time(score.at),
    }
