"""Bringing one thorax onto another, with SimpleITK."""

import numpy as np
import SimpleITK
from numpy.typing import NDArray
from scipy import ndimage

from contournode.anatomy.structures import AIR_HU
from contournode.errors import UnsafeScanError
from contournode.geometry.grids import Grid, Triple
from contournode.geometry.volume import Volume

SPACING_MM = (4.0, 4.0, 4.0)
OUTSIDE_HU = -2000
_LUNG_HU = -400
_GREY_BY_HU = ((-1000, -200, 200, 600), (0, 300, 800, 1000))  # stretches soft tissue, where the mediastinum is
_LEVELS = ((4, 60), (2, 80), (1, 25))  # the shrink factor and the iterations
_FIELD_SMOOTHING_VOXELS = 0.9
_RANKING_SHRINK = 2


def to_itk(values: NDArray[np.generic], grid: Grid) -> SimpleITK.Image:
    image = SimpleITK.GetImageFromArray(values)
    image.SetOrigin(grid.origin_mm)
    image.SetSpacing(grid.spacing_mm[::-1])
    return image


def coarse_hu(image: Volume, grid: Grid) -> NDArray[np.int16]:
    """The mean of eight samples in each voxel, and OUTSIDE_HU past the scan."""
    z, y, x = (spacing / 2 for spacing in grid.spacing_mm)
    slices, rows, columns = grid.shape
    fine = Grid.centred(grid.corners_mm().mean(axis=0), (z, y, x), (2 * slices, 2 * rows, 2 * columns))
    samples = image.resample(fine, outside=np.nan)[0].clamp(min=AIR_HU).reshape(slices, 2, rows, 2, columns, 2)
    return samples.nanmean(dim=(1, 3, 5)).nan_to_num(OUTSIDE_HU).short().cpu().numpy()


def lung_moments_mm(image: Volume) -> tuple[Triple, Triple]:
    """The centre and the standard deviation, along x, y and z, of the air that the body encloses."""
    grid = Grid.covering(image.lattice.corners_mm(), SPACING_MM)
    tissue = image.resample(grid, outside=AIR_HU)[0].cpu().numpy() > _LUNG_HU
    # Opening drops the shell of the couch, which encloses air too.
    bodies = [ndimage.binary_opening(ndimage.binary_fill_holes(plane), iterations=2) for plane in tissue]
    enclosed = ndimage.binary_opening(np.array(bodies) & ~tissue)
    pieces, count = ndimage.label(enclosed)
    if not count:
        raise UnsafeScanError("No lung was found by which to align the atlases; use a CT of the whole chest.")
    sizes = np.bincount(pieces[enclosed])
    points_mm = grid.to_patient(np.argwhere((sizes >= 0.2 * sizes.max())[pieces]))
    return tuple(points_mm.mean(axis=0).tolist()), tuple(points_mm.std(axis=0).tolist())


def moment_affine(fixed: tuple[Triple, Triple], moving: tuple[Triple, Triple]) -> SimpleITK.AffineTransform:
    """The shift and stretch that take the fixed scan's lungs onto the moving one's."""
    stretch = np.clip(np.divide(moving[1], fixed[1]), 0.7, 1.4)
    shift_mm = np.subtract(moving[0], fixed[0])
    return SimpleITK.AffineTransform(np.diag(stretch).ravel().tolist(), shift_mm.tolist(), fixed[0])


def likeness(fixed: SimpleITK.Image, moving: SimpleITK.Image, affine: SimpleITK.Transform) -> float:
    """The correlation of the two where both were scanned."""
    ours, theirs = _greys(SimpleITK.Shrink(fixed, [_RANKING_SHRINK] * 3), moving, affine)
    shared = ~np.isnan(ours + theirs)
    return float(np.corrcoef(ours[shared], theirs[shared])[0, 1]) if shared.mean() > 0.1 else -1.0


def deform(fixed: SimpleITK.Image, moving: SimpleITK.Image, affine: SimpleITK.Transform) -> SimpleITK.Transform:
    """Symmetric-forces demons, coarse to fine. The result maps points of the fixed scan into the moving one."""
    ours, theirs = _greys(fixed, moving, affine)
    # Where only one was scanned it stands for both, so that the end of a scan pulls on nothing.
    filled = np.where(np.isnan(ours), theirs, ours), np.where(np.isnan(theirs), ours, theirs)
    images = [SimpleITK.GetImageFromArray(np.nan_to_num(values)) for values in filled]
    for image in images:
        image.CopyInformation(fixed)
    field = SimpleITK.TransformToDisplacementField(SimpleITK.Transform(), size=(1, 1, 1))
    for shrink, iterations in _LEVELS:
        target, source = (SimpleITK.BinShrink(image, [shrink] * 3) for image in images)
        demons = SimpleITK.FastSymmetricForcesDemonsRegistrationFilter()
        demons.SetNumberOfIterations(iterations)
        demons.SetStandardDeviations(_FIELD_SMOOTHING_VOXELS)
        field = demons.Execute(target, source, SimpleITK.Resample(field, target, useNearestNeighborExtrapolator=True))
    return SimpleITK.CompositeTransform([affine, SimpleITK.DisplacementFieldTransform(field)])


def _greys(fixed: SimpleITK.Image, moving: SimpleITK.Image, affine: SimpleITK.Transform) -> list[NDArray[np.float32]]:
    """Both on the fixed one's voxels, with NaN where they were not scanned."""
    moved = SimpleITK.Resample(moving, fixed, affine, SimpleITK.sitkLinear, OUTSIDE_HU)
    volumes = map(SimpleITK.GetArrayFromImage, (fixed, moved))
    return [np.where(hu < AIR_HU, np.nan, np.interp(hu, *_GREY_BY_HU)).astype(np.float32) for hu in volumes]
