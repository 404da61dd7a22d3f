"""The patient's outline, without the couch."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage

from contournode.anatomy.structures import AIR_HU
from contournode.cores import side_by_side
from contournode.geometry.grids import SliceStack, box_around
from contournode.geometry.volume import Volume, pixels_averaged
from contournode.pipeline.cropping import past_the_circle_mm
from contournode.pipeline.pieces import FACES, Mask, Pieces
from contournode.pipeline.region import IN_SLICE, SURE, Region, bounding_box, dilated, eroded, holes_in_slices

_PIXEL_MM = 2.0
_SKIN_HU = -450  # halfway between air and the fat under the skin
_HU_PER_LOGIT = 80
_THINNEST_SKIN_HU = -600  # over three pixels, which takes about 2.5 mm of tissue
_SOLID_HU = -250
_DENSEST_FLESH_HU = 130
_HARDWARE_HU = 80  # no skin is so dense
_THICKEST_HARDWARE_PIXELS = 10
_RIB_CAGE_PIXELS = 10  # from the lungs and heart
_BONE_HU = 400
_METAL_HU = 2500
_STREAK_PIXELS = 22  # so far from an implant, flesh can look as dense as hardware
_NARROW_PIXELS, _WIDE_PIXELS = 2, 6  # half the widths of the channels that are closed always, and for a reason
_NEIGHBOURS_MM = 8  # to the slices that show what a streak hides
_BY_THE_COUCH_MM = 20
_LIMB_MM = 26  # a piece that is nowhere this thick is a part of the couch, a cable or a mask
_THICKEST_BOARD_MM = 30
_BOARD_OVERHANG_MM = 36
_SLICES_AT_ONCE = 16  # few enough to stay in the processor's cache

Hu = NDArray[np.int16]


def body_field(image: Volume, organs: Iterable[Region]) -> Volume:
    """A signed field in the scan's own planes. The organs keep a lung inside that the field of view cuts open."""
    assert isinstance(image.lattice, SliceStack)
    rows, columns = (max(1, round(_PIXEL_MM / spacing)) for spacing in image.lattice.pixel_spacing_mm)
    stack = image.lattice.binned(rows, columns)
    field, hu = np.empty(stack.shape, np.float32), np.empty(stack.shape, np.int16)
    for slab in _slabs(len(hu)):
        mean = pixels_averaged(image.values[0, slab], rows, columns)
        hu[slab] = mean.ceil().short().cpu().numpy()  # up, so that it exceeds the same thresholds
        field[slab] = mean.sub_(_SKIN_HU).div_(_HU_PER_LOGIT).clamp_(-SURE, SURE).cpu().numpy()
    boards = _boards(_usual(hu > _SKIN_HU), stack.pixel_spacing_mm)
    hu[:, boards], field[:, boards] = AIR_HU, -SURE
    in_organs = np.zeros(hu.shape, bool)
    for organ in organs:
        box = box_around(stack, organ.grid.corners_mm())
        in_organs[box] |= organ.field_on(stack, box) > 0
    if (around := bounding_box((hu > _SKIN_HU) | in_organs, margin=4)) is not None:
        edge, hu, in_organs = _edge(hu, stack)[around[1:]], hu[around].copy(), in_organs[around].copy()
        inside, hardware = _inside(hu, in_organs, edge, max(stack.pixel_spacing_mm))
        between = _between(inside, max(round(_NEIGHBOURS_MM / np.median(stack.thicknesses_mm)), 1))
        added, dropped = _by_slabs(_corrections, hu, in_organs, inside, between, hardware)
        field[around][added], field[around][dropped] = SURE, -SURE
    return Volume(torch.from_numpy(field)[None], stack)


def _slabs(slices: int) -> list[slice]:
    return [slice(first, first + _SLICES_AT_ONCE) for first in range(0, slices, _SLICES_AT_ONCE)]


def _by_slabs(work: Callable[..., tuple[Mask, Mask]], *blocks: NDArray[Any]) -> list[Mask]:
    """Share out among the cores work that treats each slice alone."""
    answers = side_by_side(lambda slab: work(*(block[slab] for block in blocks)), _slabs(len(blocks[0])))
    return [np.concatenate(parts) for parts in zip(*answers, strict=True)]


