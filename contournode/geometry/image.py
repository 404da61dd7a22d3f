"""A CT volume, whatever it was read from."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from contournode.geometry.grids import SliceStack

Voxel = TypeVar("Voxel", bound=np.generic)


@dataclass(frozen=True)
class Geometry:
    """Where an array's voxels lie, in DICOM patient coordinates: x to the left, y to the back and z to the head.

    The array is indexed (slice, row, column), and these values run the other way, as in SimpleITK:
    `Geometry(image.GetSpacing(), image.GetOrigin(), image.GetDirection())` goes with `GetArrayFromImage(image)`.

    Attributes:
        spacing_mm: From one column, row and slice to the next.
        origin_mm: The (x, y, z) of the first voxel's centre.
        direction: A 3 x 3 matrix, or its nine values by rows. Its columns point to the next column, row and slice.
            The default is an axial scan with its slices from the feet. A mirrored one would swap left and right.
    """

    spacing_mm: Sequence[float]
    origin_mm: Sequence[float] = (0.0, 0.0, 0.0)
    direction: ArrayLike = (1, 0, 0, 0, 1, 0, 0, 0, 1)


@dataclass(frozen=True, eq=False)
class CtImage:
    hu: NDArray[np.int16]  # [slice, row, column]
    stack: SliceStack
    notes: tuple[str, ...] = field(default=(), kw_only=True)  # what a reviewer should know of how it was read
    has_gaps: bool = field(default=False, kw_only=True)  # some of the patient between its ends is not seen

    def as_stored(self, voxels: NDArray[Voxel]) -> NDArray[Voxel]:
        """An array on the stack, in the order in which users have the image: here, with its slices from the feet."""
        return voxels if self.stack.normal[2] > 0 else voxels[::-1]
