"""An accepted connection under pynetdicom, which by itself reads a PDU of any length and polls a thousand times a
second, and drops an association request that the standard allows."""

import select
import socket
import struct
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pynetdicom.association import Association
from pynetdicom.dimse import DIMSEServiceProvider
from pynetdicom.pdu import A_ASSOCIATE_RQ
from pynetdicom.transport import AssociationSocket

from contournode.formats.dicom.files import printable

_TOLERATED_PDU_BYTES = 4 * 1024 * 1024
_IDLE_AFTER_SECONDS, _IDLE_POLL_SECONDS = 0.5, 0.05
_REQUEST, _TLS_HANDSHAKE = 0x01, 0x16
_USER_INFORMATION = 0x50
_USED_ITEMS = (0x10, 0x20, _USER_INFORMATION, 0x51, 0x52)  # the contexts, maximum length and implementation class


class BadRequestError(Exception):
    """The message completes "Refused HOST: ..."."""


def read_request(connection: socket.socket) -> bytes:
    """The A-ASSOCIATE-RQ (PS3.8 9.3.2), with its titles padded by spaces and without the items that are ignored."""
    start = _receive(connection, 6)
    if start and start[0] == _TLS_HANDSHAKE:
        raise BadRequestError("it began a TLS handshake; add [listener.tls], or turn TLS off at the sender")
    if len(start) < 6 or start[0] != _REQUEST:
        raise BadRequestError("it sent no DICOM association request")
    body = bytes(_receive(connection, int.from_bytes(start[2:])))
    try:
        titles = b"".join(title.partition(b"\0")[0].ljust(16) for title in (body[4:20], body[20:36]))
        body = body[:4] + titles + body[36:68] + b"".join(_used_items(body[68:]))
        request, pdu = struct.pack(">BxI", _REQUEST, len(body)) + body, A_ASSOCIATE_RQ()
        pdu.decode(request)
        pdu.to_primitive()
    except Exception as error:  # its message names the field, and a request holds nothing of a patient
        cause = printable(error, length=200) if isinstance(error, ValueError) else "an item is malformed"
        raise BadRequestError(f"its association request cannot be decoded ({cause})") from None
    return request


def _used_items(items: bytes) -> Iterator[bytes]:
    end = 0
    while end < len(items):
        kind, length = struct.unpack_from(">BxH", items, end)
        end += 4 + length
        if end > len(items):
            raise ValueError(f"item {kind:02X}H is longer than what holds it")
        if kind in _USED_ITEMS:
            value = items[end - length : end]
            value = b"".join(_used_items(value)) if kind == _USER_INFORMATION else value
            yield struct.pack(">BxH", kind, len(value)) + value


def _receive(connection: socket.socket, length: int) -> bytearray:
    """Gives less if the peer closes the connection. Raises OSError."""
    if length > _TOLERATED_PDU_BYTES:
        raise OSError(0, "it announced a PDU past the limit of 4 MiB")
    received = bytearray()
    while len(received) < length and (more := connection.recv(length - len(received))):
        received += more
    return received


class LimitedSocket(AssociationSocket):
    def __init__(self, association: Association, connection: socket.socket, request: bytes) -> None:
        super().__init__(association, client_socket=connection)
        self._connection = connection
        self._unread = bytearray(request)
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
        return taken or _receive(self._connection, nr_bytes)


class RestingDimse(DIMSEServiceProvider):
    def get_msg(self, block: bool = False) -> Any:
        if isinstance(self.dul.socket, LimitedSocket) and self.dul.socket.is_idle:
            time.sleep(_IDLE_POLL_SECONDS)
        return super().get_msg(block)
