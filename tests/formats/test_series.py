"""Any ordinary planning CT gives the same scan, and anything unsafe gives a reason."""

import random
import subprocess

import numpy as np
import pytest
from pydicom import dcmread, uid
from pydicom.dataelem import RawDataElement
from pydicom.tag import Tag

from contournode.errors import ContournodeError, MissingSlicesError, NotOurScanError, UnsafeScanError
from contournode.formats.dicom.series import files_in, read_scan
from tests.ct_files import (
    ORIENTATIONS,
    another_instance,
    as_enhanced,
    make_images,
    make_scan,
    make_stack,
    noise_hu,
    save_images,
    store_again,
    voxel_centres_mm,
    write_series,
)
from tests.needs import debian_tool, shared_data

HU = noise_hu(make_stack())
CORONAL = [1, 0, 0, 0, 0, -1]


def read(folder, images, **options):
    return read_scan(save_images(folder, images), **options)


@pytest.mark.parametrize("orientation", ORIENTATIONS)
def test_every_voxel_is_where_it_was_in_the_patient(tmp_path, orientation):
    stack = make_stack((0, 3, 6, 9, 12, 18, 24, 30, 36), orientation=orientation, rows=10, spacing_mm=(1.4, 0.8))
    ramp = (3, 11, 29)
    images = make_images(stack, (voxel_centres_mm(stack) @ ramp).round(), PatientPosition="HFS")
    random.Random(0).shuffle(images)
    for number, image in enumerate(images):
        image.InstanceNumber = image.SliceLocation = number
    scan = read(tmp_path, images)
    assert np.abs(scan.hu - voxel_centres_mm(scan.stack) @ ramp).max() < 0.51
    assert "pitch varies" in scan.notes[0]
    positions = {image.SOPInstanceUID: image.ImagePositionPatient for image in images}
    assert np.allclose([positions[image.sop_instance_uid] for image in scan.images], scan.stack.origins_mm)


@pytest.mark.parametrize("orientation", ["FFP", "HFDL"])
def test_the_same_patient_stored_again_has_the_same_values_at_the_same_points(tmp_path, orientation):
    scan = make_scan(tmp_path / "first", make_stack(rows=10))
    again = read_scan(store_again(tmp_path / "again", scan, orientation=orientation))
    indices = again.stack.to_index(voxel_centres_mm(scan.stack)).round().astype(int)
    assert np.array_equal(again.hu[*np.moveaxis(indices, -1, 0)], scan.hu)


def test_a_1024_matrix_with_half_millimetre_slices(tmp_path):
    stack = make_stack((0, 0.5, 1), rows=1024, columns=1024, spacing_mm=(0.49, 0.49))
    assert np.array_equal(make_scan(tmp_path, stack).hu, noise_hu(stack))


def test_clutter_is_passed_over(tmp_path):
    images = make_images()
    first = images[0]
    report = another_instance(first, ImageType=["DERIVED", "SECONDARY"])
    del report.ImageOrientationPatient, report.ImagePositionPatient
    clutter = [
        another_instance(first, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"]),
        another_instance(first, ImageType=["DERIVED", "SECONDARY", "SCREEN SAVE"]),
        another_instance(first, ImageOrientationPatient=CORONAL),
        another_instance(first, SOPClassUID=uid.SecondaryCaptureImageStorage),
        another_instance(first, SOPClassUID=uid.XRayRadiationDoseSRStorage, Modality="SR"),
        another_instance(first, SOPClassUID=uid.RTStructureSetStorage, Modality="RTSTRUCT"),
        report,
    ]
    for image in clutter[:-1]:
        image.PixelData = bytes(len(first.PixelData))
    paths = save_images(tmp_path / "A" / "B", images)
    save_images(tmp_path, clutter)
    paths[0].rename(tmp_path / "IM1")
    subprocess.run([debian_tool("dcmgpdir"), "IM1"], cwd=tmp_path, check=True)
    (tmp_path / "notes.txt").write_text("exported on Tuesday")
    (tmp_path / "._1.dcm").write_bytes(b"\0\5\26\7")
    (tmp_path / "empty").touch()
    assert (tmp_path / "DICOMDIR").exists()
    scan = read_scan(files_in(tmp_path))
    assert np.array_equal(scan.hu, HU)
    assert scan.notes == ()


def test_files_without_a_preamble(tmp_path):
    for number, image in enumerate(make_images()):
        del image.file_meta
        image.save_as(tmp_path / str(number), implicit_vr=True)
    assert np.array_equal(read_scan(files_in(tmp_path)).hu, HU)


def test_absent_type_2_attributes(tmp_path):
    absent = ("PatientName", "PatientID", "StudyDate", "InstanceNumber", "SliceThickness", "PatientPosition", "KVP")
    assert np.array_equal(make_scan(tmp_path, **dict.fromkeys(absent, ...)).hu, HU)


def test_identical_duplicates_count_once(tmp_path):
    images = make_images()
    save_images(tmp_path, [*images, another_instance(images[2])])
    save_images(tmp_path / "copy", images, syntax=uid.RLELossless)
    assert np.array_equal(read_scan(files_in(tmp_path)).hu, HU)


@pytest.mark.parametrize("frames_in_a_file", [6, 3, 1])
@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.JPEGLSLossless])
def test_enhanced_ct(tmp_path, frames_in_a_file, syntax):
    images = make_images()[::-1]
    images[1].RescaleIntercept = -1000
    files = [as_enhanced(images[start : start + frames_in_a_file]) for start in range(0, 6, frames_in_a_file)]
    scan = read_scan(save_images(tmp_path, files, syntax=syntax))
    assert np.array_equal(scan.hu, HU + np.array([0, 0, 0, 0, 24, 0])[:, None, None])
    assert [image.frame_number for image in scan.images] == [index % frames_in_a_file + 1 for index in range(6)][::-1]


