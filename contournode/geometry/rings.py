"""Many rings in one array, since a call for each would cost more than the arithmetic."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import shapely
from numpy.typing import NDArray

from contournode.geometry.grids import Floats


@dataclass(frozen=True)
class Rings:
    points: Floats  # ring after ring; no ring's first point is repeated
    counts: NDArray[np.intp]

    @classmethod
    def of(cls, rings: Sequence[Floats]) -> "Rings":
        return cls(np.concatenate(rings), np.array([len(ring) for ring in rings]))

    def __iter__(self) -> Iterator[Floats]:
        spans = zip(self.firsts.tolist(), self.counts.tolist(), strict=True)
        return (self.points[first : first + count] for first, count in spans)

    @cached_property
    def firsts(self) -> NDArray[np.intp]:
        return np.asarray(np.cumsum(self.counts) - self.counts)

    @cached_property
    def following(self) -> Floats:
        """The next point round the ring, for each point."""
        points = np.roll(self.points, -1, axis=0)
        points[self.firsts + self.counts - 1] = self.points[self.firsts]
        return points

    def areas(self) -> Floats:
        """Positive for a ring that turns from the first axis towards the second."""
        here, ahead = self.points.T, self.following.T
        return np.asarray(np.add.reduceat((here[0] + ahead[0]) * (ahead[1] - here[1]), self.firsts) / 2)

    def limits(self) -> tuple[Floats, Floats]:
        """Each ring's lowest and highest coordinates."""
        return np.minimum.reduceat(self.points, self.firsts), np.maximum.reduceat(self.points, self.firsts)

    def lines(self) -> NDArray[np.object_]:
        return np.asarray(shapely.linearrings(self.points, indices=np.arange(len(self.counts)).repeat(self.counts)))

    def only(self, is_kept: NDArray[np.bool_]) -> "Rings":
        return Rings(self.points.compress(is_kept.repeat(self.counts), axis=0), self.counts[is_kept])

    def simplified(self, tolerance: float) -> "Rings":
        ends = self.firsts + self.counts
        closed = self.points.take(np.insert(np.arange(len(self.points)), ends, self.firsts), axis=0)
        lines = np.asarray(shapely.linestrings(closed, indices=np.arange(len(self.counts)).repeat(self.counts + 1)))
        fewer = shapely.simplify(lines, tolerance, preserve_topology=False)
        lines = np.where(shapely.get_num_points(fewer) > 4, fewer, lines)
        counts = shapely.get_num_points(lines).astype(np.intp)
        kept = np.delete(np.arange(counts.sum()), np.cumsum(counts) - 1)
        return Rings(shapely.get_coordinates(lines).take(kept, axis=0), counts - 1)

    def with_areas(self, areas: Floats) -> "Rings":
        """Move a ring's points the same small way along their normals, until it has the area that is given."""
        before = np.roll(self.points, 1, axis=0)
        before[self.firsts] = self.points[self.firsts + self.counts - 1]
        down, across = (self.following - before).T
        lengths = np.sqrt(down**2 + across**2)
        distances = 2 * (areas - self.areas()) / np.add.reduceat(lengths, self.firsts)
        shares = distances.repeat(self.counts) / lengths
        return Rings(self.points + np.column_stack([across * shares, -down * shares]), self.counts)
