"""Structures that are possible, and so are written, but are unusual or uncertain enough to check first."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice

import numpy as np

from contournode.anatomy.catalogue import ShapeKind, entry_for
from contournode.anatomy.structures import structure_named
from contournode.geometry.contours import Contour, Roi, volume_ml
from contournode.pipeline.flags.wording import flag_slices, slices_between
from contournode.pipeline.locate import LUNGS
from contournode.pipeline.region import Anomaly, Region
from contournode.pipeline.shapes.coronaries import Tube
from contournode.pipeline.shapes.findings import Findings
from contournode.results import Flag, FlagKind

_MOST_SHORTFALL_MM = 30
_NEAREST_SLICES = 2


def flag_structures(found: Findings, traced: Mapping[str, Sequence[Contour]]) -> Iterator[Flag]:
    """For those of the traced structures that a model drew.

    What was cut off a structure has a flag for each cause. The other checks are symptoms, which one fault can set off
    together, so a structure has at most one of those, and only if no cause is known.
    """
    for name in [name for name in found.shapes if name in traced and name in found.uncertainties]:
        shape = found.shapes[name]
        causes: Sequence[Anomaly] = shape.anomalies if isinstance(shape, Region) else ()
        symptoms = chain(
            _guessed(name, found), _short(name, found), _volume(name, found, traced[name]), _unsure(name, found)
        )
        for anomaly in causes or islice(symptoms, 1):
            yield _on_its_own_slices(name, anomaly, found)


def _on_its_own_slices(name: str, anomaly: Anomaly, found: Findings) -> Flag:
    """A viewer that goes to a flag's slices must find the structure there."""
    own = np.unique([contour.slice_index for contour in found.contours(name)])
    wanted = slices_between(found.stack, found.shapes[name].points_mm.mean(axis=0), anomaly.z_mm)
    outside = np.maximum(wanted.start - own, own - wanted[-1])
    if (outside <= 0).any():
        return flag_slices(name, anomaly.kind, anomaly.finding, found.stack, own[outside <= 0])
    where = f"{anomaly.finding} (z = {np.min(anomaly.z_mm):.0f} to {np.max(anomaly.z_mm):.0f} mm)"
    return flag_slices(name, anomaly.kind, where, found.stack, own[outside.argsort()[:_NEAREST_SLICES]])


def _guessed(name: str, found: Findings) -> Iterator[Anomaly]:
    if isinstance(tube := found.shapes[name], Tube) and tube.is_guess:
        finding = "It is mostly a guess, along the groove in which it usually runs"
        yield Anomaly(FlagKind.GUESSED, finding, tube.points_mm[:, 2])


def _short(name: str, found: Findings) -> Iterator[Anomaly]:
    """The cord and the esophagus run the length of the chest, and a dose beyond their ends goes unseen."""
    entry, regions = entry_for(name), found.regions
    if entry.shape is not ShapeKind.TUBE:
        return
    if not (lungs_mm := [z_mm for lung in LUNGS if lung in regions for z_mm in _ends_mm(regions[lung])]):
        return
    (low_mm, high_mm), lowest_mm, highest_mm = _ends_mm(regions[name]), min(lungs_mm), max(lungs_mm)
    if other := entry.usual.ends_below:
        lowest_mm = regions[other].centre_mm[2] - _MOST_SHORTFALL_MM if found.is_whole(other) else np.inf
    if low_mm - lowest_mm > _MOST_SHORTFALL_MM:
        yield Anomaly(FlagKind.POSITION, "It ends unusually high in the chest", (lowest_mm, low_mm))
    if highest_mm - high_mm > _MOST_SHORTFALL_MM:
        finding = f"It stops {highest_mm - high_mm:.0f} mm below the top of the lungs"
        yield Anomaly(FlagKind.POSITION, finding, (high_mm, highest_mm))


def _ends_mm(region: Region) -> tuple[float, float]:
    heights_mm = region.grid.heights_mm[region.mask.any(axis=(1, 2))]
    return float(heights_mm[0]), float(heights_mm[-1])


def _volume(name: str, found: Findings, contours: Sequence[Contour]) -> Iterator[Anomaly]:
    """The voxels are quick to count, but the figure is the polygons', as it is wherever else it is shown."""
    least_ml, most_ml = entry_for(name).usual.volume_ml

    def is_unusual(ml: float) -> bool:
        return ml > most_ml or (ml < least_ml and found.is_whole(name))

    if isinstance(region := found.shapes[name], Region) and is_unusual(region.volume_ml):
        ml = volume_ml(Roi(structure_named(name), contours), found.stack)
        if is_unusual(ml):
            finding = f"The volume of {ml:.1f} ml is unusual (usually {least_ml:g} to {most_ml:g} ml)"
            yield Anomaly(FlagKind.VOLUME, finding, found.uncertainties[name].worst_z_mm)


def _unsure(name: str, found: Findings) -> Iterator[Anomaly]:
    uncertainty = found.uncertainties[name]
    if uncertainty.share > uncertainty.limit:
        yield Anomaly(FlagKind.UNSURE, "The network is unusually unsure of it", uncertainty.worst_z_mm)
    if uncertainty.stage_dice is not None and uncertainty.stage_dice < uncertainty.least_stage_dice:
        yield Anomaly(FlagKind.UNSURE, "The model's coarse and fine networks disagree on it", uncertainty.worst_z_mm)
