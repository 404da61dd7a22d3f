"""A clinic's own structure set for a scan, whose ROIs go unchanged into ours."""

from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path

from pydicom import Dataset, Sequence
from pydicom.charset import convert_encodings
from pydicom.filebase import DicomBytesIO
from pydicom.filewriter import write_sequence_item

from contournode.anatomy.structures import Structure, organ_name
from contournode.anatomy.targets import fills
from contournode.config.templates import Template
from contournode.errors import ContournodeError
from contournode.formats.dicom.files import describe, optional, printable, read_header, refusing_damage
from contournode.formats.dicom.rtstruct_reader import read_rois, read_stored_rois
from contournode.formats.dicom.scan import Scan
from contournode.geometry.contours import Roi

_UTF8 = "ISO_IR 192"


@dataclass(frozen=True, eq=False)
class ClinicSet:
    rois: tuple[Roi, ...]  # only those on which the template builds have their contours
    uid: str
    # The values of its three sequences of ROIs, in implicit VR little endian.
    definitions: bytes
    observations: bytes
    drawings: bytes
    last_number: int  # of an ROI or an observation
    scan: Scan  # in a character set that also holds the clinic's names


def read_clinic_set(path: Path, scan: Scan, template: Template | None = None) -> ClinicSet:
    """Raises ContournodeError for a set that is damaged, or is another patient's or another scan's."""
    stored, dataset = read_stored_rois(path), read_header(path)
    with refusing_damage(describe(path)):
        if _patient(dataset) != _patient(scan.header):
            raise ContournodeError(f"{describe(path)} has another Patient ID than the CT; give this patient's set.")
        others = [roi for roi in stored if roi.frame_of_reference_uid != scan.header.FrameOfReferenceUID]
        if 0 < len(others) == len(stored) or _refers_elsewhere(dataset, scan):
            raise ContournodeError(f"{describe(path)} was drawn on another scan; give the set that belongs to this CT.")
        if others:
            raise ContournodeError(
                f"{describe(path)} has {printable(others[0].structure.name)} in another frame of reference than the "
                "CT; copy that ROI to the CT in the planning system, or export the set without it."
            )
        definitions, drawings = dataset.StructureSetROISequence, dataset.ROIContourSequence
        observations = optional(dataset, "RTROIObservationsSequence") or Sequence()
        numbers = [int(item.ROINumber) for item in definitions] + [int(item.ReferencedROINumber) for item in drawings]
        numbers += [
            int(item.get(key) or 0) for item in observations for key in ("ObservationNumber", "ReferencedROINumber")
        ]
        # Reading each value decodes it, so that it is written again in the new file's character set.
        values = [element.value for item in (*definitions, *observations) for element in item.iterall()]
        if not all(str(value).isascii() for value in values if not isinstance(value, bytes | Sequence)):
            scan = _able_to_hold(scan, dataset)
        defined, observed, drawn = (_encoded(items, scan) for items in (definitions, observations, drawings))
    names = [roi.structure.name for roi in stored if template and _is_an_input(roi.structure, template)]
    # A name that repeats has its ROI number added, and is asked for without.
    placed = read_rois(path, scan, only={*names, *(name.rpartition(" (")[0] for name in names)}) if names else []
    by_name = {roi.structure.name: roi for roi in placed}
    rois = tuple(by_name.get(roi.structure.name) or Roi(roi.structure, ()) for roi in stored)
    uid, last_number = str(optional(dataset, "SOPInstanceUID") or ""), max(numbers, default=0)
    return ClinicSet(rois, uid, defined, observed, drawn, last_number, scan)


def _encoded(items: Sequence, scan: Scan) -> bytes:
    encoded = DicomBytesIO()
    encoded.is_implicit_VR = encoded.is_little_endian = True
    for item in items:
        write_sequence_item(encoded, item, convert_encodings(scan.header.get("SpecificCharacterSet")))
    return encoded.getvalue()


def _is_an_input(roi: Structure, template: Template) -> bool:
    if any(entry.empty and fills(roi, entry.name) for entry in template.steps):
        return True
    copied = template.copies
    built_on = {copied.get(name) or name for entry in template.steps if not entry.is_copy for name in entry.inputs}
    return (organ := organ_name(roi.name)) is not None and organ in map(organ_name, built_on)


def _patient(dataset: Dataset) -> str:
    return str(optional(dataset, "PatientID") or "").strip()


def _refers_elsewhere(dataset: Dataset, scan: Scan) -> bool:
    """A breath-hold scan and the phases of a 4DCT share one frame of reference."""
    series = [
        item
        for frame in optional(dataset, "ReferencedFrameOfReferenceSequence") or ()
        for study in optional(frame, "RTReferencedStudySequence") or ()
        for item in optional(study, "RTReferencedSeriesSequence") or ()
    ]
    uids = {optional(item, "SeriesInstanceUID") for item in series}
    images = (image for item in series for image in optional(item, "ContourImageSequence") or ())
    uids |= {optional(image, "ReferencedSOPInstanceUID") for image in images}
    ours = {scan.header.SeriesInstanceUID, *(image.sop_instance_uid for image in scan.images)}
    return any(uids) and uids.isdisjoint(ours)


def _able_to_hold(scan: Scan, dataset: Dataset) -> Scan:
    """The clinic's character set where that leaves the patient's text as it is, and else UTF-8."""
    wanted = dataset.get("SpecificCharacterSet") or "ISO_IR 100"  # as which pydicom read it
    if wanted == scan.header.get("SpecificCharacterSet"):
        return scan
    texts = {key: str(optional(scan.header, key) or "") for key in scan.stored_text}
    recoded = {key: words.encode() for key, words in texts.items() if not words.isascii()}
    header = deepcopy(scan.header)
    header.SpecificCharacterSet = _UTF8 if recoded else wanted
    return replace(scan, header=header, stored_text={**scan.stored_text, **recoded})
