"""Two structure sets on one CT, structure by structure."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from contournode.anatomy.structures import standard_name
from contournode.cores import side_by_side
from contournode.evaluation.metrics import DEFAULT_TOLERANCE_MM, Agreement, measure
from contournode.evaluation.verdicts import Tolerances, Verdict
from contournode.formats.dicom.rtstruct_reader import read_rois
from contournode.formats.dicom.scan import Scan
from contournode.geometry.contours import Contour, Roi, box_of, rasterise


@dataclass(frozen=True)
class StructureVerdict:
    structure: str
    verdict: Verdict
    agreement: Agreement | None = None  # None if only one of the sets has it
    limits: dict[str, float] = field(default_factory=dict)
    missed: tuple[str, ...] = ()

    def as_json(self) -> dict[str, Any]:
        figures = asdict(self.agreement) if self.agreement else dict.fromkeys(Agreement.__dataclass_fields__)
        judged = {"verdict": self.verdict, "limits": self.limits, "missed": self.missed}
        return {"structure": self.structure, **figures, **judged}


@dataclass(frozen=True)
class Comparison:
    agreements: dict[str, Agreement]  # by TG-263 name where there is one, else by the reference's name
    only_in_reference: tuple[str, ...]
    only_in_test: tuple[str, ...]
    remarks: tuple[str, ...]  # on outlines that were not taken as they stand
    drawn_only_in_test: tuple[str, ...]

    def verdicts(self, tolerances: Tolerances) -> list[StructureVerdict]:
        """For each structure that the reference draws. One that the test lacks fails."""
        judged = []
        for name, agreement in self.agreements.items():
            missed = tuple(tolerances.missed_by(name, agreement))
            verdict = Verdict.FAIL if missed else Verdict.PASS
            judged.append(StructureVerdict(name, verdict, agreement, tolerances.limits(name), missed))
        return judged + [StructureVerdict(name, Verdict.FAIL) for name in self.only_in_reference]


def compare_structure_sets(
    reference: Path, test: Path, scan: Scan, *, tolerance_mm: float = DEFAULT_TOLERANCE_MM
) -> Comparison:
    """Score each structure that both files have. One that the reference lists but never drew is unknown, not empty."""
    rois = {"reference": read_rois(reference, scan), "test": read_rois(test, scan)}
    wanted, drawn = _by_name([roi for roi in rois["reference"] if roi.contours]), _by_name(rois["test"])
    shared = {name: (roi.contours, drawn[key][1].contours) for key, (name, roi) in wanted.items() if key in drawn}

    def agreement(pair: tuple[Sequence[Contour], Sequence[Contour]]) -> Agreement:
        box = box_of([*pair[0], *pair[1]], scan.stack)
        reference_mask, test_mask = (rasterise(contours, scan.stack, box) for contours in pair)
        return measure(reference_mask, test_mask, scan.stack, box, tolerance_mm=tolerance_mm)

    return Comparison(
        dict(zip(shared, side_by_side(agreement, shared.values()), strict=True)),
        tuple(roi.structure.name for key, (_, roi) in wanted.items() if key not in drawn),
        tuple(roi.structure.name for key, (_, roi) in drawn.items() if key not in wanted),
        tuple(f"In the {side}: {remark}" for side, own in rois.items() for roi in own for remark in roi.remarks),
        tuple(roi.structure.name for key, (_, roi) in drawn.items() if key not in wanted and roi.contours),
    )


def _by_name(rois: Sequence[Roi]) -> dict[str, tuple[str, Roi]]:
    """Each ROI with the name to report, under a key that is the same for all spellings of that name.

    Where two ROIs of one file mean the same, such as `Cord` and `SpinalCord`, each keeps the name that it has.
    """
    names = [standard_name(roi.structure.name) or roi.structure.name for roi in rois]
    uses = Counter(name.casefold() for name in names)
    names = [name if uses[name.casefold()] == 1 else roi.structure.name for name, roi in zip(names, rois, strict=True)]
    uses = Counter(name.casefold() for name in names)
    return {
        name.casefold() if uses[name.casefold()] == 1 else name: (name, roi)
        for name, roi in zip(names, rois, strict=True)
    }
