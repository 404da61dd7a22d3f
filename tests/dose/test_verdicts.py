"""Above all, nothing is met that cannot be shown to be. Unless a test says otherwise, the dose is 30 Gy + x."""

import csv
import json
from dataclasses import replace

import numpy as np
import pytest
from pydicom import dcmread

from contournode.dose.caveats import Caveat, CaveatKind
from contournode.dose.grids import read_dose
from contournode.dose.outlines import cut_as_before, read_structures
from contournode.dose.protocol import read_protocol
from contournode.dose.request import DoseRequest
from contournode.errors import ConfigError
from tests.cli.running import run
from tests.dose.files import box, circle, item, write_dose, write_plan, write_structures
from tests.needs import shared_data

LEFT, RIGHT = box(x=(0, 20)), box(x=(-20, 0))
BODY = box((-29, 29), (-24, 24), range(-20, 21, 2))


def write_protocol(folder, *rows):
    (folder / "protocol.csv").write_text("\n".join(["structure,metric,aim,limit,fractions,alpha/beta", *rows]))
    return folder / "protocol.csv"


@pytest.fixture
def check(tmp_path):
    """Each row's value and verdict, or for an unknown one its reason."""

    def checked(rois, *rows, gy=lambda x, y, z: 30 + x, groups=((30, (1,)),), grid=None, **options):
        files = [write_dose(tmp_path / "dose.dcm", gy, **grid or {})]
        files += [write_plan(tmp_path / "plan.dcm", groups)] if groups else []
        request = DoseRequest((), read_protocol(write_protocol(tmp_path, *rows)), **options)
        checked.table = request.measure(write_structures(tmp_path / "set.dcm", rois), read_dose(files))
        assert all((each.verdict == "unknown") == bool(each.reason) for each in checked.table.checks)
        return [each.reason or (round(each.value, 1), each.verdict) for each in checked.table.checks]

    return checked


def test_aims_and_limits_in_both_directions_and_any_unit(check):
    rows = {
        "Heart,Mean[Gy],<=31,<=32": (30, "met"),
        "Heart,Mean[Gy],<=29,<=32": (30, "variation"),
        "Heart,Mean[Gy],<=29,": (30, "variation"),
        "Heart,Mean[Gy],<=28,<=29": (30, "failed"),
        "Heart,Max[cGy],,<=3900": (4000, "failed"),
        "Heart,Max[%],,<=81": (80, "met"),
        "Heart,CV35Gy[cc],>=3.5,>=2.5": (3, "variation"),
        "Heart,CV35Gy[cc],,>=3.1": (3, "failed"),
        "Heart,D5cc[Gy],,<=50": CaveatKind.TOO_SMALL,
    }
    assert check({"Heart": box()}, *rows, prescription_gy=50) == list(rows.values())
    assert check({"Heart": box()}, "Heart,Max[%],,<=105") == [CaveatKind.NO_PRESCRIPTION]


def test_a_value_at_its_limit_is_compared_unrounded_and_shown_on_its_side(check, tmp_path, capsys):
    rows = "A,Max[Gy],,<=45.3", "A,Max[cGy],,<=4530", "A,Max[Gy],,<45.3", "A,Min[Gy],,>=45.3", "A,Mean[Gy],,<=45.298"
    assert [verdict for _, verdict in check({"A": box()}, *rows, gy=45.3)] == ["met", "met", "failed", "met", "failed"]
    check({"A": box()}, "A,Mean[Gy],,<=20", gy=20.002)
    files = (tmp_path / name for name in ("set.dcm", "dose.dcm"))
    assert "20.002 " in run(capsys, "dose", *files, "--protocol", tmp_path / "protocol.csv", status=3).out


