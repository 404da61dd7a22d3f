"""Reasons to look at a patient, each with a code for statistics and a sentence for people."""

from dataclasses import dataclass
from enum import Enum

from contournode.record.reasons import RecordNote
from contournode.results import Flag, Severity


@dataclass(frozen=True)
class PatientFlag:
    code: str
    text: str
    structure: str | None = None
    is_serious: bool = True  # which puts the patient on the list to review
    is_of_contours: bool = False  # so that a corrected set answers it

    @property
    def full_code(self) -> str:
        return f"{self.code}:{self.structure}" if self.structure else self.code

    def __str__(self) -> str:
        return f"{self.structure}: {self.text}" if self.structure else self.text


class CohortFlag(Enum):
    """Those that only a cohort raises. The code is the name in lower case."""

    CUT_OFF = "The scan shows only a part of it."
    LEFT_OUT = "It should be there, and could not be drawn."
    OUTSIDE_GRID = "It is not wholly inside the dose grid, so its dose is unknown."
    OUTLIER = "A volume or a dose is far from those of the other patients."
    FRACTIONS_DIFFER = "The stated number of fractions is not that of the RTPLAN."
    SOURCE_INCOMPLETE = (
        "Some of the patient's files can no longer be had, so the earlier result stands; "
        "to start the patient afresh, delete their folder under patients."
    )
    SAME_CT = "Another patient has this CT, as after an ID was corrected; leave this one out of --patients."
    UNREAD_OBJECTS = (
        "The PACS did not send some plans, structure sets or other CT series, which may bear on the result."
    )
    UNREAD_TARGETS = "The clinic's structure set cannot be read, so its targets are left out."
    EDITED_IN_PLACE = "The patient's rtstruct.dcm was changed, and is not used; save the corrected set in corrected/."
    OTHER_MODELS = "The contours were drawn by other models than those of the latest patients."
    EARLIER_FLAG = "contournode 0.2.0 flagged this, without a code; see the flags column of results.csv."

    def raised(self, structure: str | None = None, *, is_serious: bool = True) -> PatientFlag:
        return PatientFlag(self.name.lower(), self.value, structure, is_serious, is_of_contours=bool(structure))


def of_contours(flag: Flag) -> PatientFlag:
    is_serious = flag.severity is Severity.SERIOUS
    return PatientFlag(flag.kind.value, flag.message, flag.structure, is_serious, is_of_contours=bool(flag.structure))


def of_record(note: RecordNote) -> PatientFlag:
    return PatientFlag(note.reason.name.lower(), str(note))
