"""Images that a patient never had: their scan without its contrast agent, and one painted from their labels."""

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from scipy import ndimage
from torch import Tensor

from contournode.geometry.volume import Volume
from contournode.training.augmentation import blur_in_plane
from contournode.training.case import Case
from contournode.training.placement import sent

_BLOOD_HU = 40
_ENHANCED_HU = 65
_NOISE_HU = 30
_FAT_HU = -90


def without_contrast(case: Case) -> NDArray[np.float32]:
    """Bring enhanced blood and muscle down to plain blood, keeping their noise. A plain scan is left as it is."""
    hu = case.hu.astype(np.float32)
    labelled = Volume(torch.from_numpy(case.labels > 0)[None], case.label_grid).resample(case.grid, outside=0)[0] > 0.5
    if not labelled.any() or np.median(hu[labelled.numpy()]) < _ENHANCED_HU:
        return hu
    smooth = ndimage.median_filter(hu, (1, 3, 3))
    near_labels = ndimage.maximum_filter(labelled.numpy(), (5, 11, 11))
    # Wide, evenly bright regions are the vessels that have no label, such as the descending aorta. Bone is uneven.
    lowest, highest = ndimage.minimum_filter(smooth, (3, 9, 9)), ndimage.maximum_filter(smooth, (3, 9, 9))
    vessels = (lowest > _ENHANCED_HU) & (highest - lowest < 0.3 * highest)
    enhanced = (near_labels | ndimage.maximum_filter(vessels, (5, 17, 17))) & (smooth > _FAT_HU)
    # Scaling towards fat, by a level that bridges thin dark lines, keeps the fat planes but not the heart's wall.
    level = np.maximum(ndimage.grey_closing(smooth, (1, 5, 5)), _BLOOD_HU)
    plain = _FAT_HU + (smooth - _FAT_HU) * (_BLOOD_HU - _FAT_HU) / (level - _FAT_HU)
    enhanced &= level > _BLOOD_HU
    noise = hu - smooth
    # At a sharp edge the residue is the edge itself, which would give the contrast away.
    edge = ndimage.morphological_gradient(smooth, (1, 3, 3)) > 2 * _NOISE_HU
    plain_noise = noise[labelled.numpy() & ~edge]  # none, if only a thin vessel was drawn
    noise[edge] = np.random.default_rng(0).choice(plain_noise, int(edge.sum())) if plain_noise.size else 0
    return np.where(enhanced, plain + noise.clip(-_NOISE_HU, _NOISE_HU), hu).astype(np.float32)


def synthesise(random: Generator, plain_hu: Tensor, labels: Tensor, classes: int, *, with_contrast: bool) -> Tensor:
    """Paint each structure with a value of its own, among the fat, muscle, lung and bone of the plain scan."""
    smooth = blur_in_plane(plain_hu)
    fat_hu, muscle_hu = random.normal((_FAT_HU, _BLOOD_HU), 12).tolist()
    surroundings = torch.where(smooth > -25, muscle_hu, fat_hu).float()
    surroundings = torch.where((smooth < -200) | (smooth > 130), smooth, surroundings)
    values = random.normal(_BLOOD_HU, 4, classes)
    if with_contrast:
        values += random.uniform(30, 250) * random.uniform(0.4, 1.3, classes)
    painted = torch.where(labels > 0, sent(values, labels.device)[labels], surroundings)
    return blur_in_plane(painted + torch.randn_like(painted) * random.uniform(10, 50))