@pytest.mark.parametrize(
    ("rois", "name", "right"),
    [
        ({"Lt Lung": LEFT, "lung right": RIGHT}, "Lung_L", 40),
        ({"Lt Lung": LEFT, "lung right": RIGHT}, "Lungs", 30),
        ({"Lung_L": box(x=(-10, 20)), "Lung_R": RIGHT}, "Lungs", 30),  # an overlap counts once
        ({"Total lung": LEFT, "Lung_L": RIGHT}, "Lungs", 40),
        ({"Lung_L": LEFT, "Lung_R": RIGHT, "GTVp": box(x=(10, 20)), "GTV-2": box(x=(0, 10))}, "Lungs-GTV", 20),
        ({"Lung-Left": LEFT, "GTV-1": box(x=(10, 20)), "GTV-2": LEFT}, "Lung-Left - GTV-1", 35),
        ({"Lung_L": LEFT, "Lung_R": RIGHT, "Lungs-GTV": [], "GTV": LEFT}, "Lungs-GTV", 20),
        ({"Lung_L": LEFT, "Lung_R": RIGHT, "Lungs-GTV_auto": LEFT, "GTV": LEFT}, "Lungs-GTV", 20),
        ({"Lung_L": LEFT, "Lung_R": RIGHT, "Lungs - GTV": LEFT, "GTV": LEFT}, "Lungs-GTV", 40),
        ({"Total Lung - GTV": LEFT}, "Lungs-GTV", 40),
        ({"Lungs minus GTV": LEFT, "Lungs-PTV": RIGHT}, "Lungs-GTV", 40),
        ({"Lungs-PTV": LEFT, "Lung-GTV": LEFT}, "Lungs-GTV", CaveatKind.MISSING),
        ({"Lung L": LEFT, "Lung R": RIGHT, "Lungs_auto": LEFT}, "Lungs", 30),
        ({"PTV": box(x=(0, 20)), "GTV": box(x=(0, 10)), "PTV_GTV": RIGHT}, "PTV-GTV", 45),
        ({"A": LEFT, "B": box(x=(10, 25), z=np.arange(-8.3, 9, 1.1))}, "A-B", 35),
        ({"A": LEFT, "B": RIGHT}, "A + B", 30),
        ({"Oesophagus": LEFT, "Esophagus_auto": RIGHT}, "Esophagus", 40),
        ({"Heart": [], "Heart_auto": RIGHT}, "Heart", 20),
        ({"SpinalCanal": LEFT, "Cord": RIGHT}, "SpinalCord", 20),
        ({"SpinalCanal": LEFT}, "SpinalCord", 40),
        ({"PTV_60": LEFT}, "PTV", 40),
        ({"SpinalCord": LEFT}, "SpinalCanal", CaveatKind.MISSING),
        ({"Lung": LEFT, "Lung_R": RIGHT}, "Lung_L", CaveatKind.MISSING),
        ({"Lung_R": RIGHT}, "Lungs", CaveatKind.MISSING),
        ({"Lung_L": LEFT, "Lung_R": RIGHT}, "Lungs-GTV", CaveatKind.MISSING),
        ({"Lung_L": LEFT, "Lung_R": RIGHT, "GTV": LEFT}, "Lungs-GTV-2", CaveatKind.MISSING),
        ({"Heart_PRV": LEFT}, "Heart", CaveatKind.MISSING),
        ({"Heart": LEFT}, "Heart+5", CaveatKind.MISSING),
        ({"Lung_L": LEFT, "Lung_R": RIGHT, "GTV": []}, "Lungs-GTV", CaveatKind.EMPTY),
        ({"Heart": [], "A": LEFT}, "Heart", CaveatKind.EMPTY),
        ({"A": LEFT, "B": LEFT}, "A-B", CaveatKind.EMPTY),
        ({"Cord": LEFT, "Spinal cord": RIGHT}, "SpinalCord", CaveatKind.AMBIGUOUS),
        ({"Heart": RIGHT, "Heart (2)": LEFT}, "Heart", CaveatKind.AMBIGUOUS),
        ({"PTV_60": LEFT, "PTV_54": RIGHT}, "PTV", CaveatKind.AMBIGUOUS),
    ],
)
def test_structures_are_matched_and_built_only_where_there_is_no_doubt(check, rois, name, right):
    assert check(rois, f"{name},Mean[Gy],,<=99") == [right if isinstance(right, CaveatKind) else (right, "met")]


