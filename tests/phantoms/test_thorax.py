import subprocess

import numpy as np
import pytest
from scipy import ndimage

from contournode.formats.dicom.series import read_scan
from contournode.phantoms.thorax import write_phantom
from tests.ct_files import voxel_centres_mm
from tests.needs import debian_tool

COARSE = (52, 128, 128)


@pytest.mark.slow
def test_the_phantom_is_a_valid_ct_of_an_adult_with_the_heart_on_the_left(tmp_path):
    files = write_phantom(tmp_path / "new", shape=COARSE)
    assert subprocess.run([debian_tool("dciodvfy"), files[0]], capture_output=True).stderr.split() == [b"CTImage"]
    scan = read_scan(files)
    x, y, z = np.moveaxis(voxel_centres_mm(scan.stack), -1, 0)
    body = ndimage.binary_fill_holes((scan.hu > -400) & (y < 112), axes=(1, 2))
    lungs = body & (scan.hu < -500)
    voxel_litres = np.prod(scan.stack.pixel_spacing_mm) * scan.stack.thicknesses_mm[0] / 1e6
    assert 3 < lungs.sum() * voxel_litres < 6
    assert -860 < np.median(scan.hu[lungs]) < -760
    assert not lungs[0][scan.hu[0] > -900].any(), "the scan holds the lungs' bases"
    beside_the_sternum = (np.abs(z + 98) < 8) & (np.abs(y + 55) < 8)
    assert 30 < scan.hu[beside_the_sternum & (np.abs(x - 60) < 8)].mean() < 55
    assert scan.hu[beside_the_sternum & (np.abs(x + 75) < 8)].mean() < -700


def test_each_phantom_is_a_new_series_with_the_same_voxels(tmp_path):
    first, second = (read_scan(write_phantom(tmp_path / name, shape=(32, 48, 48))) for name in "ab")
    assert np.array_equal(first.hu, second.hu)
    assert first.header.SeriesInstanceUID != second.header.SeriesInstanceUID
