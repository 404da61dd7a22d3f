"""From a drawing of the nodal levels, plexus, sternum, clavicles and kidneys to two label maps."""

import numpy as np
import SimpleITK
from numpy.typing import NDArray
from scipy import ndimage

from contournode.geometry.grids import Floats
from recipes.labelling.case import Case, Labels, Mask
from recipes.labelling.drawing import Drawing, Figure
from recipes.labelling.organs import AIR_HU, BONE_HU, boxes_of, loft_mask, tube_mask


def _paired(colours: dict[str, tuple[int, int, int]]) -> dict[str, tuple[int, int, int]]:
    return {f"{name}_{side}": colour for name, colour in colours.items() for side in "LR"}


# In each map, a later structure wins over an earlier one.
COLOURS = {
    "regional": _paired(
        {
            "LN_Ax_L1": (255, 80, 80),
            "LN_Ax_L3": (80, 255, 80),
            "LN_Ax_L2": (80, 160, 255),
            "LN_Interpec": (255, 0, 255),
            "LN_IMN": (255, 160, 0),
            "LN_Ax_L4": (0, 255, 255),
            "BrachialPlex": (255, 255, 0),
            "Clavicle": (255, 255, 255),
        }
    )
    | {"Sternum": (255, 220, 170)},
    "renal": _paired({"Kidney": (255, 200, 0)}),
}
NAMES = [name for colours in COLOURS.values() for name in colours]
OUTSIDE_THE_RIBS = ("LN_Ax_L1", "LN_Ax_L2", "LN_Interpec")
CHEST_WALL_MM = 6
CORTEX_HU, MARROW_HU = 200, 55
THIN_CORTEX_RISE_HU = 60
FAT_HU, DENSEST_HU = -25, 500
CLAVICLE_AXIS, CLAVICLE_REACH = (
    0.45,
    1.3,
)  # of its drawn radius: all bone within one is its own, and none past the other
_CROSS = ndimage.generate_binary_structure(2, 1)[None]


def build_maps(drawing: Drawing, case: Case) -> dict[str, Labels]:
    maps = {}
    for kind, names in COLOURS.items():
        labels = maps[kind] = np.zeros(case.hu.shape, np.uint8)
        for value, name in enumerate(names, start=1):
            figure = drawing.figures.get(name, Figure())
            drawn = _scaled(figure, CLAVICLE_REACH, case) if name.startswith("Clavicle") else _drawn(figure, case)
            if name == "Sternum":  # the clavicles' heads lie in its notches
                drawn &= ~np.isin(labels, [list(names).index(f"Clavicle_{side}") + 1 for side in "LR"])
            for box in boxes_of(drawn, 8):
                hu = ndimage.gaussian_filter(case.hu[box], (0, 0.7, 0.7), output=np.float32)
                if name.startswith("Clavicle"):
                    drawn[box] &= _own_basin(drawn[box], _scaled(figure, CLAVICLE_AXIS, case)[box], hu)
                labels[box][_fitted(drawn[box], name, hu, case.spacing_mm, drawing.bright_veins)] = value
    return maps


def _drawn(figure: Figure, case: Case) -> Mask:
    mask = np.zeros(case.hu.shape, bool)
    lofts = [loft_mask(loft, case) for loft in figure.lofts.values()]
    for box, part in lofts + [tube_mask(tube, case) for tube in figure.tubes.values()]:
        mask[box] |= part
    return mask


def _scaled(figure: Figure, factor: float, case: Case) -> Mask:
    mask = np.zeros(case.hu.shape, bool)
    for tube in figure.tubes.values():
        box, part = tube_mask(tube * (1, 1, 1, factor), case, rounded=True)
        mask[box] |= part
    return mask


def _own_basin(drawn: Mask, axis: Mask, hu: NDArray[np.float32]) -> Mask:
    """Part the bone from the coracoid, the first rib and bright veins, along the darkest way between them."""
    bright = hu > BONE_HU
    others = bright & ~ndimage.binary_dilation(drawn)
    seeds = SimpleITK.GetImageFromArray((2 * others + (axis & bright)).astype(np.uint8))
    depths = SimpleITK.GetImageFromArray(-hu.clip(BONE_HU, DENSEST_HU))
    basins = SimpleITK.GetArrayFromImage(SimpleITK.MorphologicalWatershedFromMarkers(depths, seeds, False))
    return np.asarray((basins == 1) | ~bright)


def _fitted(drawn: Mask, name: str, hu: NDArray[np.float32], spacing_mm: Floats, bright_veins: bool) -> Mask:
    if name == "Sternum":
        # Its marrow can be as dark as fat, and its cortex has gaps: it is all that lies between front and back.
        is_thin_cortex = (hu > MARROW_HU) & (hu - ndimage.grey_opening(hu, (1, 6, 1)) > THIN_CORTEX_RISE_HU)
        bone = ndimage.binary_closing(drawn & ((hu > BONE_HU) | is_thin_cortex), np.ones((1, 1, 7), bool))
        between = np.maximum.accumulate(bone, axis=1) & np.maximum.accumulate(bone[:, ::-1], axis=1)[:, ::-1]
        closed = between | ndimage.binary_closing(between, np.ones((3, 1, 5), bool))
        return _largest(ndimage.binary_opening(closed, _CROSS) & drawn)
    if name.startswith("Clavicle"):
        bone = drawn & (hu > BONE_HU)
        return _largest(_filled(bone | (ndimage.binary_closing(bone, _CROSS, 2) & (hu > MARROW_HU))))
    if name.startswith("Kidney"):
        return _largest(_filled(ndimage.binary_opening(drawn & (hu > FAT_HU), _CROSS, 2)))
    air = hu < AIR_HU
    if name.startswith(OUTSIDE_THE_RIBS):
        air = ndimage.binary_dilation(air, _CROSS, round(CHEST_WALL_MM / spacing_mm[1]))
    # The levels are drawn round the veins, which contrast makes as bright as bone.
    keeps_bright = bright_veins and name.startswith("LN_")
    return drawn & ~air & (keeps_bright | ~_filled(hu > CORTEX_HU))


def _filled(mask: Mask) -> Mask:
    return np.array([ndimage.binary_fill_holes(plane) for plane in mask])


def _largest(mask: Mask) -> Mask:
    pieces, _ = ndimage.label(mask)
    return np.asarray(mask & (pieces == np.bincount(pieces[mask], minlength=1).argmax()))
