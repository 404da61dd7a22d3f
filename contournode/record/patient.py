"""The record of one patient, from the headers of their objects."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from contournode.record.courses import add_up, arranged, is_approved, plan_names, standings
from contournode.record.objects import CtHeader, DoseHeader, Header, PlanHeader, StructureSetHeader, grouped
from contournode.record.plan_doses import PlanDose, UnusedDose, doses_of_plan
from contournode.record.reasons import RecordError, RecordNote, RecordReason
from contournode.record.scans import CtMatch, CtSeries, drawn_on, in_frame
from contournode.record.structure_sets import ranked


@dataclass(frozen=True)
class PatientRecord:
    cts: tuple[CtSeries, ...]
    structure_sets: tuple[StructureSetHeader, ...]  # the current one first
    plans: tuple[PlanHeader, ...]  # the latest state of each RTPLAN
    doses: tuple[PlanDose, ...] = ()  # each plan's dose and each sum, the treatment's first
    unused: tuple[UnusedDose, ...] = ()  # the RTDOSE files that are in none of those

    @property
    def has_dose(self) -> bool:
        """Whether there is a dose grid at all, usable or not."""
        return bool(self.doses) or any(each.dose.has_grid for each in self.unused)

    def course(self) -> PlanDose:
        """The dose of the whole treatment. Raises RecordError unless one dose is known to be that."""
        dose = self.only_dose()
        if dose.standing:
            raise RecordError(dose.standing)
        if dose.shortfall:
            raise RecordError(RecordNote(RecordReason.NOT_WHOLE, str(dose.shortfall)))
        if wanting := self._plans_awaited(dose):
            raise RecordError(RecordNote(RecordReason.DOSE_MISSING, plan_names(wanting)))
        # An unreadable dose of a plan whose RTPLAN is not here may be the boost.
        known = {uid for each in self.doses for uid in each.plan_uids} | {plan.uid for plan in self.plans}
        for each in self.unused:
            if each.why.reason in _LOST and not known.issuperset(each.dose.plan_uids):
                raise RecordError(each.why)
        return dose

    def only_dose(self) -> PlanDose:
        """The treatment's dose or else the only one, whole or not. Raises RecordError if there is none, or a choice."""
        rivals = [dose for dose in self._some_doses() if dose.standing is None] or self.doses
        if len(rivals) > 1:
            is_one_plan = len({dose.plan_uids for dose in rivals}) == 1 and rivals[0].plan_uids
            if len({dose.frame_of_reference_uid for dose in rivals}) > 1 and is_one_plan:
                raise RecordError(RecordNote(RecordReason.SEVERAL_FRAMES))
            if is_one_plan:
                raise RecordError(RecordNote(RecordReason.CALCULATED_TWICE, rivals[0].name))
            raise RecordError(RecordNote(RecordReason.SEVERAL_PLANS, plan_names(rivals)))
        return self._noting_other_plans(rivals[0])

    def sum_of_plans(self) -> PlanDose:
        """For a user who says that the plans add up. Raises RecordError if they cannot."""
        if all(dose.standing for dose in self._some_doses()):
            return self.only_dose()
        total = add_up(self.doses)
        # A plan whose dose cannot be read must not drop out of the sum unseen.
        for each in self.unused:
            if each.why.reason in _LOST and not total.plan_uids.issuperset(each.dose.plan_uids or [""]):
                raise RecordError(each.why)
        return self._noting_other_plans(total)

    def dose_asked_for(self, *, add_plans: bool) -> PlanDose:
        """The sum or the only dose. It is not taken for the course while a plan that may be part of that has none."""
        dose = self.sum_of_plans() if add_plans else self.only_dose()
        has_metersets = any(plan.has_metersets for plan in dose.plans)
        wanting = self._plans_without_dose() if add_plans else self._plans_awaited(dose)
        wanting = [plan for plan in wanting if plan.has_metersets >= has_metersets]
        if not (wanting and dose.has(RecordReason.PLANS_WITHOUT_DOSE)):
            return dose
        notes = tuple(note for note in dose.notes if note.reason != RecordReason.PLANS_WITHOUT_DOSE)
        why = RecordNote(RecordReason.DOSE_MISSING, plan_names(wanting))
        return replace(dose, notes=notes).noting(RecordReason.NOT_THE_COURSE, str(why))

    def doses_to_show(self) -> tuple[PlanDose, ...]:
        """Every dose. Those that might pass for the course, but are not known to be that, have a note that says why."""
        try:
            return self.course(), *self.doses[1:]
        except RecordError as error:
            doubt = str(error)
        return tuple(
            dose if dose.standing or dose.shortfall else dose.noting(RecordReason.NOT_THE_COURSE, doubt)
            for dose in self.doses
        )

    def planning_ct(self, dose: PlanDose | None = None) -> CtSeries:
        """The one that a dose was calculated on, or else the only one. Raises RecordError if there is no one such."""
        cts = [ct for ct in self.cts if ct.can_be_planned_on]
        if not cts:
            raise RecordError(RecordNote(RecordReason.NO_CT))
        if dose is None and len(cts) > 1:
            raise RecordError(RecordNote(RecordReason.NO_DOSE_TO_CHOOSE_BY, str(len(cts))))
        fitting = [ct for ct in cts if dose is None or ct.uid in dose.ct_uids]
        if len(fitting) > 1:
            raise RecordError(RecordNote(RecordReason.SEVERAL_CTS, str(len(fitting))))
        if dose and dose.is_linked and not fitting:
            raise RecordError(RecordNote(RecordReason.CT_MISSING, dose.ct_uids[0]))
        if not fitting:
            raise RecordError(RecordNote(RecordReason.NO_CT_IN_FRAME))
        return fitting[0]

    def on(self, series_uid: str) -> "PatientRecord":
        """Only what fits one CT. The doses of other CTs are among the unused."""
        unused = list(self.unused)
        frames = {image.frame_of_reference_uid for ct in self.cts if ct.uid == series_uid for image in ct.images}
        for dose in (dose for dose in self.doses if series_uid not in dose.ct_uids):
            why = RecordNote(RecordReason.OTHER_FRAME)
            if dose.frame_of_reference_uid in frames and dose.ct_uids:
                why = RecordNote(RecordReason.OTHER_CT, dose.ct_uids[0])
            unused += [UnusedDose(each, why) for each in dose.files]
        doses = [dose for dose in self.doses if series_uid in dose.ct_uids]
        if elsewhere := [dose for dose in self.doses if dose not in doses and dose.standing is None]:
            names = f"{plan_names(elsewhere)}, on another CT"
            doses = [dose if dose.standing else dose.noting(RecordReason.OTHER_PLANS, names) for dose in doses]
        sets = {each.uid: series_uid in self.drawn_on(each).uids for each in self.structure_sets}
        return PatientRecord(
            tuple(ct for ct in self.cts if ct.uid == series_uid),
            tuple(each for each in self.structure_sets if sets[each.uid]),
            tuple(
                plan
                for plan in self.plans
                if sets.get(plan.structure_set_uid, plan.frame_of_reference_uid in {"", *frames})
            ),
            tuple(doses),
            tuple(dict.fromkeys(unused)),
        )

    def name_of(self, dose: DoseHeader) -> str:
        """That of its plan, as it stands in a sentence."""
        return plan_names(plan for plan in self.plans if plan.uid in dose.plan_uids) or "a plan"

    def drawn_on(self, structures: StructureSetHeader) -> CtMatch:
        return drawn_on(structures, self.cts)

    def _calculated_on(self, dose: DoseHeader, plans: Sequence[PlanHeader]) -> CtMatch:
        frame = dose.frame_of_reference_uid
        for uids in ({dose.structure_set_uid}, {plan.structure_set_uid for plan in plans}):
            sets = [each for each in self.structure_sets if each.uid in uids and each.frame_of_reference_uid == frame]
            if matches := [self.drawn_on(each) for each in sets]:
                best = [match for match in matches if match.is_linked] or matches
                return replace(best[0], uids=tuple(sorted({uid for match in best for uid in match.uids})))
        return CtMatch(in_frame(frame, self.cts))

    def _some_doses(self) -> tuple[PlanDose, ...]:
        if not self.doses:
            whys = sorted(
                (each.why for each in self.unused), key=lambda why: why.reason not in (*_LOST, RecordReason.OTHER_CT)
            )
            raise RecordError(next(iter(whys), RecordNote(RecordReason.NO_DOSE)))
        return self.doses

    def _plans_without_dose(self) -> list[PlanHeader]:
        settled = {*standings(self.plans), *(uid for dose in self.doses for uid in dose.plan_uids)}
        return [plan for plan in self.plans if plan.uid not in settled]

    def _plans_awaited(self, dose: PlanDose) -> list[PlanHeader]:
        """Those without a dose that may belong to the same course as this one."""
        approved = any(map(is_approved, dose.plans))
        return [
            plan
            for plan in self._plans_without_dose()
            if (plan.has_metersets or plan.related("PRIOR", "CONCURRENT") & dose.plan_uids)
            and is_approved(plan) >= approved
            and (is_approved(plan) or plan.frame_of_reference_uid in ("", dose.frame_of_reference_uid))
        ]

    def _noting_other_plans(self, dose: PlanDose) -> PlanDose:
        wanting = self._plans_without_dose()
        # One plan that no dose refers to, beside a dose whose plan is not here, is no sign of a second plan.
        if len(wanting) > len(dose.plan_uids) - len(dose.plans):
            dose = dose.noting(RecordReason.PLANS_WITHOUT_DOSE, plan_names(wanting))
        drafts = [each for each in self.doses if each.standing and each.standing.reason == RecordReason.DRAFT]
        if left_out := [each for each in drafts if not each.plan_uids <= dose.plan_uids]:
            dose = dose.noting(RecordReason.OTHER_PLANS, f"{plan_names(left_out)}, for want of approval")
        return dose


