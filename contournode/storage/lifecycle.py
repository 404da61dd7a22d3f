"""A job's life. The node's parts report events here, and nothing else writes the state of a job or of a delivery.

Each function runs inside the caller's write transaction.
"""

import logging
import time
from collections.abc import Iterable
from enum import Enum, auto

from sqlalchemy import update
from sqlalchemy.orm import Session

from contournode.storage.reasons import Cause, Reason
from contournode.storage.states import OPEN, UNFINISHED, DeliveryState, JobState
from contournode.storage.tables import Delivery, Job, JobEvent, JobResult

log = logging.getLogger(__name__)

MAX_PAUSE_SECONDS = 60  # between two attempts at a delivery


class Event(Enum):
    OPENED = auto()  # its first image came
    REOPENED = auto()  # its images, or what else goes into it, changed
    IMAGES_AWAITED = auto()
    PHASES_AWAITED = auto()
    PHYSICIAN_AWAITED = auto()
    COMPLETED = auto()
    STARTED = auto()
    INTERRUPTED = auto()
    CONTOURED = auto()
    SKIPPED = auto()
    FAILED = auto()
    DELIVERY_DELAYED = auto()
    DELIVERY_FAILED = auto()
    DELIVERED = auto()
    RESULT_KEPT = auto()  # what was delivered earlier stands
    SUPERSEDED = auto()  # its scan came again under another patient
    REPLACED = auto()  # by the result of a better series of its 4DCT, before its own was delivered
    RETRIED = auto()
    RESENT = auto()
    CANCELLED = auto()


_S = JobState
# For each event, the states in which it can happen and the state that it leads to.
TRANSITIONS: dict[Event, tuple[set[JobState | None], JobState]] = {
    Event.OPENED: ({None}, _S.RECEIVING),
    Event.REOPENED: ({*_S} - {_S.RECEIVING}, _S.RECEIVING),
    Event.IMAGES_AWAITED: ({*OPEN}, _S.RECEIVING),
    Event.PHASES_AWAITED: ({*OPEN}, _S.WAITING_FOR_PHASES),
    Event.PHYSICIAN_AWAITED: ({*OPEN}, _S.WAITING_FOR_PHYSICIAN),
    Event.COMPLETED: ({*OPEN}, _S.QUEUED),
    Event.STARTED: ({_S.QUEUED, _S.CONTOURING}, _S.CONTOURING),
    Event.INTERRUPTED: ({_S.CONTOURING}, _S.QUEUED),
    Event.CONTOURED: ({_S.CONTOURING}, _S.SENDING),
    Event.SKIPPED: ({*UNFINISHED}, _S.SKIPPED),
    Event.FAILED: ({*UNFINISHED}, _S.FAILED),
    Event.DELIVERY_DELAYED: ({_S.SENDING}, _S.SENDING),
    Event.DELIVERY_FAILED: ({_S.SENDING, _S.FAILED}, _S.FAILED),
    Event.DELIVERED: ({_S.SENDING, _S.FAILED, _S.CANCELLED}, _S.DONE),
    Event.RESULT_KEPT: ({*_S} - {_S.SKIPPED}, _S.DONE),
    Event.SUPERSEDED: ({*_S}, _S.FAILED),
    Event.REPLACED: ({_S.SENDING, _S.FAILED}, _S.SKIPPED),
    Event.RETRIED: ({*OPEN, _S.DONE, _S.SKIPPED, _S.FAILED, _S.CANCELLED}, _S.QUEUED),
    Event.RESENT: ({_S.SENDING, _S.DONE, _S.FAILED, _S.CANCELLED}, _S.SENDING),
    Event.CANCELLED: ({*UNFINISHED, _S.SENDING, _S.FAILED}, _S.CANCELLED),
}
# These repeat while a job waits, and then only bring its reason up to date.
_REPEATING = {
    Event.IMAGES_AWAITED,
    Event.PHASES_AWAITED,
    Event.PHYSICIAN_AWAITED,
    Event.DELIVERY_DELAYED,
    Event.DELIVERY_FAILED,
}
_STARTING_OVER = {Event.REOPENED, Event.RETRIED}
_ENDING_DELIVERIES = {*_STARTING_OVER, Event.RESULT_KEPT, Event.SUPERSEDED, Event.REPLACED, Event.CANCELLED}


