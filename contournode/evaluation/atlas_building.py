"""A data set's training patients become a multi-atlas model."""

from collections.abc import Callable, Sequence
from itertools import product
from pathlib import Path

import numpy as np
import SimpleITK

from contournode.anatomy.structures import BODY
from contournode.datasets.index import DatasetIndex
from contournode.datasets.patient_files import PatientData
from contournode.datasets.resampling import mask_on
from contournode.errors import ConfigError, ContournodeError
from contournode.geometry.grids import Grid, grid_within
from contournode.geometry.volume import Volume, planning_volume
from contournode.model.folder import write_manifest
from contournode.model.manifest import Atlas, Card, Manifest, MultiAtlas, Patients, model_files
from contournode.model.registration import SPACING_MM, coarse_hu, lung_moments_mm, to_itk
from contournode.pipeline.region import bounding_box

_LABEL_SPACING_MM = (2.0, 1.5, 1.5)
_CONTEXT_MM = 50
_CARD = Card(
    data="Each training patient is an atlas: a CT at 4 mm, with its contours.",
    limits="This folder holds images of patients, so guard it as you would their scans.",
)


def build_atlas_model(
    cohort: DatasetIndex,
    folder: Path,
    *,
    name: str,
    labels: Sequence[str],
    registered: int,
    report: Callable[[str], None],
) -> None:
    """Without `labels`, it takes every structure but the body. Where two overlap, the later one wins."""
    patients = cohort.in_split("training")
    drawn = [label for label in cohort.structures if any(label in patient.structures for patient in patients)]
    labels = labels or [label for label in drawn if label != BODY.name]
    if not labels or any(label not in drawn or label == BODY.name for label in labels):
        choice = ", ".join(label for label in drawn if label != BODY.name) or "none"
        raise ConfigError(f"The training patients do not have all of those structures; choose among theirs ({choice}).")
    patients = [patient for patient in patients if patient.structures.keys() & labels]
    atlases, images = [], []
    for patient in patients:
        report(patient.name)
        try:
            data = patient.read()
            image = planning_volume(data.hu, data.stack)
            centre_mm, spread_mm = lung_moments_mm(image)
        except ContournodeError as error:
            raise ContournodeError(f"{patient.name}: {error}") from error
        own = tuple(label for label in labels if label in data.masks)
        atlases.append(Atlas(labels=own, lung_centre_mm=centre_mm, lung_spread_mm=spread_mm))
        images += _images(image, data, labels)
    manifest = Manifest(
        name=name,
        labels=tuple(labels),
        multi_atlas=MultiAtlas(atlases=tuple(atlases), registered=registered),
        card=_CARD,
        patients=Patients(training=tuple(patient.identity for patient in patients)),
    )
    folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    for file_name, itk_image in zip(model_files(manifest), images, strict=True):
        SimpleITK.WriteImage(itk_image, str(folder / file_name))
    write_manifest(folder, manifest)


def _images(image: Volume, data: PatientData, labels: Sequence[str]) -> list[SimpleITK.Image]:
    boxes = {label: box for label in labels if label in data.masks and (box := bounding_box(data.masks[label]))}
    corners = [corner for box in boxes.values() for corner in product(*((axis.start, axis.stop - 1) for axis in box))]
    grid = Grid.covering(data.mask_stack.to_patient(corners), _LABEL_SPACING_MM)
    values = np.zeros(grid.shape, np.uint8)
    for label in boxes:
        values[mask_on(grid, data.masks[label], data.mask_stack)] = labels.index(label) + 1
    coarse = grid_within(image.lattice, grid.corners_mm(), SPACING_MM, margin_mm=_CONTEXT_MM)
    return [to_itk(coarse_hu(image, coarse), coarse), to_itk(values, grid)]
