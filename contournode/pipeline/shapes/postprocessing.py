"""Which pieces of a network's answer are the structure, and making a tube of them."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.spatial import KDTree

from contournode.anatomy.catalogue import CATALOGUE, Entry
from contournode.geometry.grids import Floats
from contournode.pipeline.region import SURE, TOUCHING, Region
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
    pieces, _ = ndimage.label(region.mask, TOUCHING)
    owners = pieces[region.mask]
    sizes_ml = np.bincount(owners, minlength=1) * region.grid.voxel_ml
    is_kept = sizes_ml >= max(entry.pieces.speck_ml, region.grid.voxel_ml / 2)
    if entry.pieces.least_whole_ml:
        is_kept &= (sizes_ml >= entry.pieces.least_whole_ml) | np.isin(range(len(sizes_ml)), pieces[0])
    if entry.side and spine_x_mm is not None:
        x_mm = np.bincount(owners, region.points_mm[:, 0], 1) / np.bincount(owners, minlength=1).clip(1)
        is_kept &= (x_mm - spine_x_mm) * (1 if entry.side == "left" else -1) > -_PAST_THE_SPINE_MM
    largest_ml = sizes_ml[is_kept].max(initial=0)
    is_small = is_kept & (sizes_ml < entry.pieces.least_share * largest_ml)
    is_kept &= ~is_small
    if entry.pieces.joined_mm:
        doubted = is_small & (sizes_ml >= _LEAST_JOINED_ML)
        is_kept |= _lie_near_the_largest(region, owners, sizes_ml, doubted, entry.pieces.joined_mm)
    if entry.pieces.reach_mm is not None and largest_ml >= _LARGE_ML:
        large_mm = region.points_mm[(is_kept & (sizes_ml >= _LARGE_ML))[owners]]
        outside_mm = np.abs(region.points_mm - region.points_mm.clip(large_mm.min(axis=0), large_mm.max(axis=0)))
        is_far = np.bincount(owners, outside_mm.max(axis=1) <= entry.pieces.reach_mm) == 0
        if sizes_ml[is_kept & is_far].sum() < _MOST_STRAY_SHARE * sizes_ml[is_kept].sum():
            is_kept &= ~is_far
    kept = region.keeping(is_kept[pieces])
    if kept is None or kept.volume_ml < entry.pieces.least_total_ml:
        return None
    is_sizeable = ~is_kept & (sizes_ml > min(_SIZEABLE_ML, _SIZEABLE_SHARE * largest_ml))
    if is_sizeable.any():
        largest = owners == np.where(is_sizeable, sizes_ml, 0).argmax()
        return _with_a_piece_dropped(kept, sizes_ml[is_sizeable].sum(), region.points_mm[largest, 2])
    # Of a structure beyond the catalogue, nothing says which pieces matter.
    if entry.name not in CATALOGUE and (specks_ml := sizes_ml[~is_kept].sum()):
        note = Note(None, NoteKind.PIECES_DROPPED, f"drawn without specks of {specks_ml:.2f} ml in all")
        return replace(kept, notes=(*kept.notes, note))
    return kept


def _lie_near_the_largest(
    region: Region,
    owners: NDArray[np.integer],
    sizes_ml: NDArray[np.floating],
    doubted: NDArray[np.bool_],
    reach_mm: float,
) -> NDArray[np.bool_]:
    if not doubted.any():
        return doubted
    theirs_mm = region.points_mm[doubted[owners]]
    low_mm, high_mm = theirs_mm.min(axis=0) - reach_mm, theirs_mm.max(axis=0) + reach_mm
    main_mm = region.points_mm[owners == sizes_ml.argmax()][::_SAMPLED]
    tree = KDTree(main_mm[np.all((main_mm > low_mm) & (main_mm < high_mm), axis=1)])
    is_near = tree.query(theirs_mm, distance_upper_bound=reach_mm)[0] < np.inf
    return np.bincount(owners[doubted[owners]], is_near, len(doubted)) > 0


def _with_a_piece_dropped(region: Region, dropped_ml: float, z_mm: Floats) -> Region:
    finding = f"The network also drew {dropped_ml:.1f} ml apart from the rest, which was left out"
    return region.flagged(FlagKind.PIECES, finding, z_mm)


def unbroken(tube: Region, least_radius_mm: float) -> Region:
    """One piece on every slice between the ends: strays are dropped, and missed slices are bridged."""
    z_mm, y_mm, x_mm = tube.grid.spacing_mm
    least_voxels = np.pi * least_radius_mm**2 / (y_mm * x_mm)
    found, centres = [], []
    lengths, _ = ndimage.label(tube.mask, TOUCHING)
    size_of_length = np.bincount(lengths[tube.mask])
    size_of_length[0] = 0
    for index, sizes_in_3d in enumerate(size_of_length[lengths]):
        plane = (sizes_in_3d == sizes_in_3d.max()) & tube.mask[index]
        pieces, count = ndimage.label(plane)
        sizes = np.bincount(pieces[plane]) if count else np.zeros(1)
        if sizes.max() >= least_voxels / 2:
            found.append(index)
            centres.append(np.argwhere(pieces == sizes.argmax()).mean(axis=0))
    if len(found) < 2:
        return tube
    span = np.arange(found[0], found[-1] + 1)
    course = [np.interp(span, found, ndimage.median_filter(axis, 5, mode="nearest")) for axis in np.transpose(centres)]
    rows, columns = np.indices(tube.mask.shape[1:])
    field = np.minimum(tube.field, np.float32(-0.5))
    bridged = 0
    for index, row, column in zip(span, *course, strict=True):
        distance_mm = np.hypot((rows - row) * y_mm, (columns - column) * x_mm)
        pieces, count = ndimage.label(tube.mask[index])
        nearest = int(pieces.flat[np.where(pieces > 0, distance_mm, np.inf).argmin()]) if count else 0
        own = (pieces == nearest) & (pieces > 0)
        if own.any() and distance_mm[own].min() > _FARTHEST_FROM_COURSE_MM:
            own[:] = False
        field[index] = np.where(tube.mask[index] & ~own, -SURE, tube.field[index])
        if own.sum() < least_voxels:
            field[index] = np.maximum(field[index], (least_radius_mm - distance_mm).clip(-SURE, SURE))
            bridged += own.sum() < least_voxels / 2
    note = Note(None, NoteKind.INTERPOLATED, f"interpolated over {bridged * z_mm:.0f} mm where the network lost it")
    whole = replace(tube, field=field, notes=(*tube.notes, *[note] * int(bridged * z_mm >= _GAP_WORTH_A_NOTE_MM)))
    dropped_ml = np.count_nonzero(tube.mask & ~whole.mask, axis=(1, 2)) * tube.grid.voxel_ml
    if dropped_ml.sum() > _SIZEABLE_ML:
        return _with_a_piece_dropped(whole, dropped_ml.sum(), tube.grid.heights_mm[dropped_ml > 0])
    return whole
