"""Which plans are the treatment, and how their doses add up to the course."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import combinations

from contournode.record.objects import PlanHeader, grouped
from contournode.record.plan_doses import PlanDose
from contournode.record.reasons import RecordError, RecordNote, RecordReason

_NOT_FOR_TREATMENT = ("VERIFICATION", "MACHINE_QA", "SERVICE", "RESEARCH")
_ADDED = ("PRIOR", "CONCURRENT")


def plan_names(plans: Iterable[PlanHeader | PlanDose]) -> str:
    names = [
        plan.name if isinstance(plan, PlanDose) else f"plan {plan.label}" if plan.label else "a plan" for plan in plans
    ]
    return f"{len(names)} plans" if len(names) > 1 and set(names) == {"a plan"} else " and ".join(names)


def standings(plans: Sequence[PlanHeader]) -> dict[str, RecordNote]:
    """By its UID, why each plan that is not the treatment is not."""
    found = {}
    for plan in plans:
        if plan.intent in _NOT_FOR_TREATMENT or plan.related("VERIFIED_PLAN"):
            found[plan.uid] = RecordNote(RecordReason.VERIFICATION)
        elif plan.approval == "REJECTED":
            found[plan.uid] = RecordNote(RecordReason.REJECTED)
    treating = [plan for plan in plans if plan.uid not in found]
    for plan in treating:
        if later := [other for other in treating if _replaces(other, plan) and not _replaces(plan, other)]:
            found[plan.uid] = RecordNote(RecordReason.SUPERSEDED, plan_names(later[-1:]))
    current = [plan for plan in treating if plan.uid not in found]
    for plan in (plan for plan in current if not is_approved(plan)):
        nearby = [other for other in current if other.frame_of_reference_uid == plan.frame_of_reference_uid]
        approved = [other for other in nearby if is_approved(other) and other.has_metersets >= plan.has_metersets]
        if approved and not any(_are_related(plan, other, *_ADDED) for other in approved):
            found[plan.uid] = RecordNote(RecordReason.DRAFT, plan_names(approved[:1]))
    return found


def is_approved(plan: PlanHeader) -> bool:
    return plan.approval == "APPROVED"


def _are_related(one: PlanHeader, other: PlanHeader, *relationships: str) -> bool:
    return one.uid in other.related(*relationships) or other.uid in one.related(*relationships)


def _replaces(later: PlanHeader, plan: PlanHeader) -> bool:
    """A boost may be derived from a plan, and a replan may take over its last fractions. Neither replaces it."""
    if later.uid == plan.uid or is_approved(later) < is_approved(plan) or _are_related(later, plan, *_ADDED):
        return False
    has_same_fractions = [group.fractions for group in later.fraction_groups] == [
        group.fractions for group in plan.fraction_groups
    ]
    if plan.uid in later.related("PREDECESSOR"):
        return has_same_fractions or is_approved(later) > is_approved(plan)
    # A plan that is changed and exported again keeps its label and gets a new UID. An anonymiser makes labels alike.
    is_namesake = bool(plan.label) and not plan.is_anonymised and (later.label, later.name) == (plan.label, plan.name)
    is_beside = later.frame_of_reference_uid == plan.frame_of_reference_uid
    return is_namesake and is_beside and has_same_fractions and is_later(later.dates, plan.dates)


def is_later(dates: Sequence[str], others: Sequence[str]) -> bool:
    """By the first kind of date that both objects state and in which they differ."""
    return next(
        (ours > theirs for ours, theirs in zip(dates, others, strict=False) if "" != ours != theirs != ""), False
    )


def arranged(doses: Sequence[PlanDose], plans: Sequence[PlanHeader]) -> list[PlanDose]:
    """Each with its standing, and with the sums of plans that say they add up. The treatment's come first."""
    aside = standings(plans)
    doses = [replace(dose, standing=dose.standing or _standing(dose, doses, plans, aside)) for dose in doses]
    doses = _with_copies_aside(doses)
    doses = [_with_phases(dose, doses) for dose in doses]
    doses += _declared_sums(_widest([dose for dose in doses if dose.standing is None]))
    widest = _widest([dose for dose in doses if dose.standing is None])
    in_course = RecordNote(RecordReason.IN_COURSE)
    doses = [
        replace(dose, standing=in_course)
        if dose not in widest and _is_addable(dose) and any(_includes(other, dose) for other in widest)
        else _with_missing_plans(dose)
        for dose in doses
    ]
    return sorted(doses, key=_precedence)