def test_swapped_sides_are_pointed_out(check):
    check({"Lung_L": RIGHT, "Lung_R": LEFT}, "Lung_L,Mean[Gy],,<=99")
    assert [each.kind for each in check.table.checks[0].caveats] == [CaveatKind.SIDES_SWAPPED]


def test_an_organ_that_the_scan_cuts_is_judged_only_by_what_the_rest_cannot_change(check):
    rois = {"Body": BODY, "Liver": box(z=range(-20, 1, 2)), "Heart": box(), "GTV": box()}
    rows = {
        "Liver,Mean[Gy],,<=99": CaveatKind.CUT,
        "Liver-GTV,Mean[Gy],,<=99": CaveatKind.CUT,
        "Liver,Mean[Gy],,<=1": CaveatKind.CUT,
        "Liver,V29Gy[%],,<=99": CaveatKind.CUT,
        "Liver,D50%[Gy],,<=99": CaveatKind.CUT,
        "Liver,Min[Gy],,>=1": CaveatKind.CUT,
        "Liver,CV40Gy[cc],,>=20": CaveatKind.CUT,
        "Liver,CV40Gy[cc],,<=20": CaveatKind.CUT,
        "Liver,V5Gy[cc],,<=20": CaveatKind.CUT_IN_DOSE,
        "Liver,CV40Gy[cc],,>=5": (8.8, "met"),
        "Liver,V26Gy[cc],,<=5": (2, "met"),
        "Liver,Max[Gy],,<=32": (31, "met"),
        "Liver,Max[Gy],,<=30": (31, "failed"),
        "Heart,Mean[Gy],,<=99": (30, "met"),
    }
    assert check(rois, *rows, gy=lambda x, y, z: 30 + z) == list(rows.values())


def test_without_a_body_a_lung_that_ends_bluntly_is_cut_and_a_cord_with_a_gap_is_not_whole(check):
    def ball(heights):
        return [circle(np.sqrt(400 - z * z), z) for z in heights]

    rois = {
        "Lung_L": ball(range(-19, 20, 2)),
        "Lung_R": ball(range(-19, 4, 2)),
        "Cord": box(z=(-20, -18, -16, 10, 12, 14)),
        "Heart": [*box(), circle(1, 20)],
    }
    rows = [f"{name},Mean[Gy],,<=99" for name in ("Lung_L", "Lungs", "Heart")] + [
        "Cord,Max[Gy],,<=99",
        "Cord,Max[Gy],,<=9",
    ]
    assert check(rois, *rows, gy=10) == [(10, "met"), CaveatKind.CUT, (10, "met"), CaveatKind.GAPS, (10, "failed")]


def test_our_own_mark_of_a_cut_organ_is_read_from_its_codes(tmp_path):
    stored = dcmread(path := write_structures(tmp_path / "set.dcm", {"Liver": box(), "Heart": box()}))
    stored.StructureSetROISequence[0].DerivationCodeSequence = [
        item(CodeValue="cut", CodingSchemeDesignator="99CONTOURNODE")
    ]
    stored.save_as(path)
    assert [own.is_cut for own in read_structures(path)] == [True, False]


def test_an_organ_is_still_cut_after_a_planning_system_has_dropped_the_mark(tmp_path):
    ours = read_structures(write_structures(tmp_path / "a.dcm", {"Breast_L": box(), "Cord": box(), "Heart": box()}))
    ours = [replace(own, caveats=(Caveat(CaveatKind.CUT),) * (own.name != "Heart")) for own in ours]
    edited = {"Left breast": box(x=(-9, 9)), "Cord": box(z=range(-4, 30, 2)), "Heart": box()}
    corrected = read_structures(write_structures(tmp_path / "b.dcm", edited))
    assert [own.is_cut for own in cut_as_before(corrected, ours)] == [True, False, False]
    ours = read_structures(write_structures(tmp_path / "a.dcm", {"Body": BODY, "Esophagus": box(z=range(-10, 21, 2))}))
    for top_mm, is_cut in ((18, True), (10, False)):  # the second was trimmed to its true end
        edited = write_structures(tmp_path / "b.dcm", {"Esophagus": box(z=range(-10, top_mm + 1, 2))})
        assert cut_as_before(read_structures(edited), ours)[0].is_cut == is_cut


