"""Why an object is not used, why a choice cannot be made, and what limits a dose."""

from dataclasses import dataclass
from enum import Enum

from contournode.errors import ContournodeError


class RecordReason(Enum):
    """Each value is the sentence that is shown, with the place for its details."""

    # Why a dose file is not used.
    NO_GRID = "The RTDOSE holds no dose grid, only DVHs or isodose lines; export the 3D dose."
    UNREADABLE = "The RTDOSE {}."
    ZERO = "The dose is zero everywhere; calculate the plan, and export it again."
    DIFFERENCE = "The RTDOSE holds a difference between doses; export the plan's own dose."
    CONTROL_POINT = "The RTDOSE is of a part of one beam; export the dose of the whole plan."
    SINGLE_PLANE = "The RTDOSE holds a single plane; export the 3D dose."
    MISSING_PLANES = "The dose has a file for each plane, and {} of its planes are missing; export all of them."
    INCLUDED = "Another dose of the same plan is used, which is more complete or is its physical dose."
    OUTDATED = "The plan was calculated again, and the later dose is used."
    CALCULATED_TWICE = (
        "Different doses cover the same part of {}, and their dates do not say which is the later; "
        "export the current dose again, or leave the other out."
    )
    OTHER_CT = "The dose was calculated on another CT series, {}; it is measured only on that CT."
    OTHER_FRAME = "The dose is in another frame of reference; it is measured only on the CT that it was calculated on."
    OTHER_PATIENT = "The object has another Patient ID, or is of another person with the same ID; check its patient."

    DAMAGED = "A dose or a plan is damaged or incomplete; export it again."
    DELETED = "The dose was deleted after the retention time; send it again to have it measured."

    # Why a plan is not the treatment.
    VERIFICATION = "This is a QA, verification or research plan, and not the treatment; export the treatment plan."
    REJECTED = "This plan was rejected; export the approved plan."
    SUPERSEDED = "This plan was replaced by {}; export that plan with its dose."
    DRAFT = "This plan is not approved, and {} is; export the approved plan with its dose."
    OUTDATED_SUM = "This sum includes {}, which is not part of the treatment; export the sum of the current plans."
    RECALCULATED = "This is a dose calculated for evaluation, and not the plan's own; export the plan's own dose."
    COPY = "This is another export of the same dose, which counts once."
    IN_COURSE = "This is one part of the course."

    # Why a dose is, or may be, less than the course.
    MISSING_BEAMS = "The dose lacks {} of its plan."
    ONE_FRACTION = "The dose is that of a single fraction, and not of the course."
    SOME_FRACTIONS = "The dose is that of only some fractions of its plan."
    MISSING_CONCURRENT = "The plan is delivered together with another plan, which this dose does not include."
    MISSING_PRIOR = "The plan follows an earlier plan, which this dose does not include."
    UNKNOWN_BEAMS = "The dose is by {0}; without its RTPLAN, a missing {0} cannot be noticed."
    UNKNOWN_SUMMATION = "The Dose Summation Type is {}, so it may not be a whole course."
    NOT_THE_COURSE = "This may not be the whole course. {}"

    # Other limits of a dose.
    NOT_PHYSICAL = "The Dose Type is {}, so it may not be physical."
    MARKED_FRACTION = "The dose is marked FRACTION, which some systems write for a single fraction."
    PLAN_ASSUMED = "The dose does not refer to {}, but is taken to be its dose, since no other plan fits."
    CT_ASSUMED = "The plan refers to another CT series than this one, so this may not be the planning CT."
    SHARED_FRAME = "Other CT series share this frame of reference, and no reference says which the dose is for."
    PLANS_WITHOUT_DOSE = "There is no dose for {}, so this may not be the whole treatment."
    OTHER_PLANS = "It does not include {}."
    CONTOURS_DELETED = "The corrected contours were deleted after the retention time; send them again."
    CONTOURS_TIED = "Two different sets of corrected contours have the same dates and approval; approve the right one."
    OTHER_FRAME_ROIS = "What is drawn in another frame of reference than the dose is left out: {}."

    # Why the clinic's set that is used may not be the one that was meant.
    TARGETS_LEFT_OUT = (
        "The clinic has sent several structure sets, and the one that is used lacks {}; "
        "if that is still a target, send one set with all of them."
    )
    CLINIC_SETS_TIED = "Two different sets of the clinic's have the same dates and approval; approve the right one."

    # Why there is no one CT or course.
    TWO_PEOPLE = "These objects are of two different people; give those of one, or correct the patient's details."
    NO_CT = "There is no axial CT series; export the planning CT."
    NO_DOSE = "No file holds a dose grid; give an RTDOSE with the 3D dose."
    NO_DOSE_TO_CHOOSE_BY = "There are {} CT series and no dose to choose by; leave only one of them."
    NO_CT_IN_FRAME = "No CT is in the dose's frame of reference; export the CT that it was calculated on."
    CT_MISSING = "The plan was made on a CT series that is not here, {}; export that CT."
    SEVERAL_CTS = (
        "The dose fits {} CT series, and no reference says which; "
        "export its RTPLAN and RTSTRUCT too, or leave only the planning CT."
    )
    SEVERAL_PLANS = (
        "There are doses of {}, and nothing says whether one replaces another or they add up; "
        "export one plan's dose or a sum that the planning system made, or have `dose` or `cohort` add them with --sum."
    )
    DOSE_MISSING = "There is no dose for {}, which may be part of the course; export its dose, or leave that plan out."
    NOT_WHOLE = "{} Export the RTPLAN and the dose of the whole course."
    NOT_ADDABLE = "The doses of {} are alternatives or overlap, so they cannot be added; leave one of them out."
    SAME_DOSE = "The doses of {} are identical, so one would count twice; leave the copy out."
    HIDDEN_SUM = "The dose of {} is the sum of the others, which would count twice; give either it or them."
    UNLISTED_SUM = "One dose is a sum that does not name its plans, so it may hold the others; give it or them alone."
    SEVERAL_FRAMES = "The doses lie on different CTs or in different frames of reference; give those of one CT."


@dataclass(frozen=True)
class RecordNote:
    reason: RecordReason
    details: str = ""

    def __str__(self) -> str:
        return self.reason.value.format(self.details)


class RecordError(ContournodeError):
    """The record has no one answer."""

    def __init__(self, note: RecordNote) -> None:
        super().__init__(note)
        self.note, self.reason = note, note.reason
