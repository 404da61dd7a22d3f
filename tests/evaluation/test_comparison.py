import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from contournode.anatomy.structures import Structure
from contournode.evaluation.comparison import compare_structure_sets
from contournode.formats.dicom.rtstruct_writer import write_rtstruct
from contournode.geometry.contours import Contour, Roi
from tests.cli.running import run
from tests.ct_files import make_scan
from tests.formats.shapes import square

WHOLE, SHIFTED = square(1.5, 11.5), np.add(square(1.5, 11.5), (0, 2))


@pytest.fixture
def scan(tmp_path):
    return make_scan(tmp_path / "ct")


@pytest.fixture
def pair(tmp_path, scan):
    def save(reference, test):
        paths = tmp_path / "reference.dcm", tmp_path / "test.dcm"
        for path, rings in zip(paths, (reference, test), strict=True):
            rois = [
                Roi(Structure(name, name, "", (0, 0, 0)), [] if ring is None else [Contour(2, ring)])
                for name, ring in rings.items()
            ]
            write_rtstruct(path, scan, rois, model_version="1")
        return paths

    return save


def run_compare(paths, *options):
    command = [Path(sys.executable).with_name("contournode"), "compare", *paths, "--ct", paths[0].with_name("ct")]
    return subprocess.run([*command, *options], capture_output=True, text=True)


def test_names_are_matched_through_the_vocabulary_and_never_across_sides(scan, pair):
    paths = pair(
        {"Lt Lung": WHOLE, "Lung-Right": WHOLE, "gtv": WHOLE, "Heart": None, "Esophagus": WHOLE},
        {"Lung_L": SHIFTED, "Lung": WHOLE, "GTV": WHOLE, "Heart": WHOLE, "Esophagus": None},
    )
    comparison = compare_structure_sets(*paths, scan)
    dice = {name: agreement.dice for name, agreement in comparison.agreements.items()}
    assert dice == {"Lung_L": pytest.approx(0.8), "gtv": 1, "Esophagus": 0}
    assert (comparison.only_in_reference, comparison.only_in_test) == (("Lung-Right",), ("Lung", "Heart"))


def test_of_two_rois_that_mean_the_same_the_standard_name_is_scored(scan, pair):
    comparison = compare_structure_sets(*pair({"SpinalCord": WHOLE, "Cord": SHIFTED}, {"Spinal-Cord": WHOLE}), scan)
    assert comparison.agreements["SpinalCord"].dice == 1
    assert comparison.only_in_reference == ("Cord",)


@pytest.mark.slow
def test_the_command_prints_json_or_a_table(pair):
    paths = pair({"Heart": WHOLE, "Cord": WHOLE, "GTV": WHOLE}, {"Heart": SHIFTED, "SpinalCord": None})
    done = run_compare(paths, "--json")
    heart, cord = json.loads(done.stdout)
    assert (heart["structure"], heart["dice"], heart["shift_x_mm"]) == ("Heart", pytest.approx(0.8), pytest.approx(2))
    assert (cord["dice"], cord["hd95_mm"], cord["mda_mm"]) == (0, None, None)
    assert done.stderr == "Only in the reference: GTV\n"
    assert run_compare(paths).stdout.splitlines()[2].split()[:4] == ["SpinalCord", "0.000", "0.000", "-"]


@pytest.mark.parametrize(
    ("options", "verdicts"),
    [
        (["--min-dice", 0.79], ["pass", "pass"]),
        (["--min-dice", 0.81], ["fail", "pass"]),
        (["--min-dice", 0.79, "--max-hd", 1.9], ["fail", "pass"]),
        (["--tolerances", "limits.toml"], ["pass", "pass"]),
        (["--tolerances", "limits.toml", "--min-dice", 1], ["pass", "pass"]),
        (["--tolerances", "default"], ["fail", "pass"]),
    ],
)
def test_limits_give_each_structure_a_verdict_and_the_exit_status(pair, capsys, monkeypatch, options, verdicts):
    paths = pair({"Heart": WHOLE, "Cord": WHOLE}, {"Heart": SHIFTED, "SpinalCord": WHOLE, "Liver": WHOLE})
    monkeypatch.chdir(paths[0].parent)
    Path("limits.toml").write_text("default = { dice = 0.99 }\nstructures.heart = { hd_mm = 2.1 }")
    said = run(capsys, "compare", *paths, "--ct", "ct", "--json", *options, status=3 * ("fail" in verdicts))
    assert [row["verdict"] for row in json.loads(said.out)] == verdicts


def test_with_limits_a_structure_that_the_test_lacks_or_left_empty_fails(pair, capsys):
    paths = pair({"Heart": WHOLE, "Cord": WHOLE, "GTV": WHOLE}, {"Heart": WHOLE, "SpinalCord": None})
    said = run(capsys, "compare", *paths, "--ct", paths[0].with_name("ct"), "--max-hd95", 5, status=3)
    assert [line.split()[-1] for line in said.out.splitlines()[1:]] == ["pass", "fail", "fail"]


@pytest.mark.slow
def test_the_command_fails_when_nothing_can_be_scored(pair):
    done = run_compare(pair({"GTV": WHOLE}, {"Heart": WHOLE}))
    assert (done.returncode, done.stdout) == (1, "")
    assert "no drawn structure in common" in done.stderr
