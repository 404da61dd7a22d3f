"""Margins and boolean operations on polygons. Nothing is rasterised, so a 4 mm artery is as exact as a lung."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import shapely
from numpy.typing import ArrayLike
from shapely.geometry.base import BaseGeometry

from contournode.geometry.contours import Contour, rings_by_slice
from contournode.geometry.grids import Floats, SliceStack
from contournode.geometry.polygons import shape_of

_SEAM_MM = 0.5  # neighbours are traced apart, and a negative margin would prise open the crack between them
_HAIR_MM = 0.01
_TOLERANCE_MM = 0.02
_SMALLEST_RING_MM2 = 0.5
_EMPTY = shapely.Polygon()


@dataclass(frozen=True, eq=False)
class SlicePolygons:
    """A shape on each slice that has one, in millimetres along axes that all the slices share, tilted or not."""

    sections: Mapping[int, BaseGeometry]
    stack: SliceStack

    @classmethod
    def from_contours(cls, contours: Sequence[Contour], stack: SliceStack) -> "SlicePolygons":
        sections = {}
        for index, rings in rings_by_slice(contours).items():
            sections[index] = shape_of([ring * stack.pixel_spacing_mm + _offset_mm(stack, index) for ring in rings])
        return cls(sections, stack)

    @classmethod
    def union(cls, solids: Sequence["SlicePolygons"]) -> "SlicePolygons":
        sections = {}
        for index in {index for solid in solids for index in solid.sections}:
            first, *others = (solid.sections[index] for solid in solids if index in solid.sections)
            sections[index] = _sealed(shapely.union_all([first, *others])) if others else first
        return cls(sections, solids[0].stack)

    def within(self, other: "SlicePolygons") -> "SlicePolygons":
        return self._with({i: _areas(shape & other.sections.get(i, _EMPTY)) for i, shape in self.sections.items()})

    def minus(self, other: "SlicePolygons") -> "SlicePolygons":
        return self._with({i: _areas(shape - other.sections.get(i, _EMPTY)) for i, shape in self.sections.items()})

    def with_margin(self, margin_mm: ArrayLike) -> "SlicePolygons":
        """Roll a ball over the outside or, if negative, the inside. A structure is taken to go on past a scan's end.

        With a margin against and along each of x, y and z, each eighth of the ball is part of an ellipsoid.
        """
        sides_mm = np.broadcast_to(np.asarray(margin_mm, float), (3, 2))
        return self._rolled(sides_mm.clip(min=0), outside=True)._rolled(-sides_mm.clip(max=0), outside=False)

    def _rolled(self, sides_mm: Floats, *, outside: bool) -> "SlicePolygons":
        if not sides_mm.any():
            return self
        oval_mm = _oval_mm(sides_mm[:2], self.stack)

        @lru_cache(maxsize=4096)
        def moved(index: int, share: float) -> BaseGeometry:
            shape = self.sections[index]
            if np.ptp(sides_mm[:2]) == 0:
                shape = shape.buffer(share * sides_mm[0, 0] * (1 if outside else -1), quad_segs=12)
            else:
                swept = _swept(shape, share * oval_mm * (1 if outside else -1))
                shape = _areas(shape | swept if outside else shape - swept)
            return shape.simplify(_TOLERANCE_MM)

        # Growth towards the head comes from the slices below, and shrinking from those above.
        along_mm = sides_mm[2][:: 1 if (self.stack.normal[2] > 0) != outside else -1]
        sections: dict[int, BaseGeometry] = {}
        for index in range(self.stack.shape[0]) if outside else self.sections:
            reach = dict(_reach(self.stack, index, *along_mm))
            if outside:
                sections[index] = shapely.union_all(
                    [moved(*each) for each in reach.items() if each[0] in self.sections]
                )
            elif reach.keys() <= self.sections.keys():
                sections[index] = _areas(shapely.intersection_all([moved(*each) for each in reach.items()]))
        return self._with(sections)

    def contours(self) -> tuple[Contour, ...]:
        """Clipped to the image, and without the slivers and touching rings that trouble planning systems."""
        pixel_mm = np.array(self.stack.pixel_spacing_mm)
        contours = []
        for index, shape in sorted(self.sections.items()):
            offset_mm = _offset_mm(self.stack, index)
            low_mm, high_mm = offset_mm - pixel_mm / 2, offset_mm + pixel_mm * np.subtract(self.stack.shape[1:], 0.5)
            seen = _areas(shape & shapely.box(low_mm[0], low_mm[1], high_mm[0], high_mm[1]))
            pieces = shapely.get_parts(seen.buffer(-_HAIR_MM, join_style="mitre").simplify(_TOLERANCE_MM))
            for ring in shapely.get_rings(pieces[shapely.area(pieces) >= _SMALLEST_RING_MM2]):
                if shapely.Polygon(ring).area >= _SMALLEST_RING_MM2:
                    contours.append(Contour(index, (shapely.get_coordinates(ring)[:-1] - offset_mm) / pixel_mm))
        return tuple(contours)

    def _with(self, sections: Mapping[int, BaseGeometry]) -> "SlicePolygons":
        return SlicePolygons({index: shape for index, shape in sections.items() if not shape.is_empty}, self.stack)


def _reach(stack: SliceStack, index: int, before_mm: float, after_mm: float) -> Iterator[tuple[int, float]]:
    """Each slice that a ball centred on this one touches, and the share of its width that the ball has there.

    A contour stands for a slab halfway to each neighbour, so a flat end gets its whole margin. The slab's rim is
    bevelled at 45 degrees, or the corners of the steps would add up to half a slice to every sloping surface.
    """
    heights_mm = stack.positions_mm - stack.positions_mm[index]
    half_gaps_mm = np.abs(np.insert(np.diff(heights_mm), index, 0)) / 2  # on the side that faces the ball
    to_plane_mm, radii_mm = np.abs(heights_mm), np.where(heights_mm < 0, before_mm, after_mm)
    yield index, 1
    for other in np.flatnonzero((to_plane_mm - half_gaps_mm < radii_mm - 1e-3) & (to_plane_mm > 0)).tolist():
        to_plane, half_gap = to_plane_mm[other] / radii_mm[other], half_gaps_mm[other] / radii_mm[other]
        into_slab = np.clip(to_plane - np.sqrt(0.5), 0, half_gap)
        yield other, round(max(float(np.sqrt(1 - (to_plane - into_slab) ** 2) - into_slab), 0.0), 3)


def _oval_mm(sides_mm: Floats, stack: SliceStack) -> Floats:
    """Four quarters of ellipses, along the slices' own axes."""
    angles = np.linspace(0, 2 * np.pi, 32, endpoint=False)
    ways = np.column_stack([np.cos(angles), np.sin(angles)])
    return np.asarray(ways * np.where(ways < 0, sides_mm[:, 0], sides_mm[:, 1]) @ _axes(stack)[:2])


