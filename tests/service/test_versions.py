"""The same UIDs again, with other pixels or under another patient."""

from copy import deepcopy

import pytest
from pydicom import dcmread, uid
from pynetdicom import build_context

from contournode.storage import actions
from contournode.storage.states import Action
from tests.cli.running import run
from tests.service.peers import as_rle, associate, series, store, with_other_pixels
from tests.service.rigs import LONG, QUIET, is_made_from

RLE = {"contexts": [build_context(uid.CTImageStorage, uid.RLELossless)]}


def under(images, **patient):
    images = deepcopy(images)
    for image in images:
        image.update(patient)
    return images


@pytest.mark.parametrize("is_done", [False, True])
@pytest.mark.parametrize("is_rle", [False, True])
@pytest.mark.slow
def test_changed_slices_are_never_contoured_with_the_old_ones(bench, is_done, is_rle):
    old = series()
    new = list(map(with_other_pixels, old))
    sent, options = (as_rle(new), RLE) if is_rle else (new, {})
    bench.send(old)
    if is_done:
        bench.finish()
    bench.send(sent[:6], **options)
    bench.finish(LONG)
    assert bench.why(old, "count") == ("failed", "lacks_changed", 2)
    bench.send(old[6:])
    bench.finish(LONG)
    assert bench.state(old) == "failed"
    bench.retry(old, allow_gaps=True)
    bench.finish()
    assert bench.job(old)["partial"] and is_made_from(bench.job(old), new[:6])
    bench.send(sent[6:], **options)
    bench.finish()
    assert not bench.job(old)["partial"] and is_made_from(bench.job(old), new)


@pytest.mark.slow
def test_a_whole_series_with_one_changed_slice_replaces_the_old(bench):
    old = series()
    new = [*old[:4], with_other_pixels(old[4]), *old[5:]]
    bench.send(old)
    bench.send(new)
    bench.finish()
    assert bench.state(old) == "done" and is_made_from(bench.job(old), new)


@pytest.mark.parametrize("changed", [range(8), [4]], ids=["all", "one"])
@pytest.mark.slow
def test_a_sender_of_single_images_can_replace_a_series(bench, changed):
    old = series()
    new = [with_other_pixels(image) if number in changed else image for number, image in enumerate(old)]
    for image in old + new:
        bench.send([image])
    bench.finish(LONG)
    if len(changed) == 1:  # nothing shows that the unchanged ones are of the new version
        assert bench.state(old) == "failed"
        bench.cancel(old)
        for image in new:
            bench.send([image])
        bench.finish()
    assert bench.state(old) == "done" and is_made_from(bench.job(old), new)


@pytest.mark.slow
def test_two_versions_that_are_sent_at_once_are_not_mixed(bench):
    old = series()
    slow = associate(bench.port)
    store(slow, old[:4])
    quick = associate(bench.port)
    store(quick, map(with_other_pixels, old[:4]))
    store(slow, old[4:])
    for association in (slow, quick):
        association.release()
    bench.finish(LONG)
    assert bench.state(old) == "failed"
    bench.send(old)
    bench.finish()
    assert is_made_from(bench.job(old), old)


@pytest.mark.parametrize("patient", [{"PatientID": "SECOND"}, {"PatientName": "Second^Patient"}])
@pytest.mark.parametrize("is_done", [False, True])
def test_a_second_patient_under_the_same_uids_has_a_job_of_their_own(bench, patient, is_done):
    first = series()
    second = under(list(map(with_other_pixels, first[:6])), **patient)
    bench.send(first)
    if is_done:
        bench.finish()
    bench.send(second)
    bench.finish()
    jobs = bench.jobs(first)
    assert [(job["state"], job["replaces_uid"]) for job in jobs] == [("done", None)] * 2
    assert is_made_from(jobs[0], first) and is_made_from(jobs[1], second)
    assert jobs[1]["timeline"][0]["cause"] == "shared_series_uid"


