"""The dose grid of an RTDOSE from any planning system (PS3.3 C.8.8.3)."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset
from pydicom.uid import UID, RTIonPlanStorage, RTPlanStorage

from contournode.formats.dicom.files import (
    FileFaultError,
    attribute,
    describe,
    optional,
    printable,
    read_file,
    reading_attribute,
    refusing_damage,
    unusable,
)
from contournode.geometry.grids import Floats, SliceStack, slice_normal

VARIAN_PLAN_CLASS = UID("1.2.246.352.70.1.70")  # Halcyon and Ethos; it has the attributes of an RT Plan
PLAN_CLASSES = (RTPlanStorage, RTIonPlanStorage, VARIAN_PLAN_CLASS)
MAX_DOSE_VOXELS = 512**3
_MAX_GY = 1e6  # beside a brachytherapy source the dose is huge, but not this huge


@dataclass(frozen=True, eq=False)
class DoseFrames:
    """One file's frames, in ascending order along their normal."""

    origins_mm: Floats
    orientation: Floats
    spacing_mm: Floats
    gy: NDArray[np.float32]


def read_dose_grid(
    paths: Sequence[Path], decoded: dict[Path, DoseFrames] | None = None
) -> tuple[SliceStack, NDArray[np.float32]]:
    """Where the frames lie, and their values in Gy. Several files are the planes of one dose, in ascending order.

    Frames that are in `decoded` are taken out of it, and not read again.
    Raises ContournodeError for a file whose values or whose place in the patient are in doubt.
    """
    files = []
    for path in paths:
        with refusing_damage(describe(path)):
            files.append(decoded.pop(path) if decoded and path in decoded else dose_frames(read_file(path)))
    first, origins_mm = files[0], np.concatenate([each.origins_mm for each in files])
    gy = np.concatenate([each.gy for each in files]) if len(files) > 1 else first.gy
    return SliceStack.from_dicom(origins_mm, first.orientation, first.spacing_mm, *gy.shape[1:]), gy


def dose_frames(dataset: Dataset) -> DoseFrames:
    """Raises FileFaultError."""
    if (units := str(optional(dataset, "DoseUnits") or "").strip().upper()) != "GY":
        raise FileFaultError(
            f"has the Dose Units {printable(units) or 'left out'}, which do not say how many Gy it holds; "
            "export it as absolute dose"
        )
    if not attribute(dataset, "PixelData"):
        raise FileFaultError("is incomplete or holds no dose grid; export the 3D dose")
    if not optional(dataset, "FrameOfReferenceUID"):
        raise unusable("FrameOfReferenceUID")
    frames = max(int(optional(dataset, "NumberOfFrames") or 1), 1)
    rows, columns = (int(_vector(dataset, keyword, 1)[0]) for keyword in ("Rows", "Columns"))
    if frames * rows * columns > MAX_DOSE_VOXELS:
        raise FileFaultError(f"has over {MAX_DOSE_VOXELS:,} voxels; export it on a coarser grid")
    orientation, spacing_mm = _vector(dataset, "ImageOrientationPatient", 6), _vector(dataset, "PixelSpacing", 2)
    if not np.allclose(orientation.reshape(2, 3) @ orientation.reshape(2, 3).T, np.eye(2), atol=0.01):
        raise unusable("ImageOrientationPatient")
    if spacing_mm.min() <= 0:
        raise unusable("PixelSpacing")
    normal, first_mm = slice_normal(orientation), _vector(dataset, "ImagePositionPatient", 3)
    stored_mm = _vector(dataset, "GridFrameOffsetVector", frames) if frames > 1 else np.zeros(1)
    offsets_mm = _frame_offsets_mm(stored_mm, first_mm, normal)
    order = np.argsort(offsets_mm)
    if np.any(np.diff(offsets_mm[order]) < 1e-3):
        raise unusable("GridFrameOffsetVector")
    gy = _values_gy(dataset, (frames, rows, columns))
    gy = gy if np.all(np.diff(order) > 0) else gy[order]
    return DoseFrames(first_mm + offsets_mm[order, None] * normal, orientation, spacing_mm, gy)


def _vector(dataset: Dataset, keyword: str, length: int) -> Floats:
    with reading_attribute(keyword):
        values = np.array(dataset[keyword].value, dtype=float).reshape(length)
    if not np.all(np.abs(values) < 1e5):
        raise unusable(keyword)
    return values


def _frame_offsets_mm(stored_mm: Floats, first_mm: Floats, normal: Floats) -> Floats:
    """They are distances along the normal from 0 or, for axial frames, values of z from the first's (C.8.8.3.2)."""
    if abs(stored_mm[0]) < 1e-3:
        return stored_mm
    if abs(normal[2]) > 0.9999 and abs(stored_mm[0] - first_mm[2]) < 0.1:
        return np.asarray((stored_mm - stored_mm[0]) * np.sign(normal[2]))
    raise FileFaultError(
        "has a Grid Frame Offset Vector that starts neither at 0 nor at its first frame's z, so its place is in doubt; "
        "export the original dose"
    )


def _values_gy(dataset: Dataset, shape: tuple[int, int, int]) -> NDArray[np.float32]:
    scaling = float(_vector(dataset, "DoseGridScaling", 1)[0])
    if scaling <= 0:
        raise unusable("DoseGridScaling")
    if (bits := attribute(dataset, "BitsAllocated")) not in (16, 32):
        raise unusable("BitsAllocated")
    syntax = dataset.file_meta.TransferSyntaxUID
    if bits == 32 and not syntax.is_little_endian:
        raise FileFaultError("is 32-bit big endian, whose bytes writers order in two ways; export it as little endian")
    if not syntax.is_encapsulated and len(dataset.PixelData) != np.prod(shape) * bits // 8:
        raise FileFaultError("has Pixel Data that does not fit its size; export or send it again")
    with reading_attribute("PixelData"):
        gy = dataset.pixel_array.reshape(shape).astype(np.float32)
    gy *= scaling
    if gy.min() < 0 or gy.max() > _MAX_GY:
        raise FileFaultError("holds negative or impossible values; export the plan's own dose, and not a difference")
    return gy