def test_a_grid_that_misses_part_of_a_structure_can_fail_it_but_never_pass_it(check):
    rows = "Half,Max[Gy],,<=99", "Half,CV99Gy[cc],,>=1", "Half,Mean[Gy],,<=5", "Half,Max[Gy],,<=5", "Away,Max[Gy],,<=99"
    assert check({"Half": box(x=(20, 40)), "Away": box(x=(50, 70))}, *rows, gy=10) == [
        *[CaveatKind.PARTLY_OUTSIDE_GRID] * 3,
        (10, "failed"),
        CaveatKind.OUTSIDE_GRID,
    ]


def test_the_hottest_voxel_inside_a_large_organ_is_its_maximum(check):
    organ = box((-100, 100), (-100, 100), range(-20, 21, 2))
    grid = {"shape": (111, 111), "spacing_mm": (2, 2), "heights_mm": range(-24, 25, 2)}
    peak = lambda x, y, z: 10 + 40 * ((x == 14) & (y == 8) & (z == 2))  # noqa: E731
    assert check({"Lung": organ}, "Lung,Max[Gy],,<=49", gy=peak, grid=grid) == [(50, "failed")]
    assert check({"Lung": organ}, "Lung,Max[EQD2Gy],,<=46,,3", gy=peak, grid=grid) == [(46.7, "failed")]


@pytest.mark.parametrize(
    ("groups", "stated", "right"),
    [
        (((5, (1,)),), None, (30, "met")),
        (((4, (1,)),), None, CaveatKind.OTHER_FRACTIONS),
        (((30, (1,)),), 5, CaveatKind.OTHER_FRACTIONS),
        (((5, (1,)),), 30, CaveatKind.OTHER_FRACTIONS),
        ((), None, CaveatKind.FRACTIONS_UNKNOWN),
        ((), 5, (30, "met")),
        (((5, (1,)), (5, (2,))), None, CaveatKind.FRACTION_GROUPS),
        (((5, (1,)), (5, (2,))), 5, (30, "met")),
        (((25, (1,)), (5, (2,))), 5, CaveatKind.FRACTION_GROUPS),
    ],
)
def test_a_limit_holds_only_for_its_fractions(check, groups, stated, right):
    found = check({"A": box()}, "A,Mean[Gy],,<=99,5", "A,Mean[Gy],,<=99", groups=groups, fractions=stated)
    assert found == [right, (30, "met")]


@pytest.mark.parametrize(
    ("grid", "groups"),
    [
        ({"summation": "BEAM", "group": 1, "beams": (1,)}, ((30, (1, 2)),)),
        ({"summation": "BEAM", "group": 1, "beams": (1,)}, ()),
        ({"summation": "FRACTION_SESSION", "group": 1}, ((30, (1,)),)),
        ({"DoseType": "EFFECTIVE"}, ((30, (1,)),)),
    ],
)
def test_what_may_not_be_the_physical_dose_of_a_course_meets_nothing(check, grid, groups):
    assert check({"A": box()}, "A,Mean[Gy],,<=99", grid=grid, groups=groups) == [CaveatKind.PART_OF_COURSE]


def test_a_dose_marked_fraction_is_a_course_only_if_it_is_as_large_as_one(check):
    def verdict(gy, group=1, groups=(), **options):
        grid = {"summation": "FRACTION", "group": group}
        return check({"A": box()}, "A,Mean[Gy],,<=99", gy=gy, grid=grid, groups=groups, **options)[0]

    assert [verdict(60), verdict(26, prescription_gy=26)] == [(60, "met"), (26, "met")]
    doubted = verdict(2), verdict(2, groups=((30, (1,)),)), verdict(60, group=2), verdict(34, prescription_gy=60)
    assert set(doubted) == {CaveatKind.PART_OF_COURSE}


