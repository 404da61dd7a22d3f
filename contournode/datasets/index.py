"""A data set folder: an index of patients, whose files stay where they were exported."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from contournode import durable
from contournode.datasets.patient_files import ContouredCt, DrawnAs, PatientData
from contournode.errors import ConfigError, ContournodeError
from contournode.model.stage import FrozenModel
from contournode.text_files import read_text, validating

INDEX = "dataset.json"
Split = Literal["training", "validation", "test"]


class DatasetPatient(FrozenModel):
    name: str  # the Patient ID, or the name of a NIfTI pair; for the clinic's eyes only
    identity: str  # for `Manifest.patients`: it names nobody, and is safe as a file name
    split: Split
    folder: Path  # the other paths start here
    ct: tuple[Path, ...] = Field(min_length=1)  # DICOM files, or one NIfTI file
    contours: Path  # an RTSTRUCT or a NIfTI label map
    structures: dict[str, DrawnAs]  # by our names
    doses: tuple[Path, ...] = ()  # the RTDOSE files in the CT's frame of reference, and their plans

    @property
    def files(self) -> list[Path]:
        return [self.folder / path for path in (*self.ct, self.contours)]

    @property
    def plain_names(self) -> list[str]:
        """A model that was trained from a recipe's sources lists each patient by their folder."""
        return [self.name, *(folder.name for folder in self.files[0].parents[:2])]

    @property
    def known_as(self) -> list[str]:
        return [self.identity, *self.plain_names]

    def read(self) -> PatientData:
        *ct, contours = self.files
        data = ContouredCt(ct, contours).data(self.structures)
        if lost := [name for name in self.structures if name not in data.masks]:
            raise ContournodeError(f"{contours} no longer has {lost[0]}; run `contournode dataset` again.")
        return data


class DatasetIndex(FrozenModel):
    format: Literal[1] = 1
    structures: tuple[str, ...]  # those that at least one patient has, ours first
    open_ended: tuple[str, ...]  # unknown, not absent, above and below where they were drawn
    patients: tuple[DatasetPatient, ...]
    former_patients: dict[str, Split] = Field(default_factory=dict)  # by identity, so that one who returns keeps theirs

    def in_split(self, split: Split) -> list[DatasetPatient]:
        return [patient for patient in self.patients if patient.split == split]


def has_index(folder: Path) -> bool:
    return (folder / INDEX).is_file()


def read_index(folder: Path) -> DatasetIndex:
    if not has_index(folder):
        raise ConfigError(f"{folder} has no {INDEX}; name a folder that `contournode dataset` wrote.")
    with validating(folder / INDEX, "restore it"):
        return DatasetIndex.model_validate_json(read_text(folder / INDEX))


def write_index(folder: Path, index: DatasetIndex) -> None:
    folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    durable.write(folder / INDEX, (index.model_dump_json(indent=1) + "\n").encode())