def phases(keyword, labels):
    images = make_images()
    return [
        another_instance(image, RescaleIntercept=-1024 + label, **{keyword: label})
        for label in labels
        for image in images
    ]


@pytest.mark.parametrize("keyword", ["NominalPercentageOfRespiratoryPhase", "TemporalPositionIdentifier"])
def test_of_labelled_phases_in_one_series_the_first_is_read(tmp_path, keyword):
    images = phases(keyword, (50, 0, 20))
    scan = read(tmp_path, images)
    assert np.array_equal(scan.hu, HU)
    assert [image.sop_instance_uid for image in scan.images] == [image.SOPInstanceUID for image in images[6:12]]
    assert "3 phases" in scan.notes[0]


def test_phases_in_one_enhanced_image(tmp_path):
    scan = read(tmp_path, [as_enhanced(phases("NominalPercentageOfRespiratoryPhase", (50, 0)))])
    assert np.array_equal(scan.hu, HU)
    assert scan.images[0].frame_number == 7


def test_unlabelled_or_incomplete_phases_are_refused(tmp_path):
    for images in (phases("AcquisitionNumber", (1, 2)), phases("TemporalPositionIdentifier", (1, 2))[1:]):
        with pytest.raises(UnsafeScanError, match="Two different images"):
            read(tmp_path, images)


def test_a_phase_label_that_only_counts_slices_is_no_4dct(tmp_path):
    images = make_images()
    for image in images:
        image.TemporalPositionIdentifier = image.InstanceNumber
    assert np.array_equal(read(tmp_path, images).hu, HU)


def test_missing_slices_are_named_and_can_be_allowed(tmp_path):
    files = write_series(tmp_path, make_stack((-9, -6, -3, 0, 3, 12, 15, 18), orientation="FFS"))
    with pytest.raises(MissingSlicesError, match=r"2 from 6\.0 to 9\.0 mm"):
        read_scan(files)
    scan = read_scan(files, allow_gaps=True)
    assert scan.hu.shape[0] == 8
    assert "6.0 to 9.0" in scan.notes[0]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"PatientID": "OTHER"}, "2 patients"),
        ({"PatientName": "Other^Person"}, "2 patients"),
        ({"StudyInstanceUID": "1.2.3"}, "2 studies"),
        ({"FrameOfReferenceUID": "1.2.3"}, "2 frames of reference"),
        ({"FrameOfReferenceUID": ""}, "no Frame of Reference UID"),
        ({"SeriesInstanceUID": "1.2.3"}, r"2 CT series \(.* with 5 slices, 1\.2\.3 with 1"),
        ({"PixelSpacing": [1.1, 1.1]}, "differ in pixel spacing"),
        ({"Rows": 8, "Columns": 32}, "differ in matrix"),
        ({"ImageOrientationPatient": [-1, 0, 0, 0, 1, 0]}, "differ in orientation"),
        ({"ImageOrientationPatient": [1, 0, 0, 1, 0, 0]}, "no usable Image Orientation"),
        ({"ImageOrientationPatient": [0] * 6}, "no usable Image Orientation"),
        ({"ImageOrientationPatient": None}, "no usable Image Orientation"),
        ({"ImagePositionPatient": None}, "no usable Image Position"),
        ({"ImagePositionPatient": [0, 0, "1e30"]}, "no usable Image Position"),
        ({"PixelSpacing": [0, 0]}, "no usable Pixel Spacing"),
        ({"RescaleIntercept": None}, "no usable Rescale Intercept"),
        ({"ImagePositionPatient": [-7.5, -7.5, 12]}, r"Two different images lie at 12\.0 mm"),
    ],
)
def test_one_odd_slice_is_a_refusal_that_names_no_patient(tmp_path, change, reason):
    images = make_images()
    images[-1].update(change)
    with pytest.raises(UnsafeScanError, match=reason) as refusal:
        read(tmp_path, images, allow_gaps=True)
    assert not any(word in str(refusal.value).lower() for word in ("phantom", "other"))


