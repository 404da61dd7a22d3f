import pytest
from sqlalchemy import select

from contournode.storage import lifecycle
from contournode.storage.tables import Job
from tests.service.rigs import Bench


@pytest.fixture(scope="package")
def shared_bench(tmp_path_factory):
    with Bench(tmp_path_factory.mktemp("bench")) as bench:
        yield bench


@pytest.fixture
def bench(shared_bench):
    """Default settings. One worker serves all the tests, each of which has its own series."""
    yield shared_bench
    shared_bench.configure()
    with shared_bench.job_log.write() as session:
        for job in session.scalars(select(Job).where(Job.state.not_in(("done", "skipped", "cancelled")))).all():
            lifecycle.cancel(job)