def _swept(shape: BaseGeometry, oval_mm: Floats) -> BaseGeometry:
    """All that the oval covers as it is drawn along the shape's edges."""
    rings = [shapely.get_coordinates(ring) for ring in shapely.get_rings(shapely.get_parts(shape))]
    edges_mm = np.vstack([np.stack([ring[:-1], ring[1:]], axis=1) for ring in rings])
    hulls = shapely.convex_hull(shapely.linestrings((edges_mm[:, :, None] + oval_mm).reshape(len(edges_mm), -1, 2)))
    return shapely.union_all([_EMPTY, *np.asarray(hulls)[shapely.area(hulls) > 1e-9]])


def _axes(stack: SliceStack) -> Floats:
    return np.asarray(np.stack([stack.row_step_mm, stack.column_step_mm], axis=1) / stack.pixel_spacing_mm)


def _offset_mm(stack: SliceStack, index: int) -> Floats:
    return np.asarray((stack.origins_mm[index] - stack.origins_mm[0]) @ _axes(stack))


def _sealed(shape: BaseGeometry) -> BaseGeometry:
    return shape.buffer(_SEAM_MM / 2, quad_segs=2).buffer(-_SEAM_MM / 2, join_style="mitre")


def _areas(shape: BaseGeometry) -> BaseGeometry:
    """Shapes that touch leave lines and points behind."""
    return shape.buffer(0) if shape.geom_type not in ("Polygon", "MultiPolygon") else shape
