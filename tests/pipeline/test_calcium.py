"""Lesions of known Agatston score, inserted in a schematic heart and in a real one."""

import json
from functools import cache

import numpy as np
import pytest
from typer.testing import CliRunner

import contournode
from contournode import CalciumCaution, CalciumScore, NoCalciumScore
from contournode.cli.main import app
from contournode.formats.reading import read_image
from contournode.geometry.grids import Grid
from contournode.geometry.image import CtImage
from contournode.pipeline.calcium import score_calcium
from contournode.pipeline.shapes.coronaries import Tube
from tests.needs import shared_data
from tests.pipeline.shapes import heart_fields, regions, whole_heart
from tests.pipeline.test_substructures import COURSES, line

ON_THE_LAD, ON_THE_RIGHT, ON_THE_CIRCUMFLEX = (38, -36, -3), (-34, -36, -9), (52, 18, 6)


@cache
def heart():
    courses = COURSES | {"A_LCX": line((28, -6, 22), (44, 10, 16), ON_THE_CIRCUMFLEX, (50, 28, -12))}
    return regions(heart_fields()) | {"Heart": whole_heart()} | {name: Tube(mm, 1) for name, mm in courses.items()}


def scan(pitch_mm=3, pixel_mm=1, blood_hu=40, noise_hu=0):
    shape = (round(120 / pitch_mm) + 1, round(160 / pixel_mm) + 1, round(160 / pixel_mm) + 1)
    hu = blood_hu + noise_hu * np.random.default_rng(0).standard_normal(shape, np.float32)
    return hu.astype(np.int16), Grid.centred((0, 0, 0), (pitch_mm, pixel_mm, pixel_mm), shape).as_stack()


def insert(hu, stack, centre_mm, value_hu, size=(1, 3, 3)):
    first = stack.to_index(centre_mm).round().astype(int) - np.array(size) // 2
    hu[tuple(slice(start, start + length) for start, length in zip(first, size, strict=True))] = value_hu


@pytest.mark.parametrize(("value_hu", "weight"), [(129, 0), (130, 1), (199, 1), (200, 2), (300, 3), (400, 4), (900, 4)])
def test_a_lesion_scores_its_area_times_the_weight_of_its_peak(value_hu, weight):
    hu, stack = scan()
    insert(hu, stack, ON_THE_LAD, value_hu)
    assert score_calcium(hu, stack, heart()).agatston == 9 * weight


def test_each_slice_of_a_lesion_is_weighted_by_its_own_peak_and_each_artery_gets_its_own():
    hu, stack = scan()
    insert(hu, stack, ON_THE_LAD, 150, (3, 3, 3))
    insert(hu, stack, ON_THE_LAD, 450, (1, 1, 1))
    insert(hu, stack, ON_THE_RIGHT, 250)
    insert(hu, stack, ON_THE_CIRCUMFLEX, 350)
    insert(hu, stack, (23, -5, 21), 150)
    score = score_calcium(hu, stack, heart())
    assert score.by_artery == {"A_Coronary_L": 9, "A_LAD": 9 + 36 + 9, "A_LCX": 27, "A_Coronary_R": 18}
    assert (score.agatston, score.category, score.cautions) == (108, "101-400", ())


@pytest.mark.parametrize(("pitch_mm", "pixel_mm"), [(1, 1), (2, 0.8), (3, 2), (6, 1)])
def test_the_score_does_not_depend_on_the_voxels_size(pitch_mm, pixel_mm):
    hu, stack = scan(pitch_mm, pixel_mm)
    insert(hu, stack, ON_THE_LAD, 250, (round(6 / pitch_mm), *[round(4 / pixel_mm)] * 2))
    score = score_calcium(hu, stack, heart())
    assert score.agatston == 2 * 16 * 2
    assert (CalciumCaution.THICK_SLICES in score.cautions) == (pitch_mm > 3)


def test_a_patch_under_a_square_millimetre_does_not_count():
    hu, stack = scan(pixel_mm=0.8)
    insert(hu, stack, ON_THE_LAD, 500, (1, 1, 1))
    assert score_calcium(hu, stack, heart()).agatston == 0


