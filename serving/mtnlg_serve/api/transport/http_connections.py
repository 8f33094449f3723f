"""Accepts HTTP connections, and closes those whose client keeps the server waiting."""

from __future__ import annotations

import asyncio
import contextlib
import heapq
import math
import socket
import ssl
from asyncio.sslproto import SSLProtocol
from collections.abc import Callable
from time import monotonic

FIRST_REQUEST_SECONDS = 15  # For the TLS handshake and the first headers.
IDLE_SECONDS = 75  # Longer than clients and proxies keep theirs, or a request could meet a closing connection.

_GRACE_SECONDS = 0.1  # Before a connection can lose its place to a new one.
_BURST = 16  # Connections that are accepted, or evicted, in one turn of the event loop.
_READ_BYTES = 32 << 10  # The HTTP parser is slow on tiny chunks, and each TLS connection has a buffer of this size.
_SPARE = 32  # Connections that calls to the model leave to health checks and refusals.


class Connection(socket.socket):
    """asyncio's transport owns the socket, and tells it by `close` when the connection is over."""

    def __init__(self, accepted: socket.socket, owner: HttpConnections) -> None:
        super().__init__(accepted.family, accepted.type, accepted.proto, accepted.detach())
        self.owner = owner
        self.waiting_since = monotonic()  # For the client to send or to read. It is infinite while the server works.
        self.patience = FIRST_REQUEST_SECONDS
        self.transport: asyncio.WriteTransport | None = None

    def recv(self, size: int, flags: int = 0) -> bytes:
        return super().recv(min(size, _READ_BYTES), flags)

    def close(self) -> None:
        self.owner.open.discard(self)
        self.transport = None
        super().close()

    def try_write_chunk(self, data: bytes) -> bool:
        """Adds to a chunked body, unless the client is behind. Through ASGI and h11, an event costs a third more."""
        if not self.transport or self.transport.is_closing() or self.transport.get_write_buffer_size():
            return False
        if data:
            self.transport.write(b"%x\r\n%b\r\n" % (len(data), data))
        return True

    def wait_for_client(self) -> None:
        self.waiting_since, self.patience = monotonic(), IDLE_SECONDS

    def work(self) -> None:
        self.waiting_since = math.inf

    def evict(self) -> None:
        self.work()
        with contextlib.suppress(OSError):
            self.shutdown(socket.SHUT_RDWR)


class HttpConnections:
    """At the limit, a new connection takes the place of the one that has been waited for longest."""

    def __init__(self, listener: socket.socket, limit: int, tls: ssl.SSLContext | None) -> None:
        self._listener, self._limit, self._tls = listener, limit, tls
        self.open: set[Connection] = set()
        self.calls, self.max_calls = 0, limit - min(_SPARE, limit // 2)
        self._starting: set[asyncio.Task[None]] = set()
        SSLProtocol.max_size = _READ_BYTES

    async def serve(self, protocol: Callable[[Connection], asyncio.Protocol]) -> None:
        """Runs until it is cancelled."""
        self._listener.setblocking(False)
        sweeper = asyncio.create_task(self._time_out())
        try:
            while True:
                for _ in range(_BURST):
                    if connection := await self._accept():
                        task = asyncio.create_task(self._start(connection, protocol))
                        self._starting.add(task)
                        task.add_done_callback(self._starting.discard)
                await asyncio.sleep(0)
        finally:
            sweeper.cancel()
            self._listener.close()

    def evict_all(self) -> None:
        for connection in self.open:
            connection.evict()

    async def _accept(self) -> Connection | None:
        try:
            accepted, _ = await asyncio.get_running_loop().sock_accept(self._listener)
        except OSError:  # The client has already left, or the host is out of files or memory for now.
            await asyncio.sleep(0.01)
            return None
        connection = Connection(accepted, self)
        while len(self.open) >= self._limit:
            for other in heapq.nsmallest(_BURST, self.open, key=lambda each: each.waiting_since):
                if monotonic() - other.waiting_since > _GRACE_SECONDS:
                    other.evict()
            await asyncio.sleep(0.002)
        self.open.add(connection)
        return connection

    async def _start(self, connection: Connection, protocol: Callable[[Connection], asyncio.Protocol]) -> None:
        loop = asyncio.get_running_loop()
        with contextlib.suppress(OSError):  # The TLS handshake has failed, and asyncio has closed the socket.
            connection.transport, _ = await loop.connect_accepted_socket(
                lambda: protocol(connection), connection, ssl=self._tls
            )

    async def _time_out(self) -> None:
        while True:
            await asyncio.sleep(1)
            now = monotonic()
            for connection in self.open:
                if now - connection.waiting_since > connection.patience:
                    connection.evict()
