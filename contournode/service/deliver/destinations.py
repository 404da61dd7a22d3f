"""The places that results go to: a DICOM node, a DICOMweb service, or a folder."""

import logging
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from pydicom import Dataset
from pydicom.uid import UID, ExplicitVRLittleEndian, ImplicitVRLittleEndian
from pynetdicom import build_context, evt
from pynetdicom.association import Association
from pynetdicom.presentation import PresentationContext

from contournode import durable
from contournode.config import RESULTS_FOLDER, Config, DestinationConfig
from contournode.errors import ConfigError
from contournode.formats.dicom.files import read_file, read_header
from contournode.formats.dicom.pixels import decompress
from contournode.network import tls
from contournode.network.dimse import MAX_PDU_BYTES, application_entity, hang_up
from contournode.service.deliver.copying import copy_into
from contournode.service.deliver.protocol import DeliveryError, Destination, is_stored, patience_seconds
from contournode.service.missing_folders import why_away
from contournode.storage.data_folder import DataFolder

log = logging.getLogger(__name__)

_UNCOMPRESSED = (ImplicitVRLittleEndian, ExplicitVRLittleEndian)


class ResultsFolder:
    """In the data folder, and as private as the rest of it."""

    def __init__(self, data: DataFolder) -> None:
        self.name = RESULTS_FOLDER
        self.formats: Sequence[str] = ("rtstruct",)
        self.forward_ct = False
        self.give_up_seconds = 3600.0
        self._data = data

    def send(self, files: Sequence[Path]) -> None:
        durable.make_folder(self._data.results)
        for file in files:
            copy_into(self._data.results, file, mode=0o600, marks=self._data.exported)

    def interrupt(self) -> None:
        """A copy is over too soon to be worth cutting short."""


class FolderDestination:
    """Another system reads it, so the group may read its files. It is never made here: it may be a lost mount."""

    def __init__(self, settings: DestinationConfig, data: DataFolder) -> None:
        assert settings.folder
        self.name = settings.name
        self.formats: Sequence[str] = settings.formats
        self.forward_ct = settings.forward_ct
        self.give_up_seconds = settings.give_up_seconds
        self._folder = settings.folder
        self._data = data
        self._is_interrupted = False

    def send(self, files: Sequence[Path]) -> None:
        for file in files:
            if self._is_interrupted:
                raise DeliveryError("the node is stopping")
            try:
                self._confirm_the_folder()
                copy_into(self._folder, file, mode=0o660, marks=self._data.exported)
                self._confirm_the_folder()  # it may have gone just before the copy
            except OSError as error:
                raise DeliveryError(f"cannot write to {self._folder}: {error.strerror}") from None
            except ConfigError:
                raise DeliveryError(f"{self._folder} holds another version of an image of this CT; move it") from None

    def interrupt(self) -> None:
        self._is_interrupted = True

    def _confirm_the_folder(self) -> None:
        if cause := why_away(self._folder, self._data, mark=True):
            raise DeliveryError(cause)


def destinations_of(config: Config) -> list[Destination]:
    data = DataFolder(config.data_dir)

    def destination(settings: DestinationConfig) -> Destination:
        if settings.url:
            from contournode.service.deliver.stow import StowDestination  # few nodes need its libraries

            return StowDestination(settings)
        if settings.folder:
            return FolderDestination(settings, data)
        return DicomDestination(settings, config.listener.ae_title)

    return [destination(settings) for settings in config.destinations] or [ResultsFolder(data)]


