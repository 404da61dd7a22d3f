from unittest.mock import Mock

import pytest
import torch

from contournode.cores import cpu_quota
from contournode.errors import ConfigError
from contournode.model import device
from contournode.model.device import choose_device, naming_lack_of_memory, one_thread_for_each_operation


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, None),
        ({"cpu.max": "max 100000\n"}, None),
        ({"cpu.max": "150000 100000\n"}, 2),
        ({"system.slice/cpu.max": "300000 100000\n", "system.slice/node.service/cpu.max": "max 100000\n"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, None),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
    ],
)
def test_a_containers_cpu_limit_is_read(tmp_path, files, cores):
    for name, text in {**files, "membership": "0::/system.slice/node.service\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cpu_quota(tmp_path, tmp_path / "membership") == cores


@pytest.fixture
def card_without_kernels(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(
        torch, "ones", Mock(side_effect=RuntimeError("CUDA error: no kernel image is available\nAdvice"))
    )


def test_a_card_that_cannot_compute_is_passed_over_with_the_reason(card_without_kernels, caplog):
    assert choose_device("auto") == torch.device("cpu")
    assert "no kernel image is available" in caplog.text
    with pytest.raises(ConfigError, match="no kernel image"):
        choose_device("cuda")


def test_torchs_lack_of_memory_on_the_cpu_is_named_as_such():
    with pytest.raises(MemoryError), naming_lack_of_memory():
        torch.empty(2**60, dtype=torch.uint8)
    with pytest.raises(RuntimeError, match="size"), naming_lack_of_memory():
        torch.ones(2) + torch.ones(3)


@pytest.mark.parametrize("variable", ["ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA"])
@pytest.mark.parametrize(
    ("limit", "is_fast"), [("avx", False), ("AVX2", False), ("AVX512_CORE", False), ("AVX512_CORE_BF16", True)]
)
def test_bfloat16_is_not_used_where_onednn_is_held_to_older_instructions(
    monkeypatch, tmp_path, variable, limit, is_fast
):
    (info := tmp_path / "cpuinfo").write_text("flags : avx2 avx512_bf16\n")
    monkeypatch.setattr(device, "_CPU_INFO", info)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    monkeypatch.delenv("ONEDNN_MAX_CPU_ISA", raising=False)
    monkeypatch.setenv(variable, limit)
    assert device.has_fast_bfloat16.__wrapped__() is is_fast


def test_torch_gets_its_threads_back_after_jobs_that_overlap_or_fail():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        first, second = one_thread_for_each_operation(), one_thread_for_each_operation()
        first.__enter__()
        with pytest.raises(MemoryError), second:
            assert torch.get_num_threads() == 1
            first.__exit__(None, None, None)
            raise MemoryError
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(before)


def test_a_torch_without_the_8_bit_operators_does_without_them(monkeypatch):
    monkeypatch.setattr(torch.ops, "onednn", object(), raising=False)
    assert not device.has_fast_integers()
