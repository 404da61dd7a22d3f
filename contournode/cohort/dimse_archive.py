"""A PACS by C-FIND, and C-GET or C-MOVE (PS3.4 annex C, study root)."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from pydicom import Dataset, uid
from pynetdicom import build_role, evt, register_uid
from pynetdicom.association import Association
from pynetdicom.pdu_primitives import A_ASSOCIATE, SCP_SCU_RoleSelectionNegotiation
from pynetdicom.service_class import StorageServiceClass
from pynetdicom.sop_class import StudyRootQueryRetrieveInformationModelFind as Find  # type: ignore[attr-defined]
from pynetdicom.sop_class import StudyRootQueryRetrieveInformationModelGet as Get  # type: ignore[attr-defined]
from pynetdicom.sop_class import StudyRootQueryRetrieveInformationModelMove as Move  # type: ignore[attr-defined]
from pynetdicom.status import code_to_category

from contournode.cohort.archives import NoAnswerError, QueryLevel, Receiver, RequestRefusedError
from contournode.config import PacsConfig
from contournode.errors import SourceLostError
from contournode.formats.dicom.completeness import CT_SOP_CLASSES
from contournode.formats.dicom.derived import dataset_of
from contournode.formats.dicom.pixels import READABLE_SYNTAXES
from contournode.formats.dicom.rtdose import VARIAN_PLAN_CLASS
from contournode.network import tls
from contournode.network.dimse import AssociationError, Requestor
from contournode.record.headers import RT_CLASSES

register_uid(VARIAN_PLAN_CLASS, "VarianRTPlanStorage", StorageServiceClass)

_PLAIN_SYNTAXES = (uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian)
# Scanners put these into a CT's series. They are taken and dropped, since an archive may stop at a refusal.
_AMONG_SLICES = (uid.RawDataStorage, uid.XRayRadiationDoseSRStorage, uid.EnhancedSRStorage, uid.EncapsulatedPDFStorage)
# A context for each syntax, so that the PACS can send a file as it holds it.
_STORAGE = [
    *((kind, syntax) for kind in (*CT_SOP_CLASSES, uid.SecondaryCaptureImageStorage) for syntax in READABLE_SYNTAXES),
    *((kind, syntax) for kind in (*RT_CLASSES, *_AMONG_SLICES) for syntax in _PLAIN_SYNTAXES),
    (uid.RTDoseStorage, uid.RLELossless),
]
_NOT_AUTHORISED, _OUT_OF_RESOURCES, _UNKNOWN_DESTINATION = 0x0124, 0xA700, 0xA801


class DimseArchive:
    def __init__(self, settings: PacsConfig) -> None:
        self._settings = settings
        self._requestor = Requestor(settings, settings.calling_ae_title)
        self._move_tls = tls.server_context(settings.move_tls) if settings.move_tls else None
        self._receive: Receiver | None = None
        self._disk_error: OSError | None = None
        self._services = {Find, Move if settings.move_port else Get}
        ae = self._requestor.ae
        ae.connection_timeout = ae.acse_timeout = min(settings.timeout_seconds, 30)
        ae.require_called_aet = True
        for kind in self._services:
            ae.add_requested_context(kind)
        for kind, syntax in _STORAGE:
            (ae.add_supported_context if settings.move_port else ae.add_requested_context)(kind, syntax)

    @contextmanager
    def connected(self) -> Iterator[None]:
        settings, ae = self._settings, self._requestor.ae
        with ExitStack() as stack:
            stack.callback(ae.shutdown)
            self._association = association = self._associate()
            association.network_timeout = None  # it is idle while the images come by another
            if self._services - {each.abstract_syntax for each in association.accepted_contexts}:
                remedy = "remove move_port to use C-GET" if settings.move_port else "set move_port to use C-MOVE"
                raise SourceLostError(f"{settings.name} does not offer this kind of retrieval; allow it, or {remedy}.")
            if settings.move_port:
                # On the one address by which the PACS is reached, and only while a patient is fetched.
                address = settings.move_host or association.requestor.address, settings.move_port
                handlers: list[evt.EventHandlerType] = [
                    (evt.EVT_C_STORE, self._on_store),
                    (evt.EVT_CONN_OPEN, self._requestor.on_connection),
                    (evt.EVT_PDU_RECV, self._requestor.on_data),
                ]
                try:
                    ae.start_server(address, block=False, ssl_context=self._move_tls, evt_handlers=handlers)
                except OSError as error:
                    raise SourceLostError(
                        f"Cannot listen on port {settings.move_port} ({error.strerror}); choose another move_port."
                    ) from None
            yield
            association.release()

    def find(self, level: QueryLevel, keys: dict[str, str]) -> list[Dataset]:
        character_set = {} if "".join(keys.values()).isascii() else {"SpecificCharacterSet": "ISO_IR 192"}
        query = dataset_of(QueryRetrieveLevel=level, **character_set, **keys)
        responses = list(self._established().send_c_find(query, Find))
        matches = [match for _, match in responses if match is not None]
        self._check(responses[-1][0], matches)
        return matches

    def retrieve(self, study_uid: str, series_uid: str, instance_uid: str | None, receive: Receiver) -> None:
        keys = dataset_of(QueryRetrieveLevel="SERIES", StudyInstanceUID=study_uid, SeriesInstanceUID=series_uid)
        if instance_uid:
            keys.QueryRetrieveLevel, keys.SOPInstanceUID = "IMAGE", instance_uid
        self._receive = receive
        try:
            if self._settings.move_port:
                *_, (status, _) = self._established().send_c_move(keys, self._settings.calling_ae_title, Move)
            else:
                *_, (status, _) = self._established().send_c_get(keys, Get)
        finally:
            self._receive = None
        if self._disk_error:
            raise self._disk_error
        self._check(status, [])

    def _established(self) -> Association:
        if not self._association.is_established:
            raise NoAnswerError("(it hung up); see its log")
        return self._association

    def _check(self, status: Dataset, matches: list[Dataset]) -> None:
        settings = self._settings
        if (code := status.get("Status")) is None:
            raise NoAnswerError("(it hung up or timed out); check that it allows queries and retrievals")
        if code == _UNKNOWN_DESTINATION:
            raise SourceLostError(
                f"{settings.name} does not know where {settings.calling_ae_title} is; "
                f"enter this machine and port {settings.move_port} there."
            )
        if code_to_category(code) != "Success" or status.get("NumberOfFailedSuboperations"):
            raise RequestRefusedError(f"status {code:04X}", matches)

    def _on_store(self, event: evt.Event) -> int:
        if (receive := self._receive) is None:
            return _NOT_AUTHORISED
        dataset = event.dataset
        dataset.file_meta = event.file_meta
        try:
            receive(dataset)
        except OSError as error:
            self._disk_error = error
            return _OUT_OF_RESOURCES
        return 0

    def _associate(self) -> Association:
        kinds = () if self._settings.move_port else dict.fromkeys(kind for kind, _ in _STORAGE)
        roles = [build_role(kind, scp_role=True) for kind in kinds]
        handlers: list[evt.EventHandlerType] = [
            (evt.EVT_C_STORE, self._on_store),
            (evt.EVT_ACSE_RECV, _assume_roles, [roles]),
        ]
        try:
            return self._requestor.associate(handlers, ext_neg=roles)
        except AssociationError as error:
            raise NoAnswerError(f"({error}); {error.remedy}") from None


def _assume_roles(event: evt.Event, proposed: list[SCP_SCU_RoleSelectionNegotiation]) -> None:
    """Orthanc accepts a private SOP class without answering its role, and sends it. pynetdicom would refuse it."""
    if isinstance(answer := event.primitive, A_ASSOCIATE):  # type: ignore[attr-defined]
        items = answer.user_information
        answered = {each.sop_class_uid for each in items if isinstance(each, SCP_SCU_RoleSelectionNegotiation)}
        answer.user_information = [*items, *(role for role in proposed if role.sop_class_uid not in answered)]