class DicomDestination:
    def __init__(self, settings: DestinationConfig, calling_ae_title: str) -> None:
        self.name = settings.name
        self.formats: Sequence[str] = settings.formats
        self.forward_ct = settings.forward_ct
        self.give_up_seconds = settings.give_up_seconds
        self._settings = settings
        self._calling_ae_title = calling_ae_title
        self._tls = tls.client_context(settings.tls) if settings.tls else None
        self._connection: socket.socket | None = None
        self._is_interrupted = False

    def send(self, files: Sequence[Path]) -> None:
        statuses = set()
        with self._associate(_contexts_for(files)) as association:
            for file in files:
                association.dimse_timeout = association.network_timeout = patience_seconds(self._settings, file)
                statuses.add(_store(association, read_file(file)))
        for status in sorted(statuses - {0}):
            log.warning("%s has what it was sent, but answered with status %04X.", self.name, status)

    def interrupt(self) -> None:
        self._is_interrupted = True
        self._hang_up()

    def _hang_up(self) -> None:
        if self._connection:
            hang_up(self._connection)

    def _on_connection(self, event: evt.Event) -> None:
        self._connection = connection = event.assoc.dul.socket.socket if event.assoc.dul.socket else None
        assert connection
        connection.settimeout(self._settings.timeout_seconds)  # or a peer that stops reading would hold it for ever
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self._is_interrupted:
            self._hang_up()

    def _connect_again(self, server_name: str) -> None:
        """Raises OSError with the cause, which pynetdicom tells only to its log."""
        settings = self._settings
        with socket.create_connection((settings.host, settings.port), settings.timeout_seconds) as connection:
            if self._tls:
                self._tls.wrap_socket(connection, server_hostname=server_name).close()

    @contextmanager
    def _associate(self, contexts: list[PresentationContext]) -> Iterator[Association]:
        settings, self._connection = self._settings, None
        server_name = (settings.tls and settings.tls.server_name) or settings.host
        ae = application_entity(self._calling_ae_title)
        ae.connection_timeout = ae.acse_timeout = ae.dimse_timeout = ae.network_timeout = settings.timeout_seconds
        try:
            association = ae.associate(
                settings.host,
                settings.port,
                contexts,
                settings.ae_title,
                MAX_PDU_BYTES,
                tls_args=(self._tls, server_name) if self._tls else None,
                evt_handlers=[(evt.EVT_CONN_OPEN, self._on_connection)],
            )
            if self._connection is None:
                self._connect_again(server_name)
        except OSError as error:
            raise DeliveryError(f"{settings.host} port {settings.port}: {tls.describe_failure(error)}") from None
        try:
            if not association.is_established:
                raise DeliveryError(_why_not_established(association))
            yield association
        finally:
            association.release()  # at once: some receivers import nothing until they see it
            self._hang_up()


def _contexts_for(files: Sequence[Path]) -> list[PresentationContext]:
    """For each SOP class, the syntax in which its files are stored, and implicit and explicit VR.

    Each has a context of its own. Given the choice, many peers take explicit VR, and converting contours takes seconds.
    """
    stored = {(header.SOPClassUID, header.file_meta.TransferSyntaxUID) for header in map(read_header, files)}
    plain = {(sop_class, syntax) for sop_class, _ in stored for syntax in _UNCOMPRESSED}
    return [build_context(*kind) for kind in sorted(stored | plain)]


def _why_not_established(association: Association) -> str:
    answer = association.acceptor.primitive
    if association.is_rejected and answer:
        return f"association rejected: {answer.reason_str.lower()}"
    if association.rejected_contexts:
        return f"it does not accept {UID(association.rejected_contexts[0].abstract_syntax or '').name}"
    return "no answer to the association request; does it want TLS or a client certificate?"


def _store(association: Association, dataset: Dataset) -> int:
    sop_class, syntax = dataset.SOPClassUID, dataset.file_meta.TransferSyntaxUID
    accepted = [each.transfer_syntax[0] for each in association.accepted_contexts if each.abstract_syntax == sop_class]
    if not accepted:
        raise DeliveryError(f"it does not accept {sop_class.name}")
    if syntax not in accepted and not syntax.is_little_endian:  # pynetdicom converts only between the others
        raise DeliveryError(f"it does not accept {syntax.name}")
    if syntax not in accepted and syntax.is_compressed:
        decompress(dataset)
    status = association.send_c_store(dataset).get("Status") if association.is_established else None
    if status is None:
        raise DeliveryError("no answer to C-STORE, or the connection was closed")
    if not is_stored(status):
        raise DeliveryError(f"it refused {sop_class.name} with status {status:04X}")
    return int(status)
