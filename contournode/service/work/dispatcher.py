"""Queued jobs to the worker, one at a time, and its answers into the job log."""

import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from sqlalchemy import func, select
from sqlalchemy.orm import Session, aliased

from contournode import durable
from contournode.child_process import WorkAbandonedError, WorkerLostError
from contournode.config import Config, Route
from contournode.errors import ContournodeError, MissingSlicesError, NotOurScanError, UnsafeScanError
from contournode.service.four_d import gets_envelopes, stand_ins
from contournode.service.job_inputs import JobInputs
from contournode.service.routing import note_route, route_of, why_skipped
from contournode.service.work.envelopes import DrawnPhase
from contournode.service.work.tasks import PhaseTask, ResultSummary, SeriesTask, seg_beside
from contournode.service.work.worker import Models, Worker, perform
from contournode.storage import lifecycle
from contournode.storage.actions import settings_digest
from contournode.storage.data_folder import DataFolder
from contournode.storage.job_log import JobLog
from contournode.storage.lifecycle import Event
from contournode.storage.reasons import Cause, Reason
from contournode.storage.spool import SeriesFolder, digest_of
from contournode.storage.states import UNFINISHED, JobState
from contournode.storage.tables import Job, JobResult

log = logging.getLogger(__name__)

MAX_CRASHES = 3
MAX_STARTS = 8  # catches a job that takes the whole node down with it, as when a container runs out of memory

# There is one dispatcher, so a job that it finds contouring is between two phases, or its node died.
_IS_IN_LINE = Job.state.in_((JobState.QUEUED, JobState.CONTOURING))
# Jobs go by how long they have waited, which starts again whenever their patient is served.
_SAME_PATIENT = aliased(Job)
_SERVED_AT = select(func.max(_SAME_PATIENT.served_at)).filter_by(patient_id=Job.patient_id).scalar_subquery()
_NEXT_JOB = select(Job).where(_IS_IN_LINE).order_by(func.max(Job.changed_at, _SERVED_AT), Job.changed_at).limit(1)


class SpoolWriter(Protocol):
    """What the dispatcher needs of the part that receives."""

    @property
    def lock(self) -> AbstractContextManager[object]:
        """While it is held, no file enters or leaves the spool."""

    def record_refusals(self) -> None:
        """Put into the job log any refused image that a full disk kept out of it."""


@dataclass(frozen=True)
class Claim:
    job_id: int
    revision: int
    route: Route
    task: SeriesTask | PhaseTask


