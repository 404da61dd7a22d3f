"""How unsure a network is of each structure, plane by plane."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from contournode.geometry.grids import Floats, Grid, box_around
from contournode.geometry.slabs import in_slabs
from contournode.geometry.volume import Volume
from contournode.model.manifest import Manifest
from contournode.pipeline.region import best_two

_WINDOW_MM = 15
_LEAST_PROBABILITY = 0.02  # a faint haze over the whole crop would outweigh a small structure
_LOGIT_RANGE = 20  # lower ones give denormal numbers, which are slow


@dataclass(frozen=True, eq=False)
class Uncertainty:
    """By the network's own probabilities: how much of each axial plane is the structure, and how much it has wrong."""

    z_mm: Floats
    size: Floats
    error: Floats
    limit: float = np.inf  # of the share, past which its model is unusually unsure
    stage_dice: float | None = None  # between the model's last two stages
    least_stage_dice: float = 0

    @property
    def share(self) -> float:
        return float(self.error.sum() / max(self.size.sum(), 1))

    @property
    def worst_z_mm(self) -> Floats:
        """The run of planes that holds the most error."""
        planes = max(1, round(_WINDOW_MM / (self.z_mm[1] - self.z_mm[0]))) if len(self.z_mm) > 1 else 1
        middle = ndimage.uniform_filter1d(self.error, planes, mode="constant").argmax()
        return np.asarray(self.z_mm[np.abs(np.arange(len(self.z_mm)) - middle) <= planes // 2])


def uncertainties_of(answers: Sequence[Volume], manifest: Manifest) -> dict[str, Uncertainty]:
    """Takes the logits of each stage."""
    uncertainties = uncertainties_from(answers[-1], manifest.labels, manifest.doubt_limits)
    least = manifest.least_stage_dice
    for label, dice in zip(manifest.labels, _dice(*answers[-2:]), strict=True) if len(answers) > 1 else ():
        uncertainties[label] = replace(uncertainties[label], stage_dice=dice, least_stage_dice=least.get(label, 0))
    return uncertainties


def _dice(coarse: Volume, fine: Volume) -> list[float]:
    """For each label, on the coarse voxels that the fine stage also saw."""
    planes, rows, columns = box_around(coarse.lattice, fine.lattice.corners_mm())

    def counts(slab: slice) -> Tensor:
        box = slice(planes.start + slab.start, planes.start + slab.stop), rows, columns
        resampled = fine.resample(coarse.lattice, box=box, outside=0)  # where no label then wins
        wins, won = _winning(resampled), _winning(coarse.values[:, *box].float())
        won *= resampled.abs().amax(0).sign()
        return torch.stack([(wins * won).sum((1, 2, 3)), (wins + won).sum((1, 2, 3))])

    shared, sizes = torch.stack(in_slabs(counts, coarse.values[:, planes].movedim(1, 0))).sum(0)
    return list((2 * shared / sizes.clamp_min(1)).tolist())


def _winning(logits: Tensor) -> Tensor:
    """For each label, 1 where it wins and 0 elsewhere. Torch's `argmax` takes several times as long."""
    return (logits[1:] - best_two(logits)[1]).sign_().relu_()


def uncertainties_from(logits: Volume, labels: Sequence[str], limits: Mapping[str, float]) -> dict[str, Uncertainty]:
    """Takes the network's answer before the CRF, which makes everything look sure. A quarter of the voxels will do."""
    grid = logits.lattice
    assert isinstance(grid, Grid)
    some = logits.values[:, :, ::2, ::2]
    slabs = in_slabs(lambda slab: _sizes_and_errors(some[:, slab]), some.movedim(1, 0))
    sizes, errors = torch.cat(slabs, dim=2).double().cpu().numpy()
    return {
        label: Uncertainty(grid.heights_mm, size, error, limits.get(label, np.inf))
        for label, size, error in zip(labels, sizes, errors, strict=True)
    }


def _sizes_and_errors(logits: Tensor) -> Tensor:
    values = logits.float().contiguous()
    probabilities = (values - values.amax(0)).clamp_(min=-_LOGIT_RANGE).exp_()
    probabilities = probabilities[1:].div_(probabilities.sum(0))
    torch.threshold_(probabilities, _LEAST_PROBABILITY, 0)
    return torch.stack([probabilities.sum((2, 3)), probabilities.minimum(1 - probabilities).sum((2, 3))])
