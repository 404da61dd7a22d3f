"""Where the tensors go, and how many threads work on them."""

import math
from pathlib import Path

import torch

from contournode.errors import ConfigError


def choose_device(wanted: str) -> torch.device:
    """`wanted` is "auto", "cpu" or "cuda"."""
    # Torch counts the host's cores, and threads past a container's quota only wait for each other.
    torch.set_num_threads(min(torch.get_num_threads(), cpu_quota() or torch.get_num_threads()))
    if wanted == "cpu":
        return torch.device("cpu")
    if torch.cuda.is_available():
        torch.backends.cudnn.allow_tf32 = False  # or single precision would be rounded as coarsely as half
        return torch.device("cuda")
    if wanted == "cuda":
        raise ConfigError('The device is "cuda" but torch finds no GPU; install its CUDA build, or use "auto".')
    return torch.device("cpu")


def cpu_quota(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int | None:
    """The whole cores that this process's control groups allow it, or None when they set no limit."""
    lines = membership.read_text().splitlines() if membership.exists() else []
    own = Path(next((line.removeprefix("0::/") for line in lines if line.startswith("0::/")), ""))
    files = [[root / group / "cpu.max"] for group in (own, *own.parents)]
    files.append([root / "cpu/cpu.cfs_quota_us", root / "cpu/cpu.cfs_period_us"])
    limits = [" ".join(file.read_text() for file in pair).split() for pair in files if pair[0].exists()]
    return min((math.ceil(int(quota) / int(period)) for quota, period in limits if quota.isdigit()), default=None)
