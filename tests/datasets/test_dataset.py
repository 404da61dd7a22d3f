"""`contournode dataset`, on exports as they really come."""

import os
import shutil

import numpy as np
import pytest
from pydicom import dcmread

from contournode.anatomy.catalogue import CATALOGUE
from contournode.datasets.identity import identify, marks_of
from contournode.datasets.index import read_index
from contournode.datasets.splitting import assign_splits
from contournode.datasets.synonyms import load_synonyms
from contournode.geometry.grids import Grid
from contournode.record.headers import drawn_on_series
from tests.ct_files import make_stack, write_series
from tests.evaluation.exports import (
    LEFT,
    MIDDLE,
    RIGHT,
    run,
    tiny_hu,
    tiny_roi,
    write_nifti,
    write_patient,
    write_structure_set,
)
from tests.needs import shared_data

GRID = Grid.centred((0, 0, 7.5), (3, 10, 10), (6, 16, 16))


@pytest.fixture
def export(tmp_path):
    return tmp_path / "export"


@pytest.fixture
def build(export, tmp_path, capsys):
    def build(*options, status=0):
        printed = run(capsys, "dataset", export, "-o", tmp_path / "set", *options, status=status)
        return printed if status else (printed, {p.name: p for p in read_index(tmp_path / "set").patients})

    return build


def label_values():
    values = np.zeros(GRID.shape, np.uint8)
    values[1:4, 6:9, 11:14], values[1:4, 6:9, 2:5], values[2, 7, 7] = 1, 2, 9
    return values


def test_names_are_mapped_and_the_rest_listed(export, build, tmp_path):
    rois = {"Lung-Left": LEFT, "Lung": RIGHT, "Heart_PRV": MIDDLE, "Windpipe": MIDDLE, "Cord": None, "x\ty": MIDDLE}
    write_patient(export / "a", "A", 1, rois)
    printed, patients = build()
    assert patients["A"].structures == {"Lung_L": "Lung-Left"}
    unmatched = printed.split("Not matched")[1]
    assert all(f"\n{name} " in unmatched for name in ("Lung", "Heart_PRV", "Windpipe"))

    synonyms = tmp_path / "set" / "synonyms.toml"
    synonyms.write_bytes(
        b"\xef\xbb\xbf" + (synonyms.read_text() + 'Trachea = ["windpipe"]\n').replace("\n", "\r\n").encode()
    )
    masks = build()[1]["A"].read().masks
    assert list(masks) == ["Lung_L", "Trachea"] and np.array_equal(masks["Lung_L"], label_values() == 1)


@pytest.mark.parametrize("name", ["Lung", "Lungs", "Lung_Total", "Lung_L-GTV", "Ventricle", "Cord+5", "LA"])
def test_no_side_and_no_margin_is_guessed(tmp_path, name):
    assert load_synonyms(tmp_path).meaning(name) is None


@pytest.mark.parametrize(
    ("line", "message"),
    [('Trachea = ["Lt Lung"]', "means both"), ("Trachea = [", "not valid TOML"), ("cord = []", "named")],
)
def test_a_wrong_synonym_list_is_explained(export, build, tmp_path, line, message):
    export.mkdir()
    load_synonyms(tmp_path / "set")
    with (tmp_path / "set" / "synonyms.toml").open("a") as file:
        file.write(line)
    assert message in build(status=2)


def test_patients_mixed_in_one_folder_are_paired_by_their_uids(export, build, tmp_path):
    export.mkdir()
    for number in range(3):
        write_patient(tmp_path / str(number), f"P{number}", number)
        for path in (tmp_path / str(number)).rglob("*.dcm"):
            path.rename(export / f"{path.stem}{number}")
    (export / "notes.txt").write_text("exported on Monday")
    printed, patients = build()
    assert "Skipped" not in printed
    assert all(np.array_equal(patients[f"P{number}"].read().hu, tiny_hu(number)) for number in range(3))


