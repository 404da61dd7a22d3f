"""The heart as one smooth shape that holds its chambers, and ends on one plane."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.spatial import ConvexHull

from contournode.geometry.grids import Grid, box_around
from contournode.pipeline.pieces import Pieces
from contournode.pipeline.region import IN_SLICE, SURE, Region, eroded
from contournode.pipeline.shapes.fields import axes_mm, box_reached

# Of each chamber. The rest is an appendage's tip or the left atrium's roof, which rise beside the great vessels.
_HELD_SHARE = 0.91
_MOST_RAISED_MM = 12
_WRAPPED_MM = 15  # below the top, the network's outline may cut through a vessel
_TRUNK_MM = 25  # how far behind the aorta's middle the pulmonary trunk divides
_PERICARDIUM_MM = 1.5
_SMOOTHING_MM = 2.5
_LEAST_PIECE_MM2 = 100
_LEAST_TOP_SHARE = 0.3  # of the widest plane
_MOST_SHRINKING = 0.07  # of a plane's area, for each mm towards the head


def with_a_flat_top(heart: Region) -> Region:
    """Without the great vessels to go by, end on the last plane before the network tails off."""
    areas = heart.mask.sum(axis=(1, 2))
    is_full = areas >= np.maximum(
        _LEAST_TOP_SHARE * areas.max(), np.roll(areas, 1) * (1 - _MOST_SHRINKING * heart.grid.spacing_mm[0])
    )
    is_full[areas.argmax()] = True
    # A field that fell off towards the top would shrink a slice that lies between two planes, so the grid ends there.
    kept = np.s_[: np.flatnonzero(is_full)[-1] + 1, :, :]
    field = heart.field[kept]
    flat = replace(heart, field=field, grid=replace(heart.grid, shape=(len(field), *heart.grid.shape[1:])))
    return _solid(flat)


def around_the_chambers(
    heart: Region, chambers: Sequence[Region], roots: Sequence[Region] = (), avoided: Iterable[Region] = ()
) -> Region:
    """The outline takes in the chambers, and the flat top rises if it would cut much off one of them.

    The top is wrapped round the great vessels' `roots`. It grows into nothing `avoided`, except to hold a chamber.
    """
    flat, step_mm = with_a_flat_top(heart), heart.grid.spacing_mm[0]
    top_mm = flat.limits_mm[1, 2]
    roof_mm = max(np.quantile(chamber.points_mm[:, 2], _HELD_SHARE) for chamber in chambers)
    raised = round(np.clip(roof_mm - top_mm, 0, _MOST_RAISED_MM) / step_mm)
    grid = _grid_up_to(top_mm + raised * step_mm, flat, [*chambers, *roots])
    field = flat.field_on(grid)
    for plane in range(len(field) - raised, len(field)):
        field[plane] = (field[plane - 1] + ndimage.minimum_filter(field[plane - 1], 3)) / 2
    first = max(len(field) - raised - round(_WRAPPED_MM / step_mm), 0)
    top = (slice(first, len(field)), slice(0, grid.shape[1]), slice(0, grid.shape[2]))
    wrapped = np.logical_or.reduce([part.field_on(grid, top) > 0 for part in (*chambers, *roots)])
    field[top] = np.maximum(field[top], [_convex_field(plane, grid) for plane in wrapped])
    for organ in avoided:
        field[top] = np.minimum(field[top], -organ.field_on(grid, top))
    in_chambers = np.full(grid.shape, -SURE, np.float32)
    for chamber in chambers:
        box = box_around(grid, chamber.grid.corners_mm())
        in_chambers[box] = np.maximum(in_chambers[box], chamber.field_on(grid, box))
    # Fields of different networks lie on different voxels, so a chamber is held with a little to spare.
    held = np.where(in_chambers > -SURE, in_chambers + 1, -SURE).clip(max=SURE)
    sigma = (0, *(_SMOOTHING_MM / np.array(grid.spacing_mm[1:])))
    smooth = ndimage.gaussian_filter(np.maximum(field, held), sigma, mode="nearest")
    return _solid(replace(heart, field=np.maximum(smooth, held), grid=grid))


def pulmonary_trunk(artery: Region, aorta: Region) -> Region | None:
    """The part that lies in the pericardium; the branches run behind the aorta."""
    aorta_mm = aorta.points_mm[aorta.points_mm[:, 2] >= aorta.centre_mm[2]].mean(axis=0)
    left_mm, back_mm, _ = axes_mm(artery.grid, aorta_mm)
    return artery.keeping(np.broadcast_to(back_mm < left_mm.clip(max=_TRUNK_MM), artery.grid.shape))


def without(region: Region, other: Region) -> Region:
    """The region less the other, as the esophagus less the left atrium, with a little to spare."""
    box, field = box_reached(region.grid, other), region.field.copy()
    inside = other.field_on(region.grid, box)
    field[box] = np.minimum(field[box], np.where(inside > -SURE, -inside - 1, SURE))
    return replace(region, field=field)


def _solid(heart: Region) -> Region:
    """One piece, with no hole and no speck on any plane."""
    pieces = Pieces(heart.mask, IN_SLICE)
    areas_mm2 = pieces.sizes * np.prod(heart.grid.spacing_mm[1:])
    kept = heart.keeping(pieces.painted(areas_mm2 >= min(_LEAST_PIECE_MM2, areas_mm2.max())))
    assert kept is not None
    return kept.main_pieces(least_share=1).filled()


def _grid_up_to(top_mm: float, heart: Region, held: Sequence[Region]) -> Grid:
    """The heart's own voxels, with the highest at the top. A slice so has all the heart or none."""
    indices = heart.grid.to_index(np.vstack([part.grid.corners_mm() for part in (heart, *held)]))
    first, last = np.floor(indices.min(axis=0)).astype(int) - 1, np.ceil(indices.max(axis=0)).astype(int) + 2
    top = round((top_mm - heart.grid.origin_mm[2]) / heart.grid.spacing_mm[0])
    return heart.grid.cropped((slice(first[0], top + 1), slice(first[1], last[1]), slice(first[2], last[2])))


def _convex_field(held: NDArray[np.bool_], grid: Grid) -> NDArray[np.float32]:
    """The signed field of the convex outline around one plane's structures."""
    if not (core := eroded(held[None])[0]).any():
        return np.full(held.shape, -SURE, np.float32)
    sides = ConvexHull(np.argwhere(held & ~core) * grid.spacing_mm[1:], qhull_options="QJ").equations
    x_mm, y_mm, _ = axes_mm(grid, grid.origin_mm)
    backwards, leftwards, offsets_mm = sides.T[..., None, None]
    past_mm = (backwards * y_mm + offsets_mm + leftwards * x_mm).max(axis=0)
    return np.asarray((2 * (_PERICARDIUM_MM - past_mm)).clip(-SURE, SURE), np.float32)
