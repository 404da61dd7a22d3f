"""The patients to prepare, as a data set or a recipe's own sources name them. A test patient is never listed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from contournode.datasets.index import DatasetPatient, has_index, read_index
from contournode.datasets.patient_files import DrawnAs
from contournode.errors import ConfigError, ContournodeError
from contournode.formats.dicom.series import files_in
from contournode.formats.nifti import is_nifti
from contournode.training.recipe import Recipe, RecipeSource
from contournode.training.selection import TrainingSplit, select
from contournode.training.transfer import require_unseen


@dataclass(frozen=True)
class Listed:
    name: str  # for messages
    listed_as: str  # in the cache and the manifest
    source: RecipeSource
    ct: Sequence[Path]
    contours: Path | None
    drawn_as: dict[str, DrawnAs] | None = None  # without it, the ROIs' names or the labels' order say
    mr: Path | None = None

    @classmethod
    def of(cls, patient: DatasetPatient, recipe: Recipe, mr: Path | None = None) -> "Listed":
        *ct, contours = patient.files
        return cls(patient.name, patient.identity, recipe.sources[0], ct, contours, patient.structures, mr)


def list_patients(
    data: Path, recipe: Recipe, report: Callable[[str], None], structures: Sequence[str], mr: Path | None
) -> tuple[list[Listed], TrainingSplit | None]:
    """With what a data set decides in place of the recipe, if `data` is one."""
    if has_index(data):
        return _of_data_set(data, recipe, report, structures, mr)
    if not recipe.sources or structures or mr:
        raise ConfigError(f"{data} is not a data set; give --data the folder that `contournode dataset` wrote.")
    return _of_sources(data, recipe), None


def _of_sources(data: Path, recipe: Recipe) -> list[Listed]:
    folders = {source: sorted(p for p in data.glob(source.patients) if p.is_dir()) for source in recipe.sources}
    for source, found in folders.items():
        if not found:
            raise ConfigError(f"No patient folder matches {data / source.patients}; check --data and the recipe.")
    # A misspelt test patient would be trained on.
    if absent := {*recipe.validation, *recipe.test} - {folder.name for found in folders.values() for folder in found}:
        raise ConfigError(f"The recipe holds out {', '.join(sorted(absent))}, which no source has; correct the name.")
    return [
        Listed(
            folder.name,
            folder.name,
            source,
            [ct] if is_nifti(ct := folder / source.ct) else files_in(ct) if ct.is_dir() else [],
            None if source.empty_outside_z_mm else source.contours_of(folder),
            mr=source.mr_of(folder),
        )
        for source, found in folders.items()
        for folder in found
        if folder.name not in recipe.test
    ]


def _of_data_set(
    data: Path, recipe: Recipe, report: Callable[[str], None], structures: Sequence[str], mr: Path | None
) -> tuple[list[Listed], TrainingSplit]:
    cohort = read_index(data)
    selection = select(cohort, recipe, structures, mr)
    for patient in cohort.in_split("test"):
        require_unseen(recipe, patient.name, *patient.known_as)
    if not structures and (dropped := [label for label in recipe.labels if label not in selection.labels]):
        report(f"The model will not draw {', '.join(dropped)}, which no training patient has.")
    recipe = selection.applied_to(recipe)
    patients = [p for p in cohort.patients if p.split != "test" and p.structures.keys() & set(recipe.labels)]
    # Skipping them all would empty the cache, though a disk may only be unmounted.
    if not any(patient.files[-1].exists() for patient in patients):
        raise ContournodeError(
            f"The export that {data} refers to is gone; run `contournode dataset` on its new path, "
            "or leave out --data to use the patients already prepared."
        )
    listed = [Listed.of(patient, recipe, mr and _find_mr(mr, patient.name)) for patient in patients]
    if mr and not any(patient.mr for patient in listed):
        raise ConfigError(f"{mr} holds no patient's MR; name each NIfTI file or DICOM folder there for its Patient ID.")
    return listed, selection


def _find_mr(folder: Path, patient: str) -> Path | None:
    names = (patient, f"{patient}.nii.gz", f"{patient}.nii")
    return next((path for path in sorted(folder.iterdir()) if path.name in names), None)
