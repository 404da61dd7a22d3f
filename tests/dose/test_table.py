import csv
import json
import stat
import subprocess
import sys
from math import dist
from xml.etree import ElementTree

import numpy as np
import pytest
from pydicom import dcmread
from scipy.spatial.transform import Rotation

from contournode.anatomy.catalogue import CATALOGUE
from contournode.dose.chart import curve_colors
from contournode.dose.grids import read_dose
from contournode.dose.request import dose_table
from contournode.dose.wording import as_report, metrics_text
from contournode.errors import ConfigError, ContournodeError
from tests.cli.running import run
from tests.dose.files import box, circle, write_dose, write_structures
from tests.needs import shared_data


@pytest.fixture
def measure(tmp_path):
    def measured(rois, metrics="Mean[Gy]", *, gy=lambda x, y, z: 30 + x, prescription_gy=None, **grid):
        dose = read_dose(write_dose(tmp_path / "dose.dcm", gy, **grid))
        path = write_structures(tmp_path / "set.dcm", rois)
        return dose_table(path, dose, metrics, prescription_gy=prescription_gy)

    return measured


@pytest.mark.slow
def test_the_analytical_set_of_nelms_and_others():
    folder, misses = shared_data("dose/analytical"), []
    metrics = ["Mean[Gy]", "D99%[Gy]", "D95%[Gy]", "D5%[Gy]", "D1%[Gy]", "D0.03cc[Gy]"]
    cases = list(csv.DictReader((folder / "expected.csv").read_text().splitlines()))
    for case in cases:
        table = dose_table(folder / "structures" / case["structures"], folder / "doses" / case["dose"], metrics)
        [row] = table.as_json()
        misses += [
            (case["structures"], name)
            for name in ("volume_ml", *metrics)
            if abs(row[name] / float(case[name]) - 1) > 0.03
        ]
    assert len(cases) == 60
    assert len(misses) <= 12, misses


def test_every_kind_of_metric_on_a_box_in_a_gradient(measure):
    right = {
        "Mean[Gy]": 30,
        "Min[Gy]": 20,
        "max[cGy]": 4000,
        "D95%[Gy]": 21,
        "D100%[Gy]": 20,
        "D0%[Gy]": 40,
        "D0.03cc[Gy]": 39.85,
        "D50%[%]": 60,
        "DC10%[Gy]": 22,
        "DC1cc[Gy]": 25,
        "V35Gy[%]": 25,
        "V3500cGy[cc]": 1,
        "V70%[%]": 25,
        "V0Gy[%]": 100,
        "V41Gy[cc]": 0,
        "CV35Gy[cc]": 3,
    }
    row = measure({"Box": box()}, [*right, "D5cc[Gy]"], prescription_gy=50)["Box"]
    assert row.volume_ml == pytest.approx(4)
    assert {name: row.values[name] for name in right} == pytest.approx(right, rel=0.005)
    assert row.values["D5cc[Gy]"] is None
    assert row.notes == ("It is too small for D5cc[Gy].",)


def test_no_two_curves_share_a_colour(measure):
    table = measure({"One": box(), "Two": box(), "Three": box()})
    assert len({row.structure.color for row in table.rows}) == 1
    assert len({line["color"] for line in as_report(table)["curves"]["lines"]}) == 3


def test_a_curve_keeps_its_structures_colour_unless_an_earlier_one_looks_the_same():
    colors = curve_colors({"PTV": (255, 0, 0), "Heart": (250, 5, 0), "Cord": (0, 255, 255)})
    assert (colors["PTV"], colors["Cord"]) == ("#cc0000", "#00cccc")
    assert all(dist(bytes.fromhex(colors["Heart"][1:]), other) > 100 for other in ((204, 0, 0), (0, 204, 204)))
    assert len(set(curve_colors({str(number): (255, 0, 0) for number in range(150)}).values())) == 150


def test_a_plateau_counts_for_its_own_dose(measure):
    values = measure({"Box": box()}, "V20Gy[%],V20.1Gy[%],D50%[Gy]", gy=20)["Box"].values
    assert list(values.values()) == pytest.approx([100, 0, 20])


