"""The structure sets that were sent to the node, and the jobs whose CT each is drawn on."""

from collections.abc import Iterable
from datetime import datetime
from pathlib import Path

from pydantic import TypeAdapter
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from contournode.record.objects import CtHeader, Person, StructureSetHeader
from contournode.record.scans import CtSeries, drawn_on
from contournode.record.structure_sets import ranked
from contournode.storage.tables import Job, ReturnedSet

SET_HEADER = TypeAdapter(StructureSetHeader)


def header_of(returned: ReturnedSet) -> StructureSetHeader:
    """Of one that has not been read, the little that its row says."""
    if returned.header:
        return SET_HEADER.validate_python(returned.header)
    return StructureSetHeader(
        path=Path(returned.file_name),
        uid=returned.rtstruct_uid,
        person=Person(returned.patient_id.strip()),
        frame_of_reference_uid=returned.frame_of_reference_uid,
        dates=(f"{datetime.fromtimestamp(returned.received_at):%Y%m%d%H%M%S%f}",),
        approval="APPROVED" if returned.is_approved else "",
        ct_series_uids=(returned.series_uid,) if returned.series_uid else (),
        digest=returned.digest,
    )


def note_change(session: Session, returned: ReturnedSet) -> None:
    """So that the dose tables follow."""
    returned.change_number = (session.scalar(select(func.max(ReturnedSet.change_number))) or 0) + 1


def frame_of(job: Job) -> str:
    """The first release noted it only in a job's results."""
    return job.frame_of_reference_uid or next((result.frame_of_reference_uid for result in job.results), "")


def ct_of(job: Job) -> CtHeader:
    return CtHeader(
        path=Path(job.file_stem),
        uid="",
        person=Person(job.patient_id.strip()),
        study_uid=job.study_uid,
        series_uid=job.series_uid,
        frame_of_reference_uid=frame_of(job),
        slices=job.image_count,
        is_projection=job.is_projection,
    )


def jobs_of_patient(session: Session, patient_id: str) -> list[Job]:
    return list(
        session.scalars(select(Job).where(Job.patient_id.in_({patient_id, patient_id.strip()})).order_by(Job.id))
    )


def sets_near(session: Session, job: Job) -> list[ReturnedSet]:
    """The patient's sets that name the job's series or lie in its frame of reference."""
    is_near = (ReturnedSet.series_uid == job.series_uid) | (
        ReturnedSet.frame_of_reference_uid == (frame_of(job) or None)
    )
    found = session.scalars(select(ReturnedSet).where(is_near).order_by(ReturnedSet.id))
    return [each for each in found if each.patient_id.strip() == job.patient_id.strip()]


def sets_on(session: Session, job: Job) -> list[ReturnedSet]:
    """Those on the job's CT, corrections and the clinic's own alike, with the current one first."""
    found = {each.id: each for result in job.results for each in result.returns}
    if nearby := sets_near(session, job):
        jobs = list({each.id: each for each in (job, *jobs_of_patient(session, job.patient_id))}.values())
        found |= {each.id: each for each in nearby if job.id in {other.id for other in _fitting(each, jobs)}}
    return in_order(found.values())


def jobs_for(session: Session, returned: ReturnedSet) -> list[Job]:
    return _fitting(returned, jobs_of_patient(session, returned.patient_id))


def in_order(sets: Iterable[ReturnedSet]) -> list[ReturnedSet]:
    """The current one first. Of two copies, one whose file is still held comes first."""
    pairs = [(header_of(each), each) for each in sorted(sets, key=lambda each: (not each.file_kept, each.id))]
    order = ranked([header for header, _ in pairs])
    return [each for _, each in sorted(pairs, key=lambda pair: order.index(pair[0]))]


def _fitting(returned: ReturnedSet, jobs: list[Job]) -> list[Job]:
    """A set that names no series fits the only CT in its frame of reference."""
    match = drawn_on(header_of(returned), [CtSeries((ct_of(job),)) for job in jobs])
    is_certain = match.is_linked or (len(set(match.uids)) == 1 and not match.is_assumed)
    return [job for job in jobs if is_certain and job.series_uid in match.uids]