def test_a_limit_in_gy_is_physical_and_one_in_eqd2gy_is_not(check):
    rows = "A,Mean[Gy],,<=25,30", "A,Mean[Gy],,<=25", "A,Mean[EQD2Gy],,<=25", "A,Mean[EQD2Gy],,<=25,,10"
    assert check({"A": box()}, *rows, gy=30, alpha_beta_gy=3) == [
        *[(30, "failed")] * 2,
        (24, "met"),
        (27.5, "failed"),
    ]
    assert check({"A": box()}, rows[2], gy=30) == [CaveatKind.NO_EQD2]
    in_five = {"gy": 30, "groups": ((5, (1,)),), "alpha_beta_gy": 3}  # which is 54 Gy in EQD2
    found = check({"A": box()}, "A,Mean[Gy],,<=40", "A,Mean[Gy],,<=40,5", **in_five)
    assert found == [CaveatKind.PHYSICAL_OR_EQD2, (30, "met")]


def test_a_small_structure_says_when_its_range_reaches_past_the_limit(check):
    artery = {"LAD": [circle(2, z) for z in range(-12, 13, 3)]}
    found = check(artery, "A_LAD,Mean[Gy],,<=30.5", "A_LAD,Mean[Gy],,<=29.5", "A_LAD,Mean[Gy],,<=45")
    assert [verdict for _, verdict in found] == ["met", "failed", "met"]
    assert [each["range_crosses_limit"] for each in check.table.checks_as_json()] == [True, True, False]


@pytest.mark.slow
def test_conformity_of_a_sphere_in_a_dose_that_falls_with_distance(check):
    """50 Gy reaches 12 mm from the centre, and 25 Gy 22 mm. At 20 mm from the 10 mm sphere there are 5 Gy."""
    sphere = [circle(np.sqrt(100 - z * z), z) for z in np.arange(-9.5, 10)]
    grid = {"shape": (71, 71), "spacing_mm": (1, 1), "heights_mm": range(-35, 36)}
    rows = [f"PTV,{metric},,<=99" for metric in ("CI", "R50%", "D2cm[Gy]", "D2cm[%]", "HI")]

    def cone(x, y, z):
        return np.maximum(80 - 2.5 * np.sqrt(x * x + y * y + z * z), 0)

    check({"PTV": sphere}, *rows, gy=cone, grid=grid, prescription_gy=50)
    d2, d50, d98 = (80 - 25 * np.cbrt(share) for share in (0.02, 0.5, 0.98))
    values = [each.value for each in check.table.checks]
    assert values[:2] + values[4:] == pytest.approx([1.2**3, 2.2**3, (d2 - d98) / d50], rel=0.02)
    assert values[2:4] == pytest.approx([5, 10], rel=0.1)  # which is 0.2 mm
    far = check({"PTV": sphere}, rows[2], gy=lambda x, y, z: cone(x, y, z) + 20 * (x + y > 66), grid=grid)
    assert far == [(20, "met")]
    assert check({"PTV": sphere}, *rows[1:3], gy=30, prescription_gy=50) == [CaveatKind.ISODOSE_OUTSIDE_GRID] * 2


def test_risk_models_give_their_published_figures_and_none_outside_their_range(check):
    def risks(gy, **options):
        rois = {"Heart": box(), "Lung_L": LEFT, "Lung_R": RIGHT, "GTV": box()}
        check(rois, "Heart,Mean[Gy],,<=99", gy=gy, risk=True, **options)
        return [each.reason.kind if each.reason else round(each.value, 2) for each in check.table.risks]

    assert risks(20, risk_factors=("none",)) == [2.48, CaveatKind.OUTSIDE_MODEL, 2.48, 20.59, 11.92]
    assert check.table.risks[0].interval == pytest.approx((1.58, 3.9))
    assert risks(20, risk_factors=("over-63", "smoker"))[-1] == 12.23
    assert risks(2) == [1.15, 1.36, 1.15, *[CaveatKind.OUTSIDE_MODEL] * 2]
    assert risks(10)[-1] == CaveatKind.NO_RISK_FACTORS
    assert set(risks(10, groups=((5, (1,)),))) == {CaveatKind.OTHER_FRACTIONS}
    with pytest.raises(ConfigError):
        DoseRequest(risk=True, risk_factors=("none", "smoker"))


