"""Dose-volume histograms (DVHs)."""

from dataclasses import dataclass
from itertools import product
from math import floor, log10, sqrt
from typing import Self

import numpy as np
import scipy  # which loads ndimage on first use, so that a cohort that needs none starts sooner

from contournode.dose.grids import Dose, DoseGrid
from contournode.dose.sampling import Ints, ScanLines
from contournode.geometry.grids import Floats, box_around, padded, whole

_POINTS = (2**14, 2**18)
_POINT_ML = 0.03  # what one point stands for, as far as those limits allow
_FINE_ML = 0.0003
_HOTTEST_POINTS = 64
_SLAB_REACH_MM = 3
_SHIFTED_POINTS = 2**12
_STEPS = np.array([step for step in product((-1, 0, 1), repeat=3) if any(step)])
_DIRECTIONS = _STEPS / np.linalg.norm(_STEPS, axis=1, keepdims=True)


@dataclass(frozen=True, eq=False)
class Dvh:
    """A cumulative DVH of the part of a structure that lies in the dose grid.

    Attributes:
        gy: Ascending doses, from the least to the greatest in the structure.
        at_least_ml: The volume that gets each of them or more.
        mean_gy: The mean dose.
    """

    gy: Floats
    at_least_ml: Floats
    mean_gy: float

    @classmethod
    def of(cls, gy: Floats, ml: Floats) -> Self:
        """From points' doses and volumes. Bins start at round doses, so that a plateau at one counts for it."""
        least, most = float(gy.min()), float(gy.max())
        width = 10.0 ** floor(log10(max(most, 1e-6) / 1000))
        bins = (gy * ((1 + 1e-6) / width)).astype(int)
        first = int(bins.min())
        at_least_ml = np.append(np.cumsum(np.bincount(bins - first, ml)[::-1])[::-1], 0)
        edges_gy = (first + np.arange(len(at_least_ml))) * width
        return cls(edges_gy.clip(least, most), at_least_ml, float(gy @ ml / ml.sum()))

    @property
    def volume_ml(self) -> float:
        """The volume that it covers."""
        return float(self.at_least_ml[0])

    def ml_with(self, gy: float) -> float:
        """The volume that gets this dose or more."""
        return float(self.ml_with_each(np.array([gy]))[0])

    def ml_with_each(self, gy: Floats) -> Floats:
        """Likewise, for many doses."""
        gy = gy * (1 - 1e-6)  # doses are held in single precision
        return np.asarray(np.where(gy <= self.gy[0], self.volume_ml, np.interp(gy, self.gy, self.at_least_ml)))

    def gy_to(self, ml: float) -> float:
        """The least dose in the hottest part of this volume."""
        count = int(np.searchsorted(-self.at_least_ml, -ml * (1 - 1e-9), side="right"))  # of the doses that reach it
        pair = slice(max(count - 1, 0), count + 1)
        return float(np.interp(ml, self.at_least_ml[pair][::-1], self.gy[pair][::-1]))


