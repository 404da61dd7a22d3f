"""Which way a chest lies, from its lungs and bones alone, so that the answer holds for any model.

The couch and the lungs' density say only where the floor is: a prone patient entered as supine has both as usual.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage
from torch import Tensor

from contournode.anatomy.structures import AIR_HU
from contournode.geometry.grids import Floats, Grid
from contournode.geometry.slabs import shared_out
from contournode.geometry.volume import Volume, pixels_averaged
from contournode.pipeline.pieces import Mask, Pieces
from contournode.pipeline.region import bounding_box, dilated, eroded

AERATED_HU = -400

_VOXEL_MM = 4
_VOXEL_ML = _VOXEL_MM**3 / 1000
_FLESH_HU = -200
_DARKEST_LUNG_HU = -950  # on average; gas in the bowel is darker
_LEAST_SECTION_VOXELS = 90  # more than a trachea's
_LEAST_SLICES = 8
_LEAST_RIB_SHARE = 0.004  # of the lungs' volume
_RIVAL_SHARE = 0.75  # of the spine's bone, from which another place might be the spine
_BESIDE_SPINE_VOXELS = 12
_SURE_OF_THE_HEAD = 0.15
_WHOLE_LUNG_MM = 150
_LEAST_SHARE_OF_AIR = 0.35

Image = NDArray[np.float32]


@dataclass(frozen=True)
class PatientPosition:
    """How a patient lies, against what the scan's header says."""

    quarter_turns: int = 0  # about the long axis, that bring the spine to the back
    is_feet_first: bool = False
    is_mirrored: bool = False

    def righted(self, values: Tensor) -> Tensor:
        """Turn (..., z, y, x) values of a grid to agree with the header."""
        flipped = [-3] * self.is_feet_first + [-1] * (self.is_feet_first != self.is_mirrored)
        return values.rot90(self.quarter_turns, (-2, -1)).flip(flipped)

    @property
    def fault(self) -> str:
        if self.is_mirrored:
            return (
                "The heart lies on the right, as in a mirrored scan or in reversed anatomy, which no model here knows"
            )
        true, entered = (["feet first"], ["head first"]) if self.is_feet_first else ([], [])
        if self.quarter_turns:
            side = "left" if (self.quarter_turns == 1) != self.is_feet_first else "right"
            true.append("prone" if self.quarter_turns == 2 else f"on the {side} side")
            entered.append("supine")
        return f"The anatomy is turned, as when a patient who lies {' '.join(true)} is entered as {' '.join(entered)}"


AS_STATED = PatientPosition()
POSITIONS = tuple(PatientPosition(turns, is_feet_first) for turns, is_feet_first in product(range(4), (False, True)))


@dataclass(frozen=True)
class PositionEstimate:
    """Of the lungs that lie within ribs."""

    lung_ml: float = 0
    positions: tuple[PatientPosition, ...] = POSITIONS  # those that the image allows, the likeliest first


def estimate_position(image: Volume) -> PositionEstimate:
    hu = averaged(image).values[0].cpu().numpy()
    lungs = _lungs(hu)
    lungs[lungs.sum(axis=(1, 2)) < _LEAST_SECTION_VOXELS] = False
    slices, box = np.flatnonzero(lungs.any(axis=(1, 2))), bounding_box(lungs, margin=12)
    if box is None or len(slices) < _LEAST_SLICES:
        return PositionEstimate()
    chest = np.s_[slices[0] : slices[-1] + 1]
    body_centre = ndimage.center_of_mass(((hu[chest] > _FLESH_HU) | lungs[chest]).sum(axis=0))
    hu, lungs = hu[chest, box[1], box[2]], lungs[chest, box[1], box[2]]
    bone = _thin_bone(hu)
    if np.count_nonzero((bone > 40) & dilated(lungs, 3)) < _LEAST_RIB_SHARE * lungs.sum():
        return PositionEstimate()

    # A cut field of view moves the body's centre. An airless lung moves the lungs' out of the mediastinum.
    centres, middle = [np.subtract(body_centre, (box[1].start, box[2].start))], _middle(lungs)
    if lungs[:, round(middle[0]), round(middle[1])].mean() < 0.4:
        centres.insert(0, middle)
    spines: dict[int, Floats] = {}
    for spine, centre in product(_spines(bone, np.mean(centres, axis=0)), centres):
        back, left = spine - centre
        spines.setdefault(round(np.arctan2(-left, back) / (np.pi / 2)) % 4, spine)
    views = [_View.turned(turns, lungs, bone, spine) for turns, spine in spines.items()]
    slopes = [view.rib_slope() for view in views]
    positions = []
    for view, slope in zip(views, slopes, strict=True):
        if abs(slope) >= np.abs(slopes).max() / 2:  # seen from the wrong side, the ribs' slopes cancel
            positions += view.positions(slope)
    if sum(not position.is_mirrored for position in positions) > 1:  # the ribs do not bear one spine out
        positions += [position for position in POSITIONS if position not in positions]
    return PositionEstimate(float(lungs.sum() * _VOXEL_ML), tuple(positions))


