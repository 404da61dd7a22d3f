"""Files to a scan, or to the reason why they are not one that can be contoured safely."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, FileMetaDataset
from pydicom.datadict import dictionary_description, keyword_for_tag
from pydicom.uid import MediaStorageDirectoryStorage

from contournode.cores import side_by_side
from contournode.errors import ContournodeError, MissingSlicesError, NotOurScanError, UnsafeScanError
from contournode.folders import files_under
from contournode.formats.dicom import limits
from contournode.formats.dicom.completeness import (
    CT_SOP_CLASSES,
    SAME_POSITION_MM,
    describe_gaps,
    gaps_in,
    is_projection,
    position_mm,
    why_not_a_slice,
)
from contournode.formats.dicom.files import (
    attribute,
    describe,
    is_dicom,
    optional,
    printable,
    read_header,
    read_header_and_length,
    read_pixels,
    refusing_damage,
)
from contournode.formats.dicom.frames import Frame, frames_of
from contournode.formats.dicom.pixels import decode_hu
from contournode.formats.dicom.scan import Scan
from contournode.geometry.grids import SliceStack, slice_normal
from contournode.geometry.values import (
    blank_slices,
    check_continuous,
    check_hounsfield,
    check_one_pass,
    describe_blank,
    jump_notes,
    sampled,
)

_GEOMETRY_TOLERANCE_MM = 0.1  # how far a slice's own pixels may lie from where the stack puts them
_SLICES_IN_A_ROW = 20
_THINNED_RATIO = 1.9  # of the step between slices to the stated spacing or thickness
_PIXEL_MODULE = range(0x00280002, 0x00280122)  # the tags from Samples per Pixel to Pixel Padding Range Limit
_PROJECTION = "a projection"


@dataclass(frozen=True, eq=False)
class _File:
    path: Path
    pixel_module: Dataset  # all that decoding needs, so that no header is parsed twice or held whole
    header_bytes: int


@dataclass(frozen=True)
class _Slice:
    file: _File
    frame: Frame
    position_mm: float
    patient: tuple[str, str]
    study_uid: str
    series_uid: str
    frame_of_reference_uid: str


def files_in(folder: Path) -> list[Path]:
    """Every file in a folder and below it, less the hidden ones that desktops leave."""
    if not folder.is_dir():
        raise ContournodeError(f"{printable(folder, length=300)} is not a folder; give the folder that holds the CT.")
    return [path for path in files_under(folder) if path.is_file()]


def read_scan(files: Sequence[Path], *, allow_gaps: bool = False, allow_projections: bool = False) -> Scan:
    """Read the one axial CT series among some files, in any order, and pass over everything else.

    Raises NotOurScanError when there is none, MissingSlicesError for a gap or a blank slice, and UnsafeScanError for
    any other fault.
    """
    slices = _find_slices(files, allow_projections)
    _check_one_series(slices)
    frame_notes = _check_one_frame_of_reference(slices)
    _check_one_geometry(slices)
    slices, phase_notes = _choose_phase(slices)
    planes = _group_by_plane(slices)
    if len(planes) < 2:
        raise NotOurScanError("The series has only one slice position; send the whole planning CT.")
    first = planes[0][0]
    limits.check_volume(len(planes), first.frame.rows, first.frame.columns)
    _check_one_acquisition([plane[0] for plane in planes])
    gap_notes = _check_gaps([plane[0].frame for plane in planes], allow_gaps=allow_gaps)
    stack = SliceStack.from_dicom(
        [plane[0].frame.origin_mm for plane in planes],
        first.frame.orientation,
        first.frame.pixel_spacing_mm,
        first.frame.rows,
        first.frame.columns,
    )
    hu = _decode(planes, stack)
    sample = sampled(hu)
    check_hounsfield(sample, stack)
    if blank := blank_slices(hu, stack):
        if not allow_gaps or len(planes) - len(blank) < 2:
            raise MissingSlicesError(
                f"{describe_blank(blank, stack)}; send the whole series again, or allow gaps for this scan."
            )
        gap_notes.append(f"{describe_blank(blank, stack)}, and left out on request.")
        kept = np.delete(np.arange(len(planes)), blank)
        hu, sample, planes = hu[kept], sample[kept], [planes[i] for i in kept]
        stack = replace(stack, origins_mm=stack.origins_mm[kept])
    check_one_pass(sample, stack)
    check_continuous(sample, stack)
    gap_notes = gap_notes or _unseen_notes([plane[0].frame for plane in planes], stack) or jump_notes(sample, stack)
    header = read_header(first.file.path)
    stored_text = _stored_text(header)
    projection_notes = ["The scan is a projection such as a MIP, on which organs are not their true size."]
    notes = [
        *frame_notes,
        *phase_notes,
        *(projection_notes if is_projection(header) else ()),
        *(gap_notes or _pitch_notes(stack)),
    ]
    images = tuple(plane[0].frame.reference for plane in planes)
    return Scan(hu, stack, header, stored_text, images, notes=tuple(notes), has_gaps=bool(gap_notes))


def _stored_text(header: Dataset) -> dict[str, bytes]:
    elements = (header.get_item(tag, keep_deferred=True) for tag in header.keys())  # noqa: SIM118
    return {keyword_for_tag(item.tag): item.value for item in elements if isinstance(item.value, bytes)}


def _find_slices(files: Sequence[Path], allow_projections: bool) -> list[_Slice]:
    slices: list[_Slice] = []
    others: Counter[str] = Counter()
    for path in files:
        # A file named as DICOM that does not start as DICOM may be a slice that was cut short.
        if not is_dicom(path):
            if path.suffix.lower() in (".dcm", ".ima"):
                raise UnsafeScanError(f"{describe(path)} is damaged or is not DICOM; export it again, or remove it.")
            others["not DICOM"] += 1
            continue
        header, header_bytes = read_header_and_length(path)
        if absent := _absent_from_a_whole_file(header):
            raise UnsafeScanError(
                f"{describe(path)} is incomplete, with no {dictionary_description(absent)}; export or send it again."
            )
        if kind := why_not_a_slice(header):
            others[kind] += 1
        elif not allow_projections and is_projection(header):
            others[_PROJECTION] += 1
        else:
            slices += _slices_of(path, header, header_bytes)
    if not slices and others[_PROJECTION]:
        raise NotOurScanError(
            "The scan is a projection such as a MIP, on which organs are not their true size; "
            "send the planning CT, or allow projections."
        )
    if not slices:
        found = ", ".join(f"{count} {'is' if count == 1 else 'are'} {kind}" for kind, count in others.most_common())
        raise NotOurScanError(f"No file is an axial CT image ({found or 'there are none'}); send the planning CT.")
    return slices


def _absent_from_a_whole_file(header: Dataset) -> str | None:
    """A file may end before it has said what it is. Passing over it could drop the scan's last slice unseen."""
    declared = optional(header.file_meta, "MediaStorageSOPClassUID")
    needed = ("SOPClassUID", "Rows") if declared in CT_SOP_CLASSES else ("SOPInstanceUID",)
    return None if declared == MediaStorageDirectoryStorage else next((k for k in needed if k not in header), None)


