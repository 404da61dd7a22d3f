import stat
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from pydicom import config, dcmread, uid
from rt_utils import RTStructBuilder
from scipy.ndimage import binary_dilation

from contournode.anatomy.structures import BODY, STRUCTURES, Structure
from contournode.errors import ContournodeError
from contournode.formats.dicom.rtstruct_reader import read_masks, read_rois, read_stored_rois
from contournode.formats.dicom.rtstruct_writer import write_rtstruct
from contournode.formats.dicom.series import read_scan
from contournode.geometry.contours import Contour, Roi, rasterise, volume_ml
from contournode.geometry.tracing import trace
from tests.ct_files import ORIENTATIONS, as_enhanced, make_images, make_scan, make_stack, save_images
from tests.formats.shapes import circle, square, tube
from tests.needs import debian_tool

HEART = STRUCTURES["Heart"]
SQUARE = [Roi(HEART, [Contour(2, square(2.5, 9.5))])]


def ring_and_island(stack):
    probability = tube(stack, 14, (3, -2)) - tube(stack, 8, (4, -1)) + tube(stack, 3, (4, -1))
    probability[0] = 0
    return probability


def write(folder, scan, rois=SQUARE, **options):
    write_rtstruct(folder / "rs.dcm", scan, rois, model_version="thorax 1.0", **options)
    return folder / "rs.dcm"


def complaints(path):
    report = subprocess.run([debian_tool("dciodvfy"), path], capture_output=True, text=True, errors="replace").stderr
    assert "RTStructureSet" in report
    return [line for line in report.splitlines() if "Error" in line]


def in_explicit_vr(path):
    subprocess.run([debian_tool("dcmconv"), "+te", path, path.with_name("explicit.dcm")], check=True)
    return path.with_name("explicit.dcm")


@pytest.mark.parametrize("holes", ["keyhole", "nested"])
@pytest.mark.parametrize("orientation", ORIENTATIONS)
def test_contours_lie_on_their_images_and_read_back(tmp_path, orientation, holes):
    z_mm = (0, 3, 6, 9, 12, 18, 24, 30, 36)
    stack = make_stack(z_mm, orientation=orientation, rows=40, columns=56, spacing_mm=(1.1, 0.8))
    images = {image.SOPInstanceUID: image for image in make_images(stack)}
    scan = read_scan(save_images(tmp_path / "ct", list(images.values())))
    probability = ring_and_island(stack)
    path = write(tmp_path, scan, [Roi(HEART, trace(probability, (0, 0, 0), scan.stack))], holes=holes)

    contours = dcmread(path).ROIContourSequence[0].ContourSequence
    assert len(contours) == 8 * (2 if holes == "keyhole" else 3)
    for contour in contours:
        [reference] = contour.ContourImageSequence
        origin = images[reference.ReferencedSOPInstanceUID].ImagePositionPatient
        points = np.reshape(contour.ContourData, (contour.NumberOfContourPoints, 3))
        assert contour.ContourGeometricType == "CLOSED_PLANAR"
        assert np.abs((points - origin) @ np.cross(*np.reshape(ORIENTATIONS[orientation], (2, 3)))).max() < 0.01
        assert np.linalg.norm(points[:, :2] - (3, -2), axis=1).max() < 14.2
        assert np.any(points != np.roll(points, 1, axis=0), axis=1).all()
    is_clear = np.abs(probability - 0.5) > 0.15
    assert np.array_equal(read_masks(path, scan)["Heart"][is_clear], probability[is_clear] > 0.5)


@pytest.mark.slow
def test_the_file_is_valid_in_both_vrs(tmp_path, monkeypatch):
    scan = replace(make_scan(tmp_path / "ct"), notes=("A note.",))
    rois = [Roi(structure, SQUARE[0].contours, "Partial. " * 200) for structure in STRUCTURES.values()]
    rois += [Roi(Structure("Ösophagus\\\x1b", "", "", (1, 2, 3)), [])]
    path = write(tmp_path, scan, rois, replaces_uid="1.2.3")
    monkeypatch.setattr(config.settings, "reading_validation_mode", config.RAISE)
    for each in (path, in_explicit_vr(path)):
        assert complaints(each) == []
        assert all(element.VR != "UN" for element in dcmread(each).iterall())
    assert dcmread(path).StructureSetROISequence[-1].ROIName == "Osophagus/?"


