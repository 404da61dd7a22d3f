"""`contour --with`: the clinic's own set, and ours beside it."""

import subprocess

import numpy as np
import pytest
from pydicom import dcmread
from pydicom.uid import ExplicitVRLittleEndian, generate_uid

from contournode.anatomy.structures import BODY, STRUCTURES, Structure
from contournode.config import Config
from contournode.errors import ContournodeError
from contournode.formats.dicom.clinic_set import read_clinic_set
from contournode.formats.dicom.rtstruct_reader import read_masks
from contournode.formats.dicom.rtstruct_writer import write_rtstruct
from contournode.formats.dicom.series import read_scan
from contournode.geometry.contours import Contour, Roi
from contournode.phantoms.thorax import write_phantom
from contournode.pipeline.clinic_rois import kept_apart
from contournode.pipeline.templating import apply_template
from contournode.results import DrawnStructure, StructureSet
from tests.cli.running import run
from tests.ct_files import make_images, make_stack, save_images
from tests.formats.shapes import square
from tests.needs import debian_tool

SEQUENCES = ("StructureSetROISequence", "ROIContourSequence", "RTROIObservationsSequence")
STACK = make_stack(np.arange(0, 30, 3), rows=60, columns=60, spacing_mm=(1, 1))


def roi(name, kind, ring=None, slices=range(2, 6)):
    contours = [] if ring is None else [Contour(index, ring) for index in slices]
    return Roi(Structure(name, name, "", (1, 2, 3), interpreted_type=kind), contours)


def clinics_file(path, scan, rois, *, first_name=None, **attributes):
    """As a planning system exports it: approved, in explicit VR, and numbered in its own way."""
    write_rtstruct(path, scan, rois, model_version="none")
    dataset = dcmread(path)
    dataset.decode()
    dataset.update({"Manufacturer": "A planning system", "ApprovalStatus": "APPROVED", **attributes})
    for definition, drawing, observation in zip(*map(dataset.get, SEQUENCES), strict=True):
        definition.ROINumber = drawing.ReferencedROINumber = observation.ReferencedROINumber = definition.ROINumber * 7
    if first_name:
        dataset.StructureSetROISequence[0].ROIName = first_name
    dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    dataset.save_as(path, implicit_vr=False, little_endian=True)
    return path


@pytest.mark.slow
def test_one_set_holds_the_clinics_rois_unchanged_and_ours_beside_them(tmp_path, capsys):
    scan = read_scan(write_phantom(tmp_path / "ct", shape=(52, 100, 100)))
    middle = scan.stack.to_index((80, 30, 0)).round()
    ring, slices = square(-2.5, 2.5) + middle[1:], range(int(middle[0]), int(middle[0]) + 3)
    rois = [roi("Tumour", "GTV", ring, slices), roi("LUNG_L", "ORGAN"), roi("Outline", "EXTERNAL", square(1, 90))]
    theirs = clinics_file(tmp_path / "theirs.dcm", scan, rois)
    before = theirs.read_bytes()
    (tmp_path / "node.toml").write_text('[templates.t]\nstructures = ["Body", "Lung_L", "Lungs", "Lungs-GTV"]')
    arguments = ["contour", tmp_path / "ct", "--with", theirs, "-c", tmp_path / "node.toml", "--template", "t", "-o"]
    run(capsys, *arguments, output := tmp_path / "both.dcm")
    both, masks = dcmread(output), read_masks(output, scan)
    assert list(masks) == ["Tumour", "LUNG_L", "Outline", "Body", "Lung_L_auto", "Lungs", "Lungs-GTV"]
    assert all(list(both.get(keyword))[:3] == list(dcmread(theirs).get(keyword)) for keyword in SEQUENCES)
    assert [item.RTROIInterpretedType for item in both.RTROIObservationsSequence].count("EXTERNAL") == 1
    assert (masks["Lungs"] & masks["Tumour"]).sum() > 50
    assert np.count_nonzero(masks["Lungs-GTV"] ^ (masks["Lungs"] & ~masks["Tumour"])) < masks["Lungs"].sum() / 200
    assert not (masks["Lungs-GTV"] & masks["Tumour"]).any()
    assert both.ApprovalStatus == "UNAPPROVED" and both.SOPInstanceUID != dcmread(theirs).SOPInstanceUID
    report = subprocess.run([debian_tool("dciodvfy"), output], capture_output=True, text=True).stderr
    assert "RTStructureSet" in report and "Error" not in report
    assert theirs.read_bytes() == before
    arguments[3] = output
    assert "never overwritten" in run(capsys, *arguments, output, status=2).err and output.exists()