@pytest.mark.slow
def test_each_bad_patient_is_reported_and_skipped(export, build):
    write_patient(export / "good", "A", 0)
    write_patient(export / "copy", "B", 0)
    write_patient(export / "swapped", "C", 1, {"Lung_L": RIGHT, "Lung_R": LEFT})
    write_patient(export / "lone", "D", 2, {"Lung_L": RIGHT})
    write_patient(export / "unknown", "E", 3, {"GTV": MIDDLE})
    write_patient(export / "automatic", "F", 4, Manufacturer="contournode")
    write_patient(export / "misfiled", "G", 5, PatientID="H")
    write_patient(export / "damaged", "I", 6)
    victim = next((export / "damaged" / "ct").iterdir())
    victim.write_bytes(victim.read_bytes()[:-100])
    write_patient(export / "orphan", "J", 7)
    shutil.rmtree(export / "orphan" / "ct")
    write_patient(export / os.fsdecode(b"latin-\xfc"), "L", 8)
    write_series(export / "undrawn", PatientID="K")
    printed, patients = build()
    assert list(patients) == ["A"]
    reasons = {
        "copy": "same as that of A",
        "swapped": "other side",
        "lone": "other side",
        "unknown": "synonym list",
        "automatic": "own contours",
        "misfiled": "different Patient IDs",
        "damaged": "again",
        "orphan": "not in the export",
        "undrawn": "no RTSTRUCT",
        "latin": "not UTF-8",
    }
    for folder, reason in reasons.items():
        assert any(f"export/{folder}" in line and reason in line for line in printed.splitlines()), folder


def test_two_rois_of_one_meaning_are_not_chosen_between(export, build):
    write_patient(export, "A", 0, {"Cord": LEFT, "Spinal Cord": RIGHT, "Heart": MIDDLE})
    printed, patients = build()
    assert list(patients["A"].structures) == ["Heart"] and "Cord and Spinal Cord both mean" in printed


def test_a_patient_appears_once_with_the_approved_contours(export, build):
    write_patient(export / "first", "A", 0)
    scan = write_patient(export / "replan", "A", 1)
    write_structure_set(export / "approved.dcm", scan, [tiny_roi("Heart", MIDDLE)], ApprovalStatus="APPROVED")
    printed, patients = build()
    assert patients["A"].contours.name == "approved.dcm" and printed.count("is used for this patient") == 2


def test_nifti_pairs_in_both_layouts_and_any_orientation(export, build):
    write_nifti(export / "A" / "scan.nii.gz", tiny_hu(0), GRID, "RAS")
    write_nifti(export / "A" / "drawn.nii", label_values(), GRID)
    write_nifti(export / "imagesTr" / "B_0000.nii.gz", tiny_hu(1), GRID)
    write_nifti(export / "labelsTr" / "B.nii.gz", label_values(), GRID)
    write_nifti(export / "C" / "ct.nii.gz", tiny_hu(2), GRID)
    write_nifti(export / "C" / "upside-down.nii.gz", np.roll(label_values(), 5, axis=1), GRID)
    assert "No patient can be used" in build(status=1)
    printed, patients = build("--labels", "1=Lt Lung,2=Lung_R")
    assert list(patients) == ["A", "B"] and "label value 9" in printed and "do not lie on air" in printed
    assert np.array_equal(patients["A"].read().masks["Lung_L"], label_values() == 1)
    assert np.array_equal(build("--labels", "1=Lungs,2=Lungs")[1]["B"].read().masks["Lungs"], label_values() % 9 > 0)
    assert "--labels" in build("--labels", "1=Lung_L,1=Lung_R", status=2)


