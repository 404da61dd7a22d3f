"""A PACS by QIDO-RS and WADO-RS (PS3.18)."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from http import HTTPStatus

from dicomweb_client import DICOMwebClient
from pydicom import Dataset

from contournode.cohort.archives import NoAnswerError, QueryLevel, Receiver, RequestRefusedError
from contournode.config import PacsConfig
from contournode.errors import ContournodeError, SourceLostError
from contournode.network.dicomweb import DicomWebError, connect

_UNIQUE_KEYS = {"STUDY": "StudyInstanceUID", "SERIES": "SeriesInstanceUID", "IMAGE": "SOPInstanceUID"}
_AWAY = (
    HTTPStatus.REQUEST_TIMEOUT,
    HTTPStatus.TOO_MANY_REQUESTS,
    HTTPStatus.BAD_GATEWAY,
    HTTPStatus.SERVICE_UNAVAILABLE,
    HTTPStatus.GATEWAY_TIMEOUT,
)
# As it is stored or, from a server that does not take the asterisk, uncompressed.
_MEDIA_TYPES = (("application/dicom", "*"), ("application/dicom", "1.2.840.10008.1.2.1"))
_REFUSED_MEDIA_TYPE = (HTTPStatus.BAD_REQUEST, HTTPStatus.NOT_ACCEPTABLE)


class WebArchive:
    def __init__(self, settings: PacsConfig) -> None:
        self._settings = settings
        self._has_answered = False

    def connected(self) -> AbstractContextManager[None]:
        return nullcontext()

    def find(self, level: QueryLevel, keys: dict[str, str]) -> list[Dataset]:
        """Some servers find no ID that must be escaped in a URL, as 123/45. The caller passes over those alike."""
        matches, patient_id = self._pages(level, keys), keys.get("PatientID", "")
        pattern = re.sub(r"[^A-Za-z0-9_.~-]+", "*", patient_id)
        if not matches and pattern != patient_id and len(pattern.replace("*", "")) >= len(patient_id) / 2:
            return self._pages(level, keys | {"PatientID": pattern})
        return matches

    def _pages(self, level: QueryLevel, keys: dict[str, str]) -> list[Dataset]:
        """Page by page, since a server gives only as many matches as it likes. One that ignores the offset repeats."""
        stated = {key: value for key, value in keys.items() if value}
        found: dict[str, Dataset] = {}
        offset = 0
        with self._client() as client:
            search = partial(client.search_for_studies)
            if level == "SERIES":
                search = partial(client.search_for_series, stated.pop("StudyInstanceUID"))
            elif level == "IMAGE":
                path = stated.pop("StudyInstanceUID"), stated.pop("SeriesInstanceUID")
                search = partial(client.search_for_instances, *path)
            fields = [key for key, value in keys.items() if not value]
            while True:
                page = list(map(Dataset.from_json, search(search_filters=stated, fields=fields, offset=offset or None)))
                matches = {str(match.get(_UNIQUE_KEYS[level])): match for match in page}
                if matches.keys() <= found.keys():
                    break
                found, offset = found | matches, offset + len(page)
        self._has_answered = True
        return list(found.values())

    def retrieve(self, study_uid: str, series_uid: str, instance_uid: str | None, receive: Receiver) -> None:
        for dataset in self._objects(study_uid, series_uid, instance_uid):
            receive(dataset)

    def _objects(self, study_uid: str, series_uid: str, instance_uid: str | None) -> Iterator[Dataset]:
        for media_type in _MEDIA_TYPES:
            try:
                with self._client() as client:
                    if instance_uid:
                        yield client.retrieve_instance(study_uid, series_uid, instance_uid, media_types=(media_type,))
                    else:
                        yield from client.iter_series(study_uid, series_uid, media_types=(media_type,))
                return
            except _HttpRefusedError as error:
                if error.status not in _REFUSED_MEDIA_TYPE or media_type is _MEDIA_TYPES[-1]:
                    raise

    @contextmanager
    def _client(self) -> Iterator[DICOMwebClient]:
        settings = self._settings
        try:
            with connect(settings, settings.timeout_seconds) as client:
                yield client
        except DicomWebError as error:
            if (status := error.status) is None or status in _AWAY:
                raise NoAnswerError(f"({error}); {error.remedy}") from None
            is_of_the_server = not self._has_answered and status < HTTPStatus.INTERNAL_SERVER_ERROR
            if status == HTTPStatus.UNAUTHORIZED or is_of_the_server:
                raise SourceLostError(f"{settings.name} refuses queries ({error}); {error.remedy}.") from None
            raise _HttpRefusedError(str(error), status) from None
        except (ContournodeError, MemoryError):
            raise
        except Exception:  # whatever the parsers raise, in words that may quote the patient
            raise RequestRefusedError("an answer that is not DICOM") from None


class _HttpRefusedError(RequestRefusedError):
    def __init__(self, cause: str, status: int) -> None:
        super().__init__(cause)
        self.status = status
