"""Measuring the structure sets that came back, one at a time and in a process of their own."""

import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pydicom import Dataset
from sqlalchemy import select
from sqlalchemy.orm import selectinload

from contournode.child_process import ChildOnDemand, WorkAbandonedError, WorkerLostError
from contournode.config import Config
from contournode.errors import ContournodeError, explain
from contournode.formats.dicom.files import read_header
from contournode.geometry.grids import SliceStack
from contournode.service.clinic_sets import jobs_for
from contournode.service.job_inputs import reconsider
from contournode.service.review.kept_cases import keep_case
from contournode.service.review.returns import (
    UnmatchedError,
    bears_our_mark,
    corrected_result,
    digest_of_rois,
    is_older_than,
    names_a_result,
)
from contournode.storage.data_folder import DataFolder
from contournode.storage.job_log import JobLog, JobLogError
from contournode.storage.reasons import Cause
from contournode.storage.stacks import stack_from_json
from contournode.storage.states import Change, ReturnState
from contournode.storage.tables import Edit, JobResult, ReturnedSet

if TYPE_CHECKING:
    from contournode.evaluation.edits import RoiEdit

log = logging.getLogger(__name__)

MAX_STARTS = 3
_CLINICS_OWN = "It is the clinic's own set, and no review of the node's."


@dataclass(frozen=True)
class _Request:
    original: Path
    returned: Path
    stack: SliceStack
    model_names: dict[str, str]
    tolerance_mm: float
    ours: set[str]  # the original may also hold the clinic's own ROIs


def _start() -> tuple[None, Callable[[_Request], object]]:
    from contournode.evaluation.edits import measure_edits

    return None, lambda r: measure_edits(
        r.original, r.returned, r.stack, r.model_names, tolerance_mm=r.tolerance_mm, only=r.ours
    )


class Corrections:
    def __init__(self, config: Config, data: DataFolder, job_log: JobLog, stopping: threading.Event) -> None:
        self._config = config
        self._data = data
        self._job_log = job_log
        self._child = ChildOnDemand(_start, abandon=stopping.is_set)

    def step(self) -> bool:
        waiting = select(ReturnedSet).where(ReturnedSet.state == ReturnState.WAITING).order_by(ReturnedSet.id)
        with self._job_log.read() as session:
            returned = session.scalar(waiting.options(selectinload(ReturnedSet.edits)).limit(1))
        if returned is None:
            self._child.close_if_idle()
            return False
        if returned.starts >= MAX_STARTS:
            returned.state = ReturnState.FAILED
            returned.reason = f"Measuring it began {MAX_STARTS} times and never finished; check the node's memory."
        else:
            self._set_starts(returned, returned.starts + 1)  # beforehand, in case it takes the node down
            try:
                self._examine(returned)
            except WorkAbandonedError:
                self._set_starts(returned, returned.starts - 1)
                return False
            except WorkerLostError as error:
                log.warning("The process that measures structure set %d %s.", returned.id, error)
                return True
        with self._job_log.write() as session:
            jobs = jobs_for(session, returned) if returned.clinic_digest else []
            if len(jobs) == 1:
                returned.reason = f"{_CLINICS_OWN} It is drawn on the series of job {jobs[0].id}."
            session.merge(returned)
            for job in jobs:
                reconsider(session, self._data, self._config, job, Cause.CLINIC_SET_ARRIVED)
        log.info("Structure set %d is %s. %s", returned.id, returned.state, returned.reason)
        return True

    def close(self) -> None:
        self._child.close()

    def _set_starts(self, returned: ReturnedSet, starts: int) -> None:
        with self._job_log.write() as session:
            returned.starts = session.get_one(ReturnedSet, returned.id).starts = starts

    def _examine(self, returned: ReturnedSet) -> None:
        file = self._data.returned / returned.file_name
        try:
            if not self._is_made_from_a_result(returned, file, read_header(file)):
                returned.result_id, returned.clinic_digest = None, digest_of_rois(file)
        except JobLogError:
            raise
        except ContournodeError as error:
            returned.state = ReturnState.FAILED
            returned.reason = str(error).replace(f"The file {file.name}", "The structure set")

    def _is_made_from_a_result(self, returned: ReturnedSet, file: Path, header: Dataset) -> bool:
        """Also give the set its state."""
        with self._job_log.read() as session:
            is_linked, is_marked = names_a_result(session, returned, header), bears_our_mark(header)
            try:
                result = corrected_result(session, returned, header)
            except UnmatchedError as error:
                returned.state, returned.reason = ReturnState.UNMATCHED, str(error)
                return is_linked or is_marked
            stack = stack_from_json(result.stack)
        returned.result_id, tolerance_mm = result.id, self._config.corrections.tolerance_mm
        original = self._data.rtstructs / result.file_name
        edits = self._measure(_Request(original, file, stack, result.roi_names, tolerance_mm, set(result.volumes_ml)))
        changes = {_change(edit) for edit in edits}
        # A set that only shares the CT, and some organs, may have been drawn without ever seeing the node's.
        has_our_names = sum(edit.returned_name == edit.roi_name for edit in edits) >= 0.8 * len(edits)
        looks_ours = (is_marked or (has_our_names and returned.is_approved)) and not is_older_than(header, result)
        if not (is_linked or Change.UNCHANGED in changes or looks_ours):
            returned.state, returned.reason = ReturnState.UNMATCHED, _CLINICS_OWN
            return False
        if changes <= {Change.REMOVED}:
            returned.state, returned.reason = ReturnState.UNMATCHED, "It holds none of the node's structures."
        elif changes == {Change.UNCHANGED} and not returned.is_approved:
            returned.state, returned.reason = ReturnState.UNEDITED, "No contour was changed, and it is not approved."
        else:
            returned.state, returned.tolerance_mm = ReturnState.MEASURED, tolerance_mm
            self._record(returned, result, edits)
        return True

    def _measure(self, request: _Request) -> list["RoiEdit"]:
        edits = self._child.ask(request, deadline_seconds=self._config.worker.deadline_seconds)
        assert isinstance(edits, list)
        return edits

    def _record(self, returned: ReturnedSet, result: JobResult, edits: Sequence["RoiEdit"]) -> None:
        returned.edits = [
            Edit(
                structure=result.structure_of(edit.roi_name),
                roi_name=edit.roi_name,
                change=_change(edit),
                dice=edit.dice,
                surface_dice=edit.surface_dice,
                added_path_mm=edit.added_path_mm,
            )
            for edit in edits
        ]
        changes = [edit.change for edit in returned.edits]
        returned.reason = ", ".join(f"{changes.count(each)} {each}" for each in Change if each in changes) + "."
        if not self._config.corrections.keep_cases:
            return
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


def _change(edit: "RoiEdit") -> Change:
    return Change.REMOVED if edit.returned_name is None else Change.EDITED if edit.is_edited else Change.UNCHANGED
