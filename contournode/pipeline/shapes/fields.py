"""Distances to regions, and regions from distances: what the derived shapes are built from."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.spatial import KDTree

from contournode.geometry.grids import Floats, Grid
from contournode.pipeline.region import SURE, Region, bounding_box

_CONTACT_MM = 3
_WIDEST_GAP_MM = 12


class ShapeError(Exception):
    """A shape cannot be built from its sources. The message ends the sentence "It was left out: ..."."""


def region_from(depth_mm: NDArray[np.floating], grid: Grid) -> Region:
    """The region in which the depth is positive."""
    if (box := bounding_box(depth_mm > 0)) is None:
        raise ShapeError("nothing of it lies in the scan")
    return Region(depth_mm[box].clip(-SURE, SURE).astype(np.float32), grid.cropped(box))


def centres_mm(grid: Grid) -> Floats:
    """Each voxel's centre, as (slices, rows, columns, 3)."""
    return grid.to_patient(np.moveaxis(np.indices(grid.shape), 0, -1))


def outside_mm(mask: NDArray[np.bool_], grid: Grid) -> Floats:
    """How far each voxel lies outside the mask's surface, which is half a voxel from the centres; negative within."""
    if not mask.any():
        return np.full(mask.shape, np.inf)
    return np.asarray(ndimage.distance_transform_edt(~mask, grid.spacing_mm) - min(grid.spacing_mm) / 2)


def surface_mm(region: Region) -> Floats:
    """The centres of the region's outermost voxels."""
    return region.grid.to_patient(np.argwhere(region.mask & ~ndimage.binary_erosion(region.mask)))


def contact_mm(first: Region, second: Region) -> Floats:
    """Points halfway between two regions, wherever they touch or come nearest to it."""
    first_mm, second_mm = surface_mm(first), surface_mm(second)
    apart_mm, nearest = map(np.asarray, KDTree(second_mm).query(first_mm, distance_upper_bound=_WIDEST_GAP_MM))
    if np.isinf(apart_mm).all():
        raise ShapeError(f"the structures on either side of it lie over {_WIDEST_GAP_MM} mm apart")
    touching = apart_mm <= apart_mm.min() + _CONTACT_MM
    return np.asarray((first_mm[touching] + second_mm[nearest[touching]]) / 2)
