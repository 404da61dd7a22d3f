"""Structures to an RTSTRUCT that follows the IHE-RO rules for one."""

from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from pydicom import Dataset
from pydicom.uid import RTStructureSetStorage, generate_uid

from contournode import __version__
from contournode.formats.dicom.clinic_set import ClinicSet
from contournode.formats.dicom.contour_data import Holes, encode_roi_contours
from contournode.formats.dicom.derived import (
    MAKER,
    OWN_SCHEME,
    check_names,
    dataset_of,
    description,
    line,
    reference,
    save,
    set_encoded,
    text,
)
from contournode.formats.dicom.files import optional
from contournode.formats.dicom.scan import ImageReference, Scan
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
    dataset = dataset_of(
        **_instance_attributes(scan, model_version, (titles or Titles()).replacing(replaces_uid)),
        ReferencedFrameOfReferenceSequence=[_frame_of_reference(scan)],
        StructureSetROISequence=[
            *(beside.definitions if beside else ()),
            *(_definition(number, roi, scan, model_version) for number, roi in enumerate(rois, first)),
        ],
        RTROIObservationsSequence=[
            *(beside.observations if beside else ()),
            *(_observation(number, roi) for number, roi in enumerate(rois, first)),
        ],
    )
    drawings = encode_roi_contours(scan, rois, holes, first)
    set_encoded(dataset, "ROIContourSequence", (beside.drawings if beside else b"") + drawings)
    if predecessor_uid := replaces_uid or (beside and beside.uid):
        dataset.PredecessorStructureSetSequence = [reference(ImageReference(RTStructureSetStorage, predecessor_uid))]
    return save(path, dataset, beside.scan if beside else scan)


def _instance_attributes(scan: Scan, model_version: str, titles: Titles) -> dict[str, Any]:
    date, time = datetime.now().strftime("%Y%m%d %H%M%S").split()
    return {
        "SOPClassUID": RTStructureSetStorage,
        "SOPInstanceUID": generate_uid(prefix=None),
        "InstanceCreationDate": date,
        "InstanceCreationTime": time,
        "InstanceNumber": 1,
        "Modality": "RTSTRUCT",
        "SeriesInstanceUID": generate_uid(prefix=None),
        "SeriesNumber": _series_number(scan),
        "SeriesDate": date,
        "SeriesTime": time,
        "SeriesDescription": line(titles.name),
        "OperatorsName": "",
        "Manufacturer": MAKER,
        "ManufacturerModelName": MAKER,
        "SoftwareVersions": [__version__, *map(line, model_version.split("+"))],
        "StructureSetLabel": line(titles.label, 16),
        "StructureSetName": line(titles.name),
        "StructureSetDescription": description(titles, scan, model_version),
        "StructureSetDate": date,
        "StructureSetTime": time,
        "ApprovalStatus": "UNAPPROVED",
    }


def _series_number(scan: Scan) -> int:
    """After the scanner's series in a list, and in the order of theirs."""
    own = optional(scan.header, "SeriesNumber")
    return 900 + (int(own) if isinstance(own, int) and 0 <= own < 10**9 else 0)


def _frame_of_reference(scan: Scan) -> Dataset:
    series = dataset_of(
        SeriesInstanceUID=scan.header.SeriesInstanceUID,
        ContourImageSequence=[reference(image) for image in scan.images],
    )
    study = reference(ImageReference(_STUDY_SOP_CLASS, scan.header.StudyInstanceUID))
    study.RTReferencedSeriesSequence = [series]
    return dataset_of(FrameOfReferenceUID=scan.header.FrameOfReferenceUID, RTReferencedStudySequence=[study])


def _definition(number: int, roi: Roi, scan: Scan, model_version: str) -> Dataset:
    item = dataset_of(
        ROINumber=number,
        ReferencedFrameOfReferenceUID=scan.header.FrameOfReferenceUID,
        ROIName=line(roi.structure.name),
        ROIDescription=text(roi.description),
        ROIGenerationAlgorithm="AUTOMATIC" if roi.contours else "MANUAL",  # a person will draw a placeholder
    )
    if roi.contours:
        item.ROIVolume = f"{volume_ml(roi, scan.stack):.3f}"
        item.ROIGenerationDescription = line(f"{MAKER} {model_version}")
    if roi.codes:
        item.DerivationCodeSequence = [
            dataset_of(CodeValue=code[:16], CodingSchemeDesignator=OWN_SCHEME, CodeMeaning=code) for code in roi.codes
        ]
    return item


def _observation(number: int, roi: Roi) -> Dataset:
    structure = roi.structure
    item = dataset_of(
        ObservationNumber=number,
        ReferencedROINumber=number,
        RTROIInterpretedType=structure.interpreted_type,
        ROIInterpreter="",
    )
    if structure.code:
        code = dataset_of(CodeValue=structure.code, CodingSchemeDesignator=structure.code_scheme)
        code.CodeMeaning = line(structure.meaning)
        item.RTROIIdentificationCodeSequence = [code]
    return item
