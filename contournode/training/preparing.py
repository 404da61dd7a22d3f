"""Patients' files to training cases."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from contournode.anatomy.structures import AIR_HU, standard_name
from contournode.datasets.identity import scan_digest
from contournode.datasets.patient_files import ContouredCt, DrawnAs, PatientData, read_ct
from contournode.datasets.resampling import mask_on
from contournode.errors import ContournodeError
from contournode.formats.nifti import is_nifti
from contournode.geometry.grids import Grid, SliceStack, Triple, box_around, padded
from contournode.geometry.volume import planning_volume
from contournode.training.case import Case
from contournode.training.listing import Listed
from contournode.training.recipe import Recipe, RecipeSource

_TISSUE_HU = -300
_FINEST_LABELS_MM = (1, 0.9, 0.9)


def read_patient(patient: Listed, recipe: Recipe) -> Case:
    source, contours = patient.source, patient.contours
    if contours is None:
        assert source.empty_outside_z_mm
        hu, grid = _image(read_ct(patient.ct), recipe.cache_spacing_mm)
        empty = (grid.heights_mm < min(source.empty_outside_z_mm)) | (grid.heights_mm > max(source.empty_outside_z_mm))
        drawn = np.repeat(empty[:, None], len(recipe.labels), axis=1)
        return Case(patient.listed_as, source.name, hu, grid, np.zeros(grid.shape, np.uint8), grid, drawn)
    files = ContouredCt(patient.ct, contours)
    data = files.data(patient.drawn_as or _drawn_as(files, contours, recipe.labels))
    if lost := [name for name in patient.drawn_as or () if name not in data.masks]:
        raise ContournodeError(f"{contours} no longer has {lost[0]}; run `contournode dataset` again.")
    if not data.masks:
        raise ContournodeError(
            f"{contours} has none of {', '.join(recipe.labels)}; rename its ROIs or remove the patient."
        )
    return _case(patient.listed_as, data, source, recipe)


def _drawn_as(files: ContouredCt, contours: Path, labels: Sequence[str]) -> dict[str, DrawnAs]:
    if is_nifti(contours):
        return {label: number for number, label in enumerate(labels, start=1)}
    roi_names: dict[str, DrawnAs] = {}
    for roi_name in files.roi_names:
        label = standard_name(roi_name) or roi_name
        if label in labels and roi_names.setdefault(label, roi_name) != roi_name:
            raise ContournodeError(f"{contours} has two ROIs that mean {label}; rename or delete one.")
    return roi_names


def _case(patient: str, data: PatientData, source: RecipeSource, recipe: Recipe) -> Case:
    hu, grid = _image(data, recipe.cache_spacing_mm)
    labels, label_grid = _label_map(data, recipe.labels)
    if not labels.any():
        raise ContournodeError("Its structures are too small to learn from; check their contours.")
    if recipe.cache_margin_mm is not None:
        kept_mm = padded(label_grid.to_patient(np.argwhere(labels)), recipe.cache_margin_mm)
        box, label_box = box_around(grid, kept_mm), box_around(label_grid, kept_mm)
        hu, grid, labels, label_grid = hu[box], grid.cropped(box), labels[label_box], label_grid.cropped(label_box)
    _thicken(labels, label_grid, recipe)
    drawn = _drawn(labels, recipe.labels, source)
    return Case(patient, source.name, hu, grid, labels, label_grid, drawn, scan=scan_digest(data.hu))


def _upright_grid(stack: SliceStack, finest_mm: Triple) -> Grid:
    own_mm = (float(np.median(stack.thicknesses_mm)), *[min(stack.pixel_spacing_mm)] * 2)
    z, y, x = np.maximum(own_mm, finest_mm).tolist()
    return Grid.covering(stack.corners_mm(), (z, y, x))


def _image(data: PatientData, finest_mm: Triple) -> tuple[NDArray[np.int16], Grid]:
    grid = _upright_grid(data.stack, finest_mm)
    upright = planning_volume(data.hu, data.stack).resample(grid, outside=AIR_HU)[0].clamp(AIR_HU, 3000).short().numpy()
    tissue = ndimage.binary_opening(upright > _TISSUE_HU, np.ones((1, 3, 3), bool))
    if not tissue.any():
        raise ContournodeError("The CT holds nothing denser than lung; check that it is in HU.")
    z, y, x = ndimage.find_objects(tissue.view(np.uint8))[0]
    return upright[z, y, x], grid.cropped((z, y, x))


def _label_map(data: PatientData, labels: Sequence[str]) -> tuple[NDArray[np.uint8], Grid]:
    """Where masks overlap, the later label wins, unless that would leave little of the earlier one."""
    grid = _upright_grid(data.mask_stack, _FINEST_LABELS_MM)
    numbers = np.zeros(grid.shape, np.uint8)
    painted = {}
    for number, label in enumerate(labels, start=1):
        if label in data.masks:
            painted[number] = np.flatnonzero(mask_on(grid, data.masks[label], data.mask_stack))
            numbers.put(painted[number], number)
    for number, voxels in painted.items():
        winners = np.bincount(numbers.take(voxels), minlength=number + 1)
        if winners[number] < winners.max():
            raise ContournodeError(
                f"Its {labels[number - 1]} lies mostly inside its {labels[int(winners.argmax()) - 1]}, and a model "
                "gives each voxel one structure; leave one of them out, or list the inner one later."
            )
    return numbers, grid


def _thicken(numbers: NDArray[np.uint8], grid: Grid, recipe: Recipe) -> None:
    thin = np.isin(numbers, [recipe.labels.index(label) + 1 for label in recipe.thicken_mm])
    for label, margin_mm in recipe.thicken_mm.items():
        number = recipe.labels.index(label) + 1
        if (numbers == number).any():
            box = box_around(grid, padded(grid.to_patient(np.argwhere(numbers == number)), margin_mm))
            distance_mm = ndimage.distance_transform_edt(numbers[box] != number, grid.spacing_mm)
            numbers[box][(distance_mm <= margin_mm) & ~thin[box]] = number


def _drawn(numbers: NDArray[np.uint8], labels: Sequence[str], source: RecipeSource) -> NDArray[np.bool_]:
    on_slice = [(numbers == number).any(axis=(1, 2)) for number in range(1, len(labels) + 1)]
    return np.stack(
        [
            present if label in source.open_ended else np.full_like(present, source.complete or present.any())
            for label, present in zip(labels, on_slice, strict=True)
        ],
        axis=1,
    )
