"""Running one model where its structures lie, and further wherever they reach the edge of that."""

import threading
from collections.abc import Mapping
from dataclasses import replace
from functools import reduce
from itertools import islice

import numpy as np
import torch
from numpy.typing import NDArray

from contournode.anatomy.catalogue import CATALOGUE, Extent, entry_for
from contournode.anatomy.structures import AIR_HU
from contournode.crf.refine import Backend, refine
from contournode.errors import UnsafeScanError
from contournode.geometry.grids import Floats, Grid, Lattice, grid_within, padded
from contournode.geometry.volume import Volume
from contournode.model.folder import Model
from contournode.model.manifest import Manifest, SearchRegion
from contournode.model.registry import RegisteredModel
from contournode.model.tiles import tiles_of
from contournode.pipeline.locate import Thorax
from contournode.pipeline.region import Region, regions_from
from contournode.pipeline.shapes.findings import Findings, cut_note
from contournode.pipeline.shapes.predicted import Prediction, shapes_from
from contournode.pipeline.uncertainty import Uncertainty, uncertainties_of

# The great vessels rise to about 110 mm above the heart's centre, and the veins reach into both hila.
_BESIDE_THE_HEART_MM = (18, 14, 20)
_BEHIND_THE_HEART_MM = 14
_ABOVE_THE_HEARTS_CENTRE_MM = 115
# From the lungs' sides, front and top, and from the cord there.
_PAST_SHOULDER_LANDMARKS_MM = ((-55, -35, -255), (55, 60, 75))
_FROM_CORD_AT_LUNGS_BASE_MM = ((-150, -135, -190), (150, 55, 90))
_AROUND_NEEDS_MM = 25
_WIDENINGS_MM = (25, 60, 200)
_SCAN_EDGE_MM = 4
_CRF_VALUES_AT_ONCE = 40_000_000
_CRF_OVERLAP = 10
_ONE_NETWORK_AT_A_TIME = threading.Lock()  # two would take twice the memory
_OUTWARD = np.array([[-1], [1]])

Faces = NDArray[np.bool_]  # of a box: the low and the high one along x, y and z


class Inference:
    """Making one runs the first network, and `refine` the others. `shapes` can run beside the next model's."""

    def __init__(self, member: RegisteredModel, model: Model, found: Findings, thorax: Thorax) -> None:
        self._model, self._found, self._thorax = model, found, thorax
        # The trunk holds all that the catalogue lists, so what reaches its ends is a stray. Much of its width is air.
        self._is_trunk = member.region is SearchRegion.TRUNK and CATALOGUE.keys() >= set(member.manifest.labels)
        self._scan_mm = _limits_mm(found.image.lattice.corners_mm())
        corners_mm = _first_corners_mm(member, found, thorax)
        self._stages = model.segment_by_stage(found.image, corners_mm, narrowing=self._is_trunk)
        self._answers: list[Volume] = []  # the logits of each stage so far
        self._run(1)
        # The locator has sized the thorax and the trunk. Elsewhere a coarse stage can spare the fine one a second run.
        if len(model.networks) > 1 and member.region not in (SearchRegion.THORAX, SearchRegion.TRUNK):
            grid = grid_within(found.image.lattice, corners_mm, model.networks[-1].stage.spacing_mm)
            rough = regions_from(self._answers[0], model.manifest.labels)
            reached = self._reached({name: each.main_pieces(least_share=1) for name, each in rough.items()}, grid)
            if (wider_mm := self._widened_mm(grid, reached, _WIDENINGS_MM[0])) is not None:
                self._start_again(wider_mm)

    def refine(self) -> None:
        self._run(None)

    def shapes(self, crf: Backend | None) -> Prediction:
        manifest, cord = self._model.manifest, self._thorax.rough_organs.get("SpinalCord")
        for widening_mm in (*(_WIDENINGS_MM[-1:] if self._is_trunk else _WIDENINGS_MM), 0):
            logits = self._answers[-1]
            if crf:
                logits = _refined(logits, self._found.image, manifest, crf)
            prediction = shapes_from(logits, manifest.labels, cord.centre_mm[0] if cord else None)
            grid = logits.lattice
            reached = self._reached(prediction.regions, grid)
            if not widening_mm or (wider_mm := self._widened_mm(grid, reached, widening_mm)) is None:
                break
            del logits  # the largest tensor of a job
            self._start_again(wider_mm)
            self.refine()
        for name, faces in reached.items():
            if faces.any():
                region = prediction.regions[name]
                note = cut_note(name, "the edge of the region that its model searches")
                prediction.regions[name] = replace(region, notes=(note, *region.notes))
        return prediction

    def uncertainties(self) -> dict[str, Uncertainty]:
        """This comes last, and frees the logits."""
        answers, self._answers = self._answers, []
        return uncertainties_of(answers, self._model.manifest)

    def _start_again(self, corners_mm: Floats) -> None:
        self._answers, self._stages = [], self._model.segment_by_stage(self._found.image, corners_mm)

    def _run(self, stages: int | None) -> None:
        with self._found.timed("networks"), _ONE_NETWORK_AT_A_TIME:
            for logits in islice(self._stages, stages):
                # Where half precision has overflowed, no label wins, and an organ would only seem to end there.
                # Each convolution spreads that to more rows, so some of them will do.
                if not reduce(torch.maximum, logits.values[:, :, ::4]).float().sum().isfinite():
                    raise UnsafeScanError(
                        f"The model {self._model.version} gave values that are not numbers; "
                        'set device = "cpu" if it ran on a GPU, or else train it again.'
                    )
                self._answers.append(logits)

    def _reached(self, regions: Mapping[str, Region], searched: Lattice) -> dict[str, Faces]:
        """The faces of the searched box that each region reaches, and past which the scan goes on."""
        searched_mm = _limits_mm(searched.corners_mm())
        scan_goes_on = np.abs(searched_mm - self._scan_mm) > _SCAN_EDGE_MM
        return {
            name: scan_goes_on & ((region.limits_mm - searched_mm) * _OUTWARD > -0.1)
            for name, region in regions.items()
        }

    def _widened_mm(self, searched: Lattice, reached: Mapping[str, Faces], by_mm: float) -> Floats | None:
        """The corners of a box that is wider wherever this one cuts a structure. None if it cuts none."""
        too_near = np.any([faces & _faces_that_cut(name) for name, faces in reached.items()], axis=0)
        too_near = too_near & np.array([True, True, not self._is_trunk])
        return padded(_limits_mm(searched.corners_mm()) + too_near * _OUTWARD * by_mm, 0) if too_near.any() else None


