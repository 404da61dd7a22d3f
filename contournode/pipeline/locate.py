"""Find the thorax in a scan, or refuse the scan."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from contournode.anatomy.structures import AIR_HU
from contournode.errors import NotOurScanError, UnsafeScanError
from contournode.geometry.grids import Floats, Grid, padded
from contournode.geometry.volume import Volume
from contournode.model.folder import Model
from contournode.model.network import Network
from contournode.pipeline.position import AERATED_HU, AS_STATED, PatientPosition, estimate_position
from contournode.pipeline.region import Region, bounding_box, dilated, eroded, regions_from

LUNGS = ("Lung_L", "Lung_R")
_LEAST_LUNG_ML = 400
_LEAST_LUNG_LENGTH_MM = 50
_BONE_HU, _SOLID_BONE_HU = 130, 400
_LONGEST_SCAN_MM = 2500
# From the lungs' ends, these reach past the cricoid and the second lumbar vertebra.
_ABOVE_LUNGS_MM = 80
_BELOW_LUNGS_MM = 100
_RAISED_ARMS_MM = 90  # higher still
_MARGIN_MM = 12
_SURER = 1.2  # how much more the network must doubt the scan as it is than turned
_SURER_MIRRORED = 1.1  # training and validation chests are all doubted at least 1.12 times as much in a mirror


@dataclass(frozen=True)
class Thorax:
    corners_mm: Floats
    rough_organs: dict[str, Region]
    trunk_corners_mm: Floats  # skin to skin, and from the neck to below the liver

    @property
    def lungs_mm(self) -> Floats:
        """The lowest and highest corner of each lung's box."""
        return np.vstack([self.rough_organs[name].limits_mm for name in LUNGS if name in self.rough_organs])


def find_thorax(model: Model, image: Volume) -> Thorax:
    """Run the model's first stage over the whole patient."""
    network = model.networks[0]
    corners_mm = image.lattice.corners_mm()
    if np.ptp(corners_mm, axis=0).max() > _LONGEST_SCAN_MM:
        raise UnsafeScanError(f"The scan spans over {_LONGEST_SCAN_MM} mm; check its pixel spacing and positions.")
    seen = estimate_position(image)
    is_a_chest = seen.lung_ml >= _LEAST_LUNG_ML
    if is_a_chest and AS_STATED not in seen.positions:
        raise _wrong(seen.positions[0])
    grid = Grid.covering(corners_mm, network.stage.spacing_mm)
    hu = image.resample(grid, outside=AIR_HU)
    patient = bounding_box(eroded(hu[0].cpu().numpy() > AERATED_HU), margin=4)
    if patient is None:
        raise _no_thorax("it holds only air")
    grid = grid.cropped(patient)
    coarse = Volume(hu[:, patient[0], patient[1], patient[2]], grid)
    logits = network.predict(coarse, grid)
    rough = regions_from(logits, model.manifest.labels)
    rough = {name: region.main_pieces(least_share=0.2) for name, region in rough.items()}
    lack = _lack_of_lung(rough, image) or _lack_of_a_spine(rough, image)
    if lack and not is_a_chest:
        raise _no_thorax(lack)
    if (position := _likeliest(seen.positions, network, coarse, logits)) != AS_STATED:
        raise _wrong(position)
    if lack and seen.lung_ml < 2 * _LEAST_LUNG_ML and _lack_of_lung(rough, image):
        raise _no_thorax(lack)
    if lack:
        raise UnsafeScanError(
            f"The scan shows lungs within ribs, but to the model {lack}; check the patient position set at the "
            "scanner, and that the scan covers the chest."
        )
    lungs_mm = np.vstack([rough[name].limits_mm for name in LUNGS if name in rough])
    low_mm, high_mm = lungs_mm[:, 2].min() - _BELOW_LUNGS_MM, lungs_mm[:, 2].max() + _ABOVE_LUNGS_MM
    points_mm = np.vstack([region.points_mm for region in rough.values()])
    organs_mm = padded(points_mm[(points_mm[:, 2] > low_mm) & (points_mm[:, 2] < high_mm)], _MARGIN_MM)
    trunk_mm = grid.corners_mm()
    trunk_mm[:, 2] = trunk_mm[:, 2].clip(low_mm - _BELOW_LUNGS_MM, high_mm + _RAISED_ARMS_MM)
    return Thorax(organs_mm, rough, trunk_mm)


def _no_thorax(why: str) -> NotOurScanError:
    return NotOurScanError(f"No thorax was found in the scan ({why}); send a CT that covers the chest.")


def _wrong(position: PatientPosition) -> UnsafeScanError:
    return UnsafeScanError(f"{position.fault}; check the patient position set at the scanner.")


def _lack_of_lung(rough: dict[str, Region], image: Volume) -> str | None:
    lungs = [rough[name] for name in LUNGS if name in rough]
    aerated_ml = sum(np.sum(lung.hu(image)[lung.mask] < AERATED_HU) * lung.grid.voxel_ml for lung in lungs)
    if aerated_ml < _LEAST_LUNG_ML:
        return f"it has under {_LEAST_LUNG_ML} ml of lung"
    if np.ptp(np.concatenate([lung.limits_mm[:, 2] for lung in lungs])) < _LEAST_LUNG_LENGTH_MM:
        return f"it covers under {_LEAST_LUNG_LENGTH_MM} mm of lung"
    return None


def _lack_of_a_spine(rough: dict[str, Region], image: Volume) -> str | None:
    """Air in a phantom or in the bowel can pass for lung, but it has no vertebral canal and no mediastinum."""
    cord = rough.get("SpinalCord")
    if cord is None or not {"Heart", "Esophagus"} & set(rough):
        return "no spine and mediastinum lie between the air spaces"
    around, hu = dilated(cord.mask, 2) & ~cord.mask, cord.hu(image)
    # The network may carry the cord on past the scan's end, most of all when the slices are tilted.
    walls, inside = hu[around & ~np.isnan(hu)], hu[cord.mask & ~np.isnan(hu)]
    is_a_canal = inside.size and np.mean(walls > _BONE_HU) >= 0.15 and np.median(inside) < _SOLID_BONE_HU
    return None if is_a_canal else "no vertebrae lie between the air spaces"


def _likeliest(
    positions: Sequence[PatientPosition], network: Network, coarse: Volume, logits: Volume
) -> PatientPosition:
    """Where the image leaves a choice, the network doubts least the chest that lies as those it learned from."""
    uncertainties = {}
    for position in positions:
        if position == AS_STATED:
            uncertainties[position] = _uncertainty(logits) / _SURER
        else:
            hu = position.righted(coarse.values)
            grid = Grid((0, 0, 0), network.stage.spacing_mm, (hu.shape[1], hu.shape[2], hu.shape[3]))
            uncertainties[position] = _uncertainty(network.predict(Volume(hu, grid), grid))
            uncertainties[position] *= _SURER_MIRRORED / _SURER if position.is_mirrored else 1
    return min(uncertainties, key=uncertainties.__getitem__)


def _uncertainty(logits: Volume) -> float:
    probabilities = logits.values.softmax(0)
    return float((1 - probabilities.amax(0)).sum() / (1 - probabilities[0]).sum())
