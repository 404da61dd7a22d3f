"""The left ventricle's segments against platipy's, from the same chambers.

    pip install --no-deps platipy
    python -m recipes.ventricle_check CT_FOLDER...

platipy's own requirements conflict with ours, and its segments need only scikit-image beyond the extra `train`.
"""

import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import SimpleITK

import contournode
from contournode.datasets.resampling import mask_on
from contournode.evaluation.metrics import measure
from contournode.geometry.grids import Grid, some_points_mm

AHA_NUMBERS = {
    "LV_Anterior": (1, 7),
    "LV_Septal": (2, 3, 8, 9),
    "LV_Inferior": (4, 10),
    "LV_Lateral": (5, 6, 11, 12),
    "LV_Apical": (13, 14, 15, 16, 17),
}
_SOURCES = ("Heart", "Ventricle_L", "Ventricle_R", "Atrium_L")
_SPACING_MM = (2.0, 2.0, 2.0)


def compare(result: contournode.Result) -> dict[str, tuple[float, float]]:
    """Each segment's Dice and mean distance."""
    heart_mm = some_points_mm(result["Heart"].mask, result.stack, at_most=20_000)
    grid = Grid.covering(heart_mm, _SPACING_MM, margin_mm=30)
    masks = {name: mask_on(grid, result[name].mask, result.stack) for name in (*_SOURCES, *AHA_NUMBERS)}
    images = {name: SimpleITK.GetImageFromArray(masks[name].astype(np.uint8)) for name in _SOURCES}
    for image in images.values():
        image.SetSpacing(_SPACING_MM)
    vars(np).setdefault("in1d", np.isin)  # which platipy calls, and NumPy has dropped
    segments = import_module("platipy.imaging.utils.ventricle").generate_left_ventricle_segments(images)
    figures = {}
    for name, numbers in AHA_NUMBERS.items():
        theirs = np.any([SimpleITK.GetArrayFromImage(segments[f"Ventricle_L_Segment{n}"]) for n in numbers], axis=0)
        found = measure(np.asarray(theirs), masks[name], grid.as_stack())
        figures[name] = found.dice or 0, np.inf if found.mda_mm is None else found.mda_mm
    return figures


def main(folders: list[Path]) -> None:
    contourer = contournode.Contourer()
    rows = [compare(contourer.contour(folder, structures=[*_SOURCES, *AHA_NUMBERS])) for folder in folders]
    print("| Segment | Median Dice | Lowest | Median distance (mm) |\n|---|---|---|---|")
    for name in AHA_NUMBERS:
        dice, mda_mm = np.transpose([row[name] for row in rows])
        print(f"| `{name}` | {np.median(dice):.2f} | {dice.min():.2f} | {np.median(mda_mm):.1f} |")


if __name__ == "__main__":
    main([Path(folder) for folder in sys.argv[1:]])
