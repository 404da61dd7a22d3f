"""Structures to an RTSTRUCT that follows the IHE-RO rules for one."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydicom.uid import RTStructureSetStorage

from contournode import __version__
from contournode.formats.dicom.clinic_set import ClinicSet
from contournode.formats.dicom.contour_data import Holes, encode_roi_contours
from contournode.formats.dicom.derived import (
    MAKER,
    OWN_SCHEME,
    check_names,
    code_item,
    dataset_of,
    description,
    image_item,
    line,
    new_instance,
    reference,
    save,
    set_encoded,
    text,
)
from contournode.formats.dicom.elements import item
from contournode.formats.dicom.files import optional
from contournode.formats.dicom.scan import Scan
from contournode.formats.titles import Titles
from contournode.geometry.contours import Roi, volume_ml

_STUDY_SOP_CLASS = "1.2.840.10008.3.1.2.3.1"  # Detached Study Management, by which structure sets name a study


def write_rtstruct(
    path: Path,
    scan: Scan,
    rois: Sequence[Roi],
    *,
    model_version: str,
    holes: Holes = "keyhole",
    replaces_uid: str | None = None,
    titles: Titles | None = None,
    beside: ClinicSet | None = None,
) -> str:
    """Write a new structure set, private to this user and whole or not at all, and return its SOP Instance UID.

    Raises ContournodeError for ROIs that a planning system would refuse, and OSError when the file cannot be written.
    """
    check_names(rois)
    first = beside.last_number + 1 if beside else 1
    dataset = dataset_of(**_instance_attributes(scan, model_version, (titles or Titles()).replacing(replaces_uid)))
    images = [image_item(image) for image in scan.images]
    definitions = b"".join(_definition(number, roi, scan, model_version) for number, roi in enumerate(rois, first))
    observations = b"".join(_observation(number, roi) for number, roi in enumerate(rois, first))
    drawings = encode_roi_contours(scan.stack, images, rois, holes, first)
    set_encoded(dataset, "ReferencedFrameOfReferenceSequence", _frame_of_reference(scan, images))
    set_encoded(dataset, "StructureSetROISequence", (beside.definitions if beside else b"") + definitions)
    set_encoded(dataset, "RTROIObservationsSequence", (beside.observations if beside else b"") + observations)
    set_encoded(dataset, "ROIContourSequence", (beside.drawings if beside else b"") + drawings)
    if predecessor_uid := replaces_uid or (beside and beside.uid):
        dataset.PredecessorStructureSetSequence = [reference(RTStructureSetStorage, predecessor_uid)]
    return save(path, dataset, beside.scan if beside else scan)


def _instance_attributes(scan: Scan, model_version: str, titles: Titles) -> dict[str, Any]:
    common = new_instance(RTStructureSetStorage, "RTSTRUCT", _series_number(scan), titles)
    return common | {
        "OperatorsName": "",
        "SoftwareVersions": [__version__, *map(line, model_version.split("+"))],
        "StructureSetLabel": line(titles.label, 16),
        "StructureSetName": line(titles.name),
        "StructureSetDescription": description(titles, scan, model_version),
        "StructureSetDate": common["SeriesDate"],
        "StructureSetTime": common["SeriesTime"],
        "ApprovalStatus": "UNAPPROVED",
    }


def _series_number(scan: Scan) -> int:
    """After the scanner's series in a list, and in the order of theirs."""
    own = optional(scan.header, "SeriesNumber")
    return 900 + (int(own) if isinstance(own, int) and 0 <= own < 10**9 else 0)


def _frame_of_reference(scan: Scan, images: Sequence[bytes]) -> bytes:
    series = item(SeriesInstanceUID=scan.header.SeriesInstanceUID, ContourImageSequence=b"".join(images))
    study = item(
        ReferencedSOPClassUID=_STUDY_SOP_CLASS,
        ReferencedSOPInstanceUID=scan.header.StudyInstanceUID,
        RTReferencedSeriesSequence=series,
    )
    return item(FrameOfReferenceUID=scan.header.FrameOfReferenceUID, RTReferencedStudySequence=study)


def _definition(number: int, roi: Roi, scan: Scan, model_version: str) -> bytes:
    codes = (code_item(code[:16], OWN_SCHEME, code) for code in roi.codes)
    return item(
        ROINumber=number,
        ReferencedFrameOfReferenceUID=scan.header.FrameOfReferenceUID,
        ROIName=line(roi.structure.name),
        ROIDescription=text(roi.description),
        ROIGenerationAlgorithm="AUTOMATIC" if roi.contours else "MANUAL",  # a person will draw a placeholder
        ROIVolume=f"{volume_ml(roi, scan.stack):.3f}" if roi.contours else None,
        ROIGenerationDescription=line(f"{MAKER} {model_version}") if roi.contours else None,
        DerivationCodeSequence=b"".join(codes) or None,
    )


def _observation(number: int, roi: Roi) -> bytes:
    own = roi.structure
    return item(
        ObservationNumber=number,
        ReferencedROINumber=number,
        RTROIInterpretedType=own.interpreted_type,
        ROIInterpreter="",
        RTROIIdentificationCodeSequence=code_item(own.code, own.code_scheme, own.meaning) if own.code else None,
    )
