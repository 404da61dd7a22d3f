"""The chest wall: a rind around the outside of one half of the thoracic cavity.

On each plane the cavity is the convex hull of the lung and of the heart's part on that side, held as how far it reaches
in each outward direction. No rind lies in a direction that faces the mediastinum.
"""

from collections.abc import Iterable
from functools import reduce

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from contournode.geometry.grids import Floats, Grid, box_around
from contournode.geometry.volume import Volume
from contournode.pipeline.pieces import Pieces
from contournode.pipeline.region import SURE, Region, bounding_box, dilated, holes_in_slices
from contournode.pipeline.shapes.fields import ShapeError, axes_mm, region_from

_SPACING_MM = (3.0, 2.0, 2.0)
_ANGLES = np.radians(np.r_[np.arange(-7.5, 226, 7.5), np.arange(240, 350, 15)])
_OUTWARD_COUNT = 32  # these run from the front, round the side, to the vertebra; the rest face the mediastinum
_IS_OUTWARD = np.arange(len(_ANGLES)) < _OUTWARD_COUNT
_OUTWARD = np.stack([np.sin(_ANGLES), -np.cos(_ANGLES)]).astype(np.float32)  # (sideways, backwards) of each
_HALF_STERNUM_MM = 15
_HALF_VERTEBRA_MM = 20
_CORD_TO_VERTEBRAS_FRONT_MM = 50
_STERNUM_SEARCH_MM = 35
_STERNUM_DEPTH_MM = 10
_BONE_HU, _THIN_CORTEX_HU = 150, 120
_LEAST_SHOULDER_BONE_ML = 2
_SHOULDER_MM = 70  # below the apex
_RIB_BULGE_MM = 5  # into the lung, and so into its hull
_MOST_NARROWING = 0.25  # of the rib cage, in mm for each mm towards the feet
_OFF_THE_WALL_MM = 3
_PAST_THE_LUNGS_EDGE_MM = 8
_SPARE_LOGITS = 0.5  # about 0.1 mm, since the lung is traced on finer voxels than the rind


def chest_wall(
    lung: Region,
    cord: Region,
    heart: Region | None,
    ribs: Region | None,
    body: Volume,
    image: Volume,
    excluded: Iterable[Region] = (),
    thickness_mm: float = 20,
) -> Region:
    """From the sternum's edge to the vertebra, over the apex and past the base, and within the body's signed field."""
    spine_mm = cord.centre_mm
    side = np.sign(lung.centre_mm[0] - spine_mm[0])
    corners_mm = np.vstack([part.grid.corners_mm() for part in (lung, heart) if part])
    corners_mm[:, 0] = spine_mm[0] + side * np.maximum(side * (corners_mm[:, 0] - spine_mm[0]), 0)
    corners_mm[:, 2] = corners_mm[:, 2].clip(*lung.grid.heights_mm[[0, -1]])
    grid = Grid.covering(corners_mm, _SPACING_MM, margin_mm=(thickness_mm + 4, thickness_mm + 4, thickness_mm))
    x_mm, y_mm, _ = (axis_mm.ravel() for axis_mm in axes_mm(grid, spine_mm))
    sideways_mm = side * x_mm
    in_lung = lung.field_on(grid)
    is_lung = in_lung > 0
    in_heart = (heart.field_on(grid) > 0) & (sideways_mm > 0) if heart else np.zeros(grid.shape, bool)
    if not (planes := np.flatnonzero(is_lung.any(axis=(1, 2)))).size:
        raise ShapeError("too little of the lung lies in the scan")

    cord_mm = _course_mm(cord, grid) - spine_mm[:2]
    in_front = y_mm[:, None] < cord_mm[:, 1, None, None] - _CORD_TO_VERTEBRAS_FRONT_MM
    front_edge_mm = np.maximum(
        side * (_sternum_x_mm(image, lung, spine_mm) - spine_mm[0]) + _HALF_STERNUM_MM,
        np.where(in_heart.any(axis=(1, 2)), 0, _front_edge_mm(is_lung, sideways_mm, y_mm)),
    )
    front_edge_mm = front_edge_mm[np.arange(len(front_edge_mm)).clip(planes[0], planes[-1])]
    front_edge_mm = ndimage.uniform_filter1d(front_edge_mm, 5)
    back_edge_mm = side * cord_mm[:, 0] + _HALF_VERTEBRA_MM
    edge_mm = np.where(in_front, front_edge_mm[:, None, None], back_edge_mm[:, None, None])
    depth_mm = np.subtract(sideways_mm, edge_mm, dtype=np.float32)
    np.minimum(depth_mm, -_SPARE_LOGITS - in_lung, out=depth_mm)
    np.minimum(depth_mm, body.resample(grid, outside=-SURE)[0].cpu().numpy(), out=depth_mm)
    for organ in excluded:
        box = box_around(grid, organ.grid.corners_mm())
        depth_mm[box] = np.minimum(depth_mm[box], -organ.field_on(grid, box))
    reach_mm = _reach_mm(is_lung | in_heart, sideways_mm, y_mm)
    _keep_the_rind(depth_mm, reach_mm, is_lung, np.stack(np.meshgrid(sideways_mm, y_mm)), thickness_mm)
    top = slice(max(planes[-1] - round(_SHOULDER_MM / _SPACING_MM[0]), 0), grid.shape[0])
    shoulder = grid.cropped((top, slice(0, grid.shape[1]), slice(0, grid.shape[2])))
    bones = _shoulder_bones(image, shoulder, is_lung[top], ribs)
    if around := bounding_box(bones):
        in_bones = ndimage.uniform_filter(np.where(bones[around], SURE, -SURE), (1, 3, 3))
        depth_mm[top][around] = np.minimum(depth_mm[top][around], -in_bones)
    return region_from(depth_mm, grid).main_pieces(least_share=0.1)