def _slices_of(path: Path, header: Dataset, header_bytes: int) -> list[_Slice]:
    with refusing_damage(describe(path)):
        frames = frames_of(header)
        uids = []
        for keyword in ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID"):
            if not (uid := attribute(header, keyword)):
                raise UnsafeScanError(
                    f"{describe(path)} has no {dictionary_description(keyword)}, which a structure set must refer to; "
                    "export the scan with its UIDs."
                )
            uids.append(str(uid))
        patient = (
            str(attribute(header, "PatientID") or "").strip(),
            str(attribute(header, "PatientName") or "").rstrip("^ "),
        )
    pixel_module = Dataset({tag: element for tag, element in header.items() if int(tag) in _PIXEL_MODULE})
    pixel_module.file_meta = FileMetaDataset()
    pixel_module.file_meta.TransferSyntaxUID = header.file_meta.TransferSyntaxUID
    pixel_module.set_original_encoding(*header.original_encoding)
    file = _File(path, pixel_module, header_bytes)
    return [_Slice(file, frame, position_mm(frame.origin_mm, frame.orientation), patient, *uids) for frame in frames]


def _check_one_series(slices: Sequence[_Slice]) -> None:
    counts = Counter(item.series_uid for item in slices)
    if len(counts) > 1:
        listed = ", ".join(f"{printable(uid)} with {count} slices" for uid, count in counts.most_common(12))
        raise UnsafeScanError(f"The files hold {len(counts)} CT series ({listed}); put each in a folder of its own.")
    for what, count in {
        "patients": len({item.patient for item in slices}),
        "studies": len({item.study_uid for item in slices}),
    }.items():
        if count > 1:
            raise UnsafeScanError(f"The series mixes images of {count} {what}; correct it and send it again.")
    positions_by_image = {item.frame.reference: item.position_mm for item in slices}
    if any(abs(positions_by_image[item.frame.reference] - item.position_mm) > SAME_POSITION_MM for item in slices):
        raise UnsafeScanError("Different images share one SOP Instance UID; export the scan again with proper UIDs.")


