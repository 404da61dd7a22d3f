"""Taking a tumour or a collapsed lobe out of the heart or the liver, which it resembles. Each cut is flagged."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from contournode.geometry.grids import Floats, Grid, box_around
from contournode.geometry.volume import Volume
from contournode.pipeline.pieces import Pieces
from contournode.pipeline.region import SURE, TOUCHING, Region, dilated
from contournode.pipeline.shapes.fields import distances_mm, voxels_mm
from contournode.results import FlagKind

_COARSE_MM = (3, 3, 3)
_FAT_HU = 0  # and below
_PERICARDIUM_MM = 6  # from a chamber or a great vessel
_FAR_MM, _MOST_FAR_ML = 12, 2  # healthy hearts have under half a millilitre of soft tissue so far out
_ONE_SIDED = 0.5  # the length of the mean direction from the heart's middle; an effusion lies all around
_RIGHT_LOBE_MM = 110  # from the liver's right edge; the left lobe would widen it abruptly
_DEEPEST_WAIST_MM = 6  # most of a 4DCT's breathing artefacts give less
_TALLEST_ARTEFACT_MM = 35  # the rest show the dome twice, and the upper one is liver too


def heart_without_spill(heart: Region, parts: Sequence[Region], image: Volume) -> Region:
    """All that lies in a heart far from its chambers and great vessels is fat, so soft tissue there is not heart."""
    grid = Grid.covering(heart.grid.corners_mm(), _COARSE_MM)
    in_parts = np.zeros(grid.shape, bool)
    for part in parts:
        box = box_around(grid, part.grid.corners_mm())
        in_parts[box] |= part.field_on(grid, box) > 0
    from_parts_mm = distances_mm(in_parts, grid, _FAR_MM)
    outer = (heart.field_on(grid) > 0) & (from_parts_mm > _PERICARDIUM_MM)
    hu = ndimage.uniform_filter(image.resample(grid, outside=0)[0].cpu().numpy(), (1, 3, 3))
    lumps = Pieces(outer & (hu > _FAT_HU))
    is_spill = lumps.sizes_within(from_parts_mm > _FAR_MM) * grid.voxel_ml > _MOST_FAR_ML
    if not is_spill.any():
        return heart
    spill, numbers = lumps.painted(is_spill), lumps.painted(np.arange(lumps.count + 1))
    points_mm = voxels_mm(spill, grid)
    if any(_surrounds(voxels_mm(numbers == n, grid), heart.centre_mm) for n in np.flatnonzero(is_spill)):
        finding = "It holds fluid or soft tissue all around its chambers, as with a pericardial effusion"
        return heart.flagged(FlagKind.SPREAD, finding, points_mm[:, 2])
    # The lump's rim is blurred with the lung or fat beside it, and would be left as a shell.
    taken = (
        dilated(spill, 2, 2) & (from_parts_mm > _PERICARDIUM_MM) & (dilated(spill, 1, 1) | (from_parts_mm > _FAR_MM))
    )
    cut = Region(ndimage.gaussian_filter(np.where(taken, SURE, -SURE).astype(np.float32), 0.8), grid)
    rest = replace(heart, field=np.minimum(heart.field, -cut.field_on(heart.grid))).main_pieces(least_share=1)
    return _flagged(rest, heart, "beside it", points_mm[:, 2])


def liver_without_spill(liver: Region) -> Region:
    """A dome is convex, so the radius of its sections is a concave function of height. A waist is where it ends."""
    lobe = np.flatnonzero(liver.mask.any(axis=(0, 1)))[0] + round(_RIGHT_LOBE_MM / liver.grid.spacing_mm[2])
    areas_mm2 = np.count_nonzero(liver.mask[:, :, :lobe], axis=(1, 2)) * np.prod(liver.grid.spacing_mm[1:])
    present = np.flatnonzero(areas_mm2)
    # Of two swellings, the lower is the liver, even if the upper is a little wider.
    widest = np.flatnonzero(areas_mm2 >= 0.6 * areas_mm2.max())[0]
    radii_mm = np.sqrt(areas_mm2[widest : present[-1] + 1] / np.pi)
    waist_mm = _concave_hull(radii_mm) - radii_mm
    if waist_mm.max() <= _DEEPEST_WAIST_MM:
        return liver
    cut = widest + np.flatnonzero(waist_mm >= 0.9 * waist_mm.max())[0] + 1
    pieces, _ = ndimage.label(liver.mask[cut:], TOUCHING)
    taken: NDArray[np.bool_] = np.zeros_like(liver.mask)
    taken[cut:] = liver.mask[cut:] & np.isin(pieces, pieces[:, :, :lobe])
    if (rest := liver.keeping(~taken)) is None:
        return liver
    z_mm = liver.grid.heights_mm[taken.any(axis=(1, 2))]
    if len(z_mm) * liver.grid.spacing_mm[0] <= _TALLEST_ARTEFACT_MM:
        finding = "Its dome has a waist, as from breathing during the scan or from a small tumour that it takes in"
        return liver.flagged(FlagKind.SPREAD, finding, z_mm) if len(z_mm) else liver
    return _flagged(rest, liver, "above its dome", z_mm)


def _concave_hull(values: Floats) -> Floats:
    hull = values.copy()
    for first, last in combinations(range(len(values)), 2):
        chord = values[first] + (values[last] - values[first]) * np.arange(last - first) / (last - first)
        hull[first:last] = np.maximum(hull[first:last], chord)
    return hull


def _surrounds(points_mm: Floats, centre_mm: Floats) -> bool:
    offsets_mm = points_mm - centre_mm
    ways = offsets_mm / np.linalg.norm(offsets_mm, axis=1, keepdims=True).clip(min=1)
    return bool(np.linalg.norm(ways.mean(axis=0)) < _ONE_SIDED)


def _flagged(rest: Region, drawn: Region, where: str, z_mm: Floats) -> Region:
    finding = (
        f"The network also drew {drawn.volume_ml - rest.volume_ml:.0f} ml {where}, "
        "which looks like other tissue, such as tumour or collapsed lung, and was left out"
    )
    return rest.flagged(FlagKind.SPREAD, finding, z_mm)
