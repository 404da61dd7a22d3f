"""The dose around a target: the volume of an isodose, and the greatest dose at a distance."""

import numpy as np
import shapely

from contournode.dose.dvh import voxels_above
from contournode.dose.grids import Dose
from contournode.dose.outlines import Outlines
from contournode.dose.sampling import spread
from contournode.geometry.grids import Floats, padded

_ISODOSE_POINTS = 2**18
_SHELL_POINTS = 2**15
_SURFACE_STEP_MM = 1.5
_NEGLIGIBLE_SHARE = 0.005


def _in_box(corners_mm: Floats, count: int) -> Floats:
    low, high = corners_mm.min(axis=0), corners_mm.max(axis=0)
    return np.asarray(low + spread(count).T * (high - low))


def isodose_ml(dose: Dose, gy: float, body: Outlines | None) -> float | None:
    """The volume of the patient that gets this dose or more. None when it reaches the edge of the dose grid."""
    gy *= 1 - 1e-6  # doses are held in single precision
    hot_mm = voxels_above(dose, gy)
    if not len(hot_mm):
        return 0.0
    voxel_mm = max(max(*grid.stack.pixel_spacing_mm, *grid.stack.thicknesses_mm) for grid in dose.grids)
    beside_mm = (hot_mm + voxel_mm * np.vstack([np.eye(3), -np.eye(3)])[:, None]).reshape(-1, 3)
    unknown_mm = beside_mm[np.isnan(dose.at(beside_mm))]
    if body.contains(unknown_mm).any() if body else len(unknown_mm):
        return None
    box_mm = padded(hot_mm, voxel_mm)
    points_mm = _in_box(box_mm, _ISODOSE_POINTS)
    points_mm = points_mm[dose.at(points_mm) >= gy]
    count = body.contains(points_mm).sum() if body else len(points_mm)
    return float(np.prod(np.ptp(box_mm, axis=0)) * count / _ISODOSE_POINTS / 1000)


def max_gy_beyond(dose: Dose, target: Outlines, distance_mm: float, body: Outlines | None) -> float | None:
    """The greatest dose in the patient this far from the target or further. None when the grid ends nearer."""
    from scipy.spatial import KDTree  # slow to import, and few tables need it

    surface_mm = _surface_mm(target)
    surface = KDTree(surface_mm, balanced_tree=False, compact_nodes=False, leafsize=64)

    def are_beyond(points_mm: Floats, found_mm: Floats) -> Floats:
        points_mm = points_mm[found_mm >= distance_mm - 0.05]
        points_mm = points_mm[~target.contains(points_mm)]
        return points_mm[body.contains(points_mm)] if body else points_mm

    # Each point near the shell is moved onto it, along the line from the nearest point of the target.
    points_mm = _in_box(padded(surface_mm, 1.25 * distance_mm), _SHELL_POINTS)
    found_mm, nearest = map(np.asarray, surface.query(points_mm, distance_upper_bound=1.5 * distance_mm))
    near = np.isfinite(found_mm) & (found_mm >= distance_mm)
    feet_mm = surface_mm[nearest[near]]
    shell_mm = feet_mm + (points_mm[near] - feet_mm) * (distance_mm / found_mm[near, None])
    gy = dose.at(are_beyond(shell_mm, np.full(len(shell_mm), distance_mm)))
    if not len(gy) or np.isnan(gy).mean() > _NEGLIGIBLE_SHARE:
        return None
    on_shell_gy = float(np.nanmax(gy))
    hotter_mm = voxels_above(dose, on_shell_gy)
    hotter_mm = are_beyond(hotter_mm, np.asarray(surface.query(hotter_mm, distance_upper_bound=distance_mm)[0]))
    return float(dose.at(hotter_mm).max(initial=on_shell_gy))


def _surface_mm(target: Outlines) -> Floats:
    """Points on the outlines, and on what each plane has that its neighbour lacks. An end reaches its slab's face."""
    slabs, shapes, found = target.slabs, target.shapes, []
    for plane, shape in enumerate(shapes):
        if shape.is_empty:
            continue
        rim = shapely.get_coordinates(shapely.segmentize(shape.simplify(0.05), _SURFACE_STEP_MM))
        low, high = np.reshape(shape.bounds, (2, 2))
        x, y = np.mgrid[low[0] : high[0] : _SURFACE_STEP_MM, low[1] : high[1] : _SURFACE_STEP_MM].reshape(2, -1)
        inner = np.column_stack([x, y])[shapely.contains_xy(shape, x, y)]
        layers = [(rim, slabs.heights_mm[plane])]
        for face_mm, way in ((slabs.bottoms_mm[plane], -1), (slabs.tops_mm[plane], 1)):
            (other,) = slabs.holding(np.array([face_mm + 0.01 * way]))
            if other < 0:
                layers.append((np.vstack([rim, inner]), face_mm))
            else:
                layers.append((inner[~shapely.contains_xy(shapes[other], *inner.T)], slabs.heights_mm[plane]))
        found += [np.column_stack([points, np.full(len(points), height_mm)]) for points, height_mm in layers]
    return np.asarray(np.concatenate(found) @ target.axes)
