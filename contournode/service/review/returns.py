"""Structure sets that are sent to the node: keeping each safe, and finding the result that it may correct."""

import hashlib
import logging
from collections.abc import Iterable
from datetime import datetime, timedelta
from itertools import islice
from pathlib import Path

from pydicom import Dataset
from sqlalchemy import ColumnElement, or_, select
from sqlalchemy.orm import Session, contains_eager

from contournode import durable
from contournode.errors import ContournodeError
from contournode.formats.dicom.derived import MAKER
from contournode.formats.dicom.files import optional, printable, refusing_damage
from contournode.formats.dicom.rtstruct_reader import read_stored_rois
from contournode.storage.data_folder import DataFolder
from contournode.storage.job_log import JobLog
from contournode.storage.states import ReturnState
from contournode.storage.tables import Job, JobResult, ReturnedSet

log = logging.getLogger(__name__)


class UnmatchedError(ContournodeError):
    """The structure set corrects no result of this node."""


def keep_returned(file: Path, header: Dataset, source: str, data: DataFolder, job_log: JobLog) -> None:
    """Move a file in, and return once it and its record are safe. A repeat counts only after a failure."""
    with file.open("rb") as content:
        digest = hashlib.file_digest(content, "sha256").hexdigest()[:32]
    with refusing_damage("A structure set"):
        series_uids, frame_uids = _references(header)
        fresh = ReturnedSet(
            digest=digest,
            source=source,
            patient_id=printable(header.get("PatientID") or ""),
            rtstruct_uid=printable(header.get("SOPInstanceUID") or ""),
            is_approved=header.get("ApprovalStatus") == "APPROVED",
            series_uid=printable(next(iter(series_uids), ""), length=128),
            frame_of_reference_uid=printable(next(iter(frame_uids), "")),
        )
    durable.sync(file)
    with job_log.write() as session:
        if known := session.scalar(select(ReturnedSet).where(ReturnedSet.digest == digest)):
            if known.state != ReturnState.FAILED:
                return
            session.delete(known)
            session.flush()
        durable.move(file, data.returned / fresh.file_name)
        session.add(fresh)
    log.info("Structure set %d came from %s.", fresh.id, source)


def _references(header: Dataset) -> tuple[list[str], list[str]]:
    """The series and the frames of reference that a set is drawn on."""
    series = (
        item
        for frame in optional(header, "ReferencedFrameOfReferenceSequence") or ()
        for study in optional(frame, "RTReferencedStudySequence") or ()
        for item in optional(study, "RTReferencedSeriesSequence") or ()
    )
    rois = optional(header, "StructureSetROISequence") or ()
    return _texts(series, "SeriesInstanceUID"), _texts(rois, "ReferencedFrameOfReferenceUID")


def _texts(items: Iterable[Dataset], keyword: str) -> list[str]:
    return [str(value) for item in islice(items, 1000) if (value := optional(item, keyword))]


def _lineage(returned: ReturnedSet, header: Dataset) -> list[ColumnElement[bool]]:
    # A copy of a result that replaces another inherits that one as its predecessor, and says so in its description.
    description = str(optional(header, "StructureSetDescription") or "")
    predecessors = _texts(optional(header, "PredecessorStructureSetSequence") or (), "ReferencedSOPInstanceUID")
    uids = [uid for uid in predecessors if uid not in description]
    return [JobResult.rtstruct_uid == returned.rtstruct_uid, JobResult.rtstruct_uid.in_(uids)]


def names_a_result(session: Session, returned: ReturnedSet, header: Dataset) -> bool:
    return session.scalar(select(JobResult.id).where(or_(*_lineage(returned, header))).limit(1)) is not None


def bears_our_mark(header: Dataset) -> bool:
    """Whether words that the node writes have come through the planning system."""
    rois = optional(header, "StructureSetROISequence") or ()
    words = [*_texts([header], "Manufacturer"), *_texts([header], "StructureSetDescription")]
    return any(MAKER in each for each in (*words, *_texts(rois, "ROIGenerationDescription")))


def is_older_than(header: Dataset, result: JobResult) -> bool:
    """A day is allowed for the two systems' clocks."""
    day_before = datetime.fromtimestamp(result.created_at) - timedelta(days=1)
    return "" < str(optional(header, "StructureSetDate") or "") < f"{day_before:%Y%m%d}"


def digest_of_rois(path: Path) -> str | None:
    """The same however an archive encodes the file. None for a set of mere points, as a scanner may send."""
    digest, rois = hashlib.sha256(), read_stored_rois(path)
    for roi in rois:
        digest.update(repr(roi.structure).encode() + b"".join(polygon.tobytes() for polygon in roi.polygons_mm))
    return digest.hexdigest()[:32] if any(roi.polygons_mm for roi in rois) else None


def corrected_result(session: Session, returned: ReturnedSet, header: Dataset) -> JobResult:
    """Raises UnmatchedError, or UnsafeScanError for a damaged file."""
    with refusing_damage("The structure set"):
        if "StructureSetROISequence" not in header:
            raise ValueError("It has no ROIs.")
        series_uids, frame_uids = _references(header)
        # Phases of a 4D scan share a frame of reference, so that counts only where no series is named.
        on_scan = Job.series_uid.in_(series_uids) if series_uids else JobResult.frame_of_reference_uid.in_(frame_uids)
        clues = [*_lineage(returned, header), on_scan]
    query = select(JobResult).join(Job).options(contains_eager(JobResult.job)).order_by(JobResult.id)
    results = next(filter(None, (session.scalars(query.where(clue)).all() for clue in clues)), [])
    results = [each for each in results if each.job.patient_id.strip() == returned.patient_id.strip()] or results
    if not results:
        raise UnmatchedError("It refers to no series that this node has contoured.")
    if len({result.job_id for result in results}) > 1:
        raise UnmatchedError("It fits several jobs; export it with its reference to the CT series.")
    job = results[0].job
    if returned.patient_id.strip() != job.patient_id.strip():
        raise UnmatchedError(f"It refers to the series of job {job.id}, but has another Patient ID.")
    earlier = [result for result in results if result.created_at <= returned.received_at]
    if not earlier:
        raise UnmatchedError(f"It came before job {job.id} had a result, so it is no correction.")
    return ([result for result in earlier if result.was_delivered] or earlier)[-1]
