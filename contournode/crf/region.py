"""Where a group's mean field has work to do."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Self

import torch
from torch import Tensor

from contournode.crf.gaussian import near
from contournode.crf.parameters import Kernels
from contournode.geometry.grids import Box, Triple, widened

# Past this many logits a probability is within about 1% of 0 or 1, so holding it still hardly changes a message.
_SURE_LOGITS = 4.5
# Symmetric normalisation lets a message exceed its weight a little.
_SPARE_LOGITS = 1.0
# Where a structure is no likelier than this for two kernel widths around, every message speaks against it.
_HAZE = 0.25
# Bounds time and memory when a network is unsure almost everywhere.
_MOST_UNSURE_VOXELS = 400_000


def flat_index(indices: Tensor, shape: Sequence[int]) -> Tensor:
    """Map (3, voxels) indices to positions in a flattened volume."""
    return (indices[0] * shape[1] + indices[1]) * shape[2] + indices[2]


def box_start(box: Box, device: torch.device) -> Tensor:
    return torch.tensor([[axis.start] for axis in box], device=device)


def _probability(logits: float) -> float:
    return 1 / (1 + math.exp(-logits))


def _box_of(probability: Tensor, reach_voxels: Sequence[int]) -> Box | None:
    """The block, with a voxel to spare, outside which a structure is surely absent or is only a faint, far haze."""
    plane = probability.amax(dim=0)
    profiles = (probability.amax(dim=(1, 2)), plane.amax(dim=1), plane.amax(dim=0))
    spans = []
    for profile, reach in zip(profiles, reach_voxels, strict=True):
        present, core = ((profile > least).nonzero()[:, 0].tolist() for least in (_probability(-_SURE_LOGITS), _HAZE))
        if not present:
            return None
        core = core or present
        spans.append(slice(max(present[0], core[0] - reach), min(present[-1], core[-1] + reach) + 1))
    return widened(spans, (1, 1, 1), probability.shape)


def _within(probability: Tensor, logits: float) -> Tensor:
    return (probability - 0.5).abs_() < _probability(logits) - 0.5


def _mark_both_sides_of_surface(marks: Tensor, inside: Tensor) -> None:
    for axis, size in enumerate(inside.shape):
        crossed = inside.narrow(axis, 0, size - 1) ^ inside.narrow(axis, 1, size - 1)
        for start in (0, 1):
            marks.narrow(axis, start, size - 1).logical_or_(crossed)


@dataclass(frozen=True)
class CrfRegion:
    """The voxels that are updated. All others keep the network's probabilities, and send constant messages."""

    structure_boxes: tuple[Box | None, ...]
    box: Box  # around all the structures
    unsure: Tensor  # a mask of the whole volume
    indices: Tensor  # (3, unsure voxels)

    @classmethod
    def find(cls, structures: Sequence[Tensor], spacing_mm: Triple, kernels: Kernels) -> Self | None:
        """From each structure's probabilities. Returns None when nothing could change."""
        widest_mm = max(kernels.smoothness_mm, kernels.appearance_mm)
        reach_voxels = [math.ceil(2 * widest_mm / step_mm) for step_mm in spacing_mm]
        boxes = tuple(_box_of(probability, reach_voxels) for probability in structures)
        present = [(probability[box], box) for probability, box in zip(structures, boxes, strict=True) if box]
        if not present:
            return None
        z, y, x = (
            slice(min(box[axis].start for _, box in present), max(box[axis].stop for _, box in present))
            for axis in range(3)
        )
        unsure = torch.zeros_like(structures[0], dtype=torch.bool)
        for probability, box in present:
            unsure[box] |= _within(probability, _SURE_LOGITS)
            # A polygon is interpolated between the two sides, so both must move, however sure one is.
            _mark_both_sides_of_surface(unsure[box], probability > 0.5)

        if (overturnable_logits := kernels.total_weight + _SPARE_LOGITS) > _SURE_LOGITS:
            # Heavy kernels can overturn surer voxels too, but only where other labels are close.
            close = torch.zeros_like(unsure)
            close[z, y, x] = near(unsure[z, y, x], spacing_mm, widest_mm)
            for probability, box in present:
                unsure[box] |= _within(probability, overturnable_logits) & close[box]

        indices = unsure[z, y, x].nonzero().T.contiguous() + box_start((z, y, x), unsure.device)
        if indices.shape[1] > _MOST_UNSURE_VOXELS:
            positions = flat_index(indices, unsure.shape)
            sureness = reduce(torch.minimum, ((each.view(-1)[positions] - 0.5).abs_() for each in structures))
            indices = indices[:, sureness.sort(stable=True).indices[:_MOST_UNSURE_VOXELS].sort().values]
            unsure.zero_()[tuple(indices)] = True
        return cls(boxes, (z, y, x), unsure, indices) if indices.numel() else None
