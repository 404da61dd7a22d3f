"""How thick a slab each plane of an ROI stands for. An ROI's own planes decide, wherever they are enough to tell."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from contournode.geometry.grids import Floats

SAME_PLANE_MM = 0.05
_THICKEST_SLICE_MM = 12.5
_GAP = 1.5  # a step of this many slices or more leaves one out
_OFF_SLICE = 0.25  # of a slice; exports round their coordinates
_SPARSE_STEPS = 4  # fewer that skip the CT's slices are separate pieces


@dataclass(frozen=True, eq=False)
class Slabs:
    """Parallel planes, and how far the slab of each reaches. With no known thickness, that is 0."""

    heights_mm: Floats  # along the planes' normal, ascending
    below_mm: Floats
    above_mm: Floats

    @classmethod
    def of_slices(cls, heights_mm: Floats) -> Self:
        """Each reaches halfway to its neighbours."""
        half_steps_mm = np.pad(np.diff(heights_mm), 1, mode="edge") / 2
        return cls(heights_mm, half_steps_mm[:-1], half_steps_mm[1:])

    def __getitem__(self, planes: list[int]) -> "Slabs":
        return Slabs(self.heights_mm[planes], self.below_mm[planes], self.above_mm[planes])

    @property
    def bottoms_mm(self) -> Floats:
        return self.heights_mm - self.below_mm

    @property
    def tops_mm(self) -> Floats:
        return self.heights_mm + self.above_mm

    @property
    def length_mm(self) -> float:
        return float((self.below_mm + self.above_mm).sum())

    def nearest(self, heights_mm: Floats) -> list[int]:
        between_mm = (self.heights_mm[1:] + self.heights_mm[:-1]) / 2
        return list(np.searchsorted(between_mm, heights_mm).tolist())

    def holding(self, heights_mm: Floats) -> list[int]:
        """The slab in which each height lies, or -1."""
        planes = np.searchsorted(self.bottoms_mm, heights_mm, side="right") - 1
        return list(np.where((planes >= 0) & (heights_mm <= self.tops_mm[planes]), planes, -1).tolist())

    def pitch_mm(self, heights_mm: Floats) -> Floats:
        """The distance between slices at each height."""
        near = self[self.nearest(heights_mm)]
        return np.asarray(2 * np.where(heights_mm < near.heights_mm, near.below_mm, near.above_mm))


def on_slices(heights_mm: Floats, ct: Slabs) -> Slabs | None:
    """The CT's own slabs, unless the planes lie between its slices or skip them regularly."""
    places = ct.nearest(heights_mm)
    skips, slabs = np.diff(places), ct[places]
    is_on = np.all(np.abs(slabs.heights_mm - heights_mm) <= _OFF_SLICE * ct.pitch_mm(heights_mm)) and np.all(skips)
    is_sparse = len(skips) >= _SPARSE_STEPS and np.quantile(skips, 0.25, method="lower") > 1
    return slabs if is_on and not is_sparse else None


def from_planes(heights_mm: Floats, slices: Slabs | None = None) -> tuple[Slabs, bool]:
    """An ROI's slabs, and whether it is taken to be joined across slices that it skips.

    `slices` stands for the CT. It gives the pitch to an ROI with too few planes, and tells a gap from thicker slices.
    """
    steps_mm = np.diff(heights_mm)
    short_mm = steps_mm[steps_mm <= _THICKEST_SLICE_MM]
    own_mm = float(np.quantile(short_mm, 0.25, method="lower")) if len(short_mm) else np.nan
    if slices is None:
        repeats = np.isclose(steps_mm[1:], steps_mm[:-1], rtol=0.05)
        is_regular = (np.append(repeats, False) | np.append(False, repeats))[: len(steps_mm)]
        is_slice_step, alone_mm = is_regular & (steps_mm <= _THICKEST_SLICE_MM), np.full(len(heights_mm), own_mm)
    else:
        is_slice_step = steps_mm <= _GAP * slices.pitch_mm(heights_mm[:-1] + steps_mm / 2)
        if np.isclose(short_mm, own_mm, rtol=0.05).sum() > 1:
            alone_mm = np.full(len(heights_mm), own_mm)
        else:
            own_mm, alone_mm = np.nan, slices.pitch_mm(heights_mm)
    is_joined = is_slice_step | (steps_mm <= _GAP * own_mm)
    joins_mm = np.where(is_joined, steps_mm, np.nan)
    below_mm, above_mm = np.append(np.nan, joins_mm), np.append(joins_mm, np.nan)
    # An end is as thick as its other side.
    below_mm, above_mm = (
        np.nan_to_num(np.where(np.isnan(side), np.where(np.isnan(other), alone_mm, other), side)) / 2
        for side, other in ((below_mm, above_mm), (above_mm, below_mm))
    )
    is_sparse = slices is not None and (is_joined & ~is_slice_step).sum() > len(steps_mm) / 2
    return Slabs(heights_mm, below_mm, above_mm), bool(is_sparse)
