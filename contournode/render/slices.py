"""Any slice of a scan in three planes, with the outlines of its structures, as a radiologist would hang it.

A picture's coordinates are the patient's, in mm, signed so that they grow to the right and downwards.
"""

import base64
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from io import BytesIO
from itertools import pairwise
from typing import Any, cast

import numpy as np
from contourpy import contour_generator
from numpy.typing import ArrayLike, NDArray
from PIL import Image
from scipy import ndimage

from contournode.anatomy.structures import AIR_HU
from contournode.errors import ContournodeError
from contournode.geometry.contours import Roi
from contournode.geometry.grids import Floats, Grid
from contournode.geometry.image import CtImage

MAX_PICTURE_PIXELS = 1024  # along either side
_RAMP_MM = 3.0  # an outline slants between two slices whose edges are this close, and steps between the others
_SLICE_APART_MM = 1e6  # lays the cuts through all slices end to end on one line


@dataclass(frozen=True)
class Window:
    label: str
    level_hu: int
    width_hu: int


WINDOWS = {
    "soft": Window("Soft tissue", 40, 400),
    "lung": Window("Lung", -600, 1500),
    "bone": Window("Bone", 400, 1800),
    "heart": Window("Heart", 60, 200),
}


@dataclass(frozen=True)
class Plane:
    through: int  # the patient's axis that scrolling moves along
    across: int  # the one that runs to the right
    down: int  # and the one that runs down or, with a sign of -1, up
    sign: int
    letters: str  # at the left, right, top and bottom


PLANES = {
    "axial": Plane(2, 0, 1, 1, "RLAP"),
    "coronal": Plane(1, 0, 2, -1, "RLSI"),
    "sagittal": Plane(0, 1, 2, -1, "APSI"),
}


@dataclass(frozen=True, eq=False)
class _Edges:
    """Every edge of a structure's polygons."""

    slices: NDArray[np.int_]
    starts_mm: Floats
    ends_mm: Floats


