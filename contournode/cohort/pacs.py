"""Patients from a PACS: C-FIND, then C-GET or C-MOVE of only what is needed (PS3.4 annex C, study root)."""

import shutil
import socket
import ssl
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from pydicom import Dataset, uid
from pynetdicom import AE, build_role, evt
from pynetdicom.association import Association
from pynetdicom.dimse import DIMSEServiceProvider
from pynetdicom.sop_class import StudyRootQueryRetrieveInformationModelFind as Find  # type: ignore[attr-defined]
from pynetdicom.sop_class import StudyRootQueryRetrieveInformationModelGet as Get  # type: ignore[attr-defined]
from pynetdicom.sop_class import StudyRootQueryRetrieveInformationModelMove as Move  # type: ignore[attr-defined]
from pynetdicom.status import code_to_category

from contournode import durable
from contournode.cohort.journal import STATE, Journal
from contournode.cohort.pairing import Inventory, pair
from contournode.cohort.study import without_file_names
from contournode.cohort.workers import Workers
from contournode.config import PacsConfig
from contournode.errors import ContournodeError, SourceLostError
from contournode.formats.dicom.completeness import CT_SOP_CLASSES
from contournode.formats.dicom.derived import dataset_of
from contournode.formats.dicom.files import optional
from contournode.formats.dicom.pixels import READABLE_SYNTAXES
from contournode.formats.dicom.rtdose import PLAN_CLASSES

_RT_MODALITIES = ("RTDOSE", "RTPLAN", "RTSTRUCT")
_RT_CLASSES = (uid.RTDoseStorage, uid.RTStructureSetStorage, *PLAN_CLASSES)
_PLAIN_SYNTAXES = (uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian)
# A context for each syntax, so that the PACS can send a file as it holds it.
_STORAGE = [
    *((kind, syntax) for kind in (*CT_SOP_CLASSES, uid.SecondaryCaptureImageStorage) for syntax in READABLE_SYNTAXES),
    *((kind, syntax) for kind in _RT_CLASSES for syntax in (*_PLAIN_SYNTAXES, uid.DeflatedExplicitVRLittleEndian)),
]
_MAX_PDU_BYTES = 128 * 1024
_WAITS_SECONDS = (5, 30, 120, 300)  # for a PACS that has answered before
_NOT_AUTHORISED, _OUT_OF_RESOURCES, _UNKNOWN_DESTINATION = 0x0124, 0xA700, 0xA801


@dataclass(frozen=True)
class _Series:
    study_uid: str
    uid: str
    modality: str
    instances: Sequence[str]


class _WaitedForOnly(DIMSEServiceProvider):
    """Gives a message only to the request that waits for it.

    When one request follows another at once, pynetdicom's own thread may still be polling. It drops the answer that it
    takes, and a patient would lose a series or a slice unseen.
    """

    def get_msg(self, block: bool = False) -> Any:
        return super().get_msg(block) if block else (None, None)


