from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from contournode.errors import ConfigError, ContournodeError
from contournode.geometry.volume import Volume
from contournode.model.folder import load_model, read_manifest
from contournode.training import loop
from contournode.training.curves import write_curves
from contournode.training.history import HISTORY, read_history
from tests.training.toys import CPU, GRID, LABELS, labels_on, make_case, make_recipe, run, stage_keys

CASES = [make_case("a", seed=1), make_case("b", seed=2, undrawn="Heart"), make_case("v", seed=3)]
CORRECTED = [replace(CASES[0], labels=np.roll(CASES[0].labels, 1)), *CASES[1:]]
PAPER = {"optimiser": "adam", "loss": "dice", "batch": 1, "steps": None, "learning_rate": 0.05}


def weights(folder):
    return [path.read_bytes() for path in sorted(folder.glob("*.safetensors"))]


@pytest.mark.slow
def test_a_tiny_run_learns_and_its_folder_segments_a_new_patient(tmp_path):
    recipe = make_recipe(stage_keys(steps=70, learning_rate=0.03, validations=2), validation=["v"])
    folder, reports = run(recipe, CASES, tmp_path)
    assert [report.step for report in reports if report.validation_dice] == [35, 70]
    assert min(reports[-1].validation_dice[label] for label in LABELS) > 0.7
    new = make_case(seed=9)
    logits = load_model(folder, CPU).segment(Volume(torch.from_numpy(new.hu)[None], GRID), GRID.corners_mm())
    found, true = logits.values.argmax(0).numpy(), labels_on(logits.lattice, 9)
    assert all(2 * np.sum((found == n) & (true == n)) / np.sum([found == n, true == n]) > 0.7 for n in (1, 2))
    patients = read_manifest(folder).patients
    assert (patients.training, patients.validation) == (("a", "b"), ("v",))

    write_curves(tmp_path / "curves.png", read_history(tmp_path))
    red, _, blue = np.moveaxis(np.asarray(Image.open(tmp_path / "curves.png").convert("RGB"), int), -1, 0)
    assert np.sum(red - blue > 100) > 100 and np.sum(blue - red > 100) > 100  # a line for each structure


@pytest.mark.parametrize(
    "keys",
    [{"steps": 8}, PAPER | {"epochs": {"count": 6, "patience": 1, "rate_factor": 0.01}, "learning_rate": 0.5}],
    ids=["steps", "epochs"],
)
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, monkeypatch, keys):
    monkeypatch.setattr(loop, "_STEPS_PER_CHECKPOINT", 3)
    recipe = make_recipe(stage_keys(name="first"), stage_keys(name="second", **keys), validation=["v"])
    unbroken, reports = run(recipe, CASES, tmp_path / "unbroken")

    def stop(progress):
        if (progress.stage, progress.step) == ("second", 7):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        loop.train(recipe, CASES, tmp_path / "resumed", CPU, stop)
    with (tmp_path / "resumed" / HISTORY).open("a") as history:
        history.write('{"stage": "sec')
    resumed, rest = run(recipe, CASES, tmp_path / "resumed")
    assert (rest[0].stage, rest[0].step) == ("second", 7)
    assert weights(resumed) == weights(unbroken)
    assert [row.loss for row in read_history(tmp_path / "resumed")] == [report.loss for report in reports]


def test_held_out_patients_leave_no_trace_in_the_weights(tmp_path):
    recipe = make_recipe(validation=["v"], test=["t"])
    first, _ = run(recipe, CASES, tmp_path / "first")
    second, _ = run(recipe, [*CASES[:2], make_case("v", seed=7), make_case("t", seed=8)], tmp_path / "second")
    third, _ = run(recipe, [make_case("a", seed=7), make_case("b", seed=8), CASES[2]], tmp_path / "third")
    assert weights(first) == weights(second) != weights(third)


def test_a_converged_run_stops_and_stays_stopped(tmp_path):
    recipe = make_recipe(stage_keys(**PAPER, epochs={"count": 50, "steady_change": 1, "steady_epochs": 2}))
    assert len(run(recipe, CASES, tmp_path)[1]) == 9
    assert run(recipe, CASES, tmp_path)[1] == []


def test_a_checkpoint_of_other_patients_contours_or_settings_is_not_resumed(tmp_path):
    run(make_recipe(), CASES, tmp_path)
    for recipe, patients in (
        (make_recipe(validation=["v"]), CASES),
        (make_recipe().with_steps(3), CASES),
        (make_recipe(), CORRECTED),
    ):
        with pytest.raises(ConfigError, match="comes from another recipe"):
            run(recipe, patients, tmp_path)
    (tmp_path / "only.checkpoint").write_bytes(b"cut short")
    with pytest.raises(ConfigError, match="is damaged"):
        run(make_recipe(), CASES, tmp_path)


def test_runs_that_cannot_work_are_refused(tmp_path):
    with pytest.raises(ConfigError, match="No training patient has Heart"):
        run(make_recipe(validation=["a", "v"]), CASES, tmp_path)
    with pytest.raises(ConfigError, match="hold out a validation patient"):
        run(make_recipe(stage_keys(epochs={"count": 1, "patience": 1})), CASES, tmp_path)
    with pytest.raises(ContournodeError, match="diverged"):
        run(make_recipe(stage_keys(steps=5, learning_rate=1e30)), CASES, tmp_path)
    assert not (tmp_path / "model").exists()
