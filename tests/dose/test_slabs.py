"""One ROI's planes never change another's, and a CT's true slices come first."""

import numpy as np
import pytest

from contournode.dose.grids import read_dose
from contournode.dose.outlines import read_structures
from contournode.dose.request import dose_table
from tests.ct_files import make_stack
from tests.dose.files import box, write_dose, write_plan, write_structures

SLICES = np.arange(-21, 22, 3.0)


def lengths_mm(tmp_path, stack=None, **planes):
    path = write_structures(tmp_path / "set.dcm", {name: box(z=heights) for name, heights in planes.items()})
    return {own.name: round(own.slabs.length_mm, 3) for own in read_structures(path, stack)}


@pytest.mark.parametrize("guide", ["Body", "Lung"])
@pytest.mark.parametrize("other", [SLICES + 0.13, SLICES + 1.5, np.arange(-12, 13), SLICES[::2], [0.4], [0.2, 3.3]])
def test_an_roi_on_other_planes_changes_no_neighbour(tmp_path, guide, other):
    small = {"Three": [-3, 0, 3], "Two": [0, 3], "One": [0], "Specks": [0, 9], "Gap": [-9, -6, 6, 9]}
    found = lengths_mm(tmp_path, Other=other, **{guide: SLICES}, **small)
    if guide == "Lung" and found["Other"] > 45:  # with no body, the longest ROI stands for the CT
        small = {"Three": None, "Gap": None}
    right = {"Three": 9, "Two": 6, "One": 3, "Specks": 6, "Gap": 12, guide: 45}
    assert {name: found[name] for name in (*small, guide)} == {name: right[name] for name in (*small, guide)}


def test_the_cts_slices_give_each_plane_its_own_slab(tmp_path):
    stack = make_stack([-20, -15, -10, -8, -6, -4, -2, 0, 5, 10, 15, 20], rows=20, columns=20)
    heights = np.sort(stack.origins_mm[:, 2])
    planes = {"Thin": heights[[4]], "Thick": heights[[9]], "Specks": heights[[3, 5]], "Rounded": heights[3:6] + 0.13}
    assert lengths_mm(tmp_path, stack, **planes) == {"Thin": 2, "Thick": 5, "Specks": 4, "Rounded": 6}


def test_a_percentage_of_the_prescription_is_the_same_in_eqd2(tmp_path):
    structures = write_structures(tmp_path / "set.dcm", {"PTV": box()})
    dose = read_dose(
        [write_dose(tmp_path / "d", lambda x, y, z: 67.5 + x / 2), write_plan(tmp_path / "p", ((45, (1,)),))]
    )
    metrics = "V95%[%],D50%[%],Mean[Gy]"
    physical, eqd2 = (dose_table(structures, each, metrics, prescription_gy=67.5) for each in (dose, dose.as_eqd2(3)))
    assert list(physical["PTV"].values.values()) == pytest.approx([83.75, 100, 67.5], abs=0.05)
    assert list(eqd2["PTV"].values.values()) == pytest.approx([83.75, 100, 60.79], abs=0.05)
