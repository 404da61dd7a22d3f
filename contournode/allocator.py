"""Having the C library keep freed memory, for the rest of a job and for the next one.

By default glibc hands each large block back to the system, and the next one costs a fault for every page. A job frees
about 6 GB in that way, which on a virtual machine can be a third of its time.
"""

import ctypes
import mmap
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from contournode.cores import thread_count

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8  # from malloc.h
_KEEPING = (
    (_TRIM_THRESHOLD, 2**31 - 1),
    (_ARENA_MAX, 1),  # so that what one thread frees another can use, which takes 0.5 GB off a job's peak
    (_MMAP_THRESHOLD, 32 * 2**20),  # an older glibc refuses the next value, and keeps this one
    (_MMAP_THRESHOLD, 160 * 2**20),  # the few larger blocks would leave holes in the heap
)
_MOST_KEPT_BYTES = 1750 * 2**20  # scans of many sizes leave gaps in the heap, which would go on adding to it
_LEAST_JOB_BYTES, _BLOCK_BYTES = 600 * 2**20, 30 * 2**20


def _keeping_freed_memory() -> ctypes.CDLL | None:
    if platform.libc_ver()[0] != "glibc":
        return None
    libc = ctypes.CDLL(None)
    for setting in _KEEPING:
        libc.mallopt(*setting)
    return libc


@contextmanager
def reusing_freed_memory() -> Iterator[None]:
    """What an unusually large scan took is handed back afterwards."""
    libc = _keeping_freed_memory()
    try:
        yield
    finally:
        if libc and int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE > _MOST_KEPT_BYTES:
            libc.malloc_trim(0)


def fetch_memory_meanwhile() -> None:
    """Have an idle core take the faults for the memory that any job needs, while this thread imports libraries."""

    def fetch() -> None:
        # NumPy fills an array without Python's lock. The blocks are freed together, so each is new memory.
        blocks = [np.ones(_BLOCK_BYTES, np.uint8) for _ in range(_LEAST_JOB_BYTES // _BLOCK_BYTES)]
        blocks.clear()

    if thread_count() > 1 and _keeping_freed_memory() and not _is_memory_limited():
        threading.Thread(target=fetch, daemon=True).start()


def _is_memory_limited() -> bool:
    """Under `ulimit`, what is fetched could leave too little for a library, which would then fail to load."""
    import resource  # which Windows lacks

    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return any(limit != resource.RLIM_INFINITY for limit in limits)
