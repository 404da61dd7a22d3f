"""Which RTDOSE files make up one plan's dose. No part of the plan counts twice."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import pairwise
from math import isclose
from pathlib import Path
from statistics import median_low

from contournode.formats.dicom.completeness import find_gaps
from contournode.record.objects import DoseHeader, PlanHeader, grouped
from contournode.record.reasons import RecordNote, RecordReason

# Dose Summation Types (PS3.3 C.8.8.3). FRACTION is a whole fraction group, and only a session is one fraction.
_WHOLE = ("MULTI_PLAN", "PLAN", "PLAN_OVERVIEW")
_GROUP = ("FRACTION", "FRACTION_SESSION")
_BEAM = ("BEAM", "BEAM_SESSION", "BRACHY", "BRACHY_SESSION")
_PARTIAL = (
    RecordReason.MISSING_BEAMS,
    RecordReason.ONE_FRACTION,
    RecordReason.SOME_FRACTIONS,
    RecordReason.MISSING_CONCURRENT,
)
_PERHAPS_PARTIAL = (
    RecordReason.MISSING_PRIOR,
    RecordReason.UNKNOWN_BEAMS,
    RecordReason.UNKNOWN_SUMMATION,
    RecordReason.NOT_THE_COURSE,
)
_HIGHEST_COURSE_GY = 80
_LEAST_PLANES = 4  # fewer were exported for film or a detector array

Grid = tuple[DoseHeader, ...]  # one file, or a file for each plane in ascending order


@dataclass(frozen=True)
class UnusedDose:
    dose: DoseHeader
    why: RecordNote


@dataclass(frozen=True)
class PlanDose:
    """The dose of one plan, or of several together.

    Attributes:
        grids: The dose is their sum.
        label: The plan's label, or the labels joined by +. Empty if no object gives one.
        plan_uids: The plans that it is the dose of, whether their RTPLANs are known or not.
        plans: The RTPLANs among those that are known.
        phases: For a sum of plans that are delivered in turn, each plan's own dose, if all are known.
        fractions: Their number, if all of this dose has one.
        prescription_gy: The highest that its one plan gives a target.
        notes: What limits it.
        standing: Why it is not the treatment's dose, or not all of it. None if it is, or may be.
        ct_uids: The CT series that it fits. With `is_linked`, a reference names that series.
    """

    grids: tuple[Grid, ...]
    label: str = ""
    plan_uids: frozenset[str] = frozenset()
    plans: tuple[PlanHeader, ...] = ()
    phases: tuple["PlanDose", ...] = ()
    fractions: int | None = None
    prescription_gy: float | None = None
    notes: tuple[RecordNote, ...] = ()
    standing: RecordNote | None = None
    ct_uids: tuple[str, ...] = ()
    is_linked: bool = False

    @property
    def files(self) -> list[DoseHeader]:
        return [dose for grid in self.grids for dose in grid]

    @property
    def paths(self) -> list[Path]:
        return [dose.path for dose in self.files]

    @property
    def frame_of_reference_uid(self) -> str:
        return self.grids[0][0].frame_of_reference_uid

    @property
    def peak_gy(self) -> float:
        """No less than the highest dose."""
        return sum(max(each.max_gy for each in grid) for grid in self.grids)

    @property
    def is_sum(self) -> bool:
        return len(self.plan_uids) > 1 or self.grids[0][0].summation == "MULTI_PLAN" or bool(self.phases)

    @property
    def is_partial(self) -> bool:
        """Whether it is known to lack beams or fractions."""
        return self.has(*_PARTIAL)

    @property
    def shortfall(self) -> RecordNote | None:
        """Why it is not known to be whole."""
        return next((note for note in self.notes if note.reason in (*_PARTIAL, *_PERHAPS_PARTIAL)), None)

    @property
    def name(self) -> str:
        """As it stands in a sentence."""
        if self.is_sum:
            return f"the sum of {self.label or 'several plans'}"
        return f"plan {self.label}" if self.label else "a plan"

    @property
    def description(self) -> str:
        parts = [grid[0] for grid in self.grids]
        if self.is_sum or parts[0].summation not in (*_GROUP, *_BEAM):
            return self.name
        groups = {number for part in parts if part.summation in _GROUP for number in part.fraction_groups}
        beams = {beam for part in parts if part.summation in _BEAM for beam in part.beams}
        listed = [_listed(noun, numbers) for noun, numbers in (("fraction group", groups), ("beam", beams)) if numbers]
        return f"{' and '.join(listed) or 'a part'} of {self.name}"

    def has(self, *reasons: RecordReason) -> bool:
        return any(note.reason in reasons for note in self.notes)

    def noting(self, reason: RecordReason, details: str = "") -> "PlanDose":
        return replace(self, notes=(*self.notes, RecordNote(reason, details)))


def doses_of_plan(doses: Sequence[DoseHeader], plans: Sequence[PlanHeader]) -> tuple[list[PlanDose], list[UnusedDose]]:
    """From the files that refer to the same plans. There are two doses if the dates do not say which is the later."""
    unused = [UnusedDose(dose, why) for dose in doses if (why := _why_unusable(dose))]
    grids = list(_grids([dose for dose in doses if not _why_unusable(dose)], unused))
    included, fractions = RecordNote(RecordReason.INCLUDED), plans[0].fractions if len(plans) == 1 else None
    excerpts = [grid for grid in grids if any(_is_excerpt(grid, other, fractions) for other in grids)]
    unused += [UnusedDose(dose, included) for grid in excerpts for dose in grid]
    grids = [grid for grid in grids if grid not in excerpts]
    options: list[list[PlanDose]] = []
    for alike in grouped(grids, lambda grid: (grid[0].dose_type, _level(grid[0]), len(grid) > 1)):
        if found := [_described(parts, plans) for parts in _current(alike, plans, unused)]:
            options.append(found)
    options.sort(key=lambda found: _preference(found[0]))
    unused += [UnusedDose(dose, included) for found in options[1:] for each in found for dose in each.files]
    return options[0] if options else [], unused


def _why_unusable(dose: DoseHeader) -> RecordNote | None:
    if not dose.has_grid:
        return RecordNote(RecordReason.NO_GRID)
    if dose.dose_type == "ERROR":
        return RecordNote(RecordReason.DIFFERENCE)
    if dose.fault:
        return RecordNote(RecordReason.UNREADABLE, dose.fault)
    return RecordNote(RecordReason.CONTROL_POINT) if dose.summation == "CONTROL_POINT" else None


def _is_excerpt(grid: Grid, whole: Grid, fractions: int | None) -> bool:
    """A few planes, one fraction or an empty grid may have the labels of the whole dose, and a later date."""
    ours, theirs = grid[0], whole[0]
    if (ours.dose_type, _level(ours), _part(ours)) != (theirs.dose_type, _level(theirs), _part(theirs)):
        return False
    our_gy, their_gy = (max(dose.max_gy for dose in each) for each in (grid, whole))
    if not our_gy or not their_gy:
        return their_gy > 0 and ours.summation not in _BEAM  # a beam's weight may have been set to zero
    if _is_slab(whole) != _is_slab(grid):
        return _is_slab(grid)
    times = their_gy / our_gy
    if fractions:
        return fractions > 1 and isclose(times, fractions, rel_tol=0.05)
    return round(times) >= 3 and isclose(times, round(times), rel_tol=0.001)


def _is_slab(grid: Grid) -> bool:
    return 0 < sum(dose.frames for dose in grid) < _LEAST_PLANES


def _level(dose: DoseHeader) -> str:
    """Only doses of one level are added."""
    if dose.summation in (*_GROUP, *_BEAM):
        return "session" if dose.summation.endswith("_SESSION") else "parts"
    return f"{dose.summation} {dose.fractions}" if dose.summation == "PLAN_OVERVIEW" else dose.summation


def _part(dose: DoseHeader) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """One beam may be used in two fraction groups."""
    if dose.summation in _GROUP:
        return dose.fraction_groups, ()
    return (dose.fraction_groups, dose.beams) if dose.summation in _BEAM else ((), ())


def _grids(doses: Sequence[DoseHeader], unused: list[UnusedDose]) -> Iterator[Grid]:
    yield from ((dose,) for dose in doses if dose.plane_mm is None)
    planes = [dose for dose in doses if dose.plane_mm is not None]
    for alike in grouped(planes, lambda dose: (dose.dose_type, _level(dose), _part(dose), dose.plane_layout)):
        series = grouped(alike, lambda dose: dose.series_uid)
        # Some systems give each plane a series of its own.
        for stack in series if any(len(each) > 1 for each in series) else [alike]:
            places = [_latest([(dose,) for dose in same]) for same in grouped(stack, lambda dose: dose.plane_mm)]
            kept = sorted((found[0][0] for found in places), key=lambda dose: dose.plane_mm or 0)
            if len(kept) < _LEAST_PLANES:
                why = RecordNote(RecordReason.SINGLE_PLANE)
            elif any(len(found) > 1 for found in places):
                why = RecordNote(RecordReason.CALCULATED_TWICE, "a plan")
            elif missing := _missing_planes([dose.plane_mm or 0 for dose in kept]):
                why = RecordNote(RecordReason.MISSING_PLANES, str(missing))
            else:
                yield tuple(kept)
                continue
            unused += [UnusedDose(dose, why) for dose in stack]


def _missing_planes(positions_mm: Sequence[float]) -> int:
    """In units of the usual step, since a dose's planes may be further apart than any CT's."""
    step_mm = median_low(above - below for below, above in pairwise(positions_mm))
    return sum(gap.missing_slices for gap in find_gaps(position / step_mm for position in positions_mm))


def _date(grid: Grid) -> str:
    return max(max(dose.dates, default="") for dose in grid)


def _values(grid: Grid) -> tuple[str, ...]:
    return tuple(dose.digest for dose in grid)


def _latest(rivals: Sequence[Grid]) -> list[Grid]:
    """One of each calculation that no other is known to follow. Each export of a calculation may have a new UID."""
    calculations = [max(copies, key=_date) for copies in grouped(rivals, _values)]
    last = max(map(_date, calculations))
    return [grid for grid in calculations if _date(grid) in (last, "")]


def _current(grids: Sequence[Grid], plans: Sequence[PlanHeader], unused: list[UnusedDose]) -> list[list[Grid]]:
    """The grids to be added, of each calculation that may be the current one."""

    def leave_out(left: Iterable[Grid], reason: RecordReason, details: str = "") -> None:
        unused.extend(UnusedDose(dose, RecordNote(reason, details)) for grid in left for dose in grid)

    by_part = grouped(grids, lambda grid: _part(grid[0]))
    latest = [_latest(rivals) for rivals in by_part]
    outdated, kept = [], [grid for found in latest for grid in found]
    for rivals, found in zip(by_part, latest, strict=True):
        if earlier := [grid for grid in rivals if _values(grid) not in map(_values, found)]:
            # When one beam is calculated again, the others of the earlier export are outdated too.
            before, after = max(map(_date, earlier)), max(map(_date, found))
            outdated += [*earlier, *(grid for grid in kept if _is_nearer(_date(grid), before, after))]
    leave_out(dict.fromkeys(outdated), RecordReason.OUTDATED)
    kept = [grid for grid in kept if grid not in outdated]
    if not any(dose.max_gy for grid in kept for dose in grid):
        leave_out(kept, RecordReason.ZERO)
        return []
    if len(by_part) == 1:
        return [[grid] for grid in kept]
    covered = {number for grid in kept if grid[0].summation in _GROUP for number in grid[0].fraction_groups}
    included = [grid for grid in kept if grid[0].summation in _BEAM and covered.intersection(grid[0].fraction_groups)]
    leave_out(included, RecordReason.INCLUDED)
    kept = sorted((grid for grid in kept if grid not in included), key=lambda grid: _part(grid[0]))
    if any(_overlap(one[0], other[0]) for index, one in enumerate(kept) for other in kept[:index]):
        leave_out(
            kept, RecordReason.CALCULATED_TWICE, f"plan {plans[0].label}" if plans and plans[0].label else "a plan"
        )
        return []
    return [kept]


def _is_nearer(date: str, before: str, after: str) -> bool:
    try:
        own, first, second = (datetime.strptime(each[:14], "%Y%m%d%H%M%S") for each in (date, before, after))
    except ValueError:
        return False
    return own - first < second - own


def _overlap(one: DoseHeader, other: DoseHeader) -> bool:
    """A number that is not stated may be any."""
    pairs = zip(_part(one), _part(other), strict=True)
    return all(not ours or not theirs or set(ours) & set(theirs) for ours, theirs in pairs)


def _described(grids: Sequence[Grid], plans: Sequence[PlanHeader]) -> PlanDose:
    parts, first = [grid[0] for grid in grids], grids[0][0]
    uids = frozenset(first.plan_uids)
    dose = PlanDose(tuple(grids), first.label, uids if len(plans) != 1 or len(uids) > 1 else frozenset([plans[0].uid]))
    dose = replace(dose, plans=tuple(plans))
    plan = plans[0] if plans and not dose.is_sum else None
    if any(each.label for each in plans):
        unknown = ["another plan"] * (len(uids) - len(plans))
        dose = replace(dose, label=" + ".join([*(each.label or "another plan" for each in plans), *unknown]))
    prescription_gy = (plan.prescription_gy if plan else None) or first.prescription_gy
    dose = replace(
        dose, fractions=first.fractions or (plan.fractions if plan else None), prescription_gy=prescription_gy
    )
    if _level(first) == "session" or _is_one_fraction(dose, plan):
        dose = replace(dose, fractions=1) if dose.fractions == 1 else dose.noting(RecordReason.ONE_FRACTION)
    elif _is_some_fractions(dose, plan):
        dose = dose.noting(RecordReason.SOME_FRACTIONS)
    if first.summation in (*_GROUP, *_BEAM):
        if plan is None or any(part.summation in _BEAM and not part.beams for part in parts):
            dose = dose.noting(RecordReason.UNKNOWN_BEAMS, "fraction group" if first.summation in _GROUP else "beam")
        elif missing := _missing_beams(parts, plan):
            dose = dose.noting(RecordReason.MISSING_BEAMS, _listed("beam", missing))
    elif first.summation not in _WHOLE or (first.summation == "PLAN_OVERVIEW" and not first.fractions):
        dose = dose.noting(RecordReason.UNKNOWN_SUMMATION, first.summation or "not stated")
    if first.summation == "FRACTION" and not dose.is_partial and not prescription_gy:
        dose = dose.noting(RecordReason.MARKED_FRACTION)
    if first.dose_type != "PHYSICAL":
        dose = dose.noting(RecordReason.NOT_PHYSICAL, first.dose_type or "not stated")
    return dose


def _is_one_fraction(dose: PlanDose, plan: PlanHeader | None) -> bool:
    """Some systems export one fraction's dose as the plan's. Its maximum is then just over one fraction's share."""
    if plan is None or (fractions := plan.fractions or 0) < 3 or dose.files[0].fractions:
        return False
    beams_gy, share_gy = plan.fraction_groups[0].beams_gy, (plan.prescription_gy or 0) / fractions
    # A boost may state the whole course's prescription, and its beams then give less than that share.
    if not share_gy or 0 < beams_gy <= 0.7 * share_gy:
        # Beam Doses that would make too high a course are themselves for all of its fractions.
        share_gy = beams_gy if beams_gy * fractions < _HIGHEST_COURSE_GY else 0
    most = 1.7
    if dose.files[0].summation in _BEAM:
        if not beams_gy or _missing_beams(dose.files, plan):
            return False
        most = min(most * len(dose.grids), 0.6 * fractions)  # beams have their maxima in different places
    return 0.95 * share_gy < dose.peak_gy < most * share_gy