@pytest.mark.parametrize(
    ("ours", "patient", "theirs", "name"),
    [(None, "Doe", "ISO_IR 100", "Rückenmark"), ("ISO_IR 100", "Müller", "ISO_IR 192", "脊髄")],
)
def test_the_clinics_names_survive_another_character_set(tmp_path, ours, patient, theirs, name):
    attributes = {"PatientName": patient} | ({"SpecificCharacterSet": ours} if ours else {})
    scan = read_scan(save_images(tmp_path / "ct", make_images(STACK, **attributes)))
    rois = [roi("x", "ORGAN", square(5, 9))]
    path = clinics_file(tmp_path / "theirs.dcm", scan, rois, first_name=name, SpecificCharacterSet=theirs)
    write_rtstruct(tmp_path / "both.dcm", scan, [Roi(BODY, ())], model_version="1", beside=read_clinic_set(path, scan))
    both = dcmread(tmp_path / "both.dcm")
    assert (both.PatientName, both.StructureSetROISequence[0].ROIName) == (patient, name)


def test_another_patients_or_another_scans_set_is_refused(tmp_path):
    images = make_images(STACK)
    scan, rois = read_scan(save_images(tmp_path / "ct", images)), [roi("GTV", "GTV", square(5, 9))]
    with pytest.raises(ContournodeError, match="another Patient ID"):
        read_clinic_set(clinics_file(tmp_path / "a.dcm", scan, rois, PatientID="other"), scan)
    series_uid = generate_uid()
    for image in images:
        image.SeriesInstanceUID, image.SOPInstanceUID = series_uid, generate_uid()
    breath_hold = read_scan(save_images(tmp_path / "held", images))
    with pytest.raises(ContournodeError, match="drawn on another scan"):
        read_clinic_set(clinics_file(tmp_path / "b.dcm", scan, rois), breath_hold)


def test_a_set_with_one_roi_on_an_mr_is_refused_by_that_rois_name(tmp_path):
    scan = read_scan(save_images(tmp_path / "ct", make_images(STACK)))
    rois = [roi(name, "GTV", square(5, 9)) for name in ("GTV", "GTV_MR")]
    stored = dcmread(path := clinics_file(tmp_path / "a.dcm", scan, rois))
    stored.StructureSetROISequence[1].ReferencedFrameOfReferenceUID = generate_uid()
    stored.save_as(path)
    with pytest.raises(ContournodeError, match="GTV_MR in another frame of reference"):
        read_clinic_set(path, scan)


def shaped(clinic_rois):
    lungs = {"Lung_L": square(0, 20), "Lung_R": square(30, 50)}
    drawn = [DrawnStructure(STRUCTURES[name], roi("", "", ring).contours, STACK) for name, ring in lungs.items()]
    entries = [{"name": "GTV", "empty": True}, "Lungs-GTV", {"name": "PTV", "source": "GTV", "margin_mm": 1}]
    template = Config(templates={"t": {"structures": [*entries, "Lung_L"]}}).templates["t"]
    return kept_apart(apply_template(StructureSet(STACK, drawn), template, clinic_rois), clinic_rois or ())


