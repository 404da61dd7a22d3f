"""The limits that pynetdicom's handlers cannot hold, since it has taken the memory before it calls one.

It reads a PDU of any announced length, and gathers a whole data set in memory or, without a limit, in the system's
temporary folder. Its two threads each wake every millisecond, so a few dozen idle associations would take a core.
This is the only module that relies on how it works inside, and the reason for its version bound.
"""

import select
import socket
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from io import BytesIO
from typing import Any

from pynetdicom import AE, evt
from pynetdicom.association import Association
from pynetdicom.dimse import DIMSEServiceProvider
from pynetdicom.dimse_messages import DIMSEMessage
from pynetdicom.pdu_primitives import P_DATA
from pynetdicom.transport import AddressInformation, AssociationSocket

from contournode.network.dimse import hang_up

_TOLERATED_PDU_BYTES = 4 * 1024 * 1024
_MAX_COMMAND_BYTES = 64 * 1024
_IDLE_AFTER_SECONDS, _IDLE_POLL_SECONDS = 0.5, 0.05

# Gives the buffer for a message's data set, before any of the message has been decoded.
NewBuffer = Callable[[DIMSEMessage], BytesIO]


def run_acceptor(
    ae: AE, connection: socket.socket, request: bytes, handlers: Iterable[evt.EventHandlerType], new_buffer: NewBuffer
) -> None:
    """Serve a connection, whose association request has been read, until it ends."""
    association = Association(ae, "acceptor")
    association.set_socket(bounded := _BoundedSocket(association, connection, request))
    association.dimse = _BoundedMessages(association, bounded, new_buffer)
    association.dul.daemon = True  # it writes, and a disk that hangs must not keep the node from stopping
    association.acceptor.ae_title = ae.ae_title
    association.acceptor.maximum_length = ae.maximum_pdu_size
    association.acceptor.implementation_version_name = ae.implementation_version_name
    association.acceptor.address_info = AddressInformation.from_tuple(connection.getsockname())
    association.requestor.address_info = AddressInformation.from_tuple(connection.getpeername())
    for handler in handlers:
        association.bind(*handler)
    try:
        association.run_reactor()
    finally:
        hang_up(connection)
        association.dul.kill_dul()
        association.dul.join()


def receive(connection: socket.socket, length: int) -> bytearray:
    """Gives less if the peer closes the connection. Raises OSError."""
    if length > _TOLERATED_PDU_BYTES:
        raise OSError(0, "it announced a PDU past the limit of 4 MiB")
    received = bytearray()
    while len(received) < length and (more := connection.recv(length - len(received))):
        received += more
    return received


class _BoundedSocket(AssociationSocket):
    def __init__(self, association: Association, connection: socket.socket, unread: bytes) -> None:
        super().__init__(association, client_socket=connection)
        self._connection = connection
        self._unread = bytearray(unread)
        self._heard_at = time.monotonic()

    @property
    def ready(self) -> bool:
        if self._unread or super().ready:
            self._heard_at = time.monotonic()
            return True
        if self.is_idle:
            with suppress(OSError, ValueError):  # a closed socket, which the base class reports
                select.select([self._connection], [], [], _IDLE_POLL_SECONDS)
        return False

    @property
    def is_idle(self) -> bool:
        return time.monotonic() - self._heard_at > _IDLE_AFTER_SECONDS

    def recv(self, nr_bytes: int) -> bytearray:
        taken, self._unread = self._unread[:nr_bytes], self._unread[nr_bytes:]
        return taken or receive(self._connection, nr_bytes)


class _BoundedMessages(DIMSEServiceProvider):
    def __init__(self, association: Association, source: _BoundedSocket, new_buffer: NewBuffer) -> None:
        super().__init__(association)
        self._source = source
        self._new_buffer = new_buffer

    def get_msg(self, block: bool = False) -> Any:
        if self._source.is_idle:
            time.sleep(_IDLE_POLL_SECONDS)
        return super().get_msg(block)

    def receive_primitive(self, primitive: P_DATA) -> None:
        try:
            if self.message is None:
                self.message = message = DIMSEMessage()
                message.data_set = self._new_buffer(message)
            if self.message.encoded_command_set.tell() > _MAX_COMMAND_BYTES:
                raise ValueError("The command is too long.")
            super().receive_primitive(primitive)
        except Exception:  # whatever pydicom raises on a malformed command
            self.dul.event_queue.put("Evt19")  # invalid PDU, which aborts the association (PS3.8 9.2)
