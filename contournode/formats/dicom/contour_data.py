"""The ROI Contour module, encoded in bulk: pydicom would make an object of each of its 200,000 numbers."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from contournode.formats.dicom.elements import ITEM, element, item
from contournode.geometry.contours import Roi
from contournode.geometry.grids import Floats, SliceStack
from contournode.geometry.keyholes import halves, keyhole
from contournode.geometry.rings import Rings

Holes = Literal["keyhole", "nested"]

# A sender or a receiver may convert the file to explicit VR, where a value has at most 65,534 bytes.
_MAX_POINTS = 65534 // (3 * len("-99999.999/"))
_CLOSED_PLANAR = element(0x30060042, b"CLOSED_PLANAR")  # Contour Geometric Type
_THOUSANDTHS = np.array([b".%03d" % number for number in range(1000)])


def encode_roi_contours(
    stack: SliceStack, images: Sequence[bytes], rois: Sequence[Roi], holes: Holes, first_number: int = 1
) -> bytes:
    """The value of ROI Contour Sequence in implicit VR little endian. `images` has the item that names each slice."""
    starts = [element(0x30060016, image) + _CLOSED_PLANAR for image in images]  # Contour Image Sequence
    items = []
    for number, roi in enumerate(rois, first_number):
        contours = b"".join(
            # Number of Contour Points, and Contour Data
            element(ITEM, starts[index] + element(0x30060046, b"%d" % count) + element(0x30060050, numbers))
            for index, count, numbers in _contour_data(roi, stack, holes)
            if count >= 3
        )
        color = b"%d\\%d\\%d" % roi.structure.color
        items.append(item(ROIDisplayColor=color, ContourSequence=contours or None, ReferencedROINumber=number))
    return b"".join(items)


def _contour_data(roi: Roi, stack: SliceStack, holes: Holes) -> Iterable[tuple[int, int, bytes]]:
    """Each contour's slice, and how many points it has and their text, less any that rounding has made repeats."""
    stored = [(index, ring) for index, regions in roi.regions.items() for ring in _stored_rings(regions, holes)]
    if not stored:
        return ()
    slices, rings = zip(*stored, strict=True)
    drawn = Rings.of(rings)
    points_mm = stack.to_patient(np.column_stack([np.repeat(slices, drawn.counts), drawn.points]))
    rounded = Rings(np.rint(points_mm * 1000), drawn.counts)
    x, y, z = (rounded.points != rounded.following).T
    counts = np.add.reduceat(is_new := x | y | z, rounded.firsts, dtype=np.intp)
    texts = _decimal_strings(rounded.points.compress(is_new, axis=0).ravel(), 3 * counts[counts > 0])
    return zip(np.compress(counts, slices).tolist(), counts[counts > 0].tolist(), texts, strict=True)


def _stored_rings(regions: Iterable[list[Floats]], holes: Holes) -> Iterator[Floats]:
    for region in regions:
        rings = [keyhole(region)] if holes == "keyhole" else region
        yield from rings if max(map(len, rings)) <= _MAX_POINTS else _stored_rings(halves(region), holes)


def _decimal_strings(micrometres: Floats, counts: NDArray[np.intp]) -> list[bytes]:
    """Millimetres to three places, for each run of so many. Looking up is five times quicker than formatting."""
    whole, thousandths = np.divmod(np.abs(micrometres).astype(np.uint32), 1000)
    cells = np.empty(len(whole), [("separator", "S1"), ("whole", "S8"), ("thousandths", "S4")])
    cells["separator"] = b"\\"
    cells["separator"][np.cumsum(counts) - counts] = b"\n"
    cells["whole"] = _whole_numbers(int(whole.max(initial=0)).bit_length()).take(2 * whole + np.signbit(micrometres))
    cells["thousandths"] = _THOUSANDTHS.take(thousandths)
    return cells.tobytes().translate(None, b"\0").split(b"\n")[1:]


@cache
def _whole_numbers(bits: int) -> NDArray[np.bytes_]:
    """0, -0, 1, -1 and so on."""
    return np.array([b"%s%d" % (sign, number) for number in range(2**bits) for sign in (b"", b"-")], "S8")