def test_label_maps_take_the_place_of_structure_sets(export, build, tmp_path):
    write_patient(export / "a", "A", 0)
    write_patient(export / "b", "B", 1)
    write_nifti(tmp_path / "maps" / "A.nii.gz", label_values(), GRID)
    printed, patients = build("--label-maps", tmp_path / "maps", "--labels", "9=A_LAD")
    assert list(patients) == ["A"] and "no label map" in printed
    assert patients["A"].read().masks["A_LAD"].sum() == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected"), [("eclipse-breast", {"Body", "Heart", "Lung_L"}), ("raystation-phantom", {"Body"})]
)
def test_vendors_structure_sets(export, build, name, expected):
    path = shared_data(f"vendor-rtstructs/{name}.dcm")
    dataset = dcmread(path, force=True)
    contours = [item for drawing in dataset.ROIContourSequence for item in drawing.get("ContourSequence", [])]
    heights_mm = sorted({round(float(item.ContourData[2]), 1) for item in contours})
    stack = make_stack(heights_mm, rows=50, columns=40, spacing_mm=(16, 16), centre_mm=(0, -150))
    hu = np.full(stack.shape, -800, np.int16)
    hu[:, 0] = 0
    frame = dataset.StructureSetROISequence[0].ReferencedFrameOfReferenceUID
    [series] = drawn_on_series(dataset)
    write_series(export, stack, hu, FrameOfReferenceUID=frame, SeriesInstanceUID=series, PatientID=dataset.PatientID)
    shutil.copy(path, export)
    assert set(build()[1][dataset.PatientID].structures) == expected


@pytest.mark.slow
def test_the_split_holds_when_patients_come_and_go(export, build, tmp_path):
    def splits(*options):
        return {name: patient.split for name, patient in build(*options)[1].items()}

    for number in range(4):
        write_patient(export / str(number), f"P{number}", number)
    first = splits("--test", "P[01]", "--validation", "P2")
    assert first == {"P0": "test", "P1": "test", "P2": "validation", "P3": "training"}
    (export / "0").rename(tmp_path / "away")
    splits()
    (export / "back").symlink_to(tmp_path / "away")
    (export / "loop").symlink_to(export)
    write_patient(export / "4", "P4", 4)
    assert splits() == first | {"P4": "training"}
    assert "P9" in build("--test", "P9", status=2)


def test_a_growing_cohort_keeps_its_shares_and_nobody_moves():
    earlier = {}
    for count in (3, 10, 11, 50, 100):
        identities = {f"P{number}": f"p{number * 37 % 101}+s{number}" for number in range(count)}
        splits = {identities[name]: split for name, split in assign_splits(identities, earlier, {}).items()}
        assert splits.items() >= earlier.items() and len(set(splits.values())) == 3
        earlier = splits
    assert [list(splits.values()).count(split) for split in ("test", "validation")] == [20, 10]


def test_an_identity_names_nobody_and_survives_a_new_name_or_a_new_scan():
    hu = tiny_hu(0)
    marks = marks_of([identify("Smith-1234", hu)])
    assert not any("smith" in mark for mark in marks)
    assert marks & marks_of([identify("anonymous", hu[::-1].transpose(0, 2, 1))])
    assert marks & marks_of([identify("SMITH-1234 ", tiny_hu(1))])
    assert not marks & marks_of([identify("Smith-1235", tiny_hu(1))])


def test_every_spelling_in_the_catalogue_is_known(tmp_path):
    synonyms = load_synonyms(tmp_path)
    for name, entry in CATALOGUE.items():
        assert {synonyms.meaning(each) for each in (name, entry.meaning, *entry.synonyms)} == {name}


def test_outlines_that_were_not_taken_as_they_stand_are_named(export, build):
    write_patient(export, "A", 0)
    dataset = dcmread(export / "rs.dcm")
    dataset.ROIContourSequence[2].ContourSequence[1].ContourGeometricType = "OPEN_PLANAR"
    dataset.save_as(export / "rs.dcm")
    assert "HEART has outlines that are not marked as closed (1)" in build()[0]
