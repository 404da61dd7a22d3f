"""Margins and boolean operations, on shapes whose answers geometry gives."""

import numpy as np
import pytest
import shapely
from hypothesis import given

from contournode.anatomy.structures import BODY
from contournode.geometry.contours import Contour, Roi, rasterise, rings_by_slice, volume_ml
from contournode.geometry.keyholes import keyhole
from contournode.geometry.polygons import nest
from contournode.geometry.tracing import trace
from contournode.pipeline.shapes.solids import SlicePolygons
from tests.ct_files import make_stack
from tests.formats.shapes import blobs, circle, square

UNEVEN_MM = [*np.arange(-48, 0, 4), *np.arange(0, 48, 1.5)]
STACKS = {
    "3 mm": make_stack(np.arange(-48, 49, 3), rows=100, columns=100, spacing_mm=(1, 1)),
    "1 mm": make_stack(np.arange(-40, 41, 1), rows=100, columns=100, spacing_mm=(1, 1)),
    "uneven": make_stack(UNEVEN_MM, rows=80, columns=140, spacing_mm=(1.4, 0.7)),
    "tilted": make_stack(UNEVEN_MM, orientation="tilted", rows=100, columns=140, spacing_mm=(1.4, 0.7)),
    "prone": make_stack(np.arange(-48, 49, 3), orientation="FFP", rows=100, columns=100, spacing_mm=(1, 1)),
}
AXIAL = STACKS["3 mm"]


def ball(stack, radius_mm, centre_mm=(0, 0, 0)):
    contours = []
    for index, height_mm in enumerate(stack.positions_mm - stack.normal @ centre_mm):
        if abs(height_mm) < radius_mm:
            axes = np.stack([stack.row_step_mm, stack.column_step_mm]) / np.reshape(stack.pixel_spacing_mm, (2, 1))
            ring_mm = circle((0, 0), np.sqrt(radius_mm**2 - height_mm**2), 90) @ axes + height_mm * stack.normal
            contours.append(Contour(index, stack.to_index(ring_mm + centre_mm)[:, 1:]))
    return SlicePolygons.from_contours(contours, stack)


def prism(ring, slices, stack=AXIAL):
    return SlicePolygons.from_contours([Contour(index, ring) for index in slices], stack)


def ml(solid):
    return volume_ml(Roi(BODY, solid.contours()), solid.stack)


def points_mm(solid):
    return solid.stack.to_patient(np.vstack([contour.indices for contour in solid.contours()]))


@pytest.mark.parametrize("margin_mm", [2, 5, 12, -4, -9])
@pytest.mark.parametrize("stack", STACKS)
def test_a_ball_with_a_margin_is_a_ball(stack, margin_mm):
    result, radius_mm = ball(STACKS[stack], 24.2).with_margin(margin_mm), 24.2 + margin_mm
    errors_mm = np.linalg.norm(points_mm(result), axis=1) - radius_mm
    assert abs(np.median(errors_mm)) < 0.15
    assert np.abs(errors_mm).max() < STACKS[stack].thicknesses_mm.max() / 2
    thickness_error_mm = 1000 * (ml(result) - ml(ball(STACKS[stack], radius_mm))) / (4 * np.pi * radius_mm**2)
    assert abs(thickness_error_mm) < 0.3


@pytest.mark.parametrize(("margin_mm", "gained"), [(1, 0), (3, 1), (5, 2), (6, 2), (10, 3), (-1, 0), (-5, -2)])
def test_a_flat_end_moves_by_the_nearest_whole_number_of_slices(margin_mm, gained):
    result = prism(square(30, 70), range(10, 20)).with_margin(margin_mm)
    assert sorted(result.sections) == list(range(10 - gained, 20 + gained))
    rounded_corners = (np.pi - 4) * max(margin_mm, 0) ** 2
    assert result.sections[15].area == pytest.approx((40 + 2 * margin_mm) ** 2 + rounded_corners, rel=0.002)


def test_a_thin_oblique_artery_gets_its_margin_across_its_own_axis():
    stack, direction = STACKS["1 mm"], np.array([0.6, 0, 0.8])
    rings = {i: circle((49.5, 49.5 + 0.75 * (i - 40)), 1) for i in range(10, 71)}
    contours = [Contour(i, (ring - ring.mean(axis=0)) * (2, 2.5) + ring.mean(axis=0)) for i, ring in rings.items()]
    artery = SlicePolygons.from_contours(contours, stack)
    surface_mm = points_mm(artery.with_margin(5)) - points_mm(artery).mean(axis=0)
    off_axis_mm = np.linalg.norm(np.cross(surface_mm[np.abs(surface_mm[:, 2]) < 15], direction), axis=1)
    assert off_axis_mm == pytest.approx(7, abs=0.1)


