import random
from dataclasses import replace

import pytest

from contournode.record.objects import FractionGroup, Person
from contournode.record.patient import patient_record, people
from contournode.record.reasons import RecordError, RecordNote
from contournode.record.reasons import RecordReason as Why
from contournode.record.structure_sets import are_tied, doubt_about_targets, with_targets
from tests.record.objects import ct, dose, gy_of, on_day, plan, planes, structures

A, BOOST = plan("A", 25), plan("BOOST", 8)
APPROVED = plan("OK", approval="APPROVED")
DAILY = plan("DAILY", fraction_groups=(FractionGroup(1, (1, 2, 3), 30, 2),))
BEAMS = [dose(20, A, beam=number) for number in (1, 2, 3)]


def with_dose(gy, each):
    return [each, dose(gy, each)]


def course(objects):
    try:
        return gy_of(patient_record(objects).course())
    except RecordError as error:
        return error.reason


# What planning systems export, and the dose of the course or the reason why there is none.
EXPORTS = {
    "a dose alone": ([dose(60, A)], 60),
    "beams": ([A, *BEAMS], 60),
    "beams and their total": ([A, *BEAMS, dose(61, A)], 61),
    "a beam of an export that broke off": ([A, *BEAMS, dose(20, A, beam=3)], 60),
    "a beam is missing": ([A, *BEAMS[:2]], Why.NOT_WHOLE),
    "beams without their plan": (BEAMS, Why.NOT_WHOLE),
    "beams calculated again": (
        [A, *(dose(gy, A, beam=n, dates=on_day(day)) for day, gy in ((1, 20), (2, 21)) for n in (1, 2, 3))],
        63,
    ),
    "only one beam of the new calculation": (
        [
            A,
            *(dose(20, A, beam=n, dates=on_day(1, f"120{n}")) for n in (1, 2, 3)),
            dose(21, A, beam=1, dates=on_day(2)),
        ],
        Why.NOT_WHOLE,
    ),
    "calculated again": ([dose(60, A, dates=on_day(1)), dose(58, A, dates=on_day(2))], 58),
    "calculated twice, undated": ([dose(60, A), dose(58, A)], Why.CALCULATED_TWICE),
    "a beam calculated twice, undated": ([A, *BEAMS, dose(19, A, beam=1)], Why.CALCULATED_TWICE),
    "a later plane": ([dose(60, A, dates=on_day(1)), *planes(2, A, [0], dates=on_day(2))], 60),
    "a later slab": ([dose(60, A, dates=on_day(1), frames=80), dose(58, A, dates=on_day(2), frames=3)], 60),
    "a later fraction": ([A, dose(50, A, dates=on_day(1)), dose(2.04, A, dates=on_day(2))], 50),
    "a later fraction, without the plan": ([dose(50, A, dates=on_day(1)), dose(2, A, dates=on_day(2))], 50),
    "a later fraction of each beam": ([A, *BEAMS, *(dose(0.8, A, beam=n, dates=on_day(2)) for n in (1, 2, 3))], 60),
    "a later empty grid": ([dose(60, A, dates=on_day(1)), dose(0, A, dates=on_day(2))], 60),
    "prescribed again at a third": ([A, dose(60, A, dates=on_day(1)), dose(20, A, dates=on_day(2))], 20),
    "planes": (planes(60, A), 60),
    "planes in a series each": ([each for at in range(9) for each in planes(60, A, [at])], 60),
    "planes, exported twice": ([*planes(60, A), *planes(60, A)], 60),
    "planes with a gap": (planes(60, A, [0, 3, 6, 12, 15, 18, 21]), Why.MISSING_PLANES),
    "planes for film": (planes(2, A, [0, 50]), Why.SINGLE_PLANE),
    "effective beside physical": ([dose(60, A), dose(66, A, dose_type="EFFECTIVE", dates=on_day(2))], 60),
    "effective alone": ([dose(66, A, dose_type="EFFECTIVE")], 66),
    "an effective dose that names no plan": ([dose(60, A), dose(66, dose_type="EFFECTIVE")], 60),
    "an effective sum of physical plans": (
        [dose(50, A), dose(16, BOOST), dose(70, A, BOOST, dose_type="EFFECTIVE")],
        Why.SEVERAL_PLANS,
    ),
    "a boost that states the course's prescription": (
        with_dose(15, plan("B", prescription_gy=64, fraction_groups=(FractionGroup(1, (1,), 7, 2),))),
        15,
    ),
    "an approved replan without its dose": (
        [*with_dose(60, APPROVED), plan("RE", 10, approval="APPROVED", frame_of_reference_uid="9")],
        Why.DOSE_MISSING,
    ),
    "an error beside physical": ([dose(60, A), dose(1, A, dose_type="ERROR")], 60),
    "relative beside absolute": ([dose(60, A), dose(0, A, fault="is relative")], 60),
    "only DVHs beside the grid": ([dose(60, A), dose(0, A, has_grid=False)], 60),
    "a session beside the plan": ([dose(60, A), dose(2, A, summation="FRACTION_SESSION")], 60),
    "a session alone": ([A, dose(2, A, summation="FRACTION_SESSION")], Why.NOT_WHOLE),
    "the session of a single fraction": ([srs := plan("SRS", 1), dose(20, srs, summation="FRACTION_SESSION")], 20),
    "one fraction marked as the plan": (with_dose(2.14, plan("A", 30, prescription_gy=60)), Why.NOT_WHOLE),
    "one fraction of a plan with Beam Doses and no prescription": (with_dose(2.14, DAILY), Why.NOT_WHOLE),
    "one fraction of each beam": ([DAILY, *(dose(1.3, DAILY, beam=n) for n in (1, 2, 3))], Why.NOT_WHOLE),
    "every fraction of each beam": ([DAILY, *(dose(21, DAILY, beam=n) for n in (1, 2, 3))], 63),
    "Beam Doses that are for the course": (
        with_dose(63, plan("T", fraction_groups=(FractionGroup(1, (1,), 30, 60),))),
        63,
    ),
    "control points": ([dose(60, A), dose(1, A, summation="CONTROL_POINT")], 60),
    "an overview of 5 fractions": ([A, dose(10, A, summation="PLAN_OVERVIEW", fractions=5)], Why.NOT_WHOLE),
    "an overview of all": ([A, dose(50, A, summation="PLAN_OVERVIEW", fractions=25)], 50),
    "an overview far under its prescription": (
        [dose(10, summation="PLAN_OVERVIEW", fractions=5, prescription_gy=60)],
        Why.NOT_WHOLE,
    ),
    "an evaluation dose": ([A, dose(60, A), dose(57, A, summation="EVALUATION")], 60),
    "recalculated on a CBCT": ([A, dose(60, A), dose(57, A, frame_of_reference_uid="9")], 60),
    "a sum and its plans": ([*with_dose(50, A), *with_dose(16, BOOST), dose(66, A, BOOST)], 66),
    "a sum without RTPLANs": ([dose(50, A), dose(16, BOOST), dose(66, A, BOOST)], 66),
    "a sum and a third plan": ([dose(66, A, BOOST), dose(8, plan("SPINE"))], Why.SEVERAL_PLANS),
    "two plans that say nothing": ([*with_dose(50, A), *with_dose(16, BOOST)], Why.SEVERAL_PLANS),
    "a boost without its dose": ([*with_dose(50, A), BOOST], Why.DOSE_MISSING),
    "a boost whose dose is relative": ([dose(50, A), dose(0, BOOST, fault="is relative")], Why.UNREADABLE),
    "a simulator's plan beside": ([*with_dose(50, A), plan("ISO", has_metersets=False, approval="APPROVED")], 50),
    "a boost that names its prior": ([*with_dose(50, A), *with_dose(16, plan("B", 8, PRIOR=A))], 66),
    "a boost without its prior": (with_dose(16, plan("B", 8, PRIOR=A)), Why.NOT_WHOLE),
    "two boosts after one prior": (
        [*with_dose(50, A), *with_dose(16, plan("B", 8, PRIOR=A)), *with_dose(10, plan("C", 5, PRIOR=A))],
        Why.SEVERAL_PLANS,
    ),
    "concurrent plans": ([*with_dose(50, A), *with_dose(5, plan("SCF", 25, CONCURRENT=A))], 55),
    "alternatives": ([*with_dose(50, A), *with_dose(51, plan("B", 25, ALTERNATIVE=A))], Why.SEVERAL_PLANS),
    "an approved plan and a later draft": (
        [*with_dose(60, APPROVED), *with_dose(70, plan("TRY", approval="UNAPPROVED", dates=on_day(9)))],
        60,
    ),
    "approved on another CT": (
        [
            *with_dose(60, APPROVED),
            other := plan("B", frame_of_reference_uid="9"),
            dose(8, other, frame_of_reference_uid="9"),
        ],
        Why.SEVERAL_PLANS,
    ),
    "a rejected plan": ([*with_dose(50, A), *with_dose(70, plan("NO", approval="REJECTED"))], 50),
    "rejected after its approval": (
        [
            *with_dose(60, was := plan("NO", approval="APPROVED", dates=("", *on_day(1)))),
            replace(was, approval="REJECTED", dates=("", *on_day(2))),
        ],
        Why.REJECTED,
    ),
    "a QA plan": ([*with_dose(50, A), *with_dose(2, plan("QA", 1, intent="VERIFICATION", approval="APPROVED"))], 50),
    "a QA plan alone": (with_dose(2, plan("QA", 1, VERIFIED_PLAN=A)), Why.VERIFICATION),
    "a revision": ([*with_dose(50, A), *with_dose(52, plan("A:1", 25, PREDECESSOR=A))], 52),
    "a revision without its dose": ([*with_dose(50, A), plan("A:1", 25, PREDECESSOR=A)], Why.SUPERSEDED),
    "a boost derived from the first phase": (
        [*with_dose(50, A), *with_dose(16, plan("B", 8, PREDECESSOR=A))],
        Why.SEVERAL_PLANS,
    ),
    "an unapproved revision": ([*with_dose(60, APPROVED), *with_dose(62, plan("OK:1", PREDECESSOR=APPROVED))], 60),
    "changed under its label": (
        [*with_dose(60, plan("X", dates=on_day(1))), *with_dose(58, plan("X", dates=on_day(2)))],
        58,
    ),
    "labels that an anonymiser made alike": (
        [each for day in (1, 2) for each in with_dose(30 + day, plan("X", dates=on_day(day), is_anonymised=True))],
        Why.SEVERAL_PLANS,
    ),
    "a sum with a rejected boost": (
        [A, BOOST, no := plan("NO", 5, approval="REJECTED"), dose(60, A, no), dose(66, A, BOOST)],
        66,
    ),
    "a sum with a boost that awaits approval": ([*with_dose(50, APPROVED), BOOST, dose(66, APPROVED, BOOST)], 66),
    "zero everywhere": ([dose(0, A)], Why.ZERO),
}


