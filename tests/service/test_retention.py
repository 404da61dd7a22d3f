import time
from pathlib import Path

import pytest

from contournode.errors import ContournodeError
from contournode.service.retention import delete_expired_images
from tests.service.peers import series
from tests.service.rigs import LONG, QUIET


def sweep(bench, days_on):
    keep_days = bench.config.storage.keep_images_days
    then = time.time() + days_on * 86400
    bench.pass_time(QUIET)
    assert not all(
        delete_expired_images(bench.data, bench.job_log, bench.intake, keep_days, lambda: then) for _ in range(1000)
    )


@pytest.fixture
def expired(bench):
    images = series()
    bench.send(images)
    bench.finish()
    sweep(bench, 15)
    return images


@pytest.mark.slow
def test_only_finished_jobs_lose_their_images_and_none_its_result(bench):
    done, failed, undelivered, cancelled = series(), series(), series(), series()
    bench.send(done)
    bench.send(failed, end="abort")
    bench.finish(LONG)
    bench.send(undelivered + cancelled)
    bench.pass_time(QUIET)
    bench.contour()
    bench.cancel(cancelled)
    sweep(bench, 13)
    assert [len(bench.spooled(each)) for each in (done, failed, undelivered, cancelled)] == [8, 8, 8, 8]
    sweep(bench, 15)
    assert [len(bench.spooled(each)) for each in (done, failed, undelivered, cancelled)] == [0, 8, 8, 0]
    assert all(Path(bench.job(each)["rtstruct_file"]).exists() for each in (done, undelivered, cancelled))
    assert not list(bench.data.scratch.iterdir())


def test_without_its_images_a_job_can_be_resent_but_not_retried(bench, expired):
    with pytest.raises(ContournodeError, match="retention"):
        bench.retry(expired)
    bench.resend(expired)
    bench.finish()
    assert bench.state(expired) == "done"


@pytest.mark.slow
def test_the_same_series_after_retention_gives_no_second_result(bench, expired):
    first_uid = bench.job(expired)["rtstruct_uid"]
    bench.send(expired)
    bench.finish()
    job = bench.job(expired)
    assert (job["state"], job["rtstruct_uid"], job["earlier_rtstruct_uids"]) == ("done", first_uid, [])
    bench.retry(expired)
    bench.finish()
    assert bench.job(expired)["replaces_uid"] == first_uid


@pytest.mark.slow
def test_part_of_a_series_after_retention_is_not_taken_for_the_whole(bench, expired):
    bench.send(expired[:6])
    bench.finish(LONG)
    assert bench.state(expired) == "failed"
    assert bench.why(expired, "held") == ("failed", "lacks_expired", 6)
    bench.send(expired)
    bench.finish()
    assert bench.state(expired) == "done"