def _check_one_frame_of_reference(slices: Sequence[_Slice]) -> list[str]:
    count = len({item.frame_of_reference_uid for item in slices})
    if count == 1:
        return []
    # Some anonymisers give every image a frame of its own. Slices in one straight, even row still share a real one.
    steps_mm = np.diff([item.frame.origin_mm for item in sorted(slices, key=lambda item: item.position_mm)], axis=0)
    if count == len(slices) >= _SLICES_IN_A_ROW and np.ptp(steps_mm, axis=0).max() < _GEOMETRY_TOLERANCE_MM:
        return [
            "Each image has its own Frame of Reference UID, as some anonymisers leave it; the first slice's is used."
        ]
    raise UnsafeScanError(f"The series mixes images of {count} frames of reference; correct it and send it again.")


def _check_one_geometry(slices: Sequence[_Slice]) -> None:
    frames = [item.frame for item in slices]
    if len({(frame.rows, frame.columns) for frame in frames}) > 1:
        raise UnsafeScanError("The slices differ in matrix size; send one reconstruction as one series.")
    axes = np.reshape([frame.orientation for frame in frames], (-1, 2, 3))
    extents_mm = np.array([frame.pixel_spacing_mm for frame in frames]) * (frames[0].rows, frames[0].columns)
    if np.ptp(extents_mm, axis=0).max() > _GEOMETRY_TOLERANCE_MM:
        raise UnsafeScanError("The slices differ in pixel spacing; send one reconstruction as one series.")
    if np.ptp(axes, axis=0).max() * extents_mm.max() > _GEOMETRY_TOLERANCE_MM:
        raise UnsafeScanError("The slices differ in orientation; send one reconstruction as one series.")


def _group_by_plane(slices: Sequence[_Slice]) -> list[list[_Slice]]:
    """Sort along the normal, with the images that share a plane together."""
    normal = slice_normal(slices[0].frame.orientation)
    # One normal for all: the rounding of each slice's own would move planes that lie far from the origin.
    slices = [replace(item, position_mm=float(normal @ item.frame.origin_mm * np.sign(normal[2]))) for item in slices]
    slices.sort(key=lambda item: (item.position_mm * np.sign(normal[2]), item.frame.reference.sop_instance_uid))
    planes = [[slices[0]]]
    for previous, item in pairwise(slices):
        if abs(item.position_mm - previous.position_mm) > SAME_POSITION_MM:
            planes.append([])
        planes[-1].append(item)
    return planes


def _choose_phase(slices: list[_Slice]) -> tuple[list[_Slice], list[str]]:
    """Of a series that holds labelled phases of the same slices, keep the first phase."""
    plane_count = len(_group_by_plane(slices))
    for keyword, _ in slices[0].frame.phases:
        phases: dict[float, list[_Slice]] = defaultdict(list)
        for item in slices:
            phases[dict(item.frame.phases).get(keyword, np.inf)].append(item)
        # Labels that merely count the slices, or that some images lack, do not make a 4D scan.
        if len(phases) < 2 or np.inf in phases or plane_count == len(slices):
            continue
        first = min(phases)
        if len(_group_by_plane(phases[first])) == plane_count:
            label = f"{dictionary_description(keyword)} {first:g}"
            return phases[first], [f"The series holds {len(phases)} phases; only the first ({label}) is contoured."]
    return slices, []


