"""`contournode evaluate` with the bundled weights, against references made from their own contours."""

import csv
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from contournode.anatomy.catalogue import CATALOGUE
from contournode.config import ContouringConfig
from contournode.datasets.index import read_index
from contournode.evaluation.candidates import find_candidates
from contournode.formats.dicom.series import read_scan
from contournode.geometry.contours import rasterise
from contournode.geometry.grids import Grid
from contournode.model.folder import BUNDLED, read_manifest, write_manifest
from contournode.model.manifest import Patients
from contournode.model.registry import ModelRegistry
from contournode.phantoms.thorax import ct_images
from contournode.phantoms.thorax_anatomy import draw_thorax
from contournode.pipeline.contouring import Pipeline
from tests.ct_files import save_images
from tests.dose.files import write_dose
from tests.evaluation.exports import MIDDLE, run, tiny_hu, write_nifti, write_patient, write_structure_set

GRID = Grid.centred((0, 15, -36), (5, 3.2, 3.2), (62, 128, 128))
HOSTILE = "=1+1<script>"


@pytest.fixture(scope="module")
def thorax(tmp_path_factory):
    """An exported phantom, and the model's contours. The reference has the heart a slice higher, and less cord."""
    folder = tmp_path_factory.mktemp("thorax")
    scan = read_scan(save_images(folder / "ct", ct_images(draw_thorax(GRID), GRID.as_stack())))
    drawing = Pipeline(ContouringConfig(cardiac_substructures=False)).contour(
        scan.hu, scan.stack, only=["Lung_L", "Heart", "SpinalCord"]
    )
    rois = {roi.structure.name: roi for roi in drawing.rois}
    raised = [replace(contour, slice_index=contour.slice_index + 1) for contour in rois["Heart"].contours]
    short = [contour for contour in rois["SpinalCord"].contours if 20 <= contour.slice_index <= 40]
    reference = [rois["Lung_L"], replace(rois["Heart"], contours=raised), replace(rois["SpinalCord"], contours=short)]
    write_structure_set(folder / "rs.dcm", scan, reference)
    return folder, scan, rois


@pytest.fixture
def model(tmp_path):
    """A copy of the bundled model under another name."""
    folder = shutil.copytree(BUNDLED / "thoracic", tmp_path / "model")
    edit(folder, name="copy", accuracy=())
    return folder


def edit(folder, **changes):
    write_manifest(folder, read_manifest(folder).model_copy(update=changes))


def evaluate(capsys, tmp_path, *options, status=0, cardiac=False):
    (tmp_path / "config.toml").write_text(f"[contouring]\ncardiac_substructures = {str(cardiac).lower()}")
    options = (*options, "--config", tmp_path / "config.toml")
    printed = run(capsys, "evaluate", tmp_path / "set", "-o", tmp_path / "report", *options, status=status)
    return printed if status else json.loads((tmp_path / "report" / "results.json").read_text())


def test_a_report_that_was_edited_is_not_replaced(tmp_path, capsys):
    write_patient(tmp_path / "export", "ANNA", 0, {"Heart": MIDDLE})
    run(capsys, "dataset", tmp_path / "export", "-o", tmp_path / "set", "--test", "*")
    (tmp_path / "report").mkdir()
    (tmp_path / "report/scores.csv").write_text("mine")
    assert "scores.csv" in evaluate(capsys, tmp_path, status=2)
    assert (tmp_path / "report/scores.csv").read_text() == "mine"


