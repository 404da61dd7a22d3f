"""Agatston's score of the calcium that lies along the fitted coronary arteries, on the scan's own voxels."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.spatial import KDTree

from contournode.agatston import ARTERIES, LEFT_MAIN, CalciumCaution, CalciumScore, NoCalciumScore
from contournode.anatomy.structures import AORTA, CHAMBERS
from contournode.geometry.grids import Floats, SliceStack, box_around, padded
from contournode.pipeline.pieces import Pieces
from contournode.pipeline.region import IN_SLICE, TOUCHING, Region
from contournode.pipeline.shapes.coronaries import Tube
from contournode.pipeline.shapes.fields import surface_mm

_WEIGHT_STEPS_HU = (130, 200, 300, 400)
_CALCIUM_HU = _WEIGHT_STEPS_HU[0]
_LEAST_AREA_MM2 = 1
_STANDARD_PITCH_MM, _THICK_MM = 3, 3.3

_BLOOD_POOLS = (AORTA, "Atrium_L", "A_Pulmonary")
_ENHANCED_BLOOD_HU = 80
_MOST_BLOOD_OVER_THRESHOLD = 0.02  # of its voxels
_NOISE_DEVIATIONS = 4.5  # a small lesion must rise this far above the flesh around it
_NOISE_REACH_MM, _NOISE_PIXELS, _FAT_HU = (12, 12, 3), 3, -40
_MEDIAN_STEP_IN_DEVIATIONS = 0.954  # between two samples of normal noise
_NEVER_NOISE_MM3 = 30

_ON_THE_COURSE_MM = 4  # the tube's radius and its usual error
_BESIDE_THE_COURSE_MM = 14  # the first part of a branch, or an artery that the tube misses
_BONE_REACH_MM = 28  # what goes on this far from every artery is bone or pericardium
_ABOVE_THE_HEART_MM = 30  # from the left main, where the heart's outline may have ended
_AORTIC_WALL_MM, _AORTIC_BLOOM_MM = 2.5, 5
_METAL_HU, _STREAK_MM = 2000, 5


@dataclass(frozen=True)
class _Lesion:
    indices: NDArray[np.intp]  # (voxels, 3)
    points_mm: Floats
    hu: NDArray[np.int16]


def score_calcium(hu: NDArray[np.int16], stack: SliceStack, shapes: Mapping[str, Region | Tube]) -> CalciumScore:
    """`shapes` are the models' own, before any adjustment, so that no template changes the score."""
    tubes = {name: shape for name in ARTERIES if isinstance(shape := shapes.get(name), Tube)}
    regions = {name: shape for name, shape in shapes.items() if isinstance(shape, Region)}
    if len(tubes) < len(ARTERIES) or "Heart" not in regions:
        return CalciumScore(reason=NoCalciumScore.NO_CORONARIES)
    pools = [_blood_hu(regions[name], hu, stack) for name in _BLOOD_POOLS if name in regions]
    if max(np.median(pool) for pool in pools) > _ENHANCED_BLOOD_HU:
        return CalciumScore(reason=NoCalciumScore.CONTRAST)
    # The quietest pool, since another may hold a lead or a calcified valve.
    if min(np.mean(pool >= _CALCIUM_HU) for pool in pools) > _MOST_BLOOD_OVER_THRESHOLD:
        return CalciumScore(reason=NoCalciumScore.NOISE)

    courses_mm = np.vstack([tube.centreline_mm for tube in tubes.values()])
    artery_at = np.repeat(range(len(tubes)), [len(tube.centreline_mm) for tube in tubes.values()])
    courses, aorta = KDTree(courses_mm), KDTree(surface_mm(regions[AORTA]))
    lesions = list(_lesions_near(courses, hu, stack))
    metal_mm = np.vstack([np.empty((0, 3)), *(lesion.points_mm[lesion.hu >= _METAL_HU] for lesion in lesions)])
    metal, pitch_mm = KDTree(metal_mm), float(np.median(stack.thicknesses_mm))
    scores, cautions = np.zeros(len(tubes)), [CalciumCaution.THICK_SLICES] * (pitch_mm > _THICK_MM)
    if len(metal_mm) and np.min(courses.query(metal_mm)[0]) < _BESIDE_THE_COURSE_MM:
        cautions.append(CalciumCaution.METAL)
    for whole in lesions:
        if (
            _is_noise(whole, hu, stack)
            or np.min(metal.query(whole.points_mm, distance_upper_bound=_STREAK_MM)[0]) < np.inf
        ):
            continue
        for lesion in _outside_the_aorta(whole, regions[AORTA], aorta):
            from_course_mm, nearest = map(np.asarray, courses.query(lesion.points_mm))
            if _is_coronary(lesion, from_course_mm, regions, tubes[LEFT_MAIN]):
                scores += np.bincount(artery_at[nearest], _voxel_scores(lesion, stack), len(tubes))
    return CalciumScore(dict(zip(tubes, scores.round(1).tolist(), strict=True)), cautions=tuple(cautions))


def _blood_hu(pool: Region, hu: NDArray[np.int16], stack: SliceStack) -> NDArray[np.int16]:
    """The scan's own voxels, since interpolation would hide their noise."""
    core = ndimage.binary_erosion(pool.mask, IN_SLICE, 3)
    points_mm = pool.grid.to_patient(np.argwhere(core if core.any() else pool.mask))
    indices = stack.to_index(points_mm).round().astype(int).clip(0, np.array(hu.shape) - 1)
    return np.asarray(hu[tuple(indices.T)])


