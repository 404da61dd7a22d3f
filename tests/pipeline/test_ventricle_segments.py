"""Duane's segments, on a ventricle whose long axis runs along x and whose septum faces the front."""

from functools import cache
from itertools import combinations

import numpy as np
import pytest

from contournode.pipeline.shapes.fields import ShapeError
from tests.pipeline.shapes import GRID, POINTS_MM, ball, region, regions
from tests.pipeline.test_derived import derived, holds

NAMES = ("LV_Anterior", "LV_Septal", "LV_Inferior", "LV_Lateral", "LV_Apical")
X, Y, Z = np.moveaxis(POINTS_MM, -1, 0)


def chambers():
    ventricle = np.minimum(ball((-20, 0, 0), (90, 32, 32)), X + 20)
    within_60_degrees_of_the_front = -Y - np.abs(Z) / np.tan(np.radians(60))
    right = np.min([ball((-20, 0, 0), (90, 55, 55)), X + 20, 45 - X, -ventricle, within_60_degrees_of_the_front], 0)
    return {
        "Ventricle_L": region(ventricle),
        "Ventricle_R": region(right),
        "Atrium_L": region(np.minimum(ball((-30, 0, 0), (30, 26, 26)), -20 - X)),
        "A_Aorta_Asc": region(ball((-45, 0, 45), (12, 12, 12))),
    }


@cache
def segments():
    shapes = chambers()
    return {name: derived(name, shapes) for name in NAMES}


@pytest.mark.parametrize(
    ("name", "point_mm"),
    list(zip(NAMES, [(0, 0, 26), (0, -26, 0), (0, 0, -26), (0, 26, 0), (64, 0, 0)], strict=True)),
)
def test_each_segment_lies_on_its_side_of_the_wall(name, point_mm):
    assert [other for other, shape in segments().items() if holds(shape, point_mm)[0]] == [name]


def test_they_share_the_wall_without_overlap_and_leave_the_cavity_and_the_mitral_opening():
    masks = [shape.field_on(GRID) > 0 for shape in segments().values()]
    assert not any((first & second).any() for first, second in combinations(masks, 2))
    wall, radius_mm = np.any(masks, axis=0), np.hypot(Y, Z)
    assert not wall[(X < 30) & (radius_mm < 12)].any()
    assert wall[(np.abs(X) < 10) & (np.abs(radius_mm - 26) < 2)].mean() > 0.97


def test_the_septal_and_lateral_segments_are_twice_the_others_and_the_apical_one_is_the_last_third():
    ml = {name: shape.volume_ml for name, shape in segments().items()}
    assert [ml[name] / ml["LV_Anterior"] for name in NAMES[1:4]] == pytest.approx([2, 1, 2], rel=0.08)
    assert segments()["LV_Apical"].points_mm[:, 0].min() == pytest.approx(40, abs=2.5)


def test_without_a_septum_there_are_no_segments():
    apart = chambers() | regions({"Ventricle_R": ball((0, -70, 0), (15, 15, 15))})
    with pytest.raises(ShapeError):
        derived("LV_Septal", apart)
