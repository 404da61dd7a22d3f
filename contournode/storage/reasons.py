"""Why a job is in its state. The job log keeps the cause and its facts, and they become words only when shown."""

from collections.abc import Mapping
from enum import auto
from typing import Any

from contournode.codes import WordedCode
from contournode.storage.states import Action, JobState

_OTHER_PATIENT = "The series came again under another Patient ID or name, as job {job}"
_OR_CONFIRM = "If this job's patient is the right one, {confirm_patient}."


class Cause(WordedCode):
    """Its value is the code that the job log and JSON have. Its sentence names facts, and actions as remedies."""

    NONE = auto(), ""
    RECORDED = auto(), "{text}"  # in words, by a release that kept no causes

    SHARED_SERIES_UID = auto(), "Job {job} has the same Series Instance UID under another patient."
    MORE_IMAGES = auto(), "More images arrived."
    CHANGED_IMAGES = auto(), "Changed images arrived."
    READDRESSED = auto(), "The series came again by another way."
    IMAGE_REFUSED = auto(), "An image of the series was refused."
    REFUSED_IMAGE_ARRIVED = auto(), "An image that had been refused arrived."
    PHASE_ARRIVED = auto(), "Another phase arrived."
    CLINIC_SET_ARRIVED = auto(), "The clinic's structure set arrived."

    GAPS = auto(), "Slices are missing: {gaps}"
    CUT_OFF = auto(), "{why}, so the series may be incomplete"
    LACKS_REFUSED = auto(), "{why}, and the series still lacks {images}"
    LACKS_EXPIRED = (
        auto(),
        "The {earlier} earlier images were deleted after the retention time, and only {held} have come since",
    )
    LACKS_LOST = auto(), "The node's data folder lacks {images} of the {total} that the job log records"
    LACKS_CHANGED = auto(), "The series was sent again with changes, and {images} did not come again with them"
    LACKS_ALL = auto(), "None of the series' images is in the node's data folder"
    MIXED_PATIENTS = auto(), "The series mixes patients, and job {job} has {count} of its images"

    AWAITS_PREFERRED_PHASE = auto(), "Waiting to see whether the 4DCT has the series that the rule prefers ({phase})."
    AWAITS_PHASES = auto(), "Waiting for the phases of the 4DCT."
    AWAITS_CLINIC_SET = auto(), "Waiting for the clinic's structure set; {retry} to go on without it."
    CLINIC_SET_ON_OTHER_SERIES = (
        auto(),
        "Waiting for the clinic's structure set, since the one that came is drawn on "
        "another series; {retry} to go on without it.",
    )

    RULE_MATCHED = auto(), "The rule {rule!r} matched."
    RULE_SKIPS = auto(), "The rule {rule!r} skips this series."
    PROJECTION = (
        auto(),
        "The series is a projection such as a MIP, on which organs are not their true size; no rule asks for it.",
    )
    OUTRANKED = auto(), "The rule takes one series of this 4DCT, and prefers job {job} ({phase})."
    NO_AXIAL_IMAGE = auto(), "The series has no axial CT image ({found})."
    NOT_OUR_SCAN = auto(), "{error}"
    UNSAFE_SCAN = auto(), "{error}"
    CONTOURING_FAILED = auto(), "{error}"
    NODE_STOPPED = auto(), "The node was stopped."
    WORKER_LOST = auto(), "The worker {how}; the job will be tried again."
    WORKER_LOST_TOO_OFTEN = auto(), "The worker {how} on the last of {tries} tries; mend the cause, then {retry}."
    NODE_LOST_TOO_OFTEN = (
        auto(),
        "Contouring began {tries} times and the node never finished; check the node's memory, then {retry}.",
    )

    NOT_YET_DELIVERED = auto(), "Not yet delivered to {problems}; the node keeps trying."
    NOT_DELIVERED = (
        auto(),
        "The result was not delivered to {problems}; mend that and the node delivers it by itself, or {resend}.",
    )
    OTHER_PATIENT = auto(), f"{_OTHER_PATIENT}; if that is a correction, dismiss this job. {_OR_CONFIRM}"
    SENT_UNDER_OTHER_PATIENT = (
        auto(),
        f"{_OTHER_PATIENT}; a structure set went out under this patient to "
        f"{{destinations}}, so if that is a correction, delete the set there and dismiss this job. {_OR_CONFIRM}",
    )
    MAYBE_SENT_UNDER_OTHER_PATIENT = (
        auto(),
        f"{_OTHER_PATIENT}; a structure set under this patient may have reached "
        f"{{destinations}}, so if that is a correction, delete it there and dismiss this job. {_OR_CONFIRM}",
    )
    SAME_IMAGES = auto(), "The same images came again, so the earlier result stands."
    REPLACED = auto(), "The structure set of job {job} ({phase}) replaces this one, since the rule prefers that series."

    RETRIED = auto(), "Retried."
    RETRIED_WITH_GAPS = auto(), "Retried with gaps allowed."
    PATIENT_CONFIRMED = auto(), "An operator confirmed that this patient is the right one."
    RESENT = auto(), "Resent."
    CANCELLED = auto(), "Cancelled by an operator."
    DELIVERED_BEFORE_CANCEL = auto(), "The result was delivered before the job could be cancelled."
    CANCELLED_AFTER_DELIVERY = (
        auto(),
        "The retry or resend was cancelled, so the result that was delivered before it stands.",
    )
    ERASED = auto(), "The patient's details and the results were erased after the retention time."
    RETRY_SKIPPED = (
        auto(),
        "The retry was skipped under the present rules and models, so the result that was delivered before it stands.",
    )


# The series may be incomplete. What is to be done about that depends on whether the job still waits.
_SHORTFALLS = {Cause.GAPS, Cause.CUT_OFF, Cause.MIXED_PATIENTS, *(each for each in Cause if each.startswith("lacks_"))}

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
            return self.cause.sentence.format_map(values)
        how = " in one transfer (or in several, once the job is cancelled)" if self.cause == Cause.LACKS_CHANGED else ""
        remedy = f"send the whole series again{how}"
        if self.cause != Cause.LACKS_ALL:
            remedy += f", or {values[Action.RETRY_WITH_GAPS]}"
        if count := self.facts.get("count"):
            values["images"] = f"{count} image{'s' * (count != 1)}"
        finding = self.cause.sentence.format_map(values)
        return f"{finding}; {remedy if state == JobState.FAILED else 'waiting for more images'}."
