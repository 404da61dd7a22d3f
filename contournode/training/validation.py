"""Running a stage over whole patients: to score it, and to give the next stage its answer."""

from collections.abc import Sequence

import numpy as np
import torch

from contournode.geometry.grids import Grid
from contournode.geometry.volume import Volume
from contournode.model.network import Network
from contournode.training.case import Case
from contournode.training.loss import Loss, segmentation_loss, soft_dice
from contournode.training.patches import CachedPatient
from contournode.training.placement import Placement

_MARGIN_MM = 20


def predict(network: Network, case: Case, grid: Grid, previous: Volume | None) -> Volume:
    device = next(network.parameters()).device
    image = Volume(torch.from_numpy(case.hu)[None].to(device), case.grid)
    return network.eval().predict(image, grid, previous)


def validate(
    network: Network,
    patients: Sequence[CachedPatient],
    previous_logits: dict[Case, Volume],
    names: Sequence[str],
    loss: Loss,
) -> tuple[dict[str, float], float]:
    """Each structure's mean Dice, and the mean loss: from CT alone, on the stage's grid, before CRF and polygons."""
    scores: dict[str, list[float]] = {name: [] for name in names}
    losses = []
    for patient in patients:
        case = patient.case
        drawn_mm = np.vstack(list(patient.centres_mm.values()))
        grid = Grid.covering(drawn_mm, network.stage.spacing_mm, margin_mm=_MARGIN_MM)
        logits = predict(network, case, grid, previous_logits.get(case)).values
        unseen = patient.image.resample(grid, outside=torch.nan)[0].isnan()
        labels, allowed = patient.truth(Placement.of_grid(grid, patient.device), unseen)
        losses.append(segmentation_loss(logits[None], labels[None], allowed[None], loss).item())
        dice, present = soft_dice((logits == logits.amax(0)).float()[None], labels[None], allowed[None])
        for name, score, drawn in zip(names, dice.tolist(), present.tolist(), strict=True):
            if drawn:
                scores[name].append(score)
    return {name: round(float(np.mean(values)), 3) for name, values in scores.items() if values}, float(np.mean(losses))
