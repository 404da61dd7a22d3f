"""The DICOM port. Each connection has its own thread from the first byte, so a stalled client blocks no one."""

import logging
import socket
import socketserver
import ssl
import threading
from contextlib import suppress
from functools import partial
from typing import Any

from contournode.config import Config
from contournode.errors import explain
from contournode.network import tls
from contournode.network.dimse import hang_up
from contournode.network.listening import listen
from contournode.service.receive.association import IncomingAssociation
from contournode.service.receive.intake import Intake
from contournode.service.receive.negotiation import Rejection
from contournode.service.receive.transport import BadRequestError, read_request
from contournode.storage.data_folder import DataFolder

log = logging.getLogger(__name__)

MAX_UNASSOCIATED = 64  # connections; one more, and the oldest is dropped
REQUEST_SECONDS = 15  # for the TLS handshake, and again for the association request
# When every place is taken, an association gives way after this long without an object: since its start, or its last.
GIVE_WAY_SECONDS = (2, 20)

_A_ABORT = bytes.fromhex("07 00 00000004 0000 02 00")  # by the service provider (PS3.8 9.3.8)


class StorageScp(socketserver.TCPServer):
    """pynetdicom's own server would make each TLS handshake on its one accepting thread."""

    def __init__(self, config: Config, data: DataFolder, intake: Intake) -> None:
        self._config = config
        self._data = data
        self._intake = intake
        self._tls = tls.server_context(config.listener.tls) if config.listener.tls else None
        self._open: dict[socket.socket, IncomingAssociation | None] = {}  # oldest first; None while it has no place
        self._changed = threading.Condition()
        self._has_turned_away = False
        super().__init__(("", 0), socketserver.BaseRequestHandler, bind_and_activate=False)
        self.socket.close()
        self.socket = listen(config.listener.host, config.listener.port, "listener")
        self.port: int = self.socket.getsockname()[1]
        self.thread = threading.Thread(target=self.serve_forever, args=(0.1,), name="listener", daemon=True)

    @property
    def is_locked_out(self) -> bool:
        """Whether a sender found no place, and would still find none."""
        with self._changed:
            return self._has_turned_away and self._is_full() and not self._giving_way()

    def stop(self, grace_seconds: float) -> None:
        """Take no more connections, give the open associations a moment to end, then cut them."""
        if self.thread.is_alive():
            self.shutdown()
        self.server_close()
        with self._changed:
            self._changed.wait_for(lambda: not self._associations(), grace_seconds)
            for connection in self._open:
                hang_up(connection)
            self._changed.wait_for(lambda: not self._open, 2)

    def process_request(self, request: Any, client_address: Any) -> None:
        request.settimeout(REQUEST_SECONDS)
        request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self._tls:
            request = self._tls.wrap_socket(request, server_side=True, do_handshake_on_connect=False)
        host = client_address[0].removeprefix("::ffff:")  # how an IPv6 socket shows an IPv4 peer
        with self._changed:
            for oldest in [each for each, placed in self._open.items() if not placed][: 1 - MAX_UNASSOCIATED]:
                hang_up(oldest)
            self._open[request] = None
        threading.Thread(target=self._serve, args=(request, host), name="association", daemon=True).start()

    def service_actions(self) -> None:
        with self._changed:
            for connection, association in self._associations().items():
                if association.silent_seconds() > self._config.listener.idle_seconds:
                    hang_up(connection)

    def handle_error(self, request: Any, client_address: Any) -> None:
        log.warning("The connection from %s ended before it could be served.", client_address[0])

    def _serve(self, connection: socket.socket, host: str) -> None:
        try:
            if isinstance(connection, ssl.SSLSocket):
                connection.do_handshake()
            request, take_place = read_request(connection), partial(self._take_place, connection)
            IncomingAssociation(self._config, self._data, self._intake, host, take_place).run(connection, request)
        except BadRequestError as error:
            log.warning("Refused %s: %s.", host, error)
            with suppress(OSError):
                connection.sendall(_A_ABORT)
        except OSError as error:
            log.warning("Refused %s: %s.", host, tls.describe_failure(error))
        except Exception as error:
            log.error("The association from %s failed: %s", host, explain(error))
        finally:
            with self._changed:
                del self._open[connection]
                connection.close()
                self._changed.notify_all()

    def _take_place(self, connection: socket.socket, association: IncomingAssociation) -> Rejection | None:
        if self._data.is_lost:
            return Rejection((2, 1, 1), "the data folder was replaced or deleted")
        with self._changed:
            if self._is_full() and (idle := self._giving_way()):
                log.warning("An idle association from %s gives way to another.", self._associations()[idle].host)
                self._open[idle] = None
                hang_up(idle)
            self._has_turned_away = self._is_full()
            if self._has_turned_away:
                limit = self._config.listener.max_associations
                return Rejection((2, 3, 2), f"{limit} associations are open, which is the limit")
            self._open[connection] = association
        connection.settimeout(None)
        return None

    def _associations(self) -> dict[socket.socket, IncomingAssociation]:
        return {connection: association for connection, association in self._open.items() if association}

    def _is_full(self) -> bool:
        return len(self._associations()) >= self._config.listener.max_associations

    def _giving_way(self) -> socket.socket | None:
        """One that has sent nothing goes first, since cutting it leaves no series short."""
        idle = {
            connection: (not each.has_stored, seconds)
            for connection, each in self._associations().items()
            if (seconds := each.silent_seconds(counting_echoes=False)) >= GIVE_WAY_SECONDS[each.has_stored]
        }
        return max(idle, key=idle.__getitem__, default=None)
