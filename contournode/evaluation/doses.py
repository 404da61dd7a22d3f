"""A patient's dose to the clinician's contours and to a model's."""

from collections.abc import Sequence
from typing import NamedTuple

from contournode.anatomy.structures import Structure
from contournode.datasets.index import DatasetPatient
from contournode.dose.grids import read_dose
from contournode.dose.outlines import outlines_of
from contournode.dose.request import dose_table
from contournode.errors import ContournodeError
from contournode.geometry.contours import Contour, Roi
from contournode.geometry.grids import SliceStack


class DosePair(NamedTuple):
    reference: float
    model: float


class PatientDose:
    """A dose that cannot be used costs only its own figures, and `notes` says why."""

    def __init__(self, patient: DatasetPatient, metrics: str) -> None:
        self._metrics, self._dose = metrics, None
        self.notes: list[str] = []
        try:
            if patient.doses:
                self._dose = read_dose(patient.doses)
                self.notes += self._dose.cautions
        except ContournodeError as error:
            self.notes.append(f"The dose is not used. {error}")

    @property
    def is_known(self) -> bool:
        return self._dose is not None

    def compare(
        self, name: str, reference: Sequence[Contour], model: Sequence[Contour], stack: SliceStack
    ) -> dict[str, DosePair]:
        """Each metric that is known for both."""
        if self._dose is None:
            return {}
        sides = zip(DosePair._fields, (reference, model), strict=True)
        rois = [Roi(Structure(side, side, "", (0, 0, 0)), contours) for side, contours in sides]
        table = dose_table(outlines_of(rois, stack), self._dose, self._metrics)
        pairs = {}
        for metric in table.metrics if len(table) == 2 else ():
            first, second = (row.values[metric] for row in table.rows)
            if first is not None and second is not None:
                pairs[metric] = DosePair(first, second)
        note = f"{name} leaves the dose grid or is too small, so its dose is unknown."
        if not pairs and note not in self.notes:
            self.notes.append(note)
        return pairs