def test_kept_samples_serve_other_metrics_and_protocols(tmp_path):
    path = write_structures(tmp_path / "set.dcm", {"Lung_L": LEFT, "Lung_R": RIGHT})
    request, kept = DoseRequest(protocol=read_protocol(write_protocol(tmp_path, "Lungs,Mean[Gy],,<=20"))), {}
    request.measure(path, read_dose(write_dose(tmp_path / "first.dcm", 10)), kept=kept)
    other = read_dose(write_dose(tmp_path / "other.dcm", 50))
    again = replace(request, metrics=("Min[Gy]",)).measure(path, other, kept=kept)
    assert [row.values["Min[Gy]"] for row in again.rows] + [again.checks[0].value] == pytest.approx([10] * 4)


def test_the_command_sums_plans_and_gives_json_and_an_exit_status(tmp_path, capsys):
    files = [write_structures(tmp_path / "set.dcm", {"Heart": box()})]
    for number, (gy, fractions) in enumerate([(50, 25), (20, 5)], 1):
        files.append(write_dose(tmp_path / f"dose{number}.dcm", gy, plans=(f"1.2.{number}",)))
        plan = {"SOPInstanceUID": f"1.2.{number}", "RTPlanLabel": f"Part{number}"}
        files.append(write_plan(tmp_path / f"plan{number}.dcm", ((fractions, (1,)),), **plan))

    def checked(*rows, status):
        options = "--protocol", write_protocol(tmp_path, *rows), "--json"
        found = json.loads(run(capsys, "dose", *files, *files[1:], "--sum", *options, status=status).out)
        return [(each["structure"], each["metric"], each["value"], each["verdict"]) for each in found]

    assert checked("Heart,Mean[Gy],<=60,<=70,30", status=0) == [("Heart", "Mean[Gy]", 70, "variation")]
    assert checked("Heart,Mean[EQD2Gy],,<=75,,3", status=3) == [("Heart", "Mean[EQD2Gy]", 78, "failed")]
    assert checked("Liver,Mean[Gy],,<=30", status=3) == [("Liver", "Mean[Gy]", None, "unknown")]
    assert "Part1 + Part2" in run(capsys, "dose", *files, "--sum").out
    run(capsys, "dose", *files, status=1)
    run(capsys, "dose", *files, "--sum", "--protocol", "lung_sbrt_6", status=2)


@pytest.mark.slow
def test_verdicts_on_the_analytical_set_with_limits_either_side_of_each_exact_value(tmp_path):
    """A limit 0.5 Gy from the truth, which is 0.5 mm in these doses, gets the right verdict."""
    folder, wrong, count = shared_data("dose/analytical"), [], 0
    metrics = ["Mean[Gy]", "Max[Gy]", "D99%[Gy]", "D95%[Gy]", "D5%[Gy]", "D1%[Gy]", "D0.03cc[Gy]"]
    for case in csv.DictReader((folder / "expected.csv").read_text().splitlines()):
        [roi] = (own for own in read_structures(folder / "structures" / case["structures"]) if own.rings)
        rows = [f"{roi.name},{name},,<={float(case[name]) + way:.4f}" for name in metrics for way in (0.5, -0.5)]
        request = DoseRequest((), read_protocol(write_protocol(tmp_path, *rows)))
        checks = request.measure([roi], read_dose(folder / "doses" / case["dose"])).checks
        count += len(checks)
        pairs = zip(checks, ["met", "failed"] * len(metrics), strict=True)
        wrong += [
            (case["structures"], case["dose"][7:10], each.metric, each.verdict)
            for each, right in pairs
            if each.verdict != right
        ]
    assert count == 840
    assert wrong == []
