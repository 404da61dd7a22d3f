"""From a drawing of the organs, which may correct a network's proposal, to the thoracic and chest label maps."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from contournode.geometry.grids import Box, Floats, widened
from recipes.labelling.case import Case, Labels, Mask
from recipes.labelling.drawing import Drawing, Figure
from recipes.labelling.shapes import loft_depth, tube_depth

# In each map, a later structure wins over an earlier one.
COLOURS = {
    "thoracic": {
        "Lung_L": (70, 130, 255),
        "Lung_R": (0, 170, 170),
        "Heart": (255, 60, 60),
        "Esophagus": (0, 255, 0),
        "SpinalCord": (255, 0, 255),
    },
    "chest": {
        "Breast_L": (255, 150, 200),
        "Breast_R": (200, 150, 255),
        "Liver": (210, 130, 50),
        "Spleen": (160, 90, 255),
        "Stomach": (190, 255, 0),
        "Ribs": (0, 255, 255),
        "VBs": (255, 220, 0),
        "Humerus_L": (255, 120, 0),
        "Humerus_R": (120, 255, 160),
        "Glnd_Thyroid": (255, 80, 160),
        "A_Aorta": (255, 170, 130),
        "Trachea": (255, 255, 255),
        "Bronchus_Prox": (130, 200, 255),
    },
}
NAMES = [name for colours in COLOURS.values() for name in colours]
BONES = ("Ribs", "VBs", "Humerus_L", "Humerus_R")
AIRWAYS = ("Trachea", "Bronchus_Prox")
SOLID = ("Heart", "Liver", "Spleen", "Glnd_Thyroid", "A_Aorta", "Breast_L", "Breast_R")  # these hold no air
BONE_HU, AIR_HU = 130, -450
CANAL_HU = 65  # a hole in a vertebra that is darker than this is the spinal canal
AIRWAY_WALL_MM = 2.4
UNDER_SKIN_MM = 5
LAST_OF_TRACHEA_MM = 20
CRUMB_ML = 0.15


def build_maps(drawing: Drawing, case: Case, proposal: Path) -> dict[str, Labels]:
    proposed = dict(np.load(proposal)) if proposal.exists() else {}
    for labels in proposed.values():
        labels[:, _back_row(case) :] = 0  # the couch, and the air under it
    maps = {}
    for kind, names in COLOURS.items():
        labels = maps[kind] = np.zeros(case.hu.shape, np.uint8)
        for value, name in enumerate(names, start=1):
            figure = drawing.figures.get(name, Figure())
            mask = proposed[kind] == value if proposed and not figure.fresh else np.zeros(labels.shape, bool)
            _edit(mask, name, figure, case)
            for box in boxes_of(mask, 8):
                labels[box][_finished(mask[box], name, figure, case, box)] = value
    _end_trachea(maps["chest"], case)
    return maps


def describe(maps: dict[str, Labels], case: Case, names: Mapping[str, Collection[str]] = COLOURS) -> Iterator[str]:
    for kind, labels in maps.items():
        boxes = ndimage.find_objects(labels, len(names[kind]))
        for value, (name, box) in enumerate(zip(names[kind], boxes, strict=True), start=1):
            if box is None:
                yield f"{name}: none"
                continue
            mask = labels[box] == value
            pieces, count = ndimage.label(mask, np.ones((3, 3, 3)))
            text = (
                f"{name}: {mask.sum() * case.spacing_mm.prod() / 1000:.0f} ml, slices {box[0].start}:{box[0].stop - 1}"
            )
            if count > 1 and name not in ("Ribs", "VBs"):
                voxels = [np.argwhere(pieces == piece) + [axis.start for axis in box] for piece in range(1, count + 1)]
                text += ", PIECES " + " ".join("{1},{3},{2}({0})".format(len(v), *v[len(v) // 2]) for v in voxels[:8])
            yield text


def _back_row(case: Case) -> int:
    thick = ndimage.minimum_filter(case.hu[::8] > AIR_HU, (1, 15, 15))
    return int(np.flatnonzero(thick.any(axis=(0, 2)))[-1]) + 7


def boxes_of(mask: Mask, margin_px: int) -> list[Box]:
    return [widened(box, (0, margin_px, margin_px), mask.shape) for box in ndimage.find_objects(mask.view(np.uint8))]


def _edit(mask: Mask, name: str, figure: Figure, case: Case) -> None:
    """A part replaces the slices that it spans, unless its name starts with "add" or "cut"."""
    parts = [(part, *loft_mask(loft, case)) for part, loft in figure.lofts.items()]
    parts += [(part, *tube_mask(tube, case)) for part, tube in figure.tubes.items()]
    for part, box, drawn in parts:
        if not part.startswith(("add", "cut")):
            mask[box[0].start + np.flatnonzero(drawn.any(axis=(1, 2)))] = False
    for part, box, drawn in parts:
        if not part.startswith("cut"):
            mask[box] |= drawn if part.startswith("addmarrow") else _fitted(drawn, name, case.hu[box])
    for part, box, drawn in parts:
        if part.startswith("cut"):
            mask[box] &= ~drawn
    kept = range(len(mask))[figure.keep]
    mask[: kept.start] = mask[kept.stop :] = False


def _around(points: Floats, reach_mm: float, case: Case) -> Box:
    low, high = np.floor(points.min(axis=0)).astype(int), np.ceil(points.max(axis=0)).astype(int) + 1
    box = [slice(start, stop) for start, stop in zip(low.tolist(), high.tolist(), strict=True)]
    return widened(box, np.ceil(reach_mm / case.spacing_mm).astype(int).tolist(), case.hu.shape)


def loft_mask(loft: dict[int, Floats], case: Case) -> tuple[Box, Mask]:
    box = _around(np.concatenate([np.insert(points, 0, index, axis=1) for index, points in loft.items()]), 12, case)
    outlines = {index - box[0].start: points - (box[1].start, box[2].start) for index, points in loft.items()}
    return box, loft_depth(outlines, case.hu[box].shape, case.spacing_mm, rounded=False) > 0


def tube_mask(tube: Floats, case: Case, *, rounded: bool = False) -> tuple[Box, Mask]:
    box = _around(tube[:, :3], tube[:, 3].max() + 6, case)
    points = tube - [*(axis.start for axis in box), 0]
    return box, tube_depth(points, case.hu[box].shape, case.spacing_mm, rounded=rounded) > 0


def _fitted(drawn: Mask, name: str, hu: NDArray[np.int16]) -> Mask:
    """Bone and airways are found by their HU inside what was drawn."""
    if name in AIRWAYS:
        lumen = drawn & (hu < AIR_HU)
        for plane in lumen:  # a sliver of the lung beside the airway is not part of it
            pieces, _ = ndimage.label(plane)
            sizes = np.bincount(pieces.ravel()) * (np.arange(pieces.max() + 1) > 0)
            plane &= (sizes > sizes.max() / 2)[pieces]
        return lumen
    return bone_within(drawn, hu, name) if name in BONES else drawn


def bone_within(drawn: Mask, hu: NDArray[np.int16], name: str) -> Mask:
    bone = drawn & (ndimage.gaussian_filter(hu, (0, 0.7, 0.7), output=np.float32) > BONE_HU)
    bone |= ndimage.binary_closing(bone, ndimage.generate_binary_structure(2, 1)[None], 2)
    for plane, values in zip(bone, hu, strict=True):
        holes, count = ndimage.label(ndimage.binary_fill_holes(plane) & ~plane)
        is_marrow = ndimage.mean(values, holes, range(1, count + 1)) > (CANAL_HU if name == "VBs" else AIR_HU)
        plane |= np.r_[False, is_marrow][holes]
    return bone & drawn


def _finished(mask: Mask, name: str, figure: Figure, case: Case, box: Box) -> Mask:
    spacing_mm = case.spacing_mm
    if name in SOLID:
        mask &= case.hu[box] > AIR_HU
    if name.startswith("Breast"):
        for plane, hu in zip(mask, case.hu[box[0]], strict=True):
            body = ndimage.binary_fill_holes(hu > AIR_HU)[box[1:]]
            plane &= ndimage.distance_transform_edt(body, spacing_mm[1:]) > UNDER_SKIN_MM
    pieces, _ = ndimage.label(mask, np.ones((3, 3, 3)))
    wanted = np.bincount(pieces.ravel()) * spacing_mm.prod() / 1000 >= (0.03 if name in AIRWAYS else CRUMB_ML)
    if figure.drop is not None:
        voxels = np.argwhere(mask)
        for point in figure.drop - [axis.start for axis in box]:
            distances_mm = np.linalg.norm((voxels - point) * spacing_mm, axis=1)
            wanted[pieces[tuple(voxels[distances_mm.argmin()])]] &= distances_mm.min() > 10
    mask = mask & wanted[pieces]
    if name in AIRWAYS and mask.any():
        mask = ndimage.distance_transform_edt(~mask, spacing_mm) <= AIRWAY_WALL_MM
    return mask


def _end_trachea(chest: Labels, case: Case) -> None:
    """A voxel has one label, so the stretch that both airways hold goes to the bronchial tree."""
    trachea, tree = (list(COLOURS["chest"]).index(name) + 1 for name in AIRWAYS)
    slices = np.flatnonzero((chest == trachea).any(axis=(1, 2)))
    if len(slices) and (chest == tree).any():
        last = chest[slices[0] : slices[0] + round(LAST_OF_TRACHEA_MM / case.spacing_mm[0])]
        last[last == trachea] = tree
