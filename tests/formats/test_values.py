"""Faults that only the voxels show."""

import numpy as np
import pytest

from contournode.errors import MissingSlicesError, UnsafeScanError
from contournode.formats.dicom.series import read_scan
from contournode.formats.reading import read_image
from contournode.geometry.grids import Grid
from contournode.geometry.values import check_values
from contournode.phantoms.thorax_anatomy import draw_thorax
from tests.ct_files import make_stack, write_series
from tests.formats.test_nifti import save_nifti
from tests.needs import shared_data

GRID = Grid.centred((0, 15, -36), (5, 6, 6), (40, 64, 64))
STACK = GRID.as_stack()
NOISE_HU = np.random.default_rng(0).integers(-1000, 2000, (1, 64, 64))


@pytest.fixture(scope="module")
def thorax():
    hu = draw_thorax(GRID, seed=0)
    check_values(hu, STACK)
    return hu


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda hu: hu + 1024, "about 1000"),
        (lambda hu: hu + 1024 * (np.arange(40) == 7)[:, None, None], "on 1 of its 40 slices"),
        (lambda hu: (hu - 1024).clip(-1024), "about -1000"),
        (lambda hu: (hu + 1024) // 16, "nothing in it reads as air"),
        (lambda hu: (hu + 1024) // 2 - 1024, "little of it reads as soft tissue"),
        (lambda hu: hu + 350, "little of it reads as soft tissue"),
        (lambda hu: np.concatenate([hu[:-1], NOISE_HU]), "on 1 of its 40 slices"),
    ],
)
def test_values_that_are_not_hounsfield_units_are_named(thorax, change, reason):
    with pytest.raises(UnsafeScanError, match=f"not in Hounsfield units, since .*{reason}"):
        check_values(change(thorax).astype(np.int16), STACK)


@pytest.mark.parametrize("blank", [np.s_[20], np.s_[20, 32:], np.s_[20:23], np.s_[0], np.s_[37:]], ids=str)
@pytest.mark.parametrize("value", [-1000, 0])
def test_a_blank_or_half_written_slice_is_named(thorax, blank, value):
    hu = thorax.copy()
    hu[blank] = value
    first_mm = GRID.heights_mm[np.flatnonzero((hu != thorax).any(axis=(1, 2)))[0]]
    with pytest.raises(MissingSlicesError, match=f"at {first_mm:.1f}.* blank or only partly written"):
        check_values(hu, STACK)


def test_slices_of_which_only_the_bones_are_left_are_named(thorax):
    hu = thorax.copy()
    hu[20:] = np.where(hu[20:] > 300, hu[20:] - 700, hu[20:] - 1024).clip(-1024)
    with pytest.raises(MissingSlicesError, match=f"at {GRID.heights_mm[20]:.1f} mm"):
        check_values(hu, STACK)


def test_a_blank_slice_is_refused_in_any_format_and_left_out_when_gaps_are_allowed(tmp_path, thorax):
    hu = thorax.copy()
    hu[20] = -1000
    files = write_series(tmp_path / "ct", STACK, hu)
    for path in (tmp_path / "ct", save_nifti(tmp_path / "ct.nii", STACK, hu)):
        with pytest.raises(MissingSlicesError, match="blank"):
            read_image(path)
    scan = read_scan(files, allow_gaps=True)
    assert scan.has_gaps
    assert np.array_equal(scan.hu, np.delete(thorax, 20, axis=0).clip(-1024))


def test_two_breaths_by_turns_are_refused_although_no_header_tells(tmp_path, thorax):
    hu = thorax.copy()
    hu[5:30:2] = thorax[1:26:2]
    with pytest.raises(UnsafeScanError, match="by turns from two acquisitions"):
        read_scan(write_series(tmp_path, STACK, hu))


def test_a_nifti_end_slice_that_is_mostly_padding_is_outside_the_scan(tmp_path, thorax):
    hu = thorax.copy()
    hu[-1, :40] = 0
    image = read_image(save_nifti(tmp_path / "ct.nii", STACK, hu))
    assert np.array_equal(image.hu, thorax[:-1].clip(-1024))
    assert "taken as outside the scan" in image.notes[0]


@pytest.mark.parametrize("part", [np.s_[20:], np.s_[17:20], np.s_[:12]], ids=str)
@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (lambda hu: hu[:, :, ::-1], "mirrored"),
        (lambda hu: hu[:, ::-1], "mirrored"),
        (lambda hu: np.rot90(hu, axes=(1, 2)), "turned"),
        (lambda hu: np.roll(hu, 4, axis=2), "shifted"),
    ],
)
def test_a_seam_between_slices_is_refused(thorax, part, change, fault):
    hu = np.roll(thorax, 2, axis=2)
    check_values(hu, STACK)
    hu[part] = change(hu[part]).copy()
    with pytest.raises(UnsafeScanError, match=f"is {fault} between the slices"):
        check_values(hu, STACK)


def test_a_step_as_small_as_breathing_makes_is_no_seam(tmp_path, thorax):
    hu = thorax.copy()
    hu[20:] = np.roll(hu[20:], 1, axis=1)
    assert np.array_equal(read_scan(write_series(tmp_path, STACK, hu)).hu, hu.clip(-1024))


@pytest.mark.slow
def test_a_run_of_slices_in_reverse_order_makes_the_scan_partial(tmp_path):
    scan = read_image(shared_data("varied/Lung_Dx-A0001/ct"))
    assert not scan.has_gaps
    hu = scan.hu[:, ::4, ::4].copy()
    hu[30:] = hu[:29:-1].copy()
    stack = make_stack(range(0, 5 * len(hu), 5), rows=hu.shape[1], columns=hu.shape[2], spacing_mm=(4.6, 4.6))
    turned = read_scan(write_series(tmp_path, stack, hu))
    assert turned.has_gaps and "145.0 and 150.0 mm" in turned.notes[0]
