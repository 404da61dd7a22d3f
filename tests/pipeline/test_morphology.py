import numpy as np
import pytest
from scipy import ndimage

from contournode.pipeline.region import dilated, holes_in_slices

RANDOM = np.random.default_rng(0).random((7, 30, 33))


@pytest.mark.parametrize(("pixels", "slices"), [(0, 0), (1, 0), (2, 1), (6, 4), (11, 0), (40, 9)])
def test_dilation_is_scipys(pixels, slices):
    mask = RANDOM > 0.997
    expected = ndimage.maximum_filter(mask, (2 * slices + 1, 2 * pixels + 1, 2 * pixels + 1), mode="constant")
    assert np.array_equal(wider := dilated(mask, pixels, slices), expected) and wider is not mask


def test_holes_are_scipys():
    mask = RANDOM > 0.45
    assert np.array_equal(holes_in_slices(mask), [ndimage.binary_fill_holes(plane) & ~plane for plane in mask])
