import multiprocessing
import threading

import pytest

from contournode import cores
from contournode.cores import side_by_side


@pytest.fixture(autouse=True)
def three_cores(monkeypatch):
    monkeypatch.setattr(cores, "thread_count", lambda: 3)


def meet(_=None):
    """Only three threads at once get past the barrier."""
    barrier = threading.Barrier(3, timeout=20)
    return sorted(side_by_side(lambda _: barrier.wait(), range(3)))


def test_every_core_takes_a_share():
    assert meet() == [0, 1, 2]


def test_answers_come_in_order_from_work_that_is_itself_shared_out():
    rows = side_by_side(lambda row: side_by_side(lambda column: row * 10 + column, range(10)), range(10))
    assert [number for row in rows for number in row] == list(range(100))


def test_the_first_items_error_is_raised_although_a_later_one_failed_sooner():
    has_failed = threading.Event()

    def work(item):
        if item == 0:
            assert has_failed.wait(20)
        has_failed.set()
        raise ValueError(item)

    with pytest.raises(ValueError, match="0"):
        side_by_side(work, range(2))


def test_no_work_goes_on_after_an_error():
    begun, ended = [], []

    def work(item):
        begun.append(item)
        threading.Event().wait(0.02 * bool(item))
        ended.append(item)
        return 1 / item

    with pytest.raises(ZeroDivisionError):
        side_by_side(work, range(1000))
    assert sorted(ended) == sorted(begun) and len(begun) < 1000


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_process_gets_helpers_of_its_own():
    meet()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(meet).get(30) == [0, 1, 2]
