"""The trachea and the proximal bronchial tree, which overlap above the carina where one label map cannot."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from contournode.geometry.grids import Grid, grid_within
from contournode.geometry.volume import Volume
from contournode.pipeline.region import SURE, Region
from contournode.pipeline.shapes.fields import region_from

_LUMEN_HU = -600
_LEAST_LUMEN_MM2 = 20
_FARTHEST_FROM_LABELS_MM = 10
_ACROSS_THE_SEAM = 3.0


def trachea_to_the_carina(trachea: Region, bronchi: Region, image: Volume, shared_mm: float) -> Region:
    """The bronchi's label holds the last `shared_mm` of the trachea, or less by a clinic's conventions."""
    field, grid = _joined(trachea, bronchi)
    in_bronchi, in_trachea = (np.count_nonzero(part.field_on(grid) > 0, axis=(1, 2)) for part in (bronchi, trachea))
    seam = np.cumsum(in_bronchi - in_trachea).argmax()
    expected_mm = grid.heights_mm[seam] + grid.spacing_mm[0] / 2 - shared_mm
    lumen = (field > 0) & (image.resample(grid, outside=0)[0].cpu().numpy() < _LUMEN_HU)
    # Their walls still touch where the two main bronchi have parted, so the carina is sought in the air.
    near = np.flatnonzero(
        np.abs(grid.heights_mm - expected_mm - shared_mm / 2) <= shared_mm / 2 + _FARTHEST_FROM_LABELS_MM
    )
    is_forked = np.array([_lumens(lumen[plane], grid) > 1 for plane in near], bool)
    forks = near[:-1][is_forked[:-1] & ~is_forked[1:]]
    carina_mm = grid.heights_mm[forks[-1]] + grid.spacing_mm[0] / 2 if len(forks) else expected_mm
    return _on_planes(field, grid, grid.heights_mm > carina_mm, trachea)


def bronchi_with_the_tracheas_end(bronchi: Region, trachea: Region, shared_mm: float) -> Region:
    """Takes a trachea that runs to the carina."""
    field, grid = _joined(trachea, bronchi)
    carina_mm = trachea.limits_mm[0, 2] - grid.spacing_mm[0] / 2
    return _on_planes(field, grid, grid.heights_mm < carina_mm + shared_mm, bronchi)


def _joined(first: Region, second: Region) -> tuple[NDArray[np.float32], Grid]:
    """Each label's field falls to nothing at the other, which would leave a waist there."""
    corners_mm = np.vstack([first.grid.corners_mm(), second.grid.corners_mm()])
    steps = np.ceil(np.ptp(corners_mm, axis=0)[::-1] / first.grid.spacing_mm).astype(int)
    z, y, x = (slice(-more, size + more) for more, size in zip(steps, first.grid.shape, strict=True))
    grid = grid_within(first.grid.cropped((z, y, x)), corners_mm, first.grid.spacing_mm)
    fields = np.array([first.field_on(grid), second.field_on(grid)])
    field = fields.max(axis=0)
    at_the_seam = (field > 0) & (fields.sum(axis=0) > -0.01) & (fields.min(axis=0) > -SURE)
    return np.where(at_the_seam, np.maximum(field, _ACROSS_THE_SEAM), field).astype(np.float32), grid


def _lumens(plane: NDArray[np.bool_], grid: Grid) -> int:
    areas_mm2 = np.bincount(ndimage.label(plane)[0].ravel())[1:] * grid.spacing_mm[1] * grid.spacing_mm[2]
    return int(np.count_nonzero(areas_mm2 >= _LEAST_LUMEN_MM2))


def _on_planes(field: NDArray[np.float32], grid: Grid, kept: NDArray[np.bool_], original: Region) -> Region:
    """A cut end is the grid's own, so that a slice there has the whole section or none."""
    if not (planes := np.flatnonzero(kept)).size:
        return original
    box = slice(planes[0], planes[-1] + 1), slice(0, grid.shape[1]), slice(0, grid.shape[2])
    region = region_from(field[box], grid.cropped(box))
    return replace(original, field=region.field, grid=region.grid)
