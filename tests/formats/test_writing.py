"""Each format, in each orientation, read back by a library that did not write it."""

import shutil
import stat
import subprocess
from dataclasses import replace

import highdicom
import nibabel
import numpy as np
import pytest
import SimpleITK
from pydicom import dcmread, uid

from contournode.anatomy.structures import STRUCTURES, Structure
from contournode.errors import ConfigError, ContournodeError
from contournode.formats.dicom.series import read_scan
from contournode.formats.reading import read_image
from contournode.formats.titles import Titles
from contournode.formats.writing import Format, WriteOptions, check_writable, earlier_result, save_result, write_result
from contournode.geometry.contours import Contour
from contournode.geometry.tracing import trace
from contournode.results import DrawnStructure, Note, NoteKind, StructureSet
from tests.ct_files import (
    ORIENTATIONS,
    as_enhanced,
    make_images,
    make_scan,
    make_stack,
    save_images,
    voxel_centres_mm,
)
from tests.formats.test_nifti import AXIS_ORDERS, save_nifti
from tests.needs import debian_tool

# Two balls that overlap, off every axis, so that a mirror or a turn moves them.
BALLS = {"Heart": ((4, -3, 5), 6.3), "Atrium_L": ((-2, 1, 9), 4.2)}
PARTIAL = Note("Lung_L", NoteKind.LEFT_OUT, "the scan ends below it")
UNEVALUATED = Note(None, NoteKind.UNEVALUATED_MODEL, "The model ours has not been evaluated.")


def stack_in(orientation="HFS", z_mm=range(0, 16, 2)):
    return make_stack(z_mm, orientation=orientation, rows=21, columns=27, spacing_mm=(1.3, 0.9))


def ball(name, points_mm):
    centre_mm, radius_mm = BALLS[name]
    return np.linalg.norm(points_mm - centre_mm, axis=-1) < radius_mm


def result_on(image, *notes):
    stack = image.stack
    masks = {name: ball(name, voxel_centres_mm(stack)).astype(np.float32) for name in BALLS}
    drawn = [DrawnStructure(STRUCTURES[name], trace(mask, (0, 0, 0), stack), stack) for name, mask in masks.items()]
    placeholder = DrawnStructure(Structure("GTV", "", "", (255, 0, 0)), (), stack)
    return StructureSet(stack, [*drawn, placeholder], "thorax 1.0", notes)


def assert_is_ball(name, points_mm, result):
    assert len(points_mm) == result[name].mask.sum() > 50
    assert ball(name, points_mm).all()


def itk_points_mm(path):
    image = SimpleITK.ReadImage(path)
    indices = np.argwhere(SimpleITK.GetArrayFromImage(image))[:, ::-1]
    return np.array([image.TransformIndexToPhysicalPoint(index) for index in indices.tolist()])


@pytest.mark.parametrize("orientation", ORIENTATIONS)
def test_masks_of_a_dicom_scan_lie_where_the_structures_are(tmp_path, orientation):
    scan = make_scan(tmp_path / "ct", stack_in(orientation))
    result = result_on(scan)
    write_result(Format.NIFTI, tmp_path / "out", scan, result)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["Atrium_L.nii.gz", "Heart.nii.gz"]
    for name in BALLS:
        path = tmp_path / "out" / f"{name}.nii.gz"
        mask = nibabel.load(path)
        assert np.array_equal(mask.get_fdata().T, scan.as_stored(result[name].mask))
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        if orientation.isupper():
            assert_is_ball(name, itk_points_mm(path), result)
        else:  # ITK reads no sheared grid
            points_mm = nibabel.affines.apply_affine(mask.affine, np.argwhere(mask.get_fdata())) * (-1, -1, 1)
            assert_is_ball(name, points_mm, result)


@pytest.mark.parametrize(("order", "flips"), AXIS_ORDERS)
def test_masks_of_a_nifti_scan_have_its_own_grid(tmp_path, order, flips):
    ct = save_nifti(tmp_path / "ct.nii.gz", stack_in(), order=order, flips=flips)
    image = read_image(ct)
    result = result_on(image)
    write_result(Format.NIFTI, tmp_path / "out", image, result)
    given, mask = nibabel.load(ct), nibabel.load(tmp_path / "out" / "Heart.nii.gz")
    assert (mask.shape, mask.get_data_dtype()) == (given.shape, np.uint8)
    assert np.array_equal(mask.affine, given.affine)
    assert_is_ball("Heart", itk_points_mm(tmp_path / "out" / "Heart.nii.gz"), result)


