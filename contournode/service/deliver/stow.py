"""A DICOMweb service as a destination, by STOW-RS (PS3.18 10.5)."""

from collections.abc import Sequence
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path

from dicomweb_client import DICOMwebClient
from pydicom import Dataset
from pydicom.uid import ExplicitVRLittleEndian
from requests import HTTPError

from contournode.formats.dicom.files import read_file
from contournode.formats.dicom.pixels import decompress
from contournode.network.dicomweb import DicomWebError, connect
from contournode.service.deliver.protocol import DeliveryError, Destination, is_stored, patience_seconds

_SYNTAX_NOT_SUPPORTED = 0xC122


class StowDestination(Destination):
    """Each file has its own request, and counts only when the answer names it: a proxy's login page is 200 too."""

    def send(self, files: Sequence[Path]) -> None:
        statuses = set()
        try:
            with connect(self._settings, max(patience_seconds(self._settings, file) for file in files)) as client:
                for file in files:
                    if self._is_interrupted:
                        raise DeliveryError("the node is stopping")
                    statuses.add(_store(client, read_file(file)))
        except DicomWebError as error:
            raise DeliveryError(f"{self._settings.url}: {error}") from None
        self._warn_of(statuses)


def _store(client: DICOMwebClient, dataset: Dataset) -> int:
    """The file goes as it is stored and then, if that is refused, in the syntax that every server must take."""
    status, syntax = _status_of_storing(client, dataset), dataset.file_meta.TransferSyntaxUID
    if status == _SYNTAX_NOT_SUPPORTED and syntax != ExplicitVRLittleEndian and syntax.is_little_endian:
        if syntax.is_compressed:
            decompress(dataset)
        dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        status = _status_of_storing(client, dataset)
    if status is None:
        raise DeliveryError(f"its answer does not confirm that it stored the {dataset.SOPClassUID.name}")
    if not is_stored(status):
        raise DeliveryError(f"it refused {dataset.SOPClassUID.name} with status {status:04X}")
    return status


def _status_of_storing(client: DICOMwebClient, dataset: Dataset) -> int | None:
    """As C-STORE would give it. None if the answer says nothing of this instance."""
    try:
        answer = client.store_instances([dataset])
    except HTTPError as error:
        if error.response.status_code == HTTPStatus.UNSUPPORTED_MEDIA_TYPE:
            return _SYNTAX_NOT_SUPPORTED
        with suppress(ValueError, TypeError, KeyError, AttributeError):  # the body need not be DICOM JSON
            if status := _status_in(Dataset.from_json(error.response.json()), dataset):
                return status
        raise
    except (ValueError, TypeError, KeyError, AttributeError):
        return None
    return _status_in(answer, dataset)


def _status_in(answer: Dataset, dataset: Dataset) -> int | None:
    for item in answer.get("FailedSOPSequence") or ():
        return int(item.get("FailureReason") or 0xC000)
    for item in answer.get("ReferencedSOPSequence") or ():
        if item.get("ReferencedSOPInstanceUID") == dataset.SOPInstanceUID:
            return int(item.get("WarningReason") or 0)
    return None
