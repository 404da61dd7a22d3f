"""Deciding that a series is complete: no one is sending it, it has been quiet, and nothing is missing."""

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from sqlalchemy import select
from sqlalchemy.orm import Session

from contournode.config import Config, Route
from contournode.errors import UnsafeScanError
from contournode.formats.dicom.completeness import describe_gaps, gaps_in
from contournode.formats.dicom.phases import AVERAGE, why_not_a_cycle
from contournode.service import clinic_sets, four_d, job_inputs
from contournode.service.receive.intake import Intake
from contournode.service.receive.job_lookup import jobs_of_series
from contournode.service.receive.other_patients import SameScan, same_scan
from contournode.service.routing import note_route, route_of, why_skipped
from contournode.storage import lifecycle
from contournode.storage.actions import ANY_SETTINGS, settings_digest
from contournode.storage.data_folder import DataFolder
from contournode.storage.job_log import JobLog
from contournode.storage.lifecycle import Event
from contournode.storage.reasons import Cause, Reason
from contournode.storage.spool import SeriesFolder, digest_of
from contournode.storage.states import OPEN, JobState
from contournode.storage.tables import Job

PATIENCE = 4  # an incomplete series fails after this many quiet times


@dataclass(frozen=True)
class _SeriesFinding:
    """What a series' files say."""

    event: Event
    reason: Reason = field(default_factory=Reason)
    route: Route | None = None
    under_other_patients: tuple[SameScan, ...] = ()


