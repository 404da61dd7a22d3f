"""Each constraint's value and verdict. Whatever cannot be shown to be met is failed or unknown."""

from dataclasses import dataclass, replace
from enum import StrEnum, auto
from typing import Any

from contournode.dose.caveats import Caveat, CaveatKind
from contournode.dose.dosimeter import DoseSample, Dosimeter
from contournode.dose.grids import Dose
from contournode.dose.matching import RoiMatch
from contournode.dose.protocol import Constraint
from contournode.errors import ContournodeError
from contournode.record.reasons import RecordReason

CHECK_COLUMNS = (
    *("structure", "metric", "value", "verdict", "aim", "limit", "low", "high", "range_crosses_limit"),
    *("rois", "contours", "reason", "notes", "source"),
)
_MOST_IN_A_FRACTION_GY = 30
_DIGITS = 6  # a dose in single precision has no more, so one that equals its limit is compared as equal


class DoseVerdict(StrEnum):
    """How a plan stands against one constraint of a protocol."""

    MET = auto()
    VARIATION = auto()  # the aim is missed
    FAILED = auto()
    UNKNOWN = auto()


_BEST_FIRST = list(DoseVerdict)


@dataclass(frozen=True, eq=False)
class ConstraintCheck:
    """One row of a protocol, checked.

    Attributes:
        constraint: The row.
        value: That of the whole structure; None when it is unknown. A part that already fails gives its own.
        verdict: `met`, `variation`, `failed` or `unknown`.
        reason: Why the verdict is unknown.
        caveats: That reason, and all else that limits the value.
        range: The least and the greatest value of a small structure, when it is moved by its position error.
        match: The ROIs that were measured.
    """

    constraint: Constraint
    value: float | None
    verdict: DoseVerdict
    reason: CaveatKind | None = None
    caveats: tuple[Caveat, ...] = ()
    range: tuple[float, float] | None = None
    match: RoiMatch | None = None

    @property
    def structure(self) -> str:
        return self.constraint.structure

    @property
    def metric(self) -> str:
        return self.constraint.metric.name

    @property
    def range_crosses_limit(self) -> bool:
        return any(caveat.kind is CaveatKind.RANGE_CROSSES_LIMIT for caveat in self.caveats)

    def as_json(self) -> dict[str, Any]:
        low, high = self.range or (None, None)
        return {
            "structure": self.structure,
            "metric": self.metric,
            "value": self.value,
            "verdict": self.verdict.value,
            "aim": self.constraint.aim and str(self.constraint.aim),
            "limit": self.constraint.limit and str(self.constraint.limit),
            "low": low,
            "high": high,
            "range_crosses_limit": self.range_crosses_limit,
            "rois": self.match and self.match.recipe,
            "contours": self.match and ("automatic" if self.match.is_automatic else "clinic"),
            "reason": self.reason and self.reason.value,
            "notes": list(map(str, self.caveats)),
            "source": self.constraint.source,
        }


def check(
    constraint: Constraint, match: RoiMatch | Caveat, dosimeter: Dosimeter, alpha_beta_gy: float | None
) -> ConstraintCheck:
    """A constraint in Gy is on the physical dose. `alpha_beta_gy` is for one in EQD2Gy that has none of its own."""
    if isinstance(match, Caveat):
        return ConstraintCheck(constraint, None, DoseVerdict.UNKNOWN, match.kind, (match,))
    if constraint.metric.dose_unit == "eqd2gy":
        found = _in_eqd2(constraint, match, dosimeter, constraint.alpha_beta_gy or alpha_beta_gy)
    else:
        found = _measured(constraint, match, dosimeter, None)
        # Someone who asks for EQD2 may well mean the limits to be in it.
        if alpha_beta_gy and not constraint.fractions and found.verdict is not DoseVerdict.UNKNOWN:
            other = _in_eqd2(constraint, match, dosimeter, alpha_beta_gy)
            if _BEST_FIRST.index(other.verdict) > _BEST_FIRST.index(found.verdict):
                found = _unknown(found, Caveat(CaveatKind.PHYSICAL_OR_EQD2))
    doubt = _doubt_of_the_dose(constraint, dosimeter)
    return _unknown(found, doubt) if doubt else found


def _unknown(found: ConstraintCheck, reason: Caveat) -> ConstraintCheck:
    moot = (CaveatKind.FAILS_IN_PART, CaveatKind.RANGE_CROSSES_LIMIT)
    others = (caveat for caveat in found.caveats if caveat != reason and caveat.kind not in moot)
    return replace(found, verdict=DoseVerdict.UNKNOWN, reason=reason.kind, caveats=(reason, *others))


def _is_whole(dose: Dose, prescription_gy: float | None) -> bool:
    """DICOM means a fraction group by FRACTION, and some systems one fraction. The size of the dose tells which."""
    source = dose.source
    if dose.is_partial or not source.has(RecordReason.MARKED_FRACTION):
        return not (dose.is_partial or dose.is_in_doubt)
    most_gy = max(float(grid.gy.max()) for grid in dose.grids)
    is_a_course = dose.fractions == 1 or most_gy >= (
        0.9 * prescription_gy if prescription_gy else _MOST_IN_A_FRACTION_GY
    )
    groups = {number for each in source.files for number in each.fraction_groups}
    has_first_groups = groups == set(range(1, len(groups) + 1))
    is_otherwise_in_doubt = replace(
        dose, source=replace(source, notes=tuple(n for n in source.notes if n.reason != RecordReason.UNKNOWN_BEAMS))
    ).is_in_doubt
    return is_a_course and (has_first_groups or not dose.is_in_doubt) and not is_otherwise_in_doubt