def _inside(hu: Hu, in_organs: Mask, edge: Mask, pixel_mm: float) -> tuple[Mask, Mask]:
    """The patient, and the hardware that was taken off the skin."""
    solid, air = _by_slabs(_solid_and_air, hu, in_organs)
    is_low = _beside_the_couch(solid | air, hu > _SKIN_HU, round(_BY_THE_COUCH_MM / pixel_mm))
    solid, hardware = _by_slabs(partial(_flesh_and_hardware, is_low=is_low, edge=edge), hu, in_organs, solid, air)
    return _pieces_holding(solid, eroded(solid, round(_LIMB_MM / 2 / pixel_mm)), FACES), hardware


def _solid_and_air(hu: Hu, in_organs: Mask) -> tuple[Mask, Mask]:
    """What is solid, with all that it encloses, and the air that only something thin closes off."""
    solid = dilated(eroded(hu > _SOLID_HU)) | in_organs
    solid |= holes_in_slices(solid)
    tissue = hu.clip(np.int16(AIR_HU), np.int16(0))
    rows = tissue[:, :-2] + tissue[:, 1:-1] + tissue[:, 2:]
    is_thick = np.zeros_like(solid)
    is_thick[:, 1:-1, 1:-1] = rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:] > 9 * _THINNEST_SKIN_HU
    return solid, holes_in_slices(solid | (is_thick & (hu > _SKIN_HU)))


def _flesh_and_hardware(hu: Hu, in_organs: Mask, solid: Mask, air: Mask, is_low: Mask, edge: Mask) -> tuple[Mask, Mask]:
    if air.any() and (pockets := _pockets(hu, solid, air, is_low)).any():
        solid = solid | pockets | holes_in_slices(solid | pockets)
    hardware = _hardware(hu, solid, in_organs, edge)
    rest = dilated(eroded(solid & ~dilated(hardware), 2), 2)
    if hardware.any():
        # A port or a bone just under the skin leaves a notch, where a clamp leaves none.
        rest |= solid & dilated(hardware, 3) & _closed(rest, _WIDE_PIXELS)
    rest |= holes_in_slices(rest)
    # Where a hinge stands alone, it holds no flesh.
    return _pieces_holding(rest, eroded((hu > _SOLID_HU) & (hu <= _DENSEST_FLESH_HU), 2)), hardware


def _pockets(hu: Hu, solid: Mask, air: Mask, is_low: Mask) -> Mask:
    """Air under the skin, with the skin over it. A mask or a sheet that encloses air is thinner, or denser."""
    flesh = hu > _SKIN_HU
    pockets = Pieces(dilated(air, 2) & ~solid & (air | flesh), IN_SLICE)
    walls = pockets.sizes_within(flesh)
    is_skin = pockets.sizes_within(hu > _HARDWARE_HU) < 0.2 * walls
    return pockets.painted(is_skin & (pockets.sizes_within(flesh & is_low) < 0.3 * walls))


def _beside_the_couch(solid: Mask, flesh: Mask, pixels: int) -> Mask:
    """The rows or columns along the side on which the patient lies, where hollows of the back look like pockets."""
    patient, couch = (np.argwhere(_usual(mask)) for mask in (solid, flesh & ~dilated(solid, 3)))
    if not len(patient) or len(couch) < 2 * pixels:
        return np.zeros(solid.shape[1:], bool)
    towards = couch.mean(axis=0) - patient.mean(axis=0)
    axis = np.abs(towards).argmax()
    down = np.sign(towards[axis])
    return np.asarray(np.indices(solid.shape[1:])[axis] * down > np.quantile(patient[:, axis] * down, 0.99) - pixels)


def _usual(mask: Mask) -> Mask:
    """The pixels that it holds on most slices."""
    return np.asarray(mask.sum(axis=0, dtype=np.uint16) > len(mask) / 2)


def _edge(hu: Hu, stack: SliceStack) -> Mask:
    """Where the field of view cuts the patient, flesh is bare and too bright, as hardware is."""
    past_mm = past_the_circle_mm(np.moveaxis(np.indices(hu.shape[1:], dtype=float), 0, -1), stack)
    edge = np.pad(np.zeros(np.subtract(hu.shape[1:], 2), bool), 1, constant_values=True)
    if not (hu.max(axis=0)[past_mm > 6] > _SOLID_HU).any():
        edge |= past_mm > -6
    return edge


