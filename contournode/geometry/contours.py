"""A structure as polygons on a scan's slices."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from contournode.anatomy.structures import Structure
from contournode.geometry.grids import Box, Floats, SliceStack, whole
from contournode.geometry.polygons import nest_by_slice
from contournode.geometry.rings import Rings


@dataclass(frozen=True, eq=False)
class Contour:
    """One closed ring. The rings of a slice combine by the even-odd rule, so a ring inside another is a hole."""

    slice_index: int
    points: Floats  # (n, 2) fractional (row, column); the first is not repeated

    @property
    def indices(self) -> Floats:
        """The points as (slice, row, column)."""
        return np.column_stack([np.full(len(self.points), self.slice_index), self.points])


@dataclass(frozen=True, eq=False)
class Roi:
    structure: Structure
    contours: Sequence[Contour]
    description: str = ""
    remarks: tuple[str, ...] = ()  # sentences on outlines in its file that were not taken as they stand
    codes: tuple[str, ...] = ()  # what the description warns of, for programs to read

    @cached_property
    def regions(self) -> dict[int, list[list[Floats]]]:
        """For each slice, in order: its outlines, each followed by its holes."""
        return nest_by_slice([each.points for each in self.contours], [each.slice_index for each in self.contours])


def rings_by_slice(contours: Iterable[Contour]) -> dict[int, list[Floats]]:
    rings = defaultdict(list)
    for contour in contours:
        rings[contour.slice_index].append(contour.points)
    return dict(sorted(rings.items()))


def volume_ml(roi: Roi, stack: SliceStack) -> float:
    """The polygons' area on each slice, times the slab that the slice stands for."""
    if not (nested := [(index, ring) for index, regions in roi.regions.items() for each in regions for ring in each]):
        return 0.0
    slices, rings = zip(*nested, strict=True)
    return float(Rings.of(rings).areas() @ stack.thicknesses_mm.take(slices) * np.prod(stack.pixel_spacing_mm)) / 1000


def box_of(contours: Sequence[Contour], stack: SliceStack) -> Box:
    """A tight block of the stack that holds every voxel inside the contours. It may be empty."""
    if not contours:
        return whole((0, 0, 0))
    slices, points = [each.slice_index for each in contours], np.concatenate([each.points for each in contours])
    ends = np.clip(
        [(np.min(axis), np.max(axis) + 1) for axis in (slices, *points.T)], 0, np.reshape(stack.shape, (3, 1))
    )
    z, y, x = (slice(start, stop) for start, stop in ends.astype(int).tolist())
    return z, y, x


def rasterise(contours: Sequence[Contour], stack: SliceStack, box: Box | None = None) -> NDArray[np.bool_]:
    """The voxels whose centres lie inside the contours: in the whole stack, or in a box that has all their slices."""
    box = box or whole(stack.shape)
    shape = [axis.stop - axis.start for axis in box]
    voxels = np.zeros(math.prod(shape), dtype=bool)
    if contours:
        for start, stop in np.sort(_crossings(contours, box)).reshape(-1, 2).tolist():
            voxels[start:stop] = True
    return voxels.reshape(shape)


def _crossings(contours: Sequence[Contour], box: Box) -> NDArray[np.intp]:
    """The flat index of the first voxel past each place where a ring crosses a row. Every row has an even number."""
    z, y, x = box
    rings = Rings.of([contour.points for contour in contours])
    # Every edge is taken downwards, so that the two sides of a keyhole's channel cancel exactly.
    is_down = (rings.points[:, 0] < rings.following[:, 0])[:, None]
    tops, bottoms = np.where(is_down, rings.points, rings.following), np.where(is_down, rings.following, rings.points)
    first_rows, stop_rows = np.clip(np.ceil([tops[:, 0], bottoms[:, 0]]), y.start, y.stop).astype(int)
    counts = stop_rows - first_rows
    rows = np.arange(counts.sum()) + np.repeat(first_rows - (np.cumsum(counts) - counts), counts)
    tops, runs = tops.repeat(counts, axis=0), (bottoms - tops).repeat(counts, axis=0)
    crossings = tops[:, 1] + (rows - tops[:, 0]) * runs[:, 1] / runs[:, 0]
    slices = np.repeat([contour.slice_index for contour in contours], rings.counts).repeat(counts)
    columns = np.ceil(crossings).clip(x.start, x.stop).astype(int) - x.start
    return np.asarray(((slices - z.start) * (y.stop - y.start) + rows - y.start) * (x.stop - x.start) + columns)
