"""An RTSTRUCT from any system. No outline is lost, cancelled or given to another ROI without a remark or a refusal."""

import re
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset
from pydicom.dataelem import RawDataElement
from pydicom.tag import BaseTag, Tag
from pydicom.uid import RTStructureSetStorage

from contournode.anatomy.structures import Structure
from contournode.errors import ContournodeError
from contournode.formats.dicom.derived import MAKER, OWN_SCHEME, line
from contournode.formats.dicom.files import (
    attribute,
    describe,
    is_dicom,
    optional,
    printable,
    read_header,
    reading_attribute,
    refusing_damage,
    unusable,
)
from contournode.formats.dicom.scan import Scan
from contournode.geometry.contours import Contour, Roi, rasterise, rings_by_slice
from contournode.geometry.grids import Floats, SliceStack
from contournode.geometry.polygons import untangled
from contournode.geometry.rings import Rings

_GEOMETRIC_TYPE, _CONTOUR_DATA = Tag("ContourGeometricType"), Tag("ContourData")
_OFF_PLANE_SLICES = 0.25  # exports round their coordinates; further off than this, they were drawn on other slices


@dataclass(frozen=True, eq=False)
class StoredRoi:
    """An ROI as its file has it."""

    structure: Structure  # under its name in the file, to which a name that repeats has its ROI number added
    frame_of_reference_uid: str
    polygons_mm: Sequence[Floats]  # the closed ones, each (n, 3)
    is_xor: bool  # whether polygons that overlap cancel
    description: str
    remarks: tuple[str, ...]
    model_version: str | None  # if contournode drew it
    codes: tuple[str, ...]  # as `Roi.codes`
    set_label: str
    set_approval: str


def read_masks(path: Path, scan: Scan) -> dict[str, NDArray[np.bool_]]:
    """Each ROI's voxels, by its name in the file."""
    return {roi.structure.name: rasterise(roi.contours, scan.stack) for roi in read_rois(path, scan)}


def read_rois(path: Path, scan: Scan, *, only: Container[str] | None = None) -> list[Roi]:
    """Each ROI, perhaps empty, with its closed contours matched to slices by position.

    Raises ContournodeError for a file that is damaged or ambiguous, or was not drawn on this scan.
    """
    stored = read_stored_rois(path, only=only)
    frame_uid = scan.header.FrameOfReferenceUID
    if any(roi.frame_of_reference_uid != frame_uid for roi in stored):
        raise ContournodeError(
            f"{describe(path)} has another frame of reference than the CT; give the CT that it was drawn on."
        )
    return [_on_slices(roi, scan.stack, path) for roi in stored]


def read_stored_rois(path: Path, *, only: Container[str] | None = None) -> list[StoredRoi]:
    """Raises ContournodeError for a file that is damaged, or in which an ROI's outlines are in doubt."""
    dataset = read_header(path) if is_dicom(path) else Dataset()
    with refusing_damage(describe(path)):
        if optional(dataset, "SOPClassUID") != RTStructureSetStorage:
            raise ContournodeError(f"{describe(path)} is not an RTSTRUCT; give a DICOM structure set.")
        stored = dataset.get_item("ROIContourSequence")
        if isinstance(stored, RawDataElement) and len(stored.value or b"") < stored.length:
            raise EOFError("The file ends among its contours, which pydicom would read as far as they go.")
        definitions = _by_number(dataset, "StructureSetROISequence", "ROINumber")
        drawings = _by_number(dataset, "ROIContourSequence", "ReferencedROINumber")
        kinds = {
            optional(item, "ReferencedROINumber"): str(optional(item, "RTROIInterpretedType") or "")
            for item in optional(dataset, "RTROIObservationsSequence") or ()
        }
        rois: dict[str, StoredRoi] = {}
        for number in definitions | drawings:
            rivals = definitions.get(number, [Dataset()])
            names = list(dict.fromkeys(str(attribute(item, "ROIName") or f"ROI {number}") for item in rivals))
            if only is not None and not any(name in only for name in names):
                continue
            if len(names) > 1:
                raise ContournodeError(
                    f"{describe(path)} gives the ROI Number {number} to both {printable(names[0])} and "
                    f"{printable(names[1])}, so their outlines cannot be told apart; export it again."
                )
            name, own = names[0], drawings.get(number, [])
            while name in rois:
                name = f"{name} ({number})"
            polygons_mm, is_xor, remarks = _outlines(own, name)
            if len(own) > 1 and (bare := definitions.keys() - drawings.keys()):
                raise ContournodeError(
                    f"{describe(path)} has {len(own)} sets of outlines under the ROI Number {number} and none under "
                    f"{min(bare)}, so they cannot be told apart; export it again."
                )
            if len(own) > 1:
                remarks.append(f"{printable(name)} is stored in {len(own)} parts, which are joined.")
            if number not in definitions:
                remarks.append(f"The outlines under the ROI Number {number} have no name, so they are called {name}.")
            rois[name] = StoredRoi(
                Structure(name, name, "", _color(own), interpreted_type=kinds.get(number, "")),
                str(attribute(rivals[0], "ReferencedFrameOfReferenceUID") or _frame_of_the_set(dataset)),
                polygons_mm,
                is_xor,
                str(optional(rivals[0], "ROIDescription") or ""),
                tuple(remarks),
                _model_version(rivals[0], dataset),
                tuple(
                    str(optional(code, "CodeValue"))
                    for code in optional(rivals[0], "DerivationCodeSequence") or ()
                    if optional(code, "CodingSchemeDesignator") == OWN_SCHEME
                ),
                str(optional(dataset, "StructureSetLabel") or ""),
                str(optional(dataset, "ApprovalStatus") or ""),
            )
        return list(rois.values())


