import subprocess

import numpy as np
import pytest
from pydicom import Dataset, dcmread
from pydicom.dataelem import RawDataElement
from pydicom.tag import Tag

from contournode.anatomy.structures import BODY, STRUCTURES
from contournode.errors import ContournodeError
from contournode.formats.dicom.rtstruct_reader import read_masks, read_rois
from contournode.formats.dicom.rtstruct_writer import write_rtstruct
from contournode.geometry.contours import Roi, volume_ml
from tests.ct_files import make_scan, make_stack
from tests.formats.shapes import square
from tests.needs import debian_tool, shared_data

OUTER, INNER = square(-5, 5), square(-2, 2)  # in mm, between the pixels' centres


@pytest.fixture
def scan(tmp_path):
    return make_scan(tmp_path / "ct")


@pytest.fixture
def foreign(tmp_path, scan):
    """Save rings, each with its height, as another system would: by pydicom, and with no image references."""

    def save(*rings, kind="CLOSED_PLANAR", change=lambda dataset: None):
        path = tmp_path / "rs.dcm"
        write_rtstruct(path, scan, [Roi(BODY, []), Roi(STRUCTURES["Heart"], [])], model_version="1")
        dataset = dcmread(path)
        dataset.ROIContourSequence[0].ContourSequence = items = [Dataset() for _ in rings]
        for item, (ring, z_mm) in zip(items, rings, strict=True):
            item.ContourGeometricType = kind
            item.ContourData = [f"{value:.6g}" for x, y in ring for value in (x, y, z_mm)]
        dataset.ROIContourSequence.reverse()
        change(dataset)
        dataset.save_as(path)
        return path

    return save


@pytest.mark.parametrize(
    ("kind", "rings"),
    [
        ("CLOSED_PLANAR", [OUTER, INNER]),
        ("CLOSED_PLANAR", [[*INNER, INNER[0]], OUTER[::-1]]),
        ("CLOSEDPLANAR_XOR", [OUTER, INNER]),
        ("CLOSED_PLANAR", [[*OUTER, OUTER[0], INNER[0], *INNER[::-1]]]),
    ],
)
def test_all_forms_of_hole_read_alike(scan, foreign, kind, rings):
    path = foreign(*[(ring, 6.04) for ring in rings], kind=kind)
    expected = np.zeros(scan.hu.shape, dtype=bool)
    expected[2, 3:13, 3:13] = True
    expected[2, 6:10, 6:10] = False
    masks = read_masks(path, scan)
    assert np.array_equal(masks["Body"], expected)
    assert not masks["Heart"].any()
    assert volume_ml(read_rois(path, scan)[0], scan.stack) == pytest.approx(84 * 3e-3)


def test_points_lines_and_tiny_holes_do_no_harm(scan, foreign):
    path = foreign((OUTER, 3), (OUTER[:1], 3), (OUTER[:2], 3), ([], 3), (square(0, 0.1), 3))
    assert read_masks(path, scan)["Body"].sum() == 100
    assert not read_masks(foreign((OUTER, 4.5), kind="OPEN_PLANAR"), scan)["Body"].any()


def test_what_lies_outside_the_image_is_clipped(scan, foreign):
    mask = read_masks(foreign((square(5, 500), 0), (square(-90, -80), 3), (OUTER, 18), (OUTER, -300)), scan)["Body"]
    assert mask.sum() == mask[0, 13:, 13:].sum() == 9


@pytest.mark.parametrize("heights_mm", [[4.5], [3, 3.6]])
def test_contours_between_slices_are_refused(scan, foreign, heights_mm):
    with pytest.raises(ContournodeError, match="between the CT's slices"):
        read_masks(foreign(*[(OUTER, z_mm) for z_mm in heights_mm]), scan)


def test_a_repeated_name_hides_no_roi(scan, foreign):
    path = foreign((OUTER, 3), change=lambda dataset: dataset.StructureSetROISequence[1].update({"ROIName": "Body"}))
    assert {name: mask.sum() for name, mask in read_masks(path, scan).items()} == {"Body": 100, "Body (2)": 0}


def test_wrong_files_are_refused(tmp_path, scan, foreign):
    path = foreign((OUTER, 3))
    with pytest.raises(ContournodeError, match="another frame of reference"):
        read_rois(path, make_scan(tmp_path / "other"))
    with pytest.raises(ContournodeError, match="not an RTSTRUCT"):
        read_rois(next((tmp_path / "ct").iterdir()), scan)
    with pytest.raises(ContournodeError, match="cannot be opened"):
        read_rois(tmp_path / "absent.dcm", scan)


@pytest.mark.parametrize("lengths", ["+e", "-e"], ids=["explicit lengths", "undefined lengths"])
def test_a_file_cut_short_among_its_contours_is_refused(scan, foreign, lengths):
    path = foreign((OUTER, 3), (OUTER, 6))
    subprocess.run([debian_tool("dcmconv"), lengths, path, path], check=True)
    whole = path.read_bytes()
    for length in range(whole.index(b"CLOSED_PLANAR"), whole.rindex(b"CLOSED_PLANAR") + 40):
        path.write_bytes(whole[:length])
        with pytest.raises(ContournodeError, match="damaged or incomplete"):
            read_rois(path, scan)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["eclipse-breast", "raystation-phantom", "mim-mock"])