def _standing(
    dose: PlanDose, doses: Sequence[PlanDose], plans: Sequence[PlanHeader], aside: dict[str, RecordNote]
) -> RecordNote | None:
    if not dose.is_sum:
        if why := next((aside[uid] for uid in dose.plan_uids if uid in aside), None):
            return why
    else:
        # A planner who sums a plan means it to be given, unless an approved plan has taken its place.
        has_rival = any(is_approved(plan) and plan.uid not in {*aside, *dose.plan_uids} for plan in plans)
        for plan in (plan for plan in dose.plans if plan.uid in aside):
            is_replan_in_sum = any(_replaces(other, plan) for other in dose.plans)
            if not is_replan_in_sum and (aside[plan.uid].reason != RecordReason.DRAFT or has_rival):
                return RecordNote(RecordReason.OUTDATED_SUM, plan_names([plan]))
    if _is_for_evaluation(dose) and any(
        not _is_for_evaluation(other) and dose.plan_uids <= other.plan_uids for other in doses
    ):
        return RecordNote(RecordReason.RECALCULATED)
    physical = [other for other in doses if not other.has(RecordReason.NOT_PHYSICAL) and not other.is_partial]
    is_covered = dose.plan_uids <= {uid for other in physical for uid in other.plan_uids}
    if dose.has(RecordReason.NOT_PHYSICAL) and physical and is_covered:
        return RecordNote(RecordReason.INCLUDED)
    return None


def _values(dose: PlanDose) -> list[str]:
    return sorted(each.digest for each in dose.files)


def _with_copies_aside(doses: Sequence[PlanDose]) -> list[PlanDose]:
    """Each export of a plan may have new UIDs and the same dates. The one that a sum or another plan names is kept."""
    named = {uid for dose in doses for uid in (*_related(dose, *_ADDED), *(dose.plan_uids if dose.is_sum else ()))}

    def facts(dose: PlanDose) -> list[object]:
        return [(plan.label, plan.name, plan.fraction_groups, plan.related(*_ADDED)) for plan in dose.plans]

    def is_copy(dose: PlanDose, other: PlanDose) -> bool:
        is_alike = _is_addable(other) and (_values(dose), dose.ct_uids) == (_values(other), other.ct_uids)
        is_namesake = bool(dose.plans) and facts(dose) == facts(other) and named.isdisjoint(dose.plan_uids)
        return is_alike and (is_namesake or not dose.plan_uids)

    found: list[PlanDose] = []
    for dose in sorted(
        doses, key=lambda one: (named.isdisjoint(one.plan_uids), _precedence(one), sorted(one.plan_uids))
    ):
        is_aside = _is_addable(dose) and any(is_copy(dose, other) for other in found)
        found.append(replace(dose, standing=RecordNote(RecordReason.COPY)) if is_aside else dose)
    return found


def _is_for_evaluation(dose: PlanDose) -> bool:
    """As when a plan is recalculated on another scan, on a phantom, or with a shift."""
    first = dose.files[0]
    return first.summation in ("EVALUATION", "RECORD") or any(
        plan.frame_of_reference_uid not in ("", first.frame_of_reference_uid)
        or "" != plan.structure_set_uid != first.structure_set_uid != ""
        for plan in ([] if dose.is_sum else dose.plans)
    )


def _is_addable(dose: PlanDose) -> bool:
    return dose.standing is None or dose.standing.reason in (RecordReason.DRAFT, RecordReason.IN_COURSE)


def _includes(total: PlanDose, dose: PlanDose) -> bool:
    is_within = dose.plan_uids < total.plan_uids or (dose.plan_uids == total.plan_uids and total.is_sum > dose.is_sum)
    return bool(dose.plan_uids) and is_within


def _widest(doses: Sequence[PlanDose]) -> list[PlanDose]:
    return [dose for dose in doses if not any(_includes(other, dose) for other in doses)]


def _with_phases(dose: PlanDose, doses: Sequence[PlanDose]) -> PlanDose:
    """A planning system's sum, with the doses of its plans if each has just one."""
    own = [
        other
        for other in doses
        if _includes(dose, other)
        and not (other.is_sum or other.is_partial or _is_for_evaluation(other))
        and other.frame_of_reference_uid == dose.frame_of_reference_uid
    ]
    is_each_once = sorted(uid for other in own for uid in other.plan_uids) == sorted(dose.plan_uids)
    return replace(dose, phases=_phases(own)) if len(own) > 1 and is_each_once else dose


def _linked(doses: Sequence[PlanDose], *relationships: str) -> list[list[PlanDose]]:
    """In groups, each of which hangs together by these relationships."""
    groups: list[list[PlanDose]] = []
    for dose in doses:
        joined = [group for group in groups if any(_names(dose, other, *relationships) for other in group)]
        groups = [group for group in groups if group not in joined]
        groups.append([*(other for group in joined for other in group), dose])
    return groups


def _names(one: PlanDose, other: PlanDose, *relationships: str) -> bool:
    return bool(_related(one, *relationships) & other.plan_uids or _related(other, *relationships) & one.plan_uids)


