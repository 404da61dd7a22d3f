"""The audit trail: who signed in, who was refused, who changed an account, and who opened or changed which job."""

import getpass
import logging
import os
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from typing import Any, Self

from sqlalchemy import ColumnElement, func, select
from sqlalchemy.orm import Session

from contournode.storage.job_log import JobLog, JobLogError
from contournode.storage.search import between, folded
from contournode.storage.states import AuditKind, local_time
from contournode.storage.tables import AuditEntry, Job

log = logging.getLogger(__name__)

OPENED = "opened"
VISIT_SECONDS = 15 * 60  # an open page or a script asks again and again, which counts once in this time


@dataclass(frozen=True)
class Who:
    name: str
    place: str  # a browser's address, or "command line"

    @classmethod
    def at_the_terminal(cls) -> Self:
        name = f"user {os.getuid()}"
        with suppress(KeyError, OSError):  # it has no login name
            name = os.environ.get("SUDO_USER") or getpass.getuser()
        return cls(name, "command line")


def entry(who: Who, kind: AuditKind, action: str, job_id: int | None = None) -> AuditEntry:
    return AuditEntry(job_id=job_id, kind=kind, who=who.name, place=who.place, action=action)


def record(session: Session, who: Who, action: str, job: Job) -> None:
    """`action` completes "Job 12 was ...". Call it last in the transaction that makes the change."""
    session.add(entry(who, AuditKind.JOB, action, job.id))
    log.info("Job %d was %s by %s (%s).", job.id, action, who.name, who.place)


def record_event(job_log: JobLog, who: Who, kind: AuditKind, action: str, *, once_a_visit: bool = False) -> None:
    """Something that is about no job. A full disk must not keep people out, so the log may be its only record."""
    try:
        if once_a_visit:
            with job_log.read() as session:
                if is_recent(session, who, action):
                    return
        with job_log.write() as session:
            session.add(entry(who, kind, action))
    except JobLogError as error:
        log.error("The audit trail lacks the next entry: %s", error)
    level = logging.WARNING if kind == AuditKind.REFUSAL else logging.INFO
    log.log(level, "%s (%s): %s.", who.name, who.place, action)


def is_recent(session: Session, who: Who, action: str, job: Job | None = None) -> bool:
    same = select(AuditEntry.job_id).filter_by(who=who.name, place=who.place, action=action)
    return (job and job.id) in session.scalars(same.where(AuditEntry.at > time.time() - VISIT_SECONDS)).all()


@dataclass(frozen=True)
class AuditFilter:
    job_id: int | None = None
    who: str = ""  # any part of the name
    kind: AuditKind | None = None
    since: date | None = None
    until: date | None = None

    @property
    def conditions(self) -> list[ColumnElement[bool]]:
        conditions = between(AuditEntry.at, self.since, self.until)
        if self.job_id is not None:
            conditions.append(AuditEntry.job_id == self.job_id)
        if self.kind:
            conditions.append(AuditEntry.kind == self.kind)
        if who := folded(self.who).strip():
            conditions.append(func.instr(func.folded(AuditEntry.who), who) > 0)
        return conditions


def list_entries(session: Session, wanted: AuditFilter, *, limit: int | None, offset: int = 0) -> list[dict[str, Any]]:
    """The latest entries but for `offset`, oldest first."""
    columns = AuditEntry.at, AuditEntry.kind, AuditEntry.job_id, AuditEntry.action, AuditEntry.who, AuditEntry.place
    query = select(*columns).where(*wanted.conditions).order_by(AuditEntry.id.desc()).limit(limit).offset(offset)
    return [
        {"at": local_time(at), "kind": kind, "job": job_id, "action": action, "who": who, "from": place}
        for at, kind, job_id, action, who, place in reversed(session.execute(query).all())
    ]
