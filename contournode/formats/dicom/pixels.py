"""Stored pixels to Hounsfield units, refusing any that are not what their header says."""

import threading
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import scipy  # which loads ndimage on first use, so that a cohort that needs none starts sooner
from numpy.typing import NDArray
from pydicom import Dataset, uid
from pydicom.encaps import encapsulate, generate_frames
from pydicom.pixels.decoders.base import get_decoder

from contournode.anatomy.structures import AIR_HU
from contournode.formats.dicom.codestreams import check_plain_pixels, checked_stream
from contournode.formats.dicom.files import (
    FileFaultError,
    attribute,
    optional,
    reading_attribute,
    refusing_damage,
    unusable,
)
from contournode.formats.dicom.frames import Frame
from contournode.formats.dicom.parallel_decoder import decoder_for

_HU_RANGE = (-1024, 32767)

# Each syntax has one decoder, so that what else is installed cannot change the result.
_PLUGINS = {
    uid.ImplicitVRLittleEndian: "",
    uid.ExplicitVRLittleEndian: "",
    uid.ExplicitVRBigEndian: "",
    uid.DeflatedExplicitVRLittleEndian: "",
    uid.RLELossless: "pydicom",
    uid.JPEGLossless: "gdcm",
    uid.JPEGLosslessSV1: "gdcm",
    uid.JPEGLSLossless: "imagecodecs",
    uid.JPEGLSNearLossless: "imagecodecs",
    uid.JPEG2000Lossless: "imagecodecs",
    uid.JPEG2000: "imagecodecs",
}
READABLE_SYNTAXES = tuple(_PLUGINS)
_ONE_AT_A_TIME = threading.Lock()  # the filters of warnings belong to the whole process
_LOSSY = (uid.JPEGLSNearLossless, uid.JPEG2000)


def decode_hu(image: Dataset, frames: Sequence[Frame]) -> Iterator[NDArray[np.int16]]:
    """Decode some frames of one image. Raises FileFaultError."""
    indices = [(frame.reference.frame_number or 1) - 1 for frame in frames]
    for frame, stored in zip(frames, _stored_values(image, indices), strict=True):
        yield _to_hu(stored, frame, image)


def decompress(image: Dataset) -> None:
    """Change an image to Explicit VR Little Endian, with the values that were contoured. Raises UnsafeScanError."""
    syntax = image.file_meta.TransferSyntaxUID
    with refusing_damage("An image"):
        planes = _stored_values(image, range(_frame_count(image)))
        pixels = b"".join(plane.astype("<u2").tobytes() for plane in planes)
    for keyword in ("PixelData", "ExtendedOffsetTable", "ExtendedOffsetTableLengths"):
        image.pop(keyword, None)
    image.add_new("PixelData", "OW", pixels)
    image.BitsStored = 16 if syntax in _LOSSY else _bits_stored(image)
    image.HighBit = image.BitsStored - 1
    if syntax in _LOSSY:
        image.LossyImageCompression = optional(image, "LossyImageCompression") or "01"
    image.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian


def _frame_count(image: Dataset) -> int:
    return int(optional(image, "NumberOfFrames") or 1)


def _bits_stored(image: Dataset) -> int:
    bits = attribute(image, "BitsStored")
    if not isinstance(bits, int) or not 1 <= bits <= 16:
        raise unusable("BitsStored")
    return bits


def _stored_values(image: Dataset, indices: Iterable[int]) -> Iterator[NDArray[np.integer]]:
    syntax, count = image.file_meta.TransferSyntaxUID, _frame_count(image)
    if syntax not in _PLUGINS:
        raise FileFaultError("is compressed in a way that is not supported; export it uncompressed or lossless")
    if (attribute(image, "SamplesPerPixel") or 1) != 1 or attribute(image, "BitsAllocated") != 16:
        raise FileFaultError("does not hold 16-bit grey values; export the original CT images")
    if attribute(image, "PixelRepresentation") not in (0, 1):
        raise unusable("PixelRepresentation")
    if not attribute(image, "PixelData"):
        raise FileFaultError("is incomplete, with no Pixel Data; export or send it again")
    if syntax.is_encapsulated:
        with reading_attribute("PixelData"):
            streams = list(generate_frames(image.PixelData, number_of_frames=count))
        if len(streams) != count:
            raise FileFaultError("has Pixel Data that does not fit its Number of Frames; export it uncompressed")
        planes = (_decoded(checked_stream(streams[index], image), image) for index in indices)
    else:
        check_plain_pixels(image, count)
        words = np.frombuffer(
            image.PixelData, "<u2" if syntax.is_little_endian else ">u2", count * image.Rows * image.Columns
        )
        planes = (words.reshape(count, image.Rows, image.Columns)[index] for index in indices)
    return (_significant_bits(plane, image) for plane in planes)