def averaged(image: Volume) -> Volume:
    """The image as the network that locates the thorax sees it."""
    stack = image.lattice.as_stack() if isinstance(image.lattice, Grid) else image.lattice
    rows, columns = (
        int(np.clip(_VOXEL_MM // spacing, 1, size))
        for spacing, size in zip(stack.pixel_spacing_mm, stack.shape[1:], strict=True)
    )
    if rows * columns > 1:
        slabs = image.values[0].split(4)
        binned = torch.cat(shared_out(lambda slab: pixels_averaged(slab.clamp(AIR_HU, 1000), rows, columns), slabs))
        image = Volume(binned[None], stack.binned(rows, columns))
    grid = Grid.covering(image.lattice.corners_mm(), (_VOXEL_MM,) * 3)
    return Volume(image.resample(grid, outside=AIR_HU), grid)


def _lungs(hu: Image) -> Mask:
    """Air with flesh on all sides, or on three where the field of view cuts it. A mattress has a couch's thin shell."""
    flesh, walls = hu > _FLESH_HU, np.zeros(hu.shape, np.int8)
    for axis in (1, 2):
        before = torch.from_numpy(flesh).cumsum(axis, dtype=torch.int16).numpy()  # several times quicker than NumPy's
        walls += before >= 3
        walls += before <= np.take(before, [-1], axis) - 3
    air = (hu < AERATED_HU) & (walls >= 3)
    core = eroded(air) & (hu > _DARKEST_LUNG_HU - 25)
    pieces = Pieces(core)
    is_lung = (pieces.sizes * _VOXEL_ML > 30) & (pieces.sizes_within(walls == 4) > 0.3 * pieces.sizes)
    is_lung &= np.bincount(pieces.owners, hu[core], 1) > _DARKEST_LUNG_HU * pieces.sizes
    return dilated(pieces.painted(is_lung)) & air


def _thin_bone(hu: Image) -> Image:
    """The HU by which something under 16 mm wide stands out. Contrast fills wider spaces."""
    dense = hu.clip(30, 600)
    wide = np.pad(dense, ((0, 0), (3, 3), (3, 3)), mode="symmetric")
    for extreme, step in product((np.minimum, np.maximum), (1, 2)):  # an opening by 4 x 4 pixels
        wide = extreme(wide[:, step:], wide[:, :-step])
        wide = extreme(wide[:, :, step:], wide[:, :, :-step])
    return np.asarray((dense - wide - 40).clip(0, 210))


def _middle(lungs: Mask) -> Floats:
    """The (row, column) halfway between their edges."""
    air = lungs.sum(axis=0)
    shares = (np.cumsum(air.sum(axis=axis)) / air.sum() for axis in (1, 0))
    return np.array([np.searchsorted(share, [0.01, 0.99]).mean() for share in shares])


def _spines(bone: Image, centre: Floats) -> Floats:
    """The (row, column) of each place that might be the spine: a column of bone, nearer the middle than a shoulder."""
    from_centre_mm = _VOXEL_MM * np.linalg.norm(np.moveaxis(np.indices(bone.shape[1:]), 0, -1) - centre, axis=-1)
    amount = ndimage.gaussian_filter(bone.mean(axis=0), 4.5, mode="constant") * np.exp(-((from_centre_mm / 160) ** 2))
    is_peak = (amount == ndimage.maximum_filter(amount, 5)) & (amount >= _RIVAL_SHARE * amount.max())
    return np.argwhere(is_peak)[np.argsort(-amount[is_peak])].astype(float)


@dataclass(frozen=True)
class _View:
    """The chest with its spine turned to the back."""

    quarter_turns: int
    lungs: Mask
    bone: Image
    back: Floats  # of each pixel, from the lungs' middle
    left: Floats
    left_of_spine: Floats

    @classmethod
    def turned(cls, quarter_turns: int, lungs: Mask, bone: Image, spine: Floats) -> "_View":
        from_spine = np.indices(lungs.shape[1:]) - spine[:, None, None]
        left_of_spine = (from_spine[1], from_spine[0], -from_spine[1], -from_spine[0])[quarter_turns]
        lungs, bone = np.rot90(lungs, quarter_turns, (1, 2)), np.rot90(bone, quarter_turns, (1, 2))
        back, left = np.indices(lungs.shape[1:]) - _middle(lungs)[:, None, None]
        return cls(quarter_turns, lungs, bone, back, left, np.rot90(left_of_spine, quarter_turns))

    def positions(self, rib_slope: float) -> list[PatientPosition]:
        head_is_up = rib_slope + self._doming() + self._taper_mm() / 200
        likeliest = [
            PatientPosition(self.quarter_turns, head_is_up < 0),
            PatientPosition(self.quarter_turns, head_is_up >= 0),
        ]
        positions = likeliest[: 1 if abs(head_is_up) > _SURE_OF_THE_HEAD else 2]
        return positions + [PatientPosition(is_mirrored=True)] * (AS_STATED in positions and self._might_be_mirrored())

    def rib_slope(self) -> float:
        """From -1 to 1. Ribs fall towards the feet on their way round from the spine, which any few slices show."""
        up, back, left = np.array(np.gradient(ndimage.gaussian_filter(self.bone, 0.9)))
        onward = left * np.sign(self.left) * self.back - back * np.abs(self.left)
        onward /= np.hypot(self.back, self.left) + 1
        wall = dilated(self.lungs, 4, 4) & (np.abs(self.left_of_spine) > _BESIDE_SPINE_VOXELS)
        wall &= self.back > -0.7 * np.abs(self.left)  # the cartilages in front rise again
        up, onward = up[1:-1][wall[1:-1]], onward[1:-1][wall[1:-1]]
        return float(up @ onward / (np.linalg.norm(up) * np.linalg.norm(onward) + 1e-6))

    def _doming(self) -> float:
        """A lung's upper faces lie further out, under the ribs, than those that rest on the heart and the diaphragm."""
        seen = self.lungs.any(axis=0)
        outward = np.hypot(*(2 * axis / max(np.ptp(axis[seen]), 1) for axis in (self.back, self.left)))
        steps = np.diff(self.lungs.astype(np.int8), axis=0)
        upper, lower = ((steps == step).sum(axis=0) for step in (-1, 1))
        if not (upper.any() and lower.any()):
            return 0
        return float(np.average(outward, weights=upper) - np.average(outward, weights=lower))

    def _taper_mm(self) -> float:
        """How much further from the spine the lungs reach on their lowest slices than on their highest."""
        slices, rows, columns = np.nonzero(self.lungs)
        low, high = np.percentile(slices, [15, 85])
        reach_mm = _VOXEL_MM * np.abs(self.left_of_spine[rows, columns])
        return float(np.percentile(reach_mm[slices <= low], 95) - np.percentile(reach_mm[slices >= high], 95))

    def _might_be_mirrored(self) -> bool:
        """Only a model can tell, and only from a whole chest in which no small lung has drawn the heart to its side."""
        air = self.lungs.sum(axis=0)
        left_share = float(air[self.left_of_spine > 0].sum() / air.sum())
        return len(self.lungs) * _VOXEL_MM >= _WHOLE_LUNG_MM and min(left_share, 1 - left_share) > _LEAST_SHARE_OF_AIR