class Slices:
    """The axial plane shows the scan's own slices, even tilted ones, so that the polygons are drawn as written."""

    def __init__(self, scan: CtImage, rois: Sequence[Roi]) -> None:
        self._hu, self._stack, self.rois = scan.hu, scan.stack, rois
        stack, corners_mm = scan.stack, scan.stack.corners_mm()
        margin_mm = np.array([0, 0, stack.thicknesses_mm[[0, -1]].max() / 2])
        longest_mm = (np.ptp(corners_mm, axis=0) + 2 * margin_mm).max()
        self._pixel_mm = pixel_mm = float(max(min(stack.pixel_spacing_mm), longest_mm / (MAX_PICTURE_PIXELS - 1)))
        grid = Grid.covering(corners_mm, (pixel_mm,) * 3, margin_mm=margin_mm)
        self._axes_mm = [
            start + pixel_mm * np.arange(size) for start, size in zip(grid.origin_mm, grid.shape[::-1], strict=True)
        ]
        self._centres_z_mm = corners_mm[:, 2].reshape(-1, 4).mean(axis=1)
        self._foot_to_head = np.argsort(self._centres_z_mm)
        self._edges = [self._edges_of(roi) for roi in rois]

    def layout(self) -> dict[str, Any]:
        """What the browser needs in order to place the pictures and move between them."""
        stack = self._stack
        positions_mm = [*self._axes_mm[:2], self._centres_z_mm[self._foot_to_head]]
        return {
            "planes": {
                name: {
                    **vars(plane),
                    "positions_mm": positions_mm[plane.through].round(3).tolist(),
                    "box_mm": self.box_mm(plane),
                }
                for name, plane in PLANES.items()
            },
            # An axial slice holds the points where z = height + slopes . (x, y).
            "heights_mm": (stack.positions_mm / stack.normal[2])[self._foot_to_head].round(3).tolist(),
            "slopes": (-stack.normal[:2] / stack.normal[2]).tolist(),
            "structures": [
                {"name": roi.structure.name, "color": roi.structure.color, "centres_mm": self._centres_mm(roi)}
                for roi in self.rois
            ],
        }

    def png(self, plane_name: str, index: int, window: Window) -> str:
        """In base 64."""
        return _png(self._hu_on(PLANES[plane_name], index), window)

    def paths(self, plane_name: str, index: int) -> list[str]:
        """The outlines as SVG paths, in the order of the structures."""
        return [_path(lines) for lines in self._outlines_on(PLANES[plane_name], index)]

    def index_through(self, plane: Plane, point_mm: Floats) -> int:
        if plane.through == 2:
            return int(np.abs(self._stack.positions_mm[self._foot_to_head] - point_mm @ self._stack.normal).argmin())
        return int(np.abs(self._axes_mm[plane.through] - point_mm[plane.through]).argmin())

    def section(self, plane: Plane, index: int) -> tuple[NDArray[np.float32], list[list[Floats]]]:
        """The HU that fill the plane's box and, in the order of the structures, their outlines."""
        return self._hu_on(plane, index), self._outlines_on(plane, index)

    def box_mm(self, plane: Plane) -> list[float]:
        """Left, top, width and height, to the outer sides of the pixels."""
        sides_mm = self._axes_mm[plane.across], plane.sign * self._axes_mm[plane.down]
        corner_mm = [float(side.min()) - self._pixel_mm / 2 for side in sides_mm]
        return corner_mm + [len(side) * self._pixel_mm for side in sides_mm]

    def _hu_on(self, plane: Plane, index: int) -> NDArray[np.float32]:
        if index >= len(self._foot_to_head if plane.through == 2 else self._axes_mm[plane.through]):
            raise ContournodeError("The scan has no such slice; reload the page.")
        if plane.through == 2:
            return self._axial_hu(int(self._foot_to_head[index]))
        return self._upright_hu(plane, self._axes_mm[plane.through][index])

    def _outlines_on(self, plane: Plane, index: int) -> list[list[Floats]]:
        if plane.through == 2:
            return [_polygons(edges, int(self._foot_to_head[index])) for edges in self._edges]
        return [self._cut(edges, plane, self._axes_mm[plane.through][index]) for edges in self._edges]

    def _centres_mm(self, roi: Roi) -> list[list[float]]:
        """Where to look on each slice: the middle of the longest outline, since that of several may be in none."""
        longest = {each.slice_index: each for each in sorted(roi.contours, key=lambda each: len(each.points))}
        centres = [(index, *longest[index].points.mean(axis=0)) for index in sorted(longest)]
        return cast(list[list[float]], self._stack.to_patient(np.reshape(centres, (-1, 3))).round(2).tolist())

    def _edges_of(self, roi: Roi) -> _Edges:
        if not roi.contours:
            return _Edges(np.empty(0, dtype=int), np.empty((0, 3)), np.empty((0, 3)))
        sizes = [len(contour.points) for contour in roi.contours]
        slices = np.repeat([contour.slice_index for contour in roi.contours], sizes)
        points = np.concatenate([contour.points for contour in roi.contours])
        starts_mm = self._stack.to_patient(np.column_stack([slices, points]))
        following = np.arange(len(slices)) + 1
        following[np.cumsum(sizes) - 1] -= sizes  # each ring's last point leads to its first
        # A cut reads one coordinate of every edge.
        return _Edges(slices, np.asfortranarray(starts_mm), np.asfortranarray(starts_mm[following]))

    def _z_on(self, slice_index: ArrayLike, points_mm: Floats) -> Floats:
        """The height of a slice, or of a fraction of the way to the next, at each point's x and y."""
        normal = self._stack.normal
        origins_mm = self._stack.to_patient(np.multiply.outer(slice_index, (1, 0, 0)))
        return np.asarray((origins_mm @ normal - points_mm[:, :2] @ normal[:2]) / normal[2])

    def _axial_hu(self, slice_index: int) -> NDArray[np.float32]:
        x_mm, y_mm, _ = self._axes_mm
        corner_mm = np.array([(x_mm[0], y_mm[0], 0), (x_mm[0], y_mm[1], 0), (x_mm[1], y_mm[0], 0)])
        corner_mm[:, 2] = self._z_on(slice_index, corner_mm)
        first, below, beside = self._stack.to_index(corner_mm)[:, 1:]
        return ndimage.affine_transform(
            self._hu[slice_index].astype(np.float32),
            np.column_stack([below - first, beside - first]),
            first,
            (len(y_mm), len(x_mm)),
            order=1,
            mode="grid-constant",
            cval=AIR_HU,
        )

    def _upright_hu(self, plane: Plane, at_mm: float) -> NDArray[np.float32]:
        across_mm, z_mm = self._axes_mm[plane.across], self._axes_mm[2][::-1]
        points_mm = np.full((len(z_mm), len(across_mm), 3), at_mm)
        points_mm[..., plane.across], points_mm[..., 2] = across_mm, z_mm[:, None]
        indices = self._stack.to_index(points_mm)
        hu = ndimage.map_coordinates(self._hu, np.moveaxis(indices, -1, 0), np.float32, order=1, mode="nearest")
        hu[((indices < -0.5) | (indices > np.subtract(self._stack.shape, 0.5))).any(axis=-1)] = AIR_HU
        return hu

    def _cut(self, edges: _Edges, plane: Plane, at_mm: float) -> list[Floats]:
        """Join the places where each slice's polygons cross an upright plane. No mask of the volume is ever made."""
        slices, across_mm = _crossings(edges, plane, at_mm)
        if not len(slices):
            return []
        step_mm = self._pixel_mm / 2
        columns_mm = np.arange(across_mm.min() - 2.5 * step_mm, across_mm.max() + 3 * step_mm, step_mm)
        rows = np.arange(slices.min() - 1, slices.max() + 2)
        crossings_mm = np.concatenate([[-np.inf], slices * _SLICE_APART_MM + across_mm, [np.inf]])
        places_mm = rows[:, None] * _SLICE_APART_MM + columns_mm
        following = np.searchsorted(crossings_mm, places_mm)
        distance_mm = np.minimum(crossings_mm[following] - places_mm, places_mm - crossings_mm[following - 1])
        depth_mm = np.where(following % 2, -1, 1) * np.minimum(distance_mm, _RAMP_MM)
        lines = cast(list[Floats], contour_generator(columns_mm, rows, depth_mm, line_type="Separate").lines(0.0))
        outlines = []
        for line in lines:
            points_mm = np.full((len(line), 3), at_mm)
            points_mm[:, plane.across] = line[:, 0]
            outlines.append(np.column_stack([line[:, 0], -self._z_on(line[:, 1], points_mm)]))
        return outlines


