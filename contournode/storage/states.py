"""States, scores and times, as users see them."""

from datetime import datetime
from enum import StrEnum


class JobState(StrEnum):
    RECEIVING = "receiving"
    WAITING_FOR_PHASES = "waiting_for_phases"  # of its 4DCT
    WAITING_FOR_PHYSICIAN = "waiting_for_physician"  # to send the structure set with the targets
    QUEUED = "queued"
    CONTOURING = "contouring"
    SENDING = "sending"
    DONE = "done"
    SKIPPED = "skipped"  # not this node's kind of scan
    FAILED = "failed"  # a person must act
    CANCELLED = "cancelled"


OPEN = (JobState.RECEIVING, JobState.WAITING_FOR_PHASES, JobState.WAITING_FOR_PHYSICIAN)
UNFINISHED = (*OPEN, JobState.QUEUED, JobState.CONTOURING)  # it has no result yet, and may get one by itself


class Action(StrEnum):
    """Of an operator."""

    RETRY = "retry"
    RETRY_WITH_GAPS = "retry_with_gaps"
    CONFIRM_PATIENT = "confirm_patient"
    RESEND = "resend"
    CANCEL = "cancel"


class DeliveryState(StrEnum):
    PENDING = "pending"
    IN_FLIGHT = "in_flight"
    DELIVERED = "delivered"
    FAILED = "failed"
    WITHDRAWN = "withdrawn"  # the job was cancelled or started over before this got through


class ReturnState(StrEnum):
    """Of an RTSTRUCT that was sent to the node."""

    WAITING = "waiting"
    MEASURED = "measured"  # a correction, or an approval of the contours as they were
    UNEDITED = "unedited"
    UNMATCHED = "unmatched"
    FAILED = "failed"


class Change(StrEnum):
    UNCHANGED = "unchanged"
    EDITED = "edited"
    REMOVED = "removed"  # deleted, emptied, or left out of the export


class AuditKind(StrEnum):
    """What an entry of the audit trail is about."""

    JOB = "job"  # it was opened, downloaded or changed
    SIGN_IN = "sign-in"  # and the end of a session
    REFUSAL = "refusal"  # of a sign-in, or of something that the role does not allow
    ACCOUNT = "account"


# The cardiac paper's five-point scale.
SCORES = {
    1: "not clinically acceptable",
    2: "acceptable with major changes",
    3: "acceptable with moderate changes",
    4: "acceptable with minor changes",
    5: "clinically acceptable",
}


def local_time(at: float | None) -> str | None:
    return None if at is None else datetime.fromtimestamp(at).astimezone().isoformat(timespec="seconds")
