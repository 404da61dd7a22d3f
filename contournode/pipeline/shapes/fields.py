"""Distances to regions, and regions from distances: what the derived shapes are built from."""

from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.spatial import KDTree

from contournode.geometry.grids import Box, Floats, Grid, box_around, padded
from contournode.pipeline.region import SURE, Region, bounding_box

_PER_MM2 = 4  # squared distances are whole numbers of these parts, which is exact for steps of half a millimetre
_CONTACT_MM = 3
_WIDEST_GAP_MM = 12


class ShapeError(Exception):
    """A shape cannot be built from its sources. The message ends the sentence "It was left out: ..."."""


def region_from(depth_mm: NDArray[np.floating], grid: Grid) -> Region:
    """The region in which the depth is positive."""
    if (box := bounding_box(depth_mm > 0)) is None:
        raise ShapeError("nothing of it lies in the scan")
    return Region(depth_mm[box].clip(-SURE, SURE).astype(np.float32, copy=False), grid.cropped(box))


def axes_mm(grid: Grid, origin_mm: ArrayLike = 0.0) -> list[Floats]:
    """The x, y and z of the voxels' centres from an origin, shaped so that together they broadcast to the grid."""
    first_mm = np.subtract(grid.origin_mm, origin_mm)
    indices = np.indices(grid.shape, sparse=True)
    return [first_mm[axis] + grid.spacing_mm[2 - axis] * indices[2 - axis] for axis in range(3)]


def along_mm(grid: Grid, origin_mm: Floats, direction: Floats) -> Floats:
    """How far each voxel lies from the origin in a direction."""
    return np.asarray(sum(part * axis_mm for part, axis_mm in zip(direction, axes_mm(grid, origin_mm), strict=True)))


def box_reached(grid: Grid, region: Region) -> Box:
    """The block of the grid outside which the region's field says nothing."""
    return box_around(grid, padded(region.grid.corners_mm(), np.array(region.grid.spacing_mm[::-1]) / 2))


def boxes_meet(first: Grid, second: Grid) -> bool:
    (low, *_, high), (other_low, *_, other_high) = first.corners_mm(), second.corners_mm()
    return bool(np.all(low <= other_high) and np.all(other_low <= high))


def distances_mm(mask: NDArray[np.bool_], grid: Grid, reach_mm: float) -> NDArray[np.float32]:
    """From each voxel's centre to the nearest in the mask. One that is over `reach_mm` is given as just over it.

    Within a short reach, trying every shift along each axis in turn is many times quicker than a full transform.
    """
    too_far = int(_PER_MM2 * reach_mm**2) + 1
    squares = ~mask * np.min_scalar_type(2 * too_far).type(too_far)
    for step_mm in grid.spacing_mm:
        least = squares.copy()
        for shift in range(1, int(reach_mm / step_mm) + 1):
            farther = squares + round(_PER_MM2 * (shift * step_mm) ** 2)
            np.minimum(least[shift:], farther[:-shift], out=least[shift:])
            np.minimum(least[:-shift], farther[shift:], out=least[:-shift])
        squares = np.moveaxis(least, 0, -1).copy()  # the next axis comes first, where shifts are quickest
    return np.asarray(np.sqrt(squares / np.float32(_PER_MM2)), np.float32)


def outside_mm(mask: NDArray[np.bool_], grid: Grid, reach_mm: float) -> NDArray[np.float32]:
    """How far, up to a reach, each voxel lies outside the mask's surface, which is half a voxel from the centres."""
    half_mm = float(min(grid.spacing_mm)) / 2
    return distances_mm(mask, grid, reach_mm + half_mm) - half_mm


def outermost(mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """The voxels that have a face on the outside."""
    inner = np.zeros_like(mask)
    inner[1:-1, 1:-1, 1:-1] = (
        (mask[:-2] & mask[2:])[:, 1:-1, 1:-1]
        & (mask[:, :-2] & mask[:, 2:])[1:-1, :, 1:-1]
        & (mask[:, :, :-2] & mask[:, :, 2:])[1:-1, 1:-1]
    )
    return mask & ~inner


def surface_mm(region: Region) -> Floats:
    """The centres of the region's outermost voxels."""
    return voxels_mm(outermost(region.mask), region.grid)


def voxels_mm(mask: NDArray[np.bool_], grid: Grid, every: int = 1) -> Floats:
    """The centres of the mask's voxels."""
    return grid.to_patient(np.column_stack(np.unravel_index(np.flatnonzero(mask)[::every], mask.shape)))


def contact_mm(first: Region, second: Region) -> Floats:
    """Points halfway between two regions, wherever they touch or come nearest to it."""
    first_mm, tree = surface_mm(first), _surface_tree(second)
    # Most pairs touch, and a search with a short reach is far quicker.
    for gap_mm in (max(first.grid.spacing_mm), _WIDEST_GAP_MM):
        apart_mm, nearest = map(
            np.asarray, tree.query(first_mm, distance_upper_bound=min(gap_mm + _CONTACT_MM, _WIDEST_GAP_MM))
        )
        if apart_mm.min() < gap_mm:
            touching = apart_mm <= apart_mm.min() + _CONTACT_MM
            return np.asarray((first_mm[touching] + tree.data[nearest[touching]]) / 2)
    raise ShapeError(f"the structures on either side of it lie over {_WIDEST_GAP_MM} mm apart")


@lru_cache(maxsize=4)  # each ventricle has several openings
def _surface_tree(region: Region) -> KDTree:
    return KDTree(surface_mm(region))
