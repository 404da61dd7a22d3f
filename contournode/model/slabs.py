"""Working through a volume a few slices at a time, which stay in the cache and can be shared among the cores."""

from collections.abc import Callable

import torch

from contournode.cores import Answer, side_by_side

_VALUES_AT_ONCE = 1_000_000
_MOST_SLICES = 8  # so that a coarse volume has a share for each core


def in_slabs(
    work: Callable[[slice], Answer], slices: int, values_in_a_slice: int, device: torch.device
) -> list[Answer]:
    """A GPU does best with the whole. The slabs do not depend on the number of cores, so neither does the answer."""
    at_once = max(min(_VALUES_AT_ONCE // values_in_a_slice, _MOST_SLICES), 1) if device.type == "cpu" else slices
    slabs = [slice(first, min(first + at_once, slices)) for first in range(0, slices, at_once)]
    # Where torch shares out each operation itself, more threads would only get in its way.
    return side_by_side(work, slabs) if torch.get_num_threads() == 1 else list(map(work, slabs))
