"""Settings for the command's own process and its children. The Python API leaves its host's alone."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager


def tune_libraries() -> None:
    # Torch reads these once, on import. Huge pages save a sixth of a job's time in page faults, and threads that spin
    # while they wait make a job several times slower when anything else wants a core.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # Each scan has convolutions of its own sizes. Keeping more than one job's would only fragment the heap.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "256")
    # NumPy's products here are small, and its own threads would take no notice of a container's CPU limit.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


@contextmanager
def loading_for_good() -> Iterator[None]:
    """Libraries and models stay until the command ends, so the garbage collector need never walk them."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
