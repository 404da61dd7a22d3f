import numpy as np
import pytest

from contournode.datasets.patient_files import PatientData
from contournode.errors import ConfigError
from contournode.evaluation.metrics import Agreement
from contournode.evaluation.scoring import Score
from contournode.evaluation.traits import traits_of
from contournode.evaluation.verdicts import Tolerances, judge, load_tolerances
from tests.ct_files import make_scan
from tests.evaluation.exports import MIDDLE, tiny_roi


def heart(dice=0.9, mda_mm=1.0, left_out=""):
    return Score("model", "patient", "Heart", Agreement(1, 1, 2, dice=dice, mda_mm=mda_mm), left_out)


@pytest.mark.parametrize("bad", [heart(dice=0.84), heart(mda_mm=4.1), heart(0, None, "it was not found")])
@pytest.mark.parametrize(
    ("within", "outside", "verdict"),
    [
        (8, 2, "pass"),
        (7, 3, "fail"),
        (79, 21, "fail"),
        (9, 0, "too few patients"),
        (0, 2, "too few patients"),
        (0, 3, "fail"),
    ],
)
def test_the_verdict(bad, within, outside, verdict):
    judgement = judge("Heart", "model", [heart(0.85, 4)] * within + [bad] * outside, Tolerances())
    assert (judgement.verdict, len(judgement.outside)) == (verdict, outside)


def test_a_file_replaces_the_limits_of_the_structures_that_it_names(tmp_path):
    (tmp_path / "limits.toml").write_text("[structures]\nLAD = { hd95_mm = 8 }\nGTVp = { dice = 0.6 }", "utf-16")
    tolerances = load_tolerances(tmp_path / "limits.toml", ["GTVp"])
    assert [tolerances.limits(name) for name in ("A_LAD", "GTVp", "Heart")] == [
        {"hd95_mm": 8},
        {"dice": 0.6},
        {"dice": 0.85, "mda_mm": 4},
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("Haert = { dice = 0.9 }", "Haert, which is no known structure"),
        ("Heart = { dice = 90 }", "structures.Heart.dice"),
        ("Heart = { mda_mm = nan }", "structures.Heart.mda_mm"),
        ("Heart = { dsc = 0.9 }", "structures.Heart.dsc"),
        ("Heart = {}", "no limit for Heart"),
        ("", "is empty"),
    ],
)
def test_a_limit_that_could_never_apply_is_refused(tmp_path, line, message):
    (tmp_path / "limits.toml").write_text(line and f"[structures]\n{line}")
    with pytest.raises(ConfigError, match=message):
        load_tolerances(tmp_path / "limits.toml", [])


@pytest.mark.parametrize(
    ("heart_hu", "agent", "contrast"),
    [(45, "Omnipaque", "no contrast"), (180, "", "contrast"), (None, "Omnipaque", "contrast"), (None, "", "unknown")],
)
def test_contrast_is_read_from_the_heart_before_the_header(tmp_path, heart_hu, agent, contrast):
    hu = np.full((6, 16, 16), heart_hu or 0)
    scan = make_scan(
        tmp_path, hu=hu, ContrastBolusAgent=agent, PatientSex="M", Manufacturer="A", ManufacturerModelName="B"
    )
    drawn = tiny_roi("Heart", MIDDLE if heart_hu else None).contours
    traits = traits_of(PatientData(scan.hu, scan.stack, {}, scan.stack, scan), drawn)
    assert traits == {"scanner": "A B", "contrast": contrast, "sex": "male"}