def _doubt_of_the_dose(constraint: Constraint, dosimeter: Dosimeter) -> Caveat | None:
    dose = dosimeter.physical
    if not _is_whole(dose, dosimeter.prescription_gy):
        return Caveat(CaveatKind.PART_OF_COURSE)
    if constraint.fractions is None:
        return None
    fewest, most = constraint.fractions
    wanted = str(fewest) if fewest == most else f"{fewest} to {most}"
    # Plans and fraction groups may be given in turn or together. A stated number chooses, but cannot overrule them.
    groups = [group.fractions or 0 for plan in dose.source.plans for group in plan.fraction_groups]
    possible = {sum(groups), max(groups)} if len(groups) > 1 and all(groups) else set()
    stated, planned = dosimeter.fractions, dose.fractions
    if stated and stated in possible:
        planned = None
    elif possible and not planned:
        return Caveat(CaveatKind.FRACTION_GROUPS, (wanted, " and ".join(map(str, groups)), sum(groups), max(groups)))
    if not (numbers := [number for number in (planned, stated) if number]):
        return Caveat(CaveatKind.FRACTIONS_UNKNOWN, (wanted,))
    others = [number for number in numbers if not fewest <= number <= most]
    return Caveat(CaveatKind.OTHER_FRACTIONS, (wanted, others[0])) if others else None


def _in_eqd2(
    constraint: Constraint, match: RoiMatch, dosimeter: Dosimeter, alpha_beta_gy: float | None
) -> ConstraintCheck:
    blank = ConstraintCheck(constraint, None, DoseVerdict.UNKNOWN, match=match)
    try:
        dosimeter.dose(alpha_beta_gy)
    except ContournodeError:
        alpha_beta_gy = None
    if alpha_beta_gy is None:
        return _unknown(blank, Caveat(CaveatKind.NO_EQD2))
    found = _measured(constraint, match, dosimeter, alpha_beta_gy)
    is_exact = constraint.metric.dose_unit != "eqd2gy" or dosimeter.dose(alpha_beta_gy).has_exact_eqd2
    return found if is_exact else _unknown(found, Caveat(CaveatKind.INEXACT_EQD2))


def _significant(value: float) -> float:
    return float(f"{round(value, 9):.{_DIGITS}g}") + 0.0


def _verdict(constraint: Constraint, value: float) -> DoseVerdict:
    if constraint.limit and not constraint.limit.holds_for(value):
        return DoseVerdict.FAILED
    return DoseVerdict.VARIATION if constraint.aim and not constraint.aim.holds_for(value) else DoseVerdict.MET


def _measured(
    constraint: Constraint, match: RoiMatch, dosimeter: Dosimeter, alpha_beta_gy: float | None
) -> ConstraintCheck:
    metric = constraint.metric
    sample = dosimeter.sample(match, None if metric.is_always_physical else alpha_beta_gy)
    reading = dosimeter.read(match, metric, alpha_beta_gy)
    # That an organ is cut off is only worth saying where it bears on the verdict.
    of_contour = (caveat for caveat in match.caveats if caveat.kind is not CaveatKind.CUT)
    caveats = (*sample.caveats, *reading.caveats, *match.doubts, *of_contour)
    blank = ConstraintCheck(constraint, None, DoseVerdict.UNKNOWN, caveats=caveats, match=match)
    if reading.value is None:
        return _unknown(blank, (reading.caveats or sample.caveats)[0])
    value = _significant(reading.value)
    found = replace(blank, value=value, verdict=_verdict(constraint, value))
    gaps = next((caveat for caveat in caveats if caveat.kind is CaveatKind.GAPS), None)
    if gaps or not sample.is_in_grid or match.is_cut:
        is_upper = constraint.bounds[0].is_upper
        if metric.grows_with_the_structure and is_upper and found.verdict is DoseVerdict.FAILED:
            return replace(found, caveats=(Caveat(CaveatKind.FAILS_IN_PART), *caveats))
        if reason := gaps or _lack(found, sample, dosimeter.prescription_gy):
            return _unknown(blank, reason)
    if reading.range:
        low, high = map(_significant, reading.range)
        bound = constraint.bounds[-1]
        crosses = Caveat(CaveatKind.RANGE_CROSSES_LIMIT, (sample.shift_mm,))
        caveats = (crosses,) * (bound.holds_for(low) != bound.holds_for(high)) + caveats
        return replace(found, range=(low, high), caveats=caveats)
    return found


def _lack(found: ConstraintCheck, sample: DoseSample, prescription_gy: float | None) -> Caveat | None:
    """Why the verdict on a part does not hold for the whole structure."""
    metric, bound = found.constraint.metric, found.constraint.bounds[-1]
    if not sample.is_in_grid:
        return sample.caveats[0]
    if metric.is_of_the_hottest_part and bound.is_upper:
        level_gy = (metric.number if metric.gives_volume else bound.value) * metric.unit_gy(prescription_gy)
        face_gy = sample.cut_face_gy
        return Caveat(CaveatKind.CUT_IN_DOSE, (face_gy,)) if face_gy >= level_gy * (1 - 1e-6) else None
    is_enough = metric.grows_with_the_structure and not bound.is_upper and found.verdict is DoseVerdict.MET
    return None if is_enough else Caveat(CaveatKind.CUT)
