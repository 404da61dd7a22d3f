"""Deciding that a series is complete: no one is sending it, it has been quiet, and nothing is missing."""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from sqlalchemy import select
from sqlalchemy.orm import Session

from contournode.config import Config, Route
from contournode.errors import UnsafeScanError
from contournode.formats.dicom.completeness import describe_gaps, gaps_in
from contournode.formats.dicom.phases import AVERAGE, why_not_a_cycle
from contournode.service import clinic_sets, four_d, job_inputs
from contournode.service.receive.intake import Intake
from contournode.service.receive.job_lookup import jobs_of_series
from contournode.service.receive.other_patients import SameScan, same_scan, supersede
from contournode.service.routing import Router, note_route, why_skipped
from contournode.storage.data_folder import DataFolder
from contournode.storage.job_log import JobLog
from contournode.storage.spool import SeriesFolder, digest_of, remedy_for_missing_images
from contournode.storage.states import DeliveryState, JobState
from contournode.storage.tables import Job

log = logging.getLogger(__name__)

PATIENCE = 4  # an incomplete series fails after this many quiet times


@dataclass(frozen=True)
class _Verdict:
    """What a series' files say."""

    state: JobState  # RECEIVING when the series is incomplete
    reason: str = ""
    route: Route | None = None
    under_other_patients: tuple[SameScan, ...] = ()