def _hardware(hu: Hu, solid: Mask, in_organs: Mask, edge: Mask) -> Mask:
    """Clamps, boards and wires meet the air. So, nearly, do a thin patient's ribs and sternum."""
    dense = Pieces((hu > _HARDWARE_HU) & ~in_organs, IN_SLICE)
    is_bare = dense.sizes_within(~eroded(solid, 2)) > 0.2 * dense.sizes
    is_bare &= dense.sizes_within(dilated(in_organs, _RIB_CAGE_PIXELS)) < 0.7 * dense.sizes
    hardware = dense.painted(is_bare) & ~eroded(solid, _THICKEST_HARDWARE_PIXELS)
    if (metal := hu > _METAL_HU).any():
        implants = metal & eroded(_closed(solid, _WIDE_PIXELS), _THICKEST_HARDWARE_PIXELS)
        hardware &= ~dilated(implants, _STREAK_PIXELS)
    return hardware & ~dilated(edge & (hu > _SOLID_HU), _THICKEST_HARDWARE_PIXELS + 2)


def _corrections(hu: Hu, in_organs: Mask, inside: Mask, between: Mask, hardware: Mask) -> tuple[Mask, Mask]:
    """The air that is part of the patient, and what looks like flesh and is not."""
    flesh, inside = hu > _SKIN_HU, inside | _channels(inside, hu, in_organs, between)
    # The mask says what is the patient, and the image places the skin within a pixel.
    inside |= dilated(inside) & flesh & ~hardware
    inside |= holes_in_slices(inside)
    return inside & ~flesh, flesh & ~inside


def _channels(inside: Mask, hu: Hu, in_organs: Mask, between: Mask) -> Mask:
    """What a streak or a track of air cuts into the patient. A fold of skin is long, and meets no bone or organ."""
    closed = _closed(inside, _WIDE_PIXELS)
    gaps, deep = closed & ~inside, eroded(closed, 4)
    inward = _pieces_holding(gaps, deep & dilated(inside & ((hu > _BONE_HU) | in_organs), 2))
    narrow_or_short = ~inside & (_closed(inside, _NARROW_PIXELS) | (dilated(gaps, 4) & between))
    return inward | _pieces_holding(narrow_or_short, deep)


def _closed(mask: Mask, pixels: int) -> Mask:
    roomy = np.pad(mask, ((0, 0), (pixels, pixels), (pixels, pixels)))
    return eroded(dilated(roomy, pixels), pixels)[:, pixels:-pixels, pixels:-pixels]


def _between(mask: Mask, slices: int) -> Mask:
    """Where the mask lies both above and below, within so many slices."""
    above, below = np.zeros_like(mask), np.zeros_like(mask)
    for step in range(1, slices + 1):
        above[:-step] |= mask[step:]
        below[step:] |= mask[:-step]
    return above & below


def _pieces_holding(mask: Mask, seeds: Mask, touching: Mask = IN_SLICE) -> Mask:
    if not (seeds := seeds & mask).any():
        return seeds
    pieces = Pieces(mask, touching)
    return pieces.painted(pieces.sizes_within(seeds) > 0)


def _boards(usual: Mask, pixel_mm: tuple[float, float]) -> Mask:
    """The rows or columns of a couch top: the same on most slices, and sticking out thinly at both ends."""
    boards = np.zeros_like(usual)
    for lines, found, (across_mm, along_mm) in ((usual, boards, pixel_mm), (usual.T, boards.T, pixel_mm[::-1])):
        thin = lines & ~ndimage.binary_opening(lines, np.ones((round(_THICKEST_BOARD_MM / across_mm), 1), bool))
        overhang = round(_BOARD_OVERHANG_MM / along_mm)
        for index, line in enumerate(lines):
            span = np.flatnonzero(line)
            is_one_long_run = len(span) * along_mm > 250 and len(span) == span[-1] - span[0] + 1
            # Not all of each end is thin, since a hollow couch has side walls.
            if is_one_long_run and all(thin[index, end].mean() > 0.7 for end in (span[:overhang], span[-overhang:])):
                found[index, span] = True
    return np.asarray(boards)
