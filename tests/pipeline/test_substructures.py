import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial import KDTree

from contournode.geometry.contours import Roi, rasterise, volume_ml
from contournode.pipeline.checks.impossible import impossible
from contournode.pipeline.shapes.coronaries import Tube
from contournode.pipeline.shapes.predicted import shapes_from
from contournode.results import NoteKind
from contournode.training.recipe import load_recipe
from contournode.training.selection import TrainingSplit
from tests.ct_files import make_stack
from tests.pipeline.shapes import (
    GRID,
    POINTS_MM,
    ball,
    column,
    findings,
    heart_fields,
    logits,
    regions,
    uniform_image,
    whole_heart,
)


def line(*corners_mm):
    return np.vstack([np.linspace(a, b, 60) for a, b in itertools.pairwise(corners_mm)])


COURSES = {
    "A_Coronary_R": line((-12, -16, 18), (-28, -30, 12), (-34, -36, -10), (-26, -28, -38)),
    "A_Coronary_L": line((13, -4, 22), (28, -6, 22)),
    "A_LAD": line((28, -6, 22), (40, -18, 14), (38, -36, -4), (36, -42, -20), (32, -36, -38)),
}


CORONARIES = list(COURSES)


def find_substructures(fields):
    prediction, image = shapes_from(logits(fields), list(fields)), uniform_image(30)
    faults = impossible(prediction.regions, {"Heart": whole_heart()}, image)
    coronaries = prediction.coronaries(prediction.regions, image)
    return SimpleNamespace(regions=prediction.regions, tubes=coronaries.tubes, faults=faults | coronaries.faults)


def found_with(seen, courses=COURSES):
    fields = heart_fields()
    for name, course in courses.items():
        fields[name] = np.full(GRID.shape, -20.0)
        if seen(course).any():
            distance_mm = KDTree(course[seen(course)]).query(POINTS_MM, distance_upper_bound=12)[0]
            fields[name] = 2 * (4 - np.minimum(distance_mm, 14))
    return find_substructures(fields)


@pytest.fixture(scope="module")
def broken():
    return found_with(lambda course: np.abs(course[:, 2] + 5) > 9)


def test_a_sound_heart_has_no_faults(broken):
    assert broken.faults == {}


@pytest.mark.parametrize("name", CORONARIES)
def test_a_broken_coronary_is_fitted_whole(broken, name):
    fitted = broken.tubes[name].centreline_mm
    assert KDTree(COURSES[name]).query(fitted)[0].mean() < 2.5
    assert KDTree(fitted).query(COURSES[name])[0].mean() < 3


def test_unseen_coronaries_follow_their_grooves_and_say_so():
    found = found_with(lambda course: course[:, 2] > 15)
    assert found.faults == {}
    for name in ("A_Coronary_R", "A_LAD"):
        assert KDTree(COURSES[name]).query(found.tubes[name].centreline_mm)[0].mean() < 10
        assert KDTree(found.tubes[name].centreline_mm).query(COURSES[name])[0].mean() < 7
        assert found.tubes[name].length_mm == pytest.approx(Tube(COURSES[name], 1).length_mm, rel=0.2)
        assert found.tubes[name].seen_share < 0.5
        assert [note.kind for note in findings(found.tubes).notes(name)] == [NoteKind.GUESSED]


@pytest.mark.parametrize(("lowest_seen_mm", "most_mm", "is_guess"), [(-99, 2.5, False), (19, 7, True)])
def test_the_circumflex_runs_from_the_fork_between_the_left_chambers(lowest_seen_mm, most_mm, is_guess):
    course = line((28, -6, 22), (32, 10, 16), (38, 24, 4), (34, 32, -10), (20, 28, -20))
    tubes = found_with(
        lambda each: each[:, 2] > (lowest_seen_mm if each is course else -99), COURSES | {"A_LCX": course}
    ).tubes
    fitted = tubes["A_LCX"].centreline_mm
    assert fitted[0] == pytest.approx(tubes["A_Coronary_L"].centreline_mm[-1], abs=0.5)
    assert KDTree(course).query(fitted)[0].mean() < most_mm
    assert KDTree(fitted).query(course)[0].mean() < most_mm
    assert tubes["A_LCX"].is_guess == is_guess


@pytest.mark.parametrize("slice_mm", [1, 3, 5])
def test_drawn_coronaries_are_joined_up_and_nothing_overlaps(broken, slice_mm):
    stack = make_stack(np.arange(-65, 85, slice_mm), rows=170, columns=170)
    found = findings(broken.regions | broken.tubes, stack)
    masks = {name: rasterise(contours, stack) for name, contours in found.contours_apart(found.shapes).items()}
    assert len(masks) == 12
    assert np.sum(list(masks.values()), axis=0).max() == 1
    for name in CORONARIES:
        assert ndimage.label(masks[name], np.ones((3, 3, 3)))[1] == 1, name
    for name, parent in [("A_Coronary_R", "A_Aorta_Asc"), ("A_Coronary_L", "A_Aorta_Asc"), ("A_LAD", "A_Coronary_L")]:
        assert (ndimage.maximum_filter(masks[name], 3) & masks[parent]).any(), name


@pytest.mark.parametrize("end_mm", [(0, 0, 60), (35, 20, 45)])
def test_a_tube_is_4_mm_wide(end_mm):
    stack = make_stack(np.arange(-9, 72, 3), rows=120, columns=120)
    tube = Tube(np.linspace((0, 0, 0), end_mm, 130), 1)
    roi = Roi(None, findings({"A_LAD": tube}, stack).contours("A_LAD"))
    width_mm = 2 * np.sqrt(1000 * volume_ml(roi, stack) / (tube.length_mm + 3) / np.pi)
    assert width_mm == pytest.approx(4, abs=0.4)


@pytest.mark.parametrize(
    ("name", "field", "reason"),
    [
        ("Atrium_L", ball((5, 34, 8), (9, 9, 9)), "volume of 3 ml"),
        ("Ventricle_L", ball((60, 60, -50), (28, 28, 28)), "outside the heart"),
        ("V_Venacava_S", column(50, 10, 10, (14, 70)), "does not lie to the left of V_Venacava_S"),
        ("V_Venacava_I", column(-70, 70, 12, (-70, -48)), "does not reach Atrium_R"),
    ],
)
def test_an_impossible_structure_has_its_reason(name, field, reason):
    assert (
        reason in impossible(regions(heart_fields() | {name: field}), {"Heart": whole_heart()}, uniform_image(30))[name]
    )


def test_a_model_with_one_coronary_learns_and_gives_its_true_width():
    chosen = TrainingSplit(labels=("Ventricle_L", "A_LAD"), open_ended=(), validation=(), test=())
    assert chosen.applied_to(load_recipe("cardiac")).thicken_mm == {}
    fields = {"A_LAD": np.maximum(column(40, -40, 3, (-40, -10)), column(40, -40, 3, (0, 20)))}
    found = find_substructures(fields)
    assert np.ptp(found.regions["A_LAD"].points_mm[:, 2]) > 50


def test_no_coronary_is_guessed_without_the_chambers():
    fields = heart_fields() | dict.fromkeys(["Ventricle_R", *CORONARIES], np.full(GRID.shape, -9.0))
    found = find_substructures(fields)
    assert found.tubes == {}
    assert "Ventricle_R" in found.faults["A_LAD"]