def dvh_of(lines: ScanLines, dose: Dose) -> Dvh | None:
    """None when the whole structure is outside the grid."""
    volume_ml, axes = lines.volume_ml, lines.outlines.axes
    count = int(np.clip(volume_ml / _POINT_ML, *_POINTS))
    points, planes = lines.points(count)
    gy, ml = dose.at(points @ axes), np.full(count, volume_ml / count)
    if np.isnan(gy).all():
        return None
    if ml[0] > _FINE_ML:
        # A lung's hottest 0.03 ml is one such point, so the region around the hottest is sampled again, finely.
        hottest = np.argpartition(np.nan_to_num(gy, nan=-1), -_HOTTEST_POINTS)[-_HOTTEST_POINTS:]
        reach_mm = 3 * np.cbrt(1000 * ml[0])
        low_mm, high_mm = _windows(points[hottest, :2], planes[hottest], len(lines.row_pitch_mm), reach_mm)
        part = lines.within(low_mm, high_mm)
        kept = ~np.all((points[:, :2] >= low_mm[planes]) & (points[:, :2] <= high_mm[planes]), axis=1)
        if kept.any() and part.volume_ml:
            fine = int(np.clip(part.volume_ml / _FINE_ML, _POINTS[0] // 4, count * 2))
            gy = np.append(gy[kept], dose.at(part.points(fine)[0] @ axes))
            rest_ml = np.full(kept.sum(), (volume_ml - part.volume_ml) / kept.sum())
            ml = np.append(rest_ml, np.full(fine, part.volume_ml / fine))
    # The extremes are usually on the surface.
    gy, ml = np.append(gy, dose.at(lines.vertices @ axes)), np.append(ml, np.zeros(len(lines.vertices)))
    # Inside, the greatest dose is at a voxel's centre.
    peaks_mm = voxels_above(
        dose, float(np.nanmax(gy)) * (1 + 1e-6) + 1e-9, around_mm=padded(lines.vertices @ axes, _SLAB_REACH_MM)
    )
    peaks_gy = dose.at(peaks_mm[lines.outlines.contains(peaks_mm)])
    gy, ml = np.append(gy, peaks_gy), np.append(ml, np.zeros(len(peaks_gy)))
    known = ~np.isnan(gy)
    return Dvh.of(gy[known], ml[known]) if ml[known].any() else None


def voxels_above(dose: Dose, gy: float, around_mm: Floats | None = None) -> Floats:
    """The centres of the dose voxels that get this much or more: all, or those in the box around some points."""
    found = []
    for grid, least_gy in _least_shares(dose, gy):
        box = whole(grid.stack.shape) if around_mm is None else box_around(grid.stack, around_mm)
        block = grid.gy[box]
        indices = np.column_stack(np.unravel_index(np.flatnonzero(block >= least_gy), block.shape))
        found.append(grid.stack.to_patient(indices + np.array([axis.start for axis in box])))
    points_mm = np.concatenate(found)
    return points_mm if len(found) == 1 else points_mm[dose.at(points_mm) >= gy]


def _least_shares(dose: Dose, gy: float) -> list[tuple[DoseGrid, float]]:
    """A physical dose for each grid, which one of them must reach wherever their sum gives this much."""
    if dose.phases:
        return [share for phase in dose.phases for share in _least_shares(phase, gy / len(dose.phases))]
    if dose.eqd2:
        fractions, ratio_gy = dose.eqd2.fractions, dose.eqd2.alpha_beta_gy
        gy = fractions / 2 * (sqrt(ratio_gy**2 + 4 * gy * (2 + ratio_gy) / fractions) - ratio_gy)
    return [(grid, gy / len(dose.grids)) for grid in dose.grids]


def _windows(points_mm: Floats, planes: Ints, count: int, reach_mm: float) -> tuple[Floats, Floats]:
    """On each plane, the corners of a rectangle around the points on it and on its neighbours."""
    low_mm, high_mm = np.full((count, 2), 1e9), np.full((count, 2), -1e9)
    np.minimum.at(low_mm, planes, points_mm - reach_mm)
    np.maximum.at(high_mm, planes, points_mm + reach_mm)
    return scipy.ndimage.minimum_filter1d(low_mm, 3, axis=0), scipy.ndimage.maximum_filter1d(high_mm, 3, axis=0)


def shifted_dvhs(lines: ScanLines, dose: Dose, shift_mm: float) -> list[Dvh]:
    """With the structure moved this far in each of 26 directions; none if any of those takes it out of the grid."""
    points_mm = lines.points(_SHIFTED_POINTS)[0] @ lines.outlines.axes
    gy = dose.at((points_mm + shift_mm * _DIRECTIONS[:, None]).reshape(-1, 3)).reshape(len(_DIRECTIONS), -1)
    ml = np.full(_SHIFTED_POINTS, lines.volume_ml / _SHIFTED_POINTS)
    return [] if np.isnan(gy).any() else [Dvh.of(moved, ml) for moved in gy]
