"""A structure as polygons in parallel planes, each of which stands for a slab. No image is needed."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import is_not
from pathlib import Path

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely.geometry.base import BaseGeometry

from contournode.anatomy.structures import Structure, standard_name
from contournode.dose.caveats import Caveat, CaveatKind
from contournode.dose.extent import cut_ends, gap_mm
from contournode.dose.slabs import SAME_PLANE_MM, Slabs, from_planes, on_slices
from contournode.errors import ContournodeError
from contournode.formats.dicom.files import describe, printable
from contournode.formats.dicom.rtstruct_reader import StoredRoi, read_stored_rois
from contournode.geometry.contours import Roi, rings_by_slice
from contournode.geometry.grids import Floats, SliceStack
from contournode.geometry.polygons import shape_of, signed_area, untangled
from contournode.results import FLAGGED, NoteKind, StructureSet

_OFF_PLANE_MM = 0.25  # exports round their coordinates
_TAIL_MM = 4  # networks tail off just short of a scan's end
_REDRAWN_MM = 10  # an organ that has grown by less was only touched up
_AUTOMATIC = "_auto"  # ends our name for a structure that the clinic has drawn too
_CAVEATS: dict[str, CaveatKind] = {
    NoteKind.PARTIAL: CaveatKind.CUT,
    NoteKind.CUT: CaveatKind.CUT,
    NoteKind.GUESSED: CaveatKind.GUESSED,
    NoteKind.INTERPOLATED: CaveatKind.INTERPOLATED,
    FLAGGED: CaveatKind.FLAGGED,
}


@dataclass(frozen=True, eq=False)
class Outlines:
    structure: Structure
    axes: Floats  # (3, 3): two unit vectors in the planes, then their normal
    slabs: Slabs
    rings: Sequence[Sequence[Floats]]  # for each plane, (n, 2) in mm, combined by the even-odd rule
    frame_of_reference_uid: str | None = None
    caveats: tuple[Caveat, ...] = ()
    is_automatic: bool = False  # whether contournode drew it
    model_version: str = ""  # with which it did
    stored_in: tuple[str, str] | None = None  # its set's label and approval status
    known_as: str | None = None  # its standard name, where its own does not tell
    cut_faces_mm: tuple[Floats, ...] = ()  # the (n, 3) outlines at which the scan's ends cut it

    @property
    def name(self) -> str:
        return self.structure.name

    @property
    def plain_name(self) -> str:
        """Without the mark of an automatic contour."""
        return re.sub(rf"{_AUTOMATIC}\d*$", "", self.name)

    @property
    def standard_name(self) -> str | None:
        return self.known_as or standard_name(self.plain_name)

    @property
    def is_cut(self) -> bool:
        return Caveat(CaveatKind.CUT) in self.caveats

    @property
    def shapes(self) -> list[BaseGeometry]:
        return [shape_of(rings) for rings in self.rings]

    @property
    def width_mm(self) -> float:
        """The upper quartile over the planes of the widest circle that fits: a tube's diameter, at any slant."""
        radii = shapely.maximum_inscribed_circle([shape for shape in self.shapes if shape.area], 0.02)
        return 2 * float(np.percentile(shapely.length(radii), 75)) if len(radii) else 0.0

    def is_parallel_to(self, normal: Floats) -> bool:
        return bool(abs(self.axes[2] @ normal) > 0.99999)

    def contains(self, points_mm: Floats) -> NDArray[np.bool_]:
        """For (n, 3) points in DICOM patient coordinates."""
        x, y, heights_mm = self.axes @ points_mm.T
        planes, inside = np.array(self.slabs.holding(heights_mm)), np.zeros(len(points_mm), dtype=bool)
        for plane in np.unique(planes[planes >= 0]):
            here = planes == plane
            for ring in self.rings[plane]:
                inside[here] ^= shapely.contains_xy(shapely.polygons(ring), x[here], y[here])
        return inside