# Reasons for which a dose that was meant to count does not.
_LOST = (RecordReason.UNREADABLE, RecordReason.MISSING_PLANES, RecordReason.CALCULATED_TWICE, RecordReason.ZERO)


def patient_record(headers: Iterable[Header]) -> PatientRecord:
    """Raises RecordError if the objects are of two people."""
    given = sorted(headers, key=lambda header: (repr(header), header.person, header.path))
    if len(people(given)) > 1:
        raise RecordError(RecordNote(RecordReason.TWO_PEOPLE))
    images = {(header, header.path): header for header in given if isinstance(header, CtHeader)}
    given = list(dict.fromkeys(given))
    versions = grouped((header for header in given if isinstance(header, PlanHeader)), lambda plan: plan.uid)
    record = PatientRecord(
        # Two files with one UID are both kept, since the series' reader knows a copy from a clash.
        tuple(CtSeries(tuple(same)) for same in grouped(images.values(), lambda image: image.series_uid)),
        tuple(ranked([header for header in given if isinstance(header, StructureSetHeader)])),
        tuple(sorted(map(_latest_state, versions), key=lambda plan: (plan.dates, plan.label, plan.uid))),
    )
    files = [header for header in given if isinstance(header, DoseHeader)]
    plans = {dose: _plans_of(dose, files, record.plans) for dose in files}
    doses, unused = [], []
    for same in grouped(files, lambda dose: (_subject_of(dose), record._calculated_on(dose, plans[dose]))):
        first, match = same[0], record._calculated_on(same[0], plans[same[0]])
        found, left = doses_of_plan(same, plans[first])
        unused += left
        for dose in found:
            if dose.plans and dose.plans[0].uid not in first.plan_uids:
                dose = dose.noting(RecordReason.PLAN_ASSUMED, plan_names(dose.plans))
            dose = dose.noting(RecordReason.CT_ASSUMED) if match.is_assumed else dose
            doses.append(replace(dose, ct_uids=match.uids, is_linked=match.is_linked))
    return replace(record, doses=tuple(arranged(doses, record.plans)), unused=tuple(unused))