class Completion:
    def __init__(
        self,
        config: Config,
        data: DataFolder,
        job_log: JobLog,
        intake: Intake,
        *,
        quiet_seconds: float,
        on_queued: Callable[[], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._config = config
        self._data = data
        self._job_log = job_log
        self._intake = intake
        self._quiet_seconds = quiet_seconds
        self._on_queued = on_queued
        self._clock = clock
        self._verdicts: dict[int, tuple[object, _SeriesFinding]] = {}  # with the circumstances in which each was made
        self._four_d_heard_at: dict[tuple[str, ...], float] = {}  # by scan, over all of its series

    def step(self) -> bool:
        self._intake.record_refusals()
        with self._job_log.read() as session:
            jobs = session.scalars(select(Job).where(Job.state.in_(OPEN))).all()
        jobs = sorted(jobs, key=lambda job: job.id)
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

    def _review(self, job_id: int, since: float) -> None:
        verdict = self._verdict(job_id, since)
        with self._intake.lock, self._job_log.write() as session:
            job = session.get_one(Job, job_id)
            if job.state not in OPEN or self._intake.quiet_since(job) != since:
                return
            self._decide(session, job, verdict, self._clock() - since)
            if job.state not in OPEN and job.phase not in (None, AVERAGE):
                for other in four_d.series_of_4dct(session, job):
                    if other.reason.cause != Cause.REPLACED:
                        job_inputs.reconsider(session, self._data, self._config, other, Cause.PHASE_ARRIVED)
        if job.state == JobState.QUEUED:
            self._on_queued()

    def _decide(self, session: Session, job: Job, verdict: _SeriesFinding, quiet_seconds: float) -> None:
        folder, route = SeriesFolder(self._data, job), verdict.route
        job.note_held(folder.instances())  # a kill may have ended its transfer
        job.has_gaps = verdict.event == Event.IMAGES_AWAITED
        if route:
            note_route(job, route, self._config)
        is_unchanged = _is_delivered_already(job, digest_of(folder.images()))
        if is_unchanged and route:
            is_unchanged = not job_inputs.have_changed(session, self._data, job, route.handling)
        lacking = folder.what_is_missing() or (None if is_unchanged else _shortfall(job, verdict))
        # Whole or not, so that no one is called to a series that no one wants.
        if reason := route and why_skipped(job, route):
            self._refuse(job, Event.SKIPPED, reason)
        elif reason := route and four_d.why_outranked(session, job, route.handling):
            lifecycle.apply(job, Event.SKIPPED, reason)
        elif successor := _successor(session, job, verdict):
            lifecycle.supersede(job, successor)
        elif job.allow_gaps:  # an operator vouches for this patient, so the doubt passes to the others
            for other in verdict.under_other_patients:
                lifecycle.supersede(session.get_one(Job, other.job_id), job.id)
            lifecycle.apply(job, Event.COMPLETED, Cause.RETRIED_WITH_GAPS)
        elif lacking:
            may_yet_be_skipped = route and four_d.may_be_outranked(job, route.handling)
            is_patient = quiet_seconds < PATIENCE * self._quiet_seconds or (
                may_yet_be_skipped and four_d.has_unjudged_series(session, job)
            )
            lifecycle.apply(job, Event.IMAGES_AWAITED if is_patient else Event.FAILED, lacking)
        elif is_unchanged:
            if not job.results[-1].is_partial:
                job.interruption, job.broke_off_at = None, []
            job.superseded_by = None
            lifecycle.keep_result(job, job.results[-1], Cause.SAME_IMAGES)
        elif route and verdict.event == Event.COMPLETED:
            job.superseded_by = None
            for other in verdict.under_other_patients:
                if other.job_id < job.id:
                    lifecycle.supersede(session.get_one(Job, other.job_id), job.id)
            lifecycle.apply(job, *self._next_step(session, job, route, quiet_seconds))
        else:
            self._refuse(job, verdict.event, verdict.reason)

    def _refuse(self, job: Job, event: Event, reason: Reason) -> None:
        lifecycle.apply(job, event, reason)
        if event == Event.SKIPPED:  # an image that cannot be read may only have the wrong permissions
            job.refused_under = ANY_SETTINGS if reason.cause == Cause.NO_AXIAL_IMAGE else settings_digest(self._config)

    def _next_step(self, session: Session, job: Job, route: Route, quiet_seconds: float) -> tuple[Event, Reason]:
        """A complete series is queued, unless it still waits for something else."""
        handling = route.handling
        scan_quiet_seconds = self._clock() - self._four_d_heard_at.get(four_d.scan_of(job), -math.inf)
        is_overdue = scan_quiet_seconds >= PATIENCE * self._quiet_seconds
        if four_d.may_be_outranked(job, handling) and (not is_overdue or four_d.has_unjudged_series(session, job)):
            return Event.PHASES_AWAITED, Reason(Cause.AWAITS_PREFERRED_PHASE, phase=handling.phase[0])
        if four_d.gets_envelopes(job, handling) and not is_overdue:
            is_whole = not why_not_a_cycle([each.phase or "" for each in four_d.phases_of(session, job)])
            if not is_whole or scan_quiet_seconds < self._quiet_seconds:
                return Event.PHASES_AWAITED, Reason(Cause.AWAITS_PHASES)
        if handling.with_clinic_set:
            is_due = quiet_seconds >= handling.clinic_set_wait_seconds or clinic_sets.clinic_set_of(session, job)
            if not is_due or clinic_sets.has_unexamined_set(session, job):
                return Event.PHYSICIAN_AWAITED, Reason(clinic_sets.waiting_for_set(session, job))
        return Event.COMPLETED, Reason()

    def _verdict(self, job_id: int, since: float) -> _SeriesFinding:
        with self._job_log.read() as session:  # afresh: the last transfer may have readdressed it
            job = session.get_one(Job, job_id)
            others = [
                each for each in jobs_of_series(session, job.series_uid) if each is not job and not each.rule_skips
            ]
            circumstances = (
                since,
                job.revision,
                [(each.id, each.revision, each.image_count, each.state == JobState.CANCELLED) for each in others],
            )
            if job_id not in self._verdicts or self._verdicts[job_id][0] != circumstances:
                self._verdicts[job_id] = circumstances, self._judge(job, others)  # slow, so no lock is held
        return self._verdicts[job_id][1]

    def _judge(self, job: Job, others: list[Job]) -> _SeriesFinding:
        folder = SeriesFolder(self._data, job)
        try:
            route = route_of(self._config, job, folder) if folder.images() else None
        except UnsafeScanError as error:
            return _SeriesFinding(Event.FAILED, Reason(Cause.UNSAFE_SCAN, error=str(error)))
        verdict = self._inspect(job, folder)
        alike = tuple(filter(None, (same_scan(job, other, self._data, self._intake) for other in others)))
        cancelled = {other.id for other in others if other.state == JobState.CANCELLED}
        if holder := next((each for each in alike if each.only_there and each.job_id not in cancelled), None):
            reason = Reason(Cause.MIXED_PATIENTS, job=holder.job_id, count=holder.only_there)
            verdict = _SeriesFinding(Event.IMAGES_AWAITED, reason)
        return replace(verdict, route=route, under_other_patients=alike)

    def _inspect(self, job: Job, folder: SeriesFolder) -> _SeriesFinding:
        summaries = self._intake.summaries(job, folder.files())
        if fault := next((each.fault for each in summaries if each.fault), None):
            return _SeriesFinding(Event.FAILED, Reason(Cause.UNSAFE_SCAN, error=fault))
        if frames := [frame for each in summaries for frame in each.frames]:
            try:
                gaps = gaps_in(frames)
            except Exception:  # so that one odd series holds up no other; the worker makes the same check, in isolation
                gaps = []
            if gaps:
                return _SeriesFinding(Event.IMAGES_AWAITED, Reason(Cause.GAPS, gaps=describe_gaps(gaps)))
            return _SeriesFinding(Event.COMPLETED)
        if not summaries:
            return _SeriesFinding(Event.IMAGES_AWAITED, Reason(Cause.LACKS_ALL))
        kinds = Counter(each.other_kind for each in summaries).most_common()
        found = ", ".join(f"{count} {'is' if count == 1 else 'are'} {kind}" for kind, count in kinds)
        return _SeriesFinding(Event.SKIPPED, Reason(Cause.NO_AXIAL_IMAGE, found=found))


def _successor(session: Session, job: Job, verdict: _SeriesFinding) -> int | None:
    """The job whose patient is taken to be the right one for this scan: the later, unless an operator has chosen."""
    for each in reversed(verdict.under_other_patients):
        other = session.get_one(Job, each.job_id)
        is_later = other.id > job.id and not each.only_here and other.state != JobState.CANCELLED
        if other.superseded_by != job.id and (is_later or job.superseded_by == other.id):
            return other.id
    return None


def _shortfall(job: Job, verdict: _SeriesFinding) -> Reason | None:
    if job.interruption:
        return Reason(Cause.CUT_OFF, why=job.interruption)
    return verdict.reason if verdict.event == Event.IMAGES_AWAITED else None


def _is_delivered_already(job: Job, images_digest: str) -> bool:
    return any(
        (result.images_digest, result.rule) == (images_digest, job.rule) and result.is_delivered_everywhere
        for result in job.results[-1:]
    )
