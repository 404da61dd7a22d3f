"""From a model's logits to a shape of the catalogue's kind for each of its labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from contournode.anatomy.catalogue import ShapeKind, entry_for
from contournode.anatomy.structures import AORTA, CORONARIES, can_fit_coronaries
from contournode.cores import side_by_side
from contournode.geometry.slabs import in_slabs
from contournode.geometry.volume import Volume
from contournode.pipeline.checks.impossible import refuse_wrong_way_round
from contournode.pipeline.region import SURE, Region, bounding_box, holes_in_slices, regions_from
from contournode.pipeline.shapes.coronaries import Artery, Coronaries, fit_coronaries
from contournode.pipeline.shapes.fields import box_reached, boxes_meet
from contournode.pipeline.shapes.postprocessing import own_pieces, unbroken

_AORTA_YIELDS = 4  # logits, for each one by which a coronary leads it


@dataclass(frozen=True)
class Prediction:
    regions: dict[str, Region]
    evidence: dict[str, Volume]  # the probability of each coronary that is to be fitted

    def coronaries(self, sound: Mapping[str, Region], image: Volume) -> Coronaries:
        courses = {name: course for name in self.evidence if (course := entry_for(name).course)}
        arteries = [Artery(name, course.origin, course.groove, course.length_mm) for name, course in courses.items()]
        return fit_coronaries(arteries, self.evidence, sound, image) if arteries else Coronaries()


def shapes_from(logits: Volume, labels: Sequence[str], spine_x_mm: float | None = None) -> Prediction:
    coronaries = [name for name in CORONARIES if name in labels] if can_fit_coronaries(labels) else []
    if not coronaries:
        return Prediction(postprocessed(regions_from(logits, labels), spine_x_mm), {})
    solids, channels = [name for name in labels if name not in coronaries], [labels.index(n) + 1 for n in coronaries]
    # The network's coronaries are wider than the true ones, so their voxels go back to whatever comes second.
    solid_logits = Volume(logits.values[[0, *(labels.index(label) + 1 for label in solids)]], logits.lattice)
    # Not to the aorta, though: it would grow out along each artery, which would then start too late.
    aorta = solid_logits.values[solids.index(AORTA) + 1]
    aorta -= _AORTA_YIELDS * (logits.values[channels].amax(0) - aorta).clamp_min(0)
    values = logits.values
    slabs = in_slabs(lambda slab: values[:, slab].float().softmax(0)[channels], values.movedim(1, 0))
    probabilities = torch.cat(slabs, dim=1)
    evidence = {name: Volume(probabilities[n : n + 1], logits.lattice) for n, name in enumerate(coronaries)}
    return Prediction(postprocessed(regions_from(solid_logits, solids), spine_x_mm), evidence)


def postprocessed(regions: Mapping[str, Region], spine_x_mm: float | None = None) -> dict[str, Region]:
    """Those of which more than specks is left. No two of them overlap."""
    refuse_wrong_way_round(regions)
    pieces = side_by_side(lambda name: own_pieces(regions[name], entry_for(name), spine_x_mm), regions)
    kept = {name: own for name, own in zip(regions, pieces, strict=True) if own}

    def in_shape(name: str) -> Region:
        entry, region = entry_for(name), kept[name]
        if entry.shape is ShapeKind.SOLID:
            return _filled_where_free(region, [other for other in kept.values() if other is not region])
        return unbroken(region, **entry.parameters).filled() if entry.shape is ShapeKind.TUBE else region

    shaped = dict(zip(kept, side_by_side(in_shape, kept), strict=True))
    tubes = [name for name in kept if entry_for(name).shape is ShapeKind.TUBE]
    for name in shaped.keys() - tubes:
        for tube in tubes:  # a bridge may run through its neighbours
            region = shaped[name]
            box, field = box_reached(region.grid, shaped[tube]), region.field.copy()
            field[box] = np.minimum(field[box], -shaped[tube].field_on(region.grid, box))
            shaped[name] = replace(region, field=field)
    return {name: region for name, region in shaped.items() if region.mask.any()}


def _filled_where_free(region: Region, others: Sequence[Region]) -> Region:
    """Close its holes, but not those in which another structure lies."""
    holes = holes_in_slices(region.mask)
    if (box := bounding_box(holes, margin=0)) is None:
        return region
    for other in others:
        if boxes_meet(region.grid.cropped(box), other.grid):
            holes[box] &= other.field_on(region.grid, box) <= 0
    return replace(region, field=np.where(holes, np.float32(SURE), region.field))
