"""A structure as a signed field, whose zero level is its surface."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from scipy import ndimage
from torch import Tensor

from contournode.cores import side_by_side
from contournode.geometry.grids import Box, Floats, Grid, Lattice, widened
from contournode.geometry.slabs import in_slabs
from contournode.geometry.volume import Volume
from contournode.pipeline.pieces import Pieces
from contournode.results import FlagKind, Note

# Fields are clipped here, so that interpolation places a surface by its nearest voxels and not by far, sure ones.
SURE = 6.0
IN_SLICE = np.pad(ndimage.generate_binary_structure(2, 1)[None], ((1, 1), (0, 0), (0, 0)))
TOUCHING = np.ones((3, 3, 3), bool)


@dataclass(frozen=True, eq=False)
class Anomaly:
    """What becomes a flag, once the scan's own slices can be named."""

    kind: FlagKind
    finding: str  # a sentence without its full stop
    z_mm: ArrayLike  # its lowest and highest are the ends of what to check


@dataclass(frozen=True, eq=False)
class Region:
    """The field is the structure's logit less that of its best rival, in a box just larger than the structure."""

    field: NDArray[np.float32]
    grid: Grid
    notes: tuple[Note, ...] = ()
    anomalies: tuple[Anomaly, ...] = ()

    @cached_property
    def mask(self) -> NDArray[np.bool_]:
        return self.field > 0

    @property
    def volume_ml(self) -> float:
        return float(np.count_nonzero(self.mask) * self.grid.voxel_ml)

    @cached_property
    def points_mm(self) -> Floats:
        """The (x, y, z) of its voxels, in the order of `field[mask]`."""
        points_mm = np.empty((3, np.count_nonzero(self.mask)))
        for axis, indices in enumerate(np.ix_(*map(np.arange, self.mask.shape))[::-1]):
            along_mm = indices * self.grid.spacing_mm[2 - axis] + self.grid.origin_mm[axis]
            points_mm[axis] = np.broadcast_to(along_mm, self.mask.shape)[self.mask]
        return points_mm.T

    @property
    def limits_mm(self) -> Floats:
        """The lowest and the highest (x, y, z) of its voxels' centres."""
        box = bounding_box(self.mask, margin=0)
        assert box is not None
        return self.grid.to_patient([[axis.start for axis in box], [axis.stop - 1 for axis in box]])

    @cached_property
    def centre_mm(self) -> Floats:
        plane = self.mask.sum(axis=0, dtype=np.uint16)
        counts = np.array([np.count_nonzero(each) for each in self.mask]), plane.sum(axis=1), plane.sum(axis=0)
        return self.grid.to_patient([along @ np.arange(len(along)) / along.sum() for along in counts])

    def as_volume(self) -> Volume:
        return Volume(torch.from_numpy(self.field)[None], self.grid)

    def field_on(self, lattice: Lattice, box: Box | None = None) -> NDArray[np.float32]:
        return self.as_volume().resample(lattice, box=box, outside=-SURE)[0].numpy()

    def hu(self, image: Volume) -> NDArray[np.float32]:
        """The image on this region's grid; NaN outside the scan."""
        return image.resample(self.grid, outside=torch.nan)[0].cpu().numpy()

    def keeping(self, kept: NDArray[np.bool_]) -> "Region | None":
        """Drop the structure's voxels outside `kept`, and shrink the box to what is left."""
        box = bounding_box(self.mask & kept)
        if box is None:
            return None
        field = self.field[box].copy()
        field[self.mask[box] & ~kept[box]] = -SURE
        return replace(self, field=field, grid=self.grid.cropped(box))

    def flagged(self, kind: FlagKind, finding: str, z_mm: ArrayLike) -> "Region":
        return replace(self, anomalies=(*self.anomalies, Anomaly(kind, finding, z_mm)))

    def main_pieces(self, *, least_share: float) -> "Region":
        """Keep the pieces that are at least this share of the largest."""
        pieces = Pieces(self.mask, TOUCHING)
        region = self.keeping(pieces.painted(pieces.sizes >= least_share * pieces.sizes.max()))
        assert region is not None
        return region

    def filled(self) -> "Region":
        """Close the holes within each slice."""
        return replace(self, field=np.where(holes_in_slices(self.mask), np.float32(SURE), self.field))


