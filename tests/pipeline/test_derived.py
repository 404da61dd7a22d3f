"""The shapes that are built from others, on schematic anatomy whose answers are known."""

import numpy as np
import pytest
import torch
from scipy import ndimage

from contournode.anatomy.catalogue import CATALOGUE
from contournode.anatomy.structures import CHAMBERS
from contournode.geometry.contours import rasterise
from contournode.geometry.volume import Volume
from contournode.pipeline.region import IN_SLICE, holes_in_slices
from contournode.pipeline.shapes.coronaries import Tube
from contournode.pipeline.shapes.derived import adjust, derive
from contournode.pipeline.shapes.fields import ShapeError
from contournode.pipeline.tracing import trace_resampled
from tests.ct_files import make_stack
from tests.pipeline.shapes import GRID, POINTS_MM, ball, column, findings, heart_fields, region, regions

X, Y, Z = np.moveaxis(POINTS_MM, -1, 0)
EVERYWHERE = region(np.full(GRID.shape, 9.0)).as_volume()


def derived(name, shapes, skin=EVERYWHERE):
    return derive(CATALOGUE[name], findings(shapes), skin)


def adjusted(name, shapes):
    step = next(step for step in CATALOGUE[name].adjust if step.kind != "keep_to_chambers")
    return adjust(CATALOGUE[name], step, findings(shapes), EVERYWHERE)


def holds(shape, *points_mm):
    return [bool(np.linalg.norm(shape.points_mm - point, axis=1).min() < 2.1) for point in points_mm]


@pytest.mark.parametrize("name", ["Valve_Aortic", "Valve_Pulmonic"])
def test_an_arterys_valve_is_its_first_10_mm(name):
    artery, ventricle = CATALOGUE[name].needs
    valve = derived(name, {artery: region(column(6, 0, 14, (10, 80))), ventricle: region(column(0, 0, 30, (-40, 10)))})
    assert valve.centre_mm == pytest.approx((6, 0, 15), abs=1.2)
    assert valve.volume_ml == pytest.approx(np.pi * 14**2 * 10 / 1000, rel=0.15)


@pytest.mark.parametrize("name", ["Valve_Mitral", "Valve_Tricuspid"])
def test_a_disc_lies_across_the_way_from_atrium_to_ventricle(name):
    axis = np.array([2, -2, -1]) / 3
    balls = (ball(way * 20 * axis, (28, 28, 28)) for way in (-1, 1))
    disc = derived(name, regions(dict(zip(CATALOGUE[name].needs, balls, strict=True))))
    assert disc.centre_mm == pytest.approx((0, 0, 0), abs=1.5)
    offsets_mm = disc.points_mm - disc.centre_mm
    assert np.ptp(offsets_mm @ axis) == pytest.approx(10, abs=1.5)
    assert np.linalg.norm(np.cross(offsets_mm, axis), axis=1).max() == pytest.approx(15, abs=0.7)


def test_no_valve_is_placed_between_chambers_that_lie_apart():
    apart = {"Atrium_L": region(ball((0, 50, 0), (20, 20, 20))), "Ventricle_L": region(ball((0, -30, 0), (30, 30, 30)))}
    with pytest.raises(ShapeError, match="apart"):
        derived("Valve_Mitral", apart)


def test_the_sinoatrial_node_is_a_sphere_at_the_mouth_of_the_vena_cava():
    shapes = {"V_Venacava_S": region(column(-30, 6, 10, (10, 80))), "Atrium_R": region(column(-20, 0, 28, (-40, 10)))}
    node = derived("Node_SA", shapes)
    assert node.centre_mm == pytest.approx((-30, 6, 10), abs=1.5)
    assert node.volume_ml == pytest.approx(4.19, rel=0.03)


def test_the_atrioventricular_node_is_a_sphere_where_the_four_chambers_meet():
    places_mm = {"Atrium_L": (1, 1), "Ventricle_L": (1, -1), "Atrium_R": (-1, 1), "Ventricle_R": (-1, -1)}
    shapes = regions({name: column(10 + 18 * x, 18 * y, 22, (-20, 40)) for name, (x, y) in places_mm.items()})
    node = derived("Node_AV", shapes)
    assert node.centre_mm == pytest.approx((10, 0, -10), abs=2)
    assert node.volume_ml == pytest.approx(4.19, rel=0.03)


