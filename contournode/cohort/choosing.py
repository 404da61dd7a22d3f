"""What to measure among a patient's objects: the record's answer, unless the source has lost part of an earlier one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from contournode.cohort.flags import CohortFlag, PatientFlag, of_record
from contournode.cohort.kept import KeptCt, KeptPatient, KeptTreatment
from contournode.cohort.layout import digest
from contournode.errors import ContournodeError
from contournode.record.objects import CtHeader, DoseHeader, Header, Person, PlanHeader, StructureSetHeader
from contournode.record.patient import patient_record
from contournode.record.reasons import RecordError, RecordReason
from contournode.record.structure_sets import with_targets

_KINDS = {DoseHeader: "dose", PlanHeader: "plan", StructureSetHeader: "structures"}
_NO_SUCH_CT = (RecordReason.NO_CT, RecordReason.CT_MISSING, RecordReason.NO_CT_IN_FRAME)
_NO_FILE = Path()


class UnavailableError(ContournodeError):
    """The source lacks the patient, or cannot give their files. An earlier result stands."""


@dataclass(frozen=True)
class CourseChoice:
    """Attributes:
    ct_files: All of the CT or, if it is contoured already, perhaps one image or none.
    ct_images: Their number, as the source counts them.
    course: The RTDOSE and RTPLAN objects of the whole treatment.
    """

    ct_uid: str
    ct_files: Sequence[Path]
    ct_images: int
    course: Sequence[Header]
    targets: StructureSetHeader | None
    treatment: KeptTreatment

    @property
    def is_linked(self) -> bool:
        return self.treatment.paired_by == "references"

    def flagged(self, flag: PatientFlag) -> "CourseChoice":
        return replace(self, treatment=replace(self.treatment, flags=[*self.treatment.flags, flag]))


def choose(headers: Sequence[Header], earlier: KeptPatient | None, *, add_plans: bool) -> CourseChoice | None:
    """None if the earlier result must stand. Raises RecordError if there is no one CT with a whole course."""
    if earlier and _has_only_lost(earlier.treatment, headers):
        return None
    try:
        return _choose(headers, add_plans)
    except RecordError as error:
        if not earlier or error.reason not in _NO_SUCH_CT or not earlier.ct.frame_of_reference_uid:
            raise
        person = next((header.person for header in headers), Person(""))
        return _choose([*headers, header_of(earlier.ct, person)], add_plans).flagged(
            CohortFlag.SOURCE_INCOMPLETE.raised()
        )


def header_of(ct: KeptCt, person: Person) -> CtHeader:
    """It stands for a CT that is contoured already, so that no image of it is needed."""
    uids = {"series_uid": ct.series_uid, "study_uid": ct.study_uid, "frame_of_reference_uid": ct.frame_of_reference_uid}
    return CtHeader(path=_NO_FILE, uid=ct.series_uid, person=person, slices=2, dates=(), is_projection=False, **uids)


def _choose(headers: Sequence[Header], add_plans: bool) -> CourseChoice:
    record, dose = patient_record(headers), None
    if record.has_dose:
        dose = (replace(record, doses=(record.sum_of_plans(),)) if add_plans else record).course()
    ct = record.planning_ct(dose)
    parts = [dose, *dose.phases] if dose else []
    course: list[Header] = [*dict.fromkeys(each for part in parts for each in part.files)]
    course += dict.fromkeys(each for part in parts for each in part.plans)
    sets = record.on(ct.uid).structure_sets
    planned_on = {plan.structure_set_uid for part in parts for plan in part.plans}
    targets = with_targets([each for each in sets if each.uid in planned_on and each.targets] or sets)
    targets = targets if targets and targets.targets else None
    used = [*course, *filter(None, [targets])]
    treatment = KeptTreatment(
        f"treatment-{digest(*(replace(each, person=Person('')) for each in used))}",
        "" if dose is None else "references" if dose.is_linked else "frame of reference",
        {each.uid: _KINDS[type(each)] for each in used},
        {each.uid: each.digest for each in headers if isinstance(each, DoseHeader)}
        | {each.uid: "" for each in headers if isinstance(each, PlanHeader | StructureSetHeader)},
        [of_record(note) for note in dose.notes] if dose else [],
    )
    files = [path for path in ct.files if path != _NO_FILE]
    images = len({image.uid for image in ct.images}) if files else 0
    return CourseChoice(ct.uid, files, images, course, targets, treatment)


def _has_only_lost(earlier: KeptTreatment, headers: Sequence[Header]) -> bool:
    """Whether an object that was used is gone or unreadable, and nothing shows that the treatment has changed."""
    present = [each for each in headers if type(each) in _KINDS and not (isinstance(each, DoseHeader) and each.fault)]
    new = {
        _KINDS[type(each)]
        for each in present
        if each.uid not in earlier.known
        or (isinstance(each, DoseHeader) and earlier.known[each.uid] not in ("", each.digest))
    }
    lost = {kind for uid, kind in earlier.used.items() if all(each.uid != uid for each in present)}
    is_replanned = "plan" in lost & new or any(
        isinstance(each, PlanHeader) and each.uid in earlier.used and each.approval == "REJECTED" for each in present
    )
    return "dose" not in new and not is_replanned and bool(lost - new)