@pytest.mark.parametrize("export", EXPORTS)
def test_the_course_is_told_from_all_else_that_is_exported(export):
    objects, expected = EXPORTS[export]
    assert course(objects) == expected


def test_every_plan_is_kept_under_its_label_and_the_course_is_first():
    record = patient_record(
        [*EXPORTS["a sum and its plans"][0], *with_dose(70, plan("NO", approval="REJECTED")), *planes(2, A, [0])]
    )
    found = [(each.label, gy_of(each), each.standing and each.standing.reason) for each in record.doses]
    assert found == [
        ("A + BOOST", 66, None),
        ("A", 50, Why.IN_COURSE),
        ("BOOST", 16, Why.IN_COURSE),
        ("NO", 70, Why.REJECTED),
    ]
    assert [each.fractions for each in record.course().phases] == [25, 8]
    assert [each.why.reason for each in record.unused] == [Why.SINGLE_PLANE]


def test_plans_in_the_same_fractions_are_one_phase():
    total = patient_record(EXPORTS["concurrent plans"][0]).course()
    assert (total.fractions, total.phases) == (25, ())


@pytest.mark.parametrize(
    ("export", "expected"),
    [
        ("two plans that say nothing", 66),
        ("a sum and its plans", 66),
        ("a sum and a third plan", 74),
        ("a QA plan", 50),
        ("a revision", 52),
        ("alternatives", Why.NOT_ADDABLE),
        ("calculated twice, undated", Why.NOT_ADDABLE),
        ("approved on another CT", Why.SEVERAL_FRAMES),
        ("a boost whose dose is relative", Why.UNREADABLE),
    ],
)
def test_a_sum_that_is_asked_for_counts_no_plan_twice_and_drops_none(export, expected):
    try:
        assert gy_of(patient_record(EXPORTS[export][0]).sum_of_plans()) == expected
    except RecordError as error:
        assert error.reason == expected


