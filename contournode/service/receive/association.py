"""One incoming association, from its request to its end, through pynetdicom's event handlers."""

import logging
import socket
import time
from collections.abc import Callable
from io import BytesIO

from pydicom import Dataset
from pynetdicom import evt
from pynetdicom.association import Association
from pynetdicom.dsutils import decode
from pynetdicom.pdu import P_DATA_TF
from pynetdicom.pdu_primitives import A_ASSOCIATE, A_RELEASE
from pynetdicom.transport import AddressInformation

from contournode.config import Config
from contournode.errors import UnsafeScanError, explain
from contournode.formats.dicom.files import calling_files
from contournode.network.dimse import application_entity, hang_up
from contournode.service.receive import negotiation
from contournode.service.receive.data_sets import IncomingDataSet
from contournode.service.receive.intake import Intake
from contournode.service.receive.transfers import Transfer, TransferSource
from contournode.service.receive.transport import LimitedSocket, RestingDimse
from contournode.storage.data_folder import DataFolder

log = logging.getLogger(__name__)

SUCCESS, OUT_OF_RESOURCES, CANNOT_UNDERSTAND = 0x0000, 0xA700, 0xC000  # PS3.4 B.2.3

_C_STORE_RQ, _C_ECHO_RQ, _NO_DATA_SET = 0x0001, 0x0030, 0x0101  # PS3.7 E.1
_IS_COMMAND, _IS_LAST = 1, 2  # the bits of a fragment's message control header (PS3.8 E.2)
_MAX_COMMAND_BYTES = 64 * 1024
_MAX_UNANSWERED = 16  # a sender is to wait for each answer, and one that does not would fill the scratch folder
_ABORTED = "The transfer was aborted"


