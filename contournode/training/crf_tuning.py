"""Search the CRF's parameters for each group of structures, on validation patients."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from contournode.anatomy.structures import AIR_HU, CORONARIES
from contournode.crf.parameters import CrfGroup, CrfParameters, Kernels
from contournode.crf.refine import refine
from contournode.errors import ConfigError
from contournode.geometry.grids import Grid, box_around, padded
from contournode.geometry.volume import Volume
from contournode.model.folder import Model, update_manifest
from contournode.model.manifest import Manifest
from contournode.pipeline.region import bounding_box, regions_from
from contournode.training.case import Case

_STEPS = 5
_MARGIN_MM = 15
_NO_HARM_DICE = 0.001  # a loss this small is a handful of voxels
_LEAST_GAIN_DICE = 0.002  # for less, a group is not worth its time
# The cardiac paper's three groups, and the lungs. Any other structure is a group of its own.
_GROUPS = (
    (*CORONARIES, "V_Pulmonary"),
    ("V_Venacava_S", "V_Venacava_I"),
    ("Ventricle_L", "Ventricle_R", "Atrium_L", "Atrium_R", "A_Pulmonary", "A_Aorta_Asc"),
    ("Lung_L", "Lung_R"),
)
_OFF = Kernels(smoothness_weight=0, smoothness_mm=2, appearance_weight=0, appearance_mm=4, appearance_hu=60)
_START = _OFF.model_copy(update={"smoothness_weight": 0.5, "appearance_weight": 0.5})
# One parameter is varied at a time, in this order, around the best so far.
_CHOICES: dict[str, tuple[float, ...]] = {
    "appearance_hu": (25, 200),
    "appearance_mm": (2.5, 8),
    "appearance_weight": (0, 0.2, 1.5, 3),
    "smoothness_weight": (0, 0.2, 1.5),
    "smoothness_mm": (1.3, 4),
}
_CHANGES: list[dict[str, float]] = [{}, *({name: value} for name, values in _CHOICES.items() for value in values)]
TRIALS = len(_CHANGES)

Scores = dict[str, float]


@dataclass(frozen=True)
class Tuning:
    parameters: CrfParameters
    dice_without: Scores  # the mean over the patients who have the structure
    dice_with: Scores


def tune_crf(model: Model, cases: Sequence[Case], device: torch.device, on_trial: Callable[[], None]) -> Tuning:
    """Each group gets the kernels with the best mean Dice among those that make none of its structures worse."""
    labels = model.manifest.labels
    patients = [_Patient(model, case, device) for case in cases if case.labels.any()]
    if not patients:
        raise ConfigError("There is no contoured validation patient to tune on; add one to the validation split.")

    def score(kernels: dict[tuple[str, ...], Kernels]) -> Scores:
        results = [patient.dice(_parameters(kernels)) for patient in patients]
        known = [label for label in labels if any(label in result for result in results)]
        return {label: float(np.mean([result[label] for result in results if label in result])) for label in known}

    groups = _groups_of(labels)
    without = score({})
    leading = dict.fromkeys(groups, (-np.inf, _START))
    harmless = dict.fromkeys(groups, (_LEAST_GAIN_DICE, _OFF))
    for change in _CHANGES:
        # Groups are refined independently, so one pass tries a candidate for each.
        tried = {group: Kernels(**kernels.model_dump() | change) for group, (_, kernels) in leading.items()}
        scores = score(tried)
        for group in groups:
            gains = [scores[label] - without[label] for label in group if label in without] or [0.0]
            if np.mean(gains) > leading[group][0]:
                leading[group] = float(np.mean(gains)), tried[group]
            if min(gains) >= -_NO_HARM_DICE and np.mean(gains) > harmless[group][0]:
                harmless[group] = float(np.mean(gains)), tried[group]
        on_trial()
    chosen = {group: kernels for group, (_, kernels) in harmless.items()}
    return _without_harm(chosen, score, without)


def record(folder: Path, manifest: Manifest, parameters: CrfParameters, cases: Sequence[Case]) -> None:
    """The patients are now seen ones, and the accuracy measured before belongs to other contours."""
    validation = tuple(sorted({*manifest.patients.validation, *(case.patient for case in cases)}))
    patients = manifest.patients.model_copy(update={"validation": validation})
    tuned = manifest.model_copy(update={"crf": parameters, "patients": patients, "accuracy": ()})
    update_manifest(folder, manifest, tuned)


def _without_harm(
    chosen: dict[tuple[str, ...], Kernels],
    score: Callable[[dict[tuple[str, ...], Kernels]], Scores],
    without: Scores,
) -> Tuning:
    """Neighbouring groups trade voxels, so their kernels are checked together, and switched off until none harms."""
    # A coronary's tube is fitted through the middle of the network's wider one, so it can spare its rim.
    guarded = without.keys() - set(CORONARIES)
    while True:
        scores = score(chosen)
        if all(scores[label] >= without[label] - _NO_HARM_DICE for label in guarded):
            return Tuning(_parameters(chosen), without, scores)
        active = [group for group, kernels in chosen.items() if kernels.total_weight]
        worst = min(active, key=lambda group: min(scores.get(name, 0) - without.get(name, 0) for name in group))
        chosen = chosen | {worst: _OFF}


def _groups_of(labels: Sequence[str]) -> list[tuple[str, ...]]:
    groups = [members for group in _GROUPS if (members := tuple(label for label in labels if label in group))]
    return groups + [(label,) for label in labels if not any(label in group for group in groups)]


def _parameters(kernels: dict[tuple[str, ...], Kernels]) -> CrfParameters:
    groups = tuple(CrfGroup(structures=group, kernels=values) for group, values in kernels.items())
    return CrfParameters(steps=_STEPS, groups=groups)


class _Patient:
    """The network's answer is kept, so that a trial costs only the CRF."""

    def __init__(self, model: Model, case: Case, device: torch.device) -> None:
        self._case, self._labels = case, model.manifest.labels
        image = Volume(torch.from_numpy(case.hu)[None].to(device), case.grid)
        drawn = bounding_box(case.labels > 0)
        assert drawn is not None
        self._logits = model.segment(image, padded(case.label_grid.cropped(drawn).corners_mm(), _MARGIN_MM))
        self._hu = image.resample(self._logits.lattice, outside=AIR_HU)[0]
        self._sizes = np.bincount(case.labels.ravel(), minlength=len(self._labels) + 1)

    def dice(self, parameters: CrfParameters) -> Scores:
        """On the reference's own voxels, and only on the slices where the structure is known."""
        case, grid = self._case, self._logits.lattice
        assert isinstance(grid, Grid)
        logits = refine(self._logits.values, self._hu, grid.spacing_mm, self._labels, parameters)
        regions = regions_from(Volume(logits, grid), self._labels)
        scores = {label: 0.0 for label, size in zip(self._labels, self._sizes[1:], strict=True) if size}
        for label in scores.keys() & regions.keys():
            number = self._labels.index(label) + 1
            region = regions[label].main_pieces(least_share=0.05)
            box = box_around(case.label_grid, region.grid.corners_mm())
            found = (region.field_on(case.label_grid, box) > 0) & case.drawn[box[0], number - 1, None, None]
            shared = np.count_nonzero(found & (case.labels[box] == number))
            scores[label] = float(2 * shared / (np.count_nonzero(found) + self._sizes[number]))
        return scores
