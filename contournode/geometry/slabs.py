"""Working through a volume a few slices at a time, which stay in the cache and can be shared among the cores."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from contournode.cores import Answer, Item, side_by_side

_VALUES_AT_ONCE = 2_000_000
_MOST_SLICES = 8  # so that a coarse volume has a share for each core


def in_slabs(work: Callable[[slice], Answer], like: Tensor) -> list[Answer]:
    """`like` has the slices first, and the size and device of what is worked on. A GPU does best with the whole.

    The slabs do not depend on the number of cores, so neither does the answer.
    """
    slices = len(like)
    at_once = max(min(_VALUES_AT_ONCE // like[0].numel(), _MOST_SLICES), 1) if like.is_cpu else slices
    return shared_out(work, [slice(first, min(first + at_once, slices)) for first in range(0, slices, at_once)])


def shared_out(work: Callable[[Item], Answer], items: Sequence[Item]) -> list[Answer]:
    """`side_by_side`, unless torch shares out each operation itself, when more threads would only get in its way."""
    return side_by_side(work, items) if len(items) > 1 and torch.get_num_threads() == 1 else list(map(work, items))