def seg_points_mm(dataset, number):
    """By pydicom and the standard alone."""
    shared, points_mm = dataset.SharedFunctionalGroupsSequence[0], []
    across, down = np.reshape(shared.PlaneOrientationSequence[0].ImageOrientationPatient, (2, 3))
    for plane, groups in zip(dataset.pixel_array, dataset.PerFrameFunctionalGroupsSequence, strict=True):
        [measures] = groups.get("PixelMeasuresSequence") or shared.PixelMeasuresSequence
        steps_mm = np.array([down, across]) * np.reshape(measures.PixelSpacing, (2, 1))
        if groups.SegmentIdentificationSequence[0].ReferencedSegmentNumber == number:
            points_mm += list(np.argwhere(plane) @ steps_mm + groups.PlanePositionSequence[0].ImagePositionPatient)
    return np.array(points_mm)


@pytest.mark.parametrize("orientation", ORIENTATIONS)
def test_segments_lie_where_the_structures_are_and_name_their_images(tmp_path, orientation):
    images = make_images(stack_in(orientation, z_mm=(-3, -1, 1, 3, 5, 8, 11, 14, 17)))
    scan = read_scan(save_images(tmp_path / "ct", images))
    result = result_on(scan)
    new_uid = write_result(Format.SEG, tmp_path / "seg.dcm", scan, result)
    written = dcmread(tmp_path / "seg.dcm")
    assert (written.SOPClassUID, written.SOPInstanceUID) == (uid.SegmentationStorage, new_uid)
    assert [segment.SegmentLabel for segment in written.SegmentSequence] == list(BALLS)
    for number, name in enumerate(BALLS, 1):
        assert_is_ball(name, seg_points_mm(written, number), result)
    positions = {image.SOPInstanceUID: image.ImagePositionPatient for image in images}
    for groups in written.PerFrameFunctionalGroupsSequence:
        source = groups.DerivationImageSequence[0].SourceImageSequence[0].ReferencedSOPInstanceUID
        assert np.allclose(groups.PlanePositionSequence[0].ImagePositionPatient, positions[source])


def complaints(path):
    report = subprocess.run([debian_tool("dciodvfy"), path], capture_output=True, text=True, errors="replace").stderr
    assert "Segmentation" in report
    return [line for line in report.splitlines() if "Error" in line]


def test_a_seg_is_valid_and_has_the_patient_as_stored(tmp_path):
    patient = {"SpecificCharacterSet": "ISO_IR 100", "PatientName": "Muñoz^José", "StudyID": ..., "PatientSex": ...}
    scan = make_scan(tmp_path / "ct", stack_in(), **patient)
    write_result(Format.SEG, tmp_path / "seg.dcm", scan, result_on(scan))
    written = highdicom.seg.segread(tmp_path / "seg.dcm")
    assert complaints(tmp_path / "seg.dcm") == []
    assert (written.PatientName, written.PatientID) == ("Muñoz^José", "PHANTOM")
    assert written.FrameOfReferenceUID == scan.header.FrameOfReferenceUID
    assert written.get_segment_description(1).segmented_property_type.value == "7088"


def test_a_seg_on_enhanced_ct_names_its_frames(tmp_path):
    images = make_images(stack_in())[::-1]
    files = {each.SOPInstanceUID: each for each in (as_enhanced(images[:4]), as_enhanced(images[4:]))}
    scan = read_scan(save_images(tmp_path / "ct", list(files.values())))
    write_result(Format.SEG, tmp_path / "seg.dcm", scan, result_on(scan))
    written = dcmread(tmp_path / "seg.dcm")
    assert {element.value for element in written.iterall() if element.keyword == "ReferencedSOPInstanceUID"} == {*files}
    for groups in written.PerFrameFunctionalGroupsSequence:
        item = groups.DerivationImageSequence[0].SourceImageSequence[0]
        frame = files[item.ReferencedSOPInstanceUID].PerFrameFunctionalGroupsSequence[item.ReferencedFrameNumber - 1]
        assert np.allclose(*(each.PlanePositionSequence[0].ImagePositionPatient for each in (frame, groups)))


