"""Images that the node knows of and does not have: it refused them, or a restore lost them."""

from contextlib import contextmanager, nullcontext

import pytest
from pydicom import uid
from pynetdicom import build_context

from contournode.errors import ContournodeError
from contournode.storage.job_log import JobLogError
from tests.ct_files import another_instance
from tests.service.peers import series, with_other_pixels
from tests.service.rigs import LONG, QUIET, Bench, is_made_from


def send_in_lots(bench, images, size, **options):
    return [status for n in range(0, len(images), size) for status in bench.send(images[n : n + size], **options)]


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("refused_first", [True, False])
def test_a_series_is_not_complete_until_its_refused_images_come(bench, size, refused_first):
    images = series(9)
    refused, taken = (images[:3], images[3:]) if refused_first else (images[6:], images[:6])
    for lot in (refused, taken) if refused_first else (taken, refused):
        with bench.full_disk() if lot is refused else nullcontext():
            assert set(send_in_lots(bench, lot, size)) == {0xA700 if lot is refused else 0}
    bench.finish(LONG)
    job = bench.job(images)
    assert (job["state"], job["rtstruct_uid"]) == ("failed", None)
    assert "disk" in job["reason"] and bench.why(images, "count") == ("failed", "lacks_refused", 3)
    with pytest.raises(ContournodeError, match="only part"):
        bench.retry(images)
    bench.send(taken + (refused[1:] if refused_first else refused[:2]))
    bench.finish(LONG)
    assert bench.why(images, "count") == ("failed", "lacks_refused", 1)
    bench.send(refused)
    bench.finish()
    assert bench.state(images) == "done" and is_made_from(bench.job(images), images)


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian])
def test_a_refusal_outlasts_a_restart(tmp_path, syntax):
    images = series()
    with Bench(tmp_path) as bench, bench.full_disk():
        bench.send(images[:3], contexts=[build_context(uid.CTImageStorage, syntax)])
    with Bench(tmp_path) as bench:
        bench.send(images[3:])
        bench.pass_time(LONG)
        assert bench.why(images, "count") == ("failed", "lacks_refused", 3)


def test_a_refusal_counts_although_the_job_log_had_no_room_for_it(bench, monkeypatch):
    @contextmanager
    def no_room():
        raise JobLogError("database or disk is full")
        yield

    images = series()
    with monkeypatch.context() as patch, bench.full_disk():
        patch.setattr(bench.job_log, "write", no_room)
        assert bench.send(images[:3]) == [0xA700] * 3
    bench.send(images[3:])
    bench.finish(LONG)
    assert bench.why(images, "count") == ("failed", "lacks_refused", 3)


@pytest.mark.slow
def test_a_done_job_fails_when_more_of_its_series_is_refused_but_not_for_an_echo_or_a_localizer(bench):
    images = series()
    bench.send(images[:6])
    bench.finish()
    before = bench.job(images)
    with bench.full_disk():
        bench.send([another_instance(images[0], ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"]), *images[:6]])
        bench.finish(LONG)
        assert bench.job(images) == before
        bench.send(images[6:])
    bench.finish(LONG)
    assert bench.state(images) == "failed"


@pytest.mark.slow
@pytest.mark.parametrize(("refused_first", "is_changed"), [(True, True), (False, True), (True, False)])
def test_old_images_do_not_stand_in_for_those_that_were_refused(bench, refused_first, is_changed):
    old = series()
    new = [with_other_pixels(image) for image in old] if is_changed else old
    bench.send(old[:4])
    bench.finish()
    for is_refused in (refused_first, not refused_first):
        with bench.full_disk() if is_refused else nullcontext():
            bench.send(new[:4] if is_refused else new[4:])
    bench.finish(LONG)
    assert bench.why(old, "count") == ("failed", "lacks_refused", 4)
    bench.send(new)
    bench.finish()
    assert bench.state(old) == "done" and is_made_from(bench.job(old), new)


def test_a_series_that_is_sent_afresh_after_a_cancel_still_needs_its_refused_images(bench):
    images = series()
    bench.send(images)
    bench.pass_time(QUIET)
    bench.cancel(images)
    with bench.full_disk():
        bench.send(images[:3])
    bench.send(images[3:])
    bench.finish(LONG)
    assert bench.why(images, "count") == ("failed", "lacks_refused", 3)


@pytest.mark.parametrize("state", ["receiving", "queued", "done"])
def test_a_job_that_lost_half_its_spool_fails(bench, state):
    images = series()
    bench.send(images)
    if state != "receiving":
        bench.finish() if state == "done" else bench.pass_time(QUIET)
    for file in sorted(bench.spooled(images), key=lambda file: file.stat().st_mtime_ns)[4:]:
        file.unlink()
    if state == "done":
        with pytest.raises(ContournodeError, match="only part"):
            bench.retry(images)
        bench.send(images[4:6])
    bench.finish(LONG)
    assert bench.why(images, "count", "total") == ("failed", "lacks_lost", 2 if state == "done" else 4, 8)
    bench.send(images)
    bench.finish()
    assert bench.state(images) == "done" and is_made_from(bench.job(images), images)


@pytest.mark.parametrize(
    ("pattern", "count", "cause"),
    [
        ("spool/*/*", 1, "lacks some of the CT"),
        ("spool/*/*", 8, "lacks some of the CT"),
        ("rtstructs/*", 1, "lost the result's file"),
    ],
)
@pytest.mark.slow
def test_nothing_is_delivered_when_a_restore_has_lost_part_of_it(tmp_path, pattern, count, cause):
    (tmp_path / "tps").mkdir()
    with Bench(tmp_path, '[[destinations]]\nfolder = "tps"\nforward_ct = true') as bench:
        images = series()
        bench.send(images)
        bench.pass_time(QUIET)
        bench.contour()
        for file in list(bench.data.root.glob(pattern))[:count]:
            file.unlink()
        bench.deliver()
        assert cause in bench.job(images)["reason"] and not list(tmp_path.glob("tps/*.dcm"))
