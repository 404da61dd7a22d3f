"""The processes behind the viewer: few, short-lived, and of no danger to the node."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import pytest

from contournode.errors import ContournodeError
from contournode.service.web.viewer_process import layout
from contournode.service.web.viewers import Viewers
from tests.ct_files import make_stack, write_series
from tests.service.peers import wait_for

pytestmark = pytest.mark.slow

LAYOUT = partial(layout, None)


@pytest.fixture
def children():
    """The ids of the child processes that have started since the test did."""
    before = set(multiprocessing.active_children())
    return lambda: {child.pid for child in set(multiprocessing.active_children()) - before}


def scan_of(folder, slices):
    return tuple(write_series(folder / str(slices), make_stack(range(slices))))


def count_slices(viewers, scan):
    return len(json.loads(viewers.ask(scan, LAYOUT))["heights_mm"])


def stuck_scan(folder, name):
    os.mkfifo(folder / name)  # opening it never ends
    return (folder / name,)


def test_a_third_scan_takes_the_place_of_the_one_unused_longest(tmp_path, children):
    first, second, third = (scan_of(tmp_path, slices) for slices in (2, 3, 4))
    with closing(Viewers()) as viewers:
        assert count_slices(viewers, first) == 2
        kept = children()
        assert [count_slices(viewers, scan) for scan in (second, first, third)] == [3, 2, 4]
        assert len(children()) == 2 and kept < children()
    assert not children()


def test_a_projection_is_shown_since_a_rule_may_contour_it(tmp_path):
    files = write_series(tmp_path, make_stack(range(2)), SeriesDescription="t-MIP 0-90%")
    with closing(Viewers()) as viewers:
        assert count_slices(viewers, tuple(files)) == 2


def test_an_idle_viewer_gives_its_memory_back_and_returns_when_asked(tmp_path, children):
    scan = scan_of(tmp_path, 2)
    with closing(Viewers(idle_seconds=0.1)) as viewers:
        count_slices(viewers, scan)
        wait_for(lambda: not children(), 20)
        assert count_slices(viewers, scan) == 2


def test_a_decoder_that_hangs_is_ended(tmp_path, children):
    with closing(Viewers(deadline_seconds=0.1)) as viewers:
        with pytest.raises(ContournodeError, match="hung past its deadline"):
            viewers.ask(stuck_scan(tmp_path, "stuck"), LAYOUT)
        assert not children()


def test_a_crash_is_one_message_and_busy_viewers_are_not_displaced(tmp_path, children):
    with ThreadPoolExecutor() as pool, closing(Viewers()) as viewers:
        crashing = pool.submit(viewers.ask, stuck_scan(tmp_path, "one"), LAYOUT)
        [pid] = wait_for(children)
        stopped = pool.submit(viewers.ask, stuck_scan(tmp_path, "two"), LAYOUT)
        wait_for(lambda: len(children()) == 2)
        with pytest.raises(ContournodeError, match="busy"):
            viewers.ask(scan_of(tmp_path, 2), LAYOUT)
        os.kill(pid, signal.SIGKILL)
        assert "The viewer crashed (Killed)" in str(crashing.exception(60))
    assert "stopping" in str(stopped.exception())


def test_neither_the_page_nor_its_viewer_imports_torch():
    code = "import sys, contournode.service.web.app; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