def _by_number(dataset: Dataset, sequence: str, keyword: str) -> dict[int, list[Dataset]]:
    if (items := attribute(dataset, sequence)) is None:
        raise unusable(sequence)
    numbered = defaultdict(list)
    for item in items:
        with reading_attribute(keyword):
            numbered[int(item.get(keyword))].append(item)
    return dict(numbered)


def _model_version(definition: Dataset, dataset: Dataset) -> str | None:
    """An ROI has room for three models' names, so the whole list comes from the set, if that is still ours."""
    maker = str(optional(definition, "ROIGenerationDescription") or "")
    if not maker.startswith(MAKER):
        return None
    whole = "+".join(map(str, list(optional(dataset, "SoftwareVersions") or ())[1:]))
    return whole if maker == line(f"{MAKER} {whole}") else maker.removeprefix(MAKER).strip()


def _frame_of_the_set(dataset: Dataset) -> str:
    """For an ROI that names none."""
    items = [dataset, *(optional(dataset, "ReferencedFrameOfReferenceSequence") or ())]
    uids = [optional(item, "FrameOfReferenceUID") for item in items]
    uids += [optional(item, "ReferencedFrameOfReferenceUID") for item in dataset.StructureSetROISequence]
    if len(distinct := {str(uid) for uid in uids if uid}) != 1:
        raise unusable("ReferencedFrameOfReferenceUID")
    return distinct.pop()


def _color(drawings: Sequence[Dataset]) -> tuple[int, int, int]:
    """No colour is worth a refusal."""
    stored = drawings[0].get_item("ROIDisplayColor") if drawings else None
    numbers = re.findall(r"-?\d+(?:\.\d*)?", str(stored.value)[:64]) if stored else []
    red, green, blue = (round(np.clip(float(each), 0, 255)) for each in (numbers if len(numbers) == 3 else [255] * 3))
    return red, green, blue


def _outlines(drawings: Sequence[Dataset], name: str) -> tuple[list[Floats], bool, list[str]]:
    polygons_mm, is_xor, lines = [], False, 0
    for item in (item for drawing in drawings for item in attribute(drawing, "ContourSequence") or ()):
        with reading_attribute("ContourData"):
            kind = re.sub(b"[^A-Z]", b"", _raw(item, _GEOMETRIC_TYPE).upper()).decode()
            text = _raw(item, _CONTOUR_DATA).strip(b"\0 \\")
            points_mm = np.array(text.split(b"\\") if text else [], dtype=float).reshape(-1, 3)
        if not np.all(np.abs(points_mm) < 1e5):
            raise unusable("ContourData")
        if len(points_mm) < 3:
            continue
        # Besides the standard's terms, systems have their own for a polygon, such as INTERPOLATED_PLANAR.
        is_line = kind.startswith(("OPEN", "POINT"))
        if not is_line or (kind == "OPENPLANAR" and np.array_equal(points_mm[0], points_mm[-1])):
            polygons_mm.append(points_mm)
            is_xor |= kind.endswith("XOR")
        else:
            lines += 1
    remarks = [f"{printable(name)} has outlines that are not marked as closed ({lines}), which are left out."]
    return polygons_mm, is_xor, remarks if lines else []


def _raw(item: Dataset, tag: BaseTag) -> bytes:
    """Unparsed: a set has thousands of contours, and pydicom would make an object of each number."""
    element = item.get_item(tag)
    return b"" if element is None else element.value or b""


def _on_slices(roi: StoredRoi, stack: SliceStack, path: Path) -> Roi:
    name, placed, remarks = printable(roi.structure.name), [], list(roi.remarks)
    heights: dict[int, float] = {}
    counts = np.array([len(points_mm) for points_mm in roi.polygons_mm], np.intp)
    drawn = Rings(stack.to_index(np.concatenate([np.empty((0, 3)), *roi.polygons_mm])), counts)
    means = np.add.reduceat(drawn.points[:, 0], drawn.firsts) / counts
    offsets = np.abs(np.array(drawn.limits())[..., 0] - means.round()).max(axis=0)
    # Rounded, so that a point on a pixel's centre falls on the same side every time.
    in_plane = Rings(drawn.points[:, 1:].round(6), counts)
    is_repeated = (counts > 3) & (in_plane.points[drawn.firsts] == in_plane.points[drawn.firsts + counts - 1]).all(1)
    for points, mean, offset, repeats in zip(in_plane, means.tolist(), offsets, is_repeated, strict=True):
        if not 0 <= (index := round(mean)) < stack.shape[0]:
            continue
        # Two planes of contours on one slice would cancel each other under the even-odd rule.
        if abs(heights.setdefault(index, mean) - mean) > 0.1 or offset > _OFF_PLANE_SLICES:
            raise ContournodeError(
                f"{describe(path)} has contours of {name} that lie between the CT's slices; "
                "give the CT that it was drawn on."
            )
        placed.append(Contour(index, points[:-1] if repeats else points))
    if beyond := len(roi.polygons_mm) - len(placed):
        remarks.append(f"{name} has outlines past the ends of the CT ({beyond}), which are left out.")
    contours, tangled = [], 0
    for index, rings in rings_by_slice(placed).items():
        fit = untangled(rings, xor=roi.is_xor)
        tangled += fit is not rings
        contours += [Contour(index, ring) for ring in fit]
    if tangled and not roi.is_xor:
        remarks.append(f"{name} has outlines that overlap on {tangled} of its slices, where they are joined.")
    return Roi(roi.structure, tuple(contours), roi.description, tuple(remarks))