class IllegalTransitionError(Exception):
    """A mistake in the code, and never the user's."""


def can_happen(event: Event, job: Job) -> bool:
    return job.state in TRANSITIONS[event][0]


def apply(job: Job, event: Event, reason: Reason | Cause = Cause.NONE) -> None:
    if not can_happen(event, job):
        raise IllegalTransitionError(f"{event.name} cannot happen to a job that is {job.state}.")
    state, reason = TRANSITIONS[event][1], reason if isinstance(reason, Reason) else Reason(reason)
    if event in _REPEATING and state == job.state:
        job.reason = reason
        return
    _prepare_for(event, job)
    job.state, job.reason, job.changed_at = state, reason, time.time()
    job.events.add(JobEvent(at=job.changed_at, state=state, reason=reason))
    if event != Event.OPENED:  # it has no number yet
        level = logging.WARNING if state == JobState.FAILED or event == Event.INTERRUPTED else logging.INFO
        log.log(level, "Job %d is %s. %s", job.id, state, job.reason_in_words())


def _prepare_for(event: Event, job: Job) -> None:
    if event in (Event.RETRIED, Event.RESENT) and job.state == JobState.DONE and job.result:
        job.standing_result_id = job.result.id
    if event in _ENDING_DELIVERIES and job.result:
        for delivery in job.result.deliveries:
            _withdraw(delivery)
    if event in _STARTING_OVER:
        job.revision += 1
        job.starts = job.crashes = 0
        job.allow_gaps, job.refused_under = False, None
    if event in (Event.REOPENED, Event.SUPERSEDED, Event.DELIVERED):
        job.standing_result_id = None
    if event == Event.REOPENED:
        job.has_gaps = False


def keep_result(job: Job, result: JobResult, reason: Reason | Cause) -> None:
    """Make the job done with a result that was delivered earlier."""
    apply(job, Event.RESULT_KEPT, reason)
    job.revision = result.revision = job.revision + 1
    job.standing_result_id = None


def skip(job: Job, reason: Reason) -> None:
    """A retry that comes to nothing must not hide the result that a planning system holds."""
    if standing := job.standing_result:
        keep_result(job, standing, Cause.RETRY_SKIPPED)
    else:
        apply(job, Event.SKIPPED, reason)


def cancel(job: Job) -> None:
    """Stop a job or, if it was done before it was retried or resent, only stop that."""
    if standing := job.standing_result:
        keep_result(job, standing, Cause.CANCELLED_AFTER_DELIVERY)
    else:
        apply(job, Event.CANCELLED, Cause.CANCELLED)


def supersede(job: Job, by_job_id: int) -> None:
    """Fail a job whose scan has come under another patient, and say where its sets may be."""
    tried = [each for result in job.results for each in result.deliveries if each.may_have_arrived]
    facts = {"job": by_job_id, "destinations": ", ".join(sorted({each.destination for each in tried}))}
    if any(each.delivered_at or each.state == DeliveryState.IN_FLIGHT for each in tried):
        reason = Reason(Cause.SENT_UNDER_OTHER_PATIENT, **facts)
    else:
        reason = Reason(Cause.MAYBE_SENT_UNDER_OTHER_PATIENT if tried else Cause.OTHER_PATIENT, **facts)
    is_known = job.superseded_by == by_job_id and job.state in (JobState.FAILED, JobState.CANCELLED)
    job.superseded_by = by_job_id
    if not is_known and (tried or job.state != JobState.CANCELLED):
        apply(job, Event.SUPERSEDED, reason)


def replace(job: Job, by: Job) -> None:
    """Say that another series of the job's 4DCT now has the structure set to use."""
    reason = Reason(Cause.REPLACED, job=by.id, phase=by.phase)
    if job.result and job.result.was_delivered:
        apply(job, Event.RESULT_KEPT, reason)
    else:
        apply(job, Event.REPLACED, reason)


