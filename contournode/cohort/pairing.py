"""Which CT and which dose, among all of one patient's files. What is ambiguous is refused, and never guessed."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from contournode.errors import ContournodeError
from contournode.formats.dicom.files import describe, read_header
from contournode.record.headers import person_of, read_object
from contournode.record.objects import CtHeader
from contournode.record.patient import PatientRecord, patient_record
from contournode.record.plan_doses import PlanDose
from contournode.record.scans import CtSeries


class Inventory:
    @staticmethod
    def of(files: Iterable[Path], patient_id: str, sizes: dict[str, int] | None = None) -> PatientRecord:
        """Raises ContournodeError for a damaged file, which may be the very one that decides."""
        headers = []
        for path in files:
            if person_of(header := read_header(path)).patient_id != patient_id:
                raise ContournodeError(
                    f"{describe(path)} is damaged, or lacks this Patient ID; export the patient again."
                )
            found = read_object(path, header)
            if sizes and isinstance(found, CtHeader):
                found = replace(found, slices=found.slices * sizes.get(found.series_uid, 0))
            headers.append(found)
        return patient_record(filter(None, headers))


@dataclass(frozen=True)
class Pairing:
    ct: CtSeries
    dose: PlanDose | None = None
    paired_by: str = ""
    cautions: tuple[str, ...] = ()


def pair(record: PatientRecord) -> Pairing:
    """Raises ContournodeError with the reason why the patient has no one CT and dose."""
    if not record.has_dose:
        return Pairing(record.planning_ct())
    dose = record.course()
    return Pairing(record.planning_ct(dose), dose, "references" if dose.is_linked else "frame of reference")
