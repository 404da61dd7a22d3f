"""The promise about results, with deliveries in flight to two destinations while anything else happens.

- A job is done only with a result that every destination has, and the log forgets no delivery.
- One scan is never done under two patients, and a job names each destination that may hold a set under the wrong one.
- An action is offered exactly when it is accepted, and what is accepted works.
"""

import os
from collections import Counter
from copy import deepcopy
from itertools import count

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test
from sqlalchemy import select

from contournode.service.deliver.sender import resume_deliveries
from contournode.service.receive.transfers import Transfer, TransferSource
from contournode.storage import actions, activity
from contournode.storage.reasons import Cause
from contournode.storage.states import Action
from contournode.storage.tables import Job
from tests.service.gated import ENDINGS, GatedDestination
from tests.service.peers import series
from tests.service.rigs import LONG, QUIET, Bench, destination

IMAGES = series(4)
PATIENTS, PLACES = ("FIRST", "CORRECTED"), ("tps", "viewer")
WARNINGS = (Cause.SENT_UNDER_OTHER_PATIENT, Cause.MAYBE_SENT_UNDER_OTHER_PATIENT)


class Department(RuleBasedStateMachine):
    def __init__(self, bench, series_uid):
        super().__init__()
        self.bench, self.series_uid = bench, series_uid
        self.places = {name: GatedDestination(bench, name) for name in PLACES}
        self.acknowledged = set()
        self.slices = 3

    def jobs(self, session):
        return session.scalars(select(Job).filter_by(series_uid=self.series_uid).order_by(Job.id)).all()

    @initialize()
    def begin(self):
        self.send("FIRST", is_longer=False)
        self.work()

    @rule(patient=st.sampled_from(PATIENTS), is_longer=st.booleans())
    def send(self, patient, is_longer):
        self.slices = 4 if is_longer else self.slices
        transfer = Transfer(TransferSource("CTSIM", "127.0.0.1"), "CONTOURNODE")
        for image in deepcopy(IMAGES[: self.slices]):
            image.SeriesInstanceUID, image.PatientID = self.series_uid, patient
            image.save_as(file := self.bench.data.scratch_path(), enforce_file_format=True)
            self.bench.intake.store(transfer, file)
            file.unlink(missing_ok=True)
        self.bench.intake.end(transfer, None)

    @rule(seconds=st.sampled_from((QUIET, LONG)))
    def work(self, seconds=QUIET):
        self.bench.pass_time(seconds)
        self.bench.contour()

    @rule(names=st.sampled_from((PLACES, PLACES[:1], PLACES[1:])), ending=st.sampled_from(("stored", *ENDINGS)))
    def deliveries_begin_or_end(self, names, ending):
        for place in map(self.places.get, names):
            if place.in_flight is None:
                place.begin()
                continue
            if ending == "stored":
                self.acknowledged.add((place.name, place.in_flight.SOPInstanceUID))
            place.end(ending)

    @rule()
    def node_is_killed(self):
        for place in self.places.values():
            if place.in_flight:
                place.end("killed")
        self.bench.restart()
        resume_deliveries(self.bench.job_log, PLACES)

    @rule(which=st.sampled_from((0, -1)), action=st.sampled_from(Action))
    def operator_acts(self, which, action):
        with self.bench.job_log.write() as session:
            job = self.jobs(session)[which]
            possible = actions.possible(job, self.bench.config)
            if action == Action.RETRY_WITH_GAPS and Action.RETRY in possible:
                return  # it is accepted, and needless
            if action in possible:
                actions.perform(job, action, self.bench.config)
            elif (action, job.state) != (Action.CANCEL, "cancelled"):
                with pytest.raises(actions.ActionRefusedError):
                    actions.perform(job, action, self.bench.config)

    @invariant()
    def the_log_tells_what_the_destinations_hold(self):
        with self.bench.job_log.read() as session:
            jobs = self.jobs(session)
            deliveries = {
                (each.destination, result.rtstruct_uid): each
                for job in jobs
                for result in job.results
                for each in result.deliveries
            }
            assert {key for key, each in deliveries.items() if each.delivered_at} == self.acknowledged
            flying = {(name, each.in_flight.SOPInstanceUID) for name, each in self.places.items() if each.in_flight}
            assert {key for key, each in deliveries.items() if each.state == "in_flight"} == flying
            for job in jobs:
                if job.state == "done":
                    assert all((name, job.result.rtstruct_uid) in self.acknowledged for name in PLACES)
                if job.state == "cancelled" and job.result and job.superseded_by is None:
                    assert not all((name, job.result.rtstruct_uid) in self.acknowledged for name in PLACES)

    @invariant()
    def a_set_under_the_other_patient_is_always_named(self):
        with self.bench.job_log.read() as session:
            jobs = self.jobs(session)
            going_out = [job for job in jobs if job.state in ("queued", "contouring", "sending", "done")]
            assert len(going_out) <= 1
            for other in set(jobs) - set(going_out) if going_out else ():
                holders = {name for name, place in self.places.items() if other.patient_id in place.held.values()}
                warned = [each.reason for each in session.scalars(other.events.select())]
                named = {
                    name for each in warned if each.cause in WARNINGS for name in each.facts["destinations"].split(", ")
                }
                assert holders <= named

    def teardown(self):
        for _ in range(2):
            self.work(LONG)
            for place in self.places.values():
                while place.in_flight or place.begin():
                    self.deliveries_begin_or_end([place.name], "stored")
        self.the_log_tells_what_the_destinations_hold()
        self.a_set_under_the_other_patient_is_always_named()
        with self.bench.job_log.read() as session:
            for job in self.jobs(session):
                is_in_doubt = job.superseded_by is not None or job.reason.cause == Cause.MIXED_PATIENTS
                assert job.state in ("done", "cancelled") or (job.state == "failed" and is_in_doubt), job.reason
            counted = {state: number for state, number in activity.jobs_by_state(session).items() if number}
            assert counted == Counter(session.scalars(select(Job.state)))


@pytest.mark.slow
def test_the_promise_holds_while_deliveries_overlap_other_events(tmp_path):
    numbers = count(1)
    how = settings(
        max_examples=int(os.environ.get("PROMISE_EXAMPLES", 30)),
        stateful_step_count=20,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    with Bench(tmp_path, "".join(destination(104, name) for name in PLACES)) as bench:  # the gates stand in for them
        run_state_machine_as_test(lambda: Department(bench, f"1.2.4.{next(numbers)}"), settings=how)
