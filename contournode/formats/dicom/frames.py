"""What a header says of each slice, whether the image holds one (CT) or many (Enhanced CT)."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from pydicom import Dataset

from contournode.formats.dicom import limits
from contournode.formats.dicom.files import FileFaultError, attribute, reading_attribute, unusable
from contournode.formats.dicom.scan import ImageReference

# The functional group in which a multi-frame image keeps each attribute (PS3.3 C.7.6.16).
_GROUPS = {
    "ImagePositionPatient": "PlanePositionSequence",
    "ImageOrientationPatient": "PlaneOrientationSequence",
    "PixelSpacing": "PixelMeasuresSequence",
    "RescaleSlope": "PixelValueTransformationSequence",
    "RescaleIntercept": "PixelValueTransformationSequence",
    "RescaleType": "PixelValueTransformationSequence",
    "NominalPercentageOfRespiratoryPhase": "RespiratorySynchronizationSequence",
    "NominalPercentageOfCardiacPhase": "CardiacSynchronizationSequence",
    "TemporalPositionIndex": "FrameContentSequence",
    "FrameAcquisitionNumber": "FrameContentSequence",
    "InStackPositionNumber": "FrameContentSequence",
    "SliceThickness": "PixelMeasuresSequence",
    "SpacingBetweenSlices": "PixelMeasuresSequence",
    "FrameType": "CTImageFrameTypeSequence",
    "VolumeBasedCalculationTechnique": "CTImageFrameTypeSequence",
}
_PHASE_KEYWORDS = (
    "NominalPercentageOfRespiratoryPhase",
    "NominalPercentageOfCardiacPhase",
    "TemporalPositionIndex",
    "TemporalPositionIdentifier",
)


@dataclass(frozen=True)
class Frame:
    reference: ImageReference
    origin_mm: tuple[float, ...]
    orientation: tuple[float, ...]
    pixel_spacing_mm: tuple[float, ...]
    rows: int
    columns: int
    slope: float
    intercept: float
    phases: tuple[tuple[str, float], ...]  # each attribute that labels a phase of a 4D scan, with its value
    # Archives renumber these, so they are no part of what makes an image the same as another.
    number: float | None = field(default=None, compare=False, repr=False)
    acquisition: float | None = field(default=None, compare=False, repr=False)
    stated_pitch_mm: float | None = field(default=None, compare=False, repr=False)


def frame_value(header: Dataset, keyword: str, index: int = 0) -> Any:
    """An attribute of one frame: its own, else the shared one, else the image's. None when there is none."""
    if keyword in _GROUPS and (per_frame := attribute(header, "PerFrameFunctionalGroupsSequence")) is not None:
        with reading_attribute(keyword):
            for groups in (per_frame[index], *(header.get("SharedFunctionalGroupsSequence") or [])):
                for item in groups.get(_GROUPS[keyword]) or []:
                    if keyword in item:
                        return attribute(item, keyword)
    return attribute(header, keyword)


def frames_of(header: Dataset) -> list[Frame]:
    """Raises PastLimitError, and FileFaultError for an attribute that is absent or absurd."""
    count, rows, columns = (_count(header, keyword) for keyword in ("NumberOfFrames", "Rows", "Columns"))
    limits.check_volume(count, rows, columns)
    if min(rows, columns) < 2:
        raise unusable("Rows" if rows < 2 else "Columns")
    groups = attribute(header, "PerFrameFunctionalGroupsSequence")
    if count != (1 if groups is None else len(groups)):
        raise FileFaultError("has a Number of Frames that is not the number of its positions; export it as slices")
    if not attribute(header, "SOPInstanceUID"):
        raise unusable("SOPInstanceUID")
    return [_frame(header, index, rows, columns) for index in range(count)]


def _count(header: Dataset, keyword: str) -> int:
    with reading_attribute(keyword):
        return int(attribute(header, keyword) or 1)


def _frame(header: Dataset, index: int, rows: int, columns: int) -> Frame:
    def numbers(keyword: str, count: int) -> tuple[float, ...]:
        with reading_attribute(keyword):
            values = np.array(frame_value(header, keyword, index), dtype=float).ravel().tolist()
        if len(values) != count or not all(abs(value) < 1e5 for value in values):  # an absent one is NaN, and fails
            raise unusable(keyword)
        return tuple(values)

    def label(keyword: str) -> float | None:
        try:
            value = float(frame_value(header, keyword, index))
        except (FileFaultError, TypeError, ValueError):
            return None
        return value if math.isfinite(value) else None

    is_enhanced = attribute(header, "PerFrameFunctionalGroupsSequence") is not None
    uids = attribute(header, "SOPClassUID"), attribute(header, "SOPInstanceUID")
    frame = Frame(
        reference=ImageReference(*uids, index + 1 if is_enhanced else None),
        origin_mm=numbers("ImagePositionPatient", 3),
        orientation=numbers("ImageOrientationPatient", 6),
        pixel_spacing_mm=numbers("PixelSpacing", 2),
        rows=rows,
        columns=columns,
        slope=numbers("RescaleSlope", 1)[0],
        intercept=numbers("RescaleIntercept", 1)[0],
        phases=tuple((keyword, value) for keyword in _PHASE_KEYWORDS if (value := label(keyword)) is not None),
        number=label("InStackPositionNumber" if is_enhanced else "InstanceNumber"),
        acquisition=label("FrameAcquisitionNumber" if is_enhanced else "AcquisitionNumber"),
        stated_pitch_mm=abs(label("SpacingBetweenSlices") or label("SliceThickness") or 0) or None,
    )
    axes = np.reshape(frame.orientation, (2, 3))
    if np.abs(axes @ axes.T - np.eye(2)).max() > 0.01:
        raise unusable("ImageOrientationPatient")
    if not all(0.01 < spacing_mm < 20 for spacing_mm in frame.pixel_spacing_mm):
        raise unusable("PixelSpacing")
    if frame.slope == 0:
        raise unusable("RescaleSlope")
    return frame
