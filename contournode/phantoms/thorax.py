"""A CT series of a drawn thorax, for trying the node without a patient."""

from datetime import datetime
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, FileMetaDataset
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian, generate_uid

from contournode.geometry.grids import Grid, Shape, SliceStack, Triple
from contournode.phantoms.thorax_anatomy import draw_thorax

_CENTRE_MM = (0, 15, -36)
_EXTENT_MM = (312, 409.6, 409.6)  # neck to upper abdomen
_INTERCEPT_HU = -1024


def write_phantom(
    folder: Path, *, shape: Shape = (104, 256, 256), seed: int = 0, tumour: tuple[Triple, float] | None = None
) -> list[Path]:
    """Write the phantom as a new series, foot to head. A smaller shape is the same thorax in coarser voxels.

    A `tumour` is a ball, given by its centre and radius in mm.
    """
    slice_mm, row_mm, column_mm = np.divide(_EXTENT_MM, shape).round(4).tolist()
    grid = Grid.centred(_CENTRE_MM, (slice_mm, row_mm, column_mm), shape)
    folder.mkdir(parents=True, exist_ok=True)
    paths = []
    for image in ct_images(draw_thorax(grid, seed=seed, tumour=tumour), grid.as_stack()):
        paths.append(folder / f"CT{image.InstanceNumber:04d}.dcm")
        image.save_as(paths[-1], enforce_file_format=True)
    return paths


def ct_images(hu: NDArray[np.int16], stack: SliceStack) -> list[Dataset]:
    """A volume as the CT images of a new study of the phantom."""
    date, time = datetime.now().strftime("%Y%m%d %H%M%S").split()
    row_mm, column_mm = stack.pixel_spacing_mm
    shared = {
        "SOPClassUID": CTImageStorage,
        "PatientName": "Phantom^Thorax",
        "PatientID": "PHANTOM",
        "PatientBirthDate": "",
        "PatientSex": "O",
        "StudyInstanceUID": generate_uid(prefix=None),
        "StudyDate": date,
        "StudyTime": time,
        "StudyID": "1",
        "AccessionNumber": "",
        "ReferringPhysicianName": "",
        "Modality": "CT",
        "SeriesInstanceUID": generate_uid(prefix=None),
        "SeriesNumber": 1,
        "SeriesDescription": "Drawn thorax phantom",
        "BodyPartExamined": "CHEST",
        "PatientPosition": "HFS",
        "FrameOfReferenceUID": generate_uid(prefix=None),
        "PositionReferenceIndicator": "",
        "Manufacturer": "contournode",
        "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
        "KVP": 120,
        "AcquisitionNumber": 1,
        "ImageOrientationPatient": _decimals([*stack.column_step_mm / column_mm, *stack.row_step_mm / row_mm]),
        "PixelSpacing": _decimals([row_mm, column_mm]),
        "Rows": stack.rows,
        "Columns": stack.columns,
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        "BitsAllocated": 16,
        "BitsStored": 16,
        "HighBit": 15,
        "PixelRepresentation": 0,
        "RescaleIntercept": _INTERCEPT_HU,
        "RescaleSlope": 1,
    }
    images = []
    for index, (plane, thickness_mm) in enumerate(zip(hu, stack.thicknesses_mm, strict=True)):
        image = Dataset()
        image.file_meta = FileMetaDataset()
        image.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        for keyword, value in shared.items():
            setattr(image, keyword, value)
        image.SOPInstanceUID = generate_uid(prefix=None)
        image.InstanceNumber = index + 1
        image.ImagePositionPatient = _decimals(list(stack.origins_mm[index]))
        image.SliceThickness = f"{thickness_mm:.4g}"
        image.PixelData = (plane.astype(int) - _INTERCEPT_HU).clip(0).astype("<u2").tobytes()
        images.append(image)
    return images


def _decimals(values: list[float]) -> list[str]:
    return [f"{value:.9g}" for value in values]