def _lesions_near(courses: KDTree, hu: NDArray[np.int16], stack: SliceStack) -> Iterator[_Lesion]:
    """The dense pieces that come near an artery."""
    box = box_around(stack, padded(courses.data, _BONE_REACH_MM + 2))
    dense = Pieces(hu[box] >= _CALCIUM_HU, TOUCHING)
    pieces, indices = dense.owners, dense.indices + [axis.start for axis in box]
    points_mm = stack.to_patient(indices)
    is_near = courses.query(points_mm, distance_upper_bound=_BESIDE_THE_COURSE_MM)[0] < np.inf
    wanted = np.isin(pieces, pieces[is_near])
    indices, points_mm = indices[wanted], points_mm[wanted]
    for (own,) in ndimage.value_indices(pieces[wanted]).values() if wanted.any() else ():
        yield _Lesion(indices[own], points_mm[own], hu[tuple(indices[own].T)])


def _is_noise(lesion: _Lesion, hu: NDArray[np.int16], stack: SliceStack) -> bool:
    """Noise is judged beside the lesion, since it grows towards the diaphragm."""
    if stack.thicknesses_mm[lesion.indices[:, 0]].sum() * np.prod(stack.pixel_spacing_mm) >= _NEVER_NOISE_MM3:
        return False
    around = hu[box_around(stack, padded(lesion.points_mm, _NOISE_REACH_MM))]
    # Differences leave out the anatomy. They are taken a few pixels apart, since a kernel ties neighbours together.
    steps_hu = np.abs(around[..., _NOISE_PIXELS:].astype(int) - around[..., :-_NOISE_PIXELS])
    is_flesh = (around[..., _NOISE_PIXELS:] > _FAT_HU) & (around[..., :-_NOISE_PIXELS] > _FAT_HU)
    if not is_flesh.any():
        return False
    deviation_hu = np.median(steps_hu[is_flesh]) / _MEDIAN_STEP_IN_DEVIATIONS
    return bool(lesion.hu.max() < np.median(around[around > _FAT_HU]) + _NOISE_DEVIATIONS * deviation_hu)


def _outside_the_aorta(lesion: _Lesion, aorta: Region, surface: KDTree) -> Iterator[_Lesion]:
    """A plaque may run from the aortic root into an artery, whose part then counts."""
    from_wall_mm = surface.query(lesion.points_mm, distance_upper_bound=2 * _AORTIC_BLOOM_MM)[0]
    from_aorta_mm = np.where(_inside(aorta, lesion.points_mm), 0, from_wall_mm)
    is_outside = from_aorta_mm > _AORTIC_WALL_MM
    if is_outside.all():
        yield lesion
    elif is_outside.any():
        pieces = np.zeros(len(is_outside), int)
        pieces[is_outside] = _pieces_of(lesion.indices[is_outside], TOUCHING)
        for number in np.unique(pieces[from_aorta_mm > _AORTIC_BLOOM_MM]):
            own = pieces == number
            yield _Lesion(lesion.indices[own], lesion.points_mm[own], lesion.hu[own])


def _is_coronary(lesion: _Lesion, from_course_mm: Floats, regions: Mapping[str, Region], left_main: Tube) -> bool:
    """Off the course it must lie in the fat between the chambers, which hold the valves, and the pericardium."""
    usual_mm = np.median(from_course_mm)
    if from_course_mm.max() > _BONE_REACH_MM or usual_mm > _BESIDE_THE_COURSE_MM:
        return False
    if usual_mm <= _ON_THE_COURSE_MM:
        return True
    in_blood = [_inside(regions[name], lesion.points_mm) for name in (*CHAMBERS, "A_Pulmonary") if name in regions]
    by_left_main = np.linalg.norm(lesion.points_mm - left_main.centreline_mm[-1], axis=1) < _ABOVE_THE_HEART_MM
    in_fat = (_inside(regions["Heart"], lesion.points_mm) | by_left_main) & ~np.any(in_blood, axis=0)
    return bool(in_fat.mean() > 0.5)


def _voxel_scores(lesion: _Lesion, stack: SliceStack) -> Floats:
    """Each patch of a slice scores its area, weighted by its own peak, in proportion to the slice's share of 3 mm."""
    patches = _pieces_of(lesion.indices, TOUCHING & (np.arange(3) == 1)[:, None, None])
    peaks_hu = np.zeros(patches.max() + 1, np.int16)
    np.maximum.at(peaks_hu, patches, lesion.hu)
    pixel_mm2 = np.prod(stack.pixel_spacing_mm)
    weights = np.digitize(peaks_hu, _WEIGHT_STEPS_HU) * (np.bincount(patches) * pixel_mm2 >= _LEAST_AREA_MM2)
    return np.asarray(weights[patches] * pixel_mm2 * stack.thicknesses_mm[lesion.indices[:, 0]] / _STANDARD_PITCH_MM)


def _pieces_of(indices: NDArray[np.intp], neighbours: NDArray[np.bool_]) -> NDArray[np.int32]:
    """For each voxel, the number of its connected piece, from 1."""
    local = tuple((indices - indices.min(axis=0)).T)
    mask = np.zeros(np.ptp(indices, axis=0) + 1, bool)
    mask[local] = True
    return np.asarray(ndimage.label(mask, neighbours)[0][local])


def _inside(region: Region, points_mm: Floats) -> NDArray[np.bool_]:
    return np.asarray(ndimage.map_coordinates(region.field, region.grid.to_index(points_mm).T, order=1, cval=-1) > 0)
