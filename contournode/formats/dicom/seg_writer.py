"""Structures to a binary DICOM Segmentation on the CT's own pixels. Its segments may overlap."""

import mmap
import re
from collections.abc import Sequence
from pathlib import Path

import highdicom
import numpy as np
from pydicom import Dataset
from pydicom.sr.coding import Code
from pydicom.uid import CTImageStorage, ImplicitVRLittleEndian, generate_uid
from pydicom.valuerep import format_number_as_ds

from contournode import __version__
from contournode.formats.dicom.derived import ALWAYS_COPIED, MAKER, dataset_of, description, line, reference, save, text
from contournode.formats.dicom.files import optional
from contournode.formats.dicom.scan import ImageReference, Scan
from contournode.formats.titles import Titles
from contournode.geometry.contours import Roi, rasterise

_ANATOMICAL_STRUCTURE = Code("91723000", "SCT", "Anatomical Structure")
_TISSUE = Code("85756007", "SCT", "Tissue")  # a segment must have a type, and a union or a margin has no code
_ARTIFICIAL_INTELLIGENCE = Code("123110", "DCM", "Artificial Intelligence")
_SAME_THICKNESS_MM = 0.01


def write_seg(path: Path, scan: Scan, rois: Sequence[Roi], *, model_version: str, titles: Titles) -> str:
    """Write a segment for each ROI, private to this user and whole or not at all, and return the SOP Instance UID."""
    # These pages take memory only where a structure is drawn. NumPy's huge ones would take gigabytes.
    pages = mmap.mmap(-1, len(rois) * scan.hu.size, flags=mmap.MAP_PRIVATE)
    masks = np.frombuffer(pages, dtype=bool).reshape(len(rois), *scan.stack.shape)
    for roi, mask in zip(rois, masks, strict=True):
        rasterise(roi.contours, scan.stack, out=mask)
    images = {generate_uid() if image.frame_number else image.sop_instance_uid: image for image in scan.images}
    dataset = highdicom.seg.Segmentation(
        source_images=[_source(scan, index, uid) for index, uid in enumerate(images)],
        pixel_array=np.moveaxis(masks.view(np.uint8), 0, -1),
        segmentation_type="BINARY",
        segment_descriptions=[_segment(number, roi, model_version) for number, roi in enumerate(rois, 1)],
        series_instance_uid=generate_uid(prefix=None),
        series_number=901,
        sop_instance_uid=generate_uid(prefix=None),
        instance_number=1,
        manufacturer=MAKER,
        manufacturer_model_name=MAKER,
        software_versions=__version__,
        device_serial_number="0",
        content_label=re.sub("[^A-Z0-9]", "_", line(titles.label, 16).upper()),
        content_description=line(titles.name),
        series_description=line(titles.name),
        transfer_syntax_uid=ImplicitVRLittleEndian,
    )
    dataset.ImageComments = description(titles, scan, model_version)
    if np.ptp(scan.stack.thicknesses_mm) > _SAME_THICKNESS_MM:
        _give_frames_their_thickness(dataset, dict(zip(images, scan.stack.thicknesses_mm.tolist(), strict=True)))
    if any(image.frame_number for image in scan.images):
        _refer_to_frames(dataset, images)
    return save(path, dataset, scan)


def _source(scan: Scan, index: int, uid: str) -> Dataset:
    """All that highdicom needs of a slice. The patient is copied afterwards, since it would refuse or recode some."""
    stack = scan.stack
    row_mm, column_mm = stack.pixel_spacing_mm
    geometry = {
        "ImagePositionPatient": stack.origins_mm[index],
        "ImageOrientationPatient": [*stack.column_step_mm / column_mm, *stack.row_step_mm / row_mm],
        "PixelSpacing": [row_mm, column_mm],
        "SliceThickness": [np.median(stack.thicknesses_mm)],
    }
    uids = ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")
    return dataset_of(
        **dict.fromkeys(ALWAYS_COPIED) | {keyword: scan.header.get(keyword) for keyword in uids},
        **{key: [format_number_as_ds(round(float(x), 8)) for x in values] for key, values in geometry.items()},
        SOPClassUID=CTImageStorage,
        SOPInstanceUID=uid,
        Modality="CT",
        Rows=stack.rows,
        Columns=stack.columns,
        LossyImageCompression="01" if optional(scan.header, "LossyImageCompression") == "01" else "00",
    )


def _segment(number: int, roi: Roi, model_version: str) -> highdicom.seg.SegmentDescription:
    structure = roi.structure
    segment = highdicom.seg.SegmentDescription(
        segment_number=number,
        segment_label=line(structure.name),
        segmented_property_category=_ANATOMICAL_STRUCTURE if structure.code else _TISSUE,
        segmented_property_type=(
            Code(structure.code, structure.code_scheme, line(structure.meaning)) if structure.code else _TISSUE
        ),
        algorithm_type="AUTOMATIC",
        algorithm_identification=highdicom.AlgorithmIdentificationSequence(
            MAKER, _ARTIFICIAL_INTELLIGENCE, line(model_version or __version__)
        ),
        display_color=highdicom.color.CIELabColor.from_rgb(*structure.color),
    )
    segment.SegmentDescription = text(roi.description)
    return segment


def _give_frames_their_thickness(dataset: Dataset, thicknesses_mm: dict[str, float]) -> None:
    """highdicom writes one for all the frames. These are keyed by the UID of each frame's source."""
    [shared] = dataset.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence
    del dataset.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence
    for groups in dataset.PerFrameFunctionalGroupsSequence:
        mm = thicknesses_mm[groups.DerivationImageSequence[0].SourceImageSequence[0].ReferencedSOPInstanceUID]
        groups.PixelMeasuresSequence = [dataset_of(PixelSpacing=shared.PixelSpacing, SliceThickness=f"{mm:.6g}")]


def _refer_to_frames(dataset: Dataset, images: dict[str, ImageReference]) -> None:
    """highdicom takes one multi-frame source at most, so each frame was given to it as a slice."""
    for groups in dataset.PerFrameFunctionalGroupsSequence:
        item = groups.DerivationImageSequence[0].SourceImageSequence[0]
        if item.ReferencedSOPInstanceUID in images:  # the frames of one slice share their item
            item.update(reference(images[item.ReferencedSOPInstanceUID]))
    files = dict.fromkeys(ImageReference(image.sop_class_uid, image.sop_instance_uid) for image in images.values())
    dataset.SourceImageSequence = [reference(file) for file in files]
    dataset.ReferencedSeriesSequence[0].ReferencedInstanceSequence = [reference(file) for file in files]
