"""Images that come late, again, changed, or while an operator acts."""

from copy import deepcopy

import pytest
from pydicom import dcmread, uid
from pynetdicom import build_context

from tests.ct_files import another_instance
from tests.service.peers import associate, series, store, with_other_pixels
from tests.service.rigs import LONG, QUIET


def slices_in_result(job):
    return len(dcmread(job["rtstruct_file"]).ROIContourSequence[0].ContourSequence)


@pytest.mark.slow
def test_late_slices_give_a_result_that_says_what_it_replaces(bench):
    images = series()
    bench.send(images[:6])
    bench.finish()
    first = bench.job(images)
    bench.send(images[6:])
    bench.finish()
    second = bench.job(images)
    assert (second["id"], second["state"], slices_in_result(second)) == (first["id"], "done", 8)
    predecessor = dcmread(second["rtstruct_file"]).PredecessorStructureSetSequence[0]
    assert predecessor.ReferencedSOPInstanceUID == second["replaces_uid"] == first["rtstruct_uid"]
    assert slices_in_result(first) == 6


def test_late_slices_reopen_a_failed_job(bench):
    images = series(12)
    bench.send(images[:5] + images[6:])
    bench.finish(LONG)
    assert bench.state(images) == "failed"
    bench.send(images[5:6])
    bench.finish()
    assert bench.state(images) == "done"


def test_late_slices_during_contouring_discard_that_work(bench):
    images = series(SeriesDescription="hold")
    bench.send(images[:6])
    bench.pass_time(QUIET)
    with bench.contouring():
        bench.send(images[6:])
        bench.pass_time(QUIET)
    bench.finish()
    job = bench.job(images)
    assert (job["state"], job["earlier_rtstruct_uids"], slices_in_result(job)) == ("done", [], 8)
    assert not list(bench.data.scratch.iterdir())


def test_late_slices_withdraw_a_result_that_is_still_waiting(bench):
    images = series()
    bench.send(images[:6])
    bench.pass_time(QUIET)
    bench.contour()
    bench.send(images[6:])
    bench.finish()
    job = bench.job(images)
    assert [path.name[-6:] for path in bench.data.results.glob(f"{job['id']:06d}-*")] == ["-2.dcm"]


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian, uid.RLELossless])
def test_images_sent_again_unchanged_start_nothing(bench, syntax):
    images = series()
    bench.send(images)
    bench.finish()
    before = bench.job(images)
    for image in images:
        image.private_block(0x0009, "ARCHIVE", create=True).add_new(1, "LO", "forwarded")
        if syntax.is_compressed:
            image.compress(syntax, generate_instance_uid=False)
    assert set(bench.send(images, contexts=[build_context(uid.CTImageStorage, syntax)])) == {0}
    bench.finish(LONG)
    assert bench.job(images) == before
    assert len(bench.spooled(images)) == 8


def test_a_damaged_image_fails_the_job_and_a_sound_copy_mends_it(bench):
    images = series()
    damaged = deepcopy(images[3])
    damaged.PixelData = damaged.PixelData[:100]
    bench.send([*images[:3], damaged, *images[4:]])
    bench.finish()
    assert bench.state(images) == "failed"
    bench.send(images)
    bench.finish()
    assert bench.state(images) == "done"


@pytest.mark.parametrize("same_uid", [True, False])
def test_two_images_at_one_position_fail_until_cancelled_and_sent_again(bench, same_uid):
    images = series()
    twin = with_other_pixels(images[3] if same_uid else another_instance(images[3]))
    bench.send([*images, twin])
    bench.finish()
    assert "Two different images" in bench.job(images)["reason"]
    bench.cancel(images)
    bench.send(images)
    bench.finish()
    assert (bench.state(images), bench.job(images)["images"]) == ("done", 8)


def test_cancelling_in_mid_transfer_holds_and_loses_no_image(bench):
    images = series()
    association = associate(bench.port)
    store(association, images[:4])
    bench.cancel(images)
    store(association, images[4:])
    association.release()
    bench.finish(LONG)
    assert bench.state(images) == "cancelled"
    bench.retry(images)
    bench.finish()
    assert slices_in_result(bench.job(images)) == 8


def test_a_retry_in_mid_transfer_is_refused(bench):
    images = series()
    association = associate(bench.port)
    store(association, images[:4])
    assert bench.possible(images) == {"cancel"}
    store(association, images[4:])
    association.release()
    bench.finish()
    job = bench.job(images)
    assert (slices_in_result(job), job["notes"]) == (8, [])


def test_a_series_sent_again_straight_after_a_cancel_is_contoured(bench):
    images = series()
    bench.send(images)
    bench.cancel(images)
    bench.send(images)
    bench.finish()
    assert bench.state(images) == "done"
    assert slices_in_result(bench.job(images)) == 8


def test_a_cancel_holds_for_a_sender_that_resumes_with_its_last_image(bench):
    images = series()
    bench.send(images[:4], end="abort")
    bench.cancel(images)
    bench.send(images[3:])
    bench.finish(LONG)
    assert (bench.state(images), len(bench.spooled(images))) == ("cancelled", 8)


def test_a_result_that_is_being_resent_is_still_the_one_to_replace(bench):
    images = series(10)
    for part in (images[:8], images[8:9]):
        bench.send(part)
        bench.finish()
    held_uid = bench.job(images)["rtstruct_uid"]
    bench.resend(images)
    bench.send(images[9:])
    bench.finish()
    assert bench.job(images)["replaces_uid"] == held_uid