@pytest.mark.parametrize(
    ("place_mm", "size"),
    [
        pytest.param((12, -4, 21), (3, 9, 5), id="the aorta's wall at the left main"),
        pytest.param((-2, -4, 6), (1, 9, 9), id="the aortic valve"),
        pytest.param((46, 14, -6), (1, 3, 3), id="the mitral ring, 10 mm from the circumflex"),
        pytest.param((38, -52, -18), (3, 5, 80), id="a rib beside the LAD"),
    ],
)
def test_other_calcium_does_not_count(place_mm, size):
    hu, stack = scan()
    insert(hu, stack, place_mm, 600, size)
    assert score_calcium(hu, stack, heart()).agatston == 0


def test_of_a_plaque_that_runs_from_the_aorta_into_an_artery_only_that_part_counts():
    hu, stack = scan()
    insert(hu, stack, (16, -5, 21), 450, (1, 3, 19))
    assert score_calcium(hu, stack, heart()).agatston == pytest.approx(4 * 3 * 10, rel=0.11)


def test_metal_and_its_streaks_are_left_out_with_a_caution():
    hu, stack = scan()
    insert(hu, stack, ON_THE_RIGHT, 3000)
    insert(hu, stack, np.add(ON_THE_RIGHT, (0, 5, 0)), 400)
    insert(hu, stack, ON_THE_LAD, 250)
    score = score_calcium(hu, stack, heart())
    assert (score.agatston, score.cautions) == (18, (CalciumCaution.METAL,))


def test_noise_is_not_scored_but_a_lesion_in_it_is():
    hu, stack = scan(noise_hu=33)
    assert score_calcium(hu, stack, heart()).agatston == 0
    insert(hu, stack, ON_THE_LAD, 250, (1, 4, 4))
    assert score_calcium(hu, stack, heart()).agatston == pytest.approx(32, rel=0.1)


@pytest.mark.parametrize(
    ("changes", "reason"), [({"blood_hu": 110}, NoCalciumScore.CONTRAST), ({"noise_hu": 70}, NoCalciumScore.NOISE)]
)
def test_a_scan_whose_blood_looks_like_calcium_has_no_score(changes, reason):
    score = score_calcium(*scan(**changes), heart())
    assert (score.agatston, score.category, score.by_artery, score.reason) == (None, None, {}, reason)


def test_there_is_no_score_without_every_artery():
    shapes = {name: shape for name, shape in heart().items() if name != "A_LCX"}
    assert score_calcium(*scan(), shapes).reason is NoCalciumScore.NO_CORONARIES


@pytest.mark.parametrize(
    ("total", "name"), [(0, "0"), (0.4, "1-10"), (10.4, "1-10"), (11, "11-100"), (401, "over 400")]
)
def test_categories(total, name):
    assert CalciumScore({"A_LAD": total}).category == name


@pytest.mark.slow
def test_lesions_inserted_in_a_planning_ct_are_scored_within_a_tenth():
    image = read_image(shared_data("varied/LCTSC-Test-S1-202/ct"))
    contourer, arteries = contournode.Contourer(), ["A_LAD", "A_LCX", "A_Coronary_R"]
    before = contourer.contour(image, structures=arteries)
    hu = image.hu.copy()
    for name in arteries:
        voxels = np.argwhere(before[name].mask)
        insert(hu, image.stack, image.stack.to_patient(voxels[len(voxels) // 2]), 450, (2, 3, 3))
    after = contourer.contour(CtImage(hu, image.stack), structures=["Heart"]).calcium
    each = 2 * 9 * np.prod(image.stack.pixel_spacing_mm) * 4
    for name in arteries:
        assert after.by_artery[name] - before.calcium.by_artery[name] == pytest.approx(each, rel=0.1)


@pytest.mark.slow
def test_the_command_gives_the_reason_for_a_scan_with_contrast():
    answer = CliRunner().invoke(app, ["calcium", str(shared_data("varied/QIN-LSC-0028/ct")), "--json"])
    printed = json.loads(answer.stdout)
    assert (printed["agatston"], printed["by_artery"], printed["reason"]) == (None, {}, "contrast")
    assert answer.exception.exit_status == 1
