"""Signed fields to polygons on the scan's own slices."""

from collections.abc import Sequence

import numpy as np
import shapely
from numpy.typing import NDArray

from contournode.geometry.contours import Contour, rings_by_slice
from contournode.geometry.grids import Box, Floats, SliceStack, box_around, map_axes, whole, widened
from contournode.geometry.polygons import shape_of
from contournode.geometry.tracing import Samples, trace_samples
from contournode.geometry.volume import Volume
from contournode.pipeline.cropping import past_the_circle_mm
from contournode.pipeline.region import SURE

_END_REACH_MM = 4  # networks tail off just short of a scan's end
_VOXELS_AT_ONCE = 2**21  # tracing holds several copies, and a lung in thin, fine slices has 60 million
_SPECK_MM2 = 1  # so that fine pixels give no more specks than usual ones
_CLEARANCE_PIXELS = 0.04  # more than writing the coordinates rounds away


def trace_field(field: NDArray[np.float32], box: Box, stack: SliceStack) -> tuple[Contour, ...]:
    """Trace a field that is given on a block of the stack's voxels."""
    return trace_samples(field, box[0].start, _at_pixels(box[1]), _at_pixels(box[2]), stack, least_mm2=_SPECK_MM2)


def trace_resampled(field: Volume, stack: SliceStack) -> tuple[Contour, ...]:
    """Trace a field that has voxels of its own. If its rows run along the scan's, only its slices are interpolated."""
    box = box_around(stack, field.lattice.corners_mm())
    if axes := map_axes(stack, around := widened(box, (0, 1, 1), stack.shape), field.lattice):
        rows, columns = (_at_voxels(axes[axis][1], field.lattice.shape[axes[axis][0]], around[axis]) for axis in (1, 2))
    else:
        rows, columns = map(_at_pixels, box[1:])
    if not rows.count or not columns.count:
        return ()
    sampled = SliceStack(
        stack.to_patient([(index, rows.first, columns.first) for index in range(stack.shape[0])]),
        stack.row_step_mm * rows.step,
        stack.column_step_mm * columns.step,
        rows.count,
        columns.count,
    )
    slices_at_once = max(_VOXELS_AT_ONCE // (rows.count * columns.count), 1)
    contours: list[Contour] = []
    for first in range(box[0].start, box[0].stop, slices_at_once):
        slab = slice(first, min(first + slices_at_once, box[0].stop)), *whole(sampled.shape)[1:]
        heights = field.resample(sampled, box=slab, outside=-SURE)[0].numpy()
        contours += trace_samples(heights, first, rows, columns, stack, least_mm2=_SPECK_MM2)
    return tuple(contours)


def _at_pixels(span: slice) -> Samples:
    return Samples(span.start, 1, span.stop - span.start)


def _at_voxels(indices: Floats, voxels: int, span: slice) -> Samples:
    """Where the centres of a field's voxels lie in a span of pixels, given the field's index at each pixel."""
    step = (len(indices) - 1) / (indices[-1] - indices[0])
    places = span.start + (np.arange(voxels) - indices[0]) * step
    places = places[(places > span.start - 0.25) & (places < span.stop - 0.75)]
    return Samples(places.min(initial=np.inf), abs(step), len(places))


def without_overlaps(structures: dict[str, tuple[Contour, ...]]) -> dict[str, tuple[Contour, ...]]:
    """Cut out of each structure's polygons whatever an earlier one holds."""
    depth = 1 + max((contour.slice_index for contours in structures.values() for contour in contours), default=0)
    shapes, result = np.full((len(structures), depth), None), {}  # by structure and slice
    for number, (name, contours) in enumerate(structures.items()):
        own = shapes[number]
        for index, rings in rings_by_slice(contours).items():
            own[index] = shape_of(rings)
        for other in shapes[:number]:
            meets = shapely.intersects(own, other)
            own[meets] = shapely.difference(own[meets], shapely.buffer(other[meets], _CLEARANCE_PIXELS, quad_segs=1))
        pieces, slices = shapely.get_parts(own, return_index=True)
        is_kept = shapely.area(pieces) >= 1
        outlines, owners = shapely.get_rings(pieces[is_kept], return_index=True)
        placed = zip(slices[is_kept][owners].tolist(), shapely.simplify(outlines, _CLEARANCE_PIXELS / 4), strict=True)
        result[name] = tuple(Contour(index, shapely.get_coordinates(ring)[:-1]) for index, ring in placed)
    return result


def cut_off_at(contours: Sequence[Contour], stack: SliceStack, *, sees_a_circle: bool = False) -> list[str]:
    """The limits of the scan that the structure reaches."""
    if not contours:
        return []
    drawn_mm = stack.positions_mm[[contour.slice_index for contour in contours]]
    ends = ["lower end", "upper end"][:: 1 if stack.normal[2] > 0 else -1]
    gaps_mm = drawn_mm.min() - stack.positions_mm[0], stack.positions_mm[-1] - drawn_mm.max()
    reached = sorted(end for end, gap_mm in zip(ends, gaps_mm, strict=True) if gap_mm <= _END_REACH_MM)
    points = np.concatenate([contour.points for contour in contours])
    at_the_circle = sees_a_circle and past_the_circle_mm(points, stack).max() > -_END_REACH_MM
    at_an_edge = points.min() < 0.5 or points[:, 0].max() > stack.rows - 1.5 or points[:, 1].max() > stack.columns - 1.5
    if at_the_circle or at_an_edge:
        reached.append("field of view")
    return reached