def _faces_that_cut(name: str) -> Faces:
    return np.array([True, True, entry_for(name).extent is not Extent.OPEN_ENDED])


def _limits_mm(points_mm: Floats) -> Floats:
    return np.array([points_mm.min(axis=0), points_mm.max(axis=0)])


def _first_corners_mm(member: RegisteredModel, found: Findings, thorax: Thorax) -> Floats:
    match member.region:
        case SearchRegion.THORAX:
            return thorax.corners_mm
        case SearchRegion.TRUNK:
            return thorax.trunk_corners_mm
        case SearchRegion.HEART:
            return _around_the_heart_mm(found.regions["Heart"])
        case SearchRegion.SHOULDERS:
            return _around_the_shoulders_mm(thorax)
        case SearchRegion.KIDNEYS:
            return _around_the_kidneys_mm(thorax)
        case SearchRegion.NEEDS:
            return padded(np.vstack([found.shapes[name].points_mm for name in member.needs]), _AROUND_NEEDS_MM)


def _around_the_shoulders_mm(thorax: Thorax) -> Floats:
    (right_mm, front_mm, _), (left_mm, _, top_mm) = _limits_mm(thorax.lungs_mm)
    cord_mm = thorax.rough_organs["SpinalCord"].points_mm
    behind_mm = cord_mm[np.abs(cord_mm[:, 2] - top_mm).argmin(), 1]
    return np.asarray(np.add([(right_mm, front_mm, top_mm), (left_mm, behind_mm, top_mm)], _PAST_SHOULDER_LANDMARKS_MM))


def _around_the_kidneys_mm(thorax: Thorax) -> Floats:
    base_mm, cord_mm = thorax.lungs_mm[:, 2].min(), thorax.rough_organs["SpinalCord"].points_mm
    x_mm, y_mm, _ = cord_mm[np.abs(cord_mm[:, 2] - base_mm).argmin()]
    return np.asarray(np.add((x_mm, y_mm, base_mm), _FROM_CORD_AT_LUNGS_BASE_MM))


def _around_the_heart_mm(heart: Region) -> Floats:
    areas = heart.mask.sum(axis=(1, 2))
    top = np.flatnonzero(areas >= 0.3 * areas.max())[-1]  # the network tails off above it
    points_mm = heart.points_mm[: areas[: top + 1].sum()]
    (x_mm, _, z_mm), corners_mm = points_mm.mean(axis=0), padded(points_mm, _BESIDE_THE_HEART_MM)
    far_mm = (x_mm, corners_mm[:, 1].max() + _BEHIND_THE_HEART_MM, z_mm + _ABOVE_THE_HEARTS_CENTRE_MM)
    return padded(np.vstack([corners_mm, far_mm]), 0)


def _refined(logits: Volume, image: Volume, manifest: Manifest, backend: Backend) -> Volume:
    grid, labels, parameters = logits.lattice, manifest.labels, manifest.crf
    assert isinstance(grid, Grid)
    if parameters is None:
        return logits
    hu = image.resample(grid, outside=AIR_HU)[0]
    if logits.values.numel() <= _CRF_VALUES_AT_ONCE:
        return Volume(refine(logits.values, hu, grid.spacing_mm, labels, parameters, backend=backend), grid)
    refined = torch.empty_like(logits.values)
    for tile in tiles_of(grid.shape, most_voxels=_CRF_VALUES_AT_ONCE // len(refined), overlap=_CRF_OVERLAP):
        part = refine(logits.values[:, *tile.seen], hu[tile.seen], grid.spacing_mm, labels, parameters, backend=backend)
        refined[:, *tile.kept] = part[:, *tile.kept_of_seen]
    return Volume(refined, grid)
