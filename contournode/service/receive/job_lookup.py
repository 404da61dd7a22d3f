"""The job that an object belongs to: one for each series of each patient."""

import logging
from dataclasses import asdict, dataclass
from typing import Self

from pydicom import Dataset
from sqlalchemy import bindparam, select
from sqlalchemy.orm import Session

from contournode.errors import UnsafeScanError
from contournode.formats.dicom.completeness import is_projection
from contournode.formats.dicom.files import attribute, optional, printable, refusing_damage
from contournode.formats.dicom.phases import phase_of
from contournode.service.receive.transfers import Transfer
from contournode.storage import lifecycle
from contournode.storage.reasons import Cause, Reason
from contournode.storage.tables import Job

log = logging.getLogger(__name__)

_JOBS_OF_SERIES = select(Job).where(Job.series_uid == bindparam("uid")).order_by(Job.id)  # built once: every image asks


@dataclass(frozen=True)
class SeriesKey:
    series_uid: str
    patient_id: str
    patient_name: str

    @classmethod
    def of(cls, header: Dataset) -> Self:
        """Raises UnsafeScanError."""
        with refusing_damage("An image"):
            series_uid = str(attribute(header, "SeriesInstanceUID") or "")
            if not 0 < len(series_uid) <= 128 or not attribute(header, "SOPInstanceUID"):
                raise UnsafeScanError("An image has no usable Series Instance UID or SOP Instance UID.")
            return cls(series_uid, _text(header, "PatientID"), _text(header, "PatientName").rstrip("^= "))

    def find(self, session: Session) -> Job | None:
        return next(filter(self._is_patient_of, jobs_of_series(session, self.series_uid)), None)

    def find_or_create(self, session: Session, header: Dataset, transfer: Transfer) -> Job:
        if job := self.find(session):
            return job
        earlier = jobs_of_series(session, self.series_uid)
        reason = Reason(Cause.SHARED_SERIES_UID, job=earlier[-1].id) if earlier else Reason()
        job = Job(**asdict(self))
        describe(job, header)
        note_origin(job, transfer)
        lifecycle.apply(job, lifecycle.Event.OPENED, reason)
        session.add(job)
        session.flush()
        log.info("Job %d is receiving from %s. %s", job.id, transfer.source, job.reason_in_words())
        return job

    def _is_patient_of(self, job: Job) -> bool:
        has_the_name = job.patient_name is None or job.patient_name.casefold() == self.patient_name.casefold()
        return has_the_name and job.patient_id.strip() == self.patient_id.strip()


def jobs_of_series(session: Session, series_uid: str) -> list[Job]:
    return list(session.scalars(_JOBS_OF_SERIES, {"uid": series_uid}))


def describe(job: Job, header: Dataset) -> None:
    job.study_uid, job.series_description = _text(header, "StudyInstanceUID"), _text(header, "SeriesDescription")
    job.frame_of_reference_uid = _text(header, "FrameOfReferenceUID")
    job.is_projection = is_projection(header)
    job.phase = None if job.is_projection else phase_of(header)


def note_origin(job: Job, transfer: Transfer) -> None:
    job.source_ae_title, job.source_host = transfer.source.ae_title, transfer.source.host
    job.called_ae_title, job.rule_skips = transfer.called_ae_title, False


def is_readdressed(job: Job, transfer: Transfer) -> bool:
    """Whether another rule may now apply. An archive that forwards a series back must not undo its sender's choice."""
    if transfer.source.ae_title == job.source_ae_title:
        return transfer.called_ae_title != job.called_ae_title and transfer.source.host == job.source_host
    return job.rule_skips


def _text(header: Dataset, keyword: str) -> str:
    return printable(optional(header, keyword) or "")
