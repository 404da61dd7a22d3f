"""The patient's record as it bears on one job: which doses are to be measured on it, and why the others are not."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import TypeAdapter
from sqlalchemy import select
from sqlalchemy.orm import Session

from contournode.record.objects import DoseHeader, Header, Person, PlanHeader, StructureSetHeader, grouped
from contournode.record.patient import PatientRecord, are_one_person, patient_record
from contournode.record.plan_doses import PlanDose, UnusedDose
from contournode.record.reasons import RecordError, RecordNote, RecordReason
from contournode.storage.data_folder import DataFolder
from contournode.storage.received_sets import ct_of, frame_of, header_of, jobs_of_patient, sets_near
from contournode.storage.tables import DoseFile, Job

DOSE_HEADER, PLAN_HEADER = TypeAdapter(DoseHeader), TypeAdapter(PlanHeader)


@dataclass(frozen=True)
class JobDoses:
    doses: list[PlanDose]  # the course first
    unused: list[tuple[str, RecordNote]]  # each with the name of its plan
    known_uids: set[str]


def dose_files_for(session: Session, job: Job) -> list[DoseFile]:
    is_near = (DoseFile.patient_id == job.patient_id.strip()) | (
        DoseFile.frame_of_reference_uid == (frame_of(job) or None)
    )
    return list(session.scalars(select(DoseFile).where(is_near)))


def job_doses(session: Session, data: DataFolder, job: Job, person: Person, *, add_plans: bool) -> JobDoses:
    """`person` is the CT's patient, of whom the job itself knows only the ID and name."""
    files = dose_files_for(session, job)
    jobs = {each.id: each for each in (job, *jobs_of_patient(session, job.patient_id))}.values()
    ours: list[Header] = []
    unused: list[UnusedDose] = []
    for own in grouped(_headers(files, data), lambda header: header.person):
        if are_one_person([replace(ct_of(job), person=person)], own):
            ours += own
        else:
            why = RecordNote(RecordReason.OTHER_PATIENT)
            unused += [UnusedDose(each, why) for each in own if isinstance(each, DoseHeader)]
    context: list[Header] = [
        *map(ct_of, jobs),
        *map(header_of, sets_near(session, job)),
        *(each for j in jobs for each in _results(j)),
    ]
    whole = patient_record(replace(header, person=person) for header in (*ours, *context))
    record, doses = whole.on(job.series_uid), []
    if add_plans:
        record = _with_their_sum(record)
    contoured = {each.series_uid for each in jobs if each.result}
    for dose in record.doses_to_show():
        if dose.is_linked or len(set(dose.ct_uids)) == 1:
            doses.append(dose)
        elif len(rivals := contoured.intersection(dose.ct_uids)) == 1:
            doses.append(dose.noting(RecordReason.SHARED_FRAME))
        else:
            unused += [UnusedDose(each, RecordNote(RecordReason.SEVERAL_CTS, str(len(rivals)))) for each in dose.files]
    named = {(whole.name_of(each.dose), each.why) for each in (*record.unused, *unused)}
    named |= {("a plan", RecordNote(RecordReason.DAMAGED)) for each in files if each.is_read and not each.header}
    in_order = sorted(named, key=lambda pair: (list(RecordReason).index(pair[1].reason), pair[0], pair[1].details))
    return JobDoses(doses, in_order, {header.uid for header in ours})


def _with_their_sum(record: PatientRecord) -> PatientRecord:
    """Plans that cannot be added stay as they are, each with the note that it may not be the course."""
    parts = tuple(dose for dose in record.doses if dose.standing is None)
    with suppress(RecordError):
        if len(parts) > 1 and (total := replace(record, doses=parts).sum_of_plans()).grids != parts[0].grids:
            in_course = RecordNote(RecordReason.IN_COURSE)
            return replace(record, doses=(total, *(replace(d, standing=d.standing or in_course) for d in record.doses)))
    return record


def _headers(files: list[DoseFile], data: DataFolder) -> list[Header]:
    """A dose whose file was deleted is read from any later export of the same values."""
    held = {each.header.get("digest"): each.file_name for each in files if each.file_kept and each.header.get("digest")}
    return [
        (PLAN_HEADER if each.is_plan else DOSE_HEADER).validate_python(
            each.header | {"path": data.doses / held.get(each.header.get("digest"), each.file_name)}
        )
        for each in files
        if each.header
    ]


def _results(job: Job) -> list[StructureSetHeader]:
    """A plan may refer to the node's own structure set."""
    return [
        StructureSetHeader(
            path=Path(result.file_name),
            uid=result.rtstruct_uid,
            person=Person(""),
            frame_of_reference_uid=result.frame_of_reference_uid,
            ct_series_uids=(job.series_uid,),
        )
        for result in job.results
    ]