def test_a_frame_of_reference_for_each_image_is_accepted_only_in_an_even_row(tmp_path):
    images = make_images(make_stack(range(20)))
    for image in images:
        image.FrameOfReferenceUID = uid.generate_uid()
    scan = read(tmp_path, images)
    assert scan.header.FrameOfReferenceUID == images[0].FrameOfReferenceUID
    assert "its own Frame of Reference" in scan.notes[0]
    images[7].ImagePositionPatient[0] += 1
    with pytest.raises(UnsafeScanError, match="20 frames of reference"):
        read(tmp_path, images)


def test_one_uid_on_two_slices_is_refused(tmp_path):
    images = make_images()
    images[5].SOPInstanceUID = images[0].SOPInstanceUID
    with pytest.raises(UnsafeScanError, match="share one SOP Instance UID"):
        read_scan(save_images(tmp_path / "a", images[:5]) + save_images(tmp_path / "b", images[5:]))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"SOPClassUID": uid.MRImageStorage, "Modality": "MR"}, "6 are not a CT image"),
        ({"Modality": "PT"}, "not a CT image"),
        ({"ImageOrientationPatient": CORONAL}, "not an axial image"),
        ({"RescaleType": "MGML"}, "not in Hounsfield units"),
        ({"ImagePositionPatient": [0, 0, 0]}, "only one slice position"),
    ],
)
def test_other_kinds_of_scan_are_not_ours(tmp_path, change, reason):
    with pytest.raises(NotOurScanError, match=reason):
        make_scan(tmp_path, **change)


def test_an_empty_or_absent_folder(tmp_path):
    with pytest.raises(NotOurScanError, match="there are none"):
        read_scan(files_in(tmp_path))
    with pytest.raises(ContournodeError, match="is not a folder"):
        files_in(tmp_path / "absent")


@pytest.mark.slow
@pytest.mark.parametrize(
    "syntax", [uid.ImplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian, uid.JPEGLosslessSV1]
)
def test_an_end_slice_cut_short_anywhere_is_refused(tmp_path, syntax):
    *files, last = write_series(tmp_path, make_stack((0, 3, 6)), syntax=syntax)
    whole = last.read_bytes()
    for length in range(0, len(whole) - 10, 7):
        last.write_bytes(whole[:length])
        with pytest.raises(UnsafeScanError):
            read_scan([last, *files])


def test_a_file_name_cannot_steer_the_terminal(tmp_path):
    (tmp_path / "\x1b[2J\n.dcm").touch()
    with pytest.raises(UnsafeScanError) as refusal:
        read_scan(files_in(tmp_path))
    assert str(refusal.value).isprintable()


@pytest.mark.parametrize("patient", ["4D-Lung-113", "interobs5"])
def test_real_slices_match_dcmtk(tmp_path, patient):
    files = files_in(shared_data(f"uncontoured/{patient}/ct"))[:2]
    scan = read_scan(files, allow_gaps=True)
    subprocess.run([debian_tool("dcmdjpls"), files[0], tmp_path / "plain.dcm"], check=True)
    image = dcmread(tmp_path / "plain.dcm")
    index = [reference.sop_instance_uid for reference in scan.images].index(image.SOPInstanceUID)
    expected = image.pixel_array * float(image.RescaleSlope) + float(image.RescaleIntercept)
    assert np.array_equal(scan.hu[index].clip(-1000), expected.clip(-1000))


def with_raw(image, keyword, vr, value):
    image[keyword] = RawDataElement(Tag(keyword), vr, len(value), value, 0, False, True)
    image["PixelData"].VR = "OW"
    image.set_original_encoding(False, True, "iso8859")
    return image


@pytest.mark.parametrize(
    ("keyword", "vr", "value"),
    [("InstanceNumber", "IS", b"one "), ("SliceThickness", "DS", b"3,0 "), ("PixelPaddingValue", "UL", b"\1\2")],
)
def test_a_bad_value_that_is_not_needed_does_no_harm(tmp_path, keyword, vr, value):
    assert np.array_equal(read(tmp_path, [with_raw(image, keyword, vr, value) for image in make_images()]).hu, HU)


