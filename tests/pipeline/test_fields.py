import numpy as np
import pytest
from scipy import ndimage

from contournode.geometry.grids import Grid
from contournode.pipeline.region import Region
from contournode.pipeline.shapes.fields import ShapeError, contact_mm, distances_mm, outermost

RANDOM = np.random.default_rng(0).random((7, 30, 33))


@pytest.mark.parametrize(("spacing_mm", "error_mm"), [((3, 2, 1.5), 1e-4), ((2.5, 1.27, 0.98), 0.07)])
@pytest.mark.parametrize("reach_mm", [0.5, 5, 12, 200])
def test_distances_are_scipys_within_the_reach_and_over_it_beyond(spacing_mm, error_mm, reach_mm):
    mask = RANDOM > 0.999
    found_mm = distances_mm(mask, Grid((0, 0, 0), spacing_mm, mask.shape), reach_mm)
    expected_mm = ndimage.distance_transform_edt(~mask, spacing_mm)
    assert found_mm.clip(max=reach_mm) == pytest.approx(expected_mm.clip(max=reach_mm), abs=error_mm)
    assert np.all(found_mm[expected_mm > reach_mm + error_mm] > reach_mm)


def test_the_outermost_voxels_are_those_that_scipy_erodes():
    mask = RANDOM > 0.1
    assert np.array_equal(outermost(mask), mask & ~ndimage.binary_erosion(mask))


def block_at(x_mm):
    return Region(np.ones((4, 4, 4), np.float32), Grid((x_mm, 0, 0), (1, 1, 1), (4, 4, 4)))


@pytest.mark.parametrize("gap_mm", [0.5, 1, 3, 11])
def test_contact_lies_in_a_gap_narrow_or_wide(gap_mm):
    assert contact_mm(block_at(-3), block_at(gap_mm))[:, 0].max() == pytest.approx(gap_mm / 2)


def test_regions_far_apart_have_no_contact():
    with pytest.raises(ShapeError):
        contact_mm(block_at(-3), block_at(13))
