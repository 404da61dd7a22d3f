"""Measuring the structure sets that were sent to the node, one at a time and in a process of their own."""

import logging
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sqlalchemy import exists, func, select
from sqlalchemy.orm import Session

from contournode.child_process import ChildOnDemand, WorkAbandonedError, WorkerLostError
from contournode.config import Config
from contournode.errors import ContournodeError, explain
from contournode.formats.dicom.files import calling_files
from contournode.formats.dicom.rtstruct_reader import read_stored_rois
from contournode.geometry.grids import SliceStack
from contournode.record.headers import read_object
from contournode.record.objects import StructureSetHeader
from contournode.record.structure_sets import not_rejected
from contournode.service.job_inputs import reconsider
from contournode.service.review.kept_cases import keep_case
from contournode.service.review.reviewed_result import UnmatchedError, is_drawn_over, named_results, result_for
from contournode.storage.data_folder import DataFolder
from contournode.storage.job_log import JobLog, JobLogError
from contournode.storage.reasons import Cause
from contournode.storage.received_sets import SET_HEADER, header_of, in_order, jobs_for, note_change
from contournode.storage.states import Change, ReturnState
from contournode.storage.tables import Edit, JobResult, ReturnedSet

if TYPE_CHECKING:
    from contournode.evaluation.edits import RoiEdit

log = logging.getLogger(__name__)

MAX_STARTS = 3

_UNREAD = select(ReturnedSet).where((ReturnedSet.change_number == 0) | (ReturnedSet.state == ReturnState.WAITING))
# A set that came before its CT's result is examined again, so that it ends up as if it had come after.
_OVERTAKEN = select(ReturnedSet).where(
    ReturnedSet.file_kept,
    ReturnedSet.state == ReturnState.UNMATCHED,
    ReturnedSet.result_id.is_(None) | ReturnedSet.clinic_digest.is_not(None),
    exists().where(
        JobResult.frame_of_reference_uid == ReturnedSet.frame_of_reference_uid,
        JobResult.id > ReturnedSet.newest_result_id,
    ),
)


@dataclass(frozen=True)
class _Examination:
    state: ReturnState
    reason: str
    result: JobResult | None = None
    edits: Sequence["RoiEdit"] = ()
    is_clinics_own: bool = False


def _measure(original: Path, returned: Path, **options: Any) -> list["RoiEdit"]:
    """In the child, so that the node itself need not import scipy."""
    from contournode.evaluation.edits import measure_edits

    with calling_files("The structure set", {original: "The node's own result"}):
        return measure_edits(original, returned, **options)


