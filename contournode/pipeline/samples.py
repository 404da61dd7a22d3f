"""The image's own voxels at a few thousand points of an organ, which are enough for its median or its noise."""

import numpy as np
from numpy.typing import NDArray

from contournode.geometry.grids import Floats, some_points_mm
from contournode.geometry.volume import Volume
from contournode.pipeline.region import Region

_SAMPLES = 5000


def sample_voxels(image: Volume, organ: Region) -> NDArray[np.intp]:
    """Some may lie outside the image."""
    points_mm = some_points_mm(organ.mask, organ.grid, at_most=_SAMPLES)
    return np.asarray(image.lattice.to_index(points_mm).round().astype(np.intp))


def hu_at(image: Volume, voxels: NDArray[np.intp]) -> Floats:
    """A voxel outside the image gets the value at its edge."""
    planes, rows, columns = voxels.clip(0, np.subtract(image.lattice.shape, 1)).T
    return np.asarray(image.values[0][planes, rows, columns].cpu().numpy(), dtype=float)
