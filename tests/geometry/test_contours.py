import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from contournode.anatomy.structures import BODY
from contournode.geometry.contours import Contour, Roi, box_of, rasterise, volume_ml
from tests.ct_files import make_stack
from tests.formats.shapes import circle, square

STACK = make_stack((0, 3), rows=24, columns=30)


def test_volume_follows_the_even_odd_rule_and_the_true_pitch():
    stack = make_stack((0, 3, 9), spacing_mm=(2, 0.5))
    contours = [Contour(1, square(3, 7)), Contour(1, square(0, 10)[::-1]), Contour(1, square(4, 5))]
    assert volume_ml(Roi(BODY, contours), stack) == pytest.approx((100 - 16 + 1) * 4.5e-3)


def test_small_discs_are_rasterised_from_exact_coordinates():
    centre, radius = (10.3, 11.6), 2.2
    rows, columns = np.indices(STACK.shape[1:])
    expected = np.hypot(rows - centre[0], columns - centre[1]) < radius
    assert np.array_equal(rasterise([Contour(0, circle(centre, radius))], STACK)[0], expected)


@given(st.integers(0, 2**32))
def test_rasterising_agrees_with_shapely_for_rings_that_cross_themselves_and_the_images_edge(seed):
    ring = np.random.default_rng(seed).uniform(-15, 45, (9, 2))
    expected = shapely.contains_xy(shapely.Polygon(ring), *np.indices(STACK.shape[1:]))
    assert np.array_equal(rasterise([Contour(0, ring)], STACK)[0], expected)


@given(st.integers(0, 2**32))
def test_a_tight_box_holds_every_voxel_of_the_whole_mask(seed):
    random = np.random.default_rng(seed)
    points = random.uniform(-15, 45, 2) + random.uniform(-8, 8, (2, 5, 2))
    contours = [Contour(random.integers(2), ring.round(seed % 3)) for ring in points[: random.integers(3)]]
    box, mask = box_of(contours, STACK), rasterise(contours, STACK)
    assert np.array_equal(rasterise(contours, STACK, box), mask[box]) and mask[box].sum() == mask.sum()
