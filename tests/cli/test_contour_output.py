"""What `contournode contour` does with a file that is already at its output path."""

import pydicom
import pytest

from contournode import own_files
from contournode.anatomy.structures import BODY
from contournode.formats.dicom.rtstruct_writer import write_rtstruct
from contournode.geometry.contours import Roi
from tests.ct_files import make_scan
from tests.evaluation.exports import run


@pytest.fixture
def earlier_result(tmp_path):
    with own_files.replacing(tmp_path / "out.dcm") as draft:
        write_rtstruct(draft, make_scan(tmp_path / "ct"), [Roi(BODY, ())], model_version="test")
    return tmp_path / "out.dcm"


def test_a_refusal_leaves_no_earlier_result_behind(earlier_result, tmp_path, capsys):
    assert "No thorax" in run(capsys, "contour", tmp_path / "ct", "-o", earlier_result, status=1)
    assert not earlier_result.exists()


def test_a_source_that_is_empty_or_damaged_removes_nothing(earlier_result, tmp_path, capsys):
    (tmp_path / "unmounted").mkdir()
    next((tmp_path / "ct").iterdir()).write_bytes(b"\0" * 128 + b"DICM")
    for source in ("unmounted", "ct"):
        run(capsys, "contour", tmp_path / source, "-o", earlier_result, status=1)
        assert earlier_result.exists()


def test_a_preview_never_replaces_the_users_picture(earlier_result, tmp_path, capsys):
    (picture := tmp_path / "view.png").write_bytes(b"theirs")
    run(capsys, "contour", tmp_path / "ct", "-o", earlier_result, "--preview", picture, status=2)
    assert picture.read_bytes() == b"theirs" and earlier_result.exists()


def test_a_clinicians_structure_set_is_never_overwritten(earlier_result, tmp_path, capsys):
    theirs = pydicom.dcmread(earlier_result)
    theirs.StructureSetROISequence[0].ROIName = "Skin"
    theirs.save_as(earlier_result)
    before = earlier_result.read_bytes()
    assert "choose another name" in run(capsys, "contour", tmp_path / "ct", "-o", earlier_result, status=2)
    assert earlier_result.read_bytes() == before
