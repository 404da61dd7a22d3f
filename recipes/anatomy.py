"""The TotalSegmentator patients as training patients: `python -m recipes.anatomy DATA`.

The two necks have their own CT. The three whole bodies get a painted one, and teach what lies outside a chest.
"""

import json
import sys
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import SimpleITK
import torch
from numpy.typing import NDArray
from scipy import ndimage

from recipes.labelling import regional
from recipes.labelling.organs import AIRWAY_WALL_MM, COLOURS
from recipes.painting import VOXEL_MM, Painter

# Parts of TotalSegmentator's names. Its heart and cord follow other conventions than ours, and it has no breasts.
NAMED = {
    "Lung_L": "lobe_left",
    "Lung_R": "lobe_right",
    "Esophagus": "esophagus",
    "Liver": "liver",
    "Spleen": "spleen",
    "Stomach": "stomach",
    "Ribs": "rib_",
    "VBs": "vertebrae",
    "Humerus_L": "humerus_left",
    "Humerus_R": "humerus_right",
    "Glnd_Thyroid": "thyroid",
    "A_Aorta": "aorta",
    "Trachea": "trachea",
    "Kidney_L": "kidney_left",
    "Kidney_R": "kidney_right",
    "Clavicle_L": "clavicula_left",
    "Clavicle_R": "clavicula_right",
    "Sternum": "sternum",
}


def _read(path: Path) -> SimpleITK.Image:
    image: SimpleITK.Image = SimpleITK.DICOMOrient(SimpleITK.ReadImage(str(path)), "LPS")
    return image


def _write(values: NDArray[np.generic], like: SimpleITK.Image, path: Path) -> None:
    image = SimpleITK.GetImageFromArray(values)
    image.CopyInformation(like)
    path.parent.mkdir(parents=True, exist_ok=True)
    SimpleITK.WriteImage(image, str(path))


def _write_maps(image: SimpleITK.Image, names: Mapping[int, str], folder: Path) -> None:
    theirs = SimpleITK.GetArrayFromImage(image)
    for model, structures in (COLOURS | {"renal": regional.COLOURS["renal"]}).items():
        ours = np.zeros(theirs.shape, np.uint8)
        for number, structure in enumerate(structures, start=1):
            mask = np.isin(theirs, [value for value, name in names.items() if NAMED.get(structure, "?") in name])
            if structure == "Trachea":
                mask &= folder.name.startswith("neck")  # lower down, theirs runs on into the bronchi
                wall = ndimage.generate_binary_structure(2, 2)[None]
                mask = ndimage.binary_dilation(mask, wall, int(AIRWAY_WALL_MM / VOXEL_MM))
            ours[mask] = number
        _write(ours, image, folder / f"{model}.nii.gz")


def main(anatomy: Path, output: Path) -> None:
    names = {
        int(value): name for value, name in json.loads((anatomy / "totalsegmentator-labels.json").read_text()).items()
    }
    for neck in anatomy.glob("neck-*"):
        ct = _read(neck / "ct.nii.gz")
        _write(SimpleITK.GetArrayFromImage(ct), ct, output / neck.name / "ct.nii.gz")
        _write_maps(_read(neck / "labels.nii.gz"), names, output / neck.name)
    for seed, path in enumerate(sorted(anatomy.glob("totalsegmentator-s*.nii.gz"))):
        image, folder = _read(path), output / path.name.removesuffix(".nii.gz").replace("totalsegmentator", "painted")
        painter = Painter(SimpleITK.GetArrayFromImage(image).astype(np.uint8), names, torch.device("cpu"))
        _write(painter.paint(np.random.default_rng(seed)).short().numpy(), image, folder / "ct.nii.gz")
        _write_maps(image, names, folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]) / "anatomy", Path("runs/anatomy"))
