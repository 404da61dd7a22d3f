"""The steps after the models: adjusting structures to each other, and deriving new ones from them."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from contournode.anatomy.catalogue import Adjustment, AdjustmentKind, Entry, ShapeKind
from contournode.anatomy.structures import AORTA, CARDIAC, CHAMBERS
from contournode.geometry.volume import Volume
from contournode.pipeline.locate import LUNGS
from contournode.pipeline.region import SURE, Region
from contournode.pipeline.shapes import valves
from contournode.pipeline.shapes.airways import bronchi_with_the_tracheas_end, trachea_to_the_carina
from contournode.pipeline.shapes.chest_wall import chest_wall
from contournode.pipeline.shapes.fields import ShapeError, outside_mm
from contournode.pipeline.shapes.findings import Findings
from contournode.pipeline.shapes.heart import around_the_chambers, pulmonary_trunk, with_a_flat_top, without
from contournode.pipeline.shapes.heart_base import heart_base
from contournode.pipeline.shapes.postprocessing import own_pieces
from contournode.pipeline.shapes.soft_tissue import in_soft_tissue
from contournode.pipeline.shapes.spills import heart_without_spill, liver_without_spill
from contournode.pipeline.shapes.ventricle_segments import ventricle_apex, ventricle_sector

# Each takes the entry's `needs` in order, and its `parameters` by name.
FROM_NEEDS: dict[ShapeKind, Callable[..., Region]] = {
    ShapeKind.ARTERY_VALVE: valves.artery_valve,
    ShapeKind.DISC_BETWEEN: valves.disc_between,
    ShapeKind.SINOATRIAL_NODE: valves.sinoatrial_node,
    ShapeKind.ATRIOVENTRICULAR_NODE: valves.atrioventricular_node,
    ShapeKind.HEART_BASE: heart_base,
    ShapeKind.VENTRICLE_SECTOR: ventricle_sector,
    ShapeKind.VENTRICLE_APEX: ventricle_apex,
}


def derive(entry: Entry, found: Findings, skin: Volume) -> Region:
    """All that it needs has been drawn. Raises ShapeError."""
    regions = found.regions
    if entry.shape is ShapeKind.CHEST_WALL:
        lung, cord = (regions[name] for name in entry.needs)
        avoided = [regions[name] for name in entry.avoids if name in regions]
        heart, ribs = regions.get("Heart"), regions.get("Ribs")
        return chest_wall(lung, cord, heart, ribs, skin, found.image, avoided, **entry.parameters)
    return FROM_NEEDS[entry.shape](*(found.shapes[name] for name in entry.needs), **entry.parameters)


def adjust(entry: Entry, step: Adjustment, found: Findings, skin: Volume) -> Region:
    """Raises ShapeError when nothing is left."""
    regions = found.regions
    region, other = regions[entry.name], regions.get(step.by or "")
    rest: Region | None
    match step.kind:
        case AdjustmentKind.HOLD_CHAMBERS if regions.keys() >= set(CHAMBERS):
            avoided = [regions[name] for name in (*LUNGS, "Esophagus") if name in regions]
            aorta, artery = regions.get(AORTA), regions.get("A_Pulmonary")
            roots = filter(
                None, (aorta, regions.get("V_Venacava_S"), aorta and artery and pulmonary_trunk(artery, aorta))
            )
            return around_the_chambers(region, [regions[name] for name in CHAMBERS], list(roots), avoided)
        case AdjustmentKind.HOLD_CHAMBERS | AdjustmentKind.FLAT_TOP:
            return with_a_flat_top(region)
        case AdjustmentKind.KEEP_TO_CHAMBERS if regions.keys() >= {*CHAMBERS, AORTA, "A_Pulmonary"}:
            parts = [regions[part.name] for part in CARDIAC if part.name in regions]
            return heart_without_spill(with_a_flat_top(region), parts, found.image)
        case AdjustmentKind.END_AT_DOME:
            return liver_without_spill(region)
        case AdjustmentKind.RUN_TO_CARINA if other:
            rest = trachea_to_the_carina(region, other, found.image, step.mm)
        case AdjustmentKind.TAKE_TRACHEAS_END if other:
            rest = bronchi_with_the_tracheas_end(region, other, step.mm)
        case AdjustmentKind.KEEP_OUT_OF if other:
            return without(region, other)
        case AdjustmentKind.END_WITH if other:
            is_above = region.grid.heights_mm >= other.limits_mm[0, 2] - region.grid.spacing_mm[0] / 2
            rest = region.keeping(np.broadcast_to(is_above[:, None, None], region.mask.shape))
        case AdjustmentKind.UNDER_SKIN:
            rest = _under_the_skin(region, skin, step.mm)
        case AdjustmentKind.KEEP_TO_SOFT_TISSUE:
            rest = in_soft_tissue(region, entry, regions, found.image, step.mm)
        case _:
            return region
    if not (rest := rest and own_pieces(rest, entry)):
        raise ShapeError("nothing of it lies within its limits")
    return rest


def _under_the_skin(region: Region, skin: Volume, depth_mm: float) -> Region | None:
    """Where the scan's edge cuts the patient there is no skin to keep away from."""
    margin = np.ceil(2 * depth_mm / np.array(region.grid.spacing_mm)).astype(int)
    own = tuple(slice(more, more + size) for more, size in zip(margin, region.grid.shape, strict=True))
    z, y, x = (slice(-more, size + more) for more, size in zip(margin, region.grid.shape, strict=True))
    grid = region.grid.cropped((z, y, x))
    in_body = skin.resample(grid, outside=SURE)[0].numpy() > 0
    if in_body.all():
        return region
    below_mm = outside_mm(~in_body, grid, depth_mm + SURE / 2)[own]
    deep = replace(region, field=np.minimum(region.field, 2 * (below_mm - depth_mm)).clip(-SURE))
    return deep.keeping(deep.mask)
