"""The two kernels' messages to a region's unsure voxels.

Both take and give (labels, unsure voxels), where label 0 is everything outside the group. Both are normalised
symmetrically: the kernel between two voxels is divided by the square root of each one's sum over the volume.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from contournode.crf.gaussian import SeparableFilter, axis_matrices, near
from contournode.crf.lattice import PermutohedralLattice
from contournode.crf.parameters import Kernels
from contournode.crf.region import CrfRegion, box_start, flat_index
from contournode.geometry.grids import Box, Triple, widened

_HU_RANGE = (-1024.0, 3071.0)
_REACH_WIDTHS = 2.0  # Sure voxels farther than this from every unsure one are not heard.
_SAMPLE_WIDTHS = 0.65  # Nearer ones are sampled about this far apart.
_MOST_SAMPLES = 600_000  # Bounds the lattice's memory.


@dataclass(frozen=True)
class _LabelField:
    """One label's probabilities in its own box."""

    values: Tensor
    filter: SeparableFilter
    members: Tensor  # the unsure voxels that lie in the box
    positions: Tensor  # where they are in the flattened values


class Smoothness:
    """The kernel of distance alone, computed exactly."""

    def __init__(self, structures: Sequence[Tensor], region: CrfRegion, spacing_mm: Triple, kernels: Kernels) -> None:
        matrices = []
        for matrix in axis_matrices(region.unsure, spacing_mm, kernels.smoothness_mm):
            scale = matrix.sum(dim=1).rsqrt()
            matrices.append(matrix * scale * scale[:, None])
        matrices[0] *= kernels.smoothness_weight

        def field(values: Tensor, box: Box) -> _LabelField:
            indices = region.indices - box_start(box, values.device)
            sizes = torch.tensor(values.shape, device=values.device)[:, None]
            members = ((indices >= 0) & (indices < sizes)).all(dim=0).nonzero()[:, 0]
            cropped = SeparableFilter([matrix[axis, axis] for matrix, axis in zip(matrices, box, strict=True)])
            return _LabelField(values, cropped, members, flat_index(indices, values.shape).index_select(0, members))

        self._fields = {
            label: field(probability[box].clone(memory_format=torch.contiguous_format), box)
            for label, (probability, box) in enumerate(zip(structures, region.structure_boxes, strict=True), start=1)
            if box
        }
        rest = torch.ones_like(structures[0][region.box], memory_format=torch.contiguous_format)
        for probability in structures:
            rest -= probability[region.box]
        self._fields[0] = field(rest, region.box)

        # Everything beyond the region's box is label 0, so its message is the kernel's sum over there.
        def kernel_sum(box: Box) -> Tensor:
            z, y, x = (
                matrix[:, axis].sum(dim=1).index_select(0, indices)
                for matrix, axis, indices in zip(matrices, box, region.indices, strict=True)
            )
            return z * y * x

        self._from_beyond = kernel_sum((slice(None),) * 3) - kernel_sum(region.box)

    def add_to(self, total: Tensor, probabilities: Tensor) -> None:
        total[0] += self._from_beyond
        for label, field in self._fields.items():
            field.values.view(-1).scatter_(0, field.positions, probabilities[label].index_select(0, field.members))
            heard = field.filter(field.values).view(-1).index_select(0, field.positions)
            total[label].scatter_add_(0, field.members, heard)


def appearance_features(indices: Tensor, hu: Tensor, spacing_mm: Triple, kernels: Kernels) -> Tensor:
    """Position and intensity, (4, voxels), in widths of the appearance kernel."""
    widths_per_voxel = torch.tensor(spacing_mm, dtype=torch.float32, device=hu.device) / kernels.appearance_mm
    intensity = hu.reshape(-1).index_select(0, flat_index(indices, hu.shape)).float().clamp_(*_HU_RANGE)
    return torch.cat([indices * widths_per_voxel[:, None], intensity[None] / kernels.appearance_hu])


def _sample_sure_voxels(region: CrfRegion, spacing_mm: Triple, width_mm: float) -> tuple[Tensor, int]:
    """The indices of sure voxels that the unsure ones can hear, and how many voxels each stands for."""
    reach_mm = _REACH_WIDTHS * width_mm
    shape, device = region.unsure.shape, region.unsure.device
    box = widened(region.box, [math.ceil(reach_mm / step_mm) for step_mm in spacing_mm], shape)
    unsure = region.unsure[box]
    strides = [
        max(1, min(round(_SAMPLE_WIDTHS * width_mm / step_mm), size // 8))
        for step_mm, size in zip(spacing_mm, unsure.shape, strict=True)
    ]
    while True:
        sampled = near(unsure, spacing_mm, reach_mm, strides) & ~unsure[:: strides[0], :: strides[1], :: strides[2]]
        if sampled.count_nonzero() <= _MOST_SAMPLES:
            break
        strides[min(range(3), key=lambda axis: strides[axis] * spacing_mm[axis])] += 1
    indices = sampled.nonzero().T * torch.tensor(strides, device=device)[:, None] + box_start(box, device)
    return indices, math.prod(strides)


class Appearance:
    """The kernel of distance and intensity, approximated on a lattice.

    The network's answer is filtered once, sure voxels included. Each step then filters only the change from it.
    """

    def __init__(
        self,
        structures: Sequence[Tensor],
        initial: Tensor,
        region: CrfRegion,
        hu: Tensor,
        spacing_mm: Triple,
        kernels: Kernels,
    ) -> None:
        count = region.indices.shape[1]
        sure, voxels_per_sample = _sample_sure_voxels(region, spacing_mm, kernels.appearance_mm)
        self._lattice = PermutohedralLattice(
            appearance_features(torch.cat([region.indices, sure], dim=1), hu, spacing_mm, kernels)
        )

        mass = initial.new_ones(count + sure.shape[1], 1)
        mass[count:] = voxels_per_sample
        scale = (kernels.appearance_weight / self._lattice.filter(mass)).sqrt_()
        self._scale, self._initial = scale[:count, 0], initial

        positions = flat_index(sure, hu.shape)
        shares = torch.stack([probability.view(-1).index_select(0, positions) for probability in structures])
        sent = torch.cat([initial, torch.cat([1 - shares.sum(dim=0, keepdim=True), shares])], dim=1)
        self._first_heard = self._lattice.filter(sent.T.mul_(scale * mass), count)
        self._lattice.keep_first(count)

    def add_to(self, total: Tensor, probabilities: Tensor) -> None:
        heard = self._lattice.filter((probabilities - self._initial).mul_(self._scale).T).add_(self._first_heard)
        total.addcmul_(heard.T, self._scale)
