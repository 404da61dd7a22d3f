"""A mask, moved onto other voxels."""

import numpy as np
import torch
from numpy.typing import NDArray

from contournode.geometry.grids import Lattice, box_around, padded
from contournode.geometry.volume import Volume

_MARGIN_MM = 10  # past the centres of the mask's voxels, so more than half of the thickest slice


def mask_on(target: Lattice, mask: NDArray[np.bool_], lattice: Lattice) -> NDArray[np.bool_]:
    """The target's voxels that lie over half inside the mask, which is on `lattice` and is not empty."""
    box = box_around(target, padded(lattice.to_patient(np.argwhere(mask)), _MARGIN_MM))
    moved = np.zeros(target.shape, bool)
    moved[box] = Volume(torch.from_numpy(mask)[None], lattice).resample(target, box=box, outside=0)[0].numpy() > 0.5
    return moved
