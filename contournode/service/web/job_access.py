"""Reaching a job from its pages, so that the audit trail has it and a page left open cannot act on a newer result."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from flask import g, request
from sqlalchemy.orm import Session
from werkzeug.exceptions import Conflict, NotFound

from contournode.errors import ContournodeError
from contournode.service.web.node_view import node
from contournode.storage import actions, audit
from contournode.storage.job_log import JobLogError
from contournode.storage.states import JobState
from contournode.storage.tables import Job

log = logging.getLogger(__name__)


@contextmanager
def looking(job_id: int, action: str = audit.OPENED) -> Iterator[tuple[Session, Job]]:
    with node.job_log.read() as session:
        job = _find(session, job_id)
        yield session, job
        if action == audit.OPENED and audit.is_recent(session, g.who, action, job):
            return
    try:
        with node.job_log.write() as session:
            audit.record(session, g.who, action, job)
    except JobLogError as error:  # a full disk must not hide the jobs
        log.error("Job %d was %s by %s, which the audit trail lacks: %s", job_id, action, g.who.name, error)


@contextmanager
def changing(job_id: int, action: str) -> Iterator[Job]:
    with node.job_log.write() as session:
        job = _find(session, job_id)
        check_edition(job)
        yield job
        audit.record(session, g.who, action, job)


def _find(session: Session, job_id: int) -> Job:
    try:
        return actions.find(session, job_id)
    except ContournodeError:
        raise NotFound(f"There is no job {job_id}; the front page lists them.") from None


def edition_of(job: Job) -> str:
    """Changes with the job's images or contours, so that a page left open cannot show or score newer ones."""
    return f"{job.revision}.{job.result.id if job.result else 0}.{int(job.state == JobState.RECEIVING)}"


def check_edition(job: Job) -> None:
    if request.values.get("edition") != edition_of(job):
        raise Conflict(f"Job {job.id} has changed since this page was opened; open it again.")
