"""How many cores this process may use, and work on several of them at once."""

import math
import os
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache
from pathlib import Path
from typing import TypeVar

Item = TypeVar("Item")
Answer = TypeVar("Answer")

_MOST_THREADS = 8  # more would only wait for Python's lock


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, cpu_quota() or cores)


def thread_count() -> int:
    """OMP_NUM_THREADS, which holds torch back, holds the node's own threads too."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(usable_cores(), _MOST_THREADS, int(asked) if asked.isdigit() else _MOST_THREADS))


def side_by_side(work: Callable[[Item], Answer], items: Iterable[Item]) -> list[Answer]:
    """`map` on threads, for work that compiled libraries do. It raises the error of the first item that fails.

    The caller takes each item that no helper has begun, so it never waits for helpers that are busy elsewhere.
    """
    if (count := thread_count()) == 1:
        return list(map(work, items))
    offered = [(item, _helpers(count - 1).submit(work, item)) for item in items]
    answers: list[Future[Answer]] = []
    try:
        for item, offer in offered:
            answers.append(answer := _done_here(work, item) if offer.cancel() else offer)
            if answer.done() and answer.exception():
                break
        return [answer.result() for answer in answers]
    finally:
        wait([offer for _, offer in offered if not offer.cancel()])


def _done_here(work: Callable[[Item], Answer], item: Item) -> Future[Answer]:
    answer = Future[Answer]()
    try:
        answer.set_result(work(item))
    except Exception as error:
        answer.set_exception(error)
    return answer


@cache
def _helpers(count: int) -> ThreadPoolExecutor:
    """They stay, since a job would otherwise start hundreds of threads."""
    return ThreadPoolExecutor(count)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_helpers.cache_clear)  # a forked process has none of the threads


@cache
def cpu_quota(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int | None:
    """The whole cores that this process's control groups allow it, or None when they set no limit."""
    lines = membership.read_text().splitlines() if membership.exists() else []
    own = Path(next((line.removeprefix("0::/") for line in lines if line.startswith("0::/")), ""))
    files = [[root / group / "cpu.max"] for group in (own, *own.parents)]
    files.append([root / "cpu/cpu.cfs_quota_us", root / "cpu/cpu.cfs_period_us"])
    limits = [" ".join(file.read_text() for file in pair).split() for pair in files if pair[0].exists()]
    return min((math.ceil(int(quota) / int(period)) for quota, period in limits if quota.isdigit()), default=None)
