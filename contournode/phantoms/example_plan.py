"""The drawn thorax with a lung tumour, its targets, a plan and a dose. The dose is a formula, and no calculation."""

from pathlib import Path
from typing import Any

import numpy as np
from pydicom import Dataset, dcmread
from pydicom.uid import RTDoseStorage, RTPlanStorage, RTStructureSetStorage, generate_uid

from contournode.anatomy.structures import Structure
from contournode.formats.dicom.derived import dataset_of, reference, save
from contournode.formats.dicom.rtstruct_writer import write_rtstruct
from contournode.formats.dicom.scan import Scan
from contournode.formats.dicom.series import read_scan
from contournode.geometry.contours import Contour, Roi
from contournode.geometry.grids import Floats, Grid, SliceStack
from contournode.phantoms.thorax import write_phantom

TARGETS, PLAN, DOSE = "targets.dcm", "plan.dcm", "dose.dcm"
PRESCRIPTION_GY, FRACTIONS = 50, 5
TUMOUR_MM = (-62.0, 22.0, -6.0)  # in the right lung, near enough to the airways and spine to matter
GTV_RADIUS_MM, PTV_RADIUS_MM = 12, 17
_DOSE_STEP_MM = 3.0
_GY_A_UNIT = 0.002
_MAKER = "Phantom planner"


def write_example_plan(folder: Path) -> list[Path]:
    """Write a new study into a folder: the CT images, and then the targets, the plan and the dose."""
    images = write_phantom(folder / "ct", tumour=(TUMOUR_MM, GTV_RADIUS_MM))
    scan = read_scan(images)
    set_uid = _write_targets(folder / TARGETS, scan)
    plan = _instance(
        RTPlanStorage,
        "RTPLAN",
        RTPlanLabel="RUL SBRT",
        RTPlanGeometry="PATIENT",
        DoseReferenceSequence=[
            dataset_of(
                DoseReferenceNumber=1,
                DoseReferenceStructureType="SITE",
                DoseReferenceType="TARGET",
                TargetPrescriptionDose=PRESCRIPTION_GY,
            )
        ],
        FractionGroupSequence=[dataset_of(FractionGroupNumber=1, NumberOfFractionsPlanned=FRACTIONS, NumberOfBeams=0)],
        ReferencedStructureSetSequence=[reference(RTStructureSetStorage, set_uid)],
    )
    plan_uid = save(folder / PLAN, plan, scan)
    save(folder / DOSE, _dose(scan.stack, plan_uid), scan)
    return [*images, folder / TARGETS, folder / PLAN, folder / DOSE]


def example_gy(points_mm: Floats) -> Floats:
    """A ball of dose that covers the PTV, and the low dose of an arc around it."""
    offsets_mm = points_mm - TUMOUR_MM
    radius_mm, across_mm = np.linalg.norm(offsets_mm, axis=-1), np.linalg.norm(offsets_mm[..., :2], axis=-1)
    ball = 1 / (1 + (radius_mm / 21.5) ** 8)
    arc = 1 / (1 + (across_mm / 40) ** 2) / (1 + (offsets_mm[..., 2] / 24) ** 8)
    return np.asarray(PRESCRIPTION_GY * (0.62 * ball + 0.61 * arc))


def _instance(sop_class: str, modality: str, **attributes: Any) -> Dataset:
    return dataset_of(
        SOPClassUID=sop_class,
        SOPInstanceUID=generate_uid(prefix=None),
        SeriesInstanceUID=generate_uid(prefix=None),
        Modality=modality,
        Manufacturer=_MAKER,
        **attributes,
    )


def _ball(name: str, radius_mm: float, color: tuple[int, int, int], stack: SliceStack) -> Roi:
    turn = np.linspace(0, 2 * np.pi, 72, endpoint=False)
    contours = []
    for index, z_mm in enumerate(stack.origins_mm[:, 2] - TUMOUR_MM[2]):
        if abs(z_mm) < radius_mm:
            ring_mm = np.sqrt(radius_mm**2 - z_mm**2) * np.column_stack([np.cos(turn), np.sin(turn)])
            contours.append(Contour(index, stack.to_index(np.insert(ring_mm, 2, z_mm, axis=1) + TUMOUR_MM)[:, 1:]))
    return Roi(Structure(name, name, "", color, interpreted_type=name), contours)


def _write_targets(path: Path, scan: Scan) -> str:
    """As a physician's set, so without the marks of an automatic one."""
    rois = [
        _ball("GTV", GTV_RADIUS_MM, (255, 140, 0), scan.stack),
        _ball("PTV", PTV_RADIUS_MM, (255, 0, 0), scan.stack),
    ]
    uid = write_rtstruct(path, scan, rois, model_version="")
    targets = dcmread(path)
    targets.Manufacturer = targets.ManufacturerModelName = _MAKER
    targets.StructureSetLabel = targets.StructureSetName = targets.SeriesDescription = "Targets"
    del targets.StructureSetDescription, targets.SoftwareVersions
    for roi in targets.StructureSetROISequence:
        roi.ROIGenerationAlgorithm = "MANUAL"
        del roi.ROIGenerationDescription
    targets.save_as(path)
    return uid


def _dose(ct: SliceStack, plan_uid: str) -> Dataset:
    grid = Grid.covering(ct.corners_mm(), (_DOSE_STEP_MM,) * 3)
    gy = example_gy(grid.to_patient(np.moveaxis(np.indices(grid.shape), 0, -1)))
    dose = _instance(
        RTDoseStorage,
        "RTDOSE",
        ImagePositionPatient=[round(mm, 4) for mm in grid.origin_mm],
        ImageOrientationPatient=[1, 0, 0, 0, 1, 0],
        PixelSpacing=[_DOSE_STEP_MM] * 2,
        GridFrameOffsetVector=[_DOSE_STEP_MM * frame for frame in range(grid.shape[0])],
        FrameIncrementPointer=0x3004000C,
        NumberOfFrames=grid.shape[0],
        Rows=grid.shape[1],
        Columns=grid.shape[2],
        SamplesPerPixel=1,
        PhotometricInterpretation="MONOCHROME2",
        BitsAllocated=16,
        BitsStored=16,
        HighBit=15,
        PixelRepresentation=0,
        DoseUnits="GY",
        DoseType="PHYSICAL",
        DoseSummationType="PLAN",
        DoseGridScaling=_GY_A_UNIT,
        ReferencedRTPlanSequence=[reference(RTPlanStorage, plan_uid)],
    )
    dose.add_new("PixelData", "OW", np.rint(gy / _GY_A_UNIT).astype("<u2").tobytes())
    return dose
