"""What is done to each patient. It runs in a worker, which keeps the models loaded."""

import hashlib
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from contournode import durable
from contournode.api import Contourer, Result
from contournode.cohort.pairing import Inventory, Pairing, pair
from contournode.config import Config
from contournode.dose.grids import Dose, load
from contournode.dose.request import dose_table
from contournode.dose.table import columns_for
from contournode.errors import ConfigError, ContournodeError
from contournode.formats.dicom.files import describe, printable
from contournode.formats.dicom.scan import Scan
from contournode.formats.dicom.series import read_scan

RTSTRUCT, PICTURE = "rtstruct.dcm", "contours.png"
# All that the RTSTRUCT takes from the CT's patient and study, so that it names no one.
_KEPT = ("PatientID", "StudyInstanceUID", "StudyDate", "StudyTime", "FrameOfReferenceUID", "PositionReferenceIndicator")

_contourers: dict[str, Contourer] = {}


@dataclass(frozen=True)
class Patient:
    id: str
    files: Sequence[Path] = field(repr=False)  # Dask logs a failed task's arguments, and a path may name the patient


@dataclass(frozen=True)
class Outcome:
    """Rows, or else the reason why there are none."""

    rows: Sequence[dict[str, Any]] = ()
    problem: str = ""
    flags: Sequence[str] = ()  # sentences on why to review the patient


def folder_of(patient_id: str) -> Path:
    """Below the output folder. Any ID gives a name of its own that no file system takes for a path."""
    name = re.sub(r"[^A-Za-z0-9_-]", "_", patient_id)[:64]
    if name != patient_id:
        name += f"~{hashlib.sha256(patient_id.encode(errors='replace')).hexdigest()[:12]}"
    return Path("patients", name)


def without_file_names(error: ContournodeError, files: Sequence[Path]) -> str:
    """Exports name their files after the patient."""
    message = str(error)
    for path in sorted(files, key=lambda path: -len(path.name)):
        message = message.replace(describe(path), "A file")
        if len(path.name) > 6:
            message = message.replace(printable(path.name, length=100), "a file")
    return message


@dataclass(frozen=True)
class Study:
    output: Path
    metrics: tuple[str, ...]
    config: Config = field(default_factory=Config)
    template: str | None = None
    alpha_beta_gy: float | None = None
    fractions: int | None = None

    @property
    def columns(self) -> list[str]:
        table = columns_for(self.metrics)
        split = table.index("notes")
        provenance = ("model_version", "dose_uid", "paired_by", "ct_series_uid", "folder")
        return ["patient_id", *table[:split], "flags", "cut_off", *table[split:], *provenance]

    def model_version(self) -> str:
        return self._contourer().model_version

    def contour(self, scan: Scan) -> Result:
        return self._contourer().contour(scan, template=self.template)

    def _contourer(self) -> Contourer:
        if (key := repr(self.config)) not in _contourers:
            _contourers.clear()
            _contourers[key] = Contourer(self.config)
        return _contourers[key]

    def measure(self, patient: Patient) -> Outcome:
        """Raises ConfigError and OSError, which would befall every patient alike."""
        if not self.output.is_dir():
            raise ConfigError(f"A worker does not see {self.output}; share it with every machine, under this path.")
        try:
            pairing = pair(Inventory.of(patient.files, patient.id))
            dose = self._dose(pairing)
            scan = read_scan(pairing.ct.files)
            result = self.contour(replace(scan, stored_text={key: scan.stored_text.get(key, b"") for key in _KEPT}))
            rows = self._rows(patient, pairing, result, dose)
            folder = self.output / folder_of(patient.id)
            for each in (folder.parent, folder):
                durable.make_folder(each)
            result.write_rtstruct(folder / RTSTRUCT)
            result.save_preview(folder / PICTURE)
        except ConfigError:
            raise
        except ContournodeError as error:
            return Outcome(problem=without_file_names(error, patient.files))
        flags = [f"{flag.structure or 'The scan'}: {flag.message}" for flag in result.flags]
        flags += result.summary[:1] if result.is_partial else ()
        return Outcome(rows, flags=[*flags, *pairing.cautions, *(dose.cautions if dose else ())])

    def discard(self, patient_id: str) -> None:
        """Remove the files of an earlier try."""
        shutil.rmtree(self.output / folder_of(patient_id), ignore_errors=True)

    def _dose(self, pairing: Pairing) -> Dose | None:
        dose = load(pairing.dose) if pairing.dose else None
        return dose.as_eqd2(self.alpha_beta_gy, self.fractions) if dose and self.alpha_beta_gy else dose

    def _rows(self, patient: Patient, pairing: Pairing, result: Result, dose: Dose | None) -> list[dict[str, Any]]:
        measured = (
            {row["structure"]: row for row in dose_table(result, dose, self.metrics).as_records()} if dose else {}
        )
        common = [*(flag.message for flag in result.scan_flags), *pairing.cautions]
        common += [f"The set lacks {', '.join(result.left_out)}."] if result.is_partial and result.left_out else []
        return [
            {
                "patient_id": patient.id,
                "structure": drawn.name,
                "dose": "none",
                "notes": " ".join(note.without_name for note in drawn.notes),
                **measured.get(drawn.name, {}),
                "volume_ml": round(drawn.volume_ml, 4),
                "flags": " ".join([*(flag.message for flag in drawn.flags), *common]),
                "cut_off": "yes" if drawn.is_cut else "no",
                "model_version": result.model_version,
                "dose_uid": " ".join(dose.uids) if dose else "",
                "paired_by": pairing.paired_by,
                "ct_series_uid": pairing.ct.uid,
                "folder": folder_of(patient.id).as_posix(),
            }
            for drawn in result.structures
            if drawn.contours
        ]
