"""The import phantom, read as a planning system would: from the files' own attributes."""

import subprocess
from math import pi

import numpy as np
import pytest
from pydicom import dcmread
from rt_utils import RTStructBuilder
from scipy import ndimage

from contournode.formats.dicom.rtstruct_reader import read_masks
from contournode.formats.dicom.series import files_in, read_scan
from tests.cli.running import run
from tests.needs import debian_tool
from tests.service.peers import PlanningSystem
from tests.service.rigs import destination

ISLAND_ML = pi * (25**2 - 15**2 + 8**2) * 40 / 1000
EXPECTED = {  # volume in ml, centre in mm, HU
    "Body": (3520, (0, 0, 0), 0),
    "Ring": (pi * (30**2 - 20**2) * 40 / 1000, (0, 0, 0), 300),
    "Ring_Island": (ISLAND_ML, (-70, 40, -10), -400),
    "Marker_Left": (16, (80, 0, 0), 1000),
    "Marker_Ant": (12, (0, -55, 0), 800),
    "Marker_Sup": (8, (0, 0, 36), 600),
    "Rod_4mm": (0.96, (50, 50, -10), -800),
}
ROWS_AND_COLUMNS = {"HFS": "LP", "FFS": "RP", "HFP": "RA", "FFP": "LA"}  # PS3.3 C.7.3.1.1.2, seen from the table's foot


@pytest.mark.slow
@pytest.mark.parametrize(
    ("position", "holes"), [("HFS", "keyhole"), ("FFS", "nested"), ("HFP", "keyhole"), ("FFP", "nested")]
)
def test_each_structure_has_its_stated_volume_place_and_density(capsys, tmp_path, position, holes):
    (tmp_path / "node.toml").write_text(f'[contouring]\nholes = "{holes}"')
    folder = tmp_path / "phantom"
    printed = run(capsys, "phantom", "-o", folder, "--position", position.lower(), "-c", tmp_path / "node.toml").out
    table = {line.split()[0]: [float(n) for n in line.split()[1:]] for line in printed.splitlines()[1:8]}
    scan = read_scan(files_in(folder))
    masks = read_masks(folder / "rtstruct.dcm", scan)
    assert list(masks) == list(table) == list(EXPECTED)
    for name, (ml, centre_mm, hu) in EXPECTED.items():
        assert table[name] == pytest.approx([ml, *centre_mm, hu], abs=0.02)
        assert masks[name].sum() * 2 / 1000 == pytest.approx(ml, rel=0.01)
        assert scan.stack.to_patient(ndimage.center_of_mass(masks[name])) == pytest.approx(centre_mm, abs=0.01)
        assert np.array_equal(masks[name], scan.hu > -1000 if name == "Body" else scan.hu == hu)
    along_row, along_column = np.reshape(scan.header.ImageOrientationPatient, (2, 3))
    assert ("L" if along_row[0] > 0 else "R") + ("P" if along_column[1] > 0 else "A") == ROWS_AND_COLUMNS[position]
    assert scan.header.PatientPosition == position
    ring = dcmread(folder / "rtstruct.dcm").ROIContourSequence[1]
    assert len(ring.ContourSequence) == (20 if holes == "keyhole" else 40)


@pytest.mark.slow
def test_it_is_sent_ct_first_and_other_readers_accept_it(capsys, tmp_path):
    folder = tmp_path / "phantom"
    with PlanningSystem() as tps:
        (tmp_path / "node.toml").write_text(destination(tps.port))
        run(capsys, "phantom", "-o", folder, "--send", "tps", "-c", tmp_path / "node.toml")
    assert [each.Modality for each in tps.received] == ["CT"] * 64 + ["RTSTRUCT"]
    for file in (folder / "ct" / "CT0001.dcm", folder / "rtstruct.dcm"):
        assert b"Error" not in subprocess.run([debian_tool("dciodvfy"), file], capture_output=True).stderr
    theirs = RTStructBuilder.create_from(str(folder / "ct"), str(folder / "rtstruct.dcm"))
    ring = theirs.get_roi_mask_by_name("Ring")
    row, column, index = (round(each) for each in ndimage.center_of_mass(ring))
    assert ring[row, column + 25, index]
    assert not ring[row - 5 : row + 5, column - 5 : column + 5].any()


@pytest.mark.slow
def test_two_phantoms_in_one_destination_folder_are_both_whole(capsys, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "node.toml").write_text('[[destinations]]\nfolder = "out"')
    for name in ("first", "second"):
        run(capsys, "phantom", "-o", tmp_path / name, "--send", "out", "-c", tmp_path / "node.toml")
    assert len({dcmread(file).SOPInstanceUID for file in (tmp_path / "out").glob("*.dcm")}) == 2 * 65


def test_mistakes_are_refused_with_their_remedy(capsys, tmp_path):
    (tmp_path / "node.toml").write_text(destination(PlanningSystem().port))
    command = ("phantom", "-c", tmp_path / "node.toml", "-o")
    assert "not empty" in run(capsys, *command, tmp_path, status=1).err
    assert "give tps" in run(capsys, *command, tmp_path / "new", "--send", "TSP", status=2).err
    assert not (tmp_path / "new").exists()
    assert "connection refused" in run(capsys, *command, tmp_path / "new", "--send", "tps", status=1).err