def test_a_dose_goes_to_the_ct_that_its_plan_and_set_refer_to():
    free, held = ct(), ct()
    objects = [drawn := structures(held), *with_dose(40, plan("DIBH", on=drawn))]
    record = patient_record([free, held, *objects])
    assert record.planning_ct(record.course()).uid == held.series_uid
    for each in (record, patient_record([free, *objects])):
        on_free = each.on(free.series_uid)
        assert (on_free.doses, on_free.plans, [left.why.reason for left in on_free.unused]) == ((), (), [Why.OTHER_CT])
    for cts, kept, reason in (([free], objects, Why.CT_MISSING), ([free, held], objects[1:], Why.SEVERAL_CTS)):
        with pytest.raises(RecordError) as refusal:
            (record := patient_record([*cts, *kept])).planning_ct(record.course())
        assert refusal.value.reason == reason


def test_a_ct_of_another_study_is_not_taken_for_one_that_shares_its_frame_of_reference():
    free, held = ct(), ct(study_uid="7")
    drawn = structures(held, study_uid="7")
    record = patient_record([free, drawn, *with_dose(40, plan("DIBH", on=drawn))]).on(free.series_uid)
    assert (record.doses, [left.why.reason for left in record.unused]) == ((), [Why.OTHER_CT])


def test_references_that_an_anonymiser_broke_are_bridged_only_where_there_is_no_choice():
    scan, lost = ct(), dose(60, plan("GONE"), is_anonymised=True)
    drawn = structures(scan, ct_series_uids=("8",), ct_study_uids=("9",))
    found = (record := patient_record([scan, drawn, only := plan("A", on=drawn), lost])).course()
    assert (found.label, found.fractions, record.planning_ct(found).uid) == ("A", 30, scan.series_uid)
    assert [note.reason for note in found.notes] == [Why.PLAN_ASSUMED, Why.CT_ASSUMED]
    for objects in ([only, BOOST, lost], [only, replace(lost, is_anonymised=False)]):
        assert patient_record(objects).only_dose().fractions is None


