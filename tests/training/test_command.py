"""`contournode train`, on data sets that `contournode dataset` wrote."""

import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from contournode.config import ContouringConfig
from contournode.datasets.index import read_index
from contournode.model.folder import BUNDLED, load_model, read_manifest
from contournode.training.history import HISTORY, read_history
from tests.evaluation.exports import LEFT, MIDDLE, RIGHT, run, write_patient
from tests.training.toys import CPU

RECIPE = """
name = "toy"
labels = ["Lung_L", "Lung_R", "Heart"]
other_structures = true
[[stages]]
name = "only"
spacing_mm = [3, 10, 10]
patch = [4, 8, 8]
steps = 900
focus = { Heart = 2 }
architecture.levels = [{ filters = 2, stride = [1, 1, 1] }, { filters = 2 }]
"""
WITHOUT_LIBRARIES = """
import sys
sys.modules.update(dict.fromkeys(["pydicom", "pynetdicom", "SimpleITK", "gdcm", "shapely", "matplotlib"]))
from contournode.cli.main import main
main()
"""


@pytest.fixture(autouse=True)
def clinic(tmp_path, monkeypatch, capsys):
    """Nobody has a heart, and everybody has a structure beyond the vocabulary."""
    monkeypatch.chdir(tmp_path)
    for seed, patient in enumerate(["ANNA", "BERT", "VERA", "TESS"]):
        rois = {"Lt Lung": LEFT, "lung_R": RIGHT, "Windpipe": MIDDLE, "PTV": MIDDLE}
        write_patient(tmp_path / "export" / patient, patient, seed, rois)
    Path("set").mkdir()
    Path("set/synonyms.toml").write_text('[structures]\nLung_L = ["Lt Lung"]\nLung_R = []\nAirway = ["Windpipe"]\n')
    Path("toy.toml").write_text(RECIPE)
    run(capsys, "dataset", "export", "-o", "set", "--test", "TESS", "--validation", "VERA")


def train(capsys, *options, recipe="toy.toml", status=0):
    return run(capsys, "train", recipe, "-o", "run", "--steps", 2, *options, status=status)


@pytest.mark.slow
def test_a_data_set_becomes_a_model_that_one_line_puts_into_service(capsys):
    shutil.rmtree("export/TESS")
    printed = train(capsys, "--data", "set")
    assert "will not draw Heart" in printed and "TESS" not in printed
    folder = ContouringConfig.model_validate(tomllib.loads(printed.splitlines()[-1]), context=Path("/")).extra_models[0]
    manifest = load_model(folder, CPU).manifest
    assert manifest.labels == ("Lung_L", "Lung_R", "Airway")
    identities = {patient.name: patient.identity for patient in read_index(Path("set")).patients}
    assert set(manifest.patients.training) == {identities["ANNA"], identities["BERT"]}
    assert manifest.patients.validation == (identities["VERA"],)
    assert len(read_history(Path("run"))) == 2 and Path("run/curves.png").exists()
    Path("run", HISTORY).unlink()
    assert train(capsys).splitlines()[-1] == printed.splitlines()[-1]
    assert not any(b"ANNA" in bytes(path) + path.read_bytes() for path in Path("run").rglob("*.*"))


@pytest.mark.slow
def test_the_cache_alone_trains_without_the_dicom_libraries(capsys):
    train(capsys, "--data", "set", "--prepare-only", "--structures", "Airway, Left Lung")
    shutil.rmtree("export")
    shutil.rmtree("set")
    command = [sys.executable, "-c", WITHOUT_LIBRARIES, "train", "toy.toml", "-o", "run", "--steps", "1"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    manifest = read_manifest(Path("run/model"))
    assert manifest.labels == ("Airway", "Lung_L") and len(manifest.patients.validation) == 1


def test_a_patient_whose_files_are_lost_is_reported_and_skipped(capsys):
    next(Path("export/BERT/ct").iterdir()).unlink()
    printed = train(capsys, "--data", "set", "--prepare-only")
    assert "BERT is skipped: " in printed and "1 to train on" in printed


@pytest.mark.slow
def test_only_new_patients_and_those_whose_rois_mean_something_else_are_prepared_again(capsys):
    write_patient(Path("export/CARL"), "CARL", 7, {"Lung_L": LEFT, "Pulmo": RIGHT, "Windpipe": MIDDLE})
    train(capsys, "--data", "set", "--prepare-only")
    for _ in ("new", "renamed"):
        run(capsys, "dataset", "export", "-o", "set")
        prepared = [line for line in train(capsys, "--data", "set", "--prepare-only").splitlines() if "Prep" in line]
        assert prepared == ["Preparing CARL"]
        synonyms = Path("set/synonyms.toml")
        synonyms.write_text(synonyms.read_text().replace("Lung_R = []", 'Lung_R = ["Pulmo"]'))


def test_an_export_that_is_gone_leaves_the_cache_as_it_was(capsys):
    train(capsys, "--data", "set", "--prepare-only")
    shutil.rmtree("export")
    assert "is gone" in train(capsys, "--data", "set", status=1)
    assert "2 to train on" in train(capsys, "--prepare-only")


def test_a_structure_that_another_would_swallow_is_not_learnt_in_silence(capsys):
    with Path("set/synonyms.toml").open("a") as synonyms:
        synonyms.write("PTV = []\n")
    run(capsys, "dataset", "export", "-o", "set")
    assert "Airway lies mostly inside its PTV" in train(capsys, "--data", "set", "--prepare-only")


def test_fine_tuning_refuses_a_test_patient_that_the_bundled_model_has_seen(capsys):
    seen = read_manifest(BUNDLED / "thoracic").patients.training[0]
    write_patient(Path("export/public"), seen, 9)
    run(capsys, "dataset", "export", "-o", "set", "--test", seen)
    Path("tune.toml").write_text(RECIPE + 'start_from = "thoracic/locate"')
    assert f"have seen the test patient {seen}" in train(capsys, "--data", "set", recipe="tune.toml", status=2)


def test_wrong_usage_is_named(capsys):
    assert "give their folder with --data" in train(capsys, status=2)
    assert "is not a data set" in train(capsys, "--data", "export", status=2)
    assert "No training patient has Heart" in train(capsys, "--data", "set", "--structures", "Heart", status=2)
    assert "need a data set" in train(capsys, "--structures", "Heart", status=2)
    assert "no MR channel" in train(capsys, "--data", "set", "--mr", "export", status=2)
    assert "has any of Ventricle_L" in train(capsys, "--data", "set", recipe="cardiac-paper", status=2)


@pytest.mark.slow
def test_training_again_keeps_the_earlier_model_and_the_users_files(capsys):
    train(capsys, "--data", "set")
    weights = Path("run/model/only.safetensors").read_bytes()
    Path("run/curves.png").write_bytes(b"annotated")
    Path("run/only.checkpoint").unlink()
    run(capsys, "train", "toy.toml", "-o", "run", "--steps", 3)
    assert Path("run/model-earlier-1/only.safetensors").read_bytes() == weights
    assert Path("run/model/only.safetensors").read_bytes() != weights
    assert Path("run/curves.png").read_bytes() == b"annotated"
