"""Doses in the job log, as plain values."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session

from contournode.storage.received_sets import header_of, jobs_of_patient
from contournode.storage.states import local_time
from contournode.storage.tables import DoseFile, Job, JobResult, MeasuredDose, ReturnedSet


def measured_doses(session: Session, job: Job) -> Sequence[MeasuredDose]:
    """The course, then each plan, then the doses that are not used."""
    own = select(MeasuredDose).filter_by(result_id=job.result and job.result.id)
    return session.scalars(own.order_by(MeasuredDose.position)).all()


def measured_dose(session: Session, job: Job, position: int = 0) -> MeasuredDose | None:
    return next((each for each in measured_doses(session, job) if each.position == position), None)


def describe_dose(session: Session, job: Job) -> dict[str, Any] | None:
    """The first table, with every plan's under "plans" and the doses that have none under "not_used"."""
    if job.result is None or not (found := measured_doses(session, job)):
        return None
    entries = [_entry(session, job.result, each) for each in found]
    unused = [{"plan": each.name, "problem": each.problem} for each in found if each.problem and each.name]
    return entries[0] | {"plans": [entry for entry in entries if not entry["problem"]], "not_used": unused}


def _entry(session: Session, result: JobResult, measured: MeasuredDose) -> dict[str, Any]:
    used = session.get(ReturnedSet, measured.correction_id) if measured.correction_id else None
    basis = f"On the corrected contours{_which(used)}." if used else "On the automatic contours."
    if measured.figures.get("has_clinic_set"):
        basis = f"On the clinic's own contours, and for the rest on the {'corrected' if used else 'automatic'} ones."
    if not measured.problem and result.correction is not used:
        basis += " They are not the current contours; if this does not change, send the dose and those contours again."
    return {
        "position": measured.position,
        "plan": measured.name,
        "standing": measured.standing or None,
        "measured_at": local_time(measured.measured_at),
        "edition": f"{measured.id}.{measured.measured_at:.3f}",
        "corrected": used is not None,
        "structure_set_uid": used.rtstruct_uid if used else result.rtstruct_uid,
        "basis": basis,
        "problem": measured.problem or None,
        **{"dose_uids": [], "structures": [], "text": None, "histogram": None} | measured.figures,
    }


def chart_report(session: Session, job: Job, measured: MeasuredDose) -> dict[str, Any] | None:
    """What `dose.chart` prints, with what the node knows beyond the table. None for a table of an earlier release."""
    if job.result is None or "facts" not in (entry := _entry(session, job.result, measured)):
        return None
    facts = [
        [name, entry["basis"] if name == "Contours" and entry["corrected"] else value] for name, value in entry["facts"]
    ]
    cautions = dict.fromkeys(filter(None, (entry["standing"], *entry["cautions"])))
    return entry | {
        "facts": [*facts, ["Job", f"{job.id}, measured {entry['measured_at'][:16].replace('T', ' ')}"]],
        "cautions": list(cautions),
    }


def _which(used: ReturnedSet) -> str:
    date = next(filter(None, header_of(used).dates), "") if used.header else ""
    named = f' "{used.label}"' if used.label else ""
    dated = f" of {date[:4]}-{date[4:6]}-{date[6:8]} {date[8:10]}:{date[10:12]}" if date else ""
    return f", the {'approved' if used.is_approved else 'unapproved'} set{named}{dated}"


def list_doses(session: Session) -> list[dict[str, Any]]:
    """The doses that the node holds, each with the jobs that have a table of it."""
    listed, uids = [], {}
    for each in session.scalars(
        select(DoseFile).where(~DoseFile.is_plan, DoseFile.file_kept).order_by(DoseFile.id)
    ).all():
        jobs = jobs_of_patient(session, each.patient_id)
        for job in (job for job in jobs if job.id not in uids):
            uids[job.id] = {uid for row in measured_doses(session, job) for uid in row.figures.get("dose_uids", ())}
        listed.append(
            {
                "received_at": local_time(each.received_at),
                "source": each.source,
                "patient_id": each.patient_id,
                "frame_of_reference_uid": each.frame_of_reference_uid,
                "jobs": [job.id for job in jobs if each.header.get("uid") in uids[job.id]],
            }
        )
    return listed
