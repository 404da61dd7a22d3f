"""The multi-atlas baseline, on the phantom and warped copies of it."""

import numpy as np
import pytest
import torch
from scipy.ndimage import map_coordinates

from contournode.errors import ConfigError
from contournode.geometry.grids import Grid
from contournode.geometry.volume import Volume
from contournode.model.atlas import staple
from contournode.model.folder import load_model
from tests.evaluation.exports import dice, run, thorax_with_lungs, write_nifti


def warped(values, phase, *, order):
    z, y, x = np.indices(values.shape, dtype=float)
    indices = [z + 3 * np.sin(x / 9 + phase), y + 2 * np.sin(z / 8 + phase), x + 2.5 * np.sin(z / 7 - phase)]
    return map_coordinates(values, indices, order=order, mode="nearest")


@pytest.mark.slow
def test_warped_atlases_in_other_places_are_brought_onto_the_scan(tmp_path, capsys):
    hu, lungs, grid = thorax_with_lungs((6, 5, 5))
    for name, phase in {"A": 0, "B": 1, "held-out": 2}.items():
        elsewhere = Grid((100 * phase, -300, 500), (6.5, 5, 4.6), grid.shape)
        labels = warped(lungs, phase, order=0)
        assert dice(labels == 1, lungs == 1) < 0.85
        write_nifti(tmp_path / "export" / name / "ct.nii", warped(hu, phase, order=1), elsewhere, "RAS")
        # A lung that was not drawn must not count as a vote against it.
        write_nifti(tmp_path / "export" / name / "lungs.nii", labels * (labels != name.count("B") * 2), elsewhere)
    options = "--labels", "Lung_L,Lung_R", "--test", "held-out", "--validation", ""
    run(capsys, "dataset", tmp_path / "export", "-o", tmp_path / "set", *options)
    run(capsys, "models", "atlas", tmp_path / "set", "-o", tmp_path / "atlas")
    assert "not empty" in run(capsys, "models", "atlas", tmp_path / "set", "-o", tmp_path / "atlas", status=2)

    model = load_model(tmp_path / "atlas", torch.device("cpu"))
    assert len(model.manifest.patients.training) == 2
    logits = model.segment(Volume(torch.from_numpy(hu)[None], grid), grid.to_patient(np.argwhere(lungs)))
    found = logits.resample(grid, outside=0).argmax(0).numpy()
    assert min(dice(found == value, lungs == value) for value in (1, 2)) > 0.9

    (tmp_path / "atlas" / "atlas-2-ct.nii.gz").unlink()
    with pytest.raises(ConfigError, match=r"atlas-2-ct\.nii\.gz is missing"):
        load_model(tmp_path / "atlas", torch.device("cpu"))


def test_staple_trusts_those_who_agree_over_a_vote():
    truth = np.zeros((20, 30, 30), bool)
    truth[5:15, 8:22, 8:22] = True
    random = np.random.default_rng(0)
    masks = [truth ^ (random.random(truth.shape) < error) for error in (0.01, 0.01, 0.35, 0.35, 0.35)]
    assert dice(staple(masks) > 0.5, truth) > 0.9 > dice(np.mean(masks, axis=0) > 0.5, truth)
    assert np.array_equal(staple([truth, truth]) > 0.5, truth) and not staple([truth & False]).any()