@pytest.mark.slow
@pytest.mark.parametrize(("is_done", "is_rle"), [(False, False), (True, False), (True, True)])
def test_after_a_corrected_patient_id_a_person_is_told_of_the_earlier_set(bench, is_done, is_rle):
    wrong = series(PatientID="WRONG")
    right = under(wrong, PatientID="RIGHT")
    bench.send(wrong)
    if is_done:
        bench.finish()
    bench.send(as_rle(right), **RLE) if is_rle else bench.send(right)
    bench.finish()
    old, new = bench.jobs(wrong)
    written = dcmread(new["rtstruct_file"])
    assert (new["state"], written.PatientID) == ("done", "RIGHT") and "PredecessorStructureSetSequence" not in written
    assert (old["state"], old["patient_id"], bool(old["rtstruct_uid"])) == ("failed", "WRONG", is_done)
    assert bench.why(wrong, "job") == ("failed", "sent_under_other_patient" if is_done else "other_patient", new["id"])


@pytest.mark.slow
@pytest.mark.parametrize("action", ["retry", "resend"])
def test_acting_on_all_failed_jobs_sends_nothing_more_under_the_wrong_patient(bench, capsys, action):
    wrong = series(PatientID="WRONG")
    for images in (wrong, under(wrong, PatientID="RIGHT")):
        bench.send(images)
        bench.finish()
    said = run(capsys, "jobs", action, "--state", "failed", "--config", bench.config_file, status=1)
    assert "wrong patient" in said.err and bench.jobs(wrong)[0]["state"] == "failed"


def test_part_of_a_series_under_a_corrected_id_is_not_taken_for_the_whole(bench):
    wrong = series(PatientID="WRONG")
    bench.send(wrong)
    bench.finish()
    bench.send(under(wrong[:6], PatientID="RIGHT"))
    bench.finish(LONG)
    assert bench.jobs(wrong)[1]["cause"] == "mixed_patients"
    assert "has 2 of its images" in bench.jobs(wrong)[1]["reason"]


@pytest.mark.slow
@pytest.mark.parametrize("first", ["nothing", "a wait", "a cancel"])
def test_forcing_part_of_a_corrected_series_names_the_set_under_the_other_patient(bench, first):
    wrong = series(PatientID="WRONG")
    bench.send(wrong)
    bench.finish()
    bench.send(under(wrong[:6], PatientID="RIGHT"))
    bench.finish(LONG if first == "a wait" else QUIET)
    job_id = bench.jobs(wrong)[1]["id"]
    with bench.job_log.write() as session:
        job = actions.find(session, job_id)
        for action in [Action.CANCEL] * (first == "a cancel") + [Action.RETRY_WITH_GAPS]:
            actions.perform(job, action, bench.config)
    bench.finish()
    earlier, forced = bench.jobs(wrong)
    assert (forced["state"], forced["partial"]) == ("done", True)
    assert (earlier["state"], earlier["cause"]) == ("failed", "sent_under_other_patient")


@pytest.mark.slow
def test_only_one_half_of_a_mixed_series_can_be_forced(bench):
    images = series(10)
    bench.send(images[:5] + under(images[5:], PatientID="OTHER"))
    bench.finish(LONG)
    bench.retry(images, allow_gaps=True)
    bench.finish()
    forced, other = bench.jobs(images)
    assert (forced["state"], other["cause"]) == ("done", "other_patient")
    with bench.job_log.read() as session:
        possible = actions.possible(actions.find(session, other["id"]), bench.config)
    assert possible == [Action.CONFIRM_PATIENT, Action.CANCEL]


@pytest.mark.slow
def test_a_series_that_mixes_two_patients_is_contoured_for_neither(bench):
    images = series(10)
    bench.send(images[:5] + under(images[5:], PatientID="OTHER"))
    bench.finish(LONG)
    assert [(job["state"], job["cause"]) for job in bench.jobs(images)] == [("failed", "mixed_patients")] * 2
    bench.send(images)
    bench.finish()
    assert is_made_from(bench.jobs(images)[0], images)
