"""A worker that fails is replaced, and its job fails alone."""

import os
import signal

import pytest

from contournode.service.work.dispatcher import MAX_STARTS
from contournode.storage import lifecycle
from contournode.storage.lifecycle import Event
from tests.service.peers import series, wait_for
from tests.service.rigs import QUIET, Bench

pytestmark = pytest.mark.slow


def test_a_job_that_keeps_killing_the_worker_fails_alone(bench):
    poison, sound = series(SeriesDescription="crash"), series()
    bench.send(poison + sound)
    bench.finish()
    assert (bench.state(poison), bench.state(sound)) == ("failed", "done")
    assert bench.why(poison, "tries") == ("failed", "worker_lost_too_often", 3)


@pytest.mark.parametrize(("fault", "words"), [("out of memory", "ran out of memory"), ("bug", "KeyError at faulty.py")])
def test_an_unknown_error_replaces_the_worker_and_names_no_patient(bench, fault, words):
    bench.contour()
    first_pid = bench.worker_pid
    images = series(SeriesDescription=fault, PatientName="Secret^Name")
    bench.send(images)
    bench.pass_time(QUIET)
    bench.dispatcher.step()
    job = bench.job(images)
    assert job["state"] == "queued" and words in job["reason"] and "Secret" not in job["reason"]
    bench.cancel(images)
    bench.contour()
    assert bench.worker_pid != first_pid


def test_a_worker_that_hangs_is_killed_at_its_deadline(tmp_path):
    with Bench(tmp_path, "[worker]\ndeadline_seconds = 0.5") as bench:
        images = series(SeriesDescription="hang")
        bench.send(images)
        bench.pass_time(QUIET)
        bench.dispatcher.step()
        bench.dispatcher.step()
        assert "hung past its deadline" in bench.job(images)["reason"]
        with pytest.raises(ProcessLookupError):
            os.kill(bench.worker_pid, 0)


def test_a_worker_that_dies_while_idle_or_loading_costs_no_job_a_try(bench):
    bench.contour()
    (bench.folder / "crash-once").touch()
    os.kill(bench.worker_pid, signal.SIGKILL)
    wait_for(lambda: not bench.workers[-1].is_alive)
    images = series()
    bench.send(images)
    bench.finish()
    assert [event["state"] for event in bench.job(images)["timeline"]].count("contouring") == 1
    assert not any(isinstance(each, Exception) for each in bench.workers)


def test_cancelling_stops_the_work_in_hand(bench):
    images = series(SeriesDescription="hold")
    bench.send(images)
    bench.pass_time(QUIET)
    with bench.contouring() as thread:
        bench.cancel(images)
        wait_for(lambda: not thread.is_alive())
    bench.finish()
    assert (bench.state(images), bench.job(images)["rtstruct_uid"]) == ("cancelled", None)


def test_a_job_that_keeps_taking_the_node_down_fails(bench):
    images = series()
    bench.send(images)
    with bench.row(images) as (_, job):
        job.starts = MAX_STARTS
        lifecycle.apply(job, Event.COMPLETED)
    bench.finish()
    assert bench.why(images) == ("failed", "node_lost_too_often")
