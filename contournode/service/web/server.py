"""The web port. Tornado reads each request whole before the page sees it, so a stalled client blocks no one."""

import asyncio
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from flask import Flask
from tornado.httpserver import HTTPServer
from tornado.iostream import IOStream
from tornado.wsgi import WSGIContainer

from contournode.config import ListenerTls, WebConfig
from contournode.network import tls
from contournode.network.listening import listen

MAX_CONNECTIONS = 64
MAX_BODY_BYTES = 2**20
SILENCE_SECONDS = 30


class _BoundedServer(HTTPServer):
    """Drops its oldest connection for one too many, so that browsers cannot use up the listener's descriptors."""

    streams: tuple[IOStream, ...] = ()

    def handle_stream(self, stream: IOStream, address: tuple[Any, ...]) -> None:
        self.streams = (*(each for each in self.streams if not each.closed()), stream)
        if len(self.streams) > MAX_CONNECTIONS:
            self.streams[0].close()
        super().handle_stream(stream, address)


class WebServer:
    """Holds its port from the start, and answers once `thread` is started."""

    def __init__(self, settings: WebConfig, app: Flask) -> None:
        self._app, self._tls, host = app, None, settings.host
        if settings.certificate:
            identity = ListenerTls(certificate=settings.certificate, private_key=settings.private_key)
            self._tls = tls.server_context(identity)
        self._socket = listen(host, settings.port, "web")
        self._socket.setblocking(False)
        self.server_port: int = self._socket.getsockname()[1]
        self.url = f"{'https' if self._tls else 'http'}://{f'[{host}]' if ':' in host else host}:{self.server_port}/"
        self._stopping = threading.Event()
        self.thread = threading.Thread(target=lambda: asyncio.run(self._serve()), name="web", daemon=True)
        logging.getLogger("tornado").setLevel(logging.CRITICAL)  # it would quote what clients send

    def stop(self) -> None:
        self._stopping.set()
        if self.thread.is_alive():
            self.thread.join()
        self._socket.close()

    async def _serve(self) -> None:
        threads = ThreadPoolExecutor(MAX_CONNECTIONS, "page")
        server = _BoundedServer(
            WSGIContainer(self._app, threads),
            ssl_options=self._tls,
            max_body_size=MAX_BODY_BYTES,
            idle_connection_timeout=SILENCE_SECONDS,
            body_timeout=SILENCE_SECONDS,
        )
        server.add_socket(self._socket)
        while not self._stopping.is_set():
            await asyncio.sleep(0.1)
        server.stop()
        await server.close_all_connections()
        threads.shutdown(wait=False, cancel_futures=True)
