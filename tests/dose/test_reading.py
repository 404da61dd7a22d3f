import subprocess

import numpy as np
import pytest
from pydicom import dcmread, uid

from contournode.dose.grids import read_dose
from contournode.errors import ContournodeError
from tests.ct_files import ORIENTATIONS
from tests.dose.files import PLAN, slope, write_dose, write_plan
from tests.needs import debian_tool

POINTS = np.random.default_rng(0).uniform(-12, 12, (50, 3))
FRAMES = {
    "ascending": range(-25, 26, 5),
    "descending": range(25, -26, -5),
    "uneven": (-25, -10, -8, -6, 0, 1, 15, 25),
    "shuffled": (5, -20, 20, -5),
}


def assert_is_the_slope(dose):
    np.testing.assert_allclose(dose.at(POINTS), slope(*POINTS.T), atol=0.002)


@pytest.mark.parametrize("orientation", ORIENTATIONS)
@pytest.mark.parametrize("frames", FRAMES)
def test_a_dose_lies_where_its_header_says(tmp_path, orientation, frames):
    assert_is_the_slope(read_dose(write_dose(tmp_path / "d", orientation=orientation, heights_mm=FRAMES[frames])))


@pytest.mark.parametrize("orientation", ["HFS", "FFS"])
@pytest.mark.parametrize("frames", FRAMES)
def test_offsets_may_be_values_of_z(tmp_path, orientation, frames):
    path = write_dose(tmp_path / "d", orientation=orientation, heights_mm=FRAMES[frames], absolute=True)
    assert_is_the_slope(read_dose(path))


@pytest.mark.parametrize("bits", [16, 32])
def test_bits_and_transfer_syntaxes(tmp_path, bits):
    for syntax in (uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian):
        assert_is_the_slope(read_dose(write_dose(tmp_path / "d", bits=bits, syntax=syntax)))
    subprocess.run([debian_tool("dcmcrle"), tmp_path / "d", tmp_path / "rle"], check=True)
    assert_is_the_slope(read_dose(tmp_path / "rle"))


def test_big_endian_is_read_or_refused_where_its_word_order_is_in_doubt(tmp_path):
    for bits in (16, 32):
        write_dose(tmp_path / "d", bits=bits)
        subprocess.run([debian_tool("dcmconv"), "+tb", tmp_path / "d", tmp_path / f"{bits}"], check=True)
    assert_is_the_slope(read_dose(tmp_path / "16"))
    with pytest.raises(ContournodeError, match="little endian"):
        read_dose(tmp_path / "32")


def test_dose_past_the_outer_voxels_is_unknown(tmp_path):
    gy = read_dose(write_dose(tmp_path / "d", 7)).at(
        np.array([[29.9, 0, 0], [30.1, 0, 0], [0, 0, -27.4], [0, 0, -27.6]])
    )
    np.testing.assert_allclose(gy, [7, np.nan, 7, np.nan], rtol=1e-6)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"DoseUnits": "RELATIVE"}, "Dose Units RELATIVE"),
        ({"DoseUnits": None}, "Dose Units left out"),
        ({"DoseType": "ERROR"}, "difference"),
        ({"DoseGridScaling": None}, "Dose Grid Scaling"),
        ({"GridFrameOffsetVector": list(range(7, 58, 5))}, "neither at 0"),
        ({"GridFrameOffsetVector": [0, 5]}, "Grid Frame Offset Vector"),
        ({"GridFrameOffsetVector": [0] * 11}, "Grid Frame Offset Vector"),
        ({"ImageOrientationPatient": [1, 0, 0, 1, 0, 0]}, "Image Orientation"),
        ({"FrameOfReferenceUID": None}, "Frame of Reference"),
        ({"heights_mm": [0]}, "single plane"),
        ({"Rows": 10}, "does not fit"),
        ({"Rows": 60000, "Columns": 60000}, "coarser grid"),
        ({"Rows": None, "PixelData": None}, "holds no dose grid"),
        ({"PixelRepresentation": 1, "gy": 100}, "negative"),
        ({"gy": 0}, "zero everywhere"),
    ],
)
def test_a_dose_in_doubt_is_refused_with_the_cause(tmp_path, change, cause):
    with pytest.raises(ContournodeError, match=cause):
        read_dose(write_dose(tmp_path / "d", **change))


def test_a_file_cut_short_is_refused(tmp_path):
    path = write_dose(tmp_path / "d")
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ContournodeError, match="send it again"):
        read_dose(path)


def beam(number, gy, *, group=1, summation="BEAM", **more):
    return {"gy": gy, "summation": summation, "group": group, "beams": [number], **more}


def group(number, gy):
    return {"gy": gy, "summation": "FRACTION", "group": number}


def read_parts(folder, parts):
    for number, part in enumerate(parts):
        write_dose(folder / f"{number}.dcm", **part)
    return read_dose(folder)