@pytest.mark.parametrize("metric", ["V20", "Dmean", "D150%[Gy]", "V20Gy[Gy]", "V95%[%]", "D0,03cc[Gy]", ""])
def test_a_metric_that_cannot_be_measured_is_a_usage_error(measure, metric):
    with pytest.raises(ConfigError):
        measure({"Box": box()}, metric)


def test_a_slanting_4_mm_tube_whose_contours_do_not_overlap_in_a_5_mm_grid(measure):
    tube = [circle(2, z, (1.3, 1.5 * z)) for z in range(-12, 13, 3)]
    row = measure({"LAD": tube}, "Mean[Gy],V32.3Gy[%]", spacing_mm=(5, 5))["LAD"]
    assert row.volume_ml == pytest.approx(np.pi * 4 * 27 / 1000, rel=0.003)
    assert row.values == pytest.approx({"Mean[Gy]": 31.3, "V32.3Gy[%]": 19.55}, abs=0.2)
    assert row.width_mm == pytest.approx(4, abs=0.05)
    assert row.shift_mm == CATALOGUE["A_LAD"].position_error_mm
    assert row.ranges["Mean[Gy]"] == pytest.approx((31.3 - row.shift_mm, 31.3 + row.shift_mm), abs=0.02)


def test_only_coronaries_valves_and_nodes_have_ranges_and_none_that_leave_the_grid(measure):
    table = measure({"Heart": box(), "Valve_Mitral": box(), "Node_SA": box(x=(25, 29.9))})
    assert [bool(row.ranges) for row in table.rows] == [False, True, False]
    text = metrics_text(table)
    assert [len(row[-1]) for row in text["cell_parts"]] == [1, 2, 1]
    assert text["rows"][1][-1] == " ".join(text["cell_parts"][1][-1])
    assert "ranges are unknown" in table["Node_SA"].notes[0]


def test_the_hottest_corner_of_a_large_organ(measure):
    organ = box((-100, 100), (-100, 100), range(-99, 100, 2))
    grid = {"shape": (23, 23), "spacing_mm": (10, 10), "heights_mm": range(-110, 111, 10)}
    row = measure({"Lung": organ}, "D0.03cc[Gy]", gy=lambda x, y, z: np.maximum(0, (x + y + z) - 210), **grid)["Lung"]
    assert row.values["D0.03cc[Gy]"] == pytest.approx(90 - np.cbrt(6 * 30), abs=0.3)


@pytest.mark.parametrize(
    ("heights", "length"),
    [
        ((-20, -18, -16, 10, 12, 14), 12),  # two pieces
        ((-20, -18, -16, -14, -12, -6, 0, 6), 30),  # thicker slices
        ((-20, -18, -16, 0), 8),
        ((4, 0, 2), 6),
    ],
)
def test_slabs_without_a_ct(measure, heights, length):
    assert measure({"A": box(z=heights)})["A"].volume_ml == pytest.approx(0.4 * length)


def test_other_rois_give_the_pitch_but_do_not_thin_one_on_coarser_planes(measure):
    rois = {"Fine": box(z=range(-12, 13)), "One": box(z=[0]), "Two": box(z=[0, 5]), "Coarse": box(z=range(-9, 10, 3))}
    table = measure(rois)
    assert [row.volume_ml / 0.4 for row in table.rows] == pytest.approx([25, 1, 2, 21])
    assert [bool(row.notes) for row in table.rows] == [False, False, False, True]
    alone = measure({"One": box(z=[0]), "Placeholder": []})
    assert (alone["One"].volume_ml, alone["One"].values, alone.empty) == (None, {"Mean[Gy]": None}, ("Placeholder",))


def test_holes_repeats_and_tilted_planes(measure):
    turn = Rotation.from_euler("xy", (20, 10), degrees=True)
    rois = {"Ring": box() + box((0, 8), (-5, 5)), "Twice": box() + box(), "Tilted": list(map(turn.apply, box((0, 20))))}
    table = measure(rois)
    assert [row.volume_ml for row in table.rows] == pytest.approx([3.2, 4, 4], rel=0.005)
    means = [row.values["Mean[Gy]"] for row in table.rows]
    assert means == pytest.approx([29, 30, 30 + turn.apply([10, 0, 0])[0]], abs=0.03)


