"""Valves and conduction nodes, which a planning CT does not show, placed from the structures around them."""

import numpy as np

from contournode.geometry.grids import Floats, Grid
from contournode.pipeline.region import SURE, Region
from contournode.pipeline.shapes.fields import along_mm, axes_mm, contact_mm, outermost, outside_mm, region_from

_SPACING_MM = (1.0, 1.0, 1.0)
_ARTERY_SPACING_MM = (1.5, 1.5, 1.5)
_ORIFICE_MM = 25  # the radius within which contact belongs to one opening
_AV_NODE_ABOVE_ATRIUM_FLOOR_MM = 10


def artery_valve(artery: Region, ventricle: Region, length_mm: float = 10) -> Region:
    """The artery's first `length_mm`, from where it leaves the ventricle."""
    root_mm = opening_mm(artery, ventricle)
    grid = Grid.covering(root_mm, _ARTERY_SPACING_MM, margin_mm=_ORIFICE_MM + length_mm)
    in_artery = artery.field_on(grid)
    beyond_mm = outside_mm(ventricle.field_on(grid) > 0, grid, 2 * length_mm + SURE)
    gap_mm = max(beyond_mm[in_artery > 0].min(initial=length_mm) - _ARTERY_SPACING_MM[0] / 2, 0)
    return region_from(np.minimum(in_artery, gap_mm + length_mm - beyond_mm), grid).main_pieces(least_share=1)


def disc_between(atrium: Region, ventricle: Region, radius_mm: float = 15, height_mm: float = 10) -> Region:
    """A cylinder in the opening between two chambers, whose axis runs from the one into the other."""
    centre_mm = opening_mm(atrium, ventricle)
    axis = _centre_near(ventricle.points_mm, centre_mm) - _centre_near(atrium.points_mm, centre_mm)
    axis /= np.linalg.norm(axis)
    grid = Grid.covering(centre_mm, _SPACING_MM, margin_mm=np.hypot(radius_mm, height_mm / 2) + 3)
    off_plane_mm = np.abs(along_mm(grid, centre_mm, axis))
    across_mm = np.sqrt((_squares_mm2(grid, centre_mm) - off_plane_mm**2).clip(0))
    return region_from(np.minimum(radius_mm - across_mm, height_mm / 2 - off_plane_mm), grid)


def sinoatrial_node(vena_cava: Region, right_atrium: Region, radius_mm: float = 10) -> Region:
    """A sphere where the superior vena cava opens into the atrium."""
    return _sphere(opening_mm(vena_cava, right_atrium), radius_mm)


def atrioventricular_node(
    left_atrium: Region, left_ventricle: Region, right_atrium: Region, right_ventricle: Region, radius_mm: float = 10
) -> Region:
    """A sphere at the point nearest to all four chambers, on the plane 10 mm above the left atrium's floor."""
    chambers = (left_atrium, left_ventricle, right_atrium, right_ventricle)
    between_mm = np.array([chamber.centre_mm for chamber in chambers])
    between_mm[:, 2] = left_atrium.limits_mm[0, 2] + _AV_NODE_ABOVE_ATRIUM_FLOOR_MM
    plane = Grid.covering(between_mm, _ARTERY_SPACING_MM)
    spread = np.sum([_to_surface_mm2(plane, chamber) for chamber in chambers], axis=0)
    return _sphere(plane.to_patient(np.unravel_index(spread.argmin(), plane.shape)), radius_mm)


def opening_mm(first: Region, second: Region) -> Floats:
    """The middle of their contact around the way from centre to centre, so that an appendage does not draw it aside."""
    touching_mm = contact_mm(first, second)
    way_mm = sum(np.linalg.norm(touching_mm - region.centre_mm, axis=1) for region in (first, second))
    return _centre_near(touching_mm, touching_mm[np.argmin(way_mm)])


def _centre_near(points_mm: Floats, place_mm: Floats) -> Floats:
    is_near = np.linalg.norm(points_mm - place_mm, axis=1) < _ORIFICE_MM
    return np.asarray(is_near @ points_mm / is_near.sum())


def _sphere(centre_mm: Floats, radius_mm: float) -> Region:
    grid = Grid.covering(centre_mm, _SPACING_MM, margin_mm=radius_mm + 3)
    return region_from(radius_mm - np.sqrt(_squares_mm2(grid, centre_mm)), grid)


def _squares_mm2(grid: Grid, centre_mm: Floats) -> Floats:
    return np.asarray(sum(axis_mm**2 for axis_mm in axes_mm(grid, centre_mm)))


def _to_surface_mm2(plane: Grid, region: Region) -> Floats:
    """The squared distance from each voxel to the region's surface, found along one axis after another."""
    squares = np.where(outermost(region.mask), 0, np.inf)
    for own_mm, wanted_mm in zip(axes_mm(region.grid)[::-1], axes_mm(plane)[::-1], strict=True):
        squares = (squares[..., None] + (own_mm.reshape(-1, 1, 1, 1) - wanted_mm.ravel()) ** 2).min(axis=0)
    return squares
