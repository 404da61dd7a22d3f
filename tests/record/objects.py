"""Headers of one patient's objects, made without files. A dose is the same everywhere, so its maximum is its value."""

from itertools import count
from pathlib import Path

from contournode.record.objects import CtHeader, DoseHeader, FractionGroup, Person, PlanHeader, StructureSetHeader

_numbers = count(1)


def _common(values):
    number = next(_numbers)
    usual = {"uid": f"1.{number}", "series_uid": f"2.{number}", "study_uid": "3", "frame_of_reference_uid": "4"}
    return {"path": Path(str(number)), "person": Person("P1", "", "Doe^Jane", "19500101"), **usual, **values}


def on_day(day, time="1200"):
    return (f"202603{day:02d}{time}00",)


def ct(**values):
    return CtHeader(**_common({"slices": 100, **values}))


def structures(on, **values):
    references = {"ct_series_uids": (on.series_uid,), "ct_study_uids": (on.study_uid,)}
    return StructureSetHeader(**_common({"digest": str(next(_numbers)), **references, **values}))


def plan(label, fractions=30, *, beams=(1, 2, 3), on=None, **values):
    """A keyword in capitals is an RT Plan Relationship."""
    relations = tuple((key, values.pop(key).uid) for key in list(values) if key.isupper())
    usual = {"fraction_groups": (FractionGroup(1, beams, fractions),), "has_metersets": True, "relations": relations}
    return PlanHeader(**_common({"label": label, "structure_set_uid": on.uid if on else "", **usual, **values}))


def dose(gy, *plans, beam=None, **values):
    usual = {"summation": "MULTI_PLAN" if len(plans) > 1 else "PLAN", "max_gy": gy, "digest": f"{gy} {beam}"}
    usual |= {"summation": "BEAM", "fraction_groups": (1,), "beams": (beam,)} if beam else {}
    return DoseHeader(**_common({"plan_uids": tuple(sorted(each.uid for each in plans)), **usual, **values}))


def planes(gy, of, positions_mm=range(0, 30, 3), **values):
    values = {"series_uid": f"5.{next(_numbers)}", "plane_layout": "axial", **values}
    return [dose(gy, of, plane_mm=at, digest=f"{gy} {at}", **values) for at in positions_mm]


def gy_of(plan_dose):
    return sum(grid[0].max_gy for grid in plan_dose.grids)
