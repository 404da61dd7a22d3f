"""Keeping the plexus and the nodal levels out of bone and lung, on the scan's own voxels, and in one piece."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage, sparse
from scipy.sparse.csgraph import dijkstra
from scipy.spatial import KDTree

from contournode.anatomy.catalogue import Entry, PieceRules
from contournode.anatomy.structures import AIR_HU
from contournode.geometry.grids import Grid, SliceStack, box_around, grid_within, padded
from contournode.geometry.volume import Volume
from contournode.pipeline.pieces import Pieces
from contournode.pipeline.region import IN_SLICE, SURE, TOUCHING, Region, dilated
from contournode.pipeline.shapes.fields import box_reached, boxes_meet, voxels_mm
from contournode.pipeline.shapes.postprocessing import own_pieces
from contournode.results import Note, NoteKind

Mask = NDArray[np.bool_]

_BONES = ("Ribs", "VBs", "Sternum", "Clavicle", "Humerus")
_AXILLARY = ("LN_Ax", "LN_Interpec")  # beside the sternum, a dense island is calcified cartilage
_LUNG_HU, _BONE_HU, _ENHANCED_HU = -400, 200, 80
_HU_PER_STEP = 50  # of the field
_CLEARANCE = 0.25  # of the field, so that neighbours' outlines do not cross once they are simplified
_CORTEX_PIXELS = 3
_LARGEST_CLIP_ML = 1  # with its bloom and streaks
_DETOUR_MM = 10
_BRIDGE_PIXELS = 2  # to each side, which makes Hall's 5 mm brush
_LEAST_JOINED_ML = 0.05
_GAP_WORTH_A_NOTE_MM = 10


def in_soft_tissue(
    region: Region, entry: Entry, others: Mapping[str, Region], image: Volume, gap_mm: float = 0
) -> Region | None:
    """With `gap_mm` it becomes one piece: those that lie so near are joined, round whatever is in the way."""
    stack = image.lattice
    assert isinstance(stack, SliceStack)
    spacing_mm = (float(np.median(stack.thicknesses_mm)), *stack.pixel_spacing_mm)
    grid = grid_within(stack, region.grid.corners_mm(), spacing_mm, margin_mm=_DETOUR_MM if gap_mm else 0)
    avoided = {name: others[name] for name in entry.avoids if name in others}
    room = _room(grid, avoided, image, holds_clips=entry.name.startswith(_AXILLARY))
    field = np.minimum(region.field_on(grid), room) - np.float32(_CLEARANCE)
    bridged_mm = _join(field, room, grid, gap_mm) if gap_mm else 0
    note = Note(None, NoteKind.INTERPOLATED, f"interpolated over {bridged_mm:.0f} mm where the network lost it")
    notes = (*region.notes, *[note] * (bridged_mm >= _GAP_WORTH_A_NOTE_MM))
    rest = replace(region, field=field, grid=grid, notes=notes).keeping(field > 0)
    return own_pieces(rest, entry.model_copy(update={"pieces": PieceRules(least_share=1)})) if rest and gap_mm else rest


def _room(grid: Grid, avoided: Mapping[str, Region], image: Volume, *, holds_clips: bool) -> NDArray[np.float32]:
    """A field that is positive in soft tissue."""
    hu = image.resample(grid, outside=AIR_HU)[0].cpu().numpy()
    free, by_bone = np.full(grid.shape, SURE, np.float32), np.zeros(grid.shape, bool)
    for name, other in avoided.items():
        if boxes_meet(grid, other.grid):
            box = box_reached(grid, other)
            inside = other.field_on(grid, box)
            free[box] = np.minimum(free[box], -inside)
            if name.startswith(_BONES):
                by_bone[box] |= inside > 0
    # Contrast makes the veins, which the levels surround, as dense as bone.
    is_bone = dilated(by_bone, _CORTEX_PIXELS) if _has_contrast(avoided.get("A_Aorta"), image) else True
    room = np.minimum(free, (hu - _LUNG_HU) / _HU_PER_STEP)
    room = np.where(is_bone, np.minimum(room, (_BONE_HU - hu) / _HU_PER_STEP), room)
    if holds_clips:
        room = np.where(_clips(room <= _CLEARANCE, grid), free, room)
    return np.asarray(room.clip(-SURE, SURE), np.float32)


def _clips(blocked: Mask, grid: Grid) -> Mask:
    """Small islands in soft tissue are not bone or lung, but clips or calcified nodes, which a target must hold."""
    # The frame joins whatever may go on past the grid's edge into one large piece.
    islands = Pieces(np.pad(blocked, 1, constant_values=True), TOUCHING)
    return islands.painted(islands.sizes * grid.voxel_ml < _LARGEST_CLIP_ML)[1:-1, 1:-1, 1:-1]


def _has_contrast(aorta: Region | None, image: Volume) -> bool:
    if aorta is None:
        return True
    indices = (
        image.lattice.to_index(voxels_mm(aorta.mask, aorta.grid, every=20))
        .round()
        .clip(0, np.array(image.lattice.shape) - 1)
    )
    return bool(image.values[0][*indices.astype(int).T].median() > _ENHANCED_HU)


def _join(field: NDArray[np.float32], room: NDArray[np.float32], grid: Grid, gap_mm: float) -> float:
    """Bridge each piece to the largest, the nearest first, and return the longest bridge's length."""
    pieces = Pieces(field > 0)  # by their faces, so that the outlines join too
    voxels = pieces.indices
    waiting = sorted(np.split(voxels[pieces.owners.argsort(kind="stable")], pieces.sizes.cumsum()[1:-1]), key=len)
    joined, longest_mm = waiting.pop(), 0.0
    for speck in (piece for piece in waiting if len(piece) * grid.voxel_ml < _LEAST_JOINED_ML):
        field[*speck.T] = -1
    waiting = [piece for piece in waiting if len(piece) * grid.voxel_ml >= _LEAST_JOINED_ML]
    while waiting:
        tree = KDTree(joined * grid.spacing_mm)
        answers = [tree.query(piece * grid.spacing_mm, distance_upper_bound=gap_mm) for piece in waiting]
        place = int(np.argmin([np.min(apart_mm) for apart_mm, _ in answers]))
        piece, (apart_mm, nearest) = waiting.pop(place), map(np.asarray, answers[place])
        if np.isinf(apart_mm).all():
            break
        ends = np.array([piece[apart_mm.argmin()], joined[nearest[apart_mm.argmin()]]])
        box = box_around(grid, padded(grid.to_patient(ends), _DETOUR_MM))
        way = _shortest_way(room[box] > 0, ends - [axis.start for axis in box], grid)
        if way.any():
            bridge = ndimage.binary_dilation(way, IN_SLICE, _BRIDGE_PIXELS, mask=room[box] > 0)
            field[box] = np.where(bridge, np.maximum(field[box], np.minimum(room[box], 1)), field[box])
            joined, longest_mm = np.vstack([joined, piece]), max(longest_mm, float(apart_mm.min()))
    return longest_mm


def _shortest_way(free: Mask, ends: NDArray[np.intp], grid: Grid) -> Mask:
    """From face to face through free voxels; empty if there is none. Of equally short ways it takes the straightest."""
    numbers = np.arange(free.size).reshape(free.shape)
    offsets_mm = (np.moveaxis(np.indices(free.shape), 0, -1) - ends[0]) * grid.spacing_mm
    along = (ends[1] - ends[0]) * grid.spacing_mm
    costs = 1 + np.linalg.norm(np.cross(offsets_mm, along / np.linalg.norm(along)), axis=-1).ravel()
    steps = [np.stack([each[:-1].ravel(), each[1:].ravel()]) for each in (numbers.swapaxes(0, a) for a in range(3))]
    pairs = np.hstack(steps)
    here, there = pairs[:, free.ravel()[pairs].all(axis=0)]
    graph = sparse.csr_array((costs[here] + costs[there], (here, there)), shape=(free.size, free.size))
    start, at = numbers[*ends.T]
    _, before = dijkstra(graph, directed=False, indices=start, return_predecessors=True)
    way = np.zeros(free.size, bool)
    while before[at] >= 0:
        way[at], at = True, before[at]
    return way.reshape(free.shape)
