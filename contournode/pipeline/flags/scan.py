"""Ways in which a scan is unlike those that the bundled models learned from."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import shapely
from scipy.spatial import KDTree

from contournode.geometry.contours import Contour
from contournode.geometry.grids import Floats, SliceStack
from contournode.geometry.volume import Volume
from contournode.pipeline.cropping import past_the_circle_mm
from contournode.pipeline.flags.wording import flag_slices, slices_between
from contournode.pipeline.locate import LUNGS
from contournode.pipeline.pieces import Pieces
from contournode.pipeline.position import AERATED_HU
from contournode.pipeline.region import TOUCHING, Region
from contournode.pipeline.samples import hu_at, sample_voxels
from contournode.results import Flag, FlagKind

_THICKEST_SLICE_MM = 4.0
_METAL_HU = 2800  # above any bone, and below the 3071 at which a 12-bit scan saturates
_LEAST_METAL_ML = 0.2  # a few clips or seeds hold less
_ENHANCED_HU = 100  # in a fifth of the heart
_DENSEST_CONTRAST_HU = 8000
_MOST_CONTRAST_ML = 10  # in one piece
_PORT_MM = 12  # under the skin
_SPINE_MM = 25  # from the canal
_MOST_NOISE_HU = 45
_LEFT_SHARE_OF_AIR = (0.32, 0.62)
_MOST_LUNG_DIFFERENCE_HU = 130
_LEAST_CUT_SKIN_MM = 40
_EDGE_MM = 3.0  # the body is traced on 2 mm pixels


def flag_scan(
    image: Volume, stack: SliceStack, organs: Mapping[str, Region], body: Sequence[Contour], thorax_mm: Floats
) -> list[Flag]:
    """Only the slices that hold lung count: dental fillings and a cut elbow harm no contour here."""
    lungs_mm = np.vstack([organs[name].grid.corners_mm() for name in LUNGS if name in organs] or [thorax_mm])
    chest = slices_between(stack, lungs_mm.mean(axis=0), lungs_mm[:, 2])
    outline = [contour for contour in body if contour.slice_index in chest]
    return [
        *_thick_slices(stack, chest),
        *_metal(image, stack, organs, outline),
        *_noise(image, stack, organs),
        *_collapsed_lung(image, stack, organs),
        *_cut_body(stack, outline),
    ]


def _thick_slices(stack: SliceStack, chest: range) -> Iterator[Flag]:
    pitches_mm = np.diff(stack.positions_mm)[chest.start : chest.stop - 1]
    thick = np.flatnonzero(pitches_mm > _THICKEST_SLICE_MM + 0.01)
    if len(thick):
        finding = f"The slices are up to {pitches_mm.max():.3g} mm apart, and the models do best at 3 mm or less"
        where = chest.start + np.union1d(thick, thick + 1)
        yield flag_slices(None, FlagKind.THICK_SLICES, finding, stack, where if len(thick) < len(pitches_mm) else ())


def _metal(
    image: Volume, stack: SliceStack, organs: Mapping[str, Region], outline: Sequence[Contour]
) -> Iterator[Flag]:
    lattice = image.lattice
    assert isinstance(lattice, SliceStack)
    planes = np.flatnonzero(image.values[0].amax((1, 2)).cpu().numpy() >= _METAL_HU)
    if not len(planes):
        return
    saturated = Pieces(image.values[0, planes[0] : planes[-1] + 1].cpu().numpy() >= _METAL_HU, TOUCHING)
    pieces, voxels = saturated.owners, saturated.indices + np.array([planes[0], 0, 0])
    points_mm = lattice.to_patient(voxels)
    indices = stack.to_index(points_mm)
    slices, depth_mm = indices[:, 0].round().astype(int).clip(0, stack.shape[0] - 1), _depth_mm(indices, stack, outline)
    voxel_ml = np.prod(lattice.pixel_spacing_mm) * lattice.thicknesses_mm[voxels[:, 0]] / 1000
    is_metal = depth_mm > 0
    if "Heart" in organs and np.percentile(hu_at(image, sample_voxels(image, organs["Heart"])), 80) > _ENHANCED_HU:
        # Undiluted contrast is as dense as metal, but only in the veins from an arm to the heart.
        is_apart = (points_mm[:, 2] < organs["Heart"].centre_mm[2]) | (hu_at(image, voxels) > _DENSEST_CONTRAST_HU)
        is_apart |= is_metal & (depth_mm < _PORT_MM) & (past_the_circle_mm(indices[:, 1:], stack) < -2 * _PORT_MM)
        if cord := organs.get("SpinalCord"):
            is_apart |= KDTree(cord.points_mm).query(points_mm, distance_upper_bound=_SPINE_MM)[0] < np.inf
        piece_ml = np.bincount(pieces, voxel_ml)
        is_implant = (np.bincount(pieces, voxel_ml * is_apart) > 0.2 * piece_ml) | (piece_ml > _MOST_CONTRAST_ML)
        is_metal &= is_implant[pieces]
    slice_ml = np.bincount(slices, voxel_ml * is_metal)
    if slice_ml.sum() >= _LEAST_METAL_ML:
        finding = f"The chest holds {slice_ml.sum():.1f} ml of metal, which streaks the image"
        found = np.flatnonzero(slice_ml >= slice_ml.max() / 10)
        # Thin slices were averaged in groups, and each group's metal was booked to one of them.
        spread = stack.shape[0] // lattice.shape[0] // 2
        where = (found[:, None] + np.arange(-spread, spread + 1)).clip(0, stack.shape[0] - 1)
        yield flag_slices(None, FlagKind.METAL, finding, stack, where)


def _depth_mm(indices: Floats, stack: SliceStack, outline: Sequence[Contour]) -> Floats:
    """How far under the skin each point lies on its slice; zero outside it."""
    depth_mm, in_plane_mm = np.zeros(len(indices)), indices[:, 1:] * stack.pixel_spacing_mm
    slices = indices[:, 0].round()
    for contour in outline:
        if len(own := np.flatnonzero(slices == contour.slice_index)):
            skin = shapely.Polygon(contour.points * stack.pixel_spacing_mm)
            own = own[shapely.contains_xy(skin, in_plane_mm[own])]
            depth_mm[own] = shapely.distance(skin.exterior, shapely.points(in_plane_mm[own]))
    return depth_mm


def _noise_hu(image: Volume, heart: Region) -> float:
    """The standard deviation in the heart, from the differences between pixels that are too far apart to share it."""
    indices = sample_voxels(image, heart)
    steps = hu_at(image, indices) - hu_at(image, indices + np.array([0, 0, 2]))
    return float(np.median(np.abs(steps)) / 0.6745 / np.sqrt(2))


def _noise(image: Volume, stack: SliceStack, organs: Mapping[str, Region]) -> Iterator[Flag]:
    if "Heart" in organs and (noise := _noise_hu(image, organs["Heart"])) > _MOST_NOISE_HU:
        yield flag_slices(None, FlagKind.NOISE, f"The image is unusually noisy, at {noise:.0f} HU in the heart", stack)


def _aeration(image: Volume, lung: Region | None) -> tuple[float, float]:
    """The lung's aerated volume in ml, and its median HU."""
    if lung is None:
        return 0.0, np.nan
    hu = hu_at(image, sample_voxels(image, lung))
    return float(np.mean(hu < AERATED_HU) * lung.volume_ml), float(np.median(hu))


