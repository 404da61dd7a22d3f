"""The rings of one slice: their areas, and which lies in which."""

from collections.abc import Sequence

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely.geometry.base import BaseGeometry

from contournode.geometry.grids import Floats
from contournode.geometry.rings import Rings

_NO_AREA = 1e-6
_PROBES = 5
_ROUNDING_SHARE = 0.01  # of a ring's area


def signed_area(ring: Floats) -> float:
    """Positive for a ring that turns from the first axis towards the second."""
    first, second = (ring - ring[0]).T
    return float(first[:-1] @ second[1:] - first[1:] @ second[:-1]) / 2


def nest(rings: Sequence[Floats]) -> list[list[Floats]]:
    """Group rings that do not cross into regions: an outline with positive area, then its holes with negative area."""
    if len(rings) == 1 and abs(area := signed_area(rings[0])) >= _NO_AREA:
        return [[rings[0] if area > 0 else rings[0][::-1]]]
    return nest_by_slice(rings, [0] * len(rings)).get(0, [])


def nest_by_slice(rings: Sequence[Floats], slices: Sequence[int]) -> dict[int, list[list[Floats]]]:
    """`nest` for the rings of many slices at once, each given with its slice. The slices come in order."""
    if not rings:
        return {}
    together = Rings.of(rings)
    areas = together.areas()
    order = np.lexsort((-np.abs(areas), np.asarray(slices)))
    order = order[np.abs(areas[order]) >= _NO_AREA]
    around = _smallest_around(together, np.asarray(slices), order)
    regions: dict[int, list[list[Floats]]] = {}
    outlined: dict[int | None, list[Floats]] = {}
    for index, area in zip(order.tolist(), areas[order].tolist(), strict=True):
        ring = rings[index] if area > 0 else rings[index][::-1]
        if region := outlined.get(around.get(index)):
            region.append(ring[::-1])
        else:
            outlined[index] = [ring]
            regions.setdefault(slices[index], []).append(outlined[index])
    return regions


def _smallest_around(rings: Rings, slices: NDArray[np.intp], order: NDArray[np.intp]) -> dict[int, int]:
    """For each ring that lies in others, the last of those in an `order` that runs from large to small."""
    if len(set(slices.tolist())) == len(slices):
        return {}
    low, high = rings.limits()
    apart = np.outer(slices, (high.max() - low.min() + 1, 0))  # so that one tree serves all the slices
    boxes = np.asarray(shapely.box(*(low + apart)[order].T, *(high + apart)[order].T))
    pairs = shapely.STRtree(boxes).query(boxes)
    pairs = pairs[:, pairs[1] < pairs[0]]
    inner, outer = order[pairs[:, pairs[1].argsort()]]
    is_outer = np.isin(np.arange(len(slices)), outer)
    shapes = np.empty(len(slices), object)
    shapes[is_outer] = shapely.polygons(rings.only(is_outer).lines())
    # By a few points, since a ring may touch the one around it, or the one beside it.
    probes = rings.points[rings.firsts[inner] + np.outer(range(_PROBES), rings.counts[inner]) // _PROBES]
    lies_in = shapely.contains_xy(shapes[outer], probes[..., 0], probes[..., 1]).mean(axis=0) > 0.5
    return dict(zip(inner[lies_in].tolist(), outer[lies_in].tolist(), strict=True))


def shape_of(rings: Sequence[Floats]) -> BaseGeometry:
    """The area that a slice's rings enclose."""
    regions = [shapely.Polygon(outline, holes).buffer(0) for outline, *holes in nest(rings)]
    return regions[0] if len(regions) == 1 else shapely.union_all(regions)


def untangled(rings: Sequence[Floats], *, xor: bool = False) -> Sequence[Floats]:
    """Another system's rings, made fit for the even-odd rule; the very same list if they are.

    A ring inside another is a hole. Rings that cross or repeat are joined, unless `xor` says that they cancel.
    """
    if len(rings) < 2:
        return rings
    valid = np.asarray(shapely.polygons(Rings.of(rings).lines()))
    if shapely.STRtree(valid).query(valid).shape[1] == len(rings):  # each ring's box meets only itself
        return rings
    crossed = ~shapely.is_valid(valid)
    valid[crossed] = shapely.make_valid(valid[crossed], method="structure", keep_collapsed=False)
    shapely.prepare(valid)
    shapes = sorted((shape for shape in valid if shape.area >= _NO_AREA), key=lambda shape: -shape.area)
    tree, depths, is_tangled = shapely.STRtree(shapes), [0] * len(shapes), False
    for index, shape in enumerate(shapes):
        for larger in (other for other in tree.query(shape) if other < index):
            inside = 1.0 if shapes[larger].covers(shape) else (shape & shapes[larger]).area / shape.area
            size = shape.area / shapes[larger].area
            # A small hole may stick out of its outline a little. A ring as large as the other is a second try at it.
            if inside > (0.9 if size < 0.5 else 0.999) and size < 1 - _ROUNDING_SHARE:
                depths[index] = max(depths[index], depths[larger] + 1)
            else:
                is_tangled |= inside > _ROUNDING_SHARE
    if not is_tangled:
        return rings
    area: BaseGeometry = shapely.Polygon()
    for depth, shape in sorted(zip(depths, shapes, strict=True), key=lambda pair: pair[0]):
        area = area ^ shape if xor else area - shape if depth % 2 else area | shape
    return [shapely.get_coordinates(ring)[:-1] for ring in shapely.get_rings(shapely.get_parts(area))]
