"""How well two masks on one stack agree, in patient millimetres.

A mask's surface is the outer faces of its voxels. Each face counts by its area and each voxel by its volume, so
uneven pixels and an uneven slice pitch bias nothing.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from contournode.cores import thread_count
from contournode.geometry.grids import Box, Floats, SliceStack, whole

Mask = NDArray[np.bool_]

DEFAULT_TOLERANCE_MM = 2.0
_ROUNDING_MM = 1e-6


@dataclass(frozen=True)
class Agreement:
    """A value is None where it has no meaning: distances to an empty mask, and overlaps of two."""

    reference_ml: float
    test_ml: float
    tolerance_mm: float  # for the surface Dice and the added path
    dice: float | None = None
    surface_dice: float | None = None
    hd_mm: float | None = None
    hd95_mm: float | None = None  # the larger of the two directions' 95th percentiles
    mda_mm: float | None = None  # the mean of the two directions' means
    shift_x_mm: float | None = None  # of the test's centroid from the reference's: to the left, back and head
    shift_y_mm: float | None = None
    shift_z_mm: float | None = None
    added_path_mm: float = 0.0  # the reference's outline that is not within tolerance of the test's on that slice


@dataclass(frozen=True, eq=False)
class _Surface:
    is_apart: Mask  # the faces that the other mask lacks. Only those need a search, and a corrected contour has few
    centres_mm: Floats
    areas_mm2: Floats
    slice_indices: Floats  # whole for a face within a slice, and halfway for one between slices
    outline_mm: Floats  # the face's length within its slice, and zero for one between slices


def measure(
    reference: Mask,
    test: Mask,
    stack: SliceStack,
    box: Box | None = None,
    *,
    tolerance_mm: float = DEFAULT_TOLERANCE_MM,
) -> Agreement:
    """The masks fill the whole stack, or else that box of it."""
    box = box or whole(stack.shape)
    if not reference.shape == test.shape == tuple(axis.stop - axis.start for axis in box):
        raise ValueError("Both masks must have the stack's shape.")
    reference, test, start = _cropped(reference, test, box)
    voxel_ml = stack.thicknesses_mm[start[0] : start[0] + len(test)] * np.prod(stack.pixel_spacing_mm) / 1000
    reference_ml, test_ml, shared_ml = (
        float([np.count_nonzero(plane) for plane in mask] @ voxel_ml) for mask in (reference, test, reference & test)
    )
    if not reference_ml and not test_ml:
        return Agreement(0.0, 0.0, tolerance_mm)
    faces = [[np.diff(mask, axis=axis, prepend=False, append=False) for axis in range(3)] for mask in (reference, test)]
    wanted, drawn = _surface(faces[0], faces[1], start, stack), _surface(faces[1], faces[0], start, stack)
    if not reference_ml or not test_ml:
        added_path_mm = float(wanted.outline_mm.sum())
        return Agreement(reference_ml, test_ml, tolerance_mm, dice=0.0, surface_dice=0.0, added_path_mm=added_path_mm)

    (to_drawn_mm, nearest_slices), (to_wanted_mm, _) = _nearest(wanted, drawn), _nearest(drawn, wanted)
    directions = [(to_drawn_mm, wanted.areas_mm2), (to_wanted_mm, drawn.areas_mm2)]
    close_mm2 = sum(areas[distances <= tolerance_mm + _ROUNDING_MM].sum() for distances, areas in directions)
    x, y, z = _centroid_mm(test, start, stack, voxel_ml) - _centroid_mm(reference, start, stack, voxel_ml)
    return Agreement(
        reference_ml,
        test_ml,
        tolerance_mm,
        dice=2 * shared_ml / (reference_ml + test_ml),
        surface_dice=float(close_mm2 / (wanted.areas_mm2.sum() + drawn.areas_mm2.sum())),
        hd_mm=max(float(distances.max()) for distances, _ in directions),
        hd95_mm=max(
            float(np.quantile(distances, 0.95, weights=areas, method="inverted_cdf")) for distances, areas in directions
        ),
        mda_mm=sum(float(np.average(distances, weights=areas)) for distances, areas in directions) / 2,
        shift_x_mm=float(x),
        shift_y_mm=float(y),
        shift_z_mm=float(z),
        added_path_mm=_added_path_mm(wanted, drawn, to_drawn_mm, nearest_slices, tolerance_mm),
    )


def within_reference_ends(reference: Mask, test: Mask, stack: SliceStack, *, inset_mm: float) -> tuple[Mask, Mask]:
    """Keep both masks to the slices `inset_mm` or more inside the reference's first and last.

    This is for the cord and the esophagus, which run on past where anyone stops drawing them.
    """
    drawn_mm = stack.positions_mm[reference.any(axis=(1, 2))]
    depth_mm = np.minimum(
        stack.positions_mm - drawn_mm.min(initial=np.inf), drawn_mm.max(initial=-np.inf) - stack.positions_mm
    )
    kept = (depth_mm >= inset_mm - _ROUNDING_MM)[:, None, None]
    return reference & kept, test & kept


def _cropped(reference: Mask, test: Mask, within: Box) -> tuple[Mask, Mask, list[int]]:
    in_slices = reference.any(axis=(1, 2)) | test.any(axis=(1, 2))
    plane = np.asarray(reference[in_slices].any(axis=0) | test[in_slices].any(axis=0))
    used = [np.flatnonzero(line) for line in (in_slices, plane.any(axis=1), plane.any(axis=0))]
    box = tuple(slice(line[0], line[-1] + 1) if len(line) else slice(0, 0) for line in used)
    return (
        reference[box].copy(),
        test[box].copy(),
        [outer.start + own.start for outer, own in zip(within, box, strict=True)],
    )


def _surface(own: list[Mask], other: list[Mask], start: list[int], stack: SliceStack) -> _Surface:
    """From where each of the two masks changes, along each axis."""
    row_mm, column_mm = stack.pixel_spacing_mm
    is_apart, indices, areas_mm2, outline_mm = [], [], [], []
    for axis, length_mm in enumerate((0, column_mm, row_mm)):
        found = np.flatnonzero(own[axis])  # many times quicker than np.argwhere
        faces = np.column_stack(np.unravel_index(found, own[axis].shape)) + start
        is_apart.append(~other[axis].take(found))
        indices.append(faces - 0.5 * np.eye(3)[axis])
        outline_mm.append(np.full(len(faces), length_mm))
        areas_mm2.append(
            length_mm * stack.thicknesses_mm[faces[:, 0]] if axis else np.full(len(faces), row_mm * column_mm)
        )
    centres = np.concatenate(indices)
    return _Surface(
        np.concatenate(is_apart),
        stack.to_patient(centres),
        np.concatenate(areas_mm2),
        centres[:, 0],
        np.concatenate(outline_mm),
    )


def _search(points_mm: Floats, targets_mm: Floats, *, up_to_mm: float = np.inf) -> tuple[Floats, NDArray[np.intp]]:
    """For each point, the distance to the nearest target, and which that is."""
    if not len(points_mm):
        return np.zeros(0), np.zeros(0, np.intp)
    tree = KDTree(targets_mm, leafsize=32, compact_nodes=False, balanced_tree=False)
    distances_mm, found = tree.query(points_mm, distance_upper_bound=up_to_mm, workers=thread_count())
    return np.asarray(distances_mm), np.asarray(found)


def _nearest(source: _Surface, target: _Surface) -> tuple[Floats, Floats]:
    """For each of the source's faces, the distance to the target's nearest, and the slice index of that."""
    distances_mm, slice_indices = np.zeros(len(source.is_apart)), source.slice_indices.copy()
    distances_mm[source.is_apart], found = _search(source.centres_mm[source.is_apart], target.centres_mm)
    slice_indices[source.is_apart] = target.slice_indices[found]
    return distances_mm, slice_indices


def _added_path_mm(
    wanted: _Surface, drawn: _Surface, distances_mm: Floats, nearest_slices: Floats, tolerance_mm: float
) -> float:
    """The nearest face settles it, unless that is within tolerance but off the slice."""
    is_added = distances_mm > tolerance_mm + _ROUNDING_MM
    is_asked = (wanted.outline_mm > 0) & ~is_added & (nearest_slices != wanted.slice_indices)
    # A fourth coordinate sets the slices further apart than the tolerance, so one search stays within each slice.
    points, targets = (
        np.column_stack([surface.centres_mm[is_used], surface.slice_indices[is_used] * (tolerance_mm + 1)])
        for surface, is_used in ((wanted, is_asked), (drawn, drawn.outline_mm > 0))
    )
    is_added[is_asked] = np.isinf(_search(points, targets, up_to_mm=tolerance_mm + _ROUNDING_MM)[0])
    return float(wanted.outline_mm[is_added].sum())


def _centroid_mm(mask: Mask, start: list[int], stack: SliceStack, voxel_ml: Floats) -> Floats:
    by_row, by_column = (mask.view(np.uint8).sum(axis, dtype=np.uint16).astype(int) for axis in (2, 1))
    counts = by_row.sum(axis=1)
    means = [line @ np.arange(line.shape[1]) / np.maximum(counts, 1) for line in (by_row, by_column)]
    centres_mm = stack.to_patient(np.column_stack([np.arange(len(mask)), *means]) + start)
    return np.asarray(np.average(centres_mm, axis=0, weights=counts * voxel_ml))
