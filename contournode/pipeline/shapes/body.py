"""The patient's outline, without the couch."""

from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage
from torch.nn import functional

from contournode.anatomy.structures import AIR_HU
from contournode.geometry.grids import SliceStack, box_around
from contournode.geometry.volume import Volume
from contournode.pipeline.cropping import past_the_circle_mm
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

Mask = NDArray[np.bool_]


def body_field(image: Volume, organs: Iterable[Region]) -> Volume:
    """A signed field in the scan's own planes. The organs keep a lung inside that the field of view cuts open."""
    assert isinstance(image.lattice, SliceStack)
    rows, columns = (max(1, round(_PIXEL_MM / spacing)) for spacing in image.lattice.pixel_spacing_mm)
    stack = image.lattice.binned(rows, columns)
    slabs = [functional.avg_pool2d(slab.float(), (rows, columns)) for slab in image.values[0].split(8)]
    hu = torch.cat(slabs).cpu().numpy()
    hu[:, _boards(hu > _SKIN_HU, stack.pixel_spacing_mm)] = AIR_HU
    in_organs = np.zeros(hu.shape, bool)
    for organ in organs:
        box = box_around(stack, organ.grid.corners_mm())
        in_organs[box] |= organ.field_on(stack, box) > 0
    field = ((hu - _SKIN_HU) / _HU_PER_LOGIT).clip(-SURE, SURE)
    if (around := bounding_box((hu > _SKIN_HU) | in_organs, margin=4)) is not None:
        slices = max(round(_NEIGHBOURS_MM / np.median(stack.thicknesses_mm)), 1)
        inside, hardware = _inside(
            hu[around], in_organs[around], _cut_edge(hu, stack)[around], max(stack.pixel_spacing_mm)
        )
        inside |= _channels(inside, hu[around], in_organs[around], slices)
        # The mask says what is the patient, and the image places the skin within a pixel.
        part = field[around]
        skin = dilated(inside) & (part > 0) & ~hardware
        inside |= holes_in_slices(inside | skin)
        part[inside & (part <= 0)] = SURE
        part[~(inside | skin) & (part > 0)] = -SURE
    return Volume(torch.from_numpy(field)[None], stack)


def _inside(hu: NDArray[np.float32], in_organs: Mask, cut_edge: Mask, pixel_mm: float) -> tuple[Mask, Mask]:
    """The patient, and the hardware that was taken off the skin."""
    solid = dilated(eroded(hu > _SOLID_HU)) | in_organs
    solid |= holes_in_slices(solid)
    if (pockets := _pockets(hu, solid, pixel_mm)).any():
        solid |= pockets | holes_in_slices(solid | pockets)
    streaked = hu > _METAL_HU
    if streaked.any():
        streaked = dilated(streaked & eroded(_closed(solid, _WIDE_PIXELS), _THICKEST_HARDWARE_PIXELS), _STREAK_PIXELS)
    dense, rib_cage = (hu > _HARDWARE_HU) & ~in_organs, dilated(in_organs, _RIB_CAGE_PIXELS)
    hardware = _bare_pieces(dense, solid, rib_cage) & ~streaked & ~cut_edge
    rest = dilated(eroded(solid & ~dilated(hardware), 2), 2)
    # A port or a bone just under the skin leaves a notch, where a clamp leaves none.
    solid = rest | (solid & dilated(hardware, 3) & _closed(rest, _WIDE_PIXELS))
    solid |= holes_in_slices(solid)
    # Where a hinge stands alone, it holds no flesh.
    solid = _pieces_holding(solid, eroded((hu > _SOLID_HU) & (hu < _DENSEST_FLESH_HU), 2), IN_SLICE)
    return _pieces_holding(solid, eroded(solid, round(_LIMB_MM / 2 / pixel_mm))), hardware


def _pockets(hu: NDArray[np.float32], solid: Mask, pixel_mm: float) -> Mask:
    """Air under the skin, with the skin over it. A mask or a sheet that encloses air is thinner, or denser."""
    flesh = hu > _SKIN_HU
    tissue = hu.clip(AIR_HU, 0).astype(np.int16)
    rows = tissue[:, :-2] + tissue[:, 1:-1] + tissue[:, 2:]
    walls = solid.copy()
    walls[:, 1:-1, 1:-1] |= flesh[:, 1:-1, 1:-1] & (
        rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:] > 9 * _THINNEST_SKIN_HU
    )
    air = holes_in_slices(walls)
    if not air.any():
        return air
    pockets, count = ndimage.label(dilated(air, 2) & ~solid & (air | flesh), IN_SLICE)
    is_wall = (pockets > 0) & flesh
    owners = pockets[is_wall]
    sizes = np.bincount(owners, minlength=count + 1)
    is_skin = np.bincount(owners, hu[is_wall] > _HARDWARE_HU, count + 1) < 0.2 * sizes
    is_low = np.broadcast_to(_beside_the_couch(solid | air, flesh, round(_BY_THE_COUCH_MM / pixel_mm)), air.shape)
    is_skin &= np.bincount(owners, is_low[is_wall], count + 1) < 0.3 * sizes
    return np.asarray(is_skin.take(pockets))