def test_every_gtv_is_taken_from_the_lungs():
    result = shaped([roi("GTVp", "", square(5, 15)), roi("Node", "GTV", square(35, 40)), roi("CTV", "", square(0, 50))])
    assert list(result) == ["Lungs-GTV", "PTV", "Lung_L"]
    assert result["Lungs-GTV"].volume_ml == pytest.approx((800 - 125) * 12 / 1000, rel=0.01)
    assert "from the clinic's GTVp and Node" in result["Lungs-GTV"].provenance
    assert [result[name].structure.interpreted_type for name in result] == ["ORGAN", "PTV", "ORGAN"]


def test_without_a_drawn_gtv_it_stays_a_placeholder():
    alone, beside_an_empty_one = shaped(None), shaped([roi("gtv", "GTV"), roi("Lung_L", ""), roi("Lung_L_auto", "")])
    assert alone.volumes_ml == {"GTV": 0, "Lungs-GTV": 0, "PTV": 0, "Lung_L": 4.8} and not alone.notes
    assert list(beside_an_empty_one) == ["Lungs-GTV", "PTV", "Lung_L_auto2"]
    assert "no GTV is drawn in the clinic's set" in beside_an_empty_one.summary[0]


def merged(tmp_path, entries, rois):
    scan = read_scan(save_images(tmp_path / "ct", make_images(STACK)))
    ours = {
        "Lung_L": square(0, 20),
        "Lung_R": square(30, 50),
        "Esophagus": square(22, 26),
        "SpinalCord": square(52, 56),
    }
    drawn = [DrawnStructure(STRUCTURES[name], roi("", "", ring).contours, STACK) for name, ring in ours.items()]
    template = Config(templates={"t": {"structures": entries}}).templates["t"]
    theirs = read_clinic_set(clinics_file(tmp_path / "theirs.dcm", scan, rois), scan, template).rois
    return kept_apart(apply_template(StructureSet(STACK, drawn), template, theirs), theirs)


def test_a_derived_structure_is_built_on_the_clinics_organ_under_any_synonym(tmp_path):
    entries = ["Lung_L", "Lung_R", "Lungs", "Lungs-GTV", {"name": "Gullet", "source": "Esophagus"}, "SpinalCord"]
    entries += [{"name": f"{name}_PRV", "source": name, "margin_mm": 1} for name in ("Gullet", "SpinalCord")]
    rois = [roi("Lt Lung", "", square(0, 10)), roi("Oesophagus", "", square(40, 44)), roi("SpinalCanal", "")]
    result = merged(tmp_path, entries, [*rois, roi("GTVn_4R+7", "GTV", square(0, 5)), roi("GTV+2cm", "", square(0, 9))])
    assert list(result) == [
        "Lung_L_auto",
        "Lung_R",
        "Lungs",
        "Lungs-GTV",
        "Gullet",
        "SpinalCord_auto",
        "Gullet_PRV",
        "SpinalCord_PRV",
    ]
    volumes_ml = [result[name].volume_ml for name in ("Lung_L_auto", "Lungs", "Lungs-GTV")]
    assert volumes_ml == pytest.approx([4.8, 6.0, 5.7], rel=0.01)
    assert result["Gullet_PRV"].mask[3, 42, 42] and not result["Gullet_PRV"].mask[3, 24, 24]
    assert "clinic's Oesophagus" in result["Gullet_PRV"].provenance
    assert result["SpinalCord_PRV"].mask[3, 54, 54]  # theirs is empty
    assert "GTV+2cm" in result.set_notes[0].text


def test_what_is_named_auto_is_the_nodes_work_alone(tmp_path):
    rois = [roi("Total lung", "", square(0, 30)), roi("Lung L", "", square(0, 10)), roi("GTV", "GTV", square(0, 10))]
    result = merged(tmp_path, ["Lungs", "Lungs-GTV"], rois)
    assert result.volumes_ml == pytest.approx({"Lungs_auto": 9.6, "Lungs-GTV": 9.6}, rel=0.01)
    assert "Total lung" in result["Lungs-GTV"].provenance and "clinic" not in result["Lungs_auto"].provenance
