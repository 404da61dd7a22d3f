"""Gaussian filtering of scattered points in four dimensions, on the permutohedral lattice (Adams et al., 2010).

Only the vertices next to a point exist, so memory follows the number of points, however narrow the kernel is and
however far metal lies from tissue. In the lattice's own basis its vertices are the integer points, and the simplex
around a point is the walk from the floor of its coordinates along each axis, largest fraction first.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

_AXES = 4
_CORNERS = _AXES + 1
_FRACTION_STEPS = 2**22
_SORTING_NETWORK = ((0, 1), (2, 3), (0, 2), (1, 3), (1, 2))
_MOST_VALUES = 2**23  # Bounds the memory of one pass over the vertices.


def _to_lattice_basis() -> Tensor:
    """Scaled so that splatting, blurring and slicing add up to a variance of one."""
    plane = torch.ones(_CORNERS, _AXES).triu() - torch.diag(torch.arange(1.0, _CORNERS), -1)[:, :_AXES]
    plane *= math.sqrt(2 / 3) / plane.norm(dim=0)
    return plane[:-1] - plane[-1]


def _simplices(features: Tensor) -> tuple[Tensor, Tensor, list[int]]:
    """Each point's corners as integer keys, their barycentric weights, and the key's step along each axis."""
    position = _to_lattice_basis().to(features.device) @ features
    floor = position.floor()
    fractions = ((position - floor) * _FRACTION_STEPS).int()
    floor -= floor.amin(dim=1, keepdim=True)
    # Two spare places on each axis keep a neighbour's key from wrapping onto another vertex.
    sizes = [int(top) + 3 for top in floor.amax(dim=1).tolist()]
    key_steps = [math.prod(sizes[:axis]) for axis in range(_AXES)]

    # The axis rides in the low bits, so plain minima and maxima sort both. torch.sort is far slower on short rows.
    ranked = [fractions[axis] << 2 | axis for axis in range(_AXES)]
    for a, b in _SORTING_NETWORK:
        ranked[a], ranked[b] = torch.maximum(ranked[a], ranked[b]), torch.minimum(ranked[a], ranked[b])

    key_type = torch.int32 if math.prod(sizes) < 2**30 else torch.int64
    step_of_axis = torch.tensor(key_steps, dtype=key_type, device=features.device)
    keys = [(floor.to(key_type) * step_of_axis[:, None]).sum(dim=0, dtype=key_type)]
    weights, previous = [], torch.ones_like(floor[0])
    for packed in ranked:
        keys.append(keys[-1] + step_of_axis.index_select(0, packed & 3))
        fraction = (packed >> 2) / _FRACTION_STEPS
        weights.append(previous - fraction)
        previous = fraction
    return torch.stack(keys, dim=1), torch.stack([*weights, previous], dim=1), key_steps


def _neighbours(keys: Tensor, key_step: int) -> Tensor:
    """The vertices on either side of each vertex. A missing one is an extra last vertex, which stays empty."""
    count = len(keys)
    wanted = keys + key_step
    after = torch.searchsorted(keys, wanted, out_int32=True).clamp_(max=count - 1)
    after.masked_fill_(keys.index_select(0, after) != wanted, count)
    pairs = after.new_full((count + 1, 2), count)
    pairs[:count, 0] = after
    pairs[:, 1].scatter_(0, after.long(), torch.arange(count, dtype=torch.int32, device=keys.device))
    pairs[count] = count
    return pairs


class PermutohedralLattice:
    """Approximates sums of exp(-|f_i - f_j|^2 / 2) times a value, up to a constant factor.

    `features` is (4, points). Values are (points, channels).
    """

    def __init__(self, features: Tensor) -> None:
        keys, self._corner_weights, key_steps = _simplices(features)
        keys, order = keys.flatten().sort(stable=True)
        # An entry is one corner of one point. Listing them by vertex makes the splat a gather: quick, and
        # repeatable on a GPU.
        self._entry_weights = self._corner_weights.flatten().index_select(0, order)
        self._entries = order.int()
        del order
        keys = self._group_entries(keys)
        self._neighbours = [_neighbours(keys, step) for step in (*key_steps, sum(key_steps))]

    def _group_entries(self, sorted_keys: Tensor) -> Tensor:
        """Make a vertex of each run of equal keys, and return the vertices' keys."""
        starts = torch.ones_like(sorted_keys, dtype=torch.bool)
        starts[1:] = sorted_keys[1:] != sorted_keys[:-1]
        vertex_of_entry = starts.cumsum(0, dtype=torch.int32).sub_(1)
        self._corners = (
            torch.empty_like(vertex_of_entry).scatter_(0, self._entries.long(), vertex_of_entry).view(-1, _CORNERS)
        )
        self._point_of_entry = self._entries.div(_CORNERS, rounding_mode="trunc")
        first_entries = starts.nonzero()[:, 0].int()
        self._first_entries = pad(first_entries, (0, 1), value=len(starts))
        return sorted_keys.index_select(0, first_entries)

    def keep_first(self, count: int) -> None:
        """Forget all later points and the vertices that only they touch, which slightly weakens the kernel's tails."""
        if count == len(self._corners):
            return
        kept = (self._point_of_entry < count).nonzero()[:, 0]
        self._entries = self._entries.index_select(0, kept)
        self._entry_weights = self._entry_weights.index_select(0, kept)
        self._corner_weights = self._corner_weights[:count]
        empty_vertex = len(self._first_entries) - 1
        vertices = self._group_entries(self._corners.flatten().index_select(0, self._entries))
        renumbered = vertices.new_full((empty_vertex + 1,), len(vertices))
        renumbered[vertices] = torch.arange(len(vertices), dtype=torch.int32, device=vertices.device)
        vertices = pad(vertices, (0, 1), value=empty_vertex)
        for direction, pairs in enumerate(self._neighbours):
            self._neighbours[direction] = renumbered.index_select(0, pairs.index_select(0, vertices).flatten()).view(
                -1, 2
            )

    def filter(self, values: Tensor, count: int | None = None) -> Tensor:
        """Filter the values of all points, and read the result at the first `count` of them."""
        channels_at_once = max(1, _MOST_VALUES // len(self._first_entries))
        parts = [self._filter(part.contiguous(), count) for part in values.split(channels_at_once, dim=1)]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

    def _filter(self, values: Tensor, count: int | None) -> Tensor:
        vertices = embedding_bag(
            self._point_of_entry, values, self._first_entries, mode="sum", per_sample_weights=self._entry_weights
        )
        for pairs in self._neighbours:
            vertices.add_(embedding_bag(pairs, vertices, mode="sum"), alpha=0.5)
        return embedding_bag(
            self._corners[:count], vertices, mode="sum", per_sample_weights=self._corner_weights[:count]
        )
