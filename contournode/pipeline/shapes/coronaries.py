"""Each coronary as one smooth tube: the cheapest path through the network's evidence and the chambers' grooves."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage, sparse
from scipy.sparse.csgraph import dijkstra
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from contournode.anatomy.structures import AIR_HU, AORTA, CHAMBERS
from contournode.geometry.grids import Box, Floats, Grid, SliceStack, box_around, padded
from contournode.geometry.volume import Volume
from contournode.pipeline.position import AERATED_HU
from contournode.pipeline.region import SURE, Region, bounding_box, dilated
from contournode.pipeline.shapes.fields import distances_mm, voxels_mm

RADIUS_MM = 2.0

_SEARCH_SPACING_MM = (2.0, 2.0, 2.0)
_SEEN = 0.15  # the probability from which the network counts as having seen the artery
_SURFACE_BAND_MM = 22
_ROOT_HEIGHT_MM = 45
_FARTHEST_FROM_ROOT_MM = 35
_TRUNK_MM = (8, 20)
_GROOVE_MM = 5  # from both chambers
_DEEPEST_MM = 8  # under the chambers' convex hull
_UNDER_APPENDAGE_MM = 20
_FAR_END_MM = 4
_STEP_MM = 0.5
_SMOOTHING_MM = 3.0
_STEPS = np.array([step for step in product(range(-2, 3), repeat=3) if np.gcd.reduce(step) == 1], np.float32)
_DIRECTIONS = _STEPS / np.linalg.norm(_STEPS, axis=1, keepdims=True)


@dataclass(frozen=True, eq=False)
class Tube:
    centreline_mm: Floats  # evenly spaced
    seen_share: float  # of its length; the rest follows the groove

    @property
    def length_mm(self) -> float:
        return float(np.linalg.norm(np.diff(self.centreline_mm, axis=0), axis=1).sum())

    @property
    def points_mm(self) -> Floats:
        return self.centreline_mm

    @property
    def is_guess(self) -> bool:
        return self.seen_share < 0.5

    def first_mm(self, length_mm: float) -> Floats:
        """The centreline up to this length."""
        return self.centreline_mm[np.linspace(0, self.length_mm, len(self.centreline_mm)) <= length_mm]

    def box(self, stack: SliceStack) -> Box:
        return box_around(stack, padded(self.centreline_mm, RADIUS_MM + 3))

    def field_on(self, stack: SliceStack) -> NDArray[np.float32]:
        """Millimetres inside the tube, on its box. It keeps a whole section on the nearest slice, however thick."""
        box = self.box(stack)
        depth = np.full([axis.stop - axis.start for axis in box], -SURE, np.float32)
        indices = stack.to_index(self.centreline_mm)
        heights_mm = self.centreline_mm @ stack.normal
        row_mm, column_mm = stack.pixel_spacing_mm
        rows, columns = np.mgrid[box[1], box[2]]
        pixels_mm = np.stack([rows * row_mm, columns * column_mm, np.zeros(rows.shape)], axis=-1)
        thicknesses_mm = stack.thicknesses_mm
        for plane, index in zip(depth, range(box[0].start, box[0].stop), strict=True):
            off_plane_mm = np.abs(heights_mm - stack.positions_mm[index])
            off_plane_mm = np.maximum(off_plane_mm - max(thicknesses_mm[index] / 2 - 1, 0), 0)
            near = off_plane_mm < RADIUS_MM + 2
            if near.any():
                points_mm = np.column_stack([indices[near, 1:] * (row_mm, column_mm), off_plane_mm[near]])
                distance_mm = KDTree(points_mm).query(pixels_mm, distance_upper_bound=RADIUS_MM + 4)[0]
                plane[:] = np.maximum(RADIUS_MM - distance_mm, -SURE)
        return depth


@dataclass(frozen=True)
class Artery:
    name: str
    origin: str  # the ascending aorta, or the artery at whose end it starts
    groove: tuple[str, str] | None  # the chambers between which it runs; a trunk has none, and ends at its fork
    length_mm: tuple[float, float]  # the least and the most that are possible


@dataclass
class Coronaries:
    tubes: dict[str, Tube] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)


def fit_coronaries(
    arteries: Sequence[Artery], evidence: Mapping[str, Volume], regions: Mapping[str, Region], hu: Volume
) -> Coronaries:
    """Fit each artery, listed after its origin. One without `evidence`, the network's probability, keeps to its groove.

    `regions` has the sound chambers and great vessels.
    """
    if absent := [name for name in (*CHAMBERS, AORTA) if name not in regions]:
        return Coronaries(faults={each.name: f"its course cannot be placed without {absent[0]}" for each in arteries})
    surface = _HeartSurface(evidence, regions, hu)
    tubes: dict[str, Tube] = {}
    result = Coronaries()
    for artery in arteries:
        if artery.groove is None:
            branches = [branch for branch in arteries if branch.origin == artery.name and branch.groove]
            tubes |= surface.trunk_and_branch(artery, branches)
        elif artery.name not in tubes and (artery.origin == AORTA or artery.origin in tubes):
            tubes |= surface.along_groove(artery, tubes.get(artery.origin))
        tube, (shortest_mm, longest_mm) = tubes.get(artery.name), artery.length_mm
        if tube is None:
            result.faults[artery.name] = f"no course was found for it from {artery.origin}"
        elif not shortest_mm <= tube.length_mm <= longest_mm:
            result.faults[artery.name] = f"its length of {tube.length_mm:.0f} mm is not possible"
        else:
            result.tubes[artery.name] = tube
    return result


class _HeartSurface:
    """The voxels on and just outside the heart, as a graph."""

    def __init__(self, evidence: Mapping[str, Volume], regions: Mapping[str, Region], hu: Volume) -> None:
        corners_mm = np.vstack([regions[name].grid.corners_mm() for name in CHAMBERS])
        grid = Grid.covering(corners_mm, _SEARCH_SPACING_MM, margin_mm=12)
        masks = {name: region.field_on(grid) > 0 for name, region in regions.items()}
        solid = np.logical_or.reduce(list(masks.values()))
        probabilities = {name: volume.resample(grid, outside=0)[0].cpu().numpy() for name, volume in evidence.items()}
        chambers = np.logical_or.reduce([masks[name] for name in CHAMBERS])
        half_band = round(_SURFACE_BAND_MM / _SEARCH_SPACING_MM[0]) // 2
        near = dilated(chambers | masks[AORTA], half_band, half_band)
        # One layer inside lets a path squeeze between two structures that the network drew touching.
        band = near & dilated(~solid, 1, 1)
        for probability in probabilities.values():
            band |= probability > _SEEN
        self._points_mm = voxels_mm(band, grid)
        self._evidence: dict[str, Floats] = defaultdict(lambda: np.zeros(len(self._points_mm)))
        self._evidence |= {name: probability[band].astype(float) for name, probability in probabilities.items()}
        self._distance_mm = {name: _distances_mm(masks[name], band, grid) for name in CHAMBERS}
        in_lung = hu.resample(grid, outside=AIR_HU)[0].cpu().numpy()[band] < AERATED_HU
        self._toll = 1 + 3 * solid[band] + 5 * in_lung
        self._band = band
        low_enough = self._points_mm[:, 2] < regions[AORTA].limits_mm[0, 2] + _ROOT_HEIGHT_MM
        self._root = masks[AORTA][band] & low_enough
        self._hull_mm = _along_each_direction_mm(self._points_mm[chambers[band]]).max(axis=1, keepdims=True)

    def along_groove(self, artery: Artery, parent: Tube | None) -> dict[str, Tube]:
        evidence = self._evidence[artery.name]
        start_mm = parent.centreline_mm[-1] if parent else self._ostium_mm(evidence)
        line_mm = self._line_mm(start_mm, evidence, artery)
        return {} if line_mm is None else {artery.name: self._tube(line_mm, evidence)}

    def trunk_and_branch(self, trunk: Artery, branches: Sequence[Artery]) -> dict[str, Tube]:
        """A trunk and its first branch are one path, cut at the fork, so they always meet."""
        if not branches:
            return {}
        own, onward = self._evidence[trunk.name], self._evidence[branches[0].name]
        line_mm = self._line_mm(self._ostium_mm(own + onward / 4), own + onward, branches[0])
        first, last = (round(length_mm / _STEP_MM) for length_mm in _TRUNK_MM)
        if line_mm is None or len(line_mm) <= last + 1:
            return {}
        near = np.flatnonzero(cdist(line_mm[:1], self._points_mm)[0] < _FARTHEST_FROM_ROOT_MM)
        passed = near[cdist(line_mm[:last], self._points_mm[near]).argmin(axis=1)]
        lead = own[passed] - sum(self._evidence[branch.name][passed] for branch in branches)
        fork = first + int(np.cumsum(lead)[first:].argmax())
        parts = {trunk.name: line_mm[: fork + 1], branches[0].name: line_mm[fork:]}
        return {name: self._tube(part_mm, own + onward) for name, part_mm in parts.items()}

    def _groove(self, apart_mm: Floats, from_start_mm: Floats) -> Floats:
        """1 in the fat that touches both chambers, falling to 0 away from it.

        That fat is a ring, of which one half lies on the heart's outside, and the other deep among its other parts.
        An artery lies deep only at its start, under an atrium's appendage.
        """
        near, groove = np.flatnonzero(apart_mm < _SURFACE_BAND_MM), np.zeros(len(apart_mm))
        buried_mm = (self._hull_mm - _along_each_direction_mm(self._points_mm[near])).min(axis=0)
        too_deep_mm = np.maximum(buried_mm - _DEEPEST_MM, 0) * (from_start_mm[near] > _UNDER_APPENDAGE_MM)
        groove[near] = np.exp(-((np.hypot(np.maximum(apart_mm[near] - _GROOVE_MM, 0), too_deep_mm) / 5) ** 2))
        return groove

    def _line_mm(self, start_mm: Floats | None, evidence: Floats, artery: Artery) -> Floats | None:
        """From the start to the far end of the groove, or past it while the network still sees the artery."""
        if start_mm is None or artery.groove is None:
            return None
        apart_mm = np.maximum(*(self._distance_mm[chamber] for chamber in artery.groove))
        from_start_mm = cdist([start_mm], self._points_mm)[0]
        groove = self._groove(apart_mm, from_start_mm)
        away_mm = np.where(groove > 0.8 * groove.max(), from_start_mm - self._points_mm[:, 2], -np.inf)
        cost = self._toll / (evidence + 0.04 * groove + 0.004) ** 0.7
        open_to_it = (apart_mm < _SURFACE_BAND_MM) | (from_start_mm < _FARTHEST_FROM_ROOT_MM) | (evidence > _SEEN / 10)
        graph = _graph(self._band, open_to_it, cost)
        source = [from_start_mm.argmin()]
        total, previous, _ = dijkstra(graph, directed=False, indices=source, return_predecessors=True, min_only=True)
        ends = np.flatnonzero((away_mm > away_mm.max() - _FAR_END_MM) & np.isfinite(total))
        if not len(ends):
            return None
        path = _walk_back(previous, ends[total[ends].argmin()])
        # Each millimetre gains by its evidence and loses a little, so a stray blob does not pull the end to it.
        seen = np.flatnonzero((evidence > 2 * _SEEN) & np.isfinite(total))
        onward = [_walk_back(previous, node) for node in seen[np.argsort(total[seen])][::-1][:200:10]]
        at_least_as_far = [other for other in onward if len(other) > len(path)]
        path = max([path, *at_least_as_far], key=lambda nodes: np.sum(evidence[nodes] - _SEEN))
        return self._smoothed_mm(path, start_mm, evidence)

    def _ostium_mm(self, evidence: Floats) -> Floats | None:
        """The point of the aortic root that the network's artery comes closest to."""
        root_mm, seen = self._points_mm[self._root], np.flatnonzero(evidence > _SEEN / 3)
        apart_mm = cdist(root_mm, self._points_mm[seen]).astype(np.float32)
        if apart_mm.min(initial=np.inf) > _FARTHEST_FROM_ROOT_MM:
            return None
        return np.asarray(root_mm[(np.exp(apart_mm / -3) @ evidence[seen].astype(np.float32)).argmax()])

    def _smoothed_mm(self, path: NDArray[np.intp], start_mm: Floats, evidence: Floats) -> Floats:
        points_mm = self._points_mm[path]
        # The cheapest path cuts corners, so each point moves to the middle of the evidence around it.
        strong = np.flatnonzero(evidence > _SEEN / 3)
        apart_mm = cdist(points_mm, self._points_mm[strong])
        weights = evidence[strong] * np.exp(-((apart_mm / _SMOOTHING_MM) ** 2) / 2)
        centred_mm = (weights @ self._points_mm[strong] + 0.3 * points_mm) / (weights.sum(axis=1, keepdims=True) + 0.3)
        centred_mm[0] = start_mm
        line_mm = _evenly(centred_mm)
        # Mirroring through the ends keeps them in place while the line is smoothed.
        pad = min(round(3 * _SMOOTHING_MM / _STEP_MM), len(line_mm) - 1)
        mirrored_mm = np.pad(line_mm, ((pad, pad), (0, 0)), mode="reflect", reflect_type="odd")
        return _evenly(ndimage.gaussian_filter1d(mirrored_mm, _SMOOTHING_MM / _STEP_MM, axis=0)[pad:-pad])

    def _tube(self, line_mm: Floats, evidence: Floats) -> Tube:
        seen_mm = self._points_mm[evidence > _SEEN]
        return Tube(line_mm, float(np.mean(KDTree(seen_mm).query(line_mm)[0] <= RADIUS_MM)))