def _check_one_acquisition(slices: Sequence[_Slice]) -> None:
    """A scan may be made of acquisitions end to end, even with a slice of overlap, but not of two in one place."""
    positions: dict[float, list[float]] = defaultdict(list)
    for item in slices:
        if item.frame.acquisition is not None:
            positions[item.frame.acquisition].append(item.position_mm)
    passes = sorted((min(own), max(own), number) for number, own in positions.items() if len(own) > 2)
    for (_, end_mm, first), (start_mm, other_end_mm, second) in combinations(passes, 2):
        end_mm = min(end_mm, other_end_mm)
        if all(sum(start_mm <= at_mm <= end_mm for at_mm in positions[number]) > 2 for number in (first, second)):
            raise UnsafeScanError(
                f"Acquisitions {first:g} and {second:g} both cover {start_mm:.1f} to {end_mm:.1f} mm; "
                "send each acquisition or breathing phase as a series of its own."
            )


def _check_gaps(frames: Sequence[Frame], *, allow_gaps: bool) -> list[str]:
    gaps = gaps_in(frames)
    if gaps and not allow_gaps:
        raise MissingSlicesError(
            f"Slices are missing: {describe_gaps(gaps)}; send the whole series again, or allow gaps for this scan."
        )
    return [f"Contoured on request although slices are missing: {describe_gaps(gaps)}."] if gaps else []


def _unseen_notes(frames: Sequence[Frame], stack: SliceStack) -> list[str]:
    """A series that was thinned and renumbered cannot be told from one that was scanned with gaps. Both are partial."""
    stated_mm = np.array([frame.stated_pitch_mm or np.inf for frame in frames])
    stated_mm, steps_mm = np.maximum(stated_mm[:-1], stated_mm[1:]), np.diff(stack.positions_mm)
    if not (is_apart := steps_mm > _THINNED_RATIO * stated_mm).any():
        return []
    return [
        f"Slices of {np.median(stated_mm[is_apart]):.3g} mm lie {np.median(steps_mm[is_apart]):.3g} mm apart, so what "
        "is between them was not seen; if the series was thinned, send the whole of it."
    ]


def _pitch_notes(stack: SliceStack) -> list[str]:
    steps_mm = np.diff(stack.positions_mm)
    if steps_mm.max() > 1.25 * steps_mm.min():
        return [f"The slice pitch varies from {steps_mm.min():.3g} to {steps_mm.max():.3g} mm."]
    return []


def _decode(planes: Sequence[Sequence[_Slice]], stack: SliceStack) -> NDArray[np.int16]:
    hu = np.empty(stack.shape, dtype=np.int16)

    def place(wanted: list[tuple[int, _Slice]]) -> None:
        for (index, _), pixels in zip(wanted, _pixels_of(wanted), strict=True):
            hu[index] = pixels

    side_by_side(place, _by_file((index, plane[0]) for index, plane in enumerate(planes)))
    for wanted in _by_file((index, item) for index, plane in enumerate(planes) for item in plane[1:]):
        for (index, item), pixels in zip(wanted, _pixels_of(wanted), strict=True):
            is_moved = np.abs(stack.origins_mm[index] - item.frame.origin_mm).max() > _GEOMETRY_TOLERANCE_MM
            if is_moved or not np.array_equal(hu[index], pixels):
                numbers = sorted({each.frame.acquisition or 0 for each in planes[index]})
                whose = f" (acquisitions {numbers[0]:g} and {numbers[1]:g})" if len(numbers) > 1 else ""
                raise UnsafeScanError(
                    f"Two different images lie at {item.position_mm:.1f} mm{whose}; "
                    "send each acquisition or breathing phase as a series of its own."
                )
    return hu


def _by_file(slices: Iterable[tuple[int, _Slice]]) -> list[list[tuple[int, _Slice]]]:
    by_file: dict[_File, list[tuple[int, _Slice]]] = defaultdict(list)
    for index, item in slices:
        by_file[item.file].append((index, item))
    return list(by_file.values())


def _pixels_of(wanted: Sequence[tuple[int, _Slice]]) -> Iterator[NDArray[np.int16]]:
    """Some frames of one file."""
    file = wanted[0][1].file
    read_pixels(file.path, file.pixel_module, file.header_bytes)
    with refusing_damage(describe(file.path)):
        yield from decode_hu(file.pixel_module, [item.frame for _, item in wanted])
    del file.pixel_module.PixelData
