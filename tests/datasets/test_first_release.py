"""A data set as release 0.1.0 wrote it, from the export below, after its synonym list was edited."""

import json
from pathlib import Path

import numpy as np
import pytest

from contournode.datasets.index import read_index
from tests.datasets.test_dataset import GRID, label_values
from tests.evaluation.exports import LEFT, MIDDLE, RIGHT, run, tiny_hu, write_nifti, write_patient

STORED = Path(__file__).parent / "first_release"


def write_export(folder):
    for seed, name in enumerate("AB"):
        rois = {"Lt Lung": LEFT, "Heart": MIDDLE, "Thyroid": RIGHT, "Cord": RIGHT, "Aorta": MIDDLE}
        for number, image in enumerate(write_patient(folder / name, name, seed, rois).images):
            (folder / name / "ct" / f"{image.sop_instance_uid}.dcm").rename(folder / name / "ct" / f"{number}.dcm")
    write_nifti(folder / "C" / "ct.nii.gz", tiny_hu(2), GRID, "RAS")
    write_nifti(folder / "C" / "labels.nii.gz", label_values(), GRID)


@pytest.fixture
def stored(tmp_path):
    write_export(tmp_path / "export")
    (tmp_path / "set").mkdir()
    for path in STORED.iterdir():
        (tmp_path / "set" / path.name).write_text(path.read_text().replace("/EXPORT", str(tmp_path / "export")))
    return tmp_path / "set"


@pytest.mark.slow
def test_it_is_read_and_evaluated(stored, tmp_path, capsys):
    for seed, patient in enumerate(read_index(stored).patients):
        data = patient.read()
        assert np.array_equal(np.sort(data.hu, axis=None), np.sort(tiny_hu(seed), axis=None))
        assert np.array_equal(data.masks["Lung_L"], label_values() == 1)
    run(capsys, "evaluate", stored, "-o", tmp_path / "report", "--model", "thoracic")
    scores = json.loads((tmp_path / "report" / "results.json").read_text())["scores"]
    assert [(row["patient"], row["structure"]) for row in scores] == [("A", "Lung_L"), ("A", "Heart")]


def test_made_again_it_keeps_its_split_and_its_names_and_gains_new_structures(stored, tmp_path, capsys):
    before = read_index(stored)
    run(capsys, "dataset", tmp_path / "export", "-o", stored, "--labels", "1=Lung_L")
    after = read_index(stored)
    assert [(p.identity, p.split) for p in after.patients] == [(p.identity, p.split) for p in before.patients]
    assert before.structures == ("Lung_L", "Heart", "Thyroid")  # "Cord" was taken off the list
    assert after.structures == ("Lung_L", "Heart", "A_Aorta", "Thyroid")
    assert after.open_ended == ("A_Aorta",)