def _crossings(edges: _Edges, plane: Plane, at_mm: float) -> tuple[Floats, Floats]:
    """The slice and the place of each crossing, in order. Those that coincide cancel, as at a keyhole's channel."""
    crossing = np.flatnonzero((edges.starts_mm[:, plane.through] > at_mm) != (edges.ends_mm[:, plane.through] > at_mm))
    starts_mm = edges.starts_mm[crossing]
    runs_mm = edges.ends_mm[crossing] - starts_mm
    fractions = (at_mm - starts_mm[:, plane.through]) / runs_mm[:, plane.through]
    across_mm = starts_mm[:, plane.across] + fractions * runs_mm[:, plane.across]
    places = np.column_stack([edges.slices[crossing], across_mm.round(3)])
    places, counts = np.unique(places, axis=0, return_counts=True)
    return places[counts % 2 == 1, 0], places[counts % 2 == 1, 1]


def _polygons(edges: _Edges, slice_index: int) -> list[Floats]:
    """A slice's polygons as lines, less the channels that lead to keyholes, which run there and back."""
    on_slice = np.flatnonzero(edges.slices == slice_index)
    pairs = np.hstack([edges.starts_mm[on_slice, :2], edges.ends_mm[on_slice, :2]]).round(3)
    known = set(map(tuple, pairs.tolist()))
    pairs = pairs[[(*pair[2:], *pair[:2]) not in known for pair in pairs.tolist()]]
    if not len(pairs):
        return []
    breaks = np.flatnonzero((pairs[1:, :2] != pairs[:-1, 2:]).any(axis=1)) + 1
    return [np.vstack([pairs[first, :2], pairs[first:stop, 2:]]) for first, stop in pairwise([0, *breaks, len(pairs)])]


def _path(lines: Iterable[Floats]) -> str:
    return "".join(("M" + "%.2f " * line.size) % tuple(line.ravel().tolist()) for line in lines)


def _png(hu: NDArray[np.float32], window: Window) -> str:
    grey = (((hu - window.level_hu) / window.width_hu + 0.5).clip(0, 1) * 255).round().astype(np.uint8)
    encoded = BytesIO()
    Image.fromarray(grey).save(encoded, format="PNG", compress_level=1)
    return base64.b64encode(encoded.getvalue()).decode()