def test_vendors_files(tmp_path, name):
    path = shared_data(f"vendor-rtstructs/{name}.dcm")
    dataset = dcmread(path, force=True)
    closed = {
        drawing.ReferencedROINumber: [
            item for item in drawing.get("ContourSequence", []) if item.ContourGeometricType == "CLOSED_PLANAR"
        ]
        for drawing in dataset.ROIContourSequence
    }
    heights_mm = sorted({round(float(item.ContourData[2]), 1) for items in closed.values() for item in items})
    frame = dataset.StructureSetROISequence[0].ReferencedFrameOfReferenceUID
    stack = make_stack([*heights_mm, heights_mm[-1] + 1], rows=200, columns=160, spacing_mm=(4, 4), centre_mm=(0, -150))
    scan = make_scan(tmp_path, stack, FrameOfReferenceUID=frame)

    rois, masks = read_rois(path, scan), read_masks(path, scan)
    assert [(roi.structure.name, len(roi.contours)) for roi in rois] == [
        (item.ROIName, len(closed[item.ROINumber])) for item in dataset.StructureSetROISequence
    ]
    for roi in rois:
        voxels_ml = masks[roi.structure.name].sum(axis=(1, 2)) @ stack.thicknesses_mm * 16e-3
        assert voxels_ml == pytest.approx(volume_ml(roi, stack), rel=0.05, abs=2)


def body(path, scan):
    roi = read_rois(path, scan)[0]
    voxels = int(read_masks(path, scan)["Body"].sum())
    assert volume_ml(roi, scan.stack) == pytest.approx(voxels * 3e-3)
    return voxels, " ".join(roi.remarks)


@pytest.mark.parametrize(
    ("rings", "joined", "cancelled"),
    [([OUTER, OUTER], 100, 0), ([OUTER, OUTER + 1], 119, 38), ([OUTER, INNER, INNER], 84, 100)],
    ids=["repeated", "crossing", "a hole repeated"],
)
def test_outlines_that_overlap_cancel_only_when_their_type_says_so(scan, foreign, rings, joined, cancelled):
    rings = [(ring, 3) for ring in rings]
    voxels, remarks = body(foreign(*rings), scan)
    assert (voxels, "overlap on 1 of its slices" in remarks) == (joined, True)
    assert body(foreign(*rings, kind="CLOSEDPLANAR_XOR"), scan) == (cancelled, "")


@pytest.mark.parametrize("kind", ["OPEN_PLANAR", "", "CLOSED PLANAR", "INTERPOLATED_PLANAR"])
def test_an_outline_that_closes_is_read_whatever_its_type(scan, foreign, kind):
    assert body(foreign(([*OUTER, OUTER[0]], 3), kind=kind), scan) == (100, "")


def test_what_is_left_out_is_remarked_on(scan, foreign):
    assert "not marked as closed (1)" in body(foreign((OUTER, 3), kind="OPEN_PLANAR"), scan)[1]
    assert "past the ends of the CT (1)" in body(foreign((OUTER, 3), (OUTER, 18)), scan)[1]


def renumbering(sequence, index, keyword, number):
    return lambda dataset: dataset.get(sequence)[index].update({keyword: number})


def test_outlines_under_a_shared_number_go_to_nobody(scan, foreign):
    path = foreign((OUTER, 3), change=renumbering("StructureSetROISequence", 1, "ROINumber", 1))
    with pytest.raises(ContournodeError, match="ROI Number 1 to both Body and Heart"):
        read_rois(path, scan, only={"Heart"})
    path = foreign((OUTER, 3), change=renumbering("ROIContourSequence", 1, "ReferencedROINumber", 2))
    with pytest.raises(ContournodeError, match="2 sets of outlines under the ROI Number 2 and none under 1"):
        read_rois(path, scan)


def test_outlines_with_no_name_or_in_parts_are_kept(scan, foreign):
    path = foreign((OUTER, 3), change=renumbering("ROIContourSequence", 1, "ReferencedROINumber", 9))
    assert {name: mask.sum() for name, mask in read_masks(path, scan).items()} == {"Body": 0, "Heart": 0, "ROI 9": 100}

    def in_parts(dataset):
        dataset.ROIContourSequence.append(part := Dataset())
        part.ReferencedROINumber, part.ContourSequence = 1, [dataset.ROIContourSequence[1].ContourSequence.pop()]

    assert body(foreign((OUTER, 3), (OUTER, 6), change=in_parts), scan)[0] == 200


@pytest.mark.parametrize(
    ("stored", "color"),
    [(b"255/0/0 ", (255, 0, 0)), (b"1.0\\2\\999 ", (1, 2, 255)), (b"red ", (255, 255, 255)), (b"", (255, 255, 255))],
)
def test_no_colour_stops_a_set_from_being_read(scan, foreign, stored, color):
    def recolour(dataset):
        tag = Tag("ROIDisplayColor")
        dataset.ROIContourSequence[1][tag] = RawDataElement(tag, "IS", len(stored), stored, 0, True, True)

    path = foreign((OUTER, 3), change=recolour)
    assert (read_rois(path, scan)[0].structure.color, body(path, scan)) == (color, (100, ""))


def test_coordinates_that_are_no_numbers_are_named(scan, foreign):
    path = foreign((OUTER + 0.25, 3))
    path.write_bytes(path.read_bytes().replace(b"5.25", b"5,25"))
    with pytest.raises(ContournodeError, match="no usable Contour Data"):
        read_rois(path, scan)
