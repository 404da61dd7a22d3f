"""Bringing each job's dose tables up to date, one job at a time and in a process of its own."""

import hashlib
import logging
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from contournode.child_process import ChildOnDemand, T, WorkAbandonedError, WorkerLostError
from contournode.config import Config
from contournode.dose.metrics import parse_metrics
from contournode.dose.protocol import read_protocol
from contournode.errors import ContournodeError
from contournode.formats.dicom.files import read_header
from contournode.geometry.grids import SliceStack
from contournode.record.headers import person_of, read_object
from contournode.record.objects import DoseHeader, Person, PlanHeader
from contournode.record.plan_doses import PlanDose
from contournode.record.reasons import RecordNote, RecordReason
from contournode.record.structure_sets import are_tied, doubt_about_targets, with_targets
from contournode.service.doses.job_record import DOSE_HEADER, PLAN_HEADER, JobDoses, dose_files_for, job_doses
from contournode.service.doses.tabling import StoredTable, TableRequest, make_table
from contournode.storage.data_folder import DataFolder
from contournode.storage.doses import measured_doses
from contournode.storage.job_log import JobLog
from contournode.storage.received_sets import header_of, sets_on
from contournode.storage.states import ReturnState
from contournode.storage.tables import DoseFile, Job, JobEvent, JobResult, MeasuredDose, ReturnedSet

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Contours:
    path: Path
    digest: str
    correction_id: int | None = None
    notes: tuple[RecordNote, ...] = ()
    clinic_set: Path | None = None
    clinic_digest: str = ""


