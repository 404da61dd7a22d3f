"""The chest wall: a rind around the outside of one half of the thoracic cavity.

On each plane the cavity is the convex hull of the lung and of the heart's part on that side, held as how far it reaches
in each outward direction. No rind lies in a direction that faces the mediastinum.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from contournode.geometry.grids import Floats, Grid, box_around
from contournode.geometry.volume import Volume
from contournode.pipeline.region import SURE, Region, dilated, holes_in_slices
from contournode.pipeline.shapes.fields import ShapeError, region_from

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
    x_mm, y_mm = (grid.origin_mm[axis] + _SPACING_MM[2 - axis] * np.arange(grid.shape[2 - axis]) for axis in (0, 1))
    sideways_mm = side * (x_mm - spine_mm[0])
    in_lung = lung.field_on(grid)
    in_heart = (heart.field_on(grid) > 0) & (sideways_mm > 0) if heart else np.zeros(grid.shape, bool)
    if not (planes := np.flatnonzero((in_lung > 0).any(axis=(1, 2)))).size:
        raise ShapeError("too little of the lung lies in the scan")

    reach_mm = _reach_mm((in_lung > 0) | in_heart, sideways_mm, y_mm)
    cage_mm = _rib_cage_mm(reach_mm)
    depth_mm = np.full(grid.shape, -SURE, np.float32)
    along_mm = (_OUTWARD[0, :, None, None] * sideways_mm + _OUTWARD[1, :, None, None] * y_mm[:, None]).astype(
        np.float32
    )
    bulge_mm = _RIB_BULGE_MM * dilated(in_lung > 0, 2)
    # Below the diaphragm's dome the rind goes on only where the lung still lines the ribs, or does so just above.
    lined = (reach_mm > cage_mm - _OFF_THE_WALL_MM) & np.isin(np.arange(len(cage_mm)), planes)[:, None] & _IS_OUTWARD
    lined = np.logical_or.accumulate(lined, axis=1) & np.logical_or.accumulate(lined[:, ::-1], axis=1)[:, ::-1]
    lined = ndimage.maximum_filter1d(lined, 2 * int(thickness_mm / _SPACING_MM[0]) + 1, axis=0)
    outer_mm = _expanded_mm(np.where(np.arange(len(cage_mm))[:, None] <= planes[-1], cage_mm, -1e4), thickness_mm)
    for plane in np.flatnonzero(lined.any(axis=1)):
        # Over the apex there is no cavity, and the rind is a cap that ends on all sides.
        ways = slice(0, _OUTWARD_COUNT if plane <= planes[-1] else None)
        past_mm = along_mm[ways] - outer_mm[plane, ways, None, None]
        outside_mm = past_mm.max(axis=0)
        depth_mm[plane] = -outside_mm
        if plane <= planes[-1]:
            past_cage_mm = (along_mm[ways] - cage_mm[plane, ways, None, None]).max(axis=0) + bulge_mm[plane]
            past_lining_mm = outside_mm - past_mm[lined[plane, ways]].max(axis=0)
            depth_mm[plane] = np.minimum.reduce([-outside_mm, past_cage_mm, 4 - 4 * past_lining_mm])

    cord_mm = _course_mm(cord, grid)
    in_front = y_mm[:, None] < cord_mm[:, 1, None, None] - _CORD_TO_VERTEBRAS_FRONT_MM
    front_edge_mm = np.maximum(
        side * (_sternum_x_mm(image, lung, spine_mm) - spine_mm[0]) + _HALF_STERNUM_MM,
        np.where(in_heart.any(axis=(1, 2)), 0, _front_edge_mm(in_lung > 0, sideways_mm, y_mm)),
    )
    front_edge_mm = front_edge_mm[np.arange(len(front_edge_mm)).clip(planes[0], planes[-1])]
    front_edge_mm = ndimage.uniform_filter1d(front_edge_mm, 5)
    back_edge_mm = side * (cord_mm[:, 0] - spine_mm[0]) + _HALF_VERTEBRA_MM
    edge_mm = np.where(in_front, front_edge_mm[:, None, None], back_edge_mm[:, None, None])
    depth_mm = np.minimum.reduce(
        [
            depth_mm,
            (sideways_mm - edge_mm).astype(np.float32),
            -in_lung,
            body.resample(grid, outside=-SURE)[0].cpu().numpy(),
        ]
    )
    for organ in excluded:
        box = box_around(grid, organ.grid.corners_mm())
        depth_mm[box] = np.minimum(depth_mm[box], -organ.field_on(grid, box))
    top = slice(max(planes[-1] - round(_SHOULDER_MM / _SPACING_MM[0]), 0), grid.shape[0])
    shoulder = grid.cropped((top, slice(0, grid.shape[1]), slice(0, grid.shape[2])))
    bones = _shoulder_bones(image, shoulder, in_lung[top] > 0, ribs)
    depth_mm[top] = np.minimum(depth_mm[top], ndimage.uniform_filter(np.where(bones, -SURE, SURE), (1, 3, 3)))
    return region_from(depth_mm, grid).main_pieces(least_share=0.1)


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
    pieces, count = ndimage.label(bone)
    is_large = np.bincount(pieces[bone], minlength=count + 1) * grid.voxel_ml > _LEAST_SHOULDER_BONE_ML
    wider = dilated(is_large[pieces], 1)
    return np.asarray((wider | holes_in_slices(wider)) & ~(of_ribs & ~beside_lung) & ~dilated(lung, 1))


def _reach_mm(mask: NDArray[np.bool_], sideways_mm: Floats, y_mm: Floats) -> NDArray[np.float32]:
    """How far the mask reaches on each plane in each outward direction. Only a row's two ends can reach furthest."""
    ends_mm = [np.where(mask, way * sideways_mm.astype(np.float32), -1e4).max(axis=2) for way in (1, -1)]
    across_mm = np.where(_OUTWARD[0] > 0, ends_mm[0][..., None], ends_mm[1][..., None]) * np.abs(_OUTWARD[0])
    reach_mm = np.where(mask.any(axis=2, keepdims=True), across_mm + y_mm[:, None] * _OUTWARD[1], -1e4).max(axis=1)
    return np.asarray(reach_mm + _SPACING_MM[1] / 4, np.float32)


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
    front_mm, top_mm = lung.points_mm[:, 1].min(), lung.points_mm[:, 2].max()
    ends_mm = [(spine_mm[0], front_mm - 15, lung.centre_mm[2]), (spine_mm[0], front_mm + 35, top_mm - 30)]
    grid = Grid.covering(ends_mm, _SPACING_MM, margin_mm=(_STERNUM_SEARCH_MM, 0, 0))
    dense = image.resample(grid, outside=0)[0].cpu().numpy() > _BONE_HU
    behind_its_front_mm = _SPACING_MM[1] * np.logical_or.accumulate(dense.any(axis=2), axis=1).cumsum(axis=1)
    bone = np.argwhere(dense & (behind_its_front_mm <= _STERNUM_DEPTH_MM)[..., None])  # and not the contrast behind it
    return float(np.median(grid.to_patient(bone)[:, 0]) if len(bone) * grid.voxel_ml > 2 else spine_mm[0])


def _front_edge_mm(lung: NDArray[np.bool_], sideways_mm: Floats, y_mm: Floats) -> Floats:
    """Above the heart, the great vessels lie between the sternum and the lung's front edge."""
    forward_and_inward = np.where(lung, -(y_mm[:, None] + sideways_mm / 2).astype(np.float32), -np.inf)
    edge_mm = sideways_mm[forward_and_inward.max(axis=1).argmax(axis=1)] - _PAST_THE_LUNGS_EDGE_MM
    return np.asarray(edge_mm)
