"""Unions and differences of ROIs, which need not lie on the same planes."""

from collections.abc import Sequence

import numpy as np
import shapely

from contournode.dose.outlines import Outlines
from contournode.dose.slabs import SAME_PLANE_MM, Slabs
from contournode.geometry.grids import Floats
from contournode.geometry.polygons import shape_of


def combined(united: Sequence[Outlines], removed: Sequence[Outlines] = ()) -> Outlines:
    """The union of the first, less the second. All have contours, on parallel planes."""
    first, operands = united[0], [*united, *removed]
    edges_mm = np.unique(np.concatenate([(*own.slabs.bottoms_mm, *own.slabs.tops_mm) for own in operands]))
    edges_mm = edges_mm[np.diff(edges_mm, prepend=-np.inf) > SAME_PLANE_MM]
    middles_mm = (edges_mm[1:] + edges_mm[:-1]) / 2
    planes = np.array([own.slabs.holding(middles_mm) for own in operands])
    kept, rings = [], []
    for step, places in enumerate(planes.T):
        parts = [own.rings[place] if place >= 0 else () for own, place in zip(operands, places, strict=True)]
        if not any(parts[: len(united)]):
            continue
        if not any(parts[len(united) :]) and _lie_apart(list(filter(None, parts))):
            here = [ring for part in parts for ring in part]
        else:
            shapes = [shape_of(own.rings[at]) if at >= 0 else None for own, at in zip(operands, places, strict=True)]
            area = shapely.union_all(shapes[: len(united)]) - shapely.union_all(shapes[len(united) :])
            here = [shapely.get_coordinates(ring)[:-1] for ring in shapely.get_rings(shapely.get_parts(area))]
        if here:
            kept.append(step)
            rings.append(here)
    half_mm = np.diff(edges_mm) / 2
    return Outlines(
        first.structure,
        first.axes,
        Slabs(middles_mm, half_mm, half_mm)[kept],
        rings,
        first.frame_of_reference_uid,
        cut_faces_mm=tuple(face for own in united for face in own.cut_faces_mm),
    )


def _lie_apart(parts: Sequence[Sequence[Floats]]) -> bool:
    """Along the first axis, as two lungs mostly do. Their rings then need no clipping."""
    spans = sorted((min(ring[:, 0].min() for ring in part), max(ring[:, 0].max() for ring in part)) for part in parts)
    return bool(np.all(np.diff(np.ravel(spans)) > 0))
