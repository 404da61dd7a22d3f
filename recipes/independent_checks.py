"""Agreement with another model's labels on a test patient: `python -m recipes.independent_checks DATA`.

Its vessels and airway run on past ours, so Dice is also given on just the slices that both have.
"""

import csv
import sys
from pathlib import Path

import numpy as np

import contournode
from contournode.datasets.resampling import mask_on
from contournode.evaluation.metrics import measure
from contournode.formats.nifti import read_nifti
from recipes.anatomy import NAMED

_VEINS = {"V_Venacava_S": "superior_vena", "V_Venacava_I": "inferior_vena", "V_Pulmonary": "pulmonary_vein"}


def main(folder: Path) -> None:
    with (folder / "model-labels.csv").open(newline="") as file:
        numbers = {row["structure"]: int(row["id"]) for row in csv.DictReader(file)}
    values, stack = read_nifti(folder / "model-labels.nii.gz")
    result = contournode.contour(folder / "ct", structures=list(NAMED | _VEINS))
    print("| Structure | Dice | On shared slices |\n|---|---|---|")
    for name, part in (NAMED | _VEINS).items():
        theirs = mask_on(result.stack, np.isin(values, [n for label, n in numbers.items() if part in label]), stack)
        if theirs.any():
            ours = result[name].mask if name in result else np.zeros_like(theirs)
            shared = theirs.any(axis=(1, 2), keepdims=True) & ours.any(axis=(1, 2), keepdims=True)
            whole, common = measure(theirs, ours, result.stack), measure(theirs & shared, ours & shared, result.stack)
            print(f"| `{name}` | {whole.dice or 0:.2f} | {common.dice or 0:.2f} |")


if __name__ == "__main__":
    main(Path(sys.argv[1]) / "uncontoured" / "LIDC-IDRI-0001")