class Pacs:
    strays: Sequence[Path] = ()

    def __init__(
        self,
        settings: PacsConfig,
        patient_ids: Sequence[str],
        *,
        tls: ssl.SSLContext | None = None,
        move_tls: ssl.SSLContext | None = None,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        self._settings, self._patient_ids = settings, patient_ids
        self._tls, self._move_tls, self._sleep = tls, move_tls, sleep
        self._numbers = count()
        self._wanted: dict[str, Path] = {}  # by SOP Instance UID; nothing else is stored
        self._disk_error: OSError | None = None
        self._has_answered = False

    def patients(
        self, journal: Journal, workers: Workers, output: Path, say: Callable[[str], None]
    ) -> Iterator[tuple[str, str]]:
        self._incoming = output / STATE / "incoming"
        return ((patient_id, self._settings.ae_title) for patient_id in self._patient_ids)

    def fetch(self, patient_id: str) -> list[Path]:
        """Raises ContournodeError for this patient, and SourceLostError or OSError when no other would fare better."""
        if {"*", "?"} & set(patient_id):
            raise ContournodeError("A PACS would take this ID for a pattern; export the patient to a folder.")
        folder = self._incoming / str(next(self._numbers))
        for each in (self._incoming, folder):
            durable.make_folder(each)
        try:
            with self._associated() as association:
                return self._fetch(association, patient_id, folder)
        except BaseException:
            shutil.rmtree(folder)
            raise
        finally:
            self._wanted = {}

    def release(self, files: Sequence[Path]) -> None:
        shutil.rmtree(files[0].parent)

    def _fetch(self, association: Association, patient_id: str, folder: Path) -> list[Path]:
        """The RT objects and one image of each CT say which CT is needed."""
        series = self._series_of(association, patient_id)
        cts = {each.uid: each for each in series if each.modality == "CT"}
        plans = [path for each in series if each.modality != "CT" for path in self._retrieve(association, each, folder)]
        samples = [path for ct in cts.values() for path in self._retrieve(association, ct, folder, is_sample=True)]
        try:
            sizes = {uid: len(ct.instances) for uid, ct in cts.items()}
            chosen = cts[pair(Inventory.of([*plans, *samples], patient_id, sizes)).ct.uid]
        except ContournodeError as error:
            raise ContournodeError(without_file_names(error, [*plans, *samples])) from None
        for path in samples:
            path.unlink()
        return [*plans, *self._retrieve(association, chosen, folder)]

    def _series_of(self, association: Association, patient_id: str) -> list[_Series]:
        character_set = {} if patient_id.isascii() else {"SpecificCharacterSet": "ISO_IR 192"}
        matches = self._find(association, "STUDY", PatientID=patient_id, StudyInstanceUID="", **character_set)
        # A PACS may ignore case, or match the start of an ID.
        studies = _uids([each for each in matches if _text(each, "PatientID") == patient_id], "StudyInstanceUID")
        if not studies:
            raise ContournodeError("The PACS has no patient with this ID; check it, and its leading zeros.")
        found = []
        for study in studies:
            for match in self._find(association, "SERIES", StudyInstanceUID=study, SeriesInstanceUID="", Modality=""):
                series, modality = _text(match, "SeriesInstanceUID"), _text(match, "Modality")
                if series and modality in ("CT", *_RT_MODALITIES):
                    keys = {"StudyInstanceUID": study, "SeriesInstanceUID": series}
                    images = self._find(association, "IMAGE", **keys, SOPInstanceUID="", InstanceNumber="")
                    images.sort(key=lambda image: _text(image, "InstanceNumber").zfill(12))
                    found.append(_Series(study, series, modality, _uids(images, "SOPInstanceUID")))
        if any(each.modality == "RTDOSE" and not each.instances for each in found):
            raise ContournodeError("The PACS lists a series of doses, but no file in it; see its log.")
        return [each for each in found if each.instances]

    def _find(self, association: Association, level: str, **keys: str) -> list[Dataset]:
        self._check(association, Dataset())
        responses = list(association.send_c_find(dataset_of(QueryRetrieveLevel=level, **keys), Find))
        self._check(association, responses[-1][0])
        return [match for _, match in responses if match is not None]

    def _retrieve(
        self, association: Association, series: _Series, folder: Path, *, is_sample: bool = False
    ) -> list[Path]:
        keys = dataset_of(QueryRetrieveLevel="SERIES", StudyInstanceUID=series.study_uid, SeriesInstanceUID=series.uid)
        instances = series.instances
        if is_sample:
            instances = [instances[len(instances) // 2]]  # a localizer would come first
            keys.QueryRetrieveLevel, keys.SOPInstanceUID = "IMAGE", instances[0]
        self._wanted = {instance: folder / f"{next(self._numbers):09}.dcm" for instance in instances}
        self._check(association, Dataset())
        if self._settings.move_port:
            responses = association.send_c_move(keys, self._settings.calling_ae_title, Move)
        else:
            responses = association.send_c_get(keys, Get)
        *_, (status, _) = responses
        if self._disk_error:
            raise self._disk_error
        self._check(association, status)
        if missing := sum(not path.exists() for path in self._wanted.values()):
            raise ContournodeError(
                f"The PACS did not send {missing} of the {len(instances)} files of a series; see its log."
            )
        return list(self._wanted.values())

    def _check(self, association: Association, status: Dataset) -> None:
        settings, code = self._settings, status.get("Status", 0)
        if not association.is_established:
            raise ContournodeError("The PACS hung up or timed out; check that it allows queries, and run this again.")
        if code == _UNKNOWN_DESTINATION:
            raise SourceLostError(
                f"{settings.name} does not know where {settings.calling_ae_title} is; "
                f"enter this machine and port {settings.move_port} there."
            )
        if code_to_category(code) != "Success":
            raise ContournodeError(f"The PACS answered with status {code:04X}; see its log, and run this again.")

    def _store(self, event: evt.Event) -> int:
        if (path := self._wanted.get(event.file_meta.MediaStorageSOPInstanceUID)) is None:
            return _NOT_AUTHORISED
        try:
            with durable.create_private(path) as file:
                file.write(event.encoded_dataset())
        except OSError as error:
            self._disk_error = error
            return _OUT_OF_RESOURCES
        return 0

    def _on_connection(self, event: evt.Event) -> None:
        connection = event.assoc.dul.socket and event.assoc.dul.socket.socket
        assert connection
        connection.settimeout(self._settings.timeout_seconds)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    @contextmanager
    def _associated(self) -> Iterator[Association]:
        settings = self._settings
        handlers: list[evt.EventHandlerType] = [
            (evt.EVT_C_STORE, self._store),
            (evt.EVT_CONN_OPEN, self._on_connection),
        ]
        services = {Find, Move if settings.move_port else Get}
        ae = AE(settings.calling_ae_title)
        ae.connection_timeout = ae.acse_timeout = min(settings.timeout_seconds, 30)
        ae.dimse_timeout = ae.network_timeout = settings.timeout_seconds
        ae.maximum_pdu_size, ae.require_called_aet = _MAX_PDU_BYTES, True
        for kind in services:
            ae.add_requested_context(kind)
        for kind, syntax in _STORAGE:
            (ae.add_supported_context if settings.move_port else ae.add_requested_context)(kind, syntax)
        with ExitStack() as stack:
            stack.callback(ae.shutdown)
            association = self._connect(ae, handlers)
            if services - {each.abstract_syntax for each in association.accepted_contexts}:
                remedy = "remove move_port to use C-GET" if settings.move_port else "set move_port to use C-MOVE"
                raise SourceLostError(f"{settings.name} does not offer this kind of retrieval; allow it, or {remedy}.")
            if settings.move_port:
                # On the one address by which the PACS is reached, and only while a patient is fetched.
                address = settings.move_host or association.requestor.address, settings.move_port
                try:
                    ae.start_server(address, block=False, ssl_context=self._move_tls, evt_handlers=handlers)
                except OSError as error:
                    raise SourceLostError(
                        f"Cannot listen on port {settings.move_port} ({error.strerror}); choose another move_port."
                    ) from None
            yield association
            association.release()

    def _connect(self, ae: AE, handlers: list[evt.EventHandlerType]) -> Association:
        settings = self._settings
        kinds = () if settings.move_port else dict.fromkeys(kind for kind, _ in _STORAGE)
        server_name = (settings.tls and settings.tls.server_name) or settings.host
        for seconds in (0, *(_WAITS_SECONDS if self._has_answered else ())):
            self._sleep(seconds)
            try:
                association = ae.associate(
                    settings.host,
                    settings.port,
                    ae_title=settings.ae_title,
                    max_pdu=_MAX_PDU_BYTES,
                    ext_neg=[build_role(kind, scp_role=True) for kind in kinds],
                    tls_args=(self._tls, server_name) if self._tls else None,
                    evt_handlers=handlers,
                )
            except OSError:  # the host's name is unknown
                continue
            if association.is_established:
                association.dimse, self._has_answered = _WaitedForOnly(association), True
                return association
        raise SourceLostError(
            f"{settings.ae_title} at {settings.host} port {settings.port} cannot be reached, or refuses "
            f"{settings.calling_ae_title}; check the address, the titles and TLS, and run this again to go on."
        )


def _text(dataset: Dataset, keyword: str) -> str:
    return str(optional(dataset, keyword) or "").strip()


def _uids(matches: Sequence[Dataset], keyword: str) -> list[str]:
    return list(dict.fromkeys(filter(None, (_text(match, keyword) for match in matches))))
