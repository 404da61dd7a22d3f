"""Sums over the whole job log, for monitoring."""

import time
from dataclasses import dataclass

from sqlalchemy import func, select, true
from sqlalchemy.orm import Session

from contournode.storage.states import JobState
from contournode.storage.tables import Job, JobEvent, JobResult


@dataclass(frozen=True)
class LifetimeTotals:
    results: int
    flagged_results: int
    failures: int
    contouring_seconds: float


def totals(session: Session) -> LifetimeTotals:
    stages = func.json_each(JobResult.stage_seconds).table_valued("value")
    return LifetimeTotals(
        results=session.scalar(select(func.count(JobResult.id))) or 0,
        flagged_results=session.scalar(select(func.count()).where(func.json_array_length(JobResult.flags) > 0)) or 0,
        failures=session.scalar(select(func.count()).where(JobEvent.state == JobState.FAILED)) or 0,
        contouring_seconds=session.scalar(select(func.sum(stages.c.value)).select_from(JobResult).join(stages, true()))
        or 0,
    )


def longest_queued_seconds(session: Session) -> float:
    since = session.scalar(select(func.min(Job.changed_at)).where(Job.state == JobState.QUEUED))
    return 0 if since is None else time.time() - since
