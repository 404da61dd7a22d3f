"""Which result a structure set is compared with, and whether it is a review of that result."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from sqlalchemy import select
from sqlalchemy.orm import Session

from contournode.errors import ContournodeError
from contournode.record.objects import StructureSetHeader
from contournode.storage.received_sets import jobs_for
from contournode.storage.tables import Job, JobResult, ReturnedSet

if TYPE_CHECKING:
    from contournode.evaluation.edits import RoiEdit


class UnmatchedError(ContournodeError):
    """The structure set is on the CT of no one result."""


def named_results(session: Session, header: StructureSetHeader) -> Sequence[JobResult]:
    """The result whose UID it has, or else those that it names as its predecessors."""
    by_uid = (JobResult.rtstruct_uid.in_(uids) for uids in ([header.uid], header.predecessor_uids))
    return next(filter(None, (session.scalars(select(JobResult).where(test)).all() for test in by_uid)), [])


def result_for(session: Session, returned: ReturnedSet, header: StructureSetHeader) -> JobResult:
    """The one that it names, or else the latest that went out for its CT. Raises UnmatchedError."""
    results = list(named_results(session, header)) or [
        each for job in jobs_for(session, returned) for each in job.results
    ]
    if not results:
        # Phases of a 4DCT share a frame of reference, so that counts only where no series is named.
        in_frame = JobResult.frame_of_reference_uid == header.frame_of_reference_uid
        on_scan = Job.series_uid.in_(header.ct_series_uids) if header.ct_series_uids else in_frame
        results = list(session.scalars(select(JobResult).join(Job).where(on_scan)))
    if not results:
        raise UnmatchedError("It refers to no series that this node has contoured.")
    if len({result.job_id for result in results}) > 1:
        raise UnmatchedError("It fits several jobs; export it with its reference to the CT series.")
    if header.person.patient_id != results[0].job.patient_id.strip():
        raise UnmatchedError(f"It refers to the series of job {results[0].job_id}, but has another Patient ID.")
    return max(results, key=lambda result: (result.was_delivered, result.id))


def is_drawn_over(header: StructureSetHeader, original: StructureSetHeader, edits: Sequence["RoiEdit"]) -> bool:
    """For a set with no word of the node in it. One that only shares some organs may have been drawn without ours."""
    has_our_names = sum(edit.returned_name == edit.roi_name for edit in edits) >= 0.8 * len(edits)
    is_approved_since = header.is_approved and header.dates[0] >= original.dates[0]
    return any(edit.returned_name and not edit.is_edited for edit in edits) or (is_approved_since and has_our_names)
