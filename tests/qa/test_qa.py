"""`contournode qa`, with a stand-in that draws boxes, and once with the real models."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from contournode.anatomy.structures import structure_named
from contournode.api import Result
from contournode.errors import UnsafeScanError
from contournode.evaluation.metrics import measure
from contournode.evaluation.verdicts import Tolerances
from contournode.geometry.contours import Contour
from contournode.model.folder import BUNDLED, read_manifest, write_manifest
from contournode.phantoms.thorax import write_phantom
from contournode.qa import baseline, installation
from contournode.qa.constancy import USUAL_TOLERANCE
from contournode.results import DrawnStructure
from tests.cli.running import run
from tests.ct_files import make_stack, noise_hu, write_series
from tests.formats.shapes import square

BOX = square(1.5, 11.5)


@pytest.fixture
def boxes(tmp_path, monkeypatch, capsys):
    """Records a baseline of two scans, and gives what is drawn, for the test to change."""
    rings = {"Heart": BOX, "Esophagus": BOX, "GTV": None}

    class Boxes:
        device_name = "cpu"

        def __init__(self, _config):
            pass

        def contour(self, scan, template):
            if not rings:
                raise UnsafeScanError("It is refused.")
            drawn = [
                DrawnStructure(structure_named(name), [] if ring is None else [Contour(2, ring)], scan.stack)
                for name, ring in rings.items()
            ]
            return Result(scan.stack, drawn, "boxes", image=scan)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(baseline, "Contourer", Boxes)
    for folder in ("one", "<b>two"):
        write_series(Path(folder))
    run(capsys, "qa", "baseline", "one", "<b>two")
    return rings


def qa(capsys, *options, status=0):
    return json.loads(run(capsys, "qa", "--json", *options, status=status).out)


def verdicts(result):
    return {row["structure"]: row["verdict"] for row in result["scans"][0]["structures"]}


@pytest.mark.slow
def test_the_same_contours_pass_and_each_run_has_its_own_dated_report(boxes, capsys):
    first, second = qa(capsys), qa(capsys)
    assert (verdicts(first), first["changed"]) == ({"Heart": "pass", "Esophagus": "pass"}, [])
    assert first["report"] != second["report"] and first["made"][:10] in first["report"]
    page = Path(first["report"]).read_text()
    assert page.count("Dice ≥ 0.97") == len(first["scans"])
    assert "Signature" in page and "&lt;b&gt;two" in page and "<b>two" not in page
    assert len(list(Path("contournode-data/qa").iterdir())) == 3


@pytest.mark.slow
def test_a_shift_of_one_pixel_fails_unless_the_limits_allow_it(boxes, capsys):
    boxes["Heart"] = np.add(BOX, (0, 1))
    result = qa(capsys, status=3)
    assert verdicts(result) == {"Heart": "fail", "Esophagus": "pass"}
    assert result["scans"][0]["structures"][0]["dice"] == pytest.approx(0.9)
    assert qa(capsys, "--min-dice", 0.89)["verdict"] == "pass"
    Path("limits.toml").write_text("structures.Heart = { dice = 0.89 }")
    page = Path(qa(capsys, "--tolerances", "limits.toml")["report"]).read_text()
    assert all(words in page for words in ("Verdict: pass", "Dice ≥ 0.89", "Dice ≥ 0.97"))
    run(capsys, "qa", "baseline")
    assert [(each["baseline"]["number"], len(each["scans"])) for each in [qa(capsys)]] == [(2, 2)]
    assert Path("contournode-data/qa/baseline-1/scan-1.dcm").exists()


@pytest.mark.parametrize(("rows", "missed"), [(8, []), (15, ["hd_mm"])])
def test_the_usual_limits_allow_the_spur_that_rounding_makes_and_no_longer_one(rows, missed):
    stack = make_stack(range(0, 30, 3), rows=64, columns=64, spacing_mm=(1, 1))
    before = np.zeros(stack.shape, bool)
    before[1:9, 4:40, 4:40] = True
    (today := before.copy())[4, 40 : 40 + rows, 20] = True
    assert Tolerances(default=USUAL_TOLERANCE).missed_by("VBs", measure(before, today, stack)) == missed


@pytest.mark.slow
def test_a_lost_structure_fails_and_a_new_one_is_unknown(boxes, capsys):
    boxes["Liver"] = BOX
    assert qa(capsys, status=3)["verdict"] == "unknown"
    del boxes["Heart"]
    assert verdicts(qa(capsys, status=3)) == {"Esophagus": "pass", "Heart": "fail", "Liver": "unknown"}
    printed = run(capsys, "qa", status=3)
    assert "Heart" in printed.out and "for Heart;" in printed.err


@pytest.mark.slow
def test_a_scan_that_is_now_refused_fails_and_replaces_no_baseline(boxes, capsys):
    boxes.clear()
    assert qa(capsys, status=3)["verdict"] == "fail"
    run(capsys, "qa", "baseline", status=1)
    assert [each.name for each in Path("contournode-data/qa").iterdir() if each.is_dir()] == ["baseline-1"]


@pytest.mark.parametrize("loss", ["gone", "other images", "its baseline"])
def test_a_scan_that_cannot_be_compared_is_unknown_and_the_rest_are_tested(boxes, capsys, loss):
    Path("contournode-data/qa/baseline-1/scan-1.dcm").unlink() if loss == "its baseline" else shutil.rmtree("one")
    if loss == "other images":
        write_series(Path("one"), hu=noise_hu(make_stack()) + 1)
    assert [scan["verdict"] for scan in qa(capsys, status=3)["scans"]] == ["unknown", "pass"]


@pytest.mark.slow
@pytest.mark.parametrize("part", ["version", "weights", "config", "device", "has_fast_bfloat16", "has_fast_integers"])
def test_the_report_names_what_changed(boxes, capsys, monkeypatch, part):
    folder = Path(shutil.copytree(BUNDLED / "thoracic", "model"))
    Path("contournode.toml").write_text("contouring.thoracic_model = 'model'")
    run(capsys, "qa", "baseline")
    if part == "version":
        monkeypatch.setattr(installation, "__version__", "9.9")
    elif part == "weights":
        write_manifest(folder, read_manifest(folder).model_copy(update={"name": "other"}))
    elif part == "config":
        Path("contournode.toml").write_text("contouring = { thoracic_model = 'model', crf = 'off' }")
    elif part.startswith("has_fast"):
        has = getattr(installation, part)()
        monkeypatch.setattr(installation, part, lambda: not has)
        part = "device"
    else:
        monkeypatch.setattr(installation, "_processor", lambda _: "another")
    result = qa(capsys)
    assert [each["part"] for each in result["changed"]] == [part]
    assert f"<b>{part}</b>" in Path(result["report"]).read_text()


def test_without_a_baseline_or_with_an_unknown_rule_the_usage_is_wrong(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for arguments in (["qa"], ["qa", "baseline"], ["qa", "baseline", ".", "--rule", "absent"]):
        run(capsys, *arguments, status=2)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_real_models_repeat_themselves_and_a_changed_template_is_caught(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_phantom(Path("ct"), shape=(52, 96, 96))
    toml = """
    rules = [{{ name = "ours", template = "own" }}]
    templates.own.structures = ["Heart", {{ name = "Heart_PRV", source = "Heart", margin_mm = {} }}]
    """
    Path("contournode.toml").write_text(toml.format(5))
    run(capsys, "qa", "baseline", "ct", "--rule", "ours")
    Path("contournode.toml").write_text(toml.format(10))
    result = qa(capsys, status=3)
    assert verdicts(result) == {"Heart": "pass", "Heart_PRV": "fail"}
    assert [(each["part"], each["item"]) for each in result["changed"]] == [("config", "template own")]