@pytest.mark.parametrize(
    ("other", "is_elsewhere", "expected"),
    [
        (Person("P1", "B", "Roe^Richard", "19600202"), False, 2),
        (Person("P1", "", "Doe^Jane", "19600202"), True, 2),
        (Person("P1", "", "Roe^Richard", ""), True, 2),
        (Person("P2", "", "Doe^Jane", "19500101"), False, 2),
        (Person("P1", "", "Married^Jane", "19500101"), True, 1),
        (Person("P1", "", "1155051171", ""), False, 1),
        (Person("P1", "A", "JANE^DOË^M", ""), True, 1),
    ],
)
def test_two_people_under_one_id_are_never_merged(other, is_elsewhere, expected):
    place = {"study_uid": "8", "frame_of_reference_uid": "9"} if is_elsewhere else {}
    objects = [ct(), dose(60, A, person=other, **place)]
    assert len(people(objects)) == expected
    assert course(objects) == (60 if expected == 1 else Why.TWO_PEOPLE)


def test_the_current_structure_set_is_the_approved_one_and_then_the_newest():
    scan = ct()
    old, new = (structures(scan, dates=on_day(day)) for day in (1, 2))
    approved, rejected = structures(scan, approval="APPROVED"), structures(scan, approval="REJECTED", dates=on_day(3))
    heir = structures(scan, predecessor_uids=(new.uid,))
    for sets in ([new, old], [approved, new], [old, rejected], [heir, new]):
        assert patient_record(reversed(sets)).structure_sets[0] == sets[0] and not are_tied(sets)
    assert are_tied([old, structures(scan, dates=on_day(1))])


