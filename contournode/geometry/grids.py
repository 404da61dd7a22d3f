"""The only place where voxels meet patient coordinates.

Points are DICOM patient coordinates in mm, ordered (x, y, z): towards the patient's left, back and head.
Indices follow array order, (slice, row, column), and a whole index is the centre of a voxel.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import product
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Shape = tuple[int, int, int]
Triple = tuple[float, float, float]
Box = tuple[slice, slice, slice]


def _triple(values: ArrayLike) -> Triple:
    first, second, third = np.asarray(values, dtype=float).tolist()
    return first, second, third


def _shape(values: ArrayLike) -> Shape:
    first, second, third = np.asarray(values).astype(int).tolist()
    return first, second, third


def _interpolate(x: Floats, known_x: Floats, known_y: Floats) -> Floats:
    """Interpolate linearly, and carry the first and last slopes on past the ends."""
    reach = 1e5
    first, last = ((known_y[end + 1] - known_y[end]) / (known_x[end + 1] - known_x[end]) for end in (0, -2))
    far_x = np.concatenate([[known_x[0] - reach], known_x, [known_x[-1] + reach]])
    far_y = np.concatenate([[known_y[0] - reach * first], known_y, [known_y[-1] + reach * last]])
    return np.asarray(np.interp(x, far_x, far_y))


@dataclass(frozen=True, eq=False)
class SliceStack:
    """Two or more parallel image planes, each at its true position, sorted along their normal.

    The pitch may vary, and the origins need not lie along the normal (gantry tilt).
    """

    origins_mm: Floats  # (slices, 3): the centre of each slice's first pixel
    row_step_mm: Floats  # from a pixel to the one in the next row
    column_step_mm: Floats  # from a pixel to the one in the next column
    rows: int
    columns: int

    def __post_init__(self) -> None:
        if len(self.origins_mm) < 2 or np.any(np.diff(self.positions_mm) <= 0):
            raise ValueError("A stack needs two or more slices, in ascending order along their normal.")

    @classmethod
    def from_dicom(
        cls, positions: ArrayLike, orientation: ArrayLike, pixel_spacing: ArrayLike, rows: int, columns: int
    ) -> Self:
        """Build from Image Position (Patient) of each slice, Image Orientation (Patient) and Pixel Spacing."""
        along_row, along_column = np.asarray(orientation, dtype=float).reshape(2, 3)
        row_spacing_mm, column_spacing_mm = np.asarray(pixel_spacing, dtype=float)
        origins_mm = np.asarray(positions, dtype=float)
        return cls(origins_mm, along_column * row_spacing_mm, along_row * column_spacing_mm, rows, columns)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        vectors = {name: np.array(stored[name], float) for name in ("origins_mm", "row_step_mm", "column_step_mm")}
        return cls(**vectors, rows=stored["rows"], columns=stored["columns"])

    def as_json(self) -> dict[str, Any]:
        """The job log and a cohort keep this, which outlives the images."""
        return {each.name: np.asarray(getattr(self, each.name)).tolist() for each in fields(self)}

    @property
    def shape(self) -> Shape:
        return len(self.origins_mm), self.rows, self.columns

    @cached_property
    def normal(self) -> Floats:
        return slice_normal([*self.column_step_mm, *self.row_step_mm])

    @cached_property
    def positions_mm(self) -> Floats:
        """Each slice's distance along the normal."""
        return np.asarray(self.origins_mm @ self.normal)

    @property
    def thicknesses_mm(self) -> Floats:
        """The slab that each slice stands for: halfway to each neighbour."""
        return np.asarray(np.gradient(self.positions_mm))

    @property
    def pixel_spacing_mm(self) -> tuple[float, float]:
        """Between rows, then between columns."""
        return float(np.linalg.norm(self.row_step_mm)), float(np.linalg.norm(self.column_step_mm))

    def _origin_at(self, slice_index: Floats) -> Floats:
        numbers = np.arange(len(self.origins_mm), dtype=float)
        return np.stack([_interpolate(slice_index, numbers, axis) for axis in self.origins_mm.T], axis=-1)

    def to_patient(self, indices: ArrayLike) -> Floats:
        """Map (..., 3) fractional indices to points."""
        indices = np.asarray(indices, dtype=float)
        in_plane_mm = indices[..., 1:] @ np.stack([self.row_step_mm, self.column_step_mm])
        return np.asarray(self._origin_at(indices[..., 0]) + in_plane_mm)

    def to_index(self, points_mm: ArrayLike) -> Floats:
        """Map (..., 3) points to fractional indices."""
        to_frame = np.linalg.inv(np.stack([self.normal, self.row_step_mm, self.column_step_mm]))
        indices = np.asarray(points_mm, dtype=float) @ to_frame
        origins = self.origins_mm @ to_frame
        for axis in (1, 2):
            indices[..., axis] -= _interpolate(indices[..., 0], origins[:, 0], origins[:, axis])
        indices[..., 0] = _interpolate(indices[..., 0], origins[:, 0], np.arange(len(origins), dtype=float))
        return np.asarray(indices)

    def corners_mm(self) -> Floats:
        """The centres of the four corner pixels of every slice."""
        return self.to_patient(list(product(range(self.shape[0]), (0, self.rows - 1), (0, self.columns - 1))))

    def merged(self, slice_groups: list[slice], rows: int, columns: int) -> "SliceStack":
        """The stack left by averaging each group of slices, and each block of `rows` by `columns` pixels."""
        shift_mm = self.row_step_mm * (rows - 1) / 2 + self.column_step_mm * (columns - 1) / 2
        origins_mm = np.array([self.origins_mm[group].mean(axis=0) for group in slice_groups]) + shift_mm
        steps_mm = self.row_step_mm * rows, self.column_step_mm * columns
        return SliceStack(origins_mm, *steps_mm, self.rows // rows, self.columns // columns)

    def binned(self, rows: int, columns: int) -> "SliceStack":
        """The same slices, with each block of `rows` by `columns` pixels averaged."""
        return self.merged([slice(index, index + 1) for index in range(self.shape[0])], rows, columns)


def slice_normal(orientation: ArrayLike) -> Floats:
    """The unit normal of an Image Orientation (Patient)."""
    (ax, ay, az), (bx, by, bz) = np.asarray(orientation, dtype=float).reshape(2, 3).tolist()
    normal = np.array([ay * bz - az * by, az * bx - ax * bz, ax * by - ay * bx])  # np.cross takes ten times as long
    return np.asarray(normal / np.linalg.norm(normal), dtype=float)


@dataclass(frozen=True)
class Grid:
    """A regular lattice along the patient's axes, on which the networks work.

    Its arrays run foot to head, front to back, and right to left, however the scan was stored.
    """

    origin_mm: Triple  # (x, y, z) of the first voxel
    spacing_mm: Triple  # in array order: (z, y, x)
    shape: Shape

    @classmethod
    def covering(cls, points_mm: ArrayLike, spacing_mm: Triple, *, margin_mm: ArrayLike = 0.0) -> Self:
        """The grid centred on the points' bounding box that reaches `margin_mm` (x, y, z) or more past it."""
        low, *_, high = padded(points_mm, margin_mm)
        shape = np.ceil((high - low)[::-1] / spacing_mm - 1e-3) + 1
        return cls.centred((low + high) / 2, spacing_mm, _shape(shape))

    @classmethod
    def centred(cls, centre_mm: ArrayLike, spacing_mm: Triple, shape: Shape) -> Self:
        half_extent_mm = (np.array(shape) - 1) * spacing_mm / 2
        return cls(_triple(np.asarray(centre_mm) - half_extent_mm[::-1]), spacing_mm, shape)

    @property
    def heights_mm(self) -> Floats:
        """The z of each plane."""
        return self.origin_mm[2] + self.spacing_mm[0] * np.arange(self.shape[0], dtype=np.float64)

    @property
    def voxel_ml(self) -> float:
        return float(np.prod(self.spacing_mm)) / 1000

    def to_patient(self, indices: ArrayLike) -> Floats:
        """Map (..., 3) fractional indices to points."""
        return np.asarray((np.asarray(indices, dtype=float) * self.spacing_mm)[..., ::-1] + self.origin_mm)

    def to_index(self, points_mm: ArrayLike) -> Floats:
        """Map (..., 3) points to fractional indices."""
        return np.asarray((np.asarray(points_mm, dtype=float) - self.origin_mm)[..., ::-1] / self.spacing_mm)

    def corners_mm(self) -> Floats:
        """The centres of the eight corner voxels."""
        return self.to_patient(list(product(*((0, size - 1) for size in self.shape))))

    def cropped(self, box: Box) -> "Grid":
        origin_mm = _triple(self.to_patient([axis.start for axis in box]))
        return Grid(origin_mm, self.spacing_mm, _shape([axis.stop - axis.start for axis in box]))

    def as_stack(self) -> SliceStack:
        origins_mm = self.to_patient([(index, 0, 0) for index in range(self.shape[0])])
        return SliceStack.from_dicom(origins_mm, (1, 0, 0, 0, 1, 0), self.spacing_mm[1:], *self.shape[1:])


Lattice = Grid | SliceStack


def whole(shape: Shape) -> Box:
    return slice(0, shape[0]), slice(0, shape[1]), slice(0, shape[2])


def widened(box: Sequence[slice], voxels: Sequence[int], shape: Sequence[int]) -> Box:
    """The block with more voxels on both sides of each axis, as far as the shape reaches."""
    z, y, x = (
        slice(max(axis.start - more, 0), min(axis.stop + more, size))
        for axis, more, size in zip(box, voxels, shape, strict=True)
    )
    return z, y, x


def box_around(lattice: Lattice, points_mm: ArrayLike) -> Box:
    """The smallest block of voxels that holds the points, clipped to the lattice but never empty."""
    indices = lattice.to_index(points_mm)
    last = np.array(lattice.shape) - 1
    start = _shape(np.clip(np.floor(indices.min(axis=0) + 1e-6), 0, last))
    stop = _shape(np.clip(np.ceil(indices.max(axis=0) - 1e-6), 0, last) + 1)
    return slice(start[0], stop[0]), slice(start[1], stop[1]), slice(start[2], stop[2])


def grid_within(scan: Lattice, points_mm: ArrayLike, spacing_mm: Triple, *, margin_mm: float = 0.0) -> Grid:
    """The part around the points of a grid over the whole scan, whose planes are the scan's if the pitch agrees."""
    grid = Grid.covering(scan.corners_mm(), spacing_mm)
    return grid.cropped(box_around(grid, padded(points_mm, margin_mm)))


def padded(points_mm: ArrayLike, margin_mm: ArrayLike) -> Floats:
    """The eight corners of the points' bounding box, moved out by a margin, from the lowest to the highest."""
    points_mm = np.asarray(points_mm, dtype=float).reshape(-1, 3)
    low, high = points_mm.min(axis=0) - margin_mm, points_mm.max(axis=0) + margin_mm
    return np.array(list(product(*zip(low, high, strict=True))))


def some_points_mm(mask: NDArray[np.bool_], lattice: Lattice, *, at_most: int) -> Floats:
    """The centres of an even sample of the mask's voxels."""
    voxels = np.flatnonzero(mask)
    return lattice.to_patient(np.column_stack(np.unravel_index(voxels[:: len(voxels) // at_most + 1], mask.shape)))


def map_indices(target: Lattice, box: Box, source: Lattice) -> Floats:
    """The source index of every voxel in a block of the target, as (slices, rows, columns, 3)."""
    return source.to_index(target.to_patient(np.moveaxis(np.mgrid[box], 0, -1)))


def map_axes(
    target: Lattice, box: Box, source: Lattice, *, tolerance_voxels: float = 0.01
) -> list[tuple[int, Floats]] | None:
    """For each target axis, the source axis that it runs along and its indices there; None when they are oblique."""
    start = [axis.start for axis in box]
    maps = []
    for axis in range(3):
        # One index more than needed gives a direction to a block that is one voxel thick.
        line = np.tile(start, (box[axis].stop - box[axis].start + 1, 1))
        line[:, axis] += np.arange(len(line))
        indices = source.to_index(target.to_patient(line))
        moving = np.flatnonzero(np.ptp(indices, axis=0) > tolerance_voxels)
        if len(moving) != 1:
            return None
        maps.append((int(moving[0]), indices[:-1, moving[0]]))
    return maps
