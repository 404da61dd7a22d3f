"""Why a job is in its state. The job log keeps the cause and its facts, and they become words only when shown."""

from collections.abc import Mapping
from enum import StrEnum, auto
from typing import Any

from contournode.storage.states import Action, JobState


class Cause(StrEnum):
    NONE = auto()
    RECORDED = auto()  # in words, by a release that kept no causes

    SHARED_SERIES_UID = auto()
    MORE_IMAGES = auto()
    CHANGED_IMAGES = auto()
    READDRESSED = auto()
    IMAGE_REFUSED = auto()
    REFUSED_IMAGE_ARRIVED = auto()
    PHASE_ARRIVED = auto()
    CLINIC_SET_ARRIVED = auto()

    GAPS = auto()
    CUT_OFF = auto()
    LACKS_REFUSED = auto()
    LACKS_EXPIRED = auto()
    LACKS_LOST = auto()
    LACKS_CHANGED = auto()
    LACKS_ALL = auto()
    MIXED_PATIENTS = auto()

    AWAITS_PREFERRED_PHASE = auto()
    AWAITS_PHASES = auto()
    AWAITS_CLINIC_SET = auto()
    CLINIC_SET_ON_OTHER_SERIES = auto()

    RULE_MATCHED = auto()
    RULE_SKIPS = auto()
    PROJECTION = auto()
    OUTRANKED = auto()
    NO_AXIAL_IMAGE = auto()
    NOT_OUR_SCAN = auto()
    UNSAFE_SCAN = auto()
    CONTOURING_FAILED = auto()
    NODE_STOPPED = auto()
    WORKER_LOST = auto()
    WORKER_LOST_TOO_OFTEN = auto()
    NODE_LOST_TOO_OFTEN = auto()

    NOT_YET_DELIVERED = auto()
    NOT_DELIVERED = auto()
    OTHER_PATIENT = auto()
    SENT_UNDER_OTHER_PATIENT = auto()
    MAYBE_SENT_UNDER_OTHER_PATIENT = auto()
    SAME_IMAGES = auto()
    REPLACED = auto()

    RETRIED = auto()
    RETRIED_WITH_GAPS = auto()
    PATIENT_CONFIRMED = auto()
    RESENT = auto()
    CANCELLED = auto()
    DELIVERED_BEFORE_CANCEL = auto()
    CANCELLED_AFTER_DELIVERY = auto()
    RETRY_SKIPPED = auto()


