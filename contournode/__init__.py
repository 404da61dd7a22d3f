"""Automatic contours for radiotherapy, on a CT of the chest.

    result = contournode.contour("ct/")
    result["Heart"].volume_ml
    result.write_rtstruct("contours.dcm")

Each name is imported when it is first used, and torch only when a scan is contoured.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from contournode.agatston import CalciumCaution, CalciumScore, NoCalciumScore
    from contournode.api import Contourer, Result, calcium_score, contour
    from contournode.dose.grids import Dose, read_dose
    from contournode.dose.protocol import read_protocol
    from contournode.dose.report import write_dose_report
    from contournode.dose.request import DoseRequest, dose_table
    from contournode.dose.table import DoseTable, StructureDose
    from contournode.dose.verdicts import DoseVerdict
    from contournode.errors import ConfigError, ContournodeError, MissingSlicesError, NotOurScanError, UnsafeScanError
    from contournode.geometry.image import Geometry
    from contournode.results import DrawnStructure, Flag, FlagKind, Note, NoteKind, Severity, StructureSet

__version__ = "0.3.0"
__all__ = [
    "CalciumCaution",
    "CalciumScore",
    "ConfigError",
    "Contourer",
    "ContournodeError",
    "Dose",
    "DoseRequest",
    "DoseTable",
    "DoseVerdict",
    "DrawnStructure",
    "Flag",
    "FlagKind",
    "Geometry",
    "MissingSlicesError",
    "NoCalciumScore",
    "NotOurScanError",
    "Note",
    "NoteKind",
    "Result",
    "Severity",
    "StructureDose",
    "StructureSet",
    "UnsafeScanError",
    "calcium_score",
    "contour",
    "dose_table",
    "read_dose",
    "read_protocol",
    "write_dose_report",
]

# The lightest first.
_HOMES = (
    "errors",
    "agatston",
    "results",
    "geometry.image",
    "api",
    "dose.request",
    "dose.grids",
    "dose.verdicts",
    "dose.report",
)


def __getattr__(name: str) -> object:
    for home in _HOMES if name in __all__ else ():
        if hasattr(module := import_module(f"{__name__}.{home}"), name):
            return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
