"""Figures about the whole job log, for monitoring. None takes longer as the log grows."""

import time
from dataclasses import dataclass

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from contournode.storage.states import JobState
from contournode.storage.tables import Delivery, Job, Tally


@dataclass(frozen=True)
class LifetimeTotals:
    results: float
    flagged_results: float
    failures: float
    contouring_seconds: float


@dataclass(frozen=True)
class Backlog:
    """Of one destination."""

    waiting: int = 0
    failed: int = 0
    last_delivered_at: float | None = None
    error: str | None = None


def _tallies(session: Session | None) -> dict[str, float]:
    return {each.name: each.value for each in session.scalars(select(Tally))} if session else {}


def totals(session: Session) -> LifetimeTotals:
    tallies = _tallies(session)
    return LifetimeTotals(*(tallies.get(name, 0) for name in LifetimeTotals.__dataclass_fields__))


def jobs_by_state(session: Session | None) -> dict[str, int]:
    """With no session, as it is before any node has run."""
    tallies = _tallies(session)
    return {str(state): int(tallies.get(state, 0)) for state in JobState}


def backlog(session: Session, destination: str) -> Backlog:
    its_own = Delivery.destination == destination
    owed = select(Delivery.is_overdue, Delivery.error).where(its_own, Delivery.due_at.is_not(None))
    rows = session.execute(owed.order_by(Delivery.due_at.desc())).all()
    errors = [row.error for row in rows if not row.is_overdue]
    return Backlog(
        waiting=len(errors),
        failed=len(rows) - len(errors),
        last_delivered_at=session.scalar(select(func.max(Delivery.delivered_at)).where(its_own)),
        error=next(filter(None, errors), None),
    )


def longest_queued_seconds(session: Session) -> float:
    since = session.scalar(select(func.min(Job.changed_at)).where(Job.state == JobState.QUEUED))
    return 0 if since is None else time.time() - since
