"""What an operator sees of a job, and what the actions do."""

import time
from copy import deepcopy

import pytest
from pydicom import uid
from sqlalchemy import func, select

from contournode.storage.actions import ActionRefusedError, perform
from contournode.storage.states import Action
from contournode.storage.tables import Job
from tests.cli.running import run
from tests.service.gated import GatedDestination
from tests.service.peers import series
from tests.service.rigs import LONG, QUIET


def contoured(bench, images):
    bench.send(images)
    bench.pass_time(QUIET)
    bench.contour()
    return images


def corrected(images):
    images = deepcopy(images)
    for image in images:
        image.PatientID = "RIGHT"
    return images


@pytest.fixture
def tps(bench):
    tps = GatedDestination(bench, "results")
    yield tps
    tps.take_all()


@pytest.mark.slow
def test_a_job_is_contouring_for_as_long_as_the_worker_has_it(bench):
    bench.send(images := series(3, SeriesDescription="hold"))
    bench.pass_time(QUIET)
    with bench.contouring():
        began = time.time()
        assert (bench.state(images), bench.possible(images)) == ("contouring", {"cancel"})
        held_seconds = time.time() - began
    (event,) = (each for each in bench.job(images)["timeline"] if each["state"] == "contouring")
    assert event["seconds"] >= round(held_seconds, 3) > 0


@pytest.mark.parametrize(
    ("ending", "cause"),
    [(None, "sent_under_other_patient"), ("stored without an answer", "maybe_sent_under_other_patient")],
)
@pytest.mark.parametrize("is_cancelled", [False, True])
def test_a_corrected_patient_is_told_of_a_set_that_was_on_its_way(bench, tps, ending, cause, is_cancelled):
    wrong = contoured(bench, series(3, PatientID="WRONG"))
    tps.begin()
    assert bench.job(wrong)["deliveries"][0]["state"] == "in_flight"
    if is_cancelled:
        bench.cancel(wrong)
    if ending:
        tps.end(ending)
    contoured(bench, corrected(wrong))
    tps.take_all()
    old, new = bench.jobs(wrong)
    assert sorted(tps.held.values()) == ["RIGHT", "WRONG"]
    assert (old["state"], old["cause"], new["state"]) == ("failed", cause, "done")
    assert "results" in old["reason"] and "delete" in old["reason"]


@pytest.mark.parametrize("is_dismissed", [False, True])
def test_nothing_is_sent_under_a_doubtful_patient_until_an_operator_confirms_it(bench, tps, capsys, is_dismissed):
    wrong = contoured(bench, series(3, PatientID="WRONG"))
    tps.take_all()
    contoured(bench, corrected(wrong))
    tps.take_all()
    if is_dismissed:
        bench.cancel(wrong)
    for action in (Action.RESEND, Action.RETRY, Action.RETRY_WITH_GAPS):
        with pytest.raises(ActionRefusedError, match="wrong patient"):
            bench.act(wrong, action)
    run(capsys, "jobs", "retry", bench.job(wrong)["id"], "--right-patient", "--config", bench.config_file)
    bench.finish()
    bench.send(corrected(wrong))  # an archive's echo
    bench.finish()
    first, second = bench.jobs(wrong)
    assert (first["state"], second["state"], second["cause"]) == ("done", "failed", "sent_under_other_patient")


@pytest.mark.parametrize("is_in_flight", [False, True])
def test_a_job_stays_done_when_its_resend_is_cancelled(bench, tps, is_in_flight):
    images = contoured(bench, series(3))
    tps.take_all()
    (before,) = bench.job(images)["deliveries"]
    bench.resend(images)
    for _ in range(2):
        bench.now += LONG
        tps.begin()
        tps.end("refused")
    assert bench.job(images)["cause"] == "not_delivered"
    bench.now += LONG
    if is_in_flight:
        tps.begin()
    bench.cancel(images)
    if is_in_flight:
        tps.end("refused")
    (after,) = bench.job(images)["deliveries"]
    assert (bench.state(images), after["state"], after["delivered_at"]) == ("done", "delivered", before["delivered_at"])
    assert not tps.begin()


def test_a_cancel_that_comes_too_late_says_so(bench, tps):
    images = contoured(bench, series(3))
    tps.begin()
    bench.cancel(images)
    tps.end()
    assert (bench.state(images), bench.job(images)["cause"]) == ("done", "delivered_before_cancel")


def test_a_job_with_gaps_is_only_ever_retried_with_gaps(bench):
    images = series(12)
    bench.send(images[:5] + images[6:])
    bench.finish(LONG)
    bench.cancel(images)
    assert bench.possible(images) == {"retry_with_gaps"}
    bench.retry(images, allow_gaps=True)
    bench.finish()
    assert bench.possible(images) == {"retry_with_gaps", "resend"}
    bench.send(images)
    bench.finish()
    assert bench.possible(images) == {"retry", "resend"}


@pytest.mark.parametrize(
    ("attributes", "cause", "with_other_rules"),
    [
        ({"SeriesDescription": "pelvis"}, "not_our_scan", {"retry"}),
        ({"ImageType": ["DERIVED", "SECONDARY", "AXIAL", "MIP"]}, "projection", {"retry"}),
        ({"SOPClassUID": uid.MRImageStorage, "Modality": "MR"}, "no_axial_image", set()),
    ],
)
def test_a_skipped_job_can_be_retried_only_once_the_config_has_changed(bench, attributes, cause, with_other_rules):
    images = contoured(bench, series(3, **attributes))
    assert (bench.job(images)["cause"], bench.possible(images)) == (cause, set())
    bench.configure("[[rules]]\nprojections = true")
    assert bench.possible(images) == with_other_rules


def test_a_retry_that_a_new_rule_skips_leaves_the_delivered_result_in_view(bench):
    bench.send(images := series(3))
    bench.finish()
    delivered_uid = bench.job(images)["rtstruct_uid"]
    bench.retry(images)
    bench.configure("[[rules]]\nskip = true")
    bench.restart()
    bench.finish()
    job = bench.job(images)
    assert (job["state"], job["cause"], job["rtstruct_uid"]) == ("done", "retry_skipped", delivered_uid)
    assert bench.possible(images) == {"resend"}
    bench.configure()
    bench.restart()


def test_cancelling_and_retrying_does_not_leave_one_scan_done_under_two_patients(bench, tps):
    wrong = contoured(bench, series(3, PatientID="WRONG"))
    bench.cancel(wrong)
    bench.send(corrected(wrong))
    with bench.job_log.write() as session:
        for action in (Action.CANCEL, Action.RETRY):
            perform(session.get_one(Job, session.scalar(select(func.max(Job.id)))), action, bench.config)
    bench.finish()
    assert [job["state"] for job in bench.jobs(wrong)] == ["cancelled", "done"]
    assert bench.possible(wrong) == {"confirm_patient"}
