"""Structures to a binary DICOM Segmentation (PS3.3 A.51) on the CT's own pixels. Its segments may overlap."""

import re
import struct
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from pydicom import Dataset
from pydicom.tag import Tag
from pydicom.uid import SegmentationStorage, generate_uid
from pydicom.valuerep import format_number_as_ds

from contournode import __version__
from contournode.errors import ContournodeError
from contournode.formats.dicom.derived import (
    MAKER,
    code_item,
    dataset_of,
    description,
    image_item,
    line,
    new_instance,
    save,
    set_encoded,
    text,
)
from contournode.formats.dicom.elements import item
from contournode.formats.dicom.files import optional
from contournode.formats.dicom.scan import ImageReference, Scan
from contournode.formats.titles import Titles
from contournode.geometry.contours import Roi, rasterise

_ANATOMICAL_STRUCTURE = code_item("91723000", "SCT", "Anatomical Structure")
_TISSUE = code_item("85756007", "SCT", "Tissue")  # a segment must have a type, and a union or a margin has no code
_ARTIFICIAL_INTELLIGENCE = code_item("123110", "DCM", "Artificial Intelligence")
_SOURCE_IMAGE = code_item("121322", "DCM", "Source image for image processing operation")
_SEGMENTATION = code_item("113076", "DCM", "Segmentation")
_DIMENSIONS = {
    "ReferencedSegmentNumber": "SegmentIdentificationSequence",
    "ImagePositionPatient": "PlanePositionSequence",
}
_SAME_THICKNESS_MM = 0.01
# From linear sRGB to CIE XYZ (IEC 61966-2-1). Each row's sum is that of white.
_TO_XYZ = np.array([[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]])

Frames = list[tuple[int, int]]  # the segment's number and the slice's index of each


def write_seg(path: Path, scan: Scan, rois: Sequence[Roi], *, model_version: str, titles: Titles) -> str:
    """Write a segment for each ROI, private to this user and whole or not at all, and return the SOP Instance UID."""
    frames, pixels, is_overlapping = _pixels(scan, rois)
    common = new_instance(SegmentationStorage, "SEG", 901, titles)
    dataset = dataset_of(
        **common,
        ImageType=["DERIVED", "PRIMARY"],
        SoftwareVersions=__version__,
        DeviceSerialNumber="0",
        ContentDate=common["SeriesDate"],
        ContentTime=common["SeriesTime"],
        ContentLabel=re.sub("[^A-Z0-9]", "_", line(titles.label, 16).upper()),
        ContentDescription=line(titles.name),
        ImageComments=description(titles, scan, model_version),
        SegmentationType="BINARY",
        SegmentsOverlap="YES" if is_overlapping else "NO",
        NumberOfFrames=len(frames),
        Rows=scan.stack.rows,
        Columns=scan.stack.columns,
        SamplesPerPixel=1,
        PhotometricInterpretation="MONOCHROME2",
        PresentationLUTShape="IDENTITY",
        BitsAllocated=1,
        BitsStored=1,
        HighBit=0,
        PixelRepresentation=0,
        LossyImageCompression="01" if optional(scan.header, "LossyImageCompression") == "01" else "00",
    )
    dataset.add_new("PixelData", "OB", pixels)
    _add_dimensions(dataset)
    files = dict.fromkeys(ImageReference(image.sop_class_uid, image.sop_instance_uid) for image in scan.images)
    sources = b"".join(map(image_item, files))
    shared, per_frame = _functional_groups(scan, frames)
    for keyword, value in {
        "SourceImageSequence": sources,
        "ReferencedSeriesSequence": item(
            SeriesInstanceUID=scan.header.SeriesInstanceUID, ReferencedInstanceSequence=sources
        ),
        "SegmentSequence": b"".join(_segment(number, roi, model_version) for number, roi in enumerate(rois, 1)),
        "SharedFunctionalGroupsSequence": shared,
        "PerFrameFunctionalGroupsSequence": per_frame,
    }.items():
        set_encoded(dataset, keyword, value)
    return save(path, dataset, scan)