class Completion:
    def __init__(
        self,
        config: Config,
        data: DataFolder,
        job_log: JobLog,
        intake: Intake,
        router: Router,
        *,
        quiet_seconds: float,
        on_queued: Callable[[], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._config = config
        self._data = data
        self._job_log = job_log
        self._intake = intake
        self._router = router
        self._quiet_seconds = quiet_seconds
        self._on_queued = on_queued
        self._clock = clock
        self._verdicts: dict[int, tuple[object, _Verdict]] = {}  # with the circumstances in which each was made
        self._four_d_heard_at: dict[tuple[str, ...], float] = {}  # by scan, over all of its series

    def step(self) -> bool:
        self._intake.record_refusals()
        with self._job_log.read() as session:
            jobs = session.scalars(select(Job).where(Job.state == JobState.RECEIVING).order_by(Job.id)).all()
        self._verdicts = {job.id: self._verdicts[job.id] for job in jobs if job.id in self._verdicts}
        self._note_four_d_scans(jobs)
        for job in jobs:
            if (since := self._intake.quiet_since(job)) is not None and self._clock() - since >= self._quiet_seconds:
                self._review(job.id, since)
        self._intake.forget(quiet_before=self._clock() - self._quiet_seconds)
        return False

    def _note_four_d_scans(self, jobs: Sequence[Job]) -> None:
        heard_at: dict[tuple[str, ...], float] = {}
        for job in jobs:
            if job.phase:
                scan, since = four_d.scan_of(job), self._intake.quiet_since(job)
                earlier = heard_at.get(scan, self._four_d_heard_at.get(scan, -math.inf))
                heard_at[scan] = max(earlier, self._clock() if since is None else since)
        self._four_d_heard_at = heard_at

    def _awaited(self, session: Session, job: Job, route: Route, quiet_seconds: float) -> str | None:
        """What a complete series still waits for."""
        scan_quiet_seconds = self._clock() - self._four_d_heard_at.get(four_d.scan_of(job), -math.inf)
        is_overdue = scan_quiet_seconds >= PATIENCE * self._quiet_seconds
        if four_d.may_be_outranked(job, route.handling) and (
            not is_overdue or four_d.has_unjudged_series(session, job)
        ):
            return f"Waiting to see whether the 4DCT has the series that the rule prefers ({route.handling.phase[0]})."
        if four_d.gets_envelopes(job, route.handling) and not is_overdue:
            is_whole = not why_not_a_cycle([each.phase or "" for each in four_d.phases_of(session, job)])
            if not is_whole or scan_quiet_seconds < self._quiet_seconds:
                return "Waiting for the phases of the 4DCT."
        if route.handling.with_clinic_set:
            is_due = quiet_seconds >= route.handling.clinic_set_wait_seconds or clinic_sets.clinic_set_of(session, job)
            if not is_due or clinic_sets.has_unexamined_set(session, job):
                return clinic_sets.waiting_for_set(session, job)
        return None

    def _review(self, job_id: int, since: float) -> None:
        verdict = self._verdict(job_id, since)
        with self._intake.lock, self._job_log.write() as session:
            job = session.get_one(Job, job_id)
            if job.state != JobState.RECEIVING or self._intake.quiet_since(job) != since:
                return
            self._decide(session, job, verdict, self._clock() - since)
            if job.state != JobState.RECEIVING and job.phase not in (None, AVERAGE):
                for other in four_d.series_of_4dct(session, job):
                    job_inputs.reconsider(session, self._data, self._config, other, "Another phase arrived.")
        if job.state != JobState.RECEIVING:
            log.info("Job %d is %s with %d images. %s", job.id, job.state, job.image_count, job.reason)
            self._on_queued()

    def _decide(self, session: Session, job: Job, verdict: _Verdict, quiet_seconds: float) -> None:
        folder, route = SeriesFolder(self._data, job), verdict.route
        job.note_held(folder.instances())  # a kill may have ended its transfer
        if route:
            note_route(job, route, self._config)
        cut_off = job.interruption and f"{job.interruption}, so the series may be incomplete"
        is_unchanged = _is_delivered_already(job, digest_of(folder.images()))
        if is_unchanged and route:
            is_unchanged = not job_inputs.have_changed(session, self._data, job, route.handling)
        lacking = folder.what_is_missing() or (not is_unchanged and cut_off)
        successors = [
            each.job_id for each in verdict.under_other_patients if each.job_id > job.id and not each.only_here
        ]
        # Whole or not, so that no one is called to a series that no one wants.
        if reason := route and (why_skipped(job, route) or four_d.why_outranked(session, job, route.handling)):
            job.move_to(JobState.SKIPPED, reason)
        elif successors:
            supersede(job, successors[-1])
        elif lacking := lacking or (verdict.state == JobState.RECEIVING and not is_unchanged and verdict.reason):
            may_yet_be_skipped = route and four_d.may_be_outranked(job, route.handling)
            if quiet_seconds < PATIENCE * self._quiet_seconds or (
                may_yet_be_skipped and four_d.has_unjudged_series(session, job)
            ):
                job.reason = f"{lacking}; waiting for more images."
            else:
                job.move_to(JobState.FAILED, f"{lacking}; {remedy_for_missing_images(job)}.")
        elif is_unchanged:
            job.results[-1].revision = job.revision
            if not job.results[-1].is_partial:
                job.interruption, job.broke_off_at = None, []
            job.move_to(JobState.DONE, "The same images came again, so the earlier result stands.")
        elif route and verdict.state == JobState.QUEUED and (wait := self._awaited(session, job, route, quiet_seconds)):
            job.reason = wait
        else:
            job.move_to(verdict.state, verdict.reason)
            for other in verdict.under_other_patients if verdict.state == JobState.QUEUED else ():
                if other.job_id < job.id:
                    supersede(session.get_one(Job, other.job_id), job.id)

    def _verdict(self, job_id: int, since: float) -> _Verdict:
        with self._job_log.read() as session:  # afresh: the last transfer may have readdressed it
            job = session.get_one(Job, job_id)
            others = [each for each in jobs_of_series(session, job.series_uid) if each is not job]
            others = [each for each in others if each.state != JobState.CANCELLED and not each.rule_skips]
            circumstances = since, job.revision, [(each.id, each.revision, each.image_count) for each in others]
            if job_id not in self._verdicts or self._verdicts[job_id][0] != circumstances:
                self._verdicts[job_id] = circumstances, self._judge(job, others)  # slow, so no lock is held
        return self._verdicts[job_id][1]

    def _judge(self, job: Job, others: list[Job]) -> _Verdict:
        folder = SeriesFolder(self._data, job)
        try:
            route = self._router.route(job, folder) if folder.images() else None
        except UnsafeScanError as error:
            return _Verdict(JobState.FAILED, str(error))
        verdict = self._inspect(job, folder)
        alike = tuple(filter(None, (same_scan(job, other, self._data, self._intake) for other in others)))
        if holder := next((each for each in alike if each.only_there), None):
            reason = f"The series mixes patients, and job {holder.job_id} has {holder.only_there} of its images"
            verdict = _Verdict(JobState.RECEIVING, reason)
        return replace(verdict, route=route, under_other_patients=alike)

    def _inspect(self, job: Job, folder: SeriesFolder) -> _Verdict:
        summaries = self._intake.summaries(job, folder.files())
        if fault := next((each.fault for each in summaries if each.fault), None):
            return _Verdict(JobState.FAILED, fault)
        if frames := [frame for each in summaries for frame in each.frames]:
            try:
                gaps = gaps_in(frames)
            except Exception:  # so that one odd series holds up no other; the worker makes the same check, in isolation
                gaps = []
            reason = f"Slices are missing: {describe_gaps(gaps)}"
            return _Verdict(JobState.RECEIVING, reason) if gaps else _Verdict(JobState.QUEUED)
        if not summaries:
            return _Verdict(JobState.RECEIVING, "None of the series' images is in the node's data folder")
        kinds = Counter(each.other_kind for each in summaries).most_common()
        found = ", ".join(f"{count} {'is' if count == 1 else 'are'} {kind}" for kind, count in kinds)
        return _Verdict(JobState.SKIPPED, f"The series has no axial CT image ({found}).")


def _is_delivered_already(job: Job, images_digest: str) -> bool:
    return any(
        (result.images_digest, result.rule) == (images_digest, job.rule)
        and result.deliveries == result.deliveries_in(DeliveryState.DELIVERED)
        for result in job.results[-1:]
    )
