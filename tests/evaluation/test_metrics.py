import numpy as np
import pytest
from pytest import approx

from contournode.evaluation.metrics import measure, within_reference_ends
from tests.ct_files import ORIENTATIONS, make_stack, voxel_centres_mm

STACK = make_stack(range(0, 60, 3), rows=30, columns=40, spacing_mm=(2, 1))


def block(where, stack=STACK):
    mask = np.zeros(stack.shape, dtype=bool)
    mask[where] = True
    return mask


BOX = block(np.s_[5:15, 5:15, 10:30])  # 30 mm high, 20 mm deep and 20 mm wide


def test_a_mask_agrees_with_itself():
    same = measure(BOX, BOX, STACK, tolerance_mm=0)
    assert (same.dice, same.surface_dice, same.hd_mm, same.mda_mm, same.added_path_mm) == (1, 1, 0, 0, 0)
    assert same.reference_ml == same.test_ml == approx(12)


@pytest.mark.parametrize(("axis", "shift_mm", "dice"), [(0, (0, 0, 6), 0.8), (1, (0, 4, 0), 0.8), (2, (2, 0, 0), 0.9)])
def test_a_shifted_box(axis, shift_mm, dice):
    agreement = measure(BOX, np.roll(BOX, 2, axis), STACK)
    assert agreement.dice == approx(dice)
    assert agreement.hd_mm == agreement.hd95_mm == approx(max(shift_mm))
    assert (agreement.shift_x_mm, agreement.shift_y_mm, agreement.shift_z_mm) == approx(shift_mm)


def ball(stack, radius_mm, centre_mm=(0, 0, 0)):
    return np.linalg.norm(voxel_centres_mm(stack) - centre_mm, axis=-1) < radius_mm


def test_concentric_balls():
    stack = make_stack(np.arange(-26, 26.1, 0.8), rows=70, columns=90, spacing_mm=(0.8, 0.6))
    small, large = ball(stack, 18), ball(stack, 24)
    agreement = measure(small, large, stack)
    assert agreement.dice == approx(2 * 18**3 / (18**3 + 24**3), abs=0.005)
    assert agreement.test_ml == approx(4 / 3 * np.pi * 2.4**3, rel=0.005)
    assert [agreement.mda_mm, agreement.hd95_mm, agreement.hd_mm] == approx([6, 6, 6], abs=0.6)
    assert agreement.surface_dice == 0
    assert measure(small, large, stack, tolerance_mm=7).surface_dice == 1


@pytest.mark.parametrize("orientation", ORIENTATIONS)
def test_results_are_in_the_patients_axes_however_the_scan_is_stored(orientation):
    stack = make_stack(range(-24, 25), orientation=orientation, rows=50, columns=60, spacing_mm=(1, 0.8))
    agreement = measure(ball(stack, 15), ball(stack, 15, (3, -4, 0)), stack)
    assert (agreement.shift_x_mm, agreement.shift_y_mm, agreement.shift_z_mm) == approx((3, -4, 0), abs=0.1)
    assert agreement.dice == approx((4 * 15 + 5) * (2 * 15 - 5) ** 2 / (16 * 15**3), abs=0.01)  # a lens
    assert agreement.hd_mm == approx(5, abs=0.7)
    assert agreement.mda_mm == approx(2.5, abs=0.35)


def test_a_small_far_island_counts_in_hd_but_not_in_hd95():
    agreement = measure(BOX, BOX | block(np.s_[10, 10, 39]), STACK)
    assert (agreement.hd_mm, agreement.hd95_mm) == (10, 0)
    assert agreement.surface_dice == approx(2 * 3200 / (2 * 3200 + 22))
    assert agreement.added_path_mm == 0


def test_distances_are_the_same_both_ways():
    half = block(np.s_[5:10, 5:15, 10:30])
    there, back = measure(BOX, half, STACK), measure(half, BOX, STACK)
    assert there.hd_mm == back.hd_mm == there.hd95_mm == back.hd95_mm == 15
    assert there.mda_mm == back.mda_mm > 0


def test_the_added_path_is_the_outline_that_must_be_drawn():
    assert measure(BOX, block(np.s_[5:13, 5:15, 10:30]), STACK, tolerance_mm=5).added_path_mm == approx(2 * 80)
    narrower = block(np.s_[5:15, 5:15, 10:25])
    assert measure(BOX, narrower, STACK, tolerance_mm=0).added_path_mm == approx(10 * (20 + 2 * 5))
    assert measure(BOX, narrower, STACK, tolerance_mm=5).added_path_mm == 0


def test_thick_slices_count_for_more():
    stack = make_stack((0, 2, 4, 6, 12, 18, 24))  # slabs from -1 to 27 mm
    agreement = measure(block(np.s_[:, :10, :10], stack), block(np.s_[:3, :10, :10], stack), stack)
    assert (agreement.reference_ml, agreement.test_ml) == approx((2.8, 0.6))
    assert agreement.dice == approx(2 * 6 / (28 + 6))
    assert agreement.hd_mm == approx(22)
    assert agreement.shift_z_mm == approx(2 - 13, abs=0.2)


def test_empty_masks_have_no_distances():
    nothing = np.zeros_like(BOX)
    missed = measure(BOX, nothing, STACK)
    assert (missed.dice, missed.hd95_mm, missed.shift_x_mm, missed.added_path_mm) == (0, None, None, 800)
    assert measure(nothing, BOX, STACK).dice == 0
    assert measure(nothing, nothing, STACK).dice is None


def test_tubes_are_scored_inside_the_references_ends():
    reference, test = within_reference_ends(BOX, block(np.s_[:, 5:15, 10:30]), STACK, inset_mm=9)
    assert np.array_equal(reference, block(np.s_[8:12, 5:15, 10:30]))
    assert np.array_equal(test, reference)
    assert not np.any(within_reference_ends(np.zeros_like(BOX), BOX, STACK, inset_mm=9))


def test_masks_in_a_box_give_the_figures_of_the_whole_ones():
    stack = make_stack((0, 1, 3, 6, 10, 15), rows=20, columns=20)
    reference, test = block(np.s_[2:4, 5:9, 6:12], stack), block(np.s_[3:5, 7:14, 5:9], stack)
    box = np.s_[1:5, 4:15, 3:13]
    assert measure(reference[box], test[box], stack, box) == measure(reference, test, stack)
