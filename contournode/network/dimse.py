"""How contournode presents itself in an association, how it asks a peer for one, and how it cuts one."""

import socket
import ssl
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from pydicom.uid import UID
from pynetdicom import AE, evt
from pynetdicom.association import Association
from pynetdicom.dimse import DIMSEServiceProvider

from contournode import __version__
from contournode.config import DestinationConfig, PacsConfig
from contournode.network import tls

MAX_PDU_BYTES = 128 * 1024  # what peers are asked to keep to

_REMEDIES = {
    socket.gaierror: "correct its host, or give its address",
    ssl.SSLError: "check that the port takes TLS, and check ca and server_name under its tls section",
    ConnectionRefusedError: "start its DICOM service, or correct its port",
    OSError: "correct its host, or have the firewall opened from this machine to that port",
}


class AssociationError(Exception):
    """The message is the cause in a few words."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause)
        self.remedy = remedy


def application_entity(title: str) -> AE:
    ae = AE(title)
    ae.implementation_version_name, ae.maximum_pdu_size = f"CONTOURN_{__version__}"[:16], MAX_PDU_BYTES
    return ae


def hang_up(connection: socket.socket) -> None:
    """End a connection from any thread, waking whichever one is blocked on it."""
    with suppress(OSError):
        socket.socket.shutdown(connection, socket.SHUT_RDWR)  # SSLSocket's own would go on to read in the clear


class _AwaitedMessages(DIMSEServiceProvider):
    """Gives a message only to the request that waits for it, and waits for as long as data still comes.

    When one request follows another at once, pynetdicom's own thread may still be polling. It drops the answer that it
    takes, so a delivery would time out, or a cohort lose a slice. A C-MOVE need not say anything until its last image.
    """

    data_came_at = 0.0

    def get_msg(self, block: bool = False) -> Any:
        while block:
            started = time.monotonic()
            context, message = super().get_msg(block)
            if message is not None or self.data_came_at < started or not self.assoc.is_established:
                return context, message
        return None, None


class Requestor:
    """Asks a destination or a PACS for one association at a time."""

    def __init__(self, peer: DestinationConfig | PacsConfig, calling_ae_title: str) -> None:
        """Raises ConfigError for a certificate that cannot be used."""
        self._peer = peer
        self._tls = tls.client_context(peer.tls) if peer.tls else None
        self._server_name = (peer.tls and peer.tls.server_name) or peer.host
        self._connection: socket.socket | None = None
        self._is_interrupted = False
        self.ae = ae = application_entity(calling_ae_title)
        ae.connection_timeout = ae.acse_timeout = ae.dimse_timeout = ae.network_timeout = peer.timeout_seconds

    def associate(self, handlers: Sequence[evt.EventHandlerType] = (), **options: Any) -> Association:
        """The options are pynetdicom's. Raises AssociationError."""
        peer, self._connection = self._peer, None
        try:
            association = self.ae.associate(
                peer.host,
                peer.port,
                ae_title=peer.ae_title,
                max_pdu=MAX_PDU_BYTES,
                tls_args=(self._tls, self._server_name) if self._tls else None,
                evt_handlers=[*handlers, (evt.EVT_CONN_OPEN, self.on_connection)],
                **options,
            )
            if self._connection is None:
                self._connect_again()
        except OSError as error:
            remedy = next(words for kind, words in _REMEDIES.items() if isinstance(error, kind))
            raise AssociationError(f"{peer.host} port {peer.port}: {tls.describe_failure(error)}", remedy) from None
        if not association.is_established:
            self.hang_up()
            remedy = f"check that its AE title is {peer.ae_title}, and register {self.ae.ae_title} and this machine"
            raise AssociationError(_why_not_established(association), f"{remedy} there")
        association.dimse = self._messages = _AwaitedMessages(association)
        return association

    def on_connection(self, event: evt.Event) -> None:
        self._connection = connection = event.assoc.dul.socket.socket if event.assoc.dul.socket else None
        assert connection
        connection.settimeout(self._peer.timeout_seconds)  # or a peer that stops reading would hold it for ever
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self._is_interrupted:
            self.hang_up()

    def on_data(self, _: evt.Event) -> None:
        """For another association, on which the images of a C-MOVE come."""
        self._messages.data_came_at = time.monotonic()

    def interrupt(self) -> None:
        """From another thread, cut this association and any later one."""
        self._is_interrupted = True
        self.hang_up()

    def hang_up(self) -> None:
        if self._connection:
            hang_up(self._connection)

    def _connect_again(self) -> None:
        """Raises OSError with the cause, which pynetdicom tells only to its log."""
        with socket.create_connection((self._peer.host, self._peer.port), self.ae.connection_timeout) as connection:
            if self._tls:
                self._tls.wrap_socket(connection, server_hostname=self._server_name).close()


def _why_not_established(association: Association) -> str:
    answer = association.acceptor.primitive
    if association.is_rejected and answer:
        return f"association rejected: {answer.reason_str.lower()}"
    if association.rejected_contexts:
        return f"it does not accept {UID(association.rejected_contexts[0].abstract_syntax or '').name}"
    return "no answer to the association request; does it want TLS or a client certificate?"