def _decoded(stream: bytes, image: Dataset) -> NDArray[np.integer]:
    syntax = image.file_meta.TransferSyntaxUID
    options: dict[str, Any] = {
        "rows": image.Rows,
        "columns": image.Columns,
        "number_of_frames": 1,
        "samples_per_pixel": 1,
        "photometric_interpretation": "MONOCHROME2",
        "bits_allocated": 16,
        "bits_stored": _bits_stored(image),
        "pixel_representation": image.PixelRepresentation,
        "correct_unused_bits": False,
    }
    try:
        plugin, frame = _PLUGINS[syntax], encapsulate([stream])
        if plugin == "imagecodecs":
            return decoder_for(syntax).as_array(frame, raw=True, **options)[0]
        with _ONE_AT_A_TIME, warnings.catch_warnings():
            # pydicom would cut an RLE image that is larger than its header says down to size.
            warnings.filterwarnings("error", message="The decoded RLE segment")
            return get_decoder(syntax).as_array(frame, raw=True, decoding_plugin=plugin, **options)[0]
    except (RuntimeError, ValueError) as error:
        raise FileFaultError(
            f"has Pixel Data that does not decode as {syntax.name} to its Rows and Columns; export it uncompressed"
        ) from error


def _significant_bits(plane: NDArray[np.integer], image: Dataset) -> NDArray[np.integer]:
    """The bits that the header says are the value (PS3.5 8.1.1). Codecs leave the others as they come."""
    syntax, bits, is_signed = image.file_meta.TransferSyntaxUID, _bits_stored(image), image.PixelRepresentation == 1
    values = plane.astype(np.int16 if is_signed else np.uint16)
    # A lossy codec may overshoot the range, and such a value must not wrap. Negative values show that signs were kept.
    if bits == 16 or (syntax in _LOSSY and not (is_signed and values.min() >= 0)):
        return values
    high_bit = optional(image, "HighBit")
    # Writers often leave High Bit at 15 over values in the low bits, so it is believed only if those are unused.
    is_shifted = isinstance(high_bit, int) and bits <= high_bit < 16 and not np.any(values % 2 ** (high_bit + 1 - bits))
    return (values << (15 - high_bit if is_shifted else 16 - bits)) >> (16 - bits)


def _to_hu(stored: NDArray[np.integer], frame: Frame, image: Dataset) -> NDArray[np.int16]:
    hu = stored.astype(np.float32)
    hu *= frame.slope
    hu += frame.intercept
    whole_hu = np.rint(hu, out=hu).clip(*_HU_RANGE, out=hu).astype(np.int16)
    ends = [_padding_value(image, keyword) for keyword in ("PixelPaddingValue", "PixelPaddingRangeLimit")]
    if ends[0] is not None:
        # The cast reads -2000 written as the unsigned 63536 as it was meant.
        values = np.array([end for end in ends if end is not None]).astype(stored.dtype)
        padding = (stored >= values.min()) & (stored <= values.max())
        if np.max(values * frame.slope + frame.intercept) > AIR_HU:
            padding = _reaching_the_edge(padding)  # tissue or metal may have the same value
        whole_hu[padding] = AIR_HU
    return whole_hu


def _padding_value(image: Dataset, keyword: str) -> int | None:
    return value if isinstance(value := optional(image, keyword), int) else None


def _reaching_the_edge(mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    labels, _ = scipy.ndimage.label(np.pad(mask, 1, constant_values=True))
    return np.asarray(labels[1:-1, 1:-1] == labels[0, 0])