@pytest.mark.parametrize(
    ("parts", "total"),
    [
        ([beam(1, 10), beam(2, 20)], 30),
        ([beam(1, 10), beam(2, 20, spacing_mm=(3, 3), orientation="FFS")], 30),
        ([beam(1, 10), beam(2, 20), {"gy": 31}], 31),
        ([beam(1, 10), beam(2, 20), group(1, 31)], 31),
        ([beam(1, 10), group(1, 31), beam(3, 4, group=2)], 35),
        ([beam(1, 10), beam(1, 4, group=2)], 14),
        ([group(1, 30), group(2, 4)], 34),
        ([{"gy": 30}, {"gy": 1, "summation": "FRACTION_SESSION", "group": 1}], 30),
        ([{"gy": 30}, {"gy": 40, "summation": "MULTI_PLAN", "plans": (PLAN, "1.9")}], 40),
        ([{"gy": 30, "SOPInstanceUID": "1.8"}, {"gy": 30, "SOPInstanceUID": "1.8"}], 30),
        ([{"gy": 30}, {"Rows": None, "PixelData": None}], 30),
        ([beam(1, 10), beam(1, 10), beam(2, 20)], 30),
        ([beam(1, 10), beam(2, 1, summation="BEAM_SESSION")], 10),
        ([beam(1, 10), beam(2, 11, DoseType="EFFECTIVE")], 10),
    ],
)
def test_each_part_of_a_plan_counts_once(tmp_path, parts, total):
    assert read_parts(tmp_path, parts).at(np.zeros((1, 3))) == pytest.approx([total], abs=1e-4)


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ([{}, {"plans": ["1.9"]}], "one plan"),
        ([beam(1, 10), beam(2, 10, plans=["1.9"])], "one plan"),
        ([{"plans": []}, {"plans": [], "gy": 5}], "one plan"),
        ([{}, {"gy": 5}], "same part"),
        ([{"gy": 30, "SOPInstanceUID": "1.8"}, {"gy": 20, "SOPInstanceUID": "1.8"}], "same part"),
        ([beam(1, 10), beam(1, 11)], "same part"),
        ([group(1, 10), group(1, 11)], "same part"),
        ([{"summation": "BEAM"}, {"summation": "BEAM", "gy": 5}], "same part"),
        ([beam(1, 10), beam(2, 10, FrameOfReferenceUID="1.9")], "frames of reference"),
        ([beam(1, 10), beam(2, 10, PatientID="P2")], "two different people"),
    ],
)
def test_doses_that_do_not_belong_together_are_refused(tmp_path, parts, cause):
    with pytest.raises(ContournodeError, match=cause):
        read_parts(tmp_path, parts)


def test_the_plan_shows_whether_a_beam_is_missing(tmp_path):
    assert "cannot be noticed" in read_parts(tmp_path, [beam(1, 10)]).cautions[0]
    write_plan(tmp_path / "plan.dcm", setup_beams=[9])
    assert read_dose(tmp_path).cautions == ("The dose lacks beam 2 of its plan.",)
    assert read_parts(tmp_path, [beam(1, 10), beam(2, 10)]).cautions == ()


def test_imaging_fields_without_monitor_units_are_neither_missing_beams_nor_a_second_schedule(tmp_path):
    groups = [(10, [1, 2]), (1, [9])]
    write_plan(tmp_path / "plan.dcm", groups, units={1: 120, 2: 90, 9: 0})
    dose = read_parts(tmp_path, [beam(1, 10), beam(2, 20)]).as_eqd2(3)
    assert (dose.cautions, dose.eqd2.fractions) == ((), 10)
    write_plan(tmp_path / "plan.dcm", groups, units={1: 0, 2: 0, 9: 0})
    assert read_dose(tmp_path).cautions == ("The dose lacks beam 9 of its plan.",)


def test_a_single_fraction_is_marked_and_has_no_eqd2(tmp_path):
    dose = read_dose(write_dose(tmp_path / "d", 2, summation="FRACTION_SESSION", group=1))
    assert "single fraction" in dose.cautions[0]
    with pytest.raises(ContournodeError, match="whole course"):
        dose.as_eqd2(3, 30)


def test_eqd2_takes_its_fractions_from_the_user_or_from_a_plan_with_one_schedule(tmp_path):
    path, middle = write_dose(tmp_path / "d", 54), np.zeros((1, 3))
    assert read_dose(path).as_eqd2(10, 3).at(middle) == pytest.approx([126])
    planned = read_dose([path, write_plan(tmp_path / "p", [(3, [1])])]).as_eqd2(3)
    assert planned.at(middle) == pytest.approx([226.8])
    assert planned.description == "EQD2 (3 fractions, alpha/beta 3 Gy) of a plan"
    assert planned.as_eqd2(3, 30).cautions == ("This EQD2 is for 30 fractions, but the RTPLAN has 3.",)
    boosted = read_dose([path, write_plan(tmp_path / "p", [(10, [1]), (1, [2])])])
    assert "alike" in boosted.as_eqd2(3, 11).cautions[0]
    for dose in (read_dose(path), boosted):
        with pytest.raises(ContournodeError, match="number of fractions"):
            dose.as_eqd2(3)
    assert dcmread(path).SOPInstanceUID == planned.uids[0]
