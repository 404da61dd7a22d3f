"""The ROI Contour module, encoded in bulk: pydicom would make an object of each of its 200,000 numbers."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

import numpy as np
from pydicom.tag import ItemTag

from contournode.formats.dicom.elements import element
from contournode.formats.dicom.scan import ImageReference, Scan
from contournode.geometry.contours import Contour, Roi
from contournode.geometry.grids import Floats, SliceStack
from contournode.geometry.keyholes import halves, keyhole

Holes = Literal["keyhole", "nested"]

_DECIMALS = 3
# A sender or a receiver may convert the file to explicit VR, where a value has at most 65,534 bytes.
_MAX_POINTS = 65534 // (3 * len("-99999.999/"))


def encode_roi_contours(scan: Scan, rois: Sequence[Roi], holes: Holes, first_number: int = 1) -> bytes:
    """The value of ROI Contour Sequence in implicit VR little endian."""
    image_items = [_image_item(image) for image in scan.images]
    items = []
    for number, roi in enumerate(rois, first_number):
        contours = [
            _item(
                element(0x30060016, image_items[index]),  # Contour Image Sequence
                element(0x30060042, b"CLOSED_PLANAR"),  # Contour Geometric Type
                element(0x30060046, b"%d" % len(points_mm)),  # Number of Contour Points
                element(0x30060050, _decimal_strings(points_mm)),  # Contour Data
            )
            for index, points_mm in _contour_data(roi, scan.stack, holes)
        ]
        items.append(
            _item(
                element(0x3006002A, b"%d\\%d\\%d" % roi.structure.color),  # ROI Display Color
                element(0x30060040, b"".join(contours)) if contours else b"",  # Contour Sequence
                element(0x30060084, b"%d" % number),  # Referenced ROI Number
            )
        )
    return b"".join(items)


def _image_item(image: ImageReference) -> bytes:
    """One item of a Contour Image Sequence."""
    return _item(
        element(0x00081150, image.sop_class_uid.encode(), padding=b"\0"),
        element(0x00081155, image.sop_instance_uid.encode(), padding=b"\0"),
        element(0x00081160, b"%d" % image.frame_number) if image.frame_number else b"",
    )


def _contour_data(roi: Roi, stack: SliceStack, holes: Holes) -> Iterator[tuple[int, Floats]]:
    """Each contour's slice and its rounded points, less any that rounding has made repeats."""
    contours = [
        Contour(index, ring) for index, regions in roi.regions.items() for ring in _stored_rings(regions, holes)
    ]
    if not contours:
        return
    all_mm = stack.to_patient(np.concatenate([contour.indices for contour in contours])).round(_DECIMALS)
    ends = np.cumsum([len(contour.points) for contour in contours])
    following = np.arange(1, len(all_mm) + 1)
    following[ends - 1] = [0, *ends[:-1]]
    is_new = (all_mm != all_mm[following]).any(axis=1)
    for contour, points_mm in zip(contours, np.split(all_mm[is_new], np.cumsum(is_new)[ends[:-1] - 1]), strict=True):
        if len(points_mm) >= 3:
            yield contour.slice_index, points_mm


def _stored_rings(regions: Iterable[list[Floats]], holes: Holes) -> Iterator[Floats]:
    for region in regions:
        rings = [keyhole(region)] if holes == "keyhole" else region
        yield from rings if max(map(len, rings)) <= _MAX_POINTS else _stored_rings(halves(region), holes)


def _decimal_strings(points_mm: Floats) -> bytes:
    return b"\\".join([b"%%.%df" % _DECIMALS] * points_mm.size) % tuple(points_mm.ravel().tolist())


def _item(*elements: bytes) -> bytes:
    return element(ItemTag, b"".join(elements))
