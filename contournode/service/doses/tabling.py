"""What the child process does: it reads a dose's header, or makes one plan's table."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from contournode.config.sections import DoseConfig
from contournode.formats.dicom.files import calling_files
from contournode.geometry.grids import SliceStack
from contournode.record.headers import read_object
from contournode.record.plan_doses import PlanDose


@dataclass(frozen=True)
class TableRequest:
    structures: Path
    stack: SliceStack
    dose: PlanDose
    settings: DoseConfig
    known_as: dict[str, str]


@dataclass(frozen=True)
class StoredTable:
    problem: str = ""
    figures: dict[str, object] = field(default_factory=dict)
    csv: bytes = b""
    svg: str = ""


def start() -> tuple[None, Callable[[Path | TableRequest], object]]:
    return None, lambda request: read_object(request) if isinstance(request, Path) else _measure(request)


def _measure(request: TableRequest) -> StoredTable:
    from contournode.dose import DoseRequest, dvh_svg, read_structures
    from contournode.dose.grids import load
    from contournode.dose.metrics import USUAL_METRICS
    from contournode.dose.wording import as_report

    wanted = DoseRequest(request.settings.metrics or tuple(USUAL_METRICS.split(",")), conformity=True)
    with calling_files("The dose", {request.structures: "The structure set"}):
        table = wanted.measure(read_structures(request.structures, request.stack, request.known_as), load(request.dose))
    return StoredTable(figures=as_report(table), csv=table.as_csv(), svg=dvh_svg(table))
