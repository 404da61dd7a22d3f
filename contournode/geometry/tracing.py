"""Probabilities to polygons."""

from dataclasses import dataclass
from typing import cast

import numpy as np
import shapely
from contourpy import FillType, LineType, SerialContourGenerator, ZInterp
from numpy.typing import NDArray

from contournode.geometry.contours import Contour
from contournode.geometry.grids import Floats, SliceStack
from contournode.geometry.rings import Rings

_SIMPLIFY_PIXELS = 0.1
# Marching squares cuts corners: any ring around whole pixels comes out half a pixel short, whatever its size.
_CUT_CORNERS_PIXELS = 0.5
_SMALLEST_RING_PIXELS = 1.05
_USUAL_PIXEL_MM2 = 1
_LEAST_HEIGHT = 1e-3


@dataclass(frozen=True)
class Samples:
    """Evenly spaced places down a slice's rows, or across its columns, in the slice's own pixels."""

    first: float
    step: float
    count: int

    def bordered(self, pixels: int) -> Floats:
        """With one more at each end. Where that would be past the image, it mirrors the last about the image's edge."""
        places = self.first + self.step * np.arange(-1.0, self.count + 1)
        if places[0] < 0:
            places[0] = -1 - places[1]
        if places[-1] > pixels - 1:
            places[-1] = 2 * pixels - 1 - places[-2]
        return places


def trace(probability: NDArray[np.float32], start: tuple[int, int, int], stack: SliceStack) -> tuple[Contour, ...]:
    """Trace the surface at 0.5 through a block of the stack's voxels whose first voxel has the index `start`."""
    if min(start) < 0 or np.any(np.add(start, probability.shape) > stack.shape):
        raise ValueError("The block does not lie within the stack.")
    rows, columns = (Samples(start[axis], 1, probability.shape[axis]) for axis in (1, 2))
    return trace_samples(np.subtract(probability, 0.5, dtype=np.float32), start[0], rows, columns, stack)


def trace_samples(
    heights: NDArray[np.float32],
    first_slice: int,
    rows: Samples,
    columns: Samples,
    stack: SliceStack,
    *,
    least_mm2: float = 0,
) -> tuple[Contour, ...]:
    """Trace the surface at 0 through consecutive slices of the stack, which need not be sampled at its own pixels.

    A structure that reaches the last sample is closed there. Islands and holes of a pixel or less are left out, as
    are those under `least_mm2`.
    """
    if np.isnan(heights.min(initial=0)):
        raise ValueError("A probability is not a number.")
    planes, lines = _zero_lines(_bordered(heights), rows.bordered(stack.rows), columns.bordered(stack.columns))
    if not lines:
        return ()
    traced = Rings.of([line[:-1] for line in lines])
    areas = traced.areas()
    # Pixels finer than the samples add no detail, so up to a usual size they must not change what is kept.
    pixel_mm2 = float(np.prod(stack.pixel_spacing_mm))
    cell = min(rows.step * columns.step, max(1, _USUAL_PIXEL_MM2 / pixel_mm2))  # in pixels; under 1 if they are coarse
    areas += np.sign(areas) * _CUT_CORNERS_PIXELS * cell
    is_kept = np.abs(areas) >= max(_SMALLEST_RING_PIXELS * max(cell, 1), least_mm2 / pixel_mm2)
    if not is_kept.any():
        return ()
    traced, planes = traced.only(is_kept), planes[is_kept]
    simplified = traced.simplified(_SIMPLIFY_PIXELS * cell**0.5).with_areas(areas[is_kept])
    # Where rings pass within a fraction of a pixel, moving them can make them cross. The traced ones never do.
    owners = np.unique(planes, return_inverse=True)[1]
    are_apart = np.asarray(shapely.is_simple(shapely.multilinestrings(simplified.lines(), indices=owners)))[owners]
    return tuple(
        Contour(first_slice + plane, moved if is_apart else ring)
        for plane, is_apart, ring, moved in zip(planes.tolist(), are_apart, traced, simplified, strict=True)
    )


def _bordered(heights: NDArray[np.float32]) -> NDArray[np.float32]:
    heights = np.pad(heights, ((0, 0), (1, 1), (1, 1)), mode="edge")
    # Mirroring the border about the surface closes a ring on the outer side of the last pixel.
    for border in (heights[:, 0], heights[:, -1], heights[:, :, 0], heights[:, :, -1]):
        border[:] = -np.abs(border)
    # A value on the surface itself would pinch rings together.
    heights[np.abs(heights) < _LEAST_HEIGHT] = -_LEAST_HEIGHT
    return heights


def _zero_lines(
    heights: NDArray[np.float32], rows_at: Floats, columns_at: Floats
) -> tuple[NDArray[np.intp], list[Floats]]:
    """Closed lines with the plane of each."""
    inside = heights > 0
    in_rows, in_columns = (np.asarray(inside.any(axis=axis)) for axis in (2, 1))
    row_of, column_of = np.meshgrid(rows_at, columns_at, indexing="ij")
    planes, lines = [], []
    for plane in np.flatnonzero(in_rows.any(axis=1)):
        rows, columns = in_rows[plane].nonzero()[0], in_columns[plane].nonzero()[0]
        box = slice(rows[0] - 1, rows[-1] + 2), slice(columns[0] - 1, columns[-1] + 2)
        # contourpy's factory function spends longer on copies and masks than the generator spends on tracing.
        generator = SerialContourGenerator(
            row_of[box],
            column_of[box],
            heights[plane][box].astype(float),
            None,  # type: ignore[arg-type]  # no mask
            corner_mask=False,
            line_type=LineType.Separate,
            fill_type=FillType.OuterOffset,
            quad_as_tri=False,
            z_interp=ZInterp.Linear,
        )
        found = cast(list[Floats], generator.lines(0.0))
        lines += found
        planes += [plane] * len(found)
    return np.array(planes), lines