def _keep_the_rind(
    depth_mm: NDArray[np.float32],
    reach_mm: NDArray[np.float32],
    lung: NDArray[np.bool_],
    pixels_mm: Floats,
    thickness_mm: float,
) -> None:
    """Lower the depth of all that is not between the rib cage and its margin. Pixels are (sideways, backwards)."""
    cage_mm, has_lung = _rib_cage_mm(reach_mm), np.asarray(lung.any(axis=(1, 2)))
    apex = np.flatnonzero(has_lung)[-1]
    # Below the diaphragm's dome the rind goes on only where the lung still lines the ribs, or does so just above.
    lined = (reach_mm > cage_mm - _OFF_THE_WALL_MM) & has_lung[:, None] & _IS_OUTWARD
    lined = np.logical_or.accumulate(lined, axis=1) & np.logical_or.accumulate(lined[:, ::-1], axis=1)[:, ::-1]
    lined = ndimage.maximum_filter1d(lined, 2 * int(thickness_mm / _SPACING_MM[0]) + 1, axis=0)
    outer_mm = _expanded_mm(np.where(np.arange(len(cage_mm))[:, None] <= apex, cage_mm, -1e4), thickness_mm)
    by_lung = dilated(lung, 2).reshape(len(lung), -1)
    flat_mm = pixels_mm.reshape(2, -1).astype(np.float32)
    depth_mm[~lined.any(axis=1)] = -SURE
    for plane in np.flatnonzero(lined.any(axis=1)):
        own_mm = depth_mm[plane]
        left = np.flatnonzero(own_mm > -SURE)  # most of a plane is ruled out already
        # Over the apex there is no cavity, and the rind is a cap that ends on all sides.
        ways = slice(0, _OUTWARD_COUNT if plane <= apex else None)
        along_mm = _OUTWARD.T[ways] @ flat_mm.take(left, axis=1)
        past_mm = along_mm - outer_mm[plane, ways, None]
        outside_mm = past_mm.max(axis=0)
        limits_mm = [own_mm.take(left), -outside_mm]
        if plane <= apex:
            past_cage_mm = (along_mm - cage_mm[plane, ways, None]).max(axis=0) + _RIB_BULGE_MM * by_lung[plane, left]
            past_lining_mm = 0 if lined[plane, ways].all() else outside_mm - past_mm[lined[plane, ways]].max(axis=0)
            limits_mm += [past_cage_mm, 4 - 4 * past_lining_mm]
        own_mm.put(left, reduce(np.minimum, limits_mm))


def _expanded_mm(reach_mm: NDArray[np.floating], by_mm: float) -> NDArray[np.float32]:
    """The reach of the same shape with a margin in three dimensions."""
    apart_mm = _SPACING_MM[0] * np.subtract.outer(np.arange(len(reach_mm)), np.arange(len(reach_mm)))
    across_mm = np.where(np.abs(apart_mm) < by_mm, np.sqrt((by_mm**2 - apart_mm**2).clip(0)), -1e4)
    return np.asarray((reach_mm + across_mm[..., None]).max(axis=1), np.float32)


