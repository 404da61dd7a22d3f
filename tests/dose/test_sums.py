"""A sum counts each plan once, and no verdict rests on a prescription or an EQD2 that the plans do not bear out."""

import json

import pytest

from contournode.dose.grids import read_dose
from contournode.record.reasons import RecordError, RecordReason
from tests.cli.running import run
from tests.dose.files import box, item, write_dose, write_plan, write_structures
from tests.dose.test_verdicts import write_protocol


@pytest.fixture
def plan(tmp_path):
    def written(label, gy, fractions, prescribed_gy=50):
        uid = f"1.2.{len(list(tmp_path.iterdir())) + 1}"
        target = item(DoseReferenceType="TARGET", TargetPrescriptionDose=prescribed_gy)
        facts = {"SOPInstanceUID": uid, "RTPlanLabel": label, "DoseReferenceSequence": [target]}
        write_dose(tmp_path / uid / "dose.dcm", gy, plans=(uid,))
        return write_plan(tmp_path / uid / "plan.dcm", ((fractions, (1,)),), units={1: 100}, **facts).parent

    return written


@pytest.fixture
def check(tmp_path, capsys):
    def checked(row, *arguments, status=3):
        structures = write_structures(tmp_path / "set.dcm", {"A": box(x=(10, 20))})
        options = "--protocol", write_protocol(tmp_path, row), "--json"
        (checked.row,) = json.loads(run(capsys, "dose", structures, *arguments, *options, status=status).out)
        return checked.row["reason"] or (checked.row["value"], checked.row["verdict"])

    return checked


def test_a_plan_that_was_exported_twice_counts_once(plan, check, tmp_path):
    twice = plan("First", 50, 25), plan("First", 50, 25), write_dose(tmp_path / "bare.dcm", 50, plans=())
    assert check("A,Mean[Gy],,<=50,25", *twice, status=0) == (50, "met")
    assert check("A,Mean[Gy],,<=60,28", *twice, plan("Boost", 15, 3), "--sum") == (65, "failed")
    assert check.row["dose"].endswith("sum of First + Boost")


def test_a_sum_that_may_hold_a_plan_twice_is_refused(plan, tmp_path):
    first, total = plan("First", 50, 25), write_dose(tmp_path / "sum.dcm", 65, summation="MULTI_PLAN", plans=())
    for other, reason in ((plan("First1", 50, 25), RecordReason.SAME_DOSE), (total, RecordReason.UNLISTED_SUM)):
        with pytest.raises(RecordError) as refusal:
            read_dose([first, other], add_plans=True)
        assert refusal.value.reason == reason
    assert read_dose([first, plan("Other", 50, 5)], add_plans=True).fractions == 30


@pytest.mark.parametrize("options", [(), ("--sum",)])
def test_nothing_is_met_while_the_dose_of_a_boost_is_missing(plan, check, options):
    files = plan("First", 50, 25), plan("Boost", 15, 3) / "plan.dcm"
    assert check("A,Max[Gy],,<=54", *files, *options) == "part_of_course"


def test_prescriptions_are_added_only_where_the_dose_bears_that_out(plan, check):
    row, first = "A,Max[%],,<=105", plan("First", 50, 25)
    assert check(row, first, plan("Boost", 15, 3, 15), "--sum", status=0) == (100, "met")
    assert check(row, first, plan("Boost", 15, 3, 65), "--sum") == "no_prescription"
    lesions = plan("Left", lambda x, y, z: 2 + 53 * (x > 0), 5), plan("Right", lambda x, y, z: 2 + 53 * (x < 0), 5)
    assert check(row, *lesions, "--sum") == "no_prescription"
    assert check(row, *lesions, "--sum", "--prescription", "50") == (114, "failed")


def test_a_limit_in_eqd2_needs_each_plans_own_fractions(plan, check):
    row, first, boost = "A,Mean[EQD2Gy],,<=72,,3", plan("First", 50, 25), plan("Boost", 15, 3)
    assert check(row, first, boost, "--sum") == (74, "failed")
    assert check(row, first / "dose.dcm", boost / "dose.dcm", "--sum", "--fractions", "28") == "inexact_eqd2"
    assert check(row, boost, "--fractions", "30") == "inexact_eqd2"
    assert check(row, boost / "dose.dcm", "--fractions", "3", status=0) == (24, "met")
    assert check(row, first, plan("Nodes", 25, 25), "--sum", "--fractions", "25") == (90, "failed")  # given together


def test_a_sum_that_was_exported_as_one_more_plan_is_not_added_to_its_parts(plan):
    parts = [plan("First", 50, 25), plan("Boost", 16, 8)]
    with pytest.raises(RecordError) as refusal:
        read_dose([*parts, plan("Total", 66, 33)], add_plans=True)
    assert refusal.value.reason == RecordReason.HIDDEN_SUM
    assert read_dose([*parts, plan("Second", 34, 10)], add_plans=True).fractions == 43