def test_every_models_version_is_read_back(tmp_path):
    version = "+".join(f"{name}-0123abcd" for name in ("thoracic", "cardiac", "chest", "regional", "renal"))
    write_rtstruct(tmp_path / "rs.dcm", make_scan(tmp_path / "ct"), SQUARE, model_version=version)
    assert read_stored_rois(tmp_path / "rs.dcm")[0].model_version == version


def test_what_the_file_says_of_itself(tmp_path):
    scan = replace(make_scan(tmp_path / "ct"), notes=("Only the first phase.",))
    path = tmp_path / "rs.dcm"
    rois = [Roi(BODY, SQUARE[0].contours), replace(SQUARE[0], description="Partial")]
    first_uid = write_rtstruct(path, scan, rois, model_version="thorax 1.0")
    written = dcmread(path)
    assert written.SOPInstanceUID == written.file_meta.MediaStorageSOPInstanceUID == first_uid
    assert written.ApprovalStatus == "UNAPPROVED"
    assert "thorax 1.0" in written.SoftwareVersions
    assert "Only the first phase." in written.StructureSetDescription
    assert "PredecessorStructureSetSequence" not in written
    heart = written.StructureSetROISequence[1]
    assert (heart.ROIName, heart.ROIDescription, heart.ROIGenerationAlgorithm) == ("Heart", "Partial", "AUTOMATIC")
    assert heart.ROIVolume == 0.147
    assert tuple(written.ROIContourSequence[1].ROIDisplayColor) == HEART.color
    assert [
        (item.RTROIInterpretedType, item.RTROIIdentificationCodeSequence[0].CodeValue)
        for item in written.RTROIObservationsSequence
    ] == [("EXTERNAL", "256135"), ("ORGAN", "7088")]
    [frame] = written.ReferencedFrameOfReferenceSequence
    [series] = frame.RTReferencedStudySequence[0].RTReferencedSeriesSequence
    assert frame.FrameOfReferenceUID == written.FrameOfReferenceUID == scan.header.FrameOfReferenceUID
    assert series.SeriesInstanceUID == scan.header.SeriesInstanceUID != written.SeriesInstanceUID
    listed = {item.ReferencedSOPInstanceUID for item in series.ContourImageSequence}
    assert listed == {file.stem for file in (tmp_path / "ct").iterdir()}

    replacement = dcmread(write(tmp_path, scan, replaces_uid=first_uid))
    assert replacement.SOPInstanceUID != first_uid
    assert replacement.PredecessorStructureSetSequence[0].ReferencedSOPInstanceUID == first_uid
    assert replacement.StructureSetDescription.startswith("Replaces")
    assert "replaces" in replacement.SeriesDescription


@pytest.mark.filterwarnings("ignore::UserWarning:pydicom")
@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian])
@pytest.mark.parametrize(
    ("character_set", "name"),
    [
        ("ISO_IR 100", "Muñoz^José".encode("latin-1")),
        ("ISO_IR 192", "Wang^XiaoDong=王^小東=".encode()),
        ("ISO IR 192", "Muñoz^José".encode()),
        ("GB18030", "王^小东".encode("gb18030")),
        (["", "ISO 2022 IR 87"], b"Yamada^Tarou=\x1b$B;3ED\x1b(B^\x1b$BB@O:\x1b(B"),
        ("ISO_IR 192", b"Not^\xff\xfeUTF-8"),
        ("NO SUCH SET", b"Mu\xf1oz"),
        (..., b"Mu\xf1oz^^^^"),
    ],
)
def test_the_patient_is_copied_byte_for_byte(tmp_path, syntax, character_set, name):
    name += b" " * (len(name) % 2)
    keywords = ("PatientName", "PatientID", "StudyDescription", "ReferringPhysicianName")
    stand_in = "x" * len(name)
    images = make_images(SpecificCharacterSet=character_set, **dict.fromkeys(keywords, stand_in))
    files = save_images(tmp_path / "ct", images, syntax=syntax)
    for file in files:
        file.write_bytes(file.read_bytes().replace(stand_in.encode(), name))
    scan = read_scan(files)
    assert scan.header.PatientID  # decoding a value, as a caller may, must not change what is copied
    written = dcmread(write(tmp_path, scan))
    assert [written.get_item(keyword).value for keyword in keywords] == [name] * 4
    assert written.get("SpecificCharacterSet", ...) == character_set


def test_absent_type_2_attributes_are_written_empty(tmp_path):
    absent = ("PatientName", "PatientBirthDate", "PatientSex", "StudyID", "AccessionNumber", "ReferringPhysicianName")
    path = write(tmp_path, make_scan(tmp_path / "ct", **dict.fromkeys(absent, ...)))
    assert complaints(path) == []
    assert all(dcmread(path)[keyword].is_empty for keyword in absent)


