"""Opening one DICOM file, within the limits."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, lru_cache
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO, cast

from pydicom import Dataset, FileMetaDataset
from pydicom.datadict import dictionary_description, dictionary_has_tag, dictionary_VR
from pydicom.dataelem import RawDataElement, convert_raw_data_element
from pydicom.filereader import data_element_generator, read_dataset, read_preamble
from pydicom.tag import Tag
from pydicom.uid import (
    CTImageStorage,
    DeflatedExplicitVRLittleEndian,
    ExplicitVRBigEndian,
    ExplicitVRLittleEndian,
    ImplicitVRLittleEndian,
    RTStructureSetStorage,
)

from contournode.errors import ContournodeError, PastLimitError, UnsafeScanError
from contournode.formats.dicom import limits
from contournode.formats.dicom.metering import MeteredFile, inflate

# Scanners break the standard's rules on values all the time, and pydicom's warnings of it quote the patient's data.
warnings.filterwarnings("ignore", category=UserWarning, module=r"pydicom\.(valuerep|charset|filereader)")

_PIXEL_DATA = 0x7FE00010
_BULK_TAGS = (0x30060039, 0x30040050)  # contours and DVHs, whose numbers never become objects
_BINARY_NUMBERS = {"US", "SS", "US or SS", "UL", "SL", "UV", "SV", "FL", "FD", "AT"}
_PIXEL_TAGS = {_PIXEL_DATA, 0x7FE00008, 0x7FE00009}  # with those of floating point
_USUAL_SLICE_BYTES = 3 * limits.MIB  # a larger deflated file is measured before it is held in memory
_SHORT_HEADER_BYTES = 16 * 1024  # too few to pass any limit
_SELF_CONTAINED = {"CS", "DS", "IS", "UI", "US"}  # VRs whose meaning depends on no character set or other attribute

_tag_of = cache(Tag)


class FileFaultError(Exception):
    """What is wrong with a file and the remedy, as the rest of a sentence that `refusing_damage` begins."""


def printable(value: object, *, length: int = 64) -> str:
    """Make a value from a file safe to put in a message."""
    return "".join(character if character.isprintable() else "?" for character in str(value)[:length])


@contextmanager
def refusing_damage(what: str) -> Iterator[None]:
    """Turn whatever a parser or a codec raises on bad bytes into a refusal. Their messages may quote the patient."""
    try:
        yield
    except (ContournodeError, MemoryError):
        raise
    except FileFaultError as error:
        raise UnsafeScanError(f"{what} {error}.") from error
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise UnsafeScanError(f"{what} cannot be opened ({error.strerror}); check its path and permissions.") from error
    except Exception as error:
        raise UnsafeScanError(
            f"{what} is damaged or incomplete and cannot be read; export or send it again."
        ) from error


def unusable(keyword: str) -> FileFaultError:
    return FileFaultError(f"has no usable {dictionary_description(keyword)}; export the original object")


@contextmanager
def reading_attribute(keyword: str) -> Iterator[None]:
    """pydicom parses a value only when it is used. Sending the file again would not mend one, so it is named."""
    try:
        yield
    except (FileFaultError, ContournodeError, MemoryError):
        raise
    except Exception as error:
        raise unusable(keyword) from error


def attribute(dataset: Dataset, keyword: str) -> Any:
    """None when it is absent. Raises FileFaultError when it cannot be parsed. Other datasets may share the value."""
    if (element := dataset.get_item(tag := _tag_of(keyword), keep_deferred=True)) is None:
        return None
    with reading_attribute(keyword):
        kind = element.VR or dictionary_VR(tag)
        if isinstance(element, RawDataElement) and element.length <= 256 and kind in _SELF_CONTAINED:
            value = _value_of(element._replace(value_tell=0))
        else:
            value = dataset[tag].value
    if keyword.endswith("UID") and not isinstance(value, str | None):  # a backslash has split it
        raise unusable(keyword)
    return value


@lru_cache(256)
def _value_of(element: RawDataElement) -> Any:
    """Most attributes have the same bytes in every slice, and converting them costs more than parsing the file."""
    return convert_raw_data_element(element).value


def optional(dataset: Dataset, keyword: str) -> Any:
    """An attribute that the reader can do without: None also when it cannot be parsed."""
    try:
        return attribute(dataset, keyword)
    except FileFaultError:
        return None


_FILE_NAMES: ContextVar[Callable[[Path], str] | None] = ContextVar("file names", default=None)


@contextmanager
def calling_files(words: str, others: Mapping[Path, str] | None = None) -> Iterator[None]:
    """In this block, errors call any file by these words, where its own name would mean nothing or name a patient."""
    token = _FILE_NAMES.set(lambda path: (others or {}).get(path, words))
    try:
        yield
    finally:
        _FILE_NAMES.reset(token)


def describe(path: Path) -> str:
    """The subject of a sentence about a file."""
    return name(path) if (name := _FILE_NAMES.get()) else f"The file {printable(path.name, length=100)}"


def is_dicom(path: Path) -> bool:
    with refusing_damage(describe(path)), path.open("rb") as file:
        return starts_as_dicom(file.read(132))


def starts_as_dicom(start: bytes) -> bool:
    """Whether a file's first 132 bytes hold the preamble or, as some systems write, begin with group 2 or 8."""
    return start[128:] == b"DICM" or (start[:2] in (b"\x02\x00", b"\x08\x00") and start[3:4] == b"\x00")


def read_header(path: Path) -> Dataset:
    """Read everything but the pixels. Raises UnsafeScanError for a file that is damaged or past a limit."""
    return read_header_and_length(path)[0]