def record_for_set(structures: StructureSetHeader, headers: Sequence[Header]) -> PatientRecord:
    """The record on the CT that a set is drawn on, where no CT is at hand. All of it, if no dose is in that frame."""
    person = next(header.person for header in headers if isinstance(header, DoseHeader))
    sets = [each for each in (structures, *headers) if isinstance(each, StructureSetHeader)]
    cts = [
        CtHeader(
            path=each.path,
            uid="",
            person=person,
            series_uid=uid,
            frame_of_reference_uid=each.frame_of_reference_uid,
            slices=2,
        )
        for each in sets
        for uid in each.ct_series_uids
    ]
    record = patient_record(replace(header, person=person) for header in (structures, *headers, *cts))
    is_in_frame = any(dose.frame_of_reference_uid == structures.frame_of_reference_uid for dose in record.doses)
    return record.on(structures.ct_series_uids[0]) if structures.ct_series_uids and is_in_frame else record


def _latest_state(versions: Sequence[PlanHeader]) -> PlanHeader:
    """A plan keeps its UID when it is approved or rejected."""
    return max(
        versions,
        key=lambda plan: (
            plan.approval in ("APPROVED", "REJECTED"),
            plan.dates[1:],
            plan.approval == "REJECTED",
            plan.dates,
        ),
    )