def _related(dose: PlanDose, *relationships: str) -> set[str]:
    return {uid for plan in dose.plans for uid in plan.related(*relationships)} - dose.plan_uids


def _declared_sums(doses: Sequence[PlanDose]) -> list[PlanDose]:
    groups = (group for group in _linked(doses, *_ADDED) if len(group) > 1 and not _why_not_addable(group))
    return [_sum(group) for group in groups if not _are_rival_sequels(group)]


def _are_rival_sequels(doses: Sequence[PlanDose]) -> bool:
    """Two boosts that follow the same plan, and say nothing of each other, may be two tries."""
    return any(
        _related(one, "PRIOR") & _related(other, "PRIOR") and not _names(one, other, *_ADDED)
        for one, other in combinations(doses, 2)
    )


def _why_not_addable(doses: Sequence[PlanDose]) -> RecordNote | None:
    linked = {dose.ct_uids for dose in doses if dose.is_linked}
    if len({dose.frame_of_reference_uid for dose in doses}) > 1 or len(linked) > 1:
        return RecordNote(RecordReason.SEVERAL_FRAMES)
    for one, other in combinations(doses, 2):
        if one.plan_uids & other.plan_uids or _names(one, other, "ALTERNATIVE"):
            return RecordNote(RecordReason.NOT_ADDABLE, plan_names([one, other]))
        if any(dose.is_sum and len(dose.plan_uids) < 2 for dose in (one, other)):
            return RecordNote(RecordReason.UNLISTED_SUM)
        are_distinct = _names(one, other, *_ADDED) or len({one.fractions, other.fractions} - {None}) > 1
        if _values(one) == _values(other) and not are_distinct:
            return RecordNote(RecordReason.SAME_DOSE, plan_names([one, other]))
    return None


def add_up(doses: Sequence[PlanDose]) -> PlanDose:
    """The sum of all that are for treatment, approved or not. Raises RecordError if some cannot be added."""
    added = _widest([dose for dose in doses if _is_addable(dose)])
    if why := _why_not_addable(added):
        raise RecordError(why)
    return _with_missing_plans(_sum(added)) if len(added) > 1 else added[0]


def _sum(doses: Sequence[PlanDose]) -> PlanDose:
    phases = _phases(doses)
    return phases[0] if len(phases) == 1 else replace(_joined(_in_turn(doses)), phases=phases)


def _phases(doses: Sequence[PlanDose]) -> tuple[PlanDose, ...]:
    """Plans that are delivered in the same fractions are one phase."""
    phases: list[PlanDose] = []
    parts = (each for dose in doses for each in dose.phases or [dose])
    for concurrent in _linked(_in_turn(parts), "CONCURRENT"):
        for same in grouped(concurrent, lambda dose: dose.fractions):
            phases.append(replace(_joined(same), fractions=same[0].fractions) if len(same) > 1 else same[0])
    return tuple(phases)


def _in_turn(doses: Iterable[PlanDose]) -> list[PlanDose]:
    """A boost after the first phase."""
    return sorted(doses, key=lambda dose: (len(_related(dose, "PRIOR")), -dose.peak_gy, dose.label))


def _joined(doses: Sequence[PlanDose]) -> PlanDose:
    notes = (note for dose in doses for note in dose.notes)
    answered = (RecordReason.MISSING_PRIOR, RecordReason.MISSING_CONCURRENT)
    placed = max(doses, key=lambda dose: dose.is_linked)
    return PlanDose(
        grids=tuple(grid for dose in doses for grid in dose.grids),
        label=" + ".join(dose.label or "another plan" for dose in doses) if any(dose.label for dose in doses) else "",
        plan_uids=frozenset().union(*(dose.plan_uids for dose in doses)),
        plans=tuple(plan for dose in doses for plan in dose.plans),
        notes=tuple(dict.fromkeys(note for note in notes if note.reason not in answered)),
        ct_uids=placed.ct_uids,
        is_linked=placed.is_linked,
    )


def _with_missing_plans(dose: PlanDose) -> PlanDose:
    for relationship, reason in zip(_ADDED, (RecordReason.MISSING_PRIOR, RecordReason.MISSING_CONCURRENT), strict=True):
        dose = dose.noting(reason) if _related(dose, relationship) else dose
    return dose


def _precedence(dose: PlanDose) -> tuple[object, ...]:
    order = [None, RecordReason.IN_COURSE, RecordReason.DRAFT]
    why = dose.standing and dose.standing.reason
    rank = order.index(why) if why in order else len(order)
    approved = any(map(is_approved, dose.plans))
    return rank, dose.is_partial, -len(dose.plan_uids), not approved, -dose.peak_gy, dose.label, dose.files[0].digest
