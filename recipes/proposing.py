"""Propose lungs, heart, cord, ribs and vertebrae for a labeller to correct.

Run as `python -m recipes.proposing PATIENT_FOLDER...`, once the patients' hearts are built.
The bundled models say which structure is near, and the HU say where it ends.
"""

import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import SimpleITK
import torch
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from scipy import ndimage
from scipy.spatial import ConvexHull

from contournode.geometry.volume import Volume
from contournode.model.folder import BUNDLED, Model, load_model
from recipes.labelling import heart
from recipes.labelling.case import Case, Labels, Mask, load_case
from recipes.labelling.organs import AIR_HU, BONE_HU, COLOURS, bone_within

PROPOSALS = Path(__file__).parent / "labels" / "proposals"
WORK = Path("runs/labels")
NEAR, SURE = 0.17, 0.7  # probabilities
LEAST_RIB_ML = 0.8


def propose(models: Sequence[Model], case: Case, folder: Path) -> dict[str, Labels]:
    channels = {}
    for model in models:
        logits = model.segment(Volume(torch.from_numpy(case.hu)[None], case.stack), case.stack.corners_mm())
        for label, values in zip(model.manifest.labels, logits.values.float().softmax(0)[1:], strict=True):
            channels[label] = Volume(values[None], logits.lattice)

    def chance(name: str) -> NDArray[np.float32]:
        return channels[name].resample(case.stack, outside=0)[0].numpy()

    hearts = SimpleITK.ReadImage(str(WORK / "cardiac" / f"{folder.name}.nii.gz"))
    left, right, ribs, spine = map(chance, ("Lung_L", "Lung_R", "Ribs", "VBs"))
    if (folder / "lungs.nii.gz").exists():
        expert = SimpleITK.ReadImage(str(folder / "lungs.nii.gz"))
        lungs = (
            SimpleITK.GetArrayFromImage(SimpleITK.Resample(expert, hearts, interpolator=SimpleITK.sitkNearestNeighbor))
            > 0
        )
    else:
        lungs = _filled((left + right > 2 * NEAR) & (case.hu < AIR_HU) | (left + right > 0.9))
    masks = {
        "Lung_L": _pieces(lungs & (left > right)),
        "Lung_R": _pieces(lungs & (left <= right)),
        "Heart": _heart(_pieces(chance("Heart") > 0.5), SimpleITK.GetArrayFromImage(hearts)),
        "SpinalCord": _pieces((chance("SpinalCord") > 0.4) & (case.hu < 1.6 * BONE_HU)),
        "Ribs": _pieces(
            bone_within((ribs > NEAR) & (ribs > spine), case.hu, "Ribs"), LEAST_RIB_ML * 1000 / case.spacing_mm.prod()
        ),
        "VBs": _pieces(bone_within((spine > NEAR) & (spine >= ribs), case.hu, "VBs") | (spine > SURE) & (case.hu > 20)),
    }
    masks["VBs"] &= ~masks["SpinalCord"]
    maps = {kind: np.zeros(case.hu.shape, np.uint8) for kind in COLOURS}
    for kind, names in COLOURS.items():
        for number, name in enumerate(names, start=1):
            if name in masks:
                maps[kind][masks[name]] = number
    return maps


def _filled(mask: Mask) -> Mask:
    """With the holes of vessels, but not those of the diaphragm or a large tumour."""
    for plane in mask:
        gaps, _ = ndimage.label(~plane)
        plane |= (np.bincount(gaps.ravel()) < 80)[gaps]
    return mask


def _pieces(mask: Mask, least_voxels: float | None = None) -> Mask:
    pieces, _ = ndimage.label(mask, np.ones((3, 3, 3)))
    sizes = np.r_[0, np.bincount(pieces.ravel())[1:]]
    return np.asarray((sizes > (least_voxels or sizes.max() / 8))[pieces])


def _heart(rough: Mask, parts: Labels) -> Mask:
    """Convex around the drawn chambers on each slice, and ending under the right pulmonary artery."""
    aorta_x = np.argwhere(parts == heart.LABELS[heart.AORTA])[:, 2].mean()
    crossing = np.argwhere(parts == heart.LABELS["A_Pulmonary"])
    top = crossing[crossing[:, 2] < aorta_x, 0].min()
    inner = [heart.LABELS[name] for name in (*heart.CHAMBERS, *heart.OVER_CHAMBERS)]
    whole = np.zeros_like(rough)
    for index in range(top):
        if len(points := np.argwhere(rough[index] | np.isin(parts[index], inner))) > 30:
            image = Image.new("1", rough.shape[:0:-1])
            ImageDraw.Draw(image).polygon(points[ConvexHull(points).vertices, ::-1].ravel().tolist(), fill=1)
            whole[index] = np.asarray(image)
    return whole


if __name__ == "__main__":
    proposers = [load_model(BUNDLED / name, torch.device("cpu")) for name in ("thoracic", "chest")]
    for patient in map(Path, sys.argv[1:]):
        proposal = propose(proposers, load_case(patient, WORK / "cache" / f"{patient.name}.npz"), patient)
        np.savez_compressed(PROPOSALS / f"{patient.name}.npz", allow_pickle=False, **proposal)