def test_the_hearts_base_holds_its_parts_and_only_the_start_of_each_artery():
    courses_mm = {
        "A_Coronary_L": ((13, -4, 22), (28, -6, 22)),
        "A_LAD": ((28, -6, 22), (68, -46, 22)),
        "A_Coronary_R": ((-12, -16, 18), (-12, -76, 18)),
    }
    shapes = regions(heart_fields()) | {name: Tube(np.linspace(*ends, 99), 1) for name, ends in courses_mm.items()}
    base = derived("Heart_Base", shapes)
    for name in ("V_Venacava_S", "Atrium_R"):
        assert (base.field_on(shapes[name].grid) > 0)[shapes[name].mask].mean() > 0.97
    assert all(holds(base, (-2, -4, 15), (20, -5, 22), (38, -16, 22), (-12, -32, 18)))
    assert not any(holds(base, (-2, -4, 60), (52, -30, 22), (-12, -50, 18), (45, -5, -20), (5, 40, 8)))
    assert ndimage.label(base.mask)[1] == 1


@pytest.mark.parametrize(("name", "side"), [("Chestwall_L", 1), ("Chestwall_R", -1)])
def test_the_chest_wall_is_a_20_mm_rind_from_the_sternum_to_the_vertebra(name, side):
    cavity_mm = 55 - np.hypot(X, Y)
    dome_mm = np.minimum(-10 - Z, cavity_mm - 10)
    lung = np.minimum.reduce([cavity_mm, side * X - 12, -dome_mm, 60 - Z, Z + 50])
    shapes = {CATALOGUE[name].needs[0]: region(lung), "SpinalCord": region(column(0, 50, 6, (-80, 100)))}
    shapes["Liver"] = region(ball((side * 45, 45, 40), (9, 9, 9)))
    wall = derived(name, shapes, skin=region(Y + 62).as_volume())
    mask = wall.field_on(GRID) > 0
    for z_mm in (-30, 20):  # beside the dome too
        line = mask[np.abs(GRID.heights_mm - z_mm).argmin(), GRID.shape[1] // 2]
        assert np.sort(side * X[0, 0, line])[[0, -1]] == pytest.approx((56, 74), abs=1.1)
    assert not mask[(cavity_mm > 2) & (np.abs(Z - 5) < 54) | (side * X < 13) | (Y < -63)].any()
    assert holds(wall, (side * 20, -57, 20), (side * 25, 60, 20), (side * 45, 45, 40)) == [True, True, False]


def test_the_chest_wall_takes_a_whole_rib_and_starts_at_a_sternum_that_lies_off_the_midline():
    rib_mm = 8 - np.hypot(X - 58, Y)
    lung = np.minimum.reduce([55 - np.hypot(X, Y), X - 12, -rib_mm, 90 - Z, Z + 70])
    found = findings({"Lung_L": region(lung), "SpinalCord": region(column(0, 50, 6, (-80, 100)))})
    sternum, contrast = (np.abs(X - 16) < 10) & (np.abs(Y + 60) < 5), (np.abs(X + 12) < 20) & (np.abs(Y + 35) < 13)
    found.image = Volume(torch.tensor(400.0 * (sternum | contrast))[None], GRID)
    wall = derive(CATALOGUE["Chestwall_L"], found, EVERYWHERE)
    assert wall.points_mm[wall.points_mm[:, 1] < -30, 0].min() == pytest.approx(16 + 15, abs=2.1)
    assert (wall.field_on(GRID) > 0)[(rib_mm > 1.5) & (np.abs(Z) < 50)].all()


def test_the_chest_walls_contours_keep_out_of_the_lungs():
    lung = region(np.minimum.reduce([55 - np.hypot(X, Y) + np.sin(Y / 3), X - 12, 40 - Z, Z + 40]))
    wall = derived("Chestwall_L", {"Lung_L": lung, "SpinalCord": region(column(0, 50, 6, (-80, 100)))})
    stack = make_stack((-6, 0, 6), spacing_mm=(0.5, 0.5), rows=320, columns=320)
    in_wall, in_lung = (rasterise(trace_resampled(each.as_volume(), stack), stack) for each in (wall, lung))
    assert in_wall.any() and not (in_wall & in_lung).any()


def test_the_chest_wall_caps_the_apex_and_goes_on_past_the_base_without_the_clavicle():
    lung = np.minimum.reduce([55 - np.hypot(X, Y), X - 12, 40 - Z, Z + 40])
    rib, across_mm = column(60, 0, 5, (20, 44)), np.hypot(Y + 25, Z - 54)
    shapes = {"Lung_L": region(lung), "SpinalCord": region(column(0, 50, 6, (-80, 100))), "Ribs": region(rib)}
    found = findings(shapes)
    cortex = (across_mm < 8) & (across_mm > 4.5)
    found.image = Volume(torch.tensor(500.0 * (cortex | (rib > 0)))[None], GRID)
    wall = derive(CATALOGUE["Chestwall_L"], found, EVERYWHERE)
    assert wall.points_mm[:, 2].min() == pytest.approx(-40 - 20, abs=3.5)
    assert wall.points_mm[:, 2].max() == pytest.approx(40 + 20, abs=3.5)
    assert holds(wall, (35, 10, 50), (65, 0, -52), (35, 10, -50)) == [True, True, False]
    mask = wall.field_on(GRID) > 0
    assert mask[rib > 1].all() and not mask[across_mm < 7].any()


@pytest.mark.parametrize(("roof_mm", "top_mm"), [(20, 22), (40, 34)])
def test_the_heart_holds_its_chambers_and_ends_whole_on_one_plane(roof_mm, top_mm):
    fields = heart_fields()
    fields["Atrium_L"] = np.maximum(fields["Atrium_L"], column(10, 38, 14, (8, roof_mm)))
    shapes = regions(fields)
    # As a network draws it: through the left atrium and the pulmonary trunk, and tailing off in pieces with a hole.
    drawn = np.minimum.reduce([ball((5, -5, 0), (80, 68, 62)), 35 - Y, 22 - Z, -ball((0, 0, 20), (9, 9, 9))])
    drawn = np.minimum(drawn, np.maximum(Y + 36, 14 - Z))
    shapes["Heart"] = region(drawn, column(22, -30, 5, (10, 28)), column(-30, 0, 5, (10, 28)))
    heart = adjusted("Heart", shapes)
    for name in CHAMBERS:
        chamber = shapes[name]
        is_held = (heart.field_on(chamber.grid) > 0)[chamber.mask]
        assert is_held.mean() >= 0.9 and is_held[chamber.points_mm[:, 2] < top_mm - 3].all(), name
    assert heart.points_mm[:, 2].max() + 1.5 == pytest.approx(top_mm, abs=3)
    planes = heart.mask[heart.mask.any(axis=(1, 2))]
    assert ndimage.label(planes, IN_SLICE)[1] == len(planes) and not holes_in_slices(planes).any()
    assert planes[-1].sum() > 0.85 * planes[-2].sum()
    assert all(holds(heart, (-2, -4, top_mm - 3), (22, -45, top_mm - 3), (-38, 0, top_mm - 3)))


def test_the_esophagus_keeps_out_of_the_left_atrium():
    shapes = {"Esophagus": region(column(5, 56, 8, (-60, 80))), "Atrium_L": region(heart_fields()["Atrium_L"])}
    esophagus, in_atrium = adjusted("Esophagus", shapes), shapes["Atrium_L"].mask
    assert (shapes["Esophagus"].mask & in_atrium).any()
    assert not (esophagus.mask & in_atrium).any()
    assert ndimage.label(esophagus.mask)[1] == 1
    assert esophagus.volume_ml > 0.9 * shapes["Esophagus"].volume_ml