def _pixels(scan: Scan, rois: Sequence[Roi]) -> tuple[Frames, bytes, bool]:
    """The frames that are not empty, their bits, and whether any voxel is in two segments."""
    frames, packed, left_over = [], [], np.zeros(0, bool)
    taken, is_overlapping = np.zeros(scan.stack.shape, bool), False
    for number, roi in enumerate(rois, 1):
        mask = rasterise(roi.contours, scan.stack)
        for index in sorted({contour.slice_index for contour in roi.contours}, reverse=True):
            if not mask[index].any():
                continue
            frames.append((number, index))
            if not (is_overlapping := is_overlapping or bool((taken[index] & mask[index]).any())):
                taken[index] |= mask[index]
            # A frame starts at the very next bit, even within a byte.
            bits = np.concatenate([left_over, mask[index].ravel()])
            whole_bytes, left_over = np.split(bits, [len(bits) // 8 * 8])
            packed.append(np.packbits(whole_bytes, bitorder="little"))
    if not frames:
        raise ContournodeError("No structure holds the centre of a voxel, so a SEG would be empty; write an RTSTRUCT.")
    return frames, np.concatenate([*packed, np.packbits(left_over, bitorder="little")]).tobytes(), is_overlapping


def _add_dimensions(dataset: Dataset) -> None:
    uid = generate_uid(prefix=None)
    dataset.DimensionOrganizationSequence = [dataset_of(DimensionOrganizationUID=uid)]
    dataset.DimensionIndexSequence = [
        dataset_of(DimensionOrganizationUID=uid, DimensionIndexPointer=Tag(keyword), FunctionalGroupPointer=Tag(group))
        for keyword, group in _DIMENSIONS.items()
    ]


def _functional_groups(scan: Scan, frames: Frames) -> tuple[bytes, bytes]:
    """Those that all frames share, and each frame's own. Uneven slices have their own thickness."""
    stack, thicknesses_mm = scan.stack, scan.stack.thicknesses_mm
    row_mm, column_mm = stack.pixel_spacing_mm
    is_even = np.ptp(thicknesses_mm) <= _SAME_THICKNESS_MM

    def measures(thickness_mm: float) -> bytes:
        return item(
            PixelSpacing=_decimals([row_mm, column_mm]),
            SliceThickness=_decimals([thickness_mm]),
            SpacingBetweenSlices=_decimals([thickness_mm]) if is_even else None,
        )

    orientation = _decimals([*stack.column_step_mm / column_mm, *stack.row_step_mm / row_mm])
    shared = item(
        PlaneOrientationSequence=item(ImageOrientationPatient=orientation),
        PixelMeasuresSequence=measures(float(np.median(thicknesses_mm))) if is_even else None,
    )
    places, of_slice = {}, {}
    for place, index in enumerate(sorted({index for _, index in frames}, reverse=True), 1):
        source = image_item(
            scan.images[index], SpatialLocationsPreserved="YES", PurposeOfReferenceCodeSequence=_SOURCE_IMAGE
        )
        places[index] = place
        of_slice[index] = {
            "DerivationImageSequence": item(SourceImageSequence=source, DerivationCodeSequence=_SEGMENTATION),
            "PlanePositionSequence": item(ImagePositionPatient=_decimals(stack.origins_mm[index])),
            "PixelMeasuresSequence": None if is_even else measures(thicknesses_mm[index]),
        }
    return shared, b"".join(
        item(
            **of_slice[index],
            FrameContentSequence=item(DimensionIndexValues=struct.pack("<2I", number, places[index])),
            SegmentIdentificationSequence=item(ReferencedSegmentNumber=struct.pack("<H", number)),
        )
        for number, index in frames
    )


def _segment(number: int, roi: Roi, model_version: str) -> bytes:
    own = roi.structure
    return item(
        SegmentNumber=struct.pack("<H", number),
        SegmentLabel=line(own.name),
        SegmentDescription=text(roi.description),
        SegmentedPropertyCategoryCodeSequence=_ANATOMICAL_STRUCTURE if own.code else _TISSUE,
        SegmentedPropertyTypeCodeSequence=code_item(own.code, own.code_scheme, own.meaning) if own.code else _TISSUE,
        SegmentAlgorithmType="AUTOMATIC",
        SegmentAlgorithmName=MAKER,
        SegmentationAlgorithmIdentificationSequence=item(
            AlgorithmFamilyCodeSequence=_ARTIFICIAL_INTELLIGENCE,
            AlgorithmName=MAKER,
            AlgorithmVersion=line(model_version or __version__),
        ),
        RecommendedDisplayCIELabValue=_cielab(own.color),
    )


def _decimals(values: Iterable[float]) -> str:
    return "\\".join(format_number_as_ds(round(float(value), 8)) for value in values)


def _cielab(color: tuple[int, int, int]) -> bytes:
    """Scaled to 16 bits as PS3.3 C.10.7.1.1 has it."""
    rgb = np.divide(color, 255)
    xyz = _TO_XYZ @ np.where(rgb > 0.04045, ((rgb + 0.055) / 1.055) ** 2.4, rgb / 12.92) / _TO_XYZ.sum(axis=1)
    x, y, z = np.where(xyz > 0.008856, np.cbrt(xyz), 7.787 * xyz + 16 / 116)
    shares = np.array([(116 * y - 16) / 100, (500 * (x - y) + 128) / 255, (200 * (y - z) + 128) / 255])
    return bytes(np.rint(0xFFFF * shares).astype("<u2"))