@pytest.mark.parametrize(
    ("notes", "replaces_uid", "label", "name"),
    [
        ((), None, "AutoContours", "Auto contours"),
        ((), "1.2", "AutoContours_new", "Auto contours, replaces earlier set"),
        ((PARTIAL,), None, "PARTIAL_AutoCont", "PARTIAL: Auto contours"),
        ((PARTIAL,), "1.2", "PARTIAL_Auto_new", "PARTIAL: Auto contours, replaces earlier set"),
        ((UNEVALUATED,), None, "UNEVAL_AutoConto", "UNEVALUATED MODEL: Auto contours"),
        (
            (PARTIAL, UNEVALUATED),
            "1.2",
            "PART_UNEVAL_new",
            "PARTIAL, UNEVALUATED MODEL: Auto contours, replaces earlier set",
        ),
    ],
)
def test_a_partial_set_or_an_unevaluated_model_shows_at_a_glance(tmp_path, notes, replaces_uid, label, name):
    scan = make_scan(tmp_path / "ct", stack_in())
    for each in Format:
        write_result(each, tmp_path / each, scan, result_on(scan, *notes), WriteOptions(replaces_uid=replaces_uid))
    rtstruct, seg = dcmread(tmp_path / "rtstruct"), dcmread(tmp_path / "seg")
    mask = nibabel.load(tmp_path / "nifti" / "Heart.nii.gz").header
    assert (rtstruct.StructureSetLabel, seg.ContentLabel) == (label, label.upper())
    assert rtstruct.StructureSetName == rtstruct.SeriesDescription == seg.SeriesDescription == name
    assert mask["descrip"].item().decode() == name.removesuffix(", replaces earlier set")
    for description in (rtstruct.StructureSetDescription, seg.ImageComments, mask.extensions[0].content.decode()):
        assert ("Missing: Lung_L." in description) == (PARTIAL in notes)
        assert (UNEVALUATED.text in description) == (UNEVALUATED in notes)


def test_no_title_is_long_enough_to_hide_the_mark(tmp_path):
    scan = make_scan(tmp_path / "ct", stack_in())
    options = WriteOptions(titles=Titles("L" * 99, "N" * 99, "D" * 9999))
    write_result(Format.RTSTRUCT, tmp_path / "rs.dcm", scan, result_on(scan, PARTIAL), options)
    written = dcmread(tmp_path / "rs.dcm")
    for keyword, length in (("StructureSetLabel", 16), ("StructureSetName", 64), ("StructureSetDescription", 1024)):
        assert "PARTIAL" in written.get(keyword)
        assert len(written.get(keyword)) == length


@pytest.mark.parametrize("file_format", [Format.RTSTRUCT, Format.SEG])
def test_dicom_is_not_made_from_nifti_or_under_its_name(tmp_path, file_format):
    image = read_image(save_nifti(tmp_path / "ct.nii", stack_in()))
    with pytest.raises(ContournodeError, match=r"must refer to DICOM images.*--format nifti"):
        write_result(file_format, tmp_path / "out.dcm", image, result_on(image))
    with pytest.raises(ConfigError, match="is a NIfTI name"):
        earlier_result(file_format, tmp_path / "ct.nii")
    with pytest.raises(ConfigError, match="named as another format"):
        earlier_result(file_format, tmp_path / "masks.nrrd")
    assert [path.name for path in tmp_path.iterdir()] == ["ct.nii"]


def test_uneven_slices_are_refused_as_nifti(tmp_path):
    with pytest.raises(ContournodeError, match="not evenly spaced"):
        check_writable(Format.NIFTI, make_scan(tmp_path, stack_in(z_mm=(0, 2, 4, 6, 8, 11, 14, 17, 20))))


def test_earlier_masks_go_and_other_files_stay(tmp_path):
    image = read_image(save_nifti(tmp_path / "ct.nii.gz", stack_in()))
    result = result_on(image)
    write_result(Format.NIFTI, tmp_path, image, result)
    odd = replace(result["Heart"], structure=replace(STRUCTURES["Heart"], name="../Heart/PRV"))
    write_result(Format.NIFTI, tmp_path, image, replace(result, structures=[odd]))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["_._Heart_PRV.nii.gz", "ct.nii.gz"]
    theirs = save_nifti(tmp_path / "Heart.nii.gz", stack_in()).read_bytes()
    with pytest.raises(ConfigError, match="move it"):
        write_result(Format.NIFTI, tmp_path, image, result)
    assert (tmp_path / "Heart.nii.gz").read_bytes() == theirs