def _subject_of(dose: DoseHeader) -> tuple[object, ...]:
    """Doses that name no plan are never parts of each other, unless they are planes or copies."""
    unnamed = () if dose.plan_uids else dose.series_uid if dose.plane_mm is not None else dose.digest
    return dose.plan_uids, dose.summation == "MULTI_PLAN", dose.frame_of_reference_uid, unnamed


def _plans_of(dose: DoseHeader, doses: Sequence[DoseHeader], plans: Sequence[PlanHeader]) -> list[PlanHeader]:
    """Those that it refers to. Where an anonymiser broke that, the plan if both are the only ones without the other."""
    if named := [plan for plan in plans if plan.uid in dose.plan_uids]:
        return named
    if not (dose.is_anonymised or not dose.plan_uids) or len(dose.plan_uids) > 1 or dose.summation == "MULTI_PLAN":
        return []
    known, frame = {plan.uid for plan in plans}, dose.frame_of_reference_uid
    nearby = [each for each in doses if each.frame_of_reference_uid == frame and each.has_grid]
    orphans = {_subject_of(each) for each in nearby if known.isdisjoint(each.plan_uids)}
    known -= {uid for each in doses for uid in each.plan_uids}
    free = [plan for plan in plans if plan.uid in known and plan.frame_of_reference_uid in ("", frame)]
    return free if len(free) == len(orphans) == 1 else []


def people(headers: Iterable[Header]) -> list[list[Header]]:
    """The objects of each person."""
    groups: list[list[list[Header]]] = []
    for own in sorted(grouped(headers, lambda header: header.person), key=lambda own: own[0].person):
        if group := next((group for group in groups if all(are_one_person(own, other) for other in group)), None):
            group.append(own)
        else:
            groups.append([own])
    return [[header for own in group for header in own] for group in groups]


def are_one_person(ours: Sequence[Header], theirs: Sequence[Header]) -> bool:
    """Under one Patient ID, one detail may differ, as after a marriage or a typing error, if something ties the two."""
    one, other = ours[0].person, theirs[0].person
    differences = one.differences(other)
    if one.patient_id != other.patient_id or len(differences) != 1:
        return one.patient_id == other.patient_id and not differences
    places = [{uid for each in own for uid in (each.study_uid, each.frame_of_reference_uid)} for own in (ours, theirs)]
    return bool(places[0] & places[1] - {""}) or "" != one.birth_date == other.birth_date