def erase(session: Session, job: Job) -> None:
    """Forget a finished job's reasons, whose facts may quote the scan. It keeps its state, and has no result."""
    session.execute(update(JobEvent).filter_by(job_id=job.id).values(reason=Reason()))
    job.reason, job.revision, job.standing_result_id = Reason(Cause.ERASED), job.revision + 1, None


def send(job: Job, destinations: Iterable[str], event: Event, cause: Cause = Cause.NONE) -> None:
    """Owe the job's result to these destinations, and to no others."""
    assert job.result
    apply(job, event, cause)
    known = {delivery.destination: delivery for delivery in job.result.deliveries}
    for delivery in known.values():
        _withdraw(delivery)
        if delivery.state == DeliveryState.FAILED:
            delivery.state = DeliveryState.WITHDRAWN
    for name in destinations:
        if (delivery := known.get(name) or Delivery(destination=name, attempts=0)) not in job.result.deliveries:
            job.result.deliveries.append(delivery)
        if delivery.state != DeliveryState.IN_FLIGHT:
            delivery.state = DeliveryState.PENDING
        delivery.due_at, delivery.error, delivery.failing_since = time.time(), "", None
        delivery.ct_forwarded = delivery.is_overdue = False


def _withdraw(delivery: Delivery) -> None:
    """An attempt that is under way cannot be called back, so its end decides."""
    delivery.due_at = None
    if delivery.state != DeliveryState.IN_FLIGHT and delivery.delivered_at is not None:
        delivery.state, delivery.error = DeliveryState.DELIVERED, ""
    elif delivery.state == DeliveryState.PENDING:
        delivery.state = DeliveryState.WITHDRAWN


def begin_attempt(delivery: Delivery) -> None:
    delivery.state = DeliveryState.IN_FLIGHT
    delivery.attempts += 1


def attempt_succeeded(delivery: Delivery, now: float) -> None:
    was_owed = delivery.is_owed
    delivery.state, delivery.delivered_at, delivery.due_at, delivery.error = DeliveryState.DELIVERED, now, None, ""
    _follow(delivery, was_owed=was_owed)


def attempt_failed(delivery: Delivery, error: str, now: float, *, give_up_seconds: float) -> None:
    """The pause doubles with each failure. An overdue delivery is reported to a person, and is still tried."""
    delivery.error = error
    if delivery.is_owed:
        delivery.failing_since = delivery.failing_since or now
        delivery.due_at = now + min(1 + abs(now - delivery.failing_since), MAX_PAUSE_SECONDS)
        delivery.is_overdue |= now - delivery.failing_since >= give_up_seconds
    attempt_ended(delivery)


def attempt_ended(delivery: Delivery) -> None:
    """Without getting through, as far as the node knows."""
    delivery.state = DeliveryState.FAILED if delivery.is_overdue else DeliveryState.PENDING
    if not delivery.is_owed:
        _withdraw(delivery)
    _follow(delivery, was_owed=delivery.is_owed)


def _follow(delivery: Delivery, *, was_owed: bool) -> None:
    """Bring the job into line with its deliveries, one of which has just been tried."""
    result, job = delivery.result, delivery.result.job
    owed = [each for each in result.deliveries if each.is_owed]
    problems = ", ".join(f"{each.destination} ({each.error})" for each in owed if each.error)
    if was_owed and not owed:
        apply(job, Event.DELIVERED)
    elif was_owed and all(each.is_overdue for each in owed):
        apply(job, Event.DELIVERY_FAILED, Reason(Cause.NOT_DELIVERED, problems=problems))
    elif was_owed:
        apply(job, Event.DELIVERY_DELAYED, Reason(Cause.NOT_YET_DELIVERED, problems=problems) if problems else Reason())
    elif job.state == JobState.CANCELLED and job.superseded_by is None and result is job.result:
        if result.is_delivered_everywhere:
            apply(job, Event.DELIVERED, Cause.DELIVERED_BEFORE_CANCEL)
        elif standing := job.standing_result:
            keep_result(job, standing, Cause.CANCELLED_AFTER_DELIVERY)
