"""One incoming association, from its request to its end, through pynetdicom's event handlers."""

import logging
import re
import socket
import time
from collections.abc import Callable

from pydicom import Dataset
from pynetdicom import evt
from pynetdicom.association import Association
from pynetdicom.dimse_messages import C_ECHO_RQ, C_STORE_RQ, DIMSEMessage
from pynetdicom.pdu_primitives import A_ASSOCIATE, A_RELEASE

from contournode.config import Config
from contournode.errors import UnsafeScanError, explain
from contournode.formats.dicom.completeness import CT_SOP_CLASSES
from contournode.network.dimse import application_entity
from contournode.service.receive import negotiation
from contournode.service.receive.bounds import run_acceptor
from contournode.service.receive.data_sets import IncomingDataSet
from contournode.service.receive.intake import Intake
from contournode.service.receive.transfers import Source, Transfer
from contournode.storage.data_folder import DataFolder

log = logging.getLogger(__name__)

SUCCESS, OUT_OF_RESOURCES, CANNOT_UNDERSTAND = 0x0000, 0xA700, 0xC000  # PS3.4 B.2.3

_ABORTED = "The transfer was aborted"
_MAX_UNANSWERED = 16  # a sender is to wait for each answer, and one that does not would fill the scratch folder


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
        self._association: Association | None = None  # once it is admitted
        self._transfer: Transfer | None = None
        self._unanswered: list[IncomingDataSet] = []
        self._last_refusal = ""
        self._began_at = self._heard_at = time.monotonic()
        self._is_storing = False
        self.host = host
        self.stored_at: float | None = None

    def silent_seconds(self, *, counting_echoes: bool = True) -> float:
        """A sender that waits for a slow disk is not silent."""
        latest = self._heard_at if counting_echoes else self.stored_at or self._began_at
        heard_at = max([latest, *(data_set.heard_at for data_set in self._unanswered)])
        return 0 if self._is_storing else time.monotonic() - heard_at

    def run(self, connection: socket.socket, request: bytes) -> None:
        """Serve the connection until it ends, however it ends."""
        ae = application_entity(self._config.listener.ae_title)
        ae.network_timeout = None  # it would count the disk's time, so the listener keeps the time instead
        handlers: list[evt.EventHandlerType] = [
            (evt.EVT_REQUESTED, self._on_request),
            (evt.EVT_DIMSE_RECV, self._on_message),
            (evt.EVT_C_STORE, self._on_store),
            (evt.EVT_ACSE_RECV, self._on_acse_message),
        ]
        try:
            run_acceptor(ae, connection, request, handlers, self._new_data_set)
        finally:
            self._end(is_released=False)

    def _on_request(self, event: evt.Event) -> None:
        # pynetdicom carries on after a handler fails. No context is supported until the last line, so that fails shut.
        request = event.assoc.requestor.primitive
        assert isinstance(request, A_ASSOCIATE)
        source = Source(request.calling_ae_title, self.host)
        if rejection := negotiation.rejection_of(source, request.called_ae_title, self._config) or self._take_place(
            self
        ):
            log.warning("Refused %s: %s.", source, rejection.why)
            event.assoc.acse.send_reject(*rejection.codes)
            event.assoc.kill()
            return
        self._association, self._transfer = event.assoc, Transfer(source, request.called_ae_title)
        event.assoc.acceptor.supported_contexts = negotiation.contexts_for(request.presentation_context_definition_list)

    def _new_data_set(self, message: DIMSEMessage) -> IncomingDataSet:
        if self._association is None or len(self._unanswered) >= _MAX_UNANSWERED:
            raise ValueError("The request came out of turn.")
        syntaxes = {each.context_id or 0: each.transfer_syntax[0] for each in self._association.accepted_contexts}
        self._unanswered.append(IncomingDataSet(message, syntaxes, self._data, self._config.storage.min_free_mb))
        return self._unanswered[-1]

    def _on_message(self, event: evt.Event) -> None:
        message = event.message
        self._heard_at = time.monotonic()
        if isinstance(message, C_ECHO_RQ):
            self._unanswered.pop().discard()
        elif not isinstance(message, C_STORE_RQ):
            event.assoc.abort()

    def _on_store(self, event: evt.Event) -> Dataset:
        data_set, transfer, response = event.request.DataSet, self._transfer, Dataset()  # type: ignore[union-attr]
        assert isinstance(data_set, IncomingDataSet) and transfer
        self._is_storing = True
        try:
            self._intake.store(transfer, data_set.finish())
            response.Status = SUCCESS
        except Exception as error:
            why = _cause(error)
            response.Status = CANNOT_UNDERSTAND if isinstance(error, UnsafeScanError) else OUT_OF_RESOURCES
            response.ErrorComment = why.encode("ascii", "replace").decode().replace("\\", "/")[:64]
            if data_set.is_ct:
                problem = f"The node refused an image ({why[0].lower()}{why[1:]})"
                self._intake.refuse(transfer, data_set.start_of_header(), problem)
            if why != self._last_refusal:
                log.warning("Refused an object from %s with status %04X: %s.", transfer.source, response.Status, why)
            self._last_refusal = why
        finally:
            data_set.discard()
            self._unanswered.remove(data_set)
            self._heard_at = self.stored_at = time.monotonic()
            self._is_storing = False
        return response

    def _on_acse_message(self, event: evt.Event) -> None:
        # This comes before the release is answered, so a sender that saw the answer can rely on the record.
        if isinstance(event.primitive, A_RELEASE):  # type: ignore[attr-defined]
            self._end(is_released=True)

    def _end(self, *, is_released: bool) -> None:
        transfer, self._transfer = self._transfer, None
        if transfer is None:
            return
        for data_set in self._unanswered:
            data_set.discard()
            if data_set.is_ct:
                self._intake.refuse(transfer, data_set.start_of_header(), _ABORTED)
        problem = None if is_released and not self._unanswered else _ABORTED
        if problem and transfer.parts:
            log.warning("The transfer from %s ended without a release.", transfer.source)
        self._intake.end(transfer, problem)
        self._log_refused_syntaxes(transfer.source)

    def _log_refused_syntaxes(self, source: Source) -> None:
        """Many senders offer every syntax that they know, so a refused one matters only if it kept a CT away."""
        assert self._association
        could_send_ct = any(each.abstract_syntax in CT_SOP_CLASSES for each in self._association.accepted_contexts)
        refused = negotiation.refused_ct_syntaxes(self._association.requestor.requested_contexts)
        if refused and not (could_send_ct and self.stored_at):
            remedy = "set it to send uncompressed or lossless images"
            log.warning("Refused CT from %s in the transfer syntax %s; %s.", source, " or ".join(refused), remedy)


def _cause(error: Exception) -> str:
    """The cause alone: the remedy is for the node's operator, and a scratch file's name means nothing to anyone."""
    return re.sub(r"^The file \w+", "An image", explain(error)).partition(";")[0].rstrip(".")