@pytest.mark.parametrize("file_format", [Format.RTSTRUCT, Format.SEG])
def test_only_our_own_unchanged_dicom_is_replaced(tmp_path, file_format):
    scan, path = make_scan(tmp_path / "ct", stack_in()), tmp_path / "out.dcm"
    save_result(file_format, path, scan, result_on(scan))
    uid = save_result(file_format, path, scan, result_on(scan))
    edited = dcmread(path)
    assert edited.SOPInstanceUID == uid
    edited.SeriesDescription = "Corrected"
    edited.save_as(path)
    for theirs in (path, next((tmp_path / "ct").iterdir())):
        before = theirs.read_bytes()
        with pytest.raises(ConfigError, match="move it"):
            save_result(file_format, theirs, scan, result_on(scan))
        assert theirs.read_bytes() == before


def test_a_mask_that_the_user_copied_or_edited_stays(tmp_path):
    image = read_image(save_nifti(tmp_path / "ct.nii.gz", stack_in()))
    save_result(Format.NIFTI, masks := tmp_path / "masks", image, result_on(image))
    shutil.copy2(masks / "Heart.nii.gz", masks / "Heart_mine.nii.gz")
    save_result(Format.NIFTI, masks, image, result_on(image))
    before = {path: path.read_bytes() for path in masks.glob("*.gz")}
    assert masks / "Heart_mine.nii.gz" in before
    (masks / "Heart.nii.gz").write_bytes(edited := before[masks / "Heart.nii.gz"] + b"\0")
    with pytest.raises(ConfigError, match="move it"):
        save_result(Format.NIFTI, masks, image, result_on(image))
    assert {path: path.read_bytes() for path in masks.glob("*.gz")} == before | {masks / "Heart.nii.gz": edited}


def test_each_frame_of_a_seg_has_its_own_slices_thickness(tmp_path):
    scan = make_scan(tmp_path / "ct", stack_in(z_mm=[-4, -2, 0, 2, 4, 8, 12, 16, 20]))
    result = result_on(scan)
    write_result(Format.SEG, path := tmp_path / "seg.dcm", scan, result)
    seg = dcmread(path)
    found_mm = [
        float(groups.PixelMeasuresSequence[0].SliceThickness) for groups in seg.PerFrameFunctionalGroupsSequence
    ]
    voxels_mm = sum(drawn.mask.sum(axis=(1, 2)) @ scan.stack.thicknesses_mm for drawn in result.values())
    assert set(found_mm) == {2, 3, 4} and seg.pixel_array.sum(axis=(1, 2)) @ found_mm == voxels_mm
    assert "PixelMeasuresSequence" not in seg.SharedFunctionalGroupsSequence[0]
    assert highdicom.seg.segread(path).number_of_segments == 2


@pytest.mark.parametrize("color", [(0, 0, 0), (255, 255, 255), (255, 0, 0), (5, 130, 250)])
def test_a_segment_has_its_structures_colour(tmp_path, color):
    scan = make_scan(tmp_path / "ct", stack_in())
    heart = result_on(scan)["Heart"]
    result = StructureSet(scan.stack, [replace(heart, structure=replace(heart.structure, color=color))])
    write_result(Format.SEG, path := tmp_path / "seg.dcm", scan, result)
    stored = dcmread(path).SegmentSequence[0].RecommendedDisplayCIELabValue
    assert stored == pytest.approx(highdicom.color.CIELabColor.from_rgb(*color).value, abs=20)


@pytest.mark.parametrize(("corner", "overlap"), [(4, "YES"), (8, "NO")])
def test_a_seg_says_whether_its_segments_overlap_and_reads_as_a_volume(tmp_path, corner, overlap):
    scan = make_scan(tmp_path / "ct", stack_in())
    block = np.ones((3, 5, 5), np.float32)
    drawn = [
        DrawnStructure(STRUCTURES[name], trace(block, (first // 2, first, first), scan.stack), scan.stack)
        for name, first in (("Heart", 3), ("Liver", corner))
    ]
    write_result(Format.SEG, path := tmp_path / "seg.dcm", scan, StructureSet(scan.stack, drawn))
    seg = highdicom.seg.segread(path)
    assert seg.SegmentsOverlap == overlap
    assert seg.get_volume().array.sum(axis=(0, 1, 2)).tolist() == [75, 75]
    assert seg.get_volume().spacing == pytest.approx((2, 1.3, 0.9))


def test_a_seg_with_no_voxel_is_refused(tmp_path):
    scan = make_scan(tmp_path / "ct", stack_in())
    speck = Contour(2, np.array([(3.2, 3.2), (3.8, 3.2), (3.5, 3.8)]))
    result = StructureSet(scan.stack, [DrawnStructure(STRUCTURES["Heart"], [speck], scan.stack)])
    with pytest.raises(ContournodeError, match="would be empty"):
        write_result(Format.SEG, tmp_path / "seg.dcm", scan, result)
