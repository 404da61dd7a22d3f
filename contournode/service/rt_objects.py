"""Keeping the structure sets, plans and doses that are sent to the node, and deleting their files in time."""

import hashlib
import logging
import time
from collections.abc import Callable
from pathlib import Path

from pydicom import Dataset
from pydicom.uid import RTDoseStorage, RTStructureSetStorage
from sqlalchemy import exists, func, select
from sqlalchemy.orm import Session

from contournode import durable
from contournode.formats.dicom.files import optional, printable, refusing_damage
from contournode.record.headers import drawn_in_frame, drawn_on_series, person_of
from contournode.storage.data_folder import DataFolder
from contournode.storage.job_log import JobLog
from contournode.storage.received_sets import note_change
from contournode.storage.states import ReturnState
from contournode.storage.tables import DoseFile, Job, ReturnedSet

log = logging.getLogger(__name__)

_LEAST_DAYS = 1  # a dose or a set may come before its CT, even where no images are kept


def keep_rt_object(file: Path, header: Dataset, source: str, data: DataFolder, job_log: JobLog) -> None:
    """Move a file in, and return once it and its row are safe. A repeat restores the file, or retries a failure."""
    with file.open("rb") as content:
        digest = hashlib.file_digest(content, "sha256").hexdigest()[:32]
    durable.sync(file)
    is_set = optional(header, "SOPClassUID") == RTStructureSetStorage
    with job_log.write() as session:
        row = _set_row(session, digest, header) if is_set else _dose_row(session, digest, header)
        if not row.file_kept:
            row.received_at, row.source, row.patient_id = time.time(), source, person_of(header).patient_id
        row.file_kept = True
        durable.move(file, (data.returned if is_set else data.doses) / row.file_name)
        session.add(row)
    kind = "Structure set" if isinstance(row, ReturnedSet) else "Plan" if row.is_plan else "Dose"
    log.info("%s %d came from %s.", kind, row.id, source)


def _set_row(session: Session, digest: str, header: Dataset) -> ReturnedSet:
    if known := session.scalar(select(ReturnedSet).filter_by(digest=digest)):
        if known.state == ReturnState.FAILED or (known.state == ReturnState.UNMATCHED and not known.file_kept):
            known.state, known.starts = ReturnState.WAITING, 0
        elif known.change_number:
            note_change(session, known)
        return known
    with refusing_damage("A structure set"):
        return ReturnedSet(
            digest=digest,
            rtstruct_uid=printable(header.get("SOPInstanceUID") or ""),
            is_approved=header.get("ApprovalStatus") == "APPROVED",
            series_uid=next(iter(drawn_on_series(header)), ""),
            frame_of_reference_uid=drawn_in_frame(header),
        )


def _dose_row(session: Session, digest: str, header: Dataset) -> DoseFile:
    row = session.scalar(select(DoseFile).filter_by(digest=digest)) or DoseFile(
        digest=digest,
        frame_of_reference_uid=printable(optional(header, "FrameOfReferenceUID") or ""),
        is_plan=optional(header, "SOPClassUID") != RTDoseStorage,
    )
    row.is_read = False
    return row


def delete_expired_returns(
    data: DataFolder, job_log: JobLog, keep_days: float, clock: Callable[[], float] = time.time
) -> bool:
    """Delete the files of some structure sets, and say whether there were any. Their figures stay."""
    # A clinic's own set lasts as long as its CT, or a retry would leave its targets out.
    has_ct = exists().where(Job.patient_id == ReturnedSet.patient_id, Job.images_kept)
    awaits_ct = ReturnedSet.result_id.is_(None) & (ReturnedSet.received_at > clock() - _LEAST_DAYS * 86400)
    expired = select(ReturnedSet).where(
        ReturnedSet.file_kept,
        ReturnedSet.change_number > 0,
        ReturnedSet.state != ReturnState.WAITING,
        ReturnedSet.clinic_digest.is_(None) | ~(has_ct | awaits_ct),
        ReturnedSet.received_at <= clock() - keep_days * 86400,
    )
    with job_log.write() as session:
        found = session.scalars(expired.limit(100)).all()
        for returned in found:
            returned.file_kept = False
            (data.returned / returned.file_name).unlink(missing_ok=True)
    return bool(found)


def delete_expired_doses(
    data: DataFolder, job_log: JobLog, keep_days: float, clock: Callable[[], float] = time.time
) -> bool:
    """Delete one patient's files together, so that no plan is left with only some of its beams. The tables stay."""
    is_old = func.max(DoseFile.received_at) <= clock() - max(keep_days, _LEAST_DAYS) * 86400
    patients = select(DoseFile.patient_id).where(DoseFile.file_kept).group_by(DoseFile.patient_id)
    with job_log.write() as session:
        patient_id = session.scalar(patients.having(is_old, func.min(DoseFile.is_read)).limit(1))
        has_job = session.scalar(select(exists().where(Job.patient_id == patient_id)))
        for each in session.scalars(select(DoseFile).filter_by(patient_id=patient_id)).all():
            (data.doses / each.file_name).unlink(missing_ok=True)
            each.file_kept = False
            if not has_job or not each.header:
                session.delete(each)
    return patient_id is not None
