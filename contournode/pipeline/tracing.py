"""Signed fields to polygons on the scan's own slices."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely.geometry.base import BaseGeometry

from contournode.geometry.contours import Contour, rings_by_slice
from contournode.geometry.grids import Box, SliceStack, whole
from contournode.geometry.polygons import shape_of
from contournode.geometry.tracing import trace
from contournode.geometry.volume import Volume
from contournode.pipeline.cropping import past_the_circle_mm
from contournode.pipeline.region import SURE

_END_REACH_MM = 4  # networks tail off just short of a scan's end
_VOXELS_AT_ONCE = 2**21  # tracing holds several copies, and a lung in thin, fine slices has 60 million
_SPECK_MM2 = 1  # so that fine pixels give no more specks than usual ones
_CLEARANCE_PIXELS = 0.04  # more than writing the coordinates rounds away


def trace_field(field: NDArray[np.float32], box: Box, stack: SliceStack) -> tuple[Contour, ...]:
    # A straight line, not a sigmoid, so that the tracer interpolates logits and large pixels leave no steps.
    return trace(0.5 + field / (2 * SURE), (box[0].start, box[1].start, box[2].start), stack, least_mm2=_SPECK_MM2)


def trace_resampled(field: Volume, box: Box, stack: SliceStack) -> tuple[Contour, ...]:
    """Trace a field that has voxels of its own on a block of the stack's."""
    slices, rows, columns = box
    slices_at_once = max(_VOXELS_AT_ONCE // ((rows.stop - rows.start) * (columns.stop - columns.start)), 1)
    contours: list[Contour] = []
    for first in range(slices.start, slices.stop, slices_at_once):
        slab = slice(first, min(first + slices_at_once, slices.stop)), rows, columns
        contours += trace_field(field.resample(stack, box=slab, outside=-SURE)[0].numpy(), slab, stack)
    return tuple(contours)


def trace_coarsely(field: Volume, stack: SliceStack) -> tuple[Contour, ...]:
    """Trace a large, smooth structure on every slice at the field's own pixel size, which is quicker."""
    assert isinstance(field.lattice, SliceStack)
    rows, columns = np.rint(np.divide(field.lattice.pixel_spacing_mm, stack.pixel_spacing_mm)).astype(int).tolist()
    coarse = stack.binned(rows, columns)
    contours = trace_resampled(field, whole(coarse.shape), coarse)
    scale = np.array([rows, columns])
    return tuple(replace(contour, points=contour.points * scale + (scale - 1) / 2) for contour in contours)


def without_overlaps(structures: dict[str, tuple[Contour, ...]]) -> dict[str, tuple[Contour, ...]]:
    """Cut out of each structure's polygons whatever an earlier one holds."""
    taken: dict[int, list[BaseGeometry]] = defaultdict(list)
    result = {}
    for name, contours in structures.items():
        kept = []
        for index, rings in rings_by_slice(contours).items():
            shape = shape_of(rings)
            for other in taken[index]:
                if shape.intersects(other):
                    shape = shape.difference(other.buffer(_CLEARANCE_PIXELS, quad_segs=1))
            taken[index].append(shape)
            pieces = shapely.get_parts(shape)
            for ring in shapely.get_rings(pieces[shapely.area(pieces) >= 1]):
                kept.append(Contour(index, shapely.get_coordinates(ring.simplify(_CLEARANCE_PIXELS / 4))[:-1]))
        result[name] = tuple(kept)
    return result


def cut_off_at(contours: Sequence[Contour], stack: SliceStack, *, sees_a_circle: bool = False) -> list[str]:
    """The limits of the scan that the structure reaches."""
    if not contours:
        return []
    drawn_mm = stack.positions_mm[[contour.slice_index for contour in contours]]
    ends = ["lower end", "upper end"][:: 1 if stack.normal[2] > 0 else -1]
    gaps_mm = drawn_mm.min() - stack.positions_mm[0], stack.positions_mm[-1] - drawn_mm.max()
    reached = sorted(end for end, gap_mm in zip(ends, gaps_mm, strict=True) if gap_mm <= _END_REACH_MM)
    points = np.vstack([contour.points for contour in contours])
    at_the_circle = sees_a_circle and past_the_circle_mm(points, stack).max() > -_END_REACH_MM
    if at_the_circle or points.min() < 0.5 or np.any(points.max(axis=0) > np.subtract(stack.shape[1:], 1.5)):
        reached.append("field of view")
    return reached
