"""The dose to structures: grids, DVHs, metrics and protocols. It needs neither a CT nor torch.

Each name is imported when it is first used, so that the node can read a protocol and print a report without scipy.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from contournode.dose.dvh import Dvh as Dvh
    from contournode.dose.grids import Dose as Dose
    from contournode.dose.grids import read_dose as read_dose
    from contournode.dose.outlines import outlines_of as outlines_of
    from contournode.dose.outlines import outlines_of_result as outlines_of_result
    from contournode.dose.outlines import read_structures as read_structures
    from contournode.dose.protocol import DoseProtocol as DoseProtocol
    from contournode.dose.protocol import read_protocol as read_protocol
    from contournode.dose.report import dvh_svg as dvh_svg
    from contournode.dose.report import write_dose_report as write_dose_report
    from contournode.dose.request import DoseRequest as DoseRequest
    from contournode.dose.request import dose_table as dose_table
    from contournode.dose.table import DoseTable as DoseTable
    from contournode.dose.table import StructureDose as StructureDose
    from contournode.dose.verdicts import ConstraintCheck as ConstraintCheck
    from contournode.dose.verdicts import DoseVerdict as DoseVerdict
    from contournode.dose.wording import dvh_records as dvh_records

_NAMES = {
    "dvh": ("Dvh",),
    "grids": ("Dose", "read_dose"),
    "outlines": ("outlines_of", "outlines_of_result", "read_structures"),
    "protocol": ("DoseProtocol", "read_protocol"),
    "report": ("dvh_svg", "write_dose_report"),
    "request": ("DoseRequest", "dose_table"),
    "table": ("DoseTable", "StructureDose"),
    "verdicts": ("ConstraintCheck", "DoseVerdict"),
    "wording": ("dvh_records",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _NAMES.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
