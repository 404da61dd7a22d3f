"""Where the tensors go, and how many threads work on them."""

import logging
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch

from contournode.cores import cpu_quota
from contournode.errors import ConfigError

log = logging.getLogger(__name__)

_CPU_INFO = Path("/proc/cpuinfo")
_NO_MEMORY = ("DefaultCPUAllocator", "bad_alloc", "could not create a primitive", "could not allocate", "out of memory")


def choose_device(wanted: str) -> torch.device:
    """`wanted` is "auto", "cpu" or "cuda"."""
    # Torch counts the host's cores, and threads past a container's quota only wait for each other.
    torch.set_num_threads(min(torch.get_num_threads(), cpu_quota() or torch.get_num_threads()))
    if wanted == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        if wanted == "cuda":
            raise ConfigError('The device is "cuda" but torch finds no GPU; install its CUDA build, or use "auto".')
        return torch.device("cpu")
    if trouble := why_no_gpu():
        if wanted == "cuda":
            raise ConfigError(f'The device is "cuda" but {trouble}; install a torch built for it, or use "auto".')
        log.warning("The CPU is used, because %s.", trouble)
        return torch.device("cpu")
    torch.backends.cudnn.allow_tf32 = False  # or single precision would be rounded as coarsely as half
    return torch.device("cuda")


def why_no_gpu() -> str | None:
    """Torch calls a card available even when it has no kernels for it, so only work on the card shows that."""
    if not torch.cuda.is_available():
        return None
    try:
        ones = torch.ones(1, 1, 8, 8, 8, device="cuda")
        torch.nn.functional.conv3d(ones, ones).item()
    except RuntimeError as error:
        return f"the GPU failed a test: {str(error).splitlines()[0]}"
    return None


@cache
def has_fast_bfloat16() -> bool:
    """Whether this processor multiplies in bfloat16, which is twice as quick. Elsewhere it would be far slower."""
    flags = _CPU_INFO.read_text().split() if _CPU_INFO.exists() else []
    # oneDNN's own setting, under either name, with which a user holds it to older instructions.
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA", "")
    is_held_back = re.fullmatch(r"SSE41|AVX|AVX2.*|AVX512_CORE(_VNNI)?", limit.upper())
    return "avx512_bf16" in flags and torch.backends.cpu.get_cpu_capability() == "AVX512" and not is_held_back


class _ThreadCount:
    """Torch's own, which is one setting for all the jobs that a program runs at once."""

    def __init__(self) -> None:
        self._lock, self._jobs, self._usual = threading.Lock(), 0, 1

    @contextmanager
    def held_to_one(self) -> Iterator[None]:
        """For a job that shares out slabs and structures itself, which keeps the cores busier than torch can."""
        with self._lock:
            self._usual = self._usual if self._jobs else torch.get_num_threads()
            self._jobs += 1
            torch.set_num_threads(1)
        try:
            yield
        finally:
            with self._lock:
                self._jobs -= 1
                torch.set_num_threads(self._usual)


one_thread_for_each_operation = _ThreadCount().held_to_one


def has_fast_integers() -> bool:
    """Whether torch can convolve in 8 bits on this processor. It is retiring its quantised operators."""
    has_operators = torch.backends.mkldnn.is_available() and hasattr(torch.ops.onednn, "qconv3d_pointwise")
    return bool(has_operators) and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


@contextmanager
def naming_lack_of_memory() -> Iterator[None]:
    """On the CPU, torch and oneDNN report it as a plain RuntimeError, which only its words tell from others."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or any(words in str(error) for words in _NO_MEMORY):
            raise MemoryError from error
        raise
