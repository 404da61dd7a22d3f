"""The connected pieces of a mask.

They are worked out on the mask's runs along its rows. An organ has some fifty times fewer of those than voxels.
"""

from functools import cached_property
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage, sparse
from scipy.sparse.csgraph import connected_components

Mask = NDArray[np.bool_]
Value = TypeVar("Value", bound=np.generic)

FACES = ndimage.generate_binary_structure(3, 1)


class Pieces:
    """Numbered from 1, as `ndimage.label` numbers them. In a table with a value for each piece, 0 is the background."""

    def __init__(self, mask: Mask, touching: Mask = FACES) -> None:
        """`touching` is a symmetric 3 x 3 x 3 block of a voxel's neighbours."""
        self._mask = mask
        self._starts, self._stops = starts, stops = _runs(mask)
        sources, targets = [], []
        for slices, rows in ((0, 1), (1, -1), (1, 0), (1, 1)):
            if touching[1 + slices, 1 + rows, 1]:
                shift = (slices * (mask.shape[1] + 1) + rows) * (mask.shape[2] + 1)
                aslant = int(touching[1 + slices, 1 + rows, 0])
                # The runs that one run touches in another row follow each other.
                first = stops.searchsorted(starts + (shift - aslant), "right")
                counts = starts.searchsorted(stops + (shift + aslant)) - first
                sources.append(np.arange(len(starts)).repeat(counts))
                targets.append(np.arange(counts.sum()) + (first + counts - counts.cumsum())[sources[-1]])
        ends = np.concatenate(sources, dtype=np.int32), np.concatenate(targets, dtype=np.int32)
        links = sparse.csr_array((np.ones(len(ends[0])), ends), shape=(len(starts), len(starts)))
        self.count, numbers = connected_components(links, directed=False)
        self._numbers = numbers.astype(np.intp) + 1

    @cached_property
    def sizes(self) -> NDArray[np.intp]:
        """The voxels in each piece, and none in the background."""
        return self._totals(self._numbers, self._stops - self._starts)

    @cached_property
    def owners(self) -> NDArray[np.intp]:
        """The piece of each of the mask's voxels, in the order of `values[mask]`."""
        return self._numbers.repeat(self._stops - self._starts)

    @property
    def mean_columns(self) -> NDArray[np.float64]:
        """The column on which each piece is centred."""
        lengths = self._stops - self._starts
        middles = self._starts % (self._mask.shape[2] + 1) - 1 + (lengths - 1) / 2
        return np.asarray(np.bincount(self._numbers, middles * lengths, self.count + 1) / self.sizes.clip(1))

    @property
    def indices(self) -> NDArray[np.intp]:
        """The (slice, row, column) of the same voxels."""
        return np.column_stack(np.unravel_index(np.flatnonzero(self._mask), self._mask.shape))

    def sizes_within(self, other: Mask) -> NDArray[np.intp]:
        """How many of each piece's voxels lie in another mask."""
        starts, stops = _runs(self._mask & other)
        return self._totals(self._numbers[self._stops.searchsorted(starts)], stops - starts)

    def painted(self, table: NDArray[Value]) -> NDArray[Value]:
        """Each piece filled with its value, on a background of zero. A table of booleans chooses pieces."""
        _, rows, columns = self._mask.shape
        values = np.zeros(2 * len(self._starts) + 1, table.dtype)
        values[1::2] = table[self._numbers]
        row = self._starts // (columns + 1)
        blanks = row + 1 + row // (rows + 1) * columns
        edges = np.full(len(values) + 1, self._mask.size)
        edges[0], edges[1:-1:2], edges[2:-1:2] = 0, self._starts - blanks, self._stops - blanks
        return values.repeat(np.diff(edges)).reshape(self._mask.shape)

    def _totals(self, numbers: NDArray[np.intp], lengths: NDArray[np.intp]) -> NDArray[np.intp]:
        return np.bincount(numbers, lengths, self.count + 1).astype(np.intp)


def _runs(mask: Mask) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Where each starts and stops, in the flattened mask with a blank before each row and a blank row after a slice."""
    framed = np.zeros(np.add(mask.shape, (0, 1, 1)), bool)
    framed[:, :-1, 1:] = mask
    edges = np.flatnonzero(framed.ravel()[1:] != framed.ravel()[:-1])
    return edges[::2] + 1, edges[1::2] + 1