def test_a_speck_beside_the_last_slice_takes_no_volume_from_the_organ(measure):
    row = measure({"A": [*box(), circle(0.3, 6, (25, 0))]}, "V50Gy[cc]")["A"]
    assert row.values["V50Gy[cc]"] == pytest.approx(np.pi * 0.09 * 2 / 1000, abs=3e-4)


def test_dose_outside_the_grid_is_unknown(measure):
    table = measure({"Half": box(x=(20, 40)), "Away": box(x=(50, 70)), "Grazing": box(x=(-20, 30.1))}, gy=10)
    half, away, grazing = table.as_json()
    assert (half["Mean[Gy]"], half["volume_ml"], half["in_grid"]) == (None, 4, {"Mean[Gy]": 10})
    assert half["outside_grid_percent"] == pytest.approx(50, abs=0.3)
    assert (away["Mean[Gy]"], away["in_grid"], away["outside_grid_percent"]) == (None, None, 100)
    assert grazing["Mean[Gy]"] == 10
    assert all("outside the dose grid" in row["notes"][0] for row in (half, away, grazing))


def test_another_frame_of_reference_is_refused(measure):
    with pytest.raises(ContournodeError, match="another frame of reference"):
        measure({"Box": box()}, FrameOfReferenceUID="1.9")


def test_one_roi_on_an_mr_is_left_out_and_named(tmp_path):
    stored = dcmread(path := write_structures(tmp_path / "set.dcm", {"GTV_MR": box(), "Box": box()}))
    stored.StructureSetROISequence[0].ReferencedFrameOfReferenceUID = "1.9"
    stored.save_as(path)
    [row] = dose_table(path, write_dose(tmp_path / "dose.dcm", 10), "Mean[Gy]").as_json()
    assert (row["structure"], row["Mean[Gy]"]) == ("Box", 10) and "GTV_MR" in row["notes"][0]


def test_the_command_prints_and_writes_a_private_report_in_which_text_stays_text(tmp_path, capsys):
    structures = write_structures(tmp_path / "s", {"=1+<b>\x1b": box(), "Half": box(x=(20, 40))})
    dose, out = write_dose(tmp_path / "d", 30), tmp_path / "report"
    options = ("--metrics", "Mean[Gy], V36Gy[%]", "--alpha-beta", 3, "--fractions", 10)
    printed = run(capsys, "dose", structures, dose, *options, "-o", out).out
    assert "EQD2 (10 fractions, alpha/beta 3 Gy)" in printed
    assert "36.00*" in printed
    assert "\x1b" not in printed
    first, second = csv.DictReader((out / "dose.csv").read_text("utf-8-sig").splitlines())
    assert (first["structure"], first["Mean[Gy]"], first["V36Gy[%]"]) == ("'=1+<b>\\x1b", "36.0", "100.0")
    assert (second["Mean[Gy]"], second["Mean[Gy] in grid"]) == ("", "36.0")
    assert "<b>" not in (out / "report.html").read_text()
    assert len(ElementTree.parse(out / "dvh.svg").findall(".//{*}polyline")) == 2
    start = next(csv.DictReader((out / "dvh.csv").read_text("utf-8-sig").splitlines()))
    assert float(start["Half [%]"]) == pytest.approx(50, abs=0.3)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (out, *out.iterdir())} == {0o700, 0o600}
    assert "--alpha-beta" in run(capsys, "dose", structures, dose, "--fractions", 5, status=2).err
    assert "not an RTDOSE" in run(capsys, "dose", dose, structures, status=1).err


@pytest.mark.slow
def test_the_command_runs_without_torch(tmp_path):
    files = write_structures(tmp_path / "s", {"Box": box()}), write_dose(tmp_path / "d")
    code = "import sys; sys.modules['torch'] = None; from contournode.cli.main import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "dose", *files, "--json"], capture_output=True, check=True)
    assert json.loads(done.stdout)[0]["Mean[Gy]"] == pytest.approx(30, abs=0.01)
