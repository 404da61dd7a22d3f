"""Erasing what names a patient, and their results, from the job log and the data folder.

Jobs, results and structure sets stay as empty rows, so that the audit trail, the totals and the trend go on, and no
number is used twice. Each column is erased unless it is listed here, so a new one cannot leak.
"""

import filecmp
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from sqlalchemy import JSON, String, delete, exists, inspect, select
from sqlalchemy.orm import Session

from contournode.storage import lifecycle
from contournode.storage.data_folder import DataFolder
from contournode.storage.states import JobState
from contournode.storage.tables import Base, DoseFile, Job, JobResult, MeasuredDose, ReturnedSet

_ERASED = "erased-"
# Numbers, times and states name nobody, and stay. So does this text.
_KEPT = {"source_ae_title", "source_host", "called_ae_title", "rule", "template", "model_version", "images_digest"}
_KEPT |= {"source", "chosen_destinations", "stage_seconds"}
# Objects are matched by these, so each gets a value of its own: an empty one would match another's.
_KEYS = {"patient_id", "series_uid", "study_uid", "frame_of_reference_uid", "rtstruct_uid", "digest"}


def erase_expired(session: Session, data: DataFolder, *, before: float, limit: int) -> int:
    """Erase up to `limit` of each kind that nothing has happened to since `before`, and say how many in all.

    The files go first, so that a kill leaves work that the next call finds again.
    """
    newer_set = exists().where(
        ReturnedSet.result_id == JobResult.id, JobResult.job_id == Job.id, ReturnedSet.received_at > before
    )
    newer_dose = exists().where(
        DoseFile.patient_id == Job.patient_id,
        DoseFile.frame_of_reference_uid == Job.frame_of_reference_uid,
        DoseFile.received_at > before,
    )
    finished = Job.state.in_((JobState.DONE, JobState.SKIPPED, JobState.CANCELLED)) & ~Job.images_kept
    expired = select(Job).where(finished, Job.changed_at <= before, ~Job.series_uid.startswith(_ERASED))
    jobs = session.scalars(expired.where(~newer_set, ~newer_dose).limit(limit)).all()
    stems = tuple(f"{job.file_stem}-" for job in jobs)
    ours, copies = (_files_of(stems, folder) for folder in (data.rtstructs, data.results))
    for copy in copies:
        originals = (each for each in ours if copy.stem.startswith(each.stem))
        if any(filecmp.cmp(copy, each, shallow=False) for each in originals):  # or it is the user's now
            copy.unlink()
    for file in ours:
        file.unlink()
    for job in jobs:
        _erase_job(session, data, job)

    def of_no_job(table: type[ReturnedSet] | type[DoseFile]) -> list[Any]:
        has_job = exists().where(Job.patient_id == table.patient_id)
        found = select(table).where(table.received_at <= before, ~table.digest.startswith(_ERASED), ~has_job)
        return list(session.scalars(found.limit(limit)))

    sets, doses = of_no_job(ReturnedSet), of_no_job(DoseFile)
    for returned in sets:
        _erase_set(data, returned)
    for dose in doses:
        (data.doses / dose.file_name).unlink(missing_ok=True)
        session.delete(dose)
    return len(jobs) + len(sets) + len(doses)


def _files_of(stems: tuple[str, ...], folder: Path) -> list[Path]:
    entries = os.scandir(folder) if stems and folder.is_dir() else ()
    return [Path(entry) for entry in entries if entry.name.startswith(stems) and entry.is_file()]


def _erase_job(session: Session, data: DataFolder, job: Job) -> None:
    for folder in (data.spool, data.exported):
        with suppress(FileNotFoundError):
            shutil.rmtree(folder / job.file_stem)
    for result in job.results:
        session.execute(delete(MeasuredDose).filter_by(result_id=result.id))
        for returned in result.returns:
            _erase_set(data, returned)
        _blank(result, f"result-{result.id}")
    _blank(job, str(job.id))
    lifecycle.erase(session, job)


def _erase_set(data: DataFolder, returned: ReturnedSet) -> None:
    (data.returned / returned.file_name).unlink(missing_ok=True)
    _blank(returned, f"set-{returned.id}")
    returned.file_kept = False


def _blank(row: Base, name: str) -> None:
    for column in inspect(type(row)).columns:
        value = getattr(row, column.name)
        if column.name in _KEYS:
            setattr(row, column.name, f"{_ERASED}{name}")
        elif value and column.name not in _KEPT and type(column.type) in (String, JSON):
            setattr(row, column.name, None if column.nullable else type(value)())
