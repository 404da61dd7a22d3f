"""Structures that are possible, and so are written, but are unusual or uncertain enough to check first."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from contournode.anatomy.catalogue import Group, ShapeKind, Usual, entry_for
from contournode.geometry.grids import Floats
from contournode.pipeline.findings import Findings, Shape
from contournode.pipeline.flags.uncertainty import Uncertainty
from contournode.pipeline.flags.wording import flag_slices, slices_between
from contournode.pipeline.locate import LUNGS
from contournode.pipeline.region import TOUCHING, Region
from contournode.pipeline.shapes.coronaries import RADIUS_MM, Tube
from contournode.results import Flag, FlagKind

_DIRECTIONS = (("right", "left"), ("front", "back"), ("feet", "head"))
_LEAST_PIECE_SHARE = 0.01
_MOST_JUMP_MM = 7.0  # sideways between planes, beyond a slope of 45 degrees
_MOST_SHORTFALL_MM = 30

Finding = tuple[FlagKind, str, ArrayLike]  # the kind, the words, and the heights to check


@dataclass(frozen=True, eq=False)
class _Subject:
    shape: Shape
    usual: Usual
    uncertainty: Uncertainty
    is_whole: bool

    @cached_property
    def centre_mm(self) -> Floats:
        return np.asarray(self.shape.points_mm.mean(axis=0))

    @cached_property
    def ends_mm(self) -> tuple[float, float]:
        return float(self.shape.points_mm[:, 2].min()), float(self.shape.points_mm[:, 2].max())

    @property
    def least_sure_mm(self) -> Floats:
        return self.uncertainty.worst_z_mm


def flag_structures(found: Findings, names: Collection[str]) -> Iterator[Flag]:
    """For those of the names that a model drew."""
    regions = found.regions
    heights_mm = [regions[name].points_mm[:, 2] for name in LUNGS if name in regions]
    lung_ends_mm = [float(end) for z_mm in heights_mm for end in (z_mm.min(), z_mm.max())]
    spine_mm, heart_mm = _spine_mm(found, lung_ends_mm), np.full(3, np.nan)  # an axis without a landmark is not judged
    if found.is_whole("Heart"):
        heart_mm = regions["Heart"].centre_mm
    for name in [name for name in found.shapes if name in names and name in found.uncertainties]:
        entry = entry_for(name)
        subject = _Subject(found.shapes[name], entry.usual, found.uncertainties[name], found.is_whole(name))
        landmark_mm = heart_mm if entry.group is Group.CARDIAC else spine_mm
        if entry.shape is ShapeKind.TUBE:
            needed_mm = lung_ends_mm
            if other := entry.usual.ends_below:
                passed_mm = [regions[other].centre_mm[2] - _MOST_SHORTFALL_MM] if found.is_whole(other) else []
                needed_mm = sorted(lung_ends_mm)[-1:] + passed_mm
            findings = [*_girth(subject), *_course(subject), *_position(subject, landmark_mm)]
            findings += _span(subject, needed_mm)
        else:
            findings = [*_volume(subject), *(_position(subject, landmark_mm) if subject.is_whole else ())]
        findings += [*_pieces(subject), *_unsure(subject)]
        if isinstance(subject.shape, Region):
            findings += [(each.kind, each.finding, each.z_mm) for each in subject.shape.anomalies]
        for kind, words, z_mm in findings:
            yield flag_slices(name, kind, words, found.stack, slices_between(found.stack, subject.centre_mm, z_mm))


def _spine_mm(found: Findings, lung_ends_mm: list[float]) -> Floats:
    """Over the middle of the cord, and level with the top of the lungs."""
    landmark_mm = np.full(3, np.nan)
    if lung_ends_mm and "SpinalCord" in found.shapes:
        cord_mm = found.shapes["SpinalCord"].points_mm
        if len(beside_mm := cord_mm[(cord_mm[:, 2] >= min(lung_ends_mm)) & (cord_mm[:, 2] <= max(lung_ends_mm))]):
            landmark_mm[:2] = beside_mm[:, :2].mean(axis=0)
    if lung_ends_mm and all(found.is_whole(name) for name in LUNGS if name in found.shapes):
        landmark_mm[2] = max(lung_ends_mm)
    return landmark_mm


def _volume(subject: _Subject) -> Iterator[Finding]:
    shape, (least_ml, most_ml) = subject.shape, subject.usual.volume_ml
    ml = shape.length_mm * np.pi * RADIUS_MM**2 / 1000 if isinstance(shape, Tube) else shape.volume_ml
    if ml > most_ml or (ml < least_ml and subject.is_whole):
        words = (
            f"The volume is unusually {'large' if ml > most_ml else 'small'} (usually {least_ml:g} to {most_ml:g} ml)"
        )
        yield FlagKind.VOLUME, words, subject.least_sure_mm


def _girth(subject: _Subject) -> Iterator[Finding]:
    assert isinstance(subject.shape, Region)
    length_mm = np.ptp(subject.ends_mm) + subject.shape.grid.spacing_mm[0]
    ml, (least_ml, most_ml) = subject.shape.volume_ml * 100 / length_mm, subject.usual.volume_ml
    if not least_ml <= ml <= most_ml:
        words = f"The volume of {ml:.0f} ml for each 100 mm of length is unusual (usually {least_ml:g} to {most_ml:g})"
        yield FlagKind.VOLUME, words, subject.least_sure_mm


def _position(subject: _Subject, landmark_mm: Floats) -> Iterator[Finding]:
    shift_mm = np.nan_to_num(subject.centre_mm - landmark_mm - subject.usual.offset_mm)
    axis = int(np.argmax(np.abs(shift_mm) - subject.usual.leeway_mm))
    if abs(shift_mm[axis]) > subject.usual.leeway_mm[axis]:
        towards = _DIRECTIONS[axis][int(shift_mm[axis] > 0)]
        words = f"The centre lies {abs(shift_mm[axis]):.0f} mm further towards the patient's {towards} than is usual"
        yield FlagKind.POSITION, words, subject.least_sure_mm


def _course(subject: _Subject) -> Iterator[Finding]:
    heights_mm, plane, counts = np.unique(subject.shape.points_mm[:, 2], return_inverse=True, return_counts=True)
    x_mm, y_mm = (np.bincount(plane, axis_mm) / counts for axis_mm in subject.shape.points_mm.T[:2])
    jumps_mm = np.hypot(np.diff(x_mm), np.diff(y_mm))
    excess_mm = jumps_mm - np.diff(heights_mm)
    if excess_mm.max(initial=0) > _MOST_JUMP_MM:
        worst = int(excess_mm.argmax())
        yield (
            FlagKind.POSITION,
            f"It jumps {jumps_mm[worst]:.0f} mm sideways between slices",
            heights_mm[worst : worst + 2],
        )


def _span(subject: _Subject, needed_mm: list[float]) -> Iterator[Finding]:
    if needed_mm:
        (low_mm, high_mm), lowest_mm, highest_mm = subject.ends_mm, min(needed_mm), max(needed_mm)
        if low_mm - lowest_mm > _MOST_SHORTFALL_MM:
            yield FlagKind.POSITION, "It ends unusually high in the chest", (lowest_mm, low_mm)
        if highest_mm - high_mm > _MOST_SHORTFALL_MM:
            yield (
                FlagKind.POSITION,
                f"It stops {highest_mm - high_mm:.0f} mm below the top of the lungs",
                (high_mm, highest_mm),
            )


def _pieces(subject: _Subject) -> Iterator[Finding]:
    if isinstance(region := subject.shape, Tube) or not subject.usual.pieces:
        return
    pieces, _ = ndimage.label(region.mask, TOUCHING)
    owners = pieces[region.mask]
    sizes = np.bincount(owners)
    counted = np.flatnonzero(sizes >= _LEAST_PIECE_SHARE * sizes.max())
    least, most = subject.usual.pieces
    if not least <= len(counted) <= most:
        words = f"It is in {len(counted)} piece{'s' * (len(counted) > 1)}, and usually {least}"
        smallest_mm = subject.shape.points_mm[owners == counted[sizes[counted].argmin()], 2]
        yield FlagKind.PIECES, words + (f" to {most}" if most > least else ""), smallest_mm


def _unsure(subject: _Subject) -> Iterator[Finding]:
    if subject.uncertainty.share > subject.uncertainty.limit:
        yield FlagKind.UNSURE, "The network is unusually unsure of it", subject.least_sure_mm
    elif (dice := subject.uncertainty.stage_dice) is not None and dice < subject.uncertainty.least_stage_dice:
        yield FlagKind.UNSURE, "The model's coarse and fine networks disagree on it", subject.least_sure_mm
    if isinstance(tube := subject.shape, Tube) and tube.is_guess:
        yield FlagKind.GUESSED, "It is mostly a guess, along the groove in which it usually runs", subject.ends_mm
