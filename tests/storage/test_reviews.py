"""Scores, searches, cancelled retries and dismissed deliveries, on a job log alone."""

from datetime import date, datetime

import pytest

from contournode.config import Config
from contournode.storage import lifecycle, reports, scores
from contournode.storage.data_folder import DataFolder
from contournode.storage.job_log import JobLog
from contournode.storage.lifecycle import Event
from contournode.storage.search import Search
from contournode.storage.states import DeliveryState, JobState
from contournode.storage.tables import Job, JobResult, ReviewerScore
from contournode.storage.trend import trend


@pytest.fixture
def data(tmp_path):
    return DataFolder(tmp_path)


@pytest.fixture
def session(data):
    with JobLog.upgraded(data.database).write() as session:
        yield session


def new_job(session, **columns):
    blank = dict.fromkeys(("study_uid", "patient_id", "series_description", "source_ae_title", "source_host"), "")
    job = Job(**{"series_uid": "1.2", **blank, **columns})
    lifecycle.apply(job, Event.OPENED)
    session.add(job)
    session.flush()
    return job


def contour(session, job, model="a", *, images="x", is_delivered=True):
    lifecycle.apply(job, Event.RETRIED)
    lifecycle.apply(job, Event.STARTED)
    facts = {"file_name": "f", "rtstruct_uid": f"1.{job.revision}", "notes": [], "stage_seconds": {}}
    result = JobResult(
        revision=job.revision, images_digest=images, model_version=model, volumes_ml={"Heart": 9}, **facts
    )
    job.results.append(result)
    lifecycle.send(job, ["results"], Event.CONTOURED)
    if is_delivered:
        lifecycle.attempt_succeeded(result.deliveries[0], 1)
    session.flush()
    return job


def counted(session):
    session.flush()
    return {row["model_version"]: (row["scores"], row["mean_score"]) for row in trend(session)}


def shown(session, job, data):
    session.flush()
    report = reports.describe(session, job, data)
    return [[each["score"] for each in report[key]] for key in ("scores", "earlier_scores")]


def test_a_reviewer_has_one_score_for_a_scan_and_a_model(session, data):
    job = contour(session, new_job(session))
    scores.record(job, {"Heart": 2}, reviewer="Dr A")
    assert shown(session, contour(session, job), data) == [[2], []]
    scores.record(job, {"Heart": 4}, reviewer=" dr.  a")
    assert (counted(session), shown(session, job, data)) == ({"a": (1, 4)}, [[4], []])
    scores.record(contour(session, job, "b"), {"Heart": 5}, reviewer="Dr A")
    assert (counted(session), shown(session, job, data)) == ({"a": (1, 4), "b": (1, 5)}, [[5], [4]])
    scores.record(job, {"Heart": None}, reviewer="DR A")
    assert counted(session) == {"a": (1, 4)}


def test_a_score_is_not_shown_as_that_of_other_images(session, data):
    job = contour(session, new_job(session))
    scores.record(job, {"Heart": 1}, reviewer="A")
    assert shown(session, contour(session, job, images="more"), data) == [[], [1]]


def test_of_repeated_scores_in_an_older_log_the_latest_counts(session):
    job = new_job(session)
    for at, reviewer in enumerate(("Dr A", "dr a"), 1):
        given = ReviewerScore(at=at, reviewer=reviewer, structure="Heart", roi_name="Heart", score=at)
        contour(session, job).result.scores.append(given)
    assert counted(session) == {"a": (1, 2)}


@pytest.mark.parametrize("is_contoured", [False, True])
def test_a_delivered_result_stands_when_its_retry_is_cancelled(session, is_contoured):
    job = contour(session, new_job(session))
    delivered = job.result
    if is_contoured:
        contour(session, job, is_delivered=False)
    else:
        lifecycle.apply(job, Event.RETRIED)
    lifecycle.cancel(job)
    assert (job.state, job.result) == ("done", delivered)
    assert not any(each.deliveries_in(DeliveryState.PENDING) for each in job.results)


def test_a_result_does_not_stand_for_images_that_came_after_it(session):
    job = contour(session, new_job(session))
    lifecycle.apply(job, Event.REOPENED)
    lifecycle.cancel(job)
    assert (job.state, job.result) == ("cancelled", None)


def test_a_destination_names_the_dismissed_results_that_it_never_got(session):
    contour(session, new_job(session))
    job = contour(session, new_job(session), is_delivered=False)
    lifecycle.cancel(job)
    assert reports.destinations(session, Config())[0]["never_arrived"] == [job.id]
    lifecycle.send(job, ["results"], Event.RESENT)
    assert reports.destinations(session, Config())[0]["never_arrived"] == []


@pytest.mark.parametrize(
    ("search", "found"),
    [
        (Search(patient="zoe MÜLLER"), [1]),
        (Search(patient="Müller^Zoë"), [1]),
        (Search(patient="rt"), [1, 2]),
        (Search(patient="%"), []),
        (Search(patient="t_2"), [2]),
        (Search(patient="' OR 1=1 --"), []),
        (Search(since=date(2026, 3, 3)), [2]),
        (Search(since=date(2026, 3, 2), until=date(2026, 3, 2)), [1]),
        (Search(since=date.min, until=date.max), [1, 2]),
        (Search(JobState.DONE, "rt"), [2]),
    ],
)
def test_a_search_finds_a_patient_a_day_and_a_state(session, data, search, found):
    late, midnight = datetime(2026, 3, 2, 23, 59, 59).timestamp(), datetime(2026, 3, 3).timestamp()
    new_job(session, patient_id="RT-1", patient_name="Müller^Zoë", created_at=late)
    contour(session, new_job(session, patient_id="RT_2", created_at=midnight))
    assert [job["id"] for job in reports.list_jobs(session, data, search, limit=None)] == found
