"""What a cohort asks of a PACS, whether by DIMSE or by DICOMweb."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Literal, Protocol

from pydicom import Dataset, uid

from contournode.formats.dicom.completeness import CT_SOP_CLASSES
from contournode.record.headers import RT_CLASSES

QueryLevel = Literal["STUDY", "SERIES", "IMAGE"]
Receiver = Callable[[Dataset], None]  # raises only OSError

NEEDED_CLASSES: tuple[uid.UID, ...] = (*CT_SOP_CLASSES, *RT_CLASSES)


class NoAnswerError(Exception):
    """The PACS is away or busy, or broke off. The message is the cause and the remedy, after "cannot be reached"."""


class RequestRefusedError(Exception):
    """The PACS refused one request, or did only a part of it. The message is its status."""

    def __init__(self, status: str, matches: Sequence[Dataset] = ()) -> None:
        super().__init__(status)
        self.matches = matches


class Archive(Protocol):
    """Each call may raise those two, or SourceLostError if the PACS is set up so that no request can work."""

    def connected(self) -> AbstractContextManager[None]:
        """The block in which one patient is fetched."""

    def find(self, level: QueryLevel, keys: dict[str, str]) -> list[Dataset]:
        """A key with no value is asked for, and may not be given."""

    def retrieve(self, study_uid: str, series_uid: str, instance_uid: str | None, receive: Receiver) -> None: ...