class Dispatcher:
    def __init__(
        self,
        config: Config,
        data: DataFolder,
        job_log: JobLog,
        intake: SpoolWriter,
        models: Models,
        *,
        stopping: threading.Event,
        on_worker: Callable[[Worker | ContournodeError], None],
        on_result: Callable[[], None],
    ) -> None:
        self._config = config
        self._data = data
        self._job_log = job_log
        self._intake = intake
        self._models = models
        self._stopping = stopping
        self._on_worker = on_worker
        self._on_result = on_result
        self._output = data.scratch_path()
        self._worker: Worker | None = None
        self._drawn_phases: dict[tuple[int, int], dict[str, DrawnPhase]] = {}  # by job and revision, then by images
        self.has_stopped_worker = False  # on purpose, so that its absence is no fault

    @property
    def has_worker(self) -> bool:
        return self._worker is not None and self._worker.is_alive

    def step(self) -> bool:
        if self._worker is None or not self._worker.is_alive:
            self._replace_worker()
            return True
        self._discard_unwanted()
        self._intake.record_refusals()
        claim = self._claim()
        if claim is None:
            return False
        try:
            self._record(claim, self._run(self._worker, claim))
        finally:
            for file in (self._output, seg_beside(self._output)):
                file.unlink(missing_ok=True)
        self._on_result()
        return True

    def close(self) -> None:
        if self._worker:
            self._worker.kill()

    def _run(self, worker: Worker, claim: Claim) -> object:
        def is_unwanted() -> bool:
            self.has_stopped_worker = self._stopping.is_set() or self._has_ended(claim)
            return self.has_stopped_worker

        try:
            return worker.run(
                partial(perform, claim.task), deadline_seconds=self._config.worker.deadline_seconds, abandon=is_unwanted
            )
        except (ContournodeError, WorkerLostError, WorkAbandonedError) as error:
            return error

    def _discard_unwanted(self) -> None:
        if self._drawn_phases:
            with self._job_log.read() as session:
                wanted = {tuple(row) for row in session.execute(select(Job.id, Job.revision).where(_IS_IN_LINE))}
            self._drawn_phases = {key: drawn for key, drawn in self._drawn_phases.items() if key in wanted}

    def _replace_worker(self) -> None:
        if self._worker:
            self._worker.kill()
        try:
            self._worker = self._start_worker()
        except WorkAbandonedError:
            return
        except ContournodeError as error:
            self._on_worker(error)
            self._stopping.wait(5)
        else:
            self.has_stopped_worker = False
            self._on_worker(self._worker)

    def _start_worker(self) -> Worker:
        for _ in range(MAX_CRASHES):
            try:
                return Worker(self._models, abandon=self._stopping.is_set)
            except WorkerLostError as error:
                what = f"The worker {error} while loading the models"
                log.warning("%s.", what)
        raise ContournodeError(f"{what}, {MAX_CRASHES} times; check the memory and the installation.")

    def _claim(self) -> Claim | None:
        with self._intake.lock, self._job_log.write() as session:
            while job := session.scalar(_NEXT_JOB):
                folder = SeriesFolder(self._data, job)
                if route := self._route_if_fit(job, folder):
                    if job.state != JobState.CONTOURING or (job.id, job.revision) not in self._drawn_phases:
                        reason = Reason(Cause.RULE_MATCHED, rule=route.rule) if route.rule else Reason()
                        lifecycle.apply(job, Event.STARTED, reason)
                    return Claim(job.id, job.revision, route, self._task(session, job, folder, route))
            return None

    def _route_if_fit(self, job: Job, folder: SeriesFolder) -> Route | None:
        """Otherwise the job ends here."""
        if job.starts >= MAX_STARTS:
            lifecycle.apply(job, Event.FAILED, Reason(Cause.NODE_LOST_TOO_OFTEN, tries=job.starts))
        elif (missing := folder.what_is_missing()) and not (job.allow_gaps and folder.files()):
            lifecycle.apply(job, Event.FAILED, missing)
        else:
            try:
                route = route_of(self._config, job, folder)
            except UnsafeScanError as error:
                self._refuse(job, error)
                return None
            note_route(job, route, self._config)
            if (reason := why_skipped(job, route)) is None:
                return route
            lifecycle.skip(job, reason)
            job.refused_under = settings_digest(self._config)
        return None

    def _task(self, session: Session, job: Job, folder: SeriesFolder, route: Route) -> SeriesTask | PhaseTask:
        """Each phase of an envelope is a task of its own, so that other patients can be served between them."""
        job.starts += 1
        inputs = JobInputs.of(session, self._data, job, route.handling)
        job.input_digests = inputs.digests
        earlier = [each.result_to_replace for each in (job, *stand_ins(session, job, route.handling))]
        earlier = [each for each in earlier if each and each.was_delivered] or earlier
        envelopes = route.handling.envelopes if gets_envelopes(job, route.handling) else ()
        choice = None if route.contouring == self._config.contouring else route.contouring
        drawn = self._drawn_phases.get((job.id, job.revision), {})
        if series := next((each for each in inputs.phases if each.files and each.digest not in drawn), None):
            return PhaseTask(series.files, series.phase, envelopes, choice)
        return SeriesTask(
            tuple(folder.files()),
            self._output,
            models=choice,
            template=route.template,
            allow_gaps=job.allow_gaps,
            allow_projections=route.handling.projections,
            replaces_uid=next((each.rtstruct_uid for each in earlier if each), None),
            with_seg=self._config.wants_seg(route.destinations),
            clinic_set=inputs.clinic_set,
            envelopes=envelopes,
            phases=tuple(drawn.get(each.digest) or DrawnPhase(each.phase) for each in inputs.phases),
        )

    def _has_ended(self, claim: Claim) -> bool:
        """A job that only started over lets the worker finish, which is sooner than loading the models again."""
        with self._job_log.read() as session:
            return session.scalar(select(Job.state).where(Job.id == claim.job_id)) not in UNFINISHED

    def _record(self, claim: Claim, answer: object) -> None:
        with self._job_log.write() as session:
            job = session.get_one(Job, claim.job_id)
            job.served_at = time.time()
            if (job.state, job.revision) != (JobState.CONTOURING, claim.revision):
                log.info("Job %d changed while it was contoured, so that work is thrown away.", job.id)
                return
            match answer:
                case ResultSummary():
                    assert isinstance(claim.task, SeriesTask)
                    self._keep(job, claim.task, answer)
                    for other in stand_ins(session, job, claim.route.handling):
                        if other.result and other.state != JobState.CANCELLED and other.reason.cause != Cause.REPLACED:
                            lifecycle.replace(other, job)
                case DrawnPhase():
                    job.starts -= 1
                    drawn = self._drawn_phases.setdefault((job.id, job.revision), {})
                    drawn[digest_of(list(claim.task.files))] = answer
                case WorkAbandonedError():
                    job.starts -= 1
                    lifecycle.apply(job, Event.INTERRUPTED, Cause.NODE_STOPPED)
                case WorkerLostError() if job.crashes + 1 < MAX_CRASHES:
                    job.crashes += 1
                    lifecycle.apply(job, Event.INTERRUPTED, Reason(Cause.WORKER_LOST, how=str(answer)))
                case WorkerLostError():
                    reason = Reason(Cause.WORKER_LOST_TOO_OFTEN, how=str(answer), tries=MAX_CRASHES)
                    lifecycle.apply(job, Event.FAILED, reason)
                case Exception():
                    self._refuse(job, answer)

    def _refuse(self, job: Job, error: Exception) -> None:
        """Also record what a retry would meet."""
        if isinstance(error, NotOurScanError):
            lifecycle.skip(job, Reason(Cause.NOT_OUR_SCAN, error=str(error)))
        else:
            cause = Cause.UNSAFE_SCAN if isinstance(error, UnsafeScanError) else Cause.CONTOURING_FAILED
            lifecycle.apply(job, Event.FAILED, Reason(cause, error=str(error)))
        is_readable = all(os.access(file, os.R_OK) for file in SeriesFolder(self._data, job).files())
        if isinstance(error, MissingSlicesError) and not job.allow_gaps:
            job.has_gaps = True
        elif isinstance(error, NotOurScanError | UnsafeScanError) and is_readable:
            job.refused_under = settings_digest(self._config)

    def _keep(self, job: Job, task: SeriesTask, outcome: ResultSummary) -> None:
        rtstruct = self._data.rtstructs / f"{job.file_stem}-{len(job.results) + 1}.dcm"
        result = JobResult(
            revision=job.revision,
            file_name=rtstruct.name,
            seg_file_name=seg_beside(rtstruct).name if task.with_seg else None,
            replaces_uid=task.replaces_uid,
            images_digest=digest_of(list(task.files)),
            rule=job.rule,
            **vars(outcome),
        )
        # Nothing is sent before the commit, so a crash here only leaves a file for the next try to overwrite.
        durable.move(task.output, rtstruct)
        if task.with_seg:
            durable.move(seg_beside(task.output), seg_beside(rtstruct))
        job.results.append(result)
        lifecycle.send(job, job.chosen_destinations or self._config.destination_names, Event.CONTOURED)
