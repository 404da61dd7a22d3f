import numpy as np
import pytest
from scipy import ndimage

from contournode.geometry.grids import Grid
from contournode.pipeline.pieces import Pieces
from contournode.pipeline.region import IN_SLICE, TOUCHING, Region, dilated, holes_in_slices

RANDOM = np.random.default_rng(0).random((7, 30, 33))


@pytest.mark.parametrize(("pixels", "slices"), [(0, 0), (1, 0), (2, 1), (6, 4), (11, 0), (40, 9)])
def test_dilation_is_scipys(pixels, slices):
    mask = RANDOM > 0.997
    expected = ndimage.maximum_filter(mask, (2 * slices + 1, 2 * pixels + 1, 2 * pixels + 1), mode="constant")
    assert np.array_equal(wider := dilated(mask, pixels, slices), expected) and wider is not mask


def test_holes_are_scipys():
    mask = RANDOM > 0.45
    assert np.array_equal(holes_in_slices(mask), [ndimage.binary_fill_holes(plane) & ~plane for plane in mask])


@pytest.mark.parametrize("share", [0, 0.1, 0.3, 0.6, 1])
@pytest.mark.parametrize("touching", [IN_SLICE, ndimage.generate_binary_structure(3, 1), TOUCHING])
@pytest.mark.parametrize("block", [np.s_[:], np.s_[:1], np.s_[:, :1], np.s_[:, ::-1, :1]])
def test_pieces_are_scipys(share, touching, block):
    mask, other = (share > RANDOM)[block], (RANDOM[::-1] > 0.5)[block]
    pieces, (labels, count) = Pieces(mask, touching), ndimage.label(mask, touching)
    assert pieces.count == count and np.array_equal(pieces.painted(np.arange(count + 1)), labels)
    assert np.array_equal(pieces.owners, labels[mask])
    assert np.allclose(pieces.mean_columns[1:], ndimage.mean(np.indices(mask.shape)[2], labels, range(1, count + 1)))
    assert np.array_equal(pieces.sizes, np.bincount(labels[mask], minlength=count + 1))
    assert np.array_equal(pieces.sizes_within(other), np.bincount(labels[mask & other], minlength=count + 1))


def test_a_region_knows_where_its_voxels_lie():
    region = Region((RANDOM - 0.7).astype(np.float32), Grid((-5, 20, 300), (3, 1.5, 2), RANDOM.shape))
    expected_mm = region.grid.to_patient(np.argwhere(RANDOM > 0.7))
    assert np.array_equal(region.points_mm, expected_mm) and np.allclose(region.centre_mm, expected_mm.mean(axis=0))