class Corrections:
    def __init__(self, config: Config, data: DataFolder, job_log: JobLog, stopping: threading.Event) -> None:
        self._config = config
        self._data = data
        self._job_log = job_log
        self._child = ChildOnDemand(abandon=stopping.is_set)

    def step(self) -> bool:
        with self._job_log.read() as session:
            unread = session.scalar(_UNREAD.order_by(ReturnedSet.id).limit(1))
            returned = unread or session.scalar(_OVERTAKEN.limit(1))
            newest_result_id = session.scalar(select(func.max(JobResult.id))) or 0
        if returned is None:
            return False
        found = None  # for one that an earlier release examined, which only lacks its header
        if returned.starts >= MAX_STARTS:
            reason = f"Measuring it began {MAX_STARTS} times and never finished; check the node's memory."
            found = _Examination(ReturnState.FAILED, reason, is_clinics_own=returned.is_clinics_own)
        else:
            self._set_starts(returned, returned.starts + 1)  # beforehand, in case it takes the node down
            try:
                with calling_files("The structure set"):
                    found = self._examine(returned, is_due=not unread or returned.state == ReturnState.WAITING)
            except WorkAbandonedError:
                self._set_starts(returned, returned.starts - 1)
                return False
            except WorkerLostError as error:
                log.warning("The process that measures structure set %d %s.", returned.id, error)
                return True
        with self._job_log.write() as session:
            header, returned = returned.header, session.get_one(ReturnedSet, returned.id)
            returned.header, returned.starts = header, 0
            note_change(session, returned)
            if found:
                returned.newest_result_id = newest_result_id
                self._record(session, returned, found)
            _choose_current(session, returned.result_id)
            for job in jobs_for(session, returned) if returned.is_clinics_own else ():
                reconsider(session, self._data, self._config, job, Cause.CLINIC_SET_ARRIVED)
        if found and found.result and returned.is_current and self._config.corrections.keep_cases:
            self._keep_case(returned, found.result, found.edits)
        log.info("Structure set %d is %s. %s", returned.id, returned.state, returned.reason)
        return True

    def close(self) -> None:
        self._child.close()

    def _set_starts(self, returned: ReturnedSet, starts: int) -> None:
        with self._job_log.write() as session:
            returned.starts = session.get_one(ReturnedSet, returned.id).starts = starts

    def _examine(self, returned: ReturnedSet, *, is_due: bool) -> _Examination | None:
        """Also give the set its header."""
        try:
            header = _read_set(self._data.returned / returned.file_name)
            returned.header = SET_HEADER.dump_python(header, mode="json") | {"path": returned.file_name}
            return self._classify(returned, header) if is_due else None
        except JobLogError:
            raise
        except ContournodeError as error:
            return _Examination(ReturnState.FAILED, str(error)) if is_due else None

    def _classify(self, returned: ReturnedSet, header: StructureSetHeader) -> _Examination:
        with self._job_log.read() as session:
            is_review = header.names_the_node or bool(named_results(session, header))
            try:
                result = result_for(session, returned, header)
            except UnmatchedError as error:
                if not is_review:
                    read_stored_rois(header.path)
                return _Examination(ReturnState.UNMATCHED, str(error), is_clinics_own=not is_review)
            session.refresh(result, ["job", "stack"])
        original = self._data.rtstructs / result.file_name
        call = partial(
            _measure,
            original,
            header.path,
            stack=SliceStack.from_json(result.stack),
            model_names=result.roi_names,
            tolerance_mm=self._config.corrections.tolerance_mm,
            only=set(result.volumes_ml),  # the original may also hold the clinic's own ROIs
            is_independent=returned.is_clinics_own,
        )
        try:
            edits = self._child.run(call, deadline_seconds=self._config.worker.deadline_seconds)
        except ContournodeError as error:
            if is_review:
                return _Examination(ReturnState.FAILED, str(error), result)
            read_stored_rois(header.path)
            return _Examination(ReturnState.UNMATCHED, "", result, is_clinics_own=True)
        if not is_review and (returned.is_clinics_own or not is_drawn_over(header, _read_set(original), edits)):
            shared = [edit for edit in edits if edit.returned_name]
            return _Examination(ReturnState.UNMATCHED, "", result, shared, is_clinics_own=True)
        changes = [_change(edit) for edit in edits]
        if set(changes) <= {Change.REMOVED}:
            return _Examination(ReturnState.UNMATCHED, "It holds none of the node's structures.", result)
        if set(changes) == {Change.UNCHANGED} and not header.is_approved:
            return _Examination(ReturnState.UNEDITED, "No contour was changed, and it is not approved.", result)
        counts = ", ".join(f"{changes.count(each)} {each}" for each in Change if each in changes)
        return _Examination(ReturnState.MEASURED, f"{counts}.", result, edits)

    def _record(self, session: Session, returned: ReturnedSet, found: _Examination) -> None:
        returned.state, returned.reason = found.state, found.reason
        returned.result_id = found.result.id if found.result else None
        returned.tolerance_mm = self._config.corrections.tolerance_mm if found.edits else None
        # A set of mere points, as a scanner may send, has no digest and is not taken into a result.
        own_digest = returned.clinic_digest or header_of(returned).digest or None
        returned.clinic_digest = own_digest if found.is_clinics_own else None
        if found.is_clinics_own and found.state == ReturnState.UNMATCHED and (jobs := jobs_for(session, returned)):
            returned.reason = f"It is the clinic's own set, drawn on the series of job {jobs[-1].id}."
        returned.edits = [
            Edit(
                structure=found.result.structure_of(edit.roi_name),
                roi_name=edit.roi_name,
                change=_change(edit),
                dice=edit.dice,
                surface_dice=edit.surface_dice,
                added_path_mm=edit.added_path_mm,
            )
            for edit in found.edits
            if found.result
        ]

    def _keep_case(self, returned: ReturnedSet, result: JobResult, edits: Sequence["RoiEdit"]) -> None:
        names = {
            edit.returned_name: name
            for edit in edits
            if edit.returned_name
            and (name := result.structure_of(edit.roi_name)) == result.roi_names.get(edit.roi_name)
        }
        try:
            keep_case(self._data, result, returned, names, min_free_mb=self._config.storage.min_free_mb)
            returned.case_kept = True
        except (ContournodeError, OSError) as error:
            returned.reason += f" The case was not kept: {explain(error).rstrip('.')}."
        with self._job_log.write() as session:
            row = session.get_one(ReturnedSet, returned.id)
            row.case_kept, row.reason = returned.case_kept, returned.reason


def _read_set(path: Path) -> StructureSetHeader:
    header = read_object(path)
    assert isinstance(header, StructureSetHeader)
    return header


def _choose_current(session: Session, result_id: int | None) -> None:
    returns = in_order(session.scalars(select(ReturnedSet).filter_by(result_id=result_id))) if result_id else []
    standing = not_rejected([header_of(each) for each in returns])
    current = next(
        (each for each in returns if each.state == ReturnState.MEASURED and header_of(each) in standing), None
    )
    for each in returns:
        each.is_current = each is current


def _change(edit: "RoiEdit") -> Change:
    return Change.REMOVED if edit.returned_name is None else Change.EDITED if edit.is_edited else Change.UNCHANGED
