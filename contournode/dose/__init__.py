"""The dose to structures: grids, DVHs, metrics and protocols. It needs neither a CT nor torch."""

from contournode.dose.dvh import Dvh
from contournode.dose.grids import Dose, read_dose
from contournode.dose.outlines import outlines_of, outlines_of_result, read_structures
from contournode.dose.protocol import DoseProtocol, read_protocol
from contournode.dose.report import dvh_svg, write_dose_report
from contournode.dose.request import DoseRequest, dose_table
from contournode.dose.table import DoseTable, StructureDose
from contournode.dose.verdicts import ConstraintCheck, DoseVerdict
from contournode.dose.wording import dvh_records

__all__ = [
    "ConstraintCheck",
    "Dose",
    "DoseProtocol",
    "DoseRequest",
    "DoseTable",
    "DoseVerdict",
    "Dvh",
    "StructureDose",
    "dose_table",
    "dvh_records",
    "dvh_svg",
    "outlines_of",
    "outlines_of_result",
    "read_dose",
    "read_protocol",
    "read_structures",
    "write_dose_report",
]
