from pathlib import Path

import numpy as np
import pytest
import torch

from contournode.errors import ConfigError
from contournode.geometry.volume import Volume
from contournode.model.folder import Model, read_manifest
from contournode.model.manifest import Manifest
from contournode.training.crf_tuning import tune_crf
from tests.evaluation.exports import LEFT, RIGHT, run, write_patient
from tests.training.test_command import RECIPE
from tests.training.toys import CPU, GRID, LABELS, make_case, make_recipe


def answering(logits):
    manifest = Manifest(name="toy", labels=LABELS, stages=(make_recipe().stages[0].as_stage(),))
    return Model(manifest, (), "toy", lambda image, region_mm: Volume(logits, GRID))


def sure_of(case):
    return 3 * torch.nn.functional.one_hot(torch.from_numpy(case.labels).long(), 3).permute(3, 0, 1, 2).float()


def test_a_noisy_network_gets_a_crf_that_mends_it():
    case = make_case()
    noise = torch.tensor(np.random.default_rng(0).normal(0, 1.2, (3, *GRID.shape))).float()
    tuning = tune_crf(answering(sure_of(case) + noise), [case], CPU, lambda: None)
    assert all(tuning.dice_with[label] > tuning.dice_without[label] + 0.03 for label in LABELS)


def test_a_crf_that_can_only_harm_is_switched_off():
    case = make_case()
    case.hu[:] = 0
    tuning = tune_crf(answering(sure_of(case) / 100), [case], CPU, lambda: None)
    assert tuning.dice_with == tuning.dice_without == dict.fromkeys(LABELS, 1.0)
    assert not any(group.kernels.total_weight for group in tuning.parameters.groups)


def test_tuning_needs_a_patient():
    with pytest.raises(ConfigError, match="validation"):
        tune_crf(answering(None), [], CPU, lambda: None)


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [["run"], ["run/model", "--data", "set"]])
def test_the_command_writes_the_parameters_into_the_model(tmp_path, monkeypatch, capsys, arguments):
    monkeypatch.chdir(tmp_path)
    for seed, patient in enumerate(["ANNA", "VERA", "TESS"]):
        write_patient(tmp_path / "export" / patient, patient, seed, {"Lung_L": LEFT, "Lung_R": RIGHT})
    Path("toy.toml").write_text(RECIPE)
    run(capsys, "dataset", "export", "-o", "set", "--test", "TESS", "--validation", "VERA")
    run(capsys, "train", "toy.toml", "-o", "run", "--steps", 2, "--data", "set")
    before = read_manifest(Path("run/model"))
    assert "Validation patients: 1." in run(capsys, "tune-crf", *arguments)
    after = read_manifest(Path("run/model"))
    assert (before.crf, after.patients) == (None, before.patients)
    assert [group.structures for group in after.crf.groups] == [("Lung_L", "Lung_R")]
    run(capsys, "train", "toy.toml", "-o", "run", "--steps", 2)
    assert read_manifest(Path("run/model")) == after
    run(capsys, "train", "toy.toml", "-o", "run", "--data", "set", "--structures", "Lung_R,Lung_L", "--prepare-only")
    assert "with its structures" in run(capsys, "tune-crf", "run", status=2)
