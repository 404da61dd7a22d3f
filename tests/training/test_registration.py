"""On a simulated MR with a known move. No real pair has been tried."""

import numpy as np
import pytest
import SimpleITK
from PIL import Image
from pydicom.uid import MRImageStorage

from contournode.geometry.grids import Grid, box_around, padded
from contournode.phantoms.thorax_anatomy import draw_thorax
from contournode.training.cache import fill_cache, read_cache
from contournode.training.case import Case
from contournode.training.mr import with_mr
from contournode.training.registration import as_image, register
from tests.ct_files import write_series
from tests.training.simulated_mr import errors_mm, simulate_mr
from tests.training.toys import make_recipe, write_nifti

pytestmark = pytest.mark.slow

GRID = Grid.centred((0, 0, -50), (4, 3, 3), (60, 90, 120))
HEART_MM = padded([(-40, -70, -115), (80, 25, -20)], 0)
BREATH_MM = (4, -3, 6)
MOVE = SimpleITK.Euler3DTransform((0, 0, 0), *np.radians((3, -2, 6)), (140, -60, 420))


@pytest.fixture(scope="module")
def case():
    labels = np.zeros(GRID.shape, np.uint8)
    labels[box_around(GRID, padded(HEART_MM, -10))] = 1
    return Case("p", "toys", draw_thorax(GRID), GRID, labels, GRID, np.ones((len(labels), 1), bool))


@pytest.fixture(scope="module")
def mr(case):
    return simulate_mr(case.hu, GRID, HEART_MM, MOVE, BREATH_MM, pixel_mm=3)


def test_the_confined_step_follows_a_heart_that_has_moved_within_the_chest(case, mr):
    found = register(case.hu, GRID, mr, HEART_MM)
    whole_mm, confined_mm = (errors_mm(fit, MOVE, HEART_MM, BREATH_MM) for fit in (found.whole, found.heart))
    assert max(confined_mm) < min(GRID.spacing_mm)
    assert 2 * np.mean(confined_mm) < np.mean(whole_mm) < 12


def as_dicom(folder, mr):
    values = SimpleITK.GetArrayFromImage(mr).astype(np.int16)
    stack = Grid(mr.GetOrigin(), mr.GetSpacing()[::-1], values.shape).as_stack()
    return write_series(folder, stack, values, Modality="MR", SOPClassUID=MRImageStorage)


def test_a_dicom_mr_lands_on_the_cts_voxels_with_a_picture_to_check(case, mr, tmp_path):
    as_dicom(tmp_path / "mr", mr)
    registered = with_mr(case, tmp_path / "mr", tmp_path / "check.png", print).mr
    box = box_around(GRID, HEART_MM)
    lung, fat = case.hu[box] < -600, np.abs(case.hu[box] + 100) < 30
    assert np.mean(registered[box][lung] < 250) > 0.9 and np.median(registered[box][fat]) > 500
    assert Image.open(tmp_path / "check.png").size == (360, 270 + 240)


def test_an_mr_that_cannot_be_used_is_reported_and_the_ct_is_kept(case, mr, tmp_path):
    (tmp_path / "text.nii").write_text("not an image")
    SimpleITK.WriteImage(mr * 0, str(tmp_path / "blank.nii"))
    SimpleITK.WriteImage(mr[:, :, 10:14], str(tmp_path / "slab.nii"))
    noise = np.random.default_rng(0).random((24, 60, 60))
    SimpleITK.WriteImage(as_image(noise, Grid((0, 0, 0), (8, 5, 5), noise.shape)), str(tmp_path / "noise.nii"))
    as_dicom(tmp_path / "gap", mr)[9].unlink()
    causes = {"text.nii": "not a readable MR", "gap": "not evenly spaced"}
    for name, cause in (causes | dict.fromkeys(["blank.nii", "slab.nii", "noise.nii"], "not be registered")).items():
        lines = []
        assert with_mr(case, tmp_path / name, tmp_path / "check.png", lines.append) is case, name
        assert len(lines) == 1 and cause in lines[0]


def test_the_cache_gains_and_loses_an_mr_with_the_patients_files(case, mr, tmp_path):
    folder = tmp_path / "data" / "p"
    write_nifti(folder / "ct.nii", case.hu, GRID)
    write_nifti(folder / "labels.nii", case.labels, GRID)
    SimpleITK.WriteImage(mr, str(folder / "mr.nii"))
    source = {"name": "toys", "patients": "*", "ct": "ct.nii", "contours": "labels.nii"}
    recipe = make_recipe(sources=[source | {"mr": str(tmp_path / "data" / "{patient}" / "mr.nii")}])

    def prepared():
        lines = []
        fill_cache(tmp_path / "cache", recipe, tmp_path / "data", lines.append)
        return len(lines), read_cache(tmp_path / "cache", recipe)[0].mr is not None

    assert [prepared(), prepared()] == [(2, True), (0, True)]
    (folder / "mr.nii").unlink()
    assert prepared() == (1, False)
