"""Doses in the job log, as plain values."""

from typing import Any

from sqlalchemy import and_, func, select
from sqlalchemy.orm import Session

from contournode.storage.states import local_time
from contournode.storage.tables import DoseFile, Job, JobResult, MeasuredDose

IS_FOR_THE_RESULT = and_(
    ~DoseFile.is_plan,
    DoseFile.frame_of_reference_uid == JobResult.frame_of_reference_uid,
    DoseFile.patient_id == func.trim(Job.patient_id),
    JobResult.revision == Job.revision,
)


def measured_dose(session: Session, job: Job) -> MeasuredDose | None:
    return session.get(MeasuredDose, job.result.id) if job.result else None


def describe_dose(session: Session, job: Job) -> dict[str, Any] | None:
    if job.result is None or (measured := measured_dose(session, job)) is None:
        return None
    basis = f"On the {'corrected' if measured.is_corrected else 'automatic'} contours."
    if job.result.correction and job.result.correction.id != measured.latest_correction_id:
        basis += " Newer contours have come back; if this does not follow them, send the dose again."
    return {
        "measured_at": local_time(measured.measured_at),
        "edition": f"{measured.result_id}.{measured.latest_file_id}.{measured.latest_correction_id}",
        "corrected": measured.is_corrected,
        "basis": basis,
        "problem": measured.problem or None,
        **{"dose_uids": [], "structures": [], "text": None, "histogram": None} | measured.figures,
    }


def list_doses(session: Session) -> list[dict[str, Any]]:
    """The doses that the node holds, each with the jobs that it fits."""
    matches = select(Job.id).join(JobResult).join(DoseFile, IS_FOR_THE_RESULT).order_by(Job.id)
    return [
        {
            "received_at": local_time(each.received_at),
            "source": each.source,
            "patient_id": each.patient_id,
            "frame_of_reference_uid": each.frame_of_reference_uid,
            "jobs": list(session.scalars(matches.where(DoseFile.id == each.id))),
        }
        for each in session.scalars(select(DoseFile).where(~DoseFile.is_plan).order_by(DoseFile.id)).all()
    ]
