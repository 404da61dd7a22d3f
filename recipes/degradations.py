"""Ways to spoil a CT while its true contours stay known."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from contournode.geometry.contours import Contour
from contournode.geometry.grids import Floats, SliceStack
from contournode.pipeline.region import dilated

_LUNGS = ("Lung_L", "Lung_R")
_TUMOUR_MM = 40  # its radius


@dataclass(frozen=True, eq=False)
class SpoiltScan:
    hu: NDArray[np.int16]
    stack: SliceStack
    references: dict[str, NDArray[np.bool_]]  # on the clean scan's voxels
    merged_slices: int = 1

    def on_clean_slices(self, contours: Sequence[Contour], clean: SliceStack) -> list[Contour]:
        shift = clean.to_index(self.stack.origins_mm[0])[1:]
        return [
            Contour(contour.slice_index * self.merged_slices + offset, contour.points + shift)
            for contour in contours
            for offset in range(self.merged_slices)
        ]


def _in_plane_mm(case: SpoiltScan, centre: Floats) -> tuple[Floats, Floats]:
    rows, columns = np.indices(case.hu.shape[1:])
    row_mm, column_mm = case.stack.pixel_spacing_mm
    return (rows - centre[1]) * row_mm, (columns - centre[2]) * column_mm


def _voxels(case: SpoiltScan, name: str) -> NDArray[np.intp]:
    return np.asarray(np.argwhere(case.references[name][:, ::4, ::4]) * [1, 4, 4])


def _middle(case: SpoiltScan) -> Floats:
    """The index halfway between the lungs' centres."""
    return np.asarray(np.mean([_voxels(case, lung).mean(axis=0) for lung in _LUNGS], axis=0))


def noisy(case: SpoiltScan, random: np.random.Generator) -> SpoiltScan:
    """White noise of 100 HU."""
    return replace(case, hu=(case.hu + 100 * random.standard_normal(case.hu.shape, np.float32)).astype(np.int16))


def thick(case: SpoiltScan, random: np.random.Generator) -> SpoiltScan:
    """Slices averaged to 9 or 10 mm."""
    count = round(10 / np.median(case.stack.thicknesses_mm))
    groups = [slice(first, first + count) for first in range(0, len(case.hu) - count + 1, count)]
    hu = np.stack([case.hu[group].mean(axis=0) for group in groups]).astype(np.int16)
    return replace(case, hu=hu, stack=case.stack.merged(groups, 1, 1), merged_slices=count)


def metal(case: SpoiltScan, random: np.random.Generator) -> SpoiltScan:
    """Two rods, 60 mm long, beside the spine, with radial streaks and a dark band between them."""
    hu, middle = case.hu.copy(), _middle(case)
    back_mm, left_mm = _in_plane_mm(case, middle)
    for index in np.flatnonzero(np.abs(case.stack.positions_mm - case.stack.positions_mm[round(middle[0])]) <= 30):
        plane = hu[index] - 500 * np.exp(-(((back_mm - 65) / 6) ** 2) - (left_mm / 60) ** 2)
        distances_mm = [np.hypot(back_mm - 65, left_mm - side_mm) for side_mm in (-22, 22)]
        for side_mm, distance_mm in zip((-22, 22), distances_mm, strict=True):
            rays = ndimage.gaussian_filter1d(random.standard_normal(180), 1, mode="wrap")
            degrees = np.degrees(np.arctan2(back_mm - 65, left_mm - side_mm)).astype(int) % 180
            plane += rays[degrees] / rays.std() * 500 / (1 + distance_mm / 20)
        hu[index] = np.where(np.minimum(*distances_mm) < 5, 3071, plane.clip(-1024, 2000))
    return replace(case, hu=hu)


def _airless(case: SpoiltScan, name: str, where: NDArray[np.bool_], random: np.random.Generator) -> SpoiltScan:
    """That part of the lung becomes soft tissue, which the catalogue's lungs leave out."""
    lung, hu = case.references[name], case.hu.copy()
    filled = dilated(lung, 2) & where & (hu < 0)
    hu[filled] = random.normal(30, 15, np.count_nonzero(filled))
    return replace(case, hu=hu, references=case.references | {name: lung & ~where})


def opaque_lung(case: SpoiltScan, random: np.random.Generator) -> SpoiltScan:
    """The lower 70% of one lung's volume."""
    name = _LUNGS[random.integers(2)]
    areas = np.count_nonzero(case.references[name], axis=(1, 2))
    return _airless(case, name, (np.cumsum(areas) <= 0.7 * areas.sum())[:, None, None], random)


def tumours(case: SpoiltScan, random: np.random.Generator) -> SpoiltScan:
    """One in the left lung against the heart, and one in the right lung on the diaphragm."""
    left, right = (case.stack.to_patient(_voxels(case, name)) for name in _LUNGS)
    heart_mm = case.stack.to_patient(_voxels(case, "Heart" if "Heart" in case.references else "Ventricle_L").mean(0))
    aim_mm = heart_mm + np.array([0, 0, 15])
    over_the_dome = right[np.linalg.norm(right[:, :2] - right[:, :2].mean(axis=0), axis=1) < 15]
    centres_mm = (
        left[np.linalg.norm(left - aim_mm, axis=1).argmin()] + np.array([15, 0, 0]),
        over_the_dome[over_the_dome[:, 2].argmin()] + np.array([0, 0, 15]),
    )
    for name, centre_mm in zip(_LUNGS, centres_mm, strict=True):
        centre = case.stack.to_index(centre_mm)
        along_mm = case.stack.positions_mm - centre_mm @ case.stack.normal
        where = np.hypot(*_in_plane_mm(case, centre)) ** 2 < (_TUMOUR_MM**2 - along_mm**2)[:, None, None]
        case = _airless(case, name, where, random)
    return case


def small_field(case: SpoiltScan, random: np.random.Generator) -> SpoiltScan:
    """A reconstruction circle of 260 mm, which cuts the chest wall and often the lungs. The rest is scored."""
    middle = _middle(case)
    inside = np.hypot(*_in_plane_mm(case, middle.round())) <= 130
    stack = case.stack
    half = np.floor(130 / np.array(stack.pixel_spacing_mm)).astype(int)
    top, left = np.maximum(middle[1:].round().astype(int) - half, 0)
    bottom, right = np.minimum(middle[1:].round().astype(int) + half + 1, case.hu.shape[1:])
    hu = np.where(inside, case.hu, np.int16(-1000))[:, top:bottom, left:right]
    origins_mm = stack.origins_mm + top * stack.row_step_mm + left * stack.column_step_mm
    seen = {name: part for name, mask in case.references.items() if (part := mask & inside).any()}
    return SpoiltScan(hu, SliceStack(origins_mm, stack.row_step_mm, stack.column_step_mm, *hu.shape[1:]), seen)


DEGRADATIONS: dict[str, Callable[[SpoiltScan, np.random.Generator], SpoiltScan]] = {
    "clean": lambda case, random: case,
    "noise": noisy,
    "thick_slices": thick,
    "metal": metal,
    "collapsed_lung": opaque_lung,
    "tumours": tumours,
    "field_of_view": small_field,
}