def _shoulder_bones(image: Volume, grid: Grid, lung: NDArray[np.bool_], ribs: Region | None) -> NDArray[np.bool_]:
    """The clavicle and the scapula, with their marrow: bone that is no rib, and goes on outside the lung's rind."""
    beside_lung = dilated(lung, 2, 1) if ribs else dilated(lung, 6, 4)
    of_ribs = dilated(ribs.field_on(grid) > 0, 1, 1) | beside_lung if ribs else beside_lung
    bone = (image.resample(grid, outside=0)[0].cpu().numpy() > _THIN_CORTEX_HU) & ~of_ribs
    pieces = Pieces(bone)
    wider = dilated(pieces.painted(pieces.sizes * grid.voxel_ml > _LEAST_SHOULDER_BONE_ML), 1)
    return np.asarray((wider | holes_in_slices(wider)) & ~(of_ribs & ~beside_lung) & ~dilated(lung, 1))


def _reach_mm(mask: NDArray[np.bool_], sideways_mm: Floats, y_mm: Floats) -> NDArray[np.float32]:
    """How far the mask reaches on each plane in each outward direction. Only a column's ends can reach furthest."""
    front_mm, back_mm = _first_mm(mask, y_mm), _first_mm(mask[:, ::-1], y_mm[::-1])
    ends_mm = np.where(_OUTWARD[1, :, None] > 0, back_mm[:, None], front_mm[:, None])
    along_mm = _OUTWARD[0, :, None] * sideways_mm + _OUTWARD[1, :, None] * ends_mm
    return np.asarray(np.fmax.reduce(along_mm, axis=2, initial=-1e4) + _SPACING_MM[1] / 4, np.float32)


def _first_mm(mask: NDArray[np.bool_], y_mm: Floats) -> Floats:
    """The y of each column's first voxel on each plane, or NaN."""
    from_the_end = (mask * np.arange(len(y_mm), 0, -1, dtype=np.uint16)[:, None]).max(axis=1)
    return np.asarray(np.append(y_mm, np.nan)[len(y_mm) - from_the_end])


def _rib_cage_mm(reach_mm: NDArray[np.float32]) -> NDArray[np.float32]:
    """The ribs go on down where the lung gives way to the liver or the spleen, which so count as within the cavity."""
    narrowing_mm = _MOST_NARROWING * _SPACING_MM[0] * np.arange(len(reach_mm), dtype=np.float32)[:, None]
    return np.asarray(np.maximum.accumulate((reach_mm - narrowing_mm)[::-1])[::-1] + narrowing_mm)


def _course_mm(cord: Region, grid: Grid) -> Floats:
    """The cord's (x, y) on each of the grid's planes, carried straight on past its ends."""
    heights_mm, plane = np.unique(cord.points_mm[:, 2], return_inverse=True)
    centres_mm = (np.bincount(plane, cord.points_mm[:, axis]) / np.bincount(plane) for axis in (0, 1))
    return np.column_stack([np.interp(grid.heights_mm, heights_mm, axis) for axis in centres_mm])


def _sternum_x_mm(image: Volume, lung: Region, spine_mm: Floats) -> float:
    """The middle of the bone before the lung's upper half. In a patient who lies rolled it is not over the spine."""
    (_, front_mm, _), (_, _, top_mm) = lung.limits_mm
    ends_mm = [(spine_mm[0], front_mm - 15, lung.centre_mm[2]), (spine_mm[0], front_mm + 35, top_mm - 30)]
    grid = Grid.covering(ends_mm, _SPACING_MM, margin_mm=(_STERNUM_SEARCH_MM, 0, 0))
    dense = image.resample(grid, outside=0)[0].cpu().numpy() > _BONE_HU
    behind_its_front_mm = _SPACING_MM[1] * np.logical_or.accumulate(dense.any(axis=2), axis=1).cumsum(axis=1)
    bone = np.argwhere(dense & (behind_its_front_mm <= _STERNUM_DEPTH_MM)[..., None])  # and not the contrast behind it
    return float(np.median(grid.to_patient(bone)[:, 0]) if len(bone) * grid.voxel_ml > 2 else spine_mm[0])


def _front_edge_mm(lung: NDArray[np.bool_], sideways_mm: Floats, y_mm: Floats) -> Floats:
    """Above the heart, the great vessels lie between the sternum and the lung's front edge."""
    forward_and_inward = np.nan_to_num(-(_first_mm(lung, y_mm) + sideways_mm / 2).round(3), nan=-np.inf)
    return np.asarray(sideways_mm[forward_and_inward.argmax(axis=1)] - _PAST_THE_LUNGS_EDGE_MM)