def test_a_set_without_the_targets_never_removes_them():
    scan, gtv, ctv, ptv = ct(), ("GTV", "GTVp"), ("CTV", "CTV"), ("PTV", "PTV")
    physicians = structures(scan, targets=(gtv, ctv), dates=on_day(1))
    for targets, replaces in (((), False), ((ptv,), False), ((ctv, ptv), False), ((("GTV", "GTV_new"),), True)):
        later = structures(scan, targets=targets, dates=on_day(2), approval="APPROVED")
        assert with_targets([physicians, later]) == (later if replaces else physicians)
    assert with_targets([replace(physicians, approval="REJECTED")]) is None
    for targets, replaces in (((), False), ((ctv,), True)):
        heir = structures(scan, targets=targets, predecessor_uids=(physicians.uid,))
        assert with_targets([physicians, heir]) == (heir if replaces else physicians)


def test_a_choice_between_the_clinics_sets_that_could_lose_a_target_is_said():
    scan, primary, nodal = ct(), ("GTV", "GTVp"), ("GTV", "GTVn")
    first = structures(scan, targets=(primary,), dates=on_day(1))
    for values, expected in (
        ({"targets": (nodal,), "dates": on_day(2)}, RecordNote(Why.TARGETS_LEFT_OUT, "GTVp")),
        ({"targets": (primary,), "dates": on_day(1)}, RecordNote(Why.CLINIC_SETS_TIED)),
        ({"targets": (primary, nodal), "dates": on_day(2)}, None),
        ({"targets": (nodal,), "predecessor_uids": (first.uid,)}, None),
        ({"targets": (nodal,), "approval": "REJECTED"}, None),
        ({"dates": on_day(1)}, None),
    ):
        second = structures(scan, **values)
        assert doubt_about_targets([first, second]) == doubt_about_targets([second, first]) == expected


@pytest.mark.parametrize("seed", range(40))
def test_neither_order_nor_repetition_changes_the_record(seed):
    chance, scans = random.Random(seed), [ct(), ct(), ct(frame_of_reference_uid="9")]
    drawn = [structures(chance.choice(scans), approval=chance.choice(["", "APPROVED"])) for _ in range(3)]
    objects = [*scans, *drawn, *with_dose(40, plan("DIBH", on=drawn[0]))]
    objects += [each for name in chance.sample(sorted(EXPORTS), 4) for each in EXPORTS[name][0]]
    objects = chance.sample(objects, len(objects) - 2)
    record = patient_record(objects)
    for _ in range(5):
        again = [*objects, *chance.choices(objects, k=chance.randrange(20))]
        chance.shuffle(again)
        assert patient_record(again) == record
    # No dose file is lost, and none is added twice.
    for each in record.doses:
        assert len(set(each.files)) == len(each.files)
    accounted = {each.digest for found in record.doses for each in found.files} | {
        each.dose.digest for each in record.unused
    }
    assert accounted == {each.digest for each in objects if hasattr(each, "summation")}