@pytest.mark.parametrize(
    ("keyword", "value", "name"),
    [("PixelSpacing", b"1,0\\1,0 ", "Pixel Spacing"), ("RescaleSlope", b"one ", "Rescale Slope")],
)
def test_a_bad_value_that_is_needed_is_named(tmp_path, keyword, value, name):
    with pytest.raises(UnsafeScanError, match=f"no usable {name}"):
        read(tmp_path, [with_raw(image, keyword, "DS", value) for image in make_images()])


@pytest.mark.parametrize(
    ("keyword", "value"), [("SOPClassUID", b""), ("SOPInstanceUID", b"1\\2\0"), ("StudyInstanceUID", b"1\\2\0")]
)
def test_a_ct_with_a_broken_uid_is_refused_and_not_passed_over(tmp_path, keyword, value):
    files = write_series(tmp_path)
    for file in files:
        with_raw(dcmread(file), keyword, "UI", value).save_as(file)
    with pytest.raises(UnsafeScanError, match=r"no usable .* UID"):
        read_scan(files)


@pytest.mark.parametrize(
    "marks",
    [
        {"ImageType": ["DERIVED", "SECONDARY", "AXIAL", "MIP"]},
        {"ImageType": ["DERIVED", "PRIMARY", "AXIAL", "CT_SOM5 MIP"]},
        {"ImageType": ["DERIVED", "SECONDARY", "AXIAL", "MIN_IP"]},
        {"SeriesDescription": "Thorax 3.0 t-MaxIP"},
        {"SeriesDescription": "LungMIP"},
        {"SeriesDescription": "RespMaxIP"},
        {"DerivationDescription": "Maximum intensity projection"},
    ],
)
def test_a_projection_is_not_ours_unless_it_is_asked_for(tmp_path, marks):
    files = write_series(tmp_path, **marks)
    with pytest.raises(NotOurScanError, match="projection such as a MIP"):
        read_scan(files)
    assert "projection" in read_scan(files, allow_projections=True).notes[0]


@pytest.mark.parametrize("description", ["Ave-IP(10)", "Average CT", "Sestamibi", "MIPAV export", "Max inhale"])
def test_other_descriptions_are_no_projection(tmp_path, description):
    assert make_scan(tmp_path, SeriesDescription=description).notes == ()


@pytest.mark.parametrize("kept", [range(0, 24, 2), range(0, 24, 3), [*range(8), *range(8, 24, 2)]])
def test_slices_left_out_at_regular_steps_are_a_gap(tmp_path, kept):
    images = make_images(make_stack(range(0, 72, 3)))
    with pytest.raises(MissingSlicesError, match="Slices are missing"):
        read(tmp_path, [images[index] for index in kept])


def test_without_numbers_the_stated_pitch_shows_a_stretch_that_was_thinned(tmp_path):
    images = make_images(make_stack(range(0, 72, 3)), InstanceNumber=...)
    with pytest.raises(MissingSlicesError, match=r"1 at 27\.0 mm"):
        read(tmp_path, images[:8] + images[8::2])


def test_numbers_that_skip_where_no_slice_fits_are_no_gap(tmp_path):
    images = make_images()
    for image in images:
        image.InstanceNumber *= 2
    assert np.array_equal(read(tmp_path, images).hu, HU)


def test_two_acquisitions_are_read_end_to_end_and_refused_in_one_place(tmp_path):
    images = make_images(make_stack(range(12)))
    for index, image in enumerate(images):
        image.AcquisitionNumber = 1 + index // 6
    assert len(read(tmp_path, images).hu) == 12
    for index, image in enumerate(images):
        image.AcquisitionNumber = 1 + index % 2
    with pytest.raises(UnsafeScanError, match=r"Acquisitions 1 and 2 both cover 1\.0 to 10\.0 mm"):
        read(tmp_path, images)


def test_a_reconstruction_named_idose_is_no_dose_report(tmp_path):
    assert np.array_equal(read(tmp_path, make_images(ImageType=["DERIVED", "PRIMARY", "AXIAL", "IDOSE"])).hu, HU)


@pytest.mark.parametrize(
    ("stated", "has_gaps"),
    [
        ({"SliceThickness": 3, "SpacingBetweenSlices": 3}, True),
        ({"SliceThickness": 3, "SpacingBetweenSlices": ...}, True),
        ({"SliceThickness": 5, "SpacingBetweenSlices": ...}, False),
        ({"SliceThickness": ..., "SpacingBetweenSlices": ...}, False),
    ],
)
def test_a_thinned_and_renumbered_series_is_partial(tmp_path, stated, has_gaps):
    scan = read(tmp_path, make_images(make_stack(range(0, 72, 6)), **stated))
    assert scan.has_gaps == has_gaps == bool(scan.notes)
