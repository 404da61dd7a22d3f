"""What a reviewer changed in a structure set, ROI by ROI. It needs the slices' geometry, and no image."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import shapely

from contournode.anatomy.structures import spelling_key, standard_name
from contournode.evaluation.metrics import Agreement, measure
from contournode.formats.dicom.files import describe, read_header, refusing_damage
from contournode.formats.dicom.rtstruct_reader import read_rois, read_stored_rois
from contournode.formats.dicom.scan import Scan
from contournode.geometry.contours import Contour, box_of, rasterise
from contournode.geometry.grids import Floats, SliceStack

# Planning systems round and resample what they import, so an outline that moved no further than this was not edited.
# At a half, a whole pixel's edit of an outline that follows the pixels' edges would pass for that.
_NOISE_PIXELS = 0.4


@dataclass(frozen=True)
class RoiEdit:
    """Of an ROI that came back, or without a `returned_name` of one that did not."""

    roi_name: str
    returned_name: str | None = None
    is_edited: bool = False
    dice: float | None = None
    surface_dice: float | None = None
    added_path_mm: float | None = None


def measure_edits(
    original: Path,
    returned: Path,
    stack: SliceStack,
    model_names: Mapping[str, str],
    *,
    tolerance_mm: float,
    only: Container[str],
    is_independent: bool = False,
) -> list[RoiEdit]:
    """For the original's ROIs in `only` that have contours. `model_names` says what each written name stands for.

    A set that `is_independent` of the original is compared with those ROIs alone, even if the original holds its own.
    Raises ContournodeError when the returned file is damaged, or those ROIs do not lie on the slices.
    """
    scan = Scan(np.broadcast_to(np.int16(0), stack.shape), stack, read_header(original), {}, ())
    written: dict[str, Sequence[Contour]] = {roi.structure.name: () for roi in read_stored_rois(original)}
    written |= {roi.structure.name: roi.contours for roi in read_rois(original, scan, only=only)}
    with refusing_damage(describe(returned)):
        names = [str(item.get("ROIName") or "") for item in read_header(returned).StructureSetROISequence]
    partners = _partners([name for name in written if name in only or not is_independent], names, model_names)
    # The rest may be anything, such as a couch between the slices or a tumour drawn on an MR.
    wanted = {partners[name] for name, contours in written.items() if contours and name in partners}
    drawn = {roi.structure.name: roi.contours for roi in read_rois(returned, scan, only=wanted)}
    edits = []
    for name, before in written.items():
        if before and (after := drawn.get(partners.get(name, ""))):
            found = _agreement_if_edited(before, after, stack, tolerance_mm)
            figures = (found.dice, found.surface_dice, found.added_path_mm) if found else (1.0, 1.0, 0.0)
            edits.append(RoiEdit(name, partners[name], found is not None, *figures))
        elif before:
            edits.append(RoiEdit(name))
    return edits


def _partners(written: Sequence[str], returned: Sequence[str], model_names: Mapping[str, str]) -> dict[str, str]:
    """Pair by the same name, then by another spelling of it, then by the organ. What is ambiguous stays unpaired."""
    tests: list[Callable[[str, str], bool]] = [
        lambda ours, theirs: ours == theirs,
        lambda ours, theirs: spelling_key(ours) == spelling_key(theirs),
        lambda ours, theirs: model_names.get(ours) == (standard_name(theirs) or theirs),
    ]
    partners: dict[str, str] = {}
    for test in tests:
        for ours in written:
            fitting = {theirs for theirs in returned if theirs not in partners.values() and test(ours, theirs)}
            if ours not in partners and len(fitting) == 1:
                partners[ours] = fitting.pop()
    return partners


def _agreement_if_edited(
    before: Sequence[Contour], after: Sequence[Contour], stack: SliceStack, tolerance_mm: float
) -> Agreement | None:
    box = box_of([*before, *after], stack)
    drawn, corrected = rasterise(before, stack, box), rasterise(after, stack, box)
    for index, differing in enumerate(drawn != corrected, box[0].start):
        if differing.any():
            pixels = np.argwhere(differing) + np.array([box[1].start, box[2].start], float)
            if not all(_lies_on_outline(pixels, contours, index) for contours in (before, after)):
                return measure(corrected, drawn, stack, box, tolerance_mm=tolerance_mm)
    return None


def _lies_on_outline(pixels: Floats, contours: Sequence[Contour], slice_index: int) -> bool:
    rings = [np.vstack([each.points, each.points[:1]]) for each in contours if each.slice_index == slice_index]
    outline = shapely.MultiLineString(rings)
    shapely.prepare(outline)
    return bool(np.all(shapely.dwithin(outline, shapely.points(pixels), _NOISE_PIXELS)))
