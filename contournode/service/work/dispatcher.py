"""Queued jobs to the worker, one at a time, and its answers into the job log."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from sqlalchemy import ColumnElement, select
from sqlalchemy.orm import Session

from contournode import durable
from contournode.child_process import WorkAbandonedError, WorkerLostError
from contournode.config import Config, Route
from contournode.errors import ContournodeError, NotOurScanError
from contournode.service.four_d import gets_envelopes
from contournode.service.job_inputs import JobInputs
from contournode.service.receive.intake import Intake
from contournode.service.routing import Router, note_route, why_skipped
from contournode.service.work.contourer import Options, Outcome, seg_beside
from contournode.service.work.envelopes import DrawnPhase
from contournode.service.work.worker import Models, Task, Worker
from contournode.storage.data_folder import DataFolder
from contournode.storage.job_log import JobLog
from contournode.storage.spool import SeriesFolder, digest_of, remedy_for_missing_images
from contournode.storage.stacks import stack_to_json
from contournode.storage.states import JobState
from contournode.storage.tables import Job, JobResult

log = logging.getLogger(__name__)

MAX_CRASHES = 3
MAX_STARTS = 8  # catches a job that takes the whole node down with it, as when a container runs out of memory
_REMEMBERED_PATIENTS = 1000


@dataclass(frozen=True)
class Claim:
    job_id: int
    patient_id: str
    revision: int
    task: Task


class Dispatcher:
    def __init__(
        self,
        config: Config,
        data: DataFolder,
        job_log: JobLog,
        intake: Intake,
        router: Router,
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
        self._router = router
        self._models = models
        self._stopping = stopping
        self._on_worker = on_worker
        self._on_result = on_result
        self._worker: Worker | None = None
        self._drawn_phases: dict[tuple[int, int], dict[str, DrawnPhase]] = {}  # by job and revision, then by images
        self._served_at: dict[str, float] = {}  # by Patient ID, the latest last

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
        self._finish(claim, self._run(self._worker, claim))
        return True

    def close(self) -> None:
        if self._worker:
            self._worker.kill()

    def _finish(self, claim: Claim, answer: Outcome | DrawnPhase | Exception) -> None:
        try:
            self._record(claim, answer)
        finally:
            claim.task.delete_output()
        self._on_result()

    def _run(self, worker: Worker, claim: Claim) -> Outcome | DrawnPhase | Exception:
        def while_waiting() -> bool:
            return self._stopping.is_set() or self._is_cancelled(claim)

        try:
            return worker.run(claim.task, deadline_seconds=self._config.worker.deadline_seconds, abandon=while_waiting)
        except (ContournodeError, WorkerLostError, WorkAbandonedError) as error:
            return error
        finally:
            self._served_at.pop(claim.patient_id, None)
            self._served_at[claim.patient_id] = time.time()
            if len(self._served_at) > _REMEMBERED_PATIENTS:
                del self._served_at[next(iter(self._served_at))]

    def _in_turn(self, session: Session, *conditions: ColumnElement[bool]) -> list[int]:
        """Jobs by how long they have waited, which starts again whenever their patient is served."""
        jobs = session.execute(select(Job.id, Job.patient_id, Job.changed_at).where(*conditions)).all()
        jobs = sorted(
            jobs, key=lambda job: (max(job.changed_at, self._served_at.get(job.patient_id, 0)), job.changed_at)
        )
        return [job.id for job in jobs]

    def _discard_unwanted(self) -> None:
        if self._drawn_phases:
            unfinished = Job.state.in_((JobState.RECEIVING, JobState.QUEUED, JobState.CONTOURING))
            with self._job_log.read() as session:
                wanted = {
                    job.id: job.revision for job in session.execute(select(Job.id, Job.revision).where(unfinished))
                }
            self._drawn_phases = {key: drawn for key, drawn in self._drawn_phases.items() if key in wanted.items()}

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
            self._on_worker(self._worker)

    def _start_worker(self) -> Worker:
        for _ in range(MAX_CRASHES):
            try:
                return Worker(self._models, abandon=self._stopping.is_set)
            except WorkerLostError as error:
                what = f"The worker {error} while loading the models"
                log.warning("%s.", what)
        raise ContournodeError(f"{what}, {MAX_CRASHES} times; check the memory and the installation.")

    def _claim(self, *conditions: ColumnElement[bool]) -> Claim | None:
        # There is one dispatcher, so a job that is contouring now is between two phases, or its node died.
        with self._intake.lock, self._job_log.write() as session:
            waiting = self._in_turn(session, Job.state.in_((JobState.QUEUED, JobState.CONTOURING)), *conditions)
            if not waiting:
                return None
            job = session.get_one(Job, waiting[0])
            folder = SeriesFolder(self._data, job)
            try:
                route = self._route_if_fit(job, folder)
            except ContournodeError as error:
                job.move_to(JobState.SKIPPED if isinstance(error, NotOurScanError) else JobState.FAILED, str(error))
                _log_state(job)
                return None
            if job.state != JobState.CONTOURING or (job.id, job.revision) not in self._drawn_phases:
                job.move_to(JobState.CONTOURING, f"The rule {route.rule!r} matched." if route.rule else "")
            return self._begin(session, job, folder, route)

    def _route_if_fit(self, job: Job, folder: SeriesFolder) -> Route:
        if job.starts >= MAX_STARTS:
            remedy = f"check the node's memory, then run `contournode jobs retry {job.id}`"
            raise ContournodeError(f"Contouring began {job.starts} times and the node never finished; {remedy}.")
        if (missing := folder.what_is_missing()) and not (job.allow_gaps and folder.files()):
            raise ContournodeError(f"{missing}; {remedy_for_missing_images(job)}.")
        route = self._router.route(job, folder)
        note_route(job, route, self._config)
        if reason := why_skipped(job, route):
            raise NotOurScanError(reason)
        return route

    def _begin(self, session: Session, job: Job, folder: SeriesFolder, route: Route) -> Claim:
        """Each phase of an envelope is a task of its own, so that other patients can be served between them."""
        job.starts += 1
        companions, earlier = JobInputs.of(session, self._data, job, route.handling), job.result_to_replace
        if job.state == JobState.CONTOURING:
            job.companions = companions.digests
        envelopes = route.handling.envelopes if gets_envelopes(job, route.handling) else ()
        choice = None if route.contouring == self._config.contouring else route.contouring
        output, drawn = self._data.scratch_path(), self._drawn_phases.get((job.id, job.revision), {})
        if series := next((each for each in companions.phases if each.files and each.digest not in drawn), None):
            return Claim(
                job.id,
                job.patient_id,
                job.revision,
                Task(series.files, output, Options(envelopes=envelopes), choice, series.phase),
            )
        options = Options(
            template=route.template,
            allow_gaps=job.allow_gaps,
            allow_projections=route.handling.projections,
            replaces_uid=earlier.rtstruct_uid if earlier else None,
            with_seg=self._config.wants_seg(route.destinations),
            clinic_set=companions.clinic_set,
            envelopes=envelopes,
            phases=tuple(drawn.get(each.digest) or DrawnPhase(each.phase) for each in companions.phases),
        )
        return Claim(job.id, job.patient_id, job.revision, Task(tuple(folder.files()), output, options, choice))

    def _is_cancelled(self, claim: Claim) -> bool:
        with self._job_log.read() as session:
            state = session.scalar(select(Job.state).where(Job.id == claim.job_id))
        return state in (JobState.CANCELLED, JobState.DONE)  # a cancelled retry leaves its job done

    def _record(self, claim: Claim, answer: Outcome | DrawnPhase | Exception) -> None:
        with self._job_log.write() as session:
            job = session.get_one(Job, claim.job_id)
            if (job.state, job.revision) != (JobState.CONTOURING, claim.revision):
                log.info("Job %d changed while it was contoured, so that work is thrown away.", job.id)
                return
            match answer:
                case Outcome():
                    self._keep(job, claim.task, answer)
                case DrawnPhase():
                    job.starts -= 1
                    drawn = self._drawn_phases.setdefault((job.id, job.revision), {})
                    drawn[digest_of(list(claim.task.files))] = answer
                    return
                case WorkAbandonedError():
                    job.starts -= 1
                    job.move_to(JobState.QUEUED, "The node was stopped.")
                case WorkerLostError() if job.crashes + 1 < MAX_CRASHES:
                    job.crashes += 1
                    job.move_to(JobState.QUEUED, f"The worker {answer}; the job will be tried again.")
                case WorkerLostError():
                    remedy = f"mend the cause, then run `contournode jobs retry {job.id}`"
                    job.move_to(JobState.FAILED, f"The worker {answer} on the last of {MAX_CRASHES} tries; {remedy}.")
                case NotOurScanError():
                    job.move_to(JobState.SKIPPED, str(answer))
                case _:
                    job.move_to(JobState.FAILED, str(answer))
        _log_state(job)

    def _keep(self, job: Job, task: Task, outcome: Outcome) -> None:
        rtstruct = self._data.rtstructs / f"{job.file_stem}-{len(job.results) + 1}.dcm"
        result = JobResult(
            revision=job.revision,
            file_name=rtstruct.name,
            seg_file_name=seg_beside(rtstruct).name if task.options.with_seg else None,
            rtstruct_uid=outcome.rtstruct_uid,
            replaces_uid=task.options.replaces_uid,
            images_digest=digest_of(list(task.files)),
            model_version=outcome.model_version,
            volumes_ml=outcome.volumes_ml,
            notes=list(map(str, outcome.notes)),
            is_partial=outcome.is_partial,
            stage_seconds=outcome.stage_seconds,
            rule=job.rule,
            flags=[flag.as_json() for flag in outcome.flags],
            roi_names=outcome.roi_names,
            frame_of_reference_uid=outcome.frame_of_reference_uid,
            stack=stack_to_json(outcome.stack) if outcome.stack else {},
        )
        # Nothing is sent before the commit, so a crash here only leaves a file for the next try to overwrite.
        durable.move(task.output, rtstruct)
        if task.options.with_seg:
            durable.move(seg_beside(task.output), seg_beside(rtstruct))
        result.send_to(job.chosen_destinations or self._config.destination_names)
        job.results.append(result)
        job.move_to(JobState.SENDING)


def _log_state(job: Job) -> None:
    level = logging.INFO if job.state in (JobState.SENDING, JobState.SKIPPED) else logging.WARNING
    log.log(level, "Job %d is %s. %s", job.id, job.state, job.reason)
