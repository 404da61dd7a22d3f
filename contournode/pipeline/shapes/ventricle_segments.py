"""Duane's five segments of the left ventricle's wall, which a planning CT does not tell from the blood."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy import ndimage

from contournode.geometry.grids import Floats, Grid
from contournode.pipeline.region import SURE, Region
from contournode.pipeline.shapes.fields import ShapeError, along_mm, contact_mm, outside_mm, region_from
from contournode.pipeline.shapes.valves import opening_mm

_SPACING_MM = (1.5, 1.5, 1.5)
_WALL_MM = 10
_APICAL_FROM = 2 / 3  # of the long axis
_OPENING_STEPS_MM = (0, 6, 12, 18)
_TIP_MM = 3
_SEPTUM_FROM = 0.15  # of the long axis; nearer the base, the outflow tracts twist round each other
_INSERTION_QUANTILE = 0.98


@dataclass(frozen=True)
class _Wall:
    grid: Grid
    depth_mm: Floats  # positive within it
    into_apex_mm: Floats  # along the long axis, from where the apical third starts
    radius_mm: Floats
    degrees: Floats  # round the axis, from where the right ventricle joins in front, through the septum


def ventricle_sector(*chambers: Region, from_degrees: float, to_degrees: float) -> Region:
    """A sector of the basal and middle thirds."""
    wall = _wall(*chambers)
    turns = (wall.degrees - (from_degrees + to_degrees) / 2) / 360
    off_middle = 360 * np.abs(turns - turns.round())
    within_mm = wall.radius_mm * np.radians((to_degrees - from_degrees) / 2 - off_middle)
    return _segment(wall, np.minimum(within_mm, -wall.into_apex_mm))


def ventricle_apex(*chambers: Region) -> Region:
    wall = _wall(*chambers)
    return _segment(wall, wall.into_apex_mm)


def _segment(wall: _Wall, within_mm: Floats) -> Region:
    return region_from(np.minimum(wall.depth_mm, within_mm), wall.grid).main_pieces(least_share=1)


@lru_cache(maxsize=1)  # the five share it
def _wall(ventricle: Region, right_ventricle: Region, atrium: Region, aorta: Region) -> _Wall:
    base_mm = opening_mm(atrium, ventricle)
    reach_mm = np.linalg.norm(ventricle.points_mm - base_mm, axis=1)
    axis = ventricle.points_mm[reach_mm > reach_mm.max() - _TIP_MM].mean(axis=0) - base_mm
    length_mm = np.linalg.norm(axis)
    axis /= length_mm

    septum_mm = contact_mm(ventricle, right_ventricle) - base_mm
    share = septum_mm @ axis / length_mm
    septum_mm = septum_mm[(share > _SEPTUM_FROM) & (share < _APICAL_FROM)]
    if not len(septum_mm):
        raise ShapeError("the two ventricles do not meet along a septum")
    to_septum = np.cross(axis, np.cross(septum_mm.mean(axis=0), axis))
    to_septum /= np.linalg.norm(to_septum)
    to_front = np.cross(axis, to_septum)
    to_front *= np.sign(to_front[2])  # the anterior wall is the one nearer the head
    insertion = np.quantile(np.arctan2(septum_mm @ to_front, septum_mm @ to_septum), _INSERTION_QUANTILE)

    grid = Grid.covering(ventricle.limits_mm, _SPACING_MM, margin_mm=_WALL_MM)
    inside = ventricle.field_on(grid)
    # No wall closes the mitral and aortic openings, so the cavity is carried on through the base.
    blood = (inside > 0) | ndimage.binary_dilation((atrium.field_on(grid) > 0) | (aorta.field_on(grid) > 0))
    under_surface_mm = outside_mm(~blood, grid, _WALL_MM + SURE)
    steps = [-mm * axis[::-1] / _SPACING_MM for mm in _OPENING_STEPS_MM]
    under_surface_mm = np.max([ndimage.shift(under_surface_mm, step, order=0) for step in steps], axis=0)
    apical_mm, septal_mm, front_mm = (along_mm(grid, base_mm, way) for way in (axis, to_septum, to_front))
    return _Wall(
        grid,
        np.minimum(np.minimum(inside, _WALL_MM - under_surface_mm), apical_mm),
        apical_mm - _APICAL_FROM * length_mm,
        np.hypot(septal_mm, front_mm),
        np.degrees(insertion - np.arctan2(front_mm, septal_mm)),
    )
