"""Telling a new image from one that was only sent again."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from pydicom import Dataset
from pydicom.uid import UID

from contournode.errors import PastLimitError, UnsafeScanError
from contournode.formats.dicom import limits
from contournode.formats.dicom.completeness import why_not_a_slice
from contournode.formats.dicom.files import optional, read_file, read_header_and_length, refusing_damage
from contournode.formats.dicom.frames import Frame, frames_of
from contournode.storage.spool import Fingerprint

# With the geometry and the rescale, what the result depends on. Archives rewrite other attributes as they forward.
_TELLING_KEYWORDS = (
    "PatientID",
    "PatientName",
    "PatientBirthDate",
    "PatientSex",
    "IssuerOfPatientID",
    "StudyInstanceUID",
    "StudyID",
    "StudyDate",
    "AccessionNumber",
    "FrameOfReferenceUID",
    "BitsStored",
    "PixelRepresentation",
    "PixelPaddingValue",
)


@dataclass(frozen=True)
class HeaderSummary:
    """What a file's header says about the completeness of its series."""

    frames: tuple[Frame, ...] = ()
    other_kind: str | None = None  # what it is, if it is no axial CT image
    fault: str | None = None  # it is kept all the same, for its job to fail on


def summarise(header: Dataset) -> HeaderSummary:
    """Raises PastLimitError."""
    try:
        with refusing_damage("An image"):
            kind = why_not_a_slice(header)
            return HeaderSummary(other_kind=kind) if kind else HeaderSummary(tuple(frames_of(header)))
    except PastLimitError:
        raise
    except UnsafeScanError as error:
        return HeaderSummary(fault=str(error))


def instance_of(header: Dataset) -> str:
    return _digest(header.SOPInstanceUID, 24)


def fingerprint_of(path: Path, header: Dataset, header_bytes: int, summary: HeaderSummary) -> Fingerprint:
    """Raises UnsafeScanError for a header that cannot be read."""
    with refusing_damage("An image"):
        syntax: UID = header.file_meta.TransferSyntaxUID
        telling = (str(optional(header, keyword) or "") for keyword in _TELLING_KEYWORDS)
        return Fingerprint(
            kind="other" if summary.other_kind else "ct",
            instance=instance_of(header),
            header=_digest([list(summary.frames), *telling], 16),
            encoding=_digest(syntax, 4) if syntax.is_compressed else "raw",
            pixels=_digest_pixels(path, syntax, header_bytes, whole_file=bool(summary.other_kind)),
        )


def completes(whole: Path, earlier: Path) -> bool:
    """Whether the earlier file's pixels are the same but for bytes that were never written, as in a stalled copy."""
    with suppress(UnsafeScanError, OSError), _at_pixels(whole) as ours, _at_pixels(earlier) as theirs:
        while written := theirs.read(limits.MIB):
            before, after = (np.frombuffer(each, np.uint8) for each in (written, ours.read(len(written))))
            if len(after) < len(before) or np.any((before != after) & (before != 0)):
                return False
        return True
    return False


def _at_pixels(path: Path) -> BinaryIO:
    header, header_bytes = read_header_and_length(path)
    file = path.open("rb")
    file.seek(header_bytes + _element_start_bytes(header.file_meta.TransferSyntaxUID))
    return file


def _element_start_bytes(syntax: UID) -> int:
    """The length of the pixels' tag and length."""
    return 8 if syntax.is_implicit_VR else 12


def _digest(value: object, length: int) -> str:
    return hashlib.sha256(str(value).encode(errors="backslashreplace")).hexdigest()[:length]


def _digest_pixels(path: Path, syntax: UID, header_bytes: int, *, whole_file: bool) -> str:
    if syntax.is_deflated and not whole_file:
        return hashlib.sha256(read_file(path).get("PixelData") or b"").hexdigest()[:16]
    with path.open("rb") as file:
        if not whole_file:
            file.seek(header_bytes + _element_start_bytes(syntax))
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