def test_a_margin_closes_a_hole_and_a_negative_one_widens_it():
    pipe = prism(circle((50, 50), 20), range(33)).minus(prism(circle((50, 50), 4), range(33)))
    assert pipe.with_margin(5).sections[9].area == pytest.approx(np.pi * 25**2, rel=0.005)
    assert pipe.with_margin(-5).sections[9].area == pytest.approx(np.pi * (15**2 - 9**2), rel=0.005)
    assert pipe.with_margin(-9).contours() == ()


def test_a_structure_does_not_shrink_from_the_scans_ends_or_grow_past_the_image():
    column = prism(square(5, 60), range(33))
    assert sorted(column.with_margin(-10).sections) == list(range(33))
    assert min(contour.points.min() for contour in column.with_margin(20).contours()) == pytest.approx(-0.5, abs=0.02)


@pytest.mark.parametrize("stack", STACKS)
def test_two_balls_combine_to_the_volumes_of_their_lens(stack):
    first, second = (ball(STACKS[stack], 20, (x_mm, 0, z_mm)) for x_mm, z_mm in ((-8, -6), (8, 6)))
    whole_ml, lens_ml = 4 / 3 * np.pi * 8, np.pi * (4 * 2 + 2) * (2 * 2 - 2) ** 2 / 12
    assert ml(first.within(second)) == pytest.approx(lens_ml, rel=0.02)
    assert ml(first.minus(second)) == pytest.approx(whole_ml - lens_ml, rel=0.02)
    assert ml(SlicePolygons.union([first, second])) == pytest.approx(2 * whole_ml - lens_ml, rel=0.02)


def test_neighbours_unite_without_a_crack():
    left, right = (prism(square(10, 40) + np.array([0, shift]), range(33)) for shift in (0, 30.1))
    assert SlicePolygons.union([left, right]).with_margin(-5).sections[9].area == pytest.approx(20 * 50.1, rel=0.005)
    assert left.within(prism(square(10, 40) + np.array([0, 30]), range(33))).contours() == ()


@pytest.mark.slow
@given(blobs((2, 24, 24)), blobs((2, 24, 24)))
def test_ragged_shapes_subtract_as_their_masks_do_and_can_be_written(first, second):
    stack = make_stack((0, 3), rows=24, columns=24, spacing_mm=(1, 1))
    traced = [trace(probability, (0, 0, 0), stack) for probability in (first, second)]
    contours = (
        SlicePolygons.from_contours(traced[0], stack).minus(SlicePolygons.from_contours(traced[1], stack)).contours()
    )
    drawn, expected = rasterise(contours, stack), rasterise(traced[0], stack) & ~rasterise(traced[1], stack)
    is_clear = (np.abs(first - 0.5) > 0.1) & (np.abs(second - 0.5) > 0.1)
    assert not (drawn & ~expected)[is_clear].any()
    assert (expected & ~drawn)[is_clear].mean() < 0.03  # slivers are dropped
    for rings in rings_by_slice(contours).values():
        for outline, *holes in nest(rings):
            region = shapely.Polygon(outline, holes)
            assert region.is_valid
            assert shapely.Polygon(keyhole([outline, *holes])).area == pytest.approx(region.area)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("stack", ["1 mm", "prone"])
def test_margins_by_direction_move_each_of_the_patients_sides(stack, sign):
    sides_mm, before = np.array([(2, 9), (0, 5), (3, 12)]) * sign, prism(square(30, 70), range(10, 28), STACKS[stack])
    before_mm, after_mm = points_mm(before), points_mm(before.with_margin(sides_mm))
    assert before_mm.min(axis=0) - after_mm.min(axis=0) == pytest.approx(sides_mm[:, 0], abs=0.05)
    assert after_mm.max(axis=0) - before_mm.max(axis=0) == pytest.approx(sides_mm[:, 1], abs=0.05)


def test_the_corners_of_margins_by_direction_are_quarters_of_ellipses():
    box = prism(square(30, 70), range(10, 20))
    area = box.with_margin([(0, 10), (4, 0), (0, 0)]).sections[15].area
    assert area == pytest.approx(40 * 40 + 40 * 14 + np.pi * 10 * 4 / 4, abs=0.5)
    assert ml(box.with_margin([(0, 0), (0, 0), (0, 6)])) == pytest.approx(1.2 * ml(box), rel=0.001)