def outlines_of(rois: Iterable[Roi], stack: SliceStack, frame_of_reference_uid: str | None = None) -> list[Outlines]:
    """ROIs on a scan's slices. Each slice's slab reaches halfway to its neighbours."""
    axes = _axes(stack.normal * np.sign(stack.normal[np.abs(stack.normal).argmax()]))
    ct, to_plane = _slices(stack, axes), np.stack([stack.row_step_mm, stack.column_step_mm]) @ axes[:2].T
    origins_mm, heights_mm = stack.origins_mm @ axes[:2].T, stack.origins_mm @ axes[2]
    found = []
    for roi in rois:
        by_slice = rings_by_slice(roi.contours)
        order = sorted(by_slice, key=lambda index: heights_mm[index])
        rings = [[ring @ to_plane + origins_mm[index] for ring in by_slice[index]] for index in order]
        slabs = ct[ct.nearest(heights_mm[order])]
        own = Outlines(roi.structure, axes, slabs, rings, frame_of_reference_uid, _caveats(roi))
        found.append(_with_extent(own, ct))
    return found


def outlines_of_result(result: StructureSet) -> list[Outlines]:
    """What `contournode.contour` drew, on the CT's true slices."""
    if result.frame_of_reference_uid is None:
        raise ContournodeError("Only a DICOM scan says whether a dose was calculated on it; contour the DICOM CT.")
    found = outlines_of(result.rois, result.stack, result.frame_of_reference_uid)
    version = result.model_version
    return [replace(own, is_automatic=True, model_version=version, known_as=result[own.name].drawn_as) for own in found]


def read_structures(
    path: Path, stack: SliceStack | None = None, known_as: Mapping[str, str] | None = None
) -> list[Outlines]:
    """Every ROI of an RTSTRUCT.

    Args:
        path: The file.
        stack: The slices of its CT. Without them the body's outline stands for them, or else the longest ROI.
        known_as: The standard name of each structure that is under a name of its own.
    """
    found = [_as_stored(roi, path, (known_as or {}).get(roi.structure.name)) for roi in read_stored_rois(path)]
    guides = sorted(
        (own for own in found if len(own.rings) > 1 and own.slabs.length_mm),
        key=lambda own: (not is_body(own), -round(own.slabs.length_mm), len(own.rings)),
    )
    placed = []
    for own in found:
        if not own.rings:
            placed.append(own)
        elif stack is not None and own.is_parallel_to(stack.normal):
            ct = _slices(stack, own.axes)
            slabs = on_slices(own.slabs.heights_mm, ct)
            placed.append(_with_extent(_guided(own, ct) if slabs is None else replace(own, slabs=slabs), ct))
        elif guide := next((other for other in guides if other.is_parallel_to(own.axes[2])), None):
            own = own if own is guide else _guided(own, guide.slabs)
            placed.append(_with_extent(own, guide.slabs if is_body(guide) else None))
        else:
            placed.append(own)
    return placed


def beside(clinics: Sequence[Outlines], ours: Sequence[Outlines]) -> list[Outlines]:
    """Two sets as one. Ours are marked where the clinic has drawn the same, and copies of the clinic's are dropped."""
    merged = {own.name: own for own in clinics if own.rings}
    names, organs = set(merged), {own.standard_name for own in merged.values()} - {None}
    for own in ours:
        if own.is_automatic and own.name == own.plain_name and (own.name in names or own.standard_name in organs):
            own = replace(own, structure=replace(own.structure, name=own.name + _AUTOMATIC))
        merged.setdefault(own.name, own)
    return list(merged.values())


def cut_as_before(corrected: Sequence[Outlines], automatic: Sequence[Outlines]) -> list[Outlines]:
    """A planning system drops our mark of a cut organ. It is still cut off, unless someone has moved that end."""
    cut = {own.standard_name or own.name: own for own in automatic if own.rings and own.is_cut}

    def is_still_cut(own: Outlines) -> bool:
        before = cut.get(own.standard_name or own.name)
        if before is None or not own.rings or not own.is_parallel_to(before.axes[2]):
            return False
        ours, theirs = before.slabs.heights_mm, own.slabs.heights_mm
        if before.cut_faces_mm:
            faces_mm = np.array([face[0] @ before.axes[2] for face in before.cut_faces_mm])
            return bool(np.any(np.abs(faces_mm[:, None] - theirs[[0, -1]]) <= _TAIL_MM))
        return bool(ours[0] - _REDRAWN_MM <= theirs[0] and theirs[-1] <= ours[-1] + _REDRAWN_MM)

    marked = Caveat(CaveatKind.CUT)
    return [
        replace(own, caveats=(marked, *own.caveats)) if not own.is_cut and is_still_cut(own) else own
        for own in corrected
    ]


