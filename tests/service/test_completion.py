"""When a series is complete, and when it only looks so."""

import numpy as np
import pytest
from pydicom import dcmread, uid
from pynetdicom import evt

from contournode.errors import ContournodeError
from tests.ct_files import another_instance, make_images, make_stack, noise_hu, voxel_centres_mm
from tests.service.peers import associate, series, store
from tests.service.rigs import LONG, QUIET, is_made_from


@pytest.mark.slow
def test_a_series_is_queued_after_the_quiet_time_and_not_before(bench):
    images = series()
    bench.send(images)
    bench.pass_time(QUIET - 1)
    assert bench.state(images) == "receiving"
    bench.pass_time(1)
    assert (bench.state(images), bench.job(images)["images"]) == ("queued", 8)


@pytest.mark.slow
def test_a_slow_sender_holds_its_series_open(bench):
    images = series()
    association = associate(bench.port)
    store(association, images[:5])
    bench.pass_time(10 * LONG)
    assert bench.state(images) == "receiving"
    store(association, images[5:])
    association.release()
    bench.pass_time(QUIET)
    assert (bench.state(images), bench.job(images)["images"]) == ("queued", 8)


@pytest.mark.slow
@pytest.mark.parametrize("request_kind", ["echo", "another series"])
def test_an_association_that_goes_on_to_other_requests_lets_its_series_go(bench, request_kind):
    images, others = series(), series()
    association = associate(bench.port)
    store(association, images)
    for number, state in enumerate(["receiving", "queued"]):
        bench.pass_time(bench.config.listener.idle_seconds / 2)
        association.send_c_echo() if request_kind == "echo" else store(association, [others[number]])
        bench.pass_time(QUIET)
        assert bench.state(images) == state
    association.abort()
    bench.wait_until_alone()
    bench.finish()
    assert bench.state(images) == "done" and is_made_from(bench.job(images), images)


@pytest.mark.slow
def test_one_association_for_each_image_makes_one_job(bench):
    images = series()
    for image in images:
        bench.send([image])
        bench.pass_time(QUIET - 1)
    bench.finish()
    job = bench.job(images)
    assert [event["state"] for event in job["timeline"]] == ["receiving", "queued", "contouring", "sending", "done"]


@pytest.mark.slow
def test_interleaved_series_become_separate_jobs(bench):
    first, second = series(6), series(6)
    bench.send([image for pair in zip(first, second, strict=True) for image in pair])
    bench.finish()
    assert [(bench.state(each), bench.job(each)["images"]) for each in (first, second)] == [("done", 6)] * 2


@pytest.mark.slow
def test_a_gap_is_waited_for_and_can_be_filled(bench):
    images = series(12)
    bench.send(images[:5] + images[6:])
    bench.pass_time(QUIET)
    assert bench.state(images) == "receiving"
    assert "1 at 15.0 mm" in bench.job(images)["reason"]
    bench.send(images[5:6])
    bench.finish()
    assert bench.state(images) == "done"


@pytest.mark.slow
def test_a_gap_that_never_fills_fails_until_the_operator_allows_it(bench):
    images = series(12)
    bench.send(images[:5] + images[6:])
    bench.finish(LONG)
    job = bench.job(images)
    assert (job["state"], job["rtstruct_uid"]) == ("failed", None)
    assert "1 at 15.0 mm" in job["reason"] and "--allow-gaps" in job["reason"]
    assert bench.possible(images) == {"retry_with_gaps", "cancel"}
    bench.retry(images, allow_gaps=True)
    bench.finish()
    assert bench.state(images) == "done"
    assert any("15.0 mm" in note for note in bench.job(images)["notes"])


@pytest.mark.slow
def test_an_aborted_transfer_is_not_complete_though_its_slices_are_contiguous(bench):
    images = series()
    bench.send(images[:6], end="abort")
    bench.finish(LONG)
    assert bench.why(images) == ("failed", "cut_off")
    assert "aborted" in bench.job(images)["reason"]
    with pytest.raises(ContournodeError, match="--allow-gaps"):
        bench.retry(images)
    bench.retry(images, allow_gaps=True)
    bench.finish()
    assert bench.state(images) == "done"
    job = bench.job(images)
    assert job["partial"] and "may be incomplete" in job["notes"][0]
    assert dcmread(job["rtstruct_file"]).StructureSetLabel.startswith("PARTIAL")
    with pytest.raises(ContournodeError, match="--allow-gaps"):
        bench.retry(images)
    bench.send(images[:6])
    bench.retry(images)
    bench.finish()
    assert not bench.job(images)["partial"]


