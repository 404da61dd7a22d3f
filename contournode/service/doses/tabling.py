"""What the child process does: it makes one plan's table."""

from dataclasses import dataclass, field
from pathlib import Path

from contournode.dose.metrics import USUAL_METRICS
from contournode.dose.protocol import DoseProtocol
from contournode.formats.dicom.files import calling_files
from contournode.geometry.grids import SliceStack
from contournode.record.plan_doses import PlanDose


@dataclass(frozen=True)
class TableRequest:
    structures: Path
    stack: SliceStack
    dose: PlanDose
    metrics: tuple[str, ...]
    protocol: DoseProtocol | None
    known_as: dict[str, str]
    clinic_set: Path | None = None  # whose ROIs come first
    automatic: Path | None = None  # the set of which `structures` is a correction


@dataclass(frozen=True)
class StoredTable:
    problem: str = ""
    figures: dict[str, object] = field(default_factory=dict)
    csv: bytes = b""
    svg: str = ""


def make_table(request: TableRequest) -> StoredTable:
    from contournode.dose.grids import load
    from contournode.dose.outlines import beside, cut_as_before, read_structures
    from contournode.dose.report import dvh_svg
    from contournode.dose.request import DoseRequest
    from contournode.dose.wording import as_report

    wanted = DoseRequest(request.metrics or tuple(USUAL_METRICS.split(",")), request.protocol, conformity=True)
    sets = dict.fromkeys(filter(None, (request.structures, request.clinic_set, request.automatic)), "The structure set")
    with calling_files("The dose", sets):
        rois = read_structures(request.structures, request.stack, request.known_as)
        if request.automatic:
            rois = cut_as_before(rois, read_structures(request.automatic, request.stack, request.known_as))
        if request.clinic_set:
            rois = beside(read_structures(request.clinic_set, request.stack), rois)
        table = wanted.measure(rois, load(request.dose))
    figures = as_report(table) | {"has_clinic_set": bool(request.clinic_set)}
    return StoredTable(figures=figures, csv=table.as_csv(), svg=dvh_svg(table))