# The series may be incomplete. What is to be done about that depends on whether the job still waits.
_SHORTFALLS = {
    Cause.GAPS: "Slices are missing: {gaps}",
    Cause.CUT_OFF: "{why}, so the series may be incomplete",
    Cause.LACKS_REFUSED: "{why}, and the series still lacks {images}",
    Cause.LACKS_EXPIRED: "The {earlier} earlier images were deleted after the retention time, "
    "and only {held} have come since",
    Cause.LACKS_LOST: "The node's data folder lacks {images} of the {total} that the job log records",
    Cause.LACKS_CHANGED: "The series was sent again with changes, and {images} did not come again with them",
    Cause.LACKS_ALL: "None of the series' images is in the node's data folder",
    Cause.MIXED_PATIENTS: "The series mixes patients, and job {job} has {count} of its images",
}
_OTHER_PATIENT = "The series came again under another Patient ID or name, as job {job}"
_OR_CONFIRM = "If this job's patient is the right one, {confirm_patient}."
_WORDS = {
    Cause.NONE: "",
    Cause.RECORDED: "{text}",
    Cause.SHARED_SERIES_UID: "Job {job} has the same Series Instance UID under another patient.",
    Cause.MORE_IMAGES: "More images arrived.",
    Cause.CHANGED_IMAGES: "Changed images arrived.",
    Cause.READDRESSED: "The series came again by another way.",
    Cause.IMAGE_REFUSED: "An image of the series was refused.",
    Cause.REFUSED_IMAGE_ARRIVED: "An image that had been refused arrived.",
    Cause.PHASE_ARRIVED: "Another phase arrived.",
    Cause.CLINIC_SET_ARRIVED: "The clinic's structure set arrived.",
    Cause.AWAITS_PREFERRED_PHASE: "Waiting to see whether the 4DCT has the series that the rule prefers ({phase}).",
    Cause.AWAITS_PHASES: "Waiting for the phases of the 4DCT.",
    Cause.AWAITS_CLINIC_SET: "Waiting for the clinic's structure set; {retry} to go on without it.",
    Cause.CLINIC_SET_ON_OTHER_SERIES: "Waiting for the clinic's structure set, since the one that came is drawn on "
    "another series; {retry} to go on without it.",
    Cause.RULE_MATCHED: "The rule {rule!r} matched.",
    Cause.RULE_SKIPS: "The rule {rule!r} skips this series.",
    Cause.PROJECTION: "The series is a projection such as a MIP, on which organs are not their true size; "
    "no rule asks for it.",
    Cause.OUTRANKED: "The rule takes one series of this 4DCT, and prefers job {job} ({phase}).",
    Cause.NO_AXIAL_IMAGE: "The series has no axial CT image ({found}).",
    Cause.NOT_OUR_SCAN: "{error}",
    Cause.UNSAFE_SCAN: "{error}",
    Cause.CONTOURING_FAILED: "{error}",
    Cause.NODE_STOPPED: "The node was stopped.",
    Cause.WORKER_LOST: "The worker {how}; the job will be tried again.",
    Cause.WORKER_LOST_TOO_OFTEN: "The worker {how} on the last of {tries} tries; mend the cause, then {retry}.",
    Cause.NODE_LOST_TOO_OFTEN: "Contouring began {tries} times and the node never finished; check the node's memory, "
    "then {retry}.",
    Cause.NOT_YET_DELIVERED: "Not yet delivered to {problems}; the node keeps trying.",
    Cause.NOT_DELIVERED: "The result was not delivered to {problems}; mend that and the node delivers it by itself, "
    "or {resend}.",
    Cause.OTHER_PATIENT: f"{_OTHER_PATIENT}; if that is a correction, dismiss this job. {_OR_CONFIRM}",
    Cause.SENT_UNDER_OTHER_PATIENT: f"{_OTHER_PATIENT}; a structure set went out under this patient to "
    f"{{destinations}}, so if that is a correction, delete the set there and dismiss this job. {_OR_CONFIRM}",
    Cause.MAYBE_SENT_UNDER_OTHER_PATIENT: f"{_OTHER_PATIENT}; a structure set under this patient may have reached "
    f"{{destinations}}, so if that is a correction, look for it there, delete it and dismiss this job. {_OR_CONFIRM}",
    Cause.SAME_IMAGES: "The same images came again, so the earlier result stands.",
    Cause.REPLACED: "The structure set of job {job} ({phase}) replaces this one, since the rule prefers that series.",
    Cause.RETRIED: "Retried.",
    Cause.RETRIED_WITH_GAPS: "Retried with gaps allowed.",
    Cause.PATIENT_CONFIRMED: "An operator confirmed that this patient is the right one.",
    Cause.RESENT: "Resent.",
    Cause.CANCELLED: "Cancelled by an operator.",
    Cause.DELIVERED_BEFORE_CANCEL: "The result was delivered before the job could be cancelled.",
    Cause.CANCELLED_AFTER_DELIVERY: "The retry or resend was cancelled, so the result that was delivered before "
    "it stands.",
    Cause.RETRY_SKIPPED: "The retry was skipped under the present rules and models, so the result that was delivered "
    "before it stands.",
}

# How a remedy names an action: as a command, or as a button of the status page.
ActionWords = Mapping[Action, str]
COMMANDS: ActionWords = {
    Action.RETRY: "run `contournode jobs retry {id}`",
    Action.RETRY_WITH_GAPS: "run `contournode jobs retry {id} --allow-gaps`",
    Action.CONFIRM_PATIENT: "run `contournode jobs retry {id} --right-patient`",
    Action.RESEND: "run `contournode jobs resend {id}`",
    Action.CANCEL: "run `contournode jobs cancel {id}`",
}
BUTTONS: ActionWords = {
    Action.RETRY: "press “Retry”",
    Action.RETRY_WITH_GAPS: "press “Retry with gaps”",
    Action.CONFIRM_PATIENT: "press “This is the right patient”",
    Action.RESEND: "press “Resend”",
    Action.CANCEL: "press “Cancel”",
}


class Reason:
    """The facts are JSON values, under the names that the cause's sentence uses."""

    def __init__(self, cause: Cause | str = Cause.NONE, **facts: Any) -> None:
        self.cause, self.facts = Cause(cause), facts

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Reason) and (self.cause, self.facts) == (other.cause, other.facts)

    def __repr__(self) -> str:
        return f"Reason({self.cause}, {self.facts})"

    @property
    def is_shortfall(self) -> bool:
        return self.cause in _SHORTFALLS

    def in_words(self, job_id: int, state: JobState, actions: ActionWords = COMMANDS) -> str:
        values = {str(action): words.format(id=job_id) for action, words in actions.items()} | self.facts
        if not self.is_shortfall:
            return _WORDS[self.cause].format_map(values)
        how = " in one transfer (or in several, once the job is cancelled)" if self.cause == Cause.LACKS_CHANGED else ""
        remedy = f"send the whole series again{how}"
        if self.cause != Cause.LACKS_ALL:
            remedy += f", or {values[Action.RETRY_WITH_GAPS]}"
        if count := self.facts.get("count"):
            values["images"] = f"{count} image{'s' * (count != 1)}"
        finding = _SHORTFALLS[self.cause].format_map(values)
        return f"{finding}; {remedy if state == JobState.FAILED else 'waiting for more images'}."