@pytest.mark.slow
@pytest.mark.parametrize("pause", [1, LONG], ids=["at once", "after it failed"])
@pytest.mark.parametrize(("before", "again_from"), [(6, 0), (6, 6), (8, 7)], ids=["whole", "the rest", "nothing new"])
def test_sending_again_mends_an_aborted_transfer(bench, before, again_from, pause):
    images = series()
    bench.send(images[:before], end="abort")
    bench.pass_time(pause)
    bench.send(images[again_from:])
    bench.finish()
    assert (bench.state(images), bench.job(images)["images"]) == ("done", 8)


@pytest.mark.slow
def test_a_resend_that_stops_short_mends_nothing(bench):
    images = series()
    bench.send(images[:6], end="abort")
    bench.send(images[:3])
    bench.finish(LONG)
    assert bench.state(images) == "failed"


@pytest.mark.slow
def test_images_from_before_a_break_do_not_mend_it(bench):
    images = series(12)
    bench.send(images[4:8], end="abort")
    bench.send(images[:4])
    bench.finish(LONG)
    assert bench.why(images) == ("failed", "cut_off")
    assert "aborted" in bench.job(images)["reason"]
    bench.send(images[8:])
    bench.finish()
    assert is_made_from(bench.job(images), images)


def test_every_other_slice_is_a_gap(bench):
    images = series(16, SliceThickness=3)
    bench.send(images[::2])
    bench.finish(LONG)
    assert bench.why(images) == ("failed", "gaps")


def test_a_release_does_not_excuse_the_abort_of_a_parallel_association(bench):
    images = series()
    association = associate(bench.port)
    store(association, images[:3])
    other = associate(bench.port)
    store(other, images[3:6])
    other.abort()
    bench.wait_until_alone(but=1)
    association.release()
    bench.finish(LONG)
    assert bench.state(images) == "failed"


@pytest.mark.slow
def test_an_image_by_image_sender_that_breaks_off_inside_an_image_is_noticed(bench):
    images = series()
    for image in images[:5]:
        bench.send([image])
        bench.pass_time(1)
    large = another_instance(images[5], PixelData=bytes(400_000))
    association = associate(bench.port)
    sent = []

    def cut_after_the_first_data(event):
        sent.append(event)
        if len(sent) == 2:
            association.dul.socket.socket.shutdown(2)

    association.bind(evt.EVT_DATA_SENT, cut_after_the_first_data)
    assert store(association, [large]) == [None]
    bench.wait_until_alone()
    bench.finish(LONG)
    assert bench.state(images) == "failed"
    assert not list(bench.data.scratch.iterdir())


@pytest.mark.slow
def test_an_aborted_resend_leaves_a_finished_job_alone(bench):
    images = series()
    bench.send(images)
    bench.finish()
    before = bench.job(images)
    bench.send(images[:3], end="abort")
    bench.finish(LONG)
    assert bench.job(images) == before


@pytest.mark.slow
def test_localizers_and_dose_reports_are_stored_and_change_nothing(bench):
    images = series()
    localizer = another_instance(
        images[0], ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"], ImageOrientationPatient=[1, 0, 0, 0, 0, -1]
    )
    report = another_instance(images[0], SOPClassUID=uid.SecondaryCaptureImageStorage)
    assert bench.send([localizer, *images]) == [0] * 9
    bench.finish()
    before = bench.job(images)
    assert (before["state"], before["images"]) == ("done", 8)
    assert bench.send([report]) == [0]
    bench.finish(LONG)
    assert bench.job(images) == before


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ({"SOPClassUID": uid.MRImageStorage, "Modality": "MR"}, "no_axial_image"),
        ({"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]}, "no_axial_image"),
        ({"SeriesDescription": "pelvis"}, "not_our_scan"),
    ],
)
def test_another_kind_of_scan_is_skipped_with_its_reason(bench, attributes, cause):
    images = series(**attributes)
    assert set(bench.send(images)) == {0}
    bench.finish()
    assert bench.why(images) == ("skipped", cause)


def test_a_ct_that_lost_its_intercept_is_failed_and_not_skipped(bench):
    stack = make_stack(rows=64, columns=64, spacing_mm=(6, 6))
    is_body = np.linalg.norm(voxel_centres_mm(stack)[..., :2], axis=-1) < 140
    images = make_images(stack, np.where(is_body, noise_hu(stack) // 50, -1000).astype(np.int16), RescaleIntercept=0)
    bench.send(images)
    bench.finish()
    assert bench.state(images) == "failed" and "Rescale Intercept" in bench.job(images)["reason"]


def test_an_image_without_geometry_fails_its_job(bench):
    images = series()
    del images[-1].ImagePositionPatient
    bench.send(images)
    bench.finish()
    assert bench.state(images) == "failed"
    assert "Image Position" in bench.job(images)["reason"]
