"""Limits on connections, idle time and header size, which apply before any key is checked."""

import asyncio
from typing import Any, TypeAlias

from prometheus_client import Counter
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from chiasm.gateway.api.responder import error_body, to_json
from chiasm.gateway.http.https import https_context
from chiasm.gateway.settings import GatewayOptions
from chiasm.runtime.errors import HeadersTooLarge

DROPPED = Counter("chiasm_connections_dropped", "Connections that were closed early.", ["cause"])
for _cause in ("crowded", "silent", "headers", "handshake"):
    DROPPED.labels(_cause)

MAX_HEADER_BYTES = 64 * 1024
SPARE_CONNECTIONS = 1024
CLOSE = (b"connection", b"close")

Client: TypeAlias = "Connection | Handshake"


class Connections:
    def __init__(self, options: GatewayOptions) -> None:
        self.options = options
        self.https = https_context(options)
        self._open: set[Client] = set()
        # Connections with no request under way, the oldest first, each with its closing timer.
        self._idle: dict[Client, asyncio.TimerHandle] = {}
        self._capacity = options.max_connections or 2 * options.max_requests + SPARE_CONNECTIONS
        self.draining = False

    def protocol(self, **uvicorn_args: Any) -> asyncio.Protocol:
        connection = Connection(self, **uvicorn_args)
        return Handshake(self, connection) if self.https else connection

    def add(self, client: Client) -> None:
        """Tracks a connection. At capacity the longest idle one is dropped, since refusing the new
        one would let silent connections shut everyone out."""
        self._open.add(client)
        self.note_idle(client, self.options.client_timeout)
        if len(self._open) > self._capacity:
            self.drop(next(iter(self._idle)), "crowded")

    def drain(self) -> None:
        """Closes each connection once it has no request. A balancer moves only new connections, so
        a client's retries would otherwise all come back here."""
        self.draining = True
        for client in list(self._open):
            if isinstance(client, Connection):
                client.shutdown()

    def note_idle(self, client: Client, timeout_s: float) -> None:
        self.note_busy(client)
        if client in self._open:
            loop = asyncio.get_running_loop()
            self._idle[client] = loop.call_later(timeout_s, self.drop, client, "silent")

    def note_busy(self, client: Client) -> None:
        if timer := self._idle.pop(client, None):
            timer.cancel()

    def remove(self, client: Client) -> None:
        self.note_busy(client)
        self._open.discard(client)

    def drop(self, client: Client, cause: str) -> None:
        DROPPED.labels(cause).inc()
        self.remove(client)
        client.abort()


class Handshake(asyncio.Protocol):
    """Performs the TLS handshake in place of uvicorn, so that a pending handshake counts as a
    connection and uses the newest certificate."""

    def __init__(self, connections: Connections, following: "Connection") -> None:
        self._connections, self._following = connections, following

    def connection_made(self, transport: Any) -> None:
        if transport.get_extra_info("sockname")[1] == self._connections.options.probe_port:
            transport.set_protocol(self._following)
            self._following.connection_made(transport)
            return
        # Take the socket from this transport, or uvloop would read the first bytes before TLS.
        self._socket = transport.get_extra_info("socket").dup()
        transport.abort()
        self._task = asyncio.create_task(self._handshake())
        self._task.add_done_callback(self._finish)
        self._connections.add(self)

    async def _handshake(self) -> None:
        assert self._connections.https
        await asyncio.get_running_loop().connect_accepted_socket(
            lambda: self._following, self._socket, ssl=self._connections.https.current()
        )

    def _finish(self, task: "asyncio.Task[None]") -> None:
        self._connections.remove(self)
        if task.cancelled() or task.exception():
            if not task.cancelled():  # `drop` has counted a cancelled one
                DROPPED.labels("handshake").inc()
            self._socket.close()

    def abort(self) -> None:
        self._task.cancel()


class Connection(HttpToolsProtocol):
    """uvicorn's HTTP protocol, with idle tracking and a limit on the size of headers."""

    def __init__(self, connections: Connections, **uvicorn_args: Any) -> None:
        super().__init__(**uvicorn_args)
        self._connections = connections
        self._header_bytes = 0  # bytes received since the last whole headers or piece of a body

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._connections.add(self)

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > MAX_HEADER_BYTES:
            self._refuse_headers()

    def on_headers_complete(self) -> None:
        self._header_bytes = 0
        if len(self.url) + sum(len(k) + len(v) for k, v in self.headers) > MAX_HEADER_BYTES:
            self._refuse_headers()
        if not self.transport.is_closing():
            self._connections.note_busy(self)
            super().on_headers_complete()
            if self._connections.draining:
                self.cycle.default_headers = [*self.cycle.default_headers, CLOSE]

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        if not self.transport.is_closing():
            super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.transport.is_closing():
            super().on_message_complete()

    def on_response_complete(self) -> None:
        if not self.pipeline:
            self._connections.note_idle(
                self, self.timeout_keep_alive + self._connections.options.client_timeout
            )
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._connections.remove(self)
        super().connection_lost(exc)

    def abort(self) -> None:
        self.transport.abort()

    def _refuse_headers(self) -> None:
        if self.transport.is_closing():
            return
        DROPPED.labels("headers").inc()
        error = HeadersTooLarge(f"The headers are over the limit of {MAX_HEADER_BYTES:,} bytes.")
        body = to_json(error_body(error))
        head = "HTTP/1.1 431 Request Header Fields Too Large\r\nconnection: close"
        self.transport.write(f"{head}\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode())
        self.transport.close()