class IncomingAssociation:
    def __init__(
        self,
        config: Config,
        data: DataFolder,
        intake: Intake,
        host: str,
        take_place: Callable[["IncomingAssociation"], negotiation.Rejection | None],
    ) -> None:
        self._config = config
        self._data = data
        self._intake = intake
        self._take_place = take_place
        self._transfer: Transfer | None = None  # while it is admitted
        self._command = b""
        self._unanswered: list[IncomingDataSet] = []
        self._last_refusal = ""
        self._heard_at = self._data_heard_at = time.monotonic()
        self._is_storing = False
        self.host = host
        self.has_stored = False

    def silent_seconds(self, *, counting_echoes: bool = True) -> float:
        """A sender that waits for a slow disk is not silent."""
        heard_at = max(self._heard_at, self._data_heard_at) if counting_echoes else self._data_heard_at
        return 0 if self._is_storing else time.monotonic() - heard_at

    def run(self, connection: socket.socket, request: bytes) -> None:
        """Serve a connection, whose association request has been read, until it ends, however it ends."""
        ae = application_entity(self._config.listener.ae_title)
        ae.network_timeout = None  # it would count the disk's time, so the SCP keeps the time instead
        association = Association(ae, "acceptor")
        association.set_socket(LimitedSocket(association, connection, request))
        association.dimse = RestingDimse(association)
        association.dul.daemon = True  # it writes, and a disk that hangs must not keep the node from stopping
        association.acceptor.ae_title = ae.ae_title
        association.acceptor.maximum_length = ae.maximum_pdu_size
        association.acceptor.implementation_version_name = ae.implementation_version_name
        association.acceptor.address_info = AddressInformation.from_tuple(connection.getsockname())
        association.requestor.address_info = AddressInformation.from_tuple(connection.getpeername())
        association.bind(evt.EVT_REQUESTED, self._on_request)
        association.bind(evt.EVT_PDU_RECV, self._on_pdu)
        association.bind(evt.EVT_C_STORE, self._on_store)
        association.bind(evt.EVT_C_ECHO, self._on_echo)
        association.bind(evt.EVT_ACSE_RECV, self._on_acse_message)
        try:
            association.run_reactor()
        finally:
            hang_up(connection)
            association.dul.kill_dul()
            association.dul.join()
            self._end(association, is_released=False)

    def _on_request(self, event: evt.Event) -> None:
        # pynetdicom carries on after a handler fails. No context is supported until the last line, so that fails shut.
        request = event.assoc.requestor.primitive
        assert isinstance(request, A_ASSOCIATE)
        source = TransferSource(request.calling_ae_title, self.host)
        rejection = negotiation.rejection_of(source, request.called_ae_title, self._config) or self._take_place(self)
        if rejection:
            log.warning("Refused %s: %s.", source, rejection.why)
            event.assoc.acse.send_reject(*rejection.codes)
            event.assoc.kill()
            return
        self._transfer = Transfer(source, request.called_ae_title)
        event.assoc.acceptor.supported_contexts = negotiation.contexts_for(request.presentation_context_definition_list)

    def _on_pdu(self, event: evt.Event) -> None:
        """Take the data set's bytes out of the PDU, or pynetdicom would gather all of them in memory."""
        items = event.pdu.presentation_data_value_items if isinstance(event.pdu, P_DATA_TF) else []
        try:
            for item in items:
                value = item.presentation_data_value or b""
                if value[0] & _IS_COMMAND:
                    self._add_to_command(event.assoc, item.presentation_context_id, value)
                else:
                    self._unanswered[-1].write(memoryview(value)[1:], is_last=bool(value[0] & _IS_LAST))
                    item.presentation_data_value, self._data_heard_at = value[:1], time.monotonic()
        except Exception:  # whatever pydicom raises on a malformed command, and a fragment that is out of turn
            items.clear()
            event.assoc.abort()

    def _add_to_command(self, association: Association, context_id: int | None, value: bytes) -> None:
        self._command += value[1:]
        if len(self._command) > _MAX_COMMAND_BYTES or len(self._unanswered) >= _MAX_UNANSWERED:
            raise ValueError("The command is too long, or out of turn.")
        if value[0] & _IS_LAST:
            command, self._command = decode(BytesIO(self._command), True, True), b""
            [context] = (each for each in association.accepted_contexts if each.context_id == context_id)
            kind = command.CommandField, command.CommandDataSetType != _NO_DATA_SET
            if kind == (_C_STORE_RQ, True):
                min_free_mb = self._config.storage.min_free_mb
                self._unanswered.append(IncomingDataSet(command, context.transfer_syntax[0], self._data, min_free_mb))
            elif kind != (_C_ECHO_RQ, False):
                raise ValueError("The node offers no such service.")

    def _on_store(self, event: evt.Event) -> Dataset:
        data_set = next(each for each in self._unanswered if each.message_id == event.message_id)
        transfer, response = self._transfer, Dataset()
        assert transfer
        self._is_storing = True
        try:
            with calling_files("The file"):
                self._intake.store(transfer, data_set.finish())
            self._intake.end_silent_series(transfer, self._config.listener.idle_seconds)
            response.Status = SUCCESS
        except Exception as error:
            why = explain(error)
            response.Status = CANNOT_UNDERSTAND if isinstance(error, UnsafeScanError) else OUT_OF_RESOURCES
            response.ErrorComment = why.encode("ascii", "replace").decode().replace("\\", "/")[:64]
            if data_set.is_ct:
                self._intake.refuse(transfer, data_set.start_of_header(), f'The node refused an image ("{why}")')
            if why != self._last_refusal:
                log.warning("Refused an object from %s with status %04X: %s", transfer.source, response.Status, why)
            self._last_refusal = why
        finally:
            data_set.discard()
            self._unanswered.remove(data_set)
            self._data_heard_at, self.has_stored, self._is_storing = time.monotonic(), True, False
        return response

    def _on_echo(self, _event: evt.Event) -> int:
        self._heard_at = time.monotonic()
        if self._transfer:
            self._intake.end_silent_series(self._transfer, self._config.listener.idle_seconds)
        return SUCCESS

    def _on_acse_message(self, event: evt.Event) -> None:
        # This comes before the release is answered, so a sender that saw the answer can rely on the record.
        if isinstance(event.primitive, A_RELEASE):  # type: ignore[attr-defined]
            self._end(event.assoc, is_released=True)

    def _end(self, association: Association, *, is_released: bool) -> None:
        transfer, self._transfer = self._transfer, None
        if transfer is None:
            return
        for data_set in self._unanswered:
            data_set.discard()
            if data_set.is_ct:
                self._intake.refuse(transfer, data_set.start_of_header(), _ABORTED)
        problem = None if is_released and not self._unanswered else _ABORTED
        if problem and transfer.series:
            log.warning("The transfer from %s ended without a release.", transfer.source)
        self._intake.end(transfer, problem)
        if refused := negotiation.refused_ct_syntaxes(association, has_stored=self.has_stored):
            remedy = "set it to send uncompressed or lossless images"
            log.warning("Refused CT from %s in the transfer syntax %s; %s.", transfer.source, refused, remedy)