def _collapsed_lung(image: Volume, stack: SliceStack, organs: Mapping[str, Region]) -> Iterator[Flag]:
    (left_ml, left_hu), (right_ml, right_hu) = (_aeration(image, organs.get(name)) for name in LUNGS)
    if not left_ml + right_ml:
        return
    left_share = left_ml / (left_ml + right_ml)
    if not _LEFT_SHARE_OF_AIR[0] <= left_share <= _LEFT_SHARE_OF_AIR[1]:
        side, share = ("left", left_share) if left_share < 0.5 else ("right", 1 - left_share)
        finding = f"The {side} lung has only {share:.0%} of the aerated volume, as after collapse, effusion or surgery"
    elif abs(left_hu - right_hu) > _MOST_LUNG_DIFFERENCE_HU:
        finding = f"The lungs differ in density by {abs(left_hu - right_hu):.0f} HU, as with collapse or a pneumothorax"
    else:
        return
    finding += ". That lung may be incomplete, and the heart may spread into it"
    left, right = (_areas_by_slice(stack, organs.get(name)) for name in LUNGS)
    apart = np.abs(left - right)
    yield flag_slices(None, FlagKind.COLLAPSED_LUNG, finding, stack, np.flatnonzero(apart >= 0.7 * apart.max()))


def _areas_by_slice(stack: SliceStack, lung: Region | None) -> Floats:
    if lung is None:
        return np.zeros(stack.shape[0])
    slices_mm = stack.to_patient([(index, stack.rows / 2, stack.columns / 2) for index in range(stack.shape[0])])
    return np.asarray(np.interp(slices_mm[:, 2], lung.grid.heights_mm, lung.mask.sum(axis=(1, 2)), left=0, right=0))


def _cut_body(stack: SliceStack, outline: Sequence[Contour]) -> Iterator[Flag]:
    """Skin that runs along the image's edge, or along the circle to which most scanners reconstruct."""
    pixel_mm = np.array(stack.pixel_spacing_mm)
    half_mm = pixel_mm * stack.shape[1:] / 2
    at_edge_mm, at_circle_mm, is_round = np.zeros(stack.shape[0]), np.zeros(stack.shape[0]), True
    for contour in outline:
        starts_mm = (contour.points + 0.5) * pixel_mm - half_mm
        steps_mm = np.roll(starts_mm, -1, axis=0) - starts_mm
        middles_mm, lengths_mm = starts_mm + steps_mm / 2, np.hypot(*steps_mm.T)
        past_circle_mm = past_the_circle_mm((contour.points + np.roll(contour.points, -1, axis=0)) / 2, stack)
        is_round &= past_circle_mm.max() < _EDGE_MM
        at_circle_mm[contour.slice_index] += lengths_mm[past_circle_mm > -_EDGE_MM].sum()
        at_edge_mm[contour.slice_index] += lengths_mm[(half_mm - np.abs(middles_mm)).min(axis=1) < _EDGE_MM].sum()
    cut = np.flatnonzero(np.maximum(at_edge_mm, at_circle_mm * is_round) >= _LEAST_CUT_SKIN_MM)
    if len(cut):
        finding = "The field of view cuts through the patient, so the body's outline is not the skin there"
        yield flag_slices(None, FlagKind.FIELD_OF_VIEW, finding, stack, cut)