def read_header_and_length(path: Path) -> tuple[Dataset, int]:
    """Also say how many bytes of the file come before the pixels' element, unless it is deflated."""
    with refusing_damage(describe(path)), path.open("rb") as file:
        header, rest = _parse_header(file, describe(path), with_rest=False)
        return header, rest.tell()


def read_file(path: Path) -> Dataset:
    """Read a whole file. Raises UnsafeScanError for one that is damaged or past a limit."""
    with refusing_damage(describe(path)), path.open("rb") as file:
        dataset, rest = _parse_header(file, describe(path), with_rest=True)
        _add_pixels(dataset, rest)
        return dataset


def read_pixels(path: Path, image: Dataset, header_bytes: int) -> None:
    """Add its pixels to an image whose header has been read."""
    with refusing_damage(describe(path)), path.open("rb") as file:
        if image.file_meta.TransferSyntaxUID == DeflatedExplicitVRLittleEndian:
            _add_pixels(image, _parse_header(file, describe(path), with_rest=True)[1])
        else:
            file.seek(header_bytes)
            _add_pixels(image, file)


def _add_pixels(image: Dataset, rest: BinaryIO) -> None:
    """What follows them is only padding, a signature or private."""
    is_implicit, is_little_endian = image.original_encoding
    elements = data_element_generator(
        rest, bool(is_implicit), bool(is_little_endian), stop_when=lambda tag, *_: tag != _PIXEL_DATA
    )
    if element := next(elements, None):
        image[element.tag] = element


def _parse_header(file: BinaryIO, what: str, *, with_rest: bool) -> tuple[Dataset, BinaryIO]:
    preamble = read_preamble(file, force=True)
    with _metered(file, what, limits.MAX_HEADER_BYTES, limits.MAX_SINGLE_FRAME_ITEMS) as source:
        meta = FileMetaDataset(read_dataset(source, False, True, stop_when=lambda tag, *_: tag.group != 2))
        # Some archives keep the command that brought the image.
        read_dataset(source, True, True, stop_when=lambda tag, *_: tag.group != 0)
    sop_class, syntax = optional(meta, "MediaStorageSOPClassUID"), attribute(meta, "TransferSyntaxUID")
    is_one_slice = sop_class == CTImageStorage
    max_bytes = limits.MAX_SINGLE_FRAME_BYTES if is_one_slice else limits.MAX_IMAGE_BYTES
    header_bytes = (
        limits.MAX_STRUCTURE_SET_BYTES if sop_class in (None, RTStructureSetStorage) else limits.MAX_HEADER_BYTES
    )
    size = os.fstat(file.fileno()).st_size
    if size <= max_bytes and syntax == DeflatedExplicitVRLittleEndian:
        max_bytes, start = min(max_bytes, limits.MAX_INFLATED_BYTES), file.tell()
        deflated, (file, size) = file, inflate(file, keep_bytes=_USUAL_SLICE_BYTES, give_up_at=max_bytes)
        if _USUAL_SLICE_BYTES < size <= max_bytes:
            deflated.seek(start)
            file, _ = inflate(deflated, keep_bytes=max_bytes if with_rest else header_bytes, give_up_at=max_bytes)
    if size > max_bytes:
        raise PastLimitError(
            f"{what} holds more than the limit of {max_bytes // limits.MIB} MiB; send it as ordinary slices."
        )
    max_items = limits.MAX_SINGLE_FRAME_ITEMS if is_one_slice else limits.MAX_ITEMS
    # pydicom finds the true kind of VR by itself, when it is not the one that the file declares.
    encoding = syntax in (None, "", ImplicitVRLittleEndian), syntax != ExplicitVRBigEndian
    if (header := _short_image_header(file, *encoding)) is None:
        with _metered(file, what, header_bytes, max_items) as source:
            header = _any_header(source, *encoding)
    if not syntax:
        meta.TransferSyntaxUID = ImplicitVRLittleEndian if header.original_encoding[0] else ExplicitVRLittleEndian
    header.file_meta, header.preamble = meta, preamble
    return header, file


def _short_image_header(file: BinaryIO, is_implicit: bool, is_little_endian: bool) -> Dataset | None:
    """Metering doubles the time of parsing, and a usual slice needs none. None leaves the file where it was."""
    start = file.tell()
    head = BytesIO(file.read(_SHORT_HEADER_BYTES))
    file.seek(start)
    with suppress(Exception):  # if the file is to blame and not the cut, parsing all of it raises the same
        header = read_dataset(head, is_implicit, is_little_endian, stop_when=lambda tag, *_: tag in _PIXEL_TAGS)
        if header and head.read(4) == b"\xe0\x7f\x10\x00":  # the tag of Pixel Data
            file.seek(start + head.tell() - 4)
            return header
    return None


def _any_header(source: BinaryIO, is_implicit: bool, is_little_endian: bool) -> Dataset:
    meter = cast(MeteredFile, source)

    def is_pixels(tag: int, *_: object) -> bool:
        meter.counts_values = tag not in _BULK_TAGS
        return tag in _PIXEL_TAGS

    header = read_dataset(source, is_implicit, is_little_endian, stop_when=is_pixels)
    for element in header.values():
        if isinstance(element, RawDataElement) and element.length > 4096:
            kinds = {element.VR, dictionary_has_tag(element.tag) and dictionary_VR(element.tag)}
            if "SQ" in kinds:
                meter.count_zeros(element.value or b"")
            elif kinds & _BINARY_NUMBERS and not element.tag.is_private:
                meter.count_numbers(element.length)
    return header


@contextmanager
def _metered(file: BinaryIO, what: str, max_bytes: int, max_items: int) -> Iterator[BinaryIO]:
    source = MeteredFile(file, what, max_bytes=max_bytes, max_items=max_items)
    try:
        yield cast(BinaryIO, source)
    finally:
        source.check()  # pydicom turns some errors of a read into its own
