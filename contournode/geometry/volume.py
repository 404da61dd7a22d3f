"""Tensors that know where they lie in the patient, and resampling between them."""

from dataclasses import dataclass
from functools import reduce

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from contournode.geometry.grids import Box, Floats, Lattice, SliceStack, map_axes, map_indices, whole
from contournode.geometry.slabs import shared_out

_PLANNING_PIXEL_MM = 1.0
_PLANNING_SLICE_MM = 3.05
_SLICES_AT_ONCE = 8
_VALUES_AT_ONCE = 2**20  # few enough to stay in the processor's cache


@dataclass(frozen=True)
class Volume:
    """Values shaped (channels, slices, rows, columns). They reach half a voxel past the outer centres."""

    values: Tensor
    lattice: Lattice

    def at(self, indices: Tensor, outside: float) -> Tensor:
        """Interpolate at (z, y, x, 3) fractional indices."""
        unit = ((2 * indices + 1) / indices.new_tensor(self.lattice.shape) - 1).flip(-1)
        sampled = functional.grid_sample(
            self.values[None].float(), unit[None], padding_mode="border", align_corners=False
        )[0]
        return sampled.masked_fill_(unit.abs().amax(-1) > 1, outside)

    def resample(
        self, target: Lattice, *, outside: float, box: Box | None = None, dtype: torch.dtype = torch.float32
    ) -> Tensor:
        """Interpolate onto another lattice, or a block of it. Channels that are last in memory stay so."""
        box = box or whole(target.shape)
        axes = map_axes(target, box, self.lattice)
        if axes is None:
            return self._resample_oblique(target, box, outside).to(dtype)
        wanted, sizes = dict(axes), self.lattice.shape
        channels_at = 3 if len(self.values) > 1 and self.values.stride(0) == 1 else 0
        first_dim = 0 if channels_at else 1
        y, x = (_Taps.at(wanted[axis], sizes[axis], self.values.device, dtype) for axis in (1, 2))
        source = self.values[:, :, y.used, x.used]
        shape = [len(wanted[axis]) for axis in range(3)]
        shape.insert(channels_at, len(source))
        values = source.new_empty(shape, dtype=dtype).movedim(channels_at, 0)
        # A few slices at a time, so that a whole scan never exists as floats.
        slices_at_once = max(_VALUES_AT_ONCE // max(source[:, 0].numel(), values[:, 0].numel()), _SLICES_AT_ONCE)

        def fill(first: int) -> None:
            part = slice(first, first + slices_at_once)
            z = _Taps.at(wanted[0][part], sizes[0], source.device, dtype)
            planes = source[:, z.used].movedim(0, channels_at)
            # Gathering columns is the slow step, so it is done while there are fewest rows and slices.
            for axis, taps in sorted(enumerate((z, y, x)), key=lambda each: 1 if each[0] == 2 else each[1].growth):
                planes = taps.interpolate(planes, first_dim + axis)
            values[:, part] = planes.movedim(channels_at, 0)

        shared_out(fill, range(0, values.shape[1], slices_at_once))
        for axis in range(3):
            if len(past := np.flatnonzero(np.abs(wanted[axis] - (sizes[axis] - 1) / 2) > sizes[axis] / 2 + 0.001)):
                values.index_fill_(axis + 1, torch.tensor(past, device=source.device), outside)
        order = [axis + 1 for axis, _ in axes]
        return values if order == [1, 2, 3] else values.permute(0, *order).contiguous()

    def _resample_oblique(self, target: Lattice, box: Box, outside: float) -> Tensor:
        source = Volume(self.values.float(), self.lattice)
        slabs = []
        for first in range(box[0].start, box[0].stop, _SLICES_AT_ONCE):
            slab = (slice(first, min(first + _SLICES_AT_ONCE, box[0].stop)), box[1], box[2])
            slabs.append(source.at(source.values.new_tensor(map_indices(target, slab, self.lattice)), outside))
        return torch.cat(slabs, dim=1)


@dataclass(frozen=True)
class _Taps:
    """Linear interpolation along one axis, which is far quicker than gathering each voxel's eight neighbours."""

    used: slice  # of the source; the indices count from its start
    below: Tensor | None  # None when the positions are those very voxels
    above: Tensor | None  # None when every position is a voxel's centre
    weights: Tensor  # of those above

    @classmethod
    def at(cls, indices: Floats, size: int, device: torch.device, dtype: torch.dtype) -> "_Taps":
        within = indices.clip(0, size - 1).round(6)
        below, above = np.floor(within).astype(int), np.ceil(within).astype(int)
        used = slice(int(below.min()), int(above.max()) + 1)
        is_between = (above > below).any()
        is_moved = is_between or (np.diff(below) != 1).any()
        lower = torch.tensor(below - used.start, device=device) if is_moved else None
        upper = torch.tensor(above - used.start, device=device) if is_between else None
        return cls(used, lower, upper, torch.tensor(within - below, dtype=dtype, device=device))

    @property
    def growth(self) -> float:
        return len(self.weights) / int(self.used.stop - self.used.start)

    def interpolate(self, values: Tensor, dim: int) -> Tensor:
        def take(indices: Tensor) -> Tensor:
            if dim < 3:
                return values.index_select(dim, indices).to(self.weights.dtype)
            return values.gather(dim, indices.expand(*values.shape[:3], -1)).to(self.weights.dtype)

        if self.below is None:
            return values
        if self.above is None:
            return take(self.below)
        weights = self.weights.view(-1, *[1] * (3 - dim))
        if dim == 2:  # or torch would work through a few channels at a time
            weights = weights.expand(-1, values.shape[3]).contiguous()
        return take(self.below).lerp_(take(self.above), weights)


def planning_volume(hu: NDArray[np.int16], stack: SliceStack) -> Volume:
    """Average fine pixels and thin slices to about 1 x 1 x 3 mm, so that their noise is a planning CT's."""
    rows, columns = (max(1, round(_PLANNING_PIXEL_MM / spacing)) for spacing in stack.pixel_spacing_mm)
    groups = _slice_groups(stack)
    values = torch.from_numpy(np.ascontiguousarray(hu))
    if rows == columns == 1 and len(groups) == len(hu):
        return Volume(values[None], stack)
    slabs = shared_out(
        lambda group: pixels_averaged(values[group].float().mean(0, keepdim=True), rows, columns).round().short(),
        groups,
    )
    return Volume(torch.stack(slabs, dim=1), stack.merged(groups, rows, columns))


def pixels_averaged(planes: Tensor, rows: int, columns: int) -> Tensor:
    """The mean of each block of pixels. On a CPU this is several times quicker than `avg_pool2d`."""
    sums = reduce(torch.add, planes.float().unfold(-2, rows, rows).unbind(-1))
    return reduce(torch.add, sums.unfold(-1, columns, columns).unbind(-1)) / (rows * columns)


def _slice_groups(stack: SliceStack) -> list[slice]:
    groups: list[slice] = []
    thicknesses_mm = stack.thicknesses_mm
    for index in range(len(thicknesses_mm)):
        if groups and thicknesses_mm[groups[-1].start : index + 1].sum() <= _PLANNING_SLICE_MM:
            groups[-1] = slice(groups[-1].start, index + 1)
        else:
            groups.append(slice(index, index + 1))
    return groups if len(groups) > 1 else [slice(0, 1), slice(1, len(thicknesses_mm))]