def _distances_mm(mask: NDArray[np.bool_], band: NDArray[np.bool_], grid: Grid) -> Floats:
    """From each voxel of the band to the mask, up to a reach past which no groove lies."""
    apart_mm = np.full(mask.shape, np.inf, np.float32)
    if (box := bounding_box(mask, margin=round(_SURFACE_BAND_MM / grid.spacing_mm[0]))) is not None:
        apart_mm[box] = distances_mm(mask[box], grid, _SURFACE_BAND_MM)
    return apart_mm[band].astype(float)


def _along_each_direction_mm(points_mm: Floats) -> NDArray[np.float32]:
    return np.asarray(_DIRECTIONS @ points_mm.T.astype(np.float32))


def _graph(band: NDArray[np.bool_], chosen: NDArray[np.bool_], cost: Floats) -> sparse.csr_array:
    """Each pair of the band's chosen voxels that touch, once, with the cost of the step between them."""
    numbers = np.full(np.add(band.shape, 2), -1, np.int32)
    numbers[1:-1, 1:-1, 1:-1][band] = np.where(chosen, np.arange(len(chosen)), -1)
    flat = np.flatnonzero(numbers >= 0)
    steps = np.array([step for step in product((-1, 0, 1), repeat=3) if step > (0, 0, 0)])
    neighbours = numbers.take(flat[:, None] + steps @ numbers.strides // numbers.itemsize)
    costs = np.linalg.norm(steps * _SEARCH_SPACING_MM, axis=1) * (cost[chosen, None] + cost.take(neighbours))
    is_step, counts = neighbours >= 0, np.zeros(len(cost) + 1, np.int32)
    counts[1:][chosen] = is_step.sum(axis=1)
    return sparse.csr_array((costs[is_step], neighbours[is_step], counts.cumsum(dtype=np.int32)), (len(cost),) * 2)


def _walk_back(previous: NDArray[np.int32], node: int) -> NDArray[np.intp]:
    nodes = [node]
    while previous[nodes[-1]] >= 0:
        nodes.append(previous[nodes[-1]])
    return np.array(nodes[::-1], dtype=np.intp)


def _evenly(points_mm: Floats) -> Floats:
    along_mm = np.concatenate([[0], np.cumsum(np.linalg.norm(np.diff(points_mm, axis=0), axis=1))])
    wanted_mm = np.linspace(0, along_mm[-1], round(along_mm[-1] / _STEP_MM) + 2)
    return np.column_stack([np.interp(wanted_mm, along_mm, axis) for axis in points_mm.T])
