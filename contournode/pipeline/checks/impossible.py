"""Structures that no patient has. A missing contour is seen at once, but a wrong one may be planned on."""

from collections.abc import Mapping

import numpy as np

from contournode.anatomy.catalogue import entry_for
from contournode.errors import UnsafeScanError
from contournode.geometry.grids import Grid
from contournode.geometry.volume import Volume
from contournode.pipeline.region import Region, dilated
from contournode.pipeline.samples import hu_at, sample_voxels

_LEAST_SHARE_INSIDE = 0.6
_REACH_MM = 12
_DIRECTIONS = ("to the left of", "behind", "above")  # along x, y and z


def refuse_wrong_way_round(regions: Mapping[str, Region]) -> None:
    """Takes a model's answer before any piece is dropped. Raises UnsafeScanError."""
    centres_mm = {
        name: regions[name].centre_mm
        for name in ("Lung_L", "Lung_R", "Heart", "SpinalCord")
        if name in regions and regions[name].volume_ml >= entry_for(name).pieces.least_total_ml
    }
    if {"Lung_L", "Lung_R"} <= centres_mm.keys() and centres_mm["Lung_L"][0] < centres_mm["Lung_R"][0] + 30:
        why = "the left lung does not lie to the left of the right one"
    elif {"Heart", "SpinalCord"} <= centres_mm.keys() and centres_mm["Heart"][1] > centres_mm["SpinalCord"][1] - 20:
        why = "the heart does not lie in front of the spine"
    else:
        return
    raise UnsafeScanError(
        f"The anatomy does not fit the scan's orientation ({why}); check the patient position set at the scanner."
    )


def impossible(regions: Mapping[str, Region], earlier: Mapping[str, Region], image: Volume) -> dict[str, str]:
    """The structures to leave out, each with its reason. `earlier` has what other models drew."""
    everything = {**earlier, **regions}
    faults = {name: fault for name in regions if (fault := _on_its_own(name, everything, image))}
    sound = {name: region for name, region in everything.items() if name not in faults}
    for name, region in sound.items():
        near = entry_for(name).neighbours
        for axis, others in enumerate((near.left_of, near.behind, near.above)):
            for other in others:
                if other in sound and region.centre_mm[axis] <= sound[other].centre_mm[axis]:
                    reason = f"{name} does not lie {_DIRECTIONS[axis]} {other}"
                    faults |= {each: reason for each in (name, other) if each in regions}
    for name, region in regions.items():
        if name not in faults and (target := entry_for(name).neighbours.reaches):
            # A vessel leaves the heart's contour, so it is tied to the heart through its chamber.
            target = target if target in sound else entry_for(target).neighbours.inside
            if target in sound and not _reaches(region, sound[target]):
                faults[name] = f"it does not reach {target}"
    return faults


def _on_its_own(name: str, regions: Mapping[str, Region], image: Volume) -> str | None:
    entry, region = entry_for(name), regions[name]
    (least_ml, most_ml), hu_range, holder = entry.possible.volume_ml, entry.possible.median_hu, entry.neighbours.inside
    if not least_ml <= region.volume_ml <= most_ml:
        return f"its volume of {region.volume_ml:.0f} ml is not possible"
    if hu_range and not hu_range[0] <= (median_hu := _median_hu(region, image)) <= hu_range[1]:
        return f"its density of {median_hu:.0f} HU is not possible"
    if holder and holder in regions and (share := _share_inside(region, regions[holder])) < _LEAST_SHARE_INSIDE:
        return f"{1 - share:.0%} of it lies outside the {entry_for(holder).meaning.lower()}"
    return None


def _median_hu(region: Region, image: Volume) -> float:
    voxels = sample_voxels(image, region)
    voxels = voxels[np.all((voxels >= 0) & (voxels < image.lattice.shape), axis=1)]
    return float(np.median(hu_at(image, voxels))) if len(voxels) else np.nan


def _share_inside(region: Region, holder: Region) -> float:
    """Counted below the holder's top: a healthy left atrium may rise above the plane on which the heart is ended."""
    areas = holder.mask.sum(axis=(1, 2))
    is_counted = region.grid.heights_mm <= holder.grid.heights_mm[areas >= 0.3 * areas.max()].max()
    counted = region.mask & is_counted[:, None, None]
    return float(np.mean(holder.field_on(region.grid)[counted] > 0)) if counted.any() else 0.0


def _reaches(region: Region, other: Region) -> bool:
    grid = Grid.covering(region.grid.corners_mm(), (3, 3, 3), margin_mm=_REACH_MM)
    near = dilated(other.field_on(grid) > 0, _REACH_MM // 3, _REACH_MM // 3)
    return bool(np.any(near & (region.field_on(grid) > 0)))