@pytest.mark.slow
def test_the_report(thorax, model, tmp_path, capsys):
    write_patient(tmp_path / "not-a-thorax", HOSTILE, 0, {"Heart": MIDDLE}, sex="F")
    run(capsys, "dataset", thorax[0], tmp_path / "not-a-thorax", "-o", tmp_path / "set", "--test", "*")
    results = evaluate(capsys, tmp_path, "--model", "thoracic", "--model", model)

    first, second = (entry["version"] for entry in results["models"])
    scores = {(row["patient"], row["structure"]): row for row in results["scores"] if row["model"] == second}
    assert scores["PHANTOM", "Lung_L"]["dice"] == scores["PHANTOM", "SpinalCord"]["dice"] == 1
    assert scores["PHANTOM", "Heart"]["shift_z_mm"] == pytest.approx(-5)
    assert scores[HOSTILE, "Heart"]["dice"] == 0 and "refused" in scores[HOSTILE, "Heart"]["left_out"]
    heart = next(row for row in results["summaries"] if row["structure"] == "Heart")
    assert (heart["patients"], heart["left_out"]) == (2, 1) and heart["metrics"]["dice"]["median"] < 0.5
    assert all(test["is_too_few"] and test["p"] == 1 for test in results["model_tests"]) and results["model_tests"]
    assert any(f"{second} was not tested on Body, Lung_R, Esophagus" in each for each in results["cautions"])
    assert results["verdict"] == "too few patients"
    assert {
        (row["group"], row["patients"], len(row["outside"]))
        for row in results["splits"]
        if row["structure"] == "Heart" and row["trait"] == "sex"
    } == {("other", 1, 0), ("female", 1, 1)}

    page = (tmp_path / "report" / "report.html").read_text()
    assert first in page and second in page and "No thorax was found" in page and "too few patients" in page
    assert page.index("Verdict: too few patients") < page.index("<table") and "female" in page and "Signature" in page
    assert "<script" not in page and "=1+1&lt;script&gt;" in page
    assert page.count("src=") == page.count('src="data:image/') == 9 and "href" not in page
    with (tmp_path / "report" / "scores.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert {row["patient"] for row in rows} == {"PHANTOM", f"'{HOSTILE}"} and "-5.0" in {r["shift_z_mm"] for r in rows}


@pytest.mark.slow
def test_a_finer_label_map_in_another_orientation_is_scored_and_recorded(thorax, model, tmp_path, capsys):
    _, scan, rois = thorax
    fine = Grid.centred(GRID.corners_mm().mean(axis=0), (5, 1.6, 1.6), (62, 256, 256))
    contours = [replace(contour, points=2 * contour.points + 0.5) for contour in rois["Heart"].contours]
    write_nifti(tmp_path / "export/A/ct.nii", scan.hu, GRID)
    write_nifti(tmp_path / "export/A/heart.nii", rasterise(contours, fine.as_stack()).view(np.uint8), fine, "RAS")
    write_patient(tmp_path / "export/public", "4D-Lung-113", 0)
    run(capsys, "dataset", tmp_path / "export", "-o", tmp_path / "set", "--labels", "Heart", "--test", "A")
    results = evaluate(capsys, tmp_path, "--model", model, "--record", "Our clinic")
    assert results["scores"][0]["dice"] > 0.999
    (row,) = read_manifest(model).accuracy
    assert (row.cohort, row.structure, row.patients, row.left_out) == ("Our clinic", "Heart", 1, 0)
    assert "| Our clinic | Heart | 1 | 0 | 1.000 |" in (model / "MODEL_CARD.md").read_text()
    (public,) = (patient for patient in read_index(tmp_path / "set").patients if patient.name == "4D-Lung-113")
    assert public.identity.split("+")[1] in read_manifest(model).patients.scans


@pytest.mark.parametrize("disguise", ["none", "another ID", "another scan", "NIfTI", "edited index"])
def test_a_patient_that_the_model_has_seen_is_refused(model, tmp_path, capsys, disguise):
    write_patient(tmp_path / "first", "Smith-1", 0)
    run(capsys, "dataset", tmp_path / "first", "-o", tmp_path / "first-set")
    identity = read_index(tmp_path / "first-set").patients[0].identity
    edit(model, patients=Patients(validation=(identity,)) if disguise == "none" else Patients(training=(identity,)))
    if disguise == "NIfTI":
        grid = Grid((0, 0, 0), (3, 10, 10), (6, 16, 16))
        write_nifti(tmp_path / "again/ct.nii", tiny_hu(0), grid, "RAS")
        write_nifti(tmp_path / "again/labels.nii", np.ones(grid.shape, np.uint8), grid)
    else:
        write_patient(
            tmp_path / "again", "X" if disguise == "another ID" else "Smith-1", int(disguise == "another scan")
        )
    run(capsys, "dataset", tmp_path / "again", "-o", tmp_path / "set", "--test", "*", "--labels", "Heart")
    if disguise == "edited index":
        index = tmp_path / "set" / "dataset.json"
        index.write_text(index.read_text().replace(identity, "new").replace("Smith-1", "New"))
    assert "trained or tuned on" in evaluate(capsys, tmp_path, "--model", model, status=1)
    assert not list((tmp_path / "report").iterdir())


@pytest.mark.parametrize(("folder", "patient_id"), [("renamed", "QIN-LSC-0028"), ("4D-Lung-113", "another")])
def test_the_bundled_models_public_patients_are_refused(tmp_path, capsys, folder, patient_id):
    write_patient(tmp_path / "export" / folder, patient_id, 0)
    run(capsys, "dataset", tmp_path / "export", "-o", tmp_path / "set", "--test", "*")
    assert f"tuned on {patient_id}" in evaluate(capsys, tmp_path, "--model", "bundled", status=1)


@pytest.mark.slow
def test_wrong_usage_is_explained(model, tmp_path, capsys):
    assert "contournode dataset" in evaluate(capsys, tmp_path, status=2)
    write_patient(tmp_path / "export", "A", 0)
    run(capsys, "dataset", tmp_path / "export", "-o", tmp_path / "set")
    assert "no test patient" in evaluate(capsys, tmp_path, "--model", model, status=2)
    run(capsys, "dataset", tmp_path / "export", "-o", tmp_path / "set", "--test", "A")
    assert "twice" in evaluate(capsys, tmp_path, "--model", model, "--model", model, status=2)
    assert "has no Liver" in evaluate(capsys, tmp_path, "--model", model, "--structures", "Liver", status=2)
    assert "names B" in evaluate(capsys, tmp_path, "--model", model, "--patients", "B", status=2)
    shutil.rmtree(tmp_path / "export")
    assert evaluate(capsys, tmp_path, "--model", model, status=1).startswith("A: ")


@pytest.mark.slow
def test_the_exit_status_follows_the_verdict_and_dose_is_compared(thorax, tmp_path, capsys):
    folder, scan, _ = thorax
    grid = {"heights_mm": range(-250, 201, 50), "spacing_mm": (50, 50), "shape": (11, 11), "PatientID": "PHANTOM"}
    write_dose(
        tmp_path / "doses/rd.dcm",
        lambda x, y, z: 30 + z / 10,
        FrameOfReferenceUID=scan.header.FrameOfReferenceUID,
        **grid,
    )
    write_dose(tmp_path / "doses/of-another-ct.dcm", 50, **grid)
    run(capsys, "dataset", folder, tmp_path / "doses", "-o", tmp_path / "set", "--test", "*")
    limits = tmp_path / "limits.toml"
    options = "--model", "thoracic", "--tolerances", limits

    limits.write_text("least_patients = 1\n[structures]\nheart = { hd_mm = 5.1 }")
    results = evaluate(capsys, tmp_path, *options)
    assert results["verdict"] == "pass"
    means = {
        row["structure"]: row["median_difference"] for row in results["dose_differences"] if row["metric"] == "Mean[Gy]"
    }
    assert means == pytest.approx({"Lung_L": 0, "Heart": -0.5, "SpinalCord": 0}, abs=0.01)  # 5 mm at 0.1 Gy/mm
    assert "Largest difference" in (tmp_path / "report" / "report.html").read_text()

    limits.write_text("least_patients = 1\n[structures]\nheart = { hd_mm = 4.9 }\nLiver = { dice = 0.9 }")
    assert evaluate(capsys, tmp_path, *options, status=3).startswith("The verdict is fail, for Heart;")
    verdicts = json.loads((tmp_path / "report" / "results.json").read_text())["verdicts"]
    assert [row["verdict"] for row in verdicts] == ["pass", "fail", "pass", "too few patients"]


@pytest.mark.slow
def test_every_structure_in_service_is_scored_in_one_run(thorax, tmp_path, capsys):
    _, scan, _ = thorax
    pipeline = Pipeline(ContouringConfig())
    drawn = pipeline.contour(scan.hu, scan.stack, only=CATALOGUE)
    write_structure_set(tmp_path / "sets/rs.dcm", scan, drawn.rois)
    run(capsys, "dataset", thorax[0] / "ct", tmp_path / "sets", "-o", tmp_path / "set", "--test", "*")
    results = evaluate(capsys, tmp_path, cardiac=True)
    dice = {row["structure"]: row["dice"] for row in results["scores"]}
    assert dice.keys() == {name for name in drawn if drawn[name].mask.any()} > {"Body", "Chestwall_L"}
    assert min(dice.values()) > 0.98
    assert len({model["median_seconds"] for model in results["models"]}) == 1


def test_each_structure_of_a_lineup_belongs_to_one_model(model):
    edit(model, labels=("Heart", "Thymus"), doubt_limits={}, least_stage_dice={}, validation_dice={})
    config = ContouringConfig(extra_models=(model,))
    owners = [(name, each.manifest.name) for each in find_candidates((), config) for name in each.structures]
    assert sorted(name for name, _ in owners) == sorted(ModelRegistry(config).names)
    assert {("Heart", "copy"), ("Thymus", "copy"), ("Body", "thoracic"), ("Valve_Mitral", "cardiac")} < set(owners)