class Doses:
    def __init__(self, config: Config, data: DataFolder, job_log: JobLog, stopping: threading.Event) -> None:
        """Raises ConfigError for a metric that is unknown, or a protocol that cannot be read."""
        self._config, self._data, self._job_log = config, data, job_log
        if config.dose.metrics:
            parse_metrics(config.dose.metrics)
        self._protocols = {name: read_protocol(name) for name in config.protocols}
        self._child = ChildOnDemand(abandon=stopping.is_set)
        self._due: set[int] = set()  # jobs
        self._seen: tuple[int, int] | None = None  # the latest event of a job, and the latest change of a set

    def step(self) -> bool:
        with self._job_log.read() as session:
            self._note_changes(session)
            unread = session.scalar(select(DoseFile).filter_by(is_read=False).limit(1))
        try:
            if unread:
                self._read(unread)
            elif self._due:
                self._due.remove(job_id := min(self._due))
                self._update(job_id)
            else:
                return False
        except WorkAbandonedError:  # the node is stopping, and will look at every dose that it holds when it starts
            return False
        return True

    def close(self) -> None:
        self._child.close()

    def _note_changes(self, session: Session) -> None:
        event_id, change = (
            session.scalar(select(func.max(key))) or 0 for key in (JobEvent.id, ReturnedSet.change_number)
        )
        if self._seen is None:
            queries = [select(DoseFile.patient_id, DoseFile.frame_of_reference_uid).where(DoseFile.file_kept)]
        else:
            jobs = select(Job.patient_id, Job.frame_of_reference_uid).join(JobEvent)
            sets = select(ReturnedSet.patient_id, ReturnedSet.frame_of_reference_uid)
            queries = [jobs.where(JobEvent.id > self._seen[0]), sets.where(ReturnedSet.change_number > self._seen[1])]
        if self._seen != (event_id, change):
            for patient_id, frame_uid in {tuple(row) for query in queries for row in session.execute(query)}:
                self._note_due(session, patient_id, frame_uid)
        self._seen = event_id, change

    def _note_due(self, session: Session, patient_id: str, frame_uid: str) -> None:
        self._due.update(session.scalars(select(Job.id).filter_by(patient_id=patient_id)))
        self._due.update(session.scalars(select(JobResult.job_id).filter_by(frame_of_reference_uid=frame_uid or None)))

    def _in_child(self, call: Callable[[], T]) -> T:
        return self._child.run(call, deadline_seconds=self._config.worker.deadline_seconds)

    def _read(self, file: DoseFile) -> None:
        try:
            header = None if file.header else self._in_child(partial(read_object, self._data.doses / file.file_name))
        except (ContournodeError, WorkerLostError):
            header = None
            log.warning("Dose or plan %d cannot be read.", file.id)
        with self._job_log.write() as session:
            row = session.get_one(DoseFile, file.id)
            row.is_read = True
            if isinstance(header, DoseHeader):
                row.header = DOSE_HEADER.dump_python(header, mode="json", exclude={"path"})
            elif isinstance(header, PlanHeader):
                row.header = PLAN_HEADER.dump_python(header, mode="json", exclude={"path"})
            self._note_due(session, row.patient_id, row.frame_of_reference_uid)

    def _update(self, job_id: int) -> None:
        with self._job_log.read() as session:
            job = session.get_one(Job, job_id)
            if (result := job.result) is None or not dose_files_for(session, job):
                return
            session.refresh(result, ["stack", "job"])
            person, add_plans = self._person(job, result), self._config.adds_plans(job.rule)
            found = job_doses(session, self._data, job, person, add_plans=add_plans)
            contours, before = self._contours(result), measured_doses(session, job)
            if self._config.protocol_of(job.rule):
                contours = self._with_clinic_set(contours[0], sets_on(session, job)), contours[1]
        shown = [_shown(row) for row in before]
        rows = self._rows(result, found, contours, before)
        for position, row in enumerate(rows):
            row.position, row.result_id = position, result.id
        if [_shown(row) for row in rows] == shown:
            return
        with self._job_log.write() as session:
            for row in before:
                if row not in rows:
                    session.delete(session.get_one(MeasuredDose, row.id))
            for row in rows:
                session.merge(row)
        problem = rows[0].problem if rows else ""
        log.info("The dose of job %d is %smeasured.", job_id, "not " * bool(problem))  # a plan's label may be a name

    def _person(self, job: Job, result: JobResult) -> Person:
        try:
            return person_of(read_header(self._data.rtstructs / result.file_name))
        except ContournodeError:
            return Person(job.patient_id.strip(), name=job.patient_name or "")

    def _contours(self, result: JobResult) -> tuple[_Contours, _Contours]:
        """The current contours, and the automatic ones."""
        automatic = _Contours(self._data.rtstructs / result.file_name, result.rtstruct_uid)
        if (correction := result.correction) is None:
            return automatic, automatic
        measured = [(header_of(each), each) for each in result.returns if each.state == ReturnState.MEASURED]
        copies = [each for _, each in measured if _content(each) == _content(correction)]
        held = next((each for each in copies if each.file_kept), correction)
        notes = (RecordNote(RecordReason.CONTOURS_TIED),) * are_tied([header for header, _ in measured])
        current = _Contours(self._data.returned / held.file_name, _content(correction), correction.id, notes)
        return current, replace(automatic, notes=(RecordNote(RecordReason.CONTOURS_DELETED),))

    def _with_clinic_set(self, contours: _Contours, sets: Sequence[ReturnedSet]) -> _Contours:
        """A protocol needs the physician's targets, and is checked on the clinic's organs where it has drawn them."""
        drawn = [each for each in sets if each.is_clinics_own or each.is_current]
        headers = [header_of(each) for each in drawn if each.is_clinics_own]
        own = with_targets(headers)
        if own is None or not drawn[0].is_clinics_own:
            return contours
        first = next(each for each in drawn if header_of(each) == own)
        path, notes = self._data.returned / first.file_name, filter(None, [doubt_about_targets(headers)])
        return replace(contours, clinic_set=path, clinic_digest=_content(first), notes=(*contours.notes, *notes))

    def _rows(
        self, result: JobResult, found: JobDoses, contours: tuple[_Contours, _Contours], before: Sequence[MeasuredDose]
    ) -> list[MeasuredDose]:
        tables = {row.dose_digest: row for row in before if not row.problem}
        rows = [self._row(result, dose, *contours, tables.get(_digest_of(dose))) for dose in found.doses]
        if found.doses and (why := found.doses[0].standing) and why.reason != RecordReason.DRAFT:
            # The first table passes for the treatment's, and that of a rejected or QA plan must not.
            rows.insert(0, _unmeasured("", str(why)))
        # The table of an earlier release stays, if that release has deleted its dose.
        if (earlier := tables.get("")) and not found.known_uids.issuperset(earlier.figures["dose_uids"]):
            rows.insert(len(rows) if found.doses and not found.doses[0].standing else 0, earlier)
        return [*rows, *(_unmeasured(name, str(why)) for name, why in found.unused)]

    def _row(
        self, result: JobResult, dose: PlanDose, current: _Contours, automatic: _Contours, kept: MeasuredDose | None
    ) -> MeasuredDose:
        """A table is made again only if something that goes into it has changed, and the files are still there."""
        has_dose = all(path.exists() for path in dose.paths)
        contours = current if current.path.exists() else automatic
        dose = replace(dose, notes=(*dose.notes, *contours.notes))
        facts = dose.description, dose.standing, dose.notes, dose.fractions, dose.prescription_gy
        phases = [(phase.fractions, phase.prescription_gy) for phase in dose.phases]
        wanted = self._config.dose.metrics, self._protocols.get(self._config.protocol_of(result.job.rule) or "")
        clinic_set = contours.clinic_set if contours.clinic_set and contours.clinic_set.exists() else None
        sets = contours.digest, clinic_set and contours.clinic_digest
        inputs_digest = _digest(_digest_of(dose), sets, facts, phases, wanted)
        is_on_deleted = kept and (
            (contours is not current and kept.correction_id == current.correction_id)
            or (clinic_set != contours.clinic_set and kept.figures.get("has_clinic_set"))
        )
        if kept and (is_on_deleted or not has_dose):
            row = kept
        elif kept and kept.inputs_digest == inputs_digest:
            row, kept.correction_id = kept, contours.correction_id
        elif not has_dose:
            row = _unmeasured(dose.name, str(RecordNote(RecordReason.DELETED)))
        else:
            stack = SliceStack.from_json(result.stack)
            ours = automatic.path if contours.correction_id and automatic.path.exists() else None
            table = self._table(TableRequest(contours.path, stack, dose, *wanted, result.roi_names, clinic_set, ours))
            row = MeasuredDose(measured_at=time.time(), correction_id=contours.correction_id, **vars(table))
            row.dose_digest, row.inputs_digest = _digest_of(dose), inputs_digest
            if table.problem and contours.correction_id and not contours.path.exists():
                self._due.add(result.job_id)  # retention deleted the contours meanwhile
        row.name = dose.name if dose.label or dose.is_sum else f"{dose.name} of up to {dose.peak_gy:.1f} Gy"
        row.standing = str(dose.standing or dose.shortfall or "")
        return row

    def _table(self, request: TableRequest) -> StoredTable:
        try:
            return self._in_child(partial(make_table, request))
        except WorkerLostError as error:
            return StoredTable(problem=f"The process that measures the dose {error}; send the dose again.")
        except ContournodeError as error:
            return StoredTable(problem=str(error))


def _content(returned: ReturnedSet) -> str:
    return _digest(header_of(returned).digest, returned.label, returned.is_approved)


def _unmeasured(name: str, problem: str) -> MeasuredDose:
    empty = dict.fromkeys(("standing", "dose_digest", "inputs_digest"), "")
    return MeasuredDose(name=name, measured_at=time.time(), **empty, **vars(StoredTable(problem)))


def _shown(row: MeasuredDose) -> tuple[object, ...]:
    return row.name, row.standing, row.inputs_digest, row.correction_id, row.problem


def _digest_of(dose: PlanDose) -> str:
    return _digest(sorted(dose.plan_uids), [each.digest for each in dose.files])


def _digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
