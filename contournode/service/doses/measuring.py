"""Bringing each job's dose table up to date, one at a time and in a process of its own."""

import logging
import re
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sqlalchemy import func, or_, select
from sqlalchemy.orm import Session, aliased

from contournode.child_process import ChildOnDemand, WorkAbandonedError, WorkerLostError
from contournode.config import Config
from contournode.errors import ContournodeError
from contournode.storage.data_folder import DataFolder
from contournode.storage.doses import IS_FOR_THE_RESULT
from contournode.storage.job_log import JobLog
from contournode.storage.states import ReturnState
from contournode.storage.tables import DoseFile, Job, JobResult, MeasuredDose, ReturnedSet

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    structures: Path
    files: Sequence[Path]  # doses and plans, in the order in which they came
    metrics: Sequence[str]
    known_as: dict[str, str]
    cautions: Sequence[str]


@dataclass(frozen=True)
class Answer:
    problem: str = ""
    figures: dict[str, object] = field(default_factory=dict)
    csv: bytes = b""
    svg: str = ""


def _start() -> tuple[None, Callable[[Request], object]]:
    from contournode.service.doses.latest_plan import measure

    return None, measure


def _stale(session: Session) -> tuple[JobResult, int, int] | None:
    """A standing result whose table lacks the patient's latest file or its latest correction, with those two's IDs."""
    any_file = aliased(DoseFile)
    latest_file = select(func.max(any_file.id)).where(any_file.patient_id == DoseFile.patient_id).scalar_subquery()
    corrections = (ReturnedSet.result_id == JobResult.id) & (ReturnedSet.state == ReturnState.MEASURED)
    latest_correction = select(func.coalesce(func.max(ReturnedSet.id), 0)).where(corrections).scalar_subquery()
    is_stale = or_(
        MeasuredDose.result_id.is_(None),
        MeasuredDose.latest_file_id != latest_file,
        MeasuredDose.latest_correction_id != latest_correction,
    )
    query = (
        select(JobResult, latest_file, latest_correction)
        .select_from(DoseFile)
        .join(JobResult, JobResult.frame_of_reference_uid == DoseFile.frame_of_reference_uid)
        .join(Job, Job.id == JobResult.job_id)
        .outerjoin(MeasuredDose, MeasuredDose.result_id == JobResult.id)
        .where(IS_FOR_THE_RESULT, is_stale)
    )
    row = session.execute(query.limit(1)).first()
    return None if row is None else (row[0], row[1], row[2])


class Doses:
    def __init__(self, config: Config, data: DataFolder, job_log: JobLog, stopping: threading.Event) -> None:
        """Raises ConfigError for a metric that is unknown."""
        self._config, self._data, self._job_log = config, data, job_log
        if config.dose.metrics:
            from contournode.dose.metrics import parse_metrics

            parse_metrics(config.dose.metrics)
        self._child = ChildOnDemand(_start, abandon=stopping.is_set)

    def step(self) -> bool:
        with self._job_log.read() as session:
            if (stale := _stale(session)) is None:
                self._child.close_if_idle()
                return False
            result, file_id, correction_id = stale
            request, is_corrected = self._request(session, result)
        try:
            answer = self._child.ask(request, deadline_seconds=self._config.worker.deadline_seconds)
            assert isinstance(answer, Answer)
        except WorkAbandonedError:
            return False
        except WorkerLostError as error:
            answer = Answer(problem=f"The process that measures the dose {error}; send the dose again.")
        except ContournodeError as error:
            words = str(error).replace(f"The file {request.structures.name}", "The structure set")
            answer = Answer(problem=re.sub(r"The file \w+\.dcm", "The dose or its plan", words))
        basis = {"latest_file_id": file_id, "latest_correction_id": correction_id, "is_corrected": is_corrected}
        with self._job_log.write() as session:
            session.merge(MeasuredDose(result_id=result.id, measured_at=time.time(), **basis, **vars(answer)))
        log.info("The dose of job %d is %smeasured. %s", result.job_id, "not " * bool(answer.problem), answer.problem)
        return True

    def close(self) -> None:
        self._child.close()

    def _request(self, session: Session, result: JobResult) -> tuple[Request, bool]:
        correction, cautions = result.correction, []
        is_corrected = bool(correction and correction.file_kept)
        if correction and is_corrected:
            structures = self._data.returned / correction.file_name
        else:
            structures = self._data.rtstructs / result.file_name
        if correction and not is_corrected:
            cautions.append("The corrected contours were deleted after the retention time; send them again.")
        in_frame = select(func.count(JobResult.job_id.distinct())).filter_by(
            frame_of_reference_uid=result.frame_of_reference_uid
        )
        if (scans := session.scalar(in_frame) or 0) > 1:
            cautions.append(f"{scans} jobs share this frame of reference, and the dose may be of another's CT.")
        files = select(DoseFile).where(
            DoseFile.patient_id == result.job.patient_id.strip(),
            DoseFile.is_plan | (DoseFile.frame_of_reference_uid == result.frame_of_reference_uid),
        )
        paths = [self._data.doses / each.file_name for each in session.scalars(files.order_by(DoseFile.id))]
        return Request(structures, paths, self._config.dose.metrics, result.roi_names, cautions), is_corrected