def is_body(outlines: Outlines) -> bool:
    return outlines.structure.interpreted_type == "EXTERNAL" or outlines.standard_name == "Body"


def _slices(stack: SliceStack, axes: Floats) -> Slabs:
    return Slabs.of_slices(np.sort(stack.origins_mm @ axes[2]))


def _caveats(roi: Roi | StoredRoi) -> tuple[Caveat, ...]:
    kinds = dict.fromkeys(_CAVEATS[code] for code in roi.codes if code in _CAVEATS)
    return (*map(Caveat, kinds), *(Caveat(CaveatKind.AS_READ, (remark,)) for remark in roi.remarks))


def _guided(own: Outlines, slices: Slabs) -> Outlines:
    slabs, is_sparse = from_planes(own.slabs.heights_mm, slices)
    return replace(own, slabs=slabs, caveats=own.caveats + (Caveat(CaveatKind.SKIPS_SLICES),) * is_sparse)


def _with_extent(own: Outlines, scan: Slabs | None) -> Outlines:
    """With what it lacks, whoever drew it."""
    if not own.rings:
        return own
    areas = np.array([max((abs(signed_area(ring)) for ring in rings), default=0) for rings in own.rings])
    faces_mm = [
        np.insert(np.concatenate(own.rings[end]), 2, own.slabs.heights_mm[end], axis=1) @ own.axes
        for end in cut_ends(areas, own.slabs, own.standard_name, scan, _TAIL_MM * own.is_cut)
    ]
    caveats = (Caveat(CaveatKind.CUT),) * bool(faces_mm and not own.is_cut) + own.caveats
    if missing_mm := gap_mm(areas, own.slabs, own.standard_name):
        caveats += (Caveat(CaveatKind.GAPS, (missing_mm,)),)
    return replace(own, caveats=caveats, cut_faces_mm=tuple(faces_mm))


def _axes(normal: Floats) -> Floats:
    first = np.eye(3)[0 if abs(normal[0]) < 0.8 else 1]
    first = first - (first @ normal) * normal
    first /= np.linalg.norm(first)
    return np.stack([first, np.cross(normal, first), normal])


def _normal(polygons_mm: Sequence[Floats]) -> Floats:
    if all(np.ptp(points[:, 2]) < SAME_PLANE_MM for points in polygons_mm):
        return np.array([0.0, 0.0, 1.0])
    centred = np.concatenate([points - points.mean(axis=0) for points in polygons_mm])
    normal = np.linalg.eigh(centred.T @ centred).eigenvectors[:, 0]
    return np.asarray(normal * np.sign(normal[np.abs(normal).argmax()]))


def _as_stored(roi: StoredRoi, path: Path, known_as: str | None) -> Outlines:
    """With the slabs that its own planes give."""
    axes = _axes(_normal(roi.polygons_mm))
    turned = [points @ axes.T for points in roi.polygons_mm]
    if any(np.ptp(points[:, 2]) > _OFF_PLANE_MM for points in turned):
        raise ContournodeError(
            f"{describe(path)} has contours of {printable(roi.structure.name)} that do not lie in parallel planes; "
            "export it on the CT's slices."
        )
    each_mm = np.array([points[:, 2].mean() for points in turned])
    heights_mm = np.unique(each_mm)
    heights_mm = heights_mm[np.diff(heights_mm, prepend=-np.inf) > SAME_PLANE_MM]
    stored: list[list[Floats]] = [[] for _ in heights_mm]
    for place, points in zip(np.searchsorted(heights_mm, each_mm, side="right") - 1, turned, strict=True):
        stored[place].append(points[:, :2])
    rings, caveats = [untangled(own, xor=roi.is_xor) for own in stored], _caveats(roi)
    if not roi.is_xor and (tangled := sum(map(is_not, rings, stored))):
        caveats += (Caveat(CaveatKind.OVERLAPS, (tangled,)),)
    slabs = from_planes(heights_mm)[0] if rings else Slabs(heights_mm, heights_mm, heights_mm)
    own = Outlines(roi.structure, axes, slabs, rings, roi.frame_of_reference_uid, caveats, known_as=known_as)
    is_automatic = roi.model_version is not None or own.name != own.plain_name
    stored_in = roi.set_label, roi.set_approval
    return replace(own, is_automatic=is_automatic, model_version=roi.model_version or "", stored_in=stored_in)
