"""Which pieces of a network's answer are the structure, and making a tube of them."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.spatial import KDTree

from contournode.anatomy.catalogue import CATALOGUE, Entry
from contournode.geometry.grids import Box, Floats, Grid, widened
from contournode.pipeline.pieces import Pieces
from contournode.pipeline.region import IN_SLICE, SURE, TOUCHING, Region, bounding_box
from contournode.pipeline.shapes.fields import voxels_mm
from contournode.results import FlagKind, Note, NoteKind

_PAST_THE_SPINE_MM = 20
_LARGE_ML = 5
_MOST_STRAY_SHARE = 0.05  # a short scan cuts many true pieces small
_SIZEABLE_ML, _SIZEABLE_SHARE = 5, 0.1  # either makes a piece sizeable; the share is of the largest
_LEAST_JOINED_ML = 1
_SAMPLED = 7  # one voxel in so many, for distances of centimetres
_GAP_WORTH_A_NOTE_MM = 12
_FARTHEST_FROM_COURSE_MM = 5


def own_pieces(region: Region, entry: Entry, spine_x_mm: float | None = None) -> Region | None:
    """Drop specks, strays and whatever lies on the wrong side. A piece that may matter is flagged."""
    pieces, grid = Pieces(region.mask, TOUCHING), region.grid
    sizes_ml = pieces.sizes * grid.voxel_ml
    is_kept = sizes_ml >= max(entry.pieces.speck_ml, grid.voxel_ml / 2)
    if entry.pieces.least_whole_ml:
        is_kept &= (sizes_ml >= entry.pieces.least_whole_ml) | (_sizes_in_box(pieces, np.s_[:1, :, :], grid) > 0)
    if entry.side and spine_x_mm is not None:
        x_mm = grid.origin_mm[0] + grid.spacing_mm[2] * pieces.mean_columns
        is_kept &= (x_mm - spine_x_mm) * (1 if entry.side == "left" else -1) > -_PAST_THE_SPINE_MM
    largest_ml = sizes_ml[is_kept].max(initial=0)
    is_small = is_kept & (sizes_ml < entry.pieces.least_share * largest_ml)
    is_kept &= ~is_small
    if entry.pieces.joined_mm:
        doubted = is_small & (sizes_ml >= _LEAST_JOINED_ML)
        is_kept |= _lie_near_the_largest(pieces, grid, doubted, entry.pieces.joined_mm)
    if entry.pieces.reach_mm is not None and largest_ml >= _LARGE_ML:
        large = bounding_box(pieces.painted(is_kept & (sizes_ml >= _LARGE_ML)), margin=0)
        assert large is not None
        reached = widened(large, [int(entry.pieces.reach_mm / step_mm) for step_mm in grid.spacing_mm], grid.shape)
        is_far = _sizes_in_box(pieces, reached, grid) == 0
        if sizes_ml[is_kept & is_far].sum() < _MOST_STRAY_SHARE * sizes_ml[is_kept].sum():
            is_kept &= ~is_far
    kept = region.keeping(pieces.painted(is_kept))
    if kept is None or kept.volume_ml < entry.pieces.least_total_ml:
        return None
    is_sizeable = ~is_kept & (sizes_ml > min(_SIZEABLE_ML, _SIZEABLE_SHARE * largest_ml))
    if is_sizeable.any():
        largest = pieces.painted(np.arange(len(sizes_ml)) == np.where(is_sizeable, sizes_ml, 0).argmax())
        return _with_a_piece_dropped(kept, sizes_ml[is_sizeable].sum(), grid.heights_mm[largest.any(axis=(1, 2))])
    # Of a structure beyond the catalogue, nothing says which pieces matter.
    if entry.name not in CATALOGUE and (specks_ml := sizes_ml[~is_kept].sum()):
        note = Note(None, NoteKind.PIECES_DROPPED, f"drawn without specks of {specks_ml:.2f} ml in all")
        return replace(kept, notes=(*kept.notes, note))
    return kept


def _sizes_in_box(pieces: Pieces, box: Box, grid: Grid) -> NDArray[np.intp]:
    block = np.zeros(grid.shape, bool)
    block[box] = True
    return pieces.sizes_within(block)


def _lie_near_the_largest(pieces: Pieces, grid: Grid, doubted: NDArray[np.bool_], reach_mm: float) -> NDArray[np.bool_]:
    if not doubted.any():
        return doubted
    theirs_mm = voxels_mm(pieces.painted(doubted), grid)
    low_mm, high_mm = theirs_mm.min(axis=0) - reach_mm, theirs_mm.max(axis=0) + reach_mm
    main_mm = voxels_mm(pieces.painted(np.arange(len(doubted)) == pieces.sizes.argmax()), grid, every=_SAMPLED)
    tree = KDTree(main_mm[np.all((main_mm > low_mm) & (main_mm < high_mm), axis=1)])
    is_near = tree.query(theirs_mm, distance_upper_bound=reach_mm)[0] < np.inf
    return np.bincount(pieces.owners[doubted[pieces.owners]], is_near, len(doubted)) > 0


def _with_a_piece_dropped(region: Region, dropped_ml: float, z_mm: Floats) -> Region:
    finding = f"The network also drew {dropped_ml:.1f} ml apart from the rest, which was left out"
    return region.flagged(FlagKind.PIECES, finding, z_mm)


def unbroken(tube: Region, least_radius_mm: float) -> Region:
    """One piece on every slice between the ends: strays are dropped, and missed slices are bridged."""
    z_mm, y_mm, x_mm = tube.grid.spacing_mm
    least_voxels = np.pi * least_radius_mm**2 / (y_mm * x_mm)
    lengths, sections = Pieces(tube.mask, TOUCHING), Pieces(tube.mask, IN_SLICE)
    voxels, owners = np.argwhere(tube.mask), sections.owners
    sizes_in_3d = lengths.sizes[lengths.owners]
    starts = np.searchsorted(voxels[:, 0], np.arange(len(tube.mask) + 1))
    on_slice = [slice(start, stop) for start, stop in pairwise(starts)]
    found, centres = [], []
    for index in np.unique(voxels[:, 0]):
        own = on_slice[index]
        longest = owners[own][sizes_in_3d[own] == sizes_in_3d[own].max()]
        sizes = np.bincount(longest)
        if sizes.max() >= least_voxels / 2:
            found.append(index)
            centres.append(voxels[own][owners[own] == sizes.argmax(), 1:].mean(axis=0))
    if len(found) < 2:
        return tube
    span = np.arange(found[0], found[-1] + 1)
    course = [np.interp(span, found, ndimage.median_filter(axis, 5, mode="nearest")) for axis in np.transpose(centres)]
    rows, columns = np.arange(tube.grid.shape[1])[:, None], np.arange(tube.grid.shape[2])
    is_own, field = np.zeros(sections.count + 1, bool), np.minimum(tube.field, np.float32(-0.5))
    bridges, bridged = np.full_like(field, -SURE), 0
    for index, row, column in zip(span, *course, strict=True):
        distance_mm = np.hypot((rows - row) * y_mm, (columns - column) * x_mm)
        apart_mm, size = distance_mm[tube.mask[index]], 0
        if apart_mm.min(initial=np.inf) <= _FARTHEST_FROM_COURSE_MM:
            nearest = owners[on_slice[index]][apart_mm.argmin()]
            is_own[nearest], size = True, sections.sizes[nearest]
        if size < least_voxels:
            bridges[index] = (least_radius_mm - distance_mm).clip(-SURE, SURE)
            bridged += size < least_voxels / 2
    field[span] = np.maximum(np.where(sections.painted(~is_own), -SURE, tube.field), bridges)[span]
    note = Note(None, NoteKind.INTERPOLATED, f"interpolated over {bridged * z_mm:.0f} mm where the network lost it")
    whole = replace(tube, field=field, notes=(*tube.notes, *[note] * int(bridged * z_mm >= _GAP_WORTH_A_NOTE_MM)))
    dropped_ml = np.count_nonzero(tube.mask & ~whole.mask, axis=(1, 2)) * tube.grid.voxel_ml
    if dropped_ml.sum() > _SIZEABLE_ML:
        return _with_a_piece_dropped(whole, dropped_ml.sum(), tube.grid.heights_mm[dropped_ml > 0])
    return whole
