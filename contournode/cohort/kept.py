"""What a study keeps of each patient, so that a rerun needs neither the CT nor the source. None of it names them.

The journal holds a `KeptPatient`, which names files in the patient's own hidden folder. A new file has a new name, so a
kill leaves the journal's ones whole.
"""

import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydicom import Dataset, FileMetaDataset, dcmwrite

from contournode import durable
from contournode.anatomy.structures import Structure
from contournode.anatomy.targets import target_kind
from contournode.cohort.flags import PatientFlag
from contournode.formats.dicom.files import optional

DOSES, TARGETS, SAMPLES = "doses", "targets.dcm", "samples.npz"


@dataclass(frozen=True)
class KeptCt:
    """What is empty or 0 is not known. A folder of 0.2.0 has only the series."""

    series_uid: str
    study_uid: str = ""
    frame_of_reference_uid: str = ""
    images: int = 0  # as the source counts them
    digest: str = ""  # of an export's files
    age_years: int | None = None
    sex: str = ""
    date: str = ""  # shifted, under a pseudonym


@dataclass(frozen=True)
class KeptContours:
    file: str
    model_version: str
    models: str  # all that were loaded, whether they ran or not
    volumes_ml: dict[str, float]
    cut: list[str]
    flags: list[PatientFlag]
    known_as: dict[str, str] = field(default_factory=dict)
    slices: dict[str, Any] | None = None  # a SliceStack
    calcium: dict[str, float | str | None] = field(default_factory=dict)  # by its columns in patients.csv


@dataclass(frozen=True)
class KeptTreatment:
    """Attributes:
    folder: With the course's RTDOSE and RTPLAN files and the targets. Empty if 0.2.0 measured it, which kept none.
    used: The kind of each object that the result rests on, by its UID.
    known: The digest of each object that the source held, by its UID.
    """

    folder: str
    paired_by: str
    used: dict[str, str]
    known: dict[str, str]
    flags: list[PatientFlag] = field(default_factory=list)


@dataclass(frozen=True)
class KeptPatient:
    folder: str  # the visible one, below the study's
    ct: KeptCt
    contours: KeptContours
    treatment: KeptTreatment


def prune(folder: Path, kept: KeptPatient | None) -> None:
    """Delete from a patient's hidden folder what the journal no longer names."""
    wanted = (kept.contours.file, kept.treatment.folder, SAMPLES) if kept else ()
    for path in folder.iterdir() if folder.is_dir() else ():
        if path.name not in wanted:
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def keep_only_targets(structure_set: Dataset) -> None:
    """The other ROIs lose their contours, which are most of the file."""
    types = {
        optional(item, "ReferencedROINumber"): str(optional(item, "RTROIInterpretedType") or "")
        for item in optional(structure_set, "RTROIObservationsSequence") or ()
    }
    names = {
        optional(item, "ROINumber"): str(optional(item, "ROIName") or "")
        for item in optional(structure_set, "StructureSetROISequence") or ()
    }
    for item in optional(structure_set, "ROIContourSequence") or ():
        name = names.get(number := optional(item, "ReferencedROINumber"), "")
        if not target_kind(Structure(name, name, "", (0, 0, 0), interpreted_type=types.get(number, ""))):
            item.pop("ContourSequence", None)


def write_object(path: Path, dataset: Dataset, *, is_lasting: bool = True) -> None:
    """Private, in its own transfer syntax, and without the meta information of whoever sent it."""
    syntax, dataset.file_meta = dataset.file_meta.TransferSyntaxUID, FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID, dataset.preamble = syntax, None
    with durable.replacing(path) if is_lasting else durable.create_private(path) as file:
        dcmwrite(file, dataset, enforce_file_format=True)