def holes_in_slices(mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    # Framed and laid end to end, the slices share one outside, which is the first space that is met.
    framed = np.ones(np.add(mask.shape, (0, 2, 2)), bool)
    framed[:, 1:-1, 1:-1] = ~mask
    spaces = Pieces(framed.reshape(1, -1, mask.shape[2] + 2), IN_SLICE)
    return spaces.painted(np.arange(spaces.count + 1) > 1).reshape(framed.shape)[:, 1:-1, 1:-1]


def dilated(mask: NDArray[np.bool_], pixels: int = 1, slices: int = 0) -> NDArray[np.bool_]:
    """Dilate by a box. Shifts that double the reach each time are many times quicker than a general filter."""
    radii = slices, pixels, pixels
    framed = np.zeros(np.add(mask.shape, radii), np.uint8)
    framed[slices:, pixels:, pixels:] = mask.view(np.uint8)
    # Each voxel takes in those that follow it. The frame centres their box, and keeps rows and slices apart.
    flat = framed.ravel()
    for radius, stride in zip(radii, framed.strides, strict=True):
        width = 1
        while (step := min(width, 2 * radius + 1 - width)) > 0:
            flat[: -step * stride] |= flat[step * stride :]
            width += step
    return framed[: mask.shape[0], : mask.shape[1], : mask.shape[2]].view(bool).copy()


def eroded(mask: NDArray[np.bool_], pixels: int = 1) -> NDArray[np.bool_]:
    return ~dilated(~mask, pixels)


def bounding_box(mask: NDArray[np.bool_], *, margin: int = 2) -> Box | None:
    return _box_of(np.asarray(mask.any(axis=(1, 2))), np.asarray(mask.any(axis=0)), margin=margin)


def _box_of(slices: NDArray[np.bool_], plane: NDArray[np.bool_], *, margin: int) -> Box | None:
    spans = [np.flatnonzero(present) for present in (slices, plane.any(axis=1), plane.any(axis=0))]
    if not len(spans[0]):
        return None
    box = [slice(int(span[0]), int(span[-1]) + 1) for span in spans]
    return widened(box, (margin,) * 3, (len(slices), *plane.shape))


def best_two(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The highest of each voxel's logits, and the next highest."""
    best, second = logits[0].maximum(logits[1]), logits[0].minimum(logits[1])
    for channel in logits[2:]:
        torch.maximum(second, best.minimum(channel), out=second)
        torch.maximum(best, channel, out=best)
    return best, second


def regions_from(logits: Volume, labels: Sequence[str]) -> dict[str, Region]:
    """One region for each label that wins a voxel. No two overlap, however they are then interpolated."""
    values, grid = logits.values, logits.lattice
    assert isinstance(grid, Grid)
    best, second = values.new_empty((2, *grid.shape))

    def projections(slab: slice) -> tuple[Tensor, Tensor]:
        """Of each label's lead. Torch compares far more slowly than it reduces."""
        best[slab], second[slab] = best_two(values[:, slab])
        lead = values[1:, slab] - second[slab]
        return lead.amax((2, 3)), lead.amax(1)

    of_slices, of_planes = zip(*in_slabs(projections, values.movedim(1, 0)), strict=True)
    slices, planes = ((lead > 0).cpu().numpy() for lead in (torch.cat(of_slices, 1), reduce(torch.maximum, of_planes)))

    def region_of(index: int) -> Region | None:
        if (box := _box_of(slices[index], planes[index], margin=2)) is None:
            return None
        own = values[index + 1][box]
        field = (own - second[box]).clamp_(0, SURE).add_((own - best[box]).clamp_(min=-SURE))
        return Region(field.float().cpu().numpy(), grid.cropped(box))

    regions = side_by_side(region_of, range(len(labels)))
    return {label: region for label, region in zip(labels, regions, strict=True) if region}