def test_contours_on_enhanced_ct_name_their_frames(tmp_path):
    path = write(tmp_path, read_scan(save_images(tmp_path / "ct", [as_enhanced(make_images()[::-1])])))
    [reference] = dcmread(path).ROIContourSequence[0].ContourSequence[0].ContourImageSequence
    assert (reference.ReferencedSOPClassUID, reference.ReferencedFrameNumber) == (uid.EnhancedCTImageStorage, 4)
    assert complaints(path) == []


@pytest.mark.parametrize("holes", ["keyhole", "nested"])
def test_a_contour_too_long_for_explicit_vr_is_cut_up_without_loss(tmp_path, holes):
    scan = make_scan(tmp_path / "ct", make_stack((0, 3), rows=128, columns=128, centre_mm=(-200, -200)))
    wavy = circle((64.3, 64.4), 50 + 3 * np.sin(np.arange(6000) / 6000 * 80 * np.pi), 6000)
    roi = Roi(BODY, [Contour(0, wavy), Contour(0, circle((60, 60), 20.3))])
    path = in_explicit_vr(write(tmp_path, scan, [roi], holes=holes))
    assert {item["ContourData"].VR for item in dcmread(path).ROIContourSequence[0].ContourSequence} == {"DS"}
    assert (read_masks(path, scan)["Body"] ^ rasterise(roi.contours, scan.stack)).sum() <= 2  # centres on the line
    assert volume_ml(read_rois(path, scan)[0], scan.stack) == pytest.approx(volume_ml(roi, scan.stack), rel=1e-4)


def test_polygons_without_area_are_not_written(tmp_path):
    line, speck = np.array([(1.0, 1), (2, 2), (3, 3)]), square(5, 5.0001)
    path = write(tmp_path, make_scan(tmp_path / "ct"), [Roi(HEART, [Contour(0, line), Contour(1, speck)])])
    assert "ContourSequence" not in dcmread(path).ROIContourSequence[0]


@pytest.mark.parametrize("holes", ["keyhole", "nested"])
@pytest.mark.parametrize("orientation", ["HFS", "FFS", "HFP"])
def test_rt_utils_reads_the_same_masks(tmp_path, orientation, holes):
    scan = make_scan(
        tmp_path / "ct", make_stack(orientation=orientation, rows=160, columns=160, spacing_mm=(0.25, 0.25))
    )
    path = write(tmp_path, scan, [Roi(HEART, trace(ring_and_island(scan.stack), (0, 0, 0), scan.stack))], holes=holes)
    ours = read_masks(path, scan)["Heart"]
    theirs = RTStructBuilder.create_from(str(tmp_path / "ct"), str(path)).get_roi_mask_by_name("Heart")
    theirs = np.moveaxis(theirs, -1, 0)
    # rt-utils snaps points to pixels and fills their outline too, so the two may differ by a pixel at the edge.
    beside = np.ones((1, 3, 3), dtype=bool)
    assert not np.any((ours ^ theirs) & ~(binary_dilation(ours, beside) & binary_dilation(~ours, beside)))
    assert 2 * (ours & theirs).sum() / (ours.sum() + theirs.sum()) > 0.97


def test_the_file_is_private_and_appears_whole_or_not_at_all(tmp_path):
    scan = make_scan(tmp_path / "ct")
    assert stat.S_IMODE(write(tmp_path, scan).stat().st_mode) == 0o600
    with pytest.raises(IsADirectoryError):
        write_rtstruct(tmp_path / "ct", scan, SQUARE, model_version="1")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["ct", "rs.dcm"]


@pytest.mark.parametrize("names", [[], ["Heart", "HEART"]])
def test_sets_that_a_planning_system_would_refuse_are_not_written(tmp_path, names):
    with pytest.raises(ContournodeError):
        write(tmp_path, make_scan(tmp_path / "ct"), [Roi(replace(HEART, name=name), []) for name in names])
    assert not (tmp_path / "rs.dcm").exists()


@pytest.mark.parametrize(("of_the_ct", "expected"), [(7, 907), (None, 900), (2**31 - 1, 900)])
def test_the_series_number_follows_the_cts(tmp_path, of_the_ct, expected):
    scan = read_scan(save_images(tmp_path / "ct", make_images(SeriesNumber=of_the_ct)))
    assert dcmread(write(tmp_path, scan)).SeriesNumber == expected