def _is_some_fractions(dose: PlanDose, plan: PlanHeader | None) -> bool:
    first = dose.grids[0][0]
    if first.fractions and plan and plan.fractions:
        return first.fractions < plan.fractions
    return first.summation == "PLAN_OVERVIEW" and dose.peak_gy < 0.95 * (dose.prescription_gy or 0)


def _missing_beams(parts: Sequence[DoseHeader], plan: PlanHeader) -> set[int]:
    return {
        beam
        for group in plan.fraction_groups
        for beam in group.beams
        if not any(
            group.number in (part.fraction_groups or [group.number])
            and (part.summation in _GROUP or beam in part.beams)
            for part in parts
        )
    }


def _preference(dose: PlanDose) -> tuple[object, ...]:
    """The whole before a part, physical before effective, and one file before many."""
    first = dose.grids[0][0]
    level = _WHOLE.index(first.summation) if first.summation in _WHOLE else len(_WHOLE)
    is_physical, is_stacked = first.dose_type == "PHYSICAL", len(dose.grids[0]) > 1
    doubts = dose.has(RecordReason.ONE_FRACTION), dose.is_partial, dose.shortfall is not None
    return *doubts, not is_physical, is_stacked, level, -len(dose.grids), -(dose.fractions or 0)


def _listed(noun: str, numbers: set[int]) -> str:
    return f"{noun}{'s' * (len(numbers) > 1)} {', '.join(map(str, sorted(numbers)))}"
