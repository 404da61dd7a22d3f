"""The held-out patients, and the contours against which the bundled models are scored on them."""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from contournode.anatomy.catalogue import entry_for
from contournode.anatomy.structures import standard_name
from contournode.datasets.resampling import mask_on
from contournode.evaluation.metrics import Mask
from contournode.formats.dicom.rtstruct_reader import read_masks
from contournode.formats.dicom.scan import Scan
from contournode.formats.nifti import read_nifti
from contournode.model.folder import BUNDLED, read_manifest
from recipes.labelling.organs import LAST_OF_TRACHEA_MM

PATIENTS = {
    "validation": ["varied/LCTSC-Test-S1-202", "varied/QIN-LSC-0028", "varied/LIDC-IDRI-0002"],
    "test": ["contoured/*", "varied/LCTSC-Test-S1-203", "varied/QIN-LSC-0064"],
}
LABELS = {model: read_manifest(BUNDLED / model).labels for model in ("thoracic", "cardiac", "chest")}
_BUILT, _DRAWINGS = Path("runs/labels"), Path(__file__).parent / "labels"
_DRAWN_IN = {"thoracic": "organs", "cardiac": "heart", "chest": "organs", "regional": "regional", "renal": "regional"}


def patient_folders(data: Path, split: str) -> list[Path]:
    return [folder for pattern in PATIENTS[split] for folder in sorted(data.glob(pattern))]


def references(folder: Path, scan: Scan) -> dict[str, Mask]:
    """A patient with a clinician's contours has only those for the thoracic organs."""
    masks: dict[str, Mask] = {}
    for path in folder.glob("rtstruct.dcm"):
        drawn = {standard_name(name): mask for name, mask in read_masks(path, scan).items()}
        masks = {name: drawn[name] for name in LABELS["thoracic"] if name in drawn}
    for model in [model for model in LABELS if model != "thoracic" or not masks]:
        masks |= dict(model_labelled(folder, model, scan))
    sex = scan.header.get("PatientSex", "")
    return {name: mask for name, mask in masks.items() if entry_for(name).not_for_sex != sex}


def model_labelled(folder: Path, model: str, scan: Scan) -> Iterator[tuple[str, Mask]]:
    path, kind = _BUILT / model / f"{folder.name}.nii.gz", _DRAWN_IN[model]
    if not path.exists() and (_DRAWINGS / kind / f"{folder.name}.toml").exists():
        command = [sys.executable, "-m", "recipes.labelling", str(folder.parents[1]), kind, "build", folder.name]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    if not path.exists():
        return
    values, stack = read_nifti(path)
    values = np.ascontiguousarray(values)
    masks = {name: values == number for number, name in enumerate(read_manifest(BUNDLED / model).labels, start=1)}
    if "Trachea" in masks and len(slices := np.flatnonzero(masks["Trachea"].any(axis=(1, 2)))):
        end = slice(slices[0] - round(LAST_OF_TRACHEA_MM / stack.thicknesses_mm[0]), slices[0])
        masks["Trachea"][end] = masks["Bronchus_Prox"][end]
    is_aligned = stack.shape == scan.stack.shape and np.allclose(stack.corners_mm(), scan.stack.corners_mm(), atol=0.1)
    for name, mask in masks.items():
        if mask.any():
            yield name, mask if is_aligned else mask_on(scan.stack, mask, stack)
