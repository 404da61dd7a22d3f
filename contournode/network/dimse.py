"""How contournode presents itself in an association, and how it cuts one."""

import socket
from contextlib import suppress

from pynetdicom import AE

from contournode import __version__

MAX_PDU_BYTES = 128 * 1024  # what peers are asked to keep to


def application_entity(title: str) -> AE:
    ae = AE(title)
    ae.implementation_version_name, ae.maximum_pdu_size = f"CONTOURN_{__version__}"[:16], MAX_PDU_BYTES
    return ae


def hang_up(connection: socket.socket) -> None:
    """End a connection from any thread, waking whichever one is blocked on it."""
    with suppress(OSError):
        socket.socket.shutdown(connection, socket.SHUT_RDWR)  # SSLSocket's own would go on to read in the clear