def _beside_the_couch(solid: Mask, flesh: Mask, pixels: int) -> Mask:
    """The rows or columns along the side on which the patient lies, where hollows of the back look like pockets."""
    patient, couch = (np.argwhere(mask.mean(axis=0) > 0.5) for mask in (solid, flesh & ~dilated(solid, 3)))
    if not len(patient) or len(couch) < 2 * pixels:
        return np.zeros(solid.shape[1:], bool)
    towards = couch.mean(axis=0) - patient.mean(axis=0)
    axis = np.abs(towards).argmax()
    down = np.sign(towards[axis])
    return np.asarray(np.indices(solid.shape[1:])[axis] * down > np.quantile(patient[:, axis] * down, 0.99) - pixels)


def _cut_edge(hu: NDArray[np.float32], stack: SliceStack) -> Mask:
    """Where the field of view cuts the patient, flesh is bare and too bright, as hardware is."""
    past_mm = past_the_circle_mm(np.moveaxis(np.indices(hu.shape[1:], dtype=float), 0, -1), stack)
    edge = np.pad(np.zeros(np.subtract(hu.shape[1:], 2), bool), 1, constant_values=True)
    if not (hu[:, past_mm > 6] > _SOLID_HU).any():
        edge |= past_mm > -6
    return dilated(edge & (hu > _SOLID_HU), _THICKEST_HARDWARE_PIXELS + 2)


def _bare_pieces(dense: Mask, solid: Mask, rib_cage: Mask) -> Mask:
    """Clamps, boards and wires meet the air. So, nearly, do a thin patient's ribs and sternum."""
    pieces, _ = ndimage.label(dense, IN_SLICE)
    owners = pieces[dense]
    sizes = np.bincount(owners, minlength=1)
    is_bare = np.bincount(owners, ~eroded(solid, 2)[dense], 1) > 0.2 * sizes
    is_bare &= np.bincount(owners, rib_cage[dense], 1) < 0.7 * sizes
    bare = np.zeros_like(dense)
    bare[dense] = is_bare[owners]
    return np.asarray(bare & ~eroded(solid, _THICKEST_HARDWARE_PIXELS))


def _channels(inside: Mask, hu: NDArray[np.float32], in_organs: Mask, slices: int) -> Mask:
    """What a streak or a track of air cuts into the patient. A fold of skin is long, and meets no bone or organ."""
    closed = _closed(inside, _WIDE_PIXELS)
    gaps, deep = closed & ~inside, eroded(closed, 4)
    inward = _pieces_holding(gaps, deep & dilated(inside & ((hu > _BONE_HU) | in_organs), 2), IN_SLICE)
    narrow_or_short = ~inside & (_closed(inside, _NARROW_PIXELS) | (dilated(gaps, 4) & _between(inside, slices)))
    return inward | _pieces_holding(narrow_or_short, deep, IN_SLICE)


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


def _pieces_holding(mask: Mask, seeds: Mask, touching: Mask | None = None) -> Mask:
    kept, seeds = np.zeros_like(mask), seeds & mask
    # Within slices, only those that hold a seed matter.
    slices = np.flatnonzero(seeds.any(axis=(1, 2))) if touching is IN_SLICE else np.arange(len(mask))
    if seeds.any() and (box := bounding_box(mask)) is not None:
        block = slices, box[1], box[2]
        pieces, count = ndimage.label(mask[block], touching)
        is_seeded = np.zeros(count + 1, bool)
        is_seeded[pieces[seeds[block]]] = True
        kept[block] = mask[block] if is_seeded[1:].all() else is_seeded.take(pieces)
    return kept


def _boards(solid: Mask, pixel_mm: tuple[float, float]) -> Mask:
    """The rows or columns of a couch top: the same on most slices, and sticking out thinly at both ends."""
    usual = solid.mean(axis=0) > 0.5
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
