import platform
import resource
from unittest.mock import Mock

import pytest

from contournode import allocator


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc keeps what is fetched")
@pytest.mark.parametrize("limited", [None, resource.RLIMIT_AS, resource.RLIMIT_DATA])
def test_memory_is_fetched_ahead_only_without_a_limit(monkeypatch, limited):
    monkeypatch.setattr(allocator, "thread_count", lambda: 2)
    monkeypatch.setattr(allocator, "threading", threading := Mock())
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (2**30 if kind == limited else resource.RLIM_INFINITY,) * 2)
    allocator.fetch_memory_meanwhile()
    assert threading.Thread.called is (limited is None)
